"""Random sampling masks, blurs and coil maps on a square grid, for simulated operators.

Frequencies are unshifted: frequency 0 comes first.
"""

import math

import numpy as np
import scipy.linalg
from scipy import ndimage

from sparsefold.common.validation import Array

COIL_COUNT = 6


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_smooth_field(rng: np.random.Generator, size: int, width: float) -> Array:
    """Return a periodic Gaussian field of variance 1, correlated over `width` pixels."""
    spectrum = ndimage.fourier_gaussian(np.fft.rfft2(rng.normal(size=(size, size))), width, size)
    spectrum[0, 0] = 0
    field = np.fft.irfft2(spectrum)
    return field / field.std()


def draw_line_mask(rng: np.random.Generator, size: int) -> Array:
    """Return Cartesian lines: the centre and random or equispaced others, or partial Fourier."""
    frequency, ratio = np.fft.fftfreq(size), draw_log_uniform(rng, 0.11, 0.5)
    center = np.abs(frequency) <= rng.uniform(0.08, 0.22) * ratio
    if rng.random() < 0.25:
        lines = center | ((np.arange(size) + rng.integers(size)) % round(1.3 / ratio) == 0)
    else:
        decay = rng.choice([0, rng.uniform(0, 2)])
        score = rng.random(size) * (np.abs(frequency) + 0.02) ** decay - center
        lines = score <= np.quantile(score, ratio)
    lines &= frequency > (-rng.uniform(0.1, 0.3) if rng.random() < 0.08 else -1)
    return np.rot90(np.tile(lines, (size, 1)), -rng.integers(2))


def draw_radial_mask(rng: np.random.Generator, size: int, spoke_count: int, arc: float) -> Array:
    """Return spokes through the centre, spread over `arc` radians."""
    angles = np.arange(spoke_count) * arc / spoke_count + rng.choice([0, rng.uniform(0, np.pi)])
    radii = np.arange(-size, size) / 2 * rng.choice([1, 1.42])
    rows, columns = (np.rint(np.outer(f(angles), radii)).astype(int) for f in (np.sin, np.cos))
    is_inside = (abs(rows) <= size // 2) & (abs(columns) <= size // 2)
    mask = np.zeros((size, size), bool)
    mask[rows[is_inside], columns[is_inside]] = True
    return mask


def draw_density_mask(rng: np.random.Generator, frequency: Array, ratio: float) -> Array:
    """Return `ratio` of the frequencies: the lowest, or at random with a falling density."""
    rows, columns = np.meshgrid(*[np.abs(frequency) + 0.5 / len(frequency)] * 2)
    radii = np.hypot(rows, columns), rows + columns, np.sqrt(rows * columns), np.fmax(rows, columns)
    radius = radii[rng.choice(4, p=[0.55, 0.2, 0.15, 0.1])]
    score = radius if rng.random() < 0.4 else rng.random(radius.shape) * radius ** rng.uniform(0, 3)
    return (score <= np.quantile(score, ratio)) | (radius <= radius[0, 0] + rng.uniform(0, 0.03))


def draw_mri_mask(rng: np.random.Generator, size: int) -> Array:
    kind, ratio = rng.random(), draw_log_uniform(rng, 0.07, 0.5)
    if kind < 0.48:
        return draw_line_mask(rng, size)
    if kind < 0.78:
        return draw_radial_mask(rng, size, max(round(0.95 * ratio * size), 4), np.pi)
    return draw_density_mask(rng, np.fft.fftfreq(size), ratio if kind < 0.98 else 1)


def draw_walsh_mask(rng: np.random.Generator, size: int) -> Array:
    return draw_density_mask(rng, np.arange(size) / size / 2, draw_log_uniform(rng, 0.04, 0.5))


def draw_uniform_mask(rng: np.random.Generator, size: int) -> Array:
    return rng.random((size, size)) < rng.uniform(0.05, 0.5)


def draw_tomography_weights(rng: np.random.Generator, size: int) -> Array:
    """Return the spectrum of AᴴA for parallel projections: spokes that decay as 1/|k|."""
    view_count = max(round(size * draw_log_uniform(rng, 0.06, 0.9)), 4)
    arc = np.pi * (rng.uniform(0.5, 0.9) if rng.random() < 0.15 else 1)
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(size)] * 2))
    density = np.maximum(1 / (1 + radius * size * np.pi), 1 / view_count)
    interpolation = np.sinc(radius) ** rng.uniform(0, 4)
    return draw_radial_mask(rng, size, view_count, arc) * density * interpolation


def draw_blur_weights(rng: np.random.Generator, size: int) -> Array:
    """Return the squared frequency response of a Gaussian, a disc, a box or a camera shake."""
    rows, columns = np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 2)
    kind = rng.random()
    if kind < 0.5:
        widths = rng.uniform(0.6, 3.5) * np.exp(0.15 * rng.standard_normal(2))
        kernel = np.exp(-0.5 * ((rows / widths[0]) ** 2 + (columns / widths[1]) ** 2))
    elif kind < 0.7:
        distance = np.hypot(rows, columns) if kind < 0.63 else np.fmax(abs(rows), abs(columns))
        kernel = np.clip(rng.uniform(1.5, 6) - distance, 0, 1)
    else:
        path = (rng.normal(size=(200, 2)).cumsum(0) + rng.normal(0, 6, 2)).cumsum(0)
        path = (path - path.mean(0)) / np.ptp(path, axis=0).max() * rng.uniform(5, 25)
        kernel = np.zeros((size, size))
        np.add.at(kernel, tuple(np.rint(path).astype(int).T), 1)
        kernel = ndimage.gaussian_filter(kernel, rng.uniform(0, 0.6), mode="wrap")
    return np.abs(np.fft.fft2(kernel / kernel.sum())) ** 2


def draw_pixel_mask(rng: np.random.Generator, size: int) -> Array:
    """Return random pixels, a regular grid or all pixels, with holes or missing lines at times."""
    kind, indices = rng.random(), np.arange(size)
    if kind < 0.65:
        mask = rng.random((size, size)) < draw_log_uniform(rng, 0.01 if kind < 0.3 else 0.15, 0.95)
    elif kind < 0.75:
        mask = np.outer(indices % rng.integers(2, 5) == 0, indices % rng.integers(1, 5) == 0)
    else:
        mask = np.tile(rng.random(size) > rng.uniform(-0.1, 0.15), (size, 1))
    if kind >= 0.75 or rng.random() < 0.2:
        mask &= draw_smooth_field(rng, size, rng.uniform(1.5, 6)) < rng.uniform(0.8, 2)
    return np.rot90(mask, rng.integers(2))


def draw_phase(rng: np.random.Generator, size: int) -> Array:
    """Return a phase map: a ramp, a smooth field, and at times finer structure."""
    ramp = np.linspace(-1, 1, size)
    phase = rng.uniform(0, 1.5) * draw_smooth_field(rng, size, min(rng.uniform(10, 60), size / 3))
    phase += rng.normal(0, 1.5) * ramp + rng.normal(0, 1.5) * ramp[:, None]
    phase += max(rng.uniform(-0.5, 0.3), 0) * draw_smooth_field(rng, size, rng.uniform(1.5, 5))
    return np.exp(1j * (phase * (rng.random() < 0.9) + rng.uniform(0, 2 * np.pi)))


def draw_coil_maps(rng: np.random.Generator, size: int) -> Array:
    """Return the sensitivities of coils on a circle, with a sum of squares of 1."""
    rows, columns = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    angles = (2 * np.pi * (np.arange(COIL_COUNT) + rng.random()) / COIL_COUNT)[:, None, None]
    offsets = columns + 1j * rows - rng.uniform(1.45, 2) * np.exp(1j * angles)
    maps = abs(offsets) ** -rng.uniform(1, 3) * np.exp(1j * (np.angle(offsets) - angles))
    return maps / np.linalg.norm(maps, axis=0)


def build_walsh_matrix(size: int) -> Array:
    """Return the orthonormal Hadamard matrix with its rows in order of sequency."""
    matrix = scipy.linalg.hadamard(size) / math.sqrt(size)
    return matrix[np.argsort((np.diff(matrix, axis=1) != 0).sum(1))]

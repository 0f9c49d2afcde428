"""Estimate the sensitivities of MRI receiver coils by ESPIRiT."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import (
    Array,
    convert_to_array,
    convert_to_input_type,
    get_result_dtype,
    require,
    require_size,
)

MAX_COIL_COUNT = 128  # bounds the size of each pixel's eigenproblem
ROUNDOFF_FRACTION = 2e-7  # of the largest sample; an FFT round trip leaves this much of a zero
MIN_CALIBRATION_SIDE = 4  # samples
MAX_CALIBRATION_SIDE = 28  # samples; further ones add mostly noise
MAX_KERNEL_SIDE = 6  # samples
SINGULAR_VALUE_CUTOFF = 0.02  # relative to the largest
MAX_SIGNAL_RANK = 3  # in kernel areas; smooth sensitivities span fewer dimensions
NOISE_MARGIN = 1.5  # by which a singular value must exceed the first one beyond that rank
MIN_EIGENVALUE = 0.85  # inside the object, where it is ideally 1
MIN_OBJECT_INTENSITY = 0.08  # of the brightest pixel; such a pixel is inside at any eigenvalue
GRID_SIDE = 64  # the eigenvectors are smooth, so they are interpolated from a grid of this size


@limit_blas_threads()
def estimate_coil_maps(kspace: Any) -> Any:
    """Estimate coil sensitivities from the fully sampled region around frequency 0.

    Patches of that calibration region span a subspace. At each pixel, the sensitivities are the
    eigenvector with eigenvalue 1 of the projection onto it (ESPIRiT: Uecker et al., Magnetic
    Resonance in Medicine 71, 2014).

    Parameters
    ----------
    kspace : array or tensor, (coils, height, width)
        Complex k-space that is 0 or NaN where it was not measured. Frequency 0 may be at the centre
        or at index 0. Real and imaginary parts may be on a last axis of length 2.

    Returns
    -------
    array or tensor, (coils, height, width)
        Maps with unit norm over the coils inside the object, and 0 outside. They fit
        `Sense(maps, mask, centered=True)` if `kspace` is centred, and otherwise
        `Sense(maps, mask)`. Their phase is relative to the coils' first principal component.

    Raises
    ------
    InputError
        If `kspace` has another shape, or its calibration region is smaller than 4×4.
    """
    samples = convert_to_complex_kspace(convert_to_array(kspace, "kspace"))
    require(
        samples.ndim == 3 and samples.size,
        f"kspace has shape {samples.shape}; it must be (coils, height, width), for one slice",
    )
    require(
        len(samples) <= samples.shape[2],
        f"kspace has shape {samples.shape}; put the coils first with np.moveaxis(kspace, -1, 0)",
    )
    samples = replace_nonfinite(samples)
    energy = compute_sample_energy(samples)
    is_centered = [compute_mean_cosine(energy.sum(1 - axis)) < 0 for axis in (0, 1)]
    require(
        is_centered[0] == is_centered[1],
        f"kspace is centered only along axis {1 + is_centered[1]}; apply numpy.fft.fftshift to"
        " the other axis",
    )
    samples = samples if is_centered[0] else fft.fftshift(samples, (1, 2))
    maps = compute_espirit_maps(extract_calibration(samples), samples.shape[1:])
    maps = maps if is_centered[0] else fft.ifftshift(maps, (1, 2))
    return convert_to_input_type(maps.astype(get_result_dtype(samples)), kspace)


def convert_to_complex_kspace(values: Array) -> Array:
    """Join real and imaginary parts that lie on a last axis, without a copy where possible."""
    if values.dtype.kind == "c":
        return values
    require(
        values.shape[-1:] == (2,),
        f"kspace is real, with shape {values.shape}; pass complex values, or real and imaginary"
        " parts on a last axis of length 2",
    )
    dtype = np.result_type(values, np.complex64)
    return np.ascontiguousarray(values, np.finfo(dtype).dtype).view(dtype)[..., 0]


def replace_nonfinite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def compute_sample_energy(kspace: Array) -> Array:
    """Sum |kspace|² over the first axis, in double precision."""
    energy = np.zeros(kspace.shape[1:])
    for coil in kspace:
        energy += np.square(np.abs(coil), dtype=float)
    return energy


def find_measured_samples(energy: Array) -> Array:
    return energy > ROUNDOFF_FRACTION**2 * energy.max()


def compute_mean_cosine(energy: Array) -> float:
    """Return about 1 if `energy` (n,) peaks at index 0, −1 if at the centre, and 0 if flat."""
    cosines = np.cos(2 * np.pi * np.arange(len(energy)) / len(energy))
    return float(energy @ cosines / (energy.sum() or 1))


def find_calibration_window(energy: Array, max_side: int) -> tuple[slice, slice]:
    """Return the fully sampled rectangle around the largest sample, or else around the centre.

    An asymmetric echo peaks off centre, but the largest sample of an empty slice may be anywhere.
    """
    mask = find_measured_samples(energy)
    starts = [np.unravel_index(energy.argmax(), mask.shape), np.floor_divide(mask.shape, 2)]
    windows = [_grow_rectangle(mask, int(row), int(column), max_side) for row, column in starts]
    return max(windows, key=lambda window: min(mask[window].shape))


def _grow_rectangle(mask: Array, row: int, column: int, max_side: int) -> tuple[slice, slice]:
    bounds, has_grown = [[row, row + 1], [column, column + 1]], True
    while has_grown:
        has_grown = False
        for axis, end in np.ndindex(2, 2):
            candidate = [list(pair) for pair in bounds]
            candidate[axis][end] += 1 if end else -1
            start, stop = candidate[axis]
            fits = start >= 0 and stop <= min(mask.shape[axis], start + max_side)
            if fits and mask[slice(*candidate[0]), slice(*candidate[1])].all():
                bounds, has_grown = candidate, True
    return slice(*bounds[0]), slice(*bounds[1])


def extract_calibration(kspace: Array) -> Array:
    """Return the calibration region of centred `kspace` (coils, h, w), with a peak of about 1."""
    energy = compute_sample_energy(kspace)
    require(energy.any(), "kspace is all zeros; pass the measured samples")
    calibration = kspace[:, *find_calibration_window(energy, MAX_CALIBRATION_SIDE)]
    require(
        min(calibration.shape[1:]) >= MIN_CALIBRATION_SIDE,
        f"kspace is fully sampled only in {calibration.shape[1]}×{calibration.shape[2]} samples"
        f" around frequency 0, and coil maps need {MIN_CALIBRATION_SIDE}×{MIN_CALIBRATION_SIDE};"
        " estimate the maps from a reference scan, and pass them",
    )
    return (calibration / np.sqrt(energy.max())).astype(np.complex64)


def compute_low_resolution_images(calibration: Array, shape: tuple[int, ...]) -> Array:
    """Return tapered coil images (coils, *shape). The largest sample is taken as frequency 0."""
    peak = np.unravel_index(compute_sample_energy(calibration).argmax(), calibration.shape[1:])
    rows, columns = (
        _build_fourier_matrix(length, np.arange(side) - origin) * np.hanning(side + 2)[1:-1]
        for length, side, origin in zip(shape, calibration.shape[1:], peak, strict=True)
    )
    return rows.astype("F") @ calibration @ columns.T.astype("F")


def compute_espirit_maps(calibration: Array, shape: tuple[int, ...]) -> Array:
    """Return maps (coils, *shape) for the centred Fourier transform."""
    require_size(len(calibration), MAX_COIL_COUNT, "kspace", "coils")
    grid_shape = tuple(min(length, GRID_SIDE) for length in shape)
    correlation = _compute_kernel_correlation(calibration)
    row_matrix, column_matrix = (
        _build_fourier_matrix(length, np.arange(side) - side // 2)
        for length, side in zip(grid_shape, correlation.shape[:2], strict=True)
    )
    eigenvalues, vectors = np.empty(grid_shape), np.empty((*grid_shape, len(calibration)), "F")
    for row, phases in enumerate(row_matrix):
        projections = np.tensordot(column_matrix, np.tensordot(phases, correlation, 1), 1)
        row_values, row_vectors = np.linalg.eigh(projections)
        eigenvalues[row], vectors[row] = row_values[:, -1], row_vectors[..., -1]

    intensity = np.linalg.norm(compute_low_resolution_images(calibration, grid_shape), axis=0)
    intensity /= intensity.max()
    support_score = np.maximum(eigenvalues, MIN_EIGENVALUE * intensity / MIN_OBJECT_INTENSITY)
    inside = vectors[intensity > MIN_OBJECT_INTENSITY]
    reference = np.linalg.eigh(inside.T @ inside.conj())[1][:, -1]
    reference *= np.exp(-1j * np.angle(reference[0]))
    vectors *= np.exp(-1j * np.angle(vectors @ reference.conj()))[..., None]

    rows, columns = map(_build_interpolation_matrix, shape, grid_shape, strict=True)
    maps = rows @ np.moveaxis(vectors, 2, 0) @ columns.T
    is_inside = rows @ support_score.clip(max=1) @ columns.T > MIN_EIGENVALUE
    maps *= is_inside / np.linalg.norm(maps, axis=0).clip(1e-12)
    return maps


def _compute_kernel_correlation(calibration: Array) -> Array:
    """Return the Fourier coefficients (2·kh − 1, 2·kw − 1, coils, coils) of the projection."""
    coil_count = len(calibration)
    height, width = (min((side + 2) // 3, MAX_KERNEL_SIDE) for side in calibration.shape[1:])
    patches = sliding_window_view(calibration, (height, width), (1, 2)).transpose(1, 2, 3, 4, 0)
    patches = patches.reshape(-1, height * width * coil_count)
    _, singular_values, basis = np.linalg.svd(patches, full_matrices=False)
    max_rank = int(min(MAX_SIGNAL_RANK, 0.85 * coil_count) * height * width)
    noise_floor = NOISE_MARGIN * singular_values[max_rank:].max(initial=0)
    threshold = max(SINGULAR_VALUE_CUTOFF * singular_values[0], noise_floor)
    basis = basis[: max(1, (singular_values > threshold).sum())]
    kernels = basis.reshape(-1, height, width, coil_count)
    correlation = np.zeros((2 * height - 1, 2 * width - 1, coil_count, coil_count), "F")
    for row, column in np.ndindex(height, width):
        block = (basis.T @ kernels[:, row, column].conj()).reshape(height, width, coil_count, -1)
        top, left = height - 1 - row, width - 1 - column
        correlation[top : top + height, left : left + width] += block
    return correlation / (height * width)


def _compute_pixel_positions(length: int) -> Array:
    """Return positions in fields of view, with 0 at pixel `length // 2`."""
    return (np.arange(length) - length // 2) / length


def _build_fourier_matrix(length: int, frequencies: Array) -> Array:
    return np.exp(2j * np.pi * np.outer(_compute_pixel_positions(length), frequencies)).astype("F")


def _build_interpolation_matrix(length: int, grid_length: int) -> Array:
    """Return the (length, grid_length) weights of periodic linear interpolation."""
    offsets = _compute_pixel_positions(length)[:, None] - _compute_pixel_positions(grid_length)
    return (1 - grid_length * np.abs((offsets + 0.5) % 1 - 0.5)).clip(0).astype(np.float32)

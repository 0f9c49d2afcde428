"""Test problems, made without the package's own simulators."""

from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

import sparsefold

SAMPLE_DIRECTORY = Path(sparsefold.__file__).parent / "sample"


def draw_gaussian_matrix(m, n, seed=1):
    matrix = np.random.default_rng(seed).standard_normal((m, n))
    return matrix / np.linalg.norm(matrix, axis=0)


def build_ricker_matrix(n, peak=0.1):
    t = peak * np.pi * (np.arange(n)[:, None] - np.arange(n))
    return (1 - 2 * t**2) * np.exp(-(t**2))


def draw_sparse_signals(rng, count, n, nonzero_count):
    x = np.zeros((count, n))
    support = rng.random((count, n)).argsort(1)[:, :nonzero_count]
    np.put_along_axis(x, support, rng.standard_normal(support.shape), 1)
    return x


def add_noise(rng, y, snr_db):
    return y + y.std(1, keepdims=True) * 10 ** (-snr_db / 20) * rng.standard_normal(y.shape)


def compute_nmse_db(estimate, truth):
    return 10 * np.log10(np.sum(np.abs(estimate - truth) ** 2) / np.sum(np.abs(truth) ** 2) + 1e-40)


def compute_psnr_db(estimate, truth):
    return 10 * np.log10(
        float(np.ptp(truth)) ** 2 / (np.mean((estimate - truth.astype(float)) ** 2) + 1e-30)
    )


def read_satellite_pair(height=96, width=96):
    nir, bgr = (cv2.imread(str(SAMPLE_DIRECTORY / f"scene_{b}.png"), -1) for b in ("nir", "rgb"))
    return nir[:height, :width], bgr[:height, :width, ::-1]


def draw_guided_scene(seed, size=64):
    """An 8-bit target of patches with sharp edges, and an RGB guide that shares them."""
    rng = np.random.default_rng(seed)
    regions = gaussian_filter(rng.standard_normal((4, size, size)), (0, 5, 5)).argmax(0)
    shades = rng.integers(30, 225, (4, 4)).astype(np.uint8)
    return shades[regions, 0], shades[regions, 1:]


def build_sphere_normals(size=33):
    """Normals with x right, y up and z towards the camera, and their mask."""
    up, right = np.meshgrid(*[np.linspace(1, -1, size), np.linspace(-1, 1, size)], indexing="ij")
    mask = right**2 + up**2 < 0.8
    towards = np.sqrt((1 - right**2 - up**2).clip(0))
    return np.dstack([right, up, towards]) * mask[..., None], mask


def build_dome_lights(count):
    azimuth, radius = 2.39996 * np.arange(count), 0.7 * np.sqrt((np.arange(count) + 0.5) / count)
    return np.column_stack(
        [radius * np.cos(azimuth), radius * np.sin(azimuth), np.sqrt(1 - radius**2)]
    )


def render_images(normals, lights, gloss=0.0):
    """Lambertian shading with attached shadows, and a Blinn-Phong highlight."""
    halfway = lights + np.array([0, 0, 1])
    halfway /= np.linalg.norm(halfway, axis=1, keepdims=True)
    shading = np.einsum("hwc,qc->qhw", normals, lights).clip(0)
    return (
        0.5 * shading
        + gloss * (shading > 0) * np.einsum("hwc,qc->qhw", normals, halfway).clip(0) ** 80
    )


def compute_mean_angle(normals, truth, mask):
    return np.degrees(np.arccos((normals * truth.astype(float)).sum(-1)[mask].clip(-1, 1))).mean()

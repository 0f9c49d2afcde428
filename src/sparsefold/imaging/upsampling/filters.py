"""OpenCV filters that the registration, mixing and restoration steps share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array

GUIDE_BLUR = 0.35  # in small pixels: the σ of the Gaussian that stands in for an unknown kernel


def resample_image(image: Array, shape: Any, origin: Any, step: Any, interpolation: int) -> Array:
    """Sample `image` at `origin` + `step` × index, replicating its border.

    `shape`, `origin` and `step` are (row, column) pairs.
    """
    matrix = np.array([[step[1], 0, origin[1]], [0, step[0], origin[0]]], float)
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (shape[1], shape[0]), None, flags, cv2.BORDER_REPLICATE)


def map_bands(function: Callable[[Array], Array], image: Array) -> Array:
    """Apply `function` to each band of (h, w, bands), because OpenCV limits the channel count."""
    return np.dstack([function(band) for band in np.moveaxis(image, 2, 0)])


def compute_curvature(image: Array) -> Array:
    """Return a quarter of the Laplacian of (h, w, bands), as `imaging.windows` does for tensors."""
    return map_bands(lambda band: cv2.Laplacian(band, cv2.CV_32F) / 4, image)


def erode_mask(mask: Array) -> Array:
    """Return 1 where the whole 3×3 neighbourhood of `mask` is true, and otherwise 0."""
    return cv2.erode(mask.astype(np.uint8), np.ones((3, 3)))


def find_parabola_peak(before: Array | float, center: Array | float, after: Array | float) -> Array:
    """Return the maximiser, within [−1, 1], of the parabola through values at −1, 0 and 1."""
    concavity = np.maximum(2 * center - before - after, 1e-20)
    return np.clip((after - before) / (2 * concavity), -1, 1)

"""Validate light directions and intensities, and compute with direction vectors."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array, convert_to_array, require, require_finite

MAX_LIGHTS = 1000  # bounds the size of the calibration's normal equations
MIN_SINGULAR_VALUE_RATIO = 2e-3  # smallest over largest; below it the directions are coplanar


def convert_lights(lights: Any, image_count: int) -> Array:
    """Return `lights` as (q, 3). A 3×3 array is transposed if only its columns have unit norm."""
    vectors = convert_to_array(lights, "lights")
    require(
        vectors.ndim == 2 and 3 in vectors.shape,
        f"lights has shape {vectors.shape}; it must be (q, 3)",
    )
    require(
        vectors.dtype.kind != "c",
        f"lights must be real, got dtype {vectors.dtype}; pass their real part",
    )
    is_unit = [np.allclose(np.linalg.norm(vectors, axis=axis), 1, atol=0.01) for axis in (0, 1)]
    in_columns = vectors.shape[1] != 3 or (len(vectors) == 3 and is_unit == [True, False])
    vectors = (vectors.T if in_columns else vectors).astype(float)
    require(
        len(vectors) == image_count,
        f"there are {image_count} images but {len(vectors)} lights; give one light for each",
    )
    require(
        3 <= image_count <= MAX_LIGHTS, f"there are {image_count} lights; use 3 to {MAX_LIGHTS}"
    )
    require_finite(vectors, "lights")
    is_nonzero = vectors.any(1)
    require(
        is_nonzero.all(),
        f"light {is_nonzero.argmin()} (counting from 0) is (0, 0, 0); give its direction",
    )
    directions = normalize_vectors(vectors)
    require(
        has_full_rank(directions),
        f"the {image_count} vectors of lights lie in one plane;"
        " normals require 3 linearly independent directions",
    )
    mean_z = directions[:, 2].mean()
    require(
        mean_z > 0, f"lights has mean z {mean_z:.2g}, behind the object; z must point to the camera"
    )
    return vectors


def convert_intensities(intensities: Any, image_count: int, channels: int) -> Array:
    """Return `intensities` as (q, channels), where `channels` is 1 or 3; ones for None."""
    if intensities is None:
        return np.ones((image_count, channels))
    strengths = convert_to_array(intensities, "intensities")
    require(
        strengths.shape in ((image_count,), (image_count, 1), (1, image_count), (image_count, 3)),
        f"intensities has shape {strengths.shape}; use ({image_count},) or ({image_count}, 3)",
    )
    is_valid = np.isfinite(strengths) & (strengths > 0) & (strengths.dtype.kind != "c")
    require(
        is_valid.all(),
        f"intensities must be positive and finite, got {strengths.flat[is_valid.argmin()]}",
    )
    strengths = strengths.reshape(image_count, -1).astype(float)
    return strengths.mean(1, keepdims=True) if channels == 1 else strengths * np.ones(channels)


def has_full_rank(directions: Array) -> bool:
    singular_values = np.linalg.svd(directions, compute_uv=False)
    return len(singular_values) == 3 and bool(
        singular_values[2] > MIN_SINGULAR_VALUE_RATIO * singular_values[0]
    )


def normalize_vectors(vectors: Array) -> Array:
    """Scale `vectors` (…, 3) to length 1 without overflow or underflow. Zero vectors stay 0."""
    length = np.hypot(np.hypot(vectors[..., :1], vectors[..., 1:2]), vectors[..., 2:])
    return vectors / np.where(length > 0, length, 1)


def compute_angle(first: Array, second: Array) -> Array:
    """Return the angle in degrees between vectors (…, 3) of any length."""
    cross_norm = np.linalg.norm(np.cross(first, second), axis=-1)
    return np.degrees(np.arctan2(cross_norm, np.vecdot(first, second)))

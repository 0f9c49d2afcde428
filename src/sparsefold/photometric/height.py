"""Integrate normals to heights, and remove the quadratic trend of a flat object."""

import numpy as np

from sparsefold.common.parallel import split_range
from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import Array
from sparsefold.photometric.discontinuities import add_steps, downsample_normals
from sparsefold.photometric.lights import normalize_vectors
from sparsefold.photometric.poisson import (
    MIN_NORMAL_Z,
    compute_edge_masks,
    compute_height_differences,
    solve_poisson,
)
from sparsefold.photometric.shadows import ShadowMaps, compute_coarse_stride

MAX_ITERATIONS = 100  # of conjugate gradients
ROWS_PER_CHUNK = 256  # bounds the memory of flattening


@limit_blas_threads()
def integrate_normals(
    normals: Array, shadows: ShadowMaps | None = None, *, allow_steps: bool = True
) -> Array:
    """Return heights (h, w) in pixels above the lowest point; 0 where the normal is 0.

    With `allow_steps`, the surface may have depth discontinuities, whose heights `shadows`
    constrain.
    """
    mask: Array = np.any(normals, 2)
    targets = compute_height_differences(normals)
    if allow_steps:
        add_steps(targets, normals, shadows)
    heights = solve_poisson(compute_edge_masks(mask), targets, MAX_ITERATIONS)
    heights -= heights.min(where=mask, initial=np.inf) if mask.any() else 0
    heights *= mask
    return heights


def flatten_normals(normals: Array) -> Array:
    """Subtract the slopes of the quadratic that best fits the smooth height map of `normals`."""
    stride = compute_coarse_stride(normals.shape)
    coarse = downsample_normals(normals, stride)
    mask: Array = np.any(coarse, 2)
    # Coordinates are relative to the image centre, in units of the longer side.
    size, center = max(normals.shape[:2]), (np.array(normals.shape[:2]) - 1) / 2
    rows, columns = ((np.argwhere(mask) * stride + (stride - 1) / 2 - center) / size).T
    design = np.column_stack([rows**0, rows, columns, rows**2, rows * columns, columns**2])
    heights = integrate_normals(coarse, allow_steps=False)[mask] * stride / size
    _, row_slope, column_slope, row_curvature, twist, column_curvature = np.linalg.lstsq(
        design, heights
    )[0]

    flattened, columns = np.empty_like(normals), (np.arange(normals.shape[1]) - center[1]) / size
    for span in split_range(len(normals), ROWS_PER_CHUNK):
        chunk = normals[span].copy()
        rows = (np.arange(span.start, span.stop)[:, None] - center[0]) / size
        normal_z = chunk[..., 2].clip(min=MIN_NORMAL_Z) * chunk.any(2)
        chunk[..., 0] += normal_z * (column_slope + twist * rows + 2 * column_curvature * columns)
        chunk[..., 1] -= normal_z * (row_slope + twist * columns + 2 * row_curvature * rows)
        flattened[span] = normalize_vectors(chunk)
    return flattened

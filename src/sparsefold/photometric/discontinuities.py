"""Detect depth discontinuities (steps), where one part of a surface occludes another.

Normals do not constrain a step, so plain integration spreads its height over the surrounding
surface. Here edges get a low weight at occluding contours, at the start of cast shadows, and where
the slopes have curl. The shadows' lengths then constrain the height of each step.
"""

import numpy as np
from scipy import sparse

from sparsefold.common.opencv import cv2
from sparsefold.common.tiling import sum_blocks
from sparsefold.common.validation import Array
from sparsefold.photometric.lights import normalize_vectors
from sparsefold.photometric.poisson import (
    EDGE_ENDS,
    EDGE_STARTS,
    MIN_NORMAL_Z,
    compute_edge_masks,
    compute_height_differences,
    solve_poisson,
)
from sparsefold.photometric.shadows import (
    ShadowConstraints,
    ShadowMaps,
    compute_coarse_stride,
    measure_shadow_constraints,
)

REWEIGHTING_STEPS = 6  # of the edge weights
POISSON_ITERATIONS = 25  # conjugate gradient iterations in each reweighting step
CURL_SCALE = 0.15  # sum of height differences around four pixels that halves an edge's weight
CONTOUR_SCALE = 1.0  # difference in 1 / z of an edge's two normals that halves its weight
MISFIT_SCALE = 0.5  # cells; the misfit of an edge that halves its weight
CASTER_PENALTY = 10.0  # added to an edge's inverse weight for the shadows that start there
SHADOW_WEIGHT = 0.02  # of one shadow's constraint, relative to an edge
SHADOW_RELATIVE_ERROR = 0.2  # of the height that a shadow measures
MIN_STEP_HEIGHT = 0.02  # cells; smaller steps are ignored


def add_steps(fine_differences: list[Array], normals: Array, shadows: ShadowMaps | None) -> None:
    """Detect steps on a coarse grid, and add each to the fine edge of largest normal change."""
    stride = compute_coarse_stride(normals.shape)
    coarse = downsample_normals(normals, stride)
    if min(coarse.shape[:2]) < 2:
        return
    constraints = measure_shadow_constraints(shadows)
    for axis, steps in enumerate(_find_steps(coarse, constraints)):
        axis_differences, axis_normals = (
            v.swapaxes(0, axis) for v in (fine_differences[axis], normals)
        )
        steps = steps.swapaxes(0, axis)
        rows, columns = np.nonzero(np.abs(steps) > MIN_STEP_HEIGHT)
        # The fine edges between the centres of two cells, in each of the cells' columns.
        offsets = np.arange(stride)
        fine_rows = rows[:, None] * stride + stride // 2 + offsets
        fine_rows = fine_rows.clip(max=len(axis_differences) - 1)
        for offset in offsets:
            in_bounds = columns * stride + offset < axis_differences.shape[1]
            edges, column = fine_rows[in_bounds], columns[in_bounds] * stride + offset
            normal_change = (
                axis_normals[edges + 1, column[:, None]] - axis_normals[edges, column[:, None]]
            )
            row = edges[np.arange(len(edges)), np.vecdot(normal_change, normal_change).argmax(1)]
            axis_differences[row, column] += stride * steps[rows[in_bounds], columns[in_bounds]]


def downsample_normals(normals: Array, stride: int) -> Array:
    """Return the mean direction of each block of stride² pixels."""
    return normalize_vectors(sum_blocks(normals, stride)).astype(np.float32)


def _find_steps(normals: Array, constraints: ShadowConstraints) -> list[Array]:
    """Return each edge's step: its misfit times (1 − weight) after reweighted integration."""
    targets = compute_height_differences(normals)
    edges = compute_edge_masks(np.any(normals, axis=2))
    heights = solve_poisson(edges, targets, POISSON_ITERATIONS)
    # Constrain the anchor, not the caster, which lies on the step and could disconnect.
    differences = _build_difference_matrix(constraints.anchors, constraints.ends, heights.size)
    measured_differences = (
        constraints.heights + heights.flat[constraints.anchors] - heights.flat[constraints.casters]
    )
    shadow_weights = SHADOW_WEIGHT / np.sqrt(np.bincount(constraints.anchors)[constraints.anchors])

    weights = prior_weights = _compute_edge_priors(normals, constraints)
    robust_weights = np.ones(len(measured_differences))
    for _ in range(REWEIGHTING_STEPS):
        root_weights = np.sqrt(shadow_weights * robust_weights).astype(np.float32)
        weighted_constraints = (
            sparse.csr_array(differences * root_weights[:, None]),
            (root_weights * measured_differences).astype(np.float32),
        )
        masked_weights = [weights[axis] * edges[axis] for axis in (0, 1)]
        heights = solve_poisson(
            masked_weights, targets, POISSON_ITERATIONS, weighted_constraints, heights
        )
        misfits = [np.diff(heights, axis=axis) - targets[axis] for axis in (0, 1)]
        steps = [misfits[axis] * (1 - weights[axis]) * edges[axis] for axis in (0, 1)]
        weights = [
            prior_weights[axis] / (1 + (misfits[axis] / MISFIT_SCALE) ** 2) for axis in (0, 1)
        ]
        residuals = differences @ heights.ravel() - measured_differences
        tolerances = 1 + SHADOW_RELATIVE_ERROR * constraints.heights
        robust_weights = 1 / (1 + (residuals / tolerances) ** 2) ** 2
    return steps


def _build_difference_matrix(first: Array, second: Array, size: int) -> sparse.csr_array:
    """Return the matrix that maps h to h[first] − h[second]."""
    identity = sparse.eye_array(size, dtype=np.float32, format="csr")
    return identity[first] - identity[second]


def _compute_edge_priors(normals: Array, constraints: ShadowConstraints) -> list[Array]:
    """Return edge weights: 1 on a smooth surface or crease, and near 0 where a step is likely."""
    mask: Array = np.any(normals, 2)
    vertical, horizontal = compute_height_differences(normals)
    counts = np.bincount(constraints.starts, minlength=mask.size).reshape(mask.shape)
    caster_density = cv2.blur(counts.astype(np.float32), (3, 3))
    # Height differences around four pixels sum to 0 unless a step passes between them.
    is_complete = mask[1:, 1:] & mask[1:, :-1] & mask[:-1, 1:] & mask[:-1, :-1]
    curl = (np.diff(vertical, axis=1) - np.diff(horizontal, axis=0)) * is_complete
    curl = cv2.blur(np.pad(curl, 1), (2, 2))[1:, 1:]
    penalty = (curl / CURL_SCALE) ** 4 + CASTER_PENALTY * caster_density**2
    steepness = 1 / normals[..., 2].clip(min=MIN_NORMAL_Z)
    priors = []
    for end, start in zip(EDGE_ENDS, EDGE_STARTS, strict=True):
        contour = (steepness[end] - steepness[start]) / CONTOUR_SCALE
        priors.append(1 / (1 + np.minimum(penalty[end], penalty[start]) + contour**4))
    return priors

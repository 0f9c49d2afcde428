"""Solve a weighted Poisson equation for the heights whose differences best fit the slopes.

A quantity on the edges between pixels is a pair of arrays: (h − 1, w) for vertical edges, and
(h, w − 1) for horizontal ones.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import fft, sparse
from scipy.sparse.linalg import LinearOperator, cg

from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import Array

MIN_NORMAL_Z = 0.1  # bounds the slopes, which noise dominates near an occluding contour
TOLERANCE = 1e-3  # relative residual at which conjugate gradients stops
EDGE_ENDS = (np.s_[1:, :], np.s_[:, 1:])  # the second pixel of each vertical and horizontal edge
EDGE_STARTS = (np.s_[:-1, :], np.s_[:, :-1])  # the first pixel of each


def compute_edge_masks(mask: Array) -> list[Array]:
    return [mask[end] & mask[start] for end, start in zip(EDGE_ENDS, EDGE_STARTS, strict=True)]


def compute_height_differences(normals: Array) -> list[Array]:
    """Return each edge's height difference, by the trapezoid rule. Rows run down; y points up."""
    denominator = 2 * normals[..., 2].clip(min=MIN_NORMAL_Z).astype(np.float32)
    half_slopes = (
        normals[..., axis].astype(np.float32) / (sign * denominator)
        for axis, sign in ((1, 1), (0, -1))
    )
    return [
        half_slope[EDGE_ENDS[axis]] + half_slope[EDGE_STARTS[axis]]
        for axis, half_slope in enumerate(half_slopes)
    ]


def solve_poisson(
    weights: Sequence[Array],
    targets: Sequence[Array],
    max_iterations: int,
    constraints: tuple[sparse.sparray, Array] | None = None,
    start: Array | None = None,
) -> Array:
    """Return argmin Σ weights (Δh − targets)² + ‖M h − d‖², where `constraints` is (M, d).

    It uses conjugate gradients. The preconditioner is the DCT solver, which is exact for a full
    rectangle with uniform weights.
    """
    shape = (weights[1].shape[0], weights[0].shape[1])

    def compute_divergence(flows: Iterable[Array]) -> Array:
        total = np.zeros(shape, np.float32)
        for axis, flow in enumerate(flows):
            flow = flow * weights[axis]
            total[EDGE_ENDS[axis]] += flow
            total[EDGE_STARTS[axis]] -= flow
        return total.ravel()

    def apply_laplacian(heights: Array) -> Array:
        total = compute_divergence(np.diff(heights.reshape(shape), axis=axis) for axis in (0, 1))
        if constraints is not None:
            total += constraints[0].T @ (constraints[0] @ heights)
        return total

    # Pad to fast transform lengths, unless the unpadded preconditioner is exact.
    is_uniform = constraints is None and all(weight.all() for weight in weights)
    padded_shape = shape if is_uniform else tuple(fft.next_fast_len(n, real=True) for n in shape)
    row_eigenvalues, column_eigenvalues = (
        4 * np.sin(np.pi * np.arange(n, dtype="f") / (2 * n)) ** 2 for n in padded_shape
    )
    spectrum = row_eigenvalues[:, None] + column_eigenvalues
    spectrum[0, 0] = np.inf

    def apply_preconditioner(residual: Array) -> Array:
        modes = fft.dctn(residual.reshape(shape), s=padded_shape, workers=get_thread_count())
        modes /= spectrum
        heights = fft.idctn(modes, overwrite_x=True, workers=get_thread_count())
        return heights[: shape[0], : shape[1]].ravel()

    target = compute_divergence(targets)
    if constraints is not None:
        target += constraints[0].T @ constraints[1]
    system, inverse = (
        LinearOperator((target.size,) * 2, matvec, dtype="f")
        for matvec in (apply_laplacian, apply_preconditioner)
    )
    initial = None if start is None else start.ravel()
    heights, _ = cg(system, target, initial, rtol=TOLERANCE, maxiter=max_iterations, M=inverse)
    return heights.reshape(shape)

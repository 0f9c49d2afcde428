"""Combine the network's estimate with that of total variation (TV).

Their errors differ, so a mean weighted by their inverse variances is more accurate than either. TV
starts from the network's image, and keeps its residual as the noise level.
"""

import math

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.imaging.reconstruction.imaging_operator import OperatorStep
from sparsefold.imaging.reconstruction.total_variation import (
    TvSolver,
    compute_alignment,
    compute_edge_directions,
    compute_gradient,
    compute_magnitudes,
)

FUSION_ITERATIONS = 40
CONVERGED_ITERATIONS = 150
# The next two were fitted on held-out training images.
MIN_ALIGNMENT = 0.2  # of a guide's edges with the image's, below which TV ignores the guide
TV_ERROR_FACTOR = 4.0  # TV's own squared error, relative to its squared distance from the network
MAX_EDGE_RATIO = 0.5  # edge pixels for each measurement, below which a TV solution is exact
EDGE_SIGNIFICANCE = 3.0  # standard errors, above which the network's gradient counts as an edge
FLAT_GRADIENT = 0.02  # relative to TV's threshold θ; a smaller gradient counts as 0
HELD_OUT_FRACTION = 0.03  # of the measurements, without which an exact solution must not change
MAX_VARIANCE_RATIO = 0.1  # of the variance that this change implies to the network's
EXACT_ROUNDS = 5  # of FUSION_ITERATIONS each
MIN_EDGE_DECAY = 0.8  # the search ends once a round keeps more than this fraction of the edges


def fuse_with_tv(
    step: OperatorStep, x: Array, variance: Array, guide: Array, max_residual: float, method: str
) -> tuple[Array, Array]:
    """Return the image of `method` and its variance, from the network's `x` and `variance`."""
    directions = compute_edge_directions(guide)
    alignment = compute_alignment(x, directions)
    solver = TvSolver(step, x, max_residual, directions if alignment > MIN_ALIGNMENT else None)
    change = solver.iterate(CONVERGED_ITERATIONS if method == "tv" else FUSION_ITERATIONS) - x
    squares = np.abs(change) ** 2
    if method == "tv":
        # The network approximates the posterior mean, so the distance from it adds to the variance.
        return x + change, variance + squares
    weight = variance.sum() / (variance.sum() + TV_ERROR_FACTOR * squares.sum())
    return x + weight * change, variance


def solve_piecewise_constant(
    step: OperatorStep, x: Array, variance: Array
) -> tuple[Array, Array] | None:
    """Return the exact image and its variance if TV finds one near `x`, otherwise None.

    An image that fits y with far fewer edges than there are measurements is the true one, if it
    stays the same without some of them. The network only approximates such an image.
    """
    max_edge_count = MAX_EDGE_RATIO * step.y.size / (1 + step.operator.splits_parts)

    def count_edges(image: Array, threshold: Array | float) -> int:
        return int(np.sum(compute_magnitudes(compute_gradient(image)) > threshold))

    if count_edges(x, EDGE_SIGNIFICANCE * np.sqrt(variance)) > max_edge_count:
        return None
    solver, edge_count = TvSolver(step, x, 0, None), math.inf
    for _ in range(EXACT_ROUNDS):
        x = solver.iterate(FUSION_ITERATIONS)
        previous_count, edge_count = edge_count, count_edges(x, FLAT_GRADIENT * solver.threshold)
        if edge_count > max(max_edge_count, MIN_EDGE_DECAY * previous_count):
            return None
    if edge_count > max_edge_count:
        return None
    is_used = np.random.default_rng(0).random(step.y.shape) > HELD_OUT_FRACTION
    change = solver.iterate(2 * FUSION_ITERATIONS, is_used) - x
    exact_variance = np.abs(change) ** 2 / HELD_OUT_FRACTION
    is_stable = exact_variance.sum() < MAX_VARIANCE_RATIO * variance.sum()
    return (x, exact_variance) if is_stable else None

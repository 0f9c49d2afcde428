"""Least squares on a support, and its use to refine noiseless results to double precision."""

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.parallel import raise_if_cancelled, split_range
from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.dense import DenseOperator
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.estimates import Estimates

MAX_REFINED_ERROR = 1e-3  # below this relative error, the support is assumed to be correct
FLOAT64_ROUNDING = 1e-15  # for ‖y‖ = 1
FLOAT32_RESIDUAL = 1e-6  # the smallest residual norm that the error estimates assume
MAX_ITERATIONS = 200  # of conjugate gradients
MAX_REFINEMENT_ROUNDS = 4  # each may add one missed entry to a support
GRAM_CHUNK_ENTRIES = 100_000  # entries of the Gram matrices in one chunk, which stay in cache
RIDGE = 1e-12  # regularises linearly dependent columns


class LeastSquaresRefinement(RecoveryAlgorithm):
    """Least squares on each support, extended by entries too small to detect in float32."""

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        operator, rows = self.problem.dense, np.flatnonzero(estimates.error < MAX_REFINED_ERROR)
        y_norms, factors = np.linalg.norm(y[rows], axis=1, keepdims=True), operator.factors
        y, x = y[rows] / y_norms, estimates.x[rows] / y_norms / np.where(factors > 0, factors, 1)
        initial_norms = np.linalg.norm(y - operator.forward(x), axis=1)
        support, pending = x != 0, np.arange(len(x))
        for _ in range(MAX_REFINEMENT_ROUNDS):
            start = x[pending]
            if operator.can_store_gram:
                _apply_newton_step(operator, y[pending], start, support[pending])
            x[pending], residual = run_conjugate_gradients(
                operator, y[pending], start, support[pending]
            )
            correlations = np.abs(operator.adjoint(residual))
            norms = np.linalg.norm(residual, axis=1)
            # A column that explains much of the residual is a missed entry, not noise.
            is_explained = correlations.max(1, initial=0) > 0.5 * norms
            has_missed_entry = (norms > 100 * FLOAT64_ROUNDING) & is_explained
            pending = pending[has_missed_entry]
            support[pending, correlations[has_missed_entry].argmax(1)] = True
        x[np.abs(x) < 100 * FLOAT64_ROUNDING] = 0
        final_norms = np.linalg.norm(y - operator.forward(x), axis=1) + FLOAT64_ROUNDING
        estimates.x[rows] = self.problem.prior.penalty.project_feasible(x) * factors * y_norms
        estimates.error[rows] *= np.minimum(
            final_norms / initial_norms.clip(min=FLOAT32_RESIDUAL), 1
        )


def _apply_newton_step(operator: DenseOperator, y: Array, x: Array, support: Array) -> None:
    """x_S += (A_SᴴA_S)⁻¹A_Sᴴr, after which conjugate gradients need few iterations or none."""
    gradient, sizes = operator.adjoint(y - operator.forward(x)), support.sum(1)
    for size in np.unique(sizes[sizes > 0]).tolist():
        same_size = np.flatnonzero(sizes == size)
        for chunk in split_range(len(same_size), max(GRAM_CHUNK_ENTRIES // size**2, 1)):
            rows = same_size[chunk, None]
            entries = np.nonzero(support[same_size[chunk]])[1].reshape(-1, size)
            flat_indices = operator.gram.shape[1] * entries[..., None] + entries[:, None]
            gram = operator.gram.take(flat_indices) + RIDGE * np.eye(size)
            x[rows, entries] += np.linalg.solve(gram, gradient[rows, entries, None])[..., 0]


def run_conjugate_gradients(
    operator: LinearOperator,
    y: Array,
    x: Array,
    support: Array,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Array, Array]:
    """Run CGLS (Hestenes and Stiefel 1952) from `x` on `support`. Return x and the residual."""
    residual, direction = y - operator.forward(x), np.zeros_like(x)
    previous_slope = np.ones((len(x), 1), x.real.dtype)
    is_active, tiny = np.ones((len(x), 1), bool), np.finfo(x.dtype).tiny
    for _ in range(max_iterations):
        raise_if_cancelled()
        gradient = operator.adjoint(residual) * support
        slope = compute_squared_norms(gradient)[:, None]
        # The method diverges once the gradient is below the rounding error of the residual.
        rounding = FLOAT64_ROUNDING**2 * (0.01 + 1e4 * compute_squared_norms(residual)[:, None])
        is_active &= slope > rounding
        if not is_active.any():
            break
        direction = (gradient + slope / previous_slope * direction) * is_active
        previous_slope, measured = slope + tiny, operator.forward(direction)
        step_size = slope / (compute_squared_norms(measured)[:, None] + tiny) * is_active
        x, residual = x + step_size * direction, residual - step_size * measured
    return x, residual

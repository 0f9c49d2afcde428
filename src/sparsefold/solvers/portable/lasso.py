"""The interface of the Lasso algorithms, and their stopping rule: the relative duality gap."""

from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator
from sparsefold.priors.penalty import Penalty
from sparsefold.solvers.algorithm import Algorithm
from sparsefold.solvers.portable.least_squares import run_conjugate_gradients
from sparsefold.solvers.problem import Problem

FEASIBILITY_TOLERANCE = 1e-10  # the |aᴴr| that rounding leaves on an unpenalised column


class LassoBatch(NamedTuple):
    """Signals scaled to ‖y‖ = 1, for scaled columns, so the penalty has weights (N, n)."""

    y: Array
    penalty: Penalty

    def select(self, rows: Array) -> LassoBatch:
        return LassoBatch(self.y[rows], self.penalty.select_rows(rows))


class StoppingRule(NamedTuple):
    tol: float  # of the relative duality gap
    max_iterations: int


class ResidualSummary(NamedTuple):
    """The products of r = y − A x that the duality gap needs."""

    gradient: Array  # Aᴴr
    misfit: Array  # ‖r‖²
    overlap: Array  # r·y

    @staticmethod
    def from_residual(operator: LinearOperator, y: Array, residual: Array) -> ResidualSummary:
        misfit, overlap = compute_squared_norms(residual), np.vecdot(residual, y).real
        return ResidualSummary(operator.adjoint(residual), misfit, overlap)

    @staticmethod
    def from_correlations(x: Array, b: Array, gradient: Array, energy: Array) -> ResidualSummary:
        """Compute the summary of a real problem from b = Aᵀy and `energy` = ‖y‖²."""
        overlap = energy - np.vecdot(x, b)
        return ResidualSummary(gradient, (overlap - np.vecdot(x, gradient)).clip(min=0), overlap)


class LassoIterate(NamedTuple):
    """x, with its residual summary or duality gap if the algorithm computed them."""

    x: Array
    residual: ResidualSummary | None = None
    gap: Array | None = None  # the last algorithm of every plan sets it


class LassoAlgorithm(Algorithm):
    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return problem.is_matrix and not problem.snapshot_count

    def solve(self, batch: LassoBatch, start: LassoIterate, stopping: StoppingRule) -> LassoIterate:
        """Improve `start`, whose x may be overwritten."""
        raise NotImplementedError


class LassoProgress(NamedTuple):
    gap: Array
    gradient: Array  # Aᴴr
    completed: int = 0  # iterations
    remaining: int = 0


def compute_duality_gap(
    operator: LinearOperator, batch: LassoBatch, x: Array, residual: ResidualSummary | None = None
) -> LassoProgress:
    """Return the gap divided by the objective, at the residual scaled to be dual feasible."""
    y, penalty = batch
    residual = residual or ResidualSummary.from_residual(operator, y, y - operator.forward(x))
    primal = residual.misfit / 2 + penalty.evaluate(x)
    dual_point, is_feasible = residual, np.ones(len(x), bool)
    if not penalty.weights.all():
        dual_point, is_feasible = _project_out_free_columns(operator, batch, x, residual)
    gradient, misfit, overlap = dual_point
    scale = is_feasible / penalty.compute_dual_norm(gradient).clip(min=1)
    dual = scale * overlap - scale**2 * misfit / 2 - penalty.evaluate_conjugate(gradient, scale)
    gap = (primal - dual).clip(min=0) / primal.clip(min=FEASIBILITY_TOLERANCE**2)
    return LassoProgress(gap, residual.gradient)


class IterativeLassoAlgorithm[State: NamedTuple](LassoAlgorithm):
    """Runs rounds of iterations until the duality gap is small. Converged signals leave the batch.

    A `State` holds one row for each signal in every field, and its first field is x.
    """

    def _create_state(self, batch: LassoBatch, x: Array, gradient: Array) -> State:
        raise NotImplementedError

    def _advance(
        self, batch: LassoBatch, state: State, progress: LassoProgress
    ) -> tuple[State, int]:
        """Run one round. Return the next state and the number of iterations."""
        raise NotImplementedError

    def solve(self, batch: LassoBatch, start: LassoIterate, stopping: StoppingRule) -> LassoIterate:
        operator, x, completed = self.problem.scaled, start.x, 0
        gap, gradient, *_ = compute_duality_gap(operator, batch, x, start.residual)
        gaps, rows = gap, np.arange(len(x))
        state: State | None = None
        while True:
            is_active = (gap > stopping.tol) & (completed < stopping.max_iterations)
            if state:
                gaps[rows], x[rows[~is_active]] = gap, state[0][~is_active]
            if not is_active.any():
                return LassoIterate(x, gap=gaps)
            if not is_active.all():
                rows, gap, gradient = rows[is_active], gap[is_active], gradient[is_active]
                batch = batch.select(is_active)
                state = state and state._make(v[is_active] for v in state)
            state = state or self._create_state(batch, x[rows], gradient)
            progress = LassoProgress(gap, gradient, completed, stopping.max_iterations - completed)
            state, iteration_count = self._advance(batch, state, progress)
            gap, gradient, *_ = compute_duality_gap(operator, batch, state[0])
            completed += iteration_count


def _project_out_free_columns(
    operator: LinearOperator, batch: LassoBatch, x: Array, residual: ResidualSummary
) -> tuple[ResidualSummary, Array]:
    """No scaling makes r dual feasible for a column of weight 0, so r is projected off them."""
    y, penalty = batch
    is_free = penalty.weights == 0
    is_binding = is_free & penalty.find_binding(x, residual.gradient)
    _, projected_residual = run_conjugate_gradients(operator, y, x, is_binding)
    projected = ResidualSummary.from_residual(operator, y, projected_residual)
    violation = penalty.compute_magnitudes(projected.gradient).max(1, where=is_free, initial=0)
    return projected, violation < FEASIBILITY_TOLERANCE

"""The base class of the Lasso kernels that work on a stored real Gram matrix."""

from sparsefold.common.validation import Array
from sparsefold.operators.dense import MAX_GRAM_COLUMNS
from sparsefold.solvers.portable.lasso import (
    LassoAlgorithm,
    LassoBatch,
    LassoIterate,
    StoppingRule,
    compute_duality_gap,
)
from sparsefold.solvers.problem import Problem


def has_real_separable_penalty(problem: Problem) -> bool:
    """Return whether x is real and its penalty is a weighted ℓ1 norm, possibly with x ≥ 0."""
    return not (problem.prior.is_complex or problem.prior.has_side or problem.is_grouped)


class GramLassoAlgorithm(LassoAlgorithm):
    """A kernel stops on the optimality conditions, so a later stage checks the duality gap."""

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        is_small = problem.sensing.shape[1] <= MAX_GRAM_COLUMNS
        return problem.is_matrix and is_small and has_real_separable_penalty(problem)

    def solve(self, batch: LassoBatch, start: LassoIterate, stopping: StoppingRule) -> LassoIterate:
        x = start.x
        if not x.any():
            return self._minimize(batch, x, stopping)
        rows = compute_duality_gap(self.problem.dense, batch, x).gap > stopping.tol
        x[rows] = self._minimize(batch.select(rows), x[rows], stopping).x
        return LassoIterate(x)

    def _minimize(self, batch: LassoBatch, x: Array, stopping: StoppingRule) -> LassoIterate:
        raise NotImplementedError

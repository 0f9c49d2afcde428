"""The fallback for signals on which VAMP or a network has diverged."""

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.priors.penalty import NonnegativePenalty
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.estimates import MAX_OK_ERROR, Estimates
from sparsefold.solvers.portable.admm import Admm
from sparsefold.solvers.portable.lasso import LassoBatch, LassoIterate, StoppingRule
from sparsefold.solvers.portable.wiener import WienerFilter

MAX_VAMP_RESIDUAL = 0.5  # ‖r‖/‖y‖ above which the dense estimate is better than a failed VAMP
REPAIR_PENALTY = 0.01  # of the non-negative Lasso, in units of the RMS of y
REPAIR_STOPPING = StoppingRule(tol=0.01, max_iterations=500)


class DivergenceRepair(RecoveryAlgorithm):
    """Replaces a diverged x by the Wiener estimate or, for x ≥ 0, by a Lasso solution."""

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        if len(rows := np.flatnonzero(~(estimates.error < MAX_OK_ERROR))):
            is_valid = self.repair_rows(y, estimates.x, rows, MAX_VAMP_RESIDUAL)
            estimates.error[rows[~is_valid]] = np.inf

    def repair_rows(self, y: Array, x: Array, rows: Array, max_residual: float) -> Array:
        """Replace those `rows` of `x` with ‖r‖/‖y‖ ≥ `max_residual`. Return which were kept."""
        operator = self.problem.dense
        (m, n), factors = operator.shape, operator.factors
        y, snapshots = y[rows].reshape(-1, m), x[rows].reshape(-1, n)
        y_norms = np.linalg.norm(y, axis=1, keepdims=True).clip(min=1e-150)  # a snapshot may be 0
        with np.errstate(all="ignore"):
            residual = y - operator.forward(np.where(factors > 0, snapshots / factors, 0))
            is_valid = np.linalg.norm(residual / y_norms, axis=1) < max_residual
        if not is_valid.all():
            replacement = self._estimate((y / y_norms)[~is_valid])
            snapshots[~is_valid] = replacement * y_norms[~is_valid] * factors
            x[rows] = snapshots.reshape(len(rows), -1)
        return is_valid.reshape(len(rows), -1).all(1)

    def _estimate(self, y: Array) -> Array:
        if not self.problem.prior.penalty.nonnegative:
            wiener = WienerFilter(self.problem)
            return wiener.estimate(y, wiener.fit(y))[0]
        m, n = self.problem.dense.shape
        penalty = NonnegativePenalty(np.full((len(y), n), REPAIR_PENALTY / np.sqrt(m)))
        start = LassoIterate(np.zeros((len(y), n)))
        return Admm(self.problem).solve(LassoBatch(y, penalty), start, REPAIR_STOPPING).x

"""The last step of every plan for a matrix, which completes the error estimate."""

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.error_estimation import normalize_by_truth
from sparsefold.solvers.estimates import AMBIGUOUS, Estimates
from sparsefold.solvers.problem import Problem


class ErrorNormalization(RecoveryAlgorithm):
    """Adds the error of zero and collinear columns, and makes the error relative to the truth."""

    def __init__(self, problem: Problem) -> None:
        self.collinear, self.unobserved_error = problem.collinear_columns, 0.0
        if self.collinear and not (is_observed := self.collinear.factors > 0).all():
            # The entry of a zero column is assumed to be as large as any other.
            log_odds = problem.prior.log_odds
            odds = np.ones(len(is_observed)) if log_odds is None else np.exp(log_odds)
            self.unobserved_error = odds[~is_observed].sum() / odds[is_observed].sum()

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        squared_error = np.square(np.fmin(estimates.error, 1e9))
        unobserved_error = np.full(len(y), self.unobserved_error)
        if self.collinear and len(self.collinear.columns):
            collinear_error = self.collinear.distribute(estimates.x)
            unobserved_error += collinear_error / (compute_squared_norms(estimates.x) + 1e-300)
        estimates.cause[unobserved_error > squared_error] = AMBIGUOUS
        estimates.error[:] = normalize_by_truth(squared_error + unobserved_error)

"""Bayesian pursuit, for matrices that are too coherent for VAMP and for signals on which it fails.

It searches from the support of a Lasso solution and, for an uncertain signal, from a larger
support too. The error estimate weighs every visited alternative: other supports, and a dense x.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import sigmoid
from sparsefold.compiled.vectors import allocate_padded
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import open_stop_flag
from sparsefold.solvers.estimates import AMBIGUOUS, DENSE, NOISY, Estimates
from sparsefold.solvers.kernels.active_set import solve_active_set
from sparsefold.solvers.kernels.support_search import (
    EXCLUDED_LOG_ODDS,
    TEMPERATURE,
    SearchBatch,
    SearchProblem,
    SearchState,
    search_supports,
)
from sparsefold.solvers.kernels.tableau import ColumnProducts, Tableau
from sparsefold.solvers.portable.admm import Admm
from sparsefold.solvers.portable.lasso import LassoBatch, LassoIterate, StoppingRule
from sparsefold.solvers.portable.wiener import GaussianFit, WienerFilter
from sparsefold.solvers.problem import Problem
from sparsefold.solvers.pursuit_parameters import (
    MAX_SUPPORT_RATIO,
    RETRY_ERROR_SMALL_PROBLEM,
    SMALL_PROBLEM_COLUMNS,
)


class SearchStart(NamedTuple):
    initializer: float | Array  # a Lasso penalty in units of the RMS of y, or supports (N, n)
    max_noise_fraction: float = 1.0  # of ‖y‖², that the first climb attributes to noise


FIRST_START = SearchStart(0.3)
SECOND_START = SearchStart(0.015, 1e-3)
RETRY_ERROR = 0.04  # above this relative error, SECOND_START is tried
LOG_EVIDENCE_MARGIN = 10.0  # within this, neither the sparse nor the dense model clearly wins
SIDE_LOG_ODDS = 4.0  # added where the side information is large
MAX_ENERGY = 1e4  # ‖x‖² for ‖y‖ = 1; above it, entries only cancel each other
MIN_RETRY_MISFIT = 1e-6  # the smallest ‖r‖² that is assumed after a numerical failure
START_TOLERANCE = 0.01  # of the initial Lasso


class Pursuit(RecoveryAlgorithm):
    """Stops when no change of one entry, and no exclusion of one, raises the probability."""

    def __init__(self, problem: Problem) -> None:
        self.prior, self.operator = prior, operator = problem.prior, problem.dense
        self.wiener, self.admm = WienerFilter(problem), Admm(problem)
        self.error_weights, (m, n) = problem.error_weights, operator.shape
        self.retry_error = RETRY_ERROR_SMALL_PROBLEM if n <= SMALL_PROBLEM_COLUMNS else RETRY_ERROR
        rank = len(operator.svd.power)
        self.max_support = max(min(rank, int(MAX_SUPPORT_RATIO * m)), min(m - 1, 1))
        self.gram, self.matrix = operator.get_gram_or_matrix(operator.dtype)
        # The density of a half-Gaussian is twice that of the Gaussian.
        log_odds = np.log(2) * prior.penalty.nonnegative
        log_odds += 0 if prior.log_odds is None else prior.log_odds
        self.log_odds = np.where(operator.factors > 0, log_odds, EXCLUDED_LOG_ODDS)[None]

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return problem.is_matrix and not problem.is_grouped

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        self.search(
            y, estimates, None if side is None else SIDE_LOG_ODDS * find_large_entries(side)
        )

    def search(
        self,
        y: Array,
        estimates: Estimates,
        extra_log_odds: Array | None,
        initial_supports: Sequence[Array] = (),
        min_noise_deviation: Array | float = 0.0,
    ) -> None:
        """Fill `estimates`, searching also from each of `initial_supports`, which are (N, n)."""
        y_norms = np.linalg.norm(y, axis=1)
        y = y / y_norms[:, None]
        log_odds = self.log_odds if extra_log_odds is None else self.log_odds + extra_log_odds
        min_noise = np.square(np.maximum(self.prior.noise or 0, min_noise_deviation) / y_norms)
        dense = self.wiener.fit(y, min_noise)
        max_noise = np.minimum(
            dense.max_noise, np.inf if self.prior.noise is None else 2 * min_noise
        )
        noise_bounds = np.column_stack([min_noise, max_noise])
        best = self._search(y, log_odds, noise_bounds, FIRST_START)
        for support in initial_supports:
            other = self._search(y, log_odds, noise_bounds, SearchStart(support))
            self._merge_searches(best, np.arange(len(y)), other)
        max_error = self.retry_error**2 * self._compute_energy(best.x)
        is_uncertain = ~(best.noise_error + best.support_error < max_error)
        dense_advantage = dense.evidence - best.evidence
        is_uncertain |= dense_advantage > -LOG_EVIDENCE_MARGIN
        if len(rows := np.flatnonzero(is_uncertain & (dense_advantage < 2 * LOG_EVIDENCE_MARGIN))):
            other = self._search(
                y[rows], log_odds[rows % len(log_odds)], noise_bounds[rows], SECOND_START
            )
            self._merge_searches(best, rows, other)
        error = best.noise_error + best.support_error
        estimates.cause[:] = np.where(best.support_error > best.noise_error, AMBIGUOUS, NOISY)
        self._weigh_dense_alternative(y, dense, best, error, estimates.cause)
        estimates.error[:] = np.sqrt(error / (self._compute_energy(best.x) + 1e-300))
        estimates.error[~best.x.any(1)] = np.inf
        estimates.x[:] = best.x * self.operator.factors * y_norms[:, None]
        estimates.iterations[:] = best.move_counts

    def _compute_energy(self, x: Array) -> Array:
        return np.square(np.abs(x)) @ self.error_weights

    def _search(
        self, y: Array, log_odds: Array, noise_bounds: Array, start: SearchStart
    ) -> SearchBatch:
        m, b, initializer = y.shape[1], self.operator.adjoint(y), start.initializer
        if isinstance(initializer, float):
            x = self._solve_lasso(y, b, initializer)
        else:
            x = initializer.astype(b.dtype)
        noise_bounds = np.minimum(noise_bounds, [np.inf, start.max_noise_fraction / m])
        batch = SearchBatch(b, log_odds.astype(np.float32), noise_bounds, x, *np.zeros((5, len(b))))
        products, state = self._allocate_workspace()
        scale, nonnegative = self.wiener.likelihood_scale, self.prior.penalty.nonnegative
        with open_stop_flag() as stop_flag:
            problem = SearchProblem(products, self.error_weights, m, scale, nonnegative, stop_flag)
            search_supports(problem, state, batch)
        with np.errstate(all="ignore"):
            misfit = compute_squared_norms(y - self.operator.forward(x))
            is_valid = (misfit < batch.max_misfit + 1e-9) & (compute_squared_norms(x) < MAX_ENERGY)
        is_valid &= np.isfinite(batch.evidence + batch.noise_error + batch.support_error)
        if len(rows := np.flatnonzero(~is_valid)):
            # Rounding has corrupted Σ. More noise means a larger ridge, which keeps it accurate.
            noise_bounds = noise_bounds[rows]
            noise_bounds[:, 0] = np.maximum(100 * noise_bounds[:, 0], MIN_RETRY_MISFIT / m)
            if not isinstance(initializer, float):
                start = start._replace(initializer=initializer[rows])
            retried = self._search(y[rows], log_odds[rows % len(log_odds)], noise_bounds, start)
            _copy_results(batch, rows, retried, slice(None))
        return batch

    def _solve_lasso(self, y: Array, b: Array, lam: float) -> Array:
        """Return an approximate Lasso solution, whose support starts the search."""
        penalty = self.prior.penalty.replace_weights(np.full(b.shape, lam / np.sqrt(y.shape[1])))
        if b.dtype.kind == "f" and self.operator.can_store_gram:
            stopping = StoppingRule(START_TOLERANCE, 2 * self.max_support)
            return solve_active_set(self.operator, b, penalty, stopping)
        start, stopping = LassoIterate(np.zeros_like(b)), StoppingRule(START_TOLERANCE, 100)
        x = self.admm.solve(LassoBatch(y, penalty), start, stopping).x
        x[np.abs(x) < np.sort(np.abs(x), 1)[:, -self.max_support, None]] = 0
        return x

    def _allocate_workspace(self) -> tuple[ColumnProducts, SearchState]:
        (m, n), dtype, capacity = self.operator.shape, self.operator.dtype, self.max_support + 1
        positions = np.arange(max(m, capacity), dtype=np.uint32)
        vectors = (allocate_padded(length, dtype) for length in (m, capacity, n))
        return ColumnProducts(self.gram, self.matrix, positions, *vectors), SearchState(
            current=Tableau.allocate(self.max_support, n, dtype),
            best=Tableau.allocate(self.max_support, n, dtype),
            scalars=np.zeros(5),
            log_odds=np.zeros(n, np.float32),
            candidate_log_odds=np.zeros(n, np.float32),
            scores=np.zeros(n, np.float32),
            entries=np.zeros(capacity, np.uint32),
            alternative_gains=np.zeros(capacity),
            x=np.zeros(n, dtype),
            alternative=np.zeros(n, dtype),
        )

    def _merge_searches(self, best: SearchBatch, rows: Array, other: SearchBatch) -> None:
        """Keep the more probable result in `best`, and add the other to its support error."""
        advantage = other.evidence - best.evidence[rows]
        distance = self._compute_energy(other.x - best.x[rows])
        _copy_results(best, rows[advantage > 0], other, advantage > 0)
        best.support_error[rows] += sigmoid(-np.abs(advantage) / TEMPERATURE) * distance
        best.move_counts[rows] += other.move_counts

    def _weigh_dense_alternative(
        self, y: Array, dense: GaussianFit, best: SearchBatch, error: Array, cause: Array
    ) -> None:
        """Add the dense model to `error`, and adopt its x where it is the more probable."""
        advantage = dense.evidence - best.evidence
        rows = np.flatnonzero(~(advantage < -20 * TEMPERATURE))
        if not len(rows):
            return
        x, dense_error = self.wiener.estimate(y[rows], GaussianFit(*(v[rows] for v in dense)))
        probability, is_dense = sigmoid(advantage[rows] / TEMPERATURE), ~(advantage[rows] < 0)
        distance = self._compute_energy(x - best.x[rows])
        error_if_sparse = error[rows] + probability * (distance + dense_error)
        error_if_dense = dense_error + (1 - probability) * (distance + error[rows])
        cause[rows[is_dense]] = DENSE
        is_adopted = is_dense & (not self.prior.penalty.nonnegative)
        best.x[rows[is_adopted]] = x[is_adopted]
        error[rows] = np.where(is_adopted, error_if_dense, error_if_sparse)


def find_large_entries(side: Array) -> Array:
    """Return where the magnitude of `side` exceeds 3 times the median of its row."""
    magnitudes = np.abs(side)
    return magnitudes > 3 * np.median(magnitudes, -1, keepdims=True)


def _copy_results(
    destination: SearchBatch, rows: Array, source: SearchBatch, source_rows: Array | slice
) -> None:
    for name in ("x", "evidence", "noise_error", "support_error"):
        getattr(destination, name)[rows] = getattr(source, name)[source_rows]

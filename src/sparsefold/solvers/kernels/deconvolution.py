"""The default solver for a long convolution: a Lasso on the trace, then pursuit on each block.

Each block is searched with the rest of the trace fixed, so the time is linear in its length.
"""

from functools import cached_property

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import run_in_batches
from sparsefold.solvers.error_estimation import normalize_by_truth
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.kernels.block_descent import BlockDescent
from sparsefold.solvers.kernels.pursuit import Pursuit, find_large_entries
from sparsefold.solvers.portable.lasso import LassoBatch
from sparsefold.solvers.problem import Problem, Task

PENALTY_PER_DEVIATION = 1.0  # the Lasso's penalty, in standard deviations of the residual
INITIAL_PENALTY = 0.3  # in units of the RMS of y
MIN_PENALTY = 1e-3  # likewise
MAX_SWEEPS = 8  # of the Lasso
MAX_PASSES = 6  # of pursuit
KKT_TOLERANCE = 0.05  # of the Lasso, relative to its penalty
MIN_PROGRESS_RATIO = 0.6  # a residual that falls below this fraction gets another sweep or pass
MAX_LEAKAGE = 1e-3  # the largest error assumed for neighbouring blocks, relative to the RMS of y
DILATION_RADIUS = 2  # entries added on each side of a spike, for a second initial support
MAX_DISPLACED_FRACTION = 0.2  # with more uncertain spike mass, no search beats the x ≥ 0 Lasso
MAX_DISPLACEMENT = 3  # samples by which the position of a spike may be wrong
MIN_SIDE_SCORE = 5.0  # standard deviations by which the side's overlap with x must exceed chance


class Deconvolution(RecoveryAlgorithm):
    batch_size = 1

    def __init__(self, problem: Problem) -> None:
        self.prior, self.descent = problem.prior, BlockDescent(problem)
        self.blocks, self.operator = self.descent.blocks, self.descent.operator
        # The margin on each side of a block is searched, but its result is discarded.
        self.margin = min(self.blocks.radius, self.blocks.length // 2) // 2 + 8
        self.window_length = self.blocks.length + 2 * self.margin

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return not problem.prior.is_complex and problem.blocks is not None

    @cached_property
    def _pursuit(self) -> Pursuit:
        matrix = self.blocks.build_interior_matrix(self.window_length)
        return Pursuit(Problem(Task.RECOVER, matrix, self.prior))

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        for row in range(len(y)):
            side_mask = None if side is None else find_large_entries(side[row])
            self._solve_trace(y[row], side_mask, estimates.select(slice(row, row + 1)))

    def _solve_trace(self, y: Array, side_mask: Array | None, estimates: Estimates) -> None:
        x, residual = self._solve_scaled_lasso(y[None])
        if side_mask is not None and not _is_informative(side_mask, x):
            side_mask = None
        if self.prior.penalty.nonnegative and side_mask is None:
            smoothed, displaced = self._smooth_spikes(x, float(np.mean(np.square(residual))))
            if displaced > MAX_DISPLACED_FRACTION:
                estimates.x[0], estimates.error[:] = smoothed, min(np.sqrt(2 * displaced), 1)
                return
        max_leakage = MAX_LEAKAGE * np.linalg.norm(y) / np.sqrt(len(y))
        for index in range(MAX_PASSES):
            previous_norm = np.linalg.norm(residual)
            error = self._search_blocks(x, residual, side_mask, max_leakage, index, estimates)
            residual = y - self.blocks.convolution.forward(x[None])[0]
            if index and not np.linalg.norm(residual) < MIN_PROGRESS_RATIO * previous_norm:
                break
        estimates.x[0] = x
        estimates.error[:] = normalize_by_truth(error / compute_squared_norms(x)) if x.any() else 1

    def _solve_scaled_lasso(self, y: Array) -> tuple[Array, Array]:
        """Return x and the residual. The penalty tracks the residual norm (Sun and Zhang 2012)."""
        y_norm, descent = np.linalg.norm(y), self.descent
        y, x, penalty = y / y_norm, np.zeros_like(y), INITIAL_PENALTY
        for index in range(MAX_SWEEPS):
            weights = np.full(y.shape, penalty / np.sqrt(y.shape[1]))
            batch = LassoBatch(y, self.prior.penalty.replace_weights(weights))
            if descent.decay:
                x = descent.solve_by_pooling(batch)
            else:
                descent.run_sweep(batch, x, index, KKT_TOLERANCE)
            residual, previous_penalty = y - self.operator.forward(x), penalty
            penalty = max(PENALTY_PER_DEVIATION * float(np.linalg.norm(residual)), MIN_PENALTY)
            is_stable = MIN_PROGRESS_RATIO < penalty / previous_penalty < 1 / MIN_PROGRESS_RATIO
            if (index or descent.decay) and is_stable:
                break
        return x[0] * self.operator.factors * y_norm, residual[0] * y_norm

    def _smooth_spikes(self, x: Array, noise: float) -> tuple[Array, float]:
        """Spread each spike over its neighbours by likelihood. Also return the moved fraction."""
        (spikes,), shifts = np.nonzero(x), np.arange(-MAX_DISPLACEMENT, MAX_DISPLACEMENT + 1)
        distances = 1 - np.pad(self.blocks.cosines, (0, MAX_DISPLACEMENT))[np.abs(shifts)]
        energies = np.square(x[spikes] / self.operator.factors[spikes])
        masses = np.exp(-np.outer(energies / (noise + 1e-300), distances.clip(min=0)))
        masses *= x[spikes, None] / masses.sum(1, keepdims=True)
        indices = (spikes[:, None] + shifts).clip(0, len(x) - 1)
        displaced = 1 - np.abs(masses[:, MAX_DISPLACEMENT]).sum() / (np.abs(x).sum() + 1e-300)
        return np.bincount(indices.ravel(), masses.ravel(), len(x)), displaced

    def _search_blocks(
        self,
        x: Array,
        residual: Array,
        side_mask: Array | None,
        max_leakage: float,
        pass_index: int,
        estimates: Estimates,
    ) -> float:
        """Update `x` in place by one pass of pursuit, and return its expected squared error."""
        n, length, block_length = len(x), self.window_length, self.blocks.length
        pursuit, operator = self._pursuit, self._pursuit.operator
        starts = np.arange(-(pass_index % 2) * block_length // 2, n, block_length)[:, None]
        entries = (starts - self.margin).clip(0, n - length) + np.arange(length)
        is_kept = (entries >= starts) & (entries < starts + block_length)
        has_spikes = x[entries].any(1)
        entries, is_kept = entries[has_spikes], is_kept[has_spikes]
        # Beyond the ends of the trace the residual is 0, so the current x supplies y there.
        rows = self.blocks.list_rows(entries[:, :1], length)
        y = residual.take(rows, mode="clip") * ((rows >= 0) & (rows < n))
        # Errors outside a window act as noise in it, even if y is noiseless.
        leakage = np.sqrt(compute_squared_norms(y) / y.shape[1]).clip(max=max_leakage)
        y += operator.forward(x[entries] / operator.factors)
        windows = Estimates.allocate_for(np.zeros(entries.shape))
        # Two adjacent spikes of opposite sign mimic a wider pair, which no single move corrects.
        support = x != 0
        dilated = np.convolve(support, np.ones(2 * DILATION_RADIUS + 1), "same") > 0
        supports = [support[entries], dilated[entries]] if pass_index else []
        log_odds = None
        if side_mask is not None:
            log_odds = _estimate_log_odds(side_mask, x)[entries]
            supports.append((side_mask & dilated)[entries])

        def search_windows(batch: slice) -> None:
            initial_supports = [support[batch] for support in supports]
            extra = None if log_odds is None else log_odds[batch]
            pursuit.search(y[batch], windows.select(batch), extra, initial_supports, leakage[batch])

        run_in_batches(search_windows, len(y), operator.shape)
        x[entries[is_kept]] = windows.x[is_kept]
        errors = np.square(np.where(windows.x.any(1), windows.error, 0))
        errors *= compute_squared_norms(windows.x)
        errors *= is_kept.mean(1)
        estimates.iterations[:] += windows.iterations.sum()
        estimates.cause[:] = (
            np.bincount(windows.cause, errors + 1e-300, 2).argmax() or estimates.cause
        )
        return float(errors.sum())


def _is_informative(side_mask: Array, x: Array) -> bool:
    """Test whether the large entries of `x` lie in `side_mask` more often than by chance."""
    is_large = np.abs(x) > np.median(np.abs(x[x != 0])) if x.any() else x != 0
    expected = side_mask.mean() * is_large.sum()
    return bool((side_mask & is_large).sum() > expected + MIN_SIDE_SCORE * np.sqrt(expected + 1))


def _estimate_log_odds(side_mask: Array, x: Array) -> Array:
    """Return each entry's offset to the log-odds, from the energy of `x` inside `side_mask`."""
    energies, fraction = np.square(x), side_mask.mean()
    inside = np.clip(energies[side_mask].sum() / (energies.sum() + 1e-300), 0.05, 0.95)
    return np.log(np.where(side_mask, inside / fraction, (1 - inside) / (1 - fraction)))

"""The Lasso for a long convolution, by exact minimisation over one block of entries at a time.

This is Schwarz's alternating method. Blocks that do not interact are solved together and share
one Gram matrix. Successive sweeps offset the block boundaries by half a block.
"""

import numpy as np

from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.operators.dense import DenseOperator
from sparsefold.priors.penalty import Penalty
from sparsefold.solvers.kernels.active_set import solve_active_set
from sparsefold.solvers.kernels.exponential_decay import detect_decay, solve_decay
from sparsefold.solvers.kernels.gram_lasso import has_real_separable_penalty
from sparsefold.solvers.portable.lasso import (
    LassoAlgorithm,
    LassoBatch,
    LassoIterate,
    StoppingRule,
    compute_duality_gap,
)
from sparsefold.solvers.problem import Problem

OBJECTIVE_ROUNDING = 1e-15  # for ‖y‖ = 1
MAX_ENTRY = 100.0  # for ‖y‖ = 1; a larger entry means that the active-set inverse is inaccurate
MAX_SWEEPS = 12  # FISTA is faster on a problem that needs more


class BlockDescent(LassoAlgorithm):
    def __init__(self, problem: Problem) -> None:
        assert problem.blocks
        self.blocks, self.operator = problem.blocks, problem.blocks.operator
        is_nonnegative = problem.prior.penalty.nonnegative
        self.decay = detect_decay(self.blocks.convolution) if is_nonnegative else None

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return has_real_separable_penalty(problem) and problem.blocks is not None

    def solve(self, batch: LassoBatch, start: LassoIterate, stopping: StoppingRule) -> LassoIterate:
        x = self.solve_by_pooling(batch) if self.decay and not start.x.any() else start.x
        for index in range(min(MAX_SWEEPS, stopping.max_iterations)):
            checks_gap = index != 1  # the first sweep alone leaves the block boundaries unconverged
            if (
                checks_gap
                and compute_duality_gap(self.operator, batch, x).gap.max() <= stopping.tol
            ):
                break
            self.run_sweep(batch, x, index, stopping.tol / 4)
        return LassoIterate(x)

    def solve_by_pooling(self, batch: LassoBatch) -> Array:
        """Return the solution for the exponential kernel `decay` that approximates this one."""
        assert self.decay
        peak, decay = self.decay
        scales = peak * self.operator.factors
        return solve_decay(batch.y, batch.penalty.weights / scales, decay) / scales

    def run_sweep(self, batch: LassoBatch, x: Array, sweep_index: int, tol: float) -> None:
        """Update `x` in place, in each block whose relative KKT violation exceeds `tol`."""
        blocks, n, length = self.blocks, x.shape[1], self.blocks.length
        all_starts = np.arange(-(sweep_index % 2) * length // 2, n, length)
        for starts in (all_starts[::2], all_starts[1::2]):
            raise_if_cancelled()
            gradient = self.operator.adjoint(batch.y - self.operator.forward(x))
            rows = blocks.list_rows(starts[:, None], length)
            is_interior = (rows[:, 0] >= 0) & (rows[:, -1] < n)
            entries = starts[is_interior, None] + np.arange(length)
            _minimize_blocks(blocks.interior_operator, entries, batch.penalty, x, gradient, tol)
            for start in starts[~is_interior].tolist():
                bounds = max(start, 0), min(start + length, n)
                operator, entries = blocks.get_boundary_operator(*bounds), np.arange(*bounds)[None]
                _minimize_blocks(operator, entries, batch.penalty, x, gradient, tol)


def _minimize_blocks(
    operator: DenseOperator, entries: Array, penalty: Penalty, x: Array, gradient: Array, tol: float
) -> None:
    """Minimise over each row of `entries`, for every signal, with the other entries fixed."""
    length = entries.shape[1]
    block_x, q, weights = (
        v[:, entries].reshape(-1, length) for v in (x, gradient, penalty.weights)
    )
    violations = np.where(
        block_x != 0,
        np.abs(q - np.sign(block_x) * weights),
        penalty.compute_magnitudes(q) - weights,
    )
    (rows,) = np.nonzero((violations > tol * weights).any(1))
    if len(rows):
        gram, previous, weights = operator.gram[:, :length], block_x[rows], weights[rows]
        b, stopping = q[rows] + previous @ gram, StoppingRule(tol, 4 * length)
        solution = solve_active_set(operator, b, penalty.replace_weights(weights), stopping)
        # A tiny penalty activates nearly dependent columns, so the result is validated.
        with np.errstate(all="ignore"):
            update = solution - previous
            penalty_change = np.vecdot(weights, np.abs(solution) - np.abs(previous))
            objective_change = np.vecdot(update, update @ gram / 2 - q[rows]) + penalty_change
        is_valid = (objective_change <= OBJECTIVE_ROUNDING) & (np.abs(solution).max(1) < MAX_ENTRY)
        block_x[rows[is_valid]] = solution[is_valid]
        x[:, entries] = block_x.reshape(len(x), *entries.shape)

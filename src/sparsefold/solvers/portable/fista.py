"""The Lasso for any operator, by FISTA (Beck and Teboulle 2009).

The step size grows while the descent condition holds, which for sparse iterates is far beyond
1/‖A‖². The momentum restarts when it opposes the gradient step (O'Donoghue and Candès 2015), and
the penalty decreases to λ from a value at which few entries are active (continuation).
"""

from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.namespaces import get_product_dtype
from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator
from sparsefold.solvers.portable.lasso import IterativeLassoAlgorithm, LassoBatch, LassoProgress
from sparsefold.solvers.problem import Problem

STEP_GROWTH = 1.05  # after each iteration
STEP_BACKTRACK = 0.6  # after a step that violates the descent condition
PENALTY_DECAY = 0.8  # in each iteration, until the penalty reaches λ
INITIAL_SUPPORT_RATIO = 0.1  # active entries for each measurement at the initial penalty
MIN_ROUND_ITERATIONS = 10  # between gap checks
MIN_FLOAT32_GAP = 3e-5  # below this, float32 rounding may be what limits the gap
MAX_FLOAT32_ITERATIONS = 1000  # likewise after this many
BATCH_ENTRIES = 100_000  # entries of x or y in one application of the operator


class FistaState(NamedTuple):
    x: Array
    update: Array  # x minus the previous x
    step_size: Array  # (N, 1), as are the next two
    momentum_age: Array  # iterations since the last restart
    penalty_factor: Array  # the current penalty divided by λ


class Fista(IterativeLassoAlgorithm[FistaState]):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.batch_size = max(BATCH_ENTRIES // max(problem.sensing.shape), 1)

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return not problem.snapshot_count

    def _create_state(self, batch: LassoBatch, x: Array, gradient: Array) -> FistaState:
        support_size = int(INITIAL_SUPPORT_RATIO * min(self.problem.sensing.shape)) + 1
        ratios = batch.penalty.compute_dual_ratios(gradient)
        factor = np.partition(ratios, -support_size, 1)[:, -support_size, None].clip(min=1)
        ones = np.ones((len(x), 1))
        return FistaState(x, np.zeros_like(x), ones / 2, 0 * ones, factor)

    def _advance(
        self, batch: LassoBatch, state: FistaState, progress: LassoProgress
    ) -> tuple[FistaState, int]:
        is_coarse = progress.gap.min() > MIN_FLOAT32_GAP
        real_dtype = "f" if is_coarse and progress.completed < MAX_FLOAT32_ITERATIONS else "d"
        count = int(np.log(state.penalty_factor.max()) / -np.log(PENALTY_DECAY))
        count = min(count + max(MIN_ROUND_ITERATIONS, progress.completed // 5), progress.remaining)
        return _run_round(self.problem.scaled, batch, state, count, np.dtype(real_dtype)), count


def _run_round(
    operator: LinearOperator,
    batch: LassoBatch,
    state: FistaState,
    count: int,
    real_dtype: np.dtype[Any],
) -> FistaState:
    dtype = get_product_dtype(np.empty(0, real_dtype), state.x.dtype)
    x, update, y = (v.astype(dtype) for v in (state.x, state.update, batch.y))
    step_size, age, factor = (v.astype(real_dtype) for v in state[2:])
    penalty = batch.penalty.astype(real_dtype)
    residual, measured_update = y - operator.forward(x), operator.forward(update)
    for _ in range(count):
        raise_if_cancelled()
        momentum, factor = age / (age + 3), (factor * PENALTY_DECAY).clip(min=1)
        update, measured_update = update * momentum, measured_update * momentum
        point, residual = x + update, residual - measured_update
        gradient = operator.adjoint(residual)
        while True:
            x = gradient * step_size
            x += point
            x = penalty.replace_weights(penalty.weights * (step_size * factor)).apply_prox(x)
            step = x - point
            measured_step = operator.forward(step)
            curvature = step_size[:, 0] * compute_squared_norms(measured_step)
            is_too_long = curvature > compute_squared_norms(step)
            if not is_too_long.any():
                break
            step_size[is_too_long] *= STEP_BACKTRACK
        update += step
        residual, measured_update = residual - measured_step, measured_update + measured_step
        is_descent = np.vecdot(step, update).real[:, None] >= 0
        age, step_size = (age + 1) * is_descent, (step_size * STEP_GROWTH).clip(max=1e3)
    return FistaState(x.astype(state.x.dtype), update, step_size, age, factor)

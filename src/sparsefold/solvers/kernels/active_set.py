"""The Lasso by an active-set method (Osborne, Presnell and Turlach 2000), for any real matrix.

It is exact after finitely many steps, however correlated the columns are. Each step adds the
entry that most violates its optimality condition, and removes the entries that reach 0.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import (
    add_rows,
    allocate_padded,
    dot,
    fill,
    find_argmax,
    pad_length,
    set_scaled,
)
from sparsefold.operators.dense import DenseOperator
from sparsefold.priors.penalty import Penalty
from sparsefold.solvers.batches import open_stop_flag
from sparsefold.solvers.kernels.gram_inverse import add_to_inverse, remove_from_inverse
from sparsefold.solvers.kernels.gram_lasso import GramLassoAlgorithm
from sparsefold.solvers.portable.lasso import LassoBatch, LassoIterate, StoppingRule

MIN_SCHUR_COMPLEMENT = 1e-13  # a column this close to the active span can only replace another
MAX_ENTRY = 1e6  # for unit columns and ‖y‖ = 1; a larger entry means that the inverse is inaccurate


class ActiveSetState(NamedTuple):
    """All fields but the last two are ordered by position in the active set."""

    entries: Array
    positions: Array  # 0, 1, 2, …
    inverse: Array  # of the Gram matrix of the active columns
    x: Array
    overlap: Array  # the products of the entering column with the active ones
    projection: Array  # inverse·overlap
    coefficients: Array  # scratch space for `add_rows`
    q: Array  # Aᵀr, (n,)
    violations: Array  # of the optimality conditions, (n,)


class ActiveSet(GramLassoAlgorithm):
    def _minimize(self, batch: LassoBatch, x: Array, stopping: StoppingRule) -> LassoIterate:
        operator, stopping = self.problem.dense, stopping._replace(tol=stopping.tol / 4)
        x = solve_active_set(operator, operator.adjoint(batch.y), batch.penalty, stopping)
        # Linearly dependent unpenalised columns make G singular. The fallback restarts from 0.
        x[~(np.abs(x).max(1, initial=0) < MAX_ENTRY)] = 0
        return LassoIterate(x)


def solve_active_set(
    operator: DenseOperator, b: Array, penalty: Penalty, stopping: StoppingRule
) -> Array:
    """Return x (N, n) for b = Aᵀy. `stopping.tol` bounds the relative violations."""
    n, capacity = b.shape[1], pad_length(min(operator.shape) + 1)
    active_x, overlap, projection, coefficients = allocate_padded((4, capacity), float)
    state = ActiveSetState(
        entries=allocate_padded(capacity, np.uint32),
        positions=np.arange(capacity, dtype=np.uint32),
        inverse=allocate_padded((capacity, capacity), float),
        x=active_x,
        overlap=overlap,
        projection=projection,
        coefficients=coefficients,
        q=allocate_padded(n, float),
        violations=allocate_padded(n, np.float32),
    )
    x, tol, max_steps = np.zeros(b.shape), float(stopping.tol), stopping.max_iterations
    weights, nonnegative = penalty.weights, penalty.nonnegative
    with open_stop_flag() as stop_flag:
        _solve(operator.gram, state, b, weights, nonnegative, tol, max_steps, x, stop_flag)
    return x


@Kernel
def _solve(
    gram: Array,
    state: ActiveSetState,
    b_rows: Array,
    penalty_rows: Array,
    nonnegative: bool,
    tol: float,
    max_steps: int,
    x_rows: Array,
    stop_flag: Array,
) -> None:
    q, entries = state.q, state.entries
    for row in range(len(b_rows)):
        b, penalty, count = b_rows[row], penalty_rows[row], 0
        for _ in range(max_steps):
            set_scaled(q, 1.0, b)
            set_scaled(state.coefficients, -1.0, state.x[:count])
            add_rows(q, gram, entries, state.coefficients, count)
            for j in range(len(b)):
                magnitude = q[j] if nonnegative else abs(q[j])
                state.violations[j] = magnitude - penalty[j] * (1 + tol) - 1e-15
            for i in range(count):
                state.violations[entries[i]] = 0
            j = find_argmax(state.violations)
            if j < 0 or count == len(entries) or stop_flag[0]:
                break
            count = _activate_entry(gram, state, count, j, abs(q[j]) - penalty[j])
        for i in range(count):
            x_rows[row, entries[i]] = state.x[i]


@mark_jitable
def _activate_entry(
    gram: Array, state: ActiveSetState, count: int, j: int, violation: float
) -> int:
    """Increase entry `j` while keeping the active entries optimal. Return the new `count`."""
    x, projection, inverse = state.x, state.projection, state.inverse
    sign, magnitude = 1.0 if state.q[j] > 0 else -1.0, 0.0
    while True:
        for i in range(count):
            state.overlap[i] = gram[j, state.entries[i]]
        fill(projection[: pad_length(count)], 0)
        add_rows(projection[: pad_length(count)], inverse, state.positions, state.overlap, count)
        schur = max(gram[j, j] - dot(state.overlap[:count], projection), MIN_SCHUR_COMPLEMENT)
        step, removed = violation / schur, -1
        for i in range(count):
            if x[i] * (x[i] - step * sign * projection[i]) < 0:
                step, removed = sign * x[i] / projection[i], i
        for i in range(count):
            x[i] -= step * sign * projection[i]
        magnitude, violation = magnitude + step, violation - step * schur
        if removed < 0:
            break
        count -= 1
        remove_from_inverse(inverse, count, removed)
        x[removed], state.entries[removed] = x[count], state.entries[count]
    projection[count] = -1
    add_to_inverse(inverse, count, projection, schur)
    x[count], state.entries[count] = sign * magnitude, j
    return count + 1

"""The Lasso by over-relaxed coordinate descent, for real matrices of low coherence.

Sweeps run in single precision on a working set that has its own Gram matrix. Between rounds of
sweeps the penalty decreases towards λ, and entries that violate their optimality (KKT) condition
are added to the working set.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, f32
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import (
    add_rows,
    add_scaled,
    allocate_padded,
    allocate_square,
    find_above,
    find_argmax,
    pad_length,
    set_scaled,
)
from sparsefold.solvers.batches import open_stop_flag
from sparsefold.solvers.kernels.gram_lasso import GramLassoAlgorithm
from sparsefold.solvers.portable.lasso import (
    LassoBatch,
    LassoIterate,
    ResidualSummary,
    StoppingRule,
)
from sparsefold.solvers.problem import Problem

MAX_ROUNDS = 40  # extensions of the working set, for each signal
MAX_SWEEPS = 400  # over all rounds
PENALTY_DECAY = 0.6  # a round's penalty, relative to the smallest at which no entry would be added
KKT_TOLERANCE = 0.2  # relative to the penalty, in the rounds before the last
RELAXATION = 1.0  # a step is 1 + RELAXATION·(active entries / measurements) times the exact step


class DescentState(NamedTuple):
    """All fields but the last four, which are (n,), are ordered by position in the working set."""

    entries: Array
    gram: Array
    x: Array
    working_q: Array
    penalty: Array
    coefficients: Array  # scratch space for `add_rows`, as is the next
    coefficients_float64: Array
    q_float64: Array  # Aᵀr
    q: Array
    dual_ratios: Array  # |q| divided by the penalty, or 0 in the working set
    violators: Array


class CoordinateDescent(GramLassoAlgorithm):
    @classmethod
    def supports(cls, problem: Problem) -> bool:
        penalty = problem.prior.penalty
        has_free_entries = not np.asarray(penalty.weights).all()
        return super().supports(problem) and penalty.is_plain and not has_free_entries

    def _minimize(self, batch: LassoBatch, x: Array, stopping: StoppingRule) -> LassoIterate:
        operator = self.problem.dense
        (m, n), b, q = operator.shape, operator.adjoint(batch.y), np.empty(x.shape)
        capacity = pad_length(min(n, 2 * m))
        working_x, working_q, penalty, coefficients = allocate_padded((4, capacity), f32)
        q_float32, dual_ratios = allocate_padded((2, n), f32)
        state = DescentState(
            entries=allocate_padded(capacity, np.uint32),
            gram=allocate_square(capacity),
            x=working_x,
            working_q=working_q,
            penalty=penalty,
            coefficients=coefficients,
            coefficients_float64=allocate_padded(capacity, float),
            q_float64=allocate_padded(n, float),
            q=q_float32,
            dual_ratios=dual_ratios,
            violators=allocate_padded(n, np.uint32),
        )
        grams = operator.gram_float32, operator.gram
        limits = float(stopping.tol), min(stopping.max_iterations, MAX_SWEEPS)
        with open_stop_flag() as stop_flag:
            _solve(*grams, m, state, b, batch.penalty.weights, *limits, x, q, stop_flag)
        energy = compute_squared_norms(batch.y)
        return LassoIterate(x, ResidualSummary.from_correlations(x, b, q, energy))


@Kernel
def _solve(
    gram: Array,
    gram_float64: Array,
    m: int,
    state: DescentState,
    b_rows: Array,
    penalty_rows: Array,
    tol: float,
    max_sweeps: int,
    x_rows: Array,
    q_rows: Array,
    stop_flag: Array,
) -> None:
    """Update `x_rows` in place for b = Aᵀy, and store Aᵀr in `q_rows`."""
    q, entries = state.q, state.entries
    for row in range(len(b_rows)):
        b, penalty, count, sweep_count = b_rows[row], penalty_rows[row], 0, 0
        penalty_factor, tolerance = np.inf, 1.0
        for j in range(len(b)):
            if x_rows[row, j] != 0 and count < len(entries) // 2:
                entries[count], state.x[count] = j, x_rows[row, j]
                count += 1
            x_rows[row, j] = 0
        _extend_gram(gram, state, 0, count)
        for round_index in range(MAX_ROUNDS + 1):
            must_stop = round_index == MAX_ROUNDS or sweep_count >= max_sweeps or stop_flag[0]
            if penalty_factor > 1 and not must_stop:
                _correlate(q, b, gram, state, state.coefficients, count)
            else:  # a small penalty needs more digits of b − AᵀA x than float32 retains
                _correlate(
                    state.q_float64, b, gram_float64, state, state.coefficients_float64, count
                )
                set_scaled(q, 1.0, state.q_float64)
            for j in range(len(b)):
                state.dual_ratios[j] = abs(q[j]) / f32(penalty[j])
            for a in range(count):
                state.dual_ratios[entries[a]] = 0
            max_ratio = state.dual_ratios[max(find_argmax(state.dual_ratios), 0)]
            is_final = penalty_factor == 1
            penalty_factor = clip_min(PENALTY_DECAY * clip_max(penalty_factor, max_ratio), 1)
            added_count = find_above(state.dual_ratios, penalty_factor, state.violators)
            added_count = min(added_count, len(entries) - count)
            if (is_final and not added_count and tolerance <= tol) or must_stop:
                break
            previous_count, count = count, count + added_count
            for a in range(previous_count, count):
                entries[a], state.x[a] = state.violators[a - previous_count], 0
            tolerance = 0.2 * KKT_TOLERANCE if penalty_factor == 1 else KKT_TOLERANCE
            tolerance = 0.5 * tol if is_final else tolerance
            _extend_gram(gram, state, previous_count, count)
            for a in range(count):
                state.working_q[a] = q[entries[a]]
                state.penalty[a] = penalty_factor * penalty[entries[a]]
            sweep_count += _run_sweeps(state, count, m, tolerance, max_sweeps - sweep_count)
        for a in range(count):
            x_rows[row, entries[a]] = state.x[a]
        set_scaled(q_rows[row], 1.0, state.q_float64[: len(b)])


@mark_jitable
def _extend_gram(gram: Array, state: DescentState, previous_count: int, count: int) -> None:
    """Extend the Gram matrix of the working set from `previous_count` entries to `count`."""
    for a in range(previous_count, count):
        for c in range(a + 1):
            state.gram[a, c] = state.gram[c, a] = gram[state.entries[a], state.entries[c]]


@mark_jitable
def _correlate(
    q: Array, b: Array, gram: Array, state: DescentState, coefficients: Array, count: int
) -> None:
    """Set q = b − AᵀA x."""
    set_scaled(q, 1.0, b)
    active_count = 0
    for a in range(count):
        coefficients[active_count], state.violators[active_count] = -state.x[a], state.entries[a]
        active_count += state.x[a] != 0
    add_rows(q, gram, state.violators, coefficients, active_count)


@mark_jitable
def _run_sweeps(state: DescentState, count: int, m: int, tolerance: float, max_sweeps: int) -> int:
    """Sweep until no KKT violation exceeds `tolerance` times its penalty. Return the count."""
    x, q, penalty, relaxation = state.x, state.working_q[: pad_length(count)], state.penalty, f32(1)
    for sweep in range(1, max_sweeps + 1):
        for a in range(count):
            u, threshold = x[a] + relaxation * q[a], relaxation * penalty[a]
            updated = u - clip_max(clip_min(u, -threshold), threshold)
            if updated != x[a]:
                add_scaled(q, x[a] - updated, state.gram[a])
                x[a] = updated
        active_count = violation_count = f32(0)
        for a in range(count):
            nearest = clip_max(clip_min(q[a], -penalty[a]), penalty[a])
            subgradient = penalty[a] if x[a] > 0 else -penalty[a] if x[a] < 0 else nearest
            active_count += f32(x[a] != 0)
            max_violation = f32(tolerance) * penalty[a] + f32(6e-8) * abs(x[a])
            violation_count += f32(abs(q[a] - subgradient) > max_violation)
        if not violation_count:
            return sweep
        relaxation = f32(1 + RELAXATION * clip_max(active_count / m, 0.9))
    return max_sweeps

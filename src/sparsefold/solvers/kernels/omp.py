"""Orthogonal matching pursuit on the Gram matrix (Rubinstein, Zibulevsky and Elad 2008).

The classical rule (Pati et al. 1993) selects the column that is most correlated with the residual.
The order-recursive rule (Cotter et al. 1999) selects the column that minimises the next residual.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import cast_like, f32, sqrt
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import (
    add_rows,
    allocate_padded,
    dot,
    fill,
    find_argmax,
    set_scaled,
    square_magnitude,
)
from sparsefold.solvers.algorithm import Algorithm
from sparsefold.solvers.batches import open_stop_flag
from sparsefold.solvers.problem import Problem

MAX_ROUNDING_ERROR = 1e-5  # that the Gram matrix may cause in ‖r‖², for ‖y‖ = 1
MAX_FLOAT32_COHERENCE = 0.99  # float32 does not resolve the difference between closer columns


class OmpProblem(NamedTuple):
    gram: Array  # AᴴA, padded; empty if it is too large to store
    matrix: Array  # A, padded, if `gram` is empty
    factors: Array  # from unit columns to the caller's
    order_recursive: bool
    epsilon: float  # the machine epsilon of `gram`


class OmpState(NamedTuple):
    basis: Array  # row i: the products of the i-th orthonormal direction with all columns
    positions: Array  # 0, 1, 2, …
    support: Array
    coefficients: Array
    projections: Array  # of y on the orthonormal directions
    q: Array  # Aᴴr
    schur: Array  # each column's squared norm outside the span of the selected ones
    scores: Array


class Omp(Algorithm):
    """Stops at `max_nonzeros` entries, or at a residual bound for each signal."""

    def __init__(
        self, problem: Problem, max_nonzeros: int, order_recursive: bool, allow_float32: bool
    ) -> None:
        operator = problem.dense
        use_float32 = allow_float32 and (
            not operator.can_store_gram or operator.coherence < MAX_FLOAT32_COHERENCE
        )
        self.max_nonzeros = max_nonzeros
        self.dtype = np.dtype(f32) if use_float32 else operator.dtype
        self.conjugate_matrix = operator.matrix.conj().astype(self.dtype, copy=False)
        products, epsilon = operator.get_gram_or_matrix(self.dtype), float(np.finfo(self.dtype).eps)
        self.kernel_problem = OmpProblem(*products, operator.factors, order_recursive, epsilon)

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        is_structured = problem.prior.has_side or problem.is_grouped
        return problem.is_matrix and problem.prior.penalty.is_plain and not is_structured

    def solve(self, y: Array, y_norms: Array, max_residuals: Array, x: Array) -> Array:
        """Fill `x` for the signals `y_norms`·`y`, where `y` has unit-norm rows. Return ‖r‖."""
        (m, n), capacity, dtype = self.conjugate_matrix.shape, self.max_nonzeros, self.dtype
        state = OmpState(
            basis=allocate_padded((capacity, n), dtype),
            positions=np.arange(m, dtype=np.uint32),
            support=np.zeros(capacity, np.int64),
            coefficients=np.zeros(m, dtype),
            projections=np.zeros(capacity, dtype),
            q=allocate_padded(n, dtype),
            schur=allocate_padded(n, np.finfo(dtype).dtype),
            scores=allocate_padded(n, f32),
        )
        b = y.astype(dtype, copy=False) @ self.conjugate_matrix
        misfits, max_misfits = compute_squared_norms(y).copy(), np.square(max_residuals / y_norms)
        output = x if x.dtype == dtype else np.zeros(x.shape, dtype)
        with open_stop_flag() as stop_flag:
            _solve(self.kernel_problem, state, b, misfits, max_misfits, y_norms, output, stop_flag)
        if output is not x:
            x[:] = output
        return np.sqrt(misfits.clip(min=0)) * y_norms


@Kernel
def _solve(
    problem: OmpProblem,
    state: OmpState,
    b_rows: Array,
    misfits: Array,
    max_misfits: Array,
    y_norms: Array,
    x_rows: Array,
    stop_flag: Array,
) -> None:
    q, schur, scores, projections = state.q, state.schur, state.scores, state.projections
    for row in range(len(b_rows)):
        set_scaled(q, f32(1), b_rows[row])
        fill(schur, 1)
        for j in range(len(q)):
            scores[j] = square_magnitude(q[j])
        count = 0
        while (
            count < len(state.support)
            and (misfits[row] > max_misfits[row] or not max_misfits[row])
            and not stop_flag[0]
        ):
            j = find_argmax(scores)
            if j < 0 or not scores[j] > (16 * problem.epsilon) ** 2:
                break
            projections[count] = q[j] * (1 / sqrt(schur[j]))
            misfits[row] -= square_magnitude(projections[count])
            _add_column(problem, state, count, j)
            count += 1
        # Very large entries only fit rounding errors, so the steps that caused them are undone.
        while count and not _back_substitute(state, count) * problem.epsilon < MAX_ROUNDING_ERROR:
            count -= 1
            misfits[row] += square_magnitude(projections[count])
        for i in range(count):
            j = state.support[i]
            x_rows[row, j] = state.coefficients[i] * (problem.factors[j] * y_norms[row])


@mark_jitable
def _back_substitute(state: OmpState, count: int) -> float:
    """Store the active entries in `state.coefficients`, and return their squared norm."""
    x = state.coefficients
    for i in range(count - 1, -1, -1):
        x[i] = state.projections[i]
        for later in range(i + 1, count):
            x[i] -= state.basis[i, state.support[later]] * x[later]
        x[i] *= 1 / state.basis[i, state.support[i]].real
    return dot(x[:count], x)


@mark_jitable
def _add_column(problem: OmpProblem, state: OmpState, count: int, j: int) -> None:
    """Orthogonalise column `j` against the selected ones, and update every column's score."""
    direction, q, schur, scores = state.basis[count], state.q, state.schur, state.scores
    if len(problem.gram):
        set_scaled(direction, f32(1), problem.gram[j])
    else:
        fill(direction, 0)
        for i in range(len(problem.matrix)):
            state.coefficients[i] = problem.matrix[i, j].conjugate()
        add_rows(
            direction, problem.matrix, state.positions, state.coefficients, len(problem.matrix)
        )
    for i in range(count):
        state.coefficients[i] = -state.basis[i, j].conjugate()
    add_rows(direction, state.basis, state.positions, state.coefficients, count)
    state.support[count] = j
    scale, projection = cast_like(1, schur[j]) / sqrt(schur[j]), state.projections[count]
    min_schur, is_recursive = f32(100 * problem.epsilon), f32(problem.order_recursive)
    schur[j] = 0
    for column in range(len(direction)):
        direction[column] *= scale
        q[column] -= direction[column].conjugate() * projection
        schur[column] -= square_magnitude(direction[column])
        remainder = f32(schur[column])
        divisor = is_recursive * remainder + (f32(1) - is_recursive)
        score = f32(square_magnitude(q[column])) / divisor
        scores[column] = score if remainder > min_schur else f32(0)

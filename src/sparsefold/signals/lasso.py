"""`lasso`: the ℓ1 problem and its variants, each solved to a bound on the duality gap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.namespaces import split_complex
from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import (
    Array,
    convert_to_array,
    get_result_dtype,
    is_complex,
    require,
    require_finite,
    unwrap_scalar_arguments,
)
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.real_form import restrict_to_real_signals
from sparsefold.priors.groups import Groups
from sparsefold.priors.penalty import Penalty, SidePenalty, create_penalty
from sparsefold.priors.prior import Prior
from sparsefold.signals import layout
from sparsefold.signals.adapters import flatten_batch_arguments
from sparsefold.signals.batch import may_overflow, require_representable
from sparsefold.solvers.batches import run_in_batches
from sparsefold.solvers.planner import plan_solver, should_densify
from sparsefold.solvers.portable.lasso import LassoBatch, LassoIterate, StoppingRule
from sparsefold.solvers.problem import Problem, Task


@dataclass(frozen=True)
class LassoResult:
    """The result of `lasso`. Each field has the leading axes of `Y`.

    Attributes
    ----------
    x : ndarray, shape (..., n)
        The solutions.
    gap : ndarray, shape (...)
        The duality gap divided by the objective: a bound on the relative suboptimality.
    ok : ndarray of bool, shape (...)
        Whether `gap` ≤ `tol`.
    """

    x: Any
    gap: Any
    ok: Any


@unwrap_scalar_arguments
@limit_blas_threads()
@flatten_batch_arguments
def lasso(
    A: Any,
    Y: Any,
    lam: Any,
    side: Any = None,
    tol: float = 1e-4,
    max_iterations: int = 20_000,
    *,
    nonnegative: bool = False,
    weights: Any = None,
    groups: Any = None,
    start: Any = None,
) -> LassoResult:
    """Minimise ½‖A x − y‖² + λ‖x‖₁ for each signal y of `Y` (Tibshirani 1996).

    Parameters
    ----------
    A : array_like, sparse matrix or operator, shape (m, n)
        The measurement matrix.
    Y : array_like, shape (m,), (N, m) or (..., m)
        The measurements. Labels, NaN and an operator's layouts are treated as in `solve`.
    lam : float or array_like, shape (N,)
        λ > 0, for all signals or for each.
    side : array_like, shape (N, n), optional
        Adds λ‖x − side‖₁ (the ℓ1-ℓ1 problem). It may be complex, and excludes `nonnegative`
        and `groups`.
    tol : float, default 1e-4
        The duality gap, divided by the objective, at which a signal has converged.
    max_iterations : int, default 20000
        The iteration limit for each signal.
    nonnegative : bool, default False
        Minimise over real x ≥ 0.
    weights : array_like, shape (n,) or (N, n), optional
        A non-negative factor on each entry's penalty; 0 leaves the entry unpenalised. With
        `groups`, it may hold one weight for each group, in the order of the sorted labels.
    groups : array_like, shape (n,), optional
        A label for each entry. The penalty is then λ·Σ weight·‖x_group‖₂.
    start : array_like, shape (n,) or (N, n), optional
        The initial x, such as the solution for a nearby λ.

    Returns
    -------
    LassoResult

    Raises
    ------
    InputError
        If an argument has an invalid shape or value, or the options cannot be combined.
    """
    sensing = layout.convert_to_sensing(A)
    sensing = layout.convert_to_matrix(sensing) if should_densify(sensing) else sensing
    m, n = sensing.shape
    y = layout.convert_to_rows(Y, "Y", m, sensing)
    side = None if side is None else layout.convert_to_rows(side, "side", n, sensing, len(y))
    lams = layout.broadcast_per_signal(lam, "lam", y)
    require(lams.all(), "lam must be positive, got 0; for lam = 0 use numpy.linalg.lstsq")
    require(tol > 0, f"tol must be positive, got {tol}")
    penalty = create_penalty(nonnegative, None if groups is None else Groups.from_labels(groups, n))
    if weights is not None:
        penalty = penalty.replace_weights(
            _convert_weights(weights, penalty.groups, sensing, len(y))
        )
    start = None if start is None else _broadcast_rows(start, "start", sensing, len(y))
    dtype = get_result_dtype(y, sensing, y if side is None else side)
    if is_real_form := nonnegative and dtype.kind == "c":
        sensing, y = restrict_to_real_signals(sensing), split_complex(y)
        dtype = np.finfo(dtype).dtype
    require(
        dtype.kind == "c" or not is_complex(start),
        "start is complex but x is real; pass a real start",
    )
    prior = Prior(penalty, is_complex=dtype.kind == "c", has_side=side is not None)
    problem = Problem(Task.LASSO, sensing, prior, is_real_form=is_real_form)
    # BLAS threads spin after a product, and would compete with the threads of a batch.
    with limit_blas_threads(1 if len(y) > 1 else None):
        algorithms = [stage.create(problem) for stage in plan_solver(problem).stages]
    is_observed, stopping = problem.scaled.factors > 0, StoppingRule(tol, max_iterations)
    factors = np.where(is_observed, problem.scaled.factors, 1)
    working_dtype = np.result_type(dtype, float)
    x, gap = np.empty((len(y), n), dtype), np.empty(len(y))

    def solve_rows(rows: slice) -> None:
        unit_y, y_norms = layout.normalize_rows(y, rows, working_dtype)
        scaled_weights = lams[rows, None] / y_norms * factors
        if weights is not None:
            scaled_weights *= penalty.weights[rows]
        scaled_penalty: Penalty = penalty.replace_weights(scaled_weights)
        if side is not None:
            require_finite(side[rows], "side", rows.start)
            scaled_side = (side[rows] / factors / y_norms).astype(working_dtype, copy=False)
            scaled_penalty = SidePenalty(scaled_weights, side=scaled_side)
        initial_x = np.zeros(scaled_weights.shape, working_dtype)
        if start is not None:
            initial_x += penalty.project_feasible(start[rows]) / factors / y_norms
            initial_x *= is_observed & unit_y.any(1, keepdims=True)
        iterate = LassoIterate(initial_x)
        for algorithm in algorithms:
            iterate = algorithm.solve(LassoBatch(unit_y, scaled_penalty), iterate, stopping)
        solution, gap[rows] = iterate.x, iterate.gap
        solution *= factors
        with np.errstate(over="ignore"):
            np.multiply(solution, y_norms, out=x[rows], casting="same_kind")
        if may_overflow(y_norms, factors):
            require_representable(x[rows], gap[rows] <= tol, rows.start)

    run_in_batches(solve_rows, len(y), sensing.shape, batch_size=algorithms[-1].batch_size)
    return LassoResult(x, gap.astype(x.real.dtype), gap <= tol)


def _broadcast_rows(value: Any, name: str, sensing: Array | LinearOperator, count: int) -> Array:
    """Validate `value`, which is (n,) or (count, n), and return a (count, n) view of it."""
    n = sensing.shape[1]
    rows = layout.convert_to_rows(value, name, n, sensing, None if np.ndim(value) == 1 else count)
    require_finite(rows, name)
    return np.broadcast_to(rows, (count, n))


def _convert_weights(
    weights: Any, groups: Groups | None, sensing: Array | LinearOperator, count: int
) -> Array:
    weights = convert_to_array(weights, "weights")
    if groups and len(groups.sizes) < sensing.shape[1] and weights.shape[-1:] == groups.sizes.shape:
        weights = weights[..., groups.labels]
    rows = _broadcast_rows(weights, "weights", sensing, count)
    require(not np.iscomplexobj(weights), f"weights must be real, got the dtype {weights.dtype}")
    minimum = weights.min(initial=0)
    require(minimum >= 0, f"weights must not be negative, got {minimum}; use 0 for no penalty")
    require(
        not groups or np.allclose(groups.compute_means(weights.astype(float)), weights, atol=0),
        "weights differ within a group; pass one weight for each label of groups",
    )
    return rows

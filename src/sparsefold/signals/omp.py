"""`omp`: orthogonal matching pursuit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import get_result_dtype, require, unwrap_scalar_arguments
from sparsefold.priors.prior import Prior
from sparsefold.signals.adapters import flatten_batch_arguments
from sparsefold.signals.batch import may_overflow, require_representable
from sparsefold.signals.layout import (
    broadcast_per_signal,
    convert_to_matrix,
    convert_to_rows,
    normalize_rows,
)
from sparsefold.solvers.batches import run_in_batches
from sparsefold.solvers.planner import plan_solver
from sparsefold.solvers.problem import Problem, Task


@dataclass(frozen=True)
class OmpResult:
    """The result of `omp`. Each field has the leading axes of `Y`.

    Attributes
    ----------
    x : ndarray, shape (..., n)
        The least-squares solutions on the selected columns.
    residual : ndarray, shape (...)
        ‖y − A x‖.
    """

    x: Any
    residual: Any


@unwrap_scalar_arguments
@limit_blas_threads()
@flatten_batch_arguments
def omp(
    A: Any,
    Y: Any,
    nonzeros: int | None = None,
    residual: Any = None,
    *,
    order_recursive: bool = True,
) -> OmpResult:
    """Run orthogonal matching pursuit (Pati et al. 1993) on each signal y of `Y`.

    Each step selects one column of `A`, and refits y on all selected columns by least squares.

    Parameters
    ----------
    A : array_like, sparse matrix or operator, shape (m, n)
        The measurement matrix. It is converted to a dense array.
    Y : array_like, shape (m,), (N, m) or (..., m)
        The measurements. Labels and NaN are treated as in `solve`.
    nonzeros : int, optional
        Stop at this many non-zero entries.
    residual : float or array_like, shape (N,), optional
        Stop when ‖y − A x‖ ≤ `residual`, for all signals or for each.
    order_recursive : bool, default True
        Select the column that minimises the next residual. If False, select the column that is
        most correlated with the current residual.

    Returns
    -------
    OmpResult

    Raises
    ------
    InputError
        If `nonzeros` and `residual` are both None, or an argument has an invalid shape or value.
    """
    matrix = convert_to_matrix(A)
    y, (m, n) = convert_to_rows(Y, "Y", len(matrix), matrix), matrix.shape
    require(
        nonzeros is not None or residual is not None,
        "nonzeros and residual are both None; pass at least one of them",
    )
    is_valid = nonzeros is None or (isinstance(nonzeros, int) and nonzeros > 0)
    require(is_valid, f"nonzeros must be a positive integer, got {nonzeros}")
    max_residuals = broadcast_per_signal(0 if residual is None else residual, "residual", y)
    dtype = get_result_dtype(y, matrix)
    problem = Problem(Task.OMP, matrix, Prior(is_complex=dtype.kind == "c"))
    (stage,) = plan_solver(problem).stages
    algorithm = stage.create(
        problem,
        max_nonzeros=min(nonzeros or m, m, n),
        order_recursive=order_recursive,
        allow_float32=dtype == np.float32,
    )
    x, residual_norms = np.zeros((len(y), n), dtype), np.empty(len(y), np.finfo(dtype).dtype)

    def solve_rows(rows: slice) -> None:
        unit_y, y_norms = normalize_rows(y, rows, problem.dense.dtype)
        with np.errstate(over="ignore"):
            residual_norms[rows] = algorithm.solve(
                unit_y, y_norms[:, 0], max_residuals[rows], x[rows]
            )
        if may_overflow(y_norms, problem.dense.factors):
            require_representable(x[rows], True, rows.start)

    run_in_batches(solve_rows, len(y), matrix.shape)
    return OmpResult(x, residual_norms)

"""Validate A and per-signal arguments, and convert them to the forms that solvers take."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import (
    MAX_MATRIX_ENTRIES,
    Array,
    InputError,
    convert_to_array,
    require,
    require_finite,
    require_size,
)
from sparsefold.operators.base import LinearOperator, convert_to_operator, is_operator
from sparsefold.operators.external import is_external_operator

MAX_MAGNITUDE = 1e30  # values and column norms beyond 1e±30 overflow or underflow in float32


def convert_to_sensing(value: Any) -> Array | LinearOperator:
    """Convert A to an operator if it is one or is sparse, and otherwise to a matrix."""
    return convert_to_operator(value) if is_operator(value) else convert_to_matrix(value)


def convert_to_matrix(value: Any) -> Array:
    """Convert A to a finite, non-zero matrix in double precision."""
    matrix = convert_to_array(
        convert_to_operator(value) if is_external_operator(value) else value, "A"
    )
    require(matrix.ndim == 2 and matrix.size, f"A has shape {matrix.shape}; it must be (m, n)")
    require_size(matrix.size, MAX_MATRIX_ENTRIES, "A", "entries")
    require_finite(matrix, "A")
    require(matrix.any(), f"A of shape {matrix.shape} is all zeros; pass a non-zero matrix")
    return matrix.astype(np.complex128 if np.iscomplexobj(matrix) else np.float64)


def convert_to_rows(
    value: Any, name: str, width: int, matrix: Array | LinearOperator, count: int | None = None
) -> Array:
    """Return `value` as (N, width), where a single row may come as (width,)."""
    rows = convert_to_array(value, name)
    if rows.shape == (0,):
        rows = rows.reshape(0, width)
    shape, rows = rows.shape, np.atleast_2d(rows)
    if rows.ndim != 2 or rows.shape[1] != width or count not in (None, len(rows)):
        is_transposed = rows.ndim == 2 and len(rows) == width and count in (None, rows.shape[1])
        hint = "; signals are rows, so transpose it" if is_transposed else ""
        expected_shape = f"({'N' if count is None else count}, {width})"
        raise InputError(
            f"{name} has shape {shape} but A {matrix.shape} needs {expected_shape}{hint}"
        )
    return rows


def convert_to_side(
    value: Any, width: int, matrix: Array | LinearOperator, count: int, name: str = "side"
) -> Array:
    """Return side information as (count, width). If `width` is 1 it may come as (count,)."""
    side = convert_to_array(value, name)
    return convert_to_rows(
        side[:, None] if width == 1 == side.ndim else side, name, width, matrix, count
    )


def flatten_images(value: Any, shapes: Iterable[tuple[int, ...]]) -> Any:
    """Flatten the last axes of `value` if they equal one of the image `shapes`."""
    for shape in shapes:
        if len(shape) > 1 and hasattr(value, "reshape") and value.shape[-len(shape) :] == shape:
            return value.reshape(*value.shape[: -len(shape)], math.prod(shape))
    return value


def convert_to_real_side(side: Array) -> Array:
    """Return the magnitudes of complex `side`, with the signs along each row's principal phase."""
    unit = side / np.abs(side).max(1, keepdims=True, initial=np.finfo(side.dtype).tiny)
    phases = np.exp(-0.5j * np.angle(np.square(unit).sum(1, keepdims=True)))
    return np.copysign(np.abs(side), (unit * phases).real)


def broadcast_per_signal(value: Any, name: str, y: Array) -> Array:
    """Broadcast a non-negative number, or one for each row of `y`, to (N,)."""
    numbers = convert_to_array(value, name)
    require(
        numbers.shape in ((), (len(y),), (len(y), 1)),
        f"{name} has shape {numbers.shape} but Y {y.shape} needs one number or ({len(y)},)",
    )
    is_valid = (numbers.real >= 0) & np.isfinite(numbers) & (not np.iscomplexobj(numbers))
    if not is_valid.all():
        raise InputError(f"{name} must be real, finite and >= 0, got {numbers[~is_valid][0]}")
    return np.full(len(y), numbers.ravel(), float)


def normalize_rows(y: Array, rows: slice, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return `y[rows]`, which must be finite, as unit vectors of `dtype`, and their norms.

    The norm of a row of zeros is returned as 1.
    """
    unit = y[rows].astype(dtype, order="C")
    with np.errstate(all="ignore"):
        norms = np.sqrt(compute_squared_norms(unit))[:, None]
    # The squares of these rows may have overflowed or underflowed; `hypot` avoids both.
    extreme = np.flatnonzero(~((norms > 1 / MAX_MAGNITUDE) & (norms < MAX_MAGNITUDE)))
    if len(extreme):
        require_finite(unit, "Y", rows.start)
        norms[extreme] = np.hypot.reduce(np.abs(unit[extreme]), 1, keepdims=True)
        norms[norms == 0] = 1
    unit /= norms
    return unit, norms

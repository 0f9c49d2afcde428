"""Convert measurements of any layout to rows, and results back to that layout.

A *missing band* is a column of Y that is NaN in every signal; `find_missing_bands` has the rule for
zeros in a cube. A *nodata signal* is a row that is NaN in every band. Any other non-finite value
is an error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.parallel import split_range
from sparsefold.common.validation import (
    Array,
    InputError,
    convert_to_array,
    convert_to_input_type,
    require,
)
from sparsefold.operators.base import LinearOperator, Matrix, convert_to_operator
from sparsefold.signals.labels import LabeledArray, Labels, SolverLabels, extract_labels

SCAN_ENTRIES = 1_000_000  # of Y, that the search for missing bands reads at a time
MAX_SAFE_SCALE = 1e20  # a normalised solution times this factor stays within float32


@dataclass(frozen=True)
class BatchLayout:
    """The layout in which the caller passed Y."""

    leading_shape: tuple[int, ...]  # the axes that enumerate the signals; () for a single one
    row_labels: Labels | None = None
    template: Any = None  # results are tensors on its device if it is a tensor

    def flatten_argument(self, value: Any, name: str, labels: Labels | None = None) -> Any:
        """Align a per-signal argument with the rows of Y and with `labels`, and flatten a cube."""
        argument = extract_labels(value, name)
        if len(argument.labels) == 2 and len(self.leading_shape) == 1:
            argument = argument.align_axis(0, self.row_labels, name, "Y")
        values = argument.align_axis(-1, labels, name, "A").values
        axis_count = len(self.leading_shape)
        if axis_count < 2 or values is None:
            return values
        values = values if hasattr(values, "reshape") else convert_to_array(values, name)
        if tuple(values.shape[:axis_count]) != self.leading_shape:
            return values
        return values.reshape(math.prod(self.leading_shape), *values.shape[axis_count:])

    def find_valid_bands(self, y: Array, sensing: Any) -> Array | None:
        """Return the indices of the bands of the flattened `y` to keep, or None to keep all."""
        is_cube = len(self.leading_shape) > 1 and y.ndim == 2
        return select_valid_bands(find_missing_bands(y, sensing if is_cube else None))

    def restore_result(self, rows: Array) -> Any:
        """Give a result with one row per signal the leading axes and the array type of Y."""
        result = rows.reshape(self.leading_shape + rows.shape[1:])[()]
        return result if rows.dtype == object else convert_to_input_type(result, self.template)


def align_measurements(Y: Any, labels: SolverLabels, name: str = "Y") -> LabeledArray:
    """Put the bands of Y on its last axis, in the order of the rows of A."""
    return extract_labels(Y, name, labels.dimension).align_axis(-1, labels.rows, name, "A")


def require_measurement_shape(
    shape: tuple[int, ...], matrix_shape: tuple[int, ...], joint: bool, name: str = "Y"
) -> None:
    m, n = matrix_shape
    if joint:
        hint = "; snapshots are rows, so swap the last two axes" if shape[-2:-1] == (m,) else ""
        require(
            len(shape) >= 2 and shape[-2] and shape[-1] == m,
            f"{name} has shape {shape} but joint needs (N, snapshots, {m}){hint}",
        )
    elif (shape or (1,))[-1] != m:
        hint = ""
        if m in shape:
            hint = "; signals are rows, so transpose it"
            if len(shape) > 2:
                hint = f"; put the bands last, with numpy.moveaxis({name}, {shape.index(m)}, -1)"
        elif shape[-1:] == (n,):
            hint = "; the atoms of A are its columns, so transpose A"
        expected = f"(N, {m})" if len(shape) <= 2 else f"(…, {m})"
        raise InputError(f"{name} has shape {shape} but A {matrix_shape} needs {expected}{hint}")


def flatten_measurements(
    measurements: LabeledArray, sensing: Any, joint: bool = False, name: str = "Y"
) -> tuple[Array, BatchLayout]:
    """Return Y as (N, m), or (N, snapshots, m) if `joint`, with its original layout."""
    y, matrix_shape = convert_to_array(measurements.values, name), sensing.shape
    y = y.reshape(0, matrix_shape[0]) if y.shape == (0,) else y
    y = flatten_operator_layout(y, sensing, name)
    require_measurement_shape(y.shape, matrix_shape, joint, name)
    leading_shape = y.shape[: -1 - joint]
    row_labels = measurements.get_labels(0) if len(leading_shape) == 1 else None
    rows = y.reshape(math.prod(leading_shape), *(y.shape[-1 - joint :] or (1,)))
    # In a batch, a NaN in every signal marks a missing band. In one signal it may be a mistake.
    if len(rows) == 1 and measurements.is_plain and np.isnan(rows).any():
        raise InputError(
            f"{name} holds nan at row 0, column {np.isnan(rows).argmax() % matrix_shape[0]}"
            f" (counting from 0); replace it, or pass numpy.ma.masked_invalid({name}) to leave"
            " such bands out"
        )
    return rows, BatchLayout(leading_shape, row_labels, measurements.values)


def flatten_operator_layout(y: Array, sensing: Any, name: str) -> Array:
    """Convert `y` to (…, m) from a layout of its operator, such as a sinogram or a k-space grid."""
    has_layouts = isinstance(sensing, LinearOperator) and not isinstance(sensing, Matrix)
    if has_layouts and y.shape[-1:] != sensing.shape[:1]:
        return sensing.flatten_measurements(y, name)
    return y


def find_missing_bands(y: Array, library: Any = None) -> Array:
    """Return a mask (m,) of the bands that are NaN in every row of `y` (…, m).

    Sensors also store a bad band of a cube as 0. For a cube, `library` is A: a band whose row of A
    is positive is missing too if it is 0 or NaN in every pixel while another band is not.
    """
    rows = y.reshape(-1, y.shape[-1]) if y.ndim != 2 else y
    is_missing = _match_columns(rows, np.isnan)
    if isinstance(library, np.ndarray) and library.dtype.kind != "c":
        is_empty = _match_columns(rows, lambda values: (values == 0) | np.isnan(values))
        if not is_empty.all():
            is_missing[is_empty] |= (library[is_empty] > 0).all(1)
    return is_missing


def _match_columns(rows: Array, predicate: Callable[[Array], Array]) -> Array:
    """Return whether `predicate` holds throughout each column. The scan stops if none can."""
    is_match = predicate(rows[:1]).all(0)
    if is_match.any():
        for chunk in split_range(len(rows), max(SCAN_ENTRIES // rows.shape[1], 1)):
            is_match &= predicate(rows[chunk]).all(0)
            if not is_match.any():
                break
    return is_match


def select_valid_bands(is_missing: Array) -> Array | None:
    """Return the indices of the bands to keep, or None if no band or every band is missing."""
    return np.flatnonzero(~is_missing) if is_missing.any() and not is_missing.all() else None


def select_bands(matrix: LabeledArray, rows: Array) -> LabeledArray:
    """Return A[rows], for a dense matrix, a sparse matrix or an operator."""
    if isinstance(matrix.values, np.ndarray):
        return matrix.select_indices(rows, 0)
    from scipy.sparse import eye_array

    selector = convert_to_operator(eye_array(matrix.values.shape[0], format="csr")[rows])
    return LabeledArray(selector @ convert_to_operator(matrix.values), (None, matrix.get_labels(1)))


def extract_valid_rows(
    y: Array, valid_bands: Array | None, first_row: int = 0, name: str = "Y"
) -> tuple[Array, Array]:
    """Return `y` (N, …, m) without missing bands and with nodata signals set to 0, and their mask.

    Any other non-finite value raises `InputError` with its row, counted from `first_row`, and its
    original column.
    """
    y = y if valid_bands is None else y.take(valid_bands, -1)
    is_nodata = np.zeros(len(y), bool)
    if y.dtype.kind not in "fc" or not y.size:
        return y, is_nodata
    rows = y.reshape(len(y), -1)
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(~np.isfinite(compute_squared_norms(rows)))
    if not len(suspects):
        return y, is_nodata
    is_nodata[suspects] = np.isnan(rows[suspects]).all(1)
    suspects = suspects[~is_nodata[suspects]]
    is_invalid = ~np.isfinite(rows[suspects])
    if is_invalid.any():
        index, entry = divmod(int(is_invalid.argmax()), rows.shape[1])
        row, column = suspects[index], entry % y.shape[-1]
        raise InputError(
            f"{name} holds {rows[row, entry]} at row {first_row + row}, column"
            f" {column if valid_bands is None else valid_bands[column]} (counting from 0); replace"
            " it, or set its whole signal or its whole band to NaN"
        )
    return replace_nodata_rows(y, is_nodata, 0), is_nodata


def replace_nodata_rows(rows: Array, is_nodata: Array, fill_value: int) -> Array:
    """Return `rows`, or a copy with `fill_value` in the rows of nodata signals."""
    if not is_nodata.any():
        return rows
    return np.where(is_nodata.reshape(-1, *[1] * (rows.ndim - 1)), fill_value, rows)


def may_overflow(y_norms: Array, column_factors: Array) -> bool:
    """Return whether undoing these scalings can take a solution beyond the range of float32."""
    return float(y_norms.max()) * float(column_factors.max()) > MAX_SAFE_SCALE


def require_representable(x: Array, is_ok: Array | bool, first_row: int = 0) -> None:
    """Raise `InputError` if a solution that would be reported as valid overflowed its dtype."""
    if np.isfinite(x).all():
        return
    overflowed = ~np.isfinite(x).reshape(len(x), -1).all(1) & is_ok
    remedy = "convert Y to float64, or " if np.finfo(x.dtype).bits < 64 else ""
    require(
        not overflowed.any(),
        f"x overflows {x.dtype} for row {first_row + int(overflowed.argmax())} of Y;"
        f" {remedy}change the units of A or Y",
    )

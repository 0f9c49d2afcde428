"""Adapters that let `fit`, `solve`, `lasso` and `omp` take labels, cubes and missing values.

A decorated function receives plain arrays. Its arguments are recognised by their names.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.common.validation import (
    Array,
    InputError,
    convert_to_array,
    is_instance,
    is_sparse,
    require,
)
from sparsefold.operators.base import Product, convert_to_operator, is_operator
from sparsefold.operators.external import is_external_operator
from sparsefold.signals import batch
from sparsefold.signals.labels import (
    LabeledArray,
    Labels,
    SolverLabels,
    extract_labels,
    format_labels,
    match_labels,
)
from sparsefold.signals.layout import flatten_images

if TYPE_CHECKING:  # `lasso` and `omp` do not need it
    from sparsefold.signals.solver import Solver

PER_SIGNAL_SCALARS = ("lam", "residual")  # one number, or one for each signal
PER_SIGNAL_VECTORS = ("side", "start", "weights")  # (n,), or (N, n)
PLAIN_TYPES = (np.ndarray, bool, int, float, type(None))


def align_fit_arguments[**P, S: Solver](fit: Callable[P, S]) -> Callable[P, S]:
    """Align `codes`, `side`, `measurements`, `basis` and `groups` with A; store A's labels."""
    signature = inspect.signature(fit)

    @wraps(fit)
    def call(*args: Any, **kwargs: Any) -> S:
        arguments = signature.bind(*args, **kwargs).arguments
        matrix, codes, side, basis = (
            extract_labels(arguments.get(name), name) for name in ("A", "codes", "side", "basis")
        )
        if is_external_operator(matrix.values):
            matrix = replace(matrix, values=convert_to_operator(matrix.values))
        labels = SolverLabels.from_matrix(matrix)
        codes = codes.align_axis(-1, labels.columns, "codes", "A")
        if len(codes.labels) == 2:
            side = side.align_axis(0, codes.get_labels(0), "side", "codes")
        if labels.columns is None:
            columns = format_labels(codes.get_labels(-1))
            labels = replace(labels, columns=columns, side=columns)
        if not isinstance(side.values, bool | None):
            side, side_labels = _align_side_columns(side, labels.columns)
            labels = replace(labels, side=side_labels)
        basis = basis.align_axis(0, labels.columns, "basis", "A")
        entry_labels = labels.columns if basis.values is None else basis.get_labels(1)
        aligned = {
            "A": matrix.values,
            "codes": codes.values,
            "side": side.values,
            "basis": basis.values,
            "groups": _align_groups(arguments.get("groups"), entry_labels),
            "measurements": _clean_example_measurements(
                arguments.get("measurements"), matrix.values, labels
            ),
        }
        solver = fit(**{name: aligned.get(name, value) for name, value in arguments.items()})  # type: ignore[call-arg]
        solver.store_labels(labels)
        return solver

    return call


def exclude_missing_bands(A: Any, Y: Any, examples: Any, joint: bool) -> tuple[Any, Any, Any]:
    """Return `A`, `Y` and the example measurements without the missing bands of `Y`."""
    matrix = _parse_matrix(A)
    labels = SolverLabels.from_matrix(matrix)
    measurements = batch.align_measurements(Y, labels)
    if is_instance(measurements.values, "dask.array", "Array"):
        return matrix, measurements, examples
    y, layout = batch.flatten_measurements(measurements, matrix.values, joint)
    if (bands := layout.find_valid_bands(y, matrix.values)) is None:
        return matrix, measurements, examples
    batch.extract_valid_rows(y, bands)  # reports a stray NaN by its original column
    if examples is not None:
        aligned = batch.align_measurements(examples, labels, "measurements")
        rows, _ = batch.flatten_measurements(aligned, matrix.values, name="measurements")
        examples = rows[:, bands]
    measurements = replace(measurements, values=layout.restore_result(y))
    return batch.select_bands(matrix, bands), measurements.select_indices(bands, -1), examples


def flatten_batch_arguments[**P, R](solve: Callable[P, R]) -> Callable[P, R]:
    """Call `solve(A, Y, …)` on finite rows (N, m), and restore the layout of its result.

    The result is a dataclass of arrays with one row per signal. For nodata signals its floating
    fields become NaN and the others False or 0.
    """
    signature = inspect.signature(solve)

    @wraps(solve)
    def call(*args: Any, **kwargs: Any) -> R:
        if _are_plain_arguments(args, kwargs):
            # `solve` rejects NaN as it reads each chunk, which saves a scan of Y here.
            with suppress(InputError):
                plain: Any = solve(*args, **kwargs)
                is_single = np.ndim(args[1]) == 1
                return type(plain)(*(v[0] for v in vars(plain).values())) if is_single else plain
        arguments = signature.bind(*args, **kwargs).arguments
        matrix = _parse_matrix(arguments["A"])
        labels = SolverLabels.from_matrix(matrix)
        measurements = batch.align_measurements(arguments["Y"], labels)
        y, layout = batch.flatten_measurements(measurements, matrix.values)
        if _ends_in_basis(matrix.values):
            matrix.values.check_measurements(y, "Y")
        bands = layout.find_valid_bands(y, matrix.values)
        arguments["Y"], is_nodata = batch.extract_valid_rows(y, bands)
        arguments["A"] = (matrix if bands is None else batch.select_bands(matrix, bands)).values
        if "groups" in arguments:
            arguments["groups"] = _align_groups(arguments["groups"], labels.columns)
        for name in (*PER_SIGNAL_SCALARS, *PER_SIGNAL_VECTORS):
            if arguments.get(name) is None or np.isscalar(arguments[name]):
                continue
            argument, is_vector = extract_labels(arguments[name], name), name in PER_SIGNAL_VECTORS
            if is_vector:
                image_shape = getattr(matrix.values, "signal_shape", ())
                argument = replace(argument, values=flatten_images(argument.values, [image_shape]))
            else:
                argument = LabeledArray(argument.align_axis(0, layout.row_labels, name, "Y").values)
            expected = labels.columns
            if name == "weights" and np.shape(argument.values)[-1:] != matrix.values.shape[1:]:
                is_grouped = arguments.get("groups") is not None
                expected = np.unique(arguments["groups"]) if is_grouped else expected  # type: ignore[assignment]
            values = convert_to_array(layout.flatten_argument(argument, name, expected), name)
            if values.ndim > is_vector and len(values) == len(y):
                values = batch.replace_nodata_rows(values, is_nodata, 1)
            arguments[name] = values
        result: Any = solve(**arguments)  # type: ignore[call-arg]
        restored = {}
        for name, rows in vars(result).items():
            if rows is not None:
                rows[is_nodata] = np.nan if rows.dtype.kind in "fc" else 0
                restored[name] = layout.restore_result(rows)
        return type(result)(**restored)

    return call


def _are_plain_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether A is a NumPy matrix, Y holds NumPy rows, and nothing else has labels."""
    if len(args) < 2 or not (type(args[0]) is type(args[1]) is np.ndarray and args[1].size):
        return False
    others = (*args[2:], *kwargs.values())
    return args[1].ndim in (1, 2) and all(type(value) in PLAIN_TYPES for value in others)


def _ends_in_basis(sensing: Any) -> bool:
    """Return whether `sensing` is A @ B for a wavelet or cosine basis B, so A measures an image."""
    return isinstance(sensing, Product) and (
        is_instance(sensing.right, "sparsefold.operators.wavelet", "Wavelet")
        or is_instance(sensing.right, "sparsefold.operators.transforms", "Dct")
    )


def _parse_matrix(A: Any) -> LabeledArray:
    """Return A with its labels and a two-dimensional `shape`. Its values are not validated."""
    matrix = extract_labels(A, "A")
    if is_sparse(matrix.values):
        return matrix
    if is_operator(matrix.values):
        return replace(matrix, values=convert_to_operator(matrix.values))
    values = convert_to_array(matrix.values, "A")
    require(values.ndim == 2 and values.size, f"A has shape {values.shape}; it must be (m, n)")
    return replace(matrix, values=values)


def _align_side_columns(
    side: LabeledArray, columns: list[str] | None
) -> tuple[LabeledArray, list[str] | None]:
    """Return `side` and the labels that its columns must have from now on.

    Side information may be any features. It is reordered only if it has the labels of x.
    """
    side_labels = side.get_labels(1)
    if side_labels is None:
        has_width_of_x = columns is not None and np.shape(side.values)[1:] == (len(columns),)
        return side, columns if has_width_of_x else None
    has_labels_of_x = columns is not None and len(side_labels) == len(columns)
    if has_labels_of_x and (match_labels(side_labels, columns or ()) >= 0).all():
        return side.align_axis(1, columns, "side", "A"), columns
    return side, format_labels(side_labels)


def _align_groups(groups: Any, expected: Labels | None) -> Any:
    """Align group identifiers, which may be text, with the entries that they belong to."""
    if is_instance(groups, "pandas", "Series"):
        groups = LabeledArray(np.array(groups.tolist()), (groups.index.to_numpy(),))
    return extract_labels(groups, "groups").align_axis(0, expected, "groups", "A").values


def _clean_example_measurements(
    measurements: Any, sensing: Any, labels: SolverLabels
) -> Array | None:
    """Align example measurements with A, flatten a cube, and drop nodata signals."""
    if measurements is None:
        return None
    aligned = batch.align_measurements(measurements, labels, "measurements")
    rows = convert_to_array(aligned.values, "measurements")
    rows = np.atleast_2d(batch.flatten_operator_layout(rows, sensing, "measurements"))
    rows = rows.reshape(-1, rows.shape[-1]) if rows.ndim > 2 else rows
    rows, is_nodata = batch.extract_valid_rows(rows, None, name="measurements")
    return rows[~is_nodata] if is_nodata.any() else rows

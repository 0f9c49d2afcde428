"""Read A and the prior knowledge of x, for `fit`, `solve` and `lasso`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsefold.cli.inputs import Inputs, get_suffix, is_array_file
from sparsefold.common.validation import InputError, is_sparse, require, require_choice
from sparsefold.files.axes import is_band_title, starts_with_axis
from sparsefold.signals.labels import (
    LabeledArray,
    Labels,
    is_serial_numbering,
    is_wavelength_axis,
    match_labels,
)

if TYPE_CHECKING:
    from sparsefold.files.tables import Table

OPERATORS = ("convolution", "fourier", "hadamard")

MatrixPath = Annotated[str, Argument(metavar="A", help="(m, n), in any array file.")]
MeasurementsPath = Annotated[
    str, Argument(metavar="Y", help="(N, m) with a signal in each row, or a cube or raster.")
]
Nonnegative = Annotated[bool, Option("--nonnegative", help="x ≥ 0.")]
OperatorKind = Annotated[
    str | None,
    Option(
        "--operator",
        help="convolution, fourier or hadamard: A is then the kernel, mask or row indices.",
    ),
]
Length = Annotated[
    str | None,
    Option(
        "--length",
        "--shape",
        metavar="N",
        help="The length of x, or a shape such as 64,64, for --operator or a named --basis.",
    ),
]
Basis = Annotated[
    str | None, Option(help="x is sparse in dct, a wavelet such as db4, or a file's columns.")
]
GroupLabels = Annotated[
    str | None, Option("--groups", help="A file with the group number of each entry.")
]
Scale = Annotated[float, Option(help="Multiply Y by this, such as 1e-4 for scaled reflectance.")]
SumToOne = Annotated[bool, Option("--sum-to-one", help="The entries of x add up to 1.")]


def attach_labels(table: Table, expected_rows: Labels | None = None) -> LabeledArray:
    """Label the values of `table`. Of several label columns, the best match is used."""
    columns = [list(column) for column in zip(*table.labels or (), strict=False)]
    if expected_rows is not None:
        columns.sort(key=lambda column: -(match_labels(column, expected_rows) >= 0).sum())
    if table.values.ndim != 2 or not (columns or table.titles):
        return LabeledArray(table.values)
    return LabeledArray(table.values, (columns[0] if columns else None, table.titles))


def read_matrix(
    inputs: Inputs, path: str, band_labels: Labels | None = None, band_count: int | None = None
) -> LabeledArray:
    """Read A with its labels. `band_labels` and `band_count` describe Y, if there is one.

    A spectral library may have its wavelengths in the first column, or in the first row with one
    spectrum in each further row.
    """
    from sparsefold.files.arrays import has_axis_column

    table, selection = inputs.read_raw_table(path, keep_sparse=True), inputs.get_selection(path)
    require(
        table.values.ndim == 2,
        f"A has shape {table.values.shape}; it must be (m, n), so check {path}",
    )
    if get_suffix(path) == ".sli":
        return attach_labels(table.transpose())
    if not is_sparse(table.values):
        has_band_title = table.titles and is_band_title(table.titles[0])
        may_match = has_band_title or is_wavelength_axis(band_labels)
        has_bands_across = table.labels and table.values.shape[1] == band_count != len(table.values)
        if may_match and not selection.has_explicit_start("columns") and has_axis_column(table):
            table = table.convert_first_column_to_labels()
        elif has_bands_across and not selection.rows and starts_with_axis(table.values):
            table = table.convert_first_row_to_titles()
    table = inputs.orient_table(path, table)
    if is_wavelength_axis(table.titles) and table.titles:
        matrix = attach_labels(table)
        if band_labels is None or not is_wavelength_axis(band_labels):
            is_transposed = table.values.shape[1] == band_count != len(table.values)
        else:
            is_transposed = bool(table.labels) and not is_wavelength_axis(matrix.get_labels(0))
        table = table.transpose() if is_transposed else table
    elif band_labels is not None and table.titles and table.labels:
        row_labels = attach_labels(table, band_labels).get_labels(0)
        row_matches, title_matches = (
            match_labels(each or (), band_labels) >= 0 for each in (row_labels, table.titles)
        )
        is_named_across = title_matches.all() and not is_serial_numbering(table.titles)
        table = table.transpose() if is_named_across and not row_matches.any() else table
    return attach_labels(table, band_labels)


def read_operator(
    inputs: Inputs, path: str, kind: str, length: str | None, measurements: str | None = None
) -> Any:
    """Build the operator of `--operator`. A convolution may take its length from `measurements`."""
    from sparsefold import operators

    require_choice(kind := kind.lower(), OPERATORS, "operator")
    values = read_vector(inputs, path).values
    if kind == "fourier":
        require(
            length is None, f"a Fourier operator has the shape of its mask; drop --length {length}"
        )
        return operators.Fourier(values)
    if length is None:
        if not (measurements and kind == "convolution" and values.ndim == 1):
            raise InputError(f"--operator {kind} needs --length, the length or shape of x")
        shape = read_vector(inputs, measurements).values.shape
        require(
            shape[-1] >= max(len(values), shape[0] / 100),
            f"{measurements} has shape {shape}, and traces are rows; if they are its columns, add"
            " --transpose, and otherwise --length",
        )
        return operators.Convolution(values, shape[-1])
    operator_class = operators.Convolution if kind == "convolution" else operators.Hadamard
    return operator_class(values, parse_length(length))


def parse_length(length: str) -> list[int]:
    lengths = length.replace("x", ",").split(",")
    require(all(map(str.isdecimal, lengths)), f"--length must be like 4096 or 64,64, got {length}")
    return [int(each) for each in lengths]


def require_use_for_length(length: str | None, kind: str | None, basis: str | None = None) -> None:
    require(
        length is None or kind or basis,
        f"--length {length} needs --operator or --basis; add one, or drop --length",
    )


def read_structure(
    inputs: Inputs, basis: str | None, length: str | None, groups: str | None
) -> dict[str, Any]:
    """Return the arguments `basis`, `shape` and `groups` of `sparsefold.fit`."""
    is_file = basis and is_array_file(basis)
    matrix = attach_labels(inputs.read_table(str(basis), keep_sparse=True)) if is_file else None
    return {
        "basis": matrix or basis,
        "shape": parse_length(length) if length else None,
        "groups": read_vector(inputs, groups) if groups else None,
    }


def read_vector(inputs: Inputs, path: str) -> LabeledArray:
    """Read a single row or column as a vector, and any other array as it is."""
    array = attach_labels(inputs.read_raw_table(path))
    shape = array.values.shape
    if math.prod(shape) != max(shape, default=1):
        return attach_labels(inputs.read_table(path))
    return LabeledArray(
        array.values.reshape(-1), (array.get_labels(0 if shape[-1:] == (1,) else 1),)
    )


def read_signal_table(
    inputs: Inputs, path: str, width: int, expected_titles: Labels | None = None
) -> Table:
    """Read signals of length `width` as rows. A table has no vectors, so one may be a column.

    A first row that repeats the wavelengths `expected_titles`, in any order, is a header.
    """
    table, is_transposed = inputs.read_raw_table(path), inputs.is_transposed(path)
    if table.values.ndim == 2 and is_wavelength_axis(expected_titles):
        rows = table.values.T if is_transposed else table.values
        if min(rows.shape) > 1 and (match_labels(expected_titles or (), rows[0]) >= 0).all():
            if is_transposed:
                table = table.convert_first_column_to_labels()
            else:
                table = table.convert_first_row_to_titles()
    table = inputs.orient_table(path, table, width)
    if table.values.shape == (width, 1) and width > 1:
        return replace(table.transpose(), values=table.values[:, 0], labels=None)
    return table


def require_width(inputs: Inputs, path: str, shape: tuple[int, ...], width: int) -> None:
    """Raise an error that names the likely option if the last axis is not of length `width`."""
    if shape[-1:] == (width,) or shape in ((), (0,)):
        return
    selection = inputs.get_selection(path)
    option = "" if selection.prefix else " with --transpose"
    remedy = f"select the values with {selection.format_option('columns')}"
    if len(shape) > 2:
        remedy = f"put the bands last{option}" if shape[0] == width else "give A one row per band"
    elif shape == (width, 2):
        remedy += ", or use decimal points if its commas mark decimals"
    if len(shape) == 2 and shape[0] in (width, width + 1):
        remedy += f"; signals are rows, so transpose it{option}"
    expected = f"({'N' if len(shape) <= 2 else '…'}, {width})"
    raise InputError(f"{path} has shape {shape} but this solver needs {expected}; {remedy}")


def read_signal_argument(
    inputs: Inputs, path: str, width: int, row_labels: Labels | None
) -> LabeledArray:
    """Read side information or a start. Its rows are reordered if they permute `row_labels`."""
    table = read_signal_table(inputs, path, width)
    if table.values.ndim > 1:
        require_width(inputs, path, table.values.shape, width)
    return order_rows(table, row_labels)


def order_rows(table: Table, row_labels: Labels | None) -> LabeledArray:
    """Return `table` with its titles, and in the order of `row_labels` if it has just those."""
    array = attach_labels(table, row_labels)
    labels = array.get_labels(0)
    if labels is not None and row_labels is not None and len(labels) == len(row_labels):
        indices = match_labels(labels, row_labels)
        array = array.select_indices(indices, 0) if (indices >= 0).all() else array
    return LabeledArray(array.values, (None,) * (array.values.ndim - 1) + (table.titles,))

"""Read an array from a file in any supported format."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sparsefold.common.validation import (
    MAX_LENGTH,
    MAX_MATRIX_ENTRIES,
    Array,
    convert_to_array,
    is_sparse,
    require,
    require_size,
)
from sparsefold.files import archives, hdf5, matlab, medical, netcdf
from sparsefold.files.atomic import PathLike, report_read_errors, split_path_selector
from sparsefold.files.axes import is_axis_title, starts_with_axis, starts_with_wavelengths
from sparsefold.files.selection import SELECT_ALL, Ranges, Selection
from sparsefold.files.spectral_library import read_spectral_library
from sparsefold.files.tables import HEAD_ROWS, Table, find_table
from sparsefold.files.text import TextFile
from sparsefold.files.workbooks import read_workbook

MAX_TEXT_BYTES = 2**30  # of a text or Matrix Market file
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
ARCHIVE_READERS = {
    ".npz": archives.read_npz_entry,
    ".mat": matlab.read_matlab_entry,
    ".h5": hdf5.read_hdf5_entry,
    ".hdf5": hdf5.read_hdf5_entry,
    ".nc": netcdf.read_netcdf_entry,
    ".nc4": netcdf.read_netcdf_entry,
}
SUFFIXES = (".npy", *ARCHIVE_READERS, ".mtx", ".sli", ".xlsx", *TEXT_SUFFIXES)


def read_array(path: PathLike, *, rows: str | None = None, columns: str | None = None) -> Array:
    """Read the array in a file, as the commands do.

    Parameters
    ----------
    path : str or PathLike
        A .npy, .npz, .mat, .h5, .hdf5, .nc, .nc4, .mtx, .sli, .xlsx, .csv, .tsv, .txt or .dat file.
        A selector names one of several arrays or sheets, as in `data.mat:A`. Also a NIfTI, DICOM
        or BART file, or a directory with a DICOM series; `t1.nii.gz:10:20` selects slices.
    rows, columns : str, optional
        Ranges such as "2:" or "1,4:9". They count from 1, as the file does, and include their end.
        By default the whole block of numbers is read, without the text around it.

    Returns
    -------
    ndarray
        The values. A table gives two axes, and a .npy file a read-only memory map. Values that a
        netCDF or ENVI file marks as missing are NaN.

    Raises
    ------
    InputError
        If the file is missing, damaged or too large, a row is incomplete, or the first row or
        column may be axis values such as wavelengths. The message names the line and the remedy.
    """
    selection = Selection(Ranges(rows) if rows else None, Ranges(columns) if columns else None)
    table = read_table(path, selection)
    is_image = medical.detect_format(path)
    return (table if is_image else remove_axis_values(table, str(path), selection)).values


def read_table(
    path: PathLike, selection: Selection = SELECT_ALL, keep_sparse: bool = False
) -> Table:
    """Read the numbers in a file, with their row labels and column titles."""
    if medical.detect_format(path):
        return Table(selection.apply_to_array(medical.read_medical_array(path), str(path)))
    file, entry_name = split_path_selector(path)
    suffix = file.suffix.lower()
    with report_read_errors(file, f"{suffix} file"):
        require(suffix in SUFFIXES, f"{file} has an unsupported suffix; use {', '.join(SUFFIXES)}")
        require(
            not entry_name or suffix in (*ARCHIVE_READERS, ".xlsx"),
            f"{file} holds a single array; drop :{entry_name}",
        )
        if suffix in TEXT_SUFFIXES:
            require_size(file.stat().st_size, MAX_TEXT_BYTES, str(file), "bytes")
            return _read_text_table(TextFile(file), selection)
        if suffix == ".xlsx":
            return read_workbook(file, entry_name, selection)
        content: Any
        if suffix == ".npy":
            content = np.lib.format.open_memmap(file, "r")
        elif suffix == ".mtx":
            content = _read_matrix_market(file)
        elif suffix == ".sli":
            content = read_spectral_library(file)
        else:
            content = ARCHIVE_READERS[suffix](file, entry_name)
        table = content if isinstance(content, Table) else Table(content)
        array: Any = table.values
        if is_sparse(array):
            require_size(max(array.shape), MAX_LENGTH, str(path), "rows or columns")
            getattr(array, "check_format", object)()  # SciPy does not validate stored indices
        keep_sparse = keep_sparse and is_sparse(array)
        array = array.tocsr() if keep_sparse else convert_to_array(array, str(path))
        return replace(table, values=array).select(selection, str(path))


def remove_axis_values(
    table: Table, name: str, selection: Selection, shape: tuple[int | None, ...] = (None, None)
) -> Table:
    """Turn a first row of axis values into titles, or raise if a first row or column may be one.

    That row or column is data if `selection` starts explicitly, or `table` has the expected
    `shape` with it.
    """
    if table.values.ndim != 2 or is_sparse(table.values):
        return table
    may_have_axis_row = not selection.has_explicit_start("rows") and len(table.values) != shape[0]
    if may_have_axis_row and (
        starts_with_axis(table.values) or starts_with_wavelengths(table.values)
    ):
        if not (table.labels and is_axis_title(table.labels[0][-1])):
            selection.reject_ambiguous_start(
                f"{name}, line {table.first_row} may be a header or data: it runs like wavelengths",
                "rows",
                table.first_row,
            )
        table = table.convert_first_row_to_titles()
    may_have_axis_column = not selection.has_explicit_start("columns")
    if may_have_axis_column and table.values.shape[1] != shape[1] and has_axis_column(table):
        selection.reject_ambiguous_start(
            f"{name}, column {table.first_column} may be wavelengths or row labels",
            "columns",
            table.first_column,
        )
    return table


def has_axis_column(table: Table) -> bool:
    """Return whether the title or the values of the first column suggest that it is not data."""
    if table.values.shape[1] < 2:
        return False
    titles = table.titles
    has_axis_title = titles and is_axis_title(titles[0]) and titles[0] != titles[1]
    return bool(has_axis_title) or starts_with_axis(table.values.T)


def _read_text_table(text: TextFile, selection: Selection) -> Table:
    table, name = None, str(text.path)
    if not (selection.rows or selection.columns):
        # If only plain numbers follow the header, NumPy parses them up to 30 times as fast.
        with suppress(ValueError):
            rows = list(islice(text.iterate_rows(), HEAD_ROWS + 1))
            head = find_table(lambda: rows, name, selection)
            is_complete = len(rows) <= HEAD_ROWS
            values = head.values if is_complete else text.read_plain_numbers(head.first_row)
            table = replace(head, values=values)
    table = table or find_table(text.iterate_rows, name, selection)
    if table.titles:
        return table
    cells = text.read_comment_header()
    if selection.columns:
        cells = selection.columns.select(cells)
    cells = cells[table.first_column - 1 :]
    is_header = len(cells) == table.values.shape[1] > 1
    return replace(table, titles=[cell.strip() for cell in cells]) if is_header else table


def _read_matrix_market(path: Path) -> Any:
    from scipy import io

    require_size(path.stat().st_size, MAX_TEXT_BYTES, str(path), "bytes")
    require_size(max(io.mminfo(path)[:3]), MAX_MATRIX_ENTRIES, str(path), "entries")
    return io.mmread(path, spmatrix=False)

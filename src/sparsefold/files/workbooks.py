"""Read a table from an Excel workbook."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from sparsefold.files.archives import ArchiveEntry, load_entry, require_small_zip
from sparsefold.files.selection import Selection
from sparsefold.files.tables import UNEVALUATED_FORMULA, Table, find_table
from sparsefold.files.text import Row, parse_number


def read_workbook(path: Path, sheet_name: str, selection: Selection) -> Table:
    """Read the sheet `sheet_name` or, if that is empty, the only sheet that holds numbers."""
    import openpyxl

    require_small_zip(path)
    # openpyxl warns of styles and extensions that it could not save again.
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:

        @cache
        def open_workbook(data_only: bool) -> Any:
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs store wrong dimensions
            return stack.enter_context(closing(workbook))

        def iterate_rows(title: str) -> Iterator[Row]:
            # openpyxl gives either formulas or their stored values, so a sheet with formulas is
            # parsed twice, in step.
            stored_rows = None
            for number, row in enumerate(open_workbook(False)[title].values, 1):
                cells = ["" if value is None else str(value) for value in row]
                if stored_rows is None and any(map(_is_formula, row)):
                    stored_rows = open_workbook(True)[title].iter_rows(min_row=number)
                if stored_rows is not None:
                    cells = list(map(_format_stored_value, row, next(stored_rows), strict=True))
                yield number, cells

        entries = {}
        for sheet in open_workbook(False).worksheets:
            cells = (cell for _, cells in iterate_rows(sheet.title) for cell in cells)
            if any(parse_number(cell) is not None or cell == UNEVALUATED_FORMULA for cell in cells):
                read_rows = partial(iterate_rows, sheet.title)
                entries[sheet.title] = ArchiveEntry(
                    partial(find_table, read_rows, str(path), selection)
                )
        return load_entry(entries, sheet_name, path)


def _is_formula(value: Any) -> bool:
    """openpyxl gives a formula as text, and an array formula as an object with a cell range."""
    return value.startswith("=") if isinstance(value, str) else hasattr(value, "ref")


def _format_stored_value(value: Any, stored_cell: Any) -> str:
    if stored_cell.value is not None:
        return str(stored_cell.value)
    return UNEVALUATED_FORMULA if _is_formula(value) and stored_cell.data_type == "n" else ""

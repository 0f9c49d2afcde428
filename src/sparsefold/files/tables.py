"""Find the block of numbers in a table that a spreadsheet or an instrument saved."""

import re
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice, takewhile
from typing import NoReturn

import numpy as np

from sparsefold.common.validation import Array, InputError, require
from sparsefold.files.axes import is_axis_title, is_wavelength_title
from sparsefold.files.selection import Selection
from sparsefold.files.text import QUOTED_GAP, Row, parse_number, parse_numbers

HEAD_ROWS = 100  # enough to get past an instrument's header
MAX_RUNS = 100_000  # every run stays in memory, and no real table has this many
MIN_ROWS_UNDER_NUMBERS = 4  # with the same gaps, for a first row of numbers to count as titles
UNEVALUATED_FORMULA = "formula without a stored value"  # the text of such a spreadsheet cell
_MISSING_MARKERS = {"na", "n/a", "#n/a", "null", "none", "-", QUOTED_GAP, UNEVALUATED_FORMULA}
_MISSING_MARKERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "mean", "average", "std", "stdev"}
_NOTES_TITLE = re.compile(r"note|comment|remark|descr", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
# 1 234,5 or $5 or (2) or 5% or 1.5 mV: a column of these holds values, not labels.
_FORMATTED_NUMBER = re.compile(
    r"[(<>~$€£+\-−\s]*((\d{1,3}([,.'’\s]\d{3})+|\d+)([.,]\d+)?\s*[%)€-]?|\d*[.,]\d+\s*[^\W\d]{1,3})"
)

type RowLabels = list[tuple[str, ...]]


@dataclass(frozen=True)
class Table:
    """`values` start at row `first_row` and column `first_column` of the file, counting from 1."""

    values: Array
    labels: RowLabels | None = None  # the text cells before each row
    titles: list[str] | None = None  # the text above each column
    first_row: int = 1
    first_column: int = 1

    def transpose(self) -> Table:
        """Move the first axis to the end. Titles become labels, and labels titles."""
        values = np.moveaxis(self.values, 0, -1) if self.values.ndim > 2 else self.values.T
        has_labels = self.titles and values.ndim < 3
        labels: RowLabels | None = [(title,) for title in self.titles or ()] if has_labels else None
        return Table(values, labels, [row[0] for row in self.labels] if self.labels else None)

    def select(self, selection: Selection, name: str) -> Table:
        """Apply `selection` to the values of the array file `name`, and to their labels."""
        values = selection.apply_to_array(self.values, name)
        labels, titles = self.labels, self.titles
        if labels and selection.rows:
            labels = selection.rows.select(labels)
        if titles and selection.columns and values.ndim == 2:
            titles = selection.columns.select(titles)
        return Table(values, labels, titles)

    def convert_first_row_to_titles(self) -> Table:
        titles = [f"{value:.10g}" for value in self.values[0]]
        labels = self.labels and self.labels[1:]
        return Table(self.values[1:], labels, titles, self.first_row + 1, self.first_column)

    def convert_first_column_to_labels(self) -> Table:
        labels: RowLabels = [(f"{value:.10g}",) for value in self.values[:, 0]]
        titles = self.titles and self.titles[1:]
        return Table(self.values[:, 1:], labels, titles, self.first_row, self.first_column + 1)


class _Run:
    """Consecutive rows whose numbers occupy the columns `span`. Any other row is a separate run."""

    def __init__(self, line: int, prefix: list[str], cells: list[str], span: range) -> None:
        self.line, self.prefix, self.cells, self.span = line, prefix, cells, span  # the first row
        self.line_numbers, self.real_parts = array("q"), array("d")
        self.imaginary_parts: dict[int, list[float]] = {}
        self.leading_cells: RowLabels = []
        self.trailing_cells: list[str] = []  # the first cell after the numbers of each row
        self.first_comma: tuple[int, str] | None = None  # the line and cell
        self.has_decimal_comma = self.has_decimal_point = False

    @property
    def is_empty(self) -> bool:
        return not self.span and not any(cell.strip() for cell in self.cells)

    def append_row(
        self, line: int, prefix: list[str], cells: list[str], values: list[float] | list[complex]
    ) -> None:
        number_cells = cells[self.span.start : self.span.stop]
        joined = "".join(number_cells)
        self.has_decimal_point = self.has_decimal_point or "." in joined
        if "," in joined and not self.has_decimal_comma:
            comma_cells = [cell for cell in number_cells if "," in cell]
            self.first_comma = self.first_comma or (line, comma_cells[0])
            self.has_decimal_comma = not all(map(_THOUSANDS.fullmatch, comma_cells))
        if isinstance(values[0], complex):
            self.imaginary_parts[len(self.line_numbers)] = [value.imag for value in values]
            values = [value.real for value in values]
        # This is twice as fast as `fromlist`.
        self.real_parts.frombytes(struct.pack(f"{len(values)}d", *values))
        self.line_numbers.append(line)
        self.leading_cells.append(tuple(map(str.strip, cells[: self.span.start] or prefix)))
        self.trailing_cells.append("".join(cells[self.span.stop : self.span.stop + 1]).strip())

    def build_values(self) -> Array:
        values = np.frombuffer(self.real_parts).reshape(len(self.line_numbers), -1)
        if self.imaginary_parts:
            values = values.astype(complex)
            values.imag[list(self.imaginary_parts)] = list(self.imaginary_parts.values())
        return values


def find_table(read_rows: Callable[[], Iterable[Row]], name: str, selection: Selection) -> Table:
    """Return the numbers without the text around them. A row that may be data is never skipped."""
    if empty_columns := _find_empty_data_columns(list(islice(read_rows(), HEAD_ROWS))):
        read_rows = partial(_fill_empty_columns, read_rows, empty_columns)
    runs = _group_rows(read_rows(), name, selection)
    if label_count := _count_mixed_label_columns(runs):
        runs = _group_rows(read_rows(), name, selection, label_count)
    span = _find_dominant_span(runs)
    if span is None:
        require(not all(run.is_empty for run in runs), f"{name} is empty; export it again")
        raise InputError(f"{name} holds no numbers{_describe_parse_failure(runs)}")
    index = next(i for i, run in enumerate(runs) if run.line_numbers and run.span == span)
    body, above, below = runs[index], runs[:index], runs[index + 1 :]
    header = _find_header(above, body)
    is_interrupted = any(run.line_numbers and run.span == span for run in below)
    for run in above + below:
        is_above = run.line < body.line
        if (is_interrupted and not is_above) or not _is_note(run, span, is_above):
            _reject_row(name, run, span, selection)
    for run in above[-1:] + below[:1]:
        if _is_incomplete_row(run, body, header):
            _reject_row(name, run, span, selection)
    if not selection.columns:
        _reject_dropped_columns(name, body, selection)
    if body.first_comma:
        require(
            body.has_decimal_comma and not body.has_decimal_point,
            f"{name}, line {body.first_comma[0]}: the comma in {body.first_comma[1]!r} may mark"
            " thousands or decimals; save the file with decimal points and no digit grouping",
        )
    if selection.rows and not header:  # the titles still apply to the selected rows
        head = takewhile(lambda row: row[0] < body.line, islice(read_rows(), HEAD_ROWS))
        header = _find_header(_group_rows(head, name, replace(selection, rows=None)), body)
    titles = _get_titles(header, span) if header else None
    table = Table(body.build_values(), None, titles, body.line, span.start + 1)
    return replace(table, labels=_extract_row_labels(name, body, header, selection))


def _find_empty_data_columns(head: list[Row]) -> list[int]:
    """Return the columns that have a title but no values, as pandas writes a band of NaN.

    Before the numbers, such a column is data only if its title has the form of the other titles.
    After them it shifts nothing, so it is padding unless its title is a number.
    """
    if len(head) < 2 or all(cell.strip() for cell in head[-1][1]):
        return []
    rows = [[cell.strip() for cell in cells] for _, cells in head]
    index = max(range(len(rows)), key=lambda i: sum(map(bool, rows[i])))
    titles = rows[index]
    rows = [row for row in rows[index + 1 :] if _has_several_numbers(row)]
    if len(rows) < (MIN_ROWS_UNDER_NUMBERS if _has_several_numbers(titles) else 1):
        return []
    numeric = [i for i, cell in enumerate(rows[0][: len(titles)]) if parse_number(cell) is not None]
    patterns = {_get_label_pattern(titles[i]) for i in numeric}

    def is_data_title(column: int, title: str) -> bool:
        if not title or not numeric or _NOTES_TITLE.match(title):
            return False
        if column > numeric[0]:
            return column < numeric[-1] or parse_number(title) is not None
        is_adjacent = not any(rows[0][column : numeric[0]])
        return is_adjacent and not is_axis_title(title) and _get_label_pattern(title) in patterns

    return [
        column
        for column, title in enumerate(titles)
        if all(row[column : column + 1] == [""] for row in rows) and is_data_title(column, title)
    ]


def _fill_empty_columns(
    read_rows: Callable[[], Iterable[Row]], columns: list[int]
) -> Iterator[Row]:
    """Yield the rows, with NaN in the empty cells of `columns` wherever a row has numbers."""
    for line, cells in read_rows():
        if _has_several_numbers(cells):
            cells = list(cells)
            for column in columns:
                if column < len(cells) and not cells[column].strip():
                    cells[column] = "NaN"
        yield line, cells


def _has_several_numbers(cells: list[str]) -> bool:
    return len(list(islice((cell for cell in cells if parse_number(cell) is not None), 2))) == 2


def _group_rows(
    rows: Iterable[Row], name: str, selection: Selection, label_count: int = 0
) -> list[_Run]:
    """Group the selected cells into runs. The first `label_count` columns count as text."""
    runs: list[_Run] = []
    prefix: list[str] = []  # the cells before the selected columns, which may be labels
    for line, cells in rows:
        if selection.rows and line not in selection.rows:
            continue
        if selection.columns:
            prefix = cells[: min(part.start for part in selection.columns.slices)]
            cells = selection.columns.select(cells)
        numeric = (i for i in range(label_count, len(cells)) if parse_number(cells[i]) is not None)
        start = stop = next(numeric, len(cells))
        if start < len(cells):
            stop = next(
                i for i in range(len(cells), 0, -1) if parse_number(cells[i - 1]) is not None
            )
        span, values = range(start, stop), parse_numbers(cells[start:stop])
        if not (values and runs and runs[-1].line_numbers and runs[-1].span == span):
            run = _Run(line, prefix, cells, span)
            if not (run.is_empty and runs and runs[-1].is_empty):
                runs.append(run)
            require(
                len(runs) <= MAX_RUNS,
                f"{name} is no table: its rows change form over {MAX_RUNS:,} times by line {line};"
                f" select one with {selection.format_option('rows')}",
            )
        if values:
            runs[-1].append_row(line, prefix, cells, values)
    return runs


def _find_dominant_span(runs: Iterable[_Run]) -> range | None:
    """Return the columns of the largest block of numbers, preferring wide blocks to long ones."""
    weights = Counter[range]()
    for run in runs:
        weights[run.span] += len(run.line_numbers) * len(run.span) ** 2
    return weights.most_common(1)[0][0] if weights.total() else None


def _count_mixed_label_columns(runs: list[_Run]) -> int:
    """Return the number of label columns if some labels look like numbers, as 007 does, or 0.

    Text among the numbers of a first column may also be a damaged value. It counts as a label if
    it is the majority, a number has a leading zero, or the title is one such as "id".
    """
    dominant = _find_dominant_span(runs)
    rows = [run for run in runs if dominant and run.span and run.span.stop == dominant.stop]
    labeled = [run for run in rows if run.span.start and _is_word(run.cells[run.span.start - 1])]
    span = _find_dominant_span(labeled)
    if span is None:
        return 0
    numeric = [
        run
        for run in rows
        if run.span.start < span.start and parse_numbers(run.cells[span.start : span.stop])
    ]
    if not numeric:
        return 0
    text_count = sum(len(run.line_numbers) for run in labeled if run.span == span)
    column = numeric[0].span.start
    has_label_evidence = (
        text_count > sum(len(run.line_numbers) or 1 for run in numeric)
        or any(re.fullmatch(r"0\d+", run.cells[column].strip()) for run in numeric)
        or any(
            run.line < rows[0].line
            and _get_titles(run, range(column, span.stop))
            and is_axis_title(run.cells[column])
            and not is_wavelength_title(run.cells[column])
            for run in runs
        )
    )
    # A row such as "name,400,410" above numbered rows is a header, not a labelled row.
    has_only_header = (
        text_count == 1 and rows[0] in labeled and is_axis_title(rows[0].cells[column])
    )
    return span.start if has_label_evidence and not has_only_header else 0


def _find_header(runs: list[_Run], body: _Run) -> _Run | None:
    """Return the first row of titles, preferring one with as many cells as the data rows."""
    headers = [run for run in runs if _get_titles(run, body.span)]
    return min(headers, key=lambda run: len(run.cells) != len(body.cells), default=None)


def _get_titles(run: _Run, span: range) -> list[str] | None:
    """Return the cells above the columns `span`, if `run` is a row of text that reaches them."""
    cells = run.cells
    if span.start == 1 and len(cells) == len(span) > 1:
        cells = ["", *cells]  # R's `write.table` gives the row names no title
    if run.span or len(cells) < span.stop or not cells[span.stop - 1].strip():
        return None
    return [title.strip() for title in cells[span.start : span.stop]]


def _extract_row_labels(
    name: str, body: _Run, header: _Run | None, selection: Selection
) -> RowLabels | None:
    """Return the leading columns that hold text, or wavelengths that `selection` left out."""
    titles = dict(enumerate(header.prefix if header and not body.span.start else ()))
    is_label = [
        is_wavelength_title(titles.get(index, ""))
        or any(cell and parse_number(cell) is None for cell in column)
        for index, column in enumerate(zip(*body.leading_cells, strict=False))
    ]
    if not any(is_label):
        return None
    labels = [tuple(compress(row, is_label)) for row in body.leading_cells]
    if not selection.rows and any(c.lower().rstrip(":") in _SUMMARY_LABELS for c in labels[-1]):
        last = body.line_numbers[-1]
        raise InputError(
            f"{name}, line {last} may summarise the other rows; leave it out with"
            f" {selection.format_option('rows', f':{last - 1}')}, or keep it with"
            f" {selection.format_option('rows', f':{last}')}"
        )
    return labels


def _describe_parse_failure(runs: list[_Run]) -> str:
    for run in sorted(runs, key=lambda run: -len(run.span))[:1]:
        for i in run.span:
            if parse_number(run.cells[i]) is None:
                return (
                    f" in an unbroken row: line {run.line}, value {i + 1} is {run.cells[i]!r};"
                    " write NaN for a missing value"
                )
    return "; separate plain numbers with commas, semicolons, tabs or spaces"


def _is_note(run: _Run, span: range, is_above: bool) -> bool:
    """Return whether `run` is a title, units or a name with its value, not a damaged data row."""
    cells = [cell.strip() for cell in run.cells]
    value_cells = cells[span.start : span.stop]
    is_full_width = len(value_cells) == len(span)
    if is_full_width and all(map(_represents_number, value_cells)):
        return is_above and set(value_cells) == {"-"}  # a row of units
    if span.start and run.span and run.span.start == span.start and is_full_width and not is_above:
        return False  # a labelled row whose last cells are empty
    filled = [cell for cell in cells if cell]
    words = [cell for cell in filled if _is_word(cell)]
    number_count = sum(parse_number(cell) is not None for cell in filled)
    has_few_numbers = number_count == 1 or (is_above and 2 * number_count < len(span))
    return (
        not number_count or (filled[0] in words and has_few_numbers) or 2 * len(words) > len(filled)
    )


def _is_incomplete_row(run: _Run, body: _Run, header: _Run | None) -> bool:
    """Return whether `run`, which is next to `body`, is a data row that is empty or cut short."""
    follows_header = header is not None and header.line < run.line < body.line
    cells = [cell.strip() for cell in run.cells]
    value_cells = cells[body.span.start : body.span.stop]
    label = " ".join(cells[: body.span.start] or run.prefix).strip()
    has_labels = any(map(any, body.leading_cells))
    if not has_labels or not label:
        has_marker = UNEVALUATED_FORMULA in value_cells
        return has_marker or (follows_header and not has_labels and not any(cells))
    if any(map(_is_word, value_cells)) and not run.span:
        return False  # titles or units
    if follows_header:
        return not is_axis_title(label) and set(value_cells) != {"-"}
    if run.line > body.line_numbers[-1] + 1 or label.endswith(":"):
        return False
    if run.line > body.line and run.span.start > body.span.start and run.span:
        return run.span.stop <= body.span.stop  # its first values are missing
    labels = [" ".join(row).strip() for row in body.leading_cells]
    patterns = set(map(_get_label_pattern, labels))
    if len(patterns) == 1 or not value_cells:
        return _get_label_pattern(label) in patterns
    return len(label.split()) <= max(len(each.split()) for each in labels)


def _get_label_pattern(label: str) -> str:
    """Reduce `label` to its character classes: "leaf 12" and "stem 3" both give "a 0"."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", label))


def _represents_number(cell: str) -> bool:
    return bool(
        parse_number(cell) is not None
        or cell.lower() in _MISSING_MARKERS
        or _FORMATTED_NUMBER.fullmatch(cell)
    )


def _is_word(cell: str) -> bool:
    return bool(cell.strip()) and not _represents_number(cell.strip())


def _reject_row(name: str, run: _Run, span: range, selection: Selection) -> NoReturn:
    invalid = [i for i in span if i < len(run.cells) and parse_number(run.cells[i]) is None]
    if run.line == 1 and invalid == [0] and run.span and not run.cells[0].strip():
        raise InputError(
            f"{name}, line 1, value 1 is empty; if column 1 is an index, leave it out with"
            f" {selection.format_option('columns', '2:')}, and otherwise write NaN there"
        )
    if run.is_empty or run.cells == [QUOTED_GAP]:
        cause = ": the row is empty"
    elif invalid:
        cause = f", value {invalid[0] + 1}: {run.cells[invalid[0]].strip()!r} is no number"
    else:
        cause = f": {len(run.span)} values, not {len(span)} as in the other rows"
    raise InputError(
        f"{name}, line {run.line}{cause}; correct or delete it, write NaN for missing values, or"
        f" select with {selection.format_option('rows')} and {selection.format_option('columns')}"
    )


def _reject_dropped_columns(name: str, body: _Run, selection: Selection) -> None:
    """Raise if a text column next to the numbers holds formatted or missing numbers."""
    preceding_cells = [row[-1] if row else "" for row in body.leading_cells]
    neighbors = (body.span.start, preceding_cells), (body.span.stop + 1, body.trailing_cells)
    for column, cells in neighbors:
        is_missing = all(cell.lower() in _MISSING_MARKERS for cell in cells)
        for line, cell in zip(body.line_numbers, cells, strict=True):
            is_formatted = cell and _FORMATTED_NUMBER.fullmatch(cell) and parse_number(cell) is None
            if is_missing or is_formatted or cell == UNEVALUATED_FORMULA:
                raise InputError(
                    f"{name}, line {line}, value {column}: {cell!r} is no plain number; correct"
                    f" the column, or select the others with {selection.format_option('columns')}"
                )

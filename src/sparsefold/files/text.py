"""Split text files into lines, cells and numbers."""

import csv
import math
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

import charset_normalizer
import numpy as np
import orjson

from sparsefold.common.validation import Array, require

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
DELIMITERS = (";", "\t", ",", " ")  # in order of preference, if several find equally many numbers
SAMPLED_LINES = 50  # from which the delimiter is detected
SAMPLED_CHARACTERS = 500  # of each of those lines
MAX_RECORD_LINES = 50  # that a quoted cell may span; a longer one is taken for a stray quote
QUOTED_GAP = '""'  # the line that pandas writes for a missing value in a single column
_QUOTED_CELL = re.compile(r'(?<![^,;\t ])"(?:[^"]|"")*+"(?![^,;\t ])')
_OPENING_QUOTE = re.compile(r'(?<![^,;\t ])"')

type Row = tuple[int, list[str]]  # the line number, counting from 1, and the cells


class TextFile:
    """A text file whose encoding and delimiter are detected. Comment lines start with `# `."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The library's ranking suits prose, not numbers, so the first valid encoding is taken.
        matches = charset_normalizer.from_path(
            path, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        require(matches, f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
        self.encoding = min((match.encoding for match in matches), key=ENCODINGS.index)

    def iterate_lines(self, comments: bool = False) -> Iterator[tuple[int, str]]:
        """Yield the numbered records that hold more than delimiters, and `comments` if true."""
        for number, record in self._iterate_records():
            if record.strip(' \t,;"') and (comments or not record.startswith("# ")):
                yield number, record

    def iterate_rows(self) -> Iterator[Row]:
        """Yield all rows but comments and blank lines. A row of empty cells is not blank."""
        whitespace = " " if self._delimiter == "\t" else None
        for number, record in self._iterate_records():
            if record == QUOTED_GAP:
                yield number, [record]
            elif record.strip(whitespace) and not record.startswith("# "):
                yield number, _split_cells(record, self._delimiter)

    def read_comment_header(self) -> list[str]:
        """Return the cells of the last leading comment, where `numpy.savetxt` puts its header."""
        records = (record for _, record in self._iterate_records())
        comments = list(takewhile(lambda record: record.startswith("# "), records))
        return _split_cells(comments[-1][2:], self._delimiter) if comments else []

    def read_plain_numbers(self, first_line: int) -> Array:
        """Parse from `first_line` to the end. Anything but numbers raises `ValueError`."""
        delimiter = None if self._delimiter == " " else self._delimiter
        with self.path.open(encoding=self.encoding.replace("utf_8", "utf_8_sig")) as file:
            return np.loadtxt(file, float, None, delimiter, skiprows=first_line - 1, ndmin=2)

    def _iterate_records(self) -> Iterator[tuple[int, str]]:
        """Yield numbered lines. Lines that a quoted cell spans are joined into one record."""
        with self.path.open(encoding=self.encoding) as file:
            lines = enumerate((line.strip("\ufeff\n") for line in file), 1)
            lookahead = deque[tuple[int, str]]()
            while item := lookahead.popleft() if lookahead else next(lines, None):
                number, record = item
                if not record.startswith("# ") and _has_open_quote(record):
                    lookahead.extend(islice(lines, MAX_RECORD_LINES - len(lookahead)))
                    joined = record
                    for count, (_, line) in enumerate(lookahead, 1):
                        joined += f"\n{line}"
                        if '"' in line and not _has_open_quote(joined):
                            record, lookahead = joined, deque(islice(lookahead, count, None))
                            break
                yield number, record

    @cached_property
    def _delimiter(self) -> str:
        """The delimiter that finds the most numbers on lines that are not prose."""
        prefixes = (line[:SAMPLED_CHARACTERS] for _, line in self.iterate_lines())
        sample = list(islice(filter(_is_mostly_numbers, prefixes), SAMPLED_LINES))
        sample = sample or [
            line[:SAMPLED_CHARACTERS] for _, line in islice(self.iterate_lines(), 1000)
        ]

        def count_numbers(delimiter: str) -> int:
            rows = (
                next(csv.reader([line.replace("\n", " ")], delimiter=delimiter)) for line in sample
            )
            cells = (cell for cells in rows if len(cells) > 1 for cell in cells)
            return sum(parse_number(cell) is not None for cell in cells)

        delimiter = max(DELIMITERS, key=count_numbers)
        return ";" if delimiter == "," and self._is_one_column_of_decimals() else delimiter

    def _is_one_column_of_decimals(self) -> bool:
        """Detect decimal commas: 2,5 could be two columns, but no integer is written -0 or 05."""
        has_evidence = False
        for _, line in self.iterate_lines():
            if re.fullmatch(r"\s*[+-]?\d+(,\d+([eE][+-]?\d+)?)?\s*", line):
                has_evidence = has_evidence or bool(re.search(r"-0,|,0\d", line))
            elif _is_mostly_numbers(line[:SAMPLED_CHARACTERS]):
                return False
        return has_evidence


def _has_open_quote(record: str) -> bool:
    return record.count('"') % 2 == 1 and bool(_OPENING_QUOTE.search(_QUOTED_CELL.sub("", record)))


def _is_mostly_numbers(line: str) -> bool:
    words = [word for word in re.split(r'[\s,;"]+', line) if word]
    return 2 * sum(parse_number(word) is not None for word in words) > len(words)


def _split_cells(record: str, delimiter: str) -> list[str]:
    if '"' not in record or _has_open_quote(record):  # a stray quote must not swallow the row
        return record.split(None if delimiter == " " else delimiter)
    record = (record.strip() if delimiter == " " else record).replace("\n", " ")
    return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True))


def parse_number(cell: str) -> float | complex | None:
    """Return the value of `cell`, which may have a decimal comma, or None if it is text."""
    if "_" in cell:  # Python would parse the label 2024_01 as a number
        return None
    text = cell.replace(",", ".").replace("−", "-")
    try:
        return float(text)
    except ValueError:
        text = re.sub(r"(?<=\d)d(?=[+-]\d)", "e", text.strip().lower())  # Fortran's 1D+00
        text = re.sub(r"(?<=\d)i$", "j", text)  # MATLAB's 2i
    with suppress(ValueError):
        return complex(text) if re.search(r"\dj", text) else float(text)
    return None


def parse_numbers(cells: list[str]) -> list[float] | list[complex]:
    """Return the values of all `cells`, complex if any is, or an empty list if any is text."""
    # A JSON parser reads the usual number formats three times as fast as `float` does.
    text = ",".join(cells).encode()
    if text.count(b",") >= len(cells):
        text = ",".join(cell.replace(",", ".") for cell in cells).encode()
    if not text.translate(None, b"0123456789.,eE+- \t"):
        with suppress(ValueError):
            values = orjson.loads(b"[%b]" % text)
            if len(values) == len(cells):
                return values
        with suppress(ValueError):
            return list(map(float, cells))
    values = list(map(parse_number, cells))
    if None in values:
        return []
    return list(map(complex, values)) if complex in map(type, values) else values


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(tuple("=+-@\t\r")) else text

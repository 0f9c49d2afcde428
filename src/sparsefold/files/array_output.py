"""Write arrays, a block of rows at a time where the format allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from sparsefold.common.validation import Array
from sparsefold.files.atomic import PathLike, require_suffix, write_atomically
from sparsefold.files.tables import RowLabels
from sparsefold.files.text import escape_spreadsheet_text

DELIMITERS = {".csv": b",", ".tsv": b"\t", ".txt": b" ", ".dat": b" "}
SUFFIXES = (".npy", ".npz", ".mat", *DELIMITERS)
SPREADSHEET_COLUMNS = 16_384  # Excel's limit; a single longer signal is written as a column


def write_array(
    path: PathLike, array: Array, name: str = "x", labels: RowLabels | None = None
) -> None:
    with open_array_writer(path, array.shape, array.dtype, name, labels) as append:
        append(array)


@contextmanager
def open_array_writer(
    path: PathLike,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    name: str = "x",
    labels: RowLabels | None = None,
) -> Iterator[Callable[[Array], object]]:
    """Yield a function that appends rows. In text, each row starts with its `labels`."""
    require_suffix(path, SUFFIXES)
    suffix = Path(path).suffix.lower()
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb", buffering=2**20) as file,
    ):
        if suffix == ".npy":
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            yield lambda rows: file.write(np.ascontiguousarray(rows, dtype).reshape(-1).data)
        elif suffix in DELIMITERS and len(shape) == 1 and shape[0] > SPREADSHEET_COLUMNS:
            yield lambda row: file.write(_format_numbers(row.ravel()).replace(b",", b"\n") + b"\n")
        elif suffix in DELIMITERS:
            yield _create_text_writer(file, DELIMITERS[suffix], labels)
        else:
            blocks = [np.empty(0, dtype)]
            yield lambda rows: blocks.append(rows.ravel())
            arrays: dict[str, Any] = {name: np.concatenate(blocks).reshape(shape)}
            if suffix == ".npz":
                np.savez(file, allow_pickle=False, **arrays)
            else:
                from scipy.io import savemat

                savemat(file, arrays)


def _create_text_writer(
    file: IO[bytes], delimiter: bytes, labels: RowLabels | None
) -> Callable[[Array], None]:
    if labels and not all(cell.isascii() for row in labels for cell in row):
        file.write("\ufeff".encode())  # Excel needs the byte order mark to detect UTF-8
    remaining_labels = iter(labels or repeat(()))

    def append(rows: Array) -> None:
        for row, cells in zip(np.atleast_2d(rows), remaining_labels, strict=False):
            numbers = _format_numbers(row).replace(b",", delimiter)
            file.write(delimiter.join([*map(_quote_label, cells), numbers]) + b"\n")

    return append


def _quote_label(label: str) -> bytes:
    text = escape_spreadsheet_text(" ".join(label.splitlines()))
    return b'"%b"' % text.replace('"', '""').encode()


def _format_numbers(row: Array) -> bytes:
    """Format `row` as comma-separated values, with the shortest digits that round-trip."""
    if row.dtype.kind == "c":
        cells = (f"{v.real!s}{'' if np.signbit(v.imag) else '+'}{v.imag!s}j" for v in row)
        return ",".join(cells).encode()
    if not np.isfinite(row).all():  # JSON cannot represent NaN or infinity
        return ",".join(map(str, row)).encode()
    return orjson.dumps(np.ascontiguousarray(row), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]

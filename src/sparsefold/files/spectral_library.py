"""Read an ENVI spectral library: a binary .sli file with a text header."""

import re
from pathlib import Path

import numpy as np

from sparsefold.common.validation import MAX_MATRIX_ENTRIES, require, require_size
from sparsefold.files.sidecars import find_files
from sparsefold.files.tables import RowLabels, Table
from sparsefold.files.text import TextFile

DATA_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 12: "u2", 13: "u4", 14: "i8", 15: "u8"}
DELETED_BELOW = -1e30  # the USGS libraries mark a deleted channel with -1.23e34


def read_spectral_library(path: Path) -> Table:
    """Return the spectra as rows, with their names as labels and the wavelengths as titles.

    Values are divided by the reflectance scale factor. Bad bands and ignored values are NaN.
    """
    header = _read_header(path)
    shape = int(header["lines"]), int(header["samples"])
    require_size(shape[0] * shape[1], MAX_MATRIX_ENTRIES, str(path), "entries")
    type_code = int(header["data type"])
    require(type_code in DATA_TYPES, f"{path} has data type = {type_code}; save it as real numbers")
    dtype = "<>"[int(header.get("byte order", 0))] + DATA_TYPES[type_code]
    stored = np.memmap(path, dtype, "r", int(header.get("header offset", 0)), shape)

    def parse_list(key: str, count: int) -> list[str]:
        items = [item.strip() for item in header[key].split(",")] if header.get(key) else []
        require(
            len(items) in (0, count),
            f"the header of {path} lists {len(items)} items under {key!r}, not {count}; correct it",
        )
        return items

    values = np.array(stored, float) / (float(header.get("reflectance scale factor", 1)) or 1)
    ignored_value = float(header.get("data ignore value", "nan"))
    with np.errstate(over="ignore"):
        values[(stored == ignored_value) | (values < DELETED_BELOW)] = np.nan
    values[:, np.flatnonzero(np.array(parse_list("bbl", shape[1]), float) == 0)] = np.nan
    labels: RowLabels = [(name,) for name in parse_list("spectra names", shape[0])]
    return Table(values, labels or None, parse_list("wavelength", shape[1]) or None)


def _read_header(path: Path) -> dict[str, str]:
    """Parse the `key = value` fields. A value in braces may span lines."""
    headers = find_files(path, [".hdr"]) + find_files(path.with_suffix(""), [".hdr"])
    require(headers, f"{path} has no header; put {path.stem}.hdr in the same directory")
    header_path = headers[0]
    text = header_path.read_text(TextFile(header_path).encoding)
    fields = re.findall(r"^([^=\n;]+)=[ \t]*(?:\s*\{([^}]*)\}|(.*))", text, re.MULTILINE)
    header = {key.strip().lower(): (listed or value).strip() for key, listed, value in fields}
    for key in ("samples", "lines", "data type"):
        require(key in header, f"{header_path} lacks the field {key!r}; add it")
    require(
        header.get("bands", "1") == "1",
        f"{header_path} has bands = {header.get('bands')}; a spectral library has bands = 1",
    )
    return header

"""Read lights from an RTI .lp file or from any array file, and write them as .lp."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from sparsefold.common.validation import Array, InputError, require, require_size
from sparsefold.files.arrays import TEXT_SUFFIXES, read_table
from sparsefold.files.atomic import PathLike, report_read_errors, write_atomically
from sparsefold.files.selection import Ranges, Selection
from sparsefold.files.text import TextFile, parse_numbers

MAX_BYTES = 2**20  # a text file of 1,000 lights is far smaller
# Regular expressions for the title of each column.
COLUMN_PATTERNS = {
    "x": r"(l|light|dir|direction)?x",
    "y": r"(l|light|dir|direction)?y",
    "z": r"(l|light|dir|direction)?z",
    "azimuth": r"(light)?(az|azi|azim|azimuth)",
    "elevation": r"(light)?(el|elev|elevation|alt|altitude)",
    "zenith": r"(light)?(zenith|slant|polar)",
}


def read_lights(path: PathLike) -> tuple[Array, list[str] | None]:
    """Return the light vectors and, if the file lists them, the file names of their images."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".lp", *TEXT_SUFFIXES):
        table = read_table(path)
        return _convert_to_directions(table.values, table.titles or [], path), _find_file_names(
            table.labels
        )
    with report_read_errors(path, "lights file") as file:
        require_size(file.stat().st_size, MAX_BYTES, str(path), "bytes")
        text = TextFile(file)
        lines, declared_count = list(text.iterate_lines()), None
        if lines and lines[0][1].strip(" \t,;").isdecimal():
            declared_count = int(lines.pop(0)[1].strip(" \t,;"))
        require(lines, f"{path} lists no lights; add one line for each")
        if suffix == ".lp":
            directions, names = _parse_lp(lines, path)
        else:
            table = read_table(path, Selection(rows=Ranges(f"{lines[0][0]}:")))
            # NumPy writes a header as a comment, and titles such as "x (mm)" hold spaces.
            header_lines = [
                line
                for line_number, line in text.iterate_lines(comments=True)
                if line_number < table.first_row
            ]
            titles = next(
                (parsed for line in header_lines[::-1] if (parsed := _parse_titles(line))), []
            )
            if len(titles) > table.values.shape[1]:
                titles = titles[table.first_column - 1 :]
            directions = _convert_to_directions(table.values, titles, path)
            names = _find_file_names(table.labels)
        listed_count = len(directions) if directions.shape[1] == 3 else directions.shape[1]
        require(
            declared_count in (None, listed_count),
            f"{path} announces {declared_count} lights but lists {listed_count}; correct the count",
        )
    return directions, names


def _parse_lp(lines: list[tuple[int, str]], path: PathLike) -> tuple[Array, list[str] | None]:
    names, directions = [], []
    for line_number, line in lines:
        fields = line.strip().rsplit(maxsplit=3)  # a name may hold spaces
        values = parse_numbers(fields[-3:])
        if len(values) != 3 or isinstance(values[0], complex):
            raise InputError(
                f"{path}, line {line_number}: expected a name and x y z, got {line.strip()[:80]!r}"
            )
        names += fields[:-3]
        directions.append(values)
    require(
        len(names) in (0, len(lines)),
        f"{path} names {len(names)} photographs for {len(lines)} lights; name all or none",
    )
    return np.array(directions, float), [_extract_file_name(name) for name in names] or None


def _extract_file_name(name: str) -> str:
    """Strip quotes and directories; lights files often hold absolute Windows paths."""
    return PureWindowsPath(name.strip('"')).name


def _find_file_names(labels: list[tuple[str, ...]] | None) -> list[str] | None:
    """Return the first label column that holds file names, not labels such as "LED 1"."""
    for column in zip(*labels or [], strict=True):
        if all(re.search(r"\.[a-z][a-z\d]{2,3}$", cell, re.IGNORECASE) for cell in column):
            return [_extract_file_name(cell) for cell in column]
    return None


def _parse_titles(line: str) -> list[str]:
    """Return the titles on `line` if at least two are recognised, or else an empty list."""
    line = line.lstrip("#% ").replace('"', "")
    titles = re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+(?![(\[\s])", line.strip())
    recognized = [
        title
        for title in titles
        if _identify_column(title) or re.search("theta|phi|tilt", title.lower())
    ]
    return titles if len(recognized) >= 2 else []


def _identify_column(title: str) -> str | None:
    word = re.sub(r"[(\[].*|angle|deg(rees)?|rad(ians)?|[^a-z(\[]", "", title.lower())
    return next(
        (name for name, pattern in COLUMN_PATTERNS.items() if re.fullmatch(pattern, word)), None
    )


def _convert_to_directions(values: Array, titles: list[str], path: PathLike) -> Array:
    """Return `values` as x, y, z columns. Azimuth is measured from x (right) towards y (up)."""
    columns = dict(zip(map(_identify_column, titles), values.T, strict=False))
    if {"x", "y", "z"} <= columns.keys():
        return np.column_stack([columns[axis] for axis in "xyz"])
    if "azimuth" in columns and ("elevation" in columns or "zenith" in columns):
        azimuth = columns["azimuth"]
        elevation = columns.get("elevation", columns.get("zenith", values))
        # Infer the unit: no rig has all its lights within 1.6° of the horizon or the zenith.
        if np.abs(elevation).max() > np.pi / 2 + 0.01:
            azimuth, elevation = np.radians(azimuth), np.radians(elevation)
        elevation = elevation if "elevation" in columns else np.pi / 2 - elevation
        horizontal = np.cos(elevation)
        return np.column_stack(
            [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)]
        )
    hint = "title its columns x, y, z or azimuth, elevation"
    ambiguous_angle = re.search("theta|phi|tilt|azim|elev|zenith|slant", " ".join(titles).lower())
    require(
        not ambiguous_angle,
        f"{path}: the angles {', '.join(titles)} have several conventions; {hint}",
    )
    require(values.ndim == 2 and 3 in values.shape, f"{path} has shape {values.shape}; {hint}")
    return values


def write_lights(path: PathLike, directions: Array, names: Sequence[str]) -> None:
    """Write an RTI .lp file: the count, then each image's name and light direction."""
    rows = zip(names, directions, strict=True)
    lines = [str(len(names)), *(f"{name} {x:.6f} {y:.6f} {z:.6f}" for name, (x, y, z) in rows)]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", "utf-8")

"""Distinguish a row of axis values, such as wavelengths, times or serial numbers, from data."""

import re

import numpy as np

from sparsefold.common.validation import Array

SAMPLED_VALUES = 2000  # per axis, so that a large memory-mapped file is not read whole
MIN_WAVELENGTH = 100  # nanometers
_WAVELENGTH_WORDS = r"wave ?(length|number)s?|wvl?|wl|lambda|λ|[nµμu]m|cm-1|(nano|micro)meters?"
_OTHER_AXIS_WORDS = (
    r"freq(uency)?|[kmg]?hz|time|raman ?shift|index|id|sample|name|label|band|channel|pixel|energy"
    r"|m/z"
)
_UNIT_SUFFIX = r"([\s_.(\[/]\D*)?"


def is_wavelength_title(cell: str) -> bool:
    return bool(re.fullmatch(f"({_WAVELENGTH_WORDS}){_UNIT_SUFFIX}", cell.strip(), re.IGNORECASE))


def is_band_title(cell: str) -> bool:
    """Return whether a column or a variable with this name identifies bands."""
    return is_wavelength_title(cell) or cell.strip().lower() in ("band", "bands")


def is_axis_title(cell: str) -> bool:
    """Return whether a column with this title holds coordinates or identifiers, not data."""
    pattern = f"(({_WAVELENGTH_WORDS}|{_OTHER_AXIS_WORDS}){_UNIT_SUFFIX})?"
    return bool(re.fullmatch(pattern, cell.strip(), re.IGNORECASE))


def starts_with_axis(table: Array) -> bool:
    """Return whether the first row is monotonic in a way that the other rows are not."""
    if len(table) < 2 or table.shape[1] < 3 or table.dtype.kind in "bc":
        return False
    sample = table[:SAMPLED_VALUES, :SAMPLED_VALUES]
    first = sample[0].astype(float)
    if not np.isfinite(first).all() or _compute_monotonic_fraction(first) < 0.9:
        return False
    # Nodata rows and missing bands must not hide an axis.
    rows = sample[1:][np.isfinite(sample[1:]).any(1)]
    if not len(rows):
        return True
    second, last = (row[np.isfinite(row)].astype(float) for row in rows[[0, -1]])
    if np.array_equal(first, np.arange(len(first))) and second[0] != len(first):
        return True  # pandas's default header, unless the count continues in the next row
    if min(len(second), len(last)) < 2:
        return False
    is_uniform = len(first) >= 4 and _compute_uniform_fraction(first) >= 0.9
    is_rising = len(first) >= 8 and 0 < first[0] < first[-1]
    return bool(
        (is_uniform and min(map(_compute_uniform_fraction, (second, last))) < 0.7)
        or (is_rising and _compute_monotonic_fraction(second) < 0.75)
        or (len(first) >= 4 and np.median(first) > 2 * np.nanmax(np.abs(rows[:49])))
    )


def starts_with_wavelengths(table: Array) -> bool:
    """Return whether the first row is distinct, rounded nanometers, far above all other values."""
    if len(table) < 3 or table.shape[1] < 4 or table.dtype.kind in "bc":
        return False
    first, rows = table[0, :SAMPLED_VALUES].astype(float), table[1:50, :SAMPLED_VALUES]
    if not (first >= MIN_WAVELENGTH).all():
        return False
    is_rounded = np.allclose(first, first.round(3), 0, 1e-6)
    largest = np.abs(rows[np.isfinite(rows)].astype(float)).max(initial=0)
    return bool(is_rounded and len(set(first)) == len(first) and 0 < 50 * largest < first.min())


def _compute_monotonic_fraction(row: Array) -> float:
    """Return the fraction of steps in the majority direction. Overlapping detectors step back."""
    steps = np.diff(row)
    return float(max(np.mean(steps > 0), np.mean(steps < 0)))


def _compute_uniform_fraction(row: Array) -> float:
    """Return the fraction of steps near the median step. A short row gets a tighter tolerance."""
    steps = np.diff(row)
    median, tolerance = np.median(steps), 0.3 if len(row) >= 8 else 0.01
    return float(np.mean(np.abs(steps - median) < tolerance * abs(median)))

"""Read the axis labels of pandas, Polars and xarray objects, and align arrays by them."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsefold.common.validation import Array, InputError, is_instance, require

type Labels = Sequence[Any] | Array

UNIT_FACTORS = (1.0, 1e3, 1e-3)  # numeric labels may be in units a factor 1000 apart: µm and nm
RELATIVE_TOLERANCE = 2e-3  # between numeric labels, of their value: 1 nm at 500 nm
SPACING_TOLERANCE = 0.25  # between numeric labels, of the median distance between neighbours
_NUMERIC_LABEL = re.compile(r"([-+]?|\D*?)(\d+(?:[.,]\d*)?(?:e[-+]?\d+)?)(\D*)")


@dataclass(frozen=True)
class LabeledArray:
    """An array, tensor or operator with optional labels and dimension names for each axis."""

    values: Any
    labels: tuple[Labels | None, ...] = ()
    dimensions: tuple[Any, ...] = ()
    is_plain: bool = False  # the caller's type has no notion of labels or missing values

    def get_labels(self, axis: int) -> Labels | None:
        return self.labels[axis] if -len(self.labels) <= axis < len(self.labels) else None

    def select_indices(self, indices: Array, axis: int) -> LabeledArray:
        """Select `indices` along `axis`, in the values and in the labels."""
        axis %= self.values.ndim
        labels = tuple(
            [names[i] for i in indices] if index == axis and names is not None else names
            for index, names in enumerate(self.labels)
        )
        return replace(self, values=self.values[(slice(None),) * axis + (indices,)], labels=labels)

    def align_axis(
        self, axis: int, expected: Labels | None, name: str, reference_name: str
    ) -> LabeledArray:
        """Reorder `axis` to the `expected` labels. If either side has none, nothing changes."""
        indices = find_label_order(self.get_labels(axis), expected, name, reference_name)
        return self if indices is None else self.select_indices(indices, axis)


@dataclass(frozen=True)
class SolverLabels:
    """The labels that a solver was fitted with. The model file stores them as JSON."""

    rows: list[str] | None = None  # of A, one for each measurement
    columns: list[str] | None = None  # of A, one for each entry of x
    side: list[str] | None = None  # of the side information's columns
    dimension: str | None = None  # xarray's name for the rows of A

    @staticmethod
    def from_matrix(matrix: LabeledArray) -> SolverLabels:
        rows, columns = (format_labels(matrix.get_labels(axis)) for axis in (0, 1))
        dimension = matrix.dimensions[0] if matrix.dimensions else None
        return SolverLabels(rows, columns, columns, None if dimension is None else str(dimension))


def format_labels(labels: Labels | None) -> list[str] | None:
    return None if labels is None else [str(label) for label in labels]


def extract_labels(value: Any, name: str, last_dimension: str | None = None) -> LabeledArray:
    """Split `value` into values and labels. Missing and masked entries become NaN.

    An xarray dimension that is named `last_dimension` is moved to the last axis. Any other type
    is wrapped unchanged.
    """
    if isinstance(value, LabeledArray):
        return value
    if type(value) is np.ndarray:
        return LabeledArray(value, is_plain=True)
    if is_instance(value, "numpy.ma", "MaskedArray"):
        is_masked = np.ma.is_masked(value) and value.dtype.kind in "biufc"
        return LabeledArray(np.where(value.mask, np.nan, value.data) if is_masked else value)
    if is_instance(value, "pandas", "Series"):
        values = _convert_data_frame(value.to_frame(), name)[:, 0]
        return LabeledArray(values, (value.index.to_numpy(),), (value.index.name,))
    if is_instance(value, "pandas", "DataFrame"):
        labels = tuple(axis.to_numpy() for axis in value.axes)
        dimensions = tuple(axis.name for axis in value.axes)
        return LabeledArray(_convert_data_frame(value, name), labels, dimensions)
    if is_instance(value, "polars", "DataFrame"):
        return LabeledArray(value.to_numpy(), (None, value.columns))
    if is_instance(value, "xarray", "DataArray"):
        if last_dimension in value.dims:
            value = value.transpose(..., last_dimension)
        labels = tuple(value[d].to_numpy() if d in value.coords else None for d in value.dims)
        return LabeledArray(value.data, labels, value.dims)
    return LabeledArray(value, is_plain=True)


def _convert_data_frame(frame: Any, name: str) -> Array:
    """Convert a DataFrame to a numeric array, with NaN for `pandas.NA`."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iufc" for dtype in frame.dtypes):
        return frame.to_numpy()
    frame = frame.infer_objects()
    for column, dtype in frame.dtypes.items():
        require(
            sys.modules["pandas"].api.types.is_numeric_dtype(dtype),
            f"column {column!r} of {name} has dtype {dtype}; {name} must hold numbers, so drop the"
            " column or make it the index",
        )
    dtypes = (
        getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in frame.dtypes
    )
    common_dtype = np.result_type(*dtypes)
    return frame.to_numpy(common_dtype if common_dtype.kind in "fc" else float, na_value=np.nan)


def find_label_order(
    labels: Labels | None, expected: Labels | None, name: str, reference_name: str
) -> Array | None:
    """Return the indices that put `labels` in the `expected` order, or None if no change is needed.

    The default index 0, 1, 2, …, and serial names such as V1, V2, … that the other side does not
    use, count as labels only against a permutation. Any other mismatch raises `InputError`.
    """
    if labels is None or expected is None or np.array_equal(labels, expected):
        return None
    indices = match_labels(labels, expected)
    if len(labels) == len(expected) and (indices >= 0).all():
        return None if (indices == np.arange(len(indices))).all() else indices
    if _is_default_index(labels) or _is_default_index(expected):
        return None
    is_serial = is_serial_numbering(labels) or is_serial_numbering(expected)
    if is_serial and set(map(str, labels)).isdisjoint(map(str, expected)):
        return None
    if (indices < 0).any():
        index = int(indices.argmin())
        mismatch = f"{name} lacks or repeats {str(expected[index])!r}, a label of {reference_name}"
        if index < len(labels):
            mismatch += f" at index {index}, where {name} has {str(labels[index])!r}"
    else:
        index = int(np.setdiff1d(np.arange(len(labels)), indices)[0])
        mismatch = f"{name} has the label {str(labels[index])!r}, which {reference_name} lacks"
    raise InputError(f"{mismatch}; give both the same labels, or remove them to pair by position")


def match_labels(labels: Labels, expected: Labels) -> Array:
    """For each `expected` label, return the index of its unique match in `labels`, or -1.

    Text matches exactly or, failing that, without regard to case. Numbers match by value, up to
    rounding and `UNIT_FACTORS`. Repeated labels match only if both sequences are in the same order.
    """
    texts = [str(label).strip() for label in labels]
    expected_texts = [str(label).strip() for label in expected]
    candidates = [_match_keys(texts, expected_texts)]
    if (candidates[0] < 0).any():
        candidates.append(
            _match_keys([*map(str.casefold, texts)], [*map(str.casefold, expected_texts)])
        )
        numbers, expected_numbers = map(_parse_numeric_labels, (texts, expected_texts))
        if numbers is not None and expected_numbers is not None:
            candidates += [_match_numbers(numbers, expected_numbers, f) for f in UNIT_FACTORS]
    return max(candidates, key=lambda indices: int((indices >= 0).sum()))


def is_serial_numbering(labels: Labels) -> bool:
    """Return whether `labels` count up from 0 or 1, as "band 1", "band 2", … do."""
    numbers = _parse_numeric_labels(labels)
    return numbers is not None and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def is_wavelength_axis(labels: Labels | None) -> bool:
    """Return whether `labels` are coordinates such as 450.5 or "450 nm", not names such as B4."""
    if labels is None or _parse_numeric_labels(labels) is None or is_serial_numbering(labels):
        return False
    return not str(labels[0]).strip()[0].isalpha()


def _parse_numeric_labels(labels: Labels) -> Array | None:
    """Return the numbers in labels such as "450 nm" or "B4", if all have the same text around."""
    numbers, affixes = [], set()
    for label in labels:
        match = _NUMERIC_LABEL.fullmatch(str(label).strip().casefold())
        if not match:
            return None
        prefix, number, suffix = match.groups()
        numbers.append(float(number.replace(",", ".")) * (-1 if prefix == "-" else 1))
        affixes.add((prefix.lstrip("+-"), suffix))
    return np.array(numbers) if len(affixes) == 1 and np.isfinite(numbers).all() else None


def _is_default_index(labels: Labels) -> bool:
    return all(str(label) == str(index) for index, label in enumerate(labels))


def _match_keys(keys: list[str], expected: list[str]) -> Array:
    if keys == expected:
        return np.arange(len(keys))
    index_of: dict[str, int] = {}
    for index, key in enumerate(keys):
        index_of[key] = -1 if key in index_of else index
    return _reject_repeated_matches(np.array([index_of.get(key, -1) for key in expected], int))


def _match_numbers(numbers: Array, expected: Array, factor: float) -> Array:
    # Two sets of integers are identifiers, or were rounded alike, so they must be equal.
    is_exact = factor == 1 and not (numbers % 1).any() and not (expected % 1).any()
    numbers = numbers * factor
    order = np.argsort(numbers, kind="stable")
    ascending = numbers[order]
    spacing = min(
        np.median(np.diff(np.sort(values))) if len(values) > 1 else np.inf
        for values in (numbers, expected)
    )
    tolerance = np.minimum(RELATIVE_TOLERANCE * np.abs(expected), SPACING_TOLERANCE * spacing)
    tolerance *= not is_exact
    # Overlapping spectrometers have nearly equal wavelengths, so the original order is tried first.
    if len(numbers) == len(expected) and (np.abs(numbers - expected) <= tolerance).all():
        return np.arange(len(numbers))
    nearest = np.searchsorted((ascending[1:] + ascending[:-1]) / 2, expected)
    is_repeated = np.isin(ascending[nearest], ascending[1:][np.diff(ascending) == 0])
    is_match = (np.abs(ascending[nearest] - expected) <= tolerance) & ~is_repeated
    return _reject_repeated_matches(np.where(is_match, order[nearest], -1))


def _reject_repeated_matches(indices: Array) -> Array:
    return np.where(np.bincount(indices + 1)[indices + 1] == 1, indices, -1)

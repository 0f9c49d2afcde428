"""Label a netCDF variable with the coordinates that name its bands or its rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.axes import is_band_title, is_wavelength_title
from sparsefold.files.tables import Table

MAX_LABEL_COUNT = 10**7  # a longer coordinate variable is not read


class Coordinate(NamedTuple):
    """A variable with one value for each index of `dimension`."""

    name: str
    dimension: str
    size: int
    load: Callable[[], Array]


def decode_text(value: Any) -> str:
    """Convert an attribute or a label to `str`. It may be bytes, or an array of characters."""
    parts = np.asarray(value).ravel().tolist()
    encoded = (
        part if isinstance(part, bytes) else str(part).encode(errors="replace") for part in parts
    )
    return b"".join(encoded).decode(errors="replace")


def list_auxiliary_names(attributes: Mapping[str, Any]) -> list[str]:
    """List the variables that a variable with `attributes` declares as its coordinates."""
    return " ".join(
        decode_text(attributes.get(key, "")) for key in ("coordinates", "bounds")
    ).split()


def attach_coordinates(
    values: Array, dimensions: Sequence[str], coordinates: Iterable[Coordinate]
) -> Table:
    """Return `values` with the labels of its first axis and the titles of its last.

    Wavelengths and text label an axis; positions and times do not. A cube has only band labels.
    """
    if values.ndim not in (2, 3) or len(dimensions) != values.ndim:
        return Table(values)
    ranked = sorted(coordinates, key=lambda each: not is_wavelength_title(each.name))

    def find_labels(axis: int) -> list[str] | None:
        for name, dimension, size, load in ranked:
            if (dimension, size) != (
                dimensions[axis],
                values.shape[axis],
            ) or size > MAX_LABEL_COUNT:
                continue
            if is_wavelength_title(name) or name == dimension:
                labels = load()
                if is_band_title(name) or (labels.dtype.kind in "OSU" and values.ndim == 2):
                    is_float = labels.dtype.kind == "f"
                    return [f"{each:.7g}" if is_float else decode_text(each) for each in labels]
        return None

    labels = find_labels(0)
    return Table(values, [(each,) for each in labels] if labels else None, find_labels(-1))

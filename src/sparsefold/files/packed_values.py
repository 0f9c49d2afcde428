"""Decode the attributes by which netCDF packs values and marks missing ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsefold.common.validation import Array

# What netCDF stores in unwritten entries of a variable without `_FillValue`, by NumPy type code.
DEFAULT_FILL_VALUES = {
    "i2": -(2**15) + 1,
    "u2": 2**16 - 1,
    "i4": -(2**31) + 1,
    "u4": 2**32 - 1,
    "i8": -(2**63) + 2,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def decode_packed_values(stored: Array, attributes: Mapping[str, Any], is_netcdf: bool) -> Array:
    """Return `stored * scale_factor + add_offset`, with NaN for missing and invalid values.

    This applies `_Unsigned`, `_FillValue`, `missing_value`, `valid_range`, `valid_min` and
    `valid_max`, and the default fill value if `is_netcdf`.
    """
    if stored.dtype.kind not in "iuf":
        return stored
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    is_unsigned = np.asarray(attributes.get("_Unsigned", "")).astype(str).item().lower() == "true"
    values = (
        stored.view(f"u{stored.itemsize}") if is_unsigned and stored.dtype.kind == "i" else stored
    )

    def get_numbers(name: str) -> Array:
        """Return an attribute in the type of `values`, or no numbers if it is absent or text."""
        numbers = np.ravel(attributes.get(name, []))
        if numbers.dtype.kind not in "iuf":
            return np.empty(0)
        if stored.dtype.kind == "f":
            with np.errstate(over="ignore"):
                return numbers.astype(stored.dtype)
        wrap_around = 2 ** (8 * stored.itemsize) if values is not stored else 0
        return np.array([n + wrap_around * (n < 0) for n in numbers.tolist()])

    is_missing = np.zeros(values.shape, bool)
    for marker in (*get_numbers("_FillValue"), *get_numbers("missing_value")):
        is_missing |= values == marker
    default_fill_value = DEFAULT_FILL_VALUES.get(stored.dtype.str[1:])
    if is_netcdf and "_FillValue" not in attributes and default_fill_value is not None:
        is_missing |= stored == default_fill_value
    valid_range = get_numbers("valid_range")
    for minimum in valid_range[:1] if len(valid_range) == 2 else get_numbers("valid_min"):
        is_missing |= values < minimum
    for maximum in valid_range[1:] if len(valid_range) == 2 else get_numbers("valid_max"):
        is_missing |= values > maximum
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = (
            np.squeeze(attributes[name]) if name in attributes else default
            for name, default in (("scale_factor", 1), ("add_offset", 0))
        )
        dtype = np.result_type(values, scale, offset)
        values = values.astype(dtype if dtype.kind == "f" else float) * scale + offset
    return np.where(is_missing, np.nan, values) if is_missing.any() else values

"""Validate images and masks."""

from typing import Any

import numpy as np

from sparsefold.common.band_layout import require_bands_last
from sparsefold.common.validation import (
    MAX_PIXELS,
    Array,
    InputError,
    convert_to_array,
    require,
    require_finite,
    require_size,
)


def convert_to_image(
    value: Any, name: str, *, allow_color: bool = False, finite: bool = True
) -> Array:
    """Return a real array (height, width) or, with `allow_color`, (height, width, 3)."""
    image = convert_to_array(value, name)
    shapes = "(height, width) or (height, width, 3)" if allow_color else "one band, (height, width)"
    require(
        image.ndim in (2, 3) and image.size, f"{name} has shape {image.shape}; it must be {shapes}"
    )
    require(
        not np.iscomplexobj(image),
        f"{name} has dtype {image.dtype}; pass its magnitude or its real part",
    )
    require_size(image.shape[0] * image.shape[1], MAX_PIXELS, name, "pixels")
    if image.ndim == 3:
        require_bands_last(image.shape, name)
        if image.shape[2] in (2, 4) and (image[..., -1] == image[0, 0, -1]).all():
            image = image[..., :-1]  # opaque alpha
        require_bands(image, name, allow_color)
        image = image[..., 0] if image.shape[2] == 1 else image
    if finite and image.dtype.kind == "f":
        require_finite(image, name)
    return image


def require_real_image(shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> None:
    """Raise InputError unless `shape` and `dtype` are those of a real image with any band count."""
    require(
        len(shape) in (2, 3) and all(length > 0 for length in shape),
        f"{name} has shape {shape}; it must be (height, width) or (height, width, bands)",
    )
    require(
        dtype.kind in "biuf", f"{name} must hold real numbers, not {dtype}; convert it to float"
    )


def require_bands(image: Array, name: str, allow_color: bool) -> None:
    """Raise InputError unless `image` has one band or, with `allow_color`, three."""
    band_count = np.atleast_3d(image).shape[2]
    if band_count != 1 and not (allow_color and band_count == 3):
        expected, selector, index = (
            ("one or three", "1,2,3", ":3") if allow_color else ("one band", "2", "1")
        )
        raise InputError(
            f"{name} has {band_count} bands, in shape {image.shape}, but must have {expected}; name"
            f" {'them' if allow_color else 'it'}, as in FILE:{selector} or array[..., {index}]"
        )


def split_missing_pixels(
    value: Any, name: str, *, allow_color: bool = False
) -> tuple[Array, Array | None]:
    """As `convert_to_image`, with (h, w) flags of the masked or non-finite pixels, if any."""
    is_masked = isinstance(value, np.ma.MaskedArray)
    image = convert_to_image(
        value.data if is_masked else value, name, allow_color=allow_color, finite=False
    )
    missing_mask = np.zeros(image.shape[:2], bool)
    if is_masked:
        missing_mask |= np.atleast_3d(np.ma.getmaskarray(value)).any(2)
    if image.dtype.kind == "f":
        missing_mask |= ~np.isfinite(np.atleast_3d(image)).all(2)
    return image, missing_mask if missing_mask.any() else None


def require_same_size(image: Array, name: str, shape: tuple[int, ...], other_name: str) -> None:
    require(
        image.shape[:2] == shape[:2],
        f"{name} is {image.shape[0]}×{image.shape[1]} but {other_name} is {shape[0]}×{shape[1]};"
        " crop or resize them to one size",
    )


def convert_to_mask(value: Any) -> Array:
    """Threshold at half the maximum, so that antialiased or JPEG edges do not widen the mask."""
    mask = convert_to_array(value, "the mask")
    if mask.ndim == 3 and mask.shape[2] in (2, 4) and mask[..., -1].min() < mask[..., -1].max():
        mask = mask[..., -1]  # the alpha channel holds the mask
    mask = np.atleast_3d(convert_to_image(mask, "the mask", allow_color=True)).max(2)
    return mask > mask.max() / 2

"""Read the masked and cropped pixels of a stack of images, one window at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.image_validation import convert_to_image, convert_to_mask, require_same_size
from sparsefold.common.tiling import Window
from sparsefold.common.validation import (
    MAX_PIXELS,
    Array,
    convert_to_array,
    get_result_dtype,
    require,
    require_finite,
    require_size,
)
from sparsefold.files.stack import ImageStack

OVERVIEW_PIXELS = 3000  # read to find the saturation level and to draw the calibration sample
CALIBRATION_PIXELS = 384  # size of the calibration sample
MIN_SAMPLE_LEVEL = 0.1  # fraction of the 99th percentile; dimmer pixels are mostly background
SATURATION_FRACTION = 0.99  # of the saturation level; JPEG leaves clipped values slightly below it
PEAK_RATIO = 3  # saturation: the maximum is this many times more frequent than values near it
PEAK_WIDTH = 0.02  # values within this fraction of the maximum count as near it
MAX_LISTED_NAMES = 6  # image names in one message
FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)  # maxima of common sensor bit depths

type ResponseCurve = Callable[[Array], Array]  # from stored values to linear ones


def linearize_colors(colors: Array, ambient: Array | None, curve: ResponseCurve) -> Array:
    return curve(colors) if ambient is None else curve(colors) - curve(ambient)


def convert_to_gray(linear: Array, strengths: Array) -> Array:
    """Divide `linear` (…, pixels, channels) by `strengths` (…, channels); average the channels."""
    channel_weights = (1 / (strengths * strengths.shape[-1])).astype(linear.dtype)
    return (linear @ channel_weights[..., None])[..., 0].clip(min=0)


class PixelSample(NamedTuple):
    """The stored values of a subset of the pixels, in every image."""

    colors: Array  # (q, pixels, channels)
    ambient: Array  # (pixels, channels)
    clipped: Array  # (q, pixels)
    coordinates: Array  # (pixels, 2): row and column within the crop
    gains: Array  # (q, pixels): converts near lights to distant ones, or 1

    def compute_gray(self, curve: ResponseCurve, strengths: Array) -> Array:
        return (
            convert_to_gray(linearize_colors(self.colors, self.ambient, curve), strengths)
            * self.gains
        )

    def select_images(self, selection: Array) -> PixelSample:
        return self._replace(
            colors=self.colors[selection],
            clipped=self.clipped[selection],
            gains=self.gains[selection],
        )


class ImageSource:
    """Validated images. `mask` (h, w) covers the crop, whose top left pixel is at `origin`."""

    def __init__(
        self, images: Any, mask: Any = None, ambient: Any = None, crop: Sequence[int] | None = None
    ) -> None:
        self._images = stack = convert_to_stack(images)
        self.image_count, self.image_shape = stack.shape[0], stack.shape[1:3]
        self.channels = (*stack.shape, 1)[3]
        self.has_channel_axis = len(stack.shape) == 4
        self.dtype = get_result_dtype(np.empty(0, stack.dtype))
        self.names = get_image_names(stack)

        mask = np.ones(self.image_shape, bool) if mask is None else convert_to_mask(mask)
        require_same_size(mask, "the mask", self.image_shape, "each image")
        if isinstance(stack, ImageStack) and stack.valid_mask is not None:
            mask = mask & stack.valid_mask
        window = convert_crop_to_window(crop, self.image_shape)
        self.mask, self.origin = mask[window], (window[0].start, window[1].start)
        location = "" if crop is None else f" within crop {tuple(crop)}"
        require(
            self.mask.any(),
            f"the mask is empty{location}; it must be true, or white, on the object",
        )

        self._ambient = None
        if ambient is not None:
            ambient_image = np.atleast_3d(
                convert_to_image(ambient, "ambient", allow_color=True, finite=False)
            )
            require_same_size(ambient_image, "ambient", self.image_shape, "each image")
            self._ambient = (
                ambient_image.mean(2, keepdims=True) if self.channels == 1 else ambient_image
            )

        self.saturation_level = math.inf
        self._overview = self.read_overview(self.compute_stride(OVERVIEW_PIXELS))
        self.saturation_level = self._find_saturation_level(self._overview.colors)
        self._overview = self._overview._replace(clipped=self.find_clipped(self._overview.colors))
        brightest = max(float(self._overview.colors.max()), 0) or 1.0
        self.white_level = (
            self.saturation_level if 0 < self.saturation_level < math.inf else brightest
        )

    def read_pixels(self, index: int, window: Window) -> Array:
        """Return the masked pixels (pixels, channels) of image `index` in `window`."""
        rows, columns = self._offset_window(window)
        image = self._images[index, rows, columns]
        return self._extract_pixels(image, window, f"image {index}")

    def read_ambient(self, window: Window) -> Array | None:
        if self._ambient is None:
            return None
        return self._extract_pixels(self._ambient[self._offset_window(window)], window, "ambient")

    def find_clipped(self, colors: Array) -> Array:
        """Return whether any channel of `colors` (…, channels) is saturated."""
        is_clipped = colors >= SATURATION_FRACTION * self.saturation_level
        if self.channels == 1:
            return is_clipped[..., 0]
        return is_clipped[..., 0] | is_clipped[..., 1] | is_clipped[..., 2]

    def compute_stride(self, pixel_count: int) -> int:
        """Return the largest stride that samples about `pixel_count` pixels of the mask."""
        stride = max(math.isqrt(int(self.mask.sum()) // pixel_count), 1)
        while stride > 1 and self.mask[::stride, ::stride].sum() < pixel_count / 2:
            stride -= 1
        return stride

    def read_overview(self, stride: int) -> PixelSample:
        window = np.s_[::stride, ::stride]
        colors = np.stack([self.read_pixels(index, window) for index in range(self.image_count)])
        ambient = self.read_ambient(window)
        ambient = np.zeros_like(colors[0]) if ambient is None else ambient
        coordinates = np.argwhere(self.mask[window]) * stride
        gains = np.broadcast_to(np.float32(1), colors.shape[:2])
        return PixelSample(colors, ambient, self.find_clipped(colors), coordinates, gains)

    def draw_sample(self) -> PixelSample:
        """Return up to CALIBRATION_PIXELS pixels, drawn uniformly from those that are not dark."""
        colors, ambient, clipped, coordinates, gains = self._overview
        level = (colors.mean(0) - ambient).mean(1)
        bright_indices = np.flatnonzero(
            level >= min(MIN_SAMPLE_LEVEL * np.percentile(level, 99), level.max())
        )
        selection = np.random.default_rng(0).permutation(bright_indices)[:CALIBRATION_PIXELS]
        return PixelSample(
            colors[:, selection].astype(float),
            ambient[selection].astype(float),
            clipped[:, selection],
            coordinates[selection],
            gains[:, selection],
        )

    def _offset_window(self, window: Window) -> Window:
        """Convert `window` from the coordinates of the crop to those of the full image."""
        bounds = (part.indices(side) for part, side in zip(window, self.mask.shape, strict=True))
        rows, columns = (
            slice(start + offset, stop + offset, step)
            for (start, stop, step), offset in zip(bounds, self.origin, strict=True)
        )
        return rows, columns

    def _extract_pixels(self, image: Array, window: Window, name: str) -> Array:
        mask = self.mask[window].ravel()
        pixels = image.reshape(len(mask), -1).compress(mask, 0).astype(self.dtype, copy=False)
        if not np.isfinite(pixels).all():
            # Report the row and column in the full image.
            full_image = np.zeros((*self.image_shape, pixels.shape[1]), np.float16)
            non_finite = np.where(np.isfinite(pixels), 0, pixels)
            full_image[self._offset_window(window)][self.mask[window]] = non_finite
            require_finite(full_image, name)
        return pixels

    def _find_saturation_level(self, colors: Array) -> float:
        """Return the value at a histogram peak at the maximum, or else the dtype's full scale."""
        maximum, stack = float(colors.max()), self._images
        below_count = np.count_nonzero((colors > (1 - PEAK_WIDTH) * maximum) & (colors < maximum))
        has_peak = np.count_nonzero(colors == maximum) > PEAK_RATIO * below_count > 0
        if has_peak or maximum in FULL_SCALES:
            return maximum
        if isinstance(stack, ImageStack):
            return 1.0 if stack.stored_dtype.kind == "u" else math.inf
        return np.iinfo(stack.dtype).max if stack.dtype.kind == "u" else math.inf


def convert_to_stack(images: Any) -> Array | ImageStack:
    stack = images if isinstance(images, ImageStack) else convert_to_array(images, "images")
    require(
        len(stack.shape) in (3, 4) and stack.shape[3:] in ((), (1,), (3,)) and all(stack.shape),
        f"images has shape {stack.shape}; it must be (lights, height, width) or (…, 3)",
    )
    require(
        stack.dtype.kind != "c",
        f"images must be real, got dtype {stack.dtype}; pass their magnitude",
    )
    require_size(stack.shape[1] * stack.shape[2], MAX_PIXELS, "each image", "pixels")
    return stack


def get_image_names(stack: Array | ImageStack) -> list[str]:
    return (
        stack.names if isinstance(stack, ImageStack) else [f"image {i}" for i in range(len(stack))]
    )


def format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def convert_crop_to_window(crop: Sequence[int] | None, image_shape: Sequence[int]) -> Window:
    """Convert `crop`, which is (left, top, width, height) in pixels, to row and column slices."""
    if crop is None:
        return slice(0, image_shape[0]), slice(0, image_shape[1])
    values = convert_to_array(crop, "crop")
    is_valid = values.shape == (4,) and values.dtype.kind in "iu"
    require(is_valid, f"crop must be four integers (left, top, width, height), got {crop}")
    left, top, width, height = values.tolist()
    require(
        0 <= left < left + width <= image_shape[1] and 0 <= top < top + height <= image_shape[0],
        f"crop {width} wide and {height} high at left {left}, top {top} does not lie within"
        f" images {image_shape[1]} wide and {image_shape[0]} high; reduce or move it",
    )
    return slice(top, top + height), slice(left, left + width)

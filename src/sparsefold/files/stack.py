"""A stack of photographs, decoded once to scratch files and read back in windows."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from threading import Lock

import numpy as np

from sparsefold.common.image_validation import require_bands
from sparsefold.common.parallel import run_in_threads
from sparsefold.common.validation import Array, require
from sparsefold.files.images import read_raster


class ImageStack:
    """Acts as an array (q, h, w[, 3]) for `stack[photographs, rows, columns]`.

    Integer files are scaled to [0, 1]. If `srgb` is set, values are linearized as they are read.
    `stored_dtype` is the data type of the files. `valid_mask` (h, w) is false where any file has
    a missing pixel; it is None if no pixel is.
    """

    srgb = False
    dtype = np.dtype(np.float32)

    def __init__(
        self, paths: Sequence[Path], scratch_directory: Path, progress: bool | None
    ) -> None:
        self.names = [path.name for path in paths]
        self._files = [scratch_directory / str(index) for index in range(len(paths))]
        self.valid_mask: Array | None = None
        layouts, lock = {}, Lock()

        def decode_file(index: int) -> None:
            raster = read_raster(paths[index])
            image, is_missing = raster.pixels, raster.find_missing_pixels()
            require_bands(image, str(paths[index]), allow_color=True)
            if is_missing.any():
                with lock:
                    has_same_shape = (
                        self.valid_mask is not None and self.valid_mask.shape == is_missing.shape
                    )
                    self.valid_mask = ~is_missing & (self.valid_mask if has_same_shape else True)
            layouts[index] = image.shape, image.dtype
            image.tofile(self._files[index])

        run_in_threads(decode_file, range(len(paths)), "Reading", progress)
        (height, width, *_), self.stored_dtype = layouts[0]
        for index, path in enumerate(paths):
            shape, dtype = layouts[index]
            require(
                (shape[:2], dtype) == ((height, width), self.stored_dtype),
                f"{path} is {shape[0]}×{shape[1]} {dtype} but {paths[0]} is"
                f" {height}×{width} {self.stored_dtype};"
                " save all photographs in one size and data type",
            )
        # A color photograph with three equal channels is read as one channel.
        self._channels = [(*layouts[index][0], 1)[2] for index in range(len(paths))]
        color_axis = (3,) if 3 in self._channels else ()
        self.shape: tuple[int, ...] = (len(paths), height, width, *color_axis)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> Array:
        selection, *window = key if isinstance(key, tuple) else (key,)
        if isinstance(selection, slice):
            indices = range(len(self._files))[selection]
            first = self[indices[0], *window]
            images = np.empty((len(indices), *first.shape), np.float32)
            images[0] = first
            for image, index in zip(images[1:], indices[1:], strict=True):
                image[:] = self[index, *window]
            return images
        shape = (*self.shape[1:3], self._channels[selection])
        pixels = np.memmap(self._files[selection], self.stored_dtype, "r", shape=shape)[*window]
        values = np.array(_convert_to_linear(np.asarray(pixels), self.srgb), np.float32)
        return values.repeat(max(self._channels), -1) if shape[2] == 1 else values


def _convert_to_linear(values: Array, srgb: bool) -> Array:
    if values.dtype.kind == "u":
        max_value = np.iinfo(values.dtype).max
        return (
            _build_lookup_table(max_value, srgb).take(values)
            if max_value < 2**16
            else _convert_to_linear(values / max_value, srgb)
        )
    return decode_srgb(values) if srgb else values


@cache
def _build_lookup_table(max_value: int, srgb: bool) -> Array:
    return _convert_to_linear(np.arange(max_value + 1, dtype=np.float32) / max_value, srgb)


def decode_srgb(values: Array) -> Array:
    return np.where(
        values <= 0.04045, values / 12.92, ((values.clip(min=0) + 0.055) / 1.055) ** 2.4
    )


def encode_srgb(values: Array) -> Array:
    return np.where(
        values <= 0.0031308, values * 12.92, 1.055 * values.clip(min=0) ** (1 / 2.4) - 0.055
    )

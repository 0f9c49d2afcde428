"""`upsample`: enlarge a small image to the size of its guide."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.band_layout import MAX_MULTISPECTRAL_BANDS, require_bands_last
from sparsefold.common.image_validation import require_real_image
from sparsefold.common.parallel import run_in_threads, split_range
from sparsefold.common.progress import open_progress_bar
from sparsefold.common.threads import get_thread_count
from sparsefold.common.tiling import Tile
from sparsefold.common.validation import (
    MAX_FILE_BYTES,
    MAX_PIXELS,
    MAX_STREAMED_PIXELS,
    Array,
    InputError,
    convert_to_array,
    convert_to_input_type,
    get_result_dtype,
    is_instance,
    require,
    require_choice,
    require_size,
    unwrap_scalar_arguments,
)
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.global_parameters import GlobalParameters, estimate_parameters
from sparsefold.imaging.upsampling.grids import Grid, build_grid_from_factor, list_grids_from_shapes
from sparsefold.imaging.upsampling.tile_restoration import (
    compute_read_windows,
    generate_tile_rows,
    restore_tile,
)

MAX_BANDS = 1000  # of each image; bounds the band covariance matrices
CHANNEL_AXIS_REMEDY = ", or pass channel_axis=0 (or -1 if they are last)"
BATCH_VALUES = 2**24  # of the result that are computed at once, unless one row of tiles has more
STRIP_VALUES = 2**22  # of the result that a writer receives at once


@unwrap_scalar_arguments
def upsample(
    small: Any,
    guide: Any = None,
    *,
    factor: float | None = None,
    nodata: float | None = None,
    fill: bool = False,
    channel_axis: int | None = None,
    progress: bool | None = None,
) -> Any:
    """Enlarge `small` to the size of `guide`, a finer image of the same view.

    The model is small = A x + noise, where A blurs and subsamples the unknown image x. The blur
    kernel, the sampling phase, the noise level and a translation of the guide are estimated.

    Parameters
    ----------
    small : array, tensor or Dask array, shape (h, w) or (h, w, bands)
        The image to enlarge, in any units. NaN, infinite and masked values are missing.
    guide : array, tensor or Dask array, shape (H, W) or (H, W, guide_bands), optional
        The same view, 1.5 to 16 times as fine, in any units.
    factor : float, optional
        The ratio H / h, from 1.5 to 16. Required if there is no `guide`.
    nodata : float, optional
        A value of `small` that marks missing pixels.
    fill : bool, default False
        Whether to estimate the missing pixels too. Otherwise they are NaN in the result.
    channel_axis : {0, -1}, optional
        The band axis of three-dimensional inputs and of the result. By default it is the last
        axis, and an array that looks like (bands, height, width) is an error.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Returns
    -------
    array, shape (H, W) or (H, W, bands)
        Floating-point values in the units of `small`. A lazy Dask array if either input is one,
        and otherwise a tensor if `small` is one.

    Raises
    ------
    InputError
        If the two shapes do not show one view at a supported factor, an input is complex or too
        large, the band axis is ambiguous, or `small` has no valid pixel.
    """
    require_choice(channel_axis, (None, 0, -1, 2), "channel_axis")
    values = _convert_to_bands(small, "the small image", channel_axis)
    small_stack, dtype = BandStack((values,), nodata), get_result_dtype(values)
    guide_stack = None
    if guide is not None:
        guide_stack = BandStack((_convert_to_bands(guide, "the guide", channel_axis),))
    if channel_axis is None:
        guide_shape = guide_stack.shape if guide_stack else None
        require_layout(values.shape, guide_shape, CHANNEL_AXIS_REMEDY, values)
    guide_stack, grids = resolve_grids(small_stack, guide_stack, factor)
    is_lazy = any(is_instance(image, "dask.array", "Array") for image in (small, guide))
    if is_lazy:
        from sparsefold.imaging.upsampling.distributed import upsample_lazily

        image = upsample_lazily(small_stack, guide_stack, grids, fill, dtype)
    else:
        require_fits_in_memory(small_stack, guide_stack, dtype)
        parameters = estimate_parameters(small_stack, guide_stack, grids)
        job = UpsamplingJob(parameters, small_stack, guide_stack, fill, dtype)
        image = job.compute_image(progress)
    if len(np.shape(small)) == 2:
        image = image[..., 0]
    elif channel_axis == 0:
        image = image.transpose(2, 0, 1)
    return image if is_lazy else convert_to_input_type(image, small)


def resolve_grids(
    small: BandStack,
    guide: BandStack | None,
    factor: float | None,
    georeferenced_grid: Grid | None = None,
) -> tuple[BandStack, list[Grid]]:
    """Return the guide, blank if there is none, and the candidate grids between it and `small`."""
    for name, image in (("the small image", small), ("the guide", guide)):
        require_size(image.shape[2] if image else 0, MAX_BANDS, name, "bands")
    if guide is None:
        require(
            factor is not None,
            "guide and factor are both missing; give a guide, or else the factor",
        )
        rows, columns = build_grid_from_factor(small.shape, factor or 0)
        shape = rows.large_length, columns.large_length, 1
        require_size(math.prod(shape), MAX_STREAMED_PIXELS, "the result", "pixels")
        return BandStack((np.broadcast_to(np.float32(0), shape),)), [(rows, columns)]
    grids = (
        [georeferenced_grid]
        if georeferenced_grid
        else list_grids_from_shapes(small.shape, guide.shape)
    )
    consistent_grids = [
        grid
        for grid in grids
        if factor is None or all(abs(a.factor - factor) * a.small_length <= factor for a in grid)
    ]
    require(
        consistent_grids,
        f"the guide is {grids[0][0].factor:.3g} times as fine, not {factor}; omit factor",
    )
    return guide, consistent_grids


def require_layout(
    small_shape: tuple[int, ...],
    guide_shape: tuple[int, ...] | None,
    alternative: str,
    small_values: object = None,
) -> None:
    """Raise InputError if an array looks like (bands, height, width).

    A guide whose size fits the small image confirms the layout, unless it has few rows itself.
    """
    if guide_shape is not None and guide_shape[0] > MAX_MULTISPECTRAL_BANDS:
        with suppress(InputError):
            list_grids_from_shapes(small_shape, guide_shape)
            return
    require_bands_last(small_shape, "the small image", alternative, small_values)
    require_bands_last(guide_shape or (), "the guide", alternative)


def require_fits_in_memory(small: BandStack, guide: BandStack, dtype: Any) -> None:
    pixel_count, name = math.prod(guide.shape[:2]), "a result that is not a TIFF or a Dask array"
    require_size(pixel_count, MAX_PIXELS, name, "pixels")
    byte_count = pixel_count * small.shape[2] * np.dtype(dtype).itemsize
    require_size(byte_count, MAX_FILE_BYTES, name, "bytes")


@dataclass(frozen=True)
class UpsamplingJob:
    """Computes the result from top to bottom, reading only the rows that each step needs."""

    parameters: GlobalParameters
    small: BandStack
    guide: BandStack
    fill: bool
    dtype: Any

    def compute_image(self, progress: bool | None = None) -> Array:
        image, top = np.empty((*self.guide.shape[:2], self.small.shape[2]), self.dtype), 0
        for strip in self.generate_strips(progress):
            image[top : top + len(strip)] = strip
            top += len(strip)
        return image

    def generate_strips(self, progress: bool | None = None) -> Iterator[Array]:
        """Yield consecutive ranges of rows, each (rows, width, bands)."""
        tile_rows = generate_tile_rows(self.parameters.grid)
        height, width, guide_band_count = self.guide.shape
        value_count = height * width * max(self.small.shape[2], guide_band_count)
        batch_size = max(BATCH_VALUES * len(tile_rows) // value_count, 1)
        with open_progress_bar("Upsampling", progress) as update_progress:
            for batch in split_range(len(tile_rows), batch_size):
                tiles = [tile for row in tile_rows[batch] for tile in row]
                yield from _split_into_strips(self._restore_tiles(tiles))
                update_progress(batch.stop / len(tile_rows), "")

    def _restore_tiles(self, tiles: Sequence[Tile]) -> Array:
        first, last, width = tiles[0], tiles[-1], self.guide.shape[1]
        outer = slice(first.outer[0].start, last.outer[0].stop), slice(0, width)
        small_window, guide_window = compute_read_windows(self.parameters.grid, outer)
        small, guide = self.small.crop(small_window), self.guide.crop(guide_window)
        top, thread_count = first.inner[0].start, max(get_thread_count() // len(tiles), 1)
        image = np.empty((last.inner[0].stop - top, width, small.shape[2]), self.dtype)

        def store_tile(tile: Tile) -> None:
            rows, columns = tile.inner
            image[rows.start - top : rows.stop - top, columns] = restore_tile(
                self.parameters, tile, small, guide, self.fill, thread_count
            )

        run_in_threads(store_tile, tiles)
        return image


def _split_into_strips(image: Array) -> Iterator[Array]:
    """Yield copies, so that a writer's conversions are small and do not keep `image` alive."""
    for rows in split_range(len(image), max(STRIP_VALUES // image[0].size, 1)):
        yield image[rows].copy()


def _convert_to_bands(value: Any, name: str, channel_axis: int | None) -> Any:
    """Return `value` as (height, width, bands). Masked and Dask arrays keep their type."""
    keeps_type = isinstance(value, np.ma.MaskedArray) or is_instance(value, "dask.array", "Array")
    image = value if keeps_type else convert_to_array(value, name)
    require_real_image(image.shape, image.dtype, name)
    if image.ndim == 2:
        return image[..., None]
    return image.transpose(1, 2, 0) if channel_axis == 0 else image

"""Upsample Dask arrays lazily, with one task for each tile."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array

from sparsefold.common.tiling import Tile
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.global_parameters import GlobalParameters, estimate_parameters
from sparsefold.imaging.upsampling.grids import Grid
from sparsefold.imaging.upsampling.tile_restoration import (
    compute_read_windows,
    generate_tile_rows,
    restore_tile,
)


def upsample_lazily(
    small: BandStack, guide: BandStack, grids: Sequence[Grid], fill: bool, dtype: Any
) -> Any:
    # The estimate reads only a few windows, so `partial` hides its arrays from the scheduler.
    parameters = dask.delayed(partial(estimate_parameters, small, guide, grids), pure=False)()

    def build_block(tile: Tile) -> Any:
        small_window, guide_window = compute_read_windows(grids[0], tile.outer)
        task = dask.delayed(partial(_restore_block, tile, fill, dtype), pure=False)
        shape = *(span.stop - span.start for span in tile.inner), small.shape[2]
        block = task(parameters, small.crop(small_window), guide.crop(guide_window))
        return dask.array.from_delayed(block, shape, dtype)

    tile_rows = generate_tile_rows(grids[0])
    return dask.array.block([[[build_block(tile)] for tile in row] for row in tile_rows])


def _restore_block(
    tile: Tile,
    fill: bool,
    dtype: Any,
    parameters: GlobalParameters,
    small: BandStack,
    guide: BandStack,
) -> Array:
    return restore_tile(parameters, tile, small, guide, fill, thread_count=1).astype(dtype)

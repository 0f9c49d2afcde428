"""Restore one tile, using the global parameters of the image."""

import math
from itertools import batched, groupby

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.tiling import Tile, Window, generate_tiles, pad_span
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling import models
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.filters import resample_image
from sparsefold.imaging.upsampling.global_parameters import GlobalParameters
from sparsefold.imaging.upsampling.grids import Grid
from sparsefold.imaging.upsampling.kernels import SIDE_MULTIPLE
from sparsefold.imaging.upsampling.patch import Patch, build_patch, prepare_small, read_guide
from sparsefold.imaging.upsampling.registration import MAX_SHIFT

BASE_TILE_SIDE = 448  # large pixels; balances the cost of resampling against that of the halo
TILE_SIDE_PER_FACTOR = 24  # large pixels, added for each unit of the factor
BASE_HALO = 12  # large pixels; beyond the halo, the networks' response is far below their error
HALO_PER_FACTOR = 5  # large pixels, added for each unit of the factor
LANCZOS_RADIUS = 4  # pixels that OpenCV's Lanczos interpolation reads on each side
SECONDARY_BATCH_SIZE = 2  # each band holds 90 products of regressors at every small pixel
# Primary bands join the guide at 8 times a standardised band's contrast, so the ridge favours them.
PRIMARY_CONTRAST = 1.6


def generate_tile_rows(grid: Grid) -> list[list[Tile]]:
    factor = max(axis.factor for axis in grid)
    side = BASE_TILE_SIDE + round(TILE_SIDE_PER_FACTOR * factor)
    halo = BASE_HALO + round(HALO_PER_FACTOR * factor)
    tiles = generate_tiles(grid[0].large_length, grid[1].large_length, SIDE_MULTIPLE, side, halo)
    return [list(row) for _, row in groupby(tiles, lambda tile: tile.inner[0])]


def compute_read_windows(grid: Grid, outer: Window) -> tuple[Window, Window]:
    """Return the windows of the small image and the guide that a tile needs under any alignment."""
    small_spans, guide_spans = [], []
    for axis, span in zip(grid, outer, strict=True):
        small_spans.append(pad_span(axis.find_small_span(span), 2, axis.small_length))
        margin = MAX_SHIFT + 2 * math.ceil(axis.factor) + LANCZOS_RADIUS
        guide_spans.append(pad_span(span, margin, axis.large_length))
    return tuple(small_spans), tuple(guide_spans)


def restore_tile(
    parameters: GlobalParameters,
    tile: Tile,
    small: BandStack,
    guide: BandStack,
    fill: bool,
    thread_count: int,
) -> Array:
    """Return the pixels (h, w, bands) of `tile.inner`, with NaN where they are missing.

    An outlier of the small image bypasses the networks, and is copied to the pixels of its cell.
    """
    grid, overview, alignment = parameters.grid, parameters.overview, parameters.alignment
    window = tuple(axis.find_small_span(span) for axis, span in zip(grid, tile.outer, strict=True))
    values = small.read(window)
    normalized, is_valid = prepare_small(values, window, overview)
    (rows, is_row_covered), (columns, is_column_covered) = (
        axis.find_nearest_small(span) for axis, span in zip(grid, tile.inner, strict=True)
    )

    def repeat_cells(cells: Array) -> Array:
        cells = cells.take(rows - window[0].start, 0, mode="clip")
        return cells.take(columns - window[1].start, 1, mode="clip")

    is_missing = np.isnan(values)
    has_output = (is_row_covered[:, None] & is_column_covered)[..., None]
    if not fill and is_missing.any():
        has_output = has_output & repeat_cells(~is_missing)
    if not has_output.any():
        return np.full((*has_output.shape[:2], values.shape[2]), np.nan, np.float32)
    guide_values = _read_aligned_guide(parameters, tile, guide)
    patch = build_patch((normalized, is_valid), guide_values, grid, window, tile.outer)
    restored = _restore_bands(parameters, patch.translate(alignment.phase), thread_count)
    image = overview.denormalize(alignment.average_over_phases(restored)[tile.inner_in_outer])
    np.maximum(image, np.where(overview.low < 0, -np.inf, 0), out=image)
    if overview.valid_range is not None:
        np.copyto(image, repeat_cells(values), where=repeat_cells(~is_valid & ~is_missing))
    return image if has_output.all() else np.where(has_output, image, np.nan)


def _read_aligned_guide(parameters: GlobalParameters, tile: Tile, guide: BandStack) -> Array:
    """Return the four projected guide bands on `tile.outer`, with the guide's shift removed."""
    shift = parameters.alignment.shift
    if not shift.any():
        return parameters.projection(read_guide(guide, tile.outer))
    window = compute_read_windows(parameters.grid, tile.outer)[1]
    margins = [span.start - padded.start for span, padded in zip(tile.outer, window, strict=True)]
    shape = [span.stop - span.start for span in tile.outer]
    interpolation = cv2.INTER_LANCZOS4 if (shift % 1).any() else cv2.INTER_NEAREST
    projected = parameters.projection(read_guide(guide, window))
    return resample_image(projected, shape, shift + margins, (1, 1), interpolation)


def _restore_bands(parameters: GlobalParameters, patch: Patch, thread_count: int) -> Array:
    primaries, contrast = parameters.primaries, parameters.contrast
    image = np.empty((*patch.guide.shape[:2], len(contrast)), np.float32)
    for band, degradation in primaries.items():
        image[..., band] = models.restore_primary_band(
            patch.select_bands(band), degradation, thread_count
        )
    if secondaries := [band for band in range(len(contrast)) if band not in primaries]:
        indices = list(primaries)
        restored = image[..., indices] * (PRIMARY_CONTRAST / (contrast[indices] + 1e-9))
        predictor = patch.guide @ parameters.band_weights
        patch = patch._replace(guide=np.dstack([patch.guide, restored, predictor]))
        for bands in batched(secondaries, SECONDARY_BATCH_SIZE, strict=False):
            image[..., bands] = models.restore_secondary_bands(
                patch.select_bands(*bands), primaries.values(), contrast[list(bands)], thread_count
            )
    return image

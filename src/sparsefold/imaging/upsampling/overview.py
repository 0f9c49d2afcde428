"""One pass over the small image: its range, and a thumbnail that provides values for its holes."""

import math
from typing import NamedTuple

import numpy as np

from sparsefold.common.missing_pixels import fill_missing_pixels
from sparsefold.common.opencv import cv2
from sparsefold.common.outliers import compute_line_extremes, find_valid_range
from sparsefold.common.tiling import Window, sum_blocks
from sparsefold.common.validation import Array, require
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.filters import resample_image

MAX_THUMBNAIL_SIDE = 256  # pixels
CHUNK_VALUES = 2**22  # read at once


class Overview(NamedTuple):
    """Statistics of the window of the small image that starts at `corner`, without outliers."""

    low: Array  # (bands,); NaN for a band with no valid pixel
    high: Array
    means: Array  # (rows, columns, bands) over blocks, normalised
    valid_fractions: Array  # (rows, columns), of each block
    block_size: int
    corner: tuple[int, int]
    valid_range: Array | None  # (2, bands): the limits beyond which values are outliers, if any are

    def normalize(self, values: Array) -> Array:
        """Map `low` to 0 and `high` to 1."""
        span = self.high - self.low
        return ((values - self.low) / np.where(span > 0, span, 1)).astype(np.float32)

    def denormalize(self, normalized: Array) -> Array:
        return normalized * (self.high - self.low) + self.low

    def interpolate_means(self, window: Window, band: int) -> Array:
        """Return fill values. They depend on position only, so tiles agree in holes of any size."""
        origin = [
            (span.start - start + 0.5) / self.block_size - 0.5
            for span, start in zip(window, self.corner, strict=True)
        ]
        shape, step = [span.stop - span.start for span in window], [1 / self.block_size] * 2
        means = np.ascontiguousarray(self.means[..., band])
        return resample_image(means, shape, origin, step, cv2.INTER_LINEAR)


def compute_overview(small: BandStack, window: Window) -> Overview:
    """Scan `window` once, or twice if the first scan finds outliers."""
    overview, minima, maxima = _scan_window(small, window, None)
    valid_range = find_valid_range(minima, maxima)
    return overview if np.isinf(valid_range).all() else _scan_window(small, window, valid_range)[0]


def mask_outliers(values: Array, valid_range: Array | None) -> Array:
    if valid_range is None:
        return values
    return np.where((values < valid_range[0]) | (values > valid_range[1]), np.nan, values)


def _scan_window(
    small: BandStack, window: Window, valid_range: Array | None
) -> tuple[Overview, Array, Array]:
    """Return the overview, with the minima and maxima of `compute_line_extremes`."""
    rows, columns = window
    height, width = rows.stop - rows.start, columns.stop - columns.start
    block_size = math.ceil(max(height, width) / MAX_THUMBNAIL_SIDE)
    step = block_size * max(CHUNK_VALUES // (block_size * width * small.shape[2]), 1)
    column_minima = column_maxima = np.full((width, small.shape[2]), np.nan)
    row_minima, row_maxima, chunk_sums, chunk_counts = [], [], [], []
    for top in range(rows.start, rows.stop, step):
        values = small.read((slice(top, min(top + step, rows.stop)), columns))
        values = mask_outliers(values, valid_range)
        minima, maxima = compute_line_extremes(values)
        row_minima.append(minima[:-width].copy())
        row_maxima.append(maxima[:-width].copy())
        column_minima = np.fmin(column_minima, minima[-width:])
        column_maxima = np.fmax(column_maxima, maxima[-width:])
        is_valid = ~np.isnan(values)
        chunk_sums.append(sum_blocks(np.where(is_valid, values, 0), block_size, float))
        chunk_counts.append(sum_blocks(is_valid, block_size, float))
    low, high = np.fmin.reduce(column_minima), np.fmax.reduce(column_maxima)
    require(
        not np.isnan(low).all(),
        "the small image has no known pixel under the guide; check its nodata value and its mask",
    )
    counts = np.concatenate(chunk_counts)
    means = np.concatenate(chunk_sums) / counts.clip(min=1)
    means = np.dstack(
        [fill_missing_pixels(means[..., band], counts[..., band] == 0) for band in range(len(low))]
    )
    corner = rows.start, columns.start
    overview = Overview(
        low, high, means, counts.mean(2) / block_size**2, block_size, corner, valid_range
    )
    overview = overview._replace(means=np.nan_to_num(overview.normalize(means)))
    minima = np.vstack([*row_minima, column_minima])
    return overview, minima, np.vstack([*row_maxima, column_maxima])

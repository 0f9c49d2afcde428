"""A window of the small image with the guide that covers it, in the networks' units."""

from typing import NamedTuple

import numpy as np

from sparsefold.common.missing_pixels import fill_missing_pixels
from sparsefold.common.outliers import find_outliers
from sparsefold.common.tiling import Window
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.grids import Grid
from sparsefold.imaging.upsampling.overview import Overview, mask_outliers


class Patch(NamedTuple):
    """The inputs of the networks, before batching."""

    small: Array  # (h, w, bands) from 0 to 1, with fill values where missing
    valid_mask: Array  # (h, w, bands), true where valid
    guide: Array  # (H, W, bands), with no missing values
    rows: Array  # the centres of the small pixels, as fractional indices into `guide`
    columns: Array
    factors: tuple[float, float]

    def select_bands(self, *bands: int) -> Patch:
        return self._replace(small=self.small[..., bands], valid_mask=self.valid_mask[..., bands])

    def translate(self, offset: Array) -> Patch:
        return self._replace(rows=self.rows + offset[0], columns=self.columns + offset[1])


def prepare_small(values: Array, window: Window, overview: Overview) -> tuple[Array, Array]:
    """Return `Patch.small` and `Patch.valid_mask` for the `values` that were read from `window`."""
    normalized = overview.normalize(mask_outliers(values, overview.valid_range))
    is_valid = ~np.isnan(normalized)
    for band in np.flatnonzero(~is_valid.all((0, 1))).tolist():
        fill_values = overview.interpolate_means(window, band)
        np.copyto(normalized[..., band], fill_values, where=~is_valid[..., band])
    return normalized, is_valid


def read_guide(guide: BandStack, window: Window) -> Array:
    """Read `window`, and fill each band's missing values and outliers. An empty band stays NaN."""
    values = guide.read(window)
    is_missing, is_outlier = np.isnan(values), find_outliers(values)
    if is_outlier is not None:
        is_missing |= is_outlier
    if is_missing.any():
        for band in np.flatnonzero(is_missing.any((0, 1)) & ~is_missing.all((0, 1))):
            values[..., band] = fill_missing_pixels(values[..., band], is_missing[..., band])
    return values


def build_patch(
    small: tuple[Array, Array], guide: Array, grid: Grid, small_window: Window, guide_window: Window
) -> Patch:
    """Combine the result of `prepare_small` with `guide`. They were read from the two windows."""
    rows, columns = (
        axis.compute_centers(small_span) - guide_span.start
        for axis, small_span, guide_span in zip(grid, small_window, guide_window, strict=True)
    )
    return Patch(*small, guide, rows, columns, (grid[0].factor, grid[1].factor))

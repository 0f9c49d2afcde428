"""The positions of the small image's pixels on the pixel grid of the large image."""

import math
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array, InputError, require
from sparsefold.files.georeferencing import Placement

MIN_FACTOR = 1.5  # the smallest factor that the networks were trained on
MAX_FACTOR = 16  # the largest
ASPECT_TOLERANCE = 0.02  # sensors with nominally the same field of view differ by about this


class GridAxis(NamedTuple):
    small_length: int
    large_length: int
    factor: float
    origin: float = 0.0  # the small image's first edge, in large pixels from the large image's

    def compute_centers(self, span: slice) -> Array:
        """Return the centres of the small pixels in `span`, as fractional large-pixel indices."""
        return self.origin + (np.arange(span.start, span.stop) + 0.5) * self.factor - 0.5

    def find_small_span(self, span: slice) -> slice:
        """Return the small pixels whose centres lie in `span` of the large image; at least one."""
        start, stop = (
            math.ceil((edge - self.origin) / self.factor - 0.5) for edge in (span.start, span.stop)
        )
        start = min(max(start, 0), self.small_length - 1)
        return slice(start, min(max(stop, start + 1), self.small_length))

    def find_nearest_small(self, span: slice) -> tuple[Array, Array]:
        """Return each large pixel's nearest small pixel, and whether that is within one pixel."""
        positions = (np.arange(span.start, span.stop) + 0.5 - self.origin) / self.factor
        is_covered = (positions > -1) & (positions < self.small_length + 1)
        return positions.astype(int).clip(0, self.small_length - 1), is_covered


Grid = tuple[GridAxis, GridAxis]  # rows and columns


def build_grid_from_factor(small_shape: tuple[int, ...], factor: float) -> Grid:
    require(
        MIN_FACTOR <= factor <= MAX_FACTOR,
        f"factor must be from {MIN_FACTOR} to {MAX_FACTOR}, got {factor}",
    )
    rows, columns = (GridAxis(n, round(n * factor), round(n * factor) / n) for n in small_shape[:2])
    return rows, columns


def list_grids_from_shapes(
    small_shape: tuple[int, ...], large_shape: tuple[int, ...]
) -> list[Grid]:
    """List the grids that the two shapes allow, the most likely first.

    The small image may cover the whole guide. If the sizes miss an integer factor by less than one
    small pixel, it may also have been cropped at the end or, as Landsat's is, at both ends.
    """
    (h, w), (height, width) = small_shape[:2], large_shape[:2]
    description = f"the guide is {height}×{width} and the small image {h}×{w}"
    require(
        abs(math.log(height / h * w / width)) <= ASPECT_TOLERANCE + 1 / h + 1 / w,
        f"{description}, so their aspect ratios differ; crop them to the same view, and put any"
        " bands last",
    )
    stretched = GridAxis(h, height, height / h), GridAxis(w, width, width / w)
    _require_supported_factors(stretched, description)
    factor = round((height + width) / (h + w))
    remainders = height - factor * h, width - factor * w
    if not any(remainders) or max(map(abs, remainders)) >= factor:
        return [stretched]
    origins = (0.0, 0.5) if remainders == (1, 1) else (0.0,)
    cropped = [(GridAxis(h, height, factor, o), GridAxis(w, width, factor, o)) for o in origins]
    return [stretched, *cropped]


def build_grid_from_georeferencing(
    small_shape: tuple[int, ...], large_shape: tuple[int, ...], small: Placement, guide: Placement
) -> Grid | None:
    """Return the grid that the two geotransforms define, or None if either image has none."""
    small_transform, guide_transform = small.get_transform(), guide.get_transform()
    if small_transform is None or guide_transform is None:
        return None
    if not small.has_compatible_crs(guide):
        raise InputError(
            f"the image is in {small.describe_crs()} and the guide in {guide.describe_crs()};"
            " reproject one"
        )
    require(
        np.linalg.det(guide_transform),
        f"the guide's geotransform {guide_transform[:2].tolist()} is singular; set its pixel size",
    )
    relative_transform = np.linalg.solve(guide_transform, small_transform)[:2].tolist()
    (column_factor, column_shear, left), (row_shear, row_factor, top) = relative_transform
    total_shear = abs(column_shear) * small_shape[0] + abs(row_shear) * small_shape[1]
    require(
        min(row_factor, column_factor) > 0 and total_shear < 0.5,
        "by their georeferencing, the small image is rotated or mirrored against the guide (their"
        f" relative geotransform is {np.round(relative_transform, 3).tolist()});"
        " resample one to the other's axes",
    )
    grid = (
        GridAxis(small_shape[0], large_shape[0], round(row_factor, 9), round(top, 6)),
        GridAxis(small_shape[1], large_shape[1], round(column_factor, 9), round(left, 6)),
    )
    _require_supported_factors(grid, "by their georeferencing")
    require(
        all(-axis.small_length * axis.factor < axis.origin < axis.large_length for axis in grid),
        f"the small image starts at row {top:.0f}, column {left:.0f} of the guide, so they do not"
        " overlap; check their georeferencing",
    )
    return grid


def _require_supported_factors(grid: Grid, description: str) -> None:
    """Sizes are rounded, so a factor may miss its limit by one small pixel."""
    for axis in grid:
        tolerance = 1.01 + 1 / max(axis.small_length, 4)
        require(
            MIN_FACTOR / tolerance <= axis.factor <= MAX_FACTOR * tolerance,
            f"{description}: the guide is {axis.factor:.3g} times as fine; resize it to"
            f" {MIN_FACTOR} to {MAX_FACTOR} times",
        )

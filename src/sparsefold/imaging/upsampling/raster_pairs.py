"""Align the files of a small image and its guide, by size, orientation and georeferencing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsefold.common.image_validation import require_real_image
from sparsefold.common.validation import Array, require
from sparsefold.files.georeferencing import Placement
from sparsefold.files.raster import Raster, RasterRows
from sparsefold.imaging.alignment import match_orientation
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.grids import Grid, build_grid_from_georeferencing
from sparsefold.imaging.upsampling.upsample import resolve_grids

NamedRasters = Sequence[tuple[str, RasterRows]]
MAX_CORNER_OFFSET = 0.05  # pixels, between files that count as lying on one grid


@dataclass(frozen=True)
class RasterPair:
    small: BandStack
    guide: BandStack
    grids: list[Grid]
    template: Raster  # the small image's metadata, and one pixel of a type that holds all its bands
    guide_placement: Placement

    def build_output_template(self, grid: Grid) -> Raster:
        """Return `template` with the georeferencing of the result, which has the guide's pixels."""
        placement = self.template.placement
        if self.guide_placement.get_transform() is not None or not placement.geotags:
            placement = replace(self.guide_placement, orientation=placement.orientation)
        else:
            placement = placement.rescale([a.factor for a in grid], [a.origin for a in grid])
        # A world file has no coordinate system, but the other image may have one.
        crs = {k: v for k, v in self.template.placement.geotags.items() if k == "crs"}
        return replace(self.template, placement=replace(placement, geotags=crs | placement.geotags))


def match_rasters(
    small_files: NamedRasters, guide_files: NamedRasters, factor: float | None, nodata: float | None
) -> RasterPair:
    """Stack and align the files. `nodata`, unless None, overrides the tags of `small_files`."""
    for name, rows in (*small_files, *guide_files):
        require_real_image(rows.shape, rows.first_row.pixels.dtype, name)
    if nodata is not None:
        small_files = [
            (name, rows.map(lambda part: replace(part, nodata=nodata)))
            for name, rows in small_files
        ]
    small = _stack_files(small_files)
    template = _merge_metadata([rows.first_row for _, rows in small_files])
    if not guide_files:
        return RasterPair(small, *resolve_grids(small, None, factor), template, Placement())
    guide_files = [(name, _reorient_guide(rows, small_files[0][1])) for name, rows in guide_files]
    guide, placement = _stack_files(guide_files), guide_files[0][1].first_row.placement
    grid = build_grid_from_georeferencing(small.shape, guide.shape, template.placement, placement)
    return RasterPair(small, *resolve_grids(small, guide, factor, grid), template, placement)


def read_aligned_guide(guide_files: NamedRasters, name: str, image: RasterRows) -> Array:
    """Return the bands (h, w, bands) of `guide_files`, which must lie on the pixels of `image`."""
    guide_files = [(path, _reorient_guide(rows, image)) for path, rows in guide_files]
    _stack_files([(name, image), *guide_files])
    return _read_all_pixels(_stack_files(guide_files))


def _read_all_pixels(stack: BandStack) -> Array:
    return stack.read((slice(0, stack.shape[0]), slice(0, stack.shape[1])))


def _stack_files(files: NamedRasters) -> BandStack:
    (first_name, first), *others = files
    corners = np.array([[0, first.shape[1], 0], [0, 0, first.shape[0]], [1, 1, 1]])
    for name, other in others:
        require(
            other.shape[:2] == first.shape[:2],
            f"{name} is {other.shape[0]}×{other.shape[1]} but {first_name} is"
            f" {first.shape[0]}×{first.shape[1]}; resample {name} to that size",
        )
        expected, actual = first.first_row.placement, other.first_row.placement
        is_aligned = expected.orientation == actual.orientation
        expected_transform, transform = expected.get_transform(), actual.get_transform()
        if expected_transform is not None and transform is not None:
            mapped_corners = np.linalg.pinv(expected_transform) @ transform @ corners
            offset = np.abs(mapped_corners - corners).max()
            is_aligned &= expected.has_compatible_crs(actual) and offset < MAX_CORNER_OFFSET
        require(
            is_aligned,
            f"{name} and {first_name} do not lie on the same pixels; resample them to one"
            " orientation, coordinate system and geotransform",
        )
    return BandStack(tuple(rows for _, rows in files))


def _merge_metadata(rasters: Sequence[Raster]) -> Raster:
    """Concatenate the band metadata, and keep the first nodata value and the common tags."""
    first = rasters[0]
    return Raster(
        np.zeros((1, 1), np.result_type(*(raster.pixels for raster in rasters))),
        nodata=next((raster.nodata for raster in rasters if raster.nodata is not None), None),
        placement=first.placement,
        bands=tuple(band for raster in rasters for band in raster.list_bands()),
        tags={k: v for k, v in first.tags.items() if all(r.tags.get(k) == v for r in rasters)},
    )


def _reorient_guide(guide: RasterRows, small: RasterRows) -> RasterRows:
    guide_orientation, orientation = (r.first_row.placement.orientation for r in (guide, small))
    if guide_orientation == orientation:
        return guide
    guide_values, small_values = (_read_all_pixels(BandStack((rows,))) for rows in (guide, small))
    reoriented = match_orientation(guide_values, guide_orientation, small_values, orientation)
    return RasterRows.from_raster(Raster(reoriented, placement=Placement(orientation)))

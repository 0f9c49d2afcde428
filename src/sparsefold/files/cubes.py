"""Spectral cubes: multi-band rasters in physical units, read and written by rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.atomic import (
    PathLike,
    report_read_errors,
    require_suffix,
    split_path_selector,
)
from sparsefold.files.georeferencing import Placement
from sparsefold.files.image_output import TIFF_SUFFIXES, write_rows
from sparsefold.files.images import open_raster
from sparsefold.files.raster import BandMetadata, Raster, RasterRows

NUMBER_PATTERN = r"\s*[-+]?\d*\.?\d+([eE][-+]?\d+)?"


class Cube:
    """A raster of `shape` (height, width, bands).

    `band_names` and `wavelengths` (bands,) are None unless every band has one. `bad_bands` (bands,)
    is true where an ENVI header's bad-band list is 0.
    """

    def __init__(self, rows: RasterRows) -> None:
        self._rows, self.shape, self.placement = rows, rows.shape, rows.first_row.placement
        bands = rows.first_row.list_bands()
        band_tags = [{key.lower(): value for key, value in band.tags.items()} for band in bands]

        def parse_tag(name: str, default: float) -> Array:
            """Return the number in each band's tag `name`, which may have any case and a unit."""
            matches = (re.match(NUMBER_PATTERN, tags.get(name, "")) for tags in band_tags)
            return np.array([match[0] if match else default for match in matches], float)

        names = tuple(band.name or "" for band in bands)
        wavelengths = parse_tag("wavelength", np.nan)
        self.band_names = names if all(names) else None
        self.wavelengths = None if np.isnan(wavelengths).any() else wavelengths
        self.bad_bands = parse_tag("bbl", 1) == 0
        divisors = parse_tag("reflectance_scale_factor", 1)
        calibration = np.transpose([(band.scale, band.offset) for band in bands])
        self._scales, self._offsets = calibration / np.where(divisors > 0, divisors, 1)

    def read_rows(self, rows: slice) -> Array:
        """Return physical values (rows, width, bands), with NaN where missing and in bad bands."""
        raster = self._rows.read(rows)
        values = np.atleast_3d(raster.pixels).astype(np.result_type(raster.pixels, np.float32))
        is_missing = raster.find_missing_values(raster.pixels.dtype == np.uint8)
        values[is_missing | self.bad_bands] = np.nan
        values *= self._scales
        values += self._offsets
        return values


@contextmanager
def open_cube(path: PathLike) -> Iterator[Cube]:
    """Open any image that `read_image` accepts as a `Cube`. A large file stays on disk."""
    with open_raster(path, collapse_gray=False) as rows:
        with report_read_errors(split_path_selector(path)[0], "image"):
            cube = Cube(rows)
        yield cube


def write_cube(
    path: PathLike,
    height: int,
    placement: Placement,
    row_blocks: Iterable[Array],
    band_names: Sequence[str] | None,
) -> None:
    """Write consecutive float blocks (rows, width, bands) as a TIFF with `placement`."""
    require_suffix(path, TIFF_SUFFIXES)
    row_blocks = iter(row_blocks)
    first = next(row_blocks)
    bands = tuple(BandMetadata(str(name)) for name in (() if band_names is None else band_names))
    template = Raster(first, placement=placement, bands=bands)
    write_rows(path, height, chain([first], row_blocks), template, first.dtype.name)

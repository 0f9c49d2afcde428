"""Write TIFF and GeoTIFF through GDAL, a range of rows at a time."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from rasterio.windows import Window

from sparsefold.common.validation import Array
from sparsefold.files.gdal import configure_gdal, open_unchecked
from sparsefold.files.georeferencing import write_geotags
from sparsefold.files.raster import Raster
from sparsefold.files.tiff import ORIENTATION_TAG, is_page_complete

TILE_SIDE = 256  # pixels
MAX_CLASSIC_BYTES = 3_500_000_000  # classic TIFF ends at 4 GiB, and compression may gain nothing


def write_tiff(path: Path, height: int, parts: Iterable[Raster]) -> None:
    """Write `parts`, consecutive ranges of `height` rows in all. The first has the metadata."""
    parts = iter(parts)
    first = next(parts)
    width, pixel_bytes = first.pixels.shape[1], height * first.pixels[0].nbytes
    packed_masks: list[Array] = []  # any part may need a mask, so it is written last

    def generate_pixels() -> Iterator[Array]:
        for part in chain([first], parts):
            is_valid = (
                np.ones(part.pixels.shape[:2], bool) if part.alpha is None else part.alpha > 0
            )
            packed_masks.append(np.packbits(is_valid, axis=1))
            yield np.atleast_3d(part.pixels)

    with configure_gdal(pixel_bytes), _create_dataset(path, height, first) as dataset:
        _write_metadata(dataset, first)
        for window, pixels in _group_tile_rows(generate_pixels(), width):
            dataset.write(np.moveaxis(pixels, 2, 0), window=window)
        has_mask = sum(int(np.bitwise_count(bits).sum()) for bits in packed_masks) < height * width
        if has_mask:
            for window, bits in _group_tile_rows(packed_masks, width):
                dataset.write_mask(np.unpackbits(bits, axis=1, count=width) * 255, window=window)
    _require_complete(path, 1 + has_mask)


def _create_dataset(path: Path, height: int, raster: Raster) -> Any:
    (_, width, band_count), dtype = np.atleast_3d(raster.pixels).shape, raster.pixels.dtype
    options: dict[str, Any] = {
        "dtype": dtype,
        "photometric": "rgb" if band_count == 3 else "minisblack",
    }
    is_big = height * raster.pixels[0].nbytes > MAX_CLASSIC_BYTES
    if raster.placement.orientation == 1:
        options |= {"height": height, "width": width, "count": band_count, "zlevel": 1}
        options |= {"tiled": True, "blockxsize": TILE_SIDE, "blockysize": TILE_SIDE}
        options["bigtiff"] = "yes" if is_big else "no"
        return open_unchecked(path, "w", driver="GTiff", compress="deflate", **options)
    # GDAL cannot create an orientation tag, but it preserves one in a file with empty tiles.
    tifffile.imwrite(
        path,
        repeat(b"", math.ceil(height / TILE_SIDE) * math.ceil(width / TILE_SIDE)),
        shape=(height, width, band_count)[: 2 + (band_count > 1)],
        planarconfig="contig" if band_count > 1 else None,
        tile=(TILE_SIDE, TILE_SIDE),
        compression="zlib",
        bigtiff=is_big,
        metadata=None,
        extratags=[(ORIENTATION_TAG, "H", 1, raster.placement.orientation, False)],
        **options,
    )
    return open_unchecked(path, "r+", driver="GTiff")


def _write_metadata(dataset: Any, raster: Raster) -> None:
    dataset.update_tags(**raster.tags)
    write_geotags(dataset, raster.placement.geotags)
    if raster.nodata is not None:
        dataset.nodata = raster.nodata
    if len(raster.bands) == dataset.count:
        dataset.descriptions = [band.name or "" for band in raster.bands]
        dataset.scales = [band.scale for band in raster.bands]
        dataset.offsets = [band.offset for band in raster.bands]
        dataset.units = [band.unit or "" for band in raster.bands]
        for number, band in enumerate(raster.bands, 1):
            dataset.update_tags(number, **band.tags)


def _group_tile_rows(parts: Iterable[Array], width: int) -> Iterator[tuple[Any, Array]]:
    """Regroup `parts` into rows of tiles, so that GDAL compresses each tile once."""
    pending, top = None, 0
    for part in parts:
        pending = part if pending is None else np.concatenate([pending, part])
        while len(pending) >= TILE_SIDE:
            yield Window(0, top, width, TILE_SIDE), pending[:TILE_SIDE]
            pending, top = pending[TILE_SIDE:], top + TILE_SIDE
    if pending is not None and len(pending):
        yield Window(0, top, width, len(pending)), pending


def _require_complete(path: Path, page_count: int) -> None:
    """rasterio does not raise the errors, such as a full disk, that occur while a file closes."""
    try:
        with tifffile.TiffFile(path) as tiff:
            complete_count = sum(
                all(page.databytecounts) and is_page_complete(page, path) for page in tiff.pages
            )
    except ValueError:
        complete_count = 0
    if complete_count != page_count:
        raise OSError("the TIFF output could not be written completely; check the free disk space")

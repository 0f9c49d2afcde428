"""Inspect what GDAL does not report of a TIFF: its pages, orientation and completeness."""

import logging
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import tifffile

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import PathLike, report_read_errors
from sparsefold.files.georeferencing import parse_orientation
from sparsefold.files.sidecars import detect_driver
from sparsefold.files.volume import create_scratch_array

ORIENTATION_TAG = 274
JPEG_COMPRESSION = 7  # a value of the Compression tag
MAX_PAGES = 64  # inspected; enough for previews, overviews and their masks
# The values of the Compression tag that GDAL decodes. tifffile also has JPEG 2000, JPEG XL and PNG.
GDAL_COMPRESSIONS = (*range(1, 9), 32773, 32946, 34676, 34677, 34887, 34925, 50000, 50001)
GEOSPATIAL_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844)  # with GDAL's
SUPPORTED_PHOTOMETRICS = (
    "MINISBLACK",
    "MINISWHITE",
    "RGB",
    "PALETTE",
    "MASK",
    "SEPARATED",
    "YCBCR",
    "CIELAB",
)

logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffPage(NamedTuple):
    file: Path  # the file for GDAL to open
    prefix: str  # selects the page in GDAL
    orientation: int
    block_orientation: int  # the mirroring of each block, if libtiff converts the colors to RGB


def find_main_page(file: Path, stack: ExitStack) -> TiffPage:
    """Return the largest page of `file`; smaller pages are previews.

    If GDAL lacks its codec, the page is decompressed to a temporary file, which `stack` deletes.
    """
    with tifffile.TiffFile(file) as tiff:
        pages: list[Any] = [page.aspage() for page in islice(tiff.pages, MAX_PAGES)]
        pages += [sub.aspage() for page in pages for sub in islice(page.pages or (), MAX_PAGES)]
        if not pages:
            raise ValueError("it is cut short")
        main = max(pages, key=lambda page: (not page.is_mask, page.imagelength * page.imagewidth))
        size = main.imagelength, main.imagewidth
        full_size = [page for page in pages if (page.imagelength, page.imagewidth) == size]
        page_count = max(
            sum(not page.is_mask and not page.is_reduced for page in full_size),
            main.imagedepth,
            (tiff.imagej_metadata or {}).get("images", 1),
        )
        require(
            page_count == 1,
            f"{file} holds several pages of full size ({page_count}); save one image per file",
        )
        _require_complete_pages(full_size, file)
        photometric = getattr(main.photometric, "name", main.photometric)
        require(
            photometric in SUPPORTED_PHOTOMETRICS,
            f"{file} holds {photometric} pixels; save it as gray or RGB",
        )
        prefix = "" if main is pages[0] else f"GTIFF_DIR:off:{main.offset}:"
        orientation = parse_orientation(main.tags.valueof(ORIENTATION_TAG))
        if main.compression not in GDAL_COMPRESSIONS:
            require_size(main.nbytes, MAX_FILE_BYTES, str(file), "bytes of pixels")
            copy = Path(stack.enter_context(TemporaryDirectory()), "decompressed.tif")
            _write_decompressed(copy, [main, *(page for page in full_size if page.is_mask)])
            return TiffPage(copy, "", orientation, 1)
        is_converted = (photometric == "YCBCR" and main.compression != JPEG_COMPRESSION) or (
            photometric in ("SEPARATED", "CIELAB") and main.bitspersample == 8
        )
        return TiffPage(file, prefix, orientation, (orientation - 1) % 4 + 1 if is_converted else 1)


def _write_decompressed(path: Path, pages: list[Any]) -> None:
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for page in pages:
            tags = [tag.astuple() for tag in page.tags if tag.code in GEOSPATIAL_TAGS]
            writer.write(
                page.asarray(),
                photometric="rgb" if page.photometric.name == "YCBCR" else page.photometric,
                planarconfig=page.planarconfig if page.samplesperpixel > 1 else None,
                extrasamples=page.extrasamples or None,
                colormap=page.colormap,
                subfiletype=page.subfiletype,
                extratags=tags,
                metadata=None,
            )


def read_tiff_pages(path: PathLike) -> Array | None:
    """Return (…, height, width) for a TIFF with several full-size pages, and otherwise None."""
    if detect_driver(Path(path)) != "GTiff":
        return None
    with report_read_errors(path, "TIFF stack") as file, tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        if series.size == series.keyframe.size:
            return None
        require_size(series.nbytes, MAX_FILE_BYTES, str(path), "bytes of pixels")
        _require_complete_pages(list(series.pages), file)
        return series.asarray(out=create_scratch_array(series.shape, series.dtype))


def _require_complete_pages(pages: list[Any], file: Path) -> None:
    if not all(page and is_page_complete(page, file) for page in pages):
        raise ValueError("it is cut short")


def is_page_complete(page: Any, file: Path) -> bool:
    """Whether all strips or tiles of `page` end within `file`."""
    ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    return bool(ends) and max(ends) <= file.stat().st_size

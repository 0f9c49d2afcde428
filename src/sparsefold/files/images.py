"""Read images in their stored data type: TIFF and geospatial rasters by GDAL, others by OpenCV."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, MAX_PIXELS, Array, require, require_size
from sparsefold.files import medical, sidecars
from sparsefold.files.atomic import PathLike, report_read_errors, split_path_selector
from sparsefold.files.georeferencing import Placement, parse_orientation
from sparsefold.files.raster import Raster, RasterRows
from sparsefold.files.selection import Ranges
from sparsefold.files.warning_filters import ignore_warnings

if TYPE_CHECKING:
    from sparsefold.files.gdal_input import DatasetReader

NETPBM_SUFFIXES = (".pgm", ".ppm", ".pbm", ".pnm", ".pfm")
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jp2", ".j2k")
SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".tga", ".webp", *JPEG_SUFFIXES, *NETPBM_SUFFIXES)
OTHER_RASTER_SUFFIXES = (".img", ".ntf", ".ecw", ".sid", ".gif")  # that may have a sidecar
FORMATS = "PNG, TIFF, JPEG, JPEG 2000, ENVI, VRT, BMP, TGA, WebP, PGM, PPM or PFM"
MIN_STREAMED_BYTES = 2**26  # of pixels; a smaller image is read at once


def read_image(path: PathLike) -> Array:
    """Read the pixels of an image file, in the data type and orientation that the file stores.

    Parameters
    ----------
    path : str or path-like
        A local PNG, TIFF, JPEG, JPEG 2000, ENVI (header or data file), VRT, BMP, TGA, WebP, PGM,
        PPM or PFM file. A selector such as `scene.tif:4` or `scene.tif:3,2,1` picks bands, counted
        from 1. A NIfTI, DICOM or BART file must hold one image, or `t1.nii.gz:40` picks a slice.

    Returns
    -------
    ndarray, shape (height, width) or (height, width, bands)
        The stored values, without the alpha channel. Scale, offset and nodata are not applied.
        A palette is expanded, and three equal bands become one. The slope and intercept of NIfTI
        and DICOM are applied.

    Raises
    ------
    InputError
        If the file is missing, damaged, too large or in an unsupported format; if it refers to
        data that is not local; or if it is a radiometric JPEG and `path` selects no bands.
    """
    return read_raster(path).pixels


def read_raster(path: PathLike) -> Raster:
    """As `read_image`, but return the mask and the metadata too."""
    if medical.detect_format(path):
        return _collapse_gray(Raster(medical.read_medical_image(path)))
    with _open_reader(path) as reader:
        return _collapse_gray(_read_whole(path, reader))


@contextmanager
def open_raster(path: PathLike, collapse_gray: bool = True) -> Iterator[RasterRows]:
    """Open an image for reading by rows. A large raster that GDAL reads stays on disk."""
    if medical.detect_format(path):
        yield RasterRows.from_raster(read_raster(path))
        return
    with _open_reader(path) as reader:
        if isinstance(reader, Raster) or reader.pixel_bytes < MIN_STREAMED_BYTES:
            raster = _read_whole(path, reader)
            yield RasterRows.from_raster(_collapse_gray(raster) if collapse_gray else raster)
        else:
            yield RasterRows(reader.height, reader.read_rows).map(partial(_select_bands, path))


def read_mask(path: PathLike) -> Array:
    """Read a mask image: its alpha channel if that varies, or else its pixels."""
    raster = read_raster(path)
    if raster.alpha is not None and raster.alpha.min() < raster.alpha.max():
        return raster.alpha
    return raster.pixels


def is_image_path(path: PathLike) -> bool:
    """Whether `path` has an image suffix or is either file of an ENVI raster."""
    file = split_path_selector(path)[0]
    return file.suffix.lower() in (*SUFFIXES, ".vrt", ".hdr") or sidecars.is_envi_data(file)


def list_source_files(path: PathLike) -> list[Path]:
    """List all files that reading `path` opens: itself, its sidecars and its VRT sources."""
    file = split_path_selector(path)[0]
    if medical.detect_format(file):
        return medical.list_medical_files(file)
    if not is_image_path(file):
        return [file]
    pending, files = [file], dict[Path, Path]()
    while pending:
        file = pending.pop()
        if file.resolve() not in files:
            files[file.resolve()] = file
            pending += [sidecars.resolve_data_file(file), *sidecars.find_sidecars(file)]
            if sidecars.detect_driver(file) == "VRT":
                from sparsefold.files.vrt import parse_vrt

                with report_read_errors(file, "image"):
                    pending += parse_vrt(file).sources.values()
    return list(files.values())


def list_sidecar_paths(output: PathLike) -> list[Path]:
    """List the stale sidecars that writing an image to `output` deletes.

    A sidecar that another image shares, as `a.jpg` shares `a.wld` with `a.png`, is not stale.
    """
    file = Path(output)
    if file.suffix.lower() == ".cfl":
        return sidecars.find_files(file.with_suffix(""), [".hdr"])
    if file.suffix.lower() not in SUFFIXES:
        return []
    other_suffixes = {*SUFFIXES, *OTHER_RASTER_SUFFIXES} - {file.suffix.lower()}
    siblings = sidecars.find_files(file.with_suffix(""), other_suffixes)
    shared = {sidecar for sibling in siblings for sidecar in sidecars.find_sidecars(sibling)}
    return [
        sidecar for sidecar in dict.fromkeys(sidecars.find_sidecars(file)) if sidecar not in shared
    ]


@contextmanager
def _open_reader(path: PathLike) -> Iterator[DatasetReader | Raster]:
    """Yield a GDAL reader or, for a format that does not need GDAL, the decoded image."""
    file, selector = split_path_selector(path)
    with ExitStack() as stack:
        with report_read_errors(file, "image"):
            file = sidecars.resolve_data_file(file)
            driver = sidecars.detect_driver(file)
            source, prefix, orientation, block_orientation = file, "", 1, 1
            if driver == "GTiff":
                from sparsefold.files.tiff import find_main_page

                source, prefix, orientation, block_orientation = find_main_page(file, stack)
            elif driver in (None, "PNG", "JPEG"):
                orientation = _inspect_picture(file, allow_thermal=bool(selector))
                driver = driver if sidecars.find_sidecars(file) else None
            reader: DatasetReader | Raster
            if driver:
                from sparsefold.files.gdal import open_dataset
                from sparsefold.files.gdal_input import DatasetReader

                dataset = stack.enter_context(open_dataset(source, driver, prefix))
                reader = DatasetReader(dataset, file, orientation, block_orientation)
            else:
                reader = _decode_picture(file, orientation)
        yield reader


def _read_whole(path: PathLike, reader: DatasetReader | Raster) -> Raster:
    if not isinstance(reader, Raster):
        require_size(reader.height * reader.width, MAX_PIXELS, str(path), "pixels")
        reader = reader.decode_rows(0, reader.height)
    return _select_bands(path, reader)


def _select_bands(path: PathLike, raster: Raster) -> Raster:
    """Apply the band selector of `path`, if it has one."""
    file, selector = split_path_selector(path)
    if not selector:
        return raster
    band_count = np.atleast_3d(raster.pixels).shape[2]
    return raster.select_bands(Ranges(selector).list_indices(band_count, f"bands in {file}"))


def _collapse_gray(raster: Raster) -> Raster:
    """Reduce one band, or three equal bands, to shape (height, width)."""
    pixels, bands = np.atleast_3d(raster.pixels), raster.list_bands()
    if len(bands) == 3 and all(
        bands[index] == bands[0] and np.array_equal(pixels[..., 0], pixels[..., index], True)
        for index in (1, 2)
    ):
        raster = raster.select_bands([0])
        pixels = raster.pixels
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    return replace(raster, pixels=np.ascontiguousarray(pixels))


def _inspect_picture(file: Path, allow_thermal: bool) -> int:
    """Validate the header with Pillow, which OpenCV cannot do alone; return the orientation."""
    from PIL import ExifTags, Image, UnidentifiedImageError

    from sparsefold.files.thermal import is_radiometric_jpeg

    require_size(file.stat().st_size, MAX_FILE_BYTES, str(file), "bytes")
    orientation = 1
    with ignore_warnings(), suppress(UnidentifiedImageError), Image.open(file) as image:
        require_size(image.width * image.height, MAX_PIXELS, str(file), "pixels")
        require(
            allow_thermal or not is_radiometric_jpeg(image),
            f"{file} is a radiometric thermal JPEG, whose picture is only a color rendering; export"
            f" the temperatures as TIFF with the camera's software, or pass {file.name}:1: to read"
            " the picture",
        )
        # The base class reads Exif from the header, where the PNG plugin would decode the image.
        orientation = parse_orientation(Image.Image.getexif(image).get(ExifTags.Base.Orientation))
        image.verify()
    return orientation


def _decode_picture(file: Path, orientation: int) -> Raster:
    """Decode with OpenCV, because Pillow cannot decode 16-bit color. Only Pillow reads TGA."""
    from PIL import Image, UnidentifiedImageError

    from sparsefold.common.opencv import cv2

    suffix, stored = file.suffix.lower(), None
    if suffix != ".exr":
        stored = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None:
        with suppress(UnidentifiedImageError), Image.open(file, formats=["TGA"]) as image:
            stored = np.asarray(image.convert("RGBA"))[..., [2, 1, 0, 3]]
    if stored is None:
        require(
            suffix in (*SUFFIXES, ".vrt"),
            f"{file}: {suffix[1:].upper() or 'such'} files are not read; use {FORMATS}",
        )
        raise ValueError("it is damaged, or its content does not match its suffix")
    stored = np.atleast_3d(stored)
    # Programs that do not use the alpha channel often leave it all 0.
    alpha = stored[..., -1] if stored.shape[2] in (2, 4) and stored[..., -1].any() else None
    colors = stored[..., 2::-1] if stored.shape[2] > 2 else stored[..., 0]
    return Raster(colors, alpha, placement=Placement(orientation))

"""Write images, in a data type and format that can hold their values."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from PIL import ExifTags, Image

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array, require
from sparsefold.files.atomic import PathLike, write_atomically, write_directory_atomically
from sparsefold.files.images import list_sidecar_paths
from sparsefold.files.raster import Raster

TIFF_SUFFIXES = (".tif", ".tiff")
PICTURE_DTYPES = {
    ".png": ("uint8", "uint16"),
    ".jpg": ("uint8",),
    ".jpeg": ("uint8",),
    ".bmp": ("uint8",),
}
MAX_CONVERSION_ERROR = 0.05  # RMSE, as a fraction of the image's standard deviation


def require_storable(path: PathLike, dtype: DTypeLike, band_count: int = 1) -> None:
    """Raise InputError unless the format of `path` can hold `band_count` bands of `dtype`."""
    suffix, name = Path(path).suffix.lower(), np.dtype(dtype).name
    if suffix in TIFF_SUFFIXES:
        return
    require(
        suffix in PICTURE_DTYPES,
        f"{path}: cannot write an image with the suffix {suffix!r}; use one of"
        f" {', '.join([*TIFF_SUFFIXES, *PICTURE_DTYPES])}",
    )
    require(
        name in PICTURE_DTYPES[suffix],
        f"{path}: a {suffix} file cannot hold {name} pixels; use .tif or .npy",
    )
    require(
        band_count in (1, 3),
        f"{path}: a {suffix} file cannot hold {band_count} bands; use .tif or .npy",
    )


def write_image(path: PathLike, image: Array | Raster) -> None:
    """Write `image` atomically, in its data type and the format of the suffix of `path`."""
    raster = image if isinstance(image, Raster) else Raster(image)
    require_storable(path, raster.pixels.dtype, np.atleast_3d(raster.pixels).shape[2])
    if Path(path).suffix.lower() in TIFF_SUFFIXES:
        _write_tiff_parts(path, len(raster.pixels), [raster])
    else:
        with replace_image(path) as temporary_path:
            temporary_path.write_bytes(_encode_picture(Path(path), raster))


def write_rows(
    path: PathLike, height: int, parts: Iterable[Array], source: Raster, dtype: str
) -> None:
    """Write a TIFF from consecutive ranges of rows, each converted by `encode_pixels`."""
    _write_tiff_parts(path, height, (encode_pixels(source, part, dtype) for part in parts))


def convert_to_dtype(image: Array, dtype: DTypeLike) -> Array:
    """Round and clip to an integer type, or cast to a floating-point type."""
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(np.dtype(dtype).name)
        image = np.rint(image).clip(limits.min, limits.max)
    return image.astype(dtype)


def require_dtype_holds(image: Array, dtype: str) -> None:
    """Raise InputError if clipping or rounding to `dtype` exceeds `MAX_CONVERSION_ERROR`."""
    values = image[np.isfinite(image)]
    error = np.sqrt(np.mean(np.square(convert_to_dtype(values, dtype) - values, dtype=float)))
    require(
        error <= MAX_CONVERSION_ERROR * values.std(dtype=float) + 1e-3 * np.abs(values).max(),
        f"the values run from {values.min():.5g} to {values.max():.5g}, which {dtype} cannot hold;"
        " use --depth float32 and a .tif file",
    )


def encode_pixels(source: Raster, image: Array, dtype: str) -> Raster:
    """Convert `image` to `dtype`, with the metadata of `source`. NaN becomes nodata or a mask."""
    is_missing, nodata = np.isnan(image), source.nodata
    is_float = np.dtype(dtype).kind == "f"
    if nodata is not None:
        with np.errstate(all="ignore"):
            stored = convert_to_dtype(np.array(nodata), dtype)
        nodata = float(stored) if np.isclose(stored, nodata, 1e-6 * is_float, 0) else None
    if nodata is None and is_float:
        nodata = np.nan
    has_missing = is_missing.any()
    filled = np.where(is_missing, nodata or 0, image) if has_missing else image
    pixels = convert_to_dtype(filled, dtype)
    if nodata is not None:  # a valid pixel must not equal the nodata value
        pixels[(pixels == nodata) & ~is_missing] = _get_adjacent_value(nodata, dtype)
    alpha = ~np.atleast_3d(is_missing).max(2) if nodata is None and has_missing else None
    return replace(source, pixels=pixels, alpha=alpha, nodata=nodata)


def _get_adjacent_value(value: float, dtype: str) -> float:
    if np.dtype(dtype).kind == "f":
        return float(np.nextafter(np.array(value, dtype), np.array(1 if value <= 0 else 0, dtype)))
    return value + (1 if value < np.iinfo(dtype).max else -1)


@contextmanager
def write_image_directory(directory: PathLike) -> Iterator[Path]:
    """As `write_directory_atomically`, and then delete the sidecars of the replaced images."""
    with write_directory_atomically(directory) as staging_directory:
        yield staging_directory
        names = [path.name for path in staging_directory.iterdir()]
    for name in names:
        _remove_sidecars(Path(directory, name))


def _remove_sidecars(path: PathLike) -> None:
    for sidecar in list_sidecar_paths(path) + list_sidecar_paths(Path(path).resolve()):
        sidecar.unlink(missing_ok=True)


@contextmanager
def replace_image(path: PathLike) -> Iterator[Path]:
    """As `write_atomically`, and then delete the sidecars of the replaced image."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        # GDAL stores a coordinate system that GeoTIFF cannot express in this sidecar.
        new_sidecar = Path(f"{temporary_path}.aux.xml")
        metadata = new_sidecar.read_bytes() if new_sidecar.exists() else None
    _remove_sidecars(path)
    if metadata:
        Path(f"{path}.aux.xml").write_bytes(metadata)


def _write_tiff_parts(path: PathLike, height: int, parts: Iterable[Raster]) -> None:
    from sparsefold.files.tiff_output import write_tiff

    with replace_image(path) as temporary_path:
        write_tiff(temporary_path, height, parts)


def _encode_picture(path: Path, raster: Raster) -> bytes:
    suffix = path.suffix.lower()
    pixels = raster.pixels[..., ::-1] if raster.pixels.ndim == 3 else raster.pixels
    if raster.alpha is not None:
        require(suffix == ".png", f"{path} cannot mark missing pixels; use .tif or .png")
        alpha = np.where(raster.alpha, np.iinfo(pixels.dtype).max, 0).astype(pixels.dtype)
        pixels = np.dstack([*[pixels] * (3 if pixels.ndim == 2 else 1), alpha])
    metadata_types, metadata = [], []
    if raster.placement.orientation != 1:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = raster.placement.orientation
        metadata_types = [cv2.IMAGE_METADATA_EXIF]
        metadata = [np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)]
    is_encoded, encoded = cv2.imencodeWithMetadata(suffix, pixels, metadata_types, metadata)
    require(is_encoded, f"{path}: a {suffix} file cannot hold shape {pixels.shape}; use .tif")
    return encoded.tobytes()

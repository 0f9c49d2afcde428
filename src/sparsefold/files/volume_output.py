"""Write a volume in the format of a path's suffix."""

import math
from pathlib import Path

import numpy as np

from sparsefold.common.validation import Array, require
from sparsefold.files import array_output, bart, fastmri, image_output, nifti
from sparsefold.files.atomic import require_suffix
from sparsefold.files.georeferencing import Placement
from sparsefold.files.medical import NIFTI_SUFFIXES, is_nifti_path
from sparsefold.files.raster import Raster
from sparsefold.files.volume import Geometry, Volume

COMPLEX_SUFFIXES = (".cfl", *array_output.SUFFIXES)
STACK_SUFFIXES = (".cfl", ".npy", ".npz", ".mat", *fastmri.SUFFIXES, *image_output.TIFF_SUFFIXES)
SUFFIXES = (
    *NIFTI_SUFFIXES,
    *STACK_SUFFIXES,
    *image_output.PICTURE_DTYPES,
    *array_output.DELIMITERS,
)
UNSCALED_PEAK_RANGE = (32, 280)  # an image with such a maximum is taken to be in 8-bit units


def require_volume_path(
    path: Path, shape: tuple[int, ...] = (1,) * 5, geometry: Geometry | None = None
) -> None:
    """Raise InputError unless `path` can hold (frames, slices, height, width, bands)."""
    suffix = path.suffix.lower()
    require_suffix(path, SUFFIXES)
    if is_nifti_path(path):
        require(
            geometry is None or np.isfinite(geometry.affine).all(),
            f"{path} cannot hold the geometry of unevenly spaced slices; add any missing files of"
            " the series, or write .npy",
        )
    elif suffix == ".cfl":
        bart.require_replaceable_header(path)
    elif suffix not in STACK_SUFFIXES:
        image_count, band_counts = shape[0] * shape[1], (1, 3) if is_picture_path(path) else (1,)
        require(
            image_count == 1 and shape[4] in band_counts,
            f"{path} cannot hold {image_count} images of {shape[4]} bands; use .nii.gz, .tif or"
            " .npy",
        )


def is_picture_path(path: Path) -> bool:
    return path.suffix.lower() in image_output.PICTURE_DTYPES


def write_images(
    path: Path, images: Array, array_shape: tuple[int, ...], placement: Placement | None
) -> None:
    """Write (frames, slices, height, width, bands) in a format that has no geometry.

    An array file has `array_shape`. A TIFF has one page for each image, and a single page
    has `placement`.
    """
    suffix, pages = path.suffix.lower(), images.reshape(-1, *images.shape[2:])
    pages = pages[..., 0] if pages.shape[3] == 1 else pages
    if suffix in array_output.SUFFIXES:
        array_output.write_array(path, images.reshape(array_shape), "image")
    elif suffix in fastmri.SUFFIXES:
        fastmri.write_fastmri(path, pages)
    elif len(pages) > 1:
        import tifffile

        with image_output.replace_image(path) as temporary_path:
            planar = "contig" if pages.ndim == 4 else None
            tifffile.imwrite(temporary_path, pages, photometric="minisblack", planarconfig=planar)
    else:
        pixels = _scale_to_uint8(pages[0]) if is_picture_path(path) else pages[0]
        image_output.write_image(path, Raster(pixels, placement=placement or Placement()))


def write_volume(path: Path, volume: Volume, bart_shape: tuple[int, ...] | None = None) -> None:
    """Write NIfTI or BART. `bart_shape` assigns the slices and frames to BART's dimensions."""
    if is_nifti_path(path):
        nifti.write_nifti(path, volume)
        return
    array = volume.values.transpose(2, 3, 1, 0, 4)
    if bart_shape is None:
        frame_count = math.prod(array.shape[3:])
        bart_shape = (*array.shape[:3], *[1] * (bart.TIME_DIMENSION - 3), frame_count)
    has_slices_last = math.prod(bart_shape[:3]) == math.prod(array.shape[:2])
    bart.write_cfl(path, array.swapaxes(2, 3) if has_slices_last else array, bart_shape)


def _scale_to_uint8(image: Array) -> Array:
    peak, (low, high) = float(image.max()), UNSCALED_PEAK_RANGE
    is_8_bit = low <= peak <= high and image.min() > -low
    if not is_8_bit:
        # Slightly negative values are artifacts, and stay black.
        floor = float(image.min()) if image.min() < -peak / 4 else 0
        image = (image - floor) * (255 / (peak - floor or 1))
    return image_output.convert_to_dtype(image, np.uint8)

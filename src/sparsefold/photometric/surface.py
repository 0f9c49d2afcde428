"""The result of photometric stereo, and its output files."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.parallel import split_range
from sparsefold.common.validation import (
    Array,
    convert_to_array,
    convert_to_input_type,
    require_choice,
)
from sparsefold.files.array_output import write_array
from sparsefold.files.atomic import PathLike
from sparsefold.files.image_output import convert_to_dtype, write_image, write_image_directory
from sparsefold.files.ply import write_ply
from sparsefold.files.stack import encode_srgb
from sparsefold.photometric.lights import compute_angle

if TYPE_CHECKING:
    from sparsefold.photometric.calibration import Calibration
    from sparsefold.photometric.shadows import ShadowMaps

DATA_FILE_NAMES = ("normals.npy", "albedo.npy", "height.npy", "surface.ply")
IMAGE_FILE_NAMES = ("normals.png", "albedo.png", "height.png", "confidence.png", "error.png")
OUTPUT_FILE_NAMES = DATA_FILE_NAMES + IMAGE_FILE_NAMES
NORMAL_MAP_SIGNS = {"opengl": (1, 1, 1), "directx": (1, -1, 1)}  # the signs of red, green and blue
ERROR_SCALE_DEGREES = 45  # the error at the red end of the colour map of error.png
MAX_VERTICES = 1_000_000  # a larger mesh is subsampled
ROWS_PER_CHUNK = 256  # bounds the memory of image conversion


@dataclass(frozen=True)
class Surface:
    """The result of `normals`. Every map is 0 outside the mask and where all images are black.

    Attributes
    ----------
    normals : ndarray, shape (h, w, 3)
        Unit normals, with x right, y up and z towards the camera.
    albedo : ndarray, shape (h, w) or (h, w, 3)
        Diffuse reflectance, in the linear units of the images.
    confidence : ndarray, shape (h, w)
        10° / (10° + expected angular error).
    calibration : Calibration or None
        The lights and camera response that were used.
    pixel_size : float or None
        The width of a pixel on the object, in millimetres.
    shadows : ShadowMaps or None
        Cast shadows, which constrain the depth discontinuities of `height`.
    """

    normals: Any
    albedo: Any
    confidence: Any
    calibration: Calibration | None = None
    pixel_size: float | None = None
    shadows: ShadowMaps | None = None

    @cached_property
    def height(self) -> Any:
        """Heights (h, w) above the lowest point; in mm if `pixel_size` is set, else pixels."""
        from sparsefold.photometric.height import integrate_normals

        heights = integrate_normals(convert_to_array(self.normals, "normals"), self.shadows)
        heights *= self.pixel_size or 1
        return convert_to_input_type(heights, self.normals)

    def flattened(self) -> Surface:
        """Remove the tilt and curvature that near or uneven lights give a flat object.

        Returns
        -------
        Surface
            A copy whose normals and heights lack the quadratic that best fits the heights.
        """
        from sparsefold.photometric.height import flatten_normals

        normals = flatten_normals(convert_to_array(self.normals, "normals"))
        return replace(self, normals=convert_to_input_type(normals, self.normals))

    def save(
        self, folder: PathLike, errors: Array | None = None, *, normal_map: str = "opengl"
    ) -> None:
        """Write normals, albedo and height as .npy and .png, confidence.png and surface.ply.

        Existing files are replaced atomically: either all of them or none.

        Parameters
        ----------
        folder : str or Path
            The output directory, which is created if necessary.
        errors : ndarray, shape (h, w), optional
            Angular errors in degrees, NaN where unknown. They are written as error.png.
        normal_map : {"opengl", "directx"}, default "opengl"
            Whether green in normals.png points up ("opengl") or down ("directx").

        Raises
        ------
        InputError
            If `normal_map` is unknown.
        """
        require_choice(normal_map, NORMAL_MAP_SIGNS, "normal_map")
        with write_image_directory(folder) as temporary_directory:
            self.write_files(temporary_directory, errors, normal_map)

    def write_files(self, directory: Path, errors: Array | None, normal_map: str) -> None:
        """Write the files of `save` directly into `directory`, which must exist."""
        if errors is not None:
            error_levels = _quantize_image(np.nan_to_num(errors), lambda v: v / ERROR_SCALE_DEGREES)
            error_colors = cv2.applyColorMap(error_levels, cv2.COLORMAP_TURBO)[..., ::-1]
            write_image(directory / "error.png", error_colors * np.isfinite(errors)[..., None])
        normals, albedo, confidence, height = (
            convert_to_array(array, "the surface")
            for array in (self.normals, self.albedo, self.confidence, self.height)
        )
        mask: Array = np.any(normals, 2)
        for name, array in (("normals", normals), ("albedo", albedo), ("height", height)):
            write_array(directory / f"{name}.npy", array)
        albedo_sample = albedo[mask][:: 1 + mask.size // 10**6]
        white_level = (np.percentile(albedo_sample, 99.5) if mask.any() else 0) or 1
        signs, max_height = np.array(NORMAL_MAP_SIGNS[normal_map], np.float32), height.max() or 1
        colors = _quantize_image(albedo, lambda v: encode_srgb(v / white_level))
        encoded_normals = _quantize_image(normals, lambda v: (v * signs + 1) / 2)
        height_levels = _quantize_image(height, lambda v: v / max_height, "uint16")
        write_image(directory / "albedo.png", colors)
        write_image(directory / "normals.png", encoded_normals * mask[..., None])
        write_image(directory / "confidence.png", _quantize_image(confidence, lambda v: v))
        write_image(directory / "height.png", height_levels)
        _write_mesh(directory / "surface.ply", height, mask, colors, self.pixel_size or 1)


def _quantize_image(values: Array, scale: Callable[[Array], Array], dtype: str = "uint8") -> Array:
    """Map `values` to [0, 1] with `scale`, and then to the full range of `dtype`."""
    image = np.empty(values.shape, dtype)
    for rows in split_range(len(values), ROWS_PER_CHUNK):
        image[rows] = convert_to_dtype(scale(values[rows]) * np.iinfo(dtype).max, dtype)
    return image


def _write_mesh(path: Path, height: Array, mask: Array, colors: Array, pixel_size: float) -> None:
    """Write two camera-facing triangles for each 2×2 pixels, subsampled to MAX_VERTICES."""
    stride = math.ceil(math.sqrt(max(mask.sum(), 1) / MAX_VERTICES))
    last_row = len(height) - 1
    height, mask, colors = (array[::stride, ::stride] for array in (height, mask, colors))
    rows, columns = np.nonzero(mask)
    x, y = columns * stride * pixel_size, (last_row - rows * stride) * pixel_size
    vertices = np.column_stack([x, y, height[mask]])
    index = np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1)
    top_left = index[:-1, :-1]
    bottom_left = index[1:, :-1]
    bottom_right = index[1:, 1:]
    top_right = index[:-1, 1:]
    corners = [top_left, bottom_left, bottom_right, top_left, bottom_right, top_right]
    faces = np.stack(corners, -1).reshape(-1, 3)
    vertex_colors = np.broadcast_to(np.atleast_3d(colors)[mask], vertices.shape)
    write_ply(path, vertices, vertex_colors, faces[(faces >= 0).all(1)])


def angular_error(normals: Array, truth: Array) -> Array:
    """Return the angle between estimated and true normals.

    Parameters
    ----------
    normals : array_like, shape (..., 3)
        Estimated normals of any length. A zero vector has an error of 90°.
    truth : array_like, shape (..., 3)
        True normals of any length, which broadcast against `normals`.

    Returns
    -------
    ndarray, shape (...)
        The angles in degrees. Index them with a boolean mask, such as `Capture.mask`.
    """
    normals, truth = np.asarray(normals, float), np.asarray(truth, float)
    return np.where(normals.any(-1), compute_angle(normals, truth), 90.0)

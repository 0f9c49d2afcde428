"""Photometric stereo: compute a surface from images and their lights."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import (
    convert_to_input_type,
    require,
    require_choice,
    unwrap_scalar_arguments,
)
from sparsefold.photometric.calibration import Calibration, calibrate_rig
from sparsefold.photometric.image_source import ImageSource, format_names
from sparsefold.photometric.inference import RECEPTIVE_RADIUS
from sparsefold.photometric.lights import convert_intensities, convert_lights, normalize_vectors
from sparsefold.photometric.near_lights import NearLights, is_position_array
from sparsefold.photometric.shadows import find_shadows
from sparsefold.photometric.solvers import METHODS
from sparsefold.photometric.surface import Surface
from sparsefold.photometric.tiles import TileSolver

NEAR_LIGHT_ITERATIONS = 3  # alternations between estimating the heights and the lights
REPORTED_IMAGE_COUNT = 3  # worst-fitting images that a message names


class LightsWarning(UserWarning):
    """Some images are blank or do not fit their lights. The message names them."""


@unwrap_scalar_arguments
def normals(
    images: Any,
    lights: Any,
    mask: Any = None,
    *,
    intensities: Any = None,
    ambient: Any = None,
    crop: Sequence[int] | None = None,
    pixel_size: float | None = None,
    near: bool | None = None,
    falloff: float = 2.0,
    method: str = "default",
    calibrate: bool | None = None,
    exponent: float | None = None,
    progress: bool | None = None,
) -> Surface:
    """Estimate normals, albedo and heights from photographs under several lights.

    Each pixel is fitted to o = L b + e, where o holds its q observations, L the lights, b is the
    albedo times the normal, and e holds shadows and highlights.

    Parameters
    ----------
    images : array_like, shape (q, h, w) or (q, h, w, 3)
        One image for each of 3 to 1,000 lights, from a fixed camera; or `Capture.images`.
    lights : array_like, shape (q, 3) or (3, q)
        Vectors from the surface to each light, with x right, y up and z towards the camera.
    mask : array_like, shape (h, w), optional
        True, or above half of its maximum, on the pixels to solve. By default all pixels.
    intensities : array_like, shape (q,) or (q, 3), optional
        The strength of each light, or of each of its colour channels. By default 1.
    ambient : array_like, shape (h, w) or (h, w, 3), optional
        An image with every light off, which is subtracted.
    crop : sequence of 4 ints, optional
        The region to solve: left, top, width and height in pixels. By default the whole image.
    pixel_size : float, optional
        The width of a pixel on the object in millimetres, for heights in millimetres.
    near : bool, optional
        Whether `lights` are positions in millimetres, relative to the image centre at the height of
        the surface's lowest point. It requires `pixel_size`. By default true if `pixel_size` is
        set and every light has a coordinate above 10 in magnitude.
    falloff : float, default 2.0
        The intensity of a near light is proportional to distance ** -falloff.
    method : {"default", "least-squares", "l1", "ebt-lista-ss"}, default "default"
        The estimator of b. "ebt-lista-ss" trains a network, and requires the extra `train`.
    calibrate : bool, optional
        Whether to validate and refine the lights and to estimate `exponent`. By default true only
        for the default method.
    exponent : float, optional
        The power that linearises the pixel values. By default it is estimated when calibrating, and
        1 otherwise.
    progress : bool, optional
        Whether to draw a progress bar. By default only on a terminal.

    Returns
    -------
    Surface
        Maps of the size of the crop. They are tensors if `images` is a tensor.

    Raises
    ------
    InputError
        If an argument has an invalid shape or value, a pixel in `mask` is not finite, the lights
        are coplanar, or calibration finds that the lights do not fit the images.

    Warns
    -----
    LightsWarning
        If images are excluded as blank or mismatched, or the lights fit poorly.
    """
    require_choice(method, METHODS, "method")
    for name, value in (("pixel_size", pixel_size), ("exponent", exponent)):
        require(
            value is None or 0 < value < math.inf,
            f"{name} must be positive and finite, got {value}",
        )
    require(0 <= falloff < math.inf, f"falloff must be finite and >= 0, got {falloff}")
    require(
        pixel_size or not near, "near=True requires pixel_size, the size of a pixel in millimetres"
    )
    source = ImageSource(images, mask, ambient, crop)
    image_count = source.image_count
    vectors = convert_lights(lights, image_count)
    initial = Calibration(
        directions=normalize_vectors(vectors),
        strengths=convert_intensities(intensities, image_count, source.channels),
        exponent=exponent or 1.0,
        white_level=source.white_level,
        used=np.ones(image_count, bool),
        misfits=np.full(image_count, np.nan),
    )
    near_lights = None
    if pixel_size and (is_position_array(vectors) if near is None else near):
        near_lights = NearLights.create_for_plane(source, vectors, falloff, pixel_size)

    refine = method == "default" if calibrate is None else calibrate
    with limit_blas_threads():
        calibration, near_lights = _estimate_rig(
            source, initial, near_lights, refine, exponent is None
        )
    _report_light_problems(calibration, source.names)

    fit_tile = METHODS[method](calibration.directions[calibration.used])
    halo = RECEPTIVE_RADIUS if method == "default" else 0
    maps = TileSolver(source, calibration, near_lights, fit_tile).solve_image(halo, progress)
    normal_map, albedo, confidence = (convert_to_input_type(array, images) for array in maps)
    shadows = find_shadows(source, calibration, maps[0])
    return Surface(normal_map, albedo, confidence, calibration, pixel_size, shadows)


def _estimate_rig(
    source: ImageSource,
    initial: Calibration,
    near_lights: NearLights | None,
    refine: bool,
    find_response: bool,
) -> tuple[Calibration, NearLights | None]:
    """Calibrate the rig. With near lights, alternate between the lights and the heights."""
    sample, calibration = source.draw_sample(), initial
    if near_lights is None:
        return calibrate_rig(sample, initial, find_response) if refine else initial, None
    overview = source.read_overview(near_lights.stride)
    for _ in range(NEAR_LIGHT_ITERATIONS):
        if refine:
            observed = sample.compute_gray(calibration.curve, calibration.strengths)
            gains = near_lights.compute_gains(observed, sample.clipped, sample.coordinates)
            calibration = calibrate_rig(sample._replace(gains=gains), initial, find_response)
        near_lights = near_lights.update_heights(
            overview, overview.compute_gray(calibration.curve, calibration.strengths)
        )
    return calibration, near_lights


def _report_light_problems(calibration: Calibration, names: list[str]) -> None:
    order = np.argsort(-np.nan_to_num(calibration.misfits, nan=np.inf), kind="stable")
    worst_names = format_names([names[index] for index in order[:REPORTED_IMAGE_COUNT]])
    detail = f"the images (worst: {worst_names}); check their order"
    require(
        calibration.validation_status != "wrong",
        f"lights do not fit {detail}, or set calibrate=False (--no-calibrate) to use them anyway",
    )
    if calibration.validation_status == "poor":
        warnings.warn(f"lights poorly fit {detail}", LightsWarning, stacklevel=4)
    if excluded := [names[index] for index in order if not calibration.used[index]]:
        message = f"excluded as blank, or as not fitting the stated light: {format_names(excluded)}"
        warnings.warn(message, LightsWarning, stacklevel=4)

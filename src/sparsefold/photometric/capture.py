"""Open a directory of photographs with its lights and mask, and detect their tone curve."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sparsefold.common.image_validation import convert_to_mask, require_same_size
from sparsefold.common.validation import Array, InputError, require
from sparsefold.files.arrays import read_table
from sparsefold.files.atomic import PathLike
from sparsefold.files.images import read_mask
from sparsefold.files.scratch import create_temporary_directory
from sparsefold.files.stack import ImageStack, decode_srgb
from sparsefold.photometric.ball import MirrorBall, mirror_ball
from sparsefold.photometric.capture_files import CaptureFiles, find_capture_files
from sparsefold.photometric.image_source import ImageSource
from sparsefold.photometric.lights import convert_intensities, convert_lights, normalize_vectors
from sparsefold.photometric.response import ResponseEvaluator, is_srgb

BALL_MARGIN = 1.05  # radii around a mirror ball that are excluded from the object's mask


@dataclass(frozen=True)
class Capture:
    """The contents of a capture directory, as `open_capture` yields them.

    Attributes
    ----------
    images : ImageStack, shape (q, h, w) or (q, h, w, 3)
        Linear float32 images that are read on demand; `images[:, :]` loads them all. Integer files
        are scaled to [0, 1]. They are readable only while the capture is open.
    lights : ndarray, shape (q, 3)
        The vectors of the lights file, or the directions measured on the mirror ball.
    intensities : ndarray or None
        The contents of `light_intensities.*`.
    mask : ndarray of bool, shape (h, w), or None
        True on the object, except where an image is transparent or nodata. None if no pixel is
        excluded by a mask file, by transparency or by a mirror ball beside the object.
    truth : ndarray, shape (h, w, 3), or None
        The ground-truth normals of `normal_gt.*`.
    ambient : ndarray or None
        The image with every light off, in the units of `images`.
    ball : MirrorBall or None
        The mirror ball, if `lights` were measured on one.
    """

    images: ImageStack
    lights: Array
    intensities: Array | None
    mask: Array | None
    truth: Array | None
    ambient: Array | None = None
    ball: MirrorBall | None = None


@contextmanager
def open_capture(
    folder: PathLike,
    *,
    lights: PathLike | None = None,
    ball: PathLike | None = None,
    circle: Sequence[float] | None = None,
    mask: PathLike | None = None,
    ambient: PathLike | None = None,
    srgb: bool | None = None,
    scratch: PathLike | None = None,
    progress: bool | None = None,
) -> Iterator[Capture]:
    """Open a directory of photographs, as a context manager.

    Parameters
    ----------
    folder : str or Path
        A directory in the DiLiGenT, RTI or plain layout.
    lights : str or Path, optional
        The lights file. By default `light_directions.*`, `lights.*` or `*.lp` in `folder`. If there
        is none, the lights are measured on a mirror ball beside the object.
    ball : str or Path, optional
        A directory of photographs of a mirror ball under the same lights, in the same order.
    circle : sequence of 3 floats, optional
        The mirror ball's centre column, centre row and radius in pixels. By default it is detected.
    mask : str or Path, optional
        An image that is white or opaque on the object. By default `mask.*` in `folder`.
    ambient : str or Path, optional
        A photograph with every light off. By default `ambient.*` in `folder`.
    srgb : bool, optional
        Whether to decode the sRGB curve. By default it is detected.
    scratch : str or Path, optional
        The directory in which decoded images are stored while the capture is open. By default the
        system's temporary directory.
    progress : bool, optional
        Whether to draw a progress bar. By default only on a terminal.

    Yields
    ------
    Capture
        The images, the lights and the boolean mask, to pass to `normals`.

    Raises
    ------
    InputError
        If a file is missing, ambiguous or unreadable, if the numbers of images and lights or the
        image sizes differ, or if `lights` is combined with `ball` or `circle`.
    """
    require(
        not lights or not (ball or circle),
        f"lights={lights} conflicts with ball={ball} and circle={circle};"
        " give a lights file or a mirror ball, not both",
    )
    files = find_capture_files(
        Path(folder), lights, mask, ambient, find_lights=not (ball or circle)
    )
    image_count = len(files.image_paths)
    vectors = None if files.directions is None else convert_lights(files.directions, image_count)
    intensities, truth = (
        read_table(path).values if path else None for path in (files.intensities, files.truth)
    )
    object_mask, detected_ball = _read_boolean_mask(files), None
    if ball and Path(ball).resolve() != Path(folder).resolve():
        ball_files = find_capture_files(Path(ball), find_lights=False)
        ball_image_count = len(ball_files.image_paths)
        require(
            ball_image_count == image_count,
            f"{folder} holds {image_count} photographs but {ball} holds {ball_image_count};"
            " both need one for each light",
        )
        detected_ball = read_mirror_ball(ball_files, circle, scratch, progress)

    with _open_stack(files.image_paths, scratch, progress) as stack:
        if object_mask is not None:
            require_same_size(object_mask, "the mask", stack.shape[1:3], "each image")
        if vectors is None:
            if detected_ball is None:
                detected_ball, object_mask = _find_ball_beside_object(
                    stack, object_mask, circle, folder
                )
            vectors = convert_lights(detected_ball.lights, image_count)
        if stack.valid_mask is not None:
            object_mask = (
                stack.valid_mask if object_mask is None else object_mask & stack.valid_mask
            )
        ambient_image = _read_ambient(files.ambient, stack, scratch) if files.ambient else None
        if srgb is None:
            srgb = _detect_srgb(stack, object_mask, ambient_image, vectors, intensities)
        stack.srgb = srgb
        if srgb and ambient_image is not None:
            ambient_image = decode_srgb(ambient_image)
        yield Capture(stack, vectors, intensities, object_mask, truth, ambient_image, detected_ball)


def read_mirror_ball(
    files: CaptureFiles,
    circle: Sequence[float] | None,
    scratch: PathLike | None,
    progress: bool | None = None,
) -> MirrorBall:
    with _open_stack(files.image_paths, scratch, progress) as stack:
        return _find_ball(stack, _read_boolean_mask(files), circle)


def _read_boolean_mask(files: CaptureFiles) -> Array | None:
    return convert_to_mask(read_mask(files.mask)) if files.mask else None


@contextmanager
def _open_stack(
    paths: list[Path], scratch: PathLike | None, progress: bool | None
) -> Iterator[ImageStack]:
    with create_temporary_directory(Path(scratch or tempfile.gettempdir())) as directory:
        yield ImageStack(paths, directory, progress)


def _find_ball(stack: ImageStack, mask: Array | None, circle: Sequence[float] | None) -> MirrorBall:
    # Decoding sRGB raises the contrast of a highlight and does not move its centre.
    stack.srgb = stack.stored_dtype == np.uint8
    detected_ball = mirror_ball(stack, mask, circle=circle)
    stack.srgb = False
    return detected_ball


def _find_ball_beside_object(
    stack: ImageStack, mask: Array | None, circle: Sequence[float] | None, directory: PathLike
) -> tuple[MirrorBall, Array | None]:
    """Return the ball, and `mask` or, if that is None, a mask that excludes the ball."""
    try:
        detected_ball = _find_ball(stack, mask, circle)
    except InputError as error:
        if circle:
            raise
        raise InputError(
            f"{directory} holds no lights.txt, light_directions.txt or .lp file, and {error}"
        ) from error
    if mask is None:
        mask = ~detected_ball.circle.rasterize(stack.shape[1:], BALL_MARGIN)
    return detected_ball, mask


def _read_ambient(path: Path, stack: ImageStack, scratch: PathLike | None) -> Array:
    with _open_stack([path], scratch, False) as ambient_stack:
        dtypes = ambient_stack.stored_dtype, stack.stored_dtype
        require(
            dtypes[0] == dtypes[1],
            f"ambient {path} is {dtypes[0]} but the photographs are {dtypes[1]};"
            " save them with the same bit depth",
        )
        return ambient_stack[0]


def _detect_srgb(
    stack: ImageStack,
    mask: Array | None,
    ambient: Array | None,
    lights: Array,
    intensities: Array | None,
) -> bool:
    """Return True for JPEG and False for float files. For other files, compare the two fits."""
    if Path(stack.names[0]).suffix.lower() in (".jpg", ".jpeg"):
        return True
    if stack.stored_dtype.kind != "u":
        return False
    source = ImageSource(stack, mask, ambient)
    strengths = convert_intensities(intensities, len(lights), source.channels)
    evaluator = ResponseEvaluator(source.draw_sample(), normalize_vectors(lights), strengths)
    return is_srgb(evaluator, expected=stack.stored_dtype == np.uint8)

"""Estimate light directions from their highlights on a chrome or glossy black ball.

Where the ball's normal is n, a camera in direction v = (0, 0, 1) sees the light l = 2 (n·v) n − v.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.image_validation import convert_to_mask, require_same_size
from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array, InputError, convert_to_array, require
from sparsefold.files.stack import ImageStack
from sparsefold.photometric.circles import (
    Circle,
    find_candidate_circles,
    fit_circle_to_mask,
    fit_outline,
)
from sparsefold.photometric.image_source import convert_to_stack, format_names, get_image_names

MAX_OVERVIEW_SIDE = 1200  # pixels; larger images are subsampled for ball detection
MAX_OVERVIEW_IMAGES = 16  # images read for ball detection
MIN_CROP_RADIUS = 250  # pixels; a larger ball is subsampled down to this radius
SEARCH_RADIUS_RATIO = 0.9  # of the radius; nearer the rim the ball reflects the table
MIN_HIGHLIGHT_CONTRAST = 3.0  # ratio of the peak to the ball's 90th percentile
MAX_HIGHLIGHT_AREA = 0.05  # fraction of the ball's area
SECONDARY_HIGHLIGHT_THRESHOLD = 0.15  # fraction of the peak above the background
MIN_DOMINANCE = 0.6  # main highlight's fraction of all highlight energy; low on a coin
MIN_INLIER_FRACTION = 0.4  # of the edge points, on the fitted circle
MIN_HIGHLIGHT_SPREAD = 0.05  # radii; a highlight that moves less is not a reflection of the lights
MAX_MEDIAN_HIGHLIGHT_RADIUS = 0.7  # radii; beyond it the light would be below the table


class MirrorBall(NamedTuple):
    """The result of `mirror_ball`.

    Attributes
    ----------
    lights : ndarray, shape (q, 3)
        Unit vector from the ball to each light, with x right, y up and z towards the camera.
    circle : Circle
        The ball's outline: a named tuple of `x` (column), `y` (row) and `radius`, in pixels.
    """

    lights: Array
    circle: Circle


def mirror_ball(
    images: Any, mask: Any = None, *, circle: Sequence[float] | None = None
) -> MirrorBall:
    """Estimate the light directions from photographs of a mirror ball.

    A highlight at the ball's normal n gives the light l = 2 (n·v) n − v, where v = (0, 0, 1).

    Parameters
    ----------
    images : array_like, shape (q, h, w) or (q, h, w, 3)
        One photograph of the ball for each of q ≥ 3 lights.
    mask : array_like, shape (h, w), optional
        True, or above half of its maximum, on the ball. It is used if it is circular and contains
        the highlights. Otherwise the ball is detected from its outline.
    circle : sequence of 3 floats, optional
        The ball's centre column, centre row and radius in pixels. It overrides `mask`.

    Returns
    -------
    MirrorBall
        The directions `lights` (q, 3) and the ball's `circle`.

    Raises
    ------
    InputError
        If an argument has an invalid shape, no ball is detected, or an image has no highlight.
    """
    stack = convert_to_stack(images)
    require(stack.shape[0] >= 3, f"images has {stack.shape[0]} images; use 3 or more")
    ball = (
        _locate_ball(stack, mask) if circle is None else _convert_circle(circle, stack.shape[1:3])
    )
    highlights = _find_highlights(stack, ball, range(stack.shape[0]))[:, :2]
    missing_names = [
        name
        for name, highlight in zip(get_image_names(stack), highlights, strict=True)
        if np.isnan(highlight[0])
    ]
    require(
        not missing_names,
        f"the ball at {ball.x:.0f},{ball.y:.0f} shows no highlight in"
        f" {format_names(missing_names)}; remove those images, or correct circle",
    )
    normals = np.column_stack([highlights, np.sqrt(1 - np.vecdot(highlights, highlights))])
    return MirrorBall(2 * normals[:, 2:] * normals - [0, 0, 1], ball)


def _convert_circle(circle: Sequence[float], image_shape: tuple[int, ...]) -> Circle:
    values = convert_to_array(circle, "circle")
    require(
        values.shape == (3,), f"circle must be three numbers (column, row, radius), got {circle}"
    )
    ball = Circle(*map(float, values))
    is_in_bounds = (
        0 <= ball.x < image_shape[1]
        and 0 <= ball.y < image_shape[0]
        and 2 <= ball.radius <= max(image_shape)
    )
    require(
        is_in_bounds,
        f"circle {tuple(ball)} does not lie in images {image_shape[1]} wide and"
        f" {image_shape[0]} high; give a centre in them and a radius of 2 to {max(image_shape)}",
    )
    return ball


def _locate_ball(stack: Array | ImageStack, mask: Any) -> Circle:
    """Return the circle of `mask` if it contains a mirror ball, else the best detected circle."""
    image_count, *image_shape = stack.shape[:3]
    spaced_indices = np.linspace(0, image_count - 1, MAX_OVERVIEW_IMAGES).round().astype(int)
    indices = np.unique(spaced_indices).tolist()
    if mask is not None:
        mask = convert_to_mask(mask)
        require_same_size(mask, "the ball's mask", tuple(image_shape), "each image")
        if (ball := fit_circle_to_mask(mask)) and _is_mirror_ball(stack, ball, indices):
            return ball

    stride = math.ceil(max(image_shape) / MAX_OVERVIEW_SIDE)
    overview = np.stack([_read_gray(stack, index, np.s_[::stride, ::stride]) for index in indices])
    background, best_circle, best_score = _remove_highlights(overview), None, 0.0
    for candidate in find_candidate_circles(background):
        if _is_mirror_ball(overview, candidate, range(len(overview))):
            outline, inlier_fraction = fit_outline(
                background, fit_outline(background, candidate)[0]
            )
            is_mirror = _is_mirror_ball(overview, outline, range(len(overview)))
            # Prefer large circles: small ones fit by chance, and give less exact lights.
            score = is_mirror * (inlier_fraction - MIN_INLIER_FRACTION) * math.sqrt(outline.radius)
            if score > best_score:
                best_circle, best_score = outline, score
    if best_circle is None:
        raise InputError(
            "no mirror ball was found in the images; give circle, or a mask of the ball"
        )
    if stride == 1:
        return best_circle
    return _refine_circle(stack, Circle(*(stride * value for value in best_circle)), indices)


def _refine_circle(stack: Array | ImageStack, ball: Circle, indices: list[int]) -> Circle:
    """Refit the outline of `ball`, detected in subsampled images, at higher resolution."""
    window, local_circle = _compute_ball_window(ball, margin=1.3)
    background = _remove_highlights(
        np.stack([_read_gray(stack, index, window) for index in indices])
    )
    (x, y, radius), _ = fit_outline(background, local_circle)
    rows, columns = window
    return Circle(columns.start + x * columns.step, rows.start + y * rows.step, radius * rows.step)


def _compute_ball_window(ball: Circle, margin: float) -> tuple[tuple[slice, slice], Circle]:
    """Return a window of `margin` radii around `ball`, and `ball` in that window's coordinates."""
    stride, half_side = max(int(ball.radius / MIN_CROP_RADIUS), 1), margin * ball.radius
    rows, columns = (
        slice(max(int(center - half_side), 0), max(int(center + half_side) + 2, 1), stride)
        for center in (ball.y, ball.x)
    )
    local_circle = np.array([ball.x - columns.start, ball.y - rows.start, ball.radius]) / stride
    return (rows, columns), Circle(*local_circle)


def _read_gray(stack: Array | ImageStack, index: int, window: tuple[slice, slice]) -> Array:
    image = np.atleast_3d(stack[index, *window]).astype(np.float32)
    return np.nan_to_num(image.mean(2), posinf=0, neginf=0).clip(min=0)


def _remove_highlights(images: Array) -> Array:
    """Return a trimmed mean of `images` in [0, 1]. A square root enhances dark outlines."""
    roots = np.sqrt(np.sort(images, 0)[len(images) // 3 : len(images) - len(images) // 4].mean(0))
    return (roots / (np.percentile(roots, 99) or 1)).clip(max=1)


def _find_highlights(stack: Array | ImageStack, ball: Circle, indices: Sequence[int]) -> Array:
    """Return (q, 3): each highlight's x and y in radii, and its dominance; NaN if it is absent."""
    window, local_circle = _compute_ball_window(ball, margin=1)
    highlights = np.full((len(indices), 3), np.nan)
    for highlight, index in zip(highlights, indices, strict=True):
        image = _read_gray(stack, index, window)
        disk_mask = local_circle.rasterize(image.shape, SEARCH_RADIUS_RATIO)
        if disk_mask.any() and (detection := _find_brightest_highlight(image, disk_mask)):
            center, highlight[2] = detection
            highlight[:2] = (center - local_circle[:2]) * [1, -1] / local_circle.radius
    return highlights


def _find_brightest_highlight(image: Array, disk_mask: Array) -> tuple[Array, float] | None:
    """Return the (column, row) centroid and the dominance of the brightest highlight, or None.

    A highlight is a connected component above half the peak. Its dominance is its fraction of the
    energy of all components above SECONDARY_HIGHLIGHT_THRESHOLD.
    """
    image = image * disk_mask
    peak, baseline = image.max(), np.percentile(image[disk_mask], 90)
    if peak <= MIN_HIGHLIGHT_CONTRAST * baseline:
        return None
    excess = (image - (peak + baseline) / 2).clip(min=0)
    _, labels = cv2.connectedComponents((excess > 0).astype(np.uint8))
    rows, columns = np.nonzero(labels == np.bincount(labels.ravel(), excess.ravel()).argmax())
    if len(rows) > MAX_HIGHLIGHT_AREA * disk_mask.sum():
        return None
    energy = (image - baseline - SECONDARY_HIGHLIGHT_THRESHOLD * (peak - baseline)).clip(min=0)
    _, labels = cv2.connectedComponents((energy > 0).astype(np.uint8))
    dominance = energy[labels == labels[rows[0], columns[0]]].sum() / energy.sum()
    return np.average([columns, rows], 1, excess[rows, columns]), dominance


def _is_mirror_ball(stack: Array | ImageStack, ball: Circle, indices: Sequence[int]) -> bool:
    """Return whether most images have one dominant highlight, which moves and is off the rim."""
    highlights = _find_highlights(stack, ball, indices)
    positions = highlights[highlights[:, 2] > MIN_DOMINANCE, :2]
    if len(positions) < max(0.75 * len(highlights), 3):
        return False
    spread = np.linalg.norm(positions - np.median(positions, 0), axis=1)
    return bool(
        np.median(spread) > MIN_HIGHLIGHT_SPREAD
        and np.median(np.linalg.norm(positions, axis=1)) < MAX_MEDIAN_HIGHLIGHT_RADIUS
    )

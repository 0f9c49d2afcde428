"""Synthetic depth scenes: textured objects that occlude each other, with exact edges.

The real training maps are few and their edges soft. Stereo and time-of-flight maps are sharper.
"""

from collections.abc import Sequence

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array

SCENE_SIDE = 400  # pixels
SUPERSAMPLING = 2  # of outlines, so that colour edges are antialiased like a camera's

ImagePair = tuple[Array, Array]  # depth (h, w) and colour (h, w, 3), from 0 to 1


def render_scene(
    rng: np.random.Generator, real: Sequence[ImagePair], photographs: Sequence[Array]
) -> ImagePair:
    """Objects take their texture from `photographs`. Some scenes have a `real` background."""
    if rng.random() < 0.35:
        depth, color = real[rng.choice(len(real))]
        stacked = _draw_crop(rng, np.dstack([depth, color]), SCENE_SIDE)
        depth, color = stacked[..., 0].copy(), stacked[..., 1:].copy()
    else:
        depth = 0.8 + _draw_surface(rng, SCENE_SIDE, 0.15)
        color = _draw_texture(rng, photographs, SCENE_SIDE)
    object_count = round(_draw_log_uniform(rng, 5, 36))
    misalignment = float(rng.choice([0, 0, rng.uniform(0.2, 1.0), rng.uniform(0.5, 2.0)]))
    for _ in range(object_count):
        _add_object(rng, depth, color, photographs, misalignment)
    if rng.random() < 0.1:
        _add_dropouts(rng, depth)
    depth = (depth - depth.min()) / np.ptp(depth)
    if rng.random() < 0.4:
        depth = cv2.GaussianBlur(depth, (0, 0), rng.uniform(0.3, 0.9))
    if rng.random() < 0.7:
        levels = rng.uniform(100, 255)
        depth = np.rint(depth * levels) / levels
    return depth, cv2.GaussianBlur(color, (0, 0), rng.uniform(0.2, 1.0)).clip(0, 1)


def _add_object(
    rng: np.random.Generator,
    depth: Array,
    color: Array,
    photographs: Sequence[Array],
    misalignment: float,
) -> None:
    """`misalignment` is the distance, in pixels, between the depth outline and the colour one."""
    size = round(_draw_log_uniform(rng, 36, SCENE_SIDE))
    top, left = rng.integers(-size // 3, SCENE_SIDE - 2 * size // 3, 2)
    scene_window = np.s_[max(top, 0) : top + size, max(left, 0) : left + size]
    object_window = np.s_[max(-top, 0) : SCENE_SIDE - top, max(-left, 0) : SCENE_SIDE - left]
    coverage = outline = cv2.resize(
        _draw_shape(rng, SUPERSAMPLING * size), (size, size), interpolation=cv2.INTER_AREA
    )
    if misalignment:
        correlation_length = rng.uniform(2, 12)
        displacements = [
            misalignment * (_draw_smooth_noise(rng, size, correlation_length) + 0.5 * rng.normal())
            for _ in range(2)
        ]
        rows, columns = np.indices((size, size), np.float32)
        outline = cv2.remap(
            coverage, columns + displacements[0], rows + displacements[1], cv2.INTER_LINEAR
        )
    is_inside = outline > 0.5
    if not is_inside[object_window].any():
        return
    edge_distance = cv2.distanceTransform(is_inside.astype(np.uint8), cv2.DIST_L2, 5)
    edge_distance = edge_distance.clip(max=size / 2)
    roundness = np.sqrt(1 - (1 - edge_distance / edge_distance.max()) ** 2)
    roundness *= max(rng.uniform(-1, 1), 0)
    covered_depths = depth[scene_window][is_inside[object_window]][::7]
    level = np.quantile(covered_depths, rng.uniform(0, 0.4)) - _draw_log_uniform(rng, 0.01, 0.5)
    object_depth = level + _draw_surface(rng, size, 0.15 * size / SCENE_SIDE)
    object_depth -= roundness * min(edge_distance.max() * 0.002, 0.08)
    is_occluded = object_depth[object_window] > depth[scene_window]
    if rng.random() > 0.12:  # the other objects have colour but no depth
        is_visible = is_inside[object_window] & ~is_occluded
        np.copyto(depth[scene_window], object_depth[object_window], where=is_visible)
    opacity = (coverage[object_window] * ~is_occluded)[..., None]
    if rng.random() < 0.3:
        shadow = cv2.GaussianBlur(np.roll(coverage, rng.integers(-8, 9, 2), (0, 1)), (0, 0), 2.5)
        color[scene_window] *= 1 - rng.uniform(0, 0.6) * shadow[object_window][..., None]
    shading = 1 + 0.4 * (roundness - roundness.max())
    texture = _draw_texture(rng, photographs, size) * shading[..., None]
    if rng.random() < 0.15:  # nearly the background's colour
        texture += color[scene_window].mean((0, 1)) - texture.mean((0, 1))
    color[scene_window] += opacity * (texture[object_window] - color[scene_window])


def _draw_shape(rng: np.random.Generator, size: int) -> Array:
    """Return a mask of a random polygon, lobed ellipse, cluster of blobs or set of polylines."""
    canvas, kind = np.zeros((size, size), np.float32), rng.random()
    if kind < 0.2:
        for _ in range(rng.integers(1, 7)):
            points = rng.uniform(0.05, 0.95, (rng.integers(2, 4), 2)) * size
            width = round(SUPERSAMPLING * _draw_log_uniform(rng, 1.5, 16))
            cv2.polylines(canvas, [points.astype(np.int32)], False, (1,), width)
        return canvas
    if kind < 0.32:
        radii = np.hypot(*np.indices(canvas.shape, np.float32) / size * 2 - 1)
        correlation_length = size / rng.uniform(3, 8)
        field = _draw_smooth_noise(rng, size, correlation_length)
        field += rng.uniform(0, 0.3) * _draw_smooth_noise(rng, size, correlation_length / 4)
        return (field > 4 * radii**4 - 0.3).astype(np.float32)
    if kind < 0.6:
        angles = np.linspace(0, 2 * np.pi, 200)
        lobes = [
            rng.normal(0, 0.3 / k**1.3) * np.cos(k * angles + 7 * rng.random())
            for k in range(2, 10)
        ]
        radii = np.exp(rng.random() * np.sum(lobes, 0))
    elif kind < 0.85:
        angles, radii = np.pi / 2 * np.arange(0.5, 4), rng.normal(1, 0.04, 4)
    else:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 10)))
        radii = rng.uniform(0.5, 1, len(angles))
    corners = radii * (np.cos(angles) + 1j * _draw_log_uniform(rng, 0.15, 1) * np.sin(angles))
    aligned_angle = np.pi / 2 * rng.integers(2) + rng.normal(0, 0.06)
    rotation = np.exp(1j * rng.choice([aligned_angle, 7 * rng.random()]))
    corners = corners * rotation / np.abs(corners).max()
    points = size * (0.5 + 0.47 * np.column_stack([corners.real, corners.imag]))
    return cv2.fillPoly(canvas, [points.astype(np.int32)], (1,))


def _add_dropouts(rng: np.random.Generator, depth: Array) -> None:
    """Simulate missing depth that is stored as an extreme value, mostly beside edges."""
    is_edge = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((5, 5))) > 0.05
    field = _draw_smooth_noise(rng, SCENE_SIDE, rng.uniform(3, 20))
    is_missing = field + 1.5 * is_edge > rng.uniform(2.2, 3)
    depth[is_missing] = rng.choice([depth.min() - 0.2, depth.max() + 0.2])


def _draw_surface(rng: np.random.Generator, size: int, tilt: float) -> Array:
    """Return the depth of a plane with an optional crease, plus noise at two scales."""
    rows, columns = np.indices((size, size), np.float32) / size - 0.5
    a, b, c, d = rng.normal(0, tilt, 4).tolist()
    crease = np.abs(c * rows + d * columns + 0.2 * tilt * rng.normal()) * (rng.random() < 0.3)
    waves = _draw_smooth_noise(rng, size, rng.uniform(20, 120)) * _draw_log_uniform(rng, 1e-4, 0.01)
    relief = _draw_smooth_noise(rng, size, rng.uniform(2, 8)) * _draw_log_uniform(rng, 5e-5, 0.002)
    return a * rows + b * columns + crease + waves + relief


def _draw_texture(rng: np.random.Generator, photographs: Sequence[Array], size: int) -> Array:
    """Return a crop of a photograph, blended with a uniform colour."""
    crop = _draw_crop(rng, photographs[rng.choice(len(photographs))], size)
    mean = np.array(cv2.mean(crop)[:3], np.float32)
    base_color = mean * rng.uniform(0.5, 1.3) + rng.normal(0, 0.07, 3).astype(np.float32)
    return base_color.clip(0.03, 0.95) + _draw_log_uniform(rng, 0.05, 1) * (crop - mean)


def _draw_crop(rng: np.random.Generator, image: Array, size: int) -> Array:
    side = min(size, *image.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in image.shape[:2])
    return cv2.resize(image[top : top + side, left : left + side], (size, size))


def _draw_smooth_noise(rng: np.random.Generator, size: int, correlation_length: float) -> Array:
    """Return smooth noise of about unit variance and `correlation_length` pixels."""
    coarse = rng.standard_normal((round(size / correlation_length) + 2,) * 2, np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()

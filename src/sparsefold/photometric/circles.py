"""Detect and fit circular outlines in an image."""

from typing import NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array

MIN_RADIUS = 8  # pixels
MAX_CANDIDATES = 12  # circles for each octave of radius
RAY_COUNT = 120  # radial rays along which edges are located
SEARCH_RANGE = 0.15  # fraction of the radius that is searched on each side of the outline
INLIER_TOLERANCE = 0.015  # fraction of the radius; the tolerance is at least 0.7 pixels
RANSAC_TRIALS = 200  # circles through three random edge points


class Circle(NamedTuple):
    """A circle with centre column `x`, centre row `y` and `radius`, in pixels."""

    x: float
    y: float
    radius: float

    def rasterize(self, shape: tuple[int, ...], scale: float = 1.0) -> Array:
        """Return a boolean mask of size `shape[:2]` that is True within `scale` radii."""
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        return (columns - self.x) ** 2 <= (scale * self.radius) ** 2 - (rows - self.y) ** 2


def fit_circle_to_mask(mask: Array) -> Circle | None:
    """Return the circle with the centroid and area of `mask`, or None if it is not circular."""
    moments = cv2.moments(mask.astype(np.uint8), binaryImage=True)
    if not (area := moments["m00"]):
        return None
    circle = Circle(moments["m10"] / area, moments["m01"] / area, np.sqrt(area / np.pi))
    return circle if np.count_nonzero(circle.rasterize(mask.shape) & mask) > 0.95 * area else None


def find_candidate_circles(image: Array) -> list[Circle]:
    """Return the Hough circles of an `image` in [0, 1]. Most are false positives."""
    pyramid_level, candidates, radius = (255 * image).astype(np.uint8), [], MIN_RADIUS
    # Search each octave of radius on a separate pyramid level, with the same parameters.
    while min(pyramid_level.shape) > 2 * MIN_RADIUS:
        circles = cv2.HoughCircles(
            cv2.GaussianBlur(pyramid_level, (0, 0), 0.8),
            cv2.HOUGH_GRADIENT,
            dp=1,
            minDist=MIN_RADIUS / 2,
            param1=30,
            param2=10,
            minRadius=MIN_RADIUS - 1,
            maxRadius=3 * MIN_RADIUS,
        )
        scale = radius / MIN_RADIUS
        if circles is not None:
            candidates += [Circle(*map(float, scale * row)) for row in circles[0, :MAX_CANDIDATES]]
        pyramid_level, radius = np.asarray(cv2.pyrDown(pyramid_level)), 2 * radius
    return candidates


def fit_outline(image: Array, initial: Circle) -> tuple[Circle, float]:
    """Fit a circle to the strongest edges near `initial`; also return the fraction of inliers."""
    angles = np.linspace(0, 2 * np.pi, RAY_COUNT, endpoint=False)
    rays = np.column_stack([np.cos(angles), np.sin(angles)])
    search_range = SEARCH_RANGE * initial.radius + 2
    radii = initial.radius + np.arange(-search_range, search_range, 0.25)
    coordinates = (initial[:2] + rays[:, None] * radii[:, None]).astype(np.float32)
    blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), max(initial.radius / 150, 0.7))
    profiles = cv2.remap(blurred, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    gradients = np.abs(profiles[:, 4:] - profiles[:, :-4])
    points = rays * radii[2 + gradients.argmax(1), None]

    # Use RANSAC, since a stand or shadow occludes part of the outline. ‖p‖² = 2 c·p + r² − ‖c‖².
    design = np.column_stack([2 * points, np.ones(RAY_COUNT)])
    squared_norms = np.vecdot(points, points)
    rng = np.random.default_rng(0)
    offsets = np.arange(3) * RAY_COUNT // 3 + rng.integers(RAY_COUNT // 5, size=(RANSAC_TRIALS, 3))
    triples = (offsets + rng.integers(RAY_COUNT, size=(RANSAC_TRIALS, 1))) % RAY_COUNT
    hypotheses = (np.linalg.pinv(design[triples]) @ squared_norms[triples, None])[..., 0]
    distances = np.abs(hypotheses @ design.T - squared_norms) / (2 * initial.radius)
    is_inlier = (distances < max(INLIER_TOLERANCE * initial.radius, 0.7)) & gradients.any(1)
    inliers = is_inlier[is_inlier.sum(1).argmax()]
    if inliers.sum() < 3:
        return initial, 0.0
    x, y, constant = np.linalg.lstsq(design[inliers], squared_norms[inliers])[0]
    circle = Circle(initial.x + x, initial.y + y, np.sqrt(constant + x * x + y * y))
    return circle, float(inliers.mean())

"""Find the axis order and the flips by which a guide volume matches a stack of images."""

from collections.abc import Mapping
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array

THUMBNAIL_SIDE = 128  # pixels
MIN_SIMILARITY = 0.15  # of a guide that shows the same scene
MIN_RELATIVE_MARGIN = 0.04  # by which an orientation must beat another one
CHANCE_MARGIN = 3  # the same, in units of 1 / √pixels, by which noise changes a similarity
AXIS_NAMES = ("slices", "rows", "columns")


class Orientation(NamedTuple):
    """Axis i of the stack (slices, h, w) is axis `axes[i]` of a volume, reversed if `flips[i]`."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def apply(self, values: Array) -> Array:
        """Return a view of `values` (frames, slices, h, w, bands) in the stack's orientation."""
        return np.flip(values.transpose(0, *np.add(self.axes, 1), 4), self._list_flipped_axes())

    def invert(self, values: Array) -> Array:
        flipped = np.flip(values, self._list_flipped_axes())
        return flipped.transpose(0, *np.argsort(self.axes) + 1, 4)

    def describe_change(self, previous: Orientation) -> str:
        names = " and ".join(AXIS_NAMES[axis - 1] for axis in self._list_flipped_axes())
        changes = ["transposed"] * (self.axes != previous.axes)
        return " and ".join(changes + [f"flipped along its {names}"] * bool(names))

    def _list_flipped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, is_flipped in enumerate(self.flips, 1) if is_flipped)


class OrientationMatch(NamedTuple):
    orientation: Orientation
    is_similar: bool  # the guide has the images' edges in this orientation
    is_unique: bool  # and in no other


def list_orientations(
    shape: tuple[int, ...], target_shape: tuple[int, ...], preferred: Orientation
) -> list[Orientation]:
    """List the orientations that turn `shape` into `target_shape`, with `preferred` first."""
    flip_choices = [(False, True) if length > 1 else (False,) for length in target_shape]
    orientations = [
        Orientation(axes, flips)
        for axes in permutations(range(3))
        if tuple(shape[axis] for axis in axes) == target_shape
        for flips in product(*flip_choices)
    ]
    return sorted(
        orientations, key=lambda other: (other.axes != preferred.axes, other != preferred)
    )


def compute_affine_orientation(affine: Array, target_affine: Array) -> Orientation:
    """Return the orientation that two maps from (row, column, slice, 1) to space imply."""
    if not np.isfinite([affine, target_affine]).all():
        return Orientation()
    steps = (np.linalg.pinv(affine[:3, :3]) @ target_affine[:3, :3])[np.ix_([2, 0, 1], [2, 0, 1])]
    axes = np.abs(steps).argmax(0)
    return Orientation(tuple(axes.tolist()), tuple((steps[axes, range(3)] < 0).tolist()))


def match_guide_orientation(
    guide: Array, previews: Mapping[int, Array], candidates: list[Orientation]
) -> OrientationMatch:
    """Compare `guide` (1, slices, h, w, bands) with preview images of some slices, by their edges.

    The first candidate is kept unless another one is clearly better.
    """
    target_edges = np.array([_compute_edge_tensor(image) for image in previews.values()])

    def compute_similarity(orientation: Orientation) -> float:
        slices = orientation.apply(guide)[0]
        edges = np.array([_compute_edge_tensor(slices[i % len(slices)]) for i in previews])
        norms = np.linalg.norm(edges) * np.linalg.norm(target_edges)
        return float(np.vdot(edges, target_edges).real / (norms or 1))

    similarities = np.array([*map(compute_similarity, candidates)])
    margin = max(MIN_RELATIVE_MARGIN * similarities.max(), CHANCE_MARGIN / target_edges.size**0.5)
    is_close = similarities >= similarities.max() - margin
    if similarities.max() < MIN_SIMILARITY:
        return OrientationMatch(candidates[0], False, False)
    best = 0 if is_close[0] else int(similarities.argmax())
    return OrientationMatch(candidates[best], True, bool(is_close.sum() == 1))


def compute_thumbnail_gradient(image: Array, shape: tuple[int, ...], max_side: int) -> Array:
    """Return ∂x + i ∂y of the mean band, resized to `shape` with sides of at most `max_side`."""
    values = np.ma.atleast_3d(np.abs(image) if np.iscomplexobj(image) else image)
    gray = np.ma.masked_invalid(values).mean(2, dtype=float)
    gray = np.ascontiguousarray((gray - gray.mean()).filled(0))
    size = min(shape[1], max_side), min(shape[0], max_side)
    thumbnail = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    return cv2.Sobel(thumbnail, -1, 1, 0) + 1j * cv2.Sobel(thumbnail, -1, 0, 1)


def _compute_edge_tensor(image: Array) -> Array:
    """Return gradients with a doubled angle, which ignores the sign of an edge's contrast.

    Their magnitude saturates, so that inner detail counts as much as a symmetric outline.
    """
    gradient = compute_thumbnail_gradient(image, image.shape, THUMBNAIL_SIDE)
    energy = np.abs(gradient) ** 2
    tensor = gradient**2 / (energy + (energy.mean() or 1))
    return tensor - tensor.mean()

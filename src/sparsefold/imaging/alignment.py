"""Reorient a guide whose Exif orientation differs from that of its target."""

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.georeferencing import reorient_image
from sparsefold.imaging.orientation import compute_thumbnail_gradient

THUMBNAIL_SIDE = 64  # pixels; enough to compare two orientations
MIN_CORRELATION_MARGIN = 0.1  # by which the stored orientation must beat the tagged one


def match_orientation(
    guide: Array, guide_orientation: int, target: Array, target_orientation: int
) -> Array:
    """Return `guide` in the Exif orientation in which `target` is stored.

    File converters often drop the tag without rotating the pixels. So the guide is left unchanged
    if its aspect ratio or its edges clearly match the target better that way.
    """
    if guide_orientation == target_orientation:
        return guide
    reoriented = reorient_image(guide, guide_orientation, target_orientation)
    if reoriented.shape != guide.shape:
        aspect = np.log(target.shape[0] / target.shape[1])
        return min(reoriented, guide, key=lambda g: abs(np.log(g.shape[0] / g.shape[1]) - aspect))
    target_edges, reoriented_edges, stored_edges = (
        _compute_edge_map(image, target.shape) for image in (target, reoriented, guide)
    )
    threshold = max(float(target_edges @ reoriented_edges), 0) + MIN_CORRELATION_MARGIN
    return guide if target_edges @ stored_edges > threshold else reoriented


def _compute_edge_map(image: Array, shape: tuple[int, ...]) -> Array:
    """Return the flat gradient magnitude of a thumbnail, with zero mean and unit norm."""
    magnitude = np.abs(compute_thumbnail_gradient(image, shape, THUMBNAIL_SIDE)).ravel()
    magnitude -= magnitude.mean()
    return magnitude / (np.linalg.norm(magnitude) + 1e-30)

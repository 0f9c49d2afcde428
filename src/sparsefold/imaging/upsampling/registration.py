"""Estimate the translation between the guide and the small image.

Edges are compared by orientation correlation of (∂x + i ∂y)², which is invariant to contrast
inversion (Fitch et al. 2002). A block bootstrap gives the uncertainty.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.tiling import build_tiles
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.filters import (
    GUIDE_BLUR,
    erode_mask,
    find_parabola_peak,
    resample_image,
)
from sparsefold.imaging.upsampling.patch import Patch

MAX_SHIFT = 6  # large pixels, beyond any sampling phase
BOOTSTRAP_BLOCKS = 24  # into which all patches together are split
BOOTSTRAP_SAMPLES = 64  # random reweightings of those blocks
MIN_BLOCK_SIDE = 4  # small pixels
# On training pairs, the error is twice the bootstrap's, plus a part that grows with the factor.
STD_MULTIPLIER = 2
STD_PER_FACTOR = 0.06  # large pixels
MIN_STD = 0.1  # large pixels
SAMPLES_PER_SMALL_PIXEL = 2.5  # along each axis; the correlation needs no finer grid


class Offset(NamedTuple):
    """What the small image shows at p, the guide shows at p + `mean`, as (row, column)."""

    mean: Array
    std: Array  # infinite if the images have no common edges
    score: float  # the correlation at the best offset


UNKNOWN_OFFSET = Offset(np.zeros(2), np.full(2, np.inf), 0.0)


def estimate_offset(patches: Sequence[Patch]) -> Offset:
    factor, block_count = max(patches[0].factors), BOOTSTRAP_BLOCKS / len(patches)
    stride = max(round(factor / SAMPLES_PER_SMALL_PIXEL), 1)
    radius = int(np.ceil((MAX_SHIFT + factor / 2) / stride))
    scores = np.array(
        [s for p in patches for s in _correlate_blocks(p, stride, radius, block_count)]
    )
    if len(scores) < 4 or not scores.any():
        return UNKNOWN_OFFSET
    weights = np.random.default_rng(0).poisson(1, (BOOTSTRAP_SAMPLES, len(scores)))
    bootstrap_peaks = _find_peaks(np.tensordot(weights.astype(np.float32), scores, 1))
    peak = _find_peaks(scores.mean(0)[None])[0]
    if np.abs(peak - radius).max() > radius - 1:  # a maximum on the border is not a peak
        return UNKNOWN_OFFSET
    std = np.sqrt(np.mean(np.square(bootstrap_peaks - peak), 0))
    std = np.hypot(STD_MULTIPLIER * stride * std, np.hypot(STD_PER_FACTOR * factor, MIN_STD))
    return Offset(stride * (peak - radius), std, float(scores.mean(0).max()))


def _correlate_blocks(
    patch: Patch, stride: int, radius: int, block_count: float
) -> Iterator[Array]:
    """Yield each block's correlation at every offset within `radius` strides."""
    factor = max(patch.factors) / stride
    guide = cv2.GaussianBlur(patch.guide, (0, 0), GUIDE_BLUR * factor * stride)[::stride, ::stride]
    origin = -np.divide([patch.rows[0], patch.columns[0]], patch.factors)

    def enlarge_image(image: Array, interpolation: int) -> Array:
        step = np.divide(stride, patch.factors)
        return resample_image(image, guide.shape, origin, step, interpolation)

    is_valid = erode_mask(patch.valid_mask[..., :4].max(2))
    small = cv2.GaussianBlur(
        enlarge_image(patch.small[..., :4], cv2.INTER_LANCZOS4), (0, 0), 0.2 * factor
    )
    small_field = _compute_orientations(small, factor)
    small_field = small_field * enlarge_image(is_valid, cv2.INTER_NEAREST)[..., None]
    guide_field = np.pad(_compute_orientations(guide, factor), [(radius, radius)] * 2 + [(0, 0)])
    side = max(np.sqrt(is_valid.size * factor**2 / block_count), MIN_BLOCK_SIDE * factor)
    row_edges, column_edges = (
        np.linspace(0, n, max(round(n / side), 1) + 1, dtype=int).tolist() for n in small.shape[:2]
    )
    for tile in build_tiles(row_edges, column_edges, halo=0):
        block = small_field[tile.inner]
        search_area = guide_field[*(slice(s.start, s.stop + 2 * radius) for s in tile.inner)]
        yield cv2.matchTemplate(search_area, block, cv2.TM_CCORR) / block.size


def _compute_orientations(image: Array, factor: float) -> Array:
    """Return (∂x + i ∂y)² as (h, w, 2), divided by the local energy and with zero local mean."""
    dx, dy = (np.atleast_3d(cv2.Scharr(image, -1, order, 1 - order)) for order in (1, 0))
    xx, yy, xy = (np.einsum("hwc,hwc->hw", a, b) for a, b in ((dx, dx), (dy, dy), (dx, dy)))
    window = (2 * round(2 * factor) + 1,) * 2
    energy = cv2.blur(xx + yy, window)
    normalizer = energy + (xx + yy) / 4 + 0.2 * energy.mean() + 1e-20
    field = np.dstack([xx - yy, 2 * xy]) / normalizer[..., None]
    return field - cv2.blur(field, window)


def _find_peaks(scores: Array) -> Array:
    """Return the sub-pixel maximisers (N, 2) of square score maps (N, side, side)."""
    count, side = scores.shape[:2]
    best = np.column_stack(np.divmod(scores.reshape(count, -1).argmax(1), side)).clip(1, side - 2)
    indices, peaks = np.arange(count), best.astype(float)
    for axis, step in enumerate(np.eye(2, dtype=int)):
        before, center, after = (scores[indices, *(best + k * step).T] for k in (-1, 0, 1))
        peaks[:, axis] += find_parabola_peak(before, center, after)
    return peaks

"""Detect an image cube that is (bands, height, width) instead of (height, width, bands)."""

import math

import numpy as np

from sparsefold.common.validation import Array, require

MAX_COLOR_BANDS = 4  # a last axis of up to this length always holds bands
MAX_MULTISPECTRAL_BANDS = 16  # a first axis of up to this length is more likely bands than rows
MAX_HYPERSPECTRAL_BANDS = 512  # a longer first axis is more likely rows than bands
MAX_ASPECT_RATIO = 3  # a more elongated image is unusual
MAX_MULTISPECTRAL_ASPECT_RATIO = 2  # the same limit, if the first axis may be such bands
SAMPLE_SIDE = 32  # values along each axis that are compared
MIN_SAMPLE_SIDE = 8  # rows or columns; fewer are correlated by proximity or by chance
MIN_SIMILARITY_RATIO = 3  # of the similarity along the band axis to that along the other axis
MIN_SIMILARITY_MARGIN = 0.02  # by which the former must exceed that multiple
CHANCE_MULTIPLE = 10  # of 1 / n, the mean squared correlation of n independent values


def require_bands_last(
    shape: tuple[int, ...], name: str, alternative: str = "", values: object = None
) -> None:
    """Raise InputError if an image of `shape` is more plausible as (bands, height, width).

    Its `values` decide if they are a NumPy array with a distinct band axis; a lazy array is not
    read. `alternative` is a second remedy for the message.
    """
    if len(shape) != 3 or shape[2] <= MAX_COLOR_BANDS:
        return
    band_axis = _detect_band_axis(values) if isinstance(values, np.ndarray) else None
    require(
        not (_has_bands_first_shape(*shape) if band_axis is None else band_axis == 0),
        f"{name} has shape {shape}, which looks like (bands, height, width); put the bands last"
        f" with np.moveaxis(array, 0, -1){alternative}",
    )


def _has_bands_first_shape(first: int, middle: int, last: int) -> bool:
    """Return whether the first two axes are an implausible image, and the last two a better one."""
    if first <= MAX_COLOR_BANDS and middle > MAX_ASPECT_RATIO * first:
        return True
    first_aspect, last_aspect = (max(length / middle, middle / length) for length in (first, last))
    limit = MAX_MULTISPECTRAL_ASPECT_RATIO if first <= MAX_MULTISPECTRAL_BANDS else MAX_ASPECT_RATIO
    is_unusual = first <= MAX_COLOR_BANDS or first_aspect > limit or middle == last
    return is_unusual and last_aspect < first_aspect and first <= MAX_HYPERSPECTRAL_BANDS


def _detect_band_axis(cube: Array) -> int | None:
    """Return 0 or 2, or None if neither axis is clearly the band axis.

    Distant bands have their edges at the same pixels. Distant rows or columns do not.
    """
    sample = cube[*(slice(None, None, math.ceil(length / SAMPLE_SIDE)) for length in cube.shape)]
    sample = np.ma.filled(np.ma.masked_invalid(sample.real).astype(float), np.nan)
    # The middle axis is spatial in both layouts. Signs are insensitive to units and outliers.
    edges = np.nan_to_num(np.sign(np.diff(sample, axis=1)))
    similarities = {axis: _compute_slice_similarity(np.moveaxis(edges, axis, 0)) for axis in (0, 2)}
    for axis, other in ((0, 2), (2, 0)):
        threshold = MIN_SIMILARITY_RATIO * similarities[other] + MIN_SIMILARITY_MARGIN
        if similarities[axis] > threshold and min(np.delete(cube.shape, axis)) >= MIN_SAMPLE_SIDE:
            return axis
    return None


def _compute_slice_similarity(slices: Array) -> float:
    """Return the mean squared correlation, above chance, of slices half an axis length apart."""
    rows = slices.reshape(len(slices), -1)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1)
    correlations = np.vecdot(rows, np.roll(rows, len(rows) // 2, 0))
    return max(float(np.mean(correlations**2)) - CHANCE_MULTIPLE / max(rows.shape[1], 1), 0)

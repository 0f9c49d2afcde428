"""Interpolate the pixels that no measurement depends on, as the start of the network."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sparsefold.common.missing_pixels import fill_missing_pixels
from sparsefold.common.validation import Array
from sparsefold.imaging.reconstruction.imaging_operator import OperatorStep

MAX_FILL_DISTANCE = 10  # pixels from an observed one, within which the network fills a hole
CORRELATION_LENGTH = 40  # pixels, beyond which observed and missing values are uncorrelated
MIN_COVERAGE = 1e-3  # of AᴴA·1 at an observed pixel, relative to its maximum


class GapEstimate(NamedTuple):
    start: Array  # a smooth interpolation of the observed pixels
    variance: Array  # to add to the network's, beyond MAX_FILL_DISTANCE


def estimate_gaps(step: OperatorStep) -> GapEstimate | None:
    """Return the interpolation, or None if every pixel is observed."""
    operator = step.operator
    coverage, values = (
        operator.to_planes(operator.operator.adjoint(y)) for y in (operator.flat_response, step.y)
    )
    threshold = MIN_COVERAGE * np.abs(coverage).max()
    is_missing = np.abs(coverage) <= threshold
    # Under random patterns the coverage has both signs, and its zeros are no gaps.
    is_local = operator.measures_mean and coverage.real.min() >= -threshold
    if operator.support is not None or not is_local or not is_missing.any():
        return None
    values /= np.where(is_missing, 1, coverage)
    gaps = GapEstimate(np.zeros_like(values), np.zeros(values.shape, np.float32))
    for index in np.ndindex(values.shape[:2]):
        missing = is_missing[index]
        if missing.all():
            continue
        nearest = fill_missing_pixels(values[index], missing)
        gaps.start[index] = ndimage.gaussian_filter(nearest, 0.5 / math.sqrt(1 - missing.mean()))
        distance = ndimage.distance_transform_edt(missing) - MAX_FILL_DISTANCE
        if distance.max() > 0:
            change = ndimage.gaussian_filter(nearest, MAX_FILL_DISTANCE) - gaps.start[index]
            gaps.start[index] += (distance / MAX_FILL_DISTANCE).clip(0, 1) * change
            fraction = (distance / CORRELATION_LENGTH).clip(0, 1)
            gaps.variance[index] = fraction * values[index][~missing].var()
    return gaps

"""Detect images that were not taken under their stated light.

Gloss alone can cause a large misfit to Lambert's law, so two more conditions are required: the
light's direction changes greatly when it is fitted freely, and the image differs from those of the
adjacent lights.
"""

from typing import Literal, NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.photometric import lambert
from sparsefold.photometric.lights import compute_angle, has_full_rank

STRENGTH_STEPS = 5  # Gauss-Newton steps with fixed directions
FREE_DIRECTION_STEPS = 20  # Gauss-Newton steps with free directions
FREE_DIRECTION_STD = np.radians(60)  # prior standard deviation of a free direction
LARGE_MISFIT = 0.04  # a smaller misfit is never suspect
MATTE_MISFIT = 0.02  # an object with a smaller median misfit is matte
SUSPECT_RATIO = 4  # multiple of the median misfit that makes an image suspect
CERTAIN_RATIO = 15  # multiple that, on a matte object, excludes it without other evidence
LARGE_ROTATION = 15  # degrees
NEIGHBOR_COUNT = 2  # adjacent lights with which an image is compared
DISSIMILARITY_RATIO = 1.3  # distance to the adjacent lights' images over that to the nearest images
# Pairs of (misfit reduction factor, median rotation in degrees). The lights are rejected if a free
# fit exceeds both values of a pair.
REJECTION_THRESHOLDS = ((3.0, 5), (1.7, LARGE_ROTATION))
MAX_EXCLUDED_FRACTION = 0.25  # of the images; a small remainder would fit any lights

type ValidationStatus = Literal["good", "poor", "wrong"]


class LightValidation(NamedTuple):
    validation_status: ValidationStatus  # of the stated lights as a whole
    used: Array  # (q,)
    misfits: Array


def validate_lights(observed: Array, clipped: Array, directions: Array) -> LightValidation:
    """Exclude mismatched images of `observed` (q, pixels) until the others fit their lights."""
    light_count = len(directions)
    used, misfits = np.ones(light_count, bool), np.empty(light_count)
    is_dissimilar = _find_dissimilar_images(observed, directions)
    while True:
        usable = lambert.find_usable_observations(observed[used], clipped[used])
        fit = lambert.fit_unknown_strengths(
            observed[used], usable, directions[used], STRENGTH_STEPS
        )
        misfits[used], median = fit.misfits, np.median(fit.misfits)
        is_matte = median < MATTE_MISFIT
        is_outlier = (fit.misfits > max(CERTAIN_RATIO * median, LARGE_MISFIT)) & is_matte
        is_suspect = (fit.misfits > max(SUSPECT_RATIO * median, LARGE_MISFIT)) & is_dissimilar[used]
        if fit.misfit < LARGE_MISFIT and not (is_suspect | is_outlier).any():
            return LightValidation("good", used, misfits)

        free_fit = lambert.fit_lights(
            fit, lambert.LOG_STRENGTH_PRIOR_STD, FREE_DIRECTION_STD, FREE_DIRECTION_STEPS
        )
        rotations, remaining = compute_angle(free_fit.directions, fit.directions), used.copy()
        remaining[used] = ~(is_outlier | (is_suspect & (rotations > LARGE_ROTATION)))
        if (remaining == used).all() or not has_full_rank(directions[remaining]):
            break
        if light_count - remaining.sum() > max(MAX_EXCLUDED_FRACTION * light_count, 1):
            return LightValidation("wrong" if is_dissimilar.mean() > 0.5 else "poor", used, misfits)
        used = remaining

    gain = fit.misfit / free_fit.misfit if fit.misfit > LARGE_MISFIT else 1
    is_rejected = any(
        gain > min_gain and np.median(rotations) > min_rotation
        for min_gain, min_rotation in REJECTION_THRESHOLDS
    )
    statuses: tuple[ValidationStatus, ...] = ("good", "poor", "wrong")
    return LightValidation(
        statuses[int(is_rejected) + int(is_dissimilar.mean() > 0.5)], used, misfits
    )


def _find_dissimilar_images(observed: Array, directions: Array) -> Array:
    """Flag images that differ from those of adjacent lights, which are similar on any material."""
    patterns = np.sqrt(observed / lambert.compute_level(observed))
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True) + 1e-30
    distances = np.sqrt((2 - 2 * patterns @ patterns.T).clip(min=0)) + lambert.MISFIT_FLOOR
    cosines = directions @ directions.T
    np.fill_diagonal(distances, np.inf)
    np.fill_diagonal(cosines, -np.inf)
    neighbor_distances = np.take_along_axis(distances, np.argsort(-cosines)[:, :NEIGHBOR_COUNT], 1)
    nearest_distances = np.sort(distances)[:, :NEIGHBOR_COUNT]
    return neighbor_distances.mean(1) > DISSIMILARITY_RATIO * nearest_distances.mean(1)

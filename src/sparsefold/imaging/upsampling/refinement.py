"""Refine an offset to a tenth of a pixel, where the target is nearly linear in the guide.

It maximises Σ −log(1 − ρ²) over blocks, where ρ correlates the curvatures of the small image
and of the downsampled guide. Each block has a separate gain, so the contrast may invert.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.filters import (
    GUIDE_BLUR,
    compute_curvature,
    erode_mask,
    find_parabola_peak,
    resample_image,
)
from sparsefold.imaging.upsampling.patch import Patch
from sparsefold.imaging.upsampling.registration import Offset

BLOCK_SIDE = 6  # small pixels
SEARCH_STEPS = (0.25, 0.125, 0.06)  # small pixels
MIN_SCORE = 0.5  # per block; a weaker correlation locates the guide no better than its edges do
STD_PER_FACTOR = 0.025  # of the refined offset, in large pixels
ENERGY_FLOOR = 2**-8 * 1e-30  # avoids 0 / 0 in flat blocks


def refine_offset(offset: Offset, patches: Sequence[Patch], band_weights: Array) -> Offset:
    """`patches` are already translated by `offset`. `band_weights` mix their guide to one band."""
    scorers = [_build_scorer(patch, band_weights) for patch in patches]
    factors, correction = np.array(patches[0].factors), np.zeros(2)

    def compute_score(translation: Array) -> float:
        return float(np.mean([scorer(translation) for scorer in scorers]))

    if (best_score := compute_score(correction)) < MIN_SCORE / 2:
        return offset
    for step in SEARCH_STEPS:
        for direction in np.diag(step * factors):
            before, after = (compute_score(correction + sign * direction) for sign in (-1, 1))
            trial = correction + direction * find_parabola_peak(before, best_score, after)
            if (score := compute_score(trial)) > best_score:
                correction, best_score = trial, score
    if best_score < MIN_SCORE:
        return offset
    return Offset(offset.mean + correction, STD_PER_FACTOR * factors, offset.score)


def _build_scorer(patch: Patch, band_weights: Array) -> Callable[[Array], float]:
    shape, origin = patch.small.shape[:2], np.array([patch.rows[0], patch.columns[0]])
    block_counts = max(shape[1] // BLOCK_SIDE, 1), max(shape[0] // BLOCK_SIDE, 1)
    row_sigma, column_sigma = (GUIDE_BLUR * factor for factor in patch.factors)
    guide = cv2.GaussianBlur(patch.guide @ band_weights, (0, 0), column_sigma, None, row_sigma)
    is_valid = erode_mask(patch.valid_mask[..., 0])[..., None]
    target = is_valid * compute_curvature(patch.small)

    def average_blocks(image: Array) -> Array:
        return cv2.resize(image, block_counts, interpolation=cv2.INTER_AREA)

    target_energy = average_blocks(target * target)

    def compute_score(translation: Array) -> float:
        samples = resample_image(guide, shape, origin + translation, patch.factors, cv2.INTER_CUBIC)
        regressor = is_valid * compute_curvature(samples[..., None])
        energies = average_blocks(regressor * regressor) * target_energy
        explained = average_blocks(regressor * target) ** 2 / (energies + ENERGY_FLOOR)
        return float(-np.log(1.01 - explained).mean())

    return compute_score

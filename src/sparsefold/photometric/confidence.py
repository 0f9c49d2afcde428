"""Convert a solver's expected angular error to a confidence in (0, 1]."""

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.photometric.lights import normalize_vectors

HALF_CONFIDENCE_ERROR = np.radians(10)  # the expected error at which confidence is 0.5
# Lower bounds on the expected error with 0, 1, 2 and 3 usable observations.
MIN_ERRORS = np.radians([40, 25, 10, 2])
ROUGHNESS_GAIN = 1.5  # compensates for the central pixel's error in the mean of 3×3 normals


def compute_confidence(
    error: Array, normals: Array, usable_counts: Array, solved_mask: Array
) -> Array:
    """Return 10° / (10° + expected error) for the pixels of `solved_mask` (h, w).

    Three or fewer usable observations leave no residual, even if they are noise. For those pixels,
    the expected error is at least the deviation from the neighbouring normals.
    """
    no_redundancy = usable_counts < len(MIN_ERRORS)
    if no_redundancy.any():
        normal_map = np.zeros((*solved_mask.shape, 3), np.float32)
        normal_map[solved_mask] = normals
        local_mean = normalize_vectors(cv2.blur(normal_map, (3, 3))[solved_mask][no_redundancy])
        roughness = ROUGHNESS_GAIN * np.linalg.norm(normals[no_redundancy] - local_mean, axis=1)
        error = error.copy()
        error[no_redundancy] = np.max(
            [error[no_redundancy], roughness, MIN_ERRORS[usable_counts[no_redundancy]]], 0
        )
    return HALF_CONFIDENCE_ERROR / (HALF_CONFIDENCE_ERROR + error)

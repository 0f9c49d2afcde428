"""How side information changes a thresholding step: lower thresholds, and a shifted center."""

import numpy as np

from sparsefold.common.validation import Array

MASK_SUPPORT_RATIO = 0.5  # at most this many entries for each measurement count as large
MASK_MEDIAN_RATIO = 3.0  # and only those this far above the median magnitude
THRESHOLD_REDUCTION = 0.6  # the fraction of the threshold that is removed at large entries
GAIN_WINDOW = 5  # coefficients along each axis, over which a local gain is fitted
GAIN_RIDGE = 0.1  # of that fit, in squared cutoffs


def compute_cutoff(magnitudes: Array, m: int) -> float:
    """Return the magnitude above which an entry of the side information counts as large."""
    quantiles = 0.5, 1 - MASK_SUPPORT_RATIO * min(m / magnitudes.size, 1)
    median, upper = np.quantile(magnitudes, quantiles)
    return float(max(upper, MASK_MEDIAN_RATIO * median, 1e-4 * magnitudes.max()))


def compute_mask(magnitudes: Array, cutoff: float) -> Array:
    """Return a soft mask that is ½ at `cutoff`, and near 1 above it."""
    ratios = np.square(np.square(magnitudes / cutoff))
    return ratios / (1 + ratios)


def fit_global_center(u: Array, side: Array) -> Array:
    """Return the multiple of `side` that is nearest to `u`."""
    return side * (np.vdot(side, u) / np.vdot(side, side).real)


def fit_local_center(u: Array, side: Array, shape: tuple[int, ...], cutoff: float) -> Array:
    """Return `side` times a gain that is fitted to `u` in a window around each coefficient.

    The gain may vary in sign and phase, as it does between two contrasts of one image.
    """
    from scipy.ndimage import uniform_filter

    products, energies = (
        uniform_filter((v * side.conj()).reshape(shape), GAIN_WINDOW).reshape(u.shape)
        for v in (u, side)
    )
    return side * products / (np.abs(energies) + GAIN_RIDGE * cutoff**2)

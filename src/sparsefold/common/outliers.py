"""Detect isolated extreme pixel values, such as an untagged nodata value or a hot pixel.

One such value would set the scale of every global statistic. A value is an outlier
if a wide gap separates it from the rest, so heavy tails, which have no gap, are not affected.
"""

import numpy as np

from sparsefold.common.validation import Array

# Gaps are multiples of the range of the remaining values.
MIN_ISOLATED_GAP = 3.0  # for a few pixels; 65535 among reflectances of up to 16,000 exceeds it
MIN_SENTINEL_GAP = 1000.0  # for any number of pixels, if they also have the next magnitude
MIN_SENTINEL_MAGNITUDE = 1e9  # untagged nodata values, such as the float32 and int32 limits
MAX_ISOLATED_LINES = 8  # rows plus columns that hold outliers: 4 single pixels, or a 4×4 block
MIN_LINES = 8  # rows plus columns; a smaller image has no typical range


def compute_line_extremes(image: Array) -> tuple[Array, Array]:
    """Return the minima and the maxima (rows + columns, bands) of `image`, ignoring NaN."""
    # NumPy reduces one band at a time many times faster than along a middle axis.
    bands = np.moveaxis(np.atleast_3d(image), 2, 0)
    minima, maxima = (
        np.column_stack([np.append(ufunc.reduce(b, 1), ufunc.reduce(b, 0)) for b in bands])
        for ufunc in (np.fmin, np.fmax)
    )
    return minima, maxima


def find_valid_range(minima: Array, maxima: Array, isolated: bool = True) -> Array:
    """Return the limits (2, bands) outside which values are outliers; ±inf if there are none.

    The arguments are those of `compute_line_extremes`. Unless `isolated` is set, only sentinel
    values count.
    """
    limits = np.tile([[-np.inf], [np.inf]], minima.shape[1])
    for band, (lows, highs) in enumerate(zip(minima.T, maxima.T, strict=True)):
        # Both rows ascend towards the extreme: the negated minima, and the maxima.
        tails = np.sort(np.stack([-lows.astype(float), highs])[:, ~np.isnan(lows)])
        line_count = tails.shape[1]
        if line_count < MIN_LINES:
            continue
        tests = [(line_count // 2, MIN_SENTINEL_GAP, MIN_SENTINEL_MAGNITUDE)]
        if isolated:
            tests.append((min(MAX_ISOLATED_LINES, line_count // 4), MIN_ISOLATED_GAP, 0))
        for count, min_ratio, min_magnitude in tests:
            span = tails[:, -count - 1].sum()
            if span <= 0 and not min_magnitude:  # an object on a flat background
                continue
            for side, sign in enumerate((-1, 1)):
                tail = tails[side, -count - 1 :]
                is_gap = np.diff(tail) > min_ratio * (span + tail[:-1] - tail[0])
                for index in np.flatnonzero(is_gap & (abs(tail[1:]) >= min_magnitude))[:1]:
                    midpoint = tail[index : index + 2].mean()
                    limits[side, band] = sign * min(midpoint, sign * limits[side, band])
    return limits


def find_outliers(image: Array, isolated: bool = True) -> Array | None:
    """Return flags of the shape of `image`, (h, w) or (h, w, bands); None if it has no outlier."""
    limits = find_valid_range(*compute_line_extremes(image), isolated)
    return None if np.isinf(limits).all() else (image < limits[0]) | (image > limits[1])

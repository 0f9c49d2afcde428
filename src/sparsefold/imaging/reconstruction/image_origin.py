"""Refuse k-space whose image would come out with its four quadrants exchanged."""

import numpy as np

from sparsefold.common.validation import Array, require
from sparsefold.operators.transforms import Fourier

BAND_FRACTION = 1 / 16  # half the width of the bands at the image's border and centre
MAX_EMPTY_ENERGY = 0.25  # of the mean; aliasing leaves this much in a band without any object
MIN_SEAM_RATIO = 4  # of the squared steps across the centre and across the border


def require_unwrapped_image(operator: Fourier, rows: Array) -> None:
    """Raise InputError if, on both axes, the image of the strongest row is shifted by half."""
    if len(operator.signal_shape) != 2 or not rows.any():
        return
    row = rows[np.abs(rows).max(1).argmax()]
    image = np.abs(operator.adjoint(row[None] / np.abs(row).max())).reshape(operator.signal_shape)
    remedy = (
        "apply numpy.fft.ifftshift to the k-space and to mask, and pass centered=False"
        if operator.centered
        else "apply numpy.fft.fftshift to the k-space and to mask, and pass centered=True"
    )
    require(
        not (_is_wrapped(image) and _is_wrapped(image.T)),
        f"y is the spectrum of an image whose centre lies at its corners for {operator}; {remedy}",
    )


def _is_wrapped(lines: Array) -> bool:
    """Return whether an object spans the border and leaves the middle empty, or a seam is there."""
    center, half_width = len(lines) // 2, max(round(BAND_FRACTION * len(lines)), 1)
    profile, offsets = np.square(lines).mean(1), np.arange(-half_width, half_width)
    border, middle = (profile[origin + offsets].mean() / profile.mean() for origin in (0, center))
    steps = np.square(lines - np.roll(lines, 1, 0)).mean(1)
    seam = steps[center : center + 2].max()
    has_seam = seam == steps.max() and seam > MIN_SEAM_RATIO * max(steps[0], np.median(steps))
    return bool(has_seam or (middle < MAX_EMPTY_ENERGY and border > 1))

"""Split the offset between the two images into a sampling phase and a shift of the guide.

The split determines where the result lies. x[::4] samples each cell's first pixel, so the result
belongs on the guide's pixels. A guide from a second camera is instead shifted to the small image.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.filters import map_bands
from sparsefold.imaging.upsampling.kernels import PHASE_NAMES, PhaseName, list_phases
from sparsefold.imaging.upsampling.registration import Offset

# The prior of the guide's shift is a mixture of three centred Gaussians. Most registered real
# pairs are still half a pixel apart.
SHIFT_WEIGHTS = np.array([[0.4], [0.45], [0.15]])
SHIFT_STDS = np.array([[0.0], [0.7], [2.5]])  # large pixels
# Errors are scored relative to interpolation's, whose square is far larger for x[::4]. So that
# phase gets a lower weight: the first value if the offset is far from it, and else the second.
FIRST_PIXEL_WEIGHTS = (0.03, 0.45)
MIN_AVERAGED_STD = 0.35  # large pixels; a less certain phase is averaged over its candidates


class Alignment(NamedTuple):
    """Vectors are (row, column), in large pixels."""

    phase: Array  # of the samples, from the centres of their cells
    shift: Array  # of the guide
    phase_errors: Array = np.zeros((1, 2))  # each candidate phase minus `phase`
    probabilities: Array = np.ones(1)  # of the candidates

    def average_over_phases(self, image: Array) -> Array:
        """Return the posterior mean of `image` (h, w, bands), which softens uncertain edges."""
        if self.probabilities @ np.square(self.phase_errors).mean(1) < MIN_AVERAGED_STD**2:
            return image
        radius = np.ceil(np.abs(self.phase_errors).max())
        distances = np.abs(np.arange(-radius, radius + 1) + self.phase_errors[..., None])
        taps = (1 - distances).clip(min=0)
        kernel = np.einsum("r,ri,rj->ij", self.probabilities, taps[:, 0], taps[:, 1])
        return map_bands(
            lambda band: cv2.filter2D(band, -1, kernel, borderType=cv2.BORDER_REPLICATE), image
        )


class PhaseModel:
    """Compares a measured `offset` with the candidate phases of `list_phases`."""

    def __init__(self, offset: Offset, factors: tuple[float, float]) -> None:
        (row_phases, self._priors), (column_phases, _) = map(list_phases, factors)
        self._std, self._candidates = offset.std, np.column_stack([row_phases, column_phases])
        self._residuals = offset.mean - self._candidates
        self._distances = np.linalg.norm(self._residuals, axis=1)
        self._is_near = self._distances < self._distances[0] / 2  # much nearer than the centre

    def classify_phase(self) -> PhaseName:
        """Return the phase that the offset alone clearly indicates, or else the centre."""
        nearest = int(self._distances.argmin())
        is_precise = np.linalg.norm(self._std) < np.linalg.norm(self._candidates[nearest]) / 2
        return PHASE_NAMES[nearest] if is_precise and self._is_near[nearest] else "center"

    def infer_alignment(self, kernel_probabilities: Array) -> Alignment:
        """Return the posterior means of phase and shift. The phase prior depends on the kernel."""
        if not np.isfinite(self._std).all():
            return Alignment(np.zeros(2), np.zeros(2))
        weights = [1, FIRST_PIXEL_WEIGHTS[int(self._is_near[1])], 1, 1]
        prior = kernel_probabilities @ self._priors * weights
        # Where edges disagree along one axis, the pair is badly registered along both.
        variances = self._std.max() ** 2 + SHIFT_STDS**2
        likelihood = np.exp(-np.square(self._residuals).sum(1) / (2 * variances)) / variances
        posterior = SHIFT_WEIGHTS * prior * likelihood
        posterior /= posterior.sum()
        phase = posterior.sum(0) @ self._candidates
        shift = (posterior * SHIFT_STDS**2 / variances).sum(0) @ self._residuals
        # An integer shift moves the guide without blurring it.
        shift = np.where(np.abs(shift - np.rint(shift)) < self._std, np.rint(shift), shift)
        return Alignment(phase, shift, self._candidates - phase, posterior.sum(0))

"""Estimate the camera's response: the curve under which the images best fit Lambert's law."""

import math
from functools import cache

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.stack import decode_srgb
from sparsefold.photometric import lambert
from sparsefold.photometric.image_source import PixelSample, ResponseCurve

MAX_LOG_EXPONENT = math.log(3)  # search bound; sRGB decoded never or twice needs log 2.2
PROBE_STEP = 0.15  # trial change of the log exponent
MIN_PROBE_GAIN = 0.03  # decrease in log misfit at a probe that starts a search
MIN_MISFIT_GAIN = 1.3  # factor by which a curve must reduce the misfit; gloss alone gives less
MIN_EXPECTED_SRGB_GAIN = 0.9  # the same factor where sRGB is expected; gloss favours linear
MATTE_PERCENT = 25  # percentile of the pixels' misfits that is compared, to ignore glossy ones
STRENGTH_STEPS = 3  # Gauss-Newton steps for the light strengths, under each curve
DIFFERENCE_FACTOR = 1.01  # relative step of the finite difference for a curve's slope


def build_power_curve(exponent: float, white_level: float) -> ResponseCurve:
    """Return the function v ↦ white_level · (v / white_level)^exponent."""
    return lambda v: v if exponent == 1 else white_level * (v.clip(min=0) / white_level) ** exponent


class ResponseEvaluator:
    """Evaluates response curves on one sample, refitting the light strengths for each."""

    def __init__(self, sample: PixelSample, directions: Array, strengths: Array) -> None:
        self._sample, self._directions, self._strengths = sample, directions, strengths
        stored = self._compute_gray(lambda v: v)
        self._usable = lambert.find_usable_observations(stored, sample.clipped)
        self._stored = stored / lambert.compute_level(stored)

    def compute_misfit(self, curve: ResponseCurve) -> float:
        """Return the typical residual in stored values, where noise is independent of `curve`."""
        linear = self._compute_gray(curve)
        fit = lambert.fit_unknown_strengths(linear, self._usable, self._directions, STRENGTH_STEPS)
        shifted = self._compute_gray(lambda v: curve(DIFFERENCE_FACTOR * v))
        slope = (shifted - linear) / (DIFFERENCE_FACTOR - 1)
        relative = fit.residual / (fit.values + 1e-12)
        residual = relative * linear / np.where(slope > 0, slope, np.inf) * self._stored
        pixel_misfits = lambert.compute_typical_residual(residual, self._usable, 0)
        pixel_misfits = pixel_misfits[self._usable.any(0)]
        return float(np.percentile(pixel_misfits, MATTE_PERCENT)) if len(pixel_misfits) else 1.0

    def _compute_gray(self, curve: ResponseCurve) -> Array:
        return self._sample.compute_gray(curve, self._strengths)


def is_srgb(evaluator: ResponseEvaluator, expected: bool) -> bool:
    """Return whether to decode the sRGB curve. If both fits are similar, `expected` decides."""
    gain = evaluator.compute_misfit(lambda v: v) / evaluator.compute_misfit(decode_srgb)
    return gain > (MIN_EXPECTED_SRGB_GAIN if expected else MIN_MISFIT_GAIN)


def find_exponent(evaluator: ResponseEvaluator, white_level: float) -> float:
    """Return the exponent that linearises the values; 1 unless another fits much better."""

    @cache
    def compute_log_misfit(log_exponent: float) -> float:
        curve = build_power_curve(math.exp(log_exponent), white_level)
        return math.log(evaluator.compute_misfit(curve))

    # Most captures are linear, which three fits suffice to confirm.
    probe = min(-PROBE_STEP, PROBE_STEP, key=compute_log_misfit)
    if compute_log_misfit(0) - compute_log_misfit(probe) < MIN_PROBE_GAIN:
        return 1.0
    from scipy.optimize import fminbound

    bounds = sorted([0, math.copysign(MAX_LOG_EXPONENT, probe)])
    coarse = float(fminbound(compute_log_misfit, *bounds, xtol=PROBE_STEP))
    if compute_log_misfit(0) - compute_log_misfit(coarse) < math.log(MIN_MISFIT_GAIN):
        return 1.0
    fine = fminbound(compute_log_misfit, coarse - PROBE_STEP, coarse + PROBE_STEP, xtol=0.005)
    return math.exp(fine)

"""Estimate the lights and the camera's response from the images.

The caller's values are kept unless the estimates fit the images significantly better.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.photometric import lambert
from sparsefold.photometric.image_source import PixelSample, ResponseCurve, linearize_colors
from sparsefold.photometric.inference import estimate_strengths
from sparsefold.photometric.light_validation import ValidationStatus, validate_lights
from sparsefold.photometric.lights import has_full_rank
from sparsefold.photometric.response import ResponseEvaluator, build_power_curve, find_exponent

MIN_PIXELS = 30  # usable sample pixels; fewer do not constrain the lights
BLANK_THRESHOLD = 0.02  # an image with a smaller fraction of informative pixels is blank
MIN_TINT_STD = 0.02  # of log chroma; lights that vary less are treated as one colour
DIRECTION_STEPS = 5  # Gauss-Newton steps that refine the directions
DIRECTION_PRIOR_STD = np.radians(3)  # prior standard deviation of a stated direction
MIN_STRENGTH_GAIN = 1.25  # factor by which new strengths must reduce the misfit
MIN_DIRECTION_GAIN = 1.3  # factor by which new directions must reduce the misfit
SIGNIFICANT_CHANGE = 3.0  # expected errors; a larger change of strengths is always accepted


@dataclass(frozen=True)
class Calibration:
    """The lights and camera response with which a surface was computed.

    Attributes
    ----------
    directions : ndarray, shape (q, 3)
        Unit vector towards each light.
    strengths : ndarray, shape (q, channels)
        Intensity of each light in each colour channel.
    exponent : float
        Pixel values v were linearised as white_level · (v / white_level) ** exponent.
    white_level : float
        The saturation level of the images, or their maximum if they do not saturate.
    used : ndarray of bool, shape (q,)
        False for images that were excluded as blank or as not matching their light.
    misfits : ndarray, shape (q,)
        Each image's typical residual divided by the typical observation; NaN if not computed.
    validation_status : {"good", "poor", "wrong"}
        How well the stated lights fit the images.
    """

    directions: Array
    strengths: Array
    exponent: float
    white_level: float
    used: Array
    misfits: Array
    validation_status: ValidationStatus = "good"

    @property
    def curve(self) -> ResponseCurve:
        """The function that linearises stored pixel values."""
        return build_power_curve(self.exponent, self.white_level)


def _replace_used(calibration: Calibration, **fields: Array) -> Calibration:
    """Return a copy in which each array of `fields` has new values for the used images."""
    arrays: dict[str, Any] = {name: getattr(calibration, name).copy() for name in fields}
    for name, values in fields.items():
        arrays[name][calibration.used] = values
    return replace(calibration, **arrays)


def calibrate_rig(sample: PixelSample, initial: Calibration, find_response: bool) -> Calibration:
    """Refine `initial` on `sample`. With `find_response`, also estimate the response exponent."""
    calibration = _exclude_blank_images(sample, initial)
    used_sample = sample.select_images(calibration.used)
    usable = lambert.find_usable_observations(
        _compute_observations(sample, calibration), used_sample.clipped
    )
    if usable.any(0).sum() < MIN_PIXELS:
        return calibration
    calibration = _estimate_light_colors(used_sample, calibration, usable)
    if find_response:
        evaluator = ResponseEvaluator(
            used_sample,
            calibration.directions[calibration.used],
            calibration.strengths[calibration.used],
        )
        if (exponent := find_exponent(evaluator, calibration.white_level)) != 1:
            calibration = _estimate_light_colors(
                used_sample, replace(calibration, exponent=exponent), usable
            )
    calibration = _exclude_mismatched_images(sample, calibration)
    if calibration.validation_status == "wrong":
        return calibration
    return _refine_lights(sample, calibration)


def _compute_observations(sample: PixelSample, calibration: Calibration) -> Array:
    return sample.compute_gray(calibration.curve, calibration.strengths)[calibration.used]


def _exclude_blank_images(sample: PixelSample, initial: Calibration) -> Calibration:
    observed = _compute_observations(sample, initial)
    is_lit = observed > BLANK_THRESHOLD * lambert.compute_level(observed)
    used = (is_lit & ~sample.clipped).mean(1) > BLANK_THRESHOLD
    return replace(initial, used=used) if has_full_rank(initial.directions[used]) else initial


def _estimate_light_colors(
    used_sample: PixelSample, calibration: Calibration, usable: Array
) -> Calibration:
    """Estimate each light's colour from the deviation of pixels from their mean chromaticity."""
    strengths = calibration.strengths[calibration.used]
    linear = linearize_colors(used_sample.colors, used_sample.ambient, calibration.curve)
    linear = linear / strengths[:, None]
    valid_mask = usable & (linear > 0).all(2)
    log_colors = np.log(linear, where=valid_mask[..., None], out=np.zeros_like(linear))
    chroma = log_colors - log_colors.mean(2, keepdims=True)
    tints = np.zeros_like(strengths)
    for _ in range(2):
        untinted = chroma - tints[:, None] * valid_mask[..., None]
        mean_chroma = untinted.sum(0) / valid_mask.sum(0).clip(min=1)[:, None]
        tints = (chroma.sum(1) - valid_mask @ mean_chroma) / valid_mask.sum(1).clip(min=1)[:, None]
    if tints.std() > MIN_TINT_STD:
        return _replace_used(calibration, strengths=strengths * np.exp(tints))
    return calibration


def _exclude_mismatched_images(sample: PixelSample, calibration: Calibration) -> Calibration:
    observed, clipped = _compute_observations(sample, calibration), sample.clipped[calibration.used]
    status, used, misfits = validate_lights(
        observed, clipped, calibration.directions[calibration.used]
    )
    return replace(_replace_used(calibration, misfits=misfits, used=used), validation_status=status)


def _refine_lights(sample: PixelSample, calibration: Calibration) -> Calibration:
    """Fit strengths and directions by Lambert's law, with the network's strengths as the prior."""
    observed, clipped = _compute_observations(sample, calibration), sample.clipped[calibration.used]
    directions = calibration.directions[calibration.used]
    log_strengths, error = estimate_strengths(observed / observed.max(), clipped, directions)
    usable = lambert.find_usable_observations(observed / np.exp(log_strengths)[:, None], clipped)
    initial_fit = lambert.fit_normals(observed, usable, np.zeros(len(directions)), directions)
    fit = lambert.fit_lights(
        lambert.fit_normals(observed, usable, log_strengths, directions), error
    )
    is_significant = np.abs(fit.log_strengths).mean() > SIGNIFICANT_CHANGE * error
    if not is_significant and initial_fit.misfit < MIN_STRENGTH_GAIN * fit.misfit:
        fit = initial_fit
    direction_fit = lambert.fit_lights(fit, error, DIRECTION_PRIOR_STD, DIRECTION_STEPS)
    if fit.misfit > MIN_DIRECTION_GAIN * direction_fit.misfit:
        fit = direction_fit

    # Normalise by the median, so that one misfired flash does not change the albedo.
    gains = np.exp(fit.log_strengths - np.median(fit.log_strengths))
    strengths = calibration.strengths[calibration.used] * gains[:, None]
    return _replace_used(
        calibration, strengths=strengths, directions=fit.directions, misfits=fit.misfits
    )

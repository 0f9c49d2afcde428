"""Predict the small image's missing detail from the guide's, by local linear regression.

With y the small image and g the guide, fit the curvature of y by that of A g, window by window.
The same gains then map g − B A g, the detail that downsampling removes from g, to the target's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsefold.imaging.upsampling.kernels import GUIDE_BANDS, PRIMARY_BANDS
from sparsefold.imaging.upsampling.sampling import SamplingOperators
from sparsefold.imaging.windows import (
    append_derivatives,
    apply_gains,
    compute_curvature,
    compute_derivatives,
    compute_local_mean,
    compute_unexplained_fraction,
    fit_local_regression,
    interpolate_cells,
    smooth_maps,
    sum_channels,
)

# Cells are in small pixels, and ridges are relative to the regressors' variance.
PILOT_CELL = 16  # of a first fit, which measures how linear the target is in the guide
PILOT_RIDGE = 0.01
WIDE_CELL = 8
WIDE_RIDGE = 0.02  # times the pilot's unexplained fraction, so that a linear target is not shrunk
MIN_RIDGE = 1e-5
NARROW_FITS = ((2, 0.05), (1, 0.15))  # (cell, ridge); each fits the residual of the previous fit
SECONDARY_CELL = 8  # for the bands that skip the network
SECONDARY_RIDGE = 0.002
SMOOTHING_GAIN = 0.8  # adding this times the curvature gives the mean of a pixel and 4 neighbours
NOISE_CURVATURE_VARIANCE = 1.25  # for white noise of variance 1
EPSILON = 1e-12  # avoids division by zero


class GuideRegression(NamedTuple):
    """`details` and `residuals` have one channel for each fit, from the widest to the narrowest."""

    small: Tensor  # y with its holes filled
    details: Tensor  # to add to B y
    residuals: Tensor  # of the curvature of y
    guide_detail: Tensor  # g − B A g
    small_guide: Tensor  # A g


def regress_primary_band(
    small: Tensor, valid_mask: Tensor, guide: Tensor, operators: SamplingOperators
) -> GuideRegression:
    """`small` and `valid_mask` are (N, 1, h, w), and `guide` is (N, 4, H, W)."""
    stacked = fill_holes(torch.cat([small, operators.downsample(guide)], 1), valid_mask)
    small, small_guide = stacked.split([1, GUIDE_BANDS], 1)
    residual = valid_mask * compute_curvature(small)
    regressors = valid_mask * compute_curvature(small_guide)
    pilot = fit_local_regression(residual, regressors, GUIDE_BANDS, PILOT_CELL, PILOT_RIDGE)
    unexplained = compute_unexplained_fraction(pilot.residual, residual, WIDE_CELL, 0, EPSILON)
    wide_ridge = MIN_RIDGE + WIDE_RIDGE * unexplained

    # Add the derivatives of the combination of guide bands that best predicts the target.
    direction = operators.interpolate(normalize_channels(pilot.gains))
    centered_guide = guide - operators.interpolate(smooth_maps(small_guide))
    derivatives = compute_derivatives(apply_gains(direction, centered_guide))
    small_derivatives = operators.downsample(derivatives)
    regressors = torch.cat([regressors, valid_mask * compute_curvature(small_derivatives)], 1)
    guide_detail = guide - operators.upsample(small_guide)
    unmeasured = torch.cat([guide_detail, derivatives - operators.upsample(small_derivatives)], 1)

    details, residuals, count = [torch.zeros_like(guide[:, :1])], [], GUIDE_BANDS + 3
    for cell, ridge in ((WIDE_CELL, wide_ridge), *NARROW_FITS):
        gains, residual = fit_local_regression(residual, regressors, count, cell, ridge)
        residuals.append(residual)
        detail = apply_gains(operators.interpolate(gains), unmeasured[:, :count])
        details.append(details[-1] + detail)
        count = GUIDE_BANDS
    return GuideRegression(
        small, torch.cat(details[1:], 1), torch.cat(residuals, 1), guide_detail, small_guide
    )


def regress_secondary_bands(
    small: Tensor, valid_mask: Tensor, guide: Tensor, operators: SamplingOperators, noise: Tensor
) -> Tensor:
    """Upsample bands (1, B, h, w) to (B, 1, H, W) with one regression each and no network.

    `guide` holds the guide's bands, the restored primary bands, and a channel whose derivatives
    are regressors. The residual is smoothed out as far as the standard deviation `noise` (1, B)
    accounts for it.
    """
    guide = append_derivatives(guide[:, :-1], guide[:, -1:])
    small, valid_mask = small.transpose(0, 1), valid_mask.transpose(0, 1)
    majority_mask = (valid_mask.mean(0, keepdim=True) >= 0.5).float()
    small = fill_holes(small, valid_mask)
    small_guide = fill_holes(operators.downsample(guide), majority_mask)
    target = valid_mask * compute_curvature(small)
    regressors = valid_mask * compute_curvature(small_guide)
    count = GUIDE_BANDS + PRIMARY_BANDS + 3
    gains, residual = fit_local_regression(
        target, regressors, count, SECONDARY_CELL, SECONDARY_RIDGE
    )
    energy = interpolate_cells(compute_local_mean(residual.square(), 2), 2, residual) + EPSILON
    noise_energy = NOISE_CURVATURE_VARIANCE * noise.reshape(-1, 1, 1, 1).square()
    denoised = small + SMOOTHING_GAIN * (noise_energy / energy).clip(max=1) * residual
    detail = apply_gains(operators.interpolate(gains), guide - operators.upsample(small_guide))
    return operators.upsample(denoised) + detail


def normalize_channels(maps: Tensor) -> Tensor:
    return maps / (sum_channels(maps.square()) + EPSILON).sqrt()


def fill_holes(maps: Tensor, valid_mask: Tensor) -> Tensor:
    """Fill by normalised convolution at three scales. Far from any valid pixel, keep the input."""
    narrow = smooth_maps(torch.cat([maps * valid_mask, valid_mask], 1))
    wide = interpolate_cells(compute_local_mean(narrow, 4), 4, narrow)
    sums = narrow + smooth_maps(narrow) / 8 + wide / 200
    means = (sums[:, :-1] + 1e-6 * maps) / (sums[:, -1:] + 1e-6)
    return valid_mask * maps + (1 - valid_mask) * means

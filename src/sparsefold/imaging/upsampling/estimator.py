"""Estimate the blur kernel and noise level of a small image, and whether it is a depth map.

The evidence is the small image's texture, such as the ringing at its edges, and how well the
guide explains it after downsampling with each of several probe kernels.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsefold.imaging.upsampling.kernels import GUIDE_BANDS, KERNELS, PROBE_COUNT
from sparsefold.imaging.upsampling.layers import (
    ResidualBlock,
    convert_to_channels_last,
    create_convolution,
)
from sparsefold.imaging.upsampling.regression import EPSILON, fill_holes, normalize_channels
from sparsefold.imaging.upsampling.sampling import SampleAxes, SeparableMap, build_kernel_matrices
from sparsefold.imaging.windows import (
    apply_gains,
    compute_curvature,
    compute_derivatives,
    fit_local_regression,
    smooth_maps,
)

WIDTH = 32  # channels of the convolutions
HIDDEN_SIZE = 96  # units of the fully connected layers
LATENT_SIZE = 16  # learned features that condition the restorer
FEATURE_COUNT = 16  # channels of `_compute_features`
PROBE_CELL = 6  # small pixels
PROBE_RIDGE = 0.002  # relative to the regressors' variance


class DegradationEstimate(NamedTuple):
    blur_logits: Tensor  # (N, kernels)
    log_noise: Tensor  # (N, 1): log(σ / contrast + NOISE_FLOOR)
    depth_logit: Tensor  # (N, 1)
    traits: Tensor  # (N, LATENT_SIZE): learned features that condition the restorer
    contrast: Tensor  # (N, 1): the RMS of the curvature


class DegradationEstimator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Sequential(
            create_convolution(FEATURE_COUNT, WIDTH),
            ResidualBlock(WIDTH),
            ResidualBlock(WIDTH),
            nn.ReLU(),
        )
        self.evidence = create_convolution(WIDTH, 2 * WIDTH, size=1)
        self.output_sizes = [len(KERNELS), 1, 1, LATENT_SIZE]
        self.decide = nn.Sequential(
            nn.Linear(WIDTH + 1 + PROBE_COUNT + 1, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, sum(self.output_sizes)),
        )

    def forward(
        self,
        small: Tensor,
        valid_mask: Tensor,
        guide: Tensor,
        axes: SampleAxes,
        pool_batch: bool = False,
    ) -> DegradationEstimate:
        """With `pool_batch`, the batch holds patches of one image, which give one estimate."""
        dimensions = (0, 2, 3) if pool_batch else (2, 3)

        def compute_weighted_mean(maps: Tensor, weights: Tensor) -> Tensor:
            return (maps * weights).sum(dimensions, True) / (weights.sum(dimensions, True) + 1e-6)

        with torch.no_grad():
            small = fill_holes(small, valid_mask)
            energy = compute_weighted_mean(compute_curvature(small).square(), valid_mask)
            contrast = (energy + EPSILON).sqrt()
            features, log_residuals = _compute_features(small / contrast, valid_mask, guide, axes)
        values, attention = self.evidence(self.read(features)).float().split(WIDTH, 1)
        pooled = compute_weighted_mean(values, valid_mask * attention.sigmoid()).flatten(1)
        log_factor = axes[0].factor.log() + torch.zeros_like(pooled[:, :1])
        log_residuals = compute_weighted_mean(log_residuals, valid_mask).flatten(1)
        by_probe = log_residuals[:, :-1]
        excess_residuals = (10 * (by_probe - by_probe.amin(1, keepdim=True)) + 1).log()
        summary = [pooled, log_factor - 1.4, excess_residuals, log_residuals[:, -1:]]
        outputs = self.decide(torch.cat(summary, 1)).float()
        blur_logits, log_noise, depth_logit, traits = outputs.split(self.output_sizes, 1)
        return DegradationEstimate(
            blur_logits, log_noise - 3, depth_logit, traits.tanh(), contrast.flatten(1)
        )


def _compute_features(
    small: Tensor, valid_mask: Tensor, guide: Tensor, axes: SampleAxes
) -> tuple[Tensor, Tensor]:
    """Return all input features, and separately the probes' log residuals among them."""
    derivatives = compute_derivatives(small)
    curvature = valid_mask * derivatives[:, 2:]
    energy = smooth_maps(curvature.square()) + 1e-4
    residual_variance = _compute_probe_residuals(curvature, valid_mask, guide, axes)
    unexplained = (residual_variance / energy + 1e-4).log()
    mean_unexplained = unexplained.mean(1, keepdim=True)
    log_residuals = torch.cat([2 * (unexplained - mean_unexplained), mean_unexplained / 2], 1)
    features = [
        (derivatives / energy.sqrt()).clip(-4, 4),
        derivatives.sign() * (30 * derivatives.abs() + 1).log() / 2,
        log_residuals,
        unexplained.amin(1, keepdim=True) / 2,
        energy.log() / 3,
        (smooth_maps(smooth_maps(energy)) / energy).log() / 2,
        1 - valid_mask,
    ]
    return convert_to_channels_last(torch.cat(features, 1)), log_residuals


def _compute_probe_residuals(
    curvature: Tensor, valid_mask: Tensor, guide: Tensor, axes: SampleAxes
) -> Tensor:
    """Return the local residual variance (N, probes, h, w) of `curvature` under each probe.

    The guide's derivatives are regressors too; otherwise a soft target would imply a wide kernel.
    """
    downsample = SeparableMap(
        *(build_kernel_matrices(axis, PROBE_COUNT).flatten(0, 1)[:, None] for axis in axes)
    )
    target, weights = _repeat_for_probes(curvature), _repeat_for_probes(valid_mask)
    regressors = weights * compute_curvature(downsample(_repeat_for_probes(guide)))
    direction = normalize_channels((regressors * target).mean((2, 3), keepdim=True)[::PROBE_COUNT])
    derivatives = _repeat_for_probes(compute_derivatives(apply_gains(direction, guide)))
    regressors = torch.cat([regressors, weights * compute_curvature(downsample(derivatives))], 1)
    fit = fit_local_regression(target, regressors, GUIDE_BANDS + 3, PROBE_CELL, PROBE_RIDGE)
    residual_variance = smooth_maps(fit.residual.square())
    return residual_variance.reshape(-1, PROBE_COUNT, curvature.shape[2], curvature.shape[3])


def _repeat_for_probes(maps: Tensor) -> Tensor:
    return maps[:, None].expand(-1, PROBE_COUNT, -1, -1, -1).flatten(0, 1)

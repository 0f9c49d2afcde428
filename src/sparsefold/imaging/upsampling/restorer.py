"""The upsampling network: a few iterations of data consistency, each followed by a U-Net.

It starts from B y plus a learned mixture of the regressions' details. Its inputs are divided by
contrasts, and its updates are multiplied by the contrast that the guide leaves unexplained. So
a·y + b gives a·x + b, and a target that is linear in the guide keeps the regression's result.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsefold.imaging.upsampling.estimator import LATENT_SIZE, DegradationEstimate
from sparsefold.imaging.upsampling.kernels import KERNELS, NOISE_FLOOR
from sparsefold.imaging.upsampling.layers import UNet, convert_to_channels_last, create_convolution
from sparsefold.imaging.upsampling.regression import GuideRegression, regress_primary_band
from sparsefold.imaging.upsampling.sampling import SampleAxes, SamplingOperators, build_operators
from sparsefold.imaging.windows import compute_curvature, smooth_maps, sum_channels

CONTEXT_SIZE = 64  # size of the conditioning vector
FEATURE_COUNT = 24  # channels of `_compute_features`
STRIDE = 2  # pixels per cell of the finest feature grid
DETAIL_CHOICES = 4  # the details of the three regressions, or no detail
MAX_FEATURE_MAGNITUDE = 8  # fine texture in the guide can be far above the local contrast
MIN_LOCAL_CONTRAST = 0.03  # relative to the contrast of the image


class RestorerConfig(NamedTuple):
    stages: tuple[tuple[int, ...], ...]  # the widths of each U-Net, from fine to coarse
    min_unexplained: float  # the fraction of the local variance that the network may always change


class LocalContrasts(NamedTuple):
    """The local RMS of the small image's curvature and of its regression residual, (N, 1, H, W)."""

    total: Tensor
    unexplained: Tensor


class Restorer(nn.Module):
    def __init__(self, config: RestorerConfig) -> None:
        super().__init__()
        self.config, width = config, config.stages[0][0]
        self.context = nn.Sequential(
            nn.Linear(len(KERNELS) + LATENT_SIZE + 2, CONTEXT_SIZE), nn.ReLU()
        )
        self.read = create_convolution(FEATURE_COUNT, width, size=2 * STRIDE, stride=STRIDE)
        self.stages = nn.ModuleList(UNet(widths, CONTEXT_SIZE) for widths in config.stages)
        later_stages = config.stages[1:]
        self.feedback = nn.ModuleList(
            create_convolution(3, width, size=2 * STRIDE, stride=STRIDE, gain=0.5)
            for _ in later_stages
        )
        self.choose = create_convolution(width, DETAIL_CHOICES * STRIDE**2, size=1, gain=0)
        self.write = nn.ModuleList(
            create_convolution(width, STRIDE**2, gain=0) for _ in config.stages
        )
        self.trust = create_convolution(width, STRIDE**2, size=1, gain=0)

    def forward(
        self,
        small: Tensor,
        valid_mask: Tensor,
        guide: Tensor,
        axes: SampleAxes,
        estimate: DegradationEstimate,
    ) -> Tensor:
        """Return the restored image (N, 1, H, W). H and W are multiples of 16."""
        with torch.no_grad():
            blur, contrast = estimate.blur_logits.softmax(1), estimate.contrast[:, :, None, None]
            noise = (estimate.log_noise.exp() - NOISE_FLOOR).relu()[:, :, None, None]
            operators = build_operators(axes, blur)
            fit = regress_primary_band(small / contrast, valid_mask, guide, operators)
            upsampled = operators.upsample(fit.small)
            scales = self._compute_contrasts(fit, operators)
            inputs = _compute_features(fit, upsampled, valid_mask, guide, operators, scales, noise)
            log_factor = axes[0].factor.log() + torch.zeros_like(estimate.log_noise)
            conditions = torch.cat(
                [2 * blur, estimate.log_noise / 2 + 1.5, 2 * log_factor - 2.8], 1
            )
        context = self.context(torch.cat([conditions, estimate.traits], 1))

        def back_project_residual(image: Tensor) -> Tensor:
            return operators.upsample(valid_mask * (fit.small - operators.downsample(image)))

        features = self.stages[0](self.read(inputs), context)
        logits = _shuffle_to_pixels(self.choose(features))
        unguided = logits[:, :1] + 2 * (scales.unexplained / scales.total).log() + 1
        # A softmax, written out because ONNX Runtime's is slow across channels.
        odds = (logits[:, 1:] - unguided).clip(-20, 20).exp()
        image = upsampled + sum_channels(odds * fit.details) / (1 + sum_channels(odds))
        image = image + scales.unexplained * _shuffle_to_pixels(self.write[0](features))
        for stage, feedback, write in zip(
            self.stages[1:], self.feedback, self.write[1:], strict=True
        ):
            state = [
                (image - upsampled) / scales.total,
                4 * compute_curvature(image) / scales.total,
                4 * back_project_residual(image) / scales.unexplained,
            ]
            features = stage(features + feedback(_stack_and_clip(state)), context)
            image = image + scales.unexplained * _shuffle_to_pixels(write(features))
        step_size = 0.5 + _shuffle_to_pixels(self.trust(features))
        return (image + step_size * back_project_residual(image)) * contrast

    def _compute_contrasts(
        self, fit: GuideRegression, operators: SamplingOperators
    ) -> LocalContrasts:
        curvatures = torch.cat([compute_curvature(fit.small), fit.residuals[:, :1]], 1)
        total, unexplained = smooth_maps(curvatures.square()).split(1, 1)
        total = total + MIN_LOCAL_CONTRAST**2
        unexplained = unexplained + self.config.min_unexplained * total
        return LocalContrasts(
            *operators.interpolate(torch.cat([total, unexplained], 1).sqrt()).split(1, 1)
        )


def _compute_features(
    fit: GuideRegression,
    upsampled: Tensor,
    valid_mask: Tensor,
    guide: Tensor,
    operators: SamplingOperators,
    scales: LocalContrasts,
    noise: Tensor,
) -> Tensor:
    guide_curvature = compute_curvature(fit.small_guide)
    fine_energy = sum_channels(fit.guide_detail.square())
    guide_energy = sum_channels(guide_curvature.square()) + operators.downsample(fine_energy).relu()
    small_contrast = (smooth_maps(guide_energy) / 3 + 0.02**2).sqrt()
    small_maps = torch.cat([small_contrast, 1 - valid_mask], 1)
    guide_contrast, holes = operators.interpolate(small_maps).split(1, 1)
    coarse = torch.cat([fit.small - smooth_maps(fit.small), fit.residuals, guide_curvature], 1)
    detail, residuals, guide_curvature = operators.upsample(coarse).split([1, 3, 4], 1)
    row_weights, column_weights = (matrix.amax(3, keepdim=True) for matrix in operators.interpolate)
    proximity = row_weights * column_weights.transpose(2, 3)  # to the centre of a small pixel
    return _stack_and_clip(
        [
            guide / (2 + guide.abs()),
            (fit.guide_detail - guide_curvature) / guide_contrast,
            sum_channels(fit.guide_detail) / guide_contrast / 2,
            fine_energy.sqrt() / guide_contrast - 1,
            detail / scales.total,
            4 * compute_curvature(upsampled) / scales.total,
            fit.details[:, :1] / scales.total,
            2 * (fit.details[:, 1:] - fit.details[:, :-1]) / scales.unexplained,
            residuals / scales.unexplained,
            (scales.unexplained / scales.total).log(),
            scales.total.log() / 2,
            guide_contrast.log() / 2 + 1,
            2 * noise / (noise + scales.unexplained),
            2 * holes,
            4 * proximity - 2.25,
        ]
    )


def _stack_and_clip(features: list[Tensor]) -> Tensor:
    return convert_to_channels_last(
        torch.cat(features, 1).clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
    )


def _shuffle_to_pixels(features: Tensor) -> Tensor:
    return functional.pixel_shuffle(features.contiguous(), STRIDE).float()

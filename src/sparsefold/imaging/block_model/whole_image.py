"""The default image model: convolutional codes, unrolled over the whole image.

No layer has a bias or reads the image's local mean, so a·y + b is recovered as a·x + b, and the
model works in any units.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsefold.core.products import BiasFreeConvolution
from sparsefold.imaging import guide as guidance
from sparsefold.imaging.block_model.measurement_layers import MeasurementLayer, RecoveryNetwork
from sparsefold.imaging.windows import (
    compute_local_mean,
    interpolate_cells,
    pad_to_multiple,
    smooth_maps,
)

CODE_STRIDE = 2  # the codes' grid is coarser than the pixel grid by this factor


class LayerInputs(NamedTuple):
    """The inputs that every layer reads."""

    y: Tensor
    mask: Tensor
    guide_codes: Tensor
    unexplained: Tensor  # the fraction of the target's detail that the guide does not predict


class ImageState(NamedTuple):
    image: Tensor  # (N, 1, h, w)
    codes: Tensor  # (N, width, h / CODE_STRIDE, w / CODE_STRIDE)


class DataConsistency(nn.Module):
    """image ← image + unexplained·D codes, then image ← image + γ A⁺(y − A image).

    Without noise γ = 1, so A image = y exactly. With noise γ is learned.
    """

    def __init__(self, operator: MeasurementLayer, width: int, noisy: bool) -> None:
        super().__init__()
        self.operator = operator
        self.synthesis = BiasFreeConvolution(width, CODE_STRIDE**2, gain=0.2)
        nn.init.zeros_(self.synthesis.matrix)
        self.gain = nn.Parameter(torch.tensor(0.2 if noisy else 1.0), requires_grad=noisy)

    def forward(self, state: ImageState, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        """Return the new image, and the correction A⁺(y − A image)."""
        operator, (height, width) = self.operator, state.image.shape[2:]
        update = functional.pixel_shuffle(self.synthesis(state.codes), CODE_STRIDE)
        image = state.image + inputs.unexplained * update[:, :, :height, :width]
        residual = inputs.y - operator.measure(image, inputs.mask)
        correction = operator.apply_pseudo_inverse(residual, inputs.mask)
        return image + self.gain * correction, correction


class CodeStep(nn.Module):
    """Enforce data consistency, then update the codes from the image and the correction."""

    def __init__(self, consistency: DataConsistency, width: int) -> None:
        super().__init__()
        self.consistency = consistency
        self.analysis = nn.Sequential(
            BiasFreeConvolution(width + 2 * CODE_STRIDE**2, width, gain=1.4),
            nn.ReLU(),
            BiasFreeConvolution(width, width, gain=0.5),
        )

    def forward(self, state: ImageState, inputs: LayerInputs) -> tuple[ImageState, Tensor]:
        """Return the state before shrinkage, and the correction on the codes' grid."""
        (image, correction), codes = self.consistency(state, inputs), state.codes
        detail = _unshuffle_pixels(image - smooth_maps(image)).to(codes.dtype)
        error = _unshuffle_pixels(2 * correction).to(codes.dtype)
        return ImageState(image, codes + self.analysis(torch.cat([codes, detail, error], 1))), error


class LocalThreshold(nn.Module):
    """An error-based threshold for each channel and position: θ = max(P·|correction|, 0)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weigh = BiasFreeConvolution(CODE_STRIDE**2, width, size=1, gain=0.3)

    def forward(self, error: Tensor) -> Tensor:
        return self.weigh(error.abs()).relu()


class CodingLayer(nn.Module):
    def __init__(self, consistency: DataConsistency, width: int) -> None:
        super().__init__()
        self.step, self.rule = CodeStep(consistency, width), LocalThreshold(width)

    def forward(self, state: ImageState, inputs: LayerInputs) -> ImageState:
        (image, codes), error = self.step(state, inputs)
        codes = apply_rectified_side_shrinker(codes, inputs.guide_codes, self.rule(error))
        return ImageState(image, codes)


def apply_rectified_side_shrinker(u: Tensor, w: Tensor, threshold: Tensor) -> Tensor:
    """Compute LeSITA's max(ξ(u; w, θ), 0) for w ≥ 0, in a form with a cheap gradient."""
    excess = u - w
    return u.relu() - excess.relu() + (excess - 2 * threshold).relu()


class WholeImageNetwork(RecoveryNetwork):
    """`layers` iterations of data consistency and sparse coding, with `width` code channels."""

    def __init__(self, operator: MeasurementLayer, layers: int, width: int, noisy: bool) -> None:
        super().__init__(operator)
        self.encode_image = BiasFreeConvolution(CODE_STRIDE**2, width, gain=1.4)
        self.encode_guide = BiasFreeConvolution(guidance.EVIDENCE_CHANNELS * CODE_STRIDE**2, width)
        self.layers = nn.ModuleList(
            CodingLayer(DataConsistency(operator, width, noisy), width) for _ in range(layers)
        )
        self.last = DataConsistency(operator, width, noisy)

    def forward(self, y: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        decoded = self._decode_linearly(y, mask)
        with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
            guide = guidance.append_brightness_derivatives(guide)
            guide_y = [self.operator.measure(channel, mask) for channel in guide.split(1, 1)]
            decoded_guide = torch.cat([self._decode_linearly(band, mask) for band in guide_y], 1)
            detail, unexplained, evidence = guidance.transfer_detail(decoded, guide, decoded_guide)
        image = decoded + detail
        side = self.encode_guide(_unshuffle_pixels(evidence))
        centered = image - interpolate_cells(compute_local_mean(decoded, 2), 2, decoded)
        codes = (self.encode_image(_unshuffle_pixels(centered)) + side).relu()
        state, inputs = ImageState(image, codes), LayerInputs(y, mask, side.relu(), unexplained)
        for layer in self.layers:
            state = layer(state, inputs)
        return self.last(state, inputs)[0]

    def _decode_linearly(self, y: Tensor, mask: Tensor) -> Tensor:
        image = self.operator.compute_baseline(y, mask)
        residual = y - self.operator.measure(image, mask)
        return image + self.operator.apply_pseudo_inverse(residual, mask)


def _unshuffle_pixels(maps: Tensor) -> Tensor:
    unshuffled = functional.pixel_unshuffle(pad_to_multiple(maps, CODE_STRIDE), CODE_STRIDE)
    return unshuffled.contiguous(memory_format=torch.channels_last)

"""The guided network: convolutional LeSITA with error-based thresholds, inside a U-Net.

All stages share its weights. Its methods are local, apart from the mean that gives `summary`, so a
large image runs in tiles. Features have half the resolution of the image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsefold.imaging.guide import append_brightness_derivatives, transfer_detail
from sparsefold.imaging.windows import fit_local_gains, sum_channels

WIDTHS = (64, 96, 128)  # channels at 1/2, 1/4 and 1/8 of the resolution
SUMMARY_WIDTH = 64
CONDITION_WIDTH = 128
SCALAR_COUNT = 6  # see `run_stages`
REGRESSION_CELL = 4  # pixels
REGRESSION_RIDGE = 0.05


def build_convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution with orthogonal weights and no bias."""
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    nn.init.orthogonal_(convolution.weight)
    return convolution


class GatedBlock(nn.Module):
    """A residual block whose hidden channels have a bias and a gate that the condition sets."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.analysis = build_convolution(width, width)
        self.synthesis = build_convolution(width, width)
        self.modulation = build_convolution(CONDITION_WIDTH, 2 * width, 1)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        bias, gate = self.modulation(condition).chunk(2, 1)
        return features + self.synthesis((self.analysis(features) + bias).relu() * gate.sigmoid())


class LesitaBlock(nn.Module):
    """A convolutional LeSITA layer with the error-based threshold θ = ρ·|correction| + a.

    Codes between 0 and the guide's code w pass unchanged, and larger ones shrink by up to θ: this
    is equation 11 of the LeSITA paper for non-negative codes.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.analysis = build_convolution(width, width)
        self.synthesis = build_convolution(width, width)
        self.side_gain = build_convolution(width, width, 1)
        self.modulation = build_convolution(CONDITION_WIDTH, 2 * width, 1)

    def forward(self, features: Tensor, side: Tensor, error: Tensor, condition: Tensor) -> Tensor:
        slope, offset = (
            functional.softplus(self.modulation(condition) - 1).to(side.dtype).chunk(2, 1)
        )
        codes = self.analysis(features)
        excess = codes - (side * self.side_gain(features)).relu()
        shrunk = codes.relu() - excess.relu() + (excess - (slope * error + offset)).relu()
        return features + self.synthesis(shrunk)


class GuidedNetwork(nn.Module):
    """The `Stages` that `run_stages` calls. The sides of all images are multiples of 8."""

    differentiates_regression = False  # the gradients of y and the guide need it; training does not

    def __init__(self, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.encoder = nn.Sequential(
            nn.Conv2d(4 * 16, fine, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(fine, fine, 3, padding=1),
            nn.ReLU(),
            build_convolution(fine, fine),
        )
        self.conditioner = nn.Sequential(
            nn.Conv2d(SUMMARY_WIDTH + SCALAR_COUNT, CONDITION_WIDTH, 1),
            nn.SiLU(),
            nn.Conv2d(CONDITION_WIDTH, CONDITION_WIDTH, 1),
            nn.SiLU(),
        )
        self.head = build_convolution(4 * 8, fine)
        self.memory = build_convolution(fine, fine, 1)
        self.side = build_convolution(fine, fine, 1)
        self.lesita = LesitaBlock(fine)
        self.blocks = nn.ModuleList(map(GatedBlock, (middle, coarse, coarse, middle, fine)))
        self.down = nn.ModuleList(
            [build_convolution(fine, middle, 2, 2), build_convolution(middle, coarse, 2, 2)]
        )
        self.up = nn.ModuleList(
            [build_convolution(coarse, 4 * middle, 1), build_convolution(middle, 4 * fine, 1)]
        )
        self.tail = build_convolution(fine, 4 * 2)
        self.summarizer = nn.Sequential(
            nn.Conv2d(coarse, coarse, 1), nn.ReLU(), nn.Conv2d(coarse, SUMMARY_WIDTH, 1)
        )
        self.error_condition = nn.Conv2d(SUMMARY_WIDTH, 32, 1)
        self.error_input = nn.Conv2d(fine + 2, 32, 3, padding=1)
        self.error_output = nn.Sequential(
            nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 4, 3, padding=1)
        )
        nn.init.zeros_(self.tail.weight)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the context that every stage reads, and the initial state and summary.

        The channels of `images` are the first estimate, the guide (3), the guide's measured part
        (3), and two images of what A does not measure.
        """
        with torch.autocast(images.device.type, enabled=False):
            x, guide, measured, unmeasured = images.split([1, 3, 3, 2], 1)
            transfer = transfer_detail(
                x, append_brightness_derivatives(guide), append_brightness_derivatives(measured)
            )
            residual = 16 * (guide - measured)
            channels = [5 * guide, _compress(32 * _remove_mean(guide)), _compress(residual)]
            channels += [_compress(8 * transfer.evidence), transfer.unexplained, unmeasured]
        context = self.encoder(_pack(torch.cat(channels, 1)))
        summary = torch.zeros_like(images[:, :1, :1, :1]).repeat(1, SUMMARY_WIDTH, 1, 1)
        return context, torch.zeros_like(context), summary

    def refine(
        self, images: Tensor, context: Tensor, state: Tensor, summary: Tensor, scalars: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the update of x (2 channels), and the next state and summary.

        The channels of `images` are x (2), the correction (2) and the guide (3).
        """
        with torch.autocast(images.device.type, enabled=False):
            real, imaginary, correction, guide = images.split([1, 1, 2, 3], 1)
            gain = (-scalars[:, 1:2]).exp()
            detail = _remove_mean(real)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.differentiates_regression):
                slopes = _remove_mean(guide)
                gains = fit_local_gains(detail, slopes, 3, REGRESSION_CELL, REGRESSION_RIDGE)
                proposal = sum_channels(gains * slopes)
                error = _smooth(functional.avg_pool2d(sum_channels(correction.abs()), 2))
            scaled = gain * torch.cat([3 * detail, 3 * proposal, imaginary], 1)
            inputs = [real, real / (real.abs() + 0.05), scaled, correction]
            inputs.append(correction[:, :1] * scalars[:, :1].clip(max=0).exp())
            scalars = torch.cat([0.3 * scalars[:, :3] + 0.8, 2 * scalars[:, 3:]], 1)
            condition = self.conditioner(torch.cat([summary, scalars], 1))
        features = self.head(_pack(torch.cat(inputs, 1))) + context + self.memory(state)
        fine = self.lesita(features, self.side(context), error.to(context.dtype), condition)
        middle = self.blocks[0](self.down[0](fine), condition)
        coarse = self.blocks[2](self.blocks[1](self.down[1](middle), condition), condition)
        middle = self.blocks[3](middle + functional.pixel_shuffle(self.up[0](coarse), 2), condition)
        fine = self.blocks[4](fine + functional.pixel_shuffle(self.up[1](middle), 2), condition)
        update = 0.15 * functional.pixel_shuffle(self.tail(fine), 2).float()
        summary = 0.3 * self.summarizer(coarse).float().mean((2, 3), keepdim=True)
        return update, (0.5 * fine).tanh(), summary

    def estimate_error(self, images: Tensor, state: Tensor, summary: Tensor) -> Tensor:
        """Return the log variance, from the last correction (2 channels) and update (2)."""
        sizes = torch.cat([sum_channels(part.abs()) for part in images.chunk(2, 1)], 1)
        sizes = 0.4 * (functional.avg_pool2d(sizes, 2) + 1e-3).log() + 1
        hidden = self.error_input(torch.cat([state, sizes.to(state.dtype)], 1))
        output = self.error_output(hidden + self.error_condition(summary))
        return 2 * functional.pixel_shuffle(output, 2).float() - 2


def _smooth(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def _remove_mean(images: Tensor) -> Tensor:
    return images - _smooth(images)


def _compress(values: Tensor) -> Tensor:
    """Reduce the dynamic range: linear near 0, and like a square root far from it."""
    return values / (1 + 0.5 * values.abs()).sqrt()


def _pack(images: Tensor) -> Tensor:
    return functional.pixel_unshuffle(images, 2).contiguous(memory_format=torch.channels_last)

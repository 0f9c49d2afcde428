"""The convolutional blocks of the upsampling networks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def create_convolution(
    input_channels: int, output_channels: int, size: int = 3, stride: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    """Create a layer that divides the size by `stride`, with orthogonal weights times `gain`."""
    layer = nn.Conv2d(input_channels, output_channels, size, stride, (size - stride) // 2)
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def convert_to_channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = create_convolution(width, width, gain=1.4)
        self.second = create_convolution(width, width, gain=0.3)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu())


class UNet(nn.Module):
    """A U-Net with one encoder block and one decoder block at each of `widths`.

    `context` (N, size) scales and shifts the channels of each level (FiLM, Perez et al. 2018).
    """

    def __init__(self, widths: Sequence[int], context_size: int) -> None:
        super().__init__()
        width, *coarser_widths = widths
        self.modulation = nn.Linear(context_size, 2 * width)
        nn.init.zeros_(self.modulation.weight)
        self.before = ResidualBlock(width)
        self.inner = UNet(coarser_widths, context_size) if coarser_widths else None
        if coarser_widths:
            self.down = create_convolution(width, coarser_widths[0], size=2, stride=2)
            self.up = create_convolution(coarser_widths[0], width, size=1, gain=0.5)
            self.after = ResidualBlock(width)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        gain, shift = self.modulation(context)[:, :, None, None].chunk(2, 1)
        features = self.before(features * (1 + gain) + shift)
        if self.inner is None:
            return features
        coarse = self.up(self.inner(self.down(features), context))
        with torch.autocast(coarse.device.type, enabled=False):  # autocast would copy to float32
            upsampled = functional.interpolate(coarse, scale_factor=2)
        return self.after(features + upsampled)

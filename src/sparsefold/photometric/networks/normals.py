"""The default method's network: per-pixel layers, a U-Net across pixels, and a final layer.

The U-Net provides spatial context, such as the edge of a cast shadow or an interreflecting crease.
The three stages are separate ONNX graphs, so that the two that hold every observation can run in
small chunks.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from sparsefold.core.products import BiasFreeConvolution
from sparsefold.photometric.networks.layer import (
    STATE_CHANNELS,
    Observations,
    PixelState,
    ReweightingLayer,
    build_head,
    compute_length,
    initialize_state,
    measure_misfit,
    move_channels_first,
    move_channels_second,
    normalize_observations,
)

LAYER_COUNTS = (2, 1)  # before and after the U-Net; each layer takes a fifth of the run time
UNET_CHANNELS = 32  # at full resolution


class ShallowUNet(nn.Module):
    """Two convolutions, with a half-resolution branch between them."""

    def __init__(self) -> None:
        super().__init__()
        self.first = BiasFreeConvolution(UNET_CHANNELS, UNET_CHANNELS, gain=1.4)
        self.second = BiasFreeConvolution(UNET_CHANNELS, UNET_CHANNELS)
        self.down = BiasFreeConvolution(UNET_CHANNELS, 2 * UNET_CHANNELS, 1)
        self.up = BiasFreeConvolution(2 * UNET_CHANNELS, UNET_CHANNELS, 1)

    def forward(self, v: Tensor) -> Tensor:
        hidden = self.first(v).relu()
        coarse = self.up(self.down(avg_pool2d(hidden, 2)))
        return v + self.second((hidden + interpolate(coarse, scale_factor=2.0)).relu())


class NormalNetwork(nn.Module):
    """Between stages, `state` (scenes, 3 + STATE_CHANNELS, pixels) holds b and the features."""

    def __init__(self) -> None:
        super().__init__()
        self.before, self.after = (
            nn.ModuleList(ReweightingLayer() for _ in range(n)) for n in LAYER_COUNTS
        )
        self.enter = BiasFreeConvolution(STATE_CHANNELS + 5, UNET_CHANNELS, 1)
        self.u_net = ShallowUNet()
        self.leave = BiasFreeConvolution(UNET_CHANNELS, STATE_CHANNELS, 1, 0.5)
        self.correct = build_head(STATE_CHANNELS, 3, 0.25)
        self.error = build_head(STATE_CHANNELS, 1, 1.0)

    def encode_pixels(
        self, observed: Tensor, clipped: Tensor, lights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the state computed from each pixel's observations alone, and the pixel's level."""
        observations = normalize_observations(observed, clipped, lights)
        state, _ = _run_layers(self.before, observations, initialize_state(observations))
        features = move_channels_second(state.features)
        return torch.cat([state.scaled_normals, features], 1), observations.level

    def mix_neighbors(self, state: Tensor, level: Tensor, mask: Tensor) -> Tensor:
        """Update the state with the U-Net. All arguments are images with even sides."""
        fit, features = state.split([3, STATE_CHANNELS], 1)
        local_level = avg_pool2d(level * mask, 3, 1, 1) / (avg_pool2d(mask, 3, 1, 1) + 1e-6)
        contrast = 4 * (level - local_level) / (level + local_level + 1e-20)
        inputs = torch.cat([features, 4 * fit / compute_length(fit), contrast, mask], 1) * mask
        return torch.cat([fit, features + self.leave(self.u_net(self.enter(inputs)))], 1)

    def decode_pixels(
        self, observed: Tensor, clipped: Tensor, lights: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return b, its expected angular error in radians, and the observations' weights."""
        observations = normalize_observations(observed, clipped, lights)
        fit, features = state[:, :3], move_channels_first(state[:, 3:])
        misfit = measure_misfit(observations, fit)
        correction = move_channels_second(self.correct(features))
        fit = fit + misfit.correction_gate * misfit.albedo * correction
        final_state, weights = _run_layers(self.after, observations, PixelState(fit, features))
        # Lower the expected error of an exact fit to more than three observations.
        redundancy = ((observations.usable.sum(1, keepdim=True) - 3) / 2).clip(0, 1)
        exactness = redundancy * (1 - misfit.correction_gate) ** 8
        log_error = move_channels_second(self.error(final_state.features)).float()
        error = (log_error - 2.5 - 2.5 * exactness).clip(max=0.5).exp()
        return final_state.scaled_normals * observations.level, error, weights

    def forward(
        self, observed: Tensor, clipped: Tensor, lights: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return b before and after the U-Net, and its expected error.

        `mask` has shape (scenes, 1, h, w).
        """
        state, level = self.encode_pixels(observed, clipped, lights)
        mixed_state = self.mix_neighbors(
            state.unflatten(2, mask.shape[2:]), level.view_as(mask), mask
        )
        scaled_normals, error, _ = self.decode_pixels(
            observed, clipped, lights, mixed_state.flatten(2)
        )
        return state[:, :3], scaled_normals, error


def _run_layers(
    layers: nn.ModuleList, observations: Observations, state: PixelState
) -> tuple[PixelState, Tensor]:
    for layer in layers:
        state, weights, _ = layer(observations, state)
    return state, weights

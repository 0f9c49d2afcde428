"""One layer of robust least squares with learned weights, for any number of lights.

A pixel observes o = L b + e under lights L (q, 3), where b is albedo times normal and e holds
shadows, highlights and interreflection. The layer's inputs are angles and ratios, pooled over the
lights, so it is invariant to their order and to the exposure.

Tensors are (scenes, rows, pixels). Learned features have a leading channel axis.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsefold.core.products import multiply_full_precision

SHADOW_THRESHOLD = 0.05  # fraction of a pixel's level; dimmer observations get a low weight
CLIPPED_WEIGHT = 1e-3  # a saturated observation has an effect only if no other is usable
LAMBERTIAN_TOLERANCE = 0.003  # residual over albedo below which learned corrections vanish
INPUT_CHANNELS = 16  # analytic features of an observation
HIDDEN_CHANNELS = 48  # of an observation's first hidden layer
POOLED_CHANNELS = 32  # of its second hidden layer, which is pooled over the lights
STATE_CHANNELS = 48  # of a pixel's state


class Observations(NamedTuple):
    values: Tensor  # o over the pixel's level
    usable: Tensor  # from 0 in shadow or saturation to 1
    clipped: Tensor
    lights: Tensor  # (scenes, q, 3)
    level: Tensor  # a typical observation of each pixel


class PixelState(NamedTuple):
    scaled_normals: Tensor  # b over the pixel's level
    features: Tensor  # (STATE_CHANNELS, scenes, 1, pixels)


class ResidualStatistics(NamedTuple):
    """Statistics of the residual o − L b, detached from the gradient."""

    albedo: Tensor
    residual: Tensor
    residual_scale: Tensor  # σ, the typical residual
    correction_gate: Tensor  # in [0, 1]: scales the learned corrections of b


class ChannelLinear(nn.Module):
    """A linear map of the leading (channel) axis, without bias."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.matrix = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, inputs)))
        self.gain = gain

    def forward(self, v: Tensor) -> Tensor:
        return ((self.matrix * self.gain) @ v.flatten(1)).reshape(-1, *v.shape[1:])


def build_head(inputs: int, outputs: int, gain: float = 0.5) -> ChannelLinear:
    """Return a zero-initialised map, so that the untrained network is the classical algorithm."""
    head = ChannelLinear(inputs, outputs, gain)
    nn.init.zeros_(head.matrix)
    return head


def build_perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        ChannelLinear(inputs, 2 * outputs, 1.4), nn.ReLU(), ChannelLinear(2 * outputs, outputs, 0.7)
    )


def normalize_observations(observed: Tensor, clipped: Tensor, lights: Tensor) -> Observations:
    level = observed.sqrt().mean(1, keepdim=True) ** 2 + 1e-20
    values = observed / level
    lit = (values / SHADOW_THRESHOLD).clip(max=1)
    return Observations(
        values, lit * lit * (1 - (1 - CLIPPED_WEIGHT) * clipped), clipped, lights, level
    )


def initialize_state(observations: Observations) -> PixelState:
    """Fit b by least squares, with low weights for shadows and the brightest highlights."""
    zero = torch.zeros_like(observations.level)
    weights = observations.usable / (1 + (observations.values / 2.5).square().square())
    fit = solve_weighted(observations.lights, observations.values, weights, zero)
    # One step of iterative refinement removes the bias of the ridge.
    residual = observations.values - multiply_full_precision(observations.lights, fit)
    fit = fit + solve_weighted(observations.lights, residual, weights, zero)
    return PixelState(fit, zero.expand(STATE_CHANNELS, -1, -1, -1))


def solve_weighted(lights: Tensor, targets: Tensor, weights: Tensor, ridge: Tensor) -> Tensor:
    """Return argmin Σ w (t − l·b)² / Σ w + ridge ‖b‖², by Cramer's rule."""
    total = weights.sum(1, keepdim=True) + 1e-12
    outer = (lights[..., None] * lights[..., None, :]).flatten(2).transpose(1, 2)
    identity = torch.eye(3, device=lights.device).reshape(9, 1)
    gram = multiply_full_precision(outer, weights) / total + (ridge + 1e-5) * identity
    moments = multiply_full_precision(lights.transpose(1, 2), weights * targets) / total
    (first, second, third), (u, v, w) = gram.split(3, 1), moments.split(1, 1)
    minors = second.cross(third, 1)
    solution = u * minors + v * third.cross(first, 1) + w * first.cross(second, 1)
    return solution / (first * minors).sum(1, keepdim=True).clip(min=1e-7)


def compute_length(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(1, keepdim=True) + 1e-12).sqrt()


def measure_misfit(observations: Observations, scaled_normals: Tensor) -> ResidualStatistics:
    fit = scaled_normals.detach()
    albedo = compute_length(fit)
    residual = observations.values - multiply_full_precision(observations.lights, fit)
    usable = observations.usable.sum(1, keepdim=True)
    # The mean of square roots is robust to highlights, and 0 for a Lambertian pixel.
    root = (observations.usable * residual.abs().sqrt()).sum(1, keepdim=True) / (usable + 1e-6)
    residual_scale = root * root + 1e-6
    # The gate is steep; otherwise a correction would raise the residual and open it further.
    excess = (residual_scale / (LAMBERTIAN_TOLERANCE * albedo)).clip(max=100).square().square()
    # Fewer than three observations fit exactly, but do not determine the normal.
    correction_gate = (excess / (1 + excess)).maximum((3 - usable).clip(max=1))
    return ResidualStatistics(albedo, residual, residual_scale, correction_gate)


class ReweightingLayer(nn.Module):
    """Encode and pool the observations, compute their weights, refit b, and add a correction.

    The weights are w = θ² / (σ² + r²), where the error-based threshold θ is a learned fraction of
    the typical residual σ. The layer also predicts part of e, in proportion to σ.
    """

    def __init__(self) -> None:
        super().__init__()
        self.read = ChannelLinear(INPUT_CHANNELS, HIDDEN_CHANNELS, 1.4)
        self.context = ChannelLinear(STATE_CHANNELS, HIDDEN_CHANNELS, 0.7)
        self.describe = ChannelLinear(HIDDEN_CHANNELS, POOLED_CHANNELS, 1.4)
        self.update = build_perceptron(2 * POOLED_CHANNELS + STATE_CHANNELS + 7, STATE_CHANNELS)
        self.weigh = build_head(POOLED_CHANNELS, 2, 1.0)
        self.correct = build_head(STATE_CHANNELS, 4, 0.25)

    def forward(
        self, observations: Observations, state: PixelState, light_features: Tensor | None = None
    ) -> tuple[PixelState, Tensor, Tensor]:
        """Return the next state, the weights, and features (POOLED_CHANNELS, scenes, q, pixels).

        `light_features` (HIDDEN_CHANNELS, scenes, q, 1) describe each light, pooled over pixels.
        """
        misfit = measure_misfit(observations, state.scaled_normals)
        normals = state.scaled_normals.detach() / misfit.albedo
        standardized_residual = misfit.residual / misfit.residual_scale
        hidden = self.read(
            _compute_observation_features(observations, misfit, normals, standardized_residual)
        )
        hidden = hidden + self.context(state.features)
        if light_features is not None:
            hidden = hidden + light_features
        hidden = self.describe(hidden.relu()).relu()
        pooled = [hidden.mean(2, keepdim=True), hidden.max(2, keepdim=True).values]
        extra_features = _compute_pixel_features(observations, misfit, normals)
        features = state.features + self.update(
            torch.cat([*pooled, state.features, extra_features])
        )

        threshold, outlier = self.weigh(hidden).float().unbind()
        relative_threshold = threshold.sigmoid()
        weights = (
            observations.usable
            * (relative_threshold * relative_threshold + 1e-4)
            / (1 + standardized_residual * standardized_residual)
        )
        correction, damping = move_channels_second(self.correct(features).float()).split([3, 1], 1)
        ridge = misfit.correction_gate * (4 * damping - 5).clip(max=3).exp()
        targets = (
            observations.values
            - multiply_full_precision(observations.lights, state.scaled_normals)
            - misfit.residual_scale * outlier
        )
        step = solve_weighted(observations.lights, targets, weights, ridge)
        step = step + misfit.correction_gate * misfit.albedo * correction
        return PixelState(state.scaled_normals + step, features), weights, hidden


def move_channels_second(features: Tensor) -> Tensor:
    """Reshape (channels, scenes, 1, pixels) to (scenes, channels, pixels)."""
    return features[:, :, 0].transpose(0, 1)


def move_channels_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[:, :, None]


def _compute_observation_features(
    observations: Observations,
    misfit: ResidualStatistics,
    normals: Tensor,
    standardized_residual: Tensor,
) -> Tensor:
    """Return features (INPUT_CHANNELS, scenes, q, pixels), scaled to order 1."""
    x, y, z = observations.lights.split(1, 2)
    halfway = torch.cat([x, y, z + 1], 2) / (2 * z + 2).clip(min=1e-6).sqrt()
    shading = multiply_full_precision(observations.lights, normals)
    ratio = observations.values / misfit.albedo
    features = [
        2 * shading - 1,
        2 - 4 * (1.001 - multiply_full_precision(halfway, normals)).sqrt(),
        4 * ratio / (1 + ratio) - 1.5,
        2 * standardized_residual / (2 + standardized_residual.abs()),
        2 * misfit.residual / (0.2 * misfit.albedo + misfit.residual.abs()),
        (observations.values + 0.01).log() / 2,
        observations.usable,
        observations.clipped,
        2 * x,
        2 * y,
        4 * z - 3,
        *normals.split(1, 1),
        _compute_log_scale(misfit),
        torch.ones_like(z),
    ]
    if torch.is_autocast_enabled(z.device.type):
        features = [feature.bfloat16() for feature in features]
    return torch.stack([feature.expand_as(ratio) for feature in features])


def _compute_pixel_features(
    observations: Observations, misfit: ResidualStatistics, normals: Tensor
) -> Tensor:
    usable = (observations.usable.sum(1, keepdim=True) + 1).log() - 2.5
    albedo = (misfit.albedo + 0.1).log()
    rows = [2 * normals, _compute_log_scale(misfit), usable, albedo, torch.ones_like(usable)]
    return move_channels_first(torch.cat(rows, 1))


def _compute_log_scale(misfit: ResidualStatistics) -> Tensor:
    return (misfit.residual_scale / (misfit.albedo + 1e-3) + 1e-3).log() / 2 + 1.5

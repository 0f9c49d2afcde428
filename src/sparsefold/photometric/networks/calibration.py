"""A network that estimates the strength of each light from a few hundred pixels.

Under Lambert's law a tilt of the object resembles lights that are stronger on one side, so gloss
and interreflection bias a classical fit. This network also uses highlights and shadows. It iterates
one layer, and pools the pixels of each image between iterations.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsefold.core.products import multiply_full_precision
from sparsefold.photometric.networks.layer import (
    HIDDEN_CHANNELS,
    POOLED_CHANNELS,
    STATE_CHANNELS,
    ChannelLinear,
    PixelState,
    ReweightingLayer,
    build_head,
    build_perceptron,
    initialize_state,
    normalize_observations,
)

ITERATION_COUNT = 7  # applications of the shared layer
LIGHT_CHANNELS = 64  # of each light's features


class StrengthEstimates(NamedTuple):
    log_strengths: list[Tensor]  # (scenes, q, 1) after each iteration, with mean 0
    error: Tensor  # (scenes, 1, 1): their expected error
    scaled_normals: Tensor


class CalibrationNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = ReweightingLayer()
        self.to_pixels = ChannelLinear(LIGHT_CHANNELS, HIDDEN_CHANNELS, 0.5)
        self.update = build_perceptron(2 * POOLED_CHANNELS + LIGHT_CHANNELS + 8, LIGHT_CHANNELS)
        self.share = build_perceptron(4 * LIGHT_CHANNELS + STATE_CHANNELS, LIGHT_CHANNELS)
        self.step = build_head(LIGHT_CHANNELS, 3, 0.2)
        self.trend = build_head(LIGHT_CHANNELS, 3, 0.02)
        self.error = build_head(LIGHT_CHANNELS, 1)

    def forward(self, observed: Tensor, clipped: Tensor, lights: Tensor) -> tuple[Tensor, Tensor]:
        estimates = self.run_iterations(observed, clipped, lights)
        return estimates.log_strengths[-1], estimates.error

    def run_iterations(
        self, observed: Tensor, clipped: Tensor, lights: Tensor
    ) -> StrengthEstimates:
        observations = normalize_observations(observed, clipped, lights)
        state, estimates = initialize_state(observations), []
        log_strengths = torch.zeros_like(lights[..., :1])
        features = log_strengths.expand(LIGHT_CHANNELS, -1, -1, -1)
        axes = lights.permute(2, 0, 1)[..., None]
        for _ in range(ITERATION_COUNT):
            state, weights, hidden = self.layer(observations, state, self.to_pixels(features))
            # Two classical steps: the robust ratio to the fit, and the photograph's brightness.
            predicted = multiply_full_precision(lights, state.scaled_normals.detach()).clip(min=0)
            weights = weights.detach()
            ratio = _compute_log_ratio(observations.values * weights, predicted * weights)
            brightness = 2 * _compute_log_ratio(
                observations.values.sqrt(), (predicted + 1e-3).sqrt()
            )
            steps = torch.stack([ratio, brightness, log_strengths.detach()])
            extra_features = [
                (5 * steps).tanh(),
                (30 * steps[:1]).tanh(),
                2 * axes,
                torch.ones_like(axes[:1]),
            ]
            relative_weights = weights / (weights.mean(2, keepdim=True) + 1e-8)
            pooled = [
                hidden.mean(3, True),
                (hidden * relative_weights.to(hidden.dtype)).mean(3, True),
            ]
            features = _bound_features(
                features + self.update(torch.cat([*pooled, features, *extra_features]))
            )
            moments = torch.cat([features, *(2 * features * axis for axis in axes.unbind())])
            rig_features = self.share(
                torch.cat([moments.mean(2, True), state.features.mean(3, True)])
            )
            features = features + rig_features

            ratio_gain, brightness_gain, offset = self.step(features).float().unbind()
            trend = self.trend(rig_features).float()
            step = (0.5 + ratio_gain) * ratio + brightness_gain * brightness + 0.05 * offset
            log_strengths = log_strengths + (step + (trend * axes).sum(0)).clip(-1.5, 1.5)
            log_strengths = log_strengths - log_strengths.mean(1, keepdim=True)
            estimates.append(log_strengths)
            level = observations.level
            observations = normalize_observations(
                observed / log_strengths.detach().exp(), clipped, lights
            )
            fit = state.scaled_normals.detach() * level / observations.level
            last_fit, state = state.scaled_normals, PixelState(fit, _bound_features(state.features))
        log_error = self.error(rig_features)[0].float() - 3.5
        return StrengthEstimates(estimates, log_error.clip(max=0).exp(), last_fit)


def _compute_log_ratio(observed: Tensor, predicted: Tensor) -> Tensor:
    numerator, denominator = (
        values.mean(2, keepdim=True) + 1e-6 for values in (observed, predicted)
    )
    return (numerator / denominator).log()


def _bound_features(features: Tensor) -> Tensor:
    """Scale `features` to a root mean square below 1, so that iteration cannot inflate them."""
    return features / (1 + (features * features).mean(0, keepdim=True)).sqrt()

"""The shrinker of VAMP: the posterior mean under a spike-and-slab prior.

Each entry is 0 or is drawn from a Gaussian slab. Every layer refits each signal's prior, including
the reliability of its side information.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsefold.core.domain import SignalDomain
from sparsefold.core.products import EPSILON, PositiveParameter, compute_row_norms, sum_rows
from sparsefold.core.vamp import VampState
from sparsefold.priors import spike_slab
from sparsefold.priors.spike_slab import SlabMoments
from sparsefold.solvers.vamp_parameters import (
    MAX_DENSITY,
    MAX_ONSAGER_TRAINED,
    MAX_SIDE_DENSITY,
    MIN_DENSITY_OFF_SIDE,
    MIN_ONSAGER,
    MIN_SIDE_DENSITY,
    estimate_side_density,
)


class EntryPrior(nn.Module):
    """Each entry's offset to the prior log-odds. All layers share it."""

    log_odds: Tensor

    def __init__(self, entry_count: int) -> None:
        super().__init__()
        self.register_buffer("log_odds", torch.zeros(entry_count))


class PosteriorMean(nn.Module):
    """x = E[x | u] for u = x + N(0, θ); then z = (x − α·u) / (1 − α), with α = mean Var[x | u] / θ.

    With `damping`, z takes only that fraction of its update, which stabilises coherent matrices.
    """

    state_type = VampState

    def __init__(
        self,
        domain: SignalDomain,
        size: int,
        damping: float | None,
        prior: EntryPrior | None = None,
    ) -> None:
        super().__init__()
        self.domain, self.size, self.prior = domain, size, prior
        self.bias = nn.Parameter(torch.zeros(()))  # added to the prior log-odds
        self.width = PositiveParameter(1.0)  # multiplies the slab variance
        self.slope = PositiveParameter(1.0)  # multiplies α
        self.gain = PositiveParameter(1.0)  # multiplies x in z
        self.damping = None if damping is None else PositiveParameter(damping)

    def forward(self, state: VampState) -> VampState:
        domain, u, noise = self.domain, state.point, state.threshold
        moments = self._compute_side_moments(state) if domain.side else self._compute_moments(state)
        if domain.nonnegative:
            moments = spike_slab.truncate_slab(*moments)
        log_odds, mean, slab_variance = moments
        log_odds = log_odds + self.prior.log_odds if self.prior else log_odds
        probability = domain.repeat_parts(log_odds.sigmoid())
        x, active_count = probability * mean, sum_rows(probability)
        if domain.side or domain.nonnegative:
            within_slab = sum_rows(probability * slab_variance)
        else:  # all entries have the same variance
            within_slab = active_count * slab_variance
        variance = (sum_rows(x * (mean - x)) + within_slab) / self.size
        densities = self._update_densities(state, probability, active_count)
        state = replace(
            state, x=x, variance=variance, inclusion_probability=probability, **densities
        )

        alpha = (self.slope() * variance / noise).clip(MIN_ONSAGER, MAX_ONSAGER_TRAINED)
        scale = (1 - alpha).reciprocal()
        z_variance = noise * alpha * scale
        if self.damping is None:
            z = x * (scale * self.gain()) - u * (alpha * scale)
        else:
            damping = self.damping()
            scale = scale * damping
            z = x * (scale * self.gain()) - u * (alpha * scale) + state.z * (1 - damping)
            z_variance = z_variance**damping * state.z_variance ** (1 - damping)
        return replace(state, z=z, z_variance=z_variance)

    def _compute_moments(self, state: VampState) -> SlabMoments:
        """Return each entry's log-odds of being active, and its mean and variance if it is."""
        u, noise = state.point, state.threshold
        slab_variance = self._estimate_variance(sum_rows(u * u) / self.size, noise, state.density)
        evidence, mean, variance = spike_slab.compute_slab_moments(u, slab_variance, noise)
        return (
            self.domain.sum_parts(evidence) + self._compute_log_odds(state.density),
            mean,
            variance,
        )

    def _compute_side_moments(self, state: VampState) -> SlabMoments:
        """Centre the slab on the multiple of `side` that best fits u, with that fit's variance.

        Unrelated side information gets a gain of 0 and the overall density, so it has no effect.
        """
        u, noise, extra_density = state.point, state.threshold, state.side_density - state.density
        side, mask = state.side.chunk(2, -1)
        mask_count, center = sum_rows(mask) + 1, side * sum_rows(side * u)
        misfit = sum_rows((u - center) * (u - center) * mask) / mask_count
        on_side = self._estimate_variance(misfit, noise, state.side_density)
        mean_density = state.density + extra_density * (mask_count / self.size)
        off_side = self._estimate_variance(sum_rows(u * u) / self.size, noise, mean_density)
        evidence, mean, variance = spike_slab.compute_centered_slab_moments(
            u, center, off_side * (1 - mask) + on_side * mask, noise
        )
        prior = self._compute_log_odds(state.density + extra_density * mask) / self.domain.parts
        return self.domain.sum_parts(evidence + prior), mean, variance

    def _estimate_variance(self, mean_square: Tensor, noise: Tensor, density: Tensor) -> Tensor:
        return spike_slab.estimate_slab_variance(mean_square, noise, density) * self.width()

    def _compute_log_odds(self, density: Tensor) -> Tensor:
        return spike_slab.logit(density) + self.bias

    def _update_densities(
        self, state: VampState, probability: Tensor, active_count: Tensor
    ) -> dict[str, Tensor]:
        """Take one step of expectation-maximisation."""
        if not self.domain.side:
            return {"density": (active_count / self.size).clip(0.5 / self.size, MAX_DENSITY)}
        mask = state.side.chunk(2, -1)[1]
        mask_count, active_on_side = sum_rows(mask), sum_rows(probability * mask)
        density = (active_count - active_on_side) / (self.size - mask_count + 1)
        side_density = estimate_side_density(active_on_side, mask_count)
        return {
            "density": density.clip(MIN_DENSITY_OFF_SIDE, MAX_DENSITY),
            "side_density": side_density.clip(MIN_SIDE_DENSITY, MAX_SIDE_DENSITY),
        }


class SideMask(nn.Module):
    """Maps side (N, n) to [side / ‖side‖, mask], (N, 2n). The mask marks large entries."""

    def __init__(self, domain: SignalDomain) -> None:
        super().__init__()
        self.domain = domain
        self.margin = PositiveParameter(spike_slab.SIDE_MASK_MARGIN)
        self.sharpness = PositiveParameter(spike_slab.SIDE_MASK_SHARPNESS)

    def forward(self, side: Tensor) -> Tensor:
        side = side / compute_row_norms(side)
        log_energy = (self.domain.sum_parts(side * side) + EPSILON**1.5).log()
        mean = log_energy.mean(-1, keepdim=True)
        mask = spike_slab.compute_side_mask(log_energy, mean, self.margin(), self.sharpness())
        return torch.cat([side, self.domain.repeat_parts(mask)], -1)

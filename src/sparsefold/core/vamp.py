"""The step and the threshold rule of VAMP (Rangan, Schniter and Fletcher 2019) as modules.

With A = P·diag(s)·Vᵀ, they work on the whitened measurements Pᵀy / s = Vᵀx + noise / s. As in
error-based thresholding, the noise level and the error are estimated from each signal's residual.
"""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from sparsefold.core.products import (
    EPSILON,
    FrozenLinear,
    PositiveParameter,
    multiply_full_precision,
    sum_rows,
)
from sparsefold.solvers.vamp_parameters import INITIAL_NOISE_RATIO, MAX_NOISE_RATIO, MIN_NOISE_RATIO


@dataclass(frozen=True)
class VampState:
    """The state between two VAMP layers. The fields from `error` on are (N, 1)."""

    y: Tensor  # whitened
    side: Tensor
    x: Tensor
    previous: Tensor
    z: Tensor  # the extrinsic estimate: x with the Onsager correction
    point: Tensor  # u
    inclusion_probability: Tensor  # that each entry is active
    weights: Tensor  # 1 / (s² + w/τ), (N, rank)
    error: Tensor  # σ², the variance of u about the truth
    threshold: Tensor  # the value of σ² that the shrinker uses
    z_variance: Tensor  # τ
    variance: Tensor  # the mean posterior variance of an entry of x
    density: Tensor
    side_density: Tensor  # inside the side mask

    @staticmethod
    def from_inputs(
        y: Tensor,
        side: Tensor,
        z: Tensor,
        weights: Tensor,
        z_variance: Tensor,
        density: Tensor,
        side_density: Tensor,
    ) -> VampState:
        """Build a state from the fields that a layer reads. The others hold placeholders."""
        rows = dict.fromkeys(("x", "previous", "z", "point", "inclusion_probability"), z)
        scalars = dict.fromkeys(("error", "threshold", "z_variance", "variance"), z_variance)
        densities = {"density": density, "side_density": side_density}
        return VampState(y, side, weights=weights, **rows, **scalars, **densities)


class WhitenedMatrix(nn.Module):
    """Vᵀ and s², which all layers share."""

    power: Tensor

    def __init__(self, right_vectors: Tensor, power: Tensor) -> None:
        super().__init__()
        self.rank, self.size = right_vectors.shape
        self.measure = FrozenLinear(right_vectors)
        self.register_buffer("power", power)
        self.ratio_bounds = (
            MIN_NOISE_RATIO * float(power.min()),
            MAX_NOISE_RATIO * float(power.max()),
        )


class VampStep(nn.Module):
    """u = z + c·V·diag(d)·r with r = y − Vᵀz, d = s² / (s² + w/τ) and c = n / Σd.

    The first step has z = 0, and uses one learned w/τ instead of an estimate for each signal.
    """

    state_type = VampState

    def __init__(self, matrix: WhitenedMatrix, is_first: bool = False) -> None:
        super().__init__()
        self.matrix, self.is_first = matrix, is_first
        self.noise = PositiveParameter(INITIAL_NOISE_RATIO if is_first else 1.0)
        self.gain = PositiveParameter(1.0)

    def forward(self, state: VampState) -> VampState:
        matrix, power = self.matrix, self.matrix.power
        if self.is_first:
            residual, ratio = state.y, self.noise().reshape(1, 1)
        else:
            residual = state.y - matrix.measure(state.z)
            ratio = self._estimate_noise_ratio(residual, state).clip(*matrix.ratio_bounds)
        inverse = (power + ratio).reciprocal()
        gains = inverse * power
        weighted = gains * residual
        z_variance = sum_rows(weighted * residual) / matrix.rank + EPSILON
        # n − Σd, in a form that does not cancel when A is square.
        gain_deficit = ratio * sum_rows(inverse) + (matrix.size - matrix.rank)
        gain_sum = sum_rows(gains)
        correction = multiply_full_precision(
            weighted * ((self.gain() * matrix.size) / gain_sum), matrix.measure.matrix
        )
        return replace(
            state,
            point=correction if self.is_first else state.z + correction,
            error=z_variance * (gain_deficit / gain_sum),
            weights=inverse,
        )

    def _estimate_noise_ratio(self, residual: Tensor, state: VampState) -> Tensor:
        """Take one Fisher-scoring step on w/τ for r² ≈ τ + w/s², with τ from the shrinker."""
        information = state.weights * state.weights
        weights = information * self.matrix.power
        observed = sum_rows(weights * residual * residual) / (state.z_variance * self.noise())
        return (observed - sum_rows(weights)) / sum_rows(information)


class ErrorVariance(nn.Module):
    """The error-based threshold of a posterior-mean shrinker: the variance θ = ρ·σ²."""

    state_type = VampState

    def __init__(self) -> None:
        super().__init__()
        self.factor = PositiveParameter(1.0)

    def forward(self, state: VampState) -> Tensor:
        return self.factor() * state.error + EPSILON

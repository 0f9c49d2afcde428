"""Complete solvers as modules, in the caller's units and with an error estimate for each signal."""

from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsefold.common.validation import Array
from sparsefold.core import methods
from sparsefold.core.domain import SignalDomain
from sparsefold.core.inputs import InputSpec, accept_leading_axes
from sparsefold.core.loop import UnrolledNetwork
from sparsefold.core.products import EPSILON, FrozenLinear, compute_row_norms, sum_rows
from sparsefold.core.steps import Gradient, Onsager
from sparsefold.core.unrolled_vamp import UnrolledVamp
from sparsefold.core.vamp import VampState
from sparsefold.files.model_file import ModelFile
from sparsefold.operators.dense import normalize_columns
from sparsefold.operators.real_form import build_real_matrix
from sparsefold.priors.spike_slab import MIN_INCLUSION_PROBABILITY, logit
from sparsefold.runtime.trace import MethodModule, pack_model, trace_module
from sparsefold.signals.settings import LAYERS_PER_PASS, Settings
from sparsefold.solvers.error_estimation import (
    compute_error_weights,
    estimate_active_variance,
    estimate_entry_error,
)
from sparsefold.solvers.method_names import DEFAULT_METHOD
from sparsefold.solvers.vamp_parameters import (
    EXACT_ERROR,
    HARD_ERROR,
    MAX_LOAD_RATIO,
    MIN_TOLERANCE,
    MOVE_ERROR_RATIO,
    VARIANCE_INFLATION,
    compute_tolerance,
)

MIN_DIVISOR = 1e-32  # below the smallest accepted magnitude, 1e-30, and above float32's smallest
INITIAL_PENALTY = 0.02  # λ before training, for unit columns and ‖y‖ = 1


class NetworkOutput(NamedTuple):
    """`x` is (N, n); `error` and `converged` are (N, 1); `carry` is the input of a further pass."""

    x: Tensor
    error: Tensor
    converged: Tensor
    carry: Tensor


class SolverNetwork(nn.Module):
    """Scales the columns of A and each y to unit norm, so that results do not depend on units."""

    columns: Tensor  # the factors that scale the columns
    core: UnrolledNetwork

    def __init__(self, matrix: Array, settings: Settings) -> None:
        super().__init__()
        self.domain = SignalDomain(settings.complex, settings.nonnegative, settings.side)
        self.is_scaled = settings.lam is None  # an explicit `lam` is in the caller's units
        matrix = build_real_matrix(matrix) if settings.complex else matrix
        unit, factors = normalize_columns(matrix)
        self.matrix = unit if self.is_scaled else matrix
        self.input_spec = InputSpec(len(matrix), matrix.shape[1], settings.side)
        columns = torch.tensor(factors, dtype=torch.float32)
        self.register_buffer("columns", columns if self.is_scaled else torch.ones_like(columns))

    def compute_scale(self, y: Tensor) -> Tensor:
        """Return ‖y‖, (N, 1), without overflow or underflow in the squares."""
        if not self.is_scaled:
            return torch.ones_like(y[:, :1])
        peak = y.abs().amax(-1, keepdim=True).detach().clip(min=MIN_DIVISOR)
        return peak * compute_row_norms(y * peak.reciprocal()).clip(min=1.0)


class PublishedMethodNetwork(SolverNetwork):
    """A published method, and a small network that estimates its error."""

    def __init__(self, matrix: Array, settings: Settings) -> None:
        super().__init__(matrix, settings)
        self.core = methods.network(
            settings.method,
            torch.tensor(self.matrix),
            settings.layers,
            norm=settings.norm,
            lam=INITIAL_PENALTY if settings.lam is None else settings.lam,
            signal_norm=1.0,
            noise=settings.noise,
            domain=self.domain,
        )
        steps = [step for step in self.core.modules() if isinstance(step, Gradient | Onsager)]
        self.measure = (
            steps[0].measure if steps else FrozenLinear(torch.tensor(self.matrix).float())
        )
        self.error_estimator = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))

    def estimate(self, y: Tensor, side: Tensor | None = None) -> Tensor:
        """Return x in the units of the scaled columns."""
        scale = self.compute_scale(y)
        if side is not None:
            side = side / self.columns.clip(min=MIN_DIVISOR) / scale
        return self.core(y / scale, side) * scale

    def compute_features(self, x: Tensor, y: Tensor) -> Tensor:
        """Return (N, 6) values of order 1: log misfit, log energy, and four soft support sizes."""
        peak = y.abs().amax(-1, keepdim=True).clip(min=MIN_DIVISOR)
        x, y = x / peak, y / peak
        residual, squares = y - self.measure(x), x * x
        misfit, energy = sum_rows(residual * residual) + EPSILON, sum_rows(squares) + EPSILON
        y_energy, noise = sum_rows(y * y) + EPSILON, misfit / y.shape[1]
        floors = (noise * 0.1, noise * 10, energy * 1e-7, energy * 1e-4)
        counts = [(squares / (squares + floor)).mean(-1, keepdim=True) * 5 - 1 for floor in floors]
        return torch.cat(
            [(misfit / y_energy).log() / 8 + 1, (energy / y_energy).log(), *counts], -1
        )

    def predict_log_error(self, features: Tensor) -> Tensor:
        """Return the logarithm of the relative residual, plus a learned correction."""
        return 4 * (features[:, :1] - 1) + self.error_estimator(features)

    @accept_leading_axes
    def forward(self, y: Tensor, side: Tensor | None = None) -> NetworkOutput:
        x = self.estimate(y, side)
        features, peak = self.compute_features(x, y), y.abs().amax(-1, keepdim=True)
        gain = self._compute_error_gain(x / peak.clip(min=MIN_DIVISOR))
        error = (self.predict_log_error(features).exp() * gain).clip(max=1) * (peak > 0)
        return NetworkOutput(x * self.columns, error, features[:, :1] < 1, features)

    def _compute_error_gain(self, x: Tensor) -> Tensor:
        """Return the factor, at least 1, from the error on unit columns to the caller's units."""
        weights, squares = compute_error_weights(self.columns), x * x
        squared_gain = weights.mean() * sum_rows(squares) / (sum_rows(weights * squares) + EPSILON)
        return squared_gain.clip(min=1).sqrt()


class VampSolverNetwork(SolverNetwork):
    """The default solver. `forward` runs its trained layers, and `further` one more damped pass."""

    core: UnrolledVamp

    def __init__(self, matrix: Array, settings: Settings) -> None:
        super().__init__(matrix, settings)
        self.has_fixed_depth = not settings.passes
        self.core = UnrolledVamp(
            self.matrix, settings.layers, self.domain, settings.density, settings.uneven
        )

    def _run_layers(self, y: Tensor, side: Tensor | None) -> tuple[VampState, Tensor]:
        scale = self.compute_scale(y)
        if side is not None:
            side = side / self.columns.clip(min=MIN_DIVISOR)
            side = side / self.compute_scale(side)
        # y = 0 is replaced by ones with a scale of 0, which keeps every gradient finite.
        is_nonzero = (scale > 10 * MIN_DIVISOR).to(y.dtype)
        y = y * scale.reciprocal() + (1 - is_nonzero)
        return self.core.layers(self.core.create_state(y, side)), scale * is_nonzero

    def estimate(self, y: Tensor, side: Tensor | None = None) -> Tensor:
        """Return x in the units of the scaled columns."""
        state, scale = self._run_layers(y, side)
        return state.x * scale

    @accept_leading_axes
    def forward(self, y: Tensor, side: Tensor | None = None) -> NetworkOutput:
        return self._build_output(*self._run_layers(y, side))

    def further(self, carry: Tensor) -> NetworkOutput:
        """Continue from the `carry` of an earlier output. Model files store this graph name."""
        rank, size = self.core.whitened.rank, self.core.size
        widths = [1, 1, 1, 1, rank, rank, size] + ([2 * size] if self.domain.side else [])
        scale, z_variance, density, side_density, y, weights, z, *side = carry.split(widths, -1)
        state = VampState.from_inputs(
            y, side[0] if side else z, z, weights, z_variance, density, side_density
        )
        for _ in range(LAYERS_PER_PASS):
            state = self.core.further(state)
        return self._build_output(state, scale)

    def _build_output(self, state: VampState, scale: Tensor) -> NetworkOutput:
        """Apply the stopping rule of `solvers.vamp_parameters`, and undo the scaling."""
        rank, size, update = self.core.whitened.rank, self.core.size, state.x - state.previous
        energy = sum_rows(state.x * state.x) + EPSILON**0.5
        squared_update = sum_rows(update * update) / energy
        error = torch.maximum(state.variance * size / energy, MOVE_ERROR_RATIO * squared_update)
        load = state.variance / state.threshold * size
        if rank < size:
            error = torch.where(load < MAX_LOAD_RATIO * rank, error, 1.0)
        error = error.clip(max=1) * (scale > 0)
        gains = state.weights * self.core.whitened.power
        tolerance = compute_tolerance(load * sum_rows(gains * gains) / sum_rows(gains) ** 2)
        tolerance = torch.where(error < HARD_ERROR, tolerance, MIN_TOLERANCE)
        converged = (error < EXACT_ERROR) | (squared_update < tolerance * error)
        inflation = torch.where(error < HARD_ERROR, 1.0, VARIANCE_INFLATION**LAYERS_PER_PASS)
        carry = [scale, state.z_variance * inflation, state.density, state.side_density]
        carry += [state.y, state.weights.expand_as(state.y), state.z]
        if self.domain.side:
            carry.append(state.side)
        x = state.x
        if not self.has_fixed_depth:  # a fixed depth is trained through x, and needs its gradient
            x = x * (state.inclusion_probability > MIN_INCLUSION_PROBABILITY)
        error = torch.maximum(error, self._estimate_squared_error(state)).clip(max=1) * (scale > 0)
        return NetworkOutput(
            x * self.columns * scale, error.sqrt(), converged, torch.cat(carry, -1)
        )

    def _estimate_squared_error(self, state: VampState) -> Tensor:
        """Return the squared relative error in the caller's units."""
        weights = compute_error_weights(self.columns)
        energy = sum_rows(weights * state.x * state.x) + EPSILON**0.5
        if self.domain.side:
            return state.variance * weights.sum() / energy
        variance = estimate_active_variance(energy, sum_rows(state.inclusion_probability))
        errors = estimate_entry_error(
            state.x, state.point, weights, variance, state.threshold, logit(state.density)
        )
        return sum_rows(errors) / energy


def build_network(
    matrix: Array, settings: Settings, log_odds: Array | None = None
) -> PublishedMethodNetwork | VampSolverNetwork:
    """Build the untrained network for `settings`."""
    network = (VampSolverNetwork if settings.method == DEFAULT_METHOD else PublishedMethodNetwork)(
        matrix, settings
    )
    if log_odds is not None:
        network.get_buffer("core.prior.log_odds").copy_(torch.tensor(log_odds))
    return network


def trace_network(
    network: PublishedMethodNetwork | VampSolverNetwork, matrix: Array, settings: Settings
) -> ModelFile:
    """Trace `network` to ONNX, and return its model file."""
    m, n = network.matrix.shape
    inputs = {"y": torch.ones(2, m)} | ({"side": torch.ones(2, n)} if settings.side else {})
    graphs = {"forward": trace_module(network, inputs, NetworkOutput._fields)}
    if settings.passes:
        carry = {"carry": network(**inputs).carry.detach()}
        output_names = (*NetworkOutput._fields[:-1], "next_carry")
        graphs["further"] = trace_module(MethodModule(network, "further"), carry, output_names)
    return pack_model("signals", asdict(settings), network, graphs, matrix)

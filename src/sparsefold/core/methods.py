"""The published methods, each a choice of step, threshold rule and shrinker.

docs/papers.md lists where they depart from their papers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsefold.common.validation import MAX_LAYERS, require, require_choice
from sparsefold.core import shrinkers, steps, thresholds
from sparsefold.core.domain import REAL, SignalDomain
from sparsefold.core.implicit_matrix import ImplicitMatrix, create_linear
from sparsefold.core.inputs import InputSpec
from sparsefold.core.loop import Layer, State, UnrolledNetwork
from sparsefold.core.products import EPSILON, PositiveParameter
from sparsefold.solvers.method_names import DEFAULT_LAYERS, SIDE_METHODS

MAX_SELECTED_PERCENT = 13  # percent of the entries (Chen, Liu, Wang and Yin 2018)
# Lower bound on EBT's threshold, in standard deviations of the interference between entries; 2%
# of Gaussian interference exceeds it. Below it, support selection passes interference unshrunk
# for a very sparse signal, and the error falls by only 3 dB per layer.
INTERFERENCE_DEVIATIONS = 2.3


@dataclass(frozen=True)
class Setup:
    """The matrix and the initial weights from which a method builds its layers.

    Parameters
    ----------
    matrix : Tensor or ImplicitMatrix, shape (m, n)
        The sensing matrix A. An operator is an `ImplicitMatrix`, which has `.T`, `@` and `/`.
    layers : int, default 16
        Number of layers.
    lam : float, default 0.1
        Penalty λ of the classical algorithm that an untrained network reproduces.
    signal_norm : float, optional
        Typical ‖y‖. If given, the network starts from ALISTA's analytic matrix and decreasing
        thresholds instead of the classical algorithm, and needs far fewer training steps.
    noise : float, default 0
        Typical ‖noise‖ / ‖y‖.
    tied : bool, default False
        Share the trainable matrices between layers.
    ebt : {1, 2}, optional
        The norm of error-based thresholds (EBT). None selects constant thresholds.
    domain : SignalDomain, default real
        Whether x is complex or non-negative.
    """

    matrix: Any
    layers: int = DEFAULT_LAYERS
    lam: float = 0.1
    signal_norm: float | None = None
    noise: float = 0.0
    tied: bool = False
    ebt: int | None = None
    domain: SignalDomain = REAL

    @cached_property
    def measure(self) -> nn.Module:
        """The module x (N, n) ↦ A x (N, m), shared by all layers."""
        return create_linear(self.matrix)

    @cached_property
    def lipschitz(self) -> float:
        """L = 1.001·‖A‖₂², an upper bound on the Lipschitz constant of the data term's gradient."""
        if isinstance(self.matrix, ImplicitMatrix):
            return 1.001 * self.matrix.compute_spectral_norm() ** 2
        return 1.001 * float(torch.linalg.matrix_norm(self.matrix, 2)) ** 2

    @cached_property
    def back(self) -> Any:
        """The initial back-projection U, (n, m): Aᵀ / L, or ALISTA's matrix with `signal_norm`."""
        if self.signal_norm is None:
            return self.matrix.T / self.lipschitz
        return self.compute_analytic_matrix(ridge=10 * self.noise**2)

    def compute_analytic_matrix(self, ridge: float = 0.0) -> Tensor:
        """Return ALISTA's Wᵀ: rows vᵢ / (aᵢ·vᵢ) with V = (A Aᵀ + ridge·I)⁺ A."""
        require(
            not isinstance(self.matrix, ImplicitMatrix),
            "'alista', 'ebt-alista' and signal_norm need a dense matrix, but A is an operator;"
            " use 'lista-ss' without signal_norm, or pass A.toarray()",
        )
        matrix = self.matrix.double()
        gram = matrix @ matrix.T + ridge * torch.eye(len(matrix), device=matrix.device)
        columns = torch.linalg.pinv(gram, hermitian=True, rtol=1e-10) @ matrix
        return (columns / ((columns * matrix).sum(0) + EPSILON)).T.to(self.matrix.dtype)

    def learned(self, matrix: Any) -> list[nn.Module]:
        """Create one trainable linear module per layer.

        Parameters
        ----------
        matrix : Tensor or ImplicitMatrix, shape (rows, columns)
            The initial value. Of an `ImplicitMatrix`, only a scalar factor is trained.

        Returns
        -------
        list of torch.nn.Module
            `layers` modules. If `tied`, they are the same object.
        """
        if self.tied:
            return [create_linear(matrix, is_trainable=True)] * self.layers
        return [create_linear(matrix, is_trainable=True) for _ in range(self.layers)]

    def rule(
        self, depth: int, scale: float = 1.0, lower_bound: float = 0.0, offset: float = 0.3
    ) -> nn.Module:
        """Create the threshold rule of one layer.

        Parameters
        ----------
        depth : int
            Index of the layer, from 0.
        scale : float, default 1
            Multiplies the default initial threshold.
        lower_bound : float, default 0
            Training keeps EBT's threshold above this multiple of the root mean square of U r.
        offset : float, default 0.3
            EBT's initial offset, in standard deviations of the noise.

        Returns
        -------
        torch.nn.Module
            `thresholds.ErrorBased` if `ebt` is set, otherwise `thresholds.Constant`.
        """
        m, n = self.matrix.shape
        measurement_rms = (self.signal_norm or 1.0) / math.sqrt(m)
        if self.ebt:
            # Either norm gives 1.1 times the root mean square of n Gaussian entries.
            default_factor = 1.1 / math.sqrt(n) if self.ebt == 2 else 1.4 / n
            min_factor = default_factor * lower_bound / 1.1
            initial_value = max(scale * default_factor, min_factor)
            return thresholds.ErrorBased(
                initial_value, offset * self.noise * measurement_rms, self.ebt, min_factor
            )
        if self.signal_norm is None:
            return thresholds.Constant(self.lam / self.lipschitz)
        return thresholds.Constant(
            scale * measurement_rms * (1.1 * 0.75**depth + self.noise + 1e-6)
        )

    def create_selection_layer(self, step: nn.Module, depth: int, growth: float = 1.2) -> Layer:
        """Create a layer that selects min(growth·(depth + 1), 13) percent of the entries."""
        m, n = self.matrix.shape
        selected_count = int(
            n // self.domain.parts * min(growth * (depth + 1), MAX_SELECTED_PERCENT) / 100
        )
        # The interference as a fraction of the root mean square of U r, for the analytic U.
        interference = 0.0 if self.signal_norm is None else math.sqrt(max(1 - m / n, 0))
        # Selected noise gives the threshold no gradient, so the offset must start above it.
        rule = self.rule(depth, lower_bound=INTERFERENCE_DEVIATIONS * interference, offset=2.0)
        return self.layer(step, rule, shrinkers.SupportSelection(selected_count))

    def layer(self, step: nn.Module, rule: nn.Module, shrinker: shrinkers.Shrinker) -> Layer:
        """Combine three parts into a layer, and adapt the shrinker to the signal domain.

        Parameters
        ----------
        step : torch.nn.Module
            Sets `point` and `error` of a `State`; see `sparsefold.core.steps`.
        rule : torch.nn.Module
            Maps a `State` to a threshold; see `rule`.
        shrinker : shrinkers.Shrinker
            The non-linearity, written for real signals of either sign.

        Returns
        -------
        Layer

        Raises
        ------
        InputError
            If the parts have different state types.
        """
        if self.domain.nonnegative:
            shrinker = shrinkers.Rectified(shrinker)
        # ξ has no closed form on complex numbers, so it treats their parts separately.
        if self.domain.complex and not isinstance(shrinker, shrinkers.TowardsSide):
            shrinker = shrinkers.Radial(shrinker)
        return Layer(step, rule, shrinker)


type Layers = Iterator[nn.Module]


def build_ista(setup: Setup, shrinker: type[shrinkers.Shrinker] = shrinkers.Soft) -> Layers:
    """ISTA (Daubechies, Defrise and De Mol 2004)."""
    return _build_classical_layers(setup, shrinker(), [0.0] * setup.layers)


def build_sita(setup: Setup) -> Layers:
    """SITA: ISTA with side information (Tsiligianni and Deligiannis 2019)."""
    return build_ista(setup, shrinkers.TowardsSide)


def build_fista(setup: Setup) -> Layers:
    """FISTA (Beck and Teboulle 2009)."""
    t = [1.0]
    while len(t) < setup.layers:
        t.append((1 + math.sqrt(1 + 4 * t[-1] ** 2)) / 2)
    return _build_classical_layers(
        setup, shrinkers.Soft(), [0.0] + [(a - 1) / b for a, b in pairwise(t)]
    )


def _build_classical_layers(
    setup: Setup, shrinker: shrinkers.Shrinker, momenta: list[float]
) -> Layers:
    back = create_linear(setup.matrix.T / setup.lipschitz)
    rule = thresholds.Constant(setup.lam / setup.lipschitz)
    for momentum in momenta:
        step = steps.Gradient(setup.measure, back, momentum).requires_grad_(False)
        yield setup.layer(step, rule, shrinker)


def build_lista(setup: Setup, shrinker: type[shrinkers.Shrinker] = shrinkers.Soft) -> Layers:
    """LISTA (Gregor and LeCun 2010)."""
    if setup.ebt:  # the error is U r, which only the coupled form has
        yield from build_lista_cp(setup, shrinker)
        return
    grams, drives = setup.learned(setup.back @ setup.matrix), setup.learned(setup.back)
    for t in range(setup.layers):
        step = steps.Affine(grams[t] if t else None, None if t and setup.tied else drives[t])
        yield setup.layer(step, setup.rule(t), shrinker())


def build_lesita(setup: Setup) -> Layers:
    """LeSITA: LISTA with side information (Tsiligianni and Deligiannis 2019)."""
    return build_lista(setup, shrinkers.TowardsSide)


def build_lista_cp(setup: Setup, shrinker: type[shrinkers.Shrinker] = shrinkers.Soft) -> Layers:
    """LISTA with coupled weights (Chen, Liu, Wang and Yin 2018)."""
    for t, back in enumerate(setup.learned(setup.back)):
        yield setup.layer(steps.Gradient(setup.measure, back), setup.rule(t), shrinker())


def build_lista_ss(setup: Setup) -> Layers:
    """LISTA with support selection (Chen, Liu, Wang and Yin 2018)."""
    for t, back in enumerate(setup.learned(setup.back)):
        yield setup.create_selection_layer(steps.Gradient(setup.measure, back), t)


def build_alista(setup: Setup) -> Layers:
    """LISTA with analytic weights (Liu, Chen, Wang and Yin 2019)."""
    back = create_linear(setup.compute_analytic_matrix())
    for t in range(setup.layers):
        yield setup.create_selection_layer(steps.Gradient(setup.measure, back), t)


def build_elista(setup: Setup) -> Layers:
    """LISTA with an extragradient step (Li et al. 2021)."""
    back = create_linear(setup.back, is_trainable=True)
    # From the analytic initialisation, a full extrapolation step diverges. EBT reads the residual
    # at the extrapolated point, which underestimates the error of the point that is shrunk.
    extrapolation_gain = 1.0 if setup.signal_norm is None else 0.25
    factor = 2.0 if setup.ebt else 1.0
    for t in range(setup.layers):
        extrapolation_step = steps.Gradient(setup.measure, back, gain=extrapolation_gain)
        correction_step = steps.Extragradient(setup.measure, back)
        yield nn.Sequential(
            setup.layer(
                extrapolation_step,
                setup.rule(t, factor * extrapolation_gain),
                shrinkers.Multistage(),
            ),
            setup.layer(correction_step, setup.rule(t, factor), shrinkers.Multistage()),
        )


def build_hybrid_lista_ss(setup: Setup) -> Layers:
    """LISTA-SS with a convolutional network in each layer (Zheng et al. 2022)."""
    back = create_linear(setup.back, is_trainable=True)
    channels = pairwise((1, 16, 16, 1))
    first, middle, last = (nn.Conv1d(i, o, 9, padding=4, bias=False) for i, o in channels)
    nn.init.zeros_(last.weight)
    refiner = nn.Sequential(first, nn.ReLU(), middle, nn.ReLU(), last)
    for t in range(setup.layers):
        gradient_step = steps.Gradient(setup.measure, back)
        refined_step = steps.Refined(setup.measure, back, refiner)
        yield BlendedLayers(
            setup.create_selection_layer(gradient_step, t, growth=0.7),
            setup.create_selection_layer(refined_step, t, growth=0.7),
        )


def build_lamp(setup: Setup) -> Layers:
    """Learned approximate message passing (Borgerding, Schniter and Rangan 2017)."""
    initial_value, factor = setup.back, 1.3 / setup.lipschitz
    if setup.signal_norm is not None:
        initial_value, factor = setup.compute_analytic_matrix(ridge=1.0), 1.3
    beta = PositiveParameter(1.0)
    for back in setup.learned(initial_value):
        step = steps.Onsager(setup.measure, back, beta)
        beta = PositiveParameter(1.0)
        rule = thresholds.ErrorBased(factor / math.sqrt(setup.matrix.shape[0]))
        yield setup.layer(step, rule, shrinkers.ScaledSoft(beta))


class BlendedLayers(nn.Module):
    """x = α v + (1 − α) w of two layers' outputs, with 1 − α = sigmoid(c)·θ₁ / (θ₁ + θ₂)."""

    def __init__(self, first: Layer, second: Layer) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.balance = nn.Parameter(torch.tensor(2.0))

    def forward(self, state: State) -> State:
        v = self.first(state)
        w = self.second(v)
        second_weight = self.balance.sigmoid() * v.threshold / (v.threshold + w.threshold + EPSILON)
        return replace(w, x=v.x + second_weight * (w.x - v.x))


METHODS: dict[str, Callable[[Setup], Layers]] = {
    "ista": build_ista,
    "fista": build_fista,
    "sita": build_sita,
    "lista": build_lista,
    "lista-cp": build_lista_cp,
    "lista-ss": build_lista_ss,
    "alista": build_alista,
    "elista": build_elista,
    "hybrid-lista-ss": build_hybrid_lista_ss,
    "lamp": build_lamp,
    "lesita": build_lesita,
}
_PUBLISHED_METHODS = dict(METHODS)  # without those that the user registers
# Methods that have an "ebt-" variant.
EBT_METHODS = ("lista", "lista-ss", "alista", "elista", "hybrid-lista-ss", "lesita")


def get_method_names() -> list[str]:
    return [*METHODS, *(f"ebt-{name}" for name in EBT_METHODS)]


def network(
    method: str, matrix: Any, layers: int = DEFAULT_LAYERS, *, norm: int = 2, **setup_options: Any
) -> UnrolledNetwork:
    """Build `method` for a real matrix or an `ImplicitMatrix`. See `sparsefold.network`."""
    require_choice(method, get_method_names(), "method")
    require_choice(norm, (1, 2), "norm")
    require_layer_count(layers)
    if not isinstance(matrix, ImplicitMatrix):
        matrix = torch.as_tensor(matrix).detach()
        require(matrix.ndim == 2, f"matrix has shape {tuple(matrix.shape)}; pass shape (m, n)")
        require(
            not matrix.is_complex(),
            f"matrix has dtype {matrix.dtype}; pass a real matrix, or a complex one as an operator",
        )
        matrix = matrix.float()
    ebt_norm = norm if method.startswith("ebt-") else None
    setup = Setup(matrix, layers, ebt=ebt_norm, **setup_options)
    base_method, (m, n) = method.removeprefix("ebt-"), matrix.shape
    build_layers = METHODS[base_method]
    # The parts of a method that the user registered may or may not read `side`.
    is_published = build_layers is _PUBLISHED_METHODS.get(base_method)
    requires_side = method in SIDE_METHODS if is_published else None
    return UnrolledNetwork(build_layers(setup), n, InputSpec(m, n, requires_side))


def require_layer_count(layers: int) -> None:
    require(1 <= layers <= MAX_LAYERS, f"layers must be from 1 to {MAX_LAYERS}, got {layers}")

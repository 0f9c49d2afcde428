"""The default solver as a network: a few VAMP layers, and a damped layer for hard signals."""

import torch
from torch import Tensor, nn

from sparsefold.common.validation import Array
from sparsefold.core.domain import SignalDomain
from sparsefold.core.loop import Layer, UnrolledNetwork
from sparsefold.core.posterior import EntryPrior, PosteriorMean, SideMask
from sparsefold.core.products import FrozenLinear
from sparsefold.core.vamp import ErrorVariance, VampState, VampStep, WhitenedMatrix
from sparsefold.operators.dense import compute_svd
from sparsefold.solvers.vamp_parameters import DAMPING, INITIAL_SIDE_DENSITY, SINGULAR_VALUE_CUTOFF


class UnrolledVamp(UnrolledNetwork):
    """Maps y (N, m) and side (N, n) to x (N, n), for a `matrix` (m, n) with unit-norm columns.

    With `has_entry_prior`, `prior.log_odds` holds each entry's offset to the log-odds.
    """

    state_type = VampState

    def __init__(
        self,
        matrix: Array,
        layer_count: int,
        domain: SignalDomain,
        density: float,
        has_entry_prior: bool = False,
    ) -> None:
        left, power, right = map(torch.tensor, compute_svd(matrix, SINGULAR_VALUE_CUTOFF))
        whitened, size = WhitenedMatrix(right.float(), power.float()), matrix.shape[1]
        prior = EntryPrior(size // domain.parts) if has_entry_prior else None

        def build_layer(is_first: bool, damping: float | None = None) -> Layer:
            shrinker = PosteriorMean(domain, size, damping, prior)
            return Layer(VampStep(whitened, is_first), ErrorVariance(), shrinker)

        super().__init__((build_layer(depth == 0) for depth in range(layer_count)), size)
        self.further = build_layer(False, DAMPING).requires_grad_(False)
        self.prior, self.whitened = prior, whitened
        self.whiten = FrozenLinear((left / power.sqrt()).T.float())
        self.mark = SideMask(domain) if domain.side else None
        self.densities = nn.Parameter(torch.tensor([density, INITIAL_SIDE_DENSITY]).logit())

    def create_state(self, y: Tensor, side: Tensor | None = None) -> VampState:
        whitened, zeros = self.whiten(y), y.new_zeros(y.shape[0], self.size)
        side = zeros if side is None else side
        side = self.mark(side) if self.mark else side
        density, side_density = (y.new_ones(y.shape[0], 1) * self.densities.sigmoid()).chunk(2, -1)
        return VampState.from_inputs(
            whitened, side, zeros, whitened, density, density, side_density
        )

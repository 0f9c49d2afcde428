"""Threshold rules: map the state after a step to θ, a scalar or one value per signal."""

from torch import Tensor, nn

from sparsefold.core.loop import State
from sparsefold.core.products import PositiveParameter, compute_row_norms, sum_rows


class Constant(nn.Module):
    """One learned θ for all signals."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.value = PositiveParameter(value)

    def forward(self, state: State) -> Tensor:
        return self.value()


class ErrorBased(nn.Module):
    """Error-based threshold (EBT): θ = factor·‖error‖ + offset, in the ℓ1 or ℓ2 `norm`.

    With offset = 0 the network is positively homogeneous: f(c·y) = c·f(y) for c > 0. Training
    keeps `factor` at or above `min_factor`.
    """

    def __init__(
        self, factor: float, offset: float = 0.0, norm: int = 2, min_factor: float = 0.0
    ) -> None:
        super().__init__()
        self.factor, self.norm = PositiveParameter(factor, min_factor), norm
        self.offset = PositiveParameter(offset) if offset else None

    def forward(self, state: State) -> Tensor:
        error_norm = (
            compute_row_norms(state.error) if self.norm == 2 else sum_rows(state.error.abs())
        )
        threshold = self.factor() * error_norm
        return threshold + self.offset() if self.offset else threshold

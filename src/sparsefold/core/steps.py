"""Linear steps. Each sets `point`, for the shrinker, and `error`, for the threshold rule."""

from dataclasses import replace

from torch import nn

from sparsefold.core.loop import State
from sparsefold.core.products import PositiveParameter, sum_rows


class Gradient(nn.Module):
    """Gradient step u = p + γ U (y − A p), from p = x + β (x − previous x).

    It sets the state's `point` to u and its `error` to U (y − A p).

    Parameters
    ----------
    measure : torch.nn.Module
        Applies A, from (N, n) to (N, m).
    back : torch.nn.Module
        Applies the back-projection U, from (N, m) to (N, n).
    momentum : float, default 0
        The fixed β.
    gain : float, default 1
        The initial value of the trainable step size γ.
    """

    def __init__(
        self, measure: nn.Module, back: nn.Module, momentum: float = 0.0, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.measure, self.back, self.momentum = measure, back, momentum
        self.gain = PositiveParameter(gain)

    def forward(self, state: State) -> State:
        extrapolated = state.x
        if self.momentum:
            extrapolated = extrapolated + self.momentum * (state.x - state.previous)
        error = self.back(state.y - self.measure(extrapolated))
        return replace(state, point=extrapolated + self.gain() * error, error=error)


class Extragradient(Gradient):
    """Gradient step from the previous x, with the gradient evaluated at the current x."""

    def forward(self, state: State) -> State:
        state = super().forward(state)
        return replace(state, point=state.point - state.x + state.previous)


class Refined(Gradient):
    """Gradient step from x + network(x), for a 1-D convolutional `network`."""

    def __init__(self, measure: nn.Module, back: nn.Module, network: nn.Module) -> None:
        super().__init__(measure, back)
        self.network = network

    def forward(self, state: State) -> State:
        return super().forward(replace(state, x=state.x + self.network(state.x[:, None])[:, 0]))


class Affine(nn.Module):
    """u = S x + W y with S and W free, written as S = I − γ G and W = γ D.

    If `drive` (D) is None, the layer reuses the previous layer's D y. The first layer, where
    x = 0, needs no G.
    """

    def __init__(self, gram: nn.Module | None, drive: nn.Module | None) -> None:
        super().__init__()
        self.gram, self.drive = gram, drive
        self.gain = PositiveParameter(1.0)

    def forward(self, state: State) -> State:
        drive_output = self.drive(state.y) if self.drive else state.drive
        error = drive_output - self.gram(state.x) if self.gram else drive_output
        return replace(state, point=state.x + self.gain() * error, error=error, drive=drive_output)


class Onsager(nn.Module):
    """LAMP: v = y − A x + β (‖x‖₀ / m) v′, then u = x + γ B v. `error` is v.

    β is the factor by which the layer before scaled x.
    """

    def __init__(self, measure: nn.Module, back: nn.Module, beta: PositiveParameter) -> None:
        super().__init__()
        self.measure, self.back, self.beta = measure, back, beta
        self.gain = PositiveParameter(1.0)

    def forward(self, state: State) -> State:
        support_ratio = sum_rows((state.x != 0).to(state.x.dtype)) / state.y.shape[1]
        v = state.y - self.measure(state.x) + (self.beta() * support_ratio) * state.error
        return replace(state, point=state.x + self.gain() * self.back(v), error=v)

"""The unrolled loop. A method is a choice of step, threshold rule and shrinker."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparsefold.common.validation import require
from sparsefold.core.inputs import InputSpec, accept_leading_axes


@dataclass(frozen=True)
class State:
    """The tensors that one layer passes to the next. Axis 0 indexes independent signals."""

    y: Tensor
    side: Tensor
    x: Tensor  # the estimate
    previous: Tensor  # the estimate one layer earlier
    point: Tensor  # the step's output u, and the shrinker's input
    error: Tensor  # the step's residual signal; y before the first step
    threshold: Tensor
    drive: Tensor  # LISTA's W y, which tied layers compute once


def require_state(state_type: type, owner: nn.Module, parts: Iterable[nn.Module]) -> None:
    """Raise InputError unless each part's `state_type` (default `State`) is `state_type`."""
    for part in parts:
        part_state_type = getattr(part, "state_type", State)
        require(
            part_state_type is state_type,
            f"{type(part).__name__} has state_type {part_state_type.__name__}, but"
            f" {type(owner).__name__} has {state_type.__name__}; use parts with one state_type",
        )


class Layer(nn.Module):
    """One iteration: x ← shrinker(step(x), rule(step(x))).

    `step` sets the state's `point` and `error`. `rule` maps that state to a threshold. `shrinker`
    reads `point` and `threshold`, and sets `x`.
    """

    def __init__(self, step: nn.Module, rule: nn.Module, shrinker: nn.Module) -> None:
        super().__init__()
        self.state_type = getattr(step, "state_type", State)
        require_state(self.state_type, step, [rule, shrinker])
        self.step, self.rule, self.shrinker = step, rule, shrinker

    def forward(self, state: Any) -> Any:
        state = self.step(state)
        return self.shrinker(replace(state, threshold=self.rule(state), previous=state.x))


class UnrolledNetwork(nn.Module):
    """Apply `layers` from x = 0, to map y (..., m) and side (..., n) to x (..., n).

    `size` is n. Without an `input_spec`, y may have any width and `side` is optional.
    """

    state_type: type = State

    def __init__(
        self, layers: Iterable[nn.Module], size: int, input_spec: InputSpec | None = None
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.size = size
        self.input_spec = input_spec or InputSpec(None, size, None)
        steps = [layer.step for layer in self.modules() if isinstance(layer, Layer)]
        require_state(self.state_type, self, steps)

    def create_state(self, y: Tensor, side: Tensor | None = None) -> Any:
        """Return the state before the first layer, for y (N, m)."""
        zero = y.new_zeros(y.shape[0], self.size)
        side = zero if side is None else side
        return State(y, side, zero, zero, point=zero, error=y, threshold=zero, drive=zero)

    @accept_leading_axes
    def forward(self, y: Tensor, side: Tensor | None = None) -> Tensor:
        return self.layers(self.create_state(y, side)).x

    def estimate_by_layer(self, y: Tensor, side: Tensor | None = None) -> list[Tensor]:
        """Return the estimate after each layer, for y (N, m). The inputs are not validated."""
        state = self.create_state(y, side)
        return [(state := layer(state)).x for layer in self.layers]

"""Validate the inputs of a signal network, and flatten their leading axes into one batch axis."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sparsefold.common.validation import require


class InputSpec(NamedTuple):
    """The lengths of the last axes of `y` and `side`, and whether `side` is required."""

    y_width: int | None  # None accepts any width
    side_width: int | None
    requires_side: bool | None  # True: required; False: rejected; None: optional


def accept_leading_axes[Output](method: Callable[..., Output]) -> Callable[..., Output]:
    """Extend `method(self, y, side)` from y (N, m) to y (..., m), validated by `self.input_spec`.

    `side` broadcasts to the leading axes of `y`, and every output tensor gets those axes.
    """

    @wraps(method)
    def call(self: Any, y: Tensor, side: Tensor | None = None) -> Output:
        spec: InputSpec = self.input_spec
        _require_side(spec, side)
        is_tracing = torch.jit.is_tracing()  # shapes are then tensors, which cannot be compared
        if not is_tracing:
            _require_shapes(spec, y, side)
        if y.ndim == 2 and (side is None or (side.ndim == 2 and (is_tracing or len(side) > 1))):
            return method(self, y, side)
        batch_shape = y.shape[:-1]
        if side is not None:
            side = side.expand(*batch_shape, -1).reshape(-1, side.shape[-1])
        outputs = method(self, y.reshape(-1, y.shape[-1]), side)
        return tree_map(lambda rows: rows.reshape(*batch_shape, rows.shape[-1]), outputs)

    return call


def _require_side(spec: InputSpec, side: Tensor | None) -> None:
    require(
        side is not None or not spec.requires_side,
        "side is None, but this network requires side information;"
        f" pass side with shape (..., {spec.side_width})",
    )
    require(
        side is None or spec.requires_side is not False,
        "side was passed, but this network takes no side information;"
        " omit side, or use a method that reads it, such as 'lesita'",
    )


def require_width(name: str, value: Tensor, width: int | None) -> None:
    require(
        isinstance(value, Tensor),
        f"{name} has type {type(value).__name__}; convert it with torch.as_tensor",
    )
    require(
        value.ndim and width in (None, value.shape[-1]),
        f"{name} has shape {tuple(value.shape)}; pass shape (..., {width or 'width'}),"
        " with each signal along the last axis",
    )


def _require_shapes(spec: InputSpec, y: Tensor, side: Tensor | None) -> None:
    require_width("y", y, spec.y_width)
    if side is None:
        return
    require_width("side", side, spec.side_width)
    lengths = zip(side.shape[-2::-1], y.shape[-2::-1], strict=False)
    require(
        side.ndim <= y.ndim and all(length in (1, expected) for length, expected in lengths),
        f"side has shape {tuple(side.shape)} but y has shape {tuple(y.shape)};"
        f" pass side with shape {(*y.shape[:-1], side.shape[-1])}",
    )

"""Exact gradients of linear maps and of regularised solves. Imported only for tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class LinearMap(torch.autograd.Function):
    """`LinearMap.apply(x, forward, adjoint)` is `forward(x)`, whose gradient is `adjoint`."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Callable[..., Any], adjoint: Any) -> Tensor:
        context.maps, context.is_real = (adjoint, forward), not x.is_complex()
        return forward(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient = LinearMap.apply(gradients[0], *context.maps)
        return gradient.real if context.is_real else gradient, None, None


class RegularizedSolve(torch.autograd.Function):
    """`RegularizedSolve.apply(rhs, ridge, solve)` is x = (M + ridge·I)⁻¹ rhs for each row.

    Its gradient is one more `solve(rhs, ridge)`, so the iterations are not stored.
    """

    @staticmethod
    def forward(context: Any, rhs: Tensor, ridge: Tensor, solve: Callable[..., Any]) -> Tensor:
        x, context.solve = solve(rhs, ridge), solve
        context.save_for_backward(x, ridge)
        return x

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        x, ridge = context.saved_tensors
        gradient = context.solve(gradients[0], ridge)
        return gradient, -torch.linalg.vecdot(gradient, x).real[..., None], None

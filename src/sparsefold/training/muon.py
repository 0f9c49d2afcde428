"""The Muon optimiser (Jordan et al. 2024). `torch.optim.Muon` always computes in bfloat16."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsefold.training.precision import has_fast_bfloat16

MOMENTUM = 0.9  # decay of the gradient average, per step
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # from Jordan et al.
NEWTON_SCHULZ_ITERATIONS = 5  # from Jordan et al.


class Muon(Optimizer):
    """Update each matrix by its Nesterov momentum, with the singular values set near 1."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices_by_shape = defaultdict(list)  # batched: a GPU call costs the same for many
            for matrix in group["params"]:
                if matrix.grad is not None:
                    matrices_by_shape[matrix.shape].append(matrix)
            for matrices in matrices_by_shape.values():
                self._update_matrices(matrices, group["lr"], group["weight_decay"])

    def _update_matrices(
        self, matrices: list[Tensor], learning_rate: float, weight_decay: float
    ) -> None:
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        averages = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - MOMENTUM)
        momenta = torch.stack(torch._foreach_lerp(gradients, averages, MOMENTUM))
        # A convolution's kernel is treated as the matrix (outputs, everything else).
        stack = momenta.flatten(2) if matrices[0].ndim == 4 else momenta
        updates = orthogonalize_matrices(stack).reshape(momenta.shape).to(momenta.dtype)
        torch._foreach_mul_(matrices, 1 - learning_rate * weight_decay)
        learning_rate *= math.sqrt(max(stack.shape[-2] / stack.shape[-1], 1))
        torch._foreach_sub_(matrices, updates.unbind(), alpha=learning_rate)


def orthogonalize_matrices(matrix: Tensor) -> Tensor:
    """Iterate X ← (a + b G + c G²) X with G = X Xᵀ, from X = M / ‖M‖ (Newton-Schulz)."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize_matrices(matrix.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix.reshape(-1, *matrix.shape[-2:])
    x = x / x.norm(dim=(1, 2), keepdim=True).clip(min=1e-7)
    if has_fast_bfloat16(x.device):
        x = x.bfloat16()
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.reshape(matrix.shape)

"""An operator in place of a network's matrix. Its entries are never formed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefold.common.validation import require
from sparsefold.core.products import FrozenLinear, PositiveParameter, TrainableLinear
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.scaled import ZERO_OPERATOR_MESSAGE

SINGULAR_VALUE_TOLERANCE = 0.01  # ARPACK gets its square, as the relative accuracy of ‖A‖₂²


@dataclass(frozen=True)
class ImplicitMatrix:
    """factor·A for a real operator A, with the matrix algebra that the methods use."""

    operator: LinearOperator
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def T(self) -> ImplicitMatrix:
        return ImplicitMatrix(self.operator.H, self.factor)

    def __truediv__(self, divisor: float) -> ImplicitMatrix:
        return ImplicitMatrix(self.operator, self.factor / divisor)

    def __matmul__(self, other: ImplicitMatrix) -> ImplicitMatrix:
        return ImplicitMatrix(self.operator @ other.operator, self.factor * other.factor)

    def compute_spectral_norm(self) -> float:
        """Return the largest singular value, by the Lanczos method."""
        from scipy.sparse.linalg import svds

        operator = self.operator
        if operator.has_orthonormal_rows:
            return self.factor
        probe = np.random.default_rng(0).standard_normal(self.shape[1])
        require((operator @ probe).any(), ZERO_OPERATOR_MESSAGE)
        if min(self.shape) == 1:  # ARPACK needs two singular values
            return self.factor * float(np.linalg.norm(operator.toarray()))
        values = svds(
            operator, 1, tol=SINGULAR_VALUE_TOLERANCE, return_singular_vectors=False, rng=0
        )
        return self.factor * float(values[0])


class OperatorLinear(nn.Module):
    """v (N, columns) ↦ factor·A v (N, rows). Only the factor can be trained."""

    def __init__(self, matrix: ImplicitMatrix, is_trainable: bool) -> None:
        super().__init__()
        self.operator = matrix.operator
        self.factor = PositiveParameter(matrix.factor).requires_grad_(is_trainable)

    def forward(self, v: Tensor) -> Tensor:
        with torch.autocast(v.device.type, enabled=False):
            return self.factor() * self.operator.forward(v)


def create_linear(matrix: Any, is_trainable: bool = False) -> nn.Module:
    """Return the module that multiplies rows by `matrix`, a tensor or an `ImplicitMatrix`."""
    if isinstance(matrix, ImplicitMatrix):
        return OperatorLinear(matrix, is_trainable)
    return TrainableLinear(matrix) if is_trainable else FrozenLinear(matrix)

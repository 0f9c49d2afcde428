"""Complex problems as real ones: a row holds its real parts and then its imaginary parts."""

from typing import Any

import numpy as np

from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator


def build_real_matrix(matrix: Array) -> Array:
    """Return the real (2m, 2n) matrix that acts on split rows as `matrix` acts on complex ones."""
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


class RealSignalOperator(LinearOperator):
    """Maps a real x to the real form of A x."""

    def __init__(self, inner: LinearOperator) -> None:
        super().__init__(2 * inner.shape[0], inner.signal_shape)
        self.inner = inner

    def forward(self, x: Any) -> Any:
        return split_complex(self.inner.forward(x))

    def adjoint(self, y: Any) -> Any:
        x = self.inner.adjoint(merge_complex(y)).real
        return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x

    def compute_column_norms(self) -> Array | None:
        return self.inner.compute_column_norms()


class ComplexSignalOperator(LinearOperator):
    """Maps the real form of x to the real form of A x."""

    def __init__(self, inner: LinearOperator) -> None:
        super().__init__(2 * inner.shape[0], (2 * inner.shape[1],))
        self.inner, self.has_orthonormal_rows = inner, inner.has_orthonormal_rows

    def forward(self, x: Any) -> Any:
        return split_complex(self.inner.forward(merge_complex(x)))

    def adjoint(self, y: Any) -> Any:
        return split_complex(self.inner.adjoint(merge_complex(y)))


def restrict_to_real_signals(sensing: Array | LinearOperator) -> Array | LinearOperator:
    """Return the real matrix or operator that maps a real x to the real form of A x."""
    if isinstance(sensing, LinearOperator):
        return RealSignalOperator(sensing)
    return np.vstack([sensing.real, sensing.imag])

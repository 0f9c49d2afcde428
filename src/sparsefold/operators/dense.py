"""A dense matrix, scaled and factorised once for all algorithms."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.vectors import pad_rows
from sparsefold.operators.base import NumpyOperator

GRAM_SVD_CUTOFF = 1e-6  # the smallest relative singular value that a Gram matrix resolves
MAX_GRAM_COLUMNS = 4096  # up to this many columns, AᴴA is always stored


class Svd(NamedTuple):
    """A = left·diag(√power)·right in descending order: (m, rank), (rank,) and (rank, n)."""

    left: Array
    power: Array
    right: Array

    def truncate(self, cutoff: float) -> Svd:
        """Drop the singular values below `cutoff` times the largest."""
        rank = np.count_nonzero(self.power > cutoff**2 * self.power[0])
        return Svd(self.left[:, :rank], self.power[:rank], self.right[:rank])


def compute_svd(matrix: Array, cutoff: float = GRAM_SVD_CUTOFF) -> Svd:
    """Return the truncated SVD. The smaller Gram matrix is used, for speed, if `cutoff` allows."""
    if cutoff < GRAM_SVD_CUTOFF:
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        return Svd(left, singular_values**2, right).truncate(cutoff)
    is_wide = matrix.shape[0] <= matrix.shape[1]
    gram = matrix @ matrix.conj().T if is_wide else matrix.conj().T @ matrix
    power, vectors = np.linalg.eigh(gram)
    retained = np.flatnonzero(power > cutoff**2 * power[-1])[::-1]
    power, vectors = power[retained], vectors[:, retained]
    if is_wide:
        return Svd(vectors, power, (vectors / np.sqrt(power)).conj().T @ matrix)
    return Svd(matrix @ (vectors / np.sqrt(power)), power, vectors.conj().T)


def invert_norms(norms: Array) -> Array:
    """Return 1 / `norms`, and 0 where a norm is 0."""
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)


def normalize_columns(matrix: Array) -> tuple[Array, Array]:
    """Return `matrix` with unit-norm columns, and the scale factors (0 for a zero column)."""
    factors = invert_norms(np.linalg.norm(matrix, axis=0))
    return matrix * factors, factors


class DenseOperator(NumpyOperator):
    """The matrix A·diag(factors). The default `factors` give it unit-norm columns."""

    def __init__(self, matrix: Array, factors: Array | None = None) -> None:
        matrix = np.ascontiguousarray(matrix)
        scaled = normalize_columns(matrix) if factors is None else (matrix * factors, factors)
        self.matrix, self.factors = scaled
        super().__init__(len(matrix), matrix.shape[1:], self.matrix.dtype)

    def _multiply(self, x: Array) -> Array:
        return x @ self.matrix.T

    def _multiply_adjoint(self, y: Array) -> Array:
        return y @ self.matrix if self.dtype.kind == "f" else (y.conj() @ self.matrix).conj()

    @cached_property
    def gram(self) -> Array:
        """AᴴA, with rows padded for the kernels."""
        return pad_rows(self.matrix.conj().T @ self.matrix, self.dtype)

    @cached_property
    def gram_float32(self) -> Array:
        """`gram` of a real matrix, computed in single precision."""
        matrix = self.matrix.astype(np.float32)
        return pad_rows(matrix.T @ matrix)

    @property
    def can_store_gram(self) -> bool:
        """Whether AᴴA is small, or at most twice as large as A."""
        return self.shape[1] <= max(MAX_GRAM_COLUMNS, 2 * self.shape[0])

    def get_gram_or_matrix(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """Return padded (AᴴA, empty) or, if AᴴA is too large to store, (empty, A)."""
        empty = pad_rows(self.matrix[:0], dtype)
        if not self.can_store_gram:
            return empty, pad_rows(self.matrix, dtype)
        return self.gram if dtype == self.dtype else self.gram_float32, empty

    @cached_property
    def coherence(self) -> float:
        """The largest absolute cosine between two columns of a real matrix."""
        cosines = np.abs(self.gram_float32)
        np.fill_diagonal(cosines, 0)
        return float(cosines.max())

    @cached_property
    def svd(self) -> Svd:
        return compute_svd(self.matrix)

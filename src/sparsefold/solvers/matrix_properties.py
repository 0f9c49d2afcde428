"""The properties of a matrix that determine which algorithm suits it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.operators.dense import MAX_GRAM_COLUMNS, DenseOperator

NEARLY_SQUARE_RATIO = 0.8  # rank / n above which whitening amplifies the noise too much
MAX_COSINE = 0.9  # one pair of columns with a larger cosine makes the matrix coherent
MAX_SKETCH_DENSITY = 0.1  # the fraction of non-zero entries in a sparse sketch
MAX_KURTOSIS = 3.6  # of all cosines; a random matrix has 3, whatever its spectrum
MAX_NOISE_GAIN = 3.0  # the factor by which whitening may amplify the noise in sparse VAMP
MAX_SPECTRAL_SPREAD = 2.5  # mean(s⁴) / mean(s²)² of a well-conditioned, nearly square matrix
SAMPLED_COLUMNS = 256  # columns that are compared with all others, if there are too many pairs


class CosineStatistics(NamedTuple):
    largest: float
    typical: float  # the median over columns of the cosine with the nearest other column
    is_heavy_tailed: bool


class MatrixProperties:
    """Each property is computed once, on first use."""

    def __init__(self, operator: DenseOperator) -> None:
        self.operator = operator

    @property
    def rank(self) -> int:
        return len(self.operator.svd.power)

    @cached_property
    def is_sparse_sketch(self) -> bool:
        """Whether A is wide and sparse, with randomly overlapping columns (so it is not banded)."""
        (m, n), matrix = self.operator.shape, self.operator.matrix
        if m >= NEARLY_SQUARE_RATIO * n or np.count_nonzero(matrix) >= MAX_SKETCH_DENSITY * m * n:
            return False
        pattern = (matrix != 0).astype(np.float32)
        overlaps = np.sort(pattern[:, :: max(n // SAMPLED_COLUMNS, 1)].T @ pattern)
        # A column's largest overlap is with itself.
        return bool(np.mean(2 * overlaps[:, -2] <= overlaps[:, -1]) > 0.5)

    @cached_property
    def is_well_conditioned(self) -> bool:
        """Whether the spectrum is flat enough for sparse VAMP, which ignores the noise."""
        (m, n), power, rank = self.operator.shape, self.operator.svd.power, self.rank
        if rank > NEARLY_SQUARE_RATIO * n:
            return bool(np.mean(power**2) < MAX_SPECTRAL_SPREAD * np.mean(power) ** 2)
        precision = estimate_residual_norms(power, m, n)[rank // 8]
        return bool(np.mean(1 / power) * n / rank * precision < MAX_NOISE_GAIN)

    def is_coherent(self, max_typical_cosine: float) -> bool:
        """Return whether the columns are too correlated for VAMP."""
        largest, typical, is_heavy_tailed = self._cosine_statistics
        return largest > MAX_COSINE or (typical > max_typical_cosine and is_heavy_tailed)

    @cached_property
    def _cosine_statistics(self) -> CosineStatistics:
        """VAMP handles any spectrum, so the large singular values are equalised first."""
        _, power, right = self.operator.svd
        gains = np.sqrt(power / (power + np.mean(power)))[:, None]
        dtype = np.complex64 if self.operator.dtype.kind == "c" else np.float32
        columns = (gains * right[:, self.operator.factors > 0]).astype(dtype)
        columns /= np.linalg.norm(columns, axis=0)
        n = columns.shape[1]
        sampled = np.arange(0, n, 1 if n <= MAX_GRAM_COLUMNS else n // SAMPLED_COLUMNS)
        cosines = np.abs(columns[:, sampled].conj().T @ columns)
        cosines[np.arange(len(sampled)), sampled] = 0
        nearest, squares = cosines.max(1), np.square(cosines)
        fourth_moment = np.vdot(squares, squares) * squares.size
        is_heavy_tailed = bool(fourth_moment > MAX_KURTOSIS * np.square(squares.sum()))
        nearest.sort()  # for the median; `numpy.median` would import `numpy.ma`, which takes 5 ms
        median = (nearest[len(nearest) // 2] + nearest[(len(nearest) - 1) // 2]) / 2
        return CosineStatistics(float(nearest[-1]), float(median), is_heavy_tailed)


def estimate_residual_norms(power: Array, m: int, n: int) -> Array:
    """Return, for k = 0 … m, the squared norm of a column outside the span of k others.

    It is λk/(n − k), where Σ s²/(s² + λ) = k. For a Gaussian matrix that is 1 − k/m.
    """
    ridge = power.mean() * np.geomspace(10 * m, 1e-3, 60)
    k = (power / (power + ridge[:, None])).sum(1)
    return np.interp(np.arange(m + 1), k, ridge * k / (n - k).clip(min=1e-9))

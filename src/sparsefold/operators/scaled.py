"""Preconditioned operators for gradient methods: column scaling, and deflation."""

from functools import cached_property
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array, require
from sparsefold.operators.base import LinearOperator, NumpyOperator
from sparsefold.operators.dense import invert_norms
from sparsefold.operators.rows import draw_gaussian_rows

PROBE_COUNT = 16  # random vectors, which estimate each column norm to 18%
MIN_LOG_NORM_DEVIATION = 0.5  # a smaller deviation of the log-norms is attributed to the probes
POWER_ITERATIONS = 12  # products with AᴴA that estimate ‖A‖₂
LIPSCHITZ_MARGIN = 1.1  # the power method approaches ‖A‖² from below
MAX_DEFLATION_RATIO = 0.7  # deflate if the second singular value over the first is below this
ZERO_OPERATOR_MESSAGE = "A is all zeros; pass an operator with at least one non-zero entry"


class ScaledOperator(LinearOperator):
    """A·diag(factors). The default `factors` give it columns of approximately unit norm."""

    def __init__(self, inner: LinearOperator, factors: Array | None = None) -> None:
        super().__init__(inner.shape[0], inner.signal_shape, inner.dtype)
        self.inner = inner
        self.factors = invert_norms(estimate_column_norms(inner)) if factors is None else factors
        self.is_uniform = bool(np.ptp(self.factors) == 0)

    def _scale(self, rows: Any) -> Any:
        if self.is_uniform:
            return rows * float(self.factors[0])
        return rows * self._get_constant("factors", rows)

    def forward(self, x: Any) -> Any:
        return self.inner.forward(self._scale(x))

    def adjoint(self, y: Any) -> Any:
        return self._scale(self.inner.adjoint(y))

    @cached_property
    def lipschitz_constant(self) -> float:
        """‖A‖₂², by the power method unless the rows are orthonormal."""
        if self.is_uniform and self.inner.has_orthonormal_rows:
            return float(self.factors[0] ** 2)
        return LIPSCHITZ_MARGIN * float(compute_squared_norms(_run_power_method(self)))


class DeflatedOperator(NumpyOperator):
    """A with a dominant singular value reduced to the second largest.

    A matrix of zeros and ones has such a singular value, which would limit the step size.
    """

    def __init__(self, inner: LinearOperator) -> None:
        super().__init__(inner.shape[0], inner.signal_shape, inner.dtype)
        self.inner, self.has_orthonormal_rows = inner, inner.has_orthonormal_rows
        self.attenuation = 0.0  # the fraction that is removed along `direction`
        if not inner.has_orthonormal_rows:
            dominant = _run_power_method(inner, float)
            require(dominant.any(), ZERO_OPERATOR_MESSAGE)
            spectral_norm = float(np.linalg.norm(dominant))
            self.direction, self.attenuation = dominant / spectral_norm, 1.0
            ratio = float(np.linalg.norm(_run_power_method(self, float))) / spectral_norm
            self.attenuation = 1 - ratio if 1e-6 < ratio < MAX_DEFLATION_RATIO else 0.0

    def deflate(self, y: Any) -> Any:
        """Convert measurements of the inner operator to measurements of this one."""
        if not self.attenuation:
            return y
        direction = self._get_constant("direction", y)
        return y - self.attenuation * (y * direction.conj()).sum(-1)[..., None] * direction

    def _multiply(self, x: Array) -> Array:
        return self.deflate(self.inner.forward(x))

    def _multiply_adjoint(self, y: Array) -> Array:
        return self.inner.adjoint(self.deflate(y))

    def compute_column_norms(self) -> Array | None:
        norms = self.inner.compute_column_norms()
        if norms is None or not self.attenuation:
            return norms
        components = np.abs(self.inner.adjoint(self.direction[None])[0])
        return np.sqrt((norms**2 - (1 - (1 - self.attenuation) ** 2) * components**2).clip(min=0))


def _run_power_method(operator: LinearOperator, dtype: type = np.float32) -> Array:
    """Return A x for the dominant right singular vector x."""
    rng = np.random.default_rng(0)
    y = operator.forward(draw_gaussian_rows(rng, (1, operator.shape[1]), dtype))
    for _ in range(POWER_ITERATIONS):
        if not (y.any() and (x := operator.adjoint(y / np.abs(y).max())).any()):
            break
        y = operator.forward(x / np.linalg.norm(x))
    return y[0]


def estimate_column_norms(operator: LinearOperator) -> Array:
    """Return the exact column norms if `operator` has them, else estimates from |Aᴴy|²."""
    (m, n), norms = operator.shape, operator.compute_column_norms()
    if norms is None and operator.has_orthonormal_rows:
        return np.full(n, np.sqrt(m / n))
    if norms is None:
        rng, squares = np.random.default_rng(0), np.zeros(n)
        for _ in range(PROBE_COUNT):
            probe = draw_gaussian_rows(rng, (1, m), float)
            squares += np.square(np.abs(operator.adjoint(probe)[0]))
        norms = np.sqrt(squares / PROBE_COUNT * (squares > 1e-24 * squares.max()))
        if norms.any() and np.log(norms[norms > 0]).std() < MIN_LOG_NORM_DEVIATION:
            norms = (norms > 0) * np.sqrt(compute_squared_norms(norms) / np.count_nonzero(norms))
    require(norms.any(), ZERO_OPERATOR_MESSAGE)
    return norms

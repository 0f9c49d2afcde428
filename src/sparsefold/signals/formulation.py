"""Reformulate a basis and the constraints on x as a plain sparse problem, y′ = A′c."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from sparsefold.common.namespaces import split_complex
from sparsefold.common.validation import Array, is_instance, require
from sparsefold.operators.base import (
    LinearOperator,
    LinearOperatorAdapter,
    Product,
    convert_to_operator,
)
from sparsefold.operators.real_form import restrict_to_real_signals
from sparsefold.signals import layout
from sparsefold.signals.settings import Settings
from sparsefold.solvers.planner import should_densify


def convert_to_basis(
    basis: Any, sensing: Array | LinearOperator, shape: tuple[int, ...] | None
) -> LinearOperator:
    """Return the B of x = B c, from a name (for x of this `shape`), a matrix or an operator."""
    n = sensing.shape[1]
    if isinstance(basis, str):
        from sparsefold.operators import Dct, Wavelet

        shape = shape or _infer_signal_shape(sensing, basis)
        return Dct(shape) if basis.lower() == "dct" else Wavelet(shape, basis.lower())
    basis = convert_to_operator(basis, "basis")
    hint = "; its atoms are columns, so transpose it" if basis.shape[1] == n else ""
    require(
        basis.shape[0] == n,
        f"basis has shape {basis.shape} but A {sensing.shape} needs {n} rows{hint}",
    )
    return basis


def _infer_signal_shape(sensing: Array | LinearOperator, basis_name: str) -> tuple[int, ...]:
    innermost, n = sensing, sensing.shape[1]
    while isinstance(innermost, Product):
        innermost = innermost.right
    if isinstance(innermost, LinearOperatorAdapter) and len(innermost.signal_shape) == 1:
        warnings.warn(
            f"A, {innermost}, does not state the shape of x, so basis={basis_name!r} is"
            f" one-dimensional; pass shape=(height, width) for an image, or shape={n}",
            stacklevel=2,
        )
    return sensing.signal_shape if isinstance(sensing, LinearOperator) else (n,)


class Formulation:
    """`sensing` is A′. For an operator it excludes `wavelet`, which the algorithm shifts itself."""

    def __init__(
        self, sensing: Array | LinearOperator, basis: LinearOperator | None, settings: Settings
    ) -> None:
        self.settings, self.basis = settings, basis
        is_network_operator = not settings.algorithm and isinstance(sensing, LinearOperator)
        if is_network_operator or should_densify(sensing):
            sensing = layout.convert_to_matrix(sensing)
        self.wavelet: LinearOperator | None = None
        self.is_real_form = settings.nonnegative and sensing.dtype.kind == "c"
        if self.is_real_form:
            sensing = restrict_to_real_signals(sensing)
        if settings.sum_to_one and not isinstance(sensing, LinearOperator):
            # The sum is one more measurement, weighted like a column (Heinz and Chang 2001).
            self.sum_weight = float(np.sqrt(np.mean(np.square(np.linalg.norm(sensing, axis=0)))))
            sensing = np.vstack([sensing, np.full(sensing.shape[1], self.sum_weight)])
        if basis and not isinstance(sensing, LinearOperator):
            sensing = basis.adjoint(sensing.conj()).conj()
            require(sensing.any(), "A @ basis is all zeros; pass a basis whose atoms A measures")
        elif is_instance(basis, "sparsefold.operators.wavelet", "Wavelet"):
            self.wavelet, self.basis = basis, None
        elif basis:
            sensing = sensing @ basis
        self.sensing = sensing
        self.is_identity = not (basis or settings.sum_to_one or self.is_real_form)

    def transform_measurements(self, y: Array) -> Array:
        """Transform y (N, m) to y′."""
        y = split_complex(y) if self.is_real_form else y
        if self.settings.sum_to_one:
            return np.pad(y, ((0, 0), (0, 1)), constant_values=self.sum_weight)
        return y

    def transform_side(self, side: Array) -> Array:
        """Transform `side` (N, n) to basis coefficients. Return it unchanged without a basis."""
        if not self.basis:
            return side
        if self.basis.has_orthonormal_rows:
            return self.basis.adjoint(side)
        return side @ self._analysis_matrix

    @cached_property
    def _analysis_matrix(self) -> Array:
        assert self.basis
        return np.linalg.pinv(self.basis.toarray()).T

    def synthesize_signals(self, coefficients: Array) -> Array:
        """Transform c to x, and enforce the constraints exactly."""
        x = self.basis.forward(coefficients) if self.basis else coefficients
        return self.settings.enforce_constraints(x)

"""Call and validate the linear operators of SciPy, PyLops and SigPy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import MAX_LENGTH, Array, InputError, require, require_size
from sparsefold.operators.rows import draw_gaussian_rows

ADJOINT_TOLERANCE = 1e-4  # relative; an operator may work in single precision


class ExternalInterface(NamedTuple):
    """Another library's operator, as functions of one flat vector."""

    multiply: Callable[[Array], Array]
    multiply_adjoint: Callable[[Array], Array]
    signal_shape: tuple[int, ...]
    measurement_shape: tuple[int, ...]


def is_external_operator(value: Any) -> bool:
    return hasattr(value, "matvec") or hasattr(value, "ishape")


def get_interface(operator: Any) -> ExternalInterface:
    """Return the functions and shapes of a SciPy or PyLops `LinearOperator` or a SigPy `Linop`."""
    if hasattr(operator, "ishape"):
        inputs, outputs = (tuple(map(int, shape)) for shape in (operator.ishape, operator.oshape))
        return ExternalInterface(
            lambda x: np.ravel(operator(x.reshape(inputs))),
            lambda y: np.ravel(operator.H(y.reshape(outputs))),
            inputs,
            outputs,
        )

    def get_shape(attribute: str, length: int) -> tuple[int, ...]:
        shape = tuple(map(int, getattr(operator, attribute, ())))
        return shape if shape and math.prod(shape) == length else (int(length),)

    return ExternalInterface(
        lambda x: np.ravel(operator.matvec(x)),
        lambda y: np.ravel(operator.rmatvec(y)),
        get_shape("dims", operator.shape[1]),
        get_shape("dimsd", operator.shape[0]),
    )


def infer_dtypes(operator: Any, name: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the dtypes of x and of y. x is real but y complex if the adjoint is always real."""
    interface = get_interface(operator)
    m, n = map(math.prod, (interface.measurement_shape, interface.signal_shape))
    require_size(max(m, n), MAX_LENGTH, name, "rows or columns")
    require(m and n, f"{name} has shape {m, n}; it must have at least one row and one column")
    declared_dtype = getattr(operator, "dtype", complex) or float  # SigPy's have none
    probe = np.random.default_rng(0).standard_normal(n)
    y = interface.multiply(probe.astype(np.result_type(declared_dtype, float)))
    try:
        x = interface.multiply_adjoint(y * (1 + 2j) if np.iscomplexobj(y) else y)
    except (NotImplementedError, AttributeError) as error:
        raise InputError(f"{name} has no adjoint; give it an rmatvec") from error
    is_complex = bool(np.imag(x).any())
    y_dtype = complex if is_complex or np.imag(y).any() else float
    return np.dtype(complex if is_complex else float), np.dtype(y_dtype)


def require_adjoint(
    forward: Callable[[Array], Array],
    adjoint: Callable[[Array], Array],
    shape: tuple[int, int],
    dtype: Any,
    name: str,
) -> None:
    """Run the dot test, ⟨A x, y⟩ = ⟨x, Aᴴy⟩, for y = A x and for an unrelated y."""
    rng, (m, n) = np.random.default_rng(0), shape
    x = draw_gaussian_rows(rng, (2, n), dtype)
    outputs = forward(x)
    require(np.isfinite(outputs).all(), f"{name} returns NaN or infinity for a finite x")
    y = np.vstack([outputs[:1], draw_gaussian_rows(rng, (1, m), dtype)])
    left, right = np.vecdot(y, outputs), np.vecdot(adjoint(y), x)
    scale = np.abs(left) + np.linalg.norm(outputs, axis=1) * np.linalg.norm(y, axis=1) / m**0.5
    excess = abs(left - right) - ADJOINT_TOLERANCE * scale
    worst = int(np.argmax(np.nan_to_num(excess, nan=1)))
    require(
        excess[worst] <= 0,
        f"{name} has a wrong adjoint: ⟨A x, y⟩ = {left[worst]:.6g} but"
        f" ⟨x, Aᴴy⟩ = {right[worst]:.6g}; rmatvec must be the conjugate transpose of matvec",
    )

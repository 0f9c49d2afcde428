"""Convolution with a fixed kernel."""

import math
from typing import Any

import numpy as np

from sparsefold.common.namespaces import (
    get_fft_module,
    get_namespace,
    get_product_dtype,
    is_complex_array,
)
from sparsefold.common.validation import Array, convert_to_array, require, require_finite
from sparsefold.operators.base import LinearOperator, convert_to_shape


class Convolution(LinearOperator):
    """Convolution with a fixed kernel: y = `scipy.signal.convolve(x, kernel, "same")`.

    Parameters
    ----------
    kernel : array
        It is centred, and x is 0 beyond its ends. For a causal response h, pass h with
        `len(h) - 1` zeros before it.
    n : int or tuple of int
        Length of x or, for a kernel with several axes, its shape.

    Raises
    ------
    InputError
        If `kernel` is zero or not finite, or its number of axes differs from that of `n`.
    """

    def __init__(self, kernel: Any, n: Any) -> None:
        kernel, shape = convert_to_array(kernel, "kernel"), convert_to_shape(n, "n")
        require(
            kernel.ndim == len(shape),
            f"kernel has shape {kernel.shape} but n is {n}; they need the same number of axes",
        )
        require_finite(kernel, "kernel")
        require(kernel.any(), "kernel is all zeros; pass the instrument's impulse response")
        super().__init__(math.prod(shape), shape, np.result_type(kernel, float))
        self.kernel, self.measurement_shape = kernel.astype(self.dtype), shape
        self.center = tuple((length - 1) // 2 for length in kernel.shape)
        self.arguments = {"kernel": self.kernel, "n": shape}

    def forward(self, x: Any) -> Any:
        return self._filter(x, is_adjoint=False)

    def adjoint(self, y: Any) -> Any:
        return self._filter(y, is_adjoint=True)

    def _filter(self, rows: Any, is_adjoint: bool) -> Any:
        """Apply a circular convolution, with enough zero padding that nothing wraps around."""
        from scipy.fft import next_fast_len

        xp, fft = get_namespace(rows), get_fft_module(rows)
        signals = xp.astype(rows, get_product_dtype(rows, self.dtype), copy=False)
        is_real = not is_complex_array(signals)
        transform, invert = (fft.rfftn, fft.irfftn) if is_real else (fft.fftn, fft.ifftn)
        sizes = zip(self.signal_shape, self.kernel.shape, strict=True)
        padded_shape = [next_fast_len(max(n + k // 2, k), is_real) for n, k in sizes]
        axes = tuple(range(-len(self.signal_shape), 0))
        if (key := (signals.dtype, signals.device)) not in self._cache:
            kernel = np.zeros(padded_shape, self.dtype)
            kernel[tuple(map(slice, self.kernel.shape))] = self.kernel
            kernel = np.roll(kernel, np.negative(self.center), axes)
            response = transform(xp.asarray(kernel, dtype=key[0], device=key[1]))
            self._cache[key] = response, xp.conj(response)
        spectrum = transform(signals.reshape(-1, *self.signal_shape), s=padded_shape, axes=axes)
        spectrum *= self._cache[key][is_adjoint]
        result = invert(spectrum, s=padded_shape, axes=axes)[:, *map(slice, self.signal_shape)]
        return result.flatten().reshape(rows.shape)

    def compute_column_norms(self) -> Array:
        squares = np.square(np.abs(self.kernel))
        for axis, (n, center) in enumerate(zip(self.signal_shape, self.center, strict=True)):
            # Column j holds the taps from center − j to center − j + n.
            sums = np.insert(squares.cumsum(axis), 0, 0, axis)
            first, last = (
                sums.take(center - np.arange(n) + end, axis, mode="clip") for end in (0, n)
            )
            squares = last - first
        return np.sqrt(squares.clip(min=0)).ravel()

    def get_submatrix(self, rows: Array, columns: Array) -> Array:
        """Return the submatrix at `rows` and `columns` of a one-dimensional convolution."""
        taps = rows[:, None] - columns + self.center[0]
        is_inside = (taps >= 0) & (taps < len(self.kernel))
        return np.where(is_inside, self.kernel[taps * is_inside], 0)


def detect_convolution(operator: LinearOperator) -> Convolution | None:
    """Return `operator` as a one-dimensional `Convolution`, if it is one with a short kernel."""
    m, n = operator.shape
    if isinstance(operator, Convolution):
        return operator if len(operator.signal_shape) == 1 else None
    if m != n:
        return None
    response = operator.forward(np.eye(1, n, n // 2))[0]
    (taps,) = np.nonzero(np.abs(response) > 1e-7 * np.abs(response).max())
    radius = int(np.abs(taps - n // 2).max(initial=0))
    if not len(taps) or radius > n // 4:
        return None
    candidate = Convolution(response[n // 2 - radius : n // 2 + radius + 1], n)
    probe = np.random.default_rng(0).standard_normal((1, n))
    expected = operator.forward(probe)
    return (
        candidate
        if np.abs(candidate.forward(probe) - expected).max() < 1e-6 * np.abs(expected).max()
        else None
    )

"""Orthogonal wavelet bases."""

import math
from typing import Any

import numpy as np
import pywt
from scipy import sparse

from sparsefold.common.validation import Array, require
from sparsefold.operators.base import NumpyOperator, convert_to_shape

MAX_LEVELS = 6  # by default


class Wavelet(NumpyOperator):
    """The periodic orthogonal wavelet basis. Its columns are the wavelets, so `.H` transforms x.

    Coefficients are in the order of `pywt.coeffs_to_array`. Where a level has an odd length, its
    last entry becomes one more approximation coefficient, so every shape has a square basis.

    Parameters
    ----------
    shape : int or tuple of int
        Length or shape of x.
    name : str, default "db4"
        An orthogonal wavelet of PyWavelets.
    levels : int, optional
        Number of levels. By default as many as the filter's length allows, up to 6.

    Raises
    ------
    InputError
        If the wavelet is not orthogonal, or `shape` is too small for `levels`.
    """

    has_orthonormal_rows = True

    def __init__(self, shape: Any, name: str = "db4", levels: int | None = None) -> None:
        is_known = name in pywt.wavelist(kind="discrete") and name != "dmey"  # nearly orthogonal
        require(
            is_known and pywt.Wavelet(name).orthogonal,
            f"name {name!r} is no orthogonal wavelet; use one such as haar, db4, sym8 or coif2",
        )
        shape, self.wavelet = convert_to_shape(shape, "shape"), pywt.Wavelet(name)
        shortest = min(shape)
        require(shortest > 1, f"shape must have at least 2 entries on each axis, got {shape}")
        if levels is None:
            levels = int(np.clip(pywt.dwt_max_level(shortest, self.wavelet), 1, MAX_LEVELS))
        limit = shortest.bit_length() - 1
        require(levels in range(1, limit + 1), f"levels must be from 1 to {limit}, got {levels}")
        super().__init__(math.prod(shape), shape)
        self.levels = int(levels)
        self.arguments = {"shape": shape, "name": name, "levels": self.levels}

    def _multiply(self, x: Array) -> Array:
        signals = x.reshape(-1, *self.signal_shape).copy()
        for level in reversed(range(self.levels)):
            self._transform(signals, level, inverse=True)
        return signals.reshape(x.shape)

    def _multiply_adjoint(self, y: Array) -> Array:
        coefficients = y.reshape(-1, *self.signal_shape).copy()
        for level in range(self.levels):
            self._transform(coefficients, level, inverse=False)
        return coefficients.reshape(y.shape)

    def compute_column_norms(self) -> Array:
        return np.ones(self.shape[1])

    def shift_signals(self, signals: Array, shift: Array) -> Array:
        """Shift each row of `signals` circularly by `shift` samples along each axis."""
        axes = tuple(range(-len(self.signal_shape), 0))
        return np.roll(signals.reshape(-1, *self.signal_shape), shift, axes).reshape(signals.shape)

    def _transform(self, rows: Array, level: int, inverse: bool) -> None:
        """Transform one level in place. On images, sparse products are faster than PyWavelets."""
        part = corner = rows[
            :, *(slice(math.ceil(length / 2**level)) for length in self.signal_shape)
        ]
        real = np.finfo(rows.dtype).dtype
        for _ in self.signal_shape:
            part = np.ascontiguousarray(np.moveaxis(part, -1, 0))
            filters = self._get_filter_matrix(len(part), real, inverse)
            filtered = filters @ part.reshape(len(part), -1).view(real)
            part = filtered.view(rows.dtype).reshape(part.shape)
        corner[:] = np.moveaxis(part, -1, 0)

    def _get_filter_matrix(
        self, length: int, dtype: np.dtype[Any], inverse: bool
    ) -> sparse.csr_array:
        """Return the matrix from samples to approximations and then details, or its inverse."""
        key = length, dtype, inverse
        if key not in self._cache:
            taps = np.array([self.wavelet.dec_lo, self.wavelet.dec_hi], dtype)
            count, half = taps.shape[1], length // 2
            columns = (2 * np.arange(half)[:, None] + count // 2 - np.arange(count)) % (2 * half)
            starts = np.arange(half + 1) * count
            low, high = (
                sparse.csr_array((np.tile(row, half), columns.flatten(), starts), (half, length))
                for row in taps
            )
            odd = sparse.eye_array(length % 2, length, k=length - 1, dtype=dtype, format="csr")
            matrix = sparse.vstack([low, odd, high], format="csr")
            self._cache[key] = matrix.T.tocsr() if inverse else matrix
        return self._cache[key]

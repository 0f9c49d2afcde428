"""Operators that keep some entries of an orthonormal transform: pixels, Fourier, Hadamard, DCT."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_fft_module, get_namespace, get_product_dtype
from sparsefold.common.validation import Array, convert_to_array, require
from sparsefold.operators.base import (
    Layouts,
    LinearOperator,
    NumpyOperator,
    convert_to_shape,
    flatten_rows,
)

RADIX = 32  # a Hadamard transform is a few products with a matrix of this size
# The mean of cos(2π·frequency), weighted by energy, is near 1 for an image and near −1 for one
# whose spectrum is shifted by half.
SHIFTED_SPECTRUM_COSINE = -0.5
CHECKED_ROWS = 64  # rows that `check_measurements` reads


class SampledTransform(LinearOperator):
    """y = (B x)[indices] for an orthonormal B, which a subclass defines."""

    has_orthonormal_rows = True

    def __init__(self, indices: Array, shape: tuple[int, ...], dtype: Any = float) -> None:
        super().__init__(len(indices), shape, dtype)
        self.indices = indices

    def _transform(self, rows: Any, inverse: bool) -> Any:
        return rows

    def forward(self, x: Any) -> Any:
        values, indices = self._transform(x, inverse=False), self._get_constant("indices", x)
        return values.take(indices, 1) if isinstance(x, np.ndarray) else values[:, indices]

    def adjoint(self, y: Any) -> Any:
        dtype, indices = get_product_dtype(y, self.dtype), self._get_constant("indices", y)
        xp = get_namespace(y)
        values = xp.zeros((len(y), self.shape[1]), dtype=dtype, device=y.device)
        if xp is np:  # NumPy assigns to one row twice as fast as to a column of rows
            for row, measured in zip(values, y, strict=True):
                row[indices] = measured
        else:
            values[:, indices] = xp.astype(y, dtype)
        return self._transform(values, inverse=True)

    def compute_column_norms(self) -> Array:
        return np.full(self.shape[1], math.sqrt(self.shape[0] / self.shape[1]))


class Mask(SampledTransform):
    """Point samples of a signal or an image: y = `x[mask]`.

    Parameters
    ----------
    mask : array
        True where an entry is measured. It has the shape of x.

    Raises
    ------
    InputError
        If `mask` is empty or has more than one non-zero value.
    """

    def __init__(self, mask: Any) -> None:
        self.mask = convert_to_sampling_mask(mask)
        super().__init__(np.flatnonzero(self.mask), self.mask.shape)
        self.arguments = {"mask": self.mask}

    def _list_layouts(self) -> Layouts:
        return super()._list_layouts() | {self.mask.shape: lambda y: y[:, self.mask]}

    def compute_column_norms(self) -> Array:
        return self.mask.ravel().astype(float)


class Fourier(SampledTransform):
    """Samples of the spectrum: y = `numpy.fft.fftn(x, norm="ortho")[mask]`.

    Parameters
    ----------
    mask : array
        True where a frequency is measured. It has the shape of x, with any number of axes.
    centered : bool, default False
        If False, frequency 0 comes first. If True, frequency 0 and the image's origin are at index
        `n // 2` of each axis, as in MRI: y = `fftshift(fftn(ifftshift(x), norm="ortho"))[mask]`.

    Raises
    ------
    InputError
        If `mask` is empty or has more than one non-zero value.
    """

    def __init__(self, mask: Any, centered: bool = False) -> None:
        self.mask, self.centered = convert_to_sampling_mask(mask), bool(centered)
        shape, indices = self.mask.shape, np.flatnonzero(self.mask)
        if centered:  # shifting x multiplies each frequency by a phase, which is cheaper to apply
            indices = np.fft.fftshift(np.arange(self.mask.size).reshape(shape))[self.mask]
            axes = zip(np.unravel_index(indices, shape), shape, strict=True)
            self.phases = np.exp(2j * np.pi * sum(k * (n // 2) % n / n for k, n in axes))
        super().__init__(indices, shape, complex)
        self.arguments = {"mask": self.mask} | ({"centered": True} if centered else {})

    def _transform(self, rows: Any, inverse: bool) -> Any:
        fft, axes = get_fft_module(rows), tuple(range(1, self.mask.ndim + 1))
        transform = fft.ifftn if inverse else fft.fftn
        if inverse and isinstance(rows, np.ndarray):
            transform = partial(transform, overwrite_x=True)
        return flatten_rows(transform(rows.reshape(-1, *self.mask.shape), axes=axes, norm="ortho"))

    def forward(self, x: Any) -> Any:
        y = super().forward(x)
        return y * self._get_constant("phases", x) if self.centered else y

    def adjoint(self, y: Any) -> Any:
        return super().adjoint(y * self._get_constant("phases", y).conj() if self.centered else y)

    def _list_layouts(self) -> Layouts:
        return super()._list_layouts() | {self.mask.shape: self._select_samples}

    def _select_samples(self, grids: Array) -> Array:
        """Return the samples of spectra on the full grid, which may be zero-filled."""
        samples = grids[:, self.mask]
        is_filled = np.nan_to_num(grids).any(0)
        outside, missing = (is_filled & ~self.mask).sum(), (~is_filled & self.mask).sum()
        require(
            not outside or missing < 0.1 * len(self.indices),
            f"the k-space grid is zero at {missing} frequencies of mask, and non-zero at {outside}"
            " others; pass the mask that it was measured with, with the same fftshift",
        )
        return samples

    def check_measurements(self, rows: Array, name: str = "y") -> None:
        magnitudes = np.abs(np.nan_to_num(rows[:CHECKED_ROWS]), dtype=float)
        if self.mask.ndim < 2 or not magnitudes.any():
            return
        energies = np.square(magnitudes / magnitudes.max()).sum(0)
        axes = zip(np.unravel_index(self.indices, self.mask.shape), self.mask.shape, strict=True)
        cosine = min(np.average(np.cos(2 * np.pi * k / n), weights=energies) for k, n in axes)
        layout = "is not centred" if self.centered else "is centred"
        require(
            cosine > SHIFTED_SPECTRUM_COSINE,
            f"{name} has its energy at the highest frequencies of mask, so its k-space {layout};"
            f" pass centered={not self.centered}, or apply numpy.fft."
            f"{'fftshift' if self.centered else 'ifftshift'} to the k-space and to mask",
        )


class Hadamard(SampledTransform):
    """Rows of the orthonormal Hadamard matrix, `scipy.linalg.hadamard(n) / √n`.

    Parameters
    ----------
    rows : array
        Indices of the measured rows, or a boolean mask with n entries.
    n : int or tuple of int
        Length of x, or the shape of an image. The number of entries is a power of 2.

    Raises
    ------
    InputError
        If `n` is no power of 2, or `rows` has an index that is out of range or repeated.
    """

    def __init__(self, rows: Any, n: Any) -> None:
        rows, shape = convert_to_array(rows, "rows"), convert_to_shape(n, "n")
        length = math.prod(shape)
        require(length.bit_count() == 1, f"n must have a power of 2 of entries, got {length}")
        if rows.dtype == bool and rows.size == length:
            rows = np.flatnonzero(rows)
        is_list = rows.ndim == 1 and len(rows) and rows.dtype.kind in "iuf" and not (rows % 1).any()
        require(
            is_list and rows.min() >= 0 and rows.max() < length,
            f"rows must list integers from 0 to {length - 1}, or be a mask with {length} entries",
        )
        repeat_count = len(rows) - len(np.unique(rows))
        require(
            not repeat_count,
            f"rows lists {repeat_count} indices twice; average their measurements",
        )
        super().__init__(rows.astype(np.int64), shape)
        self.arguments = {"rows": self.indices, "n": shape}

    def _transform(self, rows: Any, inverse: bool) -> Any:
        """Sylvester's matrix is symmetric, and a Kronecker product of smaller ones."""
        xp, dtype = get_namespace(rows), get_product_dtype(rows, self.dtype)
        result, stride = xp.astype(rows, dtype, copy=False), 1
        while stride < self.shape[1]:
            size = min(RADIX, self.shape[1] // stride)
            factor = xp.asarray(_build_sylvester_matrix(size), dtype=dtype, device=rows.device)
            if stride == 1:
                result = result.reshape(-1, size) @ factor
            else:
                result = factor @ result.reshape(-1, size, stride)
            stride *= size
        return result.reshape(rows.shape)


class Dct(NumpyOperator):
    """The cosine basis: x = `scipy.fft.idctn(c, norm="ortho")`. `.H` is the transform.

    Parameters
    ----------
    shape : int or tuple of int
        Length or shape of x.

    Raises
    ------
    InputError
        If `shape` does not consist of positive integers.
    """

    has_orthonormal_rows = True

    def __init__(self, shape: Any) -> None:
        shape = convert_to_shape(shape, "shape")
        super().__init__(math.prod(shape), shape)
        self.arguments = {"shape": shape}

    def _multiply(self, x: Array, inverse: bool = True) -> Array:
        fft, shape = get_fft_module(x), self.signal_shape
        transform = fft.idctn if inverse else fft.dctn
        return transform(x.reshape(-1, *shape), s=shape, norm="ortho").reshape(x.shape)

    def _multiply_adjoint(self, y: Array) -> Array:
        return self._multiply(y, inverse=False)

    def compute_column_norms(self) -> Array:
        return np.ones(self.shape[1])


def convert_to_sampling_mask(value: Any) -> Array:
    mask = convert_to_array(value, "mask")
    levels = np.unique(mask[mask != 0])
    require(
        mask.ndim and len(levels) == 1,
        f"mask has {len(levels)} non-zero values; it must be true where a sample is measured,"
        " and false or 0 elsewhere",
    )
    convert_to_shape(mask.shape, "mask")
    return mask != 0


@cache
def _build_sylvester_matrix(size: int) -> Array:
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)

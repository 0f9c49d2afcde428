"""Choose NumPy's or PyTorch's functions for an array, so that one formula serves both."""

from typing import Any

import numpy as np


def get_namespace(array: Any) -> Any:
    """Return the array API namespace of `array`. NumPy skips the slow-to-import wrapper."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def get_fft_module(array: Any) -> Any:
    """Return the FFT functions for `array`. SciPy's are faster than NumPy's."""
    if isinstance(array, np.ndarray):
        from scipy import fft

        return fft
    return get_namespace(array).fft


def is_complex_array(array: Any) -> bool:
    return get_namespace(array).isdtype(array.dtype, "complex floating")


def get_product_dtype(rows: Any, dtype: np.dtype[Any]) -> Any:
    """Return the dtype of an operator of `dtype` applied to `rows`, whose precision it keeps."""
    xp = get_namespace(rows)
    return xp.result_type(rows.dtype, xp.complex64 if dtype.kind == "c" else xp.float32)


def split_complex(rows: Any) -> Any:
    """Convert an array or tensor (..., n) to its real and then its imaginary parts, (..., 2n)."""
    xp = get_namespace(rows)
    imaginary = rows.imag if is_complex_array(rows) else xp.zeros_like(rows)
    return xp.concat([rows.real, imaginary], axis=-1)


def merge_complex(rows: Any) -> Any:
    """Invert `split_complex`."""
    n = rows.shape[-1] // 2
    return rows[..., :n] + 1j * rows[..., n:]

"""How signals are measured: fast transforms, matrices, and their products."""

from typing import TYPE_CHECKING

from sparsefold.lazy import lazy_names

if TYPE_CHECKING:
    from sparsefold.operators.base import Operator
    from sparsefold.operators.convolution import Convolution
    from sparsefold.operators.transforms import Dct, Fourier, Hadamard
    from sparsefold.operators.wavelet import Wavelet

__all__ = ["Convolution", "Dct", "Fourier", "Hadamard", "Operator", "Wavelet"]
__getattr__ = lazy_names(
    __name__,
    {
        "Convolution": "convolution",
        "Dct": "transforms",
        "Fourier": "transforms",
        "Hadamard": "transforms",
        "Operator": "base",
        "Wavelet": "wavelet",
    },
)

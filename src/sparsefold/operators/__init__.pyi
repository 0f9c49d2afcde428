from .base import LinearOperator as LinearOperator
from .convolution import Convolution as Convolution
from .nufft import Nufft as Nufft
from .radon import Radon as Radon
from .sense import Sense as Sense
from .transforms import Dct as Dct, Fourier as Fourier, Hadamard as Hadamard, Mask as Mask
from .wavelet import Wavelet as Wavelet

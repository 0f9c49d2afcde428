"""The Fourier transform at arbitrary frequencies, computed by FINUFFT."""

import math
from threading import Lock
from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_product_dtype
from sparsefold.common.validation import Array, convert_to_array, require, require_finite
from sparsefold.operators.base import NumpyOperator, convert_to_shape

TOLERANCES = {"F": 1e-5, "D": 1e-10}  # relative, for single and double precision


class Nufft(NumpyOperator):
    """The non-uniform Fourier transform: yⱼ = Σₚ x[p]·exp(−2πi·kⱼ·(p − shape // 2) / shape) / √n.

    At integer coordinates it equals `Fourier(mask, centered=True)`. SigPy and BART use the same
    units.

    Parameters
    ----------
    shape : int or tuple of int
        Shape of x, with one to three axes.
    coordinates : array, (..., len(shape))
        Frequencies k in cycles per field of view, from −shape/2 to shape/2, in the order of the
        image's axes. Its leading axes are the shape of the measurements.

    Raises
    ------
    InputError
        If `coordinates` has the wrong shape, is not finite, or is in other units.
    """

    _lock = Lock()  # a plan has one workspace

    def __init__(self, shape: Any, coordinates: Any) -> None:
        shape = convert_to_shape(shape, "shape")
        require(len(shape) <= 3, f"shape must have one to three axes, got {shape}")
        coordinates = convert_to_array(coordinates, "coordinates")
        if coordinates.ndim == len(shape) == 1:
            coordinates = coordinates[:, None]
        require(
            coordinates.ndim > 1 and coordinates.shape[-1] == len(shape) and coordinates.size,
            f"coordinates has shape {coordinates.shape}; for shape {shape} it must be"
            f" (..., {len(shape)})",
        )
        require(not np.iscomplexobj(coordinates), "coordinates is complex; stack its two parts")
        self.points = coordinates.reshape(-1, len(shape)).astype(float)
        require_finite(self.points, "coordinates")
        extent = np.abs(self.points).max(0)
        require(
            (extent <= shape).all() and (extent.max() > 1.01 * np.pi or max(shape) < 16),
            f"coordinates reaches {extent.max():.3g}, but must be in cycles per field of view, up"
            f" to about {max(shape) / 2:g}; multiply cycles per pixel by shape, and radians by"
            " shape / 2π",
        )
        super().__init__(len(self.points), shape, complex)
        self.measurement_shape = coordinates.shape[:-1]
        self.arguments = {"shape": shape, "coordinates": coordinates}

    def _multiply(self, x: Array, is_adjoint: bool = False) -> Array:
        import finufft

        dtype, (m, n) = get_product_dtype(x, self.dtype), self.shape
        # A single-precision plan loses accuracy in proportion to the image's side.
        inputs = np.ascontiguousarray(x, complex) / math.sqrt(n)
        result = np.empty((len(x), n if is_adjoint else m), complex)
        with self._lock:
            if (dtype,) not in self._cache:
                tolerance = max(TOLERANCES[dtype.char], 1e-15 * max(self.signal_shape))
                plan = finufft.Plan(2, self.signal_shape, eps=tolerance, isign=-1, nthreads=1)
                plan.setpts(*np.ascontiguousarray((2 * np.pi * self.points / self.signal_shape).T))
                self._cache[dtype,] = plan
            plan = self._cache[dtype,]
            for row, output in zip(inputs, result, strict=True):
                if is_adjoint:
                    plan.execute_adjoint(row, output.reshape(self.signal_shape))
                else:
                    plan.execute(row.reshape(self.signal_shape), output)
        return result.astype(dtype, copy=False)

    def _multiply_adjoint(self, y: Array) -> Array:
        return self._multiply(y, is_adjoint=True)

    def compute_column_norms(self) -> Array:
        return np.full(self.shape[1], math.sqrt(self.shape[0] / self.shape[1]))

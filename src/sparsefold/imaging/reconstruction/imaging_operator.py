"""An operator that is prepared for images: its layout, its norm and its data step."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_namespace, split_complex
from sparsefold.common.validation import Array, InputError, require, require_size
from sparsefold.operators.base import (
    LinearOperator,
    LinearOperatorAdapter,
    Matrix,
    convert_to_shape,
    flatten_rows,
)
from sparsefold.operators.real_form import RealSignalOperator
from sparsefold.operators.rows import draw_gaussian_rows
from sparsefold.operators.scaled import DeflatedOperator
from sparsefold.operators.sense import Sense

MIN_SIDE = 8  # pixels
MAX_VALUES = 4096**2  # of one image; each takes about 500 bytes of memory
POWER_ITERATIONS = 6
# A matrix of zeros and ones has one singular value far above the others. It is deflated if the
# second is smaller by this fraction.
MIN_DEFLATION = 0.6
MAX_ITERATIONS = 24  # of conjugate gradients in one data step; later stages continue from it
TOLERANCE = 1e-3  # of their relative residual
PROJECTION_RIDGES = np.geomspace(30, 1e-5, 14)  # tried in turn, to meet a known noise level
REAL_FIT_ITERATIONS = 4  # for a Fourier mask, two are exact
REAL_FIT_RATIO = 1e-4  # of the residuals of real fits to y and to i·y, below which x is real


def resolve_image_shape(operator: LinearOperator, shape: Any) -> tuple[int, ...]:
    """Return `shape`, or else the operator's: (h, w), (h, w, bands) or (slices, h, w)."""
    n = operator.shape[1]
    require(
        shape is not None or len(operator.signal_shape) > 1,
        f"A, {operator}, has no image shape; pass shape=(height, width) with {n} pixels",
    )
    shape = operator.signal_shape if shape is None else convert_to_shape(shape, "shape")
    require(
        len(shape) in (2, 3) and math.prod(shape) == n,
        f"shape is {shape}; it must be (height, width), with an optional axis of bands or slices,"
        f" and have the {n} entries that A, {operator}, takes",
    )
    require(sorted(shape)[-2] >= MIN_SIDE, f"shape is {shape}; both sides must be >= {MIN_SIDE}")
    require_size(n, MAX_VALUES, "shape", "entries")
    return shape


def has_real_solution(operator: LinearOperator, y: Array) -> bool:
    """Return whether a real x explains each of the rows `y` exactly, although A is complex."""
    return all(_fits_real_signal(operator, row[None] / np.abs(row).max()) for row in y if row.any())


def _fits_real_signal(operator: LinearOperator, y: Array) -> bool:
    real_operator, rows = RealSignalOperator(operator), split_complex(np.vstack([y, 1j * y]))
    x = np.zeros((len(rows), operator.shape[1]), rows.dtype)
    x = real_operator.solve_regularized(rows, x, 0, max_iterations=REAL_FIT_ITERATIONS)
    residual, rotated_residual = np.linalg.norm(rows - real_operator.forward(x), axis=1)
    is_overdetermined = rotated_residual > 0.01 * np.linalg.norm(y)
    return bool(is_overdetermined and residual < REAL_FIT_RATIO * rotated_residual)


class NormalizedOperator(LinearOperator):
    """A / ‖A‖₂, whose products stay in the range of single precision."""

    def __init__(self, inner: LinearOperator, norm: float) -> None:
        super().__init__(inner.shape[0], inner.signal_shape, inner.dtype)
        self.inner, self.factor = inner, 1 / norm

    def forward(self, x: Any) -> Any:
        return self.inner.forward(x) * self.factor

    def adjoint(self, y: Any) -> Any:
        return self.inner.adjoint(y) * self.factor


class ImagingOperator:
    """`operator` has norm 1. It acts on rows, which `to_planes` makes (N·planes, 1, h, w).

    An x of three axes has one plane for each entry of its first or last axis, whichever is shorter.
    """

    def __init__(self, operator: LinearOperator, shape: tuple[int, ...], is_real: bool) -> None:
        self.shape, self.is_real, self.measurement_count = shape, is_real, operator.shape[0]
        self.has_bands_last = len(shape) == 3 and shape[2] < shape[0]
        self.plane_shape = shape[:2] if self.has_bands_last else shape[-2:]
        self.plane_count = math.prod(shape) // math.prod(self.plane_shape)
        # Coil maps are zero outside the body, where x is therefore defined to be 0.
        self.support = operator.maps.any(0) if isinstance(operator, Sense) else None
        self.deflated = None
        if isinstance(operator, Matrix | LinearOperatorAdapter):
            deflated = DeflatedOperator(operator)
            if deflated.attenuation > MIN_DEFLATION:
                self.deflated = operator = deflated
        self.norm = 1.0 if operator.has_orthonormal_rows else _estimate_norm(operator)
        operator = operator if self.norm == 1 else NormalizedOperator(operator, self.norm)
        self.splits_parts = is_real and operator.dtype.kind == "c"
        self.operator = RealSignalOperator(operator) if self.splits_parts else operator

    def convert_measurements(self, y: Any) -> Any:
        """Return the rows that `operator` gives for the x that the caller's A maps to `y`."""
        y = (self.deflated.deflate(y) if self.deflated else y) / self.norm
        return split_complex(y) if self.splits_parts else y

    @cached_property
    def flat_response(self) -> Array:
        """The measurements (1, m) of an image of ones."""
        return self.operator.forward(np.ones((1, self.operator.shape[1])))

    @cached_property
    def measures_mean(self) -> bool:
        energy = np.square(np.abs(self.flat_response)).sum()
        return bool(energy > 1e-6 * self.operator.shape[1])

    def broadcast_guide(self, guide: Any, leading_shape: tuple[int, ...]) -> Any:
        """Return a view (*leading_shape, planes, h, w, bands) of a shared guide, or of one each."""
        planes = () if len(self.shape) == 2 or self.has_bands_last else (self.plane_count,)
        image_shape = (*planes, *self.plane_shape)
        shapes = dict.fromkeys([(*leading_shape, *image_shape), image_shape, self.plane_shape])
        for shape in shapes:
            if tuple(guide.shape[: len(shape)]) == shape and guide.ndim <= len(shape) + 1:
                bands = guide if guide.ndim > len(shape) else guide[..., None]
                full_shape = (*leading_shape, self.plane_count, *bands.shape[-3:])
                bands = bands if planes else bands[..., None, :, :, :]
                return get_namespace(guide).broadcast_to(bands, full_shape)
        raise InputError(
            f"guide has shape {tuple(guide.shape)}; it must be {' or '.join(map(str, shapes))},"
            " with any bands on a last axis; resample it to the grid of the result"
        )

    def to_planes(self, rows: Any) -> Any:
        images = rows.reshape(-1, *self.shape)
        images = get_namespace(rows).moveaxis(images, 3, 1) if self.has_bands_last else images
        return images.reshape(-1, 1, *self.plane_shape)

    def to_rows(self, planes: Any) -> Any:
        images = planes.reshape(-1, self.plane_count, *self.plane_shape)
        return flatten_rows(
            get_namespace(planes).moveaxis(images, 1, 3) if self.has_bands_last else images
        )

    def solve(self, y: Any, z: Any, ridge: Any) -> Any:
        """Return the regularised solution as planes, for planes `z` and one ridge for each."""
        xp = get_namespace(z)
        ridge = xp.exp(xp.mean(xp.log(ridge.reshape(len(y), -1)), axis=1, keepdims=True))
        x = self.operator.solve_regularized(
            y,
            self.to_rows(z),
            ridge,
            max_iterations=MAX_ITERATIONS,
            tolerance=TOLERANCE,
        )
        return self.to_planes(x)


class OperatorStep:
    """The `DataStep` of an `ImagingOperator` and its measurements `y` (N, m).

    `lower_bound` (N, 1) constrains a real x.
    """

    def __init__(self, operator: ImagingOperator, y: Any, lower_bound: Any = None) -> None:
        self.operator, self.y, self.lower_bound = operator, y, lower_bound
        xp, plane_count = get_namespace(y), len(y) * operator.plane_count
        self.is_complex = xp.full(
            (plane_count, 1, 1, 1), not operator.is_real, dtype=xp.float32, device=y.device
        )

    def apply_constraints(self, planes: Any) -> Any:
        xp, support = get_namespace(planes), self.operator.support
        if support is None and self.lower_bound is None:
            return planes
        rows = self.operator.to_rows(planes)
        if self.lower_bound is not None:
            rows = xp.maximum(rows, self.lower_bound)
        if support is not None:
            rows = rows * xp.asarray(support, device=rows.device)
        return self.operator.to_planes(rows)

    def compute_correction(self, z: Any, ridge: Any) -> Any:
        return self.operator.solve(self.y, self.apply_constraints(z), ridge) - z

    def compute_residual(self, x: Array) -> float:
        return float(
            np.linalg.norm(self.operator.operator.forward(self.operator.to_rows(x)) - self.y)
        )

    def limit_residual(self, x: Array, max_residual: float) -> Array:
        """Move x towards the measurements until ‖A x − y‖ ≤ `max_residual`.

        The true image satisfies that bound, so the projection does not increase the error.
        """
        result, operator = x, self.operator
        for ridge in PROJECTION_RIDGES if max_residual else PROJECTION_RIDGES[-1:]:
            if self.compute_residual(result) <= max_residual:
                break
            result = operator.solve(self.y, x, np.full_like(self.is_complex, ridge))
        return self.apply_constraints(result)

    def project(self, images: Any, ridge: Any) -> Any:
        """A grey guide has three equal channels, and a missing one is zero: neither is repeated."""
        xp, results = get_namespace(images), list[Any]()
        for index in range(images.shape[1]):
            channel = images[:, index : index + 1]
            if index and xp.all(channel == images[:, index - 1 : index]):
                results.append(results[-1])
            else:
                y = self.operator.operator.forward(self.operator.to_rows(channel))
                results.append(self.operator.solve(y, xp.zeros_like(channel), ridge))
        return xp.concat(results, axis=1)


def _estimate_norm(operator: LinearOperator) -> float:
    """Estimate ‖A‖₂ by the power method. Its start has a mean, which a blur amplifies most."""
    x = 1 + draw_gaussian_rows(np.random.default_rng(0), (1, operator.shape[1]), float)
    for _ in range(POWER_ITERATIONS):
        x = operator.adjoint(operator.forward(x / np.linalg.norm(x)))
        require(x.any(), f"A, {operator}, is all zeros; pass the instrument's operator")
    return math.sqrt(np.linalg.norm(x))

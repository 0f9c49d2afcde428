"""Parallel-beam tomography. A kernel traces the rays, so no matrix is stored."""

import math
from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_product_dtype
from sparsefold.common.parallel import partition_rows, run_in_threads
from sparsefold.common.validation import Array, convert_to_array, require, require_finite
from sparsefold.compiled.elementwise import cast_like
from sparsefold.compiled.kernels import Kernel
from sparsefold.operators.base import (
    Layouts,
    NumpyOperator,
    convert_to_shape,
    flatten_rows,
    multiply_real_matrix,
)

BORDER = 2  # zero pixels around the image, so that the kernel needs no bounds check
MIN_THREAD_SAMPLES = 200_000  # fewer ray samples take less time than starting a thread
MAX_RADIANS = 2 * math.pi + 0.01  # several angles that all lie below this are not in degrees


class Radon(NumpyOperator):
    """Parallel-beam projections, as `skimage.transform.radon` computes them.

    The measurements are a sinogram (bins, angles) or, if the two differ in length, (angles, bins).
    A bin is as wide as a pixel, and the rotation axis is at pixel `shape // 2`.

    Parameters
    ----------
    shape : tuple of int
        Height and width of the image.
    angles : array, (views,)
        Projection angles in degrees.
    center : float, optional
        Position of the rotation axis on the detector, in bins. The default is `bins // 2`.
    circle : bool, default True
        If True, the detector has `min(shape)` bins and covers the inscribed circle. If False, it
        covers the diagonal.
    bins : int, optional
        Number of detector bins, in place of the one that `circle` gives.

    Raises
    ------
    InputError
        If `shape` does not have two axes, `angles` is in radians, or `center` is off the detector.
    """

    def __init__(
        self,
        shape: Any,
        angles: Any,
        center: float | None = None,
        *,
        circle: bool = True,
        bins: int | None = None,
    ) -> None:
        shape, angles = convert_to_shape(shape, "shape"), convert_to_array(angles, "angles")
        require(len(shape) == 2, f"shape must be (height, width), got {shape}")
        require(
            angles.ndim == 1 and len(angles) and not np.iscomplexobj(angles),
            f"angles has shape {angles.shape}; it must list real angles in degrees",
        )
        require_finite(angles, "angles")
        largest = np.abs(angles).max()
        require(
            len(angles) < 4 or largest > MAX_RADIANS,
            f"angles reaches only {largest:.3g}, so it is in radians; pass numpy.degrees(angles)",
        )
        default_bins = min(shape) if circle else math.ceil(math.sqrt(2) * max(shape))
        (self.bins,) = convert_to_shape(default_bins if bins is None else bins, "bins")
        self.center = float(self.bins // 2 if center is None else center)
        require(
            0 <= self.center <= self.bins, f"center must be from 0 to {self.bins}, got {center}"
        )
        super().__init__(self.bins * len(angles), shape)
        self.measurement_shape = (self.bins, len(angles))
        radians = np.radians(angles.astype(float))
        self.directions = np.column_stack([np.cos(radians), np.sin(radians)])
        self.arguments = {
            "shape": shape,
            "angles": angles,
            "center": self.center,
            "bins": self.bins,
        }

    def _multiply(self, x: Array) -> Array:
        return multiply_real_matrix(lambda rows: np.array([*map(self._project, rows)]), x)

    def _multiply_adjoint(self, y: Array) -> Array:
        return multiply_real_matrix(lambda rows: np.array([*map(self._back_project, rows)]), y)

    def _partition_views(self) -> list[slice]:
        view_count = len(self.directions)
        return partition_rows(view_count, math.ceil(MIN_THREAD_SAMPLES / self.shape[1]), view_count)

    def _project(self, x: Array) -> Array:
        dtype = get_product_dtype(x, self.dtype)
        image = np.pad(x.reshape(self.signal_shape).astype(dtype, order="C"), BORDER)
        views = np.empty(self.measurement_shape[::-1], dtype)
        run_in_threads(
            lambda part: self._trace(image, views, part, is_adjoint=False),
            self._partition_views(),
        )
        return views.T.ravel()

    def _back_project(self, y: Array) -> Array:
        dtype, parts = get_product_dtype(y, self.dtype), self._partition_views()
        views = np.ascontiguousarray(y.reshape(self.measurement_shape).T, dtype)
        images = np.zeros((len(parts), *np.add(self.signal_shape, 2 * BORDER)), dtype)
        run_in_threads(
            lambda i: self._trace(images[i], views, parts[i], is_adjoint=True), range(len(parts))
        )
        return images[:, BORDER:-BORDER, BORDER:-BORDER].sum(0).ravel()

    def _trace(self, image: Array, views: Array, part: slice, is_adjoint: bool) -> None:
        directions, width = self.directions[part], image.shape[1]
        _trace_rays(image.ravel(), width, views[part], directions, self.center, int(is_adjoint))

    def _list_layouts(self) -> Layouts:
        transposed = {self.measurement_shape[::-1]: lambda y: flatten_rows(y.mT)}
        return transposed | super()._list_layouts()

    def _describe_layout_remedy(self, shape: tuple[int, ...]) -> str:
        return "; for another detector, pass circle=False or bins= to Radon"


@Kernel
def _trace_rays(
    pixels: Array, width: int, views: Array, directions: Array, center: float, is_adjoint: int
) -> None:
    """Sum bilinear samples of `pixels` at unit steps along each ray, or apply the adjoint."""
    height, stride, one = len(pixels) // width, np.uint64(width), np.uint64(1)
    for view in range(len(views)):
        cosine, sine = directions[view, 0], directions[view, 1]
        for index in range(views.shape[1]):
            x0, y0 = width // 2 + cosine * (index - center), height // 2 - sine * (index - center)
            first, last = -float(height + width), float(height + width)
            for origin, slope, length in ((x0, sine, width), (y0, cosine, height)):
                slope = slope if abs(slope) > 1e-12 else 1e-12
                entry, exit = (0.5 - origin) / slope, (length - 1.5 - origin) / slope
                first, last = max(first, min(entry, exit)), min(last, max(entry, exit))
            value, total = views[view, index], cast_like(0.0, pixels[0])
            for step in range(math.ceil(first), math.floor(last) + 1):
                x, y = x0 + sine * step, y0 + cosine * step
                column, row = np.int64(x), np.int64(y)
                right, down = cast_like(x - column, value), cast_like(y - row, value)
                top = np.uint64(row * width + column)
                bottom = top + stride
                if is_adjoint:
                    lower = value * down
                    upper = value - lower
                    pixels[top] += upper - upper * right
                    pixels[top + one] += upper * right
                    pixels[bottom] += lower - lower * right
                    pixels[bottom + one] += lower * right
                else:
                    upper = pixels[top] + right * (pixels[top + one] - pixels[top])
                    lower = pixels[bottom] + right * (pixels[bottom + one] - pixels[bottom])
                    total += upper + down * (lower - upper)
            if not is_adjoint:
                views[view, index] = total

"""Stacks that one matrix or Hadamard operator measured."""

import math
from typing import Any

import numpy as np

from sparsefold.common.validation import Array, get_result_dtype
from sparsefold.imaging.acquisitions.base import Acquisition, solve_least_squares
from sparsefold.imaging.reconstruction.imaging_operator import resolve_image_shape
from sparsefold.imaging.reconstruction.reconstruct import flatten_measurements, reconstruct
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.transforms import Hadamard

# A pattern of zeros and ones lights half of the scene, so it measures about half of row 0.
BINARY_PATTERN_RANGE = (0.4, 0.6)  # of the median of that fraction


class LinearAcquisition(Acquisition):
    """`y` is (…, m) or (…, m, bands), for images of `shape` (height, width)."""

    def __init__(self, operator: LinearOperator, y: Array, shape: tuple[int, ...]) -> None:
        self.operator, shape = operator, resolve_image_shape(operator, shape)
        rows, self.has_bands = flatten_measurements(operator, y)
        leading_shape = rows.shape[: -1 - self.has_bands]
        band_shape = rows.shape[len(leading_shape) : -1]
        stack_shape = (math.prod(leading_shape[:-1]), math.prod(leading_shape[-1:]))
        self.rows = rows.reshape(*stack_shape, -1, operator.shape[0])
        super().__init__(
            (*stack_shape, *shape, math.prod(band_shape)),
            get_result_dtype(rows, operator.dtype.type()),
            (*leading_shape, *shape, *band_shape),
        )

    def compute_preview(self, slice_index: int) -> Array:
        rows = self._read_rows((0, slice_index)).mean(0, keepdims=True)
        return solve_least_squares(self.operator, rows).reshape(self.shape[2:4])

    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        rows = self._read_rows(index)
        y = rows.T if len(rows) > 1 else rows[0]
        return reconstruct(self.operator, y, guide, self.shape[2:4], **options)

    def _read_rows(self, index: tuple[int, ...]) -> Array:
        return self.rows[index]


class HadamardAcquisition(LinearAcquisition):
    """A single-pixel camera. `indices` may count from 1, and the patterns be zeros and ones."""

    def __init__(self, indices: Array, y: Array, shape: tuple[int, ...]) -> None:
        is_list = indices.dtype != bool and indices.ndim == 1
        may_count_from_one = is_list and indices.min() == 1
        operator = Hadamard(indices - 1 if may_count_from_one else indices, shape)
        super().__init__(operator, y, shape)
        sample = np.abs(self.rows[0, self.shape[1] // 2]).sum(0)
        first = int(operator.indices.argmin())
        # Row 0 sums the image, so no other measurement of a non-negative image is larger.
        if may_count_from_one and (sample.argmax() == first or indices.max() == operator.shape[1]):
            self.notes.append("The rows count from 1.")
        elif may_count_from_one:
            operator = self.operator = Hadamard(indices, shape)
        low, high = np.multiply(BINARY_PATTERN_RANGE, sample[first])
        is_binary = not operator.indices[first] and low < np.median(sample) < high
        self.total_index = first if is_binary and self.rows[0, 0].real.min() >= 0 else None
        if self.total_index is not None:
            self.notes.append("The patterns are zeros and ones.")

    def _read_rows(self, index: tuple[int, ...]) -> Array:
        rows = self.rows[index]
        if self.total_index is None:
            return rows
        return (2.0 * rows - rows[:, [self.total_index]]) / math.sqrt(self.operator.shape[1])

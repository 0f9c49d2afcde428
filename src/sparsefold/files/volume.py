"""A stack of images together with its position in a scanner's coordinates."""

import math
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import DTypeLike

from sparsefold.common.validation import Array

MIN_SCRATCH_BYTES = 2**26  # a smaller array is held in memory


@dataclass(frozen=True)
class Geometry:
    """NIfTI's two 4×4 maps from (row, column, slice, 1) to (right, anterior, superior, 1).

    A code of 0 marks a map as unused. The maps are NaN if the slices lie on no regular grid.
    """

    qform: Array
    sform: Array
    qform_code: int = 1  # scanner coordinates
    sform_code: int = 1
    unit_code: int = 2  # millimeters
    frame_interval: float = 1.0
    min_axis_count: int = 3

    @property
    def affine(self) -> Array:
        return self.sform if self.sform_code else self.qform


@dataclass(frozen=True)
class Volume:
    """`values` has shape (frames, slices, height, width, bands). Frames are times or echoes."""

    values: Array
    geometry: Geometry | None = None

    def select_slices(self, indices: list[int]) -> Volume:
        steps, geometry = set(np.diff(indices).tolist()) or {1}, self.geometry
        if geometry:
            old_from_new = np.eye(4)
            old_from_new[2, 2:] = steps.pop() if len(steps) == 1 else np.nan, indices[0]
            geometry = replace(
                geometry, qform=geometry.qform @ old_from_new, sform=geometry.sform @ old_from_new
            )
        return Volume(self.values[:, indices], geometry)

    def to_slice_first_array(self) -> Array:
        """Return `values` without the frame, slice and band axes that have length 1."""
        return self.values.squeeze(tuple(a for a in (0, 1, 4) if self.values.shape[a] == 1))

    def to_slice_last_array(self) -> Array:
        """Return (height, width, slices, frames, bands) without trailing axes of length 1."""
        min_axis_count = self.geometry.min_axis_count if self.geometry else 2
        return drop_trailing_axes(self.values.transpose(2, 3, 1, 0, 4), min_axis_count)


def drop_trailing_axes(array: Array, min_axis_count: int) -> Array:
    while array.ndim > min_axis_count and array.shape[-1] == 1:
        array = array[..., 0]
    return array


def create_scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros. A large array maps an anonymous temporary file, which bounds the memory."""
    if math.prod(shape) * np.dtype(dtype).itemsize < MIN_SCRATCH_BYTES:
        return np.zeros(shape, dtype)
    with TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

"""A stack of measured images, and its reconstruction in bounded memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.parallel import run_in_threads
from sparsefold.common.progress import open_progress_bar
from sparsefold.common.threads import get_thread_count, limit_thread_count
from sparsefold.common.validation import Array, require
from sparsefold.files.image_output import convert_to_dtype
from sparsefold.files.volume import create_scratch_array
from sparsefold.imaging.orientation import Orientation
from sparsefold.imaging.reconstruction.model import TILE_SIDE
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.base import LinearOperator

PREVIEW_SLICE_COUNT = 6  # from which conventions and the guide's orientation are detected
PREVIEW_ITERATIONS = 12  # of conjugate gradients


class StackResult(NamedTuple):
    x: Array  # (frames, slices, height, width, bands)
    error_map: Array | None
    errors: Array  # (frames, slices)
    statuses: Array


class Acquisition(ABC):
    """The measurements of images (frames, slices, height, width, bands), which is `shape`.

    `array_shape` is the result's shape in an array file. `notes` describe the detected
    conventions as sentences, and `figures` holds the same values for JSON output.
    """

    # From the axes of an array file, and from those of a NIfTI or BART file, to the stack's.
    array_orientation = volume_orientation = Orientation()

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, array_shape: tuple[int, ...] | None = None
    ) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.array_shape = array_shape or tuple(
            length for axis, length in enumerate(shape) if length > 1 or axis in (2, 3)
        )
        self.notes: list[str] = []
        self.figures: dict[str, Any] = {}

    @abstractmethod
    def compute_preview(self, slice_index: int) -> Array:
        """Return a fast, approximate image (height, width) or (height, width, bands)."""

    @abstractmethod
    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        """Reconstruct the image at (frame, slice), with the keyword `options` of `reconstruct`."""

    def solve_stack(
        self, guides: Array | None, options: dict[str, Any], dtype: Any, keep_error_map: bool
    ) -> StackResult:
        """`guides` is (1 or slices, h, w, bands). A real `dtype` takes a complex x's magnitude."""
        x = create_scratch_array(self.shape, dtype)
        error_map = create_scratch_array(self.shape, np.float32) if keep_error_map else None
        errors, statuses = np.empty(self.shape[:2]), np.empty(self.shape[:2], object)
        indices = [index[::-1] for index in np.ndindex(self.shape[1::-1])]
        is_parallel = len(indices) >= max(2, get_thread_count()) and not options.get("device")
        is_parallel &= math.prod(self.shape[2:4]) <= TILE_SIDE**2

        def solve_index(index: tuple[int, ...]) -> None:
            guide = None if guides is None else guides[index[1] % len(guides)]
            with limit_thread_count(1 if is_parallel else None):
                result = self.solve_image(index, guide, options)
            image = np.atleast_3d(result.x)
            needs_magnitude = image.dtype.kind == "c" != x.dtype.kind
            x[index] = convert_to_dtype(np.abs(image) if needs_magnitude else image, dtype)
            errors[index], statuses[index] = result.error, result.status
            if error_map is not None:
                error_map[index] = np.atleast_3d(result.error_map)

        if is_parallel:
            run_in_threads(solve_index, indices, "Reconstructing", None)
        else:
            with open_progress_bar("Reconstructing", None if indices[1:] else False) as update:
                for count, index in enumerate(indices, 1):
                    solve_index(index)
                    update(count / len(indices), "")
        return StackResult(x, error_map, errors, statuses)


def select_preview_indices(count: int) -> list[int]:
    """Return a few evenly spread indices below `count`."""
    centers = (np.arange(PREVIEW_SLICE_COUNT) + 0.5) * count / PREVIEW_SLICE_COUNT
    return np.unique(centers.astype(int)).tolist()


def solve_least_squares(
    operator: LinearOperator, rows: Array, iteration_count: int = PREVIEW_ITERATIONS
) -> Array:
    """Return images (N, *signal_shape) after a few iterations on measurements `rows` (N, m)."""
    rows = np.nan_to_num(rows).astype(np.result_type(rows, operator.dtype, float))
    start = np.zeros((len(rows), operator.shape[1]), rows.dtype)
    x = operator.solve_regularized(rows, start, 0, max_iterations=iteration_count)
    return x.reshape(-1, *operator.signal_shape)


def arrange_axes(values: Array, names: Sequence[str], order: Sequence[str]) -> Array:
    """Return a view of `values`, whose axes are called `names`, with the axes `order`."""
    require(
        len(names) == values.ndim == len(set(names) & set(order)),
        f"--axes is {','.join(names)}, but the data has shape {values.shape}; name each axis once,"
        f" as one of {', '.join(order)}",
    )
    all_names = [*names, *(name for name in order if name not in names)]
    expanded = np.expand_dims(values, tuple(range(values.ndim, len(order))))
    return expanded.transpose([all_names.index(name) for name in order])

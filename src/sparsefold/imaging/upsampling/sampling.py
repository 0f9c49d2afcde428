"""The downsampling operator A and an approximate inverse B, as one matrix for each axis.

This one form covers every factor, grid offset and sampling phase.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefold.core.products import multiply_full_precision
from sparsefold.imaging.upsampling.kernels import KERNELS


class SampleAxis(NamedTuple):
    centers: Tensor  # (N, small length): of the small pixels, as fractional large-pixel indices
    factor: Tensor
    valid_length: Tensor  # large pixels from this index on are padding
    length: int  # of the large image, with its padding


SampleAxes = tuple[SampleAxis, SampleAxis]  # rows and columns


class SeparableMap(NamedTuple):
    """X ↦ R X Cᵀ on maps (N, channels, rows, columns). R and C are (N or 1, any, out, in)."""

    row_matrix: Tensor
    column_matrix: Tensor

    def __call__(self, maps: Tensor) -> Tensor:
        return multiply_full_precision(
            self.row_matrix, multiply_full_precision(maps, self.column_matrix.transpose(2, 3))
        )


class SamplingOperators(NamedTuple):
    downsample: SeparableMap  # A
    upsample: SeparableMap  # B, a smooth interpolation with A B ≈ I
    interpolate: SeparableMap  # bilinear, which keeps positive maps positive


def build_operators(axes: SampleAxes, blur: Tensor) -> SamplingOperators:
    """`blur` (N, kernels) holds the weights of a mixture of the `KERNELS`."""
    row_matrices, column_matrices = (_build_axis_matrices(axis, blur) for axis in axes)
    return SamplingOperators(*map(SeparableMap, row_matrices, column_matrices, strict=True))


def build_kernel_matrices(axis: SampleAxis, count: int = len(KERNELS)) -> Tensor:
    """Return A for each of the first `count` kernels: (N, count, small length, length).

    A kernel that crosses the border is truncated and renormalised, as in Pillow.
    """
    positions = _get_positions(axis)
    centers = axis.centers[:, None, :, None].clip(min=0).minimum(axis.valid_length - 1)
    pixel_distances = (positions - centers).abs()
    cell_distances = pixel_distances / axis.factor
    profiles = {
        "point": lambda: _evaluate_triangle(pixel_distances),
        "box": lambda: ((axis.factor + 1) / 2 - pixel_distances).clip(0, 1),
        "bicubic": lambda: _evaluate_cubic(cell_distances),
        "bilinear": lambda: _evaluate_triangle(cell_distances),
    }
    weights = [
        _evaluate_gaussian(cell_distances / kernel.sigma) if kernel.sigma else profiles[name]()
        for name, kernel in list(KERNELS.items())[:count]
    ]
    return _normalize_rows(torch.cat(weights, 1) * (positions < axis.valid_length))


def build_downsampling_map(axes: Iterable[SampleAxis], blur: Tensor) -> SeparableMap:
    """Return only A of `build_operators`."""
    return SeparableMap(*(_build_downsampling_matrix(axis, blur) for axis in axes))


def _build_downsampling_matrix(axis: SampleAxis, blur: Tensor) -> Tensor:
    return (build_kernel_matrices(axis) * blur[:, :, None, None]).sum(1, keepdim=True)


def _build_axis_matrices(axis: SampleAxis, blur: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return A; B = U (I + E + E² + E³), with U bicubic and E = I − A U; and the bilinear matrix.

    B is four Van Cittert iterations. It preserves constants, and amplifies noise at most four times
    for any blur.
    """
    downsample, centers = _build_downsampling_matrix(axis, blur), axis.centers[:, None, None]
    positions = _get_positions(axis)[:, None].maximum(centers[..., :1]).minimum(centers[..., -1:])
    cell_distances = (positions - centers).abs() / axis.factor
    upsample = bicubic = _normalize_rows(_evaluate_cubic(cell_distances))
    round_trip = multiply_full_precision(downsample, bicubic)
    for _ in range(3):
        upsample = upsample + bicubic - multiply_full_precision(upsample, round_trip)
    return downsample, upsample, _normalize_rows(_evaluate_triangle(cell_distances))


def _get_positions(axis: SampleAxis) -> Tensor:
    return torch.arange(axis.length, device=axis.centers.device).float()


def _evaluate_triangle(distance: Tensor) -> Tensor:
    return (1 - distance).relu()


def _evaluate_cubic(distance: Tensor) -> Tensor:
    """Evaluate Keys's kernel with a = −½, in truncated powers."""
    inner, outer = (1 - distance).relu(), (2 - distance).relu()
    return outer * outer * (outer - 1) / 2 + inner * inner * (1 - 2 * inner)


def _evaluate_gaussian(z_scores: Tensor) -> Tensor:
    """Truncate at 4σ, because denormal numbers make matrix products many times slower."""
    return ((-0.5 * (z_scores * z_scores).clip(max=17)).exp() - 3e-4).relu()


def _normalize_rows(weights: Tensor) -> Tensor:
    return weights / weights.sum(3, keepdim=True)

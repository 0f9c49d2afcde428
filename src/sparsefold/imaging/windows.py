"""Local means, derivatives and guide regressions on feature maps (N, channels, height, width)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MIN_VARIANCE = 1e-7  # a regressor of unit range with less variance than this explains nothing


class LocalFit(NamedTuple):
    gains: Tensor  # one channel for each regressor
    residual: Tensor  # the target minus its prediction


def pad_to_multiple(maps: Tensor, cell: int) -> Tensor:
    padding = (0, -maps.shape[3] % cell, 0, -maps.shape[2] % cell)
    return functional.pad(maps, padding, mode="replicate")


def smooth_maps(maps: Tensor) -> Tensor:
    """Average each 3×3 neighbourhood. ONNX Runtime adds slices far faster than it pools."""
    padded = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def compute_local_mean(maps: Tensor, cell: int) -> Tensor:
    """Average over windows of 3×3 cells, one window for each cell of `cell`² pixels."""
    return smooth_maps(
        maps if cell == 1 else functional.avg_pool2d(pad_to_multiple(maps, cell), cell)
    )


def interpolate_cells(cells: Tensor, cell: int, image: Tensor) -> Tensor:
    """Interpolate values on cells of `cell`² pixels bilinearly to the pixels of `image`."""
    if cell == 1:
        return cells
    pixels = functional.interpolate(cells, scale_factor=cell, mode="bilinear")
    return pixels[:, :, : image.shape[2], : image.shape[3]]


def compute_curvature(maps: Tensor) -> Tensor:
    """Return the mean of four neighbours minus the pixel, which is a quarter of the Laplacian."""
    return sum(_get_neighbors(maps)) / 4 - maps


def compute_derivatives(maps: Tensor) -> Tensor:
    """Return the horizontal and vertical gradients and the curvature, as 3× the channels.

    As regressors, the gradients absorb a sub-pixel shift, and the curvature a difference in focus.
    """
    left, right, above, below = _get_neighbors(maps)
    return torch.cat([(right - left) / 2, (below - above) / 2, compute_curvature(maps)], 1)


def append_derivatives(guide: Tensor, intensity: Tensor) -> Tensor:
    """Return the regressors of a guide: its channels and the derivatives of one `intensity` map."""
    return torch.cat([guide, compute_derivatives(intensity)], 1)


def fit_local_gains(
    target: Tensor, regressors: Tensor, count: int, cell: int, ridge: float | Tensor
) -> Tensor:
    """Solve a ridge regression on the first `count` regressors in each window of 3×3 cells.

    `ridge`, a scalar or one value per cell, is relative to the regressors' mean variance. The gains
    are interpolated to every pixel. ONNX has no linear solver, hence the Gauss-Jordan elimination.
    """
    columns = torch.cat([regressors[:, :count], target], 1)
    products = (regressors[:, :count, None] * columns[:, None]).flatten(1, 2)
    system = torch.stack(compute_local_mean(products, cell).split(count + 1, 1), 1)
    identity = torch.eye(count, count + 1, device=target.device)[:, :, None, None]
    variance = (system * identity).sum(1).sum(1, keepdim=True) / count
    system = system + identity * (ridge * variance + MIN_VARIANCE)[:, None]
    for i in range(count):
        pivot = system[:, i : i + 1] / system[:, i : i + 1, i : i + 1]
        system = system - (system[:, :, i : i + 1] - identity[:, i : i + 1]) * pivot
    return interpolate_cells(system[:, :, count], cell, target)


def fit_local_regression(
    target: Tensor, regressors: Tensor, count: int, cell: int, ridge: float | Tensor
) -> LocalFit:
    """Return the gains of `fit_local_gains` with the residual that they leave."""
    gains = fit_local_gains(target, regressors, count, cell, ridge)
    return LocalFit(gains, target - apply_gains(gains, regressors[:, :count]))


def apply_gains(gains: Tensor, regressors: Tensor) -> Tensor:
    return sum_channels(gains * regressors)


def compute_unexplained_fraction(
    residual: Tensor, target: Tensor, cell: int, residual_floor: float, target_floor: float
) -> Tensor:
    """Return the local energy of `residual` over that of `target`, at most 1, for each cell.

    The floors are added to the two energies, so their ratio is the result where `target` is flat.
    """
    residual_energy = compute_local_mean(residual * residual, cell) + residual_floor
    target_energy = compute_local_mean(target * target, cell) + target_floor
    return (residual_energy / target_energy).clip(max=1)


def sum_channels(maps: Tensor) -> Tensor:
    return maps.sum(1, keepdim=True)


def _get_neighbors(maps: Tensor) -> tuple[Tensor, ...]:
    padded = functional.pad(maps, (1, 1, 1, 1), mode="replicate")
    rows, columns = padded[..., 1:-1, :], padded[..., 1:-1]
    return rows[..., :-2], rows[..., 2:], columns[..., :-2, :], columns[..., 2:, :]

"""The guided reconstruction for one operator, as a differentiable PyTorch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefold.common.validation import require
from sparsefold.core.inputs import require_width
from sparsefold.core.methods import require_layer_count
from sparsefold.core.operator_network import convert_to_real_form, returns_split_rows
from sparsefold.imaging.reconstruction.gaps import estimate_gaps
from sparsefold.imaging.reconstruction.guides import GUIDE_CHANNELS
from sparsefold.imaging.reconstruction.imaging_operator import (
    ImagingOperator,
    OperatorStep,
    resolve_image_shape,
)
from sparsefold.imaging.reconstruction.inference import (
    STAGE_COUNT,
    Units,
    normalize_measurements,
    run_network,
)
from sparsefold.imaging.reconstruction.model import ReconstructionModel, load_shipped_model
from sparsefold.imaging.reconstruction.network import GuidedNetwork
from sparsefold.imaging.reconstruction.unrolling import Reconstruction
from sparsefold.operators.base import LinearOperator


class GuidedReconstruction(nn.Module):
    """Maps y (..., m), and a guide (..., h, w) or (..., h, w, 3), to images (..., h, w)."""

    def __init__(
        self,
        network: GuidedNetwork,
        operator: LinearOperator,
        shape: tuple[int, ...],
        is_real: bool,
        stage_count: int,
    ) -> None:
        super().__init__()
        network.differentiates_regression = True
        self.network, self.stage_count = network, stage_count
        self.operator = ImagingOperator(operator, shape, is_real)
        self.splits_y = returns_split_rows(operator)

    def forward(self, y: Tensor, guide: Tensor | None = None) -> Tensor:
        operator = self.operator
        require_width("y", y, operator.measurement_count // (1 + self.splits_y))
        rows = y.reshape(-1, y.shape[-1])
        if operator.is_real and not operator.splits_parts:
            rows = convert_to_real_form(rows, "y", self.splits_y)
        guide = torch.zeros(operator.plane_shape) if guide is None else guide
        guide = torch.as_tensor(guide, device=y.device)
        guide = guide.abs() if guide.is_complex() else guide
        guide = operator.broadcast_guide(guide, y.shape[:-1]).flatten(0, -4).movedim(3, 1)
        require(
            guide.shape[1] in (1, GUIDE_CHANNELS),
            f"guide has {guide.shape[1]} bands; pass one or three",
        )
        result, units = reconstruct_planes(self.network, operator, rows, guide, self.stage_count)
        x = units.offset + units.scale * operator.to_rows(result.x)
        return x.reshape(*y.shape[:-1], *operator.shape)


def build_guided_module(
    operator: LinearOperator, shape: Any, is_real: bool, stage_count: int | None, model: Any
) -> GuidedReconstruction:
    """Return the module with a copy of the weights of `model`, by default the shipped one."""
    require(
        isinstance(model, ReconstructionModel | None),
        f"model is {model!r}; pass one from train(pairs, operator=A), or open it with sf.load",
    )
    require_layer_count(stage_count := STAGE_COUNT if stage_count is None else stage_count)
    network, shape = (model or load_shipped_model()).network(), resolve_image_shape(operator, shape)
    return GuidedReconstruction(network, operator, shape, is_real, stage_count)


def reconstruct_planes(
    network: GuidedNetwork,
    operator: ImagingOperator,
    y: Tensor,
    guide: Tensor,
    stage_count: int = STAGE_COUNT,
) -> tuple[Reconstruction, Units]:
    """Return the planes for y (N, m) and `guide` (N·planes, 1 or 3, h, w), and their `Units`."""
    with torch.autocast(y.device.type, enabled=False):  # the data step needs single precision
        rows, units = normalize_measurements(operator, y)
        guide = _standardize_bands(guide).expand(-1, GUIDE_CHANNELS, -1, -1)
        step = OperatorStep(operator, rows)
        return run_network(network, step, guide, stage_count, _estimate_start(step)), units


def _standardize_bands(guide: Tensor) -> Tensor:
    """Give each band mean 0 and deviation 1, as `prepare_guide` does. A constant band becomes 0."""
    guide = guide if guide.is_floating_point() else guide.float()
    centered = guide - guide.mean((2, 3), keepdim=True)
    low, high = (reduce(guide.detach(), (2, 3), True) for reduce in (torch.amin, torch.amax))
    is_constant = low == high
    scaled = centered / (high - low + is_constant) * ~is_constant
    return (scaled * (scaled.square().mean((2, 3), keepdim=True) + is_constant).rsqrt()).float()


def _estimate_start(step: OperatorStep) -> Tensor | None:
    """Return the first z of `reconstruct` if the operator has gaps. It carries no gradient."""
    starts = []
    for row in step.y.numpy(force=True):
        if not (gaps := estimate_gaps(OperatorStep(step.operator, row[None]))):
            return None
        starts.append(gaps.start)
    return torch.tensor(np.concatenate(starts), device=step.y.device)

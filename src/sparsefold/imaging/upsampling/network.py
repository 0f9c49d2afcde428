"""The jointly trained estimator and restorer, and their export to ONNX graphs."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsefold.files.model_file import ModelFile
from sparsefold.imaging.upsampling import regression
from sparsefold.imaging.upsampling.estimator import (
    LATENT_SIZE,
    DegradationEstimate,
    DegradationEstimator,
)
from sparsefold.imaging.upsampling.kernels import GUIDE_BANDS, KERNELS, PRIMARY_BANDS
from sparsefold.imaging.upsampling.restorer import Restorer, RestorerConfig
from sparsefold.imaging.upsampling.sampling import SampleAxes, SampleAxis, build_operators
from sparsefold.runtime.trace import MethodModule, fold_constants, pack_model, trace_module

# One band costs no more than with nir-upsample-4. Depth needs a wider receptive field, more stages.
RESTORER_CONFIGS = {
    "depth": RestorerConfig(((32, 64, 96, 96), (32, 64, 96), (32,)), 0.1),
    "radiance": RestorerConfig(((32, 64, 96), (32, 64, 96)), 4e-4),
}


class Upsampler(nn.Module):
    """Each method is exported as one graph, whose inputs start with those of `_parse_inputs`."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.estimator, self.restorer = DegradationEstimator(), Restorer(RESTORER_CONFIGS[kind])

    def estimate_degradation(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return one `DegradationEstimate` for a batch of patches of one image."""
        return tuple(self.estimator(*_parse_inputs(*inputs), pool_batch=True))

    def restore_primary_band(self, *inputs: Tensor) -> Tensor:
        """The last inputs are the fields of a `DegradationEstimate`."""
        count = len(DegradationEstimate._fields)
        estimate = DegradationEstimate(*inputs[-count:])
        return self.restorer(*_parse_inputs(*inputs[:-count]), estimate)

    def regress_secondary_bands(self, *inputs: Tensor) -> Tensor:
        """The last inputs are the kernel probabilities and the noise levels."""
        *image_inputs, blur, noise = inputs
        small, valid_mask, guide, axes = _parse_inputs(*image_inputs)
        operators = build_operators(axes, blur)
        return regression.regress_secondary_bands(small, valid_mask, guide, operators, noise)


def _parse_inputs(
    small: Tensor, valid_mask: Tensor, guide: Tensor, rows: Tensor, columns: Tensor, grid: Tensor
) -> tuple[Tensor, Tensor, Tensor, SampleAxes]:
    """Combine `rows`, `columns` and `grid` into sample axes.

    `small` and `valid_mask` are (N, 1, h, w), and `guide` (N, 4, H, W) with bands of unit variance.
    `rows` (N, h) and `columns` (N, w) are the centres of the small pixels. `grid` (2, 2) holds,
    for each axis, the factor and the guide's length without padding.
    """
    row_axis = SampleAxis(rows, grid[0, 0], grid[0, 1], guide.shape[2])
    column_axis = SampleAxis(columns, grid[1, 0], grid[1, 1], guide.shape[3])
    return small, valid_mask, guide, (row_axis, column_axis)


def export_model(network: Upsampler, settings: dict[str, Any]) -> ModelFile:
    image_inputs = {
        "small": torch.ones(1, 1, 8, 12),
        "known": torch.ones(1, 1, 8, 12),  # the saved graphs' name for `valid_mask`
        "guide": torch.ones(1, GUIDE_BANDS, 32, 48),
        "rows": 4 * torch.arange(8.0)[None],
        "columns": 4 * torch.arange(12.0)[None],
        "grid": torch.tensor([[4.0, 32.0], [4.0, 48.0]]),
    }
    sizes = (len(KERNELS), 1, 1, LATENT_SIZE, 1)
    estimate_inputs = {
        name: torch.ones(1, size)
        for name, size in zip(DegradationEstimate._fields, sizes, strict=True)
    }
    secondary_inputs = {
        "guide": torch.ones(1, GUIDE_BANDS + PRIMARY_BANDS + 1, 32, 48),
        "blur": estimate_inputs["blur_logits"],
        "noise": torch.ones(1, 1),
    }
    methods = {
        "estimate": ("estimate_degradation", image_inputs, DegradationEstimate._fields),
        "restore": ("restore_primary_band", image_inputs | estimate_inputs, ["image"]),
        "follow": ("regress_secondary_bands", image_inputs | secondary_inputs, ["image"]),
    }
    graphs = {
        name: fold_constants(
            trace_module(MethodModule(network, method), inputs, outputs, free_axes=(0, 1, 2, 3))
        )
        for name, (method, inputs, outputs) in methods.items()
    }
    return pack_model("upsampling", settings, network, graphs)

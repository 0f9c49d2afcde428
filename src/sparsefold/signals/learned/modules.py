"""The decoders as PyTorch modules, for training, `network()`, `export` and `device`."""

import warnings
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparsefold.core.coupled import CoupledAutoencoder
from sparsefold.core.inputs import InputSpec, accept_leading_axes
from sparsefold.files.model_file import ModelFile
from sparsefold.runtime.eager import seed_generator, set_weights, use_torch_defaults
from sparsefold.runtime.trace import pack_model, trace_module
from sparsefold.signals.learned import decoder, network
from sparsefold.signals.learned.arrays import Weights, compute_energies
from sparsefold.signals.settings import Settings


class WeightModule(nn.Module):
    """A module that holds named arrays as buffers (`fixed`) and parameters (`trainable`)."""

    def __init__(self, fixed: Weights, trainable: Weights | None = None) -> None:
        super().__init__()
        for name, weight in fixed.items():
            self.register_buffer(name, torch.tensor(weight).float().contiguous())
        for name, weight in (trainable or {}).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(weight)))

    @property
    def weights(self) -> Weights:
        return self._buffers | self._parameters


class WindowNetwork(WeightModule):
    def forward(self, z: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
        return network.decode(self.weights, z, side)


class LesitaExpert(nn.Module):
    """The paper's coupled network followed by data consistency. `right` is Vᵀ, (rank, n)."""

    right: Tensor

    def __init__(self, right: Tensor, side_size: int, layers: int) -> None:
        super().__init__()
        self.register_buffer("right", right)
        self.coupled = CoupledAutoencoder(right, layers, side_size)

    def forward(self, z: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
        x = self.coupled(z, side)
        residual = z - x @ self.right.T
        return x + residual @ self.right, compute_energies(residual)


class DecoderOutput(NamedTuple):
    x: Tensor  # (..., n)
    error: Tensor  # (..., 1): the estimated relative error of x


class DecoderModule(WeightModule):
    """Maps y (..., m) and side to x (..., n) and its estimated relative error (..., 1)."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        super().__init__({name: w for name, w in weights.items() if not name.startswith("lesita.")})
        self.decoder_types = settings.experts or {}
        if "lesita" in self.decoder_types.values():
            right = torch.tensor(weights["lesita.right"])
            self.lesita = LesitaExpert(right, weights["to_side"].shape[1], settings.layers)
        self.settings = settings
        # If `fit` was given side information and found it useless, `side` is optional.
        requires_side = True if "sided" in self.decoder_types else None if settings.side else False
        y_width = len(weights["y_mean"])
        side_width = len(weights["side_mean"]) if requires_side else None
        self.input_spec = InputSpec(y_width, side_width, requires_side)

    @accept_leading_axes
    def forward(self, y: Tensor, side: Tensor | None = None) -> DecoderOutput:
        lesita_experts = {"sided": self.lesita} if "lesita" in self.decoder_types.values() else None
        experts = lesita_experts or decoder.create_experts(self.weights, self.decoder_types)
        x, error = decoder.decode(self.weights, experts, y, y[:, :0] if side is None else side)
        x = self.settings.enforce_constraints(x)
        return DecoderOutput(x, error)


@use_torch_defaults()
def trace_decoder(weights: Weights, settings: Settings) -> ModelFile:
    """Build a model file with `weights` and the traced graph that runs them."""
    with seed_generator(0):
        module = DecoderModule(weights, settings)
    set_weights(module, weights)
    inputs = {"y": torch.ones(2, len(weights["y_mean"]))}
    if "sided" in module.decoder_types:
        inputs["side"] = torch.ones(2, len(weights["side_mean"]))
    # The tracer warns that the weights' shapes become constants, which they are.
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        graph = trace_module(module, inputs, ("x", "error"))
    return pack_model("signals", asdict(settings), module, {"forward": graph})

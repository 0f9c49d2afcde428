"""The baselines of the LeSITA paper's Table II. Each maps (measurements, guide) to patches."""

import math

import torch
from torch import Tensor, nn

from sparsefold.core import methods
from sparsefold.core.coupled import build_encoder, draw_dictionary
from sparsefold.core.products import TrainableLinear
from sparsefold.imaging.block_model.measurement_layers import BlockMatrixLayer


class UnguidedDecoder(nn.Module):
    """x̂ = D·codes, with the codes from LISTA or LAMP."""

    def __init__(self, method: str, sensing: Tensor, layers: int) -> None:
        super().__init__()
        dictionary = draw_dictionary(sensing.shape[1]).to(sensing.device)
        if method == "lamp":
            # AMP requires unit-norm columns. Its A is trainable, to track changes in Φ and D.
            dictionary = dictionary * math.sqrt(dictionary.shape[1] / len(sensing))
            matrix = sensing @ dictionary
            self.encoder = methods.network("lamp", matrix, layers, signal_norm=1.0, tied=True)
            measure = TrainableLinear(matrix.detach())
            for layer in self.encoder.layers:
                layer.get_submodule("step").add_module("measure", measure)
        else:
            self.encoder = build_encoder(method, sensing @ dictionary, layers)
        self.dictionary = TrainableLinear(dictionary)

    def forward(self, measured: Tensor, guide: Tensor) -> Tensor:
        return self.dictionary(self.encoder(measured))


class TernaryBlockMatrix(BlockMatrixLayer):
    """Φ keeps each row's largest 5% as ± their mean magnitude; straight-through gradients."""

    def constrain_matrix(self, latent: Tensor) -> Tensor:
        top_entries = latent.detach().abs().topk(round(0.05 * latent.shape[1]))
        signs = latent.detach().sign().gather(1, top_entries.indices)
        values = signs * top_entries.values.mean(1, keepdim=True)
        ternary = torch.zeros_like(latent).scatter(1, top_entries.indices, values)
        return ternary + latent - latent.detach()


class FullyConnectedDecoder(nn.Sequential):
    """The ternary network's decoder: two blocks of dense 2048, ReLU and batch norm, then dense."""

    def __init__(self, measurement_count: int, pixel_count: int) -> None:
        blocks = [
            (nn.Linear(n, 2048), nn.ReLU(), nn.BatchNorm1d(2048)) for n in (measurement_count, 2048)
        ]
        super().__init__(*blocks[0], *blocks[1], nn.Linear(2048, pixel_count))

    def forward(self, measured: Tensor, guide: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(measured)


class MultimodalDecoder(nn.Module):
    """Two encoders of three ReLU layers of 512, joined by a ReLU layer and a linear one."""

    def __init__(self, measurement_count: int, pixel_count: int) -> None:
        super().__init__()

        def build_relu_stack(*widths: int) -> nn.Sequential:
            return nn.Sequential(*(m for n in widths for m in (nn.Linear(n, 512), nn.ReLU())))

        self.target = build_relu_stack(measurement_count, 512, 512)
        self.guide = build_relu_stack(pixel_count, 512, 512)
        self.decoder = build_relu_stack(1024).append(nn.Linear(512, pixel_count))

    def forward(self, measured: Tensor, guide: Tensor) -> Tensor:
        return self.decoder(torch.cat([self.target(measured), self.guide(guide)], -1))

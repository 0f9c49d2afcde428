"""Train an image network on pairs of (target, guide)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefold.core.coupled import AUTOENCODER_FRACTION, CoupledAutoencoder
from sparsefold.imaging.block_model.crops import CropSampler, Pair
from sparsefold.imaging.block_model.networks import ImageNetwork
from sparsefold.imaging.block_model.patches import PatchNetwork
from sparsefold.imaging.block_model.settings import ImageModelSettings, create_task
from sparsefold.imaging.block_model.whole_image import WholeImageNetwork
from sparsefold.imaging.pixels import split_blocks
from sparsefold.training.checkpoint import TrainingHistory
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

CROP_SIZE = 64  # pixels per side, rounded up to whole blocks
VALIDATION_CROP_SIZE = 128  # pixels per side, rounded likewise
MAX_VALIDATION_PAIRS = 24  # bounds the validation time
BATCH_SIZE = 8  # crops per step, for the whole-image network
PATCH_BATCH_SIZE = 32  # crops per step, for patch models
MAX_MOMENT_BLOCKS = 100_000  # from which the second moments are estimated
MAX_MOMENT_PRODUCTS = 4e11  # multiplications for that estimate: a few seconds


class TrainingData:
    """Training and validation crops, degraded according to `settings`."""

    def __init__(self, pairs: Sequence[Pair], settings: ImageModelSettings, device: str) -> None:
        self.settings, self.task, self.device = settings, create_task(settings), device
        held_out_indices = range(0, len(pairs), max(12, len(pairs) // MAX_VALIDATION_PAIRS + 1))
        training_pairs = [
            pair for i, pair in enumerate(pairs) if i not in held_out_indices or len(pairs) < 4
        ]
        size, validation_size = (
            math.ceil(length / settings.block) * settings.block
            for length in (CROP_SIZE, VALIDATION_CROP_SIZE)
        )
        self.crops = CropSampler(training_pairs, size)
        validation = CropSampler([pairs[i] for i in held_out_indices], validation_size)
        self.validation = [*map(self._convert_to_tensor, validation.get_central_crops())]

    def _convert_to_tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def estimate_moments(self) -> Tensor:
        """Estimate the blocks' second moments, with a large variance added for the block mean."""
        rng, area = np.random.default_rng(0), self.settings.block**2
        moments, count = torch.zeros(area, area, dtype=torch.float64), 0
        while count < min(125 * area, MAX_MOMENT_BLOCKS, MAX_MOMENT_PRODUCTS / area**2):
            targets = torch.as_tensor(self.crops.draw_batch(rng, 1000)[0])
            blocks = split_blocks(targets, self.settings.block).flatten(0, 2)
            blocks = blocks - blocks.mean(1, keepdim=True)
            moments += blocks.T @ blocks
            count += len(blocks)
        moments = moments / count + 1e-7 * torch.eye(area)
        return moments + 1000 * moments.diagonal().mean()

    def compute_squared_errors(
        self, network: ImageNetwork, rng: np.random.Generator, targets: Tensor, guides: Tensor
    ) -> Tensor:
        """Degrade and recover each crop, and return its mean squared error."""
        operator, mask = network.operator, torch.ones_like(targets)
        masks = [self.task.draw_mask(rng, (targets.shape[2], targets.shape[3])) for _ in targets]
        if masks[0] is not None:
            mask = self._convert_to_tensor(np.array(masks)[:, None])
        operator.refresh_buffers()
        y = operator.measure(targets, mask)
        if self.settings.noise:
            level = self.settings.noise * rng.uniform(0.6, 1.4, (len(y), 1, 1, 1))
            noise = self._convert_to_tensor(level * rng.standard_normal(y.shape))
            y = y + noise * operator.get_noise_gain(mask)
        return (network(y, guides, mask) - targets).square().mean((1, 2, 3))

    def train_network(
        self, network: ImageNetwork, config: TrainingConfig, identity: dict[str, Any]
    ) -> TrainingHistory:
        batch_size = PATCH_BATCH_SIZE if isinstance(network, PatchNetwork) else BATCH_SIZE

        # The loss is the mean log MSE. The floor removes the gradient of accurate crops.
        has_high_ratio = (
            not self.task.measures_pixels and self.task.measurements > self.task.block**2 / 3
        )
        mse_floor = 4e-6 if has_high_ratio and isinstance(network, WholeImageNetwork) else 3e-5

        def compute_loss(rng: np.random.Generator) -> Tensor:
            crops = self.crops.draw_batch(rng, batch_size, corrupt_guides=True)
            errors = self.compute_squared_errors(network, rng, *map(self._convert_to_tensor, crops))
            return (errors + mse_floor).log().mean()

        def compute_score() -> float:
            rng = np.random.default_rng(0)
            errors = self.compute_squared_errors(network, rng, *self.validation)
            return float(10 * (errors + 1e-10).log10().mean())

        objective = Objective(compute_loss, compute_score, lambda db: f"{-db:.2f} dB", identity)
        return train_module(network, objective, config)

    def train_lesita(
        self, network: PatchNetwork, config: TrainingConfig, identity: dict[str, Any], coupling: str
    ) -> TrainingHistory:
        """Train the coupled autoencoder, then the reconstruction network initialised from it."""
        operator = network.operator
        autoencoder = CoupledAutoencoder(torch.eye(operator.block**2), self.settings.layers)

        def compute_loss(targets: Tensor, guides: Tensor) -> Tensor:
            y = operator.measure(targets, targets)
            _, side, mean, scale = network.standardize_patches(y, guides)
            patches = split_blocks(targets, operator.block).flatten(0, 2)
            return autoencoder.compute_autoencoder_loss((patches - mean) / scale, side, coupling)

        objective = Objective(
            lambda rng: compute_loss(
                *map(self._convert_to_tensor, self.crops.draw_batch(rng, PATCH_BATCH_SIZE))
            ),
            lambda: float(compute_loss(*self.validation)),
            "loss {:.1f}".format,
            identity,
        )
        autoencoder_config = replace(
            config.create_stage(AUTOENCODER_FRACTION, "autoencoder"),
            title="Autoencoder",
            matrix_rate=2 * config.matrix_rate,
            min_round_gain=math.inf,
        )
        train_module(autoencoder, objective, autoencoder_config)
        assert isinstance(network.decoder, CoupledAutoencoder)
        network.decoder.initialize_from(autoencoder, operator.matrix, operator.decoder)
        return self.train_network(network, config.create_stage(1 - AUTOENCODER_FRACTION), identity)


def build_initial_matrix(settings: ImageModelSettings, moments: Tensor) -> Tensor:
    """Return the blocks' principal components or, for ±1, the highest-energy Walsh patterns."""
    if settings.sensing != "binary":
        return torch.linalg.eigh(moments)[1].flip(1).T[: settings.measurements].float().contiguous()
    from scipy.linalg import hadamard

    walsh_rows = torch.tensor(hadamard(1 << (settings.block - 1).bit_length()), dtype=moments.dtype)
    walsh_rows = walsh_rows[: settings.block, : settings.block]
    patterns = torch.kron(walsh_rows.contiguous(), walsh_rows.contiguous())
    energies = ((patterns @ moments) * patterns).sum(1)
    selected = energies.argsort(descending=True)[: settings.measurements]
    return patterns[selected].float() / settings.block

"""Train the shipped network on simulated operators.

python -m sparsefold.imaging.reconstruction.training.pretraining DATA OUT.sfold --device cuda
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor

from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.imaging.reconstruction.model import ReconstructionModel, ReconstructionSettings
from sparsefold.imaging.reconstruction.network import WIDTHS, GuidedNetwork
from sparsefold.imaging.reconstruction.training.augmentation import augment_tiles
from sparsefold.imaging.reconstruction.training.loss import compute_losses
from sparsefold.imaging.reconstruction.training.packing import pack_network
from sparsefold.imaging.reconstruction.training.simulated_operators import OperatorSimulator
from sparsefold.imaging.reconstruction.training.training_images import (
    CREDITS,
    draw_phantoms,
    read_training_tiles,
)
from sparsefold.imaging.reconstruction.unrolling import run_stages
from sparsefold.runtime.eager import seed_generator
from sparsefold.training.cuda_graph import capture_loss
from sparsefold.training.precision import has_fast_bfloat16
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

HELD_OUT_FRACTION = 0.06  # the last tiles of each kind
WEIGHT_DECAY = 0.03
BANK_SIZE = 400  # random patterns for each family of operators
RADON_COUNT = 8  # explicit Radon matrices
# The odds of each kind of tile under each family of operators.
MRI_ODDS = {"mri_pairs": 50, "mri": 27, "ct": 4, "nir": 6, "photographs": 3, "phantoms": 10}
CT_ODDS = {"ct": 62, "mri_pairs": 10, "mri": 4, "nir": 4, "photographs": 3, "phantoms": 17}
CAMERA_ODDS = {"nir": 56, "photographs": 18, "thermal": 4, "depth": 5, "mri_pairs": 6, "ct": 3}
CAMERA_ODDS |= {"phantoms": 8}
ODDS = {"mri": MRI_ODDS, "coils": MRI_ODDS, "tomography": CT_ODDS, "radon": CT_ODDS}
ODDS |= {"inpainting": CAMERA_ODDS | {"depth": 35}}


class BatchSpec(NamedTuple):
    size: int  # pixels a side
    stage_count: int
    counts: dict[str, int]  # images for each family of operators
    frequency: float  # among the steps


CROP_COUNTS = {"mri": 8, "coils": 3, "radon": 4, "blur": 3, "walsh": 4, "inpainting": 3}
CROP_COUNTS |= {"denoising": 3}
BATCH_SPECS = (
    BatchSpec(128, 8, CROP_COUNTS, 0.42),
    BatchSpec(256, 8, {"mri": 6, "tomography": 1, "walsh": 1, "denoising": 1}, 0.2),
    BatchSpec(256, 8, {"mri": 4, "coils": 1, "tomography": 1, "blur": 1, "inpainting": 1}, 0.12),
    BatchSpec(128, 12, {"mri": 7, "radon": 7, "random": 3, "blur": 1, "inpainting": 2}, 0.14),
    BatchSpec(128, 5, CROP_COUNTS | {"random": 2}, 0.07),
    BatchSpec(32, 10, {"mri": 8, "random": 10, "walsh": 10, "blur": 6, "denoising": 6}, 0.05),
)
# A CPU step must be about a hundred times cheaper.
CPU_BATCH_SPECS = (
    BatchSpec(64, 6, {"mri": 3, "radon": 2, "walsh": 1, "denoising": 1}, 0.4),
    BatchSpec(64, 6, {"mri": 2, "coils": 1, "blur": 2, "inpainting": 1, "walsh": 1}, 0.35),
    BatchSpec(128, 8, {"mri": 2, "tomography": 1}, 0.12),
    BatchSpec(32, 9, {"mri": 4, "random": 4, "walsh": 2, "denoising": 3, "inpainting": 3}, 0.13),
)


class TileSampler:
    """Draws tiles with the odds of each image's family of operators."""

    def __init__(self, tiles: dict[str, Array], device: str) -> None:
        self.tiles = torch.tensor(np.concatenate(list(tiles.values())), device=device)
        self.kinds = [(kind, len(group)) for kind, group in tiles.items()]

    def bind(self, counts: dict[str, int]) -> Callable[[], Tensor]:
        """Return a function that draws a batch (N, 4, H, H) in [0, 1]."""
        families = [family for family, count in counts.items() for _ in range(count)]
        weights = [
            [
                ODDS.get(family, CAMERA_ODDS).get(kind, 0) / count
                for kind, count in self.kinds
                for _ in range(count)
            ]
            for family in families
        ]
        cumulative = torch.tensor(weights, device=self.tiles.device).cumsum(1)

        def draw() -> Tensor:
            thresholds = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
            indices = torch.searchsorted(cumulative, thresholds)[:, 0]
            return self.tiles[indices.clip(max=len(self.tiles) - 1)] / 255

        return draw


def split_tiles(tiles: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the training tiles and the held-out ones."""
    counts = {kind: max(round(HELD_OUT_FRACTION * len(group)), 1) for kind, group in tiles.items()}
    training = {kind: tiles[kind][:-count] for kind, count in counts.items()}
    return training, {kind: tiles[kind][-count:] for kind, count in counts.items()}


def build_objective(
    network: GuidedNetwork,
    tiles: dict[str, Array],
    device: str,
    specs: tuple[BatchSpec, ...] = BATCH_SPECS,
) -> Objective:
    """Return the objective on `tiles`. On a GPU, each kind of batch is one CUDA graph."""
    training, held_out = (TileSampler(part, device) for part in split_tiles(tiles))
    radon_sizes = {spec.size for spec in specs if "radon" in spec.counts}
    simulators = {
        size: OperatorSimulator(size, BANK_SIZE, RADON_COUNT * (size in radon_sizes), device)
        for size in {spec.size for spec in specs}
    }
    device_type = torch.device(device).type
    use_bfloat16 = has_fast_bfloat16(torch.device(device))

    def run_batch(spec: BatchSpec, draw_tiles: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            crops = augment_tiles(draw_tiles(), draw_tiles(), spec.size)
            truth, step = simulators[spec.size].simulate(crops.target, spec.counts)
            probe = torch.randn_like(crops.target).sign().to(truth.dtype)
        with torch.autocast(device_type, torch.bfloat16, enabled=use_bfloat16):
            result = run_stages(
                network, step, crops.guide, probe, spec.stage_count, step.stack_starts(truth)
            )
        return compute_losses(result, truth, crops.weights)

    def bind_loss(spec: BatchSpec) -> Callable[[], Tensor]:
        run = partial(run_batch, spec, training.bind(spec.counts))
        return (
            capture_loss(network, lambda: run()[0]) if device_type == "cuda" else lambda: run()[0]
        )

    losses, frequencies = list(map(bind_loss, specs)), [spec.frequency for spec in specs]

    def compute_loss(rng: np.random.Generator) -> Tensor:
        torch.manual_seed(rng.integers(2**62))
        return losses[rng.choice(len(losses), p=frequencies)]()

    def compute_score() -> float:
        torch.manual_seed(2**62)  # a seed that no step has
        errors = [run_batch(spec, held_out.bind(spec.counts))[1] for spec in 2 * specs[:4]]
        return float(torch.cat(errors).mean())

    return Objective(compute_loss, compute_score, "{:.2f} dB".format)


def main(
    data_directory: Annotated[Path, typer.Argument(help="See docs/models.md for its layout.")],
    output: Path,
    minutes: float = 20,
    learning_rate: float = 0.006,
    start: Annotated[Path | None, typer.Option(help="A model to continue from.")] = None,
    seed: int = 0,
    device: str = "cpu",
) -> None:
    """Train the guided network, and write it to `output`. A new one has the widths for a GPU."""
    torch.backends.cudnn.benchmark = True
    start_model = start and ReconstructionModel(ModelFile.read(start))
    settings = (
        start_model.settings if start_model else ReconstructionSettings(list(WIDTHS), CREDITS)
    )
    with seed_generator(seed):
        network = start_model.network() if start_model else GuidedNetwork()
    network = network.to(device).to(memory_format=torch.channels_last)
    tiles = read_training_tiles(data_directory) | {"phantoms": draw_phantoms()}
    checkpoint = output.with_suffix(".checkpoint")
    config = TrainingConfig(
        minutes=minutes,
        learning_rate=learning_rate / 4,
        matrix_rate=learning_rate,
        weight_decay=WEIGHT_DECAY,
        seed=seed,
        device=device,
        checkpoint=checkpoint,
    )
    specs = CPU_BATCH_SPECS if device == "cpu" else BATCH_SPECS
    history = train_module(network, build_objective(network, tiles, device, specs), config)
    step_count = settings.steps + history.steps
    settings = replace(settings, steps=step_count, validation_db=round(history.best, 2))
    pack_network(network, settings).save(output)
    checkpoint.unlink(missing_ok=True)
    print(f"Wrote {output}: {history.best:.2f} dB on held-out tiles after {history.steps} steps.")


if __name__ == "__main__":
    typer.run(main)

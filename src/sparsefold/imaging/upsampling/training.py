"""Train a shipped upsampler: `python -m sparsefold.imaging.upsampling.training DATA KIND OUT`."""

from bisect import bisect
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor
from torch.nn import functional

from sparsefold.common.validation import require_choice
from sparsefold.files.checkpoints import remove_checkpoints
from sparsefold.files.model_file import ModelFile
from sparsefold.imaging.upsampling.estimator import DegradationEstimate
from sparsefold.imaging.upsampling.examples import ExampleSampler, UpsamplingBatch
from sparsefold.imaging.upsampling.kernels import INVERSE_TEMPERATURE, NOISE_FLOOR
from sparsefold.imaging.upsampling.network import Upsampler, export_model
from sparsefold.imaging.upsampling.sampling import build_operators
from sparsefold.imaging.upsampling.scenes import CREDIT, read_scenes
from sparsefold.runtime.eager import seed_generator, set_weights
from sparsefold.training.trainer import Objective, TrainingConfig, train_module


class Curriculum(NamedTuple):
    """Each model also trains on the other's sources, to limit the cost of selecting it wrongly."""

    source_weights: dict[str, float]  # sampling weight of each source of scenes
    factors: dict[float, float]  # sampling weight of each factor
    synthetic_scenes: int
    l1_weight: float  # of the L1 loss, which keeps uncertain edges sharp
    common_tasks: tuple[tuple[str, float], ...]  # (source, factor); also used for validation


CURRICULA = {
    "depth": Curriculum(
        {"synthetic": 50, "depth": 44, "nir": 2, "thermal": 3, "satellite": 1},
        {1.5: 2, 2: 7, 2.6: 2, 3: 3, 4: 36, 5.3: 3, 6: 3, 8: 21, 10.4: 3, 12: 3, 16: 17},
        1200,
        0.4,
        tuple(product(("depth", "synthetic"), (4, 8, 16))),
    ),
    "radiance": Curriculum(
        {
            "nir": 36,
            "nir jpeg": 18,
            "thermal": 26,
            "satellite rescaled": 10,
            "synthetic": 6,
            "depth": 4,
        },
        {1.5: 3, 2: 25, 2.6: 3, 3: 6, 4: 41, 5.3: 3, 6: 4, 8: 7, 9: 3, 12.4: 2, 16: 3},
        400,
        0.0,
        (("nir", 4), ("nir jpeg", 4), ("thermal", 4), ("satellite", 2)),
    ),
}


class DeviceBudget(NamedTuple):
    """The batch sizes and the learning rate for one type of device."""

    batch_pixels: int
    sides: tuple[int, int, int, int]  # of a crop, for factors below 3, 7 and 10, and above
    validation_batch_size: int
    synthetic_fraction: float
    learning_rate: float

    def get_crop_side(self, factor: float) -> int:
        return self.sides[bisect((3, 7, 10), factor)]


GPU_BUDGET = DeviceBudget(900_000, (160, 224, 288, 384), 32, 1.0, 0.007)
CPU_BUDGET = DeviceBudget(56_000, (80, 96, 128, 160), 12, 0.5, 0.004)
# The estimator is pretrained for this fraction of the time. That is cheap, and a restorer that
# starts on poor estimates learns to ignore them.
PRETRAINING_FRACTION = 0.1
COMMON_TASK_FRACTION = 0.4  # of the batches are common tasks, with no degradation but the blur
HOLE_WEIGHT = 0.2  # of an error at a missing pixel
ERROR_FLOOR = 0.002  # half a grey level, as a fraction of a scene's range


def train_upsampler(
    data: Path,
    kind: str,
    output: Path,
    minutes: float = 10,
    start: Path | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> None:
    """Train the model for `kind`, depth or radiance, on the training directories under `data`."""
    require_choice(kind, CURRICULA, "kind")
    curriculum, budget = CURRICULA[kind], CPU_BUDGET if device == "cpu" else GPU_BUDGET
    scenes, validation_scenes = read_scenes(
        data, round(curriculum.synthetic_scenes * budget.synthetic_fraction)
    )
    sampler = ExampleSampler(scenes, device)
    validation_sampler = ExampleSampler(validation_scenes, device)
    with seed_generator(seed):
        network = Upsampler(kind)
    if start:
        set_weights(network, ModelFile.read(start).weights)
    network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    factors, factor_weights = list(curriculum.factors), np.array([*curriculum.factors.values()])

    def draw_batch(rng: np.random.Generator, size_multiplier: int = 1) -> UpsamplingBatch:
        source_weights = curriculum.source_weights
        factor = float(rng.choice(factors, p=factor_weights / factor_weights.sum()))
        if is_common := rng.random() < COMMON_TASK_FRACTION:
            source, factor = curriculum.common_tasks[rng.integers(len(curriculum.common_tasks))]
            source_weights = {source: 1}
        side = budget.get_crop_side(factor)
        count = size_multiplier * budget.batch_pixels // side**2
        return sampler.draw_batch(rng, source_weights, count, side, factor, augment=not is_common)

    def compute_pretraining_loss(examples: UpsamplingBatch) -> Tensor:
        return compute_estimation_loss(network.estimator(*examples.inputs), examples).mean()

    def compute_joint_loss(rng: np.random.Generator) -> Tensor:
        rmse, mae, estimation = compute_errors(network, draw_batch(rng))
        return (rmse + curriculum.l1_weight * mae + 0.1 * estimation).mean()

    rng = np.random.default_rng(0)
    batch_size = budget.validation_batch_size
    validation_batches = [
        validation_sampler.draw_batch(
            rng, {source: 1}, batch_size, budget.get_crop_side(factor), factor, augment
        )
        for augment in (False, True)
        for source, factor in curriculum.common_tasks
    ]
    pretraining_objective = Objective(
        lambda rng: compute_pretraining_loss(draw_batch(rng, size_multiplier=3)),
        lambda: fmean(float(compute_pretraining_loss(batch)) for batch in validation_batches),
        "{:.3f}".format,
    )
    joint_objective = Objective(
        compute_joint_loss,
        lambda: fmean(
            float(compute_errors(network, batch)[0].mean()) for batch in validation_batches
        ),
        "{:.3f}".format,
        {"kind": kind},
    )
    checkpoint = output.with_suffix(".checkpoint")
    rate = budget.learning_rate / 2 if start else budget.learning_rate
    config = TrainingConfig(None, minutes, rate / 4, rate, weight_decay=0.03, seed=seed)
    config = replace(config, device=device, checkpoint=checkpoint)
    if not start:
        train_module(
            network.estimator,
            pretraining_objective,
            config.create_stage(PRETRAINING_FRACTION, "estimator"),
        )
        config = config.create_stage(1 - PRETRAINING_FRACTION)
    history = train_module(network, joint_objective, config)
    exported = network.to("cpu", memory_format=torch.contiguous_format)
    export_model(exported, {"kind": kind, "description": CREDIT}).save(output)
    remove_checkpoints(checkpoint)
    print(
        f"Wrote {output}: {history.best:.3f} of interpolation's error, in {history.steps:,} steps."
    )


def compute_errors(network: Upsampler, examples: UpsamplingBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return each example's RMSE and MAE relative to interpolation's, and the estimator's loss."""
    estimate = network.estimator(*examples.inputs)
    logits = INVERSE_TEMPERATURE * (estimate.blur_logits + examples.logit_bias)
    image = network.restorer(*examples.inputs, estimate._replace(blur_logits=logits))
    with torch.no_grad():
        operators = build_operators(examples.axes, examples.blur)
        weights = HOLE_WEIGHT + (1 - HOLE_WEIGHT) * operators.interpolate(examples.valid_mask) ** 4
        filled = torch.where(
            examples.valid_mask > 0, examples.small, operators.downsample(examples.truth)
        )
        baseline_error = operators.upsample(filled) - examples.truth

    def compute_rmse(error: Tensor, floor: float) -> Tensor:
        return ((weights * error.square()).mean((1, 2, 3)) + floor**2).sqrt()

    def compute_mae(error: Tensor, floor: float) -> Tensor:
        return (weights * error.abs()).mean((1, 2, 3)) + floor

    rmse, mae = (
        metric(image - examples.truth, ERROR_FLOOR / 8) / metric(baseline_error, ERROR_FLOOR)
        for metric in (compute_rmse, compute_mae)
    )
    return rmse, mae, compute_estimation_loss(estimate, examples)


def compute_estimation_loss(estimate: DegradationEstimate, examples: UpsamplingBatch) -> Tensor:
    log_noise = (examples.noise / estimate.contrast + NOISE_FLOOR).log()
    kind_loss = functional.binary_cross_entropy_with_logits(
        estimate.depth_logit, examples.is_depth, reduction="none"
    )
    blur_loss = functional.cross_entropy(estimate.blur_logits, examples.blur, reduction="none")
    return blur_loss + (kind_loss + (estimate.log_noise - log_noise).abs() / 2)[:, 0]


if __name__ == "__main__":
    typer.run(train_upsampler)

"""Fine-tune the guided network for one operator."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefold.common.validation import require, require_size
from sparsefold.files.model_file import compute_fingerprint
from sparsefold.imaging.reconstruction.imaging_operator import ImagingOperator, resolve_image_shape
from sparsefold.imaging.reconstruction.model import ReconstructionModel
from sparsefold.imaging.reconstruction.module import reconstruct_planes
from sparsefold.imaging.reconstruction.training.instrument_examples import (
    CropSimulator,
    MeasuredCrop,
    convert_pairs,
    split_pairs,
)
from sparsefold.imaging.reconstruction.training.loss import compute_losses
from sparsefold.imaging.reconstruction.training.packing import pack_network
from sparsefold.imaging.reconstruction.unrolling import compute_rms
from sparsefold.operators.base import LinearOperator, convert_to_operator
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

DEFAULT_LEARNING_RATE = 5e-4  # of the kernels; that of the biases is a quarter, as in pretraining
MAX_TRAINING_VALUES = 512**2  # of one image; backpropagation holds all stages in memory
BATCH_VALUES = 128**2  # a batch has as many crops as fit, and at least one
MAX_BATCH_SIZE = 4  # crops
VALIDATION_VALUES = 4 * 256**2  # bounds the validation time
MAX_VALIDATION_CROPS = 16  # for each domain of x
VALIDATION_COUNT = 4  # in a run; each takes as long as a few steps


def fine_tune_network(
    pairs: Iterable[tuple[Any, Any]],
    config: TrainingConfig,
    *,
    operator: Any,
    shape: Any,
    noise: float | None,
    start: ReconstructionModel,
    learning_rate: float | None,
    description: str,
) -> ReconstructionModel:
    """Return a model whose error on held-out images is at most that of `start`. See `train`."""
    start_time = time.monotonic()
    require(noise is None or 0 <= noise < math.inf, f"noise must be finite and >= 0, got {noise}")
    peak_rate = DEFAULT_LEARNING_RATE if learning_rate is None else learning_rate
    config = replace(config, learning_rate=peak_rate)  # validates it
    config = replace(
        config,
        learning_rate=peak_rate / 4,
        matrix_rate=peak_rate,
        validation_count=VALIDATION_COUNT,
    )
    operator = convert_to_operator(operator, "operator")
    shape, n = resolve_image_shape(operator, shape), operator.shape[1]
    require_size(n, MAX_TRAINING_VALUES, "operator", "columns")
    real_layout = ImagingOperator(operator, shape, is_real=True)
    images = convert_pairs(pairs, real_layout)
    training, held_out = (
        CropSimulator(operator, part, noise)
        for part in split_pairs(images, real_layout.plane_shape)
    )
    # For a real image under a complex operator, `reconstruct` may take x to be real or complex.
    has_complex_target = any(np.iscomplexobj(pair.target) for pair in images)
    layouts = [] if has_complex_target else [real_layout]
    if has_complex_target or operator.dtype.kind == "c":
        layouts.append(ImagingOperator(operator, shape, is_real=False))
    network = start.network().to(config.device)
    batch_size = min(max(BATCH_VALUES // n, 1), MAX_BATCH_SIZE)
    held_out_values = sum(pair.target.size for pair in held_out.pairs)
    crop_count = min(min(held_out_values, VALIDATION_VALUES) // n, MAX_VALIDATION_CROPS)
    validation_batches = [
        (layout, [held_out.draw_validation_crop(index, layout) for index in indices])
        for layout in layouts
        for indices in batched(range(crop_count), batch_size, strict=False)
    ]

    def run_batch(layout: ImagingOperator, crops: Sequence[MeasuredCrop]) -> tuple[Tensor, Tensor]:
        y, target, guide, weights = (
            torch.tensor(np.stack(arrays), device=config.device)
            for arrays in zip(*crops, strict=True)
        )
        result, units = reconstruct_planes(network, layout, y, guide.flatten(0, 1))
        truth = layout.to_planes((layout.to_rows(target) - units.offset) / units.scale)
        # The loss expects an RMS of 1, but the units come from y, which holds only a part of x.
        rms = compute_rms(truth.abs()).clip(min=1)
        result = result._replace(x=result.x / rms, log_variance=result.log_variance - 2 * rms.log())
        return compute_losses(result, truth / rms, weights.flatten(0, 1))

    def compute_loss(rng: np.random.Generator) -> Tensor:
        layout = layouts[rng.integers(len(layouts))]
        crops = [training.draw_training_crop(rng, layout) for _ in range(batch_size)]
        return run_batch(layout, crops)[0]

    def compute_score() -> float:
        return float(torch.cat([run_batch(*batch)[1] for batch in validation_batches]).mean())

    if config.minutes is not None:  # the trainer does not count its first and last validation
        batch_start_time = time.monotonic()
        with torch.no_grad():
            run_batch(*validation_batches[0])
        validation_seconds = len(validation_batches) * (time.monotonic() - batch_start_time)
        seconds = time.monotonic() - start_time + 2 * validation_seconds
        config = config.reserve_overhead(seconds, network)
    identity = {
        "operator": _describe_operator(operator),
        "shape": shape,
        "noise": noise,
        "images": compute_fingerprint(*(pair.target for pair in images)),
        "guides": compute_fingerprint(*(pair.guide for pair in images)),
        "start": compute_fingerprint(*start.file.weights.values()),
    }
    objective = Objective(compute_loss, compute_score, "{:.2f} dB".format, identity)
    history = train_module(network, objective, config)
    settings = replace(
        start.settings,
        description=description,
        steps=start.settings.steps + history.steps,
        validation_db=round(history.best, 2),
    )
    return pack_network(network, settings)


def _describe_operator(operator: LinearOperator) -> str:
    """Identify `operator` by uᵀA v for seeded u and v, rounded because products are inexact."""
    left, right = map(np.random.default_rng(0).standard_normal, operator.shape)
    return f"{operator} {left @ (operator @ right):.4g}"

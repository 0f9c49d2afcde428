"""Train an unrolled solver to recover known sparse codes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefold.common.validation import Array
from sparsefold.core.loop import UnrolledNetwork
from sparsefold.core.products import EPSILON, sum_rows
from sparsefold.training.checkpoint import TrainingHistory
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

type ArrayBatch = Sequence[Array]  # y, x and side
type Estimator = Callable[[Tensor, Any], Tensor]  # maps y and side to x
type BatchSampler = Callable[[np.random.Generator, int], ArrayBatch]  # takes the batch size

VALIDATION_SEED = (2**31, 0, 1)  # differs from the seed of every training step
FLOAT32_FLOOR = 1e-13  # squared relative error of float32 rounding


def convert_to_tensors(batch: ArrayBatch, device: str = "cpu") -> list[Tensor]:
    return [torch.as_tensor(array, device=device) for array in batch]


def compute_relative_errors(estimate: Tensor, truth: Tensor) -> Tensor:
    """Return ‖x̂ − x‖² / ‖x‖² for each signal, (N, 1)."""
    return sum_rows((estimate - truth).square()) / (sum_rows(truth.square()) + EPSILON)


def build_objective(
    estimate: Estimator,
    training: BatchSampler,
    validation: BatchSampler,
    device: str,
    *,
    batch: int = 64,
    power: float = 0.5,
) -> Objective:
    """Build an objective: the power mean of the signals' squared relative errors, in dB.

    On a log scale the gradient keeps its magnitude as the error falls. A `power` near 1 emphasises
    the worst signals. One near 0 weights all signals equally, which suits mixed noise levels.
    """

    omit_side = isinstance(estimate, UnrolledNetwork) and estimate.input_spec.requires_side is False

    def compute_error_db(examples: ArrayBatch) -> Tensor:
        y, x, side = convert_to_tensors(examples, device)
        x_estimate = estimate(y, None if omit_side else side)
        errors = compute_relative_errors(x_estimate, x) + FLOAT32_FLOOR
        return (errors**power).mean().log10() * (10 / power)

    validation_batch = validation(np.random.default_rng(VALIDATION_SEED), 4 * batch)
    return Objective(
        lambda rng: compute_error_db(training(rng, batch)),
        lambda: float(compute_error_db(validation_batch)),
    )


def train_in_stages(
    model: nn.Module, objective: Objective, config: TrainingConfig
) -> TrainingHistory:
    """Train the scalars (thresholds and step sizes) alone, then the scalars and the matrices.

    The first stage is cheap, and yields most of the improvement.
    """
    if not any(p.ndim > 1 and p.requires_grad for p in model.parameters()):
        return train_module(model, objective, config)
    scalar_history = train_module(
        model, objective, replace(config.create_stage(0.5, "scalars"), matrix_rate=0.0)
    )
    full_history = train_module(
        model, objective, replace(config.create_stage(0.5), learning_rate=config.learning_rate / 3)
    )
    return TrainingHistory(
        scalar_history.untrained,
        full_history.best,
        scalar_history.steps + full_history.steps,
        scalar_history.seconds + full_history.seconds,
    )

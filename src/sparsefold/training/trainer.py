"""The training loop: seeded, validated and resumable. It keeps the best validated weights."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefold.common.progress import open_progress_bar
from sparsefold.common.validation import require
from sparsefold.core.products import PositiveParameter
from sparsefold.files.atomic import PathLike
from sparsefold.files.checkpoints import Stage, get_stage_path
from sparsefold.runtime.eager import copy_weights, require_device, set_weights
from sparsefold.training.checkpoint import TrainingHistory, TrainingState
from sparsefold.training.muon import Muon
from sparsefold.training.precision import has_fast_bfloat16

WARMUP_FRACTION = 0.02  # of the run, in which the learning rate rises from 0
DECAY_FRACTION = 0.7  # the last fraction of the run, in which the learning rate falls to 0
CHECKPOINT_INTERVAL_SECONDS = 60  # bounds the work that an interruption loses
FINISHING_SECONDS = 5  # reserved from `minutes` for the last validation, tracing and saving
FINISHING_SECONDS_PER_BYTE = 1e-7  # reserved in addition, per byte of weights


@dataclass(frozen=True)
class TrainingConfig:
    """The budget and optimiser settings of a run.

    The run ends after `steps` or `minutes`, whichever comes first. Only a run bounded by `steps`
    alone is exactly reproducible from `seed`.
    """

    steps: int | None = None
    minutes: float | None = None
    learning_rate: float = 0.02  # of Adam, for scalars and vectors
    matrix_rate: float = 0.005  # learning rate for matrices and kernels; 0 freezes them
    muon: bool = True  # Muon instead of Adam for matrices, which suits a random initialisation
    weight_decay: float = 0.0  # under Muon
    grace_fraction: float = 0.0  # initial fraction of `minutes` that does not advance the schedule
    min_round_gain: float = math.inf  # rounds of `steps` repeat while the score gains more
    validation_count: int = 8  # per round
    seed: int = 0
    device: str = "cpu"
    checkpoint: PathLike | None = None
    progress: bool | None = None
    title: str = "Training"

    def __post_init__(self) -> None:
        steps, minutes = self.steps, self.minutes
        require((steps, minutes) != (None, None), "steps and minutes are both None; pass either")
        require(steps is None or steps >= 0, f"steps must be >= 0, got {steps}")
        require(
            minutes is None or 0 < minutes < math.inf,
            f"minutes must be positive and finite, got {minutes}",
        )
        require(
            0 < self.learning_rate < math.inf,
            f"learning_rate must be positive and finite, got {self.learning_rate}",
        )
        require(self.seed >= 0, f"seed must be >= 0, got {self.seed}")
        require_device(self.device)

    def create_stage(self, fraction: float, stage: Stage = "") -> TrainingConfig:
        """Allot `fraction` of the budget to a stage. A named `stage` has its own checkpoint."""
        return replace(
            self,
            steps=self.steps and round(self.steps * fraction),
            minutes=self.minutes and self.minutes * fraction,
            checkpoint=get_stage_path(self.checkpoint, stage) if self.checkpoint else None,
        )

    def reserve_overhead(self, seconds: float, model: nn.Module) -> TrainingConfig:
        """Subtract `seconds` and the time to finish `model` from `minutes`, but keep a quarter."""
        if self.minutes is None:
            return self
        weight_bytes = sum(weight.nbytes for weight in model.state_dict().values())
        seconds += FINISHING_SECONDS + FINISHING_SECONDS_PER_BYTE * weight_bytes
        return replace(self, minutes=max(self.minutes - seconds / 60, self.minutes / 4))

    def compute_progress(self, history: TrainingHistory) -> float:
        """Return the completed fraction of the current round, from 0 to 1."""
        step_progress = 0.0
        if self.steps is not None:
            round_steps = history.steps - len(history.rounds) * self.steps
            step_progress = (round_steps + 0.5) / (self.steps + 0.5)
        time_progress = 0.0 if self.minutes is None else history.seconds / (60 * self.minutes)
        time_progress = (time_progress - self.grace_fraction) / (1 - self.grace_fraction)
        return min(max(step_progress, time_progress), 1.0)


@dataclass(frozen=True)
class Objective:
    """What a run minimises and how it is validated.

    `loss` draws a batch from the given generator. `score` returns the validation error, and
    `describe` formats it. A checkpoint resumes only with the same `identity` values.
    """

    loss: Callable[[np.random.Generator], Tensor]
    score: Callable[[], float]
    describe: Callable[[float], str] = "{:.1f} dB".format
    identity: dict[str, Any] = field(default_factory=dict)


def train_module(model: nn.Module, objective: Objective, config: TrainingConfig) -> TrainingHistory:
    """Train `model` in place, and leave it with the weights that validated best."""
    model.to(config.device)
    untrained_score = _compute_validation_score(model, objective)
    identity = objective.identity | {"seed": config.seed}
    history = TrainingHistory(untrained_score, untrained_score)
    state = TrainingState(
        model, _create_optimizers(model, config), identity, history, copy_weights(model)
    )
    checkpoint = Path(config.checkpoint) if config.checkpoint else None
    if checkpoint and checkpoint.exists():
        state.resume(checkpoint)
        history = state.history

    start_time, last_save_seconds = time.monotonic() - history.seconds, history.seconds
    was_finite = True
    with open_progress_bar(config.title, config.progress) as update_progress_bar:
        while (previous_progress := config.compute_progress(history)) < 1:
            # Seeding by step makes a resumed run draw the same batches as an uninterrupted one.
            rng = np.random.default_rng([config.seed, history.steps])
            is_finite = _take_step(state, objective, rng, previous_progress)
            # Restore the best weights after two consecutive non-finite gradients.
            if not is_finite and not was_finite:
                set_weights(model, state.best_weights)
            was_finite = is_finite
            history.steps += 1
            history.seconds = time.monotonic() - start_time
            current_progress = config.compute_progress(history)
            count = config.validation_count
            is_validation_due = int(current_progress * count) > int(previous_progress * count)
            score = _compute_validation_score(model, objective) if is_validation_due else math.inf
            if score < history.best:
                history.best, state.best_weights = score, copy_weights(model)
            round_gain = [history.untrained, *history.rounds][-1] - history.best
            if current_progress == 1 and round_gain > config.min_round_gain:
                history.rounds.append(history.best)
            is_save_due = history.seconds > last_save_seconds + CHECKPOINT_INTERVAL_SECONDS
            if checkpoint and (is_validation_due or is_save_due):
                state.save(checkpoint)
                last_save_seconds = history.seconds
            best, baseline = objective.describe(history.best), objective.describe(history.untrained)
            update_progress_bar(current_progress, f"best {best}, untrained {baseline}")
    set_weights(model, state.best_weights)
    model.eval()
    return history


def _take_step(
    state: TrainingState, objective: Objective, rng: np.random.Generator, progress: float
) -> bool:
    """Update the weights if the gradient is finite, and return whether it was."""
    state.model.train().zero_grad()
    parameters = [
        parameter
        for optimizer in state.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    ]
    device = parameters[0].device
    with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
        loss = objective.loss(rng)
    loss.backward(inputs=parameters)
    if not nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
        return False
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            schedule = min(progress / WARMUP_FRACTION, 1, (1 - progress) / DECAY_FRACTION)
            group["lr"] = optimizer.defaults["lr"] * schedule
        optimizer.step()
    for module in state.model.modules():
        if isinstance(module, PositiveParameter):
            module.project()
    return True


def _compute_validation_score(model: nn.Module, objective: Objective) -> float:
    """Return the validation error, or infinity if it is not finite."""
    model.eval()
    with torch.no_grad():
        score = objective.score()
    return score if math.isfinite(score) else math.inf


def _create_optimizers(model: nn.Module, config: TrainingConfig) -> list[Optimizer]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    scalars = [parameter for parameter in trainable if parameter.ndim < 2]
    matrices = [parameter for parameter in trainable if parameter.ndim >= 2]
    adam = partial(torch.optim.Adam, betas=(0.9, 0.98), fused=True)
    optimizers: list[Optimizer] = [adam(scalars, config.learning_rate)] if scalars else []
    if matrices and config.matrix_rate:
        muon = partial(Muon, weight_decay=config.weight_decay)
        optimizers.append((muon if config.muon else adam)(matrices, config.matrix_rate))
    return optimizers

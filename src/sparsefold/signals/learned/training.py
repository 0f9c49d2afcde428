"""Train the unrolled network, or LeSITA's coupled autoencoder, on examples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefold.common.metrics import convert_to_decibels
from sparsefold.common.parallel import raise_if_cancelled, run_in_threads
from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import Array
from sparsefold.core.coupled import AUTOENCODER_FRACTION, CoupledAutoencoder
from sparsefold.files.model_file import compute_fingerprint
from sparsefold.runtime.eager import copy_weights, seed_generator, use_torch_defaults
from sparsefold.signals.learned import network
from sparsefold.signals.learned.arrays import Weights
from sparsefold.signals.learned.decoder import Expert
from sparsefold.signals.learned.examples import Examples, StandardBatch
from sparsefold.signals.learned.modules import LesitaExpert, WindowNetwork
from sparsefold.training.codes import convert_to_tensors
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

TRAINING_FLOPS = 1.25e12  # the default budget: about 45 s on one core with AVX2
MAX_STEPS = 2400  # upper bound on the default step count
MIN_STEPS = 200  # lower bound on the step count that `MAX_EPOCHS` gives
MAX_EPOCHS = 60  # each shifted window counts as an example
MAX_VALIDATION_EXAMPLES = 2000  # bounds the validation time
WEIGHT_DECAY = 0.1  # against overfitting, when the examples yield no shifted windows
LEARNING_RATE_FACTOR = 0.75  # multiplies `learning_rate`, whose default suits the named methods
DEADLINE_GRACE_FRACTION = 0.15  # so that slow first steps do not change the schedule
LESITA_BATCH_SIZE = 128  # examples per step

type Split = tuple[Examples, Examples]


@use_torch_defaults()
def train_networks(
    jobs: Mapping[str, tuple[Split, Weights]], layers: int | None, **options: Any
) -> dict[str, dict[str, Array]]:
    """Train the "blind" and "sided" networks in parallel, each from its linear decoder."""
    trained_weights = {}

    def train_expert(name: str) -> None:
        (training, held_out), linear_weights = jobs[name]
        architecture = network.select_architecture(training, layers)
        weights = network.initialize_weights(
            architecture, training, linear_weights, jobs["blind"][1], options["seed"]
        )
        module, window_count = WindowNetwork(*weights), len(training.rows) * training.shift_count
        epoch_steps = max(MAX_EPOCHS * window_count / architecture.batch, MIN_STEPS)
        steps = round(
            min(epoch_steps, TRAINING_FLOPS / _estimate_step_flops(module, architecture), MAX_STEPS)
        )
        config = _create_config(steps, **options).create_stage(1, "side" if name == "sided" else "")
        config = replace(config, weight_decay=WEIGHT_DECAY if training.shift_count == 1 else 0.0)
        config = config if name == list(jobs)[-1] else replace(config, progress=False)
        torch.set_num_threads(1)  # per thread; more threads slow down products this small
        train_module(
            module,
            _build_decoder_objective(module, training, held_out, architecture.batch, config),
            config,
        )
        trained_weights[name] = _copy_weight_arrays(module)

    jobs_per_thread = math.ceil(len(jobs) / get_thread_count())
    options |= {
        key: options[key] and options[key] / jobs_per_thread for key in ("minutes", "deadline")
    }
    run_in_threads(train_expert, list(jobs), inline=False)
    return trained_weights


@use_torch_defaults()
def train_lesita(
    split: Split, blind_weights: Weights, layers: int, **options: Any
) -> tuple[Expert, dict[str, Array]]:
    """Train the coupled autoencoder, then the reconstruction network initialised from it."""
    (training, held_out), right = split, torch.tensor(split[0].standardizer.right)
    with seed_generator(options["seed"]):
        module = LesitaExpert(right, training.standardizer.to_side.shape[1], layers)
        autoencoder = CoupledAutoencoder(
            torch.eye(right.shape[1]), layers, training.standardizer.to_side.shape[1]
        )
    step_flops = 6 * LESITA_BATCH_SIZE * layers * sum(p.numel() for p in module.parameters())
    config = _create_config(
        int(np.clip(1.4 * TRAINING_FLOPS / step_flops, MIN_STEPS, MAX_STEPS)), **options
    )
    config = replace(
        config, learning_rate=config.learning_rate / 2, matrix_rate=config.matrix_rate / 2
    )

    def compute_loss(batch: StandardBatch) -> Tensor:
        _, side, x = convert_to_tensors(batch, config.device)
        return autoencoder.compute_autoencoder_loss(x, side, "a")

    objective = Objective(
        lambda rng: compute_loss(training.draw(rng, LESITA_BATCH_SIZE)),
        lambda: float(compute_loss(held_out.get_batch(MAX_VALIDATION_EXAMPLES))),
        "loss {:.1f}".format,
        _compute_identity(training),
    )
    train_module(
        autoencoder,
        objective,
        replace(config.create_stage(AUTOENCODER_FRACTION, "autoencoder"), title="Autoencoder"),
    )
    module.coupled.initialize_from(autoencoder.cpu(), right, torch.tensor(blind_weights["gain"]))
    config = config.create_stage(1 - AUTOENCODER_FRACTION)
    train_module(
        module,
        _build_decoder_objective(module, training, held_out, LESITA_BATCH_SIZE, config),
        config,
    )

    @torch.no_grad()
    def run_expert(z: Array, side: Array) -> tuple[Array, Array]:
        x, misfit = module(torch.tensor(z), torch.tensor(side))
        return x.numpy(), misfit.numpy()

    return run_expert, _copy_weight_arrays(module.cpu())


def _copy_weight_arrays(module: nn.Module) -> dict[str, Array]:
    return {name: weight.numpy(force=True) for name, weight in copy_weights(module).items()}


def _create_config(
    default_steps: int,
    steps: int | None,
    minutes: float | None,
    learning_rate: float,
    deadline: float,
    **options: Any,
) -> TrainingConfig:
    """Budget by steps, so that a seed gives the same decoder unless `deadline` seconds pass."""
    uses_default_budget = steps is None and minutes is None
    return TrainingConfig(
        default_steps if uses_default_budget else steps,
        deadline / 60 if uses_default_budget else minutes,
        learning_rate * LEARNING_RATE_FACTOR,
        learning_rate * LEARNING_RATE_FACTOR,
        grace_fraction=DEADLINE_GRACE_FRACTION * uses_default_budget,
        validation_count=12,
        title="Fitting",
        **options,
    )


def _estimate_step_flops(module: WindowNetwork, architecture: network.Architecture) -> float:
    """Estimate one step's operations: forward and backward products, memory passes and Muon."""
    right, matrices = module.weights["right"], [p for p in module.parameters() if p.ndim == 3]
    windows = right.shape[1] // architecture.window
    products = (
        windows * sum(p.numel() for p in matrices) + 1.4 * architecture.layers * right.numel()
    )
    passes = 20 * architecture.layers * windows * (architecture.state + architecture.hidden)
    muon_flops = sum(p.numel() * min(p.shape[1:]) for p in matrices)
    return 6 * (architecture.batch * (products + passes) + muon_flops)


def _compute_identity(training: Examples) -> dict[str, Any]:
    return {
        "matrix": compute_fingerprint(training.standardizer.matrix),
        "codes": compute_fingerprint(training.x),
        "side information": compute_fingerprint(training.side),
        "noise": training.standardizer.noise,
    }


def _build_decoder_objective(
    module: nn.Module,
    training: Examples,
    held_out: Examples,
    batch_size: int,
    config: TrainingConfig,
) -> Objective:
    """Minimise the mean of the signals' RMSEs, which the hardest examples do not dominate."""
    # Negated examples prevent overfitting, and failure on signals of the opposite polarity. Shifted
    # windows also prevent overfitting, so fewer are negated if there are any.
    augmented_fraction = 0.2 if training.shift_count > 1 else 0.5
    validation_batch = convert_to_tensors(
        held_out.get_batch(MAX_VALIDATION_EXAMPLES), config.device
    )
    error_scale = float(getattr(module, "unit", 1.0))

    def compute_squared_errors(z: Tensor, side: Tensor, x: Tensor) -> Tensor:
        # x is much larger than its error, which bfloat16 would round away.
        with torch.autocast(z.device.type, enabled=False):
            return (module(z, side)[0] - x).square().mean(1)

    def compute_loss(rng: np.random.Generator) -> Tensor:
        raise_if_cancelled()
        errors = compute_squared_errors(
            *convert_to_tensors(training.draw(rng, batch_size, augmented_fraction), config.device)
        )
        return (errors / error_scale**2 + 1e-3).sqrt().mean()

    def compute_score() -> float:
        return convert_to_decibels(float(compute_squared_errors(*validation_batch).mean()))

    shapes = {"layers": [list(p.shape) for p in module.parameters()]}
    return Objective(compute_loss, compute_score, identity=_compute_identity(training) | shapes)

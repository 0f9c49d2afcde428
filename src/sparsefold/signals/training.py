"""Train a network of fixed depth: a published method, or the default solver with `layers`."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile, compute_fingerprint
from sparsefold.runtime.eager import copy_weights, seed_generator, use_torch_defaults
from sparsefold.runtime.trace import require_traceable
from sparsefold.signals.error_estimator import train_error_estimator
from sparsefold.signals.examples import SignalSampler
from sparsefold.signals.networks import (
    PublishedMethodNetwork,
    VampSolverNetwork,
    build_network,
    trace_network,
)
from sparsefold.signals.settings import Settings
from sparsefold.solvers.method_names import CLASSICAL_METHODS
from sparsefold.training.codes import build_objective, train_in_stages
from sparsefold.training.trainer import TrainingConfig, train_module


@use_torch_defaults()
def train_network(
    matrix: Array,
    settings: Settings,
    log_odds: Array | None,
    examples: tuple[SignalSampler, SignalSampler],
    *,
    steps: int | None,
    minutes: float | None,
    learning_rate: float,
    **options: Any,
) -> ModelFile:
    """Train and trace a network.

    `examples` holds the training and validation samplers. `options` holds further fields of
    `TrainingConfig`.
    """
    require_traceable(_estimate_weight_bytes(matrix, settings))
    if steps is None and minutes is None:
        steps = _get_default_steps(settings, examples[0])
    matrix_rate = learning_rate * 0.02 / math.sqrt(len(matrix))
    options |= {"muon": False, "validation_count": 5, "title": "Fitting"}
    config = TrainingConfig(steps, minutes, learning_rate, matrix_rate, **options)
    with seed_generator(config.seed):
        network = build_network(matrix, settings, log_odds).to(config.device)
    _run_training(network, settings, *examples, config)
    return trace_network(network.cpu(), matrix, settings)


def _estimate_weight_bytes(matrix: Array, settings: Settings) -> int:
    """Extrapolate the size of the weights from a tiny matrix; the real build may take minutes."""
    probe_shape = 7, 11  # no other axis of a weight has these lengths
    parts = 1 + settings.complex
    lengths = {
        parts * probe_length: parts * true_length
        for probe_length, true_length in zip(probe_shape, matrix.shape, strict=True)
    }
    with seed_generator(0):
        weights = copy_weights(build_network(np.eye(*probe_shape) + 1, settings)).values()
    return sum(w.itemsize * math.prod(lengths.get(size, size) for size in w.shape) for w in weights)


def _get_default_steps(settings: Settings, examples: SignalSampler) -> int:
    """Return a step count rather than a time, so that results do not depend on the machine."""
    if settings.lam is not None:
        return 0
    base_steps = 150 if settings.method in CLASSICAL_METHODS else 600
    relative_cost = examples.matrix.size * settings.layers / (250 * 500 * 16)
    return max(int(base_steps / max(relative_cost / 2, 1)), 20)


def _run_training(
    network: PublishedMethodNetwork | VampSolverNetwork,
    settings: Settings,
    training: SignalSampler,
    validation: SignalSampler,
    config: TrainingConfig,
) -> None:
    objective = build_objective(
        lambda y, side: network.estimate(y, side * network.columns if settings.side else None),
        training.draw,
        validation.draw,
        config.device,
        power=0.5 if training.snr_db[0] == training.snr_db[1] else 0.1,
    )
    identity = {
        "matrix": compute_fingerprint(training.matrix),
        "codes": compute_fingerprint(training.codes, validation.codes),
        "side information": compute_fingerprint(training.side, validation.side),
    }
    objective = replace(objective, identity=identity | asdict(settings))
    if isinstance(network, VampSolverNetwork):
        train_module(network.core, objective, config)
    else:
        train_in_stages(network.core, objective, config)
        train_error_estimator(network, training, config)

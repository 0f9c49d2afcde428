"""The synthetic problems of both papers, and the training procedure of every method on them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sparsefold.common.metrics import ENERGY_FLOOR, compute_squared_norms, convert_to_decibels
from sparsefold.common.validation import Array
from sparsefold.core.loop import UnrolledNetwork
from sparsefold.core.methods import network
from sparsefold.operators.dense import normalize_columns
from sparsefold.signals.examples import SignalBatch
from sparsefold.training.codes import BatchSampler, build_objective, train_in_stages
from sparsefold.training.trainer import TrainingConfig


def draw_gaussian_matrix(
    rng: np.random.Generator, m: int, n: int, condition: float | None = None
) -> Array:
    """Draw an m×n matrix with unit columns.

    With `condition`, the singular values form a geometric sequence before the columns are scaled.
    """
    matrix = rng.standard_normal((m, n))
    if condition:
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        matrix = left * np.geomspace(1, 1 / condition, m) @ right
    return normalize_columns(matrix)[0].astype(np.float32)


def draw_coupled_codes(
    matrix: Array, shared_count: int, rng: np.random.Generator, count: int
) -> SignalBatch:
    """Draw Table I's x and w: 25 non-zeros each, with w = |κ|·x on `shared_count` of them."""
    indices = rng.random((count, matrix.shape[1]), np.float32).argsort(1)
    values = rng.standard_normal((3, count, 25), np.float32)
    x, side = np.zeros((2, count, matrix.shape[1]), np.float32)
    np.put_along_axis(x, indices[:, :25], values[0], 1)
    np.put_along_axis(
        side, indices[:, :shared_count], (values[0] * np.abs(values[1]))[:, :shared_count], 1
    )
    np.put_along_axis(side, indices[:, 25 : 50 - shared_count], values[2, :, shared_count:], 1)
    return SignalBatch(x @ matrix.T, x, side)


def compute_median_nmse_db(estimate: Array, truth: Array) -> float:
    return convert_to_decibels(
        np.median(
            compute_squared_norms(estimate - truth) / (compute_squared_norms(truth) + ENERGY_FLOOR)
        )
    )


def train_network(
    method: str,
    matrix: Array,
    draw: BatchSampler,
    config: TrainingConfig,
    *,
    layers: int = 16,
    snr_db: float = math.inf,
    batch: int = 64,
    power: float = 0.75,
    learning_rate: float = 0.05,
    **options: Any,
) -> UnrolledNetwork:
    """Train the network `method` from its analytic initialisation, on the error in dB."""
    signal_norm = float(np.linalg.norm(draw(np.random.default_rng(0), 64)[0], axis=1).mean())
    model = network(
        method, matrix, layers, signal_norm=signal_norm, noise=10 ** (-snr_db / 20), **options
    )
    objective = build_objective(model, draw, draw, config.device, batch=batch, power=power)
    train_in_stages(
        model,
        objective,
        replace(config, learning_rate=learning_rate, muon=False, validation_count=3),
    )
    return model.cpu()


@torch.no_grad()
def evaluate_layers(model: UnrolledNetwork, test: SignalBatch) -> dict[str, Any]:
    """Return the NMSE in dB after each layer, and that of the median signal after the last."""
    errors, final_estimates = np.zeros(len(model.layers)), []
    for start in range(0, len(test.y), 200):
        y, x, side = (torch.tensor(array[start : start + 200]) for array in test)
        estimates = model.estimate_by_layer(y, side)
        errors += [float((estimate - x).square().sum()) for estimate in estimates]
        final_estimates.append(estimates[-1].numpy())
    curve = [convert_to_decibels(error) for error in errors / compute_squared_norms(test.x).sum()]
    return {
        "curve": curve,
        "median": compute_median_nmse_db(np.concatenate(final_estimates), test.x),
    }


def fit_default_solver(matrix: Array, config: TrainingConfig, **options: Any) -> Any:
    from sparsefold.signals.fit import fit

    return fit(matrix, steps=config.steps, seed=config.seed, device=config.device, **options)

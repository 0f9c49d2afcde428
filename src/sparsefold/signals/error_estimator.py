"""Train the error estimator of a published method."""

import numpy as np
import torch
from torch import Tensor, nn

from sparsefold.signals.examples import SignalSampler
from sparsefold.signals.networks import PublishedMethodNetwork
from sparsefold.training.codes import compute_relative_errors, convert_to_tensors
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

TRAINING_STEPS = 300  # full-batch steps of Adam
MULTIPLICATION_BUDGET = 2e9  # for solving the examples of one sampler


def train_error_estimator(
    network: PublishedMethodNetwork, examples: SignalSampler, config: TrainingConfig
) -> None:
    """Regress the log of the true error on the features, for typical and for harder examples."""
    rng = np.random.default_rng([config.seed, 0, 2])
    multiplications = examples.matrix.size * len(network.core.layers)
    count = int(np.clip(MULTIPLICATION_BUDGET / multiplications, 128, 1024))
    feature_batches, target_batches = [], []
    with torch.no_grad():
        for sampler in (examples, examples.widen_ranges(), examples.widen_ranges()):
            y, x, side = convert_to_tensors(sampler.draw(rng, count), config.device)
            estimate = network.estimate(y, side * network.columns if network.domain.side else None)
            feature_batches.append(network.compute_features(estimate, y).nan_to_num(0, 0, 0))
            squared_errors = compute_relative_errors(estimate, x).nan_to_num(1).clip(1e-14, 4)
            target_batches.append(squared_errors.log() / 2)
    features, targets = torch.cat(feature_batches), torch.cat(target_batches)
    is_held_out = torch.arange(len(features)) % 5 == 0

    def compute_loss(rows: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            prediction = network.predict_log_error(features[rows])
        return nn.functional.smooth_l1_loss(prediction, targets[rows], beta=0.3)

    objective = Objective(
        lambda _: compute_loss(~is_held_out), lambda: float(compute_loss(is_held_out))
    )
    estimator_config = TrainingConfig(
        TRAINING_STEPS,
        matrix_rate=0.03,
        muon=False,
        seed=config.seed,
        device=config.device,
        progress=False,
    )
    train_module(network.error_estimator, objective, estimator_config)

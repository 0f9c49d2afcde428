"""Photometric stereo as in the EBT poster: estimate the outliers e by sparse recovery.

For o = L b + e, if the rows of A span the null space of Lᵀ, then A o = A e for every b.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.linalg import null_space

from sparsefold.common.validation import Array
from sparsefold.core.methods import network
from sparsefold.priors.sampling import draw_bernoulli_gaussian
from sparsefold.runtime.eager import use_torch_defaults
from sparsefold.training.codes import ArrayBatch, build_objective, train_in_stages
from sparsefold.training.trainer import TrainingConfig

DENSITY = 0.2  # fraction of outliers; the poster trains at sparsity 0.8
TRAINING_CONFIG = TrainingConfig(
    600,
    learning_rate=0.05,
    matrix_rate=3e-4,
    muon=False,
    validation_count=4,
    title="Fitting the rig",
)


def build_null_space_matrix(lights: Array) -> Array:
    return null_space(lights.T).T


def draw_outliers(
    matrix: Array, density: float, rng: np.random.Generator, count: int
) -> ArrayBatch:
    """Draw a training batch of Gaussian outliers, with at least one in each pixel."""
    outliers = draw_bernoulli_gaussian(rng, count, matrix.shape[1], density)
    return (outliers @ matrix.T).astype(np.float32), outliers, outliers


@use_torch_defaults()
def train_outlier_estimator(
    lights: Array, method: str, config: TrainingConfig = TRAINING_CONFIG
) -> Callable[[Array], Array]:
    """Train `method`, and return a function from observations (pixels, q) to their outliers."""
    matrix = build_null_space_matrix(lights)
    model = network(method, matrix, signal_norm=float(np.sqrt(DENSITY * len(matrix))))
    draw_batch = partial(draw_outliers, matrix, DENSITY)
    train_in_stages(
        model,
        build_objective(model, draw_batch, draw_batch, config.device, batch=128, power=0.25),
        config,
    )
    model.cpu()

    @torch.no_grad()
    def estimate_outliers(observed: Array) -> Array:
        return model(torch.tensor(observed @ matrix.T, dtype=torch.float32)).numpy()

    return estimate_outliers

"""The linear decoder x = gainᵀ[z, side], which is least-squares for the examples' covariance."""

from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.namespaces import get_namespace
from sparsefold.common.validation import Array
from sparsefold.signals.learned.arrays import Weights, compute_energies
from sparsefold.signals.learned.examples import Examples, StandardBatch

RIDGES = np.geomspace(1e-12, 1e3, 31)  # candidate ridges, in standard units
MAX_SAMPLE_ENTRIES = 6_000_000  # of the sample from which a covariance is estimated


class Ridges(NamedTuple):
    """The variances of the white components assumed in x and in the side information."""

    x: float
    side: float


def decode(weights: Weights, z: Any, side: Any) -> tuple[Any, Any]:
    """Return x, and the squared Mahalanobis norm of the inputs."""
    inputs = get_namespace(z).concat([z, side], axis=-1)
    return inputs @ weights["gain"], compute_energies(inputs @ weights["whitening"])


class Moments:
    """The second moments of [z, side] and x, which determine the decoder for any ridges."""

    def __init__(self, examples: Examples) -> None:
        _, side, x = examples.sample_windows(max(MAX_SAMPLE_ENTRIES // examples.x.shape[1], 4000))
        x, self.right = x.astype(float), examples.standardizer.right.astype(float)
        inputs = np.hstack([x @ self.right.T, side])
        self.covariance, self.cross = inputs.T @ inputs / len(x), inputs.T @ x / len(x)
        self.noise = np.square(examples.standardizer.z_noise)

    def _regularize_covariance(self, ridges: Ridges) -> Array:
        side_ridges = np.full(len(self.cross) - len(self.noise), ridges.side)
        return self.covariance + np.diag(np.concatenate([self.noise + ridges.x, side_ridges]))

    def compute_gain(self, ridges: Ridges) -> Array:
        cross = self.cross.copy()
        cross[: len(self.right)] += ridges.x * self.right
        return np.linalg.solve(self._regularize_covariance(ridges), cross)

    def compute_weights(self, ridges: Ridges) -> dict[str, Array]:
        gain = self.compute_gain(ridges)
        whitening = compute_whitening(self._regularize_covariance(ridges), 1e-8)
        return {"gain": gain.astype(np.float32), "whitening": whitening}


def select_ridges(folds: list[tuple[Moments, StandardBatch]]) -> Ridges:
    """Minimise the held-out error over all folds, one ridge at a time, coarse to fine."""
    ridges = Ridges(RIDGES[0], RIDGES[-1])

    def compute_error(trial: Ridges) -> float:
        return sum(
            compute_energies(np.hstack([z, side]) @ moments.compute_gain(trial) - x).sum()
            for moments, (z, side, x) in folds
        )

    def find_best_index(name: str, indices: Array) -> int:
        errors = [compute_error(ridges._replace(**{name: ridge})) for ridge in RIDGES[indices]]
        return indices[np.argmin(errors)]

    for name in ("side", "x") if folds[0][1].side.size else ("x",):
        coarse_index = find_best_index(name, np.arange(2, len(RIDGES), 4))
        fine_index = find_best_index(
            name, np.arange(coarse_index - 2, min(coarse_index + 3, len(RIDGES)))
        )
        ridges = ridges._replace(**{name: float(RIDGES[fine_index])})
    return ridges


def compute_whitening(covariance: Array, floor: float) -> Array:
    """Return (covariance + floor·I)^(−½) in float32."""
    variances, axes = np.linalg.eigh(covariance)
    return (axes / np.sqrt(variances.clip(min=0) + floor) @ axes.T).astype(np.float32)

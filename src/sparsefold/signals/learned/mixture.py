"""A mixture of Gaussians (Yu, Sapiro and Mallat 2012), as corrections to the linear decoder.

Examples are clustered by x. Each cluster has a Gaussian for the inputs u and a linear correction,
and the corrections are averaged by each cluster's posterior probability.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.namespaces import get_namespace
from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.signals.learned import linear
from sparsefold.signals.learned.arrays import (
    Weights,
    compute_energies,
    compute_softmax,
    convert_weights_to_float32,
)
from sparsefold.signals.learned.examples import Examples

CLUSTER_COUNTS = (3, 12, 48)  # candidate numbers of clusters
PRIOR_COUNTS = (0.1, 3.0, 30.0)  # candidate pseudo-counts of the population covariance per cluster
MIN_EXAMPLES_PER_CLUSTER = 25  # on average; bounds the number of clusters
MAX_EXAMPLES = 20_000  # bounds the fitting time
MAX_WEIGHT_COUNT = 1_500_000  # keeps a solve under 100 µs
PRINCIPAL_AXIS_COUNT = 32  # of x, for clustering; and of the side information's contribution
BACKGROUND_COMPONENTS = ((1.0, 0.01), (30.0, 0.001))  # (multiple of the covariance, mixing weight)
CLUSTERING_ITERATIONS = 8  # of expectation-maximisation


def decode(weights: Weights, z: Any, side: Any) -> tuple[Any, Any]:
    """Return x, and the posterior mean of error variance × squared Mahalanobis distance."""
    xp, (count, size) = get_namespace(z), weights["centres"].shape
    u = xp.concat([z, side], axis=-1) @ weights["reduction"]
    whitened = (u @ weights["whitenings"]).reshape(-1, count, size) - weights["centres"]
    distances = (whitened * whitened).sum(-1)
    posteriors = compute_softmax(weights["log_weights"] - distances / 2)
    x = linear.decode(weights, z, side)[0] + posteriors @ weights["means"]
    x = x + (whitened * posteriors[..., None]).reshape(-1, count * size) @ weights["corrections"]
    return x, ((posteriors * distances) @ weights["variances"])[:, None]


class MixtureSize(NamedTuple):
    clusters: int
    prior: float


def fit_mixtures(
    examples: Examples, linear_weights: Weights, fixed_size: MixtureSize | None = None
) -> Iterator[tuple[MixtureSize, dict[str, Array]]]:
    """Yield mixtures on the linear decoder: of `fixed_size`, or of each size within the limits."""
    n = examples.x.shape[1]
    z, side, x = examples.sample_windows(min(MAX_EXAMPLES, linear.MAX_SAMPLE_ENTRIES // n))
    inputs = np.hstack([z, side])
    reduction = _compute_reduction(linear_weights["gain"], side, z.shape[1])
    u, errors = inputs @ reduction, x - inputs @ linear_weights["gain"]
    max_cluster_count = min(
        len(x) // MIN_EXAMPLES_PER_CLUSTER, MAX_WEIGHT_COUNT // (u.shape[1] * (u.shape[1] + n))
    )
    counts = [count for count in CLUSTER_COUNTS if count <= max_cluster_count]
    counts = [fixed_size.clusters] if fixed_size else counts
    points = x @ _compute_principal_axes(x) if counts else x
    for count in counts:
        labels = _assign_clusters(points, count, np.random.default_rng(0))
        clusters = _ClusterStatistics(u, errors, labels)
        for prior in [fixed_size.prior] if fixed_size else PRIOR_COUNTS:
            weights = {**linear_weights, "reduction": reduction} | clusters.compute_weights(prior)
            yield MixtureSize(count, prior), weights


def _compute_principal_axes(rows: Array) -> Array:
    sample = rows[:: max(len(rows) // 1000, 1)]
    return np.linalg.svd(sample, full_matrices=False)[2][:PRINCIPAL_AXIS_COUNT].T


def _compute_reduction(gain: Array, side: Array, rank: int) -> Array:
    """Return the map from [z, side] to z and the side components that matter most to x."""
    if side.shape[1] <= PRINCIPAL_AXIS_COUNT:
        return np.eye(len(gain), dtype=np.float32)
    combinations = gain[rank:] @ _compute_principal_axes(side @ gain[rank:])
    return np.hstack(
        [np.eye(len(gain), rank), np.pad(combinations, ((rank, 0), (0, 0)))], dtype="f"
    )


def _assign_clusters(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Return cluster labels, by expectation-maximisation with hard assignments."""
    centers = points[rng.choice(len(points), count, replace=False)]
    labels = (2 * points @ centers.T - compute_energies(centers).T).argmax(1)
    floor, size = 1e-3 * float(points.var(0).min()) + 1e-9, points.shape[1]
    for _ in range(CLUSTERING_ITERATIONS):
        raise_if_cancelled()
        scores = []
        for label in np.unique(labels):
            members = points[labels == label]
            centered = members - members.mean(0)
            covariance = centered.T @ centered / len(members)
            whitening = linear.compute_whitening(
                covariance, floor + covariance.trace() / size / len(members)
            )
            whitened = points @ whitening - members.mean(0) @ whitening
            scores.append(
                np.log(len(members))
                + np.linalg.slogdet(whitening)[1]
                - np.vecdot(whitened, whitened) / 2
            )
        labels = np.argmax(scores, 0)
    return labels


class _ClusterMoments(NamedTuple):
    """The statistics of one cluster's inputs u and of the linear decoder's errors e on it."""

    member_count: int
    center: Array  # the mean of u
    mean: Array  # the mean of e
    scatter: Array  # Σ u uᵀ about the means, as are the next two
    cross: Array  # Σ u eᵀ
    error_energy: float  # Σ ‖e‖²

    @staticmethod
    def from_members(u: Array, errors: Array) -> _ClusterMoments:
        center, mean = u.mean(0), errors.mean(0)
        u, errors = u - center, errors - mean
        energy = compute_energies(errors).sum()
        return _ClusterMoments(len(u), center, mean, u.T @ u, u.T @ errors, energy)


class _ClusterStatistics:
    def __init__(self, u: Array, errors: Array, labels: Array) -> None:
        u, errors = u.astype(float), errors.astype(float)
        self.population, self.variance = u.T @ u / len(u), compute_energies(errors).mean()
        self.count = len(u)
        self.moments = [
            _ClusterMoments.from_members(u[labels == label], errors[labels == label])
            for label in np.unique(labels)
        ]

    def compute_weights(self, prior: float) -> dict[str, Array]:
        """Return the weights of `decode`, with `prior` pseudo-counts of the population each."""
        components = []
        for count, center, mean, scatter, cross, error_energy in self.moments:
            total = count + prior
            whitening = linear.compute_whitening((scatter + prior * self.population) / total, 1e-9)
            correction, offset = whitening @ cross / total, mean * count / total
            explained_variance = compute_energies(correction).sum()
            variance = max((error_energy + prior * self.variance) / total - explained_variance, 0)
            log_weight = np.log(count) + np.linalg.slogdet(whitening)[1]
            components.append(
                (whitening, center @ whitening, log_weight, offset, correction, variance)
            )
        # These components dominate far from every cluster, and add no correction.
        for covariance_scale, mixing_weight in BACKGROUND_COMPONENTS:
            whitening = linear.compute_whitening(covariance_scale * self.population, 1e-9)
            log_weight = np.log(mixing_weight * self.count) + np.linalg.slogdet(whitening)[1]
            zero_correction = 0 * center, log_weight, 0 * mean, 0 * correction
            components.append((whitening, *zero_correction, covariance_scale * self.variance))
        whitenings, centers, log_weights, means, corrections, variances = zip(
            *components, strict=True
        )
        weights = {
            "whitenings": np.hstack(whitenings),
            "centres": centers,
            "log_weights": log_weights,
            "means": means,
            "corrections": np.vstack(corrections),
            "variances": variances,
        }
        return convert_weights_to_float32(weights)

"""Remove undeclared measurement noise, which the small singular values of A would amplify.

Along the principal axes of the examples' y, with variances λ, each signal is modelled as
N(0, scale·(λ + ρ)). The Wiener gain λ / (λ + ρ) applies only if the evidence for a noise ratio
ρ > 0 exceeds that of every example.
"""

from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_namespace
from sparsefold.common.validation import Array
from sparsefold.signals.learned.arrays import (
    Weights,
    compute_energies,
    compute_softmax,
)
from sparsefold.signals.learned.examples import Examples

NOISE_LEVEL_COUNT = 32  # candidate values of ρ, besides 0
EVIDENCE_FACTOR = 1.5  # multiplies the examples' largest log-likelihood ratio in favour of ρ > 0
MIN_LOG_EVIDENCE = 8.0  # added to that product, in nats


def denoise(weights: Weights, y: Any) -> tuple[Any, Any]:
    """Return z for the centred y, and the energy of a white x that explains the removed part."""
    coefficients = y @ weights["axes"]
    log_posteriors = _compute_log_evidence(weights, coefficients) + weights["log_priors"]
    wiener_gain = compute_softmax(log_posteriors) @ weights["gains"]
    removed_energy = compute_energies(coefficients * (1 - wiener_gain)) * weights["to_energy"]
    return (coefficients * wiener_gain) @ weights["to_z"], removed_energy


def _compute_log_evidence(weights: Weights, coefficients: Any) -> Any:
    """Return the log-likelihood of each ρ, with the scale at its maximum-likelihood value."""
    misfits = (coefficients * coefficients) @ weights["precisions"] + 1e-30
    log_misfits = get_namespace(misfits).log(misfits)
    return weights["log_volumes"] - coefficients.shape[1] / 2 * log_misfits


def fit_denoiser(training: Examples, held_out: Examples) -> dict[str, Array]:
    standardizer, rng = training.standardizer, np.random.default_rng(0)
    matrix, n = standardizer.matrix * standardizer.scale, standardizer.matrix.shape[1]
    y, held_out_y = (
        examples.sample_windows(4000).x @ matrix.T for examples in (training, held_out)
    )
    variances, axes = np.linalg.eigh(y.T @ y / len(y))
    # A small training set underestimates the small variances; the held-out set does not.
    variances = np.maximum(variances, np.mean(np.square(held_out_y @ axes), 0))
    y_scale = np.sqrt(variances.max() + standardizer.noise**2)
    variances = (variances + standardizer.noise**2) / y_scale**2 + 1e-14
    noise_ratios = np.append(0, np.geomspace(variances.min(), 10, NOISE_LEVEL_COUNT))
    total_variances = variances[:, None] + noise_ratios
    weights = {
        "axes": axes / y_scale,
        "precisions": 1 / total_variances,
        "log_volumes": -np.log(total_variances).sum(0) / 2,
        "gains": (variances[:, None] / total_variances).T,
        "to_z": y_scale * axes.T @ standardizer.to_z,
        "to_energy": np.array([n * y_scale**2 / np.square(matrix).sum()]),
    }
    y = np.vstack([y, held_out_y])
    evidence = _compute_log_evidence(
        weights, (y + standardizer.noise * rng.standard_normal(y.shape)) @ weights["axes"]
    )
    max_log_ratio = (evidence.max(1) - evidence[:, 0]).max()
    noiseless_log_prior = EVIDENCE_FACTOR * max_log_ratio + MIN_LOG_EVIDENCE
    return weights | {"log_priors": np.pad([noiseless_log_prior], (0, NOISE_LEVEL_COUNT))}

"""The error estimate in the caller's units. Kernels and PyTorch modules share these formulas."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import f32, sqrt
from sparsefold.compiled.registry import mark_jitable
from sparsefold.priors.spike_slab import compute_expected_squared_error


def compute_error_weights(factors: Any) -> Any:
    """Return the relative weight, in the caller's units, of a squared error on each unit column."""
    return ((factors / factors.max()) ** 2).clip(min=1e-20)


def normalize_by_truth(squared_error: Any) -> Any:
    """Convert ‖x − truth‖² / ‖x‖² to ‖x − truth‖ / ‖truth‖, for x orthogonal to its error."""
    bounded = np.fmin(squared_error, 1e18)
    return np.sqrt(bounded / (1 + bounded))


@mark_jitable
def estimate_active_variance(weighted_energy: Any, active_count: Any) -> Any:
    """Return the variance of an active entry in the caller's units, from Σ weight·x²."""
    return weighted_energy / (active_count + 1e-3)


@mark_jitable
def estimate_entry_error(
    x: Any, u: Any, weight: Any, active_variance: Any, noise: Any, prior_log_odds: Any
) -> Any:
    """Return the weighted squared error of `x`, expected from u = truth + N(0, noise).

    Undetected entries are assumed to be as large as detected ones in the caller's units, so a
    column with a small norm contributes a large error.
    """
    variance = active_variance / weight
    return weight * compute_expected_squared_error(x, u, variance, noise, prior_log_odds)


@mark_jitable
def estimate_relative_error(
    x: Array, u: Array, noise: float, prior_log_odds: float, active_count: float, weights: Array
) -> float:
    """Return the expected ‖x − truth‖ / ‖x‖ of one signal: the sum of `estimate_entry_error`."""
    energy = total = f32(0)
    for j in range(len(weights)):
        energy += weights[j] * x[j] * x[j]
    variance = f32(estimate_active_variance(energy, active_count))
    for j in range(len(weights)):
        total += estimate_entry_error(x[j], u[j], weights[j], variance, noise, prior_log_odds)
    return sqrt(abs(total) / energy) if energy > 0 else np.inf

"""Error metrics in decibels."""

import math

import numpy as np

from sparsefold.common.validation import Array

ENERGY_FLOOR = 1e-30  # added to energies, so that an exact estimate has a finite NMSE


def compute_squared_norms(rows: Array) -> Array:
    """Return ‖row‖² for each row."""
    return np.vecdot(rows, rows).real


def convert_to_decibels(ratio: float) -> float:
    """Return 10·log₁₀(`ratio`) for a ratio of energies."""
    return 10 * math.log10(ratio + ENERGY_FLOOR)


def compute_nmse_db(estimate: Array, truth: Array) -> float:
    """Return 10·log₁₀(Σ‖x̂ − x‖² / Σ‖x‖²), with both sums over all signals."""
    return convert_to_decibels(
        compute_squared_norms(estimate - truth).sum()
        / (compute_squared_norms(truth).sum() + ENERGY_FLOOR)
    )

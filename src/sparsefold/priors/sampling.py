"""Random sparse signals."""

import numpy as np

from sparsefold.common.validation import Array


def draw_bernoulli_gaussian(
    rng: np.random.Generator, count: int, entries: int, density: float | Array, parts: int = 1
) -> Array:
    """Draw float32 rows (count, parts·entries), each with at least one active N(0, 1) entry.

    `density` is a scalar or (count, 1). The `parts` of an entry are active together.
    """
    uniform = rng.random((count, entries), np.float32)
    is_active = np.tile(uniform <= np.maximum(density, uniform.min(1, keepdims=True)), parts)
    rows = np.zeros(is_active.shape, np.float32)
    rows[is_active] = rng.standard_normal(is_active.sum())
    return rows

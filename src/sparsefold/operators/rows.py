"""Random rows for an operator to act on."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array


def draw_gaussian_rows(rng: np.random.Generator, shape: tuple[int, int], dtype: Any) -> Array:
    """Return Gaussian entries of variance 1, real or complex."""
    dtype = np.dtype(dtype)
    part_count, real_dtype = 1 + (dtype.kind == "c"), np.finfo(dtype).dtype
    parts = rng.standard_normal((shape[0], part_count * shape[1]), real_dtype)
    return parts.view(dtype) / part_count**0.5

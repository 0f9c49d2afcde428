"""The constraint Σx = 1, for NumPy arrays and tensors."""

from typing import Any


def enforce_unit_sum(x: Any) -> Any:
    """Rescale rows that nearly sum to 1, preserving their zeros."""
    magnitudes = abs(x) + (abs(x).sum(-1)[..., None] == 0)
    return x + (1 - x.sum(-1)[..., None]) * magnitudes / magnitudes.sum(-1)[..., None]

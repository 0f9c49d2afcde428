"""Proximal operators for NumPy arrays and tensors. This module does not import PyTorch.

By Moreau's identity, each is v minus the projection of v on a dual ball. The projection is
bounded, so it stays accurate for a large v.
"""

from functools import singledispatch
from typing import Any


@singledispatch
def clip(v: Any, low: Any, high: Any) -> Any:
    return v.clip(low, high)


def project_dual(v: Any, threshold: Any) -> Any:
    """Return the projection for the penalty threshold·|x|."""
    return clip(v, -threshold, threshold)


def project_dual_with_side(v: Any, side: Any, threshold: Any) -> Any:
    """Return the projection for threshold·(|x| + |x − side|). It is 0 between 0 and `side`."""
    positive_part = (side + abs(side)) / 2
    return project_dual(v - clip(v, side - positive_part, positive_part), 2 * threshold)


def project_dual_by_norm(v: Any, norm: Any, threshold: Any) -> Any:
    """Return the projection for a penalty on `norm`: a complex magnitude or a group's ℓ2 norm."""
    return v * (threshold / norm.clip(min=threshold + 1e-30))


def soft_threshold(v: Any, threshold: Any) -> Any:
    """Return sign(v)·max(|v| − θ, 0), the minimiser of ½(x − v)² + θ|x|."""
    return v - project_dual(v, threshold)


def soft_threshold_with_side(v: Any, side: Any, threshold: Any) -> Any:
    """Return the minimiser of ½(x − v)² + μ(|x| + |x − w|): LeSITA's equations 11 and 12."""
    return v - project_dual_with_side(v, side, threshold)

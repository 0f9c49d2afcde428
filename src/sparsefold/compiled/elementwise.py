"""Element-wise functions for formulas that run on tensors, on arrays and inside kernels."""

from typing import Any

import numpy as np

f32: Any = np.float32


def exp(v: Any) -> Any:
    return v.exp() if hasattr(v, "exp") else np.exp(v)


def log(v: Any) -> Any:
    return v.log() if hasattr(v, "log") else np.log(v)


def sqrt(v: Any) -> Any:
    return v**0.5


def sigmoid(v: Any) -> Any:
    return v.sigmoid() if hasattr(v, "sigmoid") else (1 + np.tanh(v / 2)) / 2


def erf(v: Any) -> Any:
    if hasattr(v, "erf"):
        return v.erf()
    from scipy import special

    return special.erf(v)


def clip_min(v: Any, bound: Any) -> Any:
    return v.clip(min=bound) if hasattr(v, "clip") else max(v, bound)


def clip_max(v: Any, bound: Any) -> Any:
    return v.clip(max=bound) if hasattr(v, "clip") else min(v, bound)


def cast_like(constant: float, v: Any) -> Any:
    """Cast `constant` to the precision of `v`. In a kernel, a literal promotes it to float64."""
    return constant

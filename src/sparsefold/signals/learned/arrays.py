"""Array helpers that let one decoder definition run on NumPy arrays and PyTorch tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsefold.common.namespaces import get_namespace

type Weights = Mapping[str, Any]


def apply_relu(v: Any) -> Any:
    return v.relu() if hasattr(v, "relu") else np.maximum(v, 0)


def compute_energies(rows: Any) -> Any:
    """Return ‖row‖², (N, 1)."""
    return (rows * rows).sum(-1)[..., None]


def compute_softmax(scores: Any) -> Any:
    xp = get_namespace(scores)
    differences = scores - xp.amax(scores, -1)[:, None]
    exponentials = xp.exp(differences.clip(min=-60))  # the clip avoids subnormals, which are slow
    return exponentials / exponentials.sum(-1)[:, None]


def convert_to_float32(v: Any) -> Any:
    """Convert a NumPy array to float32. Return a tensor unchanged."""
    return v.astype(np.float32) if isinstance(v, np.ndarray) else v


def convert_weights_to_float32(weights: Weights) -> dict[str, Any]:
    return {name: np.asarray(weight, np.float32) for name, weight in weights.items()}


def add_prefix(weights: Weights, prefix: str) -> dict[str, Any]:
    return {f"{prefix}_{name}": weight for name, weight in weights.items()}


def select_prefix(weights: Weights, prefix: str) -> dict[str, Any]:
    """Select the weights whose names start with `prefix`, and remove it. Inverts `add_prefix`."""
    full_prefix = f"{prefix}_"
    return {
        name.removeprefix(full_prefix): weight
        for name, weight in weights.items()
        if name.startswith(full_prefix)
    }

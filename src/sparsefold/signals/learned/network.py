"""The unrolled network: from the linear estimate, a learned correction and then data consistency.

A layer splits x into windows, offset by half from the previous layer's. Each window has a state,
initialised from the side information:

    state += read·x + feed·r;  h = relu(expand·state)²;  state += contract·h / √mean(h)
    x += write·state;  r = z − Vᵀx;  x += gain·V r

No layer has a bias, so f(c·z) ≈ c·f(z). Signals without local structure are one window.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.namespaces import get_namespace
from sparsefold.common.validation import Array
from sparsefold.signals.learned import linear, series
from sparsefold.signals.learned.arrays import (
    Weights,
    apply_relu,
    compute_energies,
    convert_weights_to_float32,
)
from sparsefold.signals.learned.examples import Examples

MAX_WINDOW_LENGTH = 512  # entries; bounds the size of a layer's matrices
FEEDBACK_GAIN = 3.0  # the residual is this many times smaller than the other inputs
FINAL_ERROR_RATIO = 0.05  # assumed final MSE relative to the linear decoder's, for weighting noise


class Architecture(NamedTuple):
    """The window length, state and hidden widths, layer count and training batch size."""

    window: int
    state: int
    hidden: int
    layers: int
    batch: int


# For signals with local structure, and for all others.
LOCAL_ARCHITECTURE = Architecture(window=16, state=32, hidden=48, layers=8, batch=64)
GLOBAL_ARCHITECTURE = Architecture(
    window=MAX_WINDOW_LENGTH, state=128, hidden=320, layers=4, batch=256
)


def decode(weights: Weights, z: Any, side: Any) -> tuple[Any, Any]:
    """Return x, and the energy of the last residual."""
    xp, error_scale, right = get_namespace(z), weights["unit"], weights["right"]
    state_size, window = int(weights["read"].shape[2]), int(weights["read"].shape[1])
    window_count = int(right.shape[1]) // window
    x = xp.concat([z, side], axis=-1) @ weights["padded_gain"]
    z = z / error_scale
    state = weights["start"].reshape(window_count, state_size) + 0 * x[:, :1, None]
    if "read_side" in weights:
        features = (side @ weights["side_features"]).reshape(-1, weights["read_side"].shape[0])
        state = state + (features @ weights["read_side"]).reshape(-1, window_count, state_size)
    state, correction = state.reshape(-1, state_size), 0 * x

    def roll_rows(rows: Any, shift: int) -> Any:
        return xp.roll(rows, shift, axis=1) if shift else rows

    names = "read", "feed", "expand", "contract", "write", "gains", "spreads"
    layers = int(weights["gains"].shape[0])
    for layer_index in range(layers):
        read, feed, expand, contract, write, gain, spread = (weights[n][layer_index] for n in names)
        is_offset = layer_index % 2 * (window_count > 1)
        if layer_index and window_count > 1:
            state = roll_rows(
                state.reshape(-1, window_count * state_size), (2 * is_offset - 1) * state_size // 2
            )
        shift, state = is_offset * window // 2, state.reshape(-1, state_size)
        state = state + roll_rows(x, shift).reshape(-1, window) @ (weights["whitening_x"] @ read)
        state = state + roll_rows(correction, shift).reshape(-1, window) @ (FEEDBACK_GAIN * feed)
        hidden = apply_relu(state @ expand)
        hidden = hidden * hidden
        state = state + (hidden @ contract) / xp.sqrt(hidden @ weights["averaging"] + 4e-3)
        x = x + roll_rows((state @ write).reshape(-1, window_count * window), -shift)
        residual = (z - x @ right.T) * weights["trust"]
        correction = residual @ (right + spread * weights["spreading"])
        x = x + (gain * correction if layer_index < layers - 1 else correction)
    misfit = compute_energies(residual) * error_scale * error_scale
    return x[:, : weights["gain"].shape[1]] * error_scale, misfit


def select_architecture(examples: Examples, layers: int | None) -> Architecture:
    n = examples.x.shape[1]
    if examples.standardizer.stationary and series.is_local(examples.x):
        return LOCAL_ARCHITECTURE._replace(layers=layers or LOCAL_ARCHITECTURE.layers)
    window = math.ceil(n / math.ceil(n / GLOBAL_ARCHITECTURE.window))
    batch = int(
        np.clip(len(examples.rows) * examples.shift_count // 16, 32, GLOBAL_ARCHITECTURE.batch)
    )
    return GLOBAL_ARCHITECTURE._replace(
        window=window, batch=batch, layers=layers or GLOBAL_ARCHITECTURE.layers
    )


def initialize_weights(
    architecture: Architecture,
    examples: Examples,
    linear_weights: Weights,
    blind_weights: Weights,
    seed: int,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the fixed and the trainable weights, initialised from two linear decoders."""
    right, rng = examples.standardizer.right, np.random.default_rng(seed)
    (z, side, x), window = examples.sample_windows(4000), architecture.window
    window_count = math.ceil(x.shape[1] / window)

    def pad_rows(rows: Array) -> Array:
        return np.pad(rows, ((0, 0), (0, window_count * window - rows.shape[1])))

    def draw_weights(gain: float, *lengths: int) -> Array:
        return gain * rng.standard_normal(lengths) / np.sqrt(max(lengths[-2], 1))

    error_scale = np.sqrt(np.mean(np.square(linear.decode(linear_weights, z, side)[0] - x))) + 1e-6
    noise_ratios = np.square(examples.standardizer.z_noise / error_scale) / FINAL_ERROR_RATIO
    fixed = {
        "gain": linear_weights["gain"],
        "padded_gain": pad_rows(linear_weights["gain"]) / error_scale,
        "unit": np.array([error_scale]),
        "right": pad_rows(right),
        "spreading": pad_rows(blind_weights["gain"] - right),
        "trust": 1 / (1 + noise_ratios),
        "whitening_x": _compute_window_whitening(pad_rows(x).reshape(-1, window) / error_scale),
        "averaging": np.full((architecture.hidden, 1), 4 / architecture.hidden),
    }
    trainable = {
        "start": np.zeros(window_count * architecture.state),
        "read": draw_weights(0.35, architecture.layers, window, architecture.state),
        "feed": draw_weights(0.35, architecture.layers, window, architecture.state),
        "expand": draw_weights(1.0, architecture.layers, architecture.state, architecture.hidden),
        "contract": draw_weights(0.3, architecture.layers, architecture.hidden, architecture.state),
        "write": draw_weights(0.01, architecture.layers, architecture.state, window),
        "gains": np.ones(architecture.layers),
        "spreads": np.full(architecture.layers, 0.3),
    }
    if side.size:
        # Side information on the axis of x is read per window; any other is first mapped to x.
        is_aligned = window_count == 1 or (
            examples.standardizer.side_stationary and side.shape[1] % window_count == 0
        )
        mapping = (
            np.eye(side.shape[1]) if is_aligned else pad_rows(linear_weights["gain"][len(right) :])
        )
        side_windows = (side @ mapping).reshape(len(side) * window_count, -1)
        scale = (side_windows.std() + 1e-30) * error_scale
        window_whitening = _compute_window_whitening(side_windows / scale) / scale
        features = mapping.reshape(-1, len(window_whitening)) @ window_whitening
        fixed["side_features"] = features.reshape(mapping.shape)
        trainable["read_side"] = draw_weights(0.5, len(window_whitening), architecture.state)
    return convert_weights_to_float32(fixed), convert_weights_to_float32(trainable)


def _compute_window_whitening(windows: Array) -> Array:
    """Whiten only the directions whose variance exceeds 1, the linear decoder's MSE."""
    return linear.compute_whitening(windows.T @ windows / len(windows), 1.0)

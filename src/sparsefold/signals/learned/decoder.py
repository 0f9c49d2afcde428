"""The complete learned decoder: from y and side information to x and its estimated error.

An expert is one linear, mixture or network decoder. The "blind" expert reads y alone, and the
"sided" expert also reads the side information. If there are both, a gate blends them for each
signal, and gives wrong side information a weight of 0.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sparsefold.common.namespaces import get_namespace
from sparsefold.compiled.elementwise import sigmoid
from sparsefold.signals.learned import denoiser, linear, mixture, network
from sparsefold.signals.learned.arrays import (
    Weights,
    apply_relu,
    compute_energies,
    convert_to_float32,
    select_prefix,
)

type Expert = Callable[[Any, Any], tuple[Any, Any]]  # maps z and side to x and its misfit
DECODERS = {"linear": linear.decode, "mixture": mixture.decode, "network": network.decode}
SIDE_FEATURE_COUNT = 4  # the last features, which depend on the side information
MIN_SIDE_WEIGHT = 0.01  # a lower gate output becomes 0, so that huge side values have no effect
MAX_SIDE_VALUE = 1e4  # in standard units; larger values could overflow float32
ENERGY_FLOOR = 1e-12  # added to an energy before its logarithm is taken


class ExpertOutputs(NamedTuple):
    """Each expert's x in standard units, and features (N, k): energies that predict error."""

    estimates: list[Any]
    features: Any


def create_expert(decoder_type: str, weights: Weights) -> Expert:
    return lambda z, side: DECODERS[decoder_type](weights, z, side)


def create_experts(weights: Weights, decoder_types: Mapping[str, str]) -> dict[str, Expert]:
    names = sorted(decoder_types)  # "blind" first
    return {
        name: create_expert(decoder_types[name], select_prefix(weights, name)) for name in names
    }


def run_experts(
    weights: Weights, experts: Mapping[str, Expert], z: Any, side: Any
) -> ExpertOutputs:
    """Run `experts`, which holds "blind", "sided" or both, in that order."""
    xp, empty_side, estimates = get_namespace(z), side[:, :0], list[Any]()
    linear_estimate = z @ weights["linear_gain"]
    features = [(z @ weights["band_axes"]) ** 2 @ weights["bands"]]
    for name, decode in experts.items():
        x, misfit = decode(z, side if name == "sided" else empty_side)
        features += [misfit, compute_energies(x - (estimates[0] if estimates else linear_estimate))]
        estimates.append(x)
    if "sided" in experts:
        features.append(
            compute_energies((z - side @ weights["side_to_z"]) @ weights["miss_whitening"])
        )
        features.append(compute_energies(side @ weights["side_whitening"]))
    return ExpertOutputs(estimates, xp.concat(features, axis=-1))


def compute_side_weight(gate: Any, features: Any) -> Any:
    """Return the sided expert's weight, (N, 1): a logistic function of the log features."""
    log_features = get_namespace(features).log(features + ENERGY_FLOOR)
    return sigmoid(log_features @ gate[1:] + gate[0])[:, None]


def blend_experts(weights: Weights, outputs: ExpertOutputs) -> tuple[Any, Any]:
    """Return x, and the terms whose positively weighted sum predicts its squared error."""
    (*blind_estimates, x), features = outputs
    xp = get_namespace(x)
    terms = xp.concat([1 + 0 * features[:, :1], features], axis=-1)
    if not blind_estimates:
        return x, terms
    side_weight = compute_side_weight(weights["gate"], features)
    side_weight = apply_relu(side_weight - MIN_SIDE_WEIGHT) / (1 - MIN_SIDE_WEIGHT)
    blind_terms = (1 - side_weight) * terms[:, :-SIDE_FEATURE_COUNT]
    x = blind_estimates[0] + side_weight * (x - blind_estimates[0])
    return x, xp.concat([side_weight * terms, blind_terms], axis=-1)


def decode(weights: Weights, experts: Mapping[str, Expert], y: Any, side: Any) -> tuple[Any, Any]:
    """Return x (N, n) and the estimate of ‖x − truth‖ / ‖truth‖, (N, 1). `side` may be (N, 0)."""
    z, removed_energy = denoiser.denoise(select_prefix(weights, "denoiser"), y - weights["y_mean"])
    side = (side - weights["side_mean"]) @ weights["to_side"] if "sided" in experts else side
    side = convert_to_float32(side.clip(-MAX_SIDE_VALUE, MAX_SIDE_VALUE))
    outputs, xp = run_experts(weights, experts, convert_to_float32(z), side), get_namespace(y)
    x, terms = blend_experts(weights, outputs)
    # The weighted sum holds at any scale. A bounded correction refines it near the examples.
    projections = xp.log(outputs.features + ENERGY_FLOOR) @ weights["correction_axes"]
    correction = xp.tanh(projections + weights["correction_offsets"]) @ weights["correction_sums"]
    error = (terms @ weights["error"] * xp.exp(correction.clip(-4, 4)))[:, None] + removed_energy
    x = x + weights["mean"]
    return x * weights["scale"], (error / (error + compute_energies(x) + ENERGY_FLOOR**2)) ** 0.5

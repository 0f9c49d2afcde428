"""Fit a decoder's gate and error estimate on held-out examples and corrupted copies of them."""

from collections.abc import Mapping

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.signals.learned import decoder, linear
from sparsefold.signals.learned.arrays import (
    Weights,
    add_prefix,
    compute_energies,
    convert_weights_to_float32,
)
from sparsefold.signals.learned.decoder import (
    ENERGY_FLOOR,
    SIDE_FEATURE_COUNT,
    Expert,
    ExpertOutputs,
)
from sparsefold.signals.learned.examples import Examples, StandardBatch

BAND_COUNT = 4  # groups of z's principal axes; each group's energy is a feature
SAMPLE_COUNT = 1500  # calibration signals of each type
OUTLIER_WEIGHT = 0.5  # total weight of out-of-distribution signals, against 1 for the examples
GATE_RIDGE = 1e-4  # ℓ2 penalty on the gate's coefficients
ERROR_ITERATIONS = 200  # multiplicative updates of the error model's weights
RANDOM_FEATURE_COUNT = 64  # of the error model's correction
CORRECTION_RIDGE = 1.0  # ℓ2 penalty of that correction, divided by the number of examples


def fit_feature_weights(training: Examples, blind_linear: Weights) -> dict[str, Array]:
    """Fit the weights with which `decoder.run_experts` computes features of z and side."""
    z, side, _ = training.sample_windows(4000)
    z, side, rank = z.astype(float), side.astype(float), z.shape[1]
    edges = np.array([0, 0.5, 0.8, 1]) * (rank - 1)  # the first axis (often the mean) is one band
    bands = np.searchsorted(edges, np.arange(rank), "right")[:, None] - 1 == np.arange(BAND_COUNT)
    axes = np.linalg.eigh(z.T @ z)[1]
    weights = {"linear_gain": blind_linear["gain"], "band_axes": axes, "bands": bands}
    if side.size:
        ridge = side.shape[1] * np.eye(side.shape[1]) / 10
        weights["side_to_z"] = np.linalg.solve(side.T @ side + ridge, side.T @ z)
        residuals = z - side @ weights["side_to_z"]
        for name, rows in (("miss_whitening", residuals), ("side_whitening", side)):
            weights[name] = linear.compute_whitening(
                rows.T @ rows / len(z), 1e-2 * rows.var() + ENERGY_FLOOR
            )
    return convert_weights_to_float32(weights)


def calibrate(
    weights: Weights, experts: Mapping[str, Expert], held_out: Examples
) -> dict[str, Array]:
    """Fit the gate, if there are two experts, and the error model."""
    rng = np.random.default_rng(0)
    clean_batch = held_out.sample_windows(SAMPLE_COUNT)
    weighted_batches = [
        (clean_batch, 1.0),
        (_draw_outliers(held_out, rng), OUTLIER_WEIGHT * len(experts)),
    ]
    if len(experts) == 2:
        weighted_batches.append(
            (_corrupt_side(_amplify_batch(held_out.draw(rng, 2 * SAMPLE_COUNT), rng), rng), 1.0)
        )
        weighted_batches.append((_amplify_batch(held_out.draw(rng, SAMPLE_COUNT), rng), 0.3))
    z, side, truth = map(np.vstack, zip(*(batch for batch, _ in weighted_batches), strict=True))
    sample_weights = np.concatenate(
        [np.full(len(batch.x), weight / len(batch.x)) for batch, weight in weighted_batches]
    )
    outputs, fitted = decoder.run_experts(weights, experts, z, side), {}
    if len(experts) == 2:
        errors = compute_energies(outputs.estimates[0] - truth)[:, 0] + ENERGY_FLOOR
        fitted["gate"] = _fit_gate(
            outputs, truth, sample_weights / (errors + errors[: len(clean_batch.x)].mean())
        )
    x, terms = decoder.blend_experts(fitted, outputs)
    errors = compute_energies(x - truth)[:, 0].astype(float) + ENERGY_FLOOR**2
    fitted["error"] = _fit_error_weights(terms, errors, sample_weights)
    log_ratios = np.log(errors / (terms @ fitted["error"] + ENERGY_FLOOR**2)).clip(-5, 5)
    ridge = CORRECTION_RIDGE / min(len(held_out.rows), SAMPLE_COUNT)
    return fitted | add_prefix(
        _fit_correction(outputs.features, log_ratios, sample_weights, ridge), "correction"
    )


def _draw_outliers(examples: Examples, rng: np.random.Generator) -> StandardBatch:
    """Draw noise, spikes, and shuffled or scaled examples, alone or added to an example."""
    _, side, x = examples.draw(rng, SAMPLE_COUNT, augmented_fraction=0.5)
    amplitudes = 10 ** rng.uniform(-1.2, 0.6, (SAMPLE_COUNT, 1))
    noise = rng.standard_normal(x.shape)
    spikes = 5 * noise * (rng.random(x.shape) < 0.04)
    corruptions = [noise, spikes, rng.permuted(x, axis=1), x]
    x = x * (rng.random((SAMPLE_COUNT, 1)) < 0.5) + amplitudes * _interleave_rows(corruptions)
    return examples.standardizer.simulate_batch(x.astype(np.float32), side, rng)


def _amplify_batch(batch: StandardBatch, rng: np.random.Generator) -> StandardBatch:
    """Amplify signals, so that the gate does not confuse amplitude with wrong side information."""
    gains = np.exp(rng.uniform(-0.5, 1.5, (len(batch.x), 1)).clip(min=0)).astype(np.float32)
    return StandardBatch(*(rows * gains for rows in batch))


def _corrupt_side(batch: StandardBatch, rng: np.random.Generator) -> StandardBatch:
    """Replace side by another signal's, noise or a constant; or shift, scale or perturb it."""
    side, count = batch.side, len(batch.side)
    amplitudes = 10 ** rng.uniform(-1.3, 0.7, (count, 1))
    noise, unrelated_side = rng.standard_normal(side.shape), np.roll(side, 1, 0)
    shifts = np.ceil(3 * amplitudes).astype(int) * rng.choice([-1, 1], (count, 1))
    shifted_indices = np.arange(side.shape[1]) + shifts
    corruptions = [
        unrelated_side,
        unrelated_side,
        amplitudes * noise,
        amplitudes * noise[:, :1] + 0 * side,
        np.take_along_axis(side, shifted_indices.clip(0, side.shape[1] - 1), 1),
        side * (1 + amplitudes * noise[:, :1]),
        side + amplitudes * noise[:, :1],
        side + amplitudes * noise,
    ]
    side = _interleave_rows(corruptions)
    return batch._replace(side=side.astype(np.float32))


def _interleave_rows(choices: list[Array]) -> Array:
    """Take row i from `choices[i % len(choices)]`."""
    return np.choose(np.arange(len(choices[0]))[:, None] % len(choices), choices)


def _fit_gate(outputs: ExpertOutputs, truth: Array, weights: Array) -> Array:
    """Minimise the blend's weighted squared error, which is quadratic in each side weight."""
    from scipy.optimize import minimize

    (blind, sided), features = outputs
    slope = np.vecdot(blind - truth, sided - blind) * weights.astype(float)
    curvature = compute_energies(sided - blind)[:, 0] * weights.astype(float)
    log_features = np.log(features.astype(float) + ENERGY_FLOOR)
    center = log_features.mean(0)

    def undo_centering(gate: Array) -> Array:
        return np.append(gate[0] - center @ gate[1:], gate[1:])

    def compute_loss(gate: Array) -> tuple[float, Array]:
        side_weight = decoder.compute_side_weight(undo_centering(gate), features.astype(float))[
            :, 0
        ]
        gradient = 2 * (slope + side_weight * curvature) * side_weight * (1 - side_weight)
        value = side_weight @ (2 * slope + side_weight * curvature) + GATE_RIDGE * gate @ gate
        total_gradient = np.append(gradient.sum(), gradient @ (log_features - center))
        return value, total_gradient + 2 * GATE_RIDGE * gate

    # The initial side weight falls as the experts differ. From zeros, it converges to 0 everywhere.
    initial_gate = np.zeros(1 + log_features.shape[1])
    initial_gate[1 - SIDE_FEATURE_COUNT], initial_gate[1 + BAND_COUNT] = -1, 1
    initial_gate[0] = -np.median((log_features - center) @ initial_gate[1:])
    gate = minimize(compute_loss, initial_gate, jac=True, method="BFGS").x
    return undo_centering(gate).astype(np.float32)


def _fit_error_weights(terms: Array, errors: Array, sample_weights: Array) -> Array:
    """Fit positive weights that minimise the Itakura-Saito divergence, which compares ratios.

    The updates are those of Févotte, Bertin and Durrieu (2009).
    """
    terms = terms.astype(float) + ENERGY_FLOOR**2
    weights = np.median(errors) / np.mean(terms, 0) / terms.shape[1]
    for _ in range(ERROR_ITERATIONS):
        inverse = 1 / (terms @ weights)
        weights *= np.sqrt(
            (sample_weights * errors * inverse**2) @ terms / ((sample_weights * inverse) @ terms)
        )
    return weights.clip(max=1e15).astype(np.float32)


def _fit_correction(
    features: Array, log_ratios: Array, sample_weights: Array, ridge: float
) -> dict[str, Array]:
    """Regress log(error / predicted error) on random features (Rahimi and Recht 2007)."""
    log_features, rng = np.log(features.astype(float) + ENERGY_FLOOR), np.random.default_rng(0)
    centered = log_features - log_features.mean(0)
    whitening = linear.compute_whitening(centered.T @ centered / len(log_features), 0.5)
    input_count = log_features.shape[1]
    axes = whitening @ rng.standard_normal((input_count, RANDOM_FEATURE_COUNT))
    axes /= np.sqrt(input_count)
    offsets = rng.standard_normal(RANDOM_FEATURE_COUNT) - log_features.mean(0) @ axes
    activations = np.tanh(log_features @ axes + offsets)
    weighted = activations.T * sample_weights
    sums = np.linalg.solve(
        weighted @ activations + ridge * np.eye(RANDOM_FEATURE_COUNT), weighted @ log_ratios
    )
    weights = {"axes": axes, "offsets": offsets, "sums": sums}
    return convert_weights_to_float32(weights)

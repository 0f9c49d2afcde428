"""VAMP (Rangan, Schniter and Fletcher 2019) with a spike-and-slab prior, for any spectrum.

It supports complex, non-negative and grouped signals, and side information. Every layer refits
the noise and the prior of each signal. docs/algorithms.md has the equations.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, exp, f32, log, sigmoid, sqrt
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import dot, fill, set_scaled
from sparsefold.operators.real_form import build_real_matrix
from sparsefold.priors.groups import Groups
from sparsefold.priors.spike_slab import (
    MIN_INCLUSION_PROBABILITY,
    compute_centered_slab_moments,
    compute_side_mask,
    compute_slab_moments,
    estimate_slab_variance,
    logit,
    truncate_slab,
)
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import SCENE_BATCH_SIZE
from sparsefold.solvers.error_estimation import estimate_relative_error
from sparsefold.solvers.estimates import DENSE, NOISY, UNCONVERGED, Estimates
from sparsefold.solvers.problem import Problem
from sparsefold.solvers.vamp_parameters import (
    DAMPING,
    EXACT_ERROR,
    HARD_ERROR,
    INITIAL_NOISE_RATIO,
    INITIAL_SIDE_DENSITY,
    MAX_DENSITY,
    MAX_LOAD_RATIO,
    MAX_NOISE_RATIO,
    MAX_ONSAGER,
    MAX_SIDE_DENSITY,
    MIN_DENSITY_OFF_SIDE,
    MIN_NOISE_RATIO,
    MIN_ONSAGER,
    MIN_SIDE_DENSITY,
    MIN_TOLERANCE,
    MOVE_ERROR_RATIO,
    SINGULAR_VALUE_CUTOFF,
    SLOW_LOAD_RATIO,
    VARIANCE_INFLATION,
    compute_tolerance,
    estimate_side_density,
)

# A square A fits any y, so without this floor on w/τ all noise would be attributed to the signal.
MIN_NOISE_RATIO_SQUARE = 0.3
MIN_NOISE_ROWS = 8  # rows beyond the rank that suffice to estimate the noise without that floor
MIN_LAYERS = 3  # before the stopping rule applies
UNDAMPED_LAYERS = 10  # later layers use DAMPING
FLOAT32_ERROR = 1e-12  # the squared error of u that rounding causes, for ‖y‖ = 1
# Indices into a row of `VampBatch.scalars`.
(
    Z_VARIANCE,  # τ
    NOISE_RATIO,  # w/τ
    U_VARIANCE,  # σ²
    DENSITY,
    SIDE_DENSITY,
    EFFECTIVE_ROWS,  # (Σd)² / Σd²
    OUT_OF_RANGE_ENERGY,  # of y outside the range of A
    MIN_NOISE,
) = range(8)


class VampProblem(NamedTuple):
    """In real form: the imaginary part of entry j is at j + `entry_count`."""

    power: Array  # s²
    noise_row_count: int  # rows of A beyond its rank, which measure only noise
    entry_count: int
    log_odds: Array
    prior_fractions: Array  # of its entry's or group's prior log-odds that each number carries
    labels: Array  # each number's group; empty without groups
    error_weights: Array
    nonnegative: bool
    max_layers: int


class VampBatch(NamedTuple):
    """Signals scaled to ‖y‖ = 1. The first `pending_count[0]` of `rows` need another layer."""

    whitened: Array  # Uᵀy / s
    side: Array  # with unit norm; (N, 0) without side information
    side_mask: Array
    x: Array
    scalars: Array
    z: Array  # in the order of `rows`
    rows: Array
    pending_count: Array
    layer: Array  # (1,), counted from 0


class EntryPosterior(NamedTuple):
    probability: Array  # of being active; it holds the log-odds while they are accumulated
    mean: Array  # if active, as is the variance
    variance: Array
    group_log_odds: Array


class Vamp(RecoveryAlgorithm):
    """Stops by `vamp_parameters.compute_tolerance`, or after `max_layers`.

    A result with more than `max_support` active entries in each snapshot gets an infinite error.
    """

    def __init__(self, problem: Problem, max_layers: int, max_support: float | None = None) -> None:
        operator, prior, n = problem.dense, problem.prior, problem.sensing.shape[1]
        self.prior, self.factors, self.max_support = prior, operator.factors, max_support
        self.part_count, self.snapshot_count = 1 + prior.is_complex, problem.snapshot_count or 1
        self.batch_size = SCENE_BATCH_SIZE if self.snapshot_count > 1 else None
        left, power, right = operator.svd.truncate(SINGULAR_VALUE_CUTOFF)
        if prior.is_complex:
            left, right = build_real_matrix(left), build_real_matrix(right)
            power = np.tile(power, 2)
        self.left, self.right = left, right.astype(f32)
        groups = prior.penalty.groups or (Groups(np.arange(n)) if problem.is_grouped else None)
        copy_count = self.part_count * self.snapshot_count
        group_sizes = groups.sizes[groups.labels] if groups else np.ones(n)
        log_odds = np.zeros(n) if prior.log_odds is None else prior.log_odds
        self.kernel_problem = VampProblem(
            power=np.tile(power, self.snapshot_count).astype(f32),
            noise_row_count=(len(left) - len(power)) * self.snapshot_count,
            entry_count=n * (copy_count if groups else 1),
            log_odds=np.tile(log_odds, copy_count).astype(f32),
            prior_fractions=np.tile(1 / (copy_count * group_sizes), copy_count).astype(f32),
            labels=np.tile(groups.labels if groups else [], copy_count).astype(np.uint32),
            error_weights=np.tile(problem.error_weights, copy_count),
            nonnegative=prior.penalty.nonnegative,
            max_layers=max_layers,
        )

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        y_norms, problem = np.linalg.norm(y, axis=1, keepdims=True), self.kernel_problem
        batch = self._create_batch(y / y_norms, y_norms[:, 0], side)
        posterior = EntryPosterior(*np.zeros((4, batch.x.shape[1]), f32))
        residuals, corrections = np.zeros_like(batch.whitened), np.empty_like(batch.z)
        outputs = estimates.error, estimates.iterations, estimates.cause
        weigh_residuals = _weigh_residuals.bind(problem, batch, residuals)
        denoise = _denoise.bind(problem, batch, corrections, posterior, *outputs)
        rank, n = self.right.shape
        while count := batch.pending_count[0]:
            raise_if_cancelled()
            snapshot_residuals = residuals[:count].reshape(-1, rank)
            if batch.layer[0]:
                np.matmul(batch.z[:count].reshape(-1, n), self.right.T, out=snapshot_residuals)
            weigh_residuals()
            np.matmul(snapshot_residuals, self.right, out=corrections[:count].reshape(-1, n))
            denoise()
            batch.layer[0] += 1
        x = batch.x.reshape(-1, n)
        x = (merge_complex(x) if self.prior.is_complex else x) * self.factors
        estimates.x[:] = x.reshape(estimates.x.shape) * y_norms
        if self.max_support is not None:
            support_sizes = np.count_nonzero(estimates.x, 1) / self.snapshot_count
            estimates.error[support_sizes > self.max_support] = np.inf

    def _create_batch(self, y: Array, y_norms: Array, side: Array | None) -> VampBatch:
        count, n, power = len(y), len(self.kernel_problem.log_odds), self.kernel_problem.power
        y = y.reshape(-1, len(self.left) // self.part_count)
        y = split_complex(y) if self.prior.is_complex else y
        projected = (y @ self.left).reshape(count, -1)
        scalars = np.zeros((count, 8))
        scalars[:, NOISE_RATIO] = INITIAL_NOISE_RATIO
        scalars[:, SIDE_DENSITY] = INITIAL_SIDE_DENSITY
        scalars[:, DENSITY] = min(self.prior.density, 0.3 * len(power) / n)
        scalars[:, OUT_OF_RANGE_ENERGY] = (1 - np.vecdot(projected, projected)).clip(min=0)
        scalars[:, MIN_NOISE] = np.square((self.prior.noise or 0) / y_norms) / self.part_count
        unit_side = side_mask = np.zeros((count, 0))
        if side is not None:
            side = np.divide(side, self.factors, out=np.zeros_like(side), where=self.factors > 0)
            side /= np.linalg.norm(side, axis=1, keepdims=True) + 1e-300
            log_energy = np.log(np.square(np.abs(side)) + 1e-30)
            side_mask = compute_side_mask(log_energy, log_energy.mean(1, keepdims=True))
            side_mask = np.tile(side_mask, self.part_count)
            unit_side = split_complex(side) if self.prior.is_complex else side
        return VampBatch(
            whitened=np.ascontiguousarray(projected / np.sqrt(power), f32),
            side=np.ascontiguousarray(unit_side, f32),
            side_mask=np.ascontiguousarray(side_mask, f32),
            x=np.zeros((count, n), f32),
            scalars=scalars,
            z=np.zeros((count, n), f32),
            rows=np.arange(count),
            pending_count=np.array([count]),
            layer=np.array([0]),
        )


@Kernel
def _weigh_residuals(problem: VampProblem, batch: VampBatch, residuals: Array) -> None:
    """Replace Vᵀz in `residuals` by c·d·r, with r = y − Vᵀz, d = s² / (s² + w/τ) and c = n / Σd."""
    power, n = problem.power, batch.x.shape[1]
    for index in range(batch.pending_count[0]):
        r, scalars = residuals[index], batch.scalars[batch.rows[index]]
        y, ratio = batch.whitened[batch.rows[index]], f32(scalars[NOISE_RATIO])
        observed = expected = information = f32(0)
        for i in range(len(r)):
            r[i] = y[i] - r[i]
            weight = f32(1) / ((power[i] + ratio) * (power[i] + ratio))
            observed += weight * power[i] * r[i] * r[i]
            expected += weight * power[i]
            information += weight
        if batch.layer[0]:
            # One Fisher-scoring step on w/τ for r² ≈ τ + w/s², with τ from the denoiser.
            previous = scalars[NOISE_RATIO]
            noise_row_weight = 1 / (previous * previous) if problem.noise_row_count else 0.0
            total_observed = observed + noise_row_weight * scalars[OUT_OF_RANGE_ENERGY]
            score = total_observed / scalars[Z_VARIANCE] - expected
            estimate = score / (information + noise_row_weight * problem.noise_row_count)
            estimate = clip_min(estimate, scalars[MIN_NOISE] / scalars[Z_VARIANCE])
            if len(r) == n and problem.noise_row_count < MIN_NOISE_ROWS:
                estimate = clip_min(estimate, MIN_NOISE_RATIO_SQUARE)
            estimate = clip_min(estimate, MIN_NOISE_RATIO * power[-1])
            ratio = f32(clip_max(estimate, MAX_NOISE_RATIO * power[0]))
        z_variance = gain_sum = gain_square_sum = gain_deficit = f32(0)
        for i in range(len(r)):
            inverse = f32(1) / (power[i] + ratio)
            z_variance += inverse * power[i] * r[i] * r[i]
            gain_sum += inverse * power[i]
            gain_square_sum += inverse * power[i] * inverse * power[i]
            gain_deficit += inverse * ratio  # rank − Σd, without cancellation
            r[i] *= inverse * power[i]
        set_scaled(r, f32(n) / gain_sum, r)
        scalars[NOISE_RATIO], scalars[EFFECTIVE_ROWS] = ratio, gain_sum * gain_sum / gain_square_sum
        z_variance = clip_min(z_variance, scalars[MIN_NOISE] * gain_deficit / ratio) / len(r)
        scalars[U_VARIANCE] = (
            z_variance * (gain_deficit + (n - len(r))) / gain_sum + FLOAT32_ERROR / n
        )


@Kernel
def _denoise(
    problem: VampProblem,
    batch: VampBatch,
    corrections: Array,
    posterior: EntryPosterior,
    errors: Array,
    iterations: Array,
    causes: Array,
) -> None:
    """x = E[x | u] for u = z + correction; z = (x − α·u) / (1 − α), with α = Var[x | u] / σ²."""
    probability, mean, n = posterior.probability, posterior.mean, batch.x.shape[1]
    layer, count, batch.pending_count[0] = batch.layer[0], batch.pending_count[0], 0
    for index in range(count):
        row, u, z = batch.rows[index], corrections[index], batch.z[index]
        x, scalars = batch.x[row], batch.scalars[row]
        for j in range(n):
            u[j] += z[j]
        _update_posterior(problem, batch, row, u, posterior)
        active_count = variance = energy = squared_update = f32(0)
        for j in range(n):
            estimate = probability[j] * mean[j]
            active_count += probability[j]
            variance += estimate * (mean[j] - estimate) + probability[j] * posterior.variance[j]
            energy += estimate * estimate
            squared_update += (estimate - x[j]) * (estimate - x[j])
            x[j] = estimate
        _update_densities(batch, row, probability, active_count)
        error = clip_min(variance, MOVE_ERROR_RATIO * squared_update) / (energy + 1e-10)
        load = variance / scalars[U_VARIANCE]  # the number of entries that y must determine
        if len(problem.power) < n and load > MAX_LOAD_RATIO * len(problem.power):
            error = np.inf
        tolerance = compute_tolerance(load / scalars[EFFECTIVE_ROWS])
        tolerance = tolerance if error < HARD_ERROR else MIN_TOLERANCE
        has_converged = (
            error < EXACT_ERROR or squared_update < tolerance * clip_max(error, 1) * energy
        )
        if (
            (has_converged and layer >= MIN_LAYERS)
            or layer == problem.max_layers - 1
            or not energy < 1e12
        ):
            errors[row] = _finalize(
                problem, batch, row, u, probability, active_count, variance, error
            )
            is_dense = load > SLOW_LOAD_RATIO * scalars[EFFECTIVE_ROWS]
            iterations[row] = layer + 1
            causes[row] = DENSE if is_dense else NOISY if has_converged else UNCONVERGED
            continue
        alpha = clip_max(clip_min(load / n, MIN_ONSAGER), MAX_ONSAGER)
        damping = 1.0 if layer < UNDAMPED_LAYERS else DAMPING
        gain = f32(damping / (1 - alpha))
        for j in range(n):
            u[j] = (x[j] - f32(alpha) * u[j]) * gain + f32(1 - damping) * z[j]
        set_scaled(batch.z[batch.pending_count[0]], f32(1), u)
        z_variance = scalars[U_VARIANCE] * alpha / (1 - alpha)
        if damping < 1:
            z_variance *= exp((1 - damping) * log(scalars[Z_VARIANCE] / z_variance))
            z_variance *= 1.0 if error < HARD_ERROR else VARIANCE_INFLATION
        scalars[Z_VARIANCE], batch.rows[batch.pending_count[0]] = z_variance, row
        batch.pending_count[0] += 1


@mark_jitable
def _update_posterior(
    problem: VampProblem, batch: VampBatch, row: int, u: Array, posterior: EntryPosterior
) -> None:
    log_odds, mean, variance = posterior.probability, posterior.mean, posterior.variance
    scalars, n, fractions = batch.scalars[row], len(u), problem.prior_fractions
    noise, density = f32(scalars[U_VARIANCE]), f32(scalars[DENSITY])
    if batch.side.shape[1]:
        # The slab is centred on the multiple of `side` that best fits u, with that fit's variance.
        side, mask = batch.side[row], batch.side_mask[row]
        extra_density = f32(scalars[SIDE_DENSITY]) - density
        gain, mask_count, misfit = dot(side, u), f32(1), f32(0)
        for j in range(n):
            mask_count += mask[j]
            misfit += mask[j] * (u[j] - gain * side[j]) * (u[j] - gain * side[j])
        on_side = estimate_slab_variance(misfit / mask_count, noise, density + extra_density)
        mean_density = density + extra_density * mask_count / f32(n)
        off_side = estimate_slab_variance(dot(u, u) / f32(n), noise, mean_density)
        for j in range(n):
            # The clip keeps LLVM from reassociating this sum, which would cancel a small `on_side`.
            slab_variance = off_side * clip_min(f32(1) - mask[j], 0) + on_side * mask[j]
            evidence, mean[j], variance[j] = compute_centered_slab_moments(
                u[j], gain * side[j], slab_variance, noise
            )
            prior = logit(density + extra_density * mask[j])
            log_odds[j] = evidence + fractions[j] * (prior + problem.log_odds[j])
    else:
        slab_variance = estimate_slab_variance(dot(u, u) / f32(n), noise, density)
        prior = logit(density)
        for j in range(n):
            evidence, mean[j], variance[j] = compute_slab_moments(u[j], slab_variance, noise)
            log_odds[j] = evidence + fractions[j] * (prior + problem.log_odds[j])
    if problem.nonnegative:
        for j in range(n):
            log_odds[j], mean[j], variance[j] = truncate_slab(log_odds[j], mean[j], variance[j])
    real, imaginary = log_odds[: problem.entry_count], log_odds[problem.entry_count :]
    for j in range(len(imaginary)):
        real[j] = imaginary[j] = real[j] + imaginary[j]
    labels, group_log_odds = problem.labels, posterior.group_log_odds
    fill(group_log_odds[: len(labels)], 0)
    for j in range(len(labels)):
        group_log_odds[labels[j]] += log_odds[j]
    for j in range(len(labels)):
        log_odds[j] = group_log_odds[labels[j]]
    for j in range(n):
        log_odds[j] = sigmoid(log_odds[j])


@mark_jitable
def _update_densities(batch: VampBatch, row: int, probability: Array, active_count: float) -> None:
    """Take one step of expectation-maximisation."""
    n, mask, mask_count, active_on_side = len(probability), batch.side_mask[row], f32(0), f32(0)
    for j in range(len(mask)):
        mask_count += mask[j]
        active_on_side += mask[j] * probability[j]
    min_density = MIN_DENSITY_OFF_SIDE if len(mask) else 0.5 / n
    density = (active_count - active_on_side) / (n - mask_count + 1)
    batch.scalars[row, DENSITY] = clip_max(clip_min(density, min_density), MAX_DENSITY)
    side_density = clip_min(estimate_side_density(active_on_side, mask_count), MIN_SIDE_DENSITY)
    batch.scalars[row, SIDE_DENSITY] = clip_max(side_density, MAX_SIDE_DENSITY)


@mark_jitable
def _finalize(
    problem: VampProblem,
    batch: VampBatch,
    row: int,
    u: Array,
    probability: Array,
    active_count: float,
    variance: float,
    squared_error: float,
) -> float:
    """Set improbable entries to 0, and return the relative error in the caller's units."""
    x, scalars, weights = batch.x[row], batch.scalars[row], problem.error_weights
    energy = total_weight = f32(0)
    for j in range(len(x)):
        x[j] = x[j] if probability[j] > f32(MIN_INCLUSION_PROBABILITY) else f32(0)
        energy += weights[j] * x[j] * x[j]
        total_weight += weights[j]
    if batch.side.shape[1] or len(problem.labels):
        return sqrt(clip_min(squared_error, variance / len(x) * total_weight / energy))
    noise, prior = f32(scalars[U_VARIANCE]), f32(logit(scalars[DENSITY]))
    error = estimate_relative_error(x, u, noise, prior, active_count, weights)
    return clip_min(sqrt(squared_error), error)

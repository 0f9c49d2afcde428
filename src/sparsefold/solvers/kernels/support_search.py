"""The kernel of Bayesian pursuit: a local search for the most probable support.

It hill-climbs by adding and removing single entries. It then excludes each active entry in turn
and climbs again. A better support replaces the current one; a worse one is an alternative whose
probability adds to the error estimate.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, exp, f32, log, sigmoid
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import dot, fill, find_argmax, set_scaled, square_magnitude
from sparsefold.priors.spike_slab import MIN_INCLUSION_PROBABILITY, logit
from sparsefold.solvers.kernels.tableau import (
    LOG_DETERMINANT,
    MISFIT,
    RIDGE,
    ColumnProducts,
    Tableau,
    add_entry,
    clear_tableau,
    combine_gram_rows,
    copy_tableau,
    remove_entry,
)

EXCLUDED_LOG_ODDS = -1e30  # stands for −∞, and is finite in float32
MIN_GAIN = 0.01  # in log-probability, for a move to be made
MIN_MISFIT = 1e-12  # the smallest ‖r‖², for ‖y‖ = 1, that the Gram matrix resolves
EXACT_MISFIT = 1e-10  # a smaller ‖r‖² counts as an exact fit
MIN_INEXACT_MISFIT = 1e-7  # any other ‖r‖² counts as at least this, whose ridge keeps Σ accurate
MIN_SCHUR_COMPLEMENT = 1e-8  # a column closer to the active span would make Σ inaccurate
MAX_REFITS = 12  # of the noise and the prior, in each sweep
MAX_SWEEPS = 8  # each excludes every active entry once
MAX_REPLACEMENTS = 8  # entries that a climb may add instead of an excluded one
MAX_NOISE_REDUCTION = 30  # the first climb assumes a noise of at least the residual over this
TEMPERATURE = 1.25  # divides the log-odds of alternatives, because the search visits only some
NOISE, VARIANCE, LOG_ODDS, MIN_NOISE, MOVE_COUNT = range(5)  # indices into `SearchState.scalars`


class SearchProblem(NamedTuple):
    products: ColumnProducts
    error_weights: Array  # (n,)
    m: int
    likelihood_scale: float  # ½ for real numbers and 1 for complex ones
    nonnegative: bool
    stop_flag: Array


class SearchState(NamedTuple):
    current: Tableau
    best: Tableau
    scalars: Array  # the signal's prior, noise and move count
    log_odds: Array  # what each entry adds to scalars[LOG_ODDS]
    candidate_log_odds: Array  # the same, or EXCLUDED_LOG_ODDS for active and excluded entries
    scores: Array
    entries: Array
    alternative_gains: Array  # in log-probability, of the alternatives visited so far
    x: Array
    alternative: Array


class SearchBatch(NamedTuple):
    """Signals scaled to ‖y‖ = 1. The search starts from the support of `x`, and overwrites it."""

    b: Array  # Aᴴy
    log_odds: Array  # one row for each signal, or one for all
    noise_bounds: Array  # (N, 2): the minimum noise variance, and the maximum initial one
    x: Array
    evidence: Array  # log p(y, support), up to a constant
    noise_error: Array  # the weighted squared error if the support is correct
    support_error: Array  # the error that alternative supports add
    move_counts: Array
    max_misfit: Array  # a larger ‖y − A x‖² means that rounding has corrupted Σ


@Kernel
def search_supports(problem: SearchProblem, state: SearchState, batch: SearchBatch) -> None:
    for row in range(len(batch.b)):
        b, x, count = batch.b[row], batch.x[row], 0
        set_scaled(state.log_odds, f32(1), batch.log_odds[row % len(batch.log_odds)])
        for j in range(len(x)):
            if x[j] != 0 and count < len(state.current.support) - 1:
                state.entries[count] = j
                count += 1
        state.scalars[MOVE_COUNT], state.scalars[VARIANCE] = 0, 1 / (count + 1)
        state.scalars[MIN_NOISE] = batch.noise_bounds[row, 0] + MIN_MISFIT / problem.m
        _rebuild_tableau(problem, state, b, count, 1e-4 / problem.m)
        noise = _estimate_noise(problem, state)
        noise = clip_min(clip_max(noise, batch.noise_bounds[row, 1]), noise / MAX_NOISE_REDUCTION)
        noise = clip_min(noise, MIN_INEXACT_MISFIT / problem.m)
        for _ in range(MAX_SWEEPS):
            _climb_and_refit(problem, state, b, noise)
            has_improved, batch.support_error[row] = _search_alternatives(problem, state, x)
            noise = _estimate_noise(problem, state)
            if not has_improved:
                break
        batch.max_misfit[row] = 10 * state.current.scalars[MISFIT]
        batch.noise_error[row], undetected_error = _estimate_local_errors(problem, state)
        batch.support_error[row] += undetected_error / 2  # the alternatives cover about half of it
        batch.evidence[row] = _compute_evidence(problem, state)
        batch.move_counts[row] = state.scalars[MOVE_COUNT]


@mark_jitable
def _rebuild_tableau(
    problem: SearchProblem, state: SearchState, b: Array, count: int, noise: float
) -> None:
    """Activate the first `count` of `state.entries` under the noise variance `noise`."""
    state.scalars[NOISE] = clip_min(noise, state.scalars[MIN_NOISE])
    state.scalars[LOG_ODDS] = logit((count + 1) / (len(b) + 2))
    clear_tableau(state.current, b, state.scalars[NOISE] / state.scalars[VARIANCE])
    for i in range(count):
        add_entry(state.current, problem.products, state.entries[i])
    _reset_candidates(state)


@mark_jitable
def _reset_candidates(state: SearchState) -> None:
    set_scaled(state.candidate_log_odds, f32(1), state.log_odds)
    for i in range(state.current.size[0]):
        state.candidate_log_odds[state.current.support[i]] = EXCLUDED_LOG_ODDS


@mark_jitable
def _estimate_noise(problem: SearchProblem, state: SearchState) -> float:
    current, k = state.current, state.current.size[0]
    misfit = current.scalars[MISFIT] - current.scalars[RIDGE] * dot(current.mean[:k], current.mean)
    misfit = misfit if misfit < EXACT_MISFIT else clip_min(misfit, MIN_INEXACT_MISFIT)
    return clip_min(misfit / (problem.m - k), state.scalars[MIN_NOISE])


@mark_jitable
def _climb_and_refit(problem: SearchProblem, state: SearchState, b: Array, noise: float) -> None:
    """Alternately climb and refit the noise and the prior, until the noise is stable."""
    current = state.current
    for _ in range(MAX_REFITS):
        k = current.size[0]
        # ‖x‖² is near ‖y‖² unless entries cancel, which the prior should not encourage.
        energy = clip_max(clip_min(dot(current.mean[:k], current.mean), 0.1), 2)
        state.scalars[VARIANCE] = energy / (k + 0.5)
        for i in range(k):
            state.entries[i] = current.support[i]
        _rebuild_tableau(problem, state, b, k, noise)
        _climb(problem, state, 4 * len(current.support))
        noise = _estimate_noise(problem, state)
        if 0.7 < noise / state.scalars[NOISE] < 1.4:
            break


@mark_jitable
def _climb(problem: SearchProblem, state: SearchState, max_additions: int) -> None:
    """Remove the least probable entry, or else add the most probable one, while that gains."""
    current = state.current
    while not problem.stop_flag[0]:
        min_gain, removed, has_negative, min_schur = -MIN_GAIN, -1, False, 1.0
        for i in range(current.size[0]):
            schur = 1 / current.inverse[i, i].real
            min_schur = clip_max(min_schur, schur)
            fit = square_magnitude(current.mean[i]) * schur / state.scalars[NOISE]
            gain = problem.likelihood_scale * (fit - log(schur / current.scalars[RIDGE]))
            gain += state.scalars[LOG_ODDS] + state.log_odds[current.support[i]]
            if problem.nonnegative and current.mean[i].real < 0:
                gain, has_negative = -EXCLUDED_LOG_ODDS * current.mean[i].real - 1, True
            if gain < min_gain:
                min_gain, removed = gain, i
        if removed >= 0:
            # An entry that became negative stays excluded, or the climb could cycle.
            j = current.support[removed]
            state.candidate_log_odds[j] = EXCLUDED_LOG_ODDS if has_negative else state.log_odds[j]
            remove_entry(current, problem.products, removed)
        else:
            is_full = current.size[0] == len(current.support) - 1
            if not max_additions or is_full or not min_schur > MIN_SCHUR_COMPLEMENT:
                return
            _score_additions(problem, state)
            j = find_argmax(state.scores)
            if j < 0 or state.scores[j] < MIN_GAIN:
                return
            max_additions -= 1
            state.candidate_log_odds[j] = EXCLUDED_LOG_ODDS
            add_entry(current, problem.products, j)
        state.scalars[MOVE_COUNT] += 1


@mark_jitable
def _score_additions(problem: SearchProblem, state: SearchState) -> None:
    """Set `state.scores` to the gain in log-probability from adding each entry."""
    q, complements, scores = state.current.q, state.current.schur, state.scores
    log_odds = state.candidate_log_odds
    scale, prior = f32(problem.likelihood_scale), f32(state.scalars[LOG_ODDS])
    precision, inverse_ridge = f32(1 / state.scalars[NOISE]), f32(1 / state.current.scalars[RIDGE])
    lower_bound = f32(0 if problem.nonnegative else -np.inf)
    for j in range(len(scores)):
        schur = f32(complements[j])
        fit = f32(square_magnitude(q[j])) * precision / schur - log(schur * inverse_ridge)
        is_valid = (f32(q[j].real) > lower_bound) & (schur > f32(MIN_SCHUR_COMPLEMENT))
        scores[j] = (
            scale * fit + prior + log_odds[j] + (f32(0) if is_valid else f32(EXCLUDED_LOG_ODDS))
        )


@mark_jitable
def _sum_log_odds(state: SearchState) -> float:
    total = 0.0
    for i in range(state.current.size[0]):
        total += state.log_odds[state.current.support[i]]
    return total


@mark_jitable
def _compute_log_probability(problem: SearchProblem, state: SearchState) -> float:
    """Return the log-probability of the support under the current noise and prior."""
    current = state.current
    deviance = current.scalars[MISFIT] / state.scalars[NOISE] + current.scalars[LOG_DETERMINANT]
    log_prior = _sum_log_odds(state) + current.size[0] * state.scalars[LOG_ODDS]
    return log_prior - problem.likelihood_scale * deviance


@mark_jitable
def _compute_evidence(problem: SearchProblem, state: SearchState) -> float:
    """Return the log-probability of the support, maximised over the noise and the density."""
    scalars, k, n = state.current.scalars, state.current.size[0], len(state.scores)
    deviance = problem.m * log(clip_min(scalars[MISFIT], MIN_MISFIT)) + scalars[LOG_DETERMINANT]
    density = (k + 1) / (n + 2)
    entropy = -k * log(density) - (n - k) * log(1 - density)
    return _sum_log_odds(state) - entropy - problem.likelihood_scale * deviance


@mark_jitable
def _scatter_mean(tableau: Tableau, x: Array) -> None:
    fill(x, 0)
    for i in range(tableau.size[0]):
        x[tableau.support[i]] = tableau.mean[i]


@mark_jitable
def _search_alternatives(
    problem: SearchProblem, state: SearchState, estimate: Array
) -> tuple[bool, float]:
    """Exclude each entry in turn. Return whether the support improved, and the support error.

    `estimate` receives the best x, moved towards each likely alternative by its probability.
    """
    current, x, alternative = state.current, state.x, state.alternative
    count = current.size[0]
    copy_tableau(state.best, current)
    _scatter_mean(current, x)
    _scatter_mean(current, estimate)
    for i in range(count):
        state.entries[i] = current.support[i]
    best, has_improved = _compute_log_probability(problem, state), False
    support_error = total_weight = 0.0
    for index in range(count):
        _reset_candidates(state)
        removed = -1
        for i in range(current.size[0]):
            removed = i if current.support[i] == state.entries[index] else removed
        state.alternative_gains[index] = np.inf
        if removed < 0 or problem.stop_flag[0]:
            continue
        error_weight = problem.error_weights[current.support[removed]]
        removed_energy = error_weight * square_magnitude(current.mean[removed])
        remove_entry(current, problem.products, removed)
        gain = _compute_log_probability(problem, state) - best
        swap_error = _estimate_swap_error(problem, state, gain, removed_energy)
        _climb(problem, state, MAX_REPLACEMENTS)
        gain = _compute_log_probability(problem, state) - best
        if gain > MIN_GAIN:
            copy_tableau(state.best, current)
            _scatter_mean(current, x)
            _scatter_mean(current, estimate)
            best, has_improved = best + gain, True
            continue
        is_new = gain > -30 * TEMPERATURE
        for earlier in range(index):
            is_new = is_new and abs(state.alternative_gains[earlier] - gain) > 1e-4
        if is_new:
            state.alternative_gains[index], weight = gain, sigmoid(gain)
            # For x ≥ 0 the weights sum to less than 1, which keeps `estimate` non-negative.
            available = 1 - total_weight * problem.nonnegative
            weight = weight * available if weight > MIN_INCLUSION_PROBABILITY else 0.0
            _scatter_mean(current, alternative)
            distance = 0.0
            for j in range(len(x)):
                distance += problem.error_weights[j] * square_magnitude(alternative[j] - x[j])
                estimate[j] += weight * (alternative[j] - x[j])
            swap_error = clip_min(swap_error, sigmoid(gain / TEMPERATURE) * distance)
            total_weight += weight
        support_error += swap_error
        copy_tableau(current, state.best)
    _reset_candidates(state)
    return has_improved, support_error


@mark_jitable
def _estimate_swap_error(
    problem: SearchProblem, state: SearchState, removal_gain: float, removed_energy: float
) -> float:
    """Return the expected error over all single entries that could replace the removed one."""
    _score_additions(problem, state)
    total_odds = error = f32(0)
    for j in range(len(state.scores)):
        odds = exp(clip_max(clip_min(state.scores[j] + f32(removal_gain), -40), 10))
        total_odds += odds
        energy = f32(square_magnitude(state.current.q[j])) / f32(state.current.schur[j] ** 2)
        error += odds * (f32(removed_energy) + problem.error_weights[j] * energy)
    return error / (1 + total_odds)


@mark_jitable
def _estimate_local_errors(problem: SearchProblem, state: SearchState) -> tuple[float, float]:
    """Return the errors from noise on the support, and from undetected active entries."""
    current, noise, coupling = state.current, state.scalars[NOISE], state.alternative
    noise_error = undetected_error = 0.0
    fill(coupling, 0)  # the error on the support from a unit error on each other entry
    for i in range(current.size[0]):
        weight = problem.error_weights[current.support[i]]
        noise_error += weight * noise * current.inverse[i, i].real
        combine_gram_rows(problem.products, current.support, current.inverse[i], current.size[0])
        for j in range(len(coupling)):
            coupling[j] += weight * square_magnitude(problem.products.row[j])
    _score_additions(problem, state)
    for j in range(len(coupling)):
        energy = (square_magnitude(current.q[j]) / current.schur[j] + noise) / current.schur[j]
        undetected_error += (
            sigmoid(state.scores[j]) * energy * (problem.error_weights[j] + coupling[j].real)
        )
    return noise_error, undetected_error

"""The fastest algorithm, for real matrices with well-conditioned rows.

VAMP (Rangan, Schniter and Fletcher 2019) finds the support, with products that read only the
rows of the active entries. Least squares on that support, by conjugate gradients, then removes
the noise that whitening amplified. docs/algorithms.md has the equations.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.parallel import raise_if_cancelled, split_range
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, f32, sigmoid, sqrt
from sparsefold.compiled.kernels import Kernel, pack_arguments
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import (
    add_rows,
    allocate_padded,
    allocate_square,
    dot,
    fill,
    find_above,
    pack_bfloat16,
    pad_length,
    pad_rows,
    set_scaled,
)
from sparsefold.operators.dense import MAX_GRAM_COLUMNS
from sparsefold.priors.spike_slab import (
    MIN_INCLUSION_PROBABILITY,
    compute_slab_moments,
    estimate_slab_variance,
    logit,
)
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import CACHE_CHUNK_ENTRIES, MIN_BATCH_ROWS
from sparsefold.solvers.error_estimation import estimate_relative_error
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.matrix_properties import NEARLY_SQUARE_RATIO, estimate_residual_norms
from sparsefold.solvers.problem import Problem
from sparsefold.solvers.vamp_parameters import EXACT_ERROR, MAX_DENSITY

BATCH_ENTRIES = 1_300_000  # of x in each `solve` call; large, because it splits its own chunks
RAMP_SLOPE = 0.25  # of the inclusion probability in the log-odds: the sigmoid's slope at ½
MIN_RAMP_OFFSET = 0.1  # keeps the ramp at 0 for a small u, even under a dense prior
RAMP_ERROR_FACTOR = 1.5  # the ramp's true error divided by the error that its slope implies
MAX_RAMP_ONSAGER = 0.9  # of α
REFINEMENT_MSE = 2e-4  # below this squared error, VAMP stops and the refinement starts
COARSE_MSE = 5e-3  # the squared error that selects between the two stall ratios
STALL_RATIO = 0.55  # below COARSE_MSE, VAMP stops if a layer leaves more of the error than this
COARSE_STALL_RATIO = 0.85  # the same above COARSE_MSE, where dense signals converge slowly
CANDIDATE_LOG_ODDS = -3.0  # above these, an entry is a candidate in a refinement round
MIN_PROGRESS_RATIO = 0.5  # a round that leaves less of ‖r‖² than this is followed by another
CG_TOLERANCE = 0.003  # conjugate gradients stop when they can gain only this fraction of ‖r‖²
MAX_ERROR = 0.1  # a result with a larger relative error is rejected
SMALL_ERROR = 0.03  # the relative error that selects between the two support ratios
MAX_SUPPORT_RATIO = 0.45  # active entries for each measurement in an accepted result
MAX_SUPPORT_RATIO_NOISY = 0.12  # the same above SMALL_ERROR, where small entries resemble noise
MAX_LAYERS = 40  # of VAMP, before the refinement
MAX_ROUNDS = 12  # of the refinement
MAX_SELECTIONS = 4  # of the support, in each round
MAX_CG_ITERATIONS = 30  # for each selection
MIN_MISFIT_RATIO = 1e-7  # the smallest fraction of ‖r‖² that one float32 round resolves


class SparseVampProblem(NamedTuple):
    projector: Array  # P = A⁺A, (n, n) in bfloat16
    gram: Array  # AᵀA, (n, n)
    columns: Array  # Aᵀ, (n, m)
    factors: Array  # from unit columns to the caller's, (n,)
    error_weights: Array  # (n,)
    precision: Array  # for k = 0 … m, the squared norm of a column outside the span of k others
    rank: int
    density: float
    noise: float  # the variance, or 0 if it is unknown


class SparseVampBatch(NamedTuple):
    """A chunk scaled to ‖y‖ = 1. The first `pending_count[0]` of `rows` need another round."""

    y: Array
    y_norms: Array  # before scaling
    x: Array
    residuals: Array  # r, in the order of `rows`
    correlations: Array  # Aᵀr, likewise
    rows: Array
    pending_count: Array
    offset: Array  # (1,), the index of the chunk's first signal in the output


class Candidates(NamedTuple):
    """The entries that a round may fit, with x, q = Aᵀr and AᵀA restricted to them."""

    entries: Array
    gram: Array
    x: Array
    q: Array
    is_selected: Array  # 0 or 1
    direction: Array
    product: Array  # −gram·direction


class SparseVampState(NamedTuple):
    x: Array
    u: Array
    q: Array
    entries: Array  # scratch space for `add_rows`, as is the next
    coefficients: Array
    candidates: Candidates


class SparseVamp(RecoveryAlgorithm):
    """Stops when a round no longer halves ‖r‖². A rejected result gets an infinite error."""

    def __init__(self, problem: Problem) -> None:
        operator = problem.dense
        left, power, right = operator.svd
        self.batch_size = BATCH_ENTRIES // operator.shape[1]
        self.matrix, right = pad_rows(operator.matrix), right.astype(f32)
        self.pseudo_inverse = pad_rows((left / np.sqrt(power)).astype(f32) @ right)
        self.kernel_problem = SparseVampProblem(
            projector=pack_bfloat16(right.T @ right),
            gram=operator.gram_float32,
            columns=pad_rows(operator.matrix.T),
            factors=operator.factors,
            error_weights=pad_rows(problem.error_weights).clip(min=1e-20),
            precision=estimate_residual_norms(power, *operator.shape),
            rank=len(power),
            density=problem.prior.density,
            noise=(problem.prior.noise or 0.0) ** 2,
        )

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        is_small = problem.sensing.shape[1] <= MAX_GRAM_COLUMNS
        return problem.is_matrix and is_small and problem.prior.is_plain and not problem.is_grouped

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        m, n = y.shape[1], len(self.kernel_problem.factors)
        capacity = pad_length(min(m // 2, n))
        candidates = Candidates(
            allocate_padded(n, np.uint32),
            allocate_square(capacity),
            *allocate_padded((5, capacity), f32),
        )
        x, u, q, coefficients = allocate_padded((4, n), f32)
        state = SparseVampState(x, u, q, allocate_padded(n, np.uint32), coefficients, candidates)
        chunk_size = min(max(CACHE_CHUNK_ENTRIES // n, MIN_BATCH_ROWS), len(y))
        batch = SparseVampBatch(
            y=allocate_padded((chunk_size, m), f32),
            y_norms=np.zeros(chunk_size),
            x=allocate_padded((chunk_size, n), f32),
            residuals=allocate_padded((chunk_size, m), f32),
            correlations=allocate_padded((chunk_size, n), f32),
            rows=np.zeros(chunk_size, np.int64),
            pending_count=np.zeros(1, np.int64),
            offset=np.zeros(1, np.int64),
        )
        arguments = pack_arguments(self.kernel_problem, state, batch, estimates)
        find_supports = _find_supports.bind_packed(arguments)
        refine_supports = _refine_supports.bind_packed(arguments)
        for chunk in split_range(len(y), chunk_size):
            raise_if_cancelled()
            batch.offset[0] = chunk.start
            batch.pending_count[0] = count = chunk.stop - chunk.start
            batch.y_norms[:count] = np.sqrt(compute_squared_norms(y[chunk]))
            unit_y = batch.y[:count, :m]
            np.multiply(y[chunk], 1 / batch.y_norms[:count, None], out=unit_y, casting="same_kind")
            np.matmul(unit_y, self.pseudo_inverse, out=batch.x[:count])
            find_supports()
            for _ in range(MAX_ROUNDS):
                if count := batch.pending_count[0]:
                    residuals = batch.residuals[:count, :m]
                    np.matmul(residuals, self.matrix, out=batch.correlations[:count])
                    refine_supports()


@Kernel
def _find_supports(
    problem: SparseVampProblem, state: SparseVampState, batch: SparseVampBatch, estimates: Estimates
) -> None:
    """Replace A⁺y in `batch.x` by VAMP's estimate or, for a nearly square A, by 0."""
    for row in range(batch.pending_count[0]):
        x, estimates.error[batch.offset[0] + row] = batch.x[row], np.inf
        if problem.rank < NEARLY_SQUARE_RATIO * len(problem.factors):
            estimates.iterations[batch.offset[0] + row] = _run_layers(problem, state, x)
        set_scaled(x, f32(1), state.x)
    # A separate loop, so that each loop's matrix stays in cache.
    for row in range(batch.pending_count[0]):
        _enqueue_residual(problem, state, batch, row, row)


@mark_jitable
def _subtract_product(total: Array, rows: Array, x: Array, state: SparseVampState) -> None:
    """total −= x @ rows, for a sparse `x`."""
    count = find_above(x, 0, state.entries)
    for i in range(count):
        state.coefficients[i] = -x[state.entries[i]]
    add_rows(total, rows, state.entries, state.coefficients, count)


@mark_jitable
def _enqueue_residual(
    problem: SparseVampProblem, state: SparseVampState, batch: SparseVampBatch, row: int, index: int
) -> None:
    """Store the residual of signal `row` at position `index` of the pending rows."""
    set_scaled(batch.residuals[index], f32(1), batch.y[row])
    _subtract_product(batch.residuals[index], problem.columns, batch.x[row], state)
    batch.rows[index] = row


@mark_jitable
def _run_layers(problem: SparseVampProblem, state: SparseVampState, b: Array) -> int:
    """Run VAMP from b = A⁺y until it stalls. Store x in `state`, and return the layer count."""
    x, u, q = state.x, state.u, state.q
    n, rank = len(problem.factors), problem.rank
    c = n / rank
    set_scaled(q, f32(1), b)
    set_scaled(u, f32(c), b)
    energy, density = dot(q, q) / rank + 1e-20, problem.density
    noise, previous_noise = (c - 1) * energy, np.inf
    for layer in range(1, MAX_LAYERS + 1):
        slab_variance = estimate_slab_variance(energy + noise, noise, density)
        evidence, wiener_gain, _ = compute_slab_moments(1.0, slab_variance, noise)
        # The inclusion probability is a ramp in u², not a sigmoid, so that most of x is exactly 0.
        curvature = 0.5 * wiener_gain / noise
        slope = f32(RAMP_SLOPE * curvature)
        intercept = 0.5 + RAMP_SLOPE * (logit(density) + evidence - curvature)
        offset = f32(clip_max(intercept, -MIN_RAMP_OFFSET))
        active_count = ramp_sum = f32(0)
        for j in range(len(u)):
            ramp = u[j] * u[j] * slope
            probability = clip_max(clip_min(ramp + offset, 0), 1)
            x[j] = u[j] * probability * f32(wiener_gain)
            active_count += probability
            ramp_sum += ramp if probability == ramp + offset else f32(0)
        stall_ratio = STALL_RATIO if n * noise < COARSE_MSE else COARSE_STALL_RATIO
        if (layer > 2 and noise > stall_ratio * previous_noise) or n * noise < REFINEMENT_MSE:
            break
        alpha = clip_max(wiener_gain * (active_count + 2 * ramp_sum) / n, MAX_RAMP_ONSAGER)
        density = clip_max(clip_min(active_count / n, 1 / n), MAX_DENSITY)
        onsager, gain = f32(alpha * (c - 1)), f32(1 / (1 - alpha))
        for j in range(len(q)):
            q[j] = b[j] + onsager * q[j]
        _subtract_product(q, problem.projector, x, state)
        misfit = f32(0)
        for j in range(len(q)):
            q[j] *= gain
            u[j] = (x[j] - f32(alpha) * u[j]) * gain + f32(c) * q[j]
            misfit += q[j] * q[j]
        z_variance = clip_max(RAMP_ERROR_FACTOR * noise * alpha / (1 - alpha), misfit / rank)
        noise, previous_noise = c * misfit / rank - z_variance + 1e-20, noise
    return layer


@Kernel
def _refine_supports(
    problem: SparseVampProblem, state: SparseVampState, batch: SparseVampBatch, estimates: Estimates
) -> None:
    """Run one refinement round on each pending signal."""
    m, n, candidates = len(problem.precision) - 1, len(problem.factors), state.candidates
    pending_count, batch.pending_count[0] = batch.pending_count[0], 0
    for index in range(pending_count):
        row, q = batch.rows[index], batch.correlations[index]
        x, output_row = batch.x[row], batch.offset[0] + row
        initial_misfit = dot(batch.residuals[index], batch.residuals[index]) + 1e-16
        estimates.iterations[output_row] += 1
        k = min(find_above(x, 0, state.entries) or int(problem.density * n / 2), m - 1)
        variance, precision = (dot(x, x) + initial_misfit) / max(k, 1), problem.precision[k]
        noise = initial_misfit / (m - k) / precision
        threshold = _compute_inclusion_threshold(k, n, variance, noise, CANDIDATE_LOG_ODDS)
        threshold = precision * sqrt(
            clip_max(threshold, _compute_detection_threshold(m - k, noise))
        )
        for j in range(len(x)):
            state.q[j] = q[j] if x[j] == 0 else f32(np.inf)
        count = find_above(state.q, threshold, candidates.entries)
        if count > min(len(candidates.x), m - 1):
            continue
        _gather_candidates(problem, candidates, count, x, q)
        misfit, k = _fit_candidates(problem, state, count, initial_misfit, variance)
        has_converged = misfit < EXACT_ERROR or misfit > MIN_PROGRESS_RATIO * initial_misfit
        y_norm = batch.y_norms[row]
        noise = clip_min(misfit / (m - k), problem.noise / (y_norm * y_norm))
        precision, prior = problem.precision[k], f32(logit((k + 0.5) / (n + 1)))
        noise = clip_min(noise, EXACT_ERROR / (m - k)) / precision
        if has_converged:
            _apply_posterior_mean(state, count, variance, noise, precision, prior)
        # Outside the candidates, q is approximated by scaling it with the residual norm.
        set_scaled(q, f32(sqrt(clip_min(misfit / initial_misfit, 0))), q)
        for a in range(count):
            x[candidates.entries[a]], q[candidates.entries[a]] = candidates.x[a], candidates.q[a]
        if not has_converged:
            _enqueue_residual(problem, state, batch, row, batch.pending_count[0])
            batch.pending_count[0] += 1
        else:
            for j in range(len(x)):
                state.u[j] = x[j] + q[j] * f32(1 / precision)
            error = estimate_relative_error(x, state.u, f32(noise), prior, k, problem.error_weights)
            max_ratio = MAX_SUPPORT_RATIO if error < SMALL_ERROR else MAX_SUPPORT_RATIO_NOISY
            if k > max_ratio * m or not error < MAX_ERROR:
                continue
            estimates.error[output_row] = error
            for j in candidates.entries[:count]:
                estimates.x[output_row, j] = x[j] * problem.factors[j] * y_norm


@mark_jitable
def _compute_inclusion_threshold(
    active_count: int, n: int, variance: float, noise: float, log_odds: float
) -> float:
    """Return the u² at which an entry's log-odds of being active equal `log_odds`."""
    prior = logit((active_count + 0.5) / (n + 1)) + compute_slab_moments(0.0, variance, noise)[0]
    return 2 * (noise + noise * noise / variance) * clip_min(log_odds - prior, 1.5)


@mark_jitable
def _compute_detection_threshold(degrees_of_freedom: int, noise: float) -> float:
    """Return the u² above which an entry is always tried, as missed entries inflate `noise`."""
    return clip_min(0.12 * degrees_of_freedom, 5) * noise


@mark_jitable
def _gather_candidates(
    problem: SparseVampProblem, candidates: Candidates, count: int, x: Array, q: Array
) -> None:
    entries, gram = candidates.entries, candidates.gram
    for a in range(pad_length(count)):
        candidates.x[a] = candidates.q[a] = candidates.is_selected[a] = 0
    for a in range(count):
        candidates.x[a], candidates.q[a] = x[entries[a]], q[entries[a]]
        source = problem.gram[entries[a]]
        for b in range(a + 1):
            gram[a, b] = gram[b, a] = source[entries[b]]


@mark_jitable
def _fit_candidates(
    problem: SparseVampProblem,
    state: SparseVampState,
    count: int,
    initial_misfit: float,
    variance: float,
) -> tuple[float, int]:
    """Alternate selection and least squares until stable. Return ‖r‖² and the support size."""
    x, q = state.candidates.x, state.candidates.q
    is_selected, direction = state.candidates.is_selected, state.candidates.direction
    m, n, width = len(problem.precision) - 1, len(problem.factors), pad_length(count)
    misfit, k = initial_misfit, find_above(x[:width], 0, state.entries)
    for selection in range(MAX_SELECTIONS):
        precision = problem.precision[k]
        noise = clip_min(misfit, EXACT_ERROR) / (m - k) / precision
        bound = _compute_inclusion_threshold(k, n, variance, noise, 0.0)
        threshold = f32(
            bound if selection else clip_max(bound, _compute_detection_threshold(m - k, noise))
        )
        selected_count = change_count = f32(0)
        for a in range(width):
            u = x[a] + q[a] * f32(1 / precision)
            is_active = f32(u * u > threshold)
            direction[a] = (is_active - f32(1)) * x[a]
            selected_count += is_active
            change_count += abs(is_active - is_selected[a])
            is_selected[a] = is_active
        k = int(selected_count)
        if change_count == 0:
            break
        if dot(direction[:width], direction):
            misfit += _step_along_direction(state, count, False)
        previous_slope = f32(np.inf)
        for _ in range(MAX_CG_ITERATIONS):
            slope = f32(0)
            for a in range(width):
                slope += is_selected[a] * q[a] * q[a]
            if slope < max(
                CG_TOLERANCE * misfit, MIN_MISFIT_RATIO * initial_misfit, EXACT_ERROR / 8
            ):
                break
            for a in range(width):
                direction[a] = is_selected[a] * q[a] + slope / previous_slope * direction[a]
            misfit += _step_along_direction(state, count, True)
            previous_slope = slope
    return clip_min(misfit, MIN_MISFIT_RATIO * initial_misfit), k


@mark_jitable
def _step_along_direction(state: SparseVampState, count: int, line_search: bool) -> float:
    """Take a unit step or, with `line_search`, the optimal step. Return the change in ‖r‖²."""
    x, q, gram = state.candidates.x, state.candidates.q, state.candidates.gram
    direction, product = state.candidates.direction, state.candidates.product
    width = pad_length(count)
    fill(product[:width], 0)
    _subtract_product(product[:width], gram, direction[:width], state)
    slope, curvature = dot(direction[:width], q), -dot(direction[:width], product)
    step = slope / curvature if line_search else f32(1)
    for a in range(width):
        x[a] += step * direction[a]
        q[a] = q[a] + step * product[a] if a < count else f32(0)
    return step * (step * curvature - 2 * slope)


@mark_jitable
def _apply_posterior_mean(
    state: SparseVampState,
    count: int,
    variance: float,
    noise: float,
    precision: float,
    prior: float,
) -> None:
    """Weight each candidate by its probability of being active."""
    x, q, direction = state.candidates.x, state.candidates.q, state.candidates.direction
    for a in range(pad_length(count)):
        u = x[a] + q[a] * f32(1 / precision)
        evidence, mean, _ = compute_slab_moments(u, f32(variance), f32(noise))
        probability = sigmoid(evidence + prior)
        is_active = probability > f32(MIN_INCLUSION_PROBABILITY)
        direction[a] = (probability * mean if is_active else f32(0)) - x[a]
    _step_along_direction(state, count, False)

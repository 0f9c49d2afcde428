"""The default solver for an operator: iterative thresholding with a validated threshold.

Each iteration is a gradient step with momentum, followed by the firm threshold of the minimax
concave penalty (Zhang 2010). The threshold decreases along a path. Held-out measurements select
it, and their misfit gives the error (Ward 2009). They also decide whether side information is
used. docs/algorithms.md has the equations.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.operators.base import BlockDiagonal, convert_to_operator
from sparsefold.operators.dense import invert_norms
from sparsefold.operators.rows import draw_gaussian_rows
from sparsefold.operators.scaled import DeflatedOperator, ScaledOperator, estimate_column_norms
from sparsefold.priors.groups import Groups
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import create_optional_lock
from sparsefold.solvers.error_estimation import normalize_by_truth
from sparsefold.solvers.estimates import AMBIGUOUS, DENSE, MAX_OK_ERROR, NOISY, Estimates
from sparsefold.solvers.portable import side_guidance
from sparsefold.solvers.portable.least_squares import run_conjugate_gradients
from sparsefold.solvers.problem import Problem

HELD_OUT_FRACTION = 0.06  # of the measurements; small enough to cost little accuracy
MAX_HELD_OUT = 600  # measurements
HELD_OUT_QUANTILE = 0.97  # measurements of a larger magnitude are never held out
MAX_THRESHOLD = 6.0  # in standard deviations of Aᴴr; a higher threshold only costs time
PATH_OVERSHOOT = 3.0  # the path ends this factor below the best threshold and one such deviation
MIN_THRESHOLD_RATIO = 1e-7  # of the initial threshold; float32 does not resolve a lower one
ALIGNED_NORM_RATIO = 0.9  # x is aligned to the wavelets if shifting raises its ℓ1 norm by 1 / this
PROBE_SUPPORT_RATIO = 0.05  # active entries of the null-space probe for each measurement
PROBE_ITERATIONS = 6  # of conjugate gradients on that probe
MAX_UNEXPLAINED_ENERGY = 0.8  # of the held-out measurements; with more, x is not sparse
DENSE_ITERATIONS = 10  # of conjugate gradients; stopping early regularises the dense estimate
MAX_GIL_BOUND_ENTRIES = 30_000  # for a shorter x, the Python overhead dominates
DENSE_SUPPORT_RATIO = 0.3  # with more active entries for each measurement, the cause is DENSE

MIN_GUIDE_SCORE = 2.5  # standard errors by which side information must lower the held-out misfit


class Guide(NamedTuple):
    """Side information in the units of the scaled operator, and how a path uses it."""

    side: Array  # (1, n)
    cutoff: float  # see `side_guidance.compute_cutoff`
    is_centered: bool  # shrink towards a fitted multiple of `side`, instead of towards 0


class PathSchedule(NamedTuple):
    threshold_decay: float  # in each step of the path
    concavity: float  # the multiple of the threshold above which nothing is shrunk
    tolerance: float  # a step ends when the update is this fraction of the total shrinkage
    max_iterations: int  # in each step
    max_momentum: float
    support_cost: float  # added to the validation score, times active entries / measurements
    final_concavity: float  # in the final step, which uses all measurements
    final_max_iterations: int
    cycle_spinning: bool = False  # shift the wavelets randomly in each iteration


INCOHERENT_SCHEDULE = PathSchedule(0.85, 2.0, 0.3, 25, 0.9, 1.0, 2.0, 80)
# A concave penalty would retain wrong columns among correlated ones, so this is the Lasso path.
COHERENT_SCHEDULE = PathSchedule(0.7, math.inf, 0.02, 100, 1.0, 0.0, 5.0, 300)
SPINNING_SCHEDULE = PathSchedule(0.82, 8.0, 0.6, 6, 0.7, 0.0, 8.0, 16, cycle_spinning=True)
# If a few measurements hold most of the energy, as in MRI, the first step gives the coarse signal.
SHORT_SPINNING_SCHEDULE = SPINNING_SCHEDULE._replace(max_iterations=1, final_max_iterations=8)


@dataclass
class ShrinkageState:
    x: Array  # (1, n), as is `point`
    point: Array  # x with momentum
    threshold: float
    iterations: int = 0
    momentum_age: int = 0  # iterations since the last restart
    active_count: int = 0
    marginal_count: int = 0  # active entries that barely exceed the threshold
    noise: float = np.inf  # the mean square of the held-out residuals
    score: float = np.inf
    misfits: Array | float = np.inf  # the absolute held-out residuals
    guide: Guide | None = None


class Shrinkage(RecoveryAlgorithm):
    """With a wavelet basis, the operator acts on the signal, whose coefficients are thresholded."""

    batch_size = 1

    def __init__(self, problem: Problem) -> None:
        self.penalty, self.noise = problem.prior.penalty, problem.prior.noise or 0
        operator = convert_to_operator(problem.sensing)
        self.wavelet, self.groups = problem.wavelet, self.penalty.groups
        if snapshot_count := problem.snapshot_count:
            operator, self.wavelet = operator @ self.wavelet if self.wavelet else operator, None
            self.groups = (self.groups or Groups(np.arange(operator.shape[1]))).tile(snapshot_count)
            operator = BlockDiagonal(operator, snapshot_count)
        (m, n), self.deflated = operator.shape, DeflatedOperator(operator)
        factors, self.axis_count = None, 0
        if self.wavelet:
            factors = np.full(n, np.mean(np.square(estimate_column_norms(self.deflated))) ** -0.5)
            self.axis_count = len(self.wavelet.signal_shape)
        self.operator = ScaledOperator(self.deflated, factors)
        self.step_size = 1 / self.operator.lipschitz_constant
        # A random matrix of this shape has ‖A‖ = 1 + √(n/m).
        is_coherent = self.operator.lipschitz_constant > 1.5 * (1 + np.sqrt(n / m)) ** 2
        self.schedule = COHERENT_SCHEDULE if is_coherent else INCOHERENT_SCHEDULE
        self._lock = create_optional_lock(n < MAX_GIL_BOUND_ENTRIES)

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return not problem.is_matrix

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        is_complex = y.dtype.kind == "c"
        for row, measurements in enumerate(self.deflated.deflate(y)):
            rows = slice(row, row + 1)
            with self._lock:
                guides = [] if side is None else self._create_guides(side[rows], is_complex)
                self._solve_signal(measurements[None], guides, estimates.select(rows))

    def _create_guides(self, side: Array, is_complex: bool) -> list[Guide]:
        side = side * invert_norms(self.operator.factors)
        if not side.any():
            return []
        side = (side / np.abs(side).max()).astype("F" if is_complex else "f")
        magnitudes = self._compute_magnitudes(self._analyze(side))
        cutoff = side_guidance.compute_cutoff(magnitudes, self.operator.shape[0])
        return [Guide(side, cutoff, is_centered) for is_centered in (False, True)]

    def _solve_signal(self, y: Array, guides: list[Guide], estimates: Estimates) -> None:
        m, factors, y_norm = y.size, self.operator.factors, np.linalg.norm(y)
        y = (y / y_norm).astype("F" if np.iscomplexobj(y) else "f")
        noise = (self.noise / y_norm) ** 2
        unguided, schedule = self._select_path(y, noise)
        guided = [self._follow_path(y, noise, schedule, guide) for guide in guides]
        better = [state for state in guided if _is_significantly_better(state, unguided)]
        state = min(better, key=lambda state: np.mean(state.misfits), default=unguided)
        if schedule.cycle_spinning:
            probe_error = self._estimate_null_space_error(state.x)
        else:
            probe_error = self._estimate_probe_error(y, noise, state)
        # Each active entry carries the noise, and two entries are missed for each marginal one.
        noise_error = state.noise * min(state.active_count + 2 * state.marginal_count + 1, m)
        error = max(noise_error, probe_error) * np.mean(np.square(factors))
        # The entry of a zero column is assumed to be as large as any other.
        unobserved_error = np.mean(factors == 0) / np.mean(factors > 0)
        energy = compute_squared_norms(state.x * factors) + 1e-300
        estimates.error[:] = normalize_by_truth(error / energy + unobserved_error)
        x, unexplained_energy = state.x, state.noise * m
        if unexplained_energy > MAX_UNEXPLAINED_ENERGY and not self.penalty.nonnegative:
            support = np.ones(x.shape, bool)  # unlike x, the dense estimate fits y
            x = run_conjugate_gradients(self.operator, y, 0 * x, support, DENSE_ITERATIONS)[0]
            estimates.error[:] = estimates.error.clip(min=MAX_UNEXPLAINED_ENERGY)
        estimates.x[:], estimates.iterations[:] = x * factors * y_norm, state.iterations
        is_ambiguous = probe_error > 4 * noise_error or unobserved_error > MAX_OK_ERROR**2
        is_dense = (
            unexplained_energy > MAX_UNEXPLAINED_ENERGY / 2
            or state.active_count > DENSE_SUPPORT_RATIO * m
        )
        estimates.cause[:] = DENSE if is_dense else AMBIGUOUS if is_ambiguous else NOISY

    def _select_path(self, y: Array, noise: float) -> tuple[ShrinkageState, PathSchedule]:
        """Return the better result with and without cycle spinning, and its schedule."""
        spun, schedule = None, self.schedule
        if self.wavelet and not self.groups:
            is_concentrated = compute_squared_norms(y[0, _list_holdout_candidates(y)]) < 0.5
            schedule = SHORT_SPINNING_SCHEDULE if is_concentrated else SPINNING_SCHEDULE
            spun = self._follow_path(y, noise, schedule)
        if spun and not self._is_aligned(spun.x):
            return spun, schedule
        state = self._follow_path(y, noise, self.schedule)
        return (spun, schedule) if spun and spun.noise < state.noise else (state, self.schedule)

    def _estimate_probe_error(self, y: Array, noise: float, state: ShrinkageState) -> float:
        """Return the squared error on a probe: a simulated signal that is similar to x.

        It reveals errors in the null space of A, which held-out measurements cannot.
        """
        rng, coefficients = np.random.default_rng(1), self._analyze(state.x)
        center = self._fit_guide(coefficients, state.guide, None)[0] if state.guide else 0.0
        coefficients = coefficients - center
        draws = rng.standard_normal(coefficients.shape, np.float32)
        is_signed = self.wavelet or not self.penalty.nonnegative
        probe = self._synthesize(center + coefficients * (np.sign if is_signed else np.abs)(draws))
        probe = self.penalty.project_feasible(probe)
        misfit = compute_squared_norms(y - self.operator.forward(state.x))[0]
        deviation = (misfit / max(y.size - state.active_count, y.size / 4)) ** 0.5
        y = self.operator.forward(probe) + deviation * draw_gaussian_rows(rng, y.shape, y.dtype)
        recovered = self._follow_path(y, noise, self.schedule, state.guide).x
        return float(compute_squared_norms(recovered - probe)[0])

    def _estimate_null_space_error(self, x: Array) -> float:
        """Solve a cheaper probe: least squares on the known support of its largest coefficients."""
        rng, m = np.random.default_rng(1), self.operator.shape[0]
        probe = self._analyze(x, rng.integers(2**16, size=self.axis_count))
        magnitudes = np.abs(probe)
        quantile = 1 - PROBE_SUPPORT_RATIO * min(m / probe.size, 1)
        support = magnitudes >= np.quantile(magnitudes, quantile)
        probe *= support * rng.choice(np.array([-1, 1], "f"), probe.shape)
        factors = np.full(probe.size, self.operator.factors[0])
        operator = ScaledOperator(self.deflated @ self.wavelet, factors)
        y = operator.forward(probe)
        recovered, _ = run_conjugate_gradients(operator, y, 0 * probe, support, PROBE_ITERATIONS)
        return float(compute_squared_norms(recovered - probe)[0])

    def _follow_path(
        self, y: Array, noise: float, schedule: PathSchedule, guide: Guide | None = None
    ) -> ShrinkageState:
        """Lower the threshold past the minimum of the held-out misfit, and finish there."""
        rng, m = np.random.default_rng(0), y.shape[1]
        held_out_count = int(np.clip(HELD_OUT_FRACTION * m, 1, MAX_HELD_OUT))
        held_out = rng.choice(_list_holdout_candidates(y), held_out_count, replace=False)
        backprojection = self.operator.adjoint(y)
        largest = float(self._compute_magnitudes(self._analyze(backprojection)).max())
        initial_threshold = self.step_size * largest + 1e-30
        state = ShrinkageState(
            0 * backprojection, 0 * backprojection, initial_threshold, noise=1 / m, guide=guide
        )
        best, decay = replace(state), schedule.threshold_decay
        min_threshold = MIN_THRESHOLD_RATIO * initial_threshold
        max_active_count = 4 * m if schedule.cycle_spinning else m
        while state.threshold > min_threshold and state.active_count < max_active_count:
            deviation = self.step_size * state.noise**0.5
            if state.threshold < min(best.threshold, deviation) / PATH_OVERSHOOT:
                break
            ceiling = max(MAX_THRESHOLD * deviation, state.threshold * decay**3)
            state.threshold = min(state.threshold * decay, ceiling)
            residuals = self._iterate_at_threshold(state, y, held_out, schedule, rng)
            state.misfits = misfits = np.abs(residuals).astype(float) + 1e-20
            state.noise = float(np.mean(np.square(misfits)))
            state.score = (
                2 * np.log(misfits.mean()) + schedule.support_cost * state.active_count / m
            )
            best = replace(state) if state.score < best.score else best
            if state.noise < noise:
                break
        best.point, best.iterations = best.x, state.iterations
        final = schedule._replace(
            max_iterations=schedule.final_max_iterations, tolerance=schedule.tolerance / 10
        )
        if schedule.final_concavity < schedule.concavity:
            self._iterate_at_threshold(best, y, held_out[:0], final, rng)
        final = final._replace(concavity=final.final_concavity)
        self._iterate_at_threshold(best, y, held_out[:0], final, rng)
        return best

    def _iterate_at_threshold(
        self,
        state: ShrinkageState,
        y: Array,
        held_out: Array,
        schedule: PathSchedule,
        rng: np.random.Generator,
    ) -> Array:
        """Update `state` until it converges, and return the last held-out residuals."""
        for _ in range(schedule.max_iterations):
            raise_if_cancelled()
            residual = y - self.operator.forward(state.point)
            held_out_residual, residual[0, held_out] = residual[0, held_out], 0
            u = self.operator.adjoint(residual * self.step_size)
            u += state.point
            shift = rng.integers(2**16, size=self.axis_count) if schedule.cycle_spinning else None
            x = self._apply_firm_threshold(state, u, schedule.concavity, shift)
            update, step = x - state.x, np.subtract(x, state.point, out=u)
            is_descent = schedule.cycle_spinning or np.vdot(step, update).real >= 0
            state.momentum_age = (state.momentum_age + 1) * is_descent
            state.iterations += 1
            update *= min(state.momentum_age / (state.momentum_age + 3), schedule.max_momentum)
            state.x, state.point = x, np.add(x, update, out=update)
            shrinkage = state.threshold**2 * state.active_count
            if np.vdot(step, step).real <= schedule.tolerance**2 * shrinkage:
                break
        return held_out_residual

    def _apply_firm_threshold(
        self, state: ShrinkageState, u: Array, concavity: float, shift: Array | None
    ) -> Array:
        """Return 0 up to the threshold, u above threshold + width, and interpolate between."""
        u = self._analyze(u, shift) if self.wavelet else self.penalty.project_feasible(u)
        if guide := state.guide:
            center, mask = self._fit_guide(u, guide, shift)
            u = u - center
        threshold, magnitudes = state.threshold, self._compute_magnitudes(u)
        if guide:
            magnitudes /= 1 - side_guidance.THRESHOLD_REDUCTION * mask
        width = concavity * threshold / self.step_size
        state.active_count = int(np.count_nonzero(magnitudes > threshold))
        large_count = int(np.count_nonzero(magnitudes > threshold + width / 2))
        state.marginal_count = state.active_count - large_count
        gain = (1 + threshold / width) * (1 - threshold / magnitudes.clip(min=threshold))
        x = u * gain.clip(max=1)
        if not (guide or self.wavelet):
            return x
        return self.penalty.project_feasible(self._synthesize(x + center if guide else x, shift))

    def _fit_guide(
        self, u: Array, guide: Guide, shift: Array | None
    ) -> tuple[Array | float, Array]:
        """Return the coefficients towards which `u` is shrunk, and the mask of the large ones."""
        side = self._analyze(guide.side, shift)
        mask = side_guidance.compute_mask(self._compute_magnitudes(side), guide.cutoff)
        if not guide.is_centered:
            return 0.0, mask
        if not self.wavelet:
            return side_guidance.fit_global_center(u, side * mask), mask
        shape = self.wavelet.signal_shape
        return side_guidance.fit_local_center(u, side, shape, guide.cutoff), mask

    def _compute_magnitudes(self, u: Array) -> Array:
        """Return |u| or, with groups, the RMS of each entry's group."""
        if self.groups:
            return np.sqrt(self.groups.compute_means(np.square(np.abs(u))))
        return np.abs(u)

    def _analyze(self, x: Array, shift: Array | None = None) -> Array:
        if not self.wavelet:
            return x
        return self.wavelet.adjoint(x if shift is None else self.wavelet.shift_signals(x, shift))

    def _synthesize(self, coefficients: Array, shift: Array | None = None) -> Array:
        if not self.wavelet:
            return coefficients
        x = self.wavelet.forward(coefficients)
        return x if shift is None else self.wavelet.shift_signals(x, -shift)

    def _is_aligned(self, x: Array) -> bool:
        """Return whether `x` is clearly sparser in the unshifted wavelet basis."""
        shifts = None, np.ones(self.axis_count, int)
        unshifted_norm, shifted_norm = (np.abs(self._analyze(x, shift)).sum() for shift in shifts)
        return bool(unshifted_norm < ALIGNED_NORM_RATIO * shifted_norm)


def _is_significantly_better(state: ShrinkageState, reference: ShrinkageState) -> bool:
    """Compare two paths by a paired test on the measurements that both held out."""
    if np.isscalar(state.misfits) or np.isscalar(reference.misfits):
        return False
    gains = np.subtract(reference.misfits, state.misfits)
    return bool(gains.mean() > MIN_GUIDE_SCORE * gains.std() / np.sqrt(len(gains)))


def _list_holdout_candidates(y: Array) -> Array:
    """Return all indices but those of the largest measurements, such as the lowest frequencies."""
    magnitudes = np.abs(y[0])
    return np.flatnonzero(magnitudes <= np.quantile(magnitudes, HELD_OUT_QUANTILE))

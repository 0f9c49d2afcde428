"""Bayesian pursuit over groups of entries, for scenes of T snapshots that share a support.

Each active group has its own variance, as in sparse Bayesian learning (Wipf and Rao 2007). Groups
are added one at a time, and each is then replaced by the best group given the others, as in
alternating projection (Ziskind and Wax 1988). docs/algorithms.md has the equations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import sigmoid
from sparsefold.priors.groups import Groups
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import SCENE_BATCH_SIZE, create_optional_lock
from sparsefold.solvers.estimates import AMBIGUOUS, DENSE, NOISY, Estimates
from sparsefold.solvers.kernels.group_gains import (
    EXPLAINED_ENERGY,
    GainWorkspace,
    GroupLayout,
    evaluate_support,
)
from sparsefold.solvers.problem import Problem
from sparsefold.solvers.pursuit_parameters import MAX_SUPPORT_RATIO

COUPLING_COSINE = 0.3  # columns with a larger cosine bias each other's selection
PAIR_CANDIDATES = 9  # neighbours of each of two such columns, among which a better pair is sought
LOOK_AHEAD = 2  # consecutive additions that lose evidence before the search stops
MAX_SWEEPS = 8  # each replaces every active group once
MIN_MISFIT = 1e-11  # the smallest ‖r‖² / ‖y‖² that the Gram matrix resolves
MAX_VARIANCE = 10.0  # for unit-norm snapshots; above it, entries only cancel each other
TEMPERATURE = 2.0  # divides the log-odds of alternatives, because only single swaps are visited
MAX_GIL_BOUND_COLUMNS = 1000  # for fewer columns, the Python overhead dominates
MAX_NOISE_REDUCTION = 30.0  # the factor by which one step may lower the noise below the misfit
MAX_MISFIT_GROWTH = 2.0  # if x ≥ 0 raises the misfit by more, the support is suspect

type GroupSupport = dict[int, float]  # the variance of each active group


class SceneState(NamedTuple):
    """Snapshots with a mean squared norm of 1, rotated into at most m columns."""

    workspace: GainWorkspace
    evaluate: Callable[[], None]  # the kernel, bound to `workspace`
    snapshot_count: int
    min_noise: float
    group_costs: Array  # in log-probability, of fitting each group's variance (Schwarz 1978)


class GroupPosterior(NamedTuple):
    entries: Array
    gram_rows: Array
    inverse: Array  # Σ = (A_SᴴA_S + diag(ridges))⁻¹
    ridges: Array
    mean: Array


class GroupPursuit(RecoveryAlgorithm):
    """Stops when a sweep of replacements changes neither the support nor the noise."""

    batch_size = SCENE_BATCH_SIZE

    def __init__(self, problem: Problem) -> None:
        self.prior, self.error_weights = problem.prior, problem.error_weights
        self.operator = operator = problem.dense
        (m, n), rank = operator.shape, len(operator.svd.power)
        self.groups = groups = self.prior.penalty.groups or Groups(np.arange(n))
        self.likelihood_scale = 1.0 if self.prior.is_complex else 0.5
        max_support = max(min(rank, int(MAX_SUPPORT_RATIO * m)), int(groups.sizes.max()))
        self.max_support = n if rank == n < m else max_support
        self._lock = create_optional_lock(n <= MAX_GIL_BOUND_COLUMNS)
        grams = np.linalg.norm(operator.matrix, axis=0)[groups.order] ** 2
        if groups.sizes.max() > 1:
            submatrices = (operator.matrix[:, members] for members in groups.members)
            grams = np.concatenate([(matrix.conj().T @ matrix).ravel() for matrix in submatrices])
        starts = np.append(groups.starts, n)
        self.layout = GroupLayout(groups.order, starts, grams.astype(operator.dtype))

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return problem.is_matrix and problem.is_grouped

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        for row, snapshots in enumerate(y.reshape(len(y), -1, self.operator.shape[0])):
            scale = np.linalg.norm(snapshots) / np.sqrt(len(snapshots))
            noise = ((self.prior.noise or 0) / scale) ** 2
            with self._lock:
                x = self._solve_scene(
                    snapshots / scale, noise, estimates.select(slice(row, row + 1))
                )
            estimates.x[row] = (x * self.operator.factors * scale).ravel()

    def _solve_scene(self, y: Array, noise: float, estimates: Estimates) -> Array:
        """Return x for the snapshots `y`, and fill the other fields of `estimates`."""
        (count, m), n, sizes = y.shape, self.operator.shape[1], self.groups.sizes
        rotated = np.asarray(np.linalg.qr(y, "r")) if count > m else y
        group_costs = 1 + np.log(self.likelihood_scale * count * sizes + 1) / 2
        workspace = GainWorkspace.allocate(self.operator.adjoint(rotated), self.max_support, sizes)
        evaluate = evaluate_support.bind(self.layout, workspace)
        scene = SceneState(workspace, evaluate, count, noise + MIN_MISFIT / m, group_costs)
        support, noise, estimates.iterations[:] = self._search(scene)
        posterior, x = self._compute_posterior(scene, support, noise), np.zeros((count, n), y.dtype)
        entries, variances = posterior.entries, posterior.inverse.diagonal().real
        x[:, entries] = self.operator.adjoint(y)[:, entries] @ posterior.inverse.T
        noise_error = count * noise * (variances @ self.error_weights[entries])
        group_energies = self.groups.compute_sums(self._compute_energies(x))
        support_error = self._estimate_support_error(scene, support, noise, group_energies)
        if self.prior.penalty.nonnegative and x.min() < 0:
            x, constraint_error = self._solve_nonnegative(y, x, posterior)
            support_error += constraint_error
        is_full = len(entries) + sizes.min() > self.max_support and self.max_support < n
        error = np.sqrt((noise_error + support_error) / (self._compute_energies(x).sum() + 1e-300))
        estimates.error[:] = np.inf if is_full or not x.any() else error
        estimates.cause[:] = (
            DENSE if is_full else AMBIGUOUS if support_error > noise_error else NOISY
        )
        return x

    def _compute_energies(self, x: Array) -> Array:
        return np.square(np.abs(x)).sum(0) * self.error_weights

    def _search(self, scene: SceneState) -> tuple[GroupSupport, float, int]:
        """Return the most probable visited support, its noise variance, and the move count."""
        support: GroupSupport = {}
        noise, evidence = self._fit_noise(scene, support, 1.0)
        best, loss_count, move_count = (evidence, dict(support), noise), 0, 0
        look_ahead = LOOK_AHEAD if scene.snapshot_count < 4 else 1  # snapshots average out chance
        while loss_count < look_ahead:
            if (added := self._add_best_group(scene, support, noise)) is None:
                break
            raise_if_cancelled()
            noise, evidence = self._fit_noise(scene, support, noise)
            # Two unresolved sources gain evidence only when both are at the correct position.
            if len(coupled := self._list_coupled_groups(added, support)) > 1:
                move_count += self._replace_groups(scene, support, noise, coupled, is_forced=True)
                noise, evidence = self._fit_noise(scene, support, noise)
            loss_count, move_count = 0 if evidence > best[0] else loss_count + 1, move_count + 1
            best = best if loss_count else (evidence, dict(support), noise)
        _, support, noise = best
        for _ in range(MAX_SWEEPS):
            previous_groups, previous_noise = set(support), noise
            move_count += self._replace_groups(
                scene, support, noise, list(support), is_forced=False
            )
            noise = self._fit_noise(scene, support, noise)[0]
            if previous_groups == set(support) and noise > previous_noise / 2:
                break
        return support, noise, move_count

    def _replace_groups(
        self,
        scene: SceneState,
        support: GroupSupport,
        noise: float,
        groups: list[int],
        is_forced: bool,
    ) -> int:
        """Replace each of `groups` by the best group or, unless `is_forced`, by none."""
        if len(groups) > 1 and self.groups.sizes.max() == 1:
            groups = self._replace_closest_pair(scene, support, noise, groups)
        for group in groups:
            del support[group]
            self._add_best_group(scene, support, noise, is_forced)
        return len(groups)

    def _add_best_group(
        self, scene: SceneState, support: GroupSupport, noise: float, is_forced: bool = True
    ) -> int | None:
        gains, variances = self._compute_gains(scene, support, noise)
        group = int(gains.argmax())
        has_capacity = self.groups.sizes[[*support, group]].sum() <= self.max_support
        if not (has_capacity and variances[group] > 0 and (is_forced or gains[group] > 0)):
            return None
        support[group] = variances[group]
        return group

    def _get_gram_rows(self, entries: Array) -> Array:
        if self.operator.can_store_gram:
            return self.operator.gram[entries, : self.operator.shape[1]]
        return self.operator.matrix.T[entries].conj() @ self.operator.matrix

    def _list_coupled_groups(self, group: int, support: GroupSupport) -> list[int]:
        """Return the active groups with a column that is correlated with one of `group`."""
        members = self.groups.members
        cosines = np.abs(self._get_gram_rows(members[group])).max(0)
        return [other for other in support if cosines[members[other]].max() > COUPLING_COSINE]

    def _expand_support(self, support: GroupSupport, noise: float) -> tuple[Array, Array]:
        """Return the active entries, and `noise` divided by the variance of each."""
        members = [self.groups.members[group] for group in support]
        ridges = np.array([noise / v for v in support.values()]).repeat(list(map(len, members)))
        return np.concatenate([np.empty(0, int), *members]), ridges

    def _compute_posterior(
        self, scene: SceneState, support: GroupSupport, noise: float
    ) -> GroupPosterior:
        entries, ridges = self._expand_support(support, noise)
        gram_rows = self._get_gram_rows(entries)
        inverse = np.linalg.inv(gram_rows[:, entries] + np.diag(ridges))
        mean = inverse @ scene.workspace.b.T[entries]
        return GroupPosterior(entries, gram_rows, inverse, ridges, mean)

    def _evaluate(self, scene: SceneState, support: GroupSupport, noise: float) -> int:
        """Run the kernel on `support`, and return the number of active entries."""
        (entries, ridges), workspace = self._expand_support(support, noise), scene.workspace
        k = len(entries)
        workspace.active[:k], workspace.ridges[:k] = entries, ridges
        workspace.gram_rows[:k] = self._get_gram_rows(entries)
        workspace.scalars[:EXPLAINED_ENERGY] = k, scene.snapshot_count, noise, MAX_VARIANCE / noise
        scene.evaluate()
        return k

    def _compute_log_odds(self, active_count: int) -> float:
        return math.log((active_count + 1) / (len(self.groups.sizes) - active_count + 1))

    def _fit_noise(
        self, scene: SceneState, support: GroupSupport, noise: float
    ) -> tuple[float, float]:
        """Return the updated noise variance for `support`, and the evidence log p(Y, support)."""
        k, m = self._evaluate(scene, support, noise), self.operator.shape[0]
        explained_energy, log_determinant = scene.workspace.scalars[EXPLAINED_ENERGY:].tolist()
        misfit = max(1 - explained_energy / scene.snapshot_count, MIN_MISFIT)
        log_prior = sum(
            self._compute_log_odds(index) - scene.group_costs[group]
            for index, group in enumerate(support)
        )
        deviance = m * math.log(misfit) + log_determinant
        evidence = log_prior - self.likelihood_scale * scene.snapshot_count * deviance
        # The misfit is the residual plus about one noise variance for each active entry.
        noise = max(misfit - k * noise, misfit / MAX_NOISE_REDUCTION) / max(m - k, 0.5)
        return max(noise, scene.min_noise), evidence

    def _compute_gains(
        self, scene: SceneState, support: GroupSupport, noise: float
    ) -> tuple[Array, Array]:
        """Return the gain in log-probability from adding each group, and its optimal variance."""
        self._evaluate(scene, support, noise)
        log_priors = self._compute_log_odds(len(support)) - scene.group_costs
        gains = self.likelihood_scale * scene.workspace.gains + log_priors
        gains[list(support)] = -np.inf
        return gains, scene.workspace.ratios * noise

    def _replace_closest_pair(
        self, scene: SceneState, support: GroupSupport, noise: float, groups: list[int]
    ) -> list[int]:
        """Re-select the two most correlated columns jointly, because single moves stall there."""
        columns = np.array([self.groups.members[group][0] for group in groups])
        cosines = np.abs(self._get_gram_rows(columns))
        pair_cosines = np.triu(cosines[:, columns], 1)
        pair = np.unravel_index(pair_cosines.argmax(), pair_cosines.shape)
        if pair_cosines[pair] < COUPLING_COSINE:
            return groups
        variance = sum(support.pop(groups[i]) for i in pair) / 2
        entries, gram_rows, inverse, _, mean = self._compute_posterior(scene, support, noise)
        cosines[:, entries] = -1
        candidate_count = min(PAIR_CANDIDATES, cosines.shape[1] - len(entries))
        candidates = np.unique(np.argsort(-cosines[pair, :], 1)[:, :candidate_count])
        overlaps = gram_rows[:, candidates].T.conj()
        q = scene.workspace.b.T[candidates] - overlaps @ mean
        schur = self._get_gram_rows(candidates)[:, candidates]
        schur = schur - overlaps @ inverse @ gram_rows[:, candidates]
        products, diagonal = q @ q.T.conj(), schur.diagonal().real.clip(min=0) + noise / variance
        determinants = np.outer(diagonal, diagonal) - np.square(np.abs(schur))
        determinants = determinants.clip(min=MIN_MISFIT**2)
        fits = np.outer(products.diagonal().real, diagonal)
        fits = (fits + fits.T - 2 * (schur.conj() * products).real) / determinants
        gains = fits / noise - scene.snapshot_count * np.log(determinants)
        np.fill_diagonal(gains, -np.inf)
        best_pair = candidates[list(np.unravel_index(gains.argmax(), gains.shape))]
        selected = self.groups.labels[best_pair].tolist()
        support |= dict.fromkeys(selected, variance)
        return [group for i, group in enumerate(groups) if i not in pair] + selected

    def _estimate_support_error(
        self, scene: SceneState, support: GroupSupport, noise: float, energies: Array
    ) -> float:
        """Return the squared error from undetected groups, and from substitutes for active ones."""
        gains, variances = self._compute_gains(scene, support, noise)
        group_weights = self.groups.compute_sums(self.error_weights)
        error = sigmoid(gains) @ (variances * group_weights) * scene.snapshot_count
        for group in support:
            others = {other: variance for other, variance in support.items() if other != group}
            gains = self._compute_gains(scene, others, noise)[0]
            advantage = gains[group] - np.logaddexp.reduce(np.append(np.delete(gains, group), 0))
            error += 2 * energies[group] * sigmoid(-advantage / TEMPERATURE)
        return float(error)

    def _solve_nonnegative(
        self, y: Array, x: Array, posterior: GroupPosterior
    ) -> tuple[Array, float]:
        """Return the most probable x ≥ 0 on the support or, if that fits badly, on all entries.

        Also return the squared error that a wrong support implies.
        """
        from scipy.optimize import nnls

        matrix, entries, on_support = self.operator.matrix, posterior.entries, np.zeros_like(x)
        system = np.vstack([matrix[:, entries], np.diag(np.sqrt(posterior.ridges))])
        on_support[:, entries] = [nnls(system, np.pad(row, (0, len(entries))))[0] for row in y]
        signed_misfit, misfit = (
            np.square(y - self.operator.forward(v)).sum() for v in (x, on_support)
        )
        if misfit <= MAX_MISFIT_GROWTH * signed_misfit + MIN_MISFIT:
            return on_support, 0.0
        unrestricted = np.array([nnls(matrix, row)[0] for row in y])
        return unrestricted, float(self._compute_energies(unrestricted - on_support).sum())

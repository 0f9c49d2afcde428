"""Validate a new solver on simulated signals, and warn if its matrix cannot identify them."""

import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.namespaces import merge_complex
from sparsefold.common.validation import IdentifiabilityWarning
from sparsefold.operators.dense import normalize_columns
from sparsefold.signals.examples import SignalSampler
from sparsefold.signals.layout import convert_to_matrix
from sparsefold.signals.sparse_solver import SparseSolver
from sparsefold.solvers.estimates import Status, compute_recovery_rate
from sparsefold.solvers.planner import revise_plan

VALIDATION_SEED = (2**31, 0, 3)  # distinct from the seed of every training step
DEFAULT_SNR_DB = 40.0  # of the simulated signals, if the caller gave no hint
MIN_RECOVERY_RATE = 0.75  # below it, `fit` warns
ALTERNATIVE_TRIAL_COUNT = 8  # signals on which a second algorithm is tried


class TrialResult(NamedTuple):
    nmse_db: float
    recovery_rate: float
    most_common_failure: Status


class ValidatedSolver(NamedTuple):
    solver: SparseSolver
    warning: str = ""

    def emit_warning(self) -> SparseSolver:
        """Emit the warning, if there is one, and return the solver."""
        if self.warning:
            warnings.warn(self.warning, IdentifiabilityWarning, stacklevel=2)
        return self.solver


def validate_solver(solver: SparseSolver, examples: SignalSampler) -> ValidatedSolver:
    """Return `solver` with its algorithm resolved and its NMSE on `examples` recorded."""
    if not solver.settings.algorithm:
        result = _run_trial(solver, examples, int(np.clip(4e7 / examples.matrix.size, 16, 256)))
        return ValidatedSolver(solver.replace_settings(validation_db=result.nmse_db))
    # A wide range means that the caller gave no hint, so use a low density and a typical SNR.
    if examples.density[1] > 2 * examples.density[0]:
        examples = replace(examples, density=(examples.density[0],) * 2)
    if examples.snr_db[1] > examples.snr_db[0] + 40:
        examples = replace(examples, snr_db=(DEFAULT_SNR_DB,) * 2)
    known_noise = solver.settings.known_noise  # it is not in the units of the examples
    solver = solver.resolve_algorithm().replace_settings(known_noise=None)
    result = _run_trial(solver, examples, int(np.clip(4e6 / examples.matrix.size, 4, 32)))

    @cache
    def try_algorithm(name: str) -> TrialResult:
        return _run_trial(
            solver.replace_settings(algorithm=name), examples, ALTERNATIVE_TRIAL_COUNT
        )

    if revised := revise_plan(
        solver.problem, result.recovery_rate, lambda name: try_algorithm(name).recovery_rate
    ):
        solver, result = solver.replace_settings(algorithm=revised), try_algorithm(revised)
    solver = solver.replace_settings(known_noise=known_noise, validation_db=result.nmse_db)
    return ValidatedSolver(solver, _describe_failure(solver, result, examples))


def _run_trial(solver: SparseSolver, examples: SignalSampler, count: int) -> TrialResult:
    """Solve `count` examples. Errors are measured on unit columns, as the examples are drawn."""
    settings = solver.settings
    # Unrelated side information may leave a signal unrecoverable.
    examples = replace(examples, unrelated_fraction=0.0)
    batch = examples.draw(np.random.default_rng(VALIDATION_SEED), count)
    y, x, side = (merge_complex(v) if settings.complex else v for v in batch)
    factors = np.ones(x.shape[1])
    if settings.lam is None:
        factors = normalize_columns(convert_to_matrix(solver.matrix))[1]
    result = solver.solve(
        y.astype(np.result_type(y, float)), side * factors if settings.side else None
    )
    is_observed = factors > 0
    estimate, x = result.x[:, is_observed] / factors[is_observed], x[:, is_observed]
    failures = [status for status in result.status if status != Status.OK] or [Status.AMBIGUOUS]
    return TrialResult(
        round(compute_nmse_db(estimate, x), 1),
        compute_recovery_rate(estimate, x),
        max(sorted(set(failures)), key=failures.count),
    )


def _describe_failure(solver: SparseSolver, result: TrialResult, examples: SignalSampler) -> str:
    collinear = solver.problem.collinear_columns
    if collinear and len(collinear.columns):
        representatives = collinear.representatives
        pair = np.flatnonzero(representatives == representatives[collinear.columns[0]])[:2]
        return (
            f"columns {pair[0]} and {pair[1]} of A (counting from 0) are multiples of each other,"
            " so their entries cannot be identified and x is split evenly; drop or merge them"
        )
    if result.recovery_rate < MIN_RECOVERY_RATE:
        active_count = max(round(examples.density[1] * solver.matrix.shape[1]), 1)
        return (
            f"A cannot identify its signals: {1 - result.recovery_rate:.0%} of"
            f" simulated signals with about {active_count} active entries were not recovered:"
            f" {result.most_common_failure.remedy}"
        )
    return ""

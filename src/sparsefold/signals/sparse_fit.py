"""`fit` for sparse signals: the compiled solver, or a network of fixed depth."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.namespaces import split_complex
from sparsefold.common.validation import Array, InputError, require, require_choice
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.dense import invert_norms, normalize_columns
from sparsefold.operators.real_form import build_real_matrix
from sparsefold.signals import layout
from sparsefold.signals.examples import NOISELESS_DB, SignalSampler, estimate_density
from sparsefold.signals.fit_request import FitRequest
from sparsefold.signals.self_check import ValidatedSolver, validate_solver
from sparsefold.signals.settings import Settings
from sparsefold.signals.sparse_solver import AUTOMATIC, SparseSolver
from sparsefold.solvers.method_names import DEFAULT_LAYERS, DEFAULT_METHOD, SIDE_METHODS
from sparsefold.solvers.planner import require_supported

DEFAULT_SNR_RANGE_DB = (15.0, 100.0)  # from noisy to noiseless, if the caller gave no hint
MAX_HINT_SIGNALS = 256  # measurements that are solved to estimate the density and the SNR
MAX_DENSITY_CODES = 2000  # codes from which the density is estimated


def fit_compiled(request: FitRequest) -> ValidatedSolver:
    """Return the compiled solver, validated on simulated signals where that is meaningful."""
    settings = replace(request.settings, algorithm=AUTOMATIC)
    if settings.sign_guessed:
        settings = replace(settings, nonnegative=not request.basis, sign_guessed=not request.basis)
    hinted = replace(settings, density=request.density or settings.density)
    solver = SparseSolver(request.build_compiled_file(hinted))
    problem, formulation = solver.problem, solver.formulation
    require_supported(problem)
    # In these cases, simulated signals would be unlike the caller's, or too slow to solve.
    if request.joint:
        return ValidatedSolver(solver)
    if not problem.is_matrix or request.groups or settings.sum_to_one:
        return ValidatedSolver(solver.resolve_algorithm())
    # The reformulated problem is the one that is validated.
    has_side, is_nonnegative = problem.prior.has_side, problem.prior.penalty.nonnegative
    plain = FitRequest(
        problem.sensing,
        replace(settings, nonnegative=is_nonnegative, side=has_side, side_width=None),
        density=request.density,
        snr_db=request.snr_db,
    )
    if request.basis is None and request.codes is not None:
        plain = replace(plain, codes=request.codes, side=request.side if has_side else None)
    if request.measurements is not None:
        plain = replace(
            plain, measurements=formulation.transform_measurements(request.measurements)
        )
    hinted, log_odds, (_, validation) = _apply_hints(plain)
    result = validate_solver(SparseSolver(plain.build_compiled_file(hinted, log_odds)), validation)
    is_matrix = not isinstance(request.sensing, LinearOperator)
    if formulation.is_identity and has_side == settings.side and is_matrix:
        return result
    settings = replace(
        result.solver.settings,
        nonnegative=settings.nonnegative,
        side=settings.side,
        side_width=settings.side_width,
    )
    return result._replace(solver=SparseSolver(request.build_compiled_file(settings, log_odds)))


def fit_network(request: FitRequest, training_options: dict[str, Any]) -> SparseSolver:
    """Train a published method, or the default solver with a fixed number of layers."""
    from sparsefold.core.methods import get_method_names
    from sparsefold.signals.training import train_network

    require_choice(request.settings.method, [DEFAULT_METHOD, *get_method_names()], "method")
    settings, matrix = request.settings, layout.convert_to_matrix(request.sensing)
    if request.side is not None:
        layout.convert_to_rows(request.side, "side", matrix.shape[1], matrix)
    has_side = settings.side or settings.method in SIDE_METHODS
    # A network cannot retry without x ≥ 0, so it does not infer that from the examples.
    settings = replace(settings, side=has_side, sign_guessed=False)
    dense_request = replace(request, sensing=matrix, settings=settings)
    settings, log_odds, samplers = _apply_hints(dense_request)
    file = train_network(matrix, settings, log_odds, samplers, **training_options)
    return validate_solver(SparseSolver(request.attach_matrix(file)), samplers[1]).solver


def _apply_hints(
    request: FitRequest,
) -> tuple[Settings, Array | None, tuple[SignalSampler, SignalSampler]]:
    """Return the settings, the log-odds, and the training and validation samplers."""
    matrix, settings = np.asarray(request.sensing), request.settings
    norms, limit = np.linalg.norm(matrix, axis=0), layout.MAX_MAGNITUDE
    if len(invalid := np.flatnonzero((norms != 0) & ~((norms > 1 / limit) & (norms < limit)))):
        raise InputError(
            f"column {invalid[0]} of A has the norm {norms[invalid[0]]:.0e};"
            " change A's units so that its column norms lie within 1e±30"
        )
    sampler = _create_sampler(matrix, settings, request.codes, request.side)
    if request.measurements is not None:
        sampler = _match_measurements(sampler, matrix, settings, request.measurements)
    if request.density is not None:
        sampler = replace(sampler, density=(request.density, request.density))
    if request.snr_db is not None:
        sampler = replace(sampler, snr_db=(request.snr_db, request.snr_db))
    training, validation = sampler.split()
    log_odds = training.estimate_log_odds() if settings.method == DEFAULT_METHOD else None
    settings = replace(
        _derive_settings(settings, sampler, request.layers), uneven=log_odds is not None
    )
    return settings, log_odds, (training, validation)


def _create_sampler(
    matrix: Array, settings: Settings, codes: Array | None, side: Array | None
) -> SignalSampler:
    """Return a sampler in real form, with unit columns unless the caller passed `lam`."""
    unit, factors = normalize_columns(matrix)
    if settings.lam is not None:
        unit, factors = matrix, np.ones_like(factors)
    m, n = matrix.shape
    max_density = 0.4 * min(m / n, 0.75)
    sampler = SignalSampler(
        (build_real_matrix(unit) if settings.complex else unit).astype(np.float32),
        density=(max_density / 10, max_density),
        snr_db=DEFAULT_SNR_RANGE_DB,
        parts=1 + settings.complex,
        nonnegative=settings.nonnegative,
        overlap=(0.5, 1.0) if settings.side else None,
        unrelated_fraction=0.1 if settings.side and settings.method == DEFAULT_METHOD else 0.0,
    )
    if codes is None:
        return sampler
    norms = invert_norms(factors)
    is_observed = (codes * norms).any(1)
    require(is_observed.any(), "codes lie wholly on zero columns of A; pass codes that A measures")
    peaks = np.abs(codes * norms).max(1, keepdims=True)[is_observed] if settings.lam is None else 1

    def scale_rows(rows: Array) -> Array:
        rows = rows[is_observed] * norms / peaks
        return (split_complex(rows) if settings.complex else rows).astype(np.float32)

    density = estimate_density(codes[is_observed][:MAX_DENSITY_CODES] * norms)
    side = None if side is None else scale_rows(side)
    return replace(sampler, density=(density, density), codes=scale_rows(codes), side=side)


def _match_measurements(
    sampler: SignalSampler, matrix: Array, settings: Settings, measurements: Array
) -> SignalSampler:
    """Narrow the density and SNR ranges to those that the default solver finds."""
    settings = _derive_settings(
        replace(settings, method=DEFAULT_METHOD, side=False, lam=None), sampler, None
    )
    settings = replace(settings, algorithm=AUTOMATIC, known_noise=None)
    y = measurements[measurements.any(1)][:MAX_HINT_SIGNALS]
    result = SparseSolver(FitRequest(matrix, settings).build_compiled_file(settings)).solve(y)
    if result.ok.mean() < 0.5:
        return sampler
    x, y = result.x[result.ok], y[result.ok]
    density = estimate_density(x * np.linalg.norm(matrix, axis=0))
    misfit = compute_squared_norms(y - x @ matrix.T) / compute_squared_norms(y)
    # The fit absorbs the noise of one measurement for each non-zero entry.
    residual_fraction = max(1 - density * matrix.shape[1] / len(matrix), 0.2)
    low, high = np.percentile(-10 * np.log10(misfit / residual_fraction + 1e-20), [10, 90])
    return replace(sampler, density=(density / 1.3, density * 1.3), snr_db=(low, high))


def _derive_settings(settings: Settings, sampler: SignalSampler, layers: int | None) -> Settings:
    """Set the typical density and noise, and the depth, from the ranges of `sampler`."""
    snr_db, density = sum(sampler.snr_db) / 2, math.sqrt(math.prod(sampler.density))
    noise = 0.0 if snr_db > NOISELESS_DB else 10 ** (-snr_db / 20)
    if layers is None and settings.method == DEFAULT_METHOD:
        # Enough for most signals to converge: a layer gains about 9 dB once the support is found.
        layers = int(np.clip(4.5 + snr_db / 10, 5, 13))
    return replace(
        settings, density=min(density, 0.5), noise=noise, layers=layers or DEFAULT_LAYERS
    )

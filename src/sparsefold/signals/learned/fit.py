"""`fit` with examples: learn decoders from them, and compare those with the sparse solver."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_squared_norms, convert_to_decibels
from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.validation import Array, require
from sparsefold.operators.real_form import build_real_matrix, restrict_to_real_signals
from sparsefold.signals import layout
from sparsefold.signals.fit_request import FitRequest
from sparsefold.signals.learned import series
from sparsefold.signals.learned.examples import Examples
from sparsefold.signals.learned.selection import DecoderSelection
from sparsefold.signals.learned.solver import LearnedSolver
from sparsefold.signals.self_check import ValidatedSolver
from sparsefold.signals.solver import Solver

MAX_COMPARISON_EXAMPLES = 100  # held-out examples on which the sparse solver is scored
SOLVED_DB = -30.0  # nothing is trained if the sparse solver has a lower NMSE on sparse examples
DECISIVE_ADVANTAGE_DB = 6.0  # or if its NMSE is this far below the linear decoder's
SPARSE_PREFERENCE_DB = 3.0  # the gain that an (inexact) learned decoder needs on sparse examples


def fit_lesita_solver(request: FitRequest, options: dict[str, Any]) -> Solver:
    """Train LeSITA's coupled autoencoder, and then its reconstruction network."""
    selection = DecoderSelection(_prepare_examples(request), options)
    settings = replace(request.settings, sign_guessed=False)
    return LearnedSolver(
        request.attach_matrix(selection.build_lesita_file(settings, request.layers))
    )


def fit_learned_solver(
    request: FitRequest, sparse_fit: ValidatedSolver | None, options: dict[str, Any]
) -> Solver:
    """Return the best of the learned decoders and `sparse_fit`, on held-out examples."""
    is_sparse = bool(request.examples and request.examples.is_sparse)
    if sparse_fit and is_sparse and (sparse_fit.solver.settings.validation_db or 0) < SOLVED_DB:
        return sparse_fit.emit_warning()
    selection = DecoderSelection(_prepare_examples(request), options)
    get_advantage = _compare_sparse_solver(sparse_fit.solver, selection) if sparse_fit else None
    if not (is_sparse and get_advantage and get_advantage() > DECISIVE_ADVANTAGE_DB):
        selection.add_candidates(request.layers)
    scores = selection.scores
    if sparse_fit and get_advantage:
        sparse_db = selection.compute_nmse_db(selection.best.errors) - get_advantage()
        scores["sparse"] = sparse_db = round(sparse_db, 1)
        if get_advantage() > -SPARSE_PREFERENCE_DB * is_sparse:
            return sparse_fit.emit_warning().replace_settings(
                candidates=scores, validation_db=sparse_db
            )
    file = selection.build_best_file(
        replace(request.settings, sign_guessed=False, candidates=scores)
    )
    return LearnedSolver(request.attach_matrix(file))


def _compare_sparse_solver(solver: Solver, selection: DecoderSelection) -> Callable[[], float]:
    """Return a function that gives the sparse solver's advantage over the best decoder, in dB."""
    held_out, settings = selection.primary.split[1], solver.settings
    rows = held_out.select_rows(len(selection.primary.held_out.x))
    indices = np.arange(0, len(rows), math.ceil(len(rows) / MAX_COMPARISON_EXAMPLES))
    x, side = held_out.x[rows[indices]], held_out.side[rows[indices]]
    standardizer = held_out.standardizer
    y = x @ standardizer.matrix.T
    y += standardizer.noise * np.random.default_rng(0).standard_normal(y.shape)
    y = merge_complex(y) if len(standardizer.matrix) > solver.matrix.shape[0] else y
    side = merge_complex(side) if side.shape[1] > solver.side_width else side
    estimates = solver.solve(y, side if settings.side else None).x
    estimates = split_complex(estimates) if settings.complex else estimates
    error = compute_squared_norms(estimates - x).sum() / standardizer.scale**2
    return lambda: (
        convert_to_decibels(selection.best.errors[indices].sum()) - convert_to_decibels(error)
    )


def _prepare_examples(request: FitRequest) -> Examples:
    """Convert the examples to real form, with overlapping windows in recording order."""
    assert request.codes is not None
    matrix, settings = layout.convert_to_matrix(request.sensing), request.settings
    x, side = request.codes, request.codes[:, :0].real if request.side is None else request.side
    order = series.find_recording_order(x.real)
    has_two_parts = settings.complex or np.iscomplexobj(matrix)
    side = split_complex(side) if np.iscomplexobj(side) else side
    if settings.complex:
        matrix, x = build_real_matrix(matrix), split_complex(x)
    elif has_two_parts:
        matrix = np.asarray(restrict_to_real_signals(matrix))
    x, side = x[order].astype(float, copy=False), side[order].astype(float, copy=False)
    y = x[:: max(len(x) // series.SAMPLE_ROWS, 1)] @ matrix.T
    require(y.any(), "A @ codes is 0 for every example; pass codes that A measures")
    if settings.known_noise is not None:
        noise = settings.known_noise / math.sqrt(1 + has_two_parts)
    elif request.snr_db is not None:
        noise = math.sqrt(y.var(1).mean()) * 10 ** (-request.snr_db / 20)
    elif request.measurements is not None:
        noisy_y = split_complex(request.measurements) if has_two_parts else request.measurements
        noise = _estimate_noise(noisy_y, y)
    else:
        noise = 0.0
    return Examples.from_arrays(matrix, x, side, noise)


def _estimate_noise(measurements: Array, clean: Array) -> float:
    """Estimate the noise's standard deviation along the clean examples' lowest-variance axes."""
    mean, (first_half, second_half) = clean.mean(0), np.array_split(clean, 2)
    centered = first_half - mean
    axes = np.linalg.eigh(centered.T @ centered)[1][:, : max(clean.shape[1] // 4, 1)]
    observed, expected = (np.mean(((y - mean) @ axes) ** 2) for y in (measurements, second_half))
    return math.sqrt(observed - expected) if observed > 2 * expected else 0.0

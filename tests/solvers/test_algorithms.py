"""The accuracy and the error estimates of the default solver's algorithms."""

import threading
import tracemalloc
from concurrent.futures import CancelledError

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings, strategies as st
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_gaussian_matrix,
    draw_sparse_signals,
)

import sparsefold as sf
from sparsefold.common import parallel
from sparsefold.operators import dense
from sparsefold.solvers.kernels import pursuit

WIDE = draw_gaussian_matrix(80, 150)
SPECTRA = np.exp(-((np.linspace(0, 1, 60)[:, None] - np.linspace(0, 1, 30)) ** 2) / 0.01) + 0.2
PROBLEM_TYPES = ["real", "nonnegative", "complex", "side", "codes", "tall", "conditioned"]


def create_problem(rng, problem_type):
    matrix, x, options = WIDE, draw_sparse_signals(rng, 60, 150, 8), {}
    if problem_type == "tall":
        matrix = draw_gaussian_matrix(200, 150)
    elif problem_type == "conditioned":
        left, _, right = np.linalg.svd(WIDE, full_matrices=False)
        matrix = left * np.geomspace(1, 0.05, 80) @ right
    elif problem_type == "complex":
        matrix, x = (v * np.exp(7j * rng.random(v.shape)) for v in (matrix, x))
    elif problem_type == "codes":
        x = np.pad(draw_sparse_signals(rng, 400, 50, 8), ((0, 0), (0, 100)))
        x, options = x[:60], {"codes": x[60:]}
    elif problem_type != "real":
        x, options = np.abs(x), {problem_type: True}
    return matrix, x, options


def compute_errors(estimate, x):
    return np.linalg.norm(estimate - x, axis=1) / np.linalg.norm(x, axis=1)


def solve_on_true_support(matrix, y, x):
    estimate = np.zeros_like(x)
    for row, measurements, support in zip(estimate, y, x != 0, strict=True):
        row[support] = np.linalg.lstsq(matrix[:, support], measurements)[0]
    return estimate


@pytest.mark.parametrize(
    ("algorithm", "problem_type"),
    [(name, problem_type) for name in ("vamp", "pursuit") for problem_type in PROBLEM_TYPES]
    + [("sparse-vamp", problem_type) for problem_type in ("real", "tall")],
)
def test_error_is_near_oracle_least_squares(rng, algorithm, problem_type):
    matrix, x, options = create_problem(rng, problem_type)
    solver = sf.fit(matrix, **options).replace_settings(algorithm=algorithm)
    side, y = [x * rng.random(x.shape)] * (problem_type == "side"), add_noise(rng, x @ matrix.T, 40)
    result, noiseless = solver.solve(y, *side), solver.solve(x @ matrix.T, *side)
    assert (
        compute_nmse_db(result.x, x) < compute_nmse_db(solve_on_true_support(matrix, y, x), x) + 2
    )
    assert 0.7 < np.median(result.error / compute_errors(result.x, x)) < 1.5
    assert (result.status == sf.Status.OK).all()
    assert (result.iterations > 0).all()
    assert compute_nmse_db(noiseless.x, x) < -100
    np.testing.assert_array_equal(noiseless.x == 0, x == 0)


def test_pursuit_without_stored_gram_matrix(rng, monkeypatch):
    monkeypatch.setattr(dense.DenseOperator, "can_store_gram", False)
    x = draw_sparse_signals(rng, 20, 100, 4)
    assert (
        compute_nmse_db(sf.solve(build_ricker_matrix(100), x @ build_ricker_matrix(100).T).x, x)
        < -100
    )


@pytest.mark.parametrize(
    ("matrix", "algorithm"),
    [
        (WIDE, "sparse-vamp"),
        (1.0 * (WIDE > 0), "sparse-vamp"),
        (create_problem(np.random.default_rng(0), "conditioned")[0], "vamp"),
        (build_ricker_matrix(150), "pursuit"),
        (np.c_[WIDE, WIDE[:, 0] + 0.1 * WIDE[:, 1]], "pursuit"),
    ],
)
def test_selected_algorithm_depends_on_matrix(matrix, algorithm):
    assert sf.fit(matrix).settings.algorithm == algorithm


@pytest.mark.parametrize(
    "matrix", [WIDE, build_ricker_matrix(150), WIDE * np.exp(1j * np.arange(80))[:, None]]
)
def test_zero_noise_gives_double_precision(rng, matrix):
    x = draw_sparse_signals(rng, 30, 150, 6)
    x[0, np.flatnonzero(x[0])[0]] = 1e-9
    result = sf.solve(matrix, x @ matrix.T, noise=0)
    assert compute_nmse_db(result.x, x) < -260
    assert result.error.max() < 1e-10
    np.testing.assert_array_equal(result.x == 0, x == 0)


@pytest.mark.parametrize(
    "matrix",
    [WIDE, build_ricker_matrix(150), create_problem(np.random.default_rng(0), "conditioned")[0]],
)
def test_known_noise_bounds_support_and_error(rng, matrix):
    x = draw_sparse_signals(rng, 30, 150, 6)
    x[:, 7] = 1e-4
    result = sf.solve(matrix, x @ matrix.T, noise=0.003)
    assert not result.x[:, 7].any()
    assert result.error.min() > 1e-3


def test_very_wide_matrix_uses_bounded_memory(rng):
    matrix, x = draw_gaussian_matrix(64, 30_000), draw_sparse_signals(rng, 5, 30_000, 2)
    tracemalloc.start()
    result = sf.solve(matrix, x @ matrix.T)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compute_nmse_db(result.x, x) < -80
    assert peak < 400e6


@pytest.mark.filterwarnings("ignore::sparsefold.IdentifiabilityWarning")
@pytest.mark.parametrize(
    ("case", "snr_db", "min_accurate_count", "min_inaccurate_count"),
    [
        ("unequal norms", 20, 0, 10),
        ("unequal norms", 40, 60, 0),
        ("unequal norms", np.inf, 100, 0),
        *(("collinear", snr_db, 30, 50) for snr_db in (20, 40, np.inf)),
        *(("dense", snr_db, 0, 12) for snr_db in (20, 40, np.inf)),
        *(("pairs", snr_db, 0, 10) for snr_db in (20, 40, np.inf)),
        ("spectra", 20, 100, 5),
        *(("spectra", snr_db, 190, 0) for snr_db in (40, np.inf)),
    ],
)
def test_ok_separates_accurate_from_inaccurate_results(
    rng, case, snr_db, min_accurate_count, min_inaccurate_count
):
    """The minimum counts make sure that each case contains the results that it checks."""
    matrix, x, options = WIDE, draw_sparse_signals(rng, 100, 150, 8), {}
    if case == "unequal norms":
        matrix = WIDE * np.geomspace(0.1, 10, 150)
    elif case == "collinear":
        matrix, x[:50, 0] = np.c_[WIDE[:, 1], WIDE[:, 1:]], 9
    elif case == "dense":
        matrix, x = build_ricker_matrix(150, 0.05), rng.laplace(size=(12, 150))
    elif case == "pairs":
        x = draw_sparse_signals(rng, 50, 150, 14)  # each reflector spans two samples
        matrix, x = build_ricker_matrix(150, 0.05), x + np.roll(x, 1, 1)
    else:
        matrix, x, options = (
            SPECTRA,
            np.abs(draw_sparse_signals(rng, 200, 30, 3)),
            {"nonnegative": True},
        )
    y = add_noise(rng, x @ matrix.T, snr_db)
    result = sf.solve(matrix, y, **options)
    true_errors = compute_errors(result.x, x)
    is_accurate, is_inaccurate = true_errors < 0.05, true_errors > 0.5
    assert np.mean(result.ok & is_inaccurate) <= 0.02
    if min_accurate_count:
        assert is_accurate.sum() >= min_accurate_count
    if is_accurate.any():
        assert result.ok[is_accurate].mean() >= 0.85
    if min_inaccurate_count:
        assert is_inaccurate.sum() >= min_inaccurate_count
    assert compute_errors(result.x @ matrix.T, y).max() < 2 * 10 ** (-snr_db / 20) + 1e-3
    assert all(status.remedy for status in result.status[~result.ok])


def test_nonnegative_residual_is_near_nnls(rng):
    y = rng.random((40, 30)) ** 4 @ SPECTRA.T + 0.05 * np.sin(np.arange(60))
    result = sf.solve(SPECTRA, y, nonnegative=True)
    nnls_residuals = np.array([scipy.optimize.nnls(SPECTRA, row)[1] for row in y])
    assert result.x.min() >= 0
    assert (np.linalg.norm(y - result.x @ SPECTRA.T, axis=1) < 1.5 * nnls_residuals).all()


@pytest.mark.parametrize("matrix", [WIDE, draw_gaussian_matrix(30, 50)])
def test_unrecoverable_signal_gets_dense_estimate(rng, matrix):
    x = rng.standard_normal((30, matrix.shape[1]))
    result = sf.solve(matrix, x @ matrix.T)
    assert not result.ok.any()
    assert result.x.any(1).all()
    assert compute_nmse_db(result.x, x) < -1


def test_fit_warns_about_unidentifiable_signals():
    with pytest.warns(sf.IdentifiabilityWarning, match="cannot identify"):
        sf.fit(draw_gaussian_matrix(20, 200), density=0.2)


def test_cancellation_stops_running_kernel(rng, monkeypatch):
    solver, y = sf.fit(build_ricker_matrix(150)), rng.standard_normal((1, 150))
    search, moves, scope = pursuit.search_supports, [], parallel._CancellationScope()

    def cancel_then_search(problem, state, batch):
        scope.cancel()
        search(problem, state, batch)
        moves.append(batch.move_counts[0])

    def solve_in_scope():
        parallel._current_scope.set(scope)
        with pytest.raises(CancelledError):
            solver.solve(y)

    monkeypatch.setattr(pursuit, "search_supports", cancel_then_search)
    thread = threading.Thread(target=solve_in_scope)
    thread.start()
    thread.join()
    assert moves == [0]


@pytest.mark.filterwarnings("ignore::sparsefold.IdentifiabilityWarning")
@settings(max_examples=150)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 2, 5, 17, 32, 33, 65, 140]),
    st.sampled_from([1, 2, 5, 17, 32, 33, 65, 140]),
    st.sampled_from(["gaussian", "blur", "mask", "repeats"]),
    st.sampled_from([{}, {"nonnegative": True}, {"noise": 0}]),
)
def test_error_is_bounded_and_residual_does_not_exceed_y(seed, m, n, problem_type, options):
    rng = np.random.default_rng(seed)
    matrix = {
        "gaussian": draw_gaussian_matrix(m, n, seed),
        "blur": np.exp(-30 * (np.linspace(0, 1, m)[:, None] - np.linspace(0, 1, n)) ** 2),
        "mask": np.eye(m, n) + (rng.random((m, n)) < 0.2),
        "repeats": draw_gaussian_matrix(m, n)[:, rng.integers(n, size=n)] * rng.choice([-1, 2], n),
    }[problem_type]
    x = rng.standard_normal((8, n)) * (rng.random((8, n)) < rng.random((8, 1)) ** 2)
    y = x @ matrix.T + rng.standard_normal((8, m)) * rng.choice([0, 1e-3, 1], (8, 1))
    result = sf.solve(matrix, y, **options)
    assert ((result.error >= 0) & (result.error <= 1)).all()
    for estimate in (result.x, sf.omp(matrix, y, 40).x):
        assert (
            np.linalg.norm(y - estimate @ matrix.T, axis=1) <= 1.01 * np.linalg.norm(y, axis=1)
        ).all()

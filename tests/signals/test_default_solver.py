"""The default solver through the public interface."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_gaussian_matrix,
    draw_sparse_signals,
)
from scipy.fft import dct
from sklearn.linear_model import lars_path, orthogonal_mp

import sparsefold as sf
from sparsefold.core.domain import SignalDomain
from sparsefold.core.posterior import PosteriorMean
from sparsefold.core.vamp import VampState
from sparsefold.operators.dense import DenseOperator
from sparsefold.solvers.matrix_properties import MatrixProperties

STANDARD = draw_gaussian_matrix(250, 500)


@pytest.fixture(scope="module")
def standard_solver():
    return sf.fit(STANDARD)


def draw_bernoulli(rng, count, density):
    return rng.standard_normal((count, 500)) * (rng.random((count, 500)) < density)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_shrinker_matches_posterior_mean_by_quadrature(nonnegative):
    u, noise, density = np.linspace(-1.5, 3, 40), 0.2, 0.3
    slab_variance = (np.mean(u**2) - noise) / density
    grid = np.linspace(0 if nonnegative else -15, 15, 60_001)
    slab = np.exp(-(grid**2) / (2 * slab_variance))
    joint = (
        density
        * slab
        / np.trapezoid(slab, grid)
        * np.exp(-((u[:, None] - grid) ** 2) / (2 * noise))
    )
    spike = (1 - density) * np.exp(-(u**2) / (2 * noise))
    expected = np.trapezoid(joint * grid, grid) / (np.trapezoid(joint, grid) + spike)
    row, theta, rho = torch.tensor(u[None]), torch.tensor([[noise]]), torch.tensor([[density]])
    state = replace(VampState.from_inputs(row, row, row, row, theta, rho, rho), threshold=theta)
    estimate = PosteriorMean(SignalDomain(nonnegative=nonnegative), 40, None)(state).x.detach()
    np.testing.assert_allclose(estimate[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("density", "snr_db", "max_nmse_db"),
    [
        (0.1, np.inf, -105),
        (0.1, 40, -45),
        (0.1, 20, -22.7),
        (0.01, np.inf, -90),
        (0.2, np.inf, -90),
    ],
)
def test_standard_problem_without_hints(standard_solver, rng, density, snr_db, max_nmse_db):
    x = draw_bernoulli(rng, 200, density)
    assert (
        compute_nmse_db(standard_solver.solve(add_noise(rng, x @ STANDARD.T, snr_db)).x, x)
        < max_nmse_db
    )


def test_error_estimates_are_calibrated(standard_solver, rng):
    cases = [(d, s) for d in (0.05, 0.15, 0.45, 1.0) for s in (5, 25, np.inf)]
    x = [draw_bernoulli(rng, 30, density) for density, _ in cases]
    y = [
        add_noise(rng, rows @ STANDARD.T, snr_db)
        for rows, (_, snr_db) in zip(x, cases, strict=True)
    ]
    x, result = np.concatenate(x), standard_solver.solve(np.concatenate(y))
    true_errors = np.linalg.norm(result.x - x, axis=1) / np.linalg.norm(x, axis=1)
    is_calibrated = (np.abs(np.log(result.error / true_errors)) < np.log(3)) | (
        np.maximum(true_errors, result.error) < 1e-3
    )
    assert is_calibrated[result.ok].mean() >= 0.95
    assert result.ok[true_errors < 0.1].mean() >= 0.99
    assert result.ok[true_errors > 0.5].mean() <= 0.01


@pytest.mark.parametrize("layers", [8, None])
def test_result_is_independent_of_batch_and_backend(rng, layers):
    """The compiled solver and its network differ by a small fraction of the recovery error."""
    solver = sf.fit(STANDARD, layers=layers, steps=10)
    y = add_noise(rng, draw_bernoulli(rng, 150, 0.1) @ STANDARD.T, 40)
    batch_x = solver.solve(y).x
    assert compute_nmse_db(np.array([solver.solve(row).x for row in y[:20]]), batch_x[:20]) < -100
    assert compute_nmse_db(solver.solve(y, device="cpu").x, batch_x) < (-100 if layers else -60)


def create_ill_conditioned_matrix():
    left, _, right = np.linalg.svd(draw_gaussian_matrix(50, 100), full_matrices=False)
    return left * np.geomspace(1, 0.01, 50) @ right


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Regressors in active set")
@pytest.mark.parametrize(
    "matrix",
    [
        (draw_gaussian_matrix(50, 100) > 0).astype(float),
        dct(np.eye(100), norm="ortho", axis=0)[np.random.default_rng(0).permutation(100)[:50]],
        build_ricker_matrix(100),
        create_ill_conditioned_matrix(),
    ],
    ids=["mask", "dct", "ricker", "ill-conditioned"],
)
def test_nmse_is_below_tuned_omp_and_lasso(matrix, rng):
    matrix = matrix / np.linalg.norm(matrix, axis=0)
    x = rng.standard_normal((100, 100)) * (rng.random((100, 100)) < 0.06)
    x = x[x.any(1)]
    y = add_noise(rng, x @ matrix.T, 30)
    omp = [[orthogonal_mp(matrix, row, tol=t * row @ row) for row in y] for t in (7e-4, 1e-3, 2e-3)]
    lasso = [
        [lars_path(matrix, row, method="lasso", alpha_min=lam / len(matrix))[2][:, -1] for row in y]
        for lam in (0.003, 0.01, 0.03)
    ]
    best = min(compute_nmse_db(np.array(estimate), x) for estimate in omp + lasso)
    assert compute_nmse_db(sf.fit(matrix).solve(y).x, x) < best


def test_diverged_network_result_is_replaced(rng):
    matrix = build_ricker_matrix(100)
    y = np.vstack([draw_sparse_signals(rng, 20, 100, 8) @ matrix.T, rng.standard_normal((5, 100))])
    x = sf.fit(matrix, layers=40, steps=0).solve(y).x
    residuals = np.linalg.norm(y - x @ matrix.T, axis=1) / np.linalg.norm(y, axis=1)
    assert residuals.max() < 1
    assert np.median(residuals[:20]) < 0.3


def test_nearly_square_matrix_does_not_accept_dense_results(rng):
    matrix = np.linalg.qr(draw_gaussian_matrix(35, 35))[0][:32]
    x = draw_sparse_signals(rng, 3000, 35, 3)
    result = sf.fit(matrix, density=0.2, snr_db=np.inf).solve(x @ matrix.T)
    assert compute_nmse_db(result.x[result.ok], x[result.ok]) < -40
    assert result.ok.mean() > 0.99


def test_complex_partial_fourier(rng):
    matrix = np.fft.fft(np.eye(64))[rng.permutation(64)[:32]]
    x = draw_sparse_signals(rng, 50, 64, 5) * np.exp(2j * np.pi * rng.random((50, 64)))
    assert compute_nmse_db(sf.fit(matrix).solve(x @ matrix.T).x, x) < -80


def test_nonnegative_codes_need_fewer_measurements(matrix, solver, rng):
    x = np.abs(draw_sparse_signals(rng, 600, 80, 19))
    result = sf.fit(matrix, codes=x[100:]).solve(x[:100] @ matrix.T)
    assert result.x.min() >= 0
    assert (
        compute_nmse_db(result.x, x[:100])
        < compute_nmse_db(solver.solve(x[:100] @ matrix.T).x, x[:100]) - 10
    )


def test_codes_set_entry_priors(matrix, solver, rng):
    x = np.pad(draw_sparse_signals(rng, 600, 30, 22), ((0, 0), (0, 50)))
    informed = sf.fit(matrix, codes=x[100:], snr_db=np.inf)
    assert compute_nmse_db(informed.solve(x[:100] @ matrix.T).x, x[:100]) < -60
    assert compute_nmse_db(solver.solve(x[:100] @ matrix.T).x, x[:100]) > -20
    outside_codes = draw_sparse_signals(rng, 50, 80, 3)
    assert compute_nmse_db(informed.solve(outside_codes @ matrix.T).x, outside_codes) < -60


def test_density_and_noise_are_estimated_from_measurements(rng):
    matrix = draw_gaussian_matrix(100, 200)
    y = add_noise(rng, draw_sparse_signals(rng, 100, 200, 10) @ matrix.T, 30)
    settings = sf.fit(matrix, measurements=y).settings
    assert settings.density == pytest.approx(0.05, rel=0.3)
    assert -20 * np.log10(settings.noise) == pytest.approx(30, abs=2)


def test_related_side_helps_and_unrelated_side_is_ignored(rng):
    matrix, x = draw_gaussian_matrix(128, 256), draw_sparse_signals(rng, 800, 256, 25)
    side = x * np.abs(rng.standard_normal(x.shape))
    solver = sf.fit(matrix, codes=x[300:], side=side[300:], snr_db=30)
    x, side, y = x[:300], side[:300], add_noise(rng, x[:300] @ matrix.T, 30)
    without_side_db = compute_nmse_db(sf.fit(matrix, snr_db=30).solve(y).x, x)
    assert compute_nmse_db(solver.solve(y, side).x, x) < without_side_db - 0.5
    for unrelated_side in (side[::-1], rng.standard_normal(x.shape), 0 * side):
        assert compute_nmse_db(solver.solve(y, unrelated_side).x, x) < without_side_db + 0.5


def test_good_side_information_replaces_measurements(rng):
    matrix, x = draw_gaussian_matrix(48, 256), draw_sparse_signals(rng, 600, 256, 25)
    side = x * np.abs(rng.standard_normal(x.shape))
    solver = sf.fit(matrix, codes=x[100:], side=side[100:], snr_db=np.inf)
    assert compute_nmse_db(solver.solve(x[:100] @ matrix.T, side[:100]).x, x[:100]) < -60


def test_sparse_sketch_uses_sparse_vamp_with_pursuit_fallback(rng):
    sketch = draw_sparse_signals(rng, 400, 160, 8).T
    solver, x = sf.fit(sketch), draw_sparse_signals(rng, 200, 400, 45)
    result = solver.solve(add_noise(rng, x @ sketch.T, 40))
    assert solver.settings.algorithm == "sparse-vamp"
    assert result.ok.mean() > 0.97
    assert compute_nmse_db(result.x[result.ok], x[result.ok]) < -35


def test_network_uses_entry_priors_from_codes(matrix, rng):
    x = np.pad(draw_sparse_signals(rng, 400, 30, 20), ((0, 0), (0, 50)))
    plain, informed = (
        sf.fit(matrix, layers=8, steps=0, **hints).solve(x[:50] @ matrix.T).x
        for hints in ({"density": 0.25}, {"codes": x[50:]})
    )
    assert compute_nmse_db(informed, x[:50]) < compute_nmse_db(plain, x[:50]) - 10


def test_banded_matrix_is_not_sparse_sketch(rng):
    kernel = rng.standard_normal(8)
    band = np.array([np.convolve(unit, kernel, "same")[::2] for unit in np.eye(400)]).T
    assert not MatrixProperties(DenseOperator(band)).is_sparse_sketch
    assert MatrixProperties(DenseOperator(rng.permuted(band, axis=0))).is_sparse_sketch

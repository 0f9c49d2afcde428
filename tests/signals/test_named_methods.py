import numpy as np
import pytest
import torch
from problems import add_noise, compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals
from sklearn.linear_model import Lasso

import sparsefold as sf
from sparsefold.core.methods import SIDE_METHODS, get_method_names

A = draw_gaussian_matrix(30, 50)


def compute_relative_errors(result, x):
    return np.linalg.norm(result.x - x, axis=1) / np.linalg.norm(x, axis=1)


@pytest.mark.parametrize("method", get_method_names())
def test_saved_method_improves_on_untrained_and_matches_pytorch(method, rng, tmp_path):
    sf.fit(A, method=method, layers=4, density=0.25, snr_db=np.inf, steps=40).save(tmp_path / "m")
    solver, x = sf.load(tmp_path / "m"), draw_sparse_signals(rng, 300, 50, 12)
    y, side = x @ A.T, [x * np.abs(rng.standard_normal(x.shape))] * (method in SIDE_METHODS)
    result, tensors = solver.solve(y, *side), [torch.tensor(v).float() for v in (y, *side)]
    assert compute_nmse_db(result.x, x) < compute_nmse_db(
        sf.network(method, A, 4)(*tensors).detach().numpy(), x
    )
    # Rounding can break a near tie in support selection, so a few signals may differ.
    eager = solver.network()(*tensors).x.detach().numpy()
    assert np.mean(np.abs(result.x - eager).max(1) < 1e-4) > 0.98
    assert (
        np.mean(np.abs(np.log(result.error / compute_relative_errors(result, x))) < np.log(3)) > 0.9
    )
    zero_result = solver.solve(0 * y[0], *(w[0] for w in side))
    assert (zero_result.x.any(), zero_result.ok) == (False, True)


def test_lam_is_in_input_units(rng):
    matrix = A * np.linspace(1, 3, 50)
    y = 7 * draw_sparse_signals(rng, 4, 50, 3) @ matrix.T
    reference = Lasso(2 / 30, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(matrix, y.T).coef_
    assert (
        compute_nmse_db(sf.fit(matrix, method="fista", lam=2, layers=150).solve(y).x, reference)
        < -50
    )


@pytest.mark.parametrize("domain", ["complex", "nonnegative"])
def test_complex_and_nonnegative_signals_are_recovered(domain, rng):
    x = np.abs(draw_sparse_signals(rng, 50, 50, 3)) * (
        np.exp(7j * rng.random((50, 50))) if domain == "complex" else 1
    )
    solver = sf.fit(A, method="ebt-lista-ss", norm=1, layers=10, steps=40, **{domain: True})
    estimates = solver.solve(x @ A.T).x
    assert compute_nmse_db(estimates, x) < -20
    assert np.iscomplexobj(estimates) if domain == "complex" else estimates.min() >= 0


def test_ebt_with_support_selection_adapts_to_sparser_signals(rng):
    matrix, x = draw_gaussian_matrix(100, 200), draw_sparse_signals(rng, 200, 200, 4)
    options = {"density": 0.2, "snr_db": np.inf, "steps": 150}
    plain, ebt = (sf.fit(matrix, method=m, **options) for m in ("lista-ss", "ebt-lista-ss"))
    # The advantage is 15 dB after the default 600 steps, and 0 without ρ's lower bound.
    assert (
        compute_nmse_db(ebt.solve(x @ matrix.T).x, x)
        < compute_nmse_db(plain.solve(x @ matrix.T).x, x) - 5
    )


def test_error_estimate_is_in_input_units(rng):
    matrix, x = A * np.geomspace(0.1, 10, 50), draw_sparse_signals(rng, 500, 50, 4)
    result = sf.fit(matrix, method="lista-cp", steps=40).solve(add_noise(rng, x @ matrix.T, 30))
    assert np.mean(compute_relative_errors(result, x) > 0.5) > 0.1
    assert np.mean(result.ok & (compute_relative_errors(result, x) > 0.5)) < 0.02


@pytest.mark.parametrize("method", [None, "lista-cp"])
def test_nonnegative_examples_do_not_impose_constraint(method, rng):
    codes, x = np.abs(draw_sparse_signals(rng, 300, 50, 3)), draw_sparse_signals(rng, 100, 50, 3)
    solver = sf.fit(A, method=method, layers=8, codes=codes, steps=20)
    assert np.median(compute_relative_errors(solver.solve(x @ A.T), x)) < 0.1


def test_complex_network_is_phase_equivariant(rng):
    y, phase_factor = (
        (draw_sparse_signals(rng, 20, 50, 5) * np.exp(7j * rng.random((20, 50)))) @ A.T,
        np.exp(0.7j),
    )
    solver = sf.fit(A, method="alista", layers=3, complex=True, steps=0)
    assert compute_nmse_db(solver.solve(phase_factor * y).x, phase_factor * solver.solve(y).x) < -80

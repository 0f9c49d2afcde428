"""`lasso` against CVXPY and scikit-learn."""

import cvxpy
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_gaussian_matrix,
    draw_sparse_signals,
)
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import Lasso

import sparsefold as sf
from sparsefold.solvers import planner
from sparsefold.solvers.kernels.exponential_decay import solve_decay
from sparsefold.solvers.portable import admm, fista

A = draw_gaussian_matrix(20, 40)
X = draw_sparse_signals(np.random.default_rng(0), 20, 40, 4)
Y = add_noise(np.random.default_rng(1), X @ A.T, 25)


def solve_with_cvxpy(matrix, y, lam, side=None):
    """Return the objective as a function, and its minimum according to CVXPY."""
    x = cvxpy.Variable(matrix.shape[1], complex=np.iscomplexobj(y))
    cost = cvxpy.sum_squares(matrix @ x - y) / 2 + lam * cvxpy.norm1(x)
    cost += 0 if side is None else lam * cvxpy.norm1(x - side)
    minimum = cvxpy.Problem(cvxpy.Minimize(cost)).solve(cvxpy.CLARABEL)

    def evaluate_objective(value):
        x.value = value
        return cost.value

    return evaluate_objective, minimum


@pytest.mark.parametrize("lam", [1.0, 0.1, 0.003])
def test_solution_matches_scikit_learn(lam):
    reference = Lasso(lam / 20, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(A, Y.T).coef_
    result = sf.lasso(A, Y, lam, tol=1e-11)
    assert result.ok.all()
    np.testing.assert_allclose(result.x, reference, atol=1e-6)
    np.testing.assert_array_equal(result.x == 0, reference == 0)


@given(
    st.integers(0, 999),
    st.integers(2, 30),
    st.integers(2, 30),
    st.sampled_from(["l1", "side", "complex"]),
)
def test_gap_bounds_suboptimality(seed, m, n, variant):
    rng = np.random.default_rng(seed)
    matrix, y = (
        draw_gaussian_matrix(m, n, seed) * 10 ** rng.uniform(-1, 1, n),
        rng.standard_normal(m),
    )
    side = draw_sparse_signals(rng, 1, n, 2)[0] if variant == "side" else None
    if variant == "complex":
        matrix, y = matrix * np.exp(7j * rng.random((m, n))), y + 1j * rng.standard_normal(m)
    result = sf.lasso(matrix, y, 0.2, side, tol=1e-3)
    evaluate_objective, minimum = solve_with_cvxpy(matrix, y, 0.2, side)
    assert result.ok
    assert evaluate_objective(result.x) - minimum <= (result.gap + 1e-7) * evaluate_objective(
        result.x
    )


def test_complex_entry_is_shrunk_by_magnitude():
    np.testing.assert_allclose(sf.lasso([[1]], [3 + 4j], 1, tol=1e-12).x, [2.4 + 3.2j], rtol=1e-6)


def test_lam_is_per_signal_when_batch_size_equals_row_count():
    lam = np.geomspace(0.01, 1, 20)
    separate_solutions = [sf.lasso(A, y, each, tol=1e-9).x for y, each in zip(Y, lam, strict=True)]
    np.testing.assert_allclose(sf.lasso(A, Y, lam, tol=1e-9).x, separate_solutions, atol=1e-6)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_solution_is_scale_equivariant(factor):
    scaled = sf.lasso(A * factor, Y * 1e-6, 0.1 * factor * 1e-6).x
    np.testing.assert_allclose(scaled * factor * 1e6, sf.lasso(A, Y, 0.1).x, atol=1e-4)


def test_zero_duplicate_and_badly_scaled_columns():
    matrix = A * np.geomspace(1e-3, 1e3, 40)
    matrix[:, 30], matrix[:, 21] = 0, matrix[:, 20]
    result = sf.lasso(matrix, Y, 0.1)
    evaluate_objective, minimum = solve_with_cvxpy(matrix, Y[0], 0.1)
    assert result.ok.all()
    assert not result.x[:, 30].any()
    assert evaluate_objective(result.x[0]) == pytest.approx(minimum, rel=2e-4)


def test_zero_empty_and_tensor_inputs():
    result = sf.lasso(A, np.zeros(20), 0.1)
    assert (result.x.any(), result.gap, result.ok) == (False, 0, True)
    assert sf.lasso(A, Y[:0], 0.1).x.shape == (0, 40)
    assert sf.lasso(A, torch.tensor(Y).float(), 0.1).x.dtype == torch.float32


def test_iteration_limit_clears_ok():
    assert not sf.lasso(A, Y, 0.01, max_iterations=2).ok.any()


@pytest.mark.parametrize("lam", [0, -1, np.nan, [0.1, 0.2]])
def test_invalid_lam_raises(lam):
    with pytest.raises(sf.InputError, match="lam"):
        sf.lasso(A, Y, lam)


@pytest.mark.parametrize(
    ("matrix", "nonnegative"),
    [
        (draw_gaussian_matrix(120, 200), False),
        (draw_gaussian_matrix(120, 200), True),
        (build_ricker_matrix(80), False),
    ],
    ids=["coordinate descent", "active set, x ≥ 0", "active set"],
)
def test_each_kernel_converges_without_admm(rng, monkeypatch, matrix, nonnegative):
    monkeypatch.setattr(admm, "_run_round", None)
    y = add_noise(rng, draw_sparse_signals(rng, 8, matrix.shape[1], 8) @ matrix.T, 30)
    options = {"fit_intercept": False, "tol": 1e-12, "max_iter": 10**6, "positive": nonnegative}
    reference = Lasso(0.05 / len(matrix), **options).fit(matrix, y.T).coef_
    result = sf.lasso(matrix, y, 0.05, nonnegative=nonnegative)
    assert result.ok.all()
    np.testing.assert_allclose(result.x, reference, atol=1e-3)


VARIANTS = ["weights", "free", "groups", "nonnegative", "complex", "start"]


@given(st.integers(0, 999), st.sets(st.sampled_from(VARIANTS)), st.booleans())
def test_gap_bounds_suboptimality_for_every_variant(seed, variants, as_operator):
    rng = np.random.default_rng(seed)
    matrix, y = (
        draw_gaussian_matrix(12, 18, seed) * 10 ** rng.uniform(-0.5, 0.5, 18),
        rng.standard_normal(12),
    )
    if "complex" in variants:
        matrix, y = matrix * np.exp(7j * rng.random((12, 18))), y + 1j * rng.standard_normal(12)
    labels = rng.permutation(np.arange(18) % 7 if "groups" in variants else np.arange(18))
    weights = rng.uniform(0.2, 3, 18) ** ("weights" in variants)
    weights[:2] *= "free" not in variants
    nonnegative = "nonnegative" in variants
    x = cvxpy.Variable(18, complex="complex" in variants and not nonnegative)
    norms = (weights[label] * cvxpy.norm2(x[labels == label]) for label in set(labels))
    cost = cvxpy.sum_squares(matrix @ x - y) / 2 + 0.3 * sum(norms)
    minimum = cvxpy.Problem(cvxpy.Minimize(cost), [x >= 0] if nonnegative else []).solve("CLARABEL")
    options = {"nonnegative": nonnegative, "weights": weights[labels]}
    options |= {"groups": labels} if "groups" in variants else {}
    options |= {"start": rng.standard_normal(18)} if "start" in variants else {}
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(planner, "MAX_DENSIFIED_ENTRIES", 0)
        sensing = aslinearoperator(matrix) if as_operator else matrix
        results = [
            sf.lasso(sensing, y, 0.3, None, 1e-5, max_iterations, **options)
            for max_iterations in (3, 20_000)
        ]
    assert results[1].ok
    for result in results:
        x.value = result.x
        assert not nonnegative or result.x.min() >= 0
        assert -1e-6 <= cost.value - minimum <= (result.gap + 1e-6) * cost.value


def test_more_unpenalized_entries_than_measurements(rng):
    matrix, weights = draw_gaussian_matrix(6, 50).cumsum(1), np.arange(50) % 3
    y = rng.standard_normal((20, 6))
    x = sf.lasso(matrix, y, 0.01, weights=weights, max_iterations=2000).x
    np.testing.assert_allclose(x @ matrix.T, y, atol=1e-5)
    assert not x[:, weights > 0].any()


def test_per_group_weights_match_per_signal_weights():
    labels, weights = np.arange(40) // 4, np.linspace(0.5, 2, 10)
    each = sf.lasso(A, Y, 0.1, tol=1e-9, groups=labels, weights=weights).x
    tiled = np.tile(weights[labels], (20, 1))
    np.testing.assert_allclose(sf.lasso(A, Y, 0.1, tol=1e-9, groups=labels, weights=tiled).x, each)


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"groups": np.arange(200) // 4}])
def test_start_at_solution_converges_immediately(rng, options):
    matrix = draw_gaussian_matrix(120, 200)
    y = add_noise(rng, draw_sparse_signals(rng, 8, 200, 20) @ matrix.T, 30)
    start = sf.lasso(matrix, y, 0.02, tol=1e-8, **options).x
    original_start = start.copy()
    assert not sf.lasso(matrix, y, 0.02, max_iterations=1, **options).ok.any()
    assert sf.lasso(matrix, y, 0.02, max_iterations=1, start=start, **options).ok.all()
    assert sf.lasso(matrix, y, 0.018, start=start, **options).ok.all()
    np.testing.assert_array_equal(start, original_start)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_block_descent_converges_without_fista(rng, monkeypatch, nonnegative):
    kernel = (
        np.pad(3 * 0.9 ** np.arange(50), (49, 0)) if nonnegative else build_ricker_matrix(61)[30]
    )
    operator = sf.operators.Convolution(kernel, 1100)
    y = add_noise(rng, np.abs(draw_sparse_signals(rng, 2, 1100, 30)) @ operator.T, 30)
    reference = sf.lasso(operator.toarray(), y, 0.1, tol=1e-10, nonnegative=nonnegative).x
    monkeypatch.setattr(fista, "_run_round", None)
    estimate = sf.lasso(operator, y, 0.1, tol=1e-6, nonnegative=nonnegative).x
    np.testing.assert_allclose(estimate, reference, atol=1e-3)


@given(st.integers(0, 999), st.floats(0.3, 0.99))
def test_pooling_matches_lasso_for_exponential_kernel(seed, rate):
    rng, lags = np.random.default_rng(seed), np.arange(40)[:, None] - np.arange(40)
    matrix, y, weights = np.tril(rate ** np.abs(lags)), rng.normal(1, 1, (2, 40)), rng.random(40)
    expected = sf.lasso(matrix, y, 0.5, tol=1e-12, nonnegative=True, weights=weights).x
    estimate = solve_decay(y, np.tile(0.5 * weights, (2, 1)), rate)
    np.testing.assert_allclose(estimate, expected, atol=1e-6)


def test_tiny_lam_on_convolution_clears_ok(rng):
    operator = sf.operators.Convolution(build_ricker_matrix(91, 0.05)[45], 1100)
    y = add_noise(rng, draw_sparse_signals(rng, 1, 1100, 20) @ operator.T, 30)
    result = sf.lasso(operator, y, 1e-8, max_iterations=100)
    assert not result.ok.any()
    assert compute_nmse_db(result.x @ operator.T, y) < -28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -np.ones(40)}, "not be negative"),
        ({"weights": np.ones(39)}, "weights has shape"),
        ({"weights": np.arange(40), "groups": np.arange(40) // 2}, "one weight"),
        ({"start": X[:3]}, "start has shape"),
        ({"start": X * 1j}, "complex"),
        ({"side": X, "groups": np.arange(40)}, "without nonnegative or groups"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.lasso(A, Y, 0.1, **options)

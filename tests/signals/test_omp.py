"""`omp` against brute force and scikit-learn."""

import numpy as np
import pytest
from problems import build_ricker_matrix, compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals
from sklearn.linear_model import orthogonal_mp

import sparsefold as sf
from sparsefold.operators import dense

A = draw_gaussian_matrix(30, 70)


def run_forward_selection(matrix, y, count):
    """Order-recursive OMP by brute force: least squares with each column in turn."""
    selected = []

    def compute_misfit(j):
        columns = matrix[:, [*selected, j]]
        return np.linalg.norm(y - columns @ np.linalg.lstsq(columns, y)[0])

    for _ in range(count):
        selected.append(min(set(range(matrix.shape[1])) - set(selected), key=compute_misfit))
    x = np.zeros(matrix.shape[1], y.dtype)
    x[selected] = np.linalg.lstsq(matrix[:, selected], y)[0]
    return x


@pytest.mark.parametrize("can_store_gram", [True, False])
@pytest.mark.parametrize("matrix_type", ["real", "complex", "coherent"])
def test_order_recursive_rule_matches_forward_selection(
    rng, monkeypatch, matrix_type, can_store_gram
):
    monkeypatch.setattr(dense.DenseOperator, "can_store_gram", can_store_gram)
    matrix = (build_ricker_matrix(70) if matrix_type == "coherent" else A) * np.geomspace(
        0.01, 100, 70
    )
    y = rng.standard_normal((3, len(matrix)))
    if matrix_type == "complex":
        matrix, y = matrix * np.exp(7j * rng.random(A.shape)), y + 1j * y[::-1]
    result = sf.omp(matrix, y, nonzeros=6)
    np.testing.assert_allclose(
        result.x, [run_forward_selection(matrix, v, 6) for v in y], rtol=1e-8
    )
    np.testing.assert_allclose(result.residual, np.linalg.norm(y - result.x @ matrix.T, axis=1))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-12), ("f4", 1e-4)])
def test_classical_rule_matches_scikit_learn(rng, dtype, tolerance):
    y = rng.standard_normal((20, 30)).astype(dtype)
    estimate = sf.omp(A, y, 5, order_recursive=False).x
    assert estimate.dtype == dtype
    np.testing.assert_allclose(estimate, orthogonal_mp(A, y.T, n_nonzero_coefs=5).T, atol=tolerance)


def test_stops_at_residual_bound_or_exact_fit(rng):
    x = draw_sparse_signals(rng, 20, 70, 3)
    x[0] = 0
    exact = sf.omp(A, x @ A.T, residual=0).x
    assert compute_nmse_db(exact, x) < -280
    assert np.median((exact != 0).sum(1)) == 3
    y, max_residuals = rng.standard_normal((20, 30)), np.linspace(1, 3, 20)
    estimate = sf.omp(A, y, residual=max_residuals)
    previous_residuals = [
        sf.omp(A, v, int(k) - 1).residual for v, k in zip(y, (estimate.x != 0).sum(1), strict=True)
    ]
    assert (estimate.residual <= max_residuals).all()
    assert (previous_residuals > max_residuals).all()


@pytest.mark.parametrize("options", [{}, {"nonzeros": 0}, {"nonzeros": 2.5}, {"residual": -1}])
def test_invalid_limits_raise(options):
    with pytest.raises(sf.InputError, match=r"nonzeros|residual"):
        sf.omp(A, np.ones(30), **options)

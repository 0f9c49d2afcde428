"""The compiled primitives of the kernels, against NumPy and SciPy."""

import numpy as np
import pytest
from problems import draw_gaussian_matrix
from scipy import special

from sparsefold.compiled import elementwise, vectors
from sparsefold.compiled.elementwise import erf, exp, log, sigmoid
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.vectors import add_rows, find_above, find_argmax
from sparsefold.operators.dense import DenseOperator
from sparsefold.solvers.kernels import tableau


@pytest.fixture(autouse=True)
def _use_private_cache(tmp_path, monkeypatch):
    """Keep these kernels out of the user's cache."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@Kernel
def evaluate_functions(v, results):
    for j in range(len(v)):
        results[0, j], results[1, j] = exp(v[j]), log(abs(v[j]))
        results[2, j], results[3, j] = sigmoid(v[j]), erf(v[j])


@Kernel
def evaluate_products(
    totals, doubles, rows, bfloat16_rows, double_rows, index, weights, double_weights, counts
):
    add_rows(totals[0], rows, index, weights, len(weights))
    add_rows(totals[1], bfloat16_rows, index, weights, len(weights))
    add_rows(doubles, double_rows, index, double_weights, len(weights))
    counts[0], counts[1] = find_above(totals[0], 2.0, index), find_argmax(totals[0])


def test_compiled_elementwise_functions_match_scipy():
    v, results = np.linspace(-30, 30, 1000, dtype="f"), np.zeros((4, 1000), "f")
    evaluate_functions(v, results)
    expected = [np.exp(v), np.log(abs(v)), special.expit(v), special.erf(v)]
    np.testing.assert_allclose(results[:3], expected[:3], rtol=1e-5)
    np.testing.assert_allclose(results[3], expected[3], atol=5e-6)
    np.testing.assert_allclose(elementwise.sigmoid(v), expected[2], atol=1e-6)


def test_add_rows_and_searches_match_numpy(rng):
    for width in (1, 32, 90, 500):
        matrix, weights = rng.standard_normal((40, width)), rng.standard_normal(9)
        index = vectors.allocate_padded(max(width, 9), np.uint32)
        index[:9] = rng.permutation(40)[:9]
        expected, counts = weights @ matrix[index[:9]], np.zeros(2, int)
        totals, doubles = (
            vectors.allocate_padded((2, width), "f"),
            vectors.allocate_padded(width, float),
        )
        packed_forms = (
            vectors.pad_rows(matrix),
            vectors.pack_bfloat16(matrix),
            vectors.pad_rows(matrix, float),
        )
        evaluate_products(
            totals, doubles, *packed_forms, index, weights.astype("f"), weights, counts
        )
        for actual, tolerance in ((doubles, 1e-13), (totals[0], 1e-5), (totals[1], 0.03)):
            np.testing.assert_allclose(actual[:width], expected, atol=tolerance)
        np.testing.assert_array_equal(index[: counts[0]], np.flatnonzero(abs(expected) > 2))
        assert counts[1] == (expected.argmax() if expected.max() > 0 else -1)


@pytest.mark.parametrize("with_gram", [True, False])
@pytest.mark.parametrize("phases", [0, 7j])
def test_tableau_updates_match_direct_computation(rng, phases, with_gram):
    operator = DenseOperator(draw_gaussian_matrix(12, 20) * np.exp(phases * rng.random((12, 20))))
    A, dtype, ridge = operator.matrix, operator.dtype, 0.01
    y = A @ rng.standard_normal(20)
    y /= np.linalg.norm(y)
    gram, rows = operator.gram, vectors.pad_rows(A, dtype)
    scratch = [vectors.allocate_padded(length, dtype) for length in (12, 9, 20)]
    columns = tableau.ColumnProducts(
        gram[: 20 * with_gram], rows, np.arange(32), scratch[0][:12], *scratch[1:]
    )
    state = tableau.Tableau.allocate(8, 20, dtype)
    tableau.clear_tableau(state, y @ A.conj(), ridge)
    for j in (3, 17, 5, 9, 11):
        tableau.add_entry(state, columns, j)
    tableau.remove_entry(state, columns, 1)
    active, inactive = A[:, [3, 11, 5, 9]], np.setdiff1d(range(20), [3, 11, 5, 9])
    inverse = np.linalg.inv(active.conj().T @ active + ridge * np.eye(4))
    mean, residual_projector = (
        inverse @ active.conj().T @ y,
        np.eye(12) - active @ inverse @ active.conj().T,
    )
    np.testing.assert_allclose(state.mean[:4], mean)
    np.testing.assert_allclose(state.q[inactive], (A.conj().T @ residual_projector @ y)[inactive])
    np.testing.assert_allclose(
        state.schur[inactive], np.diag(A.conj().T @ residual_projector @ A)[inactive] + ridge
    )
    log_determinant = -np.linalg.slogdet(ridge * inverse)[1]
    np.testing.assert_allclose(
        state.scalars[:2], [y.conj() @ residual_projector @ y, log_determinant]
    )

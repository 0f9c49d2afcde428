"""The default solver on operators that are never made dense."""

import tracemalloc

import numpy as np
import pylops
import pytest
import scipy.fft
import scipy.linalg
import scipy.signal
import scipy.sparse
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_sparse_signals,
    read_satellite_pair,
)
from scipy.sparse.linalg import aslinearoperator

import sparsefold as sf
from sparsefold.operators import Convolution, Dct, Fourier, Hadamard, Wavelet

WAVELET = build_ricker_matrix(61)[30]


@pytest.mark.parametrize("form", [scipy.sparse.coo_matrix, aslinearoperator, pylops.MatrixMult])
def test_small_operator_matches_dense_solve(matrix, solver, rng, form):
    y = add_noise(rng, draw_sparse_signals(rng, 20, 80, 5) @ matrix.T, 30)
    np.testing.assert_allclose(sf.solve(form(matrix), y).x, solver.solve(y).x, atol=1e-5)


LARGE = {
    "hadamard": lambda rng: Hadamard(rng.permutation(8192)[:2048], 8192),
    "fourier": lambda rng: Fourier(rng.random((64, 128)) < 0.25),
    "sparse": lambda rng: scipy.sparse.random_array((2048, 8192), density=0.01, rng=rng),
    "external": lambda rng: (
        pylops.Restriction(8192, rng.permutation(8192)[:2048]) @ pylops.signalprocessing.DCT(8192)
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_operator_is_solved_without_dense_matrix(name, rng):
    A, x = (
        LARGE[name](rng),
        np.vstack(
            [draw_sparse_signals(rng, 2, 8192, 160), draw_sparse_signals(rng, 1, 8192, 3000)]
        ),
    )
    y = np.array([A @ row for row in x])
    y[1] = add_noise(rng, y[1:2], 30)[0]
    tracemalloc.start()
    result = sf.solve(A, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 8192 * 2, "a quarter of the matrix"
    assert compute_nmse_db(result.x[0], x[0]) < -100
    assert compute_nmse_db(result.x[1], x[1]) < -33
    assert 20 * np.log10(result.error[1]) == pytest.approx(
        compute_nmse_db(result.x[1], x[1]), abs=9
    )
    assert result.status.tolist() == ["ok", "ok", "dense"]


@pytest.mark.parametrize("external", [False, True])
def test_long_trace_deconvolution_beats_lasso(rng, external):
    convolution, x = Convolution(WAVELET, 6000), draw_sparse_signals(rng, 1, 6000, 100)
    x[0, [0, -1]] = 1
    y = add_noise(rng, x @ convolution.T, 30)
    A = pylops.signalprocessing.Convolve1D(6000, WAVELET, offset=30) if external else convolution
    solver = sf.fit(A)
    result = solver.solve(y)
    assert solver.settings.algorithm == "deconvolution"
    assert (
        compute_nmse_db(result.x, x)
        < min(compute_nmse_db(sf.lasso(convolution, y, lam).x, x) for lam in (0.01, 0.1, 1)) - 6
    )
    np.testing.assert_allclose(result.x[0, [0, -1]], 1, atol=0.1)
    assert solver.solve(convolution @ rng.standard_normal(6000)).status != "ok"
    assert not solver.solve(np.zeros(6000)).x.any()


def test_noisy_dense_spikes_preserve_rate(rng):
    A, x = Convolution(np.pad(0.95 ** np.arange(150), (149, 0)), 4000), rng.poisson(0.05, 4000)
    result = sf.solve(A, A @ x + 0.6 * rng.standard_normal(4000), nonnegative=True)
    assert not result.ok
    assert result.x.min() >= 0
    assert np.corrcoef(*(v.reshape(-1, 10).sum(1) for v in (result.x, x)))[0, 1] > 0.85


def test_dense_signal_falls_back_to_least_squares(rng):
    A, x = Dct(2048), rng.standard_normal(2048)
    result = sf.solve(A, A @ x)
    assert result.status == "dense"
    assert compute_nmse_db(result.x, x) < -100


def test_two_dimensional_deconvolution(rng):
    blur = np.exp(-(np.arange(-4, 5) ** 2) / 3)
    A, x = (
        Convolution(np.outer(blur, blur), (40, 40)),
        np.abs(draw_sparse_signals(rng, 1, 1600, 12)),
    )
    assert compute_nmse_db(sf.solve(A, add_noise(rng, x @ A.T, 40), nonnegative=True).x, x) < -25


def test_wavelet_image_beats_lasso_and_estimates_error(rng):
    image = read_satellite_pair(128, 128)[0].ravel() / 1.0
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(128)] * 2))
    A, basis = Fourier(rng.random((128, 128)) < 0.05 / (radius + 1e-9)), Wavelet((128, 128))
    y = A @ image
    result, scale = sf.solve(A, y, basis="db4"), image.std()
    lassos = [basis @ sf.lasso(A @ basis, y, lam * scale, tol=0.01).x for lam in (0.003, 0.03)]
    assert compute_nmse_db(result.x, image) < min(compute_nmse_db(x, image) for x in lassos) - 1
    assert 20 * np.log10(result.error) == pytest.approx(compute_nmse_db(result.x, image), abs=9)
    # Random rows of a Hadamard matrix miss most of an image's coarse content.
    random_rows = Hadamard(1 + rng.permutation(128**2 - 1)[:4000], (128, 128))
    assert not sf.solve(random_rows, random_rows @ (image - image.mean()), basis="db4").ok


def test_sparse_wavelet_coefficients_are_recovered_exactly(rng):
    A, x = Fourier(rng.random(4096) < 0.3), draw_sparse_signals(rng, 1, 4096, 60) @ Wavelet(4096).T
    assert compute_nmse_db(sf.solve(A, x @ A.T, basis="db4").x, x) < -90


def test_groups_and_joint_on_operator(rng):
    A = Hadamard(rng.permutation(4096)[:512], 4096)
    labels = rng.permutation(4096) // 8
    x = (draw_sparse_signals(rng, 1, 512, 24) != 0)[:, labels] * rng.standard_normal((3, 4096))
    assert not sf.solve(A, A @ x[0]).ok
    assert compute_nmse_db(sf.solve(A, A @ x[0], groups=labels).x, x[0]) < -60
    assert compute_nmse_db(sf.solve(A, x @ A.T, joint=True).x, x) < -60


def test_large_operator_with_dct_basis(rng):
    rows, x = (
        rng.permutation(4096)[:600],
        scipy.fft.idct(draw_sparse_signals(rng, 2, 4096, 30), norm="ortho"),
    )
    sampling = scipy.sparse.eye_array(4096, format="csr")[rows]
    assert compute_nmse_db(sf.solve(sampling, x[:, rows], basis="dct").x, x) < -60


def test_noisy_sparse_spikes_give_rate_and_are_not_ok(rng):
    operator = Convolution(np.pad(0.97 ** np.arange(150), (149, 0)), 6000)
    x = (rng.random(6000) < 0.01).astype(float)
    result = sf.solve(operator, operator @ x + 0.6 * rng.standard_normal(6000), nonnegative=True)
    assert not result.ok
    assert np.count_nonzero(result.x) > 3 * np.count_nonzero(x)
    assert np.corrcoef(*(v.reshape(-1, 10).sum(1) for v in (result.x, x)))[0, 1] > 0.8


def test_large_operator_approaches_oracle_least_squares(rng):
    operator, x = (
        Hadamard(rng.permutation(4096)[:1000], 4096),
        draw_sparse_signals(rng, 4, 4096, 150),
    )
    y, matrix, oracle = add_noise(rng, x @ operator.T, 40), operator.toarray(), np.zeros_like(x)
    for row, measured, support in zip(oracle, y, x != 0, strict=True):
        row[support] = np.linalg.lstsq(matrix[:, support], measured)[0]
    assert compute_nmse_db(sf.solve(operator, y).x, x) < compute_nmse_db(oracle, x) + 2


def test_external_operator_with_unequal_column_norms(rng):
    norms, x = np.geomspace(0.03, 30, 2048), draw_sparse_signals(rng, 2, 2048, 40)
    matrix = rng.standard_normal((600, 2048)) * norms
    assert (
        compute_nmse_db(sf.solve(aslinearoperator(matrix), (x / norms) @ matrix.T).x * norms, x)
        < -50
    )

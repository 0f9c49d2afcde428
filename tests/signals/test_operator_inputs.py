"""Side information, image shapes and measurement layouts with operators."""

import cvxpy
import numpy as np
import pylops
import pytest
import sigpy
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_gaussian_matrix,
    draw_sparse_signals,
    read_satellite_pair,
)
from scipy.sparse.linalg import LinearOperator

import sparsefold as sf
from sparsefold.operators import Convolution, Fourier, Hadamard, Mask, Nufft, Radon, Sense, Wavelet
from sparsefold.priors.penalty import SidePenalty

SHAPE = (64, 64)
IMAGE = read_satellite_pair(*SHAPE)[0] / 1.0
FREQUENCY = np.hypot(*np.meshgrid(*[np.fft.fftfreq(64)] * 2))
MASK = np.random.default_rng(0).random(SHAPE) * FREQUENCY < 0.08


@pytest.mark.parametrize("problem_type", ["hadamard", "fourier", "trace", "nonnegative-trace"])
def test_related_side_helps_and_unrelated_side_does_not_hurt(rng, problem_type):
    A, active_count, snr_db = {
        "hadamard": (Hadamard(rng.permutation(4096)[:512], 4096), 190, 30),
        "fourier": (Fourier(rng.random(4096) < 0.1), 230, 30),
        "trace": (Convolution(build_ricker_matrix(61, 0.06)[30], 3000), 100, 15),
        "nonnegative-trace": (Convolution(np.pad(0.95 ** np.arange(99), (98, 0)), 3000), 80, 6),
    }[problem_type]
    x, unrelated = draw_sparse_signals(rng, 2, A.shape[1], active_count)[:, None]
    options = {"nonnegative": problem_type == "nonnegative-trace"}
    x = np.abs(x) if options["nonnegative"] else x
    y = add_noise(rng, x @ A.T, snr_db)
    related = np.where(rng.random(x.shape) < 0.9, x * rng.uniform(0.5, 1.5, x.shape), unrelated)
    baseline = compute_nmse_db(sf.solve(A, y, **options).x, x)
    for factor in (1e-6, 1e6j):
        assert compute_nmse_db(sf.solve(A, y, side=factor * related, **options).x, x) < baseline - 3
    for side in (unrelated, 0 * x, 1 + 0 * x, rng.standard_normal(x.shape)):
        assert compute_nmse_db(sf.solve(A, y, side=side, **options).x, x) < baseline + 0.3


def test_image_side_helps_through_an_operator_without_shape(rng):
    fourier = Fourier(MASK)
    A = LinearOperator(fourier.shape, fourier.matvec, fourier.rmatvec, dtype=complex)
    y, options = fourier @ IMAGE.ravel(), {"basis": "db4", "shape": SHAPE}
    baseline = sf.solve(A, y, **options).x
    np.testing.assert_allclose(
        baseline, sf.solve(fourier, y, basis="db4").x, atol=0.1 * IMAGE.std()
    )
    inverted = (IMAGE.max() - IMAGE) ** 1.5
    guided, misguided = (sf.solve(A, y, side=w, **options).x for w in (inverted, inverted.T))
    assert compute_nmse_db(guided, IMAGE.ravel()) < compute_nmse_db(baseline, IMAGE.ravel()) - 3
    assert (
        compute_nmse_db(misguided, IMAGE.ravel()) < compute_nmse_db(baseline, IMAGE.ravel()) + 0.3
    )
    with pytest.warns(UserWarning, match=r"one-dimensional; pass shape=\(height, width\)"):
        sf.fit(A, basis="db4")
    with pytest.raises(sf.InputError, match=r"shape is \(64, 63\)"):
        sf.fit(A, basis="db4", shape=(64, 63))


def test_shape_applies_to_a_matrix_in_python_and_on_the_command_line(rng, cli):
    matrix, x = (
        draw_gaussian_matrix(100, 256),
        draw_sparse_signals(rng, 3, 256, 8) @ Wavelet((16, 16), "haar").T,
    )
    assert compute_nmse_db(sf.solve(matrix, x @ matrix.T, basis="haar", shape=(16, 16)).x, x) < -80
    np.save("A.npy", matrix)
    np.save("Y.npy", x @ matrix.T)
    cli("solve A.npy Y.npy --basis haar --shape 16,16 -o X.npy")
    assert compute_nmse_db(np.load("X.npy"), x) < -80


def test_complex_side_proximal_operator_matches_cvxpy(rng):
    v, side = 2 * rng.standard_normal((2, 300, 2)) @ [1, 1j]
    side[:20], v[20:40] = 0, side[20:40] * rng.uniform(-2, 3, 20)
    weights, x = rng.uniform(0, 2, 300), cvxpy.Variable(300, complex=True)
    cost = cvxpy.sum_squares(x - v) / 2 + weights @ (cvxpy.abs(x) + cvxpy.abs(x - side))
    cvxpy.Problem(cvxpy.Minimize(cost)).solve("CLARABEL")
    penalty = SidePenalty(weights[None], side=side[None])
    point = penalty.apply_prox(v[None])
    np.testing.assert_allclose(point[0], x.value, atol=5e-3)
    # The Fenchel-Young inequality is tight at a proximal point and its subgradient.
    total = penalty.evaluate(point) + penalty.evaluate_conjugate(v - point, np.ones(1))
    np.testing.assert_allclose(total, np.vecdot(v - point, point).real, rtol=1e-7)


@pytest.mark.parametrize("is_large", [False, True])
def test_complex_lasso_with_side_reaches_the_optimum(rng, monkeypatch, is_large):
    monkeypatch.setattr(
        "sparsefold.solvers.planner.MAX_DENSIFIED_ENTRIES", 0 if is_large else 10**6
    )
    A = Fourier(rng.random(32) < 0.5)
    side = draw_sparse_signals(rng, 1, 32, 8)[0] * np.exp(7j * rng.random(32))
    y, x = A @ (side * rng.uniform(0, 2, 32)), cvxpy.Variable(32, complex=True)
    cost = cvxpy.sum_squares(A.toarray() @ x - y) / 2
    cost += 0.05 * (cvxpy.norm1(x) + cvxpy.norm1(x - side))
    minimum = cvxpy.Problem(cvxpy.Minimize(cost)).solve("CLARABEL")
    result = sf.lasso(A, y, 0.05, side, tol=1e-5)
    x.value = result.x
    assert result.ok
    assert -1e-6 <= cost.value - minimum <= (result.gap + 1e-6) * cost.value


def test_centered_kspace_is_solved_or_refused():
    spectrum = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(IMAGE), norm="ortho"))
    mask = np.fft.fftshift(MASK)
    assert (
        compute_nmse_db(sf.solve(Fourier(mask, True), spectrum, basis="db4").x, IMAGE.ravel()) < -20
    )
    with pytest.raises(sf.InputError, match="centered=True"):
        sf.solve(Fourier(mask), spectrum[mask], basis="db4")
    with pytest.raises(sf.InputError, match="centered=True"):
        sf.lasso(Fourier(mask) @ Wavelet(SHAPE), spectrum[mask], 1.0)


SOLVERS = {
    "solve": sf.solve,
    "fit": lambda A, y: sf.fit(A, measurements=y).solve(y),
    "lasso": lambda A, y: sf.lasso(A, y, 1e-5),
    "omp": lambda A, y: sf.omp(A, y, 3),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_kspace_layouts_and_external_operators(rng, name):
    mask, x = rng.random((12, 10)) < 0.5, draw_sparse_signals(rng, 1, 120, 3)[0]
    spectrum = np.fft.fft2(x.reshape(12, 10), norm="ortho")
    parts = np.stack([spectrum.real, spectrum.imag], -1)
    matrix = rng.standard_normal((30, 120, 2)) @ [1, 1j]
    real_linear = pylops.MatrixMult(matrix, dtype=complex).toreal(forw=False, adj=True)
    linop = sigpy.linop.Multiply(mask.shape, mask) * sigpy.linop.FFT(mask.shape, center=False)
    for A, y in [
        (Fourier(mask), spectrum * mask),
        (Fourier(mask), parts[mask]),
        (Fourier(mask), parts),
        (real_linear, matrix @ x),
        (linop, spectrum * mask),
    ]:
        np.testing.assert_allclose(SOLVERS[name](A, y).x, x, atol=1e-3)


def create_imaging_operator(name, rng):
    if name == "sense":
        ramp = np.linspace(0, 1, 64)
        maps = np.array([np.outer(ramp + 0.5, ramp + 0.5), np.outer(1.5 - ramp, np.exp(1j * ramp))])
        return Sense(maps, MASK)
    if name == "nufft":
        return Nufft(SHAPE, np.argwhere(np.fft.fftshift(MASK)) - 32.0)
    return (
        Mask(rng.random(SHAPE) < 0.5)
        if name == "mask"
        else Radon(SHAPE, np.arange(0, 180, 6), circle=False)
    )


@pytest.mark.parametrize("name", ["radon", "sense", "nufft", "mask"])
def test_imaging_operator_with_wavelet_basis(rng, name):
    A, basis, x = create_imaging_operator(name, rng), Wavelet(SHAPE), IMAGE.ravel()
    y = (A @ x).reshape(A.measurement_shape)
    assert compute_nmse_db(sf.solve(A, y, basis="db4").x, x) < -18
    lam = 1e-3 * np.abs((A @ basis).H @ y.ravel()).max()
    assert compute_nmse_db(basis @ sf.lasso(A @ basis, y, lam, tol=0.05).x, x) < -12


@pytest.mark.parametrize("name", ["solve", "lasso", "omp"])
def test_nan_in_single_plain_signal_raises_but_masked_band_is_left_out(rng, matrix, name):
    x = draw_sparse_signals(rng, 1, 80, 3)[0]
    y = matrix @ x
    y[7] = np.nan
    for plain in (y, y[None], y.tolist()):
        with pytest.raises(sf.InputError, match="nan at row 0, column 7"):
            SOLVERS[name](matrix, plain)
    np.testing.assert_allclose(SOLVERS[name](matrix, np.ma.masked_invalid(y)).x, x, atol=1e-3)

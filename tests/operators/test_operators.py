"""The operators against NumPy, SciPy, PyWavelets, scikit-image and SigPy."""

import pickle

import numpy as np
import pylops
import pytest
import pywt
import scipy.fft
import scipy.linalg
import scipy.signal
import scipy.sparse
import sigpy
import skimage.transform
import torch
from hypothesis import given, strategies as st
from problems import draw_gaussian_matrix, draw_sparse_signals, read_satellite_pair
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import sparsefold as sf
from sparsefold.operators import (
    Convolution,
    Dct,
    Fourier,
    Hadamard,
    Mask,
    Nufft,
    Radon,
    Sense,
    Wavelet,
)
from sparsefold.operators.base import convert_to_operator

RNG = np.random.default_rng(0)
KERNEL, IMAGE_KERNEL = RNG.standard_normal(6), RNG.standard_normal((3, 4)) + 1j
MASK, ROWS, MIXING = (
    RNG.random((8, 16)) < 0.4,
    RNG.permutation(128)[:40],
    draw_gaussian_matrix(20, 128),
)
MAPS, COORDINATES = RNG.standard_normal((3, 8, 16, 2)) @ [1, 1j], RNG.uniform(-4, 4, (5, 6, 2))
ANGLES = [0, 20, 45, 90, 133.3, 200]


def synthesize_haar(c):
    layout = pywt.coeffs_to_array(pywt.wavedecn(c.reshape(8, 16), "haar", "periodization", 2))[1]
    return pywt.waverecn(pywt.array_to_coeffs(c.reshape(8, 16), layout), "haar", "periodization")


def sample_spectrum(x):
    return np.fft.fft2(x.reshape(8, 16), norm="ortho")[MASK]


def evaluate_fourier_sum(x):
    positions = (np.indices((8, 16)).reshape(2, -1).T - [4, 8]) / [8, 16]
    return np.exp(-2j * np.pi * COORDINATES @ positions.T) @ x / 128**0.5


REFERENCES = {
    "convolution": (Convolution(KERNEL, 128), lambda x: np.convolve(x, KERNEL, "same")),
    "image convolution": (
        Convolution(IMAGE_KERNEL, (8, 16)),
        lambda x: scipy.signal.convolve(x.reshape(8, 16), IMAGE_KERNEL, "same"),
    ),
    "fourier": (Fourier(MASK.ravel()), lambda x: np.fft.fft(x, norm="ortho")[MASK.ravel()]),
    "image fourier": (Fourier(MASK), sample_spectrum),
    "mask": (Mask(MASK), lambda x: x[MASK.ravel()]),
    "centered fourier": (Fourier(MASK, True), lambda x: sigpy.fft(x.reshape(8, 16) + 0j)[MASK]),
    "sense": (
        Sense(MAPS, MASK[0], True),
        lambda x: sigpy.fft(MAPS * x.reshape(8, 16), axes=(1, 2))[..., MASK[0]],
    ),
    "nufft": (Nufft((8, 16), COORDINATES), evaluate_fourier_sum),
    "radon": (
        Radon((8, 16), ANGLES, circle=False),
        lambda x: skimage.transform.radon(x.reshape(8, 16), ANGLES, circle=False),
    ),
    "sigpy": (
        convert_to_operator(sigpy.linop.FFT((8, 16), center=False)),
        lambda x: np.fft.fft2(x.reshape(8, 16), norm="ortho"),
    ),
    "hadamard": (Hadamard(ROWS, 128), lambda x: scipy.linalg.hadamard(128)[ROWS] @ x / 128**0.5),
    "dct": (Dct((8, 16)), lambda x: scipy.fft.idctn(x.reshape(8, 16), norm="ortho")),
    "wavelet": (Wavelet((8, 16), "haar", 2), synthesize_haar),
    "wavelet transform": (
        Wavelet(128, "sym5", 3).H,
        lambda x: np.concatenate(pywt.wavedec(x, "sym5", "periodization", 3)),
    ),
    "product": (
        Fourier(MASK) @ Wavelet((8, 16), "haar", 2),
        lambda x: sample_spectrum(synthesize_haar(x)),
    ),
    "with a sparse matrix": (
        scipy.sparse.csr_array(MIXING) @ Dct(128),
        lambda x: MIXING @ scipy.fft.idct(x, norm="ortho"),
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_operator_matches_reference_matrix(name, rng):
    operator, reference = REFERENCES[name]
    matrix = np.array([np.ravel(reference(unit)) for unit in np.eye(128)]).T
    x, y = (rng.standard_normal((3, size, 2)) @ [1, 1j] for size in matrix.shape[::-1])
    for actual, expected in (
        (operator @ x[0], matrix @ x[0]),
        (x @ operator.T, x @ matrix.T),
        (operator.H @ y.T, matrix.conj().T @ y.T),
        (aslinearoperator(operator).rmatvec(y[0]), matrix.conj().T @ y[0]),
        (operator.toarray(), matrix),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    assert operator.adjoint(operator.forward(x.astype("F"))).dtype == np.complex64
    if (norms := operator.compute_column_norms()) is not None:
        np.testing.assert_allclose(norms, np.linalg.norm(matrix, axis=0))


@given(st.integers(1, 40), st.integers(1, 40))
def test_convolution_of_any_lengths(taps, n):
    kernel, x = np.arange(1.0, taps + 1), np.cos(np.arange(n))
    expected = scipy.signal.convolve(x, kernel, "same")
    np.testing.assert_allclose(Convolution(kernel, n) @ x, expected, atol=1e-10)


@given(st.lists(st.integers(2, 30), min_size=1, max_size=3), st.sampled_from(["haar", "db4"]))
def test_wavelet_basis_is_orthonormal(shape, name):
    basis, x = Wavelet(shape, name), np.cos(np.arange(np.prod(shape)))
    np.testing.assert_allclose(basis @ (basis.H @ x), x, atol=1e-10)
    np.testing.assert_allclose(basis.H @ (basis @ x), x, atol=1e-10)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Convolution([0, 0], 9), "all zeros"),
        (lambda: Convolution([1, np.nan], 9), "nan"),
        (lambda: Convolution([[1]], 9), "same number of axes"),
        (lambda: Convolution([1], 2.5), "positive integers"),
        (lambda: Convolution([1], 10**10), "the limit"),
        (lambda: Fourier([3, 7, 9]), "true where"),
        (lambda: Hadamard([0], 12), "power of 2"),
        (lambda: Hadamard([16], 16), "from 0 to 15"),
        (lambda: Hadamard([1, 1], 16), "twice"),
        (lambda: Wavelet(64, "bior2.2"), "no orthogonal wavelet"),
        (lambda: Dct(8) @ Dct(9), "cannot multiply"),
        (lambda: Dct((4, 4)) @ np.eye(4), "flatten"),
        (lambda: sf.fit(scipy.sparse.csr_array([[1, 0], [0, np.inf]])), "row 1, column 1"),
        (lambda: sf.fit(scipy.sparse.csr_array((3000, 3000))), "all zeros"),
        (lambda: Radon((8, 8), np.linspace(0, np.pi, 9)), "in radians"),
        (lambda: Radon((8, 8), [0, 90], center=20), "center must be"),
        (lambda: Nufft((64, 64), RNG.uniform(-0.5, 0.5, (9, 2))), "cycles per field of view"),
        (lambda: Nufft((8, 8), np.ones((2, 9))), r"must be \(..., 2\)"),
        (lambda: Sense(MAPS.T, MASK), "coils on the first axis"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(sf.InputError, match=message):
        build()


@pytest.mark.parametrize(
    "adjoint",
    [None, lambda y: 1.001 * MIXING.T @ y, lambda y: np.roll(MIXING.T @ y, 1)],
    ids=["missing", "scaled", "shifted"],
)
def test_wrong_adjoint_raises(adjoint):
    operator = LinearOperator(MIXING.shape, MIXING.__matmul__, adjoint)
    for use in (sf.fit, lambda A: sf.lasso(A, np.ones(20), 0.1)):
        with pytest.raises(sf.InputError, match="adjoint"):
            use(operator)


def test_unconjugated_transpose_raises():
    matrix = MIXING + 1j * MIXING[::-1]
    with pytest.raises(sf.InputError, match="conjugate transpose"):
        sf.fit(LinearOperator(matrix.shape, matrix.__matmul__, matrix.T.__matmul__))


@pytest.mark.parametrize(
    "name",
    [
        "convolution",
        "product",
        "with a sparse matrix",
        "hadamard",
        "mask",
        "centered fourier",
        "sense",
        "nufft",
    ],
)
def test_operators_save_and_pickle(name, rng, tmp_path):
    A = REFERENCES[name][0]
    y, solver = draw_sparse_signals(rng, 4, 128, 2) @ A.T, sf.fit(A, groups=np.arange(128))
    solver.save(tmp_path / "m.sfold")
    for copy in (sf.load(tmp_path / "m.sfold"), pickle.loads(pickle.dumps(solver))):
        assert repr(copy.matrix) == repr(A)
        np.testing.assert_array_equal(copy.solve(y).x, solver.solve(y).x)


@pytest.mark.parametrize("outer", [lambda A: A, lambda A: Dct(20) @ A])
def test_saving_external_operator_raises(outer, tmp_path):
    with pytest.raises(sf.InputError, match="cannot save <pylops MatrixMult"):
        sf.fit(outer(pylops.MatrixMult(MIXING[:, :30]))).save(tmp_path / "m.sfold")
    assert not list(tmp_path.iterdir())


def test_products_with_external_operators(rng):
    x, left = rng.standard_normal((128, 2)) @ [1, 1j], scipy.sparse.csr_array(MIXING)
    expected = MIXING @ np.convolve(x, KERNEL, "same")
    assert np.allclose((left @ Convolution(KERNEL, 128)) @ x, expected)
    right = aslinearoperator(Convolution(KERNEL, 128).toarray())
    assert np.allclose((Hadamard(ROWS, 128) @ right) @ x, Hadamard(ROWS, 128) @ (right @ x))


def test_sparse_matrix_is_saved_sparse(tmp_path):
    A = scipy.sparse.eye_array(10**5, 2 * 10**5) * 1j
    sf.fit(A).save(tmp_path / "m.sfold")
    assert (sf.load(tmp_path / "m.sfold").matrix != A).nnz == 0


@pytest.mark.parametrize("name", REFERENCES)
def test_tensors_match_arrays_and_are_differentiable(name, rng):
    operator, matrix = REFERENCES[name][0], torch.tensor(REFERENCES[name][0].toarray())
    x = torch.tensor(rng.standard_normal((2, 128)), requires_grad=True)
    results = [x @ operator.T, x.to(matrix.dtype) @ matrix.T]
    gradients = [torch.autograd.grad((y + 1).abs().sum(), x) for y in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(operator.adjoint(results[0]), results[1] @ matrix.conj())
    assert operator.adjoint(operator.forward(x.float())).real.dtype == torch.float32
    assert pickle.loads(pickle.dumps(operator)).shape == operator.shape


@pytest.mark.parametrize("name", REFERENCES)
def test_solve_regularized_matches_normal_equations(name, rng):
    operator, matrix = REFERENCES[name][0], torch.tensor(REFERENCES[name][0].toarray())
    y, z = (torch.tensor(rng.normal(size=(1, size))).to(matrix.dtype) for size in matrix.shape)
    inputs = [value.requires_grad_() for value in (y, z, torch.full((1, 1), 0.3).double())]
    normal = matrix.mH @ matrix + inputs[2] * torch.eye(128)
    expected = torch.linalg.solve(normal, matrix.mH @ y.T + inputs[2] * z.T).T
    actual = operator.solve_regularized(*inputs, tolerance=1e-10)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(x.abs().sum(), inputs) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-6)
    arrays = (value.detach().numpy() for value in inputs)
    np.testing.assert_allclose(operator.solve_regularized(*arrays), expected.detach(), atol=1e-3)


@given(st.tuples(st.integers(2, 9), st.integers(2, 9)))
def test_centered_fourier_of_odd_and_even_shapes(shape):
    x = np.cos(np.arange(np.prod(shape)) ** 2).reshape(shape)
    expected = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(x), norm="ortho"))
    np.testing.assert_allclose(
        Fourier(np.ones(shape), True) @ x.ravel(), expected.ravel(), atol=1e-9
    )


def test_radon_center_shifts_the_sinogram(rng):
    image = np.pad(rng.random((10, 10)), 11)
    sinogram = Radon(image.shape, ANGLES, center=13) @ image.ravel()
    expected = np.roll(skimage.transform.radon(image, ANGLES), -3, 0)
    np.testing.assert_allclose(sinogram.reshape(32, -1), expected, atol=1e-9)


def test_measurement_layouts_flatten_to_the_same_rows(rng):
    image = rng.random((8, 16))
    grid, coil_grids = (np.fft.fft2(v, norm="ortho") * MASK for v in (image, MAPS * image))
    sinogram = skimage.transform.radon(image, ANGLES, circle=False)
    for operator, layouts in (
        (Fourier(MASK), [grid, grid[MASK], np.stack([grid.real, grid.imag], -1)]),
        (Sense(MAPS, MASK), [coil_grids, coil_grids[:, MASK]]),
        (Radon((8, 16), ANGLES, circle=False), [sinogram, sinogram.T]),
        (Mask(MASK), [np.where(MASK, image, np.nan)]),
    ):
        for y in layouts:
            expected = operator @ image.ravel()
            np.testing.assert_allclose(operator.flatten_measurements(y), expected, atol=1e-9)
            assert operator.flatten_measurements(np.stack([y] * 5)).shape == (5, len(expected))
    with pytest.raises(sf.InputError, match="same fftshift"):
        Fourier(MASK).flatten_measurements(np.fft.fftshift(grid))


@pytest.mark.parametrize("centered", [False, True])
def test_kspace_with_the_other_shift_raises(centered):
    image, mask = read_satellite_pair(32, 32)[0].reshape(1, -1) / 1.0, np.ones((32, 32))
    y = Fourier(mask, centered).forward(image)
    Fourier(mask, centered).check_measurements(y)
    with pytest.raises(sf.InputError, match=f"pass centered={centered}"):
        Fourier(mask, not centered).check_measurements(y)


def test_real_linear_operator_becomes_a_real_matrix(rng):
    matrix, x = MIXING + 1j * MIXING[::-1], rng.standard_normal(128)
    operator = convert_to_operator(pylops.MatrixMult(matrix, dtype=complex).toreal(forw=False))
    np.testing.assert_allclose(operator.toarray(), np.vstack([matrix.real, matrix.imag]))
    np.testing.assert_allclose(operator.flatten_measurements(matrix @ x), operator @ x)

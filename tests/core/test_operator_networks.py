"""`sf.network` for the published methods on operators, compared with the dense matrix."""

import numpy as np
import pylops
import pytest
import torch
from problems import draw_gaussian_matrix
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import sparsefold as sf
from sparsefold.core import methods, shrinkers, steps

A = draw_gaussian_matrix(12, 20)
COMPLEX_A = A + 1j * A[::-1, ::-1]
MASK = np.arange(20) % 3 != 1
KERNEL = np.array([1.0, 3.0, -0.5])
OPERATOR_METHODS = [name for name in methods.get_method_names() if "alista" not in name]


def draw_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4, check_dtype=False)


def run_ista(matrix, y, is_real):
    """Return 5 iterations of ISTA with λ = 0.1, in NumPy."""
    effective_matrix = np.vstack([matrix.real, matrix.imag]) if is_real else matrix
    lipschitz, x = 1.001 * np.linalg.norm(effective_matrix, 2) ** 2, np.zeros(matrix.shape[1])
    for _ in range(5):
        u = x + (y - x @ matrix.T) @ matrix.conj() / lipschitz
        u = u.real if is_real else u
        x = u * (1 - 0.1 / lipschitz / np.abs(u)).clip(min=0)
    return torch.tensor(x)


@pytest.mark.parametrize("method", OPERATOR_METHODS)
def test_values_and_input_gradients_match_dense_matrix(method):
    results = []
    for matrix in (A, aslinearoperator(A)):
        inputs = [draw_tensor(2, 3, 12), draw_tensor(20)][: 1 + (method in methods.SIDE_METHODS)]
        x = sf.network(method, matrix, 3)(*(each.requires_grad_() for each in inputs))
        results.append([x, *torch.autograd.grad(x.square().sum(), inputs)])
    assert results[0][0].any()
    assert_close(results[1], results[0])


@pytest.mark.parametrize(
    ("operator", "matrix", "real"),
    [
        (sparse.csr_array(A), A, None),
        (sparse.csr_array(A[:1]), A[:1], None),
        (pylops.MatrixMult(A), A, None),
        (aslinearoperator(A), A, False),
        (aslinearoperator(COMPLEX_A), COMPLEX_A, None),
        (aslinearoperator(COMPLEX_A), COMPLEX_A, True),
        (sf.operators.Fourier(MASK), np.fft.fft(np.eye(20), norm="ortho")[MASK], None),
        (
            sf.operators.Convolution(KERNEL, 20),
            np.transpose([np.convolve(row, KERNEL, "same") for row in np.eye(20)]),
            None,
        ),
    ],
)
def test_untrained_network_computes_ista(operator, matrix, real):
    is_real = np.isrealobj(matrix) if real is None else real
    y = draw_tensor(4, len(matrix), dtype=torch.complex64)
    y = y.real if is_real and np.isrealobj(matrix) else y
    network = sf.network("lista", operator, 5, real=real)
    assert network(y).is_complex() != is_real
    assert_close(network(y), run_ista(matrix, y.numpy(), is_real))
    assert_close(network.estimate_by_layer(y)[-1], network(y))


def test_operator_from_real_x_to_complex_y_takes_complex_y():
    functions = (lambda x: COMPLEX_A @ x), (lambda y: (COMPLEX_A.conj().T @ y).real)
    operator, y = LinearOperator((12, 20), *functions), draw_tensor(12, dtype=torch.complex64)
    assert_close(sf.network("ista", operator, 5)(y), run_ista(COMPLEX_A, y.numpy(), True))
    with pytest.raises(sf.InputError, match="only for real x"):
        sf.network("ista", operator, real=False)


def test_complex_gradients_match_finite_differences():
    network = sf.network("ebt-lesita", aslinearoperator(COMPLEX_A), 2).double()
    y, side = (draw_tensor(length, dtype=torch.complex128) for length in (12, 20))
    weights = dict(network.named_parameters())
    names = [name for name, weight in weights.items() if weight.requires_grad]

    def run_network(y, side, *values):
        return torch.func.functional_call(network, dict(zip(names, values, strict=True)), (y, side))

    inputs = (y.requires_grad_(), side.requires_grad_(), *(weights[name] for name in names))
    assert sum("back.factor" in name for name in names) == 2
    assert torch.autograd.gradcheck(run_network, inputs, fast_mode=True)


def test_large_operator_has_only_scalar_weights():
    operator = sf.operators.Fourier(np.arange(2**18) % 2 == 0)  # 550 GB as a matrix
    network = sf.network("lista", operator, 2)
    assert {weight.ndim for weight in network.state_dict().values()} == {0}
    assert network(torch.ones(2**17)).shape == (2**18,)


def test_registered_method_takes_operator(monkeypatch):
    def build_layers(setup):
        for depth, back in enumerate(setup.learned(setup.back)):
            step = steps.Gradient(setup.measure, back)
            yield setup.layer(step, setup.rule(depth), shrinkers.Soft())

    monkeypatch.setitem(methods.METHODS, "custom", build_layers)
    y = draw_tensor(4, 12)
    assert_close(sf.network("custom", sparse.csr_array(A), 5)(y), run_ista(A, y.numpy(), True))


@pytest.mark.parametrize(
    ("method", "matrix", "options", "message"),
    [
        ("alista", sparse.csr_array(A), {}, "'alista'.* need a dense matrix"),
        ("lista", sparse.csr_array(A), {"signal_norm": 1}, "signal_norm need a dense matrix"),
        ("lista", sparse.csr_array(0 * A), {}, "all zeros"),
        ("lista", sparse.csr_array(A), {"shape": (4, 5)}, "does not take shape"),
        ("lista", A, {"real": False}, "does not take real"),
        ("lista", COMPLEX_A, {}, "complex one as an operator"),
    ],
)
def test_unsupported_options_raise(method, matrix, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.network(method, matrix, **options)


def test_real_network_rejects_complex_y():
    with pytest.raises(sf.InputError, match=r"y is complex.*real=False"):
        sf.network("ista", sparse.csr_array(A))(draw_tensor(12, dtype=torch.complex64))

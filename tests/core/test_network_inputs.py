"""The shapes and side information that the PyTorch modules accept."""

import numpy as np
import onnxruntime
import pytest
import torch
from problems import draw_gaussian_matrix

import sparsefold as sf
from sparsefold.core import methods, shrinkers, steps
from sparsefold.runtime.trace import trace_module

A = draw_gaussian_matrix(12, 20)


def draw_tensor(*shape):
    return torch.tensor(np.random.default_rng(shape).standard_normal(shape, np.float32))


def assert_leading_axes_are_batch_axes(estimate, side_width):
    """Compare `estimate(y, side)` on one signal and on a 3-D array with a 2-D batch."""
    y, side = draw_tensor(6, 12), draw_tensor(6, side_width) if side_width else None
    expected = estimate(y, side)
    single = estimate(y[4], side if side is None else side[4])
    stacked = estimate(y.reshape(2, 3, 12), side if side is None else side.reshape(2, 3, -1))
    torch.testing.assert_close(single, expected[4], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(stacked, expected.reshape(2, 3, -1))
    assert single.shape == (20,)


@pytest.mark.parametrize("method", methods.get_method_names())
def test_network_accepts_any_leading_axes(method):
    side_width = 20 if method in methods.SIDE_METHODS else 0
    assert_leading_axes_are_batch_axes(sf.network(method, A, 3), side_width)


def fit_learned_solver(has_side):
    codes = draw_tensor(200, 20).numpy() + 5
    return sf.fit(A, codes=codes, side=codes[:, :7] if has_side else None, steps=0)


def fit_named_solver(has_side):
    return sf.fit(A, method="lesita" if has_side else "lista", layers=2, steps=0)


def fit_default_solver(has_side):
    return sf.fit(A, side=True if has_side else None)


@pytest.mark.parametrize("has_side", [False, True])
@pytest.mark.parametrize("fit_solver", [fit_learned_solver, fit_named_solver, fit_default_solver])
def test_solver_network_accepts_leading_axes_and_validates_inputs(fit_solver, has_side):
    solver = fit_solver(has_side)
    network, side_width = solver.network(), solver.side_width if has_side else 0
    assert_leading_axes_are_batch_axes(lambda y, side: network(y, side).x, side_width)
    side = draw_tensor(side_width) if has_side else None
    assert network(draw_tensor(12), side).error.shape == (1,)
    with pytest.raises(sf.InputError, match="side is None" if has_side else "side was passed"):
        network(draw_tensor(12), None if has_side else draw_tensor(20))
    with pytest.raises(sf.InputError, match=r"y has shape \(3, 11\)"):
        network(draw_tensor(3, 11), side)


@pytest.mark.parametrize("side_shape", [(20,), (1, 20)])
def test_side_broadcasts_over_batch(side_shape):
    network, y, side = sf.network("lesita", A, 3), draw_tensor(4, 12), draw_tensor(*side_shape)
    torch.testing.assert_close(network(y, side), network(y, side.reshape(1, 20).repeat(4, 1)))


@pytest.mark.parametrize(
    ("method", "y_shape", "side_shape", "message"),
    [
        ("lista", (4, 12), (4, 20), "takes no side information"),
        ("lesita", (4, 12), None, r"side is None.*\(\.\.\., 20\)"),
        ("lista", (12, 4), None, r"y has shape \(12, 4\).*\(\.\.\., 12\)"),
        ("ista", (4, 1), None, r"y has shape \(4, 1\)"),
        ("lista", (), None, r"y has shape \(\)"),
        ("lesita", (4, 12), (4, 1), r"side has shape \(4, 1\).*\(\.\.\., 20\)"),
        ("lesita", (4, 12), (3, 20), r"side has shape \(3, 20\).*\(4, 20\)"),
        ("lesita", (12,), (4, 20), r"side has shape \(4, 20\).*\(20,\)"),
    ],
)
def test_invalid_inputs_raise(method, y_shape, side_shape, message):
    side = None if side_shape is None else torch.ones(side_shape)
    with pytest.raises(sf.InputError, match=message):
        sf.network(method, A, 2)(torch.ones(y_shape), side)


def test_numpy_input_raises():
    with pytest.raises(sf.InputError, match="y has type ndarray"):
        sf.network("lista", A, 2)(np.ones(12))


def test_registered_method_accepts_optional_side(monkeypatch):
    def build_layers(setup):
        for depth, back in enumerate(setup.learned(setup.back)):
            step = steps.Gradient(setup.measure, back)
            yield setup.layer(step, setup.rule(depth), shrinkers.TowardsSide())

    monkeypatch.setitem(methods.METHODS, "custom", build_layers)
    network, y, side = sf.network("custom", A, 3), draw_tensor(4, 12), draw_tensor(4, 20)
    torch.testing.assert_close(network(y, side), sf.network("sita", A, 3)(y, side))
    torch.testing.assert_close(network(y), network(y, 0 * side))


def test_traced_network_accepts_another_batch_size():
    network = sf.network("lesita", A, 3)
    graph = trace_module(network, {"y": draw_tensor(2, 12), "side": draw_tensor(2, 20)}, ["x"])
    y, side = draw_tensor(5, 12), draw_tensor(5, 20)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (x,) = session.run(None, {"y": y.numpy(), "side": side.numpy()})
    np.testing.assert_allclose(x, network(y, side).detach(), atol=1e-5)

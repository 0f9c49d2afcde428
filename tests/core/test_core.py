import cvxpy
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from problems import draw_gaussian_matrix, draw_sparse_signals
from sklearn.linear_model import Lasso

import sparsefold as sf
from sparsefold.core import shrinkers, thresholds, vamp
from sparsefold.core.domain import REAL
from sparsefold.core.loop import Layer, UnrolledNetwork
from sparsefold.core.methods import EBT_METHODS, SIDE_METHODS, get_method_names
from sparsefold.core.posterior import PosteriorMean
from sparsefold.imaging.block_model.whole_image import apply_rectified_side_shrinker
from sparsefold.priors import prox

A = draw_gaussian_matrix(20, 40)
L = 1.001 * np.linalg.norm(A, 2) ** 2
X = draw_sparse_signals(np.random.default_rng(0), 5, 40, 4)
Y, W = X @ A.T, X + draw_sparse_signals(np.random.default_rng(1), 5, 40, 3)
LAM = 0.1


def run_network(method, layers, y=Y, side=W, **options):
    network = sf.network(method, A, layers, **options)
    inputs = (y, side) if method in SIDE_METHODS else (y,)
    return network(*(torch.tensor(array).float() for array in inputs)).detach().numpy()


def soft_threshold(v, threshold):
    return np.sign(v) * np.maximum(np.abs(v) - threshold, 0)


def apply_side_shrinker(u, w, mu):
    """Evaluate equation 11 of the paper case by case; equation 12 is its reflection."""
    sign = np.where(w < 0, -1, 1)
    u, w = sign * u, sign * w
    cases = [u < -2 * mu, u <= 0, u < w, u <= w + 2 * mu]
    return sign * np.select(cases, [u + 2 * mu, 0 * u, u, w], u - 2 * mu)


def apply_support_selection(v, threshold, percent):
    rank = (-np.abs(v)).argsort(1).argsort(1)
    return np.where(
        (rank < int(40 * percent / 100)) & (np.abs(v) > threshold), v, soft_threshold(v, threshold)
    )


def compute_gradient_step(x):
    return (Y - x @ A.T) @ A / L


@given(st.floats(-4, 4), st.floats(-3, 3), st.floats(0, 1.5))
def test_side_shrinker_matches_brute_force_minimizer(u, w, mu):
    grid = np.linspace(-4, 4, 80_001)
    expected = grid[np.argmin((grid - u) ** 2 / 2 + mu * (np.abs(grid) + np.abs(grid - w)))]
    assert prox.soft_threshold_with_side(*map(torch.tensor, (u, w, mu))) == pytest.approx(
        expected, abs=2e-4
    )


@given(st.floats(-4, 4), st.floats(0, 3), st.floats(0, 1.5))
def test_rectified_side_shrinker_matches_clipped_equation(u, w, mu):
    result = apply_rectified_side_shrinker(*map(torch.tensor, (u, w, mu)))
    assert result == pytest.approx(max(apply_side_shrinker(u, w, mu), 0), abs=1e-5)


def test_radial_shrinker_preserves_phase():
    point = torch.tensor([[3.0, 4.0]])
    result = shrinkers.Radial(shrinkers.Soft()).shrink(point, torch.tensor(1.0), point)
    np.testing.assert_allclose(result, [[2.4, 3.2]], rtol=1e-6)


def test_mismatched_state_types_raise():
    step = vamp.VampStep(vamp.WhitenedMatrix(torch.eye(3), torch.ones(3)))
    with pytest.raises(sf.InputError, match=r"Soft .* VampStep"):
        Layer(step, vamp.ErrorVariance(), shrinkers.Soft())
    with pytest.raises(sf.InputError, match=r"Constant .* VampStep"):
        Layer(step, thresholds.Constant(0.1), PosteriorMean(REAL, 3, None))
    with pytest.raises(sf.InputError, match=r"VampStep .* Unrolled"):
        UnrolledNetwork([Layer(step, vamp.ErrorVariance(), PosteriorMean(REAL, 3, None))], 3)


def compute_ebt_threshold(x, norm):
    error_norm = np.linalg.norm(compute_gradient_step(x), norm, axis=1, keepdims=True)
    return error_norm * (1.1 / np.sqrt(40) if norm == 2 else 1.4 / 40)


def apply_multistage(v):
    threshold = LAM / L
    return np.sign(v) * np.where(
        np.abs(v) > 2 * threshold,
        np.abs(v),
        np.interp(np.abs(v), [threshold, 2 * threshold], [0, 2 * threshold]),
    )


def apply_hybrid_layer(x, t):
    v = apply_support_selection(x + compute_gradient_step(x), LAM / L, 0.7 * t)
    second_weight = 0.5 / (1 + np.exp(-2))
    return (1 - second_weight) * v + second_weight * apply_support_selection(
        v + compute_gradient_step(v), LAM / L, 0.7 * t
    )


def apply_alista_layer(x, t):
    columns = np.linalg.pinv(A @ A.T) @ A
    return apply_support_selection(
        x + (Y - x @ A.T) @ (columns / (columns * A).sum(0)), LAM / L, 1.2 * t
    )


UPDATES = {
    **dict.fromkeys(
        ["ista", "lista", "lista-cp"],
        lambda x, t: soft_threshold(x + compute_gradient_step(x), LAM / L),
    ),
    **dict.fromkeys(
        ["sita", "lesita"],
        lambda x, t: apply_side_shrinker(x + compute_gradient_step(x), W, LAM / L),
    ),
    "lista-ss": lambda x, t: apply_support_selection(
        x + compute_gradient_step(x), LAM / L, 1.2 * t
    ),
    "alista": apply_alista_layer,
    "elista": lambda x, t: apply_multistage(
        x + compute_gradient_step(apply_multistage(x + compute_gradient_step(x)))
    ),
    "hybrid-lista-ss": apply_hybrid_layer,
    "ebt-lista": lambda x, t: soft_threshold(
        x + compute_gradient_step(x), compute_ebt_threshold(x, 2)
    ),
    "ebt-lista-ss": lambda x, t: apply_support_selection(
        x + compute_gradient_step(x), compute_ebt_threshold(x, 2), 1.2 * t
    ),
    "ebt-lesita": lambda x, t: apply_side_shrinker(
        x + compute_gradient_step(x), W, compute_ebt_threshold(x, 2)
    ),
}


@pytest.mark.parametrize("method", UPDATES)
def test_untrained_network_matches_classical_algorithm(method):
    x = np.zeros_like(X)
    for t in range(1, 7):
        x = UPDATES[method](x, t)
    np.testing.assert_allclose(run_network(method, 6), x, atol=1e-4)


def test_tied_layers_share_their_matrices():
    np.testing.assert_allclose(
        run_network("lesita", 6, tied=True), run_network("sita", 6), atol=1e-5
    )
    assert sum(p.ndim == 2 for p in sf.network("lesita", A, 6, tied=True).parameters()) == 2


def test_ebt_with_l1_norm_matches_reference():
    x = np.zeros_like(X)
    for _ in range(4):
        x = soft_threshold(x + compute_gradient_step(x), compute_ebt_threshold(x, 1))
    np.testing.assert_allclose(run_network("ebt-lista", 4, norm=1), x, atol=1e-5)


def test_untrained_fista_matches_reference():
    x, extrapolated, t = np.zeros_like(X), np.zeros_like(X), 1.0
    for _ in range(8):
        next_x = soft_threshold(extrapolated + compute_gradient_step(extrapolated), LAM / L)
        next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        x, extrapolated, t = next_x, next_x + (t - 1) / next_t * (next_x - x), next_t
    np.testing.assert_allclose(run_network("fista", 8), x, atol=1e-5)


def test_untrained_lamp_matches_reference():
    x, v = np.zeros_like(X), Y
    for _ in range(5):
        x = soft_threshold(
            x + v @ A / L, 1.3 / L * np.linalg.norm(v, axis=1, keepdims=True) / np.sqrt(20)
        )
        v = Y - x @ A.T + (x != 0).sum(1, keepdims=True) / 20 * v
    assert x.any()
    np.testing.assert_allclose(run_network("lamp", 5), x, atol=1e-5)


@pytest.mark.parametrize("method", ["ista", "fista"])
def test_converged_ista_agrees_with_scikit_learn(method):
    reference = Lasso(LAM / 20, fit_intercept=False, tol=1e-12, max_iter=10**5).fit(A, Y.T).coef_
    np.testing.assert_allclose(run_network(method, 1000), reference, atol=1e-4)


def test_converged_sita_agrees_with_cvxpy():
    x = cvxpy.Variable(X.shape)
    cost = cvxpy.sum_squares(x @ A.T - Y) / 2 + LAM * cvxpy.sum(cvxpy.abs(x) + cvxpy.abs(x - W))
    cvxpy.Problem(cvxpy.Minimize(cost)).solve(cvxpy.CLARABEL)
    expected = cost.value
    x.value = run_network("sita", 1000)
    assert cost.value == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", get_method_names())
def test_estimate_is_independent_of_other_batch_rows(method):
    mixed_batch_estimates = run_network(method, 4, Y * [[1], [100], [0], [-3], [1e-3]])
    np.testing.assert_allclose(
        mixed_batch_estimates[:1], run_network(method, 4, Y[:1], W[:1]), atol=1e-5
    )


@pytest.mark.parametrize("method", get_method_names())
def test_zero_measurements_give_zero_and_finite_gradients(method):
    network, y = sf.network(method, A, 3), torch.zeros(2, 20, requires_grad=True)
    x = network(y, torch.zeros(2, 40) if method in SIDE_METHODS else None)
    x.sum().backward()
    assert not x.any()
    trainable = {name: value for name, value in network.named_parameters() if value.requires_grad}
    assert trainable
    for name, tensor in {"y": y, **trainable}.items():
        assert tensor.grad is not None, name
        assert tensor.grad.isfinite().all(), name


@pytest.mark.parametrize("method", EBT_METHODS)
def test_ebt_network_is_positively_homogeneous(method):
    scaled = run_network(f"ebt-{method}", 4, 64 * Y, 64 * W)
    np.testing.assert_allclose(scaled / 64, run_network(f"ebt-{method}", 4), atol=1e-5)

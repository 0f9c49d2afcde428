"""Prior structure of x: a basis, a sum constraint, groups and shared supports."""

import numpy as np
import pytest
import pywt
import scipy.fft
import torch
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    draw_gaussian_matrix,
    draw_sparse_signals,
)
from scipy.optimize import nnls

import sparsefold as sf

COSINES = scipy.fft.idct(np.eye(80), axis=0, norm="ortho")


@pytest.mark.parametrize("basis", ["dct", COSINES, sf.operators.Dct(80)], ids=type)
def test_basis_as_name_matrix_or_operator(matrix, rng, basis, tmp_path):
    x = draw_sparse_signals(rng, 20, 80, 5) @ COSINES.T
    sf.fit(matrix, basis=basis).save(tmp_path / "m.sfold")
    result = sf.load(tmp_path / "m.sfold").solve((x @ matrix.T).astype("f"))
    assert result.x.dtype == np.float32
    assert result.ok.all()
    assert compute_nmse_db(result.x, x) < -80


def test_wavelet_basis(rng):
    matrix, parts = (
        draw_gaussian_matrix(64, 128),
        np.split(draw_sparse_signals(rng, 20, 128, 8), [8, 16, 32, 64], 1),
    )
    x = pywt.waverec(parts, "db4", "periodization")
    assert compute_nmse_db(sf.solve(matrix, x @ matrix.T, basis="db4").x, x) < -80


def test_side_is_in_signal_domain_with_basis(rng):
    matrix, c = draw_gaussian_matrix(24, 80), draw_sparse_signals(rng, 40, 80, 14)
    x, side = c @ COSINES.T, (c * rng.uniform(0.5, 1.5, c.shape)) @ COSINES.T
    for basis in ("dct", COSINES):
        assert compute_nmse_db(sf.solve(matrix, x @ matrix.T, side=side, basis=basis).x, x) < -40


def test_unmixing_beats_fully_constrained_least_squares(rng):
    library = 1 + 0.05 * rng.standard_normal((60, 100)).cumsum(0).clip(-15, 15)
    x = np.abs(draw_sparse_signals(rng, 100, 100, 3))
    x /= x.sum(1, keepdims=True)
    y = add_noise(rng, x @ library.T, 25)
    estimate = sf.solve(library, y, nonnegative=True, sum_to_one=True).x
    constrained = np.vstack([library, np.full(100, 1e3)])
    assert estimate.min() >= 0
    np.testing.assert_allclose(estimate.sum(1), 1)
    assert (
        compute_nmse_db(estimate, x)
        < compute_nmse_db([nnls(constrained, [*row, 1e3])[0] for row in y], x) - 3
    )


def test_sum_to_one_adds_a_measurement(rng):
    differences, x = np.diff(np.eye(8), axis=0), rng.dirichlet(np.ones(8), 10)
    assert (
        compute_nmse_db(sf.solve(differences, x @ differences.T, sum_to_one=True, noise=0).x, x)
        < -35
    )


def test_zero_measurements_with_sum_to_one_are_not_ok(matrix):
    result = sf.solve(np.abs(matrix), np.zeros(40), nonnegative=True, sum_to_one=True)
    assert not result.ok
    assert result.x.sum() == pytest.approx(1)


def test_nonnegative_signals_under_a_complex_matrix(rng):
    matrix, x = (
        np.fft.fft(np.eye(80))[rng.permutation(40)[:16]],
        np.abs(draw_sparse_signals(rng, 20, 80, 7)),
    )
    estimate = sf.solve(matrix, x @ matrix.T, nonnegative=True).x
    assert estimate.dtype == float
    assert compute_nmse_db(estimate, x) < -60


@pytest.mark.parametrize("signal_type", ["real", "complex", "nonnegative"])
def test_groups_need_fewer_measurements(rng, signal_type):
    matrix, labels = draw_gaussian_matrix(60, 300), rng.permutation(np.arange(300) // 5)
    x = (draw_sparse_signals(rng, 30, 60, 6) != 0)[:, labels] * rng.standard_normal((30, 300))
    if signal_type == "complex":
        matrix, x = (
            matrix + 1j * draw_gaussian_matrix(60, 300, 2),
            x * np.exp(7j * rng.random(x.shape)),
        )
    x, options = (
        np.abs(x) if signal_type == "nonnegative" else x,
        {"nonnegative": signal_type == "nonnegative"},
    )
    y = add_noise(rng, x @ matrix.T, 40)
    result = sf.solve(matrix, y, groups=[f"group {label}" for label in labels], **options)
    errors = np.linalg.norm(result.x - x, axis=1) / np.linalg.norm(x, axis=1)
    assert np.median(errors) < 0.02
    assert 0.5 < np.median(result.error / errors) < 2
    assert compute_nmse_db(result.x, x) < compute_nmse_db(sf.solve(matrix, y, **options).x, x) - 10


@pytest.mark.parametrize("nonnegative", [False, True])
def test_unequal_groups_with_coherent_columns(rng, nonnegative):
    matrix, labels = build_ricker_matrix(120, 0.2), np.repeat(np.arange(60), [1, 2, 3] * 20)
    x = (draw_sparse_signals(rng, 20, 60, 4) != 0)[:, labels] * rng.uniform(0.5, 1.5, (20, 120))
    solver = sf.fit(matrix, groups=labels, nonnegative=nonnegative)
    estimate = solver.solve(add_noise(rng, x @ matrix.T, 40)).x
    assert solver.settings.algorithm == "group-pursuit"
    assert ((estimate != 0) == (x != 0)).all(1).mean() >= 0.9
    assert not solver.solve(rng.standard_normal((3, 120)) @ matrix.T).ok.any()


def test_snapshots_resolve_sources_within_one_beam(rng):
    def build_steering_matrix(degrees):
        return np.exp(1j * np.pi * np.arange(16)[:, None] * np.sin(np.radians(degrees)))

    def draw_complex_normal(*shape):
        return rng.standard_normal((*shape, 2)) @ [1, 1j]

    angles, sources = np.arange(-90, 91), rng.uniform(-30, 0, (40, 1)) + np.array([0, 4, 30])
    y = np.array(
        [
            draw_complex_normal(30, 3) @ build_steering_matrix(each).T + draw_complex_normal(30, 16)
            for each in sources
        ]
    )
    result = sf.solve(build_steering_matrix(angles), y, joint=True)
    assert (result.x.shape, result.error.shape) == ((40, 30, 181), (40,))
    estimate = np.sort(angles[np.argsort(-np.linalg.norm(result.x, axis=1))[:, :3]])
    assert (np.abs(estimate - sources) <= 1.5).all(1).mean() >= 0.95


def test_joint_accepts_each_input_layout(matrix, solver, rng):
    x = (draw_sparse_signals(rng, 6, 80, 27) != 0)[:, None] * rng.standard_normal((6, 5, 80))
    x[0], x[1, 2] = 0, 0
    y, out = x @ matrix.T, np.ones(x.shape)
    assert solver.solve(y, joint=True, out=out).ok.all()
    assert compute_nmse_db(out, x) < -60
    assert solver.solve(y[2]).ok.mean() < 0.5
    single = solver.solve(torch.tensor(y[2]), joint=True)
    assert (single.x.shape, single.error.shape, single.status) == ((5, 80), (), "ok")
    assert compute_nmse_db(solver.solve(y * (1 + 2j), joint=True).x, x * (1 + 2j)) < -60
    assert solver.solve(y[:0], joint=True).x.shape == (0, 5, 80)
    with pytest.raises(sf.InputError, match="swap the last two axes"):
        solver.solve(y.mT, joint=True)


def test_inferred_nonnegativity_does_not_clip_signed_signals(matrix, rng):
    codes, x = np.abs(draw_sparse_signals(rng, 300, 80, 10)), draw_sparse_signals(rng, 200, 80, 10)
    y = add_noise(rng, x @ matrix.T, 35)
    assert compute_nmse_db(sf.fit(matrix, codes=codes).solve(y).x, x) < -28
    assert sf.fit(matrix, codes=codes, nonnegative=True).solve(y).x.min() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "db99"}, "no orthogonal wavelet"),
        ({"basis": np.ones((100, 80))}, "transpose"),
        ({"groups": [[0, 1], [2]]}, "one label for each of the 80"),
        ({"groups": np.arange(80), "layers": 3}, "for the default solver"),
        ({"basis": "dct", "method": "lista"}, "for the default solver"),
    ],
)
def test_invalid_structure_raises(matrix, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.fit(matrix, **options)


def test_nonnegative_groups_with_coherent_columns(rng):
    matrix, labels = build_ricker_matrix(60), np.arange(60) // 2
    x = np.abs(draw_sparse_signals(rng, 10, 30, 2)).repeat(2, 1) * rng.uniform(0.5, 1, (10, 60))
    estimate = sf.solve(matrix, add_noise(rng, x @ matrix.T, 50), groups=labels, nonnegative=True).x
    assert estimate.min() >= 0
    assert compute_nmse_db(estimate, x) < -25

"""Decoders that are learned from examples."""

import pickle
import subprocess
import sys

import dask.array
import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from problems import add_noise, compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals

import sparsefold as sf
from sparsefold.signals.learned import series
from sparsefold.signals.learned.examples import Examples

A = draw_gaussian_matrix(24, 96)


def simulate_heartbeats(rng, length):
    """Simulate two ECG leads with an offset, which record the same pulses in different shapes."""
    beats = np.zeros(length + 200)
    times = rng.integers(50, 90, length // 50).cumsum()
    beats[times[times < length]] = rng.uniform(0.7, 1.3, np.sum(times < length))
    t = np.arange(-12, 13) / 2.5
    shapes = (1 - t**2) * np.exp(-(t**2) / 2), t * np.exp(-(t**2) / 2)
    leads = (np.convolve(beats, shape, "same")[:length] for shape in shapes)
    return [100 * lead + 500 + rng.standard_normal(length) for lead in leads]


def draw_windows(rng, count):
    """Return x, and side information at half the sampling rate."""
    x, other = simulate_heartbeats(rng, count * 96)
    return x.reshape(count, 96), other[::2].reshape(count, 48)


def draw_random_walks(rng, count, n=96):
    return rng.standard_normal((count, n)).cumsum(1) + 50


def predict_least_squares(inputs, targets, test_inputs):
    inputs, test_inputs = (np.column_stack([v, np.ones(len(v))]) for v in (inputs, test_inputs))
    return test_inputs @ np.linalg.lstsq(inputs, targets)[0]


def compute_relative_errors(x, truth):
    return np.linalg.norm(x - truth, axis=1) / np.linalg.norm(truth, axis=1)


TRAINING = draw_windows(np.random.default_rng(0), 400)
(X, SIDE) = draw_windows(np.random.default_rng(1), 200)
Y = X @ A.T


@pytest.fixture(scope="module")
def learned():
    return sf.fit(A, codes=TRAINING[0], side=TRAINING[1], steps=250, layers=4)


def test_network_and_side_information_reduce_error(learned):
    x, side = TRAINING
    linear = predict_least_squares(np.hstack([x @ A.T, side]), x, np.hstack([Y, SIDE]))
    result, scores = learned.solve(Y, SIDE), learned.settings.candidates
    assert compute_nmse_db(result.x, X) < compute_nmse_db(linear, X) - 1
    assert scores["network"] < scores["linear"] - 6
    assert scores["network with side"] < scores["network"]
    assert (
        np.mean(np.abs(np.log(result.error / compute_relative_errors(result.x, X))) < np.log(3))
        > 0.9
    )
    np.testing.assert_allclose(result.x @ A.T, Y, atol=0.01)


def test_gate_rejects_wrong_side_information(learned, rng):
    blind_db = learned.settings.candidates[learned.settings.experts["blind"]]
    for wrong_side in (
        SIDE[::-1],
        0 * SIDE,
        1e20 * SIDE,
        500 + 30 * rng.standard_normal(SIDE.shape),
    ):
        assert compute_nmse_db(learned.solve(Y, wrong_side).x, X) < blind_db + 1.5


def test_out_of_distribution_signals_are_unfamiliar(learned, rng):
    for outliers in (
        300 * rng.standard_normal(X.shape),
        1000 * draw_sparse_signals(rng, 200, 96, 9),
    ):
        assert (learned.solve(outliers @ A.T, SIDE).status == "unfamiliar").mean() > 0.97


def test_saved_and_exported_decoders_run_without_pytorch(learned, tmp_path):
    expected = learned.solve(Y, SIDE)
    learned.save(tmp_path / "m.sfold")
    learned.export(tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", y=Y, side=SIDE, x=expected.x)
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np, sparsefold as sf;"
        "d = np.load('in.npz'); x = sf.load('m.sfold').solve(d['y'], d['side']).x;"
        "assert (x == d['x']).all()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    inputs = {"y": Y.astype("f"), "side": SIDE.astype("f")}
    lazy = dask.array.from_array(Y, (70, 24))
    for x in (
        onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)[0],
        learned.solve(Y, SIDE, device="cpu").x,
        pickle.loads(pickle.dumps(learned)).solve(lazy, SIDE).x.compute(),
        np.vstack([learned.solve(Y[0], SIDE[0]).x, learned.solve(Y[1:], SIDE[1:]).x]),
    ):
        np.testing.assert_allclose(x, expected.x, atol=0.05)


def test_fit_without_pytorch_selects_mixture_and_warns(monkeypatch, tmp_path):
    with monkeypatch.context() as plain:
        plain.delitem(sys.modules, "sparsefold.signals.learned.training", raising=False)
        plain.setitem(sys.modules, "torch", None)
        with pytest.warns(UserWarning, match=r"left out the network.*sparsefold\[train\]"):
            solver = sf.fit(A, codes=TRAINING[0])
        estimates = solver.solve(Y).x
    assert solver.settings.algorithm == "mixture"
    assert (
        compute_nmse_db(estimates, X)
        < compute_nmse_db(predict_least_squares(TRAINING[0] @ A.T, TRAINING[0], Y), X) - 6
    )
    solver.export(tmp_path / "m.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"y": Y.astype("f")})
    np.testing.assert_allclose(exported[0], estimates, atol=0.05)


@pytest.mark.parametrize("count", [30, 300])
def test_gaussian_examples_select_linear_decoder(rng, count):
    codes, x = draw_random_walks(rng, count), draw_random_walks(rng, 500)
    unrelated_side = rng.standard_normal((count + 500, 7))
    solver = sf.fit(A, codes=codes, side=unrelated_side[:count], steps=20)
    result = solver.solve(x @ A.T, unrelated_side[count:])
    assert solver.settings.experts == {"blind": "linear"}
    assert (
        compute_nmse_db(result.x, x)
        < compute_nmse_db(predict_least_squares(codes @ A.T, codes, x @ A.T), x) + 0.05
    )
    assert 0.6 < np.median(result.error / compute_relative_errors(result.x, x)) < 1.7


def test_scalar_side_information_resolves_null_space(rng):
    shape, amplitudes = rng.standard_normal(96), 5 * rng.standard_normal(600)
    shape -= np.linalg.pinv(A) @ A @ shape  # in the null space of A
    x = draw_random_walks(rng, 600) + np.outer(amplitudes, shape)
    solver = sf.fit(A, codes=x[100:], side=amplitudes[100:], steps=0)
    assert np.std(solver.solve(x[:100] @ A.T, amplitudes[:100]).x - x[:100]) < 2


def test_undeclared_noise_is_not_amplified(rng):
    blur = np.exp(-((np.arange(96)[:, None] - np.arange(96)) ** 2) / 18)[::2]
    codes, x = draw_random_walks(rng, 1000), draw_random_walks(rng, 200)
    y, solver = add_noise(rng, x @ blur.T, 30), sf.fit(blur, codes=codes, steps=0)
    noiseless = predict_least_squares(codes @ blur.T, codes, np.vstack([y, x @ blur.T]))
    assert (
        compute_nmse_db(solver.solve(x @ blur.T).x, x) < compute_nmse_db(noiseless[200:], x) + 0.3
    )
    best_db = compute_nmse_db(
        predict_least_squares(add_noise(rng, codes @ blur.T, 30), codes, y), x
    )
    assert (
        compute_nmse_db(solver.solve(y).x, x)
        < best_db + 2
        < compute_nmse_db(noiseless[:200], x) - 20
    )
    for hint in ({"snr_db": 30}, {"noise": np.std(y - x @ blur.T)}, {"measurements": y}):
        assert (
            compute_nmse_db(sf.fit(blur, codes=codes, steps=0, **hint).solve(y).x, x)
            < best_db + 0.3
        )


@pytest.mark.parametrize("unit", [1e-12, 1e9, 1j])
def test_decoder_is_equivariant_to_real_and_complex_scaling(rng, unit):
    codes, x = draw_random_walks(rng, 300), draw_random_walks(rng, 50)
    plain = sf.fit(A, codes=codes, steps=0).solve(x @ A.T)
    other = sf.fit(A / unit**2, codes=codes * unit, steps=0).solve(x @ A.T / unit)
    assert compute_nmse_db(other.x / unit, plain.x) < -55


def test_learned_decoder_satisfies_constraints(rng):
    x = np.abs(draw_random_walks(rng, 400) - 50)
    x /= x.sum(1, keepdims=True)
    solver = sf.fit(A, codes=x[50:], nonnegative=True, sum_to_one=True, steps=0)
    estimates = solver.solve(x[:50] @ A.T).x
    assert estimates.min() >= 0
    np.testing.assert_allclose(estimates.sum(1), 1)


@pytest.mark.parametrize("width", [None, 5])
def test_sparse_examples_select_sparse_solver(matrix, rng, width):
    x = draw_sparse_signals(rng, 300, 80, 8)
    side = width and rng.standard_normal((300, width))
    result = sf.fit(matrix, codes=x, side=side).solve(x[::-1] @ matrix.T, side)
    assert compute_nmse_db(result.x, x[::-1]) < -50


@pytest.mark.parametrize("hop", [1, 10, 48])
def test_held_out_windows_share_no_sample_with_training_ones(rng, hop):
    recording = simulate_heartbeats(rng, 96 + 600 * hop)[0]
    starts = rng.permutation(np.arange(0, len(recording) - 96, hop))
    rows = sliding_window_view(recording, 96)[starts]
    order = series.find_recording_order(rows)
    training, held_out = Examples.from_arrays(A, rows[order], rows[order, :0], 0.0).split()
    training, held_out = starts[order][training.rows], starts[order][held_out.rows]
    assert np.abs(training[:, None] - held_out).min() >= 96
    assert len(training) > 350
    assert len(held_out) > 100


def test_split_separates_rescaled_overlapping_windows(rng):
    rows = sliding_window_view(simulate_heartbeats(rng, 2000)[0], 96)[::2]
    rows = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    training, held_out = Examples.from_arrays(A, rows, rows[:, :0], 0.0).split()
    assert 2 * np.abs(training.rows[:, None] - held_out.rows).min() >= 96


def test_shifted_windows_match_recording_and_side(rng):
    examples = Examples.from_arrays(A, *TRAINING, 0.0)
    _, side, x = examples.draw(rng, 20)
    standardizer, recording, other = examples.standardizer, TRAINING[0].ravel(), TRAINING[1].ravel()
    distances = np.abs(
        sliding_window_view(recording, 96) - (x * standardizer.scale + standardizer.mean)[:, None]
    )
    starts = distances.max(2).argmin(1)
    assert distances.max(2).min(1).max() < 1e-3
    assert np.mean(starts % 96 > 0) > 0.8
    expected = sliding_window_view(other, 48)[starts // 2]
    np.testing.assert_allclose(side, standardizer.standardize(x, expected)[1], atol=1e-5)


def test_same_seed_gives_identical_decoder(tmp_path):
    for name in "ab":
        solver = sf.fit(A, codes=TRAINING[0][:30], side=TRAINING[1][:30], steps=5, layers=2)
        solver.save(tmp_path / f"{name}.sfold")
    assert (tmp_path / "a.sfold").read_bytes() == (tmp_path / "b.sfold").read_bytes()


def test_lesita_improves_on_least_squares(tmp_path):
    options = {"codes": TRAINING[0], "side": TRAINING[1], "method": "lesita", "layers": 2}
    sf.fit(A, steps=80, **options).save(tmp_path / "m.sfold")
    solver = sf.load(tmp_path / "m.sfold")
    estimates = solver.solve(Y, SIDE).x
    assert (
        compute_nmse_db(estimates, X)
        < compute_nmse_db(predict_least_squares(TRAINING[0] @ A.T, TRAINING[0], Y), X) - 3
    )
    np.testing.assert_allclose(solver.solve(Y, SIDE, device="cpu").x, estimates, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": SIDE[:50]}, r"200 codes need \(200, any width\)"),
        ({"side": SIDE.T}, "transpose"),
        ({"side": SIDE, "method": "sita"}, r"needs \(N, 96\)"),
        ({"method": "lesita"}, "pass side"),
    ],
)
def test_invalid_examples_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.fit(A, codes=X, **options)


def test_low_rank_examples_are_recovered_exactly(rng):
    x = rng.standard_normal((220, 5)) @ rng.standard_normal((5, 96))
    solver = sf.fit(A, codes=x[20:])
    assert list(solver.settings.candidates) == ["linear"]
    assert compute_nmse_db(solver.solve(x[:20] @ A.T).x, x[:20]) < -80


def test_selection_includes_sparse_solver_with_basis(rng):
    cosines = sf.operators.Dct(96).toarray().T
    for x, expected_algorithms in (
        (draw_sparse_signals(rng, 120, 96, 3) @ cosines, {"sparse-vamp", "vamp", "pursuit"}),
        (draw_random_walks(rng, 120), {"linear", "mixture"}),
    ):
        solver = sf.fit(A, codes=x[20:], basis="dct", steps=0)
        assert solver.settings.algorithm in expected_algorithms
        assert {"linear", "sparse"} <= set(solver.settings.candidates)
        assert "network" not in solver.settings.candidates
        assert compute_nmse_db(solver.solve(x[:20] @ A.T).x, x[:20]) < -25


def test_complex_matrix_matches_its_real_form(rng):
    matrix, x = A[:12] + 1j * A[12:], draw_random_walks(rng, 120)
    estimates = sf.fit(matrix, codes=x[20:], nonnegative=True, steps=0).solve(x[:20] @ matrix.T).x
    assert compute_nmse_db(estimates, sf.fit(A, codes=x[20:], steps=0).solve(x[:20] @ A.T).x) < -60


def test_noise_is_estimated_from_example_measurements(rng):
    x = rng.standard_normal((400, 6)) @ rng.standard_normal((6, 96))
    y = x @ A.T + rng.standard_normal((400, 24))
    with_noise_level, with_measurements = (
        sf.fit(A, codes=x[100:], steps=0, **noise_options).solve(y[:100])
        for noise_options in ({"noise": 1}, {"measurements": y[100:]})
    )
    assert compute_nmse_db(with_measurements.x, with_noise_level.x) < -40
    assert np.median(with_measurements.error) == pytest.approx(
        np.median(with_noise_level.error), rel=0.15
    )

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array
import numpy as np
import onnx
import onnxruntime
import pytest
from distributed import Client, LocalCluster
from problems import (
    add_noise,
    build_ricker_matrix,
    compute_nmse_db,
    compute_psnr_db,
    draw_sparse_signals,
    read_satellite_pair,
)

import sparsefold as sf

X = draw_sparse_signals(np.random.default_rng(4), 90, 80, 8)


def export_session(model, path):
    model.export(path)
    onnx.checker.check_model(path)
    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("count", [1, 90])
def test_exported_solver_iterates_until_converged(solver, matrix, tmp_path, count):
    y = (X[:count] @ matrix.T).astype("f")
    x, error = export_session(solver, tmp_path / "m.onnx").run(["x", "error"], {"y": y})
    assert compute_nmse_db(x, X[:count]) < -90
    np.testing.assert_allclose(error[:, 0], solver.solve(y, device="cpu").error, atol=1e-5)
    np.testing.assert_array_equal(x == 0, X[:count] == 0)


def test_export_with_side_information_and_of_a_named_method(side_solver, matrix, tmp_path):
    inputs = {"y": (X @ matrix.T).astype("f"), "side": X.astype("f")}
    for solver in (side_solver, sf.fit(matrix, method="lesita", layers=3, steps=4)):
        x, _ = export_session(solver, tmp_path / "m.onnx").run(None, inputs)
        assert compute_nmse_db(x, solver.solve(*inputs.values()).x) < -90


def test_export_of_a_pursuit_solver_raises(tmp_path):
    with pytest.raises(sf.InputError, match="Bayesian pursuit"):
        sf.fit(build_ricker_matrix(100)).export(tmp_path / "m.onnx")


def test_exported_image_model_takes_batches(image_model, tmp_path):
    nir, rgb = read_satellite_pair(48, 80)
    y = image_model.measure(nir / 1e4)
    guide = (rgb - rgb.min()) / np.ptp(rgb)
    inputs = {"y": y, "guide": guide.transpose(2, 0, 1), "mask": np.ones((1, 48, 80))}
    batch = {name: np.stack([array] * 3, dtype="f") for name, array in inputs.items()}
    (images,) = export_session(image_model, tmp_path / "m.onnx").run(None, batch)
    assert compute_psnr_db(images[2, 0], image_model.recover(y, rgb)) > 70
    assert "EPFL" in onnx.load(tmp_path / "m.onnx").doc_string


def test_solver_pickles_and_is_thread_safe(solver, matrix, rng):
    batches = [add_noise(rng, X @ matrix.T, 30) for _ in range(8)]
    unpickled = pickle.loads(pickle.dumps(solver))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(unpickled.solve, batches))
    for y, result in zip(batches, results, strict=True):
        np.testing.assert_array_equal(result.x, solver.solve(y).x)


def test_dask_arrays_are_solved_lazily_on_a_cluster(side_solver, matrix):
    result = side_solver.solve(dask.array.from_array(X @ matrix.T, (25, 10)), side=X)
    assert isinstance(result.x, dask.array.Array)
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        x, ok, status, iterations = dask.compute(
            result.x, result.ok, result.status, result.iterations
        )
    assert (status == sf.Status.OK).all()
    assert (iterations > 0).all()
    assert compute_nmse_db(x, X) < -90
    assert ok.all()


def test_dask_validates_options_and_names_the_global_row(solver, matrix):
    y = X @ matrix.T
    y[61, 5] = np.nan
    lazy = dask.array.from_array(y, (25, 40))
    with pytest.raises(sf.InputError, match="row 61, column 5"):
        solver.solve(lazy).x.compute()
    with pytest.raises(sf.InputError, match="omit out"):
        solver.solve(lazy, out=np.empty((90, 80)))
    with pytest.raises(sf.InputError, match="not available"):
        solver.solve(lazy[:50], device="cuda:99").x.compute()


def test_memory_does_not_grow_with_the_number_of_signals(matrix, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    solver, peaks = sf.fit(matrix, layers=2, steps=0), []
    for repeats in (280, 1120):
        y = np.tile(X @ matrix.T, (repeats, 1))
        out = np.lib.format.open_memmap(tmp_path / f"{repeats}.npy", "w+", float, (len(y), 80))
        tracemalloc.start()
        solver.solve(y, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.1 * out.nbytes  # five numbers a signal, where x has 80

import numpy as np
import onnxruntime
import pytest
import scipy.sparse
import torch
from problems import compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals

import sparsefold as sf

X = draw_sparse_signals(np.random.default_rng(3), 12, 80, 4)


@pytest.mark.parametrize("factor", [1e-25, 1e-6, 1e6, 1e25])
def test_solution_is_invariant_to_the_scale_of_y(solver, matrix, factor):
    assert compute_nmse_db(solver.solve(X @ matrix.T * factor).x / factor, X) < -90


@pytest.mark.parametrize("method", [None, "lista"])
@pytest.mark.parametrize("factor", [1e-4, 1e4, np.geomspace(1e-3, 1e3, 80)])
def test_solution_is_invariant_to_column_scaling(matrix, method, factor):
    plain, scaled = (sf.fit(a, method=method, layers=6, steps=0) for a in (matrix, matrix * factor))
    y = X @ matrix.T
    assert compute_nmse_db(scaled.solve(y * 1e-6).x * factor * 1e6, plain.solve(y).x) < -80


def test_zero_column_and_repeated_rows_and_columns(matrix):
    degenerate = np.vstack([matrix, matrix[:1]])
    degenerate[:, 0], degenerate[:, 1] = 0, degenerate[:, 2]
    with pytest.warns(sf.IdentifiabilityWarning, match="columns 1 and 2"):
        result = sf.solve(degenerate, X @ degenerate.T)
    assert not result.x[:, 0].any()
    assert compute_nmse_db(result.x[:, 3:], X[:, 3:]) < -60
    np.testing.assert_allclose(result.x[:, 1:3].sum(1), X[:, 1:3].sum(1), atol=1e-3)


@pytest.mark.parametrize(
    "matrix", [draw_gaussian_matrix(80, 80), draw_gaussian_matrix(200, 80), np.eye(80)]
)
def test_square_and_tall_matrices(matrix, tmp_path):
    solver = sf.fit(matrix)
    result = solver.solve(X @ matrix.T)
    assert compute_nmse_db(result.x, X) < -80
    assert result.ok.all()
    assert solver.settings.algorithm == "sparse-vamp"
    solver.export(tmp_path / "m.onnx")
    x, _ = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"y": (X @ matrix.T).astype("f")}
    )
    assert compute_nmse_db(x, X) < -80


def test_zero_and_empty_measurements(solver, matrix):
    y = X @ matrix.T
    y[3] = 0
    result, single = solver.solve(y), solver.solve(y[3])
    assert (result.x[3].any(), result.error[3], result.ok.all()) == (False, 0, True)
    assert (single.x.shape, single.x.any(), single.ok) == ((80,), False, True)
    for empty in (y[:0], []):
        assert solver.solve(empty).x.shape == (0, 80)


def test_zero_measurements_have_finite_gradients(solver):
    network, y = solver.network(), torch.zeros(2, 40, requires_grad=True)
    output = network(y)
    (output.x.sum() + output.error.sum()).backward()
    # Only a further pass reads these, and y = 0 needs none.
    last_shrinker = f"core.layers.{solver.settings.layers - 1}.shrinker"
    unused = ("core.further.", f"{last_shrinker}.slope", f"{last_shrinker}.gain")
    for name, tensor in [("y", y), *network.named_parameters()]:
        if name.startswith(unused):
            assert tensor.grad is None, name
        else:
            assert tensor.grad.isfinite().all(), name


def test_containers_and_precisions(solver, matrix, tmp_path):
    y = np.rint(X @ matrix.T * 1e4)
    expected, read_only = solver.solve(y).x, y.copy()
    read_only.flags.writeable = False
    np.save(tmp_path / "y.npy", y)
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r")
    negative_strides = y[::-1, ::-1].copy()[::-1, ::-1]
    for container in (
        y.astype(int),
        y.tolist(),
        np.asfortranarray(y),
        negative_strides,
        read_only,
        mapped,
    ):
        x = solver.solve(container).x
        assert x.dtype == np.float64
        np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(y, read_only)
    assert solver.solve(y.astype("f")).x.dtype == np.float32
    result = solver.solve(torch.tensor(y, requires_grad=True))
    assert torch.equal(result.x, torch.tensor(expected))
    assert result.ok.dtype == torch.bool


@pytest.mark.parametrize("container", [scipy.sparse.csr_array, torch.tensor, np.ndarray.tolist])
def test_matrix_container_types(matrix, container):
    stored = sf.fit(container(matrix), layers=2, steps=0).matrix
    np.testing.assert_array_equal(stored @ np.eye(80), matrix)


def test_complex_measurements_of_a_real_matrix(solver, matrix):
    x = X + 1j * X[::-1]
    assert compute_nmse_db(solver.solve(x @ matrix.T).x, x) < -90
    assert compute_nmse_db(sf.fit(matrix, complex=True, steps=5).solve(x @ matrix.T).x, x) < -90


def test_shape_mismatch_names_both_shapes_and_the_remedy(solver, side_solver, matrix):
    y = X @ matrix.T
    with pytest.raises(sf.InputError, match=r"\(40, 12\).*\(N, 40\).*transpose"):
        solver.solve(y.T)
    with pytest.raises(sf.InputError, match="takes no side"):
        solver.solve(y, X)
    with pytest.raises(sf.InputError, match=r"needs side information of shape \(N, 80\)"):
        side_solver.solve(y)
    with pytest.raises(sf.InputError, match=r"\(5, 80\).*\(12, 80\)"):
        side_solver.solve(y, X[:5])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_first_non_finite_value_is_named(solver, matrix, value):
    y = np.zeros((300, 40))
    y[207, 5] = y[290, 1] = value
    with pytest.raises(sf.InputError, match="row 207, column 5"):
        solver.solve(y)
    with pytest.raises(sf.InputError, match=r"A holds .* at row 207, column 5"):
        sf.fit(y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lisa"}, "choose from"),
        ({"layers": 0}, "layers"),
        ({"density": 10}, "density"),
        ({"snr_db": np.nan}, "snr_db"),
        ({"method": "lista", "side": True}, "takes no side"),
        ({"side": X}, "codes is None"),
        ({"codes": X.T}, "transpose"),
        ({"codes": 0 * X}, "zeros"),
        ({"noise": -1}, "noise"),
        ({"noise": 1, "layers": 3}, "takes snr_db"),
        ({"lam": 0.1}, "only ista"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_invalid_fit_options_raise(matrix, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.fit(matrix, **options)


@pytest.mark.parametrize(
    "huge", [np.broadcast_to(1.0, (10**5, 10**5)), scipy.sparse.coo_array((10**9, 10))]
)
def test_oversized_matrix_raises_before_it_is_copied(huge):
    with pytest.raises(sf.InputError, match="the limit is"):
        sf.fit(huge)


def test_out_that_overlaps_measurements_raises(solver, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", float, (12, 120))
    for y in (mapped[:, :40], np.load(tmp_path / "a.npy", mmap_mode="r")[:, :40]):
        with pytest.raises(sf.InputError, match="overlaps"):
            solver.solve(y, out=mapped[:, :80])


@pytest.mark.parametrize("method", [None, "lista"])
def test_numpy_scalars_and_torch_modes_give_the_same_model(matrix, tmp_path, method):
    plain = {"layers": 2, "steps": 4, "density": 0.125, "seed": 3, "nonnegative": False}
    sf.fit(matrix, method=method, **plain).save(tmp_path / "plain.sfold")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            scalars = {name: np.array(value)[()] for name, value in plain.items()}
            sf.fit(matrix, method=method, **scalars).save(tmp_path / "numpy.sfold")
        seeded = sf.fit(matrix, method=method, layers=2, steps=1, seed=np.random.RandomState(0))
        assert seeded.solve(X @ matrix.T, device="cpu").x.any()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (tmp_path / "numpy.sfold").read_bytes() == (tmp_path / "plain.sfold").read_bytes()


@pytest.mark.parametrize("factor", [1e-40, 1e40])
def test_values_out_of_range_raise(solver, matrix, factor):
    with pytest.raises(sf.InputError, match="row 0 of Y has the magnitude"):
        solver.solve(factor * X @ matrix.T)


def test_device_falls_back_to_the_compiled_solver_for_known_noise(matrix):
    x = sf.fit(matrix, noise=0).solve(X @ matrix.T, device="cpu").x
    assert compute_nmse_db(x, X) < -250


@pytest.mark.parametrize("scale", [0.7, 1.5, 1e4])
def test_scale_that_contradicts_sum_to_one_is_not_ok(rng, scale):
    library = np.exp(0.05 * rng.standard_normal((100, 4)).cumsum(0))
    y = rng.dirichlet(np.ones(4), 50) @ library.T + 0.002 * rng.standard_normal((50, 100))
    solver = sf.fit(library, nonnegative=True, sum_to_one=True)
    assert solver.solve(y).ok.all()
    assert (solver.solve(scale * y).status == sf.Status.SCALE).all()

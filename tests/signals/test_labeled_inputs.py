"""Labels, cubes and missing values in `fit`, `solve`, `Solver.solve`, `lasso` and `omp`."""

import pickle
from functools import partial

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
from hypothesis import given, strategies
from problems import draw_sparse_signals

import sparsefold as sf
from sparsefold.signals.labels import match_labels

RNG = np.random.default_rng(11)
A = RNG.standard_normal((24, 30))
X = draw_sparse_signals(RNG, 12, 30, 2)
Y = X @ A.T
BANDS = [f"band {index}" for index in range(24)]
ATOMS = [f"atom {index}" for index in range(30)]
LIBRARY = pd.DataFrame(A, BANDS, ATOMS)
PIXELS = pd.DataFrame(Y, columns=BANDS)
SOLVE_FUNCTIONS = {
    "solve": sf.solve,
    "fitted": lambda matrix, y: sf.fit(matrix).solve(y),
    "lasso": lambda matrix, y: sf.lasso(matrix, y, 1e-4),
    "omp": lambda matrix, y: sf.omp(matrix, y, 6),
}


@pytest.fixture(params=SOLVE_FUNCTIONS)
def solve(request):
    return SOLVE_FUNCTIONS[request.param]


def assert_recovered(x, expected=X):
    np.testing.assert_allclose(x, expected, atol=1e-3)


def test_bands_are_aligned_by_label(solve):
    shuffled = PIXELS[sorted(BANDS)]
    assert_recovered(solve(LIBRARY, shuffled).x)
    assert_recovered(solve(LIBRARY, shuffled.iloc[3]).x, X[3])
    assert_recovered(solve(LIBRARY.convert_dtypes(), shuffled.convert_dtypes()).x)


def test_xarray_bands_are_found_by_dimension_name(solve):
    wavelengths = np.linspace(0.4, 2.5, 24)
    library = xr.DataArray(A, {"band": wavelengths.astype("f")}, ("band", "atom"))
    cube = xr.DataArray(Y.T.reshape(24, 3, 4), {"band": 1000 * wavelengths}, ("band", "y", "x"))
    assert_recovered(solve(library, cube[::-1]).x, X.reshape(3, 4, 30))


def test_label_mismatch_names_the_first_label(solve):
    with pytest.raises(sf.InputError, match=r"'band 7'.*index 7.*'nir'"):
        solve(LIBRARY, PIXELS.rename(columns={"band 7": "nir"}))
    with pytest.raises(sf.InputError, match="'time', which A lacks"):
        solve(LIBRARY, PIXELS.assign(time=1.0))
    with pytest.raises(sf.InputError, match="column 'site' of Y"):
        solve(LIBRARY, PIXELS.assign(site="north"))


def test_default_index_pairs_by_position_unless_permuted():
    assert_recovered(sf.omp(pd.DataFrame(A), PIXELS, 2).x)
    assert_recovered(
        sf.omp(pd.DataFrame(A).sample(frac=1, random_state=0), pd.Series(Y[0]), 2).x, X[0]
    )


@given(strategies.permutations(range(9)))
def test_match_labels_inverts_any_permutation(order):
    wavelengths = np.linspace(400.123, 2400.456, 9)
    for labels in ([f"{w:.1f} nm" for w in wavelengths[order]], wavelengths[order] / 1000):
        assert match_labels(labels, wavelengths).tolist() == np.argsort(order).tolist()


def test_match_labels_rejects_repeats_and_neighboring_identifiers():
    assert match_labels(["a", "b", "a"], ["a", "a", "b"]).tolist() == [-1, -1, 1]
    assert match_labels([10000, 20001], [10000, 20000]).tolist() == [0, -1]


def test_saved_and_pickled_solvers_keep_labels(tmp_path):
    solver = sf.fit(LIBRARY, side=True)
    solver.save(tmp_path / "m.sfold")
    side = pd.DataFrame(X, columns=ATOMS).iloc[::-1, ::-1]
    expected = sf.fit(A, side=True).solve(Y, X).x
    for copy in (sf.load(tmp_path / "m.sfold"), pickle.loads(pickle.dumps(solver))):
        np.testing.assert_array_equal(copy.solve(PIXELS[BANDS[::-1]], side).x, expected)


def test_fit_aligns_codes_side_measurements_and_groups():
    codes = draw_sparse_signals(np.random.default_rng(1), 60, 30, 2) * (np.arange(30) < 20)
    frame = pd.DataFrame(codes, columns=ATOMS)
    expected = sf.fit(A, codes=codes, side=codes, measurements=Y)
    actual = sf.fit(
        LIBRARY,
        codes=frame[sorted(ATOMS)],
        side=frame.iloc[::-1, ::-1],
        measurements=PIXELS[BANDS[::-1]],
    )
    assert actual.settings == expected.settings
    np.testing.assert_array_equal(actual.solve(Y, X).x, expected.solve(Y, X).x)
    groups = pd.Series([f"g{index // 3}" for index in range(30)], ATOMS)
    labels = sf.fit(LIBRARY, groups=groups[::-1]).file.weights["groups"]
    np.testing.assert_array_equal(labels, np.arange(30) // 3)


def test_lasso_aligns_weights_and_penalties():
    weights, lam = np.linspace(0.5, 2, 30), np.linspace(0.1, 3, 12)
    actual = sf.lasso(
        LIBRARY, PIXELS, pd.Series(lam)[::-1], weights=pd.Series(weights, ATOMS)[::-1]
    )
    np.testing.assert_allclose(actual.x, sf.lasso(A, Y, lam, weights=weights).x, atol=1e-9)


def test_cube_keeps_its_leading_axes(solve):
    result = solve(A, Y.reshape(3, 4, 24))
    assert_recovered(result.x, X.reshape(3, 4, 30))
    assert {value.shape for name, value in vars(result).items() if name != "x"} == {(3, 4)}
    with pytest.raises(sf.InputError, match=r"put the bands last.*moveaxis\(Y, 0, -1\)"):
        solve(A, Y.T.reshape(24, 3, 4))
    with pytest.raises(sf.InputError, match="transpose A"):
        solve(A, X)


def test_cube_takes_per_pixel_arguments_and_out():
    cube, side, out = Y.reshape(3, 4, 24), X.reshape(3, 4, 30), np.ones((3, 4, 30))
    sf.fit(A, side=True).solve(cube, side, out=out)
    assert_recovered(out, side)
    lam = np.linspace(0.1, 3, 12)
    actual = sf.lasso(A, cube, lam.reshape(3, 4), side).x
    np.testing.assert_array_equal(actual.reshape(12, 30), sf.lasso(A, Y, lam, X).x)


def create_gaps():
    """Return Y with two missing bands and the nodata signals 0 and 7, and the expected x."""
    y, expected = Y.copy(), X.copy()
    y[:, [2, 9]] = y[[0, 7]] = expected[[0, 7]] = np.nan
    return y, expected


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        torch.tensor,
        lambda y: np.ma.masked_array(np.nan_to_num(y, nan=-9999), np.isnan(y)),
        lambda y: pd.DataFrame(y).astype("Float64"),
    ],
)
def test_missing_bands_are_excluded_and_nodata_is_nan(solve, convert):
    y, expected = create_gaps()
    result = solve(A, convert(y))
    assert_recovered(result.x, expected)
    if hasattr(result, "ok"):
        assert np.flatnonzero(~np.asarray(result.ok)).tolist() == [0, 7]
    if hasattr(result, "status"):
        assert result.status[7] is sf.Status.NODATA


def test_zero_filled_band_of_a_cube_is_excluded(solve):
    library, y = A.copy(), Y.copy()
    library[5], y[:, 5] = 1 + np.abs(A[5]), 0
    assert_recovered(solve(library, y.reshape(3, 4, 24)).x.reshape(12, 30), X)


def test_zero_filled_band_of_a_dask_cube_is_excluded():
    library, y = A.copy(), Y.copy()
    library[5], y[:, 5] = 1 + np.abs(A[5]), 0
    cube = dask.array.from_array(y.reshape(3, 4, 24), (2, 4, 24))
    assert_recovered(sf.fit(library).solve(cube).x.compute().reshape(12, 30), X)


@pytest.mark.parametrize(("second_entry", "shape"), [(1.0, (4, 2)), (-1.0, (2, 2, 2))])
def test_zero_band_is_a_measurement_in_a_table_or_for_a_signed_row(second_entry, shape):
    matrix, y = np.array([[1.0, second_entry], [1.0, 0.0]]), np.resize([0.0, 1.0], shape)
    np.testing.assert_allclose(sf.omp(matrix, y, 2).x @ matrix.T, y, atol=1e-12)


def test_missing_bands_with_a_sparse_matrix(solve):
    y, expected = create_gaps()
    assert_recovered(solve(scipy.sparse.csr_array(A), y).x, expected)


def test_matrix_may_be_nan_in_missing_bands():
    (y, expected), matrix = create_gaps(), A.copy()
    matrix[2] = np.nan
    assert_recovered(sf.solve(matrix, y, measurements=y).x, expected)


@pytest.mark.parametrize("row", [1, 10])
def test_stray_nan_names_its_original_row_and_column(solve, row):
    y, _ = create_gaps()
    y[row, 15] = np.nan
    with pytest.raises(sf.InputError, match=f"row {row}, column 15"):
        solve(A, y)


def test_batch_of_only_nodata_is_nan(solve):
    assert np.isnan(solve(A, np.full((2, 24), np.nan)).x).all()


def test_trained_solver_rejects_missing_bands():
    with pytest.raises(sf.InputError, match=r"column 2 .* fit it without the 2 missing rows"):
        sf.fit(A, layers=2, steps=0).solve(create_gaps()[0])


def test_dask_cube_with_missing_values():
    y, expected = create_gaps()
    result = sf.fit(A).solve(dask.array.from_array(y.reshape(3, 4, 24), (2, 3, 10)))
    assert_recovered(result.x.compute(), expected.reshape(3, 4, 30))
    assert result.status.compute()[1, 3] is sf.Status.NODATA
    assert result.ok.compute().sum() == 10
    y[11, 15] = np.nan
    with pytest.raises(sf.InputError, match="row 11, column 15"):
        sf.fit(A).solve(dask.array.from_array(y, (11, 24))).x.compute()


@pytest.mark.parametrize(
    "solve", [sf.solve, partial(sf.lasso, lam=1e10), partial(sf.omp, nonzeros=2)]
)
def test_float32_overflow_of_x_raises(solve):
    with pytest.raises(sf.InputError, match="x overflows float32 for row 0"):
        solve(A * 1e-15, (Y * 1e28).astype("f"))


@pytest.mark.parametrize(("dtype", "scale"), [("f", 1e37), ("d", 1e200), ("d", 1e-200)])
def test_lasso_and_omp_solve_near_the_limits_of_the_dtype(dtype, scale):
    y = (Y * scale).astype(dtype)
    assert_recovered(sf.omp(A, y, 2).x / scale)
    assert_recovered(sf.lasso(A, y, 1e-4 * scale).x / scale)


def test_serial_names_match_by_number_or_by_position():
    numbered = PIXELS.set_axis([f"B{index:02}" for index in range(24)], axis=1)
    assert_recovered(sf.omp(LIBRARY, numbered.iloc[:, ::-1], 2).x)
    assert_recovered(sf.omp(LIBRARY, PIXELS.set_axis(np.linspace(0.4, 2.7, 24), axis=1), 2).x)


def test_gap_in_a_convolved_trace_is_left_out(rng):
    operator, x = (
        sf.operators.Convolution(rng.standard_normal(9), 300),
        draw_sparse_signals(rng, 1, 300, 6)[0],
    )
    y = operator @ x
    y = np.ma.masked_array(y, np.arange(300) == 100)
    for result in (sf.solve(operator, y), sf.fit(operator).solve(y)):
        assert_recovered(result.x, x)

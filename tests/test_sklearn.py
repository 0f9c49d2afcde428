import numpy as np
import pytest
from problems import add_noise, compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals
from sklearn import decomposition
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from sparsefold.sklearn import SparseCoder

X = draw_sparse_signals(np.random.default_rng(4), 90, 80, 8)


def test_transformer_works_in_a_pipeline(matrix):
    pipeline = make_pipeline(SparseCoder(matrix.T), LinearRegression())
    y = X @ matrix.T
    assert pipeline.fit(y, X[:, 0]).score(y, X[:, 0]) > 0.999
    assert compute_nmse_db(pipeline[0].transform(y), X) < -80
    assert compute_nmse_db(pipeline[0].inverse_transform(X), y) < -100


@pytest.mark.parametrize("norms", [1, np.linspace(0.5, 2, 80)[:, None]], ids=["unit", "uneven"])
@pytest.mark.parametrize(
    "options",
    [
        {"transform_algorithm": "omp"},
        {"transform_n_nonzero_coefs": 7, "split_sign": True, "n_jobs": 1},
        {"transform_algorithm": "lasso_lars", "transform_alpha": 0.05},
        {"transform_algorithm": "lasso_lars"},
        {"transform_algorithm": "lasso_cd", "transform_alpha": 0.1, "positive_code": True},
        {"transform_algorithm": "lars", "transform_n_nonzero_coefs": 5},
        {"transform_algorithm": "threshold", "transform_alpha": 0.5},
    ],
    ids=str,
)
def test_codes_match_scikit_learn_without_fit(matrix, rng, options, norms):
    y, atoms = add_noise(rng, X[:20] @ matrix.T, 30), matrix.T * norms
    coder, reference = SparseCoder(atoms, **options), decomposition.SparseCoder(atoms, **options)
    expected = reference.transform(y)
    # scikit-learn's coordinate descent stops at a looser gap.
    tolerance = 1e-3 if options.get("transform_algorithm") == "lasso_cd" else 1e-6
    np.testing.assert_allclose(coder.transform(y), expected, atol=tolerance)
    assert (coder.transform(y) == 0).mean() > 0.6
    np.testing.assert_allclose(
        coder.inverse_transform(expected), reference.inverse_transform(expected)
    )


class AnyWidthCoder(SparseCoder):
    """Truncates the dictionary to the number of features of each estimator check."""

    def _get_atoms(self, X):
        return self.dictionary[:, : X.shape[1]]


@parametrize_with_checks(
    [AnyWidthCoder(draw_gaussian_matrix(12, 12), transform_algorithm="lasso_cd")]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_transform_follows_a_changed_dictionary_or_parameter(matrix):
    y, atoms = X[:10] @ matrix.T, matrix.T.copy()
    coder = SparseCoder(atoms).fit(y)
    assert (
        compute_nmse_db(coder.set_params(dictionary=atoms[::-1]).transform(y), X[:10, ::-1]) < -80
    )
    coder.set_params(dictionary=atoms)
    atoms *= 2
    assert compute_nmse_db(coder.transform(y), X[:10] / 2) < -80
    assert coder.fit(y).set_params(positive_code=True).transform(y).min() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"transform_n_nonzero_coefs": 0},
        {"transform_n_nonzero_coefs": 2.5},
        {"transform_n_nonzero_coefs": 81},
        {"transform_alpha": -1},
        {"transform_algorithm": "lasso_cd", "transform_max_iter": -1},
        {"transform_algorithm": "omp", "positive_code": True},
        {"transform_algorithm": "lasso"},
        {"split_sign": "yes"},
        {"positive_code": 1},
        {"n_jobs": 1.5},
        {"dictionary": np.full((80, 40), np.nan)},
        {"dictionary": np.full((80, 40), 1j)},
    ],
    ids=lambda options: "-".join(options),
)
def test_values_that_scikit_learn_rejects_raise(matrix, options):
    for coder_class in (decomposition.SparseCoder, SparseCoder):
        with pytest.raises(ValueError):  # noqa: PT011
            coder_class(**{"dictionary": matrix.T} | options).fit_transform(X[:3] @ matrix.T)

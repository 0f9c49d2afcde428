"""A drop-in replacement for scikit-learn's `SparseCoder`."""

from typing import Any, Self

import numpy as np

import sparsefold
from sparsefold.common.extras import report_missing_extras
from sparsefold.common.threads import limit_thread_count
from sparsefold.common.validation import Array, require, require_choice

with report_missing_extras():
    from joblib import effective_n_jobs
    from sklearn import decomposition
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import Tags
    from sklearn.utils.validation import check_array, validate_data

FLOAT_DTYPES = [np.float64, np.float32]
ALGORITHMS = (None, "omp", "lasso_lars", "lasso_cd", "lars", "threshold")
FIT_PARAMETERS = ("method", "layers", "density", "snr_db", "steps")  # passed to `sparsefold.fit`
LASSO_TOLERANCE = 1e-10  # a relative duality gap that reproduces scikit-learn's exact path


class SparseCoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Find sparse codes with X ≈ codes @ dictionary.

    The parameters up to `transform_max_iter` are those of `sklearn.decomposition.SparseCoder`.
    They accept the same values and give the same results.

    Parameters
    ----------
    dictionary : array_like, shape (n_components, n_features)
        The atoms, as rows.
    transform_algorithm : {"omp", "lasso_lars", "lasso_cd", "lars", "threshold"}, optional
        By default "omp" if `transform_n_nonzero_coefs` or `transform_alpha` is given, and
        otherwise sparsefold's default solver.
    transform_n_nonzero_coefs : int, optional
        The number of non-zero coefficients for "omp" and "lars"; by default n_features / 10.
    transform_alpha : float, optional
        The ℓ1 penalty of the Lasso, or the threshold; by default 1.
    split_sign : bool, default False
        Return the positive and the negative parts of the codes side by side.
    n_jobs : int, optional
        The number of threads; by default all.
    positive_code : bool, default False
        Require codes ≥ 0.
    transform_max_iter : int, default 1000
        The iteration limit of the algorithms that run in scikit-learn.
    method : str, optional
        For sparsefold's solver, as in `sparsefold.fit`.
    layers, steps : int, optional
        For sparsefold's solver, as in `sparsefold.fit`.
    density, snr_db : float, optional
        For sparsefold's solver, as in `sparsefold.fit`.
    random_state : int or RandomState, default 0
        The `seed` of `sparsefold.fit`.

    Attributes
    ----------
    n_components_ : int
        The number of atoms at the last `fit`.
    solver_ : Solver
        sparsefold's solver, if `fit` created one. `transform` uses it only while the dictionary
        and the parameters are unchanged.
    """

    def __init__(
        self,
        dictionary: Any,
        *,
        transform_algorithm: str | None = None,
        transform_n_nonzero_coefs: int | None = None,
        transform_alpha: float | None = None,
        split_sign: bool = False,
        n_jobs: int | None = None,
        positive_code: bool = False,
        transform_max_iter: int = 1000,
        method: str | None = None,
        layers: int | None = None,
        density: float | None = None,
        snr_db: float | None = None,
        steps: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.dictionary = dictionary
        self.transform_algorithm = transform_algorithm
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.transform_alpha = transform_alpha
        self.split_sign = split_sign
        self.n_jobs = n_jobs
        self.positive_code = positive_code
        self.transform_max_iter = transform_max_iter
        self.method = method
        self.layers = layers
        self.density = density
        self.snr_db = snr_db
        self.steps = steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Validate the parameters, and create the solver that each `transform` would create anew.

        Parameters
        ----------
        X : array_like, shape (n_samples, n_features)
            Only its number of features is used.
        y : None
            Ignored.

        Returns
        -------
        SparseCoder
            This instance.

        Raises
        ------
        ValueError
            If a parameter is invalid, or X does not match the dictionary.
        """
        X = validate_data(self, X, dtype=FLOAT_DTYPES)
        atoms = self._create_reference_coder(X).dictionary
        self.n_components_ = len(atoms)
        self.__dict__.pop("solver_", None)
        if self._select_algorithm() is None:
            self.solver_ = self._fit_solver(atoms)
            self._fitted_options = self._get_solver_options()
        return self

    def transform(self, X: Any, y: Any = None) -> Array:
        """Compute the sparse codes of X. It needs no `fit`.

        Parameters
        ----------
        X : array_like, shape (n_samples, n_features)
            The signals.
        y : None
            Ignored.

        Returns
        -------
        ndarray, shape (n_samples, n_components)
            The codes, in the precision of X. With `split_sign` they have twice the columns.

        Raises
        ------
        ValueError
            If a parameter is invalid, or X does not match the dictionary.
        """
        X = validate_data(self, X, dtype=FLOAT_DTYPES, reset=False)
        reference = self._create_reference_coder(X)
        with limit_thread_count(None if self.n_jobs is None else effective_n_jobs(self.n_jobs)):
            codes = self._encode(X, reference).astype(X.dtype, copy=False)
        return np.hstack([codes.clip(min=0), (-codes).clip(min=0)]) if self.split_sign else codes

    def inverse_transform(self, X: Any) -> Array:
        """Reconstruct signals from their codes: X @ dictionary.

        Parameters
        ----------
        X : array_like, shape (n_samples, n_components)
            Codes, as `transform` returns them.

        Returns
        -------
        ndarray, shape (n_samples, n_features)
            The signals.

        Raises
        ------
        ValueError
            If X has the wrong number of columns.
        """
        codes, expected = check_array(X, dtype=FLOAT_DTYPES), self._n_features_out
        require(
            codes.shape[1] == expected,
            f"X has {codes.shape[1]} columns, not {expected}; pass the codes from transform",
        )
        codes = np.subtract(*np.split(codes, 2, 1)) if self.split_sign else codes
        return codes @ np.asarray(self.dictionary)

    @property
    def _n_features_out(self) -> int:
        return len(self.dictionary) * (2 if self.split_sign else 1)

    def _get_atoms(self, X: Array) -> Array:
        atoms = check_array(self.dictionary, dtype=FLOAT_DTYPES, input_name="dictionary")
        require(
            atoms.shape[1] == X.shape[1],
            f"X has {X.shape[1]} features but dictionary has shape {atoms.shape}; its atoms must be"
            " rows of that length",
        )
        return atoms

    def _select_algorithm(self) -> str | None:
        require_choice(self.transform_algorithm, ALGORITHMS, "transform_algorithm")
        has_limit = self.transform_n_nonzero_coefs is not None or self.transform_alpha is not None
        return self.transform_algorithm or ("omp" if has_limit else None)

    def _create_reference_coder(self, X: Array) -> Any:
        """Return scikit-learn's coder with the same parameters, which its `fit` validates."""
        coder = decomposition.SparseCoder(self._get_atoms(X))
        parameters = {name: getattr(self, name) for name in coder.get_params(deep=False)}
        parameters["dictionary"] = coder.dictionary
        parameters["transform_algorithm"] = self._select_algorithm() or "omp"
        coder.set_params(**parameters).set_output(transform="default").fit(X[:1])
        return coder.set_params(split_sign=False)

    def _get_solver_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in FIT_PARAMETERS}
        return options | {"nonnegative": self.positive_code, "seed": self.random_state or 0}

    def _fit_solver(self, atoms: Array) -> Any:
        return sparsefold.fit(atoms.T, progress=False, **self._get_solver_options())

    def _encode(self, X: Array, reference: Any) -> Array:
        algorithm, atoms = self._select_algorithm(), reference.dictionary
        if algorithm is None:
            is_current = (
                hasattr(self, "solver_")
                and getattr(self, "_fitted_options", None) == self._get_solver_options()
                and np.array_equal(self.solver_.matrix, atoms.T)
            )
            return (self.solver_ if is_current else self._fit_solver(atoms)).solve(X).x
        alpha = 1.0 if self.transform_alpha is None else self.transform_alpha
        if algorithm.startswith("lasso") and alpha > 0:
            options: dict[str, Any] = {"tol": LASSO_TOLERANCE, "nonnegative": self.positive_code}
            return sparsefold.lasso(atoms.T, X, alpha, **options).x
        count = self.transform_n_nonzero_coefs or min(max(X.shape[1] // 10, 1), len(atoms))
        # scikit-learn's OMP does not normalise the atoms, so the two agree only on unit atoms.
        is_plain_omp = algorithm == "omp" and not self.positive_code and count <= len(atoms)
        if is_plain_omp and np.allclose(np.linalg.norm(atoms, axis=1), 1, 1e-6):
            return sparsefold.omp(atoms.T, X, count, order_recursive=False).x
        return reference.set_params(transform_n_nonzero_coefs=count).transform(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

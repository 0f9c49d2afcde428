"""Third-party solvers (peers), each as a function from (A, Y, setting) to X."""

import warnings

import numpy as np
import spams
from scipy.sparse import csc_matrix
from sklearn import linear_model
from spams.spams import spams_wrap

from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.threads import get_thread_count

warnings.simplefilter("ignore")  # peers warn when a loose tolerance stops them early
# SPAMS in single precision may return zeros if PyTorch is imported before its first call.
spams.omp(np.ones((2, 2), "f", "F"), np.eye(2, dtype="f", order="F"), L=2)


def solve_spams_omp(matrix, y, tolerance, dtype=float, dense=True):
    """Run OMP until the squared residual is below `tolerance` times each signal's ‖y‖²."""
    eps = (tolerance * np.vecdot(y, y)).astype(dtype)
    arrays = np.asfortranarray(y.T, dtype), np.asfortranarray(matrix, dtype)
    # spams.omp takes one eps for all signals; spams_wrap.omp takes one for each.
    max_nonzeros, unused = np.array([min(matrix.shape)], np.int32), np.zeros(1, dtype)
    column_starts, row_indices, values, shape = spams_wrap.omp(
        *arrays, False, True, max_nonzeros, True, eps, False, unused, get_thread_count()
    )
    x = csc_matrix((values, row_indices, column_starts), shape)
    return x.T.toarray() if dense else x.T


def solve_spams_lasso(matrix, y, lam, dtype=float, dense=True):
    arrays = {"X": np.asfortranarray(y.T, dtype), "D": np.asfortranarray(matrix, dtype)}
    x = spams.lasso(
        **arrays, lambda1=lam, numThreads=get_thread_count(), max_length_path=20 * len(matrix)
    )
    return x.T.toarray() if dense else x.T


def solve_sklearn_omp(matrix, y, tolerance):
    return linear_model.orthogonal_mp(
        matrix, y.T, tol=tolerance * np.vecdot(y, y).mean(), precompute=True
    ).T


def solve_sklearn_lasso(matrix, y, lam, tol):
    options = {"fit_intercept": False, "precompute": True, "max_iter": 100_000}
    return linear_model.Lasso(lam / len(matrix), tol=tol, **options).fit(matrix, y.T).coef_


def _fit_each_signal(library, matrix, y, lam, tol):
    model = library.Lasso(lam / len(matrix), tol=tol, fit_intercept=False)
    matrix = np.asfortranarray(matrix)
    return np.array([model.fit(matrix, row).coef_.copy() for row in y])


def solve_celer_lasso(matrix, y, lam, tol):
    import celer

    return _fit_each_signal(celer, matrix, y, lam, tol)


def solve_skglm_lasso(matrix, y, lam, tol):
    import skglm

    return _fit_each_signal(skglm, matrix, y, lam, tol)


def get_omp_tolerances(snr_db):
    """Return tolerances from strict to loose. Without noise the strictest is exact."""
    if snr_db == np.inf:
        return 10.0 ** np.arange(-14, -8)
    return 10 ** (-snr_db / 10) * np.array([0.6, 0.8, 1, 1.5, 3])


def tune_setting(solver, matrix, y, x, settings, target_db=-np.inf):
    """Return the best setting and its NMSE on these test signals, which favours the peer.

    Among the settings that reach `target_db`, the last one is returned.
    """
    scores = {
        s: compute_nmse_db(np.nan_to_num(solver(matrix, y, s)), x) for s in reversed(settings)
    }
    return min(scores.items(), key=lambda item: max(item[1], target_db))

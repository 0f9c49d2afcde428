"""Detect measurements whose scale contradicts `sum_to_one`.

If Y and A are in different units, or a pixel is shaded, the constrained solution shifts towards
darker or brighter atoms and can still fit y closely. The coefficients of unconstrained least
squares then have a sum that differs significantly from 1.
"""

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.solvers.estimates import MAX_OK_ERROR, SCALE, Estimates

MAX_ATOM_COUNT = 32  # in one least-squares problem, whose cost grows cubically
MIN_LIKELIHOOD_RATIO = 12.0  # chi-squared with one degree of freedom exceeds it with p = 0.0005
MAX_SUM_DEVIATION = 0.075  # from 1; in mineral spectra it changes x by about MAX_OK_ERROR
RIDGE = 1e-12  # relative to the Gram diagonal; keeps repeated columns solvable


def flag_scale_mismatch(matrix: Array, y: Array, estimates: Estimates) -> None:
    """Increase the error and set the cause `SCALE` for rows of `y` that contradict Σx = 1.

    Each row is tested on all columns if `matrix` has few and, if that is inconclusive, on its
    support.
    """
    (m, n), is_active = matrix.shape, estimates.x != 0
    max_size, sizes = min(MAX_ATOM_COUNT, m - 1), is_active.sum(1)
    is_testable = (sizes > 0) & (sizes <= max_size)
    if not is_testable.any():
        return
    columns = np.arange(n) if n <= max_size else np.flatnonzero(is_active[is_testable].any(0))
    atoms, x = matrix[:, columns], estimates.x[:, columns]
    y = y.astype(np.result_type(y, float), copy=False)
    projections, gram = y @ atoms.conj(), atoms.conj().T @ atoms
    correlations = projections - x @ gram.T  # of the residual with each atom
    residual_energy = compute_squared_norms(y) - np.vecdot(x, projections + correlations).real
    gram[np.diag_indices_from(gram)] += RIDGE * np.abs(gram).max()

    def check_support(rows: Array, support: Array) -> Array:
        """Flag mismatches, and return the mask of `rows` for which the test is inconclusive.

        `support` holds column indices: (len(rows), size), or (1, size) if it is shared.
        """
        gradient, constrained = correlations[rows[:, None], support], x[rows[:, None], support]
        inverse = np.linalg.inv(gram[support[:, :, None], support[:, None]])
        step = np.matvec(inverse, gradient)
        deviation = np.abs(step.sum(1))
        free_energy = residual_energy[rows] - np.vecdot(gradient, step).real
        # The likelihood ratio is (m − size)·log(1 + deviation² / (free_energy · 1ᵀG⁻¹1)).
        threshold = np.expm1(MIN_LIKELIHOOD_RATIO / (m - support.shape[1]))
        margin = np.sqrt(np.abs(threshold * free_energy * inverse.sum((1, 2))))
        is_mismatch = deviation > np.maximum(margin, MAX_SUM_DEVIATION)
        energies = np.maximum(*map(compute_squared_norms, (constrained, constrained + step)))
        change = np.sqrt(compute_squared_norms(step) / energies).clip(MAX_OK_ERROR, 1)
        flagged = rows[is_mismatch]
        estimates.error[flagged] = np.maximum(estimates.error[flagged], change[is_mismatch])
        estimates.cause[flagged] = SCALE
        return ~is_mismatch & (deviation + margin > MAX_SUM_DEVIATION)

    if n <= max_size:
        is_testable[is_testable] = check_support(np.flatnonzero(is_testable), columns[None])
    for size in np.unique(sizes[is_testable & (sizes < n)]):
        rows = np.flatnonzero(is_testable & (sizes == size))
        check_support(rows, np.nonzero(x[rows])[1].reshape(-1, size))

"""Columns that are scalar multiples of one another, whose entries are not identifiable."""

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.operators.dense import normalize_columns

COSINE_TOLERANCE = 1e-12  # of 1 − |cosine|; a copy rounded to float32 gives about 1e-15
PROJECTION_TOLERANCE = 1e-5  # columns whose random projections differ by more are not compared


class CollinearColumns:
    """`merged` is `matrix` with all but one representative of each collinear set zeroed.

    With `positive_only`, as under x ≥ 0, columns of opposite sign remain distinct.
    """

    def __init__(self, matrix: Array, positive_only: bool) -> None:
        unit, self.factors = normalize_columns(matrix)
        m, n = matrix.shape
        # Collinear columns have equal absolute projections, so sorting makes them adjacent.
        projections = np.abs(np.random.default_rng(0).standard_normal(m) @ unit)
        order = np.flatnonzero(self.factors)
        order = order[np.argsort(projections[order], kind="stable")]
        self.representatives, phases = np.arange(n), np.ones(n, unit.dtype)
        for index in np.flatnonzero(np.diff(projections[order]) < PROJECTION_TOLERANCE):
            representative, column = self.representatives[order[index]], order[index + 1]
            cosine = np.vdot(unit[:, column], unit[:, representative])
            if (cosine.real if positive_only else abs(cosine)) > 1 - COSINE_TOLERANCE:
                self.representatives[column], phases[column] = representative, cosine / abs(cosine)
        self.set_sizes = np.bincount(self.representatives)[self.representatives]
        self.columns = columns = np.flatnonzero(self.set_sizes > 1)
        norm_ratios = self.factors[columns] / self.factors[self.representatives[columns]]
        self.fractions = (phases / self.set_sizes)[columns] * norm_ratios
        self.merged = matrix * (self.representatives == np.arange(n)) if len(columns) else matrix

    def distribute(self, x: Array) -> Array:
        """Split each merged entry of `x` evenly over its set, in place.

        Return the squared error (N,) that this causes if only one member of each set is active.
        """
        x[:, self.columns] = x[:, self.representatives[self.columns]] * self.fractions
        return np.square(np.abs(x[:, self.columns])) @ (self.set_sizes[self.columns] - 1.0)

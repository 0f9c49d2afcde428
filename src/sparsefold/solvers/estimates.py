"""The output of every recovery algorithm: estimates, their errors and their status."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array

# The relative error below which a result is `ok`: near the geometric mean of a good result (0.1)
# and a useless one (0.5).
MAX_OK_ERROR = 0.2


class Status(StrEnum):
    """Whether a result is reliable and, if it is not, the most likely cause.

    Attributes
    ----------
    remedy : str
        The cause and what to change, as a sentence. It is empty for `Status.OK`.
    """

    OK = "ok"
    NOISY = "noisy"
    DENSE = "dense"
    AMBIGUOUS = "ambiguous"
    UNCONVERGED = "unconverged"
    UNFAMILIAR = "unfamiliar"
    NODATA = "nodata"
    SCALE = "scale"
    UNDERSAMPLED = "undersampled"

    @property
    def remedy(self) -> str:
        return _REMEDIES[self]


_REMEDIES = {
    Status.OK: "",
    Status.NOISY: "noise hides much of the signal; average repeated measurements",
    Status.DENSE: "too many entries are active; measure more, or use a basis in which x is sparse",
    Status.AMBIGUOUS: "other entries explain y as well; drop or merge correlated columns of A",
    Status.UNCONVERGED: "the solver did not converge; use the default solver, or more layers",
    Status.UNFAMILIAR: "the examples do not cover this signal; add similar ones or measure more",
    Status.NODATA: "every measurement of this signal is NaN or masked, so x is NaN",
    Status.SCALE: "the scale of Y does not match A under sum_to_one; convert both to the same"
    " units, or drop sum_to_one and divide x by its sum",
    Status.UNDERSAMPLED: "the measurements do not determine this image; measure more, above all"
    " its low frequencies, or add a guide",
}
# Indices into `Status`, for `Estimates.cause`.
NOISY, DENSE, AMBIGUOUS, UNCONVERGED, UNFAMILIAR, NODATA, SCALE, UNDERSAMPLED = range(
    1, len(Status)
)


def compute_recovery_rate(x: Array, truth: Array) -> float:
    """Return the fraction of rows whose true relative error is small enough for `ok`."""
    max_squared_errors = MAX_OK_ERROR**2 * compute_squared_norms(truth)
    return float(np.mean(compute_squared_norms(x - truth) <= max_squared_errors))


class Estimates(NamedTuple):
    """Results for N signals in the caller's units. `cause` indexes the `Status` if not `ok`."""

    x: Array
    error: Array
    iterations: Array
    cause: Array

    @staticmethod
    def allocate_for(x: Array) -> Estimates:
        """Wrap the output array `x`, and allocate the other fields."""
        count = len(x)
        return Estimates(x, np.zeros(count), np.zeros(count, np.int64), np.full(count, NOISY))

    def select(self, rows: Array | slice) -> Estimates:
        """Return a view for a slice, and a copy for an index array."""
        return Estimates(*(field[rows] for field in self))

    def update(self, rows: Array | slice, other: Estimates) -> None:
        """Replace `rows` by `other`, and accumulate their iteration counts."""
        self.x[rows], self.error[rows], self.cause[rows] = other.x, other.error, other.cause
        self.iterations[rows] += other.iterations

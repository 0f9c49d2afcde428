"""The result of `Solver.solve`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.solvers.estimates import Status

STATUSES = np.array(list(Status), object)


@dataclass(frozen=True)
class Result:
    """The recovered signals, with an error estimate and a status for each.

    Every attribute has the leading axes of Y, written … below. They are () for a single signal.

    Attributes
    ----------
    x : array, shape (…, n), or (…, snapshots, n) if joint
        The signals, in the units and precision of Y. A nodata signal is NaN.
    error : array, shape (…)
        An estimate of ‖x − truth‖ / ‖truth‖.
    ok : array of bool, shape (…)
        Whether error < 0.2.
    status : array of Status, shape (…)
        `Status.OK`, or the most likely cause of a failure. Each has a `remedy`.
    iterations : array of int, shape (…)
        The number of layers and iterations, or of changes to the support.
    """

    x: Any
    error: Any
    ok: Any
    status: Any
    iterations: Any

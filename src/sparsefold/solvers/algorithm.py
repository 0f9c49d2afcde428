"""The interfaces that algorithms implement."""

from functools import cache
from importlib import import_module
from typing import NamedTuple

from sparsefold.common.validation import Array
from sparsefold.solvers.estimates import Estimates
from sparsefold.solvers.problem import Problem


class Algorithm:
    """An algorithm, set up for one problem. Its state and stopping rule are in its own module."""

    batch_size: int | None = None  # signals for each `solve` call; None for the runner's default

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        """Return whether the algorithm applies to `problem`. Its accuracy is not considered."""
        return problem.is_matrix


class RecoveryAlgorithm(Algorithm):
    """An algorithm that estimates x and its error."""

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        """Fill the zeroed `estimates` for non-zero, C-contiguous double-precision rows `y`.

        In a joint problem, each row of `y` and of x is a concatenation of snapshots.
        """
        raise NotImplementedError


class AlgorithmSpec(NamedTuple):
    """Names an algorithm without importing it, so that a program loads only those that it runs."""

    name: str  # of a recovery algorithm, this is the value of `settings.algorithm`
    path: str  # "module:class", relative to this package

    def load_class(self) -> type[Algorithm]:
        return _import_class(self.path)


@cache
def _import_class(path: str) -> type[Algorithm]:
    module_name, class_name = path.split(":")
    return getattr(import_module(f"{__package__}.{module_name}"), class_name)

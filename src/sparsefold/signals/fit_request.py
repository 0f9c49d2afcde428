"""The validated arguments of `fit` that describe the problem."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.operators.base import LinearOperator
from sparsefold.priors.groups import Groups
from sparsefold.priors.penalty import create_penalty
from sparsefold.priors.prior import Prior
from sparsefold.signals.settings import Settings
from sparsefold.solvers.problem import ExampleProperties, Problem, Task

SAMPLED_CODES = 2000  # from which the properties of the examples are estimated
NEGLIGIBLE_MAGNITUDE = 1e-3  # relative to the largest entry of the same code
TAIL_ENERGY = 0.1  # the fraction of a code's energy that its approximate support may omit
RECOVERABLE_SUPPORT_RATIO = 0.3  # active entries for each measurement, without groups


@dataclass(frozen=True)
class FitRequest:
    sensing: Array | LinearOperator  # A
    settings: Settings
    basis: LinearOperator | None = None
    groups: Groups | None = None
    codes: Array | None = None
    side: Array | None = None
    measurements: Array | None = None
    density: float | None = None
    snr_db: float | None = None
    joint: bool = False
    layers: int | None = None

    def describe_problem(self) -> Problem:
        """Return the problem as the caller stated it, before any reformulation."""
        settings = self.settings
        penalty = create_penalty(settings.nonnegative, self.groups)
        return Problem(
            Task.FIT,
            self.sensing,
            Prior(penalty, settings.complex, settings.side, noise=settings.known_noise),
            snapshot_count=1 if self.joint else None,
            has_basis=self.basis is not None,
            sum_to_one=settings.sum_to_one,
            is_real_form=self.sensing.dtype.kind == "c" and not settings.complex,
            method=settings.method,
            layers=self.layers,
            lam=settings.lam,
            examples=self.examples,
        )

    @cached_property
    def examples(self) -> ExampleProperties | None:
        if self.codes is None:
            return None
        magnitudes = np.abs(self.codes[:: max(len(self.codes) // SAMPLED_CODES, 1)])
        is_negligible = magnitudes <= NEGLIGIBLE_MAGNITUDE * magnitudes.max(1, keepdims=True)
        is_sparse = bool(is_negligible.mean() > 0.5)
        energies = np.sort(np.square(magnitudes, dtype=float), 1).cumsum(1)
        support_size = np.median((energies > TAIL_ENERGY * energies[:, -1:]).sum(1))
        max_size = min(self.sensing.shape) * (1 if self.groups else RECOVERABLE_SUPPORT_RATIO)
        is_compressible = is_sparse or bool(support_size < max_size)
        return ExampleProperties(
            len(self.codes), is_sparse, is_compressible, self.settings.side_width is None
        )

    def attach_matrix(self, file: ModelFile) -> ModelFile:
        """Return `file` with A in the form in which the caller passed it."""
        if isinstance(self.sensing, LinearOperator):
            return replace(file, matrix=None, operators=file.operators | {"A": self.sensing})
        return replace(file, matrix=self.sensing)

    def build_compiled_file(self, settings: Settings, log_odds: Array | None = None) -> ModelFile:
        """Return the model file of a compiled solver, which has no graphs."""
        weights = {} if log_odds is None else {"log_odds": log_odds}
        weights |= {"groups": self.groups.labels} if self.groups else {}
        file = ModelFile("signals", asdict(settings) | {"shared": {}}, weights, {})
        return self.attach_matrix(
            replace(file, operators={"basis": self.basis} if self.basis else {})
        )

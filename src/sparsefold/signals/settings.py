"""The configuration of a solver, apart from its matrix and weights. Model files store it."""

from dataclasses import dataclass
from typing import Any

from sparsefold.priors.simplex import enforce_unit_sum
from sparsefold.solvers.vamp_parameters import MAX_LAYERS

LAYERS_PER_PASS = 2  # of VAMP, between the convergence checks of the default solver's network


@dataclass(frozen=True)
class Settings:
    method: str
    layers: int  # of the network; a compiled solver has a network too, for `export` and `device`
    complex: bool = False
    nonnegative: bool = False
    side: bool = False
    uneven: bool = False  # the entries have different prior probabilities of being active
    density: float = 0.1  # the typical fraction of active entries
    noise: float = 0.0  # the typical ‖noise‖ / ‖y‖
    lam: float | None = None  # the caller's penalty for ISTA, FISTA or SITA
    norm: int = 2  # of error-based thresholds
    algorithm: str | None = None  # of the default solver; with "auto", the planner chooses on load
    known_noise: float | None = None  # the standard deviation of the noise, in the units of y
    validation_db: float | None = None  # the NMSE on held-out examples
    sum_to_one: bool = False
    sign_guessed: bool = False  # x ≥ 0 was inferred from the examples
    side_width: int | None = None  # if it differs from the width of x
    complex_side: bool = False
    experts: dict[str, str] | None = None  # a learned decoder's type for "blind" and/or "sided"
    candidates: dict[str, float] | None = None  # the NMSE of each decoder that `fit` compared

    @property
    def passes(self) -> int:
        """The maximum number of further passes for a signal that has not converged."""
        return MAX_LAYERS // LAYERS_PER_PASS if self.algorithm and not self.experts else 0

    def enforce_constraints(self, x: Any) -> Any:
        """Enforce x ≥ 0 and Σx = 1, where they are set, on an array or a tensor."""
        x = x.clip(min=0) if self.nonnegative else x
        return enforce_unit_sum(x) if self.sum_to_one else x

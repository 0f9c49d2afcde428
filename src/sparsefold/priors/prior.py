"""The prior information about a problem's signals."""

from dataclasses import dataclass, field

from sparsefold.common.validation import Array
from sparsefold.priors.penalty import Penalty


@dataclass(frozen=True)
class Prior:
    penalty: Penalty = field(default_factory=Penalty)
    is_complex: bool = False
    has_side: bool = False  # each signal comes with a correlated signal
    density: float = 0.1  # the initial estimate of the fraction of active entries
    log_odds: Array | None = None  # (n,), each entry's log-odds of being active, minus the average
    noise: float | None = None  # the standard deviation of the noise on y, if known
    sign_guessed: bool = False  # the penalty's x ≥ 0 was inferred from examples and may be wrong

    @property
    def is_plain(self) -> bool:
        """Whether x is real and nothing but its sparsity is known."""
        has_hints = self.has_side or self.log_odds is not None
        return self.penalty.is_plain and not self.is_complex and not has_hints

"""The domain of a network's signals: real, complex or non-negative, with or without side."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SignalDomain:
    """A complex row holds its real parts and then its imaginary parts."""

    complex: bool = False
    nonnegative: bool = False
    side: bool = False

    @property
    def parts(self) -> int:
        """The number of real numbers in each entry."""
        return 2 if self.complex else 1

    def sum_parts(self, v: Tensor) -> Tensor:
        """Add the real and imaginary parts of each entry: (N, parts·n) to (N, n)."""
        return torch.add(*v.chunk(2, -1)) if self.complex else v

    def repeat_parts(self, v: Tensor) -> Tensor:
        """Repeat each entry's value for each of its parts: (N, n) to (N, parts·n)."""
        return v.repeat(1, 2) if self.complex else v


REAL = SignalDomain()

"""Parameters, linear maps and row-wise reductions that the network parts share."""

import math

import torch
from torch import Tensor, nn

EPSILON = 1e-20  # guards divisions and roots, far below float32 rounding of a unit signal


def multiply_full_precision(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in the inputs' precision, even under bfloat16 autocast."""
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def sum_rows(v: Tensor) -> Tensor:
    return v.sum(-1, keepdim=True)


def compute_row_norms(v: Tensor) -> Tensor:
    """Return ‖v‖₂ of each row, (N, 1), with a finite gradient at 0."""
    return (sum_rows(v * v) + EPSILON**1.5).sqrt()


class PositiveParameter(nn.Module):
    """A trainable positive scalar, stored as its logarithm so that updates are multiplicative."""

    def __init__(self, value: float, lower_bound: float = 0.0) -> None:
        super().__init__()
        self.log, self.lower_bound = nn.Parameter(torch.tensor(math.log(value))), lower_bound

    def project(self) -> None:
        """Clamp the value to `lower_bound`. The trainer calls this after every step."""
        if self.lower_bound:
            self.log.detach().clamp_(min=math.log(self.lower_bound))

    def forward(self) -> Tensor:
        return self.log.exp()


class FrozenLinear(nn.Module):
    """v (N, columns) ↦ M v (N, rows) for a matrix that is never trained."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix.contiguous())

    def forward(self, v: Tensor) -> Tensor:
        return multiply_full_precision(v, self.matrix.T)


class TrainableLinear(nn.Module):
    """v (N, columns) ↦ M v (N, rows) for a matrix that is trained."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = nn.Parameter(matrix.contiguous().clone())

    def forward(self, v: Tensor) -> Tensor:
        return (v @ self.matrix.T).to(v.dtype)


class BiasFreeConvolution(nn.Module):
    """A same-size 2-D convolution without bias, so that f(c·v) = c·f(v).

    The kernel is `gain` times a matrix, (outputs, size²·inputs), initialised orthogonal, so
    Muon changes every kernel by the same fraction of its norm.
    """

    def __init__(
        self, input_channels: int, output_channels: int, size: int = 3, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.shape, self.gain = (output_channels, size, size, input_channels), gain
        matrix = torch.empty(output_channels, size * size * input_channels)
        self.matrix = nn.Parameter(nn.init.orthogonal_(matrix))

    def forward(self, v: Tensor) -> Tensor:
        kernel = (self.matrix * self.gain).view(self.shape).permute(0, 3, 1, 2)
        return nn.functional.conv2d(v, kernel, padding=self.shape[1] // 2)

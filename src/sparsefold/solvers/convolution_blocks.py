"""The partition of a long convolution into blocks that interact only with their neighbours."""

from functools import cached_property

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.convolution import Convolution, detect_convolution
from sparsefold.operators.dense import DenseOperator
from sparsefold.operators.scaled import ScaledOperator

MIN_BLOCK_LENGTH = 128  # entries
MAX_BLOCK_LENGTH = 1024  # entries
MIN_INTERACTION_COSINE = 0.01  # columns with a smaller cosine are treated as orthogonal


class ConvolutionBlocks:
    def __init__(self, convolution: Convolution) -> None:
        self.convolution, kernel = convolution, convolution.kernel
        autocorrelation = np.fft.ifft(np.abs(np.fft.fft(kernel, 2 * len(kernel))) ** 2).real
        self.cosines = autocorrelation[: len(kernel)] / autocorrelation[0]  # by column distance
        self.radius = 1 + int(np.flatnonzero(np.abs(self.cosines) > MIN_INTERACTION_COSINE)[-1])
        self.length = max(MIN_BLOCK_LENGTH, self.radius + -self.radius % 32)
        self._boundary_operators: dict[tuple[int, int], DenseOperator] = {}

    @cached_property
    def operator(self) -> ScaledOperator:
        return ScaledOperator(self.convolution)

    @cached_property
    def interior_operator(self) -> DenseOperator:
        """The matrix that all blocks away from the boundaries share."""
        return DenseOperator(self.build_interior_matrix(self.length))

    def list_rows(self, start: int | Array, length: int) -> Array:
        """Return the measurement indices that a block affects. Some may be out of range."""
        convolution = self.convolution
        return start - convolution.center[0] + np.arange(length + len(convolution.kernel) - 1)

    def build_interior_matrix(self, length: int) -> Array:
        return self.convolution.get_submatrix(self.list_rows(0, length), np.arange(length))

    def get_boundary_operator(self, start: int, stop: int) -> DenseOperator:
        if (start, stop) not in self._boundary_operators:
            rows = self.list_rows(start, stop - start)
            rows = rows[(rows >= 0) & (rows < self.convolution.shape[0])]
            matrix = self.convolution.get_submatrix(rows, np.arange(start, stop))
            self._boundary_operators[start, stop] = DenseOperator(matrix)
        return self._boundary_operators[start, stop]


def partition_convolution(operator: LinearOperator) -> ConvolutionBlocks | None:
    """Return the blocks of `operator` if it is a convolution with a short enough kernel."""
    if not (convolution := detect_convolution(operator)):
        return None
    blocks = ConvolutionBlocks(convolution)
    row_count = blocks.length + len(convolution.kernel)
    is_short = blocks.length <= MAX_BLOCK_LENGTH and row_count <= 8 * MAX_BLOCK_LENGTH
    return blocks if is_short and operator.shape[1] >= 2 * blocks.length else None

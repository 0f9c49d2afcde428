"""The description of a problem, from which the planner selects algorithms."""

from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.collinear_columns import CollinearColumns
from sparsefold.operators.dense import DenseOperator, invert_norms
from sparsefold.priors.prior import Prior
from sparsefold.solvers.error_estimation import compute_error_weights
from sparsefold.solvers.matrix_properties import MatrixProperties
from sparsefold.solvers.method_names import DEFAULT_METHOD

if TYPE_CHECKING:  # these are imported late, because a problem with a matrix does not need them
    from sparsefold.operators.scaled import ScaledOperator
    from sparsefold.solvers.convolution_blocks import ConvolutionBlocks


class Task(Enum):
    FIT = auto()  # any solver from `fit`, before its type is known; see `plan_fit`
    RECOVER = auto()  # the default solver
    EXPORT = auto()  # the default solver as an ONNX graph
    NETWORK = auto()  # a trained network of fixed depth
    LEARN = auto()  # the best of the decoders that are learned from examples
    AUTOENCODE = auto()  # LeSITA's coupled autoencoder, learned from examples
    LASSO = auto()
    OMP = auto()


class ExampleProperties(NamedTuple):
    """The properties of the example signals that determine which solver `fit` builds."""

    signal_count: int
    is_sparse: bool  # most entries are negligible
    is_compressible: bool  # a recoverable number of entries holds most of the energy
    is_side_aligned: bool  # their side information, if any, has the width of x


class SolveCall(NamedTuple):
    """What one call asks of a fitted solver, and what type of solver that is."""

    is_trained: bool = False  # its weights belong to all rows of A
    is_learned: bool = False  # it is a decoder that was learned from examples
    is_constrained: bool = False  # x ≥ 0 or Σx = 1
    is_lazy: bool = False  # Y is a Dask array
    is_joint: bool = False
    has_out: bool = False
    splits_y: bool = False  # Y is complex but A and x are real
    has_unexpected_complex_side: bool = False  # the solver was fitted with real side information
    missing_bands: Any = ()  # an array of the columns of Y that are missing in every row


@dataclass
class Problem:
    """y = A x + noise for a sparse x. The factorisations of A are computed on first use."""

    task: Task
    sensing: Array | LinearOperator  # A, with unscaled columns
    prior: Prior
    algorithm: str | None = None  # the name of a requested algorithm; None lets the planner choose
    snapshot_count: int | None = None  # measurement vectors that share a support, if joint
    wavelet: Any = None  # a `Wavelet` basis that is not part of `sensing`, for cycle spinning
    has_basis: bool = False
    sum_to_one: bool = False
    is_real_form: bool = False  # a complex A measures a real x
    method: str = DEFAULT_METHOD  # this and the next three are arguments of `fit`
    layers: int | None = None
    lam: float | None = None
    examples: ExampleProperties | None = None

    def replace_options(self, **changes: Any) -> Problem:
        """Return a copy that shares the cached factorisations.

        `changes` must not affect them: `algorithm`, the prior's noise, or RECOVER for EXPORT.
        """
        problem = copy(self)
        vars(problem).update(changes)
        return problem

    @property
    def is_matrix(self) -> bool:
        return not isinstance(self.sensing, LinearOperator)

    @property
    def is_grouped(self) -> bool:
        """Whether entries are active together, in groups or across snapshots."""
        return bool(self.prior.penalty.groups or self.snapshot_count)

    @cached_property
    def collinear_columns(self) -> CollinearColumns | None:
        """The columns that the default solver merges, or None if this problem merges none."""
        if self.task in (Task.RECOVER, Task.EXPORT) and self.is_matrix and not self.is_grouped:
            return CollinearColumns(self._convert_matrix(), self.prior.penalty.nonnegative)
        return None

    @cached_property
    def dense(self) -> DenseOperator:
        """The matrix with scaled columns."""
        collinear = self.collinear_columns
        matrix = collinear.merged if collinear else self._convert_matrix()
        return DenseOperator(matrix, self._compute_group_factors())

    @cached_property
    def scaled(self) -> DenseOperator | ScaledOperator:
        """The matrix or operator with scaled columns."""
        if not isinstance(self.sensing, LinearOperator):
            return self.dense
        from sparsefold.operators.scaled import ScaledOperator

        factors = self.blocks.operator.factors if self.blocks else self._compute_group_factors()
        return ScaledOperator(self.sensing, factors)

    @cached_property
    def properties(self) -> MatrixProperties:
        return MatrixProperties(self.dense)

    @cached_property
    def error_weights(self) -> Array:
        return compute_error_weights(self.dense.factors).astype(np.float32)

    @cached_property
    def blocks(self) -> ConvolutionBlocks | None:
        """The partition into blocks, if A is a long one-dimensional convolution of x itself."""
        if not isinstance(self.sensing, LinearOperator) or self.wavelet or self.is_grouped:
            return None
        from sparsefold.solvers.convolution_blocks import partition_convolution

        return partition_convolution(self.sensing)

    def _convert_matrix(self) -> Array:
        return np.asarray(self.sensing, complex if self.prior.is_complex else float)

    def _compute_group_factors(self) -> Array | None:
        """The group Lasso needs one factor for each group, so that a group's norm stays a norm."""
        groups = self.prior.penalty.groups
        if not groups or self.task is not Task.LASSO:
            return None
        if isinstance(self.sensing, LinearOperator):
            from sparsefold.operators.scaled import estimate_column_norms

            norms = estimate_column_norms(self.sensing)
        else:
            norms = np.linalg.norm(self.sensing, axis=0)
        return invert_norms(np.sqrt(groups.compute_means(np.square(norms))))

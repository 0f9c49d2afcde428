"""A published method on an operator. Its layers work on the real form of a complex problem."""

from typing import Any

from torch import Tensor

from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.validation import require
from sparsefold.core import methods
from sparsefold.core.domain import SignalDomain
from sparsefold.core.implicit_matrix import ImplicitMatrix
from sparsefold.core.inputs import InputSpec, accept_leading_axes
from sparsefold.core.loop import State, UnrolledNetwork
from sparsefold.operators.base import LinearOperator, LinearOperatorAdapter
from sparsefold.operators.real_form import ComplexSignalOperator, RealSignalOperator


def returns_split_rows(operator: LinearOperator) -> bool:
    """Return whether `operator` adapts a real-to-complex A, and so returns y in real form."""
    return isinstance(operator, LinearOperatorAdapter) and operator.splits_parts


class OperatorNetwork(UnrolledNetwork):
    """Maps y (..., m) and side (..., n) to x (..., n). `options` are those of `methods.network`."""

    def __init__(
        self, method: str, operator: LinearOperator, is_real: bool, **options: Any
    ) -> None:
        (m, n), is_split = operator.shape, returns_split_rows(operator)
        has_complex_y = is_split or not is_real or operator.dtype.kind == "c"
        if has_complex_y and not is_split:
            operator = RealSignalOperator(operator) if is_real else ComplexSignalOperator(operator)
        domain = SignalDomain(complex=not is_real)
        core = methods.network(method, ImplicitMatrix(operator), domain=domain, **options)
        spec = InputSpec(m // 2 if is_split else m, n, core.input_spec.requires_side)
        super().__init__(core.layers, core.size, spec)
        self.is_real, self.has_complex_y = is_real, has_complex_y

    def create_state(self, y: Tensor, side: Tensor | None = None) -> State:
        y = convert_to_real_form(y, "y", self.has_complex_y)
        side = None if side is None else convert_to_real_form(side, "side", not self.is_real)
        return super().create_state(y, side)

    @accept_leading_axes
    def forward(self, y: Tensor, side: Tensor | None = None) -> Tensor:
        return self._convert_from_real_form(self.layers(self.create_state(y, side)).x)

    def estimate_by_layer(self, y: Tensor, side: Tensor | None = None) -> list[Tensor]:
        return list(map(self._convert_from_real_form, super().estimate_by_layer(y, side)))

    def _convert_from_real_form(self, x: Tensor) -> Tensor:
        return x if self.is_real else merge_complex(x)


def convert_to_real_form(rows: Tensor, name: str, is_complex: bool) -> Tensor:
    """Split `rows` if `is_complex`, and otherwise reject complex ones."""
    require(
        is_complex or not rows.is_complex(),
        f"{name} is complex, but this network is for real x; build it with real=False",
    )
    return split_complex(rows) if is_complex else rows

"""`LinearOperator`, its algebra, and its wrappers for matrices and other libraries' operators."""

import math
from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

import numpy as np

from sparsefold.common.namespaces import (
    get_namespace,
    get_product_dtype,
    is_complex_array,
    merge_complex,
    split_complex,
)
from sparsefold.common.validation import (
    MAX_LENGTH,
    Array,
    InputError,
    convert_to_array,
    convert_to_input_type,
    is_instance,
    is_sparse,
    require,
    require_finite,
    require_size,
)
from sparsefold.operators import external
from sparsefold.operators.conjugate_gradients import solve_conjugate_gradients

BLOCK_ENTRIES = 1_000_000  # entries of the unit vectors that `toarray` transforms at a time

# The trailing shape of an array of measurements, and the function from (N, *shape) to (N, m).
type Layouts = dict[tuple[int, ...], Callable[[Array], Array]]


class LinearOperator:
    """An (m, n) matrix A, given by its action on NumPy arrays and PyTorch tensors.

    `A @ x`, `X @ A.T`, `A @ B` and `A.H` work as for a matrix. Products with tensors are
    differentiable. A subclass defines `forward` and `adjoint`, which keep the precision of their
    input. A model file rebuilds an operator from its `arguments`.

    Parameters
    ----------
    m : int
        Number of measurements.
    signal_shape : tuple of int
        Shape of x before it is flattened in row-major order. Its product is n.
    dtype : dtype, default float
        `complex` if the matrix has complex entries.
    """

    __array_ufunc__ = None  # makes NumPy leave `array @ operator` to this class
    ndim = 2
    has_orthonormal_rows = False  # A Aᴴ = I
    arguments: dict[str, Any]

    def __init__(self, m: int, signal_shape: tuple[int, ...], dtype: Any = float) -> None:
        self.signal_shape, self.measurement_shape = signal_shape, tuple[int, ...]((m,))
        self.shape, self.dtype = (m, math.prod(signal_shape)), np.dtype(dtype)
        self._cache: dict[tuple[Any, ...], Any] = {}  # for each precision and device

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.shape[0]}×{self.shape[1]}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}

    def forward(self, x: Any) -> Any:
        """Apply A to each row.

        Parameters
        ----------
        x : array or tensor, (N, n)

        Returns
        -------
        array or tensor, (N, m)
        """
        raise NotImplementedError

    def adjoint(self, y: Any) -> Any:
        """Apply Aᴴ to each row.

        Parameters
        ----------
        y : array or tensor, (N, m)

        Returns
        -------
        array or tensor, (N, n)
        """
        raise NotImplementedError

    def solve_regularized(
        self, y: Any, z: Any, ridge: Any, *, max_iterations: int = 1000, tolerance: float = 1e-6
    ) -> Any:
        """Minimise ‖A x − y‖² + ridge·‖x − z‖² for each row: x = z + (AᴴA + ridge·I)⁻¹Aᴴ(y − A z).

        It uses the closed form if A has orthonormal rows, and otherwise conjugate gradients.

        Parameters
        ----------
        y : array or tensor, (N, m)
        z : array or tensor, (N, n)
        ridge : float, or array or tensor (N, 1)
            Positive weight of the distance from `z`.
        max_iterations : int, default 1000
            Limit on conjugate gradient iterations.
        tolerance : float, default 1e-6
            Relative residual at which they stop.

        Returns
        -------
        array or tensor, (N, n)
            With tensors, it is differentiable in `y`, `z` and `ridge`.
        """
        rhs = self.adjoint(y - self.forward(z))
        if self.has_orthonormal_rows:
            return z + rhs / (1 + ridge)
        solve = partial(
            solve_conjugate_gradients,
            lambda x: self.adjoint(self.forward(x)),
            max_iterations=max_iterations,
            tolerance=tolerance,
        )
        if isinstance(rhs, np.ndarray):
            return z + solve(rhs, ridge)
        from sparsefold.operators.autograd import RegularizedSolve

        return z + RegularizedSolve.apply(rhs, ridge + rhs.real.new_zeros(len(rhs), 1), solve)

    def compute_column_norms(self) -> Array | None:
        """Return the norms of the columns, (n,), or None if they are expensive to compute."""
        return None

    def flatten_measurements(self, y: Array, name: str = "y") -> Array:
        """Convert measurements from any layout that this operator knows to rows.

        Parameters
        ----------
        y : array
            Its last axes are (m,), `measurement_shape` or, for a mask, the zero-filled grid. Real
            and imaginary parts may be on a further axis of length 2.
        name : str, default "y"
            Name of the argument, for error messages.

        Returns
        -------
        array, (..., m)

        Raises
        ------
        InputError
            If the shape matches no layout, or the values contradict the operator.
        """
        layouts = self._list_layouts()
        for has_parts in (False, True):
            if has_parts and y.shape[-1:] == (2,) and y.dtype.kind != "c" and self._has_complex_y:
                y = y[..., 0] + 1j * y[..., 1]
            for shape, flatten in layouts.items():
                if y.shape[-len(shape) :] == shape:
                    rows = flatten(y.reshape(-1, *shape))
                    return rows.reshape(*y.shape[: -len(shape)], self.shape[0])
        raise InputError(
            f"{name} has shape {y.shape}, but for {self} its last axes must be"
            f" {' or '.join(map(str, layouts))}{self._describe_layout_remedy(y.shape)}"
        )

    def check_measurements(self, rows: Array, name: str = "y") -> None:
        """Raise InputError if `rows` (N, m) of images follow another convention than A's."""

    @property
    def _has_complex_y(self) -> bool:
        return self.dtype.kind == "c"

    def _list_layouts(self) -> Layouts:
        return dict.fromkeys([self.measurement_shape, self.shape[:1]], flatten_rows)

    def _describe_layout_remedy(self, shape: tuple[int, ...]) -> str:
        return "; signals are rows, so transpose it" if shape[:1] == self.shape[:1] else ""

    @property
    def H(self) -> LinearOperator:
        """The conjugate transpose."""
        return Adjoint(self, conjugated=False)

    @property
    def T(self) -> LinearOperator:
        """The transpose."""
        return Adjoint(self, conjugated=self.dtype.kind == "c")

    def matvec(self, x: Any) -> Any:
        """Return A x for `x` (n,) or (n, k). With `rmatvec`, this is SciPy's interface."""
        columns = _convert_to_operand(x)
        require(
            columns.ndim in (1, 2) and len(columns) == self.shape[1],
            f"{self} cannot multiply x of shape {tuple(columns.shape)}; flatten each x to a column",
        )
        rows = columns.reshape(len(columns), -1).T
        xp = get_namespace(rows)
        rows = xp.astype(rows, get_product_dtype(rows, np.dtype(float)), copy=False)
        result = self.forward(np.ascontiguousarray(rows) if xp is np else rows)
        return result[0] if columns.ndim == 1 else result.T

    def rmatvec(self, y: Any) -> Any:
        """Return Aᴴ y for `y` (m,) or (m, k)."""
        return self.H.matvec(y)

    def __matmul__(self, other: Any) -> Any:
        if is_operator(other):
            return Product(self, convert_to_operator(other))
        return self.matvec(other)

    def __rmatmul__(self, other: Any) -> Any:
        if is_operator(other):
            return Product(convert_to_operator(other), self)
        rows = _convert_to_operand(other)
        return self.T.matvec(rows) if rows.ndim == 1 else self.T.matvec(rows.T).T

    def toarray(self) -> Array:
        """Return the matrix, (m, n), by transforming the unit vectors of its shorter side."""
        m, n = self.shape
        count, apply = (m, self.adjoint) if m < n else (n, self.forward)
        step = max(BLOCK_ENTRIES // max(m, n), 1)
        starts = range(0, count, step)
        rows = np.vstack([apply(np.eye(min(step, count - i), count, i)) for i in starts])
        return rows.conj() if m < n else rows.T

    def _get_constant(self, name: str, rows: Any) -> Any:
        """Return the array attribute `name` on the device of `rows`, and in their precision."""
        key = name, rows.dtype, rows.device
        if key not in self._cache:
            xp, array = get_namespace(rows), getattr(self, name)
            dtype = get_product_dtype(xp.real(rows), array.dtype)
            dtype = dtype if array.dtype.kind in "fc" else None
            self._cache[key] = xp.asarray(array, dtype=dtype, device=rows.device)
        return self._cache[key]


class NumpyOperator(LinearOperator):
    """An operator whose products are written for NumPy. Tensors pass through host memory."""

    def _multiply(self, x: Array) -> Array:
        raise NotImplementedError

    def _multiply_adjoint(self, y: Array) -> Array:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        return _apply_on_host(x, self._multiply, self._multiply_adjoint)

    def adjoint(self, y: Any) -> Any:
        return _apply_on_host(y, self._multiply_adjoint, self._multiply)


class Adjoint(LinearOperator):
    """Aᴴ or, if `conjugated`, Aᵀ."""

    def __init__(self, inner: LinearOperator, conjugated: bool) -> None:
        super().__init__(inner.shape[1], inner.shape[:1], inner.dtype)
        self.inner, self.conjugated = inner, conjugated
        self.has_orthonormal_rows = inner.has_orthonormal_rows and inner.shape[0] == inner.shape[1]
        self.arguments = {"inner": inner, "conjugated": conjugated}

    def forward(self, x: Any) -> Any:
        return self.inner.adjoint(x.conj()).conj() if self.conjugated else self.inner.adjoint(x)

    def adjoint(self, y: Any) -> Any:
        return self.inner.forward(y.conj()).conj() if self.conjugated else self.inner.forward(y)


class Product(LinearOperator):
    """`left` @ `right`."""

    def __init__(self, left: LinearOperator, right: LinearOperator) -> None:
        require(
            left.shape[1] == right.shape[0],
            f"{left} cannot multiply {right}: it needs {left.shape[1]} rows on its right",
        )
        super().__init__(left.shape[0], right.signal_shape, np.result_type(left.dtype, right.dtype))
        self.left, self.right, self.measurement_shape = left, right, left.measurement_shape
        self.has_orthonormal_rows = left.has_orthonormal_rows and right.has_orthonormal_rows
        self.arguments = {"left": left, "right": right}

    def __repr__(self) -> str:
        return f"{self.left} @ {self.right}"

    def forward(self, x: Any) -> Any:
        return self.left.forward(self.right.forward(x))

    def adjoint(self, y: Any) -> Any:
        return self.right.adjoint(self.left.adjoint(y))

    def _list_layouts(self) -> Layouts:
        return self.left._list_layouts()

    def check_measurements(self, rows: Array, name: str = "y") -> None:
        self.left.check_measurements(rows, name)


class BlockDiagonal(LinearOperator):
    """A, applied to each of `count` concatenated signals."""

    def __init__(self, inner: LinearOperator, count: int) -> None:
        super().__init__(count * inner.shape[0], (count, *inner.signal_shape), inner.dtype)
        self.inner, self.has_orthonormal_rows = inner, inner.has_orthonormal_rows

    def forward(self, x: Any) -> Any:
        return self.inner.forward(x.reshape(-1, self.inner.shape[1])).reshape(len(x), -1)

    def adjoint(self, y: Any) -> Any:
        return self.inner.adjoint(y.reshape(-1, self.inner.shape[0])).reshape(len(y), -1)

    def compute_column_norms(self) -> Array | None:
        norms = self.inner.compute_column_norms()
        return None if norms is None else np.tile(norms, self.signal_shape[0])


class Matrix(NumpyOperator):
    """An array, or a SciPy sparse matrix, which stays sparse."""

    def __init__(self, matrix: Any, name: str = "A") -> None:
        if not is_sparse(matrix):
            matrix = convert_to_array(matrix, name)
        is_matrix = matrix.ndim == 2 and min(matrix.shape) > 0
        require(is_matrix, f"{name} has shape {matrix.shape}; it must be (m, n)")
        require_size(max(matrix.shape), MAX_LENGTH, name, "rows or columns")
        require_finite(matrix, name)
        super().__init__(matrix.shape[0], matrix.shape[1:], np.result_type(matrix.dtype, float))
        self.matrix = (matrix.tocsr() if is_sparse(matrix) else matrix).astype(self.dtype)
        self.arguments = {"matrix": self.matrix}

    def _multiply(self, x: Array, is_adjoint: bool = False) -> Array:
        key = get_product_dtype(x, self.dtype), is_adjoint
        if key not in self._cache:  # SciPy takes longer to transpose than to multiply
            matrix = self.matrix.astype(key[0], copy=False)
            matrix = matrix.T.conj() if is_adjoint else matrix
            self._cache[key] = matrix.tocsr() if is_sparse(matrix) else matrix
        return np.ascontiguousarray((self._cache[key] @ x.T).T)

    def _multiply_adjoint(self, y: Array) -> Array:
        return self._multiply(y, is_adjoint=True)

    def compute_column_norms(self) -> Array:
        magnitudes = abs(self.matrix)
        squares = magnitudes.multiply(magnitudes) if is_sparse(magnitudes) else magnitudes**2
        return np.sqrt(np.asarray(squares.sum(0)).ravel())

    def toarray(self) -> Array:
        return self.matrix.toarray() if is_sparse(self.matrix) else self.matrix


class LinearOperatorAdapter(NumpyOperator):
    """An operator of SciPy, PyLops or SigPy. It receives one vector at a time, in double precision.

    One that maps real x to complex y is linear over the reals only. It becomes a real operator
    whose rows give the real parts of y and then the imaginary parts.
    """

    _lock = RLock()  # such an operator may keep a workspace, so only one thread calls it

    def __init__(self, inner: Any, name: str = "A") -> None:
        self.inner, interface = inner, external.get_interface(inner)
        dtype, y_dtype = external.infer_dtypes(inner, name)
        self.splits_parts = dtype != y_dtype
        m = math.prod(interface.measurement_shape)
        super().__init__((1 + self.splits_parts) * m, interface.signal_shape, dtype)
        self.measurement_shape = interface.measurement_shape
        external.require_adjoint(self.forward, self.adjoint, self.shape, dtype, f"{name}, {self},")

    def __repr__(self) -> str:
        library, name = type(self.inner).__module__.partition(".")[0], type(self.inner).__name__
        return f"<{library} {name.lstrip('_')} {self.shape[0]}×{self.shape[1]}>"

    @property
    def _has_complex_y(self) -> bool:
        return self.splits_parts or self.dtype.kind == "c"

    def _list_layouts(self) -> Layouts:
        if not self.splits_parts:
            return super()._list_layouts()
        shapes = self.measurement_shape, (self.shape[0] // 2,)
        return dict.fromkeys(shapes, lambda y: split_complex(flatten_rows(y)))

    def _apply(self, function: Callable[[Array], Array], rows: Array, length: int) -> Array:
        if np.iscomplexobj(rows) and self.dtype.kind == "f":
            return multiply_real_matrix(partial(self._apply, function, length=length), rows)
        result = np.empty((len(rows), length), get_product_dtype(rows, self.dtype))
        with self._lock:
            for row, output in zip(rows, result, strict=True):
                values = function(row.astype(self.dtype))
                output[:] = values if self.dtype.kind == "c" else values.real
        return result

    def _multiply(self, x: Array) -> Array:
        multiply = external.get_interface(self.inner).multiply
        if self.splits_parts:
            return self._apply(lambda row: split_complex(multiply(row)), x, self.shape[0])
        return self._apply(multiply, x, self.shape[0])

    def _multiply_adjoint(self, y: Array) -> Array:
        multiply = external.get_interface(self.inner).multiply_adjoint
        if self.splits_parts:
            return self._apply(lambda row: multiply(merge_complex(row)), y, self.shape[1])
        return self._apply(multiply, y, self.shape[1])


def is_operator(value: Any) -> bool:
    return is_sparse(value) or external.is_external_operator(value)


def convert_to_operator(value: Any, name: str = "A") -> LinearOperator:
    """Wrap a matrix or another library's operator. Return a `LinearOperator` unchanged."""
    if isinstance(value, LinearOperator):
        return value
    wrapper = LinearOperatorAdapter if external.is_external_operator(value) else Matrix
    return wrapper(value, name)


def convert_to_shape(shape: Any, name: str) -> tuple[int, ...]:
    """Return a length, or the shape of an image, as a tuple."""
    lengths = np.atleast_1d(convert_to_array(shape, name))
    require(
        lengths.dtype.kind in "iu" and lengths.ndim == 1 and len(lengths) and lengths.min() > 0,
        f"{name} must be a length or a shape of positive integers, got {shape}",
    )
    require_size(math.prod(lengths.tolist()), MAX_LENGTH, name, "entries")
    return tuple(lengths.tolist())


def flatten_rows(values: Any) -> Any:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def multiply_real_matrix(function: Callable[[Any], Any], rows: Any) -> Any:
    """Apply `function`, a linear map of real rows, to real or complex `rows`."""
    if is_complex_array(rows):
        return function(rows.real) + 1j * function(rows.imag)
    return function(rows)


def _convert_to_operand(value: Any) -> Any:
    return value if is_instance(value, "torch", "Tensor") else convert_to_array(value, "x")


def _apply_on_host(
    rows: Any, forward: Callable[[Array], Array], adjoint: Callable[[Array], Array]
) -> Any:
    if isinstance(rows, np.ndarray):
        return forward(rows)
    from sparsefold.operators.autograd import LinearMap

    def apply(function: Callable[[Array], Array], tensor: Any) -> Any:
        return convert_to_input_type(function(convert_to_array(tensor, "x")), tensor)

    return LinearMap.apply(rows, partial(apply, forward), partial(apply, adjoint))

"""Convert and validate arguments, and define the size limits and the input error."""

import sys
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_MATRIX_ENTRIES = 100_000_000  # entries of a dense matrix
MAX_LENGTH = 100_000_000  # entries of one signal, with a matrix-free operator
MAX_PIXELS = 170_000_000  # pixels of an image that is held in memory
MAX_STREAMED_PIXELS = 4_000_000_000  # pixels of an image that is processed in windows
MAX_FILE_BYTES = 8 * 2**30  # bytes of an input file
MAX_LAYERS = 1000  # layers of an unrolled network


class InputError(ValueError):
    """An argument or input file is invalid. The one-line message gives the cause and remedy."""


class IdentifiabilityWarning(UserWarning):
    """Different signals give the same measurements, so no solver can distinguish them."""


def require(condition: object, message: str) -> None:
    """Raise InputError with `message` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def require_choice(value: object, choices: Collection[object], name: str) -> None:
    choice_names = ", ".join(map(str, choices))
    require(value in choices, f"unknown {name} {value!r}; choose from {choice_names}")


def require_size(count: int, limit: int, name: str, unit: str) -> None:
    require(
        count <= limit,
        f"{name} has {count:,} {unit}; the limit is {limit:,}, so reduce or split it",
    )


def unwrap_scalar_arguments[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Convert 0-d arguments to Python scalars, and a random generator to a seed drawn from it."""

    def unwrap_scalar(value: Any) -> Any:
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return int.from_bytes(value.bytes(3))
        is_tensor = is_instance(value, "torch", "Tensor")
        is_array = is_tensor or isinstance(value, np.generic | np.ndarray)
        return value.item() if is_array and not value.ndim else value

    @wraps(function)
    def call_unwrapped(*arguments: Any, **options: Any) -> Returned:
        return function(
            *map(unwrap_scalar, arguments), **{k: unwrap_scalar(v) for k, v in options.items()}
        )

    return call_unwrapped


def is_instance(value: object, module: str, name: str) -> bool:
    """Test `isinstance(value, module.name)` without importing `module`."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_complex(value: Any) -> bool:
    """Return whether `value`, an array, an operator or None, has a complex dtype."""
    return value is not None and value.dtype.kind == "c"


def is_sparse(value: object) -> bool:
    return any(is_instance(value, "scipy.sparse", name) for name in ("sparray", "spmatrix"))


def convert_to_array(value: Any, name: str) -> Array:
    """Convert a list, array, tensor, sparse matrix or operator to a dense numeric NumPy array."""
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = (value.float() if value.dtype.itemsize == 2 else value).numpy(force=True)
    elif hasattr(value, "toarray"):
        require_size(int(np.prod(value.shape)), MAX_MATRIX_ENTRIES, name, "entries")
        value = value.toarray()
    # Accessing `np.ma` imports it, which takes 5 ms.
    is_masked = is_instance(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value)
    require(not is_masked, f"{name} has masked entries; fill them in first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths; make them equally long") from error
    if array.dtype.kind not in "biufc":  # formatting a dtype is too slow to do on every call
        raise InputError(f"{name} must hold numbers, not {array.dtype}; convert it to float")
    return array


def require_finite(array: Any, name: str, first_row: int = 0) -> None:
    """Raise InputError at the first NaN or infinity of an array or sparse matrix.

    `first_row` is added to the reported row index, for arrays that are checked in chunks.
    """
    coo_matrix = array.tocoo() if is_sparse(array) else None
    values = array if coo_matrix is None else coo_matrix.data
    finite = np.isfinite(values)
    if not finite.all():
        position = np.unravel_index(finite.argmin(), values.shape)
        index = position if coo_matrix is None else [axis[position] for axis in coo_matrix.coords]
        row, column = [0] * (2 - len(index)) + [int(i) for i in index[:2]]
        raise InputError(
            f"{name} holds {values[position]} at row {row + first_row}, column {column}"
            " (counting from 0); replace it with a finite value"
        )


def convert_to_input_type(array: Array, original: object) -> Any:
    """Return `array` as a tensor on the device of `original` if that is a tensor, else as is."""
    if is_instance(original, "torch", "Tensor"):
        return sys.modules["torch"].as_tensor(array, device=getattr(original, "device", None))
    return array


def get_result_dtype(*arrays: Any) -> np.dtype[Any]:
    """Return the result dtype: single precision if the first array is, and complex if any is."""
    is_single_precision = arrays[0].dtype.type in (np.float16, np.float32, np.complex64)
    if any(np.iscomplexobj(array) for array in arrays):
        return np.dtype(np.complex64 if is_single_precision else np.complex128)
    return np.dtype(np.float32 if is_single_precision else np.float64)

"""Operators in a model file: JSON for how each was built, and tensors for its arrays."""

from importlib import import_module
from typing import Any

import numpy as np

from sparsefold.common.validation import Array, is_sparse, require

# A file can name only these classes. Each maps to its module in sparsefold.operators.
OPERATOR_MODULES = {
    "Adjoint": "base",
    "Matrix": "base",
    "Product": "base",
    "Convolution": "convolution",
    "Dct": "transforms",
    "Fourier": "transforms",
    "Hadamard": "transforms",
    "Mask": "transforms",
    "Nufft": "nufft",
    "Radon": "radon",
    "Sense": "sense",
    "Wavelet": "wavelet",
}


def stack_parts(array: Array) -> Array:
    """Return (1, …) for a real array, and (2, …) for the parts of a complex one."""
    return np.stack([array.real, array.imag] if np.iscomplexobj(array) else [array])


def merge_parts(stack: Array) -> Array:
    return stack[0] + 1j * stack[1] if len(stack) == 2 else stack[0]


def serialize_operator(value: Any, tensors: dict[str, Array]) -> Any:
    """Return JSON for an operator or one of its arguments, and add its arrays to `tensors`."""
    if isinstance(value, np.ndarray):
        tensors[name := f"operators/{len(tensors)}"] = stack_parts(value)
        return {"tensor": name}
    if is_sparse(value):
        parts = [
            serialize_operator(part, tensors) for part in (value.data, value.indices, value.indptr)
        ]
        return {"csr": parts, "shape": list(map(int, value.shape))}
    if not hasattr(value, "matvec"):
        return value
    kind = type(value).__name__
    require(
        type(value).__module__ == f"sparsefold.operators.{OPERATOR_MODULES.get(kind)}",
        f"cannot save {value}, which is code and not data; build it from sparsefold.operators"
        " or as a sparse matrix",
    )
    return {
        "operator": kind,
        "arguments": {k: serialize_operator(v, tensors) for k, v in value.arguments.items()},
    }


def deserialize_operator(description: Any, tensors: dict[str, Array]) -> Any:
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return merge_parts(tensors[description["tensor"]])
    if "csr" in description:
        from scipy.sparse import csr_array

        parts = tuple(deserialize_operator(part, tensors) for part in description["csr"])
        matrix = csr_array(parts, tuple(description["shape"]))
        matrix.check_format()  # SciPy's products trust the indices
        return matrix
    kind, arguments = description["operator"], description["arguments"]
    build = getattr(import_module(f"sparsefold.operators.{OPERATOR_MODULES[kind]}"), kind)
    return build(
        **{name: deserialize_operator(value, tensors) for name, value in arguments.items()}
    )

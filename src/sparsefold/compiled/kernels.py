"""`Kernel`: a Python function that runs as cached machine code.

Importing Numba and opening its cache takes 0.7 s in every process. Numba therefore runs only to
compile, and later processes load the cached object code with llvmlite in 0.05 s. Without Numba's
runtime a kernel cannot allocate or raise, so its caller supplies all memory.
"""

import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from sparsefold.compiled.cache import compute_entry_name, read_entry, write_entry
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.target import LoadedKernel, load_object_code


class PackedArguments(NamedTuple):
    values: tuple[Any, ...]
    signature: str  # the type of each array and number
    words: bytes  # the address and shape of each array, and the value of each number


def pack_arguments(*arguments: Any) -> PackedArguments:
    words: list[int | float] = []
    signature, layout = map("".join, zip(*_flatten_arguments(arguments, words), strict=True))
    return PackedArguments(arguments, signature, struct.pack(layout, *words))


class Kernel:
    """A function that runs as machine code without the GIL, and returns nothing.

    Its arguments are C-contiguous arrays, numbers, and named tuples of these.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = mark_jitable(function)
        self._load_lock = Lock()
        self._loaded: dict[str, LoadedKernel] = {}  # by signature

    def __call__(self, *arguments: Any) -> None:
        self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """Pack `arguments` once for repeated calls. The result keeps the arrays alive."""
        return self.bind_packed(pack_arguments(*arguments))

    def bind_packed(self, packed: PackedArguments) -> Callable[[], None]:
        """Like `bind`, for arguments that several kernels share."""
        arguments, signature, words = packed
        if signature not in self._loaded:
            with self._load_lock:
                if signature not in self._loaded:
                    self._loaded[signature] = self._load(signature, arguments)
        call = partial(self._loaded[signature].entry_point, words)
        vars(call)["arguments"] = arguments
        return call

    def _load(self, signature: str, arguments: tuple[Any, ...]) -> LoadedKernel:
        """Load the cached code, or compile it. Code is cached only after it has loaded."""
        name = f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"
        entry_name = compute_entry_name(name, Path(self.function.__code__.co_filename), signature)
        if object_code := read_entry(entry_name):
            return load_object_code(object_code)
        from sparsefold.compiled.launcher import run_compiler

        with suppress(AttributeError, OSError, ValueError):  # sys.stderr is None, broken or closed
            sys.stderr.write(f"sparsefold: compiling {name}, once on this machine\n")
        object_code = run_compiler(self.function, arguments)
        loaded = load_object_code(object_code)
        write_entry(entry_name, object_code)
        return loaded


def _flatten_arguments(values: tuple[Any, ...], words: list[int | float]) -> list[tuple[str, str]]:
    """Append each value to `words` as 8-byte words. Return its type name and `struct` format."""
    types = []
    for value in values:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            words += value.ctypes.data, *value.shape
            types.append((f"{value.dtype.char}{value.ndim}", "Q" * (1 + value.ndim)))
        elif isinstance(value, tuple):
            types += _flatten_arguments(value, words)
        else:
            words.append(value)
            types.append(("x", "d") if isinstance(value, float) else ("n", "q"))
    return types

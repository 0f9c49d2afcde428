"""The processor that kernels are compiled for, and the loader of their object code."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

ENTRY_SYMBOL = "sparsefold_kernel"


class Target(NamedTuple):
    """An LLVM target."""

    triple: str
    cpu_name: str
    cpu_features: str


class LoadedKernel(NamedTuple):
    """An entry point, and the execution engine that owns its memory."""

    entry_point: Callable[[bytes], None]
    engine: Any


@cache
def detect_target() -> Target:
    """Return this machine's target. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override its CPU."""
    from llvmlite import binding

    cpu_name = os.environ.get("NUMBA_CPU_NAME")
    cpu_features = "" if cpu_name else binding.get_host_cpu_features().flatten()
    return Target(
        binding.get_process_triple(),
        cpu_name or binding.get_host_cpu_name(),
        os.environ.get("NUMBA_CPU_FEATURES", cpu_features),
    )


def create_target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu_name, cpu_features = detect_target()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu_name, cpu_features, opt=3, codemodel="jitdefault", jit=True
    )


def load_object_code(object_code: bytes) -> LoadedKernel:
    """Link `object_code` into this process. LLVM crashes on bytes that are not an object file."""
    from llvmlite import binding

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), create_target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    if not (address := engine.get_function_address(ENTRY_SYMBOL)):
        raise RuntimeError(f"object_code does not define the symbol {ENTRY_SYMBOL}")
    return LoadedKernel(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address), engine)

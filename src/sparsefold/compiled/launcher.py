"""Run the compiler in a child interpreter or, if no child produces code, in this process.

A child keeps Numba's settings and memory out of the caller. It exchanges files with its parent,
because any library may write to the standard streams.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sparsefold.common.parallel import raise_if_cancelled, register_cancel_callback

TARGET_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")  # the cache key covers only these


def run_compiler(function: Callable[..., None], arguments: tuple[Any, ...]) -> bytes:
    """Return the object code of `function` for the types of `arguments`."""
    # In an embedded or frozen interpreter sys.executable is the host program, which must not start.
    if Path(sys.executable or "").name.lower().startswith("python"):
        with suppress(OSError, subprocess.CalledProcessError):
            return _compile_in_child(function, arguments)
    from sparsefold.compiled.compiler import compile_kernel

    return compile_kernel(function, arguments)


def _compile_in_child(function: Callable[..., None], arguments: tuple[Any, ...]) -> bytes:
    with TemporaryDirectory(prefix="sparsefold-") as directory:
        job_path, output_path = Path(directory, "job.pickle"), Path(directory, "kernel.o")
        job = function.__module__, function.__name__, _strip_data(arguments)
        job_path.write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-m", "sparsefold.compiled.compiler"]
        command += str(job_path), str(output_path)
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen(command, env=_build_child_environment(), **streams) as child:
            try:
                with register_cancel_callback(child.kill):
                    child.wait()
            finally:
                child.kill()
        raise_if_cancelled()
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        return output_path.read_bytes()


def _build_child_environment() -> dict[str, str]:
    """Drop Numba's debugging variables, whose slower code would stay in the cache."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("NUMBA_") or name in TARGET_VARIABLES
    }
    # The import system ignores entries of sys.path that are not strings.
    search_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
    # Numba would optimise each function again in every caller. `compile_kernel` does it once.
    return environment | {"NUMBA_OPT": "0", "PYTHONPATH": search_path}


def _strip_data(value: Any) -> Any:
    """Replace each array in `value` by an empty one of the same dtype and rank."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_strip_data, value))
    return np.empty([0] * value.ndim, value.dtype) if isinstance(value, np.ndarray) else value

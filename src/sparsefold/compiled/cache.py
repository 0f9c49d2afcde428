"""The on-disk cache of object code. An entry is a SHA-256 checksum followed by the code."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from sparsefold.compiled.target import detect_target
from sparsefold.files.atomic import write_atomically

PACKAGE_DIRECTORY = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("compiled", "priors", "solvers")  # hold what kernels call from other files
CHECKSUM_BYTES = hashlib.sha256().digest_size


def compute_entry_name(kernel_name: str, source_path: Path, signature: str) -> str:
    """Return the file name of a kernel's entry, which changes with every input of the compiler."""
    digest = hashlib.sha256(f"{signature} {describe_build()}".encode() + source_path.read_bytes())
    return f"{kernel_name}-{digest.hexdigest()[:24]}.o"


def read_entry(entry_name: str) -> bytes | None:
    """Return the cached object code, or None if the entry is missing or fails its checksum."""
    for directory in _list_cache_directories():
        with suppress(OSError):
            contents = (directory / entry_name).read_bytes()
            checksum, object_code = contents[:CHECKSUM_BYTES], contents[CHECKSUM_BYTES:]
            if checksum == _compute_checksum(entry_name, object_code):
                return object_code
    return None


def write_entry(entry_name: str, object_code: bytes) -> None:
    """Store `object_code` in the first writable cache directory, if there is one."""
    for directory in _list_cache_directories():
        with suppress(OSError):
            with write_atomically(directory / entry_name) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(entry_name, object_code) + object_code)
            return


@cache
def describe_build() -> str:
    """Identify the kernel sources, the versions of Numba and llvmlite, and the target."""
    import llvmlite

    # Numba's version module stands for its version: importing Numba would take 0.7 s, and
    # importlib.metadata 30 ms.
    numba_spec = find_spec("numba")
    assert numba_spec
    assert numba_spec.origin
    digest = hashlib.sha256(Path(numba_spec.origin).with_name("_version.py").read_bytes())
    for directory in SOURCE_DIRECTORIES:
        for path in sorted((PACKAGE_DIRECTORY / directory).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {llvmlite.__version__} {detect_target()}"


def _compute_checksum(entry_name: str, object_code: bytes) -> bytes:
    """The checksum covers `entry_name`, so the contents of another entry are rejected too."""
    return hashlib.sha256(entry_name.encode() + object_code).digest()


def _list_cache_directories() -> list[Path]:
    from platformdirs import user_cache_path

    if override := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(override, "sparsefold")]
    return [user_cache_path("sparsefold"), PACKAGE_DIRECTORY / "__pycache__"]

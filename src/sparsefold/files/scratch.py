"""Hidden temporary directories. One that a killed process left is removed by the next process."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PREFIX = ".sparsefold-"
LOCK_NAME = "owner"  # a file that stays locked while the directory's process runs

if sys.platform == "win32":
    import msvcrt

    # A moved file keeps its access control list, so a private directory would hide the outputs.
    DIRECTORY_MODE = 0o777

    def _lock_file(file: IO[bytes]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    DIRECTORY_MODE = 0o700

    def _lock_file(file: IO[bytes]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a new directory in `parent`, and remove it afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_directories(parent)
    directory = parent / f"{PREFIX}{os.urandom(8).hex()}"
    try:
        directory.mkdir(DIRECTORY_MODE)
        with (directory / LOCK_NAME).open("wb", buffering=0) as lock_file:
            # Only a non-empty lock file marks a directory as removable. It stays empty until
            # the lock is held, and on a file system without locks.
            with suppress(OSError):
                _lock_file(lock_file)
                lock_file.write(b"locked")
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_abandoned_directories(parent: Path) -> None:
    for path in parent.glob(f"{PREFIX}*/{LOCK_NAME}"):
        with suppress(OSError):
            if path.stat().st_size:
                with path.open("rb+") as lock_file:
                    _lock_file(lock_file)
                shutil.rmtree(path.parent)

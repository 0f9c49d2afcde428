"""Determine the thread count, and apply it to BLAS libraries."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from threading import Lock

from threadpoolctl import LibController, ThreadpoolController

CGROUP_ROOT = Path("/sys/fs/cgroup")  # mount point of Linux control groups
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")  # lists this process's control groups


_thread_count_override: ContextVar[int | None] = ContextVar("thread_count", default=None)


@contextmanager
def limit_thread_count(count: int | None) -> Iterator[None]:
    """Override `get_thread_count` with `count` in the calling context, unless it is None."""
    with _thread_count_override.set(count):
        yield


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if set, else the process's CPU count limited by its CPU quota."""
    if limit := _thread_count_override.get():
        return limit
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    return int(min(os.process_cpu_count() or 1, _read_cpu_quota()))


@cache
def _read_cpu_quota() -> float:
    """Return the lowest CPU quota of this process's control group and its ancestors, in cores."""
    directories = {CGROUP_ROOT, CGROUP_ROOT / "cpu"}
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root = CGROUP_ROOT / "cpu" if controllers else CGROUP_ROOT
                group_path = Path(group.lstrip("/"))
                directories |= {root / path for path in (group_path, *group_path.parents)}
    limits = [math.inf]
    for directory in directories:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, v1
            with suppress(OSError, ValueError):  # no limit is written "max", or -1
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                limits.append(math.ceil(quota / period) if quota > 0 else math.inf)
    return min(limits)


class _BlasLimit:
    """Applies the lowest requested limit, because the BLAS thread count is process-wide."""

    def __init__(self) -> None:
        self.lock, self.requested_counts = Lock(), list[int]()
        self.original_counts: dict[LibController, int] = {}

    def apply(self) -> None:
        for library in _find_blas_libraries("scipy.linalg" in sys.modules):
            original_count = self.original_counts.setdefault(library, library.num_threads)
            library.set_num_threads(min([original_count, *self.requested_counts]))
        if not self.requested_counts:
            self.original_counts.clear()


_blas_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_blas_limit.lock.acquire,
        after_in_parent=_blas_limit.lock.release,
        after_in_child=_blas_limit.lock.release,
    )


@contextmanager
def limit_blas_threads(count: int | None = None) -> Iterator[None]:
    """Limit BLAS to `count` threads during the block; by default to `get_thread_count()`."""
    count = count or get_thread_count()
    with _blas_limit.lock:
        _blas_limit.requested_counts.append(count)
        _blas_limit.apply()
    try:
        yield
    finally:
        with _blas_limit.lock:
            _blas_limit.requested_counts.remove(count)
            _blas_limit.apply()


_controllers_by_path: dict[str, LibController] = {}


@cache
def _find_blas_libraries(scipy_loaded: bool) -> list[LibController]:
    """Return the loaded BLAS libraries. `scipy_loaded` is the cache key: SciPy loads another."""
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_controllers_by_path.setdefault(library.filepath, library) for library in libraries]

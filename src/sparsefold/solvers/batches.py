"""The batch runner: it distributes signals over threads, and forwards Ctrl-C to the kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock

import numpy as np

from sparsefold.common.parallel import (
    partition_rows,
    raise_if_cancelled,
    register_cancel_callback,
    run_in_threads,
)
from sparsefold.common.validation import Array

BATCH_ENTRIES = 250_000  # entries of x in one thread's batch
CACHE_CHUNK_ENTRIES = 128_000  # entries of x in a chunk whose arrays stay in the CPU cache
MIN_BATCH_ROWS = 64  # matrix products need this many rows to run at full speed
MAX_INLINE_WORK = 200_000  # signals × entries of A, up to which one thread is faster than two
SCENE_BATCH_SIZE = 16  # scenes in one thread's batch; a scene is slow, so this balances the load


def run_in_batches(
    solve_rows: Callable[[slice], object],
    count: int,
    shape: tuple[int, ...],
    progress: bool | None = False,
    batch_size: int | None = None,
) -> None:
    """Call `solve_rows` on slices of `count` signals, of at most `batch_size` each."""
    m, n = shape
    max_rows = batch_size or max(BATCH_ENTRIES // n, MIN_BATCH_ROWS)
    slices = partition_rows(count, min(max(MAX_INLINE_WORK // (m * n), 1), max_rows), max_rows)
    # Python handles Ctrl-C only between calls, so long calls run on another thread.
    run_in_threads(solve_rows, slices, "Solving", progress, count * m * n <= MAX_INLINE_WORK)


def create_optional_lock(is_gil_bound: bool) -> AbstractContextManager[object]:
    """Return a lock for GIL-bound work, which is slower on two contending threads than on one."""
    return Lock() if is_gil_bound else nullcontext()


@contextmanager
def open_stop_flag() -> Iterator[Array]:
    """Yield a one-element array for a long kernel to poll. Cancellation sets it to 1."""
    flag = np.zeros(1, np.int64)
    with register_cancel_callback(lambda: flag.fill(1)):
        yield flag
    raise_if_cancelled()

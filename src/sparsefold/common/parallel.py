"""Distribute work over a thread pool, in chunks of bounded size."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from sparsefold.common.progress import open_progress_bar
from sparsefold.common.threads import get_thread_count, limit_blas_threads


def split_range(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into slices of nearly equal length, at most `max_size`."""
    slice_count = math.ceil(count / max_size)
    return [
        slice(count * i // slice_count, count * (i + 1) // slice_count) for i in range(slice_count)
    ]


def partition_rows(count: int, min_size: int, max_size: int) -> list[slice]:
    """Split `count` rows into slices of at most `max_size`, equally many for each thread.

    Fewer slices are returned if that would limit their length to less than `min_size`.
    """
    slices_per_thread = math.ceil(count / (max_size * get_thread_count())) or 1
    return split_range(
        count, max(math.ceil(count / (slices_per_thread * get_thread_count())), min_size)
    )


class _CancellationScope:
    """Propagates cancellation to worker threads, which do not receive KeyboardInterrupt."""

    def __init__(self) -> None:
        self.cancelled = False
        self.callbacks: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        self.cancelled = True
        for callback in self.callbacks.copy():
            callback()


_current_scope: ContextVar[_CancellationScope] = ContextVar("cancellation_scope")


def raise_if_cancelled() -> None:
    """Raise CancelledError if the enclosing `run_in_threads` call was cancelled."""
    if (scope := _current_scope.get(None)) and scope.cancelled:
        from concurrent.futures import CancelledError

        raise CancelledError


@contextmanager
def register_cancel_callback(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` from another thread if `run_in_threads` is cancelled during the block."""
    scope = _current_scope.get(_CancellationScope())
    scope.callbacks.add(callback)
    try:
        raise_if_cancelled()
        yield
    finally:
        scope.callbacks.discard(callback)


def run_in_threads[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    title: str = "",
    progress: bool | None = False,
    inline: bool = True,
) -> list[Output]:
    """Map `function` over `items` in a thread pool, and re-raise the first exception.

    `title` and `progress` configure the progress bar. With `inline`, a single item runs on the
    calling thread.
    """
    if len(items) == 1 and inline:
        with limit_blas_threads():
            return [function(items[0])]
    from concurrent.futures import ThreadPoolExecutor  # its 8 ms would slow a small `solve`

    scope, outputs = _CancellationScope(), []
    pool = ThreadPoolExecutor(get_thread_count(), initializer=_current_scope.set, initargs=(scope,))
    with (
        register_cancel_callback(scope.cancel),  # calls may be nested
        limit_blas_threads(1 if len(items) > 1 else None),
        open_progress_bar(title, progress) as update,
    ):
        try:
            for output in pool.map(function, items):
                outputs.append(output)
                update(len(outputs) / len(items), "")
            return outputs
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            scope.cancel()
            pool.shutdown()

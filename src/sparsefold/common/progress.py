"""Progress bars, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ProgressCallback = Callable[[float, str], None]


@contextmanager
def open_progress_bar(title: str, show: bool | None) -> Iterator[ProgressCallback]:
    """Yield `update(fraction, note)`. With `show=None`, draw only if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty() if show is None else show):
        yield lambda fraction, note: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1, note="")
        yield lambda fraction, note: bar.update(task, completed=fraction, note=note)

"""Plot a few solved signals with their estimated errors."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sparsefold.common.validation import Array, require
from sparsefold.files.atomic import PathLike, write_atomically
from sparsefold.signals.result import Result

SUFFIXES = (".png", ".svg", ".pdf")
FIRST_COUNT = 3  # signals from the start of the batch
WORST_COUNT = 3  # further signals, with the largest errors


class PlottedSignal(NamedTuple):
    row: int
    x: Array
    error: float
    status: str


class SignalPlot:
    """Collects the first and the worst signals, each of `signal_shape`, from a stream of blocks."""

    def __init__(self, path: PathLike, signal_shape: tuple[int, ...]) -> None:
        suffix = Path(path).suffix.lower()
        require(
            suffix in SUFFIXES,
            f"{path} has the suffix {suffix!r}; use one of {', '.join(SUFFIXES)}",
        )
        self.path, self.signal_shape, self.signals = path, signal_shape, list[PlottedSignal]()

    def add_results(self, result: Result, first_row: int) -> None:
        rows = np.flatnonzero(~np.isnan(result.error))
        worst_rows = rows[np.argsort(result.error[rows])[-WORST_COUNT - FIRST_COUNT :]]
        self.signals += [
            PlottedSignal(first_row + i, result.x[i].copy(), result.error[i], result.status[i])
            for i in np.union1d(rows[:FIRST_COUNT], worst_rows).tolist()
        ]
        others = sorted(self.signals[FIRST_COUNT:], key=lambda signal: signal.error)
        self.signals[FIRST_COUNT:] = others[-WORST_COUNT:]

    def save(self) -> None:
        count, is_image = max(len(self.signals), 1), len(self.signal_shape) == 2
        column_count = min(count, 3) if is_image else 1
        row_count = math.ceil(count / column_count)
        size = (4 * column_count, 4 * row_count) if is_image else (9, 1.7 * row_count + 0.3)
        figure = Figure(size, layout="constrained")
        for index, (row, x, error, status) in enumerate(self.signals, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            axes.set_title(f"row {row}: {status}, estimated error {error:.1%}", loc="left", size=10)
            if x.ndim == 2 or np.iscomplexobj(x):
                axes.set_ylabel("magnitude")
                x = np.sqrt(np.mean(np.square(np.abs(np.atleast_2d(x))), 0))
            if is_image:
                axes.imshow(x.reshape(self.signal_shape), cmap="gray")
                continue
            color, margin = "C0" if status == "ok" else "C3", error * np.sqrt(np.mean(np.square(x)))
            style = {"color": color, "alpha": 0.25, "lw": 0, "rasterized": True}
            axes.fill_between(range(len(x)), x - margin, x + margin, **style)  # type: ignore[arg-type]
            axes.plot(x, color, lw=0.8)
            axes.margins(x=0)
        with write_atomically(self.path) as temporary_path:
            figure.savefig(temporary_path, dpi=100)

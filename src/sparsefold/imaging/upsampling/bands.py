"""Windowed access to the bands of an image, in arrays or in files."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.tiling import Window
from sparsefold.common.validation import Array


@dataclass(frozen=True)
class BandStack:
    """`parts` slice like (h, w, bands): plain, masked, memory-mapped or Dask arrays, or files.

    They may hold only the window of the image that starts at row `top` and column `left`.
    """

    parts: tuple[Any, ...]
    nodata: float | None = None
    top: int = 0
    left: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        height, width, _ = self.parts[0].shape
        return height, width, sum(part.shape[2] for part in self.parts)

    def crop(self, window: Window) -> BandStack:
        """Restrict the stack to `window`. Files are read; Dask arrays stay lazy."""
        rows, columns = window
        local_window = (
            slice(rows.start - self.top, rows.stop - self.top),
            slice(columns.start - self.left, columns.stop - self.left),
        )
        parts = tuple(part[local_window] for part in self.parts)
        return BandStack(parts, self.nodata, rows.start, columns.start)

    def read(self, window: Window) -> Array:
        """Return a floating-point copy (h, w, bands) of `window`, with NaN where missing."""
        parts = [p.compute() if hasattr(p, "dask") else p for p in self.crop(window).parts]
        values = np.concatenate(
            [np.ma.getdata(part) for part in parts], 2, dtype=np.result_type(np.float32, *parts)
        )
        is_missing = np.isinf(values)
        if self.nodata is not None:
            is_missing |= values == self.nodata
        if any(np.ma.is_masked(part) for part in parts):
            is_missing |= np.concatenate([np.ma.getmaskarray(part) for part in parts], 2)
        np.putmask(values, is_missing, np.nan)
        return values

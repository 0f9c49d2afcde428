"""Reconstruct a Dask stack of measurements lazily, one block of its first axis to a task."""

from collections.abc import Callable
from dataclasses import fields
from itertools import pairwise
from typing import Any

import dask
import dask.array
import numpy as np

from sparsefold.imaging.reconstruction.result import ImageResult


def reconstruct_lazily(solve: Callable[..., ImageResult], y: Any, guide: Any) -> ImageResult:
    """Return a result of Dask arrays. `solve(y, guide)` reconstructs from NumPy arrays."""
    # Zero measurements take no work, and give the result's shapes and dtypes.
    template = solve(np.zeros((min(len(y), 1), *y.shape[1:]), y.dtype))
    has_guide_for_each = np.shape(guide)[: template.error.ndim] == y.shape[: template.error.ndim]
    has_guide_for_each &= np.ndim(guide) >= template.error.ndim + 2
    shared_solve, shared_guide = dask.delayed(solve, traverse=False), dask.delayed(guide)
    spans = [slice(*edges) for edges in pairwise(np.cumsum([0, *y.chunks[0]]).tolist())]
    results = [
        shared_solve(y[span], guide[span] if has_guide_for_each else shared_guide, progress=False)
        for span in spans
    ]

    def concatenate(name: str) -> Any:
        example = getattr(template, name)
        blocks = [
            dask.array.from_delayed(
                getattr(result, name), (span.stop - span.start, *example.shape[1:]), example.dtype
            )
            for result, span in zip(results, spans, strict=True)
        ]
        return dask.array.concatenate(blocks)

    return ImageResult(*(concatenate(field.name) for field in fields(ImageResult)))

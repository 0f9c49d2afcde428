"""Solve a Dask array of measurements lazily, block by block."""

from typing import Any

import dask
import dask.array
import numpy as np

from sparsefold.common.validation import Array, require
from sparsefold.signals import batch
from sparsefold.signals.labels import LabeledArray, extract_labels
from sparsefold.signals.result import STATUSES, Result
from sparsefold.solvers.estimates import MAX_OK_ERROR


def solve_lazily(
    solver: Any, measurements: LabeledArray, side: object, device: str | None
) -> Result:
    """Return the `Solver`'s `Result` as Dask arrays with the leading axes of `measurements`."""
    y, (m, n) = measurements.values, solver.matrix.shape
    batch.require_measurement_shape(y.shape, (m, n), joint=False)
    leading_shape = y.shape[:-1]
    # Blocks that span every axis but the first can be flattened and restored without a shuffle.
    chunks = {0: "auto"} if y.ndim > 2 else {}
    rows = y.rechunk(chunks | dict.fromkeys(range(y.ndim > 1, y.ndim), -1)).reshape(-1, m)
    inputs = [rows]
    is_cube = len(leading_shape) > 1
    if side is not None:
        layout = batch.BatchLayout(leading_shape, measurements.get_labels(0))
        side_rows = dask.array.asarray(layout.flatten_argument(side, "side", solver.labels.side))
        expected_shape = (len(rows), solver.side_width)
        require(
            side_rows.shape == expected_shape,
            f"side has shape {side_rows.shape} but A {m, n} needs {expected_shape}",
        )
        inputs.append(side_rows.rechunk((rows.chunks[0], -1)))
    delayed_solver = dask.delayed(solver, traverse=False)  # sent once to each worker
    packed = dask.array.map_blocks(
        _solve_block,
        delayed_solver,
        dask.delayed(_find_missing_bands)(delayed_solver, rows.blocks[0], is_cube),
        *inputs,
        is_cube=is_cube,
        device=device,
        block_starts=np.cumsum([0, *rows.chunks[0]]).tolist(),
        chunks=(rows.chunks[0], n + 3),
        meta=np.empty((0, 0), solver.get_output_dtype(y)),
    ).reshape(*leading_shape, n + 3)
    error, status, iterations = (packed[..., n + column].real for column in range(3))
    status = status.astype(int).map_blocks(STATUSES.take, meta=np.empty(0, object))
    return Result(packed[..., :n], error, error < MAX_OK_ERROR, status, iterations.astype(int))


def _fill_masked(block: Array) -> Array:
    return np.asarray(extract_labels(block, "Y").values)


def _find_missing_bands(solver: Any, block: Array, is_cube: bool) -> Array:
    return batch.find_missing_bands(_fill_masked(block), solver.sensing if is_cube else None)


def _solve_block(
    solver: Any,
    missing_in_first_block: Array,
    y: Array,
    side: Array | None = None,
    *,
    is_cube: bool,
    device: str | None,
    block_starts: list[int],
    block_id: tuple[int, ...],
) -> Array:
    """Return x, error, status index and iterations of one block, side by side.

    A band counts as missing if it is missing in both this block and the first one. Testing all
    blocks would hold the whole array in memory before any block could be solved.
    """
    y = _fill_masked(y)
    is_missing = missing_in_first_block & _find_missing_bands(solver, y, is_cube)
    valid_bands = batch.select_valid_bands(is_missing)
    result = solver.restrict_to_bands(valid_bands).solve_block(
        y,
        None if side is None else _fill_masked(side),
        block_starts[block_id[0]],
        valid_bands=valid_bands,
        device=device,
    )
    status = (result.status[:, None] == STATUSES).argmax(1)
    columns = [result.error[:, None], status[:, None], result.iterations[:, None]]
    return np.hstack([result.x, *columns], dtype=result.x.dtype)

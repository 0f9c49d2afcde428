"""Run the two pretrained networks on ONNX Runtime. Arrays are (rows, pixels)."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from sparsefold.common.parallel import partition_rows, run_in_threads
from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.runtime.graph import Graph

CHUNK_OBSERVATIONS = 24_000  # balances the overhead of each operation against cache misses
SIZE_MULTIPLE = 2  # the U-Net downsamples once, so image sides must be even
RECEPTIVE_RADIUS = 4  # pixels on each side that affect the U-Net's output


def read_model_file(name: str) -> ModelFile:
    return ModelFile.read(Path(__file__).with_name(f"{name}.sfold"))


@cache
def _load_graph(model: str, name: str, thread_count: int = 1) -> Graph:
    return Graph(read_model_file(model), name, thread_count)


def estimate_strengths(observed: Array, clipped: Array, lights: Array) -> tuple[Array, float]:
    """Return the log strengths (q,) and their expected error."""
    inputs = {"observed": observed, "clipped": clipped, "lights": lights}
    log_strengths, error = _load_graph("calibration", "forward")(**_add_batch_axis(inputs))
    return log_strengths.ravel().astype(float), error.item()


def estimate_normals(
    observed: Array, clipped: Array, lights: Array, mask: Array, output_mask: Array
) -> list[Array]:
    """Return b (3, n), its expected error (1, n) and the weights (q, n) of n selected pixels.

    `observed` (q, pixels) holds the pixels of `mask` (h, w). `output_mask` (pixels,) selects n of
    them; the others only provide context to the U-Net.
    """
    pixels = {"observed": observed, "clipped": clipped}
    state, level = _run_in_chunks("alone", lights, pixels, np.arange(observed.shape[1]))

    mask = np.pad(mask, [(0, -side % SIZE_MULTIPLE) for side in mask.shape])
    flat_indices, images = np.flatnonzero(mask), {"mask": mask[None]}
    for name, rows in (("state", state), ("level", level)):
        images[name] = np.zeros((len(rows), *mask.shape), np.float32)
        images[name].reshape(len(rows), -1)[:, flat_indices] = rows
    graph = _load_graph("normals", "together", get_thread_count())
    (mixed_state,) = graph(**_add_batch_axis(images))
    pixels["state"] = mixed_state.reshape(len(state), -1).take(flat_indices, 1)
    return _run_in_chunks("finish", lights, pixels, np.flatnonzero(output_mask))


def _run_in_chunks(
    name: str, lights: Array, pixels: dict[str, Array], indices: Array
) -> list[Array]:
    graph = _load_graph("normals", name)

    def run_chunk(chunk: slice) -> Sequence[Array]:
        inputs = {key: rows.take(indices[chunk], 1) for key, rows in pixels.items()}
        return graph(**_add_batch_axis(inputs | {"lights": lights}))

    chunks = partition_rows(len(indices), 1, CHUNK_OBSERVATIONS // len(lights))
    outputs = zip(*run_in_threads(run_chunk, chunks), strict=True)
    return [np.concatenate(output, 2)[0] for output in outputs]


def _add_batch_axis(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: np.ascontiguousarray(array[None], np.float32) for name, array in arrays.items()}

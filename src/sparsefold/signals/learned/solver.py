"""A solver that was learned from examples."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.runtime.model import Engine
from sparsefold.signals.learned import decoder
from sparsefold.signals.network_runner import GPU_BATCH_SIZE
from sparsefold.signals.solver import Solver, SolverBackend
from sparsefold.solvers.estimates import UNFAMILIAR, Estimates

if TYPE_CHECKING:
    from sparsefold.signals.learned.modules import DecoderModule

CHUNK_ENTRIES = 48_000  # entries of x per chunk, so that a layer's arrays fit in the cache


class LearnedSolver(Solver):
    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        if file.graphs:
            self._get_engine("forward", None)  # creating the session costs about 1000 solves

    def _build_network(self) -> DecoderModule:
        from sparsefold.signals.learned.modules import DecoderModule

        return DecoderModule(self.file.weights, self.settings)

    def _get_exportable_file(self) -> ModelFile:
        from sparsefold.signals.learned.modules import trace_decoder

        return self.file if self.file.graphs else trace_decoder(self.file.weights, self.settings)

    @cached_property
    def _experts(self) -> dict[str, decoder.Expert]:
        return decoder.create_experts(self.file.weights, self.settings.experts or {})

    def _decode_with_numpy(self, y: Array, side: Array | None = None) -> list[Array]:
        side = y[:, :0] if side is None else side
        x, error = decoder.decode(self.file.weights, self._experts, y, side)
        return [self.settings.enforce_constraints(x), error]

    def _get_backend(self, device: str | None, snapshots: int | None) -> SolverBackend:
        uses_numpy = device is None and not self.file.graphs
        engine: Engine = (
            self._decode_with_numpy if uses_numpy else self._get_engine("forward", device)
        )

        def solve(y: Array, side: Array | None, estimates: Estimates) -> None:
            arrays = {"y": y} if side is None else {"y": y, "side": side}
            inputs = {
                name: split_complex(v) if np.iscomplexobj(v) else v for name, v in arrays.items()
            }
            x, error = engine(**{k: v if uses_numpy else v.astype("f") for k, v in inputs.items()})
            estimates.x[:] = merge_complex(x) if self.settings.complex else x
            estimates.error[:], estimates.cause[:] = np.nan_to_num(error[:, 0], nan=1), UNFAMILIAR
            estimates.iterations[:] = self.settings.layers

        on_cpu = device in (None, "cpu")
        return SolverBackend(
            solve, max(CHUNK_ENTRIES // self.matrix.shape[1], 32) if on_cpu else GPU_BATCH_SIZE
        )

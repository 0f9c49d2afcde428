"""Run a solver's network: its layers, and then further passes for the unconverged signals."""

from collections.abc import Callable

import numpy as np

from sparsefold.common.namespaces import merge_complex, split_complex
from sparsefold.common.parallel import split_range
from sparsefold.common.validation import Array
from sparsefold.runtime.model import Engine
from sparsefold.signals.settings import LAYERS_PER_PASS, Settings
from sparsefold.solvers.algorithm import RecoveryAlgorithm
from sparsefold.solvers.batches import CACHE_CHUNK_ENTRIES, MIN_BATCH_ROWS
from sparsefold.solvers.estimates import MAX_OK_ERROR, UNCONVERGED, Estimates
from sparsefold.solvers.portable.divergence_repair import DivergenceRepair
from sparsefold.solvers.problem import Problem

GPU_BATCH_SIZE = 8192  # signals in one call on an accelerator
MAX_RESIDUAL = 1.0  # of ‖y‖: a network's result is replaced only if it is worse than x = 0


class NetworkRunner(RecoveryAlgorithm):
    """`get_engine` returns the network's method of a given name, as a function of arrays."""

    batch_size: int

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        get_engine: Callable[[str], Engine],
        is_cpu: bool,
    ) -> None:
        self.settings, self.repair = settings, DivergenceRepair(problem)
        self.engines = [get_engine(name) for name in ["forward", *["further"] * settings.passes]]
        width = problem.sensing.shape[1] * (1 + settings.complex)
        self.batch_size = (
            max(CACHE_CHUNK_ENTRIES // width, MIN_BATCH_ROWS) if is_cpu else GPU_BATCH_SIZE
        )

    def solve(self, y: Array, side: Array | None, estimates: Estimates) -> None:
        is_complex = self.settings.complex
        inputs = {
            name: (split_complex(rows) if is_complex else rows).astype(np.float32)
            for name, rows in (("y", y), ("side", side))
            if rows is not None
        }
        pending, estimates.cause[:] = np.arange(len(y)), UNCONVERGED
        for index, engine in enumerate(self.engines):
            unconverged, carries = [], []
            estimates.iterations[pending] += LAYERS_PER_PASS if index else self.settings.layers
            for chunk in split_range(len(pending), self.batch_size):
                x, errors, converged, carry = engine(**{k: v[chunk] for k, v in inputs.items()})
                estimates.x[pending[chunk]] = merge_complex(x) if is_complex else x
                estimates.error[pending[chunk]] = errors[:, 0]
                unconverged.append(pending[chunk][~converged[:, 0]])
                carries.append(carry[~converged[:, 0]])
            pending, inputs = np.concatenate(unconverged), {"carry": np.concatenate(carries)}
            if not len(pending):
                break
        if len(rows := np.union1d(pending, np.flatnonzero(~(estimates.error < MAX_OK_ERROR)))):
            is_valid = self.repair.repair_rows(y, estimates.x, rows, MAX_RESIDUAL)
            estimates.error[rows] = np.where(is_valid, np.fmin(estimates.error[rows], 1), 1)

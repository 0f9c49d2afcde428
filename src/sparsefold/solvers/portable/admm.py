"""The Lasso by ADMM in its Douglas-Rachford form, for any matrix and any penalty.

Each round computes the residual and the duality gap in double precision, and then iterates on
the correction in single precision. Signals that converge slowly continue in double precision
with an adaptive ρ (Boyd et al. 2011, section 3.4).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.priors.penalty import Penalty
from sparsefold.solvers.portable.lasso import IterativeLassoAlgorithm, LassoBatch, LassoProgress

RELAXATION = 1.85  # any value below 2 converges, and values near 2 converge fastest
RHO_SCALE = 3.2  # ρ starts at RHO_SCALE·(λ / λmax)^RHO_EXPONENT
RHO_EXPONENT = 0.4  # a smaller penalty converges faster with a smaller ρ
FIRST_ROUND_ITERATIONS = 30  # before the first gap check
MIN_ROUND_ITERATIONS = 12  # between later gap checks
MAX_FLOAT32_ITERATIONS = 100  # after these, float32 rounding may be what limits the gap


class SpectralBasis(NamedTuple):
    """s², and the matrices that transform rows to and from the right singular vectors."""

    power: Array
    analysis: Array
    synthesis: Array


class AdmmState(NamedTuple):
    x: Array
    dual: Array  # divided by ρ
    rho: Array  # (N, 1)


class Admm(IterativeLassoAlgorithm[AdmmState]):
    @cached_property
    def _basis_float64(self) -> SpectralBasis:
        _, power, right = self.problem.dense.svd
        return SpectralBasis(power, right.T, right.conj())

    @cached_property
    def _basis_float32(self) -> SpectralBasis:
        arrays = self._basis_float64
        return SpectralBasis(*(v.astype("F" if np.iscomplexobj(v) else "f") for v in arrays))

    def _create_state(self, batch: LassoBatch, x: Array, gradient: Array) -> AdmmState:
        ratios = batch.penalty.compute_dual_ratios(self.problem.dense.adjoint(batch.y))
        rho = RHO_SCALE * ratios.max(1, initial=1)[:, None] ** -RHO_EXPONENT
        return AdmmState(x, np.where(x.any(1, keepdims=True), gradient / rho, 0), rho)

    def _advance(
        self, batch: LassoBatch, state: AdmmState, progress: LassoProgress
    ) -> tuple[AdmmState, int]:
        completed = progress.completed
        count = max(MIN_ROUND_ITERATIONS, completed // 8) if completed else FIRST_ROUND_ITERATIONS
        count = min(count, progress.remaining)
        basis = self._basis_float32 if completed < MAX_FLOAT32_ITERATIONS else self._basis_float64
        x, dual = _run_round(basis, batch.penalty, state, progress.gradient, count)
        # Balance the primal and dual updates for a limited time: convergence needs a constant ρ.
        if not MAX_FLOAT32_ITERATIONS <= completed < 10 * MAX_FLOAT32_ITERATIONS:
            return AdmmState(x, dual, state.rho), count
        primal_update = compute_squared_norms(x - state.x) + 1e-300
        dual_update = compute_squared_norms(dual - state.dual) + 1e-300
        factor = ((dual_update / primal_update) ** 0.1).clip(0.8, 1.25)[:, None]
        return AdmmState(x, dual / factor, state.rho * factor), count


def _run_round(
    basis: SpectralBasis, penalty: Penalty, state: AdmmState, gradient: Array, count: int
) -> tuple[Array, Array]:
    """Run `count` iterations on v, the Douglas-Rachford variable minus x. Return x and the dual.

    p = project_dual(x + v);  v ← v + α(V·diag(d)·Vᴴ(g/s² − v + 2p) − p), with d = s² / (s² + ρ).
    """
    dtype, real_dtype = basis.analysis.dtype, basis.power.dtype
    penalty = penalty.replace_weights(penalty.weights / state.rho)
    working_penalty = penalty.astype(real_dtype)
    start, v = state.x.astype(dtype), state.dual.astype(dtype)
    inverse = RELAXATION / (basis.power + state.rho.astype(real_dtype))
    offset, gains = gradient.astype(dtype) @ basis.analysis * inverse, inverse * basis.power
    for _ in range(count):
        raise_if_cancelled()
        dual = working_penalty.project_dual(start + v)
        reflected = dual - v
        reflected += dual
        projected = reflected @ basis.analysis
        projected *= gains
        projected += offset
        v += projected @ basis.synthesis
        dual *= RELAXATION
        v -= dual
    point = state.x + v
    dual = penalty.project_dual(point)
    return point - dual, dual

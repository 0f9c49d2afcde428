"""Convex sparsity penalties, each with its proximal operator and its dual norm.

A penalty also states the structure of x (sign constraint and groups) for the Bayesian algorithms.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.priors import complex_side, prox
from sparsefold.priors.groups import Groups

MAX_WEIGHT = 1e30  # keeps weights finite in float32


@dataclass(frozen=True)
class Penalty:
    """Σ weightⱼ·|xⱼ| for each row x. `weights` is (N, n), or a scalar until a batch sets it."""

    weights: Any = 1.0
    groups: Groups | None = None  # set only in a `GroupPenalty`
    nonnegative: ClassVar[bool] = False

    @property
    def is_plain(self) -> bool:
        """Whether it is a weighted ℓ1 norm, without a constraint, groups or side information."""
        return type(self) is Penalty

    def replace_weights(self, weights: Array) -> Self:
        return replace(self, weights=weights)

    def select_rows(self, rows: Array) -> Self:
        return self.replace_weights(self.weights[rows])

    def astype(self, dtype: np.dtype[Any]) -> Self:
        return self.replace_weights(self.weights.clip(max=MAX_WEIGHT).astype(dtype))

    def project_feasible(self, x: Array) -> Array:
        """Return the nearest point at which the penalty is finite."""
        return x

    def evaluate(self, x: Array) -> Array:
        """Return the penalty (N,) of feasible rows `x`."""
        return np.vecdot(self.weights, np.abs(x))

    def evaluate_conjugate(self, gradient: Array, scale: Array) -> Array | float:
        """Return the convex conjugate at `scale`·`gradient`, whose dual norm is at most 1."""
        return 0.0

    def project_dual(self, v: Array) -> Array:
        """Return `v` minus its proximal point."""
        if np.iscomplexobj(v):
            return prox.project_dual_by_norm(v, np.abs(v), self.weights)
        return prox.project_dual(v, self.weights)

    def apply_prox(self, v: Array) -> Array:
        """Return the minimiser of ½‖x − v‖² + penalty(x)."""
        return v - self.project_dual(v)

    def compute_magnitudes(self, gradient: Array) -> Array:
        """Return, for each entry, the quantity that its weight bounds at the optimum."""
        return np.abs(gradient)

    def find_binding(self, x: Array, gradient: Array) -> Array | bool:
        """Return where an entry of weight 0 needs a gradient of 0 at the optimum."""
        return True

    def compute_dual_ratios(self, gradient: Array) -> Array:
        """Return each magnitude divided by its weight, and 0 where the weight is 0."""
        weights = self.weights
        divisors = weights if weights.all() else np.where(weights > 0, weights, np.inf)
        return self.compute_magnitudes(gradient) / divisors

    def compute_dual_norm(self, gradient: Array) -> Array:
        """Return the dual norm (N,) over the entries with a positive weight."""
        return self.compute_dual_ratios(gradient).max(1, initial=0)


class NonnegativePenalty(Penalty):
    """Σ weightⱼ·xⱼ subject to x ≥ 0."""

    nonnegative = True

    def project_feasible(self, x: Array) -> Array:
        return x.clip(min=0)

    def project_dual(self, v: Array) -> Array:
        return np.minimum(v, self.weights)

    def compute_magnitudes(self, gradient: Array) -> Array:
        return gradient

    def find_binding(self, x: Array, gradient: Array) -> Array:
        return (x > 0) | (gradient > 0)


class GroupPenalty(Penalty):
    """Σ weight_g·‖x_g‖₂ over the groups g. All entries of a group have the same weight."""

    groups: Groups

    def evaluate(self, x: Array) -> Array:
        group_sizes = self.groups.sizes[self.groups.labels]
        return np.vecdot(self.weights, self.groups.compute_norms(x) / group_sizes)

    def project_dual(self, v: Array) -> Array:
        feasible = self.project_feasible(v)
        norms = self.groups.compute_norms(feasible)
        return v - feasible + prox.project_dual_by_norm(feasible, norms, self.weights)

    def compute_magnitudes(self, gradient: Array) -> Array:
        return self.groups.compute_norms(self.project_feasible(gradient))


class NonnegativeGroupPenalty(GroupPenalty, NonnegativePenalty):
    """The group penalty subject to x ≥ 0."""


@dataclass(frozen=True, kw_only=True)
class SidePenalty(Penalty):
    """Σ weightⱼ·(|xⱼ| + |xⱼ − sideⱼ|), the ℓ1-ℓ1 penalty for real or complex `side` (N, n)."""

    side: Array

    def select_rows(self, rows: Array) -> Self:
        return replace(self, weights=self.weights[rows], side=self.side[rows])

    def astype(self, dtype: np.dtype[Any]) -> Self:
        side_dtype = np.result_type(dtype, np.complex64) if np.iscomplexobj(self.side) else dtype
        return replace(super().astype(dtype), side=self.side.astype(side_dtype))

    def evaluate(self, x: Array) -> Array:
        return super().evaluate(x) + super().evaluate(x - self.side)

    def evaluate_conjugate(self, gradient: Array, scale: Array) -> Array:
        if np.iscomplexobj(gradient):
            scaled = scale[:, None] * gradient
            return complex_side.evaluate_conjugate(scaled, self.side, self.weights).sum(1)
        return scale * (gradient * self.side).clip(min=0).sum(1) - super().evaluate(self.side)

    def project_dual(self, v: Array) -> Array:
        if np.iscomplexobj(v):
            return complex_side.project_dual(v, self.side, self.weights)
        return prox.project_dual_with_side(v, self.side, self.weights)

    def compute_dual_norm(self, gradient: Array) -> Array:
        return super().compute_dual_norm(gradient) / 2


def create_penalty(nonnegative: bool, groups: Groups | None = None) -> Penalty:
    """Return the penalty for the public options `nonnegative` and `groups`, with unit weights."""
    if groups:
        return (NonnegativeGroupPenalty if nonnegative else GroupPenalty)(groups=groups)
    return NonnegativePenalty() if nonnegative else Penalty()

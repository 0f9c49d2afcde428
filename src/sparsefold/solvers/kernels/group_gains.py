"""The kernel of group pursuit: the likelihood of a support, and the gain from each further group.

With C = I + Σ (variance / noise)·a aᴴ over the active columns a, a group g has S = A_gᴴC⁻¹A_g and
q = A_gᴴC⁻¹Y. Both come from one Cholesky step for each active column.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, log, sqrt
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import add_scaled, set_scaled, square_magnitude

MIN_PIVOT = 1e-13  # the smallest resolved squared distance of a column from the active span
# Indices into `GainWorkspace.scalars`. The last two are outputs.
ACTIVE_COUNT, SNAPSHOT_COUNT, NOISE, MAX_RATIO, EXPLAINED_ENERGY, LOG_DETERMINANT = range(6)


class GroupLayout(NamedTuple):
    entries: Array  # all entry indices, sorted by group
    starts: Array  # the offset of each group in `entries`, and then its length
    grams: Array  # the flattened Gram matrix of each group, concatenated


class GainWorkspace(NamedTuple):
    """`active`, `ridges` and `gram_rows` have one leading element for each active column."""

    scalars: Array
    active: Array
    ridges: Array  # noise divided by variance
    gram_rows: Array  # rows of AᴴA, which the kernel overwrites
    b: Array  # AᴴY, transposed: (columns of Y, n)
    q: Array
    group_s: Array  # S of one group
    group_q: Array  # q of one group
    gains: Array  # in log-likelihood, times 2 for real numbers
    ratios: Array  # each group's optimal variance divided by the noise

    @staticmethod
    def allocate(b: Array, max_support: int, group_sizes: Array) -> GainWorkspace:
        (column_count, n), max_size = b.shape, group_sizes.max()
        return GainWorkspace(
            scalars=np.zeros(6),
            active=np.zeros(max_support, np.int64),
            ridges=np.zeros(max_support),
            gram_rows=np.empty((max_support, n), b.dtype),
            b=b,
            q=np.empty_like(b),
            group_s=np.empty((max_size, max_size), b.dtype),
            group_q=np.empty((max_size, column_count), b.dtype),
            gains=np.empty(len(group_sizes)),
            ratios=np.empty(len(group_sizes)),
        )


@Kernel
def evaluate_support(layout: GroupLayout, workspace: GainWorkspace) -> None:
    rows, q, count = workspace.gram_rows, workspace.q, int(workspace.scalars[ACTIVE_COUNT])
    for t in range(len(q)):
        set_scaled(q[t], 1.0, workspace.b[t])
    explained_energy = log_determinant = 0.0
    for i in range(count):
        j = workspace.active[i]
        for earlier in range(i):
            add_scaled(rows[i], -rows[earlier, j].conjugate(), rows[earlier])
        pivot = clip_min(rows[i, j].real, MIN_PIVOT) + workspace.ridges[i]
        log_determinant += log(pivot / workspace.ridges[i])
        set_scaled(rows[i], 1 / sqrt(pivot), rows[i])
        for t in range(len(q)):
            value = q[t, j] * (1 / sqrt(pivot))
            explained_energy += square_magnitude(value)
            for column in range(q.shape[1]):
                q[t, column] -= value * rows[i, column].conjugate()
    workspace.scalars[EXPLAINED_ENERGY] = explained_energy
    workspace.scalars[LOG_DETERMINANT] = log_determinant
    offset = 0
    for group in range(len(workspace.gains)):
        entries = layout.entries[layout.starts[group] : layout.starts[group + 1]]
        gain, ratio = _compute_gain(workspace, entries, layout.grams[offset:], count)
        workspace.gains[group], workspace.ratios[group] = gain, ratio
        offset += len(entries) ** 2


@mark_jitable
def _compute_gain(
    workspace: GainWorkspace, entries: Array, gram: Array, count: int
) -> tuple[float, float]:
    """Return ρ·qᴴ(I + ρS)⁻¹q / noise − T·log det(I + ρS), and ρ, fitted to the moments of q."""
    s, q, rows, size = workspace.group_s, workspace.group_q, workspace.gram_rows, len(entries)
    snapshot_count, noise = workspace.scalars[SNAPSHOT_COUNT], workspace.scalars[NOISE]
    energy = trace = squared_norm = 0.0
    for a in range(size):
        for c in range(a + 1):
            value = gram[a * size + c]
            for i in range(count):
                value -= rows[i, entries[a]].conjugate() * rows[i, entries[c]]
            s[a, c] = value
            squared_norm += square_magnitude(value) * (1 if a == c else 2)
        trace += s[a, a].real
        for t in range(q.shape[1]):
            q[a, t] = workspace.q[t, entries[a]]
            energy += square_magnitude(q[a, t])
    if not trace > MIN_PIVOT:
        return 0.0, 0.0
    ratio = (energy / noise / snapshot_count - trace) / squared_norm
    ratio = clip_max(ratio, workspace.scalars[MAX_RATIO])
    if not ratio > 0:
        return 0.0, 0.0
    gain = 0.0
    for a in range(size):
        pivot = clip_min(s[a, a].real, MIN_PIVOT) + 1 / ratio
        gain -= snapshot_count * log(pivot * ratio)
        for t in range(q.shape[1]):
            gain += square_magnitude(q[a, t]) / (pivot * noise)
        for c in range(a + 1, size):
            factor = s[c, a] * (1 / pivot)
            add_scaled(q[c], -factor, q[a])
            for d in range(a + 1, c + 1):
                s[c, d] -= factor * s[d, a].conjugate()
    return gain, ratio

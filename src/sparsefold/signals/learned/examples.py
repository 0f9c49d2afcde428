"""Standardise example signals, split them without leakage, and draw augmented batches."""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.operators.dense import compute_svd, invert_norms
from sparsefold.signals.learned import series
from sparsefold.signals.learned.series import WindowChain

SINGULAR_VALUE_CUTOFF = 1e-7  # relative to the largest; float32 rounding hides smaller ones
MAX_SIDE_WIDTH = 512  # wider side information is reduced to its principal components
HELD_OUT_SEGMENT_COUNT = 4  # runs of consecutive examples that are held out
FOLD_COUNT = 5  # alternative positions of those segments
MAX_GAP_ROWS = 16  # rows dropped beside each segment, since disjoint neighbours still correlate
OFFSET_SCALE = 0.5  # of the random offset added to a window, in standard deviations of x
MAX_REFLECTED_SHIFT = 8  # entries by which a window without neighbours is shifted


class StandardBatch(NamedTuple):
    """Examples in standard units. z is Vᵀx plus noise, for A = U·diag(s)·Vᵀ."""

    z: Array
    side: Array
    x: Array


class Standardizer:
    """Converts real x, y and side information to standard units: mean 0 and variance near 1."""

    def __init__(self, matrix: Array, x: Array, side: Array, noise: float) -> None:
        left, power, right = compute_svd(matrix, SINGULAR_VALUE_CUTOFF)
        singular_values = np.sqrt(power)
        self.matrix, self.right = matrix, right.astype(np.float32)
        self.stationary, self.side_stationary = series.is_stationary(x), series.is_stationary(side)
        self.mean, self.side_mean = (
            np.full(rows.shape[1], rows.mean()) if stationary else rows.mean(0)
            for rows, stationary in ((x, self.stationary), (side, self.side_stationary))
        )
        self.scale = _compute_rms(x - self.mean) or _compute_rms(x)
        self.to_z = left / singular_values / self.scale
        # The noise level is at least that of float32 rounding.
        self.noise = math.hypot(noise, SINGULAR_VALUE_CUTOFF * _compute_rms(x[:256] @ matrix.T))
        self.z_noise = self.noise / singular_values / self.scale
        self.to_side = _compute_side_scaling(side - self.side_mean, self.side_stationary)

    def standardize(self, x: Array, side: Array) -> tuple[Array, Array]:
        return (
            ((x - self.mean) / self.scale).astype(np.float32),
            ((side - self.side_mean) @ self.to_side).astype(np.float32),
        )

    def simulate_batch(self, x: Array, side: Array, rng: np.random.Generator) -> StandardBatch:
        z = x @ self.right.T
        z += self.z_noise.astype(np.float32) * rng.standard_normal(z.shape, np.float32)
        return StandardBatch(z, side, x)


@dataclass(frozen=True)
class Examples:
    """The selected `rows` of x (N, n) and side (N, width; 0 for none), in the user's units."""

    x: Array
    side: Array
    rows: Array
    standardizer: Standardizer
    chain: WindowChain | None
    side_chain: WindowChain | None
    overlap_count: int  # neighbours on each side with which a row shares entries

    @staticmethod
    def from_arrays(matrix: Array, x: Array, side: Array, noise: float) -> Examples:
        standardizer = Standardizer(matrix, x, side, noise)
        chain = series.detect_chain(x) if standardizer.stationary else None
        side_chain = series.detect_chain(side) if standardizer.side_stationary else None
        exact_overlap_count = (x.shape[1] - 1) // chain.hop if chain else 0
        overlap_count = max(exact_overlap_count, series.count_overlapping_neighbors(x))
        return Examples(x, side, np.arange(len(x)), standardizer, chain, side_chain, overlap_count)

    def split(self, fold: int = FOLD_COUNT // 2) -> tuple[Examples, Examples]:
        """Return training and held-out sets: whole segments, with gaps where windows overlap."""
        count = len(self.x)
        length = max(round(count * (0.1 if count > 2000 else 0.2) / HELD_OUT_SEGMENT_COUNT), 1)
        gap = max(self.overlap_count, min(count // 200, MAX_GAP_ROWS))
        segment_count = (
            HELD_OUT_SEGMENT_COUNT if 2 * gap * HELD_OUT_SEGMENT_COUNT < count / 4 else 1
        )
        centers = (np.arange(segment_count) + (fold + 0.5) / FOLD_COUNT) * count / segment_count
        half_length = length * HELD_OUT_SEGMENT_COUNT / segment_count / 2
        if segment_count == 1:  # at an end, it needs only one gap
            centers = np.array([half_length if fold < FOLD_COUNT // 2 else count - half_length])
        distances = np.abs(self.rows[:, None] + 0.25 - centers).min(1)
        training = distances > half_length + min(gap, count // 3)
        held_out = distances <= half_length
        return replace(self, rows=self.rows[training]), replace(self, rows=self.rows[held_out])

    def remove_side(self) -> Examples:
        """Return the examples without side information, which then does not restrict shifts."""
        standardizer = copy(self.standardizer)
        standardizer.side_mean, standardizer.to_side = np.zeros(0), np.zeros((0, 0))
        return replace(self, side=self.side[:, :0], standardizer=standardizer, side_chain=None)

    @cached_property
    def shift_count(self) -> int:
        """The number of distinct windows from one row up to, but excluding, the next."""
        if not self.chain or (self.side.size and not self.side_chain):
            return 1
        return math.gcd(self.chain.hop, self.side_chain.hop if self.side_chain else 0)

    @cached_property
    def _has_successor(self) -> Array:
        continued = np.isin(np.arange(len(self.x)) + 1, self.rows)
        for chain in filter(None, (self.chain, self.side_chain)):
            continued &= chain.continued
        return continued

    def select_rows(self, max_count: int) -> Array:
        """Return up to `max_count` evenly spaced row indices."""
        count = min(max_count, len(self.rows))
        return self.rows[np.linspace(0, len(self.rows) - 1, count).astype(int)]

    def get_batch(self, max_count: int) -> StandardBatch:
        """Return up to `max_count` evenly spaced rows, without augmentation."""
        rows = self.select_rows(max_count)
        x, side = self.standardizer.standardize(self.x[rows], self.side[rows])
        return self.standardizer.simulate_batch(x, side, np.random.default_rng(0))

    def sample_windows(self, max_count: int) -> StandardBatch:
        """Return up to `max_count` examples, including shifted windows if there are any."""
        if self.shift_count == 1:
            return self.get_batch(max_count)
        return self.draw(
            np.random.default_rng(0), min(max_count, len(self.rows) * self.shift_count)
        )

    def draw(
        self, rng: np.random.Generator, count: int, augmented_fraction: float = 0.0
    ) -> StandardBatch:
        """Draw random windows. The fraction `augmented_fraction` is negated and may be offset."""
        rows = rng.choice(self.rows, count)
        x, side = self.x[rows], self.side[rows]
        if self.shift_count > 1:
            shift_indices = rng.integers(self.shift_count, size=count) * self._has_successor[rows]
            next_rows = np.minimum(rows + 1, len(self.x) - 1)

            def shift_windows(windows: Array, all_rows: Array, chain: WindowChain | None) -> Array:
                if not chain:
                    return windows
                extended = np.hstack([windows, all_rows[next_rows, -chain.hop :]])
                starts = shift_indices * chain.hop // self.shift_count
                return _extract_windows(extended, starts, windows.shape[1])

            x = shift_windows(x, self.x, self.chain)
            side = shift_windows(side, self.side, self.side_chain)
        elif (
            augmented_fraction
            and self.standardizer.stationary
            and self._is_side_aligned
            and x.shape[1] > 12 * MAX_REFLECTED_SHIFT
        ):
            starts = rng.integers(2 * MAX_REFLECTED_SHIFT, size=count)
            padding = ((0, 0), (MAX_REFLECTED_SHIFT, MAX_REFLECTED_SHIFT))
            x, side = (
                _extract_windows(np.pad(v, padding, "reflect"), starts, v.shape[1]) if v.size else v
                for v in (x, side)
            )
        x, side = self.standardizer.standardize(x, side)
        is_augmented = rng.random((count, 1)) < augmented_fraction
        polarities = np.where(is_augmented, -1, 1).astype(np.float32)
        x, side = x * polarities, side * polarities
        if self.standardizer.stationary and (self.standardizer.side_stationary or not side.size):
            offsets = OFFSET_SCALE * is_augmented * rng.standard_normal((count, 1)) ** 3
            x += offsets
            side += offsets
        return self.standardizer.simulate_batch(x, side, rng)

    @property
    def _is_side_aligned(self) -> bool:
        is_same_axis = self.standardizer.side_stationary and self.side.shape == self.x.shape
        return is_same_axis or not self.side.size


def _extract_windows(rows: Array, starts: Array, length: int) -> Array:
    return np.lib.stride_tricks.sliding_window_view(rows, length, 1)[np.arange(len(rows)), starts]


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _compute_side_scaling(side: Array, stationary: bool) -> Array:
    """Return the matrix that standardises `side`, whose columns may have different units."""
    deviations = np.sqrt(np.mean(np.square(side), 0))
    if stationary:
        deviations[:] = _compute_rms(deviations)
    factors = invert_norms(deviations)
    if len(factors) <= MAX_SIDE_WIDTH:
        return np.diag(factors)
    sample = side[:: max(len(side) // series.SAMPLE_ROWS, 1)] * factors
    axes = np.linalg.svd(sample, full_matrices=False)[2][:MAX_SIDE_WIDTH]
    return factors[:, None] * axes.T * np.sqrt(len(axes) / len(factors))

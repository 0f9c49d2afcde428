"""Draw training and validation problems, by simulation or from the user's example codes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import Array
from sparsefold.priors.sampling import draw_bernoulli_gaussian

type Range = tuple[float, float]
NOISELESS_DB = 80.0  # an SNR drawn above this means no noise at all


class SignalBatch(NamedTuple):
    """Measurements y (N, m), true signals x (N, n) and side information (N, n)."""

    y: Array
    x: Array
    side: Array


@dataclass(frozen=True)
class SignalSampler:
    """Draws float32 problems for a real `matrix` (m, n). A complex signal has `parts` = 2.

    Each signal draws its density (log-uniformly) and its SNR (uniformly) from the given ranges.
    Its non-zero entries are N(0, 1), unless `codes` (and `side`) supply the signals. Simulated side
    information follows the LeSITA paper: w = |κ|·x on the fraction `overlap` of the support.
    """

    matrix: Array
    density: Range
    snr_db: Range = (math.inf, math.inf)
    parts: int = 1
    nonnegative: bool = False
    codes: Array | None = None
    side: Array | None = None
    overlap: Range | None = None
    unrelated_fraction: float = 0.0  # of signals that get another signal's side information
    max_summed_codes: int = 1  # each signal is the sum of up to this many codes

    def draw(self, rng: np.random.Generator, count: int) -> SignalBatch:
        x, side = (
            self._simulate_signals(rng, count)
            if self.codes is None
            else self._sample_codes(rng, count)
        )
        if self.unrelated_fraction:
            side = np.where(
                rng.random((count, 1)) < self.unrelated_fraction, np.roll(side, 1, 0), side
            )
        y = x @ self.matrix.T
        min_snr_db, max_snr_db = (min(bound, 2 * NOISELESS_DB) for bound in self.snr_db)
        snr_db = rng.uniform(min_snr_db, max_snr_db, (count, 1))
        noise_ratio = np.where(snr_db > NOISELESS_DB, 0, 10 ** (-snr_db / 20))
        noise = (y.std(1, keepdims=True) * noise_ratio).astype(np.float32)
        return SignalBatch(y + noise * rng.standard_normal(y.shape, np.float32), x, side)

    def _simulate_signals(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        entry_count = self.matrix.shape[1] // self.parts
        density = self.density[0] * (self.density[1] / self.density[0]) ** rng.random((count, 1))

        def draw_sparse_rows() -> Array:
            rows = draw_bernoulli_gaussian(rng, count, entry_count, density, self.parts)
            return np.abs(rows) if self.nonnegative else rows

        x = draw_sparse_rows()
        if self.overlap is None:
            return x, np.zeros_like(x)
        is_shared = rng.random((count, entry_count)) < rng.uniform(*self.overlap, (count, 1))
        related_side = x * np.tile(
            np.abs(rng.standard_normal(is_shared.shape, np.float32)), self.parts
        )
        return x, np.where(np.tile(is_shared, self.parts), related_side, draw_sparse_rows())

    def _sample_codes(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        assert self.codes is not None
        rows = rng.integers(len(self.codes), size=(self.max_summed_codes, count))
        is_included = np.arange(self.max_summed_codes)[:, None] <= rng.integers(
            self.max_summed_codes, size=count
        )
        x = (self.codes[rows] * is_included[..., None]).sum(0)
        return x, np.zeros_like(x) if self.side is None else self.side[rows[0]]

    def widen_ranges(self) -> SignalSampler:
        """Return a sampler with wider ranges, which include unrecoverable signals."""
        density = (self.density[0] / 3, min(5 * self.density[1], 1.0))
        return replace(self, density=density, snr_db=(5.0, 1.5 * NOISELESS_DB), max_summed_codes=4)

    def estimate_log_odds(self) -> Array | None:
        """Return each entry's log-odds of being non-zero minus the mean's, or None if uniform."""
        if self.codes is None:
            return None
        magnitudes = np.abs(self.codes).reshape(len(self.codes), self.parts, -1).max(1)
        counts = (magnitudes > 0.02 * magnitudes.max(1, keepdims=True)).sum(0)
        code_count = len(magnitudes)
        mean_density = counts.mean() / (code_count + 1)
        binomial_variance = code_count * mean_density * (1 - mean_density)
        if counts.var() < 2 * binomial_variance + 1:
            return None
        # Add one pseudo-count, so that unused entries keep finite log-odds.
        frequencies = (counts + 1) / (code_count + 1 / mean_density)
        return np.log(frequencies / (1 - frequencies) * (1 - mean_density) / mean_density)

    def split(self) -> tuple[SignalSampler, SignalSampler]:
        """Return training and validation samplers, with disjoint codes if there are 10 or more."""
        if self.codes is None or len(self.codes) < 10:
            return self, self
        is_held_out = np.arange(len(self.codes)) % 10 == 0
        training, validation = (
            replace(
                self, codes=self.codes[rows], side=None if self.side is None else self.side[rows]
            )
            for rows in (~is_held_out, is_held_out)
        )
        return training, validation


def estimate_density(codes: Array) -> float:
    """Estimate the density: 1.1 times the fraction of entries with 99.9% of a code's energy."""
    energy = np.sort(np.abs(codes) ** 2, 1).cumsum(1) / compute_squared_norms(codes)[:, None]
    return float(np.clip((energy > 1e-3).mean() * 1.1, 1 / codes.shape[1], 0.6))

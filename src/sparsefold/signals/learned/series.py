"""Detect the structure of examples that are windows of one recording."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparsefold.common.validation import Array

SAMPLE_ROWS = 2000  # rows from which a statistic is estimated
PREFIX_LENGTH = 8  # leading entries of a window that are hashed to find it inside another
OVERLAP_CORRELATION = 0.9  # minimum correlation of two windows' first differences in an overlap
SHORT_LAG_COUNT = 8  # order of the short linear predictor in `is_local`
LONG_LAG_COUNT = 64  # order of the long one


class WindowChain(NamedTuple):
    """Row i + 1 begins `hop` entries after row i, wherever `continued[i]`."""

    hop: int
    continued: Array


def find_recording_order(rows: Array) -> Array:
    """Return a row order that makes overlapping and duplicate windows adjacent; it is stable."""
    successors, order = _find_successors(rows)[0].tolist(), []
    is_unvisited = np.ones(len(rows), bool)
    chain_starts = np.setdiff1d(np.arange(len(rows)), successors)
    for row in [*chain_starts.tolist(), *range(len(rows))]:
        while row >= 0 and is_unvisited[row]:
            order.append(row)
            is_unvisited[row], row = False, successors[row]
    return np.array(order)


def _find_successors(rows: Array) -> tuple[Array, Array]:
    """Return the index of the row that starts inside each row (−1 if none), and its offset."""
    count, n = rows.shape
    successors, hops = np.full(count, -1), np.zeros(count, int)
    if n < 2 * PREFIX_LENGTH:
        return successors, hops
    windows = sliding_window_view((rows.astype(np.float32) + 0).view(np.uint32), PREFIX_LENGTH, 1)
    hash_multipliers = np.random.default_rng(0).integers(2**63, size=PREFIX_LENGTH, dtype=np.uint64)
    prefix_hashes = windows[:, 0] @ hash_multipliers
    nonconstant_rows = np.flatnonzero(np.count_nonzero(np.diff(rows[:, :PREFIX_LENGTH]), 1) > 1)
    hash_order = nonconstant_rows[np.argsort(prefix_hashes[nonconstant_rows], kind="stable")]
    is_duplicate = (rows[hash_order[:-1]] == rows[hash_order[1:]]).all(1)
    successors[hash_order[:-1][is_duplicate]] = hash_order[1:][is_duplicate]
    sorted_hashes = prefix_hashes[hash_order]

    def link_successors(candidates: Array) -> None:
        for hop in range(1, windows.shape[1]):
            unlinked = candidates[successors[candidates] < 0]
            keys = windows[unlinked, hop] @ hash_multipliers
            matches = hash_order[np.searchsorted(sorted_hashes, keys).clip(max=len(hash_order) - 1)]
            has_match = prefix_hashes[matches] == keys
            unlinked, matches = unlinked[has_match], matches[has_match]
            is_equal = (rows[unlinked, hop:] == rows[matches, : n - hop]).all(1)
            is_equal &= unlinked != matches
            successors[unlinked[is_equal]], hops[unlinked[is_equal]] = matches[is_equal], hop

    if len(hash_order):
        link_successors(np.arange(0, count, max(count // SAMPLE_ROWS, 1)))
    if hops.any():  # search every row only if the sample has an overlap
        link_successors(np.arange(count))
    return successors, hops


def detect_chain(rows: Array) -> WindowChain | None:
    """Detect whether most rows continue their predecessor, with an overlap or end to end."""
    n, hops = rows.shape[1], _find_successors(rows[:SAMPLE_ROWS])[1]
    if hop := int(np.bincount(hops).argmax()):
        return WindowChain(hop, np.append((rows[:-1, hop:] == rows[1:, :-hop]).all(1), False))
    if n < PREFIX_LENGTH or len(rows) < 2:
        return None
    inner_steps = np.abs(np.diff(rows[:SAMPLE_ROWS]))
    boundary_steps = np.abs(rows[1:, 0] - rows[:-1, -1])
    unrelated_steps = np.abs(rows[:, 0] - np.roll(rows[:, -1], len(rows) // 2))
    inner_quantile, boundary_quantile, unrelated_quantile = (
        np.quantile(v, 0.75) for v in (inner_steps, boundary_steps, unrelated_steps)
    )
    if not boundary_quantile <= min(1.5 * inner_quantile, unrelated_quantile / 2):
        return None
    return WindowChain(n, np.append(boundary_steps <= np.quantile(inner_steps, 0.999), False))


def count_overlapping_neighbors(rows: Array) -> int:
    """Count the following rows that share entries with a row, even if rescaled or noisy."""
    n, sample_indices = rows.shape[1], np.arange(0, len(rows) - 1, max(len(rows) // 200, 1))
    if n < 2 * PREFIX_LENGTH:
        return 0
    # Centred first differences ignore an offset, and any shape that all rows share.
    differences, next_differences = (
        np.diff(rows[indices]) - np.diff(rows[indices]).mean(0)
        for indices in (sample_indices, sample_indices + 1)
    )
    for hop in range(1, n - PREFIX_LENGTH):
        first, second = differences[:, hop:], next_differences[:, :-hop]
        norm_products = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
        if np.mean(np.vecdot(first, second) > OVERLAP_CORRELATION * norm_products) > 0.5:
            return (n - 1) // hop
    return 0


def is_stationary(rows: Array) -> bool:
    """Test whether all segments of a row have a similar mean, deviation and roughness."""
    rows = rows[:: max(len(rows) // SAMPLE_ROWS, 1)].astype(float)
    if rows.shape[1] < 2 * PREFIX_LENGTH:
        return False
    differences = np.abs(np.diff(rows))
    deviation = rows.std()
    segment_means = np.array(
        [
            [v.mean() for v in np.array_split(part, 8, 1)]
            for part in (np.abs(rows - rows.mean()), differences)
        ]
    )
    is_uniform = (segment_means.max(1) <= 2 * segment_means.min(1)).all()
    return bool(is_uniform and rows.mean(0).std() < deviation * (0.2 + 2 / np.sqrt(len(rows))))


def is_local(rows: Array) -> bool:
    """Test whether distant entries barely improve the prediction of an entry from near ones."""
    if rows.shape[1] < 1.5 * LONG_LAG_COUNT:
        return False
    windows = sliding_window_view(
        rows[:: max(len(rows) // 500, 1)] - rows.mean(), LONG_LAG_COUNT + 1, 1
    )
    windows = windows[:, :: max(rows.shape[1] // 64, 1)].reshape(-1, LONG_LAG_COUNT + 1)
    covariance = windows.T @ windows
    covariance += 1e-6 * covariance[0, 0] * np.eye(len(covariance))
    short_error, long_error = (
        1 / np.linalg.inv(covariance[:k, :k])[0, 0]
        for k in (SHORT_LAG_COUNT + 1, LONG_LAG_COUNT + 1)
    )
    return bool(long_error > 0.75 * short_error)

"""A partition of the entries of x into groups that are active together."""

from functools import cached_property
from typing import Any

import numpy as np

from sparsefold.common.validation import Array, InputError, require


class Groups:
    """`labels` (n,) holds each entry's group index, counted from 0."""

    def __init__(self, labels: Array) -> None:
        self.labels, self.sizes = labels, np.bincount(labels)

    @staticmethod
    def from_labels(labels: Any, n: int) -> Groups:
        """Convert the `groups` argument: one number or string for each of `n` entries."""
        remedy = f"pass one label for each of the {n} entries, as in [0, 0, 1, 1, 1]"
        try:
            labels = np.asarray(labels)
        except ValueError as error:
            raise InputError(f"groups holds lists of different lengths; {remedy}") from error
        require(labels.size == n, f"groups has shape {labels.shape}; {remedy}")
        require((labels == labels).all(), f"groups contains NaN; {remedy}")
        return Groups(np.unique(labels.ravel(), return_inverse=True)[1].astype(np.int64))

    def tile(self, snapshot_count: int) -> Groups:
        """Return the groups of `snapshot_count` concatenated signals that share a support."""
        return Groups(np.tile(self.labels, snapshot_count))

    @cached_property
    def members(self) -> list[Array]:
        """The entry indices of each group."""
        return np.split(self.order, self.starts[1:])

    @cached_property
    def order(self) -> Array:
        """All entry indices, sorted by group."""
        return np.argsort(self.labels, kind="stable")

    @cached_property
    def starts(self) -> Array:
        """The offset of each group in `order`."""
        return np.cumsum(self.sizes) - self.sizes

    def compute_sums(self, rows: Array) -> Array:
        """Sum over each group: (N, n) to (N, group count)."""
        return np.add.reduceat(rows.take(self.order, -1), self.starts, -1)

    def compute_norms(self, rows: Array) -> Array:
        """Return the ℓ2 norm of each entry's group: (N, n) to (N, n)."""
        return np.sqrt(self.compute_sums(np.square(np.abs(rows)))).take(self.labels, -1)

    def compute_means(self, rows: Array) -> Array:
        """Return the mean of each entry's group: (N, n) to (N, n)."""
        return (self.compute_sums(rows) / self.sizes.astype(rows.dtype)).take(self.labels, -1)

"""Rank-one updates of the inverse of a Gram matrix G, as columns are added and removed."""

from sparsefold.common.validation import Array
from sparsefold.compiled.registry import mark_jitable


@mark_jitable
def add_to_inverse(inverse: Array, count: int, projection: Array, schur_complement: float) -> None:
    """Extend G⁻¹ for a new row g of G. `projection` holds g·G⁻¹ followed by −1."""
    for a in range(count + 1):
        inverse[a, count] = inverse[count, a] = 0
    for a in range(count + 1):
        factor = projection[a].conjugate() * (1 / schur_complement)
        for b in range(count + 1):
            inverse[a, b] += factor * projection[b]


@mark_jitable
def remove_from_inverse(inverse: Array, last: int, removed: int) -> None:
    """Remove the row and column `removed`, and move those at index `last` there."""
    for a in range(last + 1):
        if a != removed:
            factor = inverse[a, removed] * (1 / inverse[removed, removed].real)
            for b in range(last + 1):
                inverse[a, b] -= factor * inverse[removed, b]
    for a in range(last + 1):
        inverse[removed, a] = inverse[last, a]
    for a in range(last + 1):
        inverse[a, removed] = inverse[a, last]

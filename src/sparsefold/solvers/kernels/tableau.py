"""A support, with the quantities needed to evaluate and apply any change of one entry.

For active columns A_S and a ridge λ, Σ = (A_SᴴA_S + λI)⁻¹ and mean = ΣA_Sᴴy. These are the
quantities of Tipping and Faul (2003) for one shared prior variance. A change costs O(k·n).
"""

from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_min, log
from sparsefold.compiled.registry import mark_jitable
from sparsefold.compiled.vectors import (
    add_rows,
    allocate_padded,
    dot,
    fill,
    pad_length,
    set_scaled,
    square_magnitude,
)
from sparsefold.solvers.kernels.gram_inverse import add_to_inverse, remove_from_inverse

MISFIT, LOG_DETERMINANT, RIDGE = range(3)  # indices into `Tableau.scalars`


class ColumnProducts(NamedTuple):
    """The products of A's columns with each other, and scratch space to combine them."""

    gram: Array  # AᴴA, whose row j is aⱼᴴA; empty if it is too large to store
    matrix: Array  # A, if `gram` is empty
    positions: Array  # 0, 1, 2, …
    column: Array  # (m,)
    projection: Array  # (k,)
    row: Array  # (n,)


class Tableau(NamedTuple):
    size: Array  # (1,), the number k of active entries
    support: Array
    mean: Array
    inverse: Array  # Σ
    schur: Array  # (n,), each column's squared norm outside the active span, plus λ
    q: Array  # (n,), Aᴴr
    scalars: Array  # ‖r‖² + λ‖mean‖², log det(A_SᴴA_S/λ + I), and λ

    @staticmethod
    def allocate(max_size: int, n: int, dtype: np.dtype[Any]) -> Tableau:
        return Tableau(
            np.zeros(1, np.int64),
            np.zeros(max_size + 1, np.uint32),
            allocate_padded(max_size + 1, dtype),
            allocate_padded((max_size + 1, max_size + 1), dtype),
            allocate_padded(n, float),
            allocate_padded(n, dtype),
            np.zeros(3),
        )


@mark_jitable
def _multiply_columns(products: ColumnProducts, i: int, j: int) -> complex:
    """Return aᵢᴴaⱼ."""
    if len(products.gram):
        return products.gram[i, j]
    total = 0 * products.row[0]
    for row in range(len(products.matrix)):
        total += products.matrix[row, i].conjugate() * products.matrix[row, j]
    return total


@mark_jitable
def combine_gram_rows(products: ColumnProducts, support: Array, weights: Array, count: int) -> None:
    """Set `products.row` to Σ weightsᵢ·aᵢᴴA over the first `count` entries of `support`."""
    fill(products.row, 0)
    if len(products.gram):
        add_rows(products.row, products.gram, support, weights, count)
        return
    m = len(products.matrix)
    for row in range(m):
        products.column[row] = 0
        for i in range(count):
            products.column[row] += weights[i] * products.matrix[row, support[i]].conjugate()
    add_rows(products.row, products.matrix, products.positions, products.column, m)


@mark_jitable
def clear_tableau(tableau: Tableau, b: Array, ridge: float) -> None:
    """Reset `tableau` to the empty support, for b = Aᴴy and ‖y‖ = 1."""
    scalars, tableau.size[0] = tableau.scalars, 0
    scalars[MISFIT], scalars[LOG_DETERMINANT], scalars[RIDGE] = 1, 0, ridge
    fill(tableau.schur, 1 + ridge)
    set_scaled(tableau.q, 1.0, b)


@mark_jitable
def add_entry(tableau: Tableau, products: ColumnProducts, j: int) -> None:
    k, ridge = tableau.size[0], tableau.scalars[RIDGE]
    projection, row = products.projection, products.row
    for i in range(k):
        row[i] = _multiply_columns(products, j, tableau.support[i])
    fill(projection[: pad_length(k)], 0)
    add_rows(projection[: pad_length(k)], tableau.inverse, products.positions, row, k)
    schur = clip_min(1 + ridge - dot(projection[:k], row), ridge)
    value = tableau.q[j] * (1 / schur)
    tableau.scalars[MISFIT] -= square_magnitude(value) * schur
    tableau.scalars[LOG_DETERMINANT] += log(schur / ridge)
    tableau.support[k], tableau.mean[k], tableau.size[0], projection[k] = j, 0, k + 1, -1
    for i in range(k + 1):
        tableau.mean[i] -= projection[i].conjugate() * value
    add_to_inverse(tableau.inverse, k, projection, schur)
    combine_gram_rows(products, tableau.support, projection, k + 1)
    for column in range(len(row)):
        remainder = tableau.schur[column] - square_magnitude(row[column]) * (1 / schur)
        tableau.schur[column] = clip_min(remainder, ridge)
        tableau.q[column] += row[column].conjugate() * value


@mark_jitable
def remove_entry(tableau: Tableau, products: ColumnProducts, i: int) -> None:
    """Remove the active entry at position `i`, and move the last one there."""
    last, schur, row = tableau.size[0] - 1, 1 / tableau.inverse[i, i].real, products.row
    value = tableau.mean[i] * schur
    tableau.scalars[MISFIT] += square_magnitude(value) / schur
    tableau.scalars[LOG_DETERMINANT] -= log(schur / tableau.scalars[RIDGE])
    combine_gram_rows(products, tableau.support, tableau.inverse[i], last + 1)
    for column in range(len(row)):
        tableau.schur[column] += square_magnitude(row[column]) * schur
        tableau.q[column] += row[column].conjugate() * value
    tableau.schur[tableau.support[i]], tableau.q[tableau.support[i]] = schur, value
    for a in range(last + 1):
        tableau.mean[a] -= tableau.inverse[a, i] * value
    remove_from_inverse(tableau.inverse, last, i)
    tableau.support[i], tableau.mean[i] = tableau.support[last], tableau.mean[last]
    tableau.size[0] = last


@mark_jitable
def copy_tableau(destination: Tableau, source: Tableau) -> None:
    k = destination.size[0] = source.size[0]
    for i in range(k):
        destination.support[i], destination.mean[i] = source.support[i], source.mean[i]
        set_scaled(destination.inverse[i], 1.0, source.inverse[i, :k])
    set_scaled(destination.schur, 1.0, source.schur)
    set_scaled(destination.q, 1.0, source.q)
    set_scaled(destination.scalars, 1.0, source.scalars)

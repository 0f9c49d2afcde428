"""Conjugate gradients for a batch of systems, on NumPy arrays or tensors."""

from collections.abc import Callable
from typing import Any

from sparsefold.common.namespaces import get_namespace

ROUNDING_MARGIN = 10  # in units of eps: a relative residual below this is rounding error


def solve_conjugate_gradients(
    apply_normal: Callable[[Any], Any], rhs: Any, ridge: Any, max_iterations: int, tolerance: float
) -> Any:
    """Solve (M + ridge·I) x = rhs for each row, where `apply_normal` multiplies by M ⪰ 0.

    It stops when every ‖residual‖ ≤ tolerance·‖rhs‖. With `tolerance=0` it runs `max_iterations`
    and never reads a value, so a GPU need not wait for the host.
    """
    xp = get_namespace(rhs)

    def compute_inner_products(a: Any, b: Any) -> Any:
        return xp.real(xp.linalg.vecdot(a, b))[..., None]

    x, residual, direction = xp.zeros_like(rhs), rhs, rhs
    initial = energy = compute_inner_products(rhs, rhs)
    limits = xp.finfo(energy.dtype)
    target = max(tolerance, ROUNDING_MARGIN * limits.eps) ** 2 * initial
    for _ in range(max_iterations):
        is_active = energy > target
        if tolerance and not xp.any(is_active):
            break
        product = apply_normal(direction) + ridge * direction
        curvature = compute_inner_products(direction, product)
        step = is_active * energy / (curvature + limits.smallest_normal)
        x, residual = x + step * direction, residual - step * product
        previous, energy = energy, compute_inner_products(residual, residual)
        direction = residual + is_active * energy / (previous + limits.smallest_normal) * direction
    return x

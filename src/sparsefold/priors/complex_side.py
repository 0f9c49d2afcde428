"""The ℓ1-ℓ1 penalty θ(|x| + |x − w|) for complex x and w, entry by entry.

Its dual variable is a + b, where a and b are the subgradients of the two terms, and |a|, |b| ≤ θ.
Both functions rotate the complex plane so that w is real and positive.
"""

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.priors.prox import project_dual_by_norm


def project_dual(v: Array, side: Array, threshold: Array) -> Array:
    """Return `v` minus its proximal point. Unless that point is 0 or `side`, it is bisected."""
    distance, phase = np.abs(side), _compute_phase(side)
    rotated = v * phase.conj()
    dual = np.where(distance > 0, v, project_dual_by_norm(v, np.abs(v), 2 * threshold))
    is_open = (distance > 0) & (np.abs(rotated + threshold) > threshold)  # x is not 0
    is_side = is_open & (np.abs(rotated - distance - threshold) <= threshold)
    dual[is_side] = (v - side)[is_side]
    is_open &= ~is_side
    rotated, distance, threshold = rotated[is_open], distance[is_open], threshold[is_open]
    # By symmetry v is in the upper half-plane. Bisect the angle of b, which is that of x − w.
    upper = rotated.real + 1j * np.abs(rotated.imag)
    direction = np.full_like(upper, 1j)
    for step in range(np.finfo(v.dtype).nmant):
        shifted = upper - threshold * direction
        a = project_dual_by_norm(shifted, np.abs(shifted), threshold)
        upper_dual, offset = a + threshold * direction, shifted - a - distance
        is_above = direction.real * offset.imag.clip(min=0) > direction.imag * offset.real
        rotation = v.dtype.type(np.exp(1j * np.pi / 2 ** (step + 2)))
        direction *= np.where(is_above, rotation, rotation.conjugate())
    dual[is_open] = np.where(rotated.imag < 0, upper_dual.conj(), upper_dual) * phase[is_open]
    return dual


def evaluate_conjugate(dual: Array, side: Array, threshold: Array) -> Array:
    """Return the minimum of Re(conj(b)·w) over |b| ≤ θ and |`dual` − b| ≤ θ.

    It lies at the leftmost point of one of the two discs, or where their circles intersect.
    """
    rotated = dual * _compute_phase(side).conj()
    magnitude = np.abs(rotated)
    half_chord = np.sqrt((threshold**2 - magnitude**2 / 4).clip(min=0))
    lowest = rotated.real / 2 - half_chord * np.abs(_compute_phase(rotated).imag)
    lowest = np.where(np.abs(rotated - threshold) <= threshold, rotated.real - threshold, lowest)
    return np.abs(side) * np.where(np.abs(rotated + threshold) <= threshold, -threshold, lowest)


def _compute_phase(values: Array) -> Array:
    return np.where(values == 0, 1, np.sign(values))

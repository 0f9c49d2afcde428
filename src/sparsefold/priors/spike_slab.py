"""The spike-and-slab prior: each entry of x is 0 (the spike) or Gaussian (the slab).

The formulas are element-wise in u = x + N(0, noise). Kernels and PyTorch modules share them.
"""

import math
from typing import Any

from sparsefold.compiled.elementwise import (
    cast_like,
    clip_max,
    clip_min,
    erf,
    exp,
    log,
    sigmoid,
    sqrt,
)
from sparsefold.compiled.registry import mark_jitable

MIN_INCLUSION_PROBABILITY = 0.1  # an entry that is less likely to be active is returned as 0
SIDE_MASK_MARGIN = 3.5  # the excess of log |side|² over its mean at which the mask is ½
SIDE_MASK_SHARPNESS = 2.0  # the mask's slope in log-odds
SQRT_HALF = math.sqrt(0.5)
SQRT_TWO_OVER_PI = math.sqrt(2 / math.pi)

# log p(u | slab)/p(u | spike), and the posterior mean and variance of x given the slab
type SlabMoments = tuple[Any, Any, Any]


@mark_jitable
def logit(probability: Any) -> Any:
    return log(probability / (cast_like(1, probability) - probability))


@mark_jitable
def estimate_slab_variance(mean_square: Any, noise: Any, density: Any) -> Any:
    """Solve mean u² = density·variance + noise for the variance."""
    return clip_min((mean_square - noise) / density, noise * cast_like(0.5, noise))


@mark_jitable
def compute_slab_moments(u: Any, variance: Any, noise: Any) -> SlabMoments:
    """Return the moments for the slab N(0, variance)."""
    half, wiener_gain = cast_like(0.5, u), variance / (variance + noise)
    evidence = u * u * (half * wiener_gain / noise) + half * log(noise / (variance + noise))
    return evidence, u * wiener_gain, wiener_gain * noise


@mark_jitable
def compute_centered_slab_moments(u: Any, center: Any, variance: Any, noise: Any) -> SlabMoments:
    """Return the moments for the slab N(center, variance)."""
    evidence, mean, posterior_variance = compute_slab_moments(u, variance, noise)
    scaled_center = center / (variance + noise)
    return (
        evidence + scaled_center * (u - cast_like(0.5, u) * center),
        mean + scaled_center * noise,
        posterior_variance,
    )


@mark_jitable
def truncate_slab(evidence: Any, mean: Any, variance: Any) -> SlabMoments:
    """Return the moments for the same slab restricted to x ≥ 0."""
    one, half, deviation = cast_like(1, mean), cast_like(0.5, mean), sqrt(variance)
    score = mean / deviation
    t = clip_max(clip_min(score, -3.5), 8.0)  # float32 cannot resolve the tails beyond this range
    mass = one + erf(t * cast_like(SQRT_HALF, t))
    hazard = exp(-half * t * t) / mass * cast_like(SQRT_TWO_OVER_PI, t)
    tail_score = clip_max(score, -3.5)
    evidence = evidence + log(mass) - half * (tail_score * tail_score - cast_like(3.5**2, t))
    mean = deviation * (clip_min(score, -3.5) + hazard)
    return evidence, mean, variance * (one - hazard * (t + hazard))


def compute_side_mask(
    log_energy: Any,
    mean_log_energy: Any,
    margin: Any = SIDE_MASK_MARGIN,
    sharpness: Any = SIDE_MASK_SHARPNESS,
) -> Any:
    """Return a soft mask that is near 1 where log |side|² exceeds its mean by `margin`."""
    return sigmoid((log_energy - mean_log_energy - margin) * sharpness)


@mark_jitable
def compute_expected_squared_error(
    x: Any, u: Any, variance: Any, noise: Any, prior_log_odds: Any
) -> Any:
    """Return E[(x − truth)² | u] for any estimate `x`."""
    evidence, mean, posterior_variance = compute_slab_moments(u, variance, noise)
    error_if_active = (mean - x) * (mean - x) + posterior_variance
    return error_if_active + sigmoid(-evidence - prior_log_odds) * (x * x - error_if_active)

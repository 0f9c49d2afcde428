"""The constants and the stopping rule that the compiled VAMP and the PyTorch VAMP share.

Errors are squared and relative. docs/algorithms.md defines the symbols.
"""

from typing import Any

from sparsefold.compiled.elementwise import clip_min, exp
from sparsefold.compiled.registry import mark_jitable

SINGULAR_VALUE_CUTOFF = 1e-5  # relative to the largest; float32 does not resolve smaller ones
INITIAL_NOISE_RATIO = 0.02  # w/τ, before a residual is available
MIN_NOISE_RATIO = 1e-6  # of w/τ to the smallest s²
MAX_NOISE_RATIO = 1e4  # of w/τ to the largest s²
MAX_LAYERS = 300  # for each signal
DAMPING = 0.85  # the fraction of its update that z takes; coherent matrices oscillate at 1
MIN_ONSAGER = 1e-6  # of α
MAX_ONSAGER = 0.99  # of α, so that 1 / (1 − α) stays bounded
MAX_ONSAGER_TRAINED = 0.9  # the same in a network; saved weights were trained under this bound
MAX_DENSITY = 0.7  # of the estimated fraction of active entries
MIN_DENSITY_OFF_SIDE = 1e-4  # outside the side mask, which may cover every active entry
INITIAL_SIDE_DENSITY = 0.5  # inside the side mask
MIN_SIDE_DENSITY = 0.01  # inside the side mask
MAX_SIDE_DENSITY = 0.999  # inside the side mask; keeps the log-odds finite
EXACT_ERROR = 2e-11  # −107 dB; a signal with a smaller error has converged
HARD_ERROR = 0.12**2  # a signal with a larger error gets MIN_TOLERANCE and VARIANCE_INFLATION
VARIANCE_INFLATION = 1.25  # of τ in each damped layer, or EM attributes the residual to noise
MOVE_ERROR_RATIO = 0.1  # the error is at least this fraction of the last squared update
MAX_LOAD_RATIO = 0.9  # with more active entries for each measurement, any y can be explained
SLOW_LOAD_RATIO = 0.34  # with more for each effective measurement, convergence is slow but steady
TOLERANCE = 0.1  # a signal has converged when its squared update is this fraction of its error
MIN_TOLERANCE = 1e-4  # the lower bound of `compute_tolerance`


@mark_jitable
def compute_tolerance(load_ratio: Any) -> Any:
    """Return the tolerance for `load_ratio` active entries per effective measurement."""
    tolerance = TOLERANCE * exp(-30 * clip_min(load_ratio - SLOW_LOAD_RATIO, 0.0))
    return clip_min(tolerance, MIN_TOLERANCE)


@mark_jitable
def estimate_side_density(active_on_side: Any, side_count: Any) -> Any:
    """Return the unclipped density inside the side mask, with a small pseudo-count."""
    return (active_on_side + 0.01) / (side_count + 0.1)

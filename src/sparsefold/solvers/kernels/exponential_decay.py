"""The non-negative Lasso for an exponential kernel (Friedrich, Zhou and Paninski 2017).

With c = A x, x_t = c_t − g·c_(t−1), so the problem is an isotonic regression of c, solved in one
pass. A pool is a run of samples with no spike after its first. Adjacent pools merge for as long
as they would need x < 0.
"""

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_min
from sparsefold.compiled.kernels import Kernel
from sparsefold.operators.convolution import Convolution

KERNEL_TOLERANCE = 0.01  # the largest deviation from an exponential, relative to the peak
SUM, WEIGHT, DECAY, START = range(4)  # the columns of a pool


def detect_decay(convolution: Convolution) -> tuple[float, float] | None:
    """Return (a, g) if the kernel is a·gᵗ from its centre on, and 0 before it."""
    before, after = np.split(np.append(convolution.kernel, 0), convolution.center)
    if np.iscomplexobj(after) or not after[0] > after[1] > 0:
        return None
    peak, decay = float(after[0]), float(after[1] / after[0])
    deviations = np.append(before, after - peak * decay ** np.arange(len(after)))
    return (peak, decay) if np.abs(deviations).max() < KERNEL_TOLERANCE * peak else None


def solve_decay(y: Array, weights: Array, decay: float) -> Array:
    """Return x ≥ 0 for the kernel `decay`ᵗ. `y`, the penalty's `weights` and x are (N, n)."""
    targets, x = y - weights, np.zeros(y.shape)
    targets[:, :-1] += decay * weights[:, 1:]
    _merge_pools(targets, decay, np.empty((y.shape[1], 4)), x)
    return x


@Kernel
def _merge_pools(targets: Array, decay: float, pools: Array, x_rows: Array) -> None:
    for row in range(len(targets)):
        count = 0
        for t in range(targets.shape[1]):
            total, weight, pool_decay, start = targets[row, t], 1.0, decay, float(t)
            while count:
                previous = pools[count - 1]
                if total * previous[WEIGHT] >= previous[DECAY] * previous[SUM] * weight:
                    break
                total = previous[SUM] + previous[DECAY] * total
                weight = previous[WEIGHT] + previous[DECAY] * previous[DECAY] * weight
                pool_decay, start, count = pool_decay * previous[DECAY], previous[START], count - 1
            pool = pools[count]
            pool[SUM], pool[WEIGHT], pool[DECAY], pool[START] = total, weight, pool_decay, start
            count += 1
        carried = 0.0
        for i in range(count):
            amplitude = clip_min(pools[i, SUM] / pools[i, WEIGHT], 0)
            x_rows[row, int(pools[i, START])] = clip_min(amplitude - carried, 0)
            carried = amplitude * pools[i, DECAY]

"""Run the guided network on measurements in any units, as NumPy arrays or as tensors."""

from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.namespaces import get_namespace
from sparsefold.imaging.reconstruction.imaging_operator import ImagingOperator, OperatorStep
from sparsefold.imaging.reconstruction.unrolling import (
    Reconstruction,
    Stages,
    detach,
    run_stages,
    standardize_guide,
)

STAGE_COUNT = 8
# In deviations: an image with a larger or a negative mean is offset, which suits the network.
MAX_MEAN = 3.0
OFFSET_MEAN = 2.0  # in deviations, after that offset


class Units(NamedTuple):
    """x = offset + scale·x′, where x′ is of order 1. Both are (N, 1)."""

    offset: Any
    scale: Any


def normalize_measurements(operator: ImagingOperator, y: Any) -> tuple[Any, Units]:
    """Return the measurements of x′ in single precision, and its `Units`."""
    xp, y = get_namespace(y), operator.convert_measurements(y)

    def compute_norms(rows: Any) -> Any:
        return xp.linalg.vector_norm(detach(rows), axis=1, keepdims=True)

    peak = xp.max(xp.abs(detach(y)), axis=1, keepdims=True)
    peak = xp.where(peak > 0, peak, 1.0)
    y, offset = y / peak, xp.zeros_like(peak)
    if operator.is_real and operator.measures_mean and operator.support is None:
        response = xp.asarray(operator.flat_response, dtype=y.dtype, device=y.device)
        length = compute_norms(response)
        mean = xp.sum(detach(y) * (response / length), axis=1, keepdims=True) / length
        deviation = compute_norms(y - mean * response) / length
        is_offset = (mean < -0.1 * deviation) | (mean > MAX_MEAN * deviation)
        offset = is_offset * (mean - OFFSET_MEAN * deviation)
        y = y - offset * response
    size = compute_norms(y) + 1e-20
    scale = size / operator.operator.shape[1] ** 0.5
    dtype = xp.float32 if operator.is_real else xp.complex64
    return xp.astype(y / scale, dtype), Units(offset * peak, scale * peak)


def run_network(
    stages: Stages,
    step: OperatorStep,
    guide: Any,
    stage_count: int = STAGE_COUNT,
    start: Any = None,
) -> Reconstruction:
    """Reconstruct the planes of `step`, with a `guide` (planes, 3, h, w) in any units."""
    xp, shape = get_namespace(guide), step.operator.plane_shape
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "f"), (1, 1, *shape))
    probe = xp.asarray(signs, dtype=step.y.dtype, device=guide.device) + xp.zeros_like(guide[:, :1])
    result = run_stages(stages, step, standardize_guide(guide), probe, stage_count, start)
    return result._replace(x=step.apply_constraints(result.x))

"""Transfer detail from a guide, to the extent that the measurements support it.

The guide is measured and decoded like the target. A local linear fit between the two decoded images
then maps the guide's unmeasured component to the target's. The gains may be negative, and they are
near 0 for a blank or unrelated guide.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsefold.imaging.windows import (
    append_derivatives,
    apply_gains,
    compute_unexplained_fraction,
    fit_local_regression,
    interpolate_cells,
    smooth_maps,
)

# Shipped models were trained with these values.
NARROW_CELL = 4  # pixels
WIDE_CELL = 16  # pixels
RIDGE = 0.02  # relative to the regressors' variance
EVIDENCE_CHANNELS = 4  # the detail and the residual of two fits
ENERGY_FLOOR = 1e-20  # makes a flat target count as unexplained


class GuideFeatures(NamedTuple):
    """`evidence` has `EVIDENCE_CHANNELS` channels, and the other maps have one."""

    detail: Tensor  # to add to the decoded target
    unexplained: Tensor  # the RMS of the residual, relative to that of the target's detail
    evidence: Tensor  # the detail and the residual of the wide fit, then those of the narrow fit


def append_brightness_derivatives(guide: Tensor) -> Tensor:
    """Append the gradients and curvature of the brightness to (N, 3, h, w), giving 6 channels."""
    return append_derivatives(guide, guide.mean(1, keepdim=True))


def transfer_detail(decoded: Tensor, guide: Tensor, decoded_guide: Tensor) -> GuideFeatures:
    """Regress the detail of `decoded` (N, 1, h, w) on that of `decoded_guide` (N, 6, h, w)."""
    target, regressors = decoded - smooth_maps(decoded), decoded_guide - smooth_maps(decoded_guide)
    unmeasured = guide - decoded_guide
    evidence = []
    for count, cell in ((6, WIDE_CELL), (3, NARROW_CELL)):
        gains, residual = fit_local_regression(target, regressors, count, cell, RIDGE)
        evidence += [apply_gains(gains, unmeasured[:, :count]), residual]
    detail, residual = evidence[:2]
    fraction = compute_unexplained_fraction(
        residual, target, NARROW_CELL, ENERGY_FLOOR, ENERGY_FLOOR
    )
    fraction = interpolate_cells(fraction, NARROW_CELL, target)
    return GuideFeatures((1 - fraction) * detail, fraction.sqrt(), torch.cat(evidence, 1))

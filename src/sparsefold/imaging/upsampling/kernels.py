"""The blur kernels and sampling phases that the networks model, and the networks' input sizes."""

from typing import Literal, NamedTuple

import numpy as np

from sparsefold.common.validation import Array

GUIDE_BANDS = 4  # input channels for the guide
PRIMARY_BANDS = 2  # of many target bands, the networks restore this many; the rest are regressed
SIDE_MULTIPLE = 16  # pixels; the U-Nets need image sides that are multiples of this
NOISE_FLOOR = 0.01  # relative to the contrast; lower noise is indistinguishable from none


class BlurKernel(NamedTuple):
    prior: float  # its fraction of the training examples
    centered_probability: float  # of sampling at a cell's centre, and not at a pixel as x[::4] does
    sigma: float | None = None  # of a Gaussian, in small pixels


KERNELS = {
    "point": BlurKernel(0.17, 0.1),
    "box": BlurKernel(0.32, 1.0),
    "bicubic": BlurKernel(0.27, 1.0),
    "gaussian 0.35": BlurKernel(0.07, 0.4, 0.35),
    "gaussian 0.5": BlurKernel(0.07, 0.4, 0.5),
    "gaussian 0.2": BlurKernel(0.04, 0.4, 0.2),
    "gaussian 0.75": BlurKernel(0.03, 0.4, 0.75),
    "bilinear": BlurKernel(0.03, 1.0),
}
KERNEL_NAMES = list(KERNELS)
# These are indistinguishable from a box kernel on a scene that is smooth or out of focus.
IS_WIDE_KERNEL = np.isin(
    KERNEL_NAMES, ["gaussian 0.35", "gaussian 0.5", "gaussian 0.75", "bilinear"]
)
KERNEL_PRIOR = np.array([kernel.prior for kernel in KERNELS.values()])
# The estimator is trained on small crops, so it is underconfident on a whole image, and the true
# kernel is seldom a mixture. Its logits are therefore multiplied by this.
INVERSE_TEMPERATURE = 4.0
PROBE_COUNT = 5  # the estimator downsamples the guide with this many kernels, the first of KERNELS

PhaseName = Literal["center", "first pixel", "off-center"]
PHASE_NAMES: tuple[PhaseName, ...] = ("center", "first pixel", "off-center", "off-center")


def list_phases(factor: float) -> tuple[Array, Array]:
    """Return the phases (4,), and their probabilities (kernels, 4) under each kernel.

    A phase is a sample's offset from its cell's centre, in large pixels. In the order of
    `PHASE_NAMES`: the centre, the cell's first pixel, and the pixels after and before the centre.
    """
    half_pixel = 0.5 if factor % 2 == 0 else 0.0
    centered = np.array([[kernel.centered_probability] for kernel in KERNELS.values()])
    probabilities = np.hstack([centered, (1 - centered) * [0.45, 0.5, 0.05]])
    return np.array([0, (1 - factor) / 2, half_pixel, -half_pixel]), probabilities

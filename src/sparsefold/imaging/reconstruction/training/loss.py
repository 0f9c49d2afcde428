"""The loss of the guided network."""

import torch
from torch import Tensor

from sparsefold.imaging.reconstruction.unrolling import Reconstruction

# For images whose RMS is 1. It keeps nearly exact results from dominating the gradient.
MSE_FLOOR = 1.5e-4
VARIANCE_LOSS_WEIGHT = 0.1


def compute_losses(
    result: Reconstruction, truth: Tensor, weights: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the loss, and each image's mean squared error in dB.

    The loss is the mean logarithm of the weighted error, plus the negative Gaussian log-likelihood
    of the pixels' errors under the predicted variance.
    """
    difference = result.x - truth
    squares = (difference * difference.conj()).real
    loss = ((weights * squares).mean((1, 2, 3)) + MSE_FLOOR).log().mean()
    log_ratio = (squares.detach() + 1e-7).log() - result.log_variance
    ratio = log_ratio.clip(max=5).exp() * (1 + (log_ratio - 5).relu())  # linear beyond e⁵
    loss = loss + VARIANCE_LOSS_WEIGHT * (result.log_variance + ratio).mean()
    return loss, 10 * torch.log10(squares.detach().mean((1, 2, 3)) + MSE_FLOOR)

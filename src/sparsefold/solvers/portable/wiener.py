"""The dense alternative to a sparse result: a Gaussian x, with variances fitted to y.

The fit maximises the evidence (MacKay 1992).
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.solvers.problem import Problem

RIDGE_GRID = np.geomspace(1e-12, 1e2, 57)  # noise variance divided by signal variance
PLAUSIBLE_EVIDENCE_LOSS = 2.0  # a smaller loss of log-evidence does not exclude a noise level


class GaussianFit(NamedTuple):
    evidence: Array  # log p(y), up to the same constant as in `support_search`
    max_noise: Array  # the largest plausible noise variance
    ridge: Array
    variance: Array  # of an entry of x


class WienerFilter:
    def __init__(self, problem: Problem) -> None:
        self.svd, self.error_weights = problem.dense.svd, problem.error_weights
        self.ridges = RIDGE_GRID * self.svd.power.mean()
        self.residual_gains = self.ridges / (self.svd.power[:, None] + self.ridges)
        self.log_determinants = -np.log(self.residual_gains).sum(0)
        self.likelihood_scale = 1.0 if problem.prior.is_complex else 0.5

    def fit(self, y: Array, min_noise: Array | float = 0.0) -> GaussianFit:
        """Fit unit-norm rows `y` by maximum likelihood under N(0, variance·AAᴴ + noise·I)."""
        m, rows = y.shape[1], np.arange(len(y))
        energies = np.square(np.abs(y @ self.svd.left.conj()))
        out_of_range = (1 - energies.sum(1, keepdims=True)).clip(min=0)
        raw_misfits = energies @ self.residual_gains + out_of_range + 1e-12
        misfits = np.maximum(raw_misfits, m * np.reshape(min_noise, (-1, 1)))
        deviance = m * (np.log(misfits) + raw_misfits / misfits - 1) + self.log_determinants
        evidence = -self.likelihood_scale * deviance
        best_evidence = evidence.max(1)
        is_plausible = evidence > best_evidence[:, None] - PLAUSIBLE_EVIDENCE_LOSS
        # Where y cannot separate signal from noise, the smallest plausible ridge explains y best.
        index = is_plausible.argmax(1)
        noise, ridge = misfits[rows, index] / m, self.ridges[index]
        return GaussianFit(best_evidence, (misfits * is_plausible).max(1) / m, ridge, noise / ridge)

    def estimate(self, y: Array, fit: GaussianFit) -> tuple[Array, Array]:
        """Return the posterior mean and its weighted squared error."""
        (left, power, right), weights = self.svd, self.error_weights
        gains = power / (power + fit.ridge[:, None])
        x = (y @ left.conj() * gains / np.sqrt(power)) @ right.conj()
        resolved = gains @ (np.square(np.abs(right)) @ weights)
        return x, fit.variance * (weights.sum(dtype=float) - resolved).clip(min=0)

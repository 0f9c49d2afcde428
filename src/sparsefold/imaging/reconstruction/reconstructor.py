"""Reconstruct the images of one operator, one at a time."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import Array, convert_to_array
from sparsefold.imaging.reconstruction.fusion import fuse_with_tv, solve_piecewise_constant
from sparsefold.imaging.reconstruction.gaps import estimate_gaps
from sparsefold.imaging.reconstruction.guides import GUIDE_CHANNELS, prepare_guide
from sparsefold.imaging.reconstruction.imaging_operator import ImagingOperator, OperatorStep
from sparsefold.imaging.reconstruction.inference import normalize_measurements, run_network
from sparsefold.imaging.reconstruction.unrolling import Reconstruction, Stages
from sparsefold.solvers.estimates import Status

NOISY_RIDGE = 0.1  # a larger last ridge means that the network attributes much of y to noise


class Estimate(NamedTuple):
    x: Array  # (n,), or (n, bands)
    variance: Array  # of the error of each entry
    cause: Status  # of a large error, if the error is large


@dataclass(frozen=True)
class Reconstructor:
    """With a `device`, `stages` is a PyTorch module on it. The rest are `reconstruct`'s options."""

    operator: ImagingOperator
    stages: Stages
    device: str | None
    method: str
    noise: float | None
    nonnegative: bool

    def solve(self, y: Array, guides: Array | None) -> Estimate:
        """Reconstruct from `y` (m,), with `guides` (planes, h, w, bands) in any units."""
        operator = self.operator
        if not y.any():
            zeros = np.zeros(math.prod(operator.shape))
            return Estimate(zeros, zeros, Status.OK)
        if guides is None:
            guide = np.zeros((operator.plane_count, GUIDE_CHANNELS, *operator.plane_shape), "f")
        else:
            guide = np.stack([prepare_guide(each) for each in guides])
        rows, units = normalize_measurements(operator, y[None].astype(np.result_type(y, float)))
        lower_bound = (-units.offset / units.scale).astype("f") if self.nonnegative else None
        step = OperatorStep(operator, rows, lower_bound)
        gaps = estimate_gaps(step)
        x, log_variance, ridge = self._run_network(step, guide, gaps and gaps.start)
        variance = np.exp(log_variance) + (gaps.variance if gaps else 0)
        max_residual = step.compute_residual(x)
        if self.noise is not None:
            max_residual = self.noise * math.sqrt(len(y)) / (operator.norm * units.scale.item())
        exact = solve_piecewise_constant(step, x, variance) if ridge.max() < NOISY_RIDGE else None
        x, variance = exact or fuse_with_tv(step, x, variance, guide, max_residual, self.method)
        if self.noise is not None:
            x = step.limit_residual(x, max_residual)
        x = (units.offset + units.scale * operator.to_rows(x))[0]
        variance = (units.scale**2 * operator.to_rows(variance))[0]
        cause = Status.NOISY if ridge.mean() > NOISY_RIDGE else Status.UNDERSAMPLED
        if not operator.measures_mean:
            variance, cause = variance + np.mean(np.abs(x) ** 2), Status.UNDERSAMPLED
        if operator.support is not None:
            variance = variance * operator.support
        return Estimate(x.clip(min=0) if self.nonnegative else x, variance, cause)

    def solve_bands(self, y: Array, guides: Array | None) -> Estimate:
        """Reconstruct the bands `y` (bands, m) of one image as its principal components.

        The first component has the highest SNR, and becomes the guide of the others.
        """
        y = y.astype(np.result_type(y, float))
        rows, response = self.operator.convert_measurements(y), self.operator.flat_response
        if self.operator.measures_mean:
            rows = rows - (rows @ response.conj().T) * response / np.vdot(response, response)
        vectors = np.linalg.eigh(rows @ rows.conj().T)[1][:, ::-1]
        vectors = vectors * np.where(vectors.real.sum(0) < 0, -1, 1)
        components, signed = vectors.conj().T @ y, replace(self, nonnegative=False)
        first = signed.solve(components[0], guides)
        guides = self.operator.to_planes(first.x)[:, 0, ..., None]
        estimates = [first, *(signed.solve(row, guides) for row in components[1:])]
        x = np.column_stack([estimate.x for estimate in estimates]) @ vectors.T
        variance = np.column_stack([each.variance for each in estimates]) @ np.abs(vectors.T) ** 2
        return Estimate(x.clip(min=0) if self.nonnegative else x, variance, first.cause)

    def _run_network(self, step: OperatorStep, guide: Array, start: Array | None) -> Reconstruction:
        if self.device is None:
            return run_network(self.stages, step, guide, start=start)
        import torch

        def move(array: Array | None) -> Any:
            return None if array is None else torch.tensor(array, device=self.device)

        step = OperatorStep(self.operator, move(step.y), move(step.lower_bound))
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result = run_network(self.stages, step, move(guide), start=move(start))
        return Reconstruction(*(convert_to_array(tensor, "x") for tensor in result))

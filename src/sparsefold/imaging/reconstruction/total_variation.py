"""Total variation (TV), and directional TV for a guide.

It minimises Σ‖(I − ξξᵀ)∇x‖ over pixels subject to ‖A x − y‖ ≤ ε, where ξ = ∇g / √(‖∇g‖² + η²) for a
guide g, and ξ = 0 without one. The solver is the primal-dual method with a circulant metric
M ⪰ AᴴA + ρ∇ᵀ∇, so an iteration takes one product with A and one with Aᴴ:

    q ← shrink(q + A x̄ − y, ε),  p ← clip(p + ρ K x̄, ρθ),  x ← x − M⁻¹(Aᴴq + Kᵀp)

Here K is the penalised gradient, and x̄ = 2x − x_previous. ρ and θ affect only the convergence.
"""

import math

import numpy as np
from scipy import fft, ndimage

from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.validation import Array
from sparsefold.imaging.reconstruction.imaging_operator import OperatorStep
from sparsefold.operators.rows import draw_gaussian_rows

EDGE_THRESHOLD = 0.02  # η, relative to the range of the guide
GRADIENT_STEP = 2.0  # ρ, relative to the RMS eigenvalue of AᴴA
THRESHOLD = 1.5  # θ, relative to the RMS gradient of the start
POWER_ITERATIONS = 8
METRIC_MARGIN = 1.15  # the power method approaches the largest eigenvalue from below


def compute_gradient(images: Array) -> Array:
    """Return forward differences down and across, stacked, and 0 at the far borders."""
    gradient = np.zeros((2, *images.shape), images.dtype)
    np.subtract(images[..., 1:, :], images[..., :-1, :], out=gradient[0, ..., :-1, :])
    np.subtract(images[..., 1:], images[..., :-1], out=gradient[1, ..., :-1])
    return gradient


def compute_edge_directions(guide: Array) -> Array:
    """Return ξ for `guide` (planes, 3, h, w), from its steepest channel at each pixel."""
    gradient = compute_gradient(guide / (np.ptp(guide, axis=(1, 2, 3), keepdims=True) + 1e-20))
    steepest = np.square(gradient).sum(0, keepdims=True).argmax(2, keepdims=True)
    gradient = np.take_along_axis(gradient, steepest, 2)
    return gradient / np.sqrt(np.square(gradient).sum(0) + EDGE_THRESHOLD**2)


def compute_alignment(x: Array, directions: Array) -> float:
    """Return how well the edges of x follow `directions`: 0 if unrelated, 1 if all are parallel."""
    gradient = compute_gradient(x)
    along, across = (
        compute_magnitudes(_project(gradient, field)).sum()
        for field in (directions, np.stack([directions[1], -directions[0]]))
    )
    return float(1 - along / across) if across else 0.0


def compute_magnitudes(field: Array) -> Array:
    return np.sqrt((field * field.conj()).real.sum(0))


class TvSolver:
    """Iterates on the one image of `step` from `start`, with ε = `max_residual` and ξ."""

    def __init__(
        self, step: OperatorStep, start: Array, max_residual: float, directions: Array | None
    ) -> None:
        self.step, self.operator, self.directions = step, step.operator, directions
        self.y, self.max_residual = step.y, max_residual
        self.x = self.previous = start
        self.data_dual, self.gradient_dual = np.zeros_like(self.y), np.zeros_like([start, start])
        self.gradient_step, self.inverse_metric = self._fit_metric()
        self.threshold = (
            THRESHOLD * math.sqrt(np.mean(np.abs(compute_gradient(start)) ** 2)) + 1e-12
        )

    def iterate(self, iteration_count: int, is_used: Array | bool = True) -> Array:
        """Continue with the measurements where `is_used` is true, and return x."""
        bound = self.gradient_step * self.threshold
        for _ in range(iteration_count):
            raise_if_cancelled()
            extrapolated = 2 * self.x - self.previous
            self.data_dual += self._forward(extrapolated) - self.y
            self.data_dual *= is_used
            length = float(np.linalg.norm(self.data_dual))
            self.data_dual *= 1 - self.max_residual / length if length > self.max_residual else 0
            gradient = compute_gradient(self.gradient_step * extrapolated)
            self.gradient_dual += _project(gradient, self.directions)
            self.gradient_dual *= bound / np.maximum(compute_magnitudes(self.gradient_dual), bound)
            descent = self._adjoint(self.data_dual)
            descent += _apply_gradient_adjoint(_project(self.gradient_dual, self.directions))
            self.previous = self.x
            self.x = self.step.apply_constraints(
                self.x - self._filter(descent, self.inverse_metric)
            )
        return self.x

    def _forward(self, x: Array) -> Array:
        return self.operator.operator.forward(self.operator.to_rows(x))

    def _adjoint(self, y: Array) -> Array:
        return self.operator.to_planes(self.operator.operator.adjoint(y))

    def _filter(self, images: Array, response: Array) -> Array:
        if np.iscomplexobj(images):
            return fft.ifft2(fft.fft2(images) * response, overwrite_x=True)
        spectrum = fft.rfft2(images)
        spectrum *= response[:, : spectrum.shape[-1]]
        return fft.irfft2(spectrum, images.shape[-2:], overwrite_x=True)

    def _fit_metric(self) -> tuple[float, Array]:
        """Return ρ and the spectrum of M⁻¹, from the response of AᴴA to noise."""
        x = self.x
        noise = draw_gaussian_rows(np.random.default_rng(0), (1, x.size), x.dtype).reshape(x.shape)
        probe = fft.ifft2(np.exp(1j * np.angle(fft.fft2(noise))), norm="ortho")  # a flat spectrum
        probe = probe.real if self.operator.is_real else probe
        response = np.abs(fft.fft2(self._adjoint(self._forward(probe)), norm="ortho")).max((0, 1))
        gradient_step = GRADIENT_STEP * float(np.square(response).mean() ** 0.5)
        envelope = ndimage.uniform_filter(
            ndimage.maximum_filter(response, 5, mode="wrap"), 3, mode="wrap"
        )
        rows, columns = (4 * np.sin(np.pi * fft.fftfreq(n)) ** 2 for n in x.shape[2:])
        metric = envelope + gradient_step * (rows[:, None] + columns + 0.01)
        inverse, vector = (1 / metric).astype(np.float32), probe + 1
        for _ in range(POWER_ITERATIONS):
            vector = vector / np.linalg.norm(vector)
            product = self._adjoint(self._forward(vector))
            product += gradient_step * _apply_gradient_adjoint(compute_gradient(vector))
            vector = self._filter(product, inverse)
        return gradient_step, inverse / (METRIC_MARGIN * float(np.linalg.norm(vector)))


def _project(field: Array, directions: Array | None) -> Array:
    return field if directions is None else field - directions * (directions * field).sum(0)


def _apply_gradient_adjoint(field: Array) -> Array:
    result = -field.sum(0)
    result[..., 1:, :] += field[0, ..., :-1, :]
    result[..., 1:] += field[1, ..., :-1]
    return result

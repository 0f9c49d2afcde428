"""Robust fits of Lambert's law, o = s (l·b), to a sample of pixels.

o is an observation, s and l are the light's strength and direction, and b is albedo times normal.
The lights are fitted by Gauss-Newton steps that eliminate each pixel's b, as bundle adjustment
eliminates points. Alternating minimisation would take hundreds of iterations.
"""

from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.photometric.lights import normalize_vectors

SHADOW_THRESHOLD = 0.15  # fraction of a pixel's level; dimmer observations may be shadowed
MISFIT_FLOOR = 1e-4  # fraction of a pixel's level; a smaller misfit is rounding error
OUTLIER_SCALE = 2.0  # typical residuals at which an observation's weight falls to 1/4
REWEIGHTING_STEPS = 6  # of iteratively reweighted least squares
MIN_USABLE = 4  # observations of a pixel; three fit any lights exactly
# Effective sample size against the prior. Errors from gloss and interreflection are correlated, so
# they do not average out over more pixels.
INDEPENDENT_PIXELS = 16
MAX_STEP = 0.5  # of a log strength, or of a direction in radians
STEP_TOLERANCE = 1e-4  # a smaller step, in the units of MAX_STEP, ends the fit
LOG_STRENGTH_PRIOR_STD = 0.5  # prior standard deviation of an unknown log strength


class LambertianFit(NamedTuple):
    """A fit to observations (q, pixels), which `values` holds divided by each pixel's level."""

    log_strengths: Array  # (q,)
    directions: Array  # (q, 3)
    values: Array
    usable: Array
    predicted: Array
    scaled_normals: Array  # (pixels, 3)

    @property
    def residual(self) -> Array:
        return self.values - self.predicted

    @property
    def misfit(self) -> float:
        return float(compute_typical_residual(self.residual, self.usable))

    @property
    def misfits(self) -> Array:
        """The typical residual of each image, (q,)."""
        return compute_typical_residual(self.residual, self.usable, 1)


def compute_typical_residual(residual: Array, usable: Array, axis: int | None = None) -> Array:
    """Return mean(√|r|)² over usable residuals r: as robust as a median, but smoother."""
    root_sum = (np.sqrt(np.abs(residual)) * usable).sum(axis)
    return (root_sum / np.maximum(usable.sum(axis), 1)) ** 2 + MISFIT_FLOOR


def compute_level(observed: Array) -> Array:
    """Return each pixel's level: its typical observation, mean(√o)² over the lights."""
    return np.sqrt(observed).mean(0) ** 2 + np.finfo(observed.dtype).tiny


def find_usable_observations(observed: Array, clipped: Array) -> Array:
    """Mask the unshadowed, unsaturated observations of pixels that have MIN_USABLE of them."""
    usable = (observed > SHADOW_THRESHOLD * compute_level(observed)) & ~clipped
    return usable & (usable.sum(0) >= MIN_USABLE)


def fit_normals(
    observed: Array, usable: Array, log_strengths: Array, directions: Array
) -> LambertianFit:
    """Fit b for fixed lights, by iteratively reweighted least squares."""
    observed = observed / np.exp(log_strengths)[:, None]
    values = observed / compute_level(observed)
    weights = usable / (1 + (values / 2) ** 4)
    for _ in range(REWEIGHTING_STEPS):
        scaled_normals = _solve_weighted(directions, weights, values)
        predicted = directions @ scaled_normals.T
        weights = _compute_weights(values - predicted, usable)
    return LambertianFit(log_strengths, directions, values, usable, predicted, scaled_normals)


def fit_unknown_strengths(
    observed: Array, usable: Array, directions: Array, step_count: int
) -> LambertianFit:
    """Fit the light strengths, initialised from the brightness of each image."""
    values = observed / compute_level(observed)
    brightness = ((np.sqrt(values) * usable).sum(1) + 1) / (usable.sum(1) + 1)
    # Remove the part of an image's brightness that its light's direction explains.
    shading = np.sqrt(directions[:, 2].clip(min=0.1))
    log_strengths = 2 * np.log(brightness / shading)
    start = fit_normals(observed, usable, log_strengths - log_strengths.mean(), directions)
    return fit_lights(start, LOG_STRENGTH_PRIOR_STD, step_count=step_count)


def fit_lights(
    start: LambertianFit, strength_std: float, direction_std: float = 0.0, step_count: int = 8
) -> LambertianFit:
    """Return the MAP lights under a Gaussian prior centred on `start`.

    The directions stay fixed if `direction_std` is 0.
    """
    fit, light_count = start, len(start.directions)
    # Each light's parameters: its log strength and, optionally, offsets along two tangents.
    tangent = normalize_vectors(np.cross(start.directions, [0.0, 1.0, 1e-3]))
    tangents = np.stack([tangent, np.cross(start.directions, tangent)], 1)
    tangents = tangents if direction_std else tangents[:, :0]
    deviations = np.array([strength_std, *[direction_std] * tangents.shape[1]])
    precision = np.tile(deviations**-2.0, light_count)
    offsets = np.zeros((light_count, len(deviations)))
    for _ in range(step_count):
        basis = np.concatenate([fit.directions[:, None], tangents], 1)
        hessian, gradient = _build_normal_equations(fit, basis)
        step = np.linalg.solve(hessian + np.diag(precision), gradient - precision * offsets.ravel())
        offsets += step.reshape(light_count, -1).clip(-MAX_STEP, MAX_STEP)
        log_strengths = start.log_strengths + offsets[:, 0] - offsets[:, 0].mean()
        directions = normalize_vectors(start.directions + (offsets[:, 1:, None] * tangents).sum(1))
        values = start.values * np.exp(start.log_strengths - log_strengths)[:, None]
        scaled_normals = _solve_weighted(
            directions, _compute_weights(fit.residual, fit.usable), values
        )
        predicted = directions @ scaled_normals.T
        fit = LambertianFit(
            log_strengths, directions, values, fit.usable, predicted, scaled_normals
        )
        if np.abs(step).max() < STEP_TOLERANCE:
            break
    return fit


def _build_normal_equations(fit: LambertianFit, basis: Array) -> tuple[Array, Array]:
    """Return the Schur complement and gradient for moving each light along `basis` (q, k, 3)."""
    residual, (light_count, parameter_count, _) = fit.residual, basis.shape
    weights = _compute_weights(residual, fit.usable)
    jacobian = basis @ fit.scaled_normals.T
    weighted = jacobian * weights[:, None]
    whitening = np.linalg.inv(np.linalg.cholesky(_compute_gram(fit.directions, weights)))
    whitened = np.tensordot(fit.directions, whitening.T, 1)[:, None]  # (q, 1, 3, pixels)
    coupling = (weighted[:, :, None] * whitened).reshape(light_count * parameter_count, -1)
    hessian, diagonal = -(coupling @ coupling.T), np.arange(light_count)
    blocks = hessian.reshape(light_count, parameter_count, light_count, parameter_count)
    blocks[diagonal, :, diagonal] += weighted @ jacobian.mT
    gradient = (weighted @ residual[..., None]).ravel()
    gradient -= coupling @ (whitened[:, 0] * (weights * residual)[:, None]).sum(0).ravel()
    information = INDEPENDENT_PIXELS / (max(int(fit.usable.any(0).sum()), 1) * fit.misfit**2)
    return information * hessian, information * gradient


def _compute_weights(residual: Array, usable: Array) -> Array:
    """Return Geman-McClure weights, scaled by the typical residual of the pixel and the image.

    The image's scale keeps the weights of a badly wrong light large enough to correct it.
    """
    pixel_scale, light_scale = (compute_typical_residual(residual, usable, axis) for axis in (0, 1))
    variance = (pixel_scale**2 + light_scale[:, None] ** 2) / 2
    relative_precision = compute_typical_residual(residual, usable) ** 2 / variance
    return usable * relative_precision / (1 + residual**2 / (OUTLIER_SCALE**2 * variance)) ** 2


def _compute_gram(directions: Array, weights: Array) -> Array:
    outer = (directions[:, :, None] * directions[:, None]).reshape(-1, 9)
    ridge = 1e-9 * weights.sum(0) + 1e-30
    return (weights.T @ outer).reshape(-1, 3, 3) + ridge[:, None, None] * np.eye(3)


def _solve_weighted(directions: Array, weights: Array, values: Array) -> Array:
    moments = (weights * values).T @ directions
    return np.linalg.solve(_compute_gram(directions, weights), moments[..., None])[..., 0]

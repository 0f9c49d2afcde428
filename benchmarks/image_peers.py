"""Classical baselines for the image models, with and without the guide.

Every task is linear in the image. Images are (h, w) and guides (h, w, 3), both scaled to [0, 1].
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from skimage import restoration
from upsampling_peers import apply_guided_filter, fit_local_gains


@dataclass(frozen=True)
class ImageProblem:
    guide: np.ndarray
    initial_estimate: np.ndarray  # the linear estimate of the target
    estimate_linearly: Callable | None  # measures any image, and returns its linear estimate
    project: Callable | None  # onto the images with these measurements; None with noise


def compute_linear_estimate(problem):
    return problem.estimate_linearly(problem.initial_estimate)


def regress_on_guide(problem, size, ridge, fraction):
    """Add a `fraction` of the guide's unmeasured detail, mapped by local linear regression."""
    guide_estimate = problem.estimate_linearly(problem.guide).astype(float)
    gains = fit_local_gains(guide_estimate, problem.initial_estimate[..., None], size, ridge)[
        ..., 0
    ]
    return problem.project(
        problem.initial_estimate + fraction * np.vecdot(problem.guide - guide_estimate, gains)
    )


def compute_gradients(image):
    vertical, horizontal = np.zeros((2, *image.shape), "f")
    vertical[:-1], horizontal[:, :-1] = np.diff(image, axis=0), np.diff(image, axis=1)
    return np.stack([vertical, horizontal])


def solve_total_variation(problem, weight, edge=np.inf, iterations=150):
    """Directional TV (Ehrhardt and Betcke 2016) by Chambolle and Pock's method.

    Gradients parallel to the guide's cost little where its gradient exceeds `edge`. Without noise
    the measurements are a constraint, and `weight` only sets the step sizes.
    """
    direction = compute_gradients(problem.guide.mean(2))
    direction /= np.sqrt(edge**2 + np.square(direction).sum(0))

    def attenuate_along_guide(field):
        return field - direction * (direction * field).sum(0)

    x = extrapolated = initial_estimate = problem.initial_estimate.astype("f")
    dual, step = np.zeros_like(direction), 8**-0.5
    for _ in range(iterations):
        dual += step * attenuate_along_guide(compute_gradients(extrapolated))
        dual /= np.maximum(np.hypot(*dual) / weight, 1)
        vertical, horizontal = attenuate_along_guide(dual)
        point = x + step * (
            vertical - np.roll(vertical, 1, 0) + horizontal - np.roll(horizontal, 1, 1)
        )
        next_x = (
            problem.project(point)
            if problem.project
            else (point + step * initial_estimate) / (1 + step)
        )
        x, extrapolated = next_x, 2 * next_x - x
    return x


def denoise_non_local_means(problem, strength, size):
    sigma = restoration.estimate_sigma(problem.initial_estimate)
    return restoration.denoise_nl_means(
        problem.initial_estimate, size, 9, strength * sigma, sigma=sigma
    )


def denoise_joint_non_local_means(problem, strength, guide_weight):
    """Denoise with the guide as extra channels, which helps to find similar patches."""
    sigma = restoration.estimate_sigma(problem.initial_estimate)
    stack = np.dstack([problem.initial_estimate, guide_weight * problem.guide])
    return restoration.denoise_nl_means(stack, 3, 7, strength * sigma, channel_axis=2)[..., 0]


def denoise_guided_filter(problem, radius, ridge):
    return apply_guided_filter(problem.initial_estimate.astype("f"), problem.guide, radius, ridge)


def create_grid(*axes):
    return list(product(*axes))


EDGE_THRESHOLDS = (0.01, 0.03, 0.1)  # guide gradients, as fractions of the range
# For each task: the unguided peers and the guided peers, each with its parameter grid.
NOISELESS_PEERS = (
    {
        "plain estimate": (compute_linear_estimate, create_grid()),
        "total variation": (solve_total_variation, create_grid((0.0001, 0.0003, 0.001, 0.003))),
    },
    {
        "local regression": (
            regress_on_guide,
            create_grid((5, 9), (1e-4, 1e-3, 1e-2), (0.3, 0.6, 0.9)),
        ),
        "directional TV": (
            solve_total_variation,
            create_grid((0.0003, 0.001, 0.003), EDGE_THRESHOLDS),
        ),
    },
)
DENOISING_PEERS = (
    {
        "total variation": (solve_total_variation, create_grid((0.03, 0.045, 0.06, 0.08))),
        "non-local means": (denoise_non_local_means, create_grid((0.4, 0.6, 0.8), (5, 7))),
    },
    {
        "directional TV": (
            solve_total_variation,
            create_grid((0.06, 0.1, 0.15), (0.005, 0.01, 0.03)),
        ),
        "guided filter": (denoise_guided_filter, create_grid((1, 2, 3), (1e-4, 1e-3, 1e-2))),
        "joint non-local means": (
            denoise_joint_non_local_means,
            create_grid((0.5, 0.8, 1.2), (1, 2, 4)),
        ),
    },
)

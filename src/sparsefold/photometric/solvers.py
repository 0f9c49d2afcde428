"""Methods that fit o = L b + e for lights L (q, 3), where e holds shadows and highlights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsefold.common.extras import report_missing_extras
from sparsefold.common.parallel import partition_rows, run_in_threads
from sparsefold.common.validation import Array
from sparsefold.photometric.inference import estimate_normals

CHUNK_OBSERVATIONS = 200_000  # bounds the memory of one thread
L1_ITERATIONS = 100  # of iteratively reweighted least squares


class TileObservations(NamedTuple):
    """The pixels of `mask` (h, w) in one tile. `output_mask` is False for those of the halo."""

    observed: Array  # (q, pixels), of order 1
    clipped: Array  # (q, pixels)
    mask: Array
    output_mask: Array  # (pixels,)


class NormalFit(NamedTuple):
    """The fit at the pixels of `TileObservations.output_mask`."""

    scaled_normals: Array  # b, (3, pixels)
    error: Array  # the expected error of its direction in radians, (pixels,)
    weights: Array  # the robust weight of each observation, (q, pixels)


type TileFitter = Callable[[TileObservations], NormalFit]
type PixelFitter = Callable[[Array], Array]  # from observations (pixels, q) to b (pixels, 3)


def build_network_fitter(lights: Array) -> TileFitter:
    def fit_tile(tile: TileObservations) -> NormalFit:
        scaled_normals, error, weights = estimate_normals(
            tile.observed, tile.clipped, lights, tile.mask, tile.output_mask
        )
        return NormalFit(scaled_normals, error[0], weights)

    return fit_tile


def build_least_squares_solver(lights: Array) -> PixelFitter:
    inverse = np.linalg.pinv(lights)
    return lambda observed: observed @ inverse.T


def build_l1_solver(lights: Array) -> PixelFitter:
    """Return a solver of min ‖o − L b‖₁, by iteratively reweighted least squares."""
    outer, inverse = (lights[:, :, None] * lights[:, None]).reshape(-1, 9), np.linalg.pinv(lights)

    def fit_pixels(observed: Array) -> Array:
        scaled_normals = observed @ inverse.T
        floor = 1e-7 * np.abs(observed).max(1, keepdims=True).astype(float) + 1e-300
        for _ in range(L1_ITERATIONS):
            weights = floor / np.maximum(np.abs(observed - scaled_normals @ lights.T), floor)
            gram, moments = (weights @ outer).reshape(-1, 3, 3), (weights * observed) @ lights
            scaled_normals = np.linalg.solve(gram, moments[..., None])[..., 0]
        return scaled_normals

    return fit_pixels


@report_missing_extras()
def build_ebt_lista_solver(lights: Array) -> PixelFitter:
    """Train EBT-LISTA-SS for `lights`, which takes a few seconds, and return its solver."""
    from sparsefold.photometric import outliers

    estimate_outliers = outliers.train_outlier_estimator(lights, "ebt-lista-ss")
    fit = build_least_squares_solver(lights)
    return lambda observed: fit(observed - estimate_outliers(observed))


def add_error_estimate(
    build_solver: Callable[[Array], PixelFitter],
) -> Callable[[Array], TileFitter]:
    """Adapt a per-pixel solver to tiles. Its expected error is 2 · typical residual / albedo."""

    def build_fitter(lights: Array) -> TileFitter:
        light_count = len(lights)
        solve_pixels = (build_solver if light_count > 3 else build_least_squares_solver)(lights)

        def fit_tile(tile: TileObservations) -> NormalFit:
            observed = tile.observed.T[tile.output_mask]
            chunks = partition_rows(len(observed), 1, CHUNK_OBSERVATIONS // light_count)
            fits = run_in_threads(lambda chunk: solve_pixels(observed[chunk]), chunks)
            scaled_normals = np.concatenate(fits, dtype=np.float32)
            residual = np.abs(observed - scaled_normals @ lights.T.astype(np.float32))
            # Any three residuals can be fitted to 0, so take the median of the others.
            median_index = min((light_count + 3) // 2, light_count - 1)
            typical_residual = np.partition(residual, median_index, 1)[:, median_index] + 1e-20
            error = 2 * typical_residual / (np.linalg.norm(scaled_normals, axis=1) + 1e-15)
            weights = typical_residual / (typical_residual + residual.T)
            return NormalFit(scaled_normals.T, error, weights)

        return fit_tile

    return build_fitter


METHODS: dict[str, Callable[[Array], TileFitter]] = {
    "default": build_network_fitter,
    "least-squares": add_error_estimate(build_least_squares_solver),
    "l1": add_error_estimate(build_l1_solver),
    "ebt-lista-ss": add_error_estimate(build_ebt_lista_solver),
}

"""Convert observations under near lights to those that distant lights would give.

A light at p illuminates the point x with the vector (p − x) / ‖p − x‖^(1 + falloff). Given an
approximate normal, the ratio of distant to near shading converts a pixel's observations, so every
method supports near lights.
"""

from dataclasses import dataclass, replace

import numpy as np

from sparsefold.common.missing_pixels import fill_missing_pixels
from sparsefold.common.parallel import run_in_threads, split_range
from sparsefold.common.validation import Array
from sparsefold.photometric.image_source import ImageSource, PixelSample
from sparsefold.photometric.lambert import SHADOW_THRESHOLD, compute_level
from sparsefold.photometric.lights import normalize_vectors

MIN_POSITION_MM = 10  # a shorter light vector is interpreted as a direction
COARSE_PIXELS = 4000  # of the height map that gives each pixel's distance to the lights
CHUNK_OBSERVATIONS = 50_000  # bounds the memory of one thread
REWEIGHTING_STEPS = 4  # of iteratively reweighted least squares
MIN_COSINE = 0.05  # keeps the shading ratio finite at the edge of a shadow


def is_position_array(lights: Array) -> bool:
    return bool(np.abs(lights).max(1).min() > MIN_POSITION_MM)


@dataclass(frozen=True)
class NearLights:
    """Point lights at `positions` (q, 3), in millimetres from the image centre at height 0.

    `center` is the image centre as a row and column of the crop. `heights` holds the height in
    millimetres of every `stride`-th pixel.
    """

    positions: Array
    falloff: float
    pixel_size: float
    center: Array
    heights: Array
    stride: int

    @staticmethod
    def create_for_plane(
        source: ImageSource, positions: Array, falloff: float, pixel_size: float
    ) -> NearLights:
        """Return the lights with an initial height map of zeros."""
        stride = source.compute_stride(COARSE_PIXELS)
        center = (np.array(source.image_shape) - 1) / 2 - source.origin
        heights = np.zeros(source.mask[::stride, ::stride].shape)
        return NearLights(positions, falloff, pixel_size, center, heights, stride)

    def select_images(self, selection: Array) -> NearLights:
        return replace(self, positions=self.positions[selection])

    def compute_gains(self, observed: Array, clipped: Array, coordinates: Array) -> Array:
        """Return the factors that convert `observed` (q, pixels) at `coordinates` (pixels, 2)."""
        gains, directions = np.empty_like(observed), normalize_vectors(self.positions)

        def convert_chunk(chunk: slice) -> None:
            lights = self._compute_light_vectors(coordinates[chunk])
            normals = _fit_normals(observed[:, chunk], clipped[:, chunk], lights)
            strength = np.sqrt(np.vecdot(lights, lights))
            near_shading = np.maximum((lights @ normals[..., None])[..., 0], MIN_COSINE * strength)
            gains[:, chunk] = (directions @ normals.T).clip(min=MIN_COSINE) / near_shading.T

        run_in_threads(
            convert_chunk, split_range(len(coordinates), CHUNK_OBSERVATIONS // len(directions))
        )
        return gains

    def update_heights(self, overview: PixelSample, observed: Array) -> NearLights:
        """Return a copy with the heights integrated from `overview`, a sample at `self.stride`."""

        from sparsefold.photometric.height import integrate_normals

        normals, cells = np.zeros((*self.heights.shape, 3)), overview.coordinates.T // self.stride
        normals[*cells] = _fit_normals(
            observed, overview.clipped, self._compute_light_vectors(overview.coordinates)
        )
        heights = integrate_normals(normals, allow_steps=False) * (self.stride * self.pixel_size)
        return replace(self, heights=fill_missing_pixels(heights, ~normals.any(2)))

    def _compute_light_vectors(self, coordinates: Array) -> Array:
        """Return light vectors (pixels, q, 3), scaled to length 1 at the lights' mean distance."""
        from scipy.ndimage import map_coordinates

        row_offset, column_offset = ((coordinates - self.center) * self.pixel_size).T
        heights = map_coordinates(
            self.heights, coordinates.T / self.stride, order=1, mode="nearest"
        )
        offsets = self.positions - np.column_stack([column_offset, -row_offset, heights])[:, None]
        offsets /= np.linalg.norm(self.positions, axis=1).mean()
        return offsets / np.vecdot(offsets, offsets)[..., None] ** ((1 + self.falloff) / 2)


def _fit_normals(observed: Array, clipped: Array, lights: Array) -> Array:
    """Fit unit normals (pixels, 3) by robust least squares, with separate lights for each pixel."""
    values = (observed / compute_level(observed)).T[..., None]
    weights = usable = ((values > SHADOW_THRESHOLD) & ~clipped.T[..., None]) + 1e-6
    for _ in range(REWEIGHTING_STEPS):
        weighted = (weights * lights).mT
        fit = np.linalg.solve(weighted @ lights + 1e-12 * np.eye(3), weighted @ values)
        residual = np.abs(values - lights @ fit)
        scale = (usable * residual).sum(1, keepdims=True) / usable.sum(1, keepdims=True) + 1e-9
        weights = usable / (1 + (residual / scale) ** 2)
    return normalize_vectors(fit[..., 0])

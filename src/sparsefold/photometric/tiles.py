"""Solve a capture in overlapping tiles, so that memory does not grow with its size."""

import math
from dataclasses import dataclass

import numpy as np

from sparsefold.common.progress import open_progress_bar
from sparsefold.common.tiling import Tile, Window, build_tiles
from sparsefold.common.validation import Array
from sparsefold.photometric.calibration import Calibration
from sparsefold.photometric.confidence import compute_confidence
from sparsefold.photometric.image_source import ImageSource, convert_to_gray, linearize_colors
from sparsefold.photometric.inference import SIZE_MULTIPLE
from sparsefold.photometric.near_lights import NearLights
from sparsefold.photometric.solvers import TileFitter, TileObservations

TILE_OBSERVATIONS = 12_000_000  # 48 MB of float32 for each channel
MAX_TILE_SIDE = 480  # pixels; beyond it the U-Net's features take more memory than the images


def plan_tiles(shape: tuple[int, ...], image_count: int, halo: int) -> list[Tile]:
    """Return tiles that bound the memory of `image_count` images, aligned for the U-Net."""
    max_side = min(math.isqrt(TILE_OBSERVATIONS // image_count), MAX_TILE_SIDE)

    def compute_edges(length: int) -> list[int]:
        tile_count = 1 if length <= max_side else math.ceil(length / (max_side - 2 * halo))
        side = SIZE_MULTIPLE * math.ceil(length / (tile_count * SIZE_MULTIPLE))
        return [*range(0, length, side), length]

    return build_tiles(compute_edges(shape[0]), compute_edges(shape[1]), halo)


@dataclass(frozen=True)
class TileSolver:
    source: ImageSource
    calibration: Calibration
    near_lights: NearLights | None
    fit_tile: TileFitter

    def solve_image(self, halo: int, progress: bool | None) -> tuple[Array, Array, Array]:
        """Return the normals, albedo and confidence of the whole crop."""
        source = self.source
        shape, dtype = source.mask.shape, source.dtype
        normals, albedo = np.zeros((*shape, 3), dtype), np.zeros((*shape, source.channels), dtype)
        confidence = np.zeros(shape, dtype)
        tiles = [
            tile
            for tile in plan_tiles(shape, source.image_count, halo)
            if source.mask[tile.inner].any()
        ]
        with open_progress_bar("Finding normals", progress) as update:
            for completed_count, tile in enumerate(tiles, 1):
                solved_mask, *values = self._solve_tile(tile)
                for output, pixels in zip((normals, albedo, confidence), values, strict=True):
                    output[tile.inner][solved_mask] = pixels
                update(completed_count / len(tiles), "")
        return normals, albedo if source.has_channel_axis else albedo[..., 0], confidence

    def _solve_tile(self, tile: Tile) -> tuple[Array, Array, Array, Array]:
        """Return the mask of lit pixels in `tile.inner`, and their normals, albedo, confidence."""
        observed, clipped = self._read_observations(tile.outer)
        mask = self.source.mask[tile.outer].copy()
        lit = observed.any(0)
        mask[mask] = lit
        output_mask = np.zeros_like(mask)
        output_mask[tile.inner_in_outer] = solved_mask = mask[tile.inner_in_outer]
        if not solved_mask.any():
            return solved_mask, np.empty((0, 3)), np.empty((0, 1)), np.empty(0)

        if not lit.all():
            observed, clipped = observed.compress(lit, 1), clipped.compress(lit, 1)
        scale = observed.max()
        observed /= scale
        observations = TileObservations(
            observed.astype(np.float32, copy=False), clipped, mask, output_mask[mask]
        )
        fit = self.fit_tile(observations)
        scaled_normals = fit.scaled_normals.T.astype(float)
        length = np.linalg.norm(scaled_normals, axis=1, keepdims=True) + 1e-300
        albedo = length * scale * self._estimate_tint(tile.inner, solved_mask, fit.weights)
        normals, usable_counts = scaled_normals / length, ((observed > 0) & ~clipped).sum(0)
        usable_counts = usable_counts[observations.output_mask]
        confidence = compute_confidence(fit.error, normals, usable_counts, solved_mask)
        return solved_mask, normals, albedo, confidence

    def _read_observations(self, window: Window) -> tuple[Array, Array]:
        """Return grey values (q, pixels) under distant unit lights, and their saturation mask."""
        source, calibration = self.source, self.calibration
        indices, ambient = np.flatnonzero(calibration.used).tolist(), source.read_ambient(window)
        shape = len(indices), np.count_nonzero(source.mask[window])
        observed, clipped = np.empty(shape, source.dtype), np.empty(shape, bool)
        for row, index in enumerate(indices):
            colors = source.read_pixels(index, window)
            linear = linearize_colors(colors, ambient, calibration.curve)
            observed[row] = convert_to_gray(linear, calibration.strengths[index])
            clipped[row] = source.find_clipped(colors)
        if self.near_lights is not None:
            coordinates = np.argwhere(source.mask[window]) + [part.start for part in window]
            near_lights = self.near_lights.select_images(calibration.used)
            observed *= near_lights.compute_gains(observed, clipped, coordinates)
        return observed, clipped

    def _estimate_tint(self, window: Window, solved_mask: Array, weights: Array) -> Array:
        """Return each pixel's colour, with mean 1. The fit's `weights` suppress highlights."""
        source, calibration = self.source, self.calibration
        if source.channels == 1:
            return np.ones(1)
        ambient, selection = source.read_ambient(window), solved_mask[source.mask[window]]
        total, pixel_weights = np.zeros((3, len(selection))), np.zeros(len(selection))
        for index, row in zip(np.flatnonzero(calibration.used).tolist(), weights, strict=True):
            linear = linearize_colors(source.read_pixels(index, window), ambient, calibration.curve)
            pixel_weights[selection] = row
            total += linear.T * (pixel_weights / calibration.strengths[index, :, None])
        tint = total.T[selection]
        return tint / (np.abs(tint.mean(1, keepdims=True)) + 1e-300)

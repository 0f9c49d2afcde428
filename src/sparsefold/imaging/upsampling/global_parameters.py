"""Estimate the parameters that all tiles share, from a sample of patches of the two images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.tiling import Window
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling import mixing, models
from sparsefold.imaging.upsampling.bands import BandStack
from sparsefold.imaging.upsampling.grids import Grid, GridAxis
from sparsefold.imaging.upsampling.kernels import KERNEL_PRIOR
from sparsefold.imaging.upsampling.overview import Overview, compute_overview
from sparsefold.imaging.upsampling.patch import Patch, build_patch, prepare_small, read_guide
from sparsefold.imaging.upsampling.phase import Alignment, PhaseModel
from sparsefold.imaging.upsampling.refinement import refine_offset
from sparsefold.imaging.upsampling.registration import Offset, estimate_offset

PATCH_COUNT = 8  # an image of about their total area is used whole
PATCH_SIDE = 48  # small pixels
GUIDE_MARGIN = 2  # around a patch, in small pixels
MIN_GUIDED_PIXELS = 36  # any guide overfits fewer, so it is ignored
MIN_SCORE_RATIO = 1.03  # by which another grid's correlation must exceed the most likely grid's


class GlobalParameters(NamedTuple):
    grid: Grid
    alignment: Alignment
    overview: Overview
    projection: mixing.GuideProjection
    band_weights: Array  # combine the four projected guide bands into the target's best predictor
    primaries: dict[int, models.Degradation]  # the bands that the network restores, by index
    contrast: Array  # of every band, as a fraction of its range


@limit_blas_threads()
def estimate_parameters(
    small: BandStack, guide: BandStack, grids: Sequence[Grid]
) -> GlobalParameters:
    """`grids` are the candidates that the shapes allow, the most likely first."""
    covered = tuple(axis.find_small_span(slice(0, axis.large_length)) for axis in grids[0])
    overview = compute_overview(small, covered)
    windows = [
        (window, tuple(map(_compute_guide_span, grids[0], window, strict=True)))
        for window in _select_windows(overview, covered)
    ]
    samples = [
        (prepare_small(small.read(window), window, overview), read_guide(guide, guide_window))
        for window, guide_window in windows
    ]
    projection = mixing.fit_guide_projection([values for _, values in samples])
    if sum(np.count_nonzero(is_valid.any(2)) for (_, is_valid), _ in samples) < MIN_GUIDED_PIXELS:
        projection = projection._replace(std=np.full_like(projection.std, np.inf))

    def build_patches(grid: Grid) -> list[Patch]:
        pairs = zip(samples, windows, strict=True)
        return [build_patch(*sample, grid, *window_pair) for sample, window_pair in pairs]

    def project_guides(patches: Sequence[Patch]) -> list[Patch]:
        return [patch._replace(guide=projection(patch.guide)) for patch in patches]

    offsets = {grid: estimate_offset(project_guides(build_patches(grid))) for grid in grids}
    grid, coarse_offset = _select_grid(offsets)
    patches = [patch.translate(coarse_offset.mean) for patch in build_patches(grid)]
    fit = mixing.regress_bands(patches, projection)
    projection, band_weights = mixing.adapt_projection(projection, fit.gains)
    patches = project_guides(patches)

    best_band = int(np.argmin(fit.unexplained + (fit.contrast == 0)))
    offset = refine_offset(
        coarse_offset, [p.select_bands(best_band) for p in patches], band_weights
    )
    phase_model = PhaseModel(offset, patches[0].factors)
    alignment = phase_model.infer_alignment(KERNEL_PRIOR)
    patches = [p.translate(alignment.phase + alignment.shift - coarse_offset.mean) for p in patches]

    primaries = {
        band: models.estimate_degradation([patch.select_bands(band) for patch in patches])
        for band in mixing.select_primary_bands(fit.correlation)
    }
    primaries = models.pool_blur_estimates(primaries, phase_model.classify_phase())
    alignment = phase_model.infer_alignment(next(iter(primaries.values())).kernel_probabilities)
    return GlobalParameters(
        grid, alignment, overview, projection, band_weights, primaries, fit.contrast
    )


def _select_windows(overview: Overview, covered: Window) -> list[Window]:
    """Sample patch positions systematically, weighted towards valid and textured regions."""
    sides, max_side = [span.stop - span.start for span in covered], PATCH_COUNT * PATCH_SIDE
    if math.prod(sides) <= 1.1 * PATCH_COUNT * PATCH_SIDE**2 and max(sides) <= max_side:
        return [covered]
    padded = np.pad(overview.means.mean(2), ((0, 1), (0, 1)), mode="edge")
    gradient = np.abs(np.diff(padded, axis=0))[:, :-1] + np.abs(np.diff(padded, axis=1))[:-1]
    cumulative = np.cumsum(overview.valid_fractions**2 * np.sqrt(gradient + 1e-12))
    indices = cumulative.searchsorted((np.arange(PATCH_COUNT) + 0.5) / PATCH_COUNT * cumulative[-1])
    return [
        tuple(
            _clamp_span(
                span.start + int(cell) * overview.block_size - PATCH_SIDE // 2, PATCH_SIDE, span
            )
            for cell, span in zip(cells, covered, strict=True)
        )
        for cells in zip(*np.unravel_index(indices, gradient.shape), strict=True)
    ]


def _compute_guide_span(axis: GridAxis, span: slice) -> slice:
    """Return the large pixels around `span`. Equally long spans give equally long results."""
    start = round(axis.origin + (span.start - GUIDE_MARGIN) * axis.factor)
    length = math.ceil((span.stop - span.start + 2 * GUIDE_MARGIN) * axis.factor)
    return _clamp_span(start, length, slice(0, axis.large_length))


def _clamp_span(start: int, length: int, bounds: slice) -> slice:
    start = max(min(start, bounds.stop - length), bounds.start)
    return slice(start, min(start + length, bounds.stop))


def _select_grid(offsets: dict[Grid, Offset]) -> tuple[Grid, Offset]:
    """Return the first grid, unless another fits clearly better. The others differ in origin."""
    first, *others = offsets.items()
    other = min(others, key=lambda item: np.abs(item[1].mean).sum(), default=first)
    is_precise = np.all(other[1].std < 2)
    return other if is_precise and other[1].score > MIN_SCORE_RATIO * first[1].score else first

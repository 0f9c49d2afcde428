"""Detect cast shadows, whose lengths give the heights of depth discontinuities.

A shadow of length d under a light at elevation e ends d tan e below the point that casts it.
"""

import math
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.photometric.calibration import Calibration
from sparsefold.photometric.image_source import ImageSource, convert_to_gray, linearize_colors

COARSE_PIXELS = 120_000  # maximum cells of the grid on which discontinuities are detected
MAX_SHADOW_LIGHTS = 24  # the lowest lights are used, since their shadows are longest
MAX_LIGHT_Z = 0.95  # a higher light casts shadows too short to measure
MAX_SHADOW_RATIO = 0.35  # of the predicted value; ambient and reflected light reach a shadow
MIN_FACING_COSINE = 0.15  # of normal and light, above which a pixel is expected to be lit
MAX_MATTE_RATIO = 1.5  # of a pixel's high albedo estimates to its typical one
ANCHOR_OFFSET = 3  # cells from a shadow's caster back to its anchor
MIN_SHADOW_LENGTH = 2  # cells; a shorter dark run is noise


class ShadowMaps(NamedTuple):
    """Boolean maps (k, h, w) of the coarse grid under k `lights`; both False where unsolved."""

    lights: Array
    lit: Array
    shadowed: Array


class ShadowConstraints(NamedTuple):
    """Height differences measured from shadows. Cells are flat indices of the coarse grid.

    Only `starts` includes shadows whose end is not visible.
    """

    starts: Array  # the last lit cell before each shadow
    casters: Array
    anchors: Array  # ANCHOR_OFFSET cells before each caster, on the upper side of the step
    ends: Array
    heights: Array  # from each caster down to its shadow's end, in cells


def compute_coarse_stride(shape: tuple[int, ...]) -> int:
    return math.ceil(math.sqrt(shape[0] * shape[1] / COARSE_PIXELS))


def find_shadows(source: ImageSource, calibration: Calibration, normals: Array) -> ShadowMaps:
    stride, light_z = compute_coarse_stride(normals.shape), calibration.directions[:, 2]
    window = np.s_[::stride, ::stride]
    low_lights = np.flatnonzero(calibration.used & (light_z > 0) & (light_z < MAX_LIGHT_Z))
    indices = low_lights[np.argsort(light_z[low_lights])][:MAX_SHADOW_LIGHTS]
    lights, mask = calibration.directions[indices], source.mask[window]
    lit, shadowed = np.zeros((2, len(indices), *mask.shape), bool)
    if len(indices) < 3:
        return ShadowMaps(lights, lit, shadowed)

    ambient, observed = source.read_ambient(window), []
    for index in indices.tolist():
        linear = linearize_colors(source.read_pixels(index, window), ambient, calibration.curve)
        observed.append(convert_to_gray(linear, calibration.strengths[index]))
    coarse = normals[window][mask]
    shading = (lights @ coarse.T).astype(np.float32)
    facing = shading > MIN_FACING_COSINE
    albedos = np.array(observed) / shading.clip(min=MIN_FACING_COSINE)
    sorted_albedos = np.sort(np.where(facing, albedos, 0), 0)
    # Next to a step half of the lights may be occluded, so use a quantile above the median.
    high_albedo, typical_albedo = (
        np.take_along_axis(
            sorted_albedos, -1 - (fraction * facing.sum(0, keepdims=True)).astype(int), 0
        )
        for fraction in (0.15, 0.4)
    )
    # Skip glossy pixels, which are dark under every light that gives no highlight.
    in_shadow = (albedos < MAX_SHADOW_RATIO * typical_albedo) & (
        (high_albedo < MAX_MATTE_RATIO * typical_albedo) | ~facing
    )
    solved = coarse.any(1)
    lit[:, mask], shadowed[:, mask] = solved & ~in_shadow, solved & in_shadow
    return ShadowMaps(lights, lit, shadowed)


def measure_shadow_constraints(shadows: ShadowMaps | None) -> ShadowConstraints:
    constraints = [ShadowConstraints(*np.empty((len(ShadowConstraints._fields), 0), int))]
    if shadows is not None:
        constraints += map(_measure_light_constraints, *shadows, strict=True)
    return ShadowConstraints(*map(np.concatenate, zip(*constraints, strict=True)))


def _measure_light_constraints(light: Array, lit: Array, shadowed: Array) -> ShadowConstraints:
    """Scan lines away from `light`, and pair the lit cells at the ends of each shadowed run."""
    lines, step_length = _trace_scan_lines(lit.shape, -light[0], light[1])
    cells = lines.ravel()
    is_lit, is_shadowed = (np.append(flags, False)[cells] for flags in (lit, shadowed))
    changes = np.flatnonzero(np.diff(is_shadowed, prepend=False))
    run_starts, run_stops = changes[::2], changes[1::2]
    preceding = run_starts[:, None] - 1 - np.arange(ANCHOR_OFFSET + 1)
    is_cast = (run_stops - run_starts >= MIN_SHADOW_LENGTH) & is_lit[preceding].all(1)
    is_complete = is_cast & is_lit[run_stops]
    casters, ends = run_starts[is_complete] - 1, run_stops[is_complete]
    heights = (ends - casters - 1) * step_length * light[2] / math.hypot(*light[:2])
    return ShadowConstraints(
        cells[run_starts[is_cast] - 1],
        cells[casters],
        cells[casters - ANCHOR_OFFSET],
        cells[ends],
        heights,
    )


def _trace_scan_lines(
    shape: tuple[int, ...], column_step: float, row_step: float
) -> tuple[Array, float]:
    """Return flat indices along parallel lines, separated by −1, and the length of one step."""
    index = np.arange(shape[0] * shape[1]).reshape(shape)
    if abs(row_step) > abs(column_step):
        index, column_step, row_step = index.T, row_step, column_step
    index = index if column_step > 0 else index[:, ::-1]
    slope, columns = row_step / abs(column_step), np.arange(index.shape[1])
    # Lines wrap from the bottom to the top, through a padding row of −1.
    index = np.pad(index, ((0, 1), (0, 1)), constant_values=-1)
    row_offsets = np.rint(slope * np.append(columns, 0)).astype(int)
    rows = (np.arange(len(index))[:, None] + row_offsets) % len(index)
    return np.take_along_axis(index, rows, 0), math.hypot(1, slope)

"""Compute cast shadows and interreflection on a height field from each point's horizon.

Rays are marched from each point along a few azimuths, in geometrically growing steps. A sample that
raises the horizon is visible and reflects light to the point. A light below the final horizon is
occluded.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sparsefold.photometric.simulation.materials import Material, compute_reflected_radiance
from sparsefold.photometric.simulation.sampler import SceneSampler
from sparsefold.photometric.simulation.shapes import HeightField, sample_maps

AZIMUTH_COUNT = 16  # ray directions from each point
STEP_COUNT = 12  # samples along each ray
MIN_DISTANCE = 0.025  # of the first sample; a scene is 2 wide
MAX_DISTANCE = 1.6  # of the last sample
EMITTER_GRID_SIDE = 40  # cells along each side of the grid that emits reflected light
BOUNCE_COUNT = 2  # diffuse interreflections


class Horizon(NamedTuple):
    distances: Tensor  # (STEP_COUNT,)
    elevations: Tensor  # (scenes, steps, azimuths, points): running maximum in radians
    form_factors: Tensor  # (scenes, EMITTER_GRID_SIDE², points)


def compute_radiance(
    sampler: SceneSampler,
    height_field: HeightField,
    points: Tensor,
    normals: Tensor,
    material: Material,
    lights: Tensor,
) -> Tensor:
    """Return the radiance (scenes, q, points). The first `points` must be the emitter grid."""
    horizon = _trace_horizon(height_field, points, normals)
    visible = _compute_visibility(horizon, lights, sampler.draw_log_uniform(0.01, 0.12))
    direct = (lights @ normals).clip(min=0) * visible
    # Approximate specular interreflection as diffuse.
    reflectance = (material.albedo + material.sharp + material.broad).clip(max=0.95)
    reflectance = reflectance * sampler.draw_uniform(0.6, 1.2)
    bounced = torch.zeros_like(direct)
    for _ in range(BOUNCE_COUNT):
        emitted = (reflectance * (direct + bounced))[..., : EMITTER_GRID_SIDE**2]
        bounced = (emitted @ horizon.form_factors).clip(min=0)
    # Simulate a perspective camera at a finite distance.
    view = -sampler.draw_log_uniform(0.003, 0.1) * points
    view = normalize(torch.cat([view, torch.ones_like(view[:, :1])], 1))
    radiance = (
        compute_reflected_radiance(material, normals, view, lights) * visible
        + material.albedo * bounced
    )

    mirrored = 2 * (normals * view).sum(1, keepdim=True) * normals - view
    hit, coordinates = _find_first_hit(horizon, points, mirrored)
    cell = _compute_cell_index(coordinates[:, :1], coordinates[:, 1:])
    hit_material = material.gather_points(cell)
    hit_material = hit_material._replace(
        sharp_width=hit_material.sharp_width.hypot(material.sharp_width)
    )
    reflection = compute_reflected_radiance(
        hit_material, normalize(sample_maps(height_field.normals, coordinates)), -mirrored, lights
    )
    reflection *= visible.gather(2, cell.expand_as(visible))
    gloss = (material.sharp + material.broad) * (1 + 10 * (1 - normals[:, 2:]) ** 5)
    return radiance + hit * (gloss * sampler.draw_uniform(0.5, 2)).clip(max=0.9) * reflection


def _trace_horizon(height_field: HeightField, points: Tensor, normals: Tensor) -> Horizon:
    scenes, device = len(points), points.device
    distances = torch.logspace(
        math.log10(MIN_DISTANCE), math.log10(MAX_DISTANCE), STEP_COUNT, device=device
    )
    azimuths = torch.arange(AZIMUTH_COUNT, device=device) * (2 * math.pi / AZIMUTH_COUNT)
    directions = torch.stack([azimuths.cos(), azimuths.sin()])
    coordinates = points[:, :, None, None] + (directions[:, None] * distances[:, None])[..., None]
    heights = sample_maps(height_field.heights, coordinates.flatten(2))
    rises = heights.view(scenes, STEP_COUNT, AZIMUTH_COUNT, -1)
    rises = rises - sample_maps(height_field.heights, points)[:, None]
    slopes = rises / distances[:, None, None]
    radial, vertical = (directions.T @ normals[:, :2])[:, None], normals[:, None, 2:].clip(min=0.02)
    elevations = torch.cat([-radial / vertical, slopes], 1).cummax(1).values.atan()
    # The integral of (n·ω) cos e over the elevation e, within one azimuth's wedge, over π.
    sine = elevations.sin()
    cumulative_form_factor = (
        radial * (elevations + sine * elevations.cos()) + vertical * sine.square()
    ) / AZIMUTH_COUNT
    form_factors = points.new_zeros(scenes, EMITTER_GRID_SIDE**2, points.shape[2])
    cells = _compute_cell_index(coordinates[:, 0], coordinates[:, 1])
    form_factors.scatter_add_(
        1, cells.flatten(1, 2), cumulative_form_factor.diff(dim=1).flatten(1, 2)
    )
    return Horizon(distances, elevations[:, 1:], form_factors)


def _compute_visibility(horizon: Horizon, lights: Tensor, penumbra: Tensor) -> Tensor:
    """Return the fraction (scenes, q, points) of each light that is above the horizon."""
    azimuth_index = _compute_azimuth_index(lights[..., :1], lights[..., 1:2])
    ray_indices = torch.arange(AZIMUTH_COUNT, device=lights.device)
    index_offsets = (azimuth_index - ray_indices) % AZIMUTH_COUNT
    interpolation_weights = (1 - index_offsets.minimum(AZIMUTH_COUNT - index_offsets)).clip(min=0)
    clearance = (
        lights[..., 2:].clip(max=1).asin() - interpolation_weights @ horizon.elevations[:, -1]
    )
    return (1 + clearance / penumbra).clip(0, 1)


def _find_first_hit(horizon: Horizon, points: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Return whether each ray (scenes, 3, points) hits the surface, and the hit's x and y."""
    indices = _compute_azimuth_index(rays[:, :1], rays[:, 1:2]).round().long() % AZIMUTH_COUNT
    elevations = horizon.elevations.take_along_dim(indices[:, None], 2)[:, :, 0]
    clear_steps = (elevations < rays[:, 2:].clip(-1, 1).asin()).sum(1, keepdim=True)
    distance = horizon.distances[clear_steps.clip(max=STEP_COUNT - 1)]
    return clear_steps < STEP_COUNT, points + distance * normalize(rays[:, :2])


def _compute_azimuth_index(x: Tensor, y: Tensor) -> Tensor:
    return y.atan2(x) * (AZIMUTH_COUNT / (2 * math.pi))


def _compute_cell_index(x: Tensor, y: Tensor) -> Tensor:
    column, row = (
        ((1 + v) * (EMITTER_GRID_SIDE / 2)).clip(0, EMITTER_GRID_SIDE - 1).floor() for v in (x, -y)
    )
    return (row * EMITTER_GRID_SIDE + column).long()

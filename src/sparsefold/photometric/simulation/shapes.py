"""Random height fields on [−1, 1]²: overlapping blobs, cups and slabs on a rough ground."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from sparsefold.photometric.simulation.sampler import SceneSampler

MAP_SIDE = 160  # pixels
BODY_COUNT = 3  # maximum number of objects on the ground
SHALLOW_PROBABILITY = 0.15  # of a low relief, such as a coin or a painting


class HeightField(NamedTuple):
    """Maps (scenes, channels, MAP_SIDE, MAP_SIDE). Heights are ≥ 0, and 0 outside the map."""

    heights: Tensor
    normals: Tensor
    ground: Tensor  # 1 where no body covers it


def draw_height_field(sampler: SceneSampler) -> HeightField:
    points = sampler.build_grid(MAP_SIDE)
    layers = [_draw_relief(sampler, points)]
    covered = [torch.ones_like(layers[0], dtype=torch.bool)]
    for index in range(BODY_COUNT):
        body, outline = _draw_body(sampler, points)
        layers.append(body + _draw_relief(sampler, points) + sampler.draw_uniform(0.1, 0.7))
        covered.append(outline & sampler.draw_bernoulli(0.7 if index else 0.9))
    depth = torch.where(
        sampler.draw_bernoulli(SHALLOW_PROBABILITY), sampler.draw_log_uniform(0.003, 0.3), 1
    )
    heights = (torch.cat(layers, 1) * depth).unflatten(2, (MAP_SIDE, MAP_SIDE))
    hidden = ~torch.cat(covered, 1).view_as(heights)
    top, nearest = heights.masked_fill(hidden, -torch.inf).max(1, keepdim=True)
    # Differentiate each layer separately, so that an occluding edge has no steep normals.
    row_slope, column_slope = (
        slope.gather(1, nearest)
        for slope in torch.gradient(heights, spacing=2 / MAP_SIDE, dim=(2, 3))
    )
    normals = normalize(torch.cat([-column_slope, row_slope, torch.ones_like(top)], 1))
    return HeightField(top - top.amin((2, 3), keepdim=True), normals, (nearest == 0).float())


def sample_maps(maps: Tensor, points: Tensor) -> Tensor:
    """Interpolate `maps` (scenes, channels, h, w) at `points` (scenes, 2, n)."""
    coordinates = torch.stack([points[:, 0], -points[:, 1]], -1)[:, None]
    return grid_sample(maps, coordinates, align_corners=False)[:, :, 0]


def _draw_body(sampler: SceneSampler, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the heights and the mask of a random dome, which may be truncated or hollow."""
    radius = sampler.draw_uniform(0.35, 1.1)
    offsets = (points - sampler.draw_uniform(-0.5, 0.5, 2)) / radius
    stretched = offsets + sampler.draw_uniform(0, 0.4) * sampler.draw_normal(2, 2) @ offsets
    implicit = 1 - stretched.square().sum(1, keepdim=True)
    lobes = sampler.draw_bernoulli(0.7) * sampler.draw_uniform(0, 0.6)
    implicit = implicit + lobes * sampler.draw_field(points, sampler.draw_uniform(2, 7))
    dome = implicit.clip(min=0).sqrt()
    rim = torch.where(sampler.draw_bernoulli(0.35), sampler.draw_uniform(0.3, 0.8), torch.inf)
    hollow = 1 + sampler.draw_bernoulli(0.65) * sampler.draw_uniform(0, 3)
    heights = (dome - hollow * (dome - rim).clip(min=0)) * radius * sampler.draw_uniform(0.6, 1.3)
    return heights + sampler.draw_uniform(0, 0.5) * sampler.draw_normal(
        1, 2
    ) @ offsets * radius, implicit > 0


def _draw_relief(sampler: SceneSampler, points: Tensor) -> Tensor:
    """Return the sum of a coarse and a fine random field, each optionally folded into creases."""
    heights = torch.zeros_like(points[:, :1])
    for min_frequency, max_frequency, max_slope in ((2, 8, 1.3), (8, 30, 0.8)):
        frequency = sampler.draw_log_uniform(min_frequency, max_frequency)
        waves = sampler.draw_field(points, frequency)
        folds = (waves.square() + sampler.draw_log_uniform(0.003, 0.3)).sqrt()
        folds = folds * torch.where(sampler.draw_bernoulli(0.75), 1, -1)
        slope = max_slope * sampler.draw_bernoulli(0.8) * sampler.draw_uniform(0, 1) ** 1.5
        heights = (
            heights + torch.where(sampler.draw_bernoulli(0.5), folds, waves) * slope / frequency
        )
    return heights

"""Render random shapes under random rigs, with the errors of real lights and cameras."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from sparsefold.photometric.simulation.materials import draw_material
from sparsefold.photometric.simulation.sampler import SceneSampler
from sparsefold.photometric.simulation.shapes import draw_height_field, sample_maps
from sparsefold.photometric.simulation.transport import EMITTER_GRID_SIDE, compute_radiance

IDEAL_PROBABILITY = 0.1  # of exact lights and Lambert's law, with shadows, highlights and noise
UNSOLVABLE_PROBABILITY = 0.02  # of pure noise or wrong lights, which train the error estimate


class SceneBatch(NamedTuple):
    """Square images, flattened. Each field is (scenes, rows, pixels) unless noted."""

    observed: Tensor  # q rows, 0 outside the mask
    clipped: Tensor  # q rows, 1 where an observation is known to be saturated
    lights: Tensor  # (scenes, q, 3), nominal directions
    log_strengths: Tensor  # (scenes, q, 1), hidden from the networks
    normals: Tensor
    albedo: Tensor
    mask: Tensor


@torch.no_grad()
def render_scenes(
    sampler: SceneSampler, light_count: int, size: int, *, calibrated: bool
) -> SceneBatch:
    """Render scenes of size² pixels under `light_count` lights.

    `calibrated` scenes are mostly close views under lights of nearly equal strength. The others are
    mostly whole objects under lights of unknown strength.
    """
    with torch.autocast(torch.device(sampler.device).type, enabled=False):
        pixels = sampler.build_grid(size)
        extent = (
            sampler.draw_log_uniform(0.15, 1) if calibrated else sampler.draw_uniform(0, 1) ** 0.3
        )
        window = (pixels * extent + (1 - extent) * sampler.draw_uniform(-0.8, 0.8, 2)) * 0.98
        nominal_lights = _draw_lights(sampler, light_count)
        is_realistic = ~sampler.draw_bernoulli(IDEAL_PROBABILITY)
        deviation = is_realistic * sampler.draw_log_uniform(0.001, 0.04)
        lights = nominal_lights + deviation * sampler.draw_normal(light_count, 3)
        radiance, normals, albedo, mask = _render_radiance(
            sampler, window, normalize(lights, dim=2), is_realistic
        )
        if calibrated:  # the other scenes stand for subsampled images, which have no lens blur
            blur = is_realistic * sampler.draw_bernoulli(0.5) * sampler.draw_uniform(0, 0.8)
            radiance, albedo = _blur_images(radiance, blur), _blur_images(albedo, blur)
            normals = normalize(_blur_images(normals, blur))

        log_strengths = _draw_log_strengths(sampler, nominal_lights, calibrated)
        log_strengths *= is_realistic | (not calibrated)
        # A real light is neither distant nor uniform, so its strength varies over the image.
        drift = is_realistic * (nominal_lights[..., :2] + sampler.draw_normal(light_count, 2))
        radiance *= (log_strengths + sampler.draw_log_uniform(0.001, 0.04) * drift @ pixels).exp()
        observed, clipped, exposure = _simulate_sensor(
            sampler, _corrupt_images(sampler, radiance), mask, is_realistic
        )
    return SceneBatch(
        observed, clipped, nominal_lights, log_strengths, normals, albedo * exposure, mask
    )


def _draw_lights(sampler: SceneSampler, light_count: int) -> Tensor:
    """Draw directions on a dome, panel or ring, from narrow to grazing, sometimes off-centre."""
    order = torch.arange(light_count, device=sampler.device)[:, None]
    jitter = torch.where(
        sampler.draw_bernoulli(0.4 if light_count > 6 else 0),
        light_count,
        sampler.draw_uniform(0, 1),
    )
    azimuth = 2 * math.pi * (order + jitter * sampler.draw_uniform(0, 1, light_count)) / light_count
    inner_fraction = sampler.draw_bernoulli(0.15) * sampler.draw_uniform(0.7, 1.2).clip(max=1)
    max_slant = torch.deg2rad(25 + 60 * sampler.draw_uniform(0, 1) ** 1.3)
    slant = (
        max_slant
        * (inner_fraction + (1 - inner_fraction) * sampler.draw_uniform(0, 1, light_count)).sqrt()
    )
    aspect_ratio = sampler.draw_uniform(0.6, 1.3).clip(max=1)
    x, y = slant.sin() * azimuth.cos(), slant.sin() * azimuth.sin() * aspect_ratio
    cosine, sine = normalize(sampler.draw_normal(2)).split(1, 1)
    z = (1 - x * x - y * y).sqrt()
    lights = torch.cat([cosine * x - sine * y, sine * x + cosine * y, z], 2)
    lights[..., :2] += sampler.draw_bernoulli(0.25) * sampler.draw_uniform(-0.3, 0.3, 1, 2)
    return normalize(lights, dim=2)


def _render_radiance(
    sampler: SceneSampler, window: Tensor, lights: Tensor, is_realistic: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the radiance, normals, albedo and mask of a random shape at the points `window`."""
    height_field, image_points = draw_height_field(sampler), slice(EMITTER_GRID_SIDE**2, None)
    points = torch.cat([sampler.build_grid(EMITTER_GRID_SIDE), window], 2)
    # Add pixel-scale detail, so that the network does not learn to smooth the normals.
    bump_frequency = sampler.draw_log_uniform(20, 400)
    bumps = torch.cat([sampler.draw_field(points, bump_frequency) for _ in range(2)], 1)
    normals = sample_maps(height_field.normals, points)
    normals[:, :2] += (
        sampler.draw_bernoulli(0.6) * sampler.draw_log_uniform(0.005, 0.25) * bumps * normals[:, 2:]
    )
    normals = normalize(normals)

    ground = sample_maps(height_field.ground, points) > 0.5
    mask_ground = sampler.draw_bernoulli(0.6) & (
        ground[..., image_points].float().mean(2, keepdim=True) < 0.7
    )
    material = draw_material(sampler, points)
    backdrop = ground & mask_ground
    material = material._replace(albedo=material.albedo.masked_fill(backdrop, 0.02))
    radiance = compute_radiance(sampler, height_field, points, normals, material, lights)
    radiance = radiance[..., image_points]

    normals, albedo = normals[..., image_points], material.albedo[..., image_points]
    unshadowed = _draw_occluder_visibility(sampler, window, lights)
    radiance *= unshadowed
    sky_light = (
        sampler.draw_bernoulli(0.08) * sampler.draw_uniform(0.05, 0.5) * (1 + normals[:, 2:]) / 2
    )
    radiance += albedo * (
        sky_light + sampler.draw_bernoulli(0.5) * sampler.draw_log_uniform(0.001, 0.08)
    )
    radiance = torch.where(
        is_realistic, radiance, albedo * unshadowed * _shade_ideal(sampler, normals, lights)
    )
    hole = sampler.draw_bernoulli(0.2) & (sampler.draw_field(window, 6) > 1)
    return radiance, normals, albedo, (~backdrop[..., image_points] & ~hole).float()


def _shade_ideal(sampler: SceneSampler, normals: Tensor, lights: Tensor) -> Tensor:
    """Return Lambertian shading, with a narrow Blinn-Phong highlight in half of the scenes."""
    shading = (lights @ normals).clip(min=0)
    halfway = normalize(lights + lights.new_tensor([0, 0, 1]), dim=2)
    highlight = (sampler.draw_log_uniform(30, 500) * (halfway @ normals - 1)).clip(min=-30).exp()
    return (
        shading
        + (shading > 0) * sampler.draw_bernoulli(0.5) * sampler.draw_log_uniform(0.3, 5) * highlight
    )


def _draw_occluder_visibility(sampler: SceneSampler, window: Tensor, lights: Tensor) -> Tensor:
    """Return the visibility of each light past an overhang, which a height field cannot model."""
    direction = normalize(sampler.draw_normal(2, 1))
    shadow = direction.mT @ window + sampler.draw_uniform(0.3, 1.5) * lights[..., :2] @ direction
    edge = sampler.draw_uniform(0.2, 1.2) + 0.15 * sampler.draw_field(window, 5)
    return (
        1
        - sampler.draw_bernoulli(0.25)
        * ((shadow - edge) / sampler.draw_log_uniform(0.005, 0.05)).sigmoid()
    )


def _blur_images(images: Tensor, weight: Tensor) -> Tensor:
    squares = images.unflatten(2, (math.isqrt(images.shape[2]), -1))
    return images.lerp(avg_pool2d(squares, 3, 1, 1, count_include_pad=False).flatten(2), weight)


def _draw_log_strengths(sampler: SceneSampler, lights: Tensor, calibrated: bool) -> Tensor:
    """Draw independent strength errors, a trend across the rig, and rare misfired flashes."""
    light_count = lights.shape[1]
    is_faulty = sampler.draw_bernoulli(0.12 if calibrated else 0.65)
    large_deviation = (
        sampler.draw_log_uniform(0.04, 0.3) if calibrated else sampler.draw_uniform(0.04, 0.6)
    )
    deviation = torch.where(is_faulty, large_deviation, sampler.draw_log_uniform(0.002, 0.04))
    terms = torch.cat([lights, lights[..., :2] * lights[..., :1]], 2)
    trend = (
        sampler.draw_bernoulli(0.5) * sampler.draw_uniform(0, 2) * terms @ sampler.draw_normal(5, 1)
    )
    misfire = (
        sampler.draw_bernoulli(0.1)
        * sampler.draw_bernoulli(0.1, light_count)
        * sampler.draw_uniform(-1, 1, light_count)
    )
    errors = deviation * (sampler.draw_normal(light_count) + trend - trend.mean(1, keepdim=True))
    return errors + misfire


def _corrupt_images(sampler: SceneSampler, radiance: Tensor) -> Tensor:
    """Assign some images to other lights, and replace some scenes with uniform noise."""
    _, light_count, pixels = radiance.shape
    is_unsolvable = sampler.draw_bernoulli(UNSOLVABLE_PROBABILITY)
    is_mismatched = is_unsolvable | (
        sampler.draw_bernoulli(0.04) & sampler.draw_bernoulli(0.1, light_count)
    )
    radiance = torch.where(is_mismatched, radiance.roll(light_count // 2, 1), radiance)
    return torch.where(
        is_unsolvable & sampler.draw_bernoulli(0.5),
        sampler.draw_uniform(0, 1, light_count, pixels),
        radiance,
    )


def _simulate_sensor(
    sampler: SceneSampler, radiance: Tensor, mask: Tensor, is_realistic: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the noisy, saturated observations, their saturation mask, and the exposure."""
    _, light_count, pixels = radiance.shape
    level = (radiance.sqrt().mean(1, keepdim=True) * mask).sum(2, keepdim=True)
    level = (level / mask.sum(2, keepdim=True).clip(min=1)).square() + 1e-6
    overexposed = sampler.draw_bernoulli(0.08)
    exposure = torch.where(
        overexposed, sampler.draw_uniform(0.5, 1.8), sampler.draw_log_uniform(0.02, 0.5)
    )
    signal = radiance * (exposure / level)
    variance = exposure * (signal + exposure * sampler.draw_log_uniform(0.03, 1))
    signal += (
        sampler.draw_log_uniform(0.001, 0.05)
        * variance.sqrt()
        * sampler.draw_normal(light_count, pixels)
    )
    signal -= (
        is_realistic
        * exposure
        * sampler.draw_bernoulli(0.2)
        * sampler.draw_log_uniform(0.002, 0.04)
    )
    # The channels of a coloured surface saturate one after another.
    last_saturation = sampler.draw_log_uniform(0.5, 4).clip(min=1)
    observed = (signal.clip(0, 1) + signal.clip(min=0).minimum(last_saturation)) / 2
    log_exponent = is_realistic * sampler.draw_bernoulli(0.2) * sampler.draw_uniform(-0.25, 0.25)
    observed **= log_exponent.exp()
    clipped = (signal > 1) & sampler.draw_bernoulli(0.85)
    return observed * mask, clipped * mask, exposure / level

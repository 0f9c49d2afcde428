"""Random materials and their reflectance. Tensors are (scenes, rows, points)."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsefold.photometric.simulation.sampler import SceneSampler

METAL_PROBABILITY = 0.12  # of each material


class Material(NamedTuple):
    """A diffuse term with a sharp and a broad specular lobe. Each field is (scenes, 1, points)."""

    albedo: Tensor
    backscatter: Tensor  # the Oren-Nayar coefficient of a rough surface
    coat: Tensor  # fraction of the Fresnel loss that applies to the diffuse term
    limb: Tensor  # Minnaert exponent minus 1
    sharp: Tensor  # reflectance at normal incidence
    sharp_width: Tensor  # GGX roughness α
    broad: Tensor
    broad_width: Tensor

    def gather_points(self, index: Tensor) -> Material:
        return Material(*(field.gather(2, index) for field in self))


def draw_material(sampler: SceneSampler, points: Tensor) -> Material:
    """Draw regions of up to three materials at `points` (scenes, 2, n), with textured albedo."""
    fields = _draw_uniform_material(sampler)
    for _ in range(2):
        other = _draw_uniform_material(sampler)
        # A repainted region has a new albedo and the same specular parameters.
        repainted = torch.cat([other[:, :1], fields[:, 1:, :1]], 1)
        other = torch.where(sampler.draw_bernoulli(0.5), repainted, other)
        pattern = sampler.draw_field(
            points, sampler.draw_log_uniform(2, 40)
        ) - sampler.draw_uniform(0, 2.5)
        fields = fields.lerp(other, (pattern * sampler.draw_log_uniform(3, 100)).sigmoid())
    material = Material(*fields.split(1, 1))
    log_texture = sampler.draw_log_uniform(0.01, 0.5) * sampler.draw_field(
        points, sampler.draw_log_uniform(5, 150)
    )
    return material._replace(albedo=(material.albedo * log_texture.exp()).clip(max=0.95))


def _draw_uniform_material(sampler: SceneSampler) -> Tensor:
    metal = sampler.draw_bernoulli(METAL_PROBABILITY)
    dark = metal | sampler.draw_bernoulli(0.12)
    specular_gain = torch.where(metal, sampler.draw_uniform(3, 9), 1)
    material = Material(
        albedo=torch.where(
            dark, sampler.draw_log_uniform(0.01, 0.15), sampler.draw_uniform(0.08, 0.9)
        ),
        backscatter=sampler.draw_bernoulli(0.35) * sampler.draw_uniform(0, 0.4),
        coat=sampler.draw_bernoulli(0.7) * sampler.draw_uniform(0, 1),
        limb=sampler.draw_bernoulli(0.4) * sampler.draw_uniform(-0.1, 0.2),
        sharp=(metal | sampler.draw_bernoulli(0.8))
        * specular_gain
        * sampler.draw_log_uniform(0.008, 0.1),
        sharp_width=sampler.draw_log_uniform(0.02, 0.35),
        broad=(metal | sampler.draw_bernoulli(0.6))
        * specular_gain
        * sampler.draw_log_uniform(0.004, 0.08),
        broad_width=sampler.draw_log_uniform(0.15, 0.7),
    )
    return torch.cat(material, 1)


def compute_reflected_radiance(
    material: Material, normals: Tensor, view: Tensor, lights: Tensor
) -> Tensor:
    """Return the radiance (scenes, q, points) towards `view`; 1 for white facing a light.

    `normals` and `view` are (scenes, 3, points), and `lights` is (scenes, q, 3). Highlights are GGX
    lobes (Walter et al. 2007) with Smith masking and Schlick's Fresnel factor.
    """
    n_dot_l, l_dot_v = (lights @ normals).clip(min=0), lights @ view
    n_dot_v = (normals * view).sum(1, keepdim=True).clip(min=0.02)
    l_dot_h = ((1 + l_dot_v) / 2).clip(1e-4, 1).sqrt()
    n_dot_h = ((n_dot_l + n_dot_v) / (2 * l_dot_h)).clip(max=1)

    tangential_dot = l_dot_v - n_dot_l * n_dot_v
    diffuse = 1 + material.backscatter * tangential_dot / torch.where(
        tangential_dot > 0, n_dot_l.maximum(n_dot_v), 1
    )
    diffuse *= (1 - material.coat * (1 - n_dot_l) ** 5) * (n_dot_l + 1e-3) ** material.limb
    radiance = material.albedo * diffuse

    fresnel = 1 + 20 * (1 - l_dot_h) ** 5
    for strength, width in (
        (material.sharp, material.sharp_width),
        (material.broad, material.broad_width),
    ):
        variance = width.square()
        distribution = variance / (n_dot_h.square() * (variance - 1) + 1).square()
        masking = n_dot_l * (variance + (1 - variance) * n_dot_v.square()).sqrt()
        masking += n_dot_v * (variance + (1 - variance) * n_dot_l.square()).sqrt()
        radiance += (strength * fresnel).clip(max=1) * distribution / (2 * masking)
    return radiance * n_dot_l

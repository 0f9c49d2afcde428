import numpy as np
import pytest
import torch
from problems import build_dome_lights, build_sphere_normals, render_images

from sparsefold.photometric import inference, training
from sparsefold.photometric.networks.calibration import CalibrationNetwork
from sparsefold.photometric.networks.normals import NormalNetwork
from sparsefold.photometric.simulation import transport
from sparsefold.photometric.simulation.materials import Material, compute_reflected_radiance
from sparsefold.photometric.simulation.sampler import SceneSampler
from sparsefold.photometric.simulation.shapes import MAP_SIDE, HeightField, sample_maps
from sparsefold.runtime.eager import set_weights

TRUTH, MASK = build_sphere_normals(32)
IMAGES = render_images(TRUTH, build_dome_lights(12), gloss=1.0).astype("f")
LIGHTS = torch.tensor(build_dome_lights(12)[None]).float()


def load_pretrained(network, name):
    set_weights(network, inference.read_model_file(name).weights)
    return network.requires_grad_(False)


def test_normal_graphs_match_pytorch():
    observed, mask = torch.tensor(IMAGES).flatten(1)[None], torch.tensor(MASK).float()[None, None]
    expected = load_pretrained(NormalNetwork(), "normals")(observed, 0 * observed, LIGHTS, mask)[1]
    pixels, output_mask = IMAGES[:, MASK], MASK[MASK]
    actual = inference.estimate_normals(
        pixels, 0 * pixels, build_dome_lights(12), MASK, output_mask
    )[0]
    assert np.percentile(np.abs(actual - expected[0].numpy()[:, MASK.ravel()]), 95) < 1e-3


def test_calibration_graph_matches_pytorch(rng):
    pixels = IMAGES[:, MASK] * rng.uniform(0.5, 2, (12, 1)).astype("f")
    observed = torch.tensor(pixels[None])
    network = load_pretrained(CalibrationNetwork(), "calibration")
    expected = network(observed, 0 * observed, LIGHTS)[0]
    actual = inference.estimate_strengths(pixels, 0 * pixels, build_dome_lights(12))[0]
    np.testing.assert_allclose(actual, expected.flatten(), atol=2e-3)


@pytest.mark.parametrize("name", training.NETWORKS)
def test_pretrained_weights_lower_loss_and_all_have_gradients(name):
    network_class, compute_losses, _ = training.NETWORKS[name]
    network = load_pretrained(network_class(), name).requires_grad_()
    trained_loss, initial_loss = (
        compute_losses(model, SceneSampler(np.random.default_rng(1), 2, "cpu"), 6)[0]
        for model in (network, network_class())
    )
    assert trained_loss < initial_loss
    trained_loss.backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
    zero_gradient_names = {
        key for key, weight in network.named_parameters() if not weight.grad.any()
    }
    assert zero_gradient_names <= {"before.0.context.matrix"}  # its input is 0 in the first layer


def build_uniform_material(count, **values):
    fields = dict.fromkeys(Material._fields, 0.0) | {"sharp_width": 0.3, "broad_width": 0.3}
    return Material(**{k: torch.full((1, 1, count), v) for k, v in (fields | values).items()})


def test_interreflection_in_spherical_bowl_matches_closed_form(rng, monkeypatch):
    """Form factors in a sphere are constant, so one bounce adds ρ Φ / 4πR² everywhere."""
    monkeypatch.setattr(transport, "BOUNCE_COUNT", 1)
    sampler, radius, rim = SceneSampler(rng, 1, "cpu"), 0.8, 0.75
    monkeypatch.setattr(sampler, "draw_uniform", lambda *_: torch.ones(1, 1, 1))
    monkeypatch.setattr(sampler, "draw_log_uniform", lambda low, _: torch.full((1, 1, 1), low))
    grid = sampler.build_grid(MAP_SIDE).unflatten(2, (MAP_SIDE, MAP_SIDE))
    squared = grid.square().sum(1, keepdim=True)
    depth = (radius**2 - squared.clip(max=rim**2)).sqrt()
    normals = torch.cat([-grid * (squared < rim**2), depth], 1)
    shape = HeightField(radius - depth, normals / normals.norm(dim=1, keepdim=True), 0 * depth)
    points = torch.cat(
        [sampler.build_grid(transport.EMITTER_GRID_SIDE), torch.tensor([[[0, 0.4], [0, 0.0]]])], 2
    )
    lights = torch.tensor([[[0, 0, 1], [0.96, 0, 0.28]]])
    material = build_uniform_material(points.shape[2], albedo=0.5)
    radiance = transport.compute_radiance(
        sampler, shape, points, sample_maps(shape.normals, points), material, lights
    )
    bounced = 0.5 * np.pi * rim**2 / (4 * np.pi * radius**2)
    assert radiance[0, 0, -2] / 0.5 - 1 == pytest.approx(bounced, rel=0.25)
    assert radiance[0, 1, -2] / 0.5 == pytest.approx(0.28 * bounced, rel=0.4)  # in cast shadow


def test_specular_lobe_integrates_to_its_reflectance(rng):
    lights = rng.standard_normal((1, 100_000, 3))
    lights = torch.tensor(lights / np.linalg.norm(lights, axis=2, keepdims=True)).float()
    up = torch.tensor([[[0.0], [0], [1]]])
    # Integrate over the sphere (mean × 4π), and divide by π, the unit of the radiance.
    radiance = compute_reflected_radiance(build_uniform_material(1, sharp=0.04), up, up, lights)
    assert 4 * radiance.mean() == pytest.approx(0.04, rel=0.15)

"""Train a photometric network on rendered scenes.

python -m sparsefold.photometric.training normals OUT.sfold
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import torch
import typer
from torch import Tensor

from sparsefold.common.validation import require_choice
from sparsefold.files.checkpoints import remove_checkpoints
from sparsefold.files.model_file import ModelFile
from sparsefold.photometric.image_source import CALIBRATION_PIXELS
from sparsefold.photometric.networks.calibration import CalibrationNetwork
from sparsefold.photometric.networks.layer import STATE_CHANNELS, compute_length
from sparsefold.photometric.networks.normals import NormalNetwork
from sparsefold.photometric.simulation.sampler import SceneSampler
from sparsefold.photometric.simulation.scenes import render_scenes
from sparsefold.runtime.eager import seed_generator, set_weights
from sparsefold.runtime.trace import MethodModule, pack_model, trace_module
from sparsefold.training.trainer import Objective, TrainingConfig, train_module

# Each training batch draws one of these numbers of lights.
LIGHT_COUNTS = (3, 4, 6, 8, 10, 10, 10, 12, 12, 12, 16, 16, 20, 24, 32, 48, 96)
VALIDATION_COUNTS = (6, 10, 10, 16, 32, 96, 96)  # lights of each validation batch
MAX_LIGHTS_AT_FULL_BATCH = 24  # with more lights, a batch has fewer scenes
CROP_SIDE = 36  # pixels of a scene for the normal network
OVERVIEW_SIDE = 28  # pixels of a scene for the calibration network
DAMPING_SCALE = 0.3  # radians; the loss grows logarithmically with larger errors

type Losses = tuple[Tensor, Tensor]  # the training loss and the validation error


def compute_normal_losses(
    network: NormalNetwork, sampler: SceneSampler, light_count: int
) -> Losses:
    scenes = render_scenes(sampler, light_count, CROP_SIDE, calibrated=True)
    mask = scenes.mask * (scenes.observed.amax(1, keepdim=True) > 0)
    initial_fit, fit, expected = network(*scenes[:3], mask.unflatten(2, (CROP_SIDE, CROP_SIDE)))
    error = _compute_chord_error(fit, scenes.normals)
    albedo = (compute_length(fit) / scenes.albedo).log().abs().clip(max=0.5)
    loss = (
        _damp_error(error)
        + 0.2 * _damp_error(_compute_chord_error(initial_fit, scenes.normals))
        + 0.03 * albedo
    )
    loss = loss + 0.01 * _compute_error_estimate_loss(error, expected)
    return 10 * (loss * mask).sum() / mask.sum(), (error * mask).sum().rad2deg() / mask.sum()


def compute_calibration_losses(
    network: CalibrationNetwork, sampler: SceneSampler, light_count: int
) -> Losses:
    light_count = max(light_count, 4)  # three lights do not constrain their strengths
    scenes = render_scenes(sampler, light_count, OVERVIEW_SIDE, calibrated=False)
    priorities = scenes.mask + sampler.draw_uniform(0, 1, 1, OVERVIEW_SIDE**2)
    indices = priorities.topk(CALIBRATION_PIXELS).indices
    observed, clipped, normals, mask = (
        rows.gather(2, indices.expand(-1, rows.shape[1], -1))
        for rows in (scenes.observed, scenes.clipped, scenes.normals, scenes.mask)
    )
    estimates, expected, fit = network.run_iterations(observed, clipped, scenes.lights)
    errors = torch.stack(estimates) - scenes.log_strengths
    errors = errors - errors.mean(2, keepdim=True)
    # A trend across the rig tilts every normal, so penalise it separately.
    offsets = scenes.lights - scenes.lights.mean(1, keepdim=True)
    trend = (errors * offsets).sum(2).norm(dim=2) / offsets.square().sum((1, 2))
    error = errors.abs().mean((2, 3))
    iteration_losses = (1 + (error + trend) / 0.02).log().mean(1)
    loss = (
        iteration_losses[-1]
        + iteration_losses.mean()
        + 3 * (_damp_error(_compute_chord_error(fit, normals)) * mask).mean()
    )
    loss = loss + 0.1 * _compute_error_estimate_loss(error[-1], expected.flatten()).mean()
    return loss, 100 * error[-1].mean()


def _compute_chord_error(scaled_normals: Tensor, normals: Tensor) -> Tensor:
    chord = scaled_normals / compute_length(scaled_normals) - normals
    return (chord.square().sum(1, True) + 1e-7).sqrt()


def _damp_error(error: Tensor) -> Tensor:
    return DAMPING_SCALE * (error / DAMPING_SCALE).log1p()


def _compute_error_estimate_loss(error: Tensor, expected: Tensor) -> Tensor:
    """Return a loss that is minimal where √`expected` is the mean of √`error`."""
    return 2 * ((error.detach() + 1e-3) / expected).sqrt() + expected.log()


def trace_graphs(network: NormalNetwork | CalibrationNetwork) -> dict[str, onnx.ModelProto]:
    pixels = {name: torch.ones(1, 5, 8) for name in ("observed", "clipped")}
    pixels["lights"] = torch.ones(1, 5, 3)
    if isinstance(network, CalibrationNetwork):
        return {"forward": trace_module(network, pixels, ["log_strengths", "error"], (1, 2))}
    state = torch.ones(1, 3 + STATE_CHANNELS, 8)
    images = {"state": torch.ones(1, 3 + STATE_CHANNELS, 8, 8)}
    images |= {name: torch.ones(1, 1, 8, 8) for name in ("level", "mask")}
    # The keys are the graphs' names in the model file.
    stages = {
        "alone": ("encode_pixels", pixels, ["state", "level"], (1, 2)),
        "together": ("mix_neighbors", images, ["shared"], (2, 3)),
        "finish": (
            "decode_pixels",
            pixels | {"state": state},
            ["scaled_normals", "error", "weights"],
            (1, 2),
        ),
    }
    return {
        name: trace_module(MethodModule(network, method), inputs, outputs, dynamic_axes)
        for name, (method, inputs, outputs, dynamic_axes) in stages.items()
    }


NETWORKS: dict[str, tuple[type[NormalNetwork | CalibrationNetwork], Callable[..., Losses], str]] = {
    "normals": (NormalNetwork, compute_normal_losses, "{:.2f}°"),
    "calibration": (CalibrationNetwork, compute_calibration_losses, "{:.2f}%"),
}


def train_network(
    name: Annotated[str, typer.Argument(help="normals or calibration.")],
    output: Path,
    minutes: float = 40,
    steps: int | None = None,
    scenes: Annotated[int, typer.Option(help="Scenes in a batch; use tens on a GPU.")] = 3,
    start: Annotated[
        Path | None, typer.Option(help="A model file with the initial weights.")
    ] = None,
    seed: int = 0,
    device: str = "cpu",
) -> None:
    """Train on rendered scenes, and write the model to `output`."""
    require_choice(name, NETWORKS, "network")
    network_class, compute_losses, score_format = NETWORKS[name]
    with seed_generator(seed):
        network = network_class()
    if start:
        set_weights(network, ModelFile.read(start).weights)

    def compute_batch_losses(rng: np.random.Generator, light_count: int) -> Losses:
        scene_count = max(round(scenes * min(MAX_LIGHTS_AT_FULL_BATCH / light_count, 1) ** 0.8), 1)
        return compute_losses(network, SceneSampler(rng, scene_count, device), light_count)

    def compute_validation_error() -> float:
        rng = np.random.default_rng([2**31, 0, 1])  # distinct from the seed of every training step
        errors = [float(compute_batch_losses(rng, count)[1]) for count in VALIDATION_COUNTS]
        return float(np.mean(errors))

    objective = Objective(
        lambda rng: compute_batch_losses(rng, int(rng.choice(LIGHT_COUNTS)))[0],
        compute_validation_error,
        score_format.format,
        {"network": name},
    )
    checkpoint = output.with_suffix(".checkpoint")
    config = TrainingConfig(steps, minutes, seed=seed, device=device, checkpoint=checkpoint)
    history = train_module(
        network, objective, replace(config, matrix_rate=0.008, weight_decay=0.02)
    )
    settings = {"description": "Trained on rendered scenes only.", "steps": history.steps}
    pack_model("photometric", settings, network.cpu(), trace_graphs(network)).save(output)
    remove_checkpoints(checkpoint)
    best, untrained = map(score_format.format, (history.best, history.untrained))
    print(f"Wrote {output}: {best} on rendered scenes, from {untrained}, in {history.steps} steps.")


if __name__ == "__main__":
    typer.run(train_network)

"""Train a block model on pairs of images, and trace it."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

import torch

from sparsefold.common.image_validation import convert_to_image, require_same_size
from sparsefold.common.missing_pixels import replace_outliers
from sparsefold.common.validation import (
    Array,
    convert_to_array,
    require,
    require_choice,
    require_finite,
)
from sparsefold.files.model_file import compute_fingerprint
from sparsefold.imaging.block_model.crops import Pair
from sparsefold.imaging.block_model.measurement_layers import BlockMatrixLayer
from sparsefold.imaging.block_model.model import ImageModel
from sparsefold.imaging.block_model.networks import ImageNetwork, build_network
from sparsefold.imaging.block_model.patches import PatchNetwork
from sparsefold.imaging.block_model.settings import ImageModelSettings, resolve_settings
from sparsefold.imaging.block_model.tasks import CompressionTask
from sparsefold.imaging.block_model.training import TrainingData, build_initial_matrix
from sparsefold.runtime.eager import copy_weights, seed_generator, set_weights
from sparsefold.runtime.trace import MethodModule, pack_model, require_traceable, trace_module
from sparsefold.training.trainer import TrainingConfig

DEFAULT_LEARNING_RATES = {"default": 0.015, "lesita": 0.004}  # by method


def train_block_model(
    pairs: Iterable[tuple[Any, Any]],
    config: TrainingConfig,
    *,
    task: str | None,
    architecture: dict[str, Any],
    task_options: dict[str, Any],
    noise: float | None,
    coupling: str,
    start: ImageModel | None,
    learning_rate: float | None,
    description: str,
) -> ImageModel:
    """`architecture` and `task_options` hold those options of `train` that the caller passed."""
    start_time = time.monotonic()
    require_choice(coupling, ("a", "b"), "coupling")
    if (matrix := task_options.get("matrix")) is not None:
        matrix = _validate_sensing_matrix(matrix)
        task_options = task_options | {"matrix": matrix}
    settings = resolve_settings(
        start.settings if start else None, task, architecture, task_options, noise
    )
    peak_rate = DEFAULT_LEARNING_RATES[settings.method] if learning_rate is None else learning_rate
    config = replace(config, learning_rate=peak_rate, matrix_rate=peak_rate)
    if settings.method == "default":  # the patch model's layers share their weights
        with torch.device("meta"):  # computes shapes without allocating memory
            require_traceable(sum(w.nbytes for w in copy_weights(build_network(settings)).values()))
    pairs = _validate_pairs(pairs)
    data = TrainingData(pairs, settings, config.device)
    identity = asdict(settings) | {
        "images": compute_fingerprint(*(target for target, _ in pairs)),
        "guides": compute_fingerprint(*(guide for _, guide in pairs)),
        "start": start and compute_fingerprint(*start.file.weights.values()),
        "coupling": coupling,
    }
    with seed_generator(config.seed):
        if isinstance(data.task, CompressionTask):
            moments = data.estimate_moments()
            initial_matrix = (
                build_initial_matrix(settings, moments) if matrix is None else torch.tensor(matrix)
            )
            layer = BlockMatrixLayer(initial_matrix, moments, settings.sensing)
            network = build_network(settings, layer).to(config.device)
        else:
            network = build_network(settings).to(config.device)
        if matrix is not None:
            identity["matrix"] = compute_fingerprint(matrix)
        if start is not None:
            _copy_start_weights(network, start, settings, has_user_matrix=matrix is not None)
        config = config.reserve_overhead(time.monotonic() - start_time, network)
        if isinstance(network, PatchNetwork) and start is None:
            history = data.train_lesita(network, config, identity, coupling)
        else:
            history = data.train_network(network, config, identity)
    settings = replace(settings, description=description, validation_db=round(-history.best, 2))
    return _trace_model(network.cpu(), settings)


def _validate_pairs(pairs: Iterable[tuple[Any, Any]]) -> list[Pair]:
    validated_pairs: list[Pair] = []
    for index, (target, guide) in enumerate(pairs):
        target = convert_to_image(target, f"target {index}")
        if guide is not None:
            guide = convert_to_image(guide, f"guide {index}", allow_color=True)
            require_same_size(guide, f"guide {index}", target.shape, "its target")
            guide = replace_outliers(guide)[0]
        validated_pairs.append((replace_outliers(target, isolated=False)[0], guide))
    return validated_pairs


def _validate_sensing_matrix(value: Any) -> Array:
    matrix = convert_to_array(value, "matrix")
    has_square_blocks = matrix.ndim == 2 and math.isqrt(matrix.shape[1]) ** 2 == matrix.shape[1]
    require(
        has_square_blocks and 0 < len(matrix) <= matrix.shape[1],
        f"matrix has shape {matrix.shape}; it must be (m, block²) with m ≤ block²",
    )
    require(matrix.dtype.kind != "c", f"matrix has dtype {matrix.dtype}; pass a real matrix")
    require(matrix.any(), "matrix is all zeros; pass a matrix with a non-zero entry")
    require_finite(matrix, "matrix")
    return matrix.astype("float32", order="C")


def _copy_start_weights(
    network: ImageNetwork, start: ImageModel, settings: ImageModelSettings, has_user_matrix: bool
) -> None:
    """Copy the weights of `start`, including its measurement layer if the settings match."""
    fields = ("task", "block", "measurements", "sensing")
    is_same_operator = not has_user_matrix and all(
        getattr(start.settings, field) == getattr(settings, field) for field in fields
    )
    require(
        is_same_operator or settings.method == "default",
        "start is a 'lesita' model, which is tied to its Φ; omit ratio, block, binary and matrix",
    )
    skipped_prefixes = () if is_same_operator else ("operator.",)
    copied_weights = {
        name: weight
        for name, weight in start.file.weights.items()
        if not name.startswith(skipped_prefixes)
        and (not name.endswith("gain") or bool(settings.noise) == bool(start.settings.noise))
    }
    set_weights(network, copy_weights(network) | copied_weights)


def _trace_model(network: ImageNetwork, settings: ImageModelSettings) -> ImageModel:
    side_length = 3 * math.lcm(settings.block, 2)
    mask = torch.ones(1, 1, side_length, 2 * side_length)
    y = network.operator.measure(mask, mask).detach()
    inputs = {"y": y, "guide": mask.repeat(1, 3, 1, 1), "mask": mask}
    modules = {"forward": network, "baseline": MethodModule(network, "baseline")}
    graphs = {
        name: trace_module(module, inputs, ["image"], free_axes=(0, 1, 2, 3))
        for name, module in modules.items()
    }
    return ImageModel(pack_model("imaging", asdict(settings), network, graphs))

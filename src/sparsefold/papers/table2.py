"""Table II of the LeSITA paper: near-infrared images from compressed patches."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefold.common.validation import Array, require
from sparsefold.core.coupled import AUTOENCODER_FRACTION, CoupledAutoencoder
from sparsefold.imaging import pixels
from sparsefold.imaging.block_model.crops import Pair
from sparsefold.imaging.block_model.evaluate import compute_psnr
from sparsefold.imaging.block_model.measurement_layers import BlockMatrixLayer
from sparsefold.imaging.block_model.patches import PatchNetwork
from sparsefold.imaging.block_model.settings import resolve_settings
from sparsefold.imaging.block_model.training import TrainingData, build_initial_matrix
from sparsefold.imaging.pairs import read_pairs
from sparsefold.papers import baselines
from sparsefold.papers.experiment import Experiment, ResultTable
from sparsefold.training.checkpoint import TrainingHistory
from sparsefold.training.trainer import TrainingConfig

BLOCK_SIDE = 16  # pixels; this and the next three values are the paper's
CROP_SIDE = 256  # pixels of a test image
LAYER_COUNT = 7  # of each unrolled network
RATIOS = (0.5, 0.25)  # measurements per pixel of a patch
ROUND_STEPS = 1000  # training steps in each round
MIN_ROUND_GAIN_DB = 0.05  # training stops after a round with a smaller validation gain
STRIDES = {"overlapping": 4, "true rate": BLOCK_SIDE}  # pixels between patches, by protocol
# Mean PSNR at the two ratios.
PUBLISHED_PSNR = {
    "LISTA": (43.16, 37.71),
    "LAMP": (42.87, 36.39),
    "DL": (34.31, 32.72),
    "Multimodal": (39.69, 37.95),
    "LeSITA-B": (40.94, 36.29),
    "LeSITA-A": (44.04, 39.57),
}
COLUMNS = (*PUBLISHED_PSNR, "Linear")
PAPER_SCENES = (
    "country/0070",
    "field/0058",
    "forest/0058",
    "indoor/0056",
    "mountain/0055",
    "oldbuilding/0103",
    "street/0057",
    "urban/0102",
    "water/0083",
)

type ScenePairs = dict[str, Pair]
type RecoverFunction = Callable[[Tensor, Tensor], Tensor]  # from (image, guide) to the estimate


def run_experiment(experiment: Experiment) -> list[ResultTable]:
    training, test_sets = _read_scenes(
        experiment.get_data_directory("RGB and near-infrared pairs"), experiment.quick
    )

    @cache
    def get_training_data(ratio: float) -> TrainingData:
        settings = resolve_settings(None, "compress", {"method": "lesita"}, {"ratio": ratio}, None)
        return TrainingData(training, settings, experiment.device)

    get_moments = cache(lambda: get_training_data(RATIOS[0]).estimate_moments())

    def compute_result(column: str, ratio: float, config: TrainingConfig) -> dict[str, Any]:
        config = replace(config, steps=2, validation_count=1)
        if not experiment.quick:
            config = replace(config, steps=ROUND_STEPS, min_round_gain=MIN_ROUND_GAIN_DB)
        recover, history = _train_model(column, get_training_data(ratio), get_moments(), config)
        psnrs = {
            f"{test_set}, {protocol}": {
                name: _evaluate_psnr(recover, pair, stride) for name, pair in scenes.items()
            }
            for (test_set, scenes), (protocol, stride) in product(
                test_sets.items(), STRIDES.items()
            )
        }
        scores = [history.untrained, *history.rounds, history.best] if history else []
        return psnrs | {"validation": [-score for score in scores]}

    results = {
        (column, ratio): experiment.load_or_compute(
            f"{column}-{ratio}", partial(compute_result, column, ratio)
        )
        for ratio, column in product(RATIOS, COLUMNS)
    }
    tables: list[ResultTable] = []
    summary: list[list[Any]] = []
    for (test_set, scenes), (protocol, stride), ratio in product(
        test_sets.items(), STRIDES.items(), RATIOS
    ):
        psnr_columns = [results[column, ratio][f"{test_set}, {protocol}"] for column in COLUMNS]
        means = [fmean(column.values()) for column in psnr_columns]
        rate = _compute_sampling_rate(ratio, stride)
        rows: list[list[object]] = [
            [name, *(column[name] for column in psnr_columns)] for name in scenes
        ]
        caption = (
            f"PSNR in dB on {test_set} at ratio {ratio}, {protocol}:"
            f" {rate:.2f} measurements a pixel."
        )
        name = f"{test_set}-{protocol.replace(' ', '-')}-{ratio}"
        tables.append(ResultTable(name, caption, ["Image", *COLUMNS], [*rows, ["mean", *means]]))
        summary.append([test_set, protocol, ratio, rate, *means])
    for index, ratio in enumerate(RATIOS):
        published = [psnr_columns[index] for psnr_columns in PUBLISHED_PSNR.values()]
        rate = _compute_sampling_rate(ratio, STRIDES["overlapping"])
        summary.append(["published", "overlapping", ratio, rate, *published, None])
    with experiment.open_figure("table2", 1, 2) as axes:
        for axis, ratio in zip(axes[0], RATIOS, strict=True):
            for test_set, protocol, row_ratio, _, *means in summary[: -len(RATIOS)]:
                if row_ratio == ratio:
                    axis.plot(np.array(means), COLUMNS, "o", label=f"{test_set}, {protocol}")
            axis.set(title=f"ratio {ratio}", xlabel="mean PSNR (dB)")
        axes[0, 0].legend(fontsize=7)
    header = ["Images", "Protocol", "Ratio", "Measurements a pixel", *COLUMNS]
    return [
        ResultTable("means", "Mean PSNR in dB.", header, summary),
        _build_validation_table(results),
        *tables,
    ]


def _compute_sampling_rate(ratio: float, stride: int) -> float:
    """Return the measurements per pixel of a test image, with a patch at every `stride` pixels."""
    patches_per_side = (CROP_SIDE - BLOCK_SIDE) // stride + 1
    return ratio * (patches_per_side * BLOCK_SIDE / CROP_SIDE) ** 2


def _build_validation_table(results: dict[tuple[str, float], dict[str, Any]]) -> ResultTable:
    rows = [
        [column, ratio, len(scores) - 1, scores[0], scores[-1], scores[-1] - scores[-2]]
        for (column, ratio), result in results.items()
        if (scores := result["validation"])
    ]
    header = ["Model", "Ratio", "Rounds", "Untrained", "Trained", "Gain of the last round"]
    return ResultTable("validation", "Mean PSNR in dB on the validation crops.", header, rows)


def _read_scenes(directory: Path, quick: bool) -> tuple[list[Pair], dict[str, ScenePairs]]:
    """Return training pairs and test sets: the paper's nine scenes, and any test directory."""
    training: list[Pair] = []
    test_sets: dict[str, ScenePairs] = {}
    for name, (target, guide) in read_pairs(directory, "*_nir.*", "*_rgb.*"):
        scene = name.rpartition("_nir")[0]
        is_paper_scene = scene.replace("_", "/").endswith(PAPER_SCENES)
        if not is_paper_scene and "test" not in Path(name).parts[:-1]:
            training.append((target, guide))
            continue
        assert guide is not None
        scenes = test_sets.setdefault("paper-scenes" if is_paper_scene else "test", {})
        if not (quick and scenes):
            size = min(CROP_SIDE, *target.shape) // BLOCK_SIDE * BLOCK_SIDE
            label = scene.removeprefix("paper-scenes/").removeprefix("test/")
            scenes[label] = pixels.crop_center(target, size), pixels.crop_center(guide, size)
    require(training, f"{directory} holds no training pairs; add *_nir.* and *_rgb.* images")
    require(
        test_sets,
        f"{directory} holds no test pairs; add the paper's nine scenes or a directory named test",
    )
    return training, test_sets


def _train_model(
    column: str, training_data: TrainingData, moments: Tensor, config: TrainingConfig
) -> tuple[RecoverFunction, TrainingHistory | None]:
    start = build_initial_matrix(training_data.settings, moments)
    m = training_data.settings.measurements
    operator = BlockMatrixLayer(start, moments, "learned")
    if column == "Linear":
        return lambda image, guide: operator.compute_baseline(
            operator.measure(image, image), image
        ), None
    config = replace(config, learning_rate=0.01, matrix_rate=0.004)
    if column == "DL":
        operator = baselines.TernaryBlockMatrix(
            torch.randn_like(start) / BLOCK_SIDE, moments, "learned"
        )
        network = PatchNetwork(operator, baselines.FullyConnectedDecoder(m, BLOCK_SIDE**2))
        # The layers are too wide for Muon to orthogonalise.
        config = replace(config, muon=False, learning_rate=1e-3, matrix_rate=1e-3)
    elif column == "Multimodal":
        network = PatchNetwork(operator, baselines.MultimodalDecoder(m, BLOCK_SIDE**2))
        config = replace(config, learning_rate=1e-3, matrix_rate=0.02)
    elif column in ("LISTA", "LAMP"):
        network = PatchNetwork(
            operator, baselines.UnguidedDecoder(column.lower(), start, LAYER_COUNT)
        )
    else:
        network = PatchNetwork(operator, CoupledAutoencoder(start, LAYER_COUNT))
    if column.startswith("LeSITA"):
        # Lengthen the run, so that its second stage has as many steps as the other models.
        config = config.create_stage(1 / (1 - AUTOENCODER_FRACTION))
        history = training_data.train_lesita(
            network.to(config.device), config, {}, column[-1].lower()
        )
    else:
        history = training_data.train_network(network, config, {})
    network.cpu()
    return lambda image, guide: network(operator.measure(image, image), guide, image), history


@torch.no_grad()
def _evaluate_psnr(recover: RecoverFunction, pair: Pair, stride: int) -> float:
    """Recover the patches at every multiple of `stride`, and average where they overlap."""
    target, guide = pair
    assert guide is not None
    low, span = pixels.compute_value_range(target)
    image = torch.tensor(pixels.normalize_image(target, low, span))[None, None]
    channels = pixels.convert_to_guide_channels(pixels.normalize_to_unit_range(guide))
    guide_tensor = torch.tensor(channels.copy())[None]
    total, count = torch.zeros_like(image), torch.zeros_like(image)
    for top, left in product(range(0, BLOCK_SIDE, stride), repeat=2):
        rows, columns = (
            slice(offset, len(target) - -offset % BLOCK_SIDE) for offset in (top, left)
        )
        total[..., rows, columns] += recover(
            image[..., rows, columns], guide_tensor[..., rows, columns]
        )
        count[..., rows, columns] += 1
    estimate: Array = (total / count)[0, 0].numpy() * span + low
    return compute_psnr(estimate, target)

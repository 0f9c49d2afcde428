"""The EBT poster's photometric stereo: the Stanford bunny with synthetic outliers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm

from sparsefold.common.image_validation import convert_to_mask
from sparsefold.common.validation import Array, require
from sparsefold.files.array_output import write_array
from sparsefold.files.arrays import read_table
from sparsefold.files.images import read_image
from sparsefold.papers import sparse
from sparsefold.papers.experiment import Experiment, ResultTable
from sparsefold.photometric import outliers
from sparsefold.photometric.solvers import build_l1_solver
from sparsefold.photometric.surface import angular_error
from sparsefold.priors.sampling import draw_bernoulli_gaussian
from sparsefold.training.trainer import TrainingConfig

LIGHT_COUNTS = (15, 25, 35)  # the poster does not state its number of lights
SPARSITIES = (0.8, 0.9)  # fractions of inliers; training uses the first
METHODS = ("least-squares", "l1", "lista-ss", "ebt-lista-ss", "default")
PUBLISHED_RATIO = 0.0067 / 0.0026  # error of LISTA-SS over that of EBT-LISTA-SS


def run_experiment(experiment: Experiment) -> list[ResultTable]:
    directory = experiment.get_data_directory("normals.npy, lights.npy and mask.png")
    mask = convert_to_mask(read_image(directory / "mask.png"))
    all_lights = read_table(directory / "lights.npy").values
    all_lights = np.array(all_lights if all_lights.shape[1] == 3 else all_lights.T, float)
    require(
        len(all_lights) >= max(LIGHT_COUNTS),
        f"lights.npy has {len(all_lights)} lights; give at least {max(LIGHT_COUNTS)}",
    )
    truth = read_table(directory / "normals.npy").values.reshape(*mask.shape, 3)[mask]

    def get_errors_path(method: str, light_count: int, sparsity: float) -> Path:
        return experiment.output_directory / "cells" / f"{method}-{light_count}-{sparsity}.npy"

    def compute_result(method: str, light_count: int, config: TrainingConfig) -> list[float]:
        lights = all_lights[np.linspace(0, len(all_lights) - 1, light_count).round().astype(int)]
        estimate_outliers, means = _build_outlier_estimator(method, lights, config, experiment), []
        for sparsity in SPARSITIES:
            true_outliers = draw_bernoulli_gaussian(
                experiment.create_rng(light_count), len(truth), light_count, 1 - sparsity
            )
            observed = truth @ lights.T + true_outliers
            errors = angular_error(
                (observed - estimate_outliers(observed)) @ np.linalg.pinv(lights).T, truth
            )
            write_array(get_errors_path(method, light_count, sparsity), errors)
            means.append(float(errors.mean()))
        return means

    rows = []
    for light_count in LIGHT_COUNTS:
        means = {
            method: experiment.load_or_compute(
                f"{method}-{light_count}", partial(compute_result, method, light_count)
            )
            for method in METHODS
        }
        for index, sparsity in enumerate(SPARSITIES):
            ratio = means["lista-ss"][index] / means["ebt-lista-ss"][index]
            rows.append(
                [light_count, sparsity, *(means[method][index] for method in METHODS), ratio]
            )
    with experiment.open_figure("errors", len(LIGHT_COUNTS), len(METHODS)) as axes:
        for (row, column), axis in np.ndenumerate(axes):
            light_count = LIGHT_COUNTS[row]
            method = METHODS[column]
            errors = np.full(mask.shape, np.nan)
            errors[mask] = read_table(get_errors_path(method, light_count, 0.9)).values
            image = axis.imshow(errors.clip(1e-4), norm=LogNorm(1e-4, 100))
            axis.set(title=f"{method}, {light_count} lights", xticks=[], yticks=[])
        axes[0, 0].figure.colorbar(image, ax=axes, label="degrees, tested at sparsity 0.9")
    caption = (
        "Mean angular error in degrees, trained at sparsity 0.8. The ratio is LISTA-SS's error over"
        f" EBT-LISTA-SS's; the poster's is {PUBLISHED_RATIO:.1f}, at sparsity 0.9."
    )
    return [ResultTable("errors", caption, ["Lights", "Tested at", *METHODS, "Ratio"], rows, ".3g")]


def _build_outlier_estimator(
    method: str, lights: Array, config: TrainingConfig, experiment: Experiment
) -> Callable[[Array], Array]:
    if method == "least-squares":
        return np.zeros_like
    if method == "l1":
        return lambda observed: observed - build_l1_solver(lights)(observed) @ lights.T
    if method == "default":
        matrix = outliers.build_null_space_matrix(lights)
        config = replace(config, steps=experiment.select_size(100, 2))
        solver = sparse.fit_default_solver(
            matrix, config, density=outliers.DENSITY, snr_db=math.inf
        )
        return lambda observed: solver.solve(observed @ matrix.T).x
    optimizer_options = {
        name: getattr(outliers.TRAINING_CONFIG, name)
        for name in ("learning_rate", "matrix_rate", "muon")
    }
    return outliers.train_outlier_estimator(
        lights, method, replace(config, steps=experiment.select_size(1200, 20), **optimizer_options)
    )

"""The EBT poster's adaptivity test: trained at one sparsity, tested at others."""

import math
from dataclasses import replace
from functools import partial

from sparsefold.common.metrics import compute_nmse_db
from sparsefold.papers import sparse
from sparsefold.papers.convergence import EBT_VARIANTS
from sparsefold.papers.experiment import Experiment, ResultTable
from sparsefold.signals.examples import SignalSampler
from sparsefold.training.trainer import TrainingConfig

SPARSITIES = (0.8, 0.9, 0.99)  # fractions of zero entries; training uses the first
BASELINE_METHODS = ("lista-cp", "lista-ss", "alista")


def run_experiment(experiment: Experiment) -> list[ResultTable]:
    matrix = sparse.draw_gaussian_matrix(experiment.create_rng(0), 250, 500)
    samplers = [SignalSampler(matrix, (1 - sparsity,) * 2) for sparsity in SPARSITIES]
    tests = [
        sampler.draw(experiment.create_rng(1), experiment.select_size(10_000, 100))
        for sampler in samplers
    ]

    def compute_result(method: str, config: TrainingConfig) -> list[list[float]]:
        if method == "default":
            config = replace(config, steps=experiment.select_size(100, 5))
            solver = sparse.fit_default_solver(
                matrix, config, density=0.2, snr_db=math.inf, layers=16
            )
            return [[compute_nmse_db(solver.solve(test.y).x, test.x)] for test in tests]
        config = replace(config, steps=experiment.select_size(400, 20), matrix_rate=2e-5)
        model = sparse.train_network(
            method, matrix, samplers[0].draw, config, batch=32, power=0.4, learning_rate=0.035
        )
        return [sparse.evaluate_layers(model, test)["curve"] for test in tests]

    names = [
        *(name for baseline in BASELINE_METHODS for name in (baseline, EBT_VARIANTS[baseline])),
        "default",
    ]
    curves = {
        name: experiment.load_or_compute(name, partial(compute_result, name)) for name in names
    }
    final_nmse = {name: [curve[-1] for curve in curves[name]] for name in names}
    rows: list[list[object]] = []
    for baseline in BASELINE_METHODS:
        gains = [
            a - b
            for a, b in zip(final_nmse[baseline], final_nmse[EBT_VARIANTS[baseline]], strict=True)
        ]
        rows += [
            [baseline, *final_nmse[baseline]],
            [EBT_VARIANTS[baseline], *final_nmse[EBT_VARIANTS[baseline]]],
            ["gain", *gains],
        ]
    with experiment.open_figure("adaptivity", 1, len(SPARSITIES)) as axes:
        for index, axis in enumerate(axes[0]):
            for color, baseline in enumerate(BASELINE_METHODS):
                axis.plot(range(1, 17), curves[baseline][index], f"C{color}--")
                axis.plot(
                    range(1, 17), curves[EBT_VARIANTS[baseline]][index], f"C{color}", label=baseline
                )
            axis.set(
                title=f"tested at sparsity {SPARSITIES[index]}", xlabel="layer", ylabel="NMSE (dB)"
            )
        axes[0, 0].legend(fontsize=8, title="solid: with EBT", title_fontsize=8)
    header = ["Method", *(f"Tested at {sparsity}" for sparsity in SPARSITIES)]
    caption = "NMSE in dB at 16 layers, noiseless, trained at sparsity 0.8."
    return [
        ResultTable("nmse", caption, header, [*rows, ["default", *final_nmse["default"]]], ".1f")
    ]

"""The EBT poster's convergence plots: NMSE by layer, with and without error-based thresholds."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sparsefold.common.metrics import compute_nmse_db
from sparsefold.papers import sparse
from sparsefold.papers.experiment import Experiment, ResultTable
from sparsefold.signals.examples import SignalSampler
from sparsefold.training.trainer import TrainingConfig

# The SNR in dB and the condition number of each problem.
SETTINGS = {
    "noiseless": (math.inf, None),
    "SNR 40": (40.0, None),
    "SNR 20": (20.0, None),
    "condition 30": (math.inf, 30),
}
# The poster's "LISTA" is LISTA-CP.
EBT_VARIANTS = {
    "lista-cp": "ebt-lista",
    "lista-ss": "ebt-lista-ss",
    "alista": "ebt-alista",
    "elista": "ebt-elista",
    "hybrid-lista-ss": "ebt-hybrid-lista-ss",
}
# Noiseless, at 16 layers.
PUBLISHED_NMSE_DB = {"lista": -35, "lista-cp": -30, "lamp": -55, "lista-ss": -63, "alista": -79}
TWO_STEP_METHODS = ("elista", "hybrid-lista-ss")  # two gradient steps in each layer


def run_experiment(experiment: Experiment) -> list[ResultTable]:
    shape = (50, 100) if experiment.quick else (250, 500)
    signal_count = experiment.select_size(10_000, 100)

    def compute_result(
        setting: str, method: str, options: dict[str, Any], config: TrainingConfig
    ) -> dict[str, Any]:
        snr_db, condition = SETTINGS[setting]
        matrix = sparse.draw_gaussian_matrix(experiment.create_rng(0), *shape, condition)
        sampler = SignalSampler(matrix, (0.1, 0.1), (snr_db, snr_db))
        test = sampler.draw(experiment.create_rng(1), signal_count)
        if method == "default":
            config = replace(config, steps=experiment.select_size(100, 2))
            solver = sparse.fit_default_solver(
                matrix, config, density=0.1, snr_db=snr_db, layers=16
            )
            x = solver.solve(test.y).x
            return {
                "curve": [compute_nmse_db(x, test.x)],
                "median": sparse.compute_median_nmse_db(x, test.x),
            }
        # A method and its EBT variant get equal steps. Hybrid's convolutions make steps slow.
        is_hybrid = "hybrid" in method
        steps = 160 if is_hybrid else 600 if snr_db == math.inf else 300
        config = replace(config, steps=experiment.select_size(steps, 4), matrix_rate=2e-5)
        # Without noise the densest signals dominate the NMSE, so train at a higher density. ELISTA
        # solves the others to float32 precision, where they give no gradient.
        density = 0.15 if "elista" in method else 0.12
        training_sampler = (
            replace(sampler, density=(density, density)) if snr_db == math.inf else sampler
        )
        training_options: dict[str, Any] = {
            "batch": 16 if is_hybrid else 32,
            "power": 0.4,
            "learning_rate": 0.035,
            "snr_db": snr_db,
        }
        model = sparse.train_network(
            method, matrix, training_sampler.draw, config, **training_options | options
        )
        return sparse.evaluate_layers(model, test)

    def get_result(setting: str, method: str, **options: int) -> dict[str, Any]:
        name = "-".join([*setting.split(), method, *(f"{k}{v}" for k, v in options.items())])
        return experiment.load_or_compute(name, partial(compute_result, setting, method, options))

    methods = [
        "lista",
        "lamp",
        *(name for pair in EBT_VARIANTS.items() for name in pair),
        "default",
    ]
    results = {
        (setting, method): get_result(setting, method) for setting in SETTINGS for method in methods
    }

    def get_final_nmse(setting: str, method: str) -> float:
        return results[setting, method]["curve"][-1]

    rows = [
        [m, PUBLISHED_NMSE_DB.get(m), *(get_final_nmse(s, m) for s in SETTINGS)] for m in methods
    ]
    medians = [[m, *(results[s, m]["median"] for s in SETTINGS)] for m in methods]
    gains = [
        [
            baseline,
            *(get_final_nmse(s, baseline) - get_final_nmse(s, ebt) for s in SETTINGS),
            get_final_nmse("noiseless", baseline)
            - get_result("noiseless", ebt, norm=1)["curve"][-1],
        ]
        for baseline, ebt in EBT_VARIANTS.items()
    ]
    equal_cost_rows = [
        [name, get_result("noiseless", name, layers=8)["curve"][-1]]
        for baseline in TWO_STEP_METHODS
        for name in (baseline, EBT_VARIANTS[baseline])
    ]
    phases = [
        [name, *_fit_two_phases(results["noiseless", name]["curve"])]
        for name in ("lista-ss", "ebt-lista-ss")
    ]
    with experiment.open_figure("convergence", 2, 2) as axes:
        for axis, setting in zip(axes.flat, SETTINGS, strict=True):
            for color, (baseline, ebt) in enumerate(EBT_VARIANTS.items()):
                axis.plot(range(1, 17), results[setting, baseline]["curve"], f"C{color}--")
                axis.plot(range(1, 17), results[setting, ebt]["curve"], f"C{color}", label=baseline)
            axis.plot(16, get_final_nmse(setting, "default"), "k*", label="default solver")
            axis.set(title=setting, xlabel="layer", ylabel="NMSE (dB)", xticks=range(2, 17, 2))
        axes[0, 0].legend(fontsize=7, title="solid: with EBT", title_fontsize=7)
    return [
        ResultTable(
            "nmse",
            f"NMSE in dB at 16 layers on {signal_count:,} signals.",
            ["Method", "Published, noiseless", *SETTINGS],
            rows,
            ".1f",
        ),
        ResultTable(
            "median", "NMSE in dB of the median signal.", ["Method", *SETTINGS], medians, ".1f"
        ),
        ResultTable(
            "gain",
            "The gain from EBT, in dB.",
            ["Method", *SETTINGS, "noiseless, ℓ1 norm"],
            gains,
            ".1f",
        ),
        ResultTable(
            "equal-cost",
            "Methods of two steps a layer, at 8 layers, noiseless.",
            ["Method", "NMSE (dB)"],
            equal_cost_rows,
            ".1f",
        ),
        ResultTable(
            "phases",
            "Theorem 2: the two straight lines that best fit the noiseless curve.",
            ["Method", "First phase, dB a layer", "Last layer of it", "Second phase, dB a layer"],
            phases,
            ".1f",
        ),
    ]


def _fit_two_phases(curve: list[float]) -> list[float]:
    """Fit two joined lines to `curve`; return the first slope, break layer and second slope."""
    layers = np.arange(1, len(curve) + 1)

    def fit_at_breakpoint(break_layer: int) -> tuple[float, list[float]]:
        basis = np.column_stack(
            [np.ones(len(curve)), layers.clip(max=break_layer), (layers - break_layer).clip(min=0)]
        )
        coefficients = np.linalg.lstsq(basis, curve)[0]
        error = float(np.square(basis @ coefficients - curve).sum())
        return error, [float(coefficients[1]), break_layer, float(coefficients[2])]

    return min(map(fit_at_breakpoint, range(3, len(curve) - 1)))[1]

"""Table I of the LeSITA paper: sparse approximation with side information of four qualities."""

import math
from dataclasses import replace
from functools import partial

import torch

from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.validation import Array
from sparsefold.core.methods import network
from sparsefold.papers import sparse
from sparsefold.papers.experiment import Experiment, ResultTable
from sparsefold.signals.examples import SignalBatch
from sparsefold.training.trainer import TrainingConfig

DEPTHS = (3, 5, 7)  # T, the number of layers
SHARED_COUNTS = (25, 20, 15, 10)  # ρ, the non-zero entries that x and w have in common
PUBLISHED_NMSE_DB = {
    ("lista", 25): (-15.64, -21.92, -26.95),
    ("lesita", 25): (-21.10, -27.97, -33.54),
    ("lesita", 20): (-18.05, -24.67, -30.06),
    ("lesita", 15): (-15.54, -21.68, -26.84),
    ("lesita", 10): (-13.45, -18.85, -23.87),
    ("sita", 25): (-2.25, -2.70, -3.00),
    ("sita", 15): (-2.22, -2.65, -2.94),
}
# For each ρ, the iterations that SITA needs to match seven layers of LeSITA.
PUBLISHED_ITERATIONS = {25: 688, 20: 375, 15: 305, 10: 308}
DISPLAY_NAMES = {
    "lista": "LISTA",
    "lesita": "LeSITA",
    "sita": "SITA",
    "ebt-lesita": "EBT-LeSITA",
    "default": "Default solver",
}
SITA_PENALTY = 0.01  # λ; the paper does not state it
MAX_ITERATIONS = 1000  # as in the paper


def run_experiment(experiment: Experiment) -> list[ResultTable]:
    matrix = sparse.draw_gaussian_matrix(experiment.create_rng(0), 128, 256)
    signal_count = experiment.select_size(10_000, 200)
    tests = {
        shared_count: sparse.draw_coupled_codes(
            matrix, shared_count, experiment.create_rng(1), signal_count
        )
        for shared_count in SHARED_COUNTS
    }

    def compute_nmse(method: str, shared_count: int, depth: int, config: TrainingConfig) -> float:
        draw, test = partial(sparse.draw_coupled_codes, matrix, shared_count), tests[shared_count]
        if method == "default":
            _, codes, side = draw(experiment.create_rng(2), 5000)
            config = replace(config, steps=experiment.select_size(200, 2))
            solver = sparse.fit_default_solver(
                matrix, config, codes=codes, side=side, layers=depth, snr_db=math.inf
            )
            return compute_nmse_db(solver.solve(test.y, test.side).x, test.x)
        if method == "sita":
            model = network("sita", matrix, depth, lam=SITA_PENALTY)
        else:
            config = replace(config, steps=experiment.select_size(1000, 20), matrix_rate=5e-4)
            model = sparse.train_network(method, matrix, draw, config, layers=depth, batch=128)
        return sparse.evaluate_layers(model, test)["curve"][-1]

    cases = [("lista", 25)] + [
        (method, shared_count)
        for method in list(DISPLAY_NAMES)[1:]
        for shared_count in SHARED_COUNTS
    ]
    results = {
        (method, shared_count): [
            experiment.load_or_compute(
                f"{method}-{shared_count}-{depth}",
                partial(compute_nmse, method, shared_count, depth),
            )
            for depth in DEPTHS
        ]
        for method, shared_count in cases
    }
    rows = []
    for (method, shared_count), nmse_values in results.items():
        paired_values = zip(
            nmse_values, PUBLISHED_NMSE_DB.get((method, shared_count), (None,) * 3), strict=True
        )
        rows.append(
            [
                DISPLAY_NAMES[method],
                None if method == "lista" else shared_count,
                *(v for pair in paired_values for v in pair),
            ]
        )
    header = ["Method", "ρ", *(name for depth in DEPTHS for name in (f"T = {depth}", "paper"))]

    def compute_iterations(shared_count: int, config: TrainingConfig) -> list[float]:
        test = SignalBatch(
            *(array[: experiment.select_size(500, 20)] for array in tests[shared_count])
        )
        return _count_sita_iterations(
            matrix,
            test,
            [PUBLISHED_NMSE_DB["lesita", shared_count][-1], results["lesita", shared_count][-1]],
        )

    iteration_rows = [
        [
            shared_count,
            PUBLISHED_ITERATIONS[shared_count],
            *experiment.load_or_compute(
                f"iterations-{shared_count}", partial(compute_iterations, shared_count)
            ),
        ]
        for shared_count in SHARED_COUNTS
    ]
    with experiment.open_figure("table1", 1, len(SHARED_COUNTS)) as axes:
        for axis, shared_count in zip(axes[0], SHARED_COUNTS, strict=True):
            for method, name in DISPLAY_NAMES.items():
                axis.plot(
                    DEPTHS,
                    results[method, 25 if method == "lista" else shared_count],
                    "o-",
                    label=name,
                )
            axis.plot(
                DEPTHS, PUBLISHED_NMSE_DB["lesita", shared_count], "kx", label="LeSITA, paper"
            )
            axis.set(
                title=f"ρ = {shared_count}", xlabel="layers", ylabel="NMSE (dB)", xticks=DEPTHS
            )
        axes[0, 0].legend(fontsize=8)
    return [
        ResultTable(
            "nmse",
            f"NMSE in dB on {signal_count:,} signals; ρ of 25 entries are shared.",
            header,
            rows,
        ),
        ResultTable(
            "iterations",
            "Mean iterations, up to 1,000, until SITA matches seven layers of LeSITA.",
            ["ρ", "Paper", "To match the paper's LeSITA", "To match this LeSITA"],
            iteration_rows,
            ".0f",
        ),
    ]


@torch.no_grad()
def _count_sita_iterations(
    matrix: Array, test: SignalBatch, targets_db: list[float]
) -> list[float]:
    """Return the mean number of iterations that SITA needs to reach each NMSE of `targets_db`."""
    y, x, side = map(torch.tensor, test)
    model = network("sita", matrix, 1, lam=SITA_PENALTY)
    state, targets = model.create_state(y, side), 10 ** (torch.tensor(targets_db)[:, None] / 10)
    is_running = torch.ones(len(targets), len(y), dtype=torch.bool)
    mean_iterations = torch.zeros(len(targets))
    for _ in range(MAX_ITERATIONS):
        mean_iterations += is_running.float().mean(1)
        state = model.layers(state)
        is_running &= (state.x - x).square().sum(1) > targets * x.square().sum(1)
    return mean_iterations.tolist()

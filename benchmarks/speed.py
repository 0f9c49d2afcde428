"""Solver speed against SPAMS, on all cores: python benchmarks/speed.py DATA [PART …]

Run the part `every_peer` on one core, since most peers are single-threaded. NUMBA_CPU_NAME=haswell
restricts sparsefold's kernels to AVX2.
"""

from functools import partial

import numpy as np
import peers
import spams
import torch
from common import (
    FIGURES,
    build_ricker_matrix,
    compare_speed,
    draw_gaussian,
    draw_mixtures,
    draw_signals,
    draw_sparse_matrix,
    format_score,
    get_data_path,
    print_table,
    run_parts,
    time_best_of,
)
from matplotlib.figure import Figure

import sparsefold as sf
from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.threads import get_thread_count

TARGET_GAP = 1e-4  # relative duality gap of the Lasso


def bind_both_precisions(peer, matrix, y, setting):
    """Return float32 and float64 calls of `peer`, with converted input and sparse output."""
    return [
        partial(peer, np.asfortranarray(matrix, t), y.astype(t), setting, t, False) for t in "fd"
    ]


def compare_with_spams(
    name, matrix, count, density=0.1, snr_db=40, with_fit=False, lasso=False, **fit_options
):
    """Time SPAMS at its fastest setting that matches our accuracy, or else its most accurate."""
    x, y = draw_signals(matrix, max(count, 500), density, snr_db)
    solve_sparsefold = (
        partial(sf.solve, matrix) if with_fit else sf.fit(matrix, **fit_options).solve
    )
    peer, settings = peers.solve_spams_omp, peers.get_omp_tolerances(snr_db)
    if lasso:
        peer, settings = peers.solve_spams_lasso, y.std() * np.geomspace(1e-3, 0.1, 9)
    subset = slice(100 if len(matrix) > 250 else 2000)
    setting, _ = peers.tune_setting(
        peer,
        matrix,
        y[subset],
        x[subset],
        settings,
        compute_nmse_db(solve_sparsefold(y[subset]).x, x[subset]),
    )
    x, y = x[:count], y[:count]
    peer_calls = bind_both_precisions(peer, matrix, y, setting)
    score = compute_nmse_db(solve_sparsefold(y).x, x)
    scores = [compute_nmse_db(call().toarray(), x) for call in peer_calls]
    accurate_calls = [
        call for call, s in zip(peer_calls, scores, strict=True) if s < max(score, min(scores)) + 1
    ]
    seconds, speed_up = compare_speed(partial(solve_sparsefold, y), *accurate_calls)
    cells = (
        format_score(score, seconds / count),
        format_score(min(scores), speed_up * seconds / count),
    )
    return [name, f"{count:,}", *cells, speed_up]


def benchmark_default_solver():
    standard = draw_gaussian(250, 500)
    rows = [
        compare_with_spams("250×500", standard, 10_000),
        compare_with_spams("250×500, with fit", standard, 2000, with_fit=True),
        compare_with_spams("250×500", standard, 1),
        compare_with_spams("250×500, noiseless", standard, 10_000, snr_db=np.inf),
        compare_with_spams("250×500, noiseless, noise=0", standard, 10_000, snr_db=np.inf, noise=0),
        compare_with_spams("32×64", draw_gaussian(32, 64), 10_000),
        compare_with_spams("128×256", draw_gaussian(128, 256), 10_000),
        compare_with_spams("1000×4000, density 0.04", draw_gaussian(1000, 4000), 500, 0.04),
        compare_with_spams("250×500, 8 entries per column", draw_sparse_matrix(250, 500), 4000),
        compare_with_spams(
            "Ricker 256×256, density 0.05; Lasso", build_ricker_matrix(256), 2000, 0.05, lasso=True
        ),
    ]
    header = ["Problem", "Signals", "sparsefold", "SPAMS", "Speed-up"]
    print_table(
        "NMSE in dB and time per signal. The peer is OMP, except in the row marked Lasso.",
        header,
        rows,
    )


def benchmark_classical():
    patches, rows = np.load(get_data_path("signals/patches.npz")), []
    library = np.load(get_data_path("signals/usgs.npz"))["A"]
    matrix, y = patches["A"], patches["Y"]
    peer_calls = [
        partial(
            spams.omp,
            np.asfortranarray(y.T, t),
            np.asfortranarray(matrix, t),
            L=8,
            numThreads=get_thread_count(),
        )
        for t in "fd"
    ]
    for dtype in (np.float32, np.float64):
        solve_sparsefold = partial(sf.omp, matrix, y.astype(dtype), 8)
        residuals = [np.linalg.norm(y.T - matrix @ call()) for call in peer_calls]
        assert np.allclose(residuals, np.linalg.norm(solve_sparsefold().residual), rtol=1e-4)
        seconds, speed_up = compare_speed(solve_sparsefold, *peer_calls)
        rows.append([f"omp, patches, 8 atoms, {dtype.__name__}", 1e6 * seconds / len(y), speed_up])
    standard = draw_gaussian(250, 500)
    problems = {
        "patches": (matrix, y, (0.1, 0.01)),
        "USGS": (library, draw_mixtures(library, 2000, 40)[1], (1e-3, 1e-5)),
        "250×500": (standard, draw_signals(standard, 4000, snr_db=40)[1], (0.04, 0.004)),
    }
    for name, (matrix, y, fractions) in problems.items():
        for fraction in fractions:
            lam = float(fraction * np.median(np.abs(y @ matrix).max(1)))
            seconds, speed_up = compare_lasso_speed(matrix, y, lam)
            rows.append([f"lasso, {name}, λ = {fraction:g}", 1e6 * seconds / len(y), speed_up])
    caption = "Both solvers reach the same solution. λ is a fraction of the median ‖Aᵀy‖∞."
    print_table(caption, ["Problem", "µs per signal", "Speed-up"], rows)


def compare_lasso_speed(matrix, y, lam):
    """Time SPAMS in the faster of the precisions in which it reaches TARGET_GAP."""
    solve_sparsefold = partial(sf.lasso, matrix, y, lam)
    peer_calls = bind_both_precisions(peers.solve_spams_lasso, matrix, y, lam)
    compute_exact_gaps = partial(
        compute_duality_gaps, matrix.astype(float), y.astype(float), lam=lam
    )
    assert solve_sparsefold().ok.all()
    accurate_calls = [
        call for call in peer_calls if np.median(compute_exact_gaps(call().toarray())) <= TARGET_GAP
    ]
    return compare_speed(solve_sparsefold, *accurate_calls or peer_calls[1:], rounds=3)


def run_in_batches(network, batches):
    return torch.cat([network(batch).x for batch in batches])


def benchmark_fast_path():
    matrix, rows = draw_gaussian(250, 500), []
    y = draw_signals(matrix, 10_000)[1].astype("f")
    for method in ("lista", "ebt-lista"):
        solver = sf.fit(matrix, method=method, density=0.1, snr_db=np.inf, steps=20)
        result, onnx_seconds = time_best_of(solver.solve, y)
        with torch.inference_mode():
            network = solver.network()
            runs = [
                time_best_of(run_in_batches, network, torch.tensor(y).split(size))
                for size in (256, 1024, len(y))
            ]
        eager, eager_seconds = min(runs, key=lambda pair: pair[1])
        rows.append(
            [
                method,
                100 * onnx_seconds,
                100 * eager_seconds,
                eager_seconds / onnx_seconds,
                compute_nmse_db(result.x, eager.numpy()),
            ]
        )
    header = ["Method", "Fast path, µs", "Eager PyTorch, µs", "Speed-up", "Difference, dB"]
    print_table(
        "16 layers on 10,000 signals at 250×500; PyTorch at its best batch size.", header, rows
    )


def compute_duality_gaps(matrix, y, x, lam):
    residual = y - x @ matrix.T
    dual = residual / np.maximum(np.abs(residual @ matrix).max(1, keepdims=True) / lam, 1)
    primal = np.vecdot(residual, residual) / 2 + lam * np.abs(x).sum(1)
    return 1 - (np.vecdot(dual, y) - np.vecdot(dual, dual) / 2) / primal


def benchmark_every_peer():
    matrix = draw_gaussian(250, 500)
    x, y = draw_signals(matrix, 1000, snr_db=40)

    def measure_point(solve, *setting):
        estimate, seconds = time_best_of(solve, matrix, y, *setting)
        return seconds / len(y), compute_nmse_db(estimate, x)

    def measure_at_target_gap(peer, lam):
        """Measure `peer` at the loosest tolerance that reaches TARGET_GAP."""
        for tol in 10.0 ** -np.arange(4, 12):
            gaps = compute_duality_gaps(matrix, y[:20], peer(matrix, y[:20], lam, tol), lam)
            if gaps.max() <= TARGET_GAP:
                break
        return measure_point(peer, lam, tol)

    solver, tolerances, lams = sf.fit(matrix), (1e-2, 1e-3, 1e-4, 8e-5), (0.1, 0.01)
    lassos = {
        "sparsefold lasso": [
            measure_point(lambda *lasso_arguments: sf.lasso(*lasso_arguments).x, lam)
            for lam in lams
        ],
        "SPAMS Lasso": [measure_point(peers.solve_spams_lasso, lam, "f") for lam in lams],
        "scikit-learn Lasso": [
            measure_at_target_gap(peers.solve_sklearn_lasso, lam) for lam in lams
        ],
        "celer": [measure_at_target_gap(peers.solve_celer_lasso, lam) for lam in lams],
        "skglm": [measure_at_target_gap(peers.solve_skglm_lasso, lam) for lam in lams],
    }
    rows = [
        [str(lam), *(1e6 * line[i][0] for line in lassos.values())] for i, lam in enumerate(lams)
    ]
    print_table(
        f"µs per signal to a relative gap of {TARGET_GAP:g}, at 250×500.",
        ["λ", *lassos],
        rows,
        ".0f",
    )
    others = {
        "sparsefold default": [measure_point(lambda _, y: solver.solve(y).x)],
        "SPAMS OMP": [
            measure_point(peers.solve_spams_omp, tolerance, "f") for tolerance in tolerances
        ],
        "scikit-learn OMP": [
            measure_point(peers.solve_sklearn_omp, tolerance) for tolerance in tolerances
        ],
    }
    plot_speed(others | lassos)


def plot_speed(lines):
    figure = Figure((7, 3.6), layout="constrained")
    axis = figure.subplots()
    for name, line in lines.items():
        seconds, scores = np.transpose(line)
        axis.semilogx(1e6 * seconds, scores, "o-", label=name, lw=3 if "sparsefold" in name else 1)
    axis.set(xlabel="µs per signal on one core", ylabel="NMSE (dB), lower is better")
    axis.set(title="Simulated signals: 250×500, density 0.1, SNR 40 dB")
    axis.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(FIGURES / "speed.png", dpi=110)


if __name__ == "__main__":
    run_parts(
        benchmark_default_solver,
        benchmark_classical,
        benchmark_fast_path,
        on_request=[benchmark_every_peer],
    )

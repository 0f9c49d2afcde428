"""The default solver's accuracy and error estimates.

python benchmarks/accuracy.py DATA [PART …]
"""

import warnings
from functools import cache

import numpy as np
import peers
from common import (
    add_noise,
    build_ricker_matrix,
    compute_relative_errors,
    draw_gaussian,
    draw_mixtures,
    draw_signals,
    format_score,
    get_data_path,
    print_table,
    run_parts,
    time_best_of,
)
from scipy.fft import dct
from scipy.optimize import nnls
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.feature_extraction.image import extract_patches_2d

import sparsefold as sf
from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.namespaces import split_complex
from sparsefold.operators.dense import normalize_columns
from sparsefold.operators.real_form import build_real_matrix
from sparsefold.papers.sparse import draw_coupled_codes


@cache
def learn_dictionary():
    images = [target for _, (target, _) in sf.imaging.read_pairs(get_data_path("t91"))]
    patches = np.concatenate(
        [extract_patches_2d(i, (8, 8), max_patches=200, random_state=0) for i in images]
    )
    patches = patches.reshape(-1, 64) - patches.mean((1, 2))[:, None]
    learner = MiniBatchDictionaryLearning(256, alpha=0.15, max_iter=1, random_state=0)
    return learner.fit(patches / (8 * patches.std())).components_.T


def compare_with_spams(name, matrix, density, count, snr_db):
    """Return one table row. All solvers get the same signals, and SPAMS is tuned on them."""
    matrix = normalize_columns(matrix)[0]
    x, y = draw_signals(matrix, count, density, snr_db)
    result, seconds = time_best_of(sf.fit(matrix).solve, y)
    cells = [format_score(compute_nmse_db(result.x, x), seconds / count)]
    if np.iscomplexobj(x):  # SPAMS is real, so it gets a problem of twice the size
        matrix, y, x = build_real_matrix(matrix), split_complex(y), split_complex(x)
    lams = y.std() * 10 ** (-min(snr_db, 80) / 20) * np.array([0.1, 0.3, 0.7, 1.4])
    for peer, settings in (
        (peers.solve_spams_omp, peers.get_omp_tolerances(snr_db)),
        (peers.solve_spams_lasso, lams),
    ):
        setting, score = peers.tune_setting(peer, matrix, y, x, settings)
        cells.append(format_score(score, time_best_of(peer, matrix, y, setting)[1] / count))
    return [name, f"{snr_db:g}", *cells]


def benchmark_matrices():
    rng = np.random.default_rng(0)
    row_indices = rng.permutation(256)[:128]
    cases = {  # with their density, number of signals and SNRs
        "Gaussian 250×500": (draw_gaussian(250, 500), 0.1, 1000, (np.inf, 40, 20)),
        "The same, density 0.2": (draw_gaussian(250, 500), 0.2, 300, (np.inf,)),
        "The same, condition 100": (draw_gaussian(250, 500, 100), 0.1, 1000, (40,)),
        "Gaussian 30×50": (draw_gaussian(30, 50), 0.1, 1000, (40, 20)),
        "0/1 masks 128×256": (rng.random((128, 256)) < 0.5, 0.1, 1000, (40, 20)),
        "Partial DCT 128×256": (
            dct(np.eye(256), norm="ortho", axis=0)[row_indices],
            0.1,
            1000,
            (40, 20),
        ),
        "Complex Fourier 128×256": (np.fft.fft(np.eye(256))[row_indices], 0.1, 300, (40, 20)),
        "Ricker 256×256": (build_ricker_matrix(256), 0.05, 300, (40, 20)),
        "Learned dictionary 64×256": (learn_dictionary(), 0.03, 300, (40, 20)),
    }
    rows = [
        compare_with_spams(name, *case, snr)
        for name, (*case, snrs) in cases.items()
        for snr in snrs
    ]
    header = ["Matrix", "SNR", "sparsefold", "SPAMS OMP", "SPAMS Lasso"]
    print_table("NMSE in dB, and time per signal.", header, rows)


def score_error_estimates(matrix, densities, count):
    cases = [
        draw_signals(matrix, count, d, snr_db) for d in densities for snr_db in (5, 20, 40, np.inf)
    ]
    x, y = (np.concatenate(arrays) for arrays in zip(*cases, strict=True))
    result = sf.solve(matrix, y)
    true_errors = compute_relative_errors(result.x, x)
    is_within_3x = (result.error < 3 * true_errors) & (true_errors < 3 * result.error)
    is_within_3x |= np.maximum(true_errors, result.error) < 1e-3
    fractions = is_within_3x[result.ok], ~result.ok[true_errors > 0.5], result.ok[true_errors < 0.1]
    return [100 * float(flags.mean()) for flags in fractions]


def benchmark_trust():
    densities = (0.02, 0.1, 0.2, 0.3, 0.5)
    rows = [
        ["Gaussian 250×500", *score_error_estimates(draw_gaussian(250, 500), densities, 200)],
        [
            "The same, condition 100",
            *score_error_estimates(draw_gaussian(250, 500, 100), densities, 200),
        ],
        ["Gaussian 30×50", *score_error_estimates(draw_gaussian(30, 50), (0.1, 0.3), 60)],
        ["Ricker", *score_error_estimates(build_ricker_matrix(256), (0.05, 0.15), 60)],
        ["Learned dictionary", *score_error_estimates(learn_dictionary(), (0.03, 0.09), 60)],
    ]
    header = ["Matrix", "Estimate within 3×, of those ok", "Error over 0.5, not ok"]
    print_table(
        "Percent, over recoverable and unrecoverable signals.",
        [*header, "Error under 0.1, ok"],
        rows,
    )


def benchmark_broken_assumptions():
    seismic, samson, usgs = (
        np.load(get_data_path(f"signals/{n}.npz")) for n in ("seismic", "samson", "usgs")
    )
    library, rows = usgs["A"].astype(float), []

    def add_row(name, matrix, x, y, **options):
        with warnings.catch_warnings(action="ignore"):
            result = sf.solve(matrix, y, **options)
        true_errors = compute_relative_errors(result.x, x)
        accepted_percent = (
            100 * result.ok[true_errors < 0.05].mean() if (true_errors < 0.05).any() else None
        )
        medians = (f"{np.median(values):.2g}" for values in (true_errors, result.error))
        fractions = (
            100 * result.ok.mean(),
            100 * np.mean(result.ok & (true_errors > 0.5)),
            accepted_percent,
        )
        rows.append([name, len(x), *medians, *fractions])

    scaled_matrix = draw_gaussian(128, 256) * np.geomspace(0.1, 10, 256)
    add_row(
        "Column norms that span a factor of 100, SNR 20",
        scaled_matrix,
        *draw_signals(scaled_matrix, 1000, 0.1, 20),
    )
    collinear_matrix = draw_gaussian(128, 256)
    x = draw_signals(collinear_matrix, 1000, 0.05)[0]
    collinear_matrix[:, 1] = collinear_matrix[:, 0]
    x[:500, 0] = 5
    add_row(
        "Two equal columns, active in half the signals, SNR 40",
        collinear_matrix,
        x,
        add_noise(x @ collinear_matrix.T, 40),
    )
    for name, x in (("well", np.tile(seismic["well"], (40, 1))), ("layered", seismic["layered"])):
        matrix = np.array(
            [np.convolve(e, seismic["wavelet"], "same") for e in np.eye(x.shape[1])]
        ).T
        add_row(f"Seismic, {name}, SNR 30", matrix, x, add_noise(x @ matrix.T, 30))
    x, y = draw_mixtures(library, 2000, 30)
    add_row("USGS, four minerals, SNR 30", library, x, y, nonnegative=True)
    clean = x @ library.T
    noise_gain = np.sqrt(np.mean(clean**2, 1) / clean.var(1))[:, None]
    add_row(
        "The same, with the mean counted as signal",
        library,
        x,
        clean + noise_gain * (y - clean),
        nonnegative=True,
    )
    header = ["Problem", "Signals", "Median error", "Estimated", "ok", "ok and over 0.5"]
    print_table(
        "Error estimates under violated assumptions; fractions in percent.",
        [*header, "ok, of those under 0.05"],
        rows,
    )
    matrix, y = samson["A"], samson["Y"].astype(float)
    estimates = {
        "sparsefold": sf.solve(matrix, y, nonnegative=True).x,
        "NNLS": np.array([nnls(matrix, v)[0] for v in y]),
    }
    misfits = {name: compute_relative_errors(x @ matrix.T, y) for name, x in estimates.items()}
    rows = [[name, np.median(values), values.max()] for name, values in misfits.items()]
    print_table(
        "‖y − A x‖ / ‖y‖ on the Samson scene, with x ≥ 0.",
        ["Solver", "Median", "Worst"],
        rows,
        ".3f",
    )


def benchmark_side_information():
    rng, rows = np.random.default_rng(3), []
    for m, snr_db in ((48, np.inf), (128, 30)):
        matrix = draw_gaussian(m, 256)
        _, codes, side = draw_coupled_codes(matrix, 25, rng, 5000)
        solver = sf.fit(matrix, codes=codes, side=side, snr_db=snr_db)
        unguided_solver = sf.fit(matrix, codes=codes, snr_db=snr_db)
        y, x, side = draw_coupled_codes(matrix, 25, rng, 10_000)
        y = add_noise(y, snr_db)
        subset = slice(200 if m == 48 else None)  # unrecoverable signals are slow to solve
        unrelated = solver.solve(y[subset], side[::-1][subset]).x
        unguided = unguided_solver.solve(y[subset]).x
        rows.append(
            [
                m,
                f"{snr_db:g}",
                compute_nmse_db(solver.solve(y, side).x, x),
                compute_nmse_db(unrelated, x[subset]),
                compute_nmse_db(unguided, x[subset]),
            ]
        )
    header = ["Measurements", "SNR", "Good side", "Unrelated side", "None"]
    print_table(
        "NMSE in dB on Table I's problem, trained on good side information (ρ = 25).", header, rows
    )


if __name__ == "__main__":
    run_parts(
        benchmark_matrices,
        benchmark_trust,
        benchmark_broken_assumptions,
        benchmark_side_information,
    )

"""Real problems, each compared with the established tool for it.

python benchmarks/real.py DATA [PART …]

Run the part `serial` on one core, since its peers are single-threaded.
"""

import warnings
from functools import partial

import numpy as np
from common import (
    FIGURES,
    compute_relative_errors,
    draw_mixtures,
    draw_signals,
    format_duration,
    format_score,
    get_data_path,
    print_table,
    run_parts,
    time_best_of,
    time_once,
)
from matplotlib.figure import Figure

import sparsefold as sf
from sparsefold.common.metrics import compute_nmse_db
from sparsefold.common.threads import get_thread_count
from sparsefold.operators import Convolution, Fourier, Wavelet

TRACE_LENGTH = 100_000  # samples of the seismic trace


def format_row(problem, measure, score, seconds, peer, peer_score, peer_seconds, digits=".2f"):
    cells = (
        format_score(score, seconds, digits),
        peer,
        format_score(peer_score, peer_seconds, digits),
    )
    return [problem, measure, *cells]


def load_signals(name):
    return np.load(get_data_path(f"signals/{name}.npz"))


def compute_rmse(x, truth):
    return np.sqrt(np.mean((x - truth) ** 2))


def build_features(y, side):
    return np.hstack([y, np.ones((len(y), 1)), *([] if side is None else [side])])


def evaluate_learned_solver(name, use_side):
    """Fit with the default settings on the training signals, and score on the test signals."""
    arrays = {key: array.astype(float) for key, array in load_signals(name).items()}
    A, train, test = arrays["A"], arrays["train"], arrays["test"]
    training_side, side = (
        arrays[f"side_{part}"] if use_side else None for part in ("train", "test")
    )
    y = test @ A.T
    solver, fit_seconds = time_once(sf.fit, A, codes=train, side=training_side)
    result, seconds = time_best_of(solver.solve, y, side)
    gain = np.linalg.lstsq(build_features(train @ A.T, training_side), train)[0]
    linear, peer_seconds = time_best_of(lambda: build_features(y, side) @ gain)
    if name == "ecg" and not use_side:
        plot_ecg(test, {"Linear decoder": linear, "sparsefold": result.x})
    error_ratios = result.error / compute_relative_errors(result.x, test)
    is_within_3x = np.abs(np.log(error_ratios)) < np.log(3)
    shuffled = None
    if use_side:
        shuffled = compute_rmse(solver.solve(y, np.random.default_rng(0).permutation(side)).x, test)
    return [
        f"{name}, with side" if use_side else name,
        format_score(compute_rmse(result.x, test), seconds / len(y), ".2f"),
        format_score(compute_rmse(linear, test), peer_seconds / len(y), ".2f"),
        format_duration(fit_seconds),
        f"{is_within_3x.mean():.0%}",
        shuffled,
    ]


def benchmark_examples():
    rows = [
        evaluate_learned_solver(name, side) for name in ("ecg", "video") for side in (False, True)
    ]
    header = [
        "Problem",
        "sparsefold",
        "Linear decoder",
        "fit",
        "Estimate within 3×",
        "Shuffled side",
    ]
    print_table("RMSE, and time per signal.", header, rows, ".2f")


def plot_ecg(truth, estimates):
    figure = Figure((9, 3.4), layout="constrained")
    seconds = np.arange(truth[:5].size) / 360
    for axes, (name, x) in zip(
        figure.subplots(2, sharex=True, sharey=True), estimates.items(), strict=True
    ):
        axes.plot(seconds, truth[:5].ravel(), "0.75", lw=2.5)
        axes.plot(seconds, x[:5].ravel(), "C0" if name == "sparsefold" else "C3", lw=0.8)
        axes.set_title(f"{name}, from a quarter of the measurements", loc="left", size=10)
        axes.set(yticks=[], xlim=seconds[[0, -1]])
    axes.set_xlabel("seconds; grey is the recording (MIT-BIH record 100, PhysioNet)")
    figure.savefig(FIGURES / "ecg.png", dpi=100)


def compare_unmixing():
    import spams

    library = load_signals("usgs")["A"].astype(float)
    x, y = draw_mixtures(library, 5000, 40)
    result, seconds = time_best_of(sf.solve, library, y, nonnegative=True, sum_to_one=True)
    arguments = np.asfortranarray(y.T), np.asfortranarray(library)
    peer_result, peer_seconds = time_best_of(
        spams.decompSimplex, *arguments, computeXtX=True, numThreads=get_thread_count()
    )
    scores = compute_nmse_db(result.x, x), compute_nmse_db(peer_result.toarray().T, x)
    name, count = "Unmixing, four minerals, SNR 40", len(y)
    yield format_row(
        name,
        "NMSE, dB",
        scores[0],
        seconds / count,
        "SPAMS FCLS",
        scores[1],
        peer_seconds / count,
        ".1f",
    )


def compare_arrivals():
    rng, angles, count = np.random.default_rng(0), np.arange(-90, 91), 400

    def build_steering_matrix(degrees):
        return np.exp(1j * np.pi * np.arange(16)[:, None] * np.sin(np.radians(degrees)))

    def draw_complex_normal(*shape):
        return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / np.sqrt(2)

    first = rng.uniform(-45, 41, count)
    third = (first + 45 + rng.uniform(15, 79, count)) % 90 - 45
    sources, A = np.sort([first, first + 4, third], 0).T, build_steering_matrix(angles)
    y = np.array(
        [
            draw_complex_normal(30, 3) @ build_steering_matrix(row).T + draw_complex_normal(30, 16)
            for row in sources
        ]
    )

    def compute_music_spectrum():
        noise = np.linalg.eigh(y.mT @ y.conj())[1][..., :-3]
        return 1 / np.sum(np.abs(noise.mT.conj() @ A) ** 2, 1)

    def compute_resolved_percent(power):
        peaks = power * (power > np.roll(power, 1, 1)) * (power >= np.roll(power, -1, 1))
        peak_angles = np.sort(angles[np.argsort(-peaks, 1)[:, :3]], 1)
        return 100 * (np.abs(peak_angles - sources) <= 1.5).all(1).mean()

    result, seconds = time_best_of(sf.solve, A, y, joint=True)
    spectrum, peer_seconds = time_best_of(compute_music_spectrum)
    name = "Direction of arrival, 0 dB"
    score = compute_resolved_percent(np.sum(np.abs(result.x) ** 2, 1))
    peer = "MUSIC, given the count"
    yield format_row(
        name,
        "resolved, %",
        score,
        seconds / count,
        peer,
        compute_resolved_percent(spectrum),
        peer_seconds / count,
        ".0f",
    )


def draw_spike_trace(wavelet, n):
    x, y = draw_signals(Convolution(wavelet, n), 1, 0.02, 30)
    return x[0], y[0]


def compare_seismic():
    import pylops
    from pylops.optimization.sparsity import fista

    wavelet = load_signals("seismic")["wavelet"]
    step = 1 / np.abs(np.fft.rfft(wavelet, 8192)).max() ** 2
    (x, y), A = draw_spike_trace(wavelet, TRACE_LENGTH), Convolution(wavelet, TRACE_LENGTH)
    result, seconds = time_best_of(lambda: sf.solve(Convolution(wavelet, TRACE_LENGTH), y))
    lams = np.abs(A.T @ y).max() * np.geomspace(3e-4, 1e-2, 8)
    best, lam = min((compute_relative_errors(sf.lasso(A, y, lam).x, x), lam) for lam in lams)
    peer = pylops.signalprocessing.Convolve1D(TRACE_LENGTH, wavelet, offset=len(wavelet) // 2)
    iterations, solve = 250, partial(fista, peer, y, eps=2 * lam, alpha=step, tol=0)
    while compute_relative_errors(solve(niter=iterations)[0], x) > 1.05 * best:
        iterations *= 2
    (estimate, *_), peer_seconds = time_best_of(solve, niter=iterations)
    score, peer_score = compute_relative_errors(result.x, x), compute_relative_errors(estimate, x)
    yield format_row(
        "Deconvolution, 100,000 samples",
        "relative error",
        score,
        seconds,
        "PyLops FISTA, best λ",
        peer_score,
        peer_seconds,
    )
    x, long_trace = draw_spike_trace(wavelet, 10 * TRACE_LENGTH)
    result, seconds = time_best_of(sf.solve, Convolution(wavelet, len(x)), long_trace)
    cell = format_score(compute_relative_errors(result.x, x), seconds, ".2f")
    yield ["The same, 1,000,000 samples", "relative error", cell, None, None]
    yield compare_lasso("Lasso on the 100,000 samples", A, peer, y, 10 * lam, step)


def compare_lasso(name, A, peer, y, lam, step):
    """Time both solvers to 0.1% of the minimum. PyLops is given its step size and iterations."""
    from pylops.optimization.sparsity import fista

    def compute_objective(x):
        return np.linalg.norm(A @ x - y) ** 2 / 2 + lam * np.abs(x).sum()

    minimum, costs = compute_objective(sf.lasso(A, y, lam, tol=1e-5).x), []
    fista(
        peer,
        y,
        niter=400,
        eps=2 * lam,
        alpha=step,
        tol=0,
        callback=lambda x: costs.append(compute_objective(x)),
    )
    iteration_count = 1 + np.flatnonzero(np.array(costs) < 1.001 * minimum)[0]
    (estimate, *_), peer_seconds = time_best_of(
        fista, peer, y, niter=iteration_count, eps=2 * lam, alpha=step, tol=0
    )
    for tol in (0.3, 0.1, 0.03, 0.01, 1e-3):
        result, seconds = time_best_of(sf.lasso, A, y, lam, tol=tol)
        if compute_objective(result.x) < 1.001 * minimum:
            break
    score, peer_score = (compute_objective(x) / minimum - 1 for x in (result.x, estimate))
    return format_row(
        name, "excess objective", score, seconds, "PyLops FISTA", peer_score, peer_seconds, ".0e"
    )


def compare_mri():
    import pylops
    import sigpy
    from sigpy.mri.app import L1WaveletRecon

    images, mask = load_signals("mri")["images"] / 255, load_signals("mri")["mask"]
    A, coil = Fourier(mask), np.ones((1, *mask.shape), np.complex64)

    def compute_psnr(estimate):
        errors = np.abs(np.reshape(estimate, images.shape)) - images
        return -10 * np.log10(np.mean(errors**2, (1, 2))).mean()

    def solve_sparsefold():
        return [
            sf.solve(Fourier(mask), (A @ image.ravel()).astype("F"), basis="db4").x
            for image in images
        ]

    def solve_sigpy(lam):
        spectra = (sigpy.fft(image.astype("F"))[None] * np.fft.fftshift(mask) for image in images)
        return [L1WaveletRecon(y, coil, lam, show_pbar=False).run() for y in spectra]

    estimate, seconds = time_best_of(solve_sparsefold)
    trials = [time_best_of(solve_sigpy, lam) for lam in (3e-4, 1e-3, 3e-3)]
    best, fastest = max(compute_psnr(x) for x, _ in trials), min(duration for _, duration in trials)
    count = len(images)
    yield format_row(
        "MRI, 20% of k-space",
        "PSNR, dB",
        compute_psnr(estimate),
        seconds / count,
        "SigPy, best λ",
        best,
        fastest / count,
        ".1f",
    )
    basis = Wavelet(mask.shape, "db4")
    transforms = pylops.signalprocessing
    peer = (
        pylops.Restriction(mask.size, np.flatnonzero(mask), dtype=complex)
        @ transforms.FFT2D(mask.shape, norm="ortho", engine="scipy")
        @ transforms.DWT2D(mask.shape, wavelet="db4", level=basis.levels, dtype=complex).H
    )
    yield compare_lasso(
        "Lasso on one of its images", A @ basis, peer, A @ images[0].ravel(), 3e-3, 1.0
    )


def compare_calcium():
    """Use OASIS's estimates of decay and baseline, and also time OASIS's solver alone."""
    from oasis.functions import deconvolve
    from oasis.oasis_methods import oasisAR1

    trace = load_signals("calcium")
    y = trace["y"].astype(float)
    spikes = np.histogram(trace["spike_times"], np.append(trace["time"], np.inf))[0]

    def compute_correlation(estimate):
        return np.corrcoef(*(v.reshape(-1, 6).sum(1) for v in (estimate, spikes)))[0, 1]

    (_, peer, baseline, decay, lam), peer_seconds = time_best_of(deconvolve, y)
    kernel = np.pad(decay ** np.arange(200), (199, 0))
    result, seconds = time_best_of(
        lambda: sf.solve(Convolution(kernel, len(y)), y - baseline, nonnegative=True)
    )
    measure = "correlation, 100 ms bins"
    yield format_row(
        "Calcium, 14,400 frames",
        measure,
        compute_correlation(result.x),
        seconds,
        "OASIS",
        compute_correlation(peer),
        peer_seconds,
        ".3f",
    )
    (_, peer), peer_seconds = time_best_of(oasisAR1, y - baseline, decay, lam)
    score, peer_score = compute_correlation(result.x), compute_correlation(peer)
    yield format_row(
        "The same",
        measure,
        score,
        seconds,
        "OASIS, given decay, baseline and λ",
        peer_score,
        peer_seconds,
        ".3f",
    )


def print_comparisons(*problems):
    rows = [row for problem in problems for row in problem()]
    header = ["Problem", "Measure", "sparsefold", "Peer", "Its result"]
    print_table("Times are for one signal, scene or image, with set-up.", header, rows)


def benchmark_threaded():
    print_comparisons(compare_unmixing)


def benchmark_serial():
    print_comparisons(compare_arrivals, compare_seismic, compare_mri, compare_calcium)


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    run_parts(benchmark_examples, benchmark_threaded, on_request=[benchmark_serial])

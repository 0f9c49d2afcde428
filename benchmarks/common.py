"""Timing, test problems and table output for the benchmarks."""

import argparse
import time
from functools import cache
from pathlib import Path

import numpy as np

from sparsefold.common.namespaces import merge_complex
from sparsefold.common.threads import get_thread_count
from sparsefold.operators.dense import normalize_columns
from sparsefold.papers.experiment import ResultTable
from sparsefold.papers.sparse import draw_gaussian_matrix
from sparsefold.priors.sampling import draw_bernoulli_gaussian

FIGURES = Path(__file__).parents[1] / "docs/figures"
MAX_REPEATS = 25  # runs of one timed call
MAX_SECONDS = 1.0  # total time after which repetition stops


@cache
def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="data directory; see docs/benchmarks.md")
    parser.add_argument("parts", nargs="*", help="parts to run; default: the standard ones")
    parser.add_argument("--validation", action="store_true", help="upsampling: use no test images")
    return parser.parse_args()


def get_data_path(path):
    return parse_arguments().data.resolve() / path


def run_parts(*default_parts, on_request=()):
    """Run the parts named on the command line, or else `default_parts`."""
    parts = {
        part.__name__.removeprefix("benchmark_"): part for part in (*default_parts, *on_request)
    }
    requested = parse_arguments().parts or list(parts)[: len(default_parts)]
    if unknown := set(requested) - set(parts):
        raise SystemExit(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    for name in requested:
        parts[name]()


def time_once(function, *arguments, **options):
    """Return the result of one call and its duration in seconds."""
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def time_best_of(function, *arguments, **options):
    """Return the result and the shortest duration, with the same repetition rule for all."""
    times = []
    # The first run may compile.
    while len(times) < 2 or (len(times) < MAX_REPEATS and sum(times) < MAX_SECONDS):
        result, seconds = time_once(function, *arguments, **options)
        times.append(seconds)
    return result, min(times)


def measure_median_time(function):
    """Return the median duration, after a pause in which spinning worker threads go idle."""
    time.sleep(0.2)
    times = []
    while sum(times) < 0.1:
        times.append(time_once(function)[1])
    return np.median(times)


def compare_speed(function, *peer_functions, rounds=5):
    """Return the median seconds of `function`, and its median speed-up over the fastest peer."""
    times = np.array(
        [[measure_median_time(f) for f in (function, *peer_functions)] for _ in range(rounds)]
    )
    fastest = 1 + np.median(times[:, 1:], 0).argmin()
    return float(np.median(times[:, 0])), float(np.median(times[:, fastest] / times[:, 0]))


def format_duration(seconds):
    unit, size = next((p for p in (("s", 1), ("ms", 1e-3)) if seconds >= p[1]), ("µs", 1e-6))
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"


def format_score(score, seconds, digits=".1f"):
    """Format an accuracy and its duration as one table cell."""
    return f"{score:{digits}} ({format_duration(seconds)})"


def print_table(caption, header, rows, digits=".1f"):
    print(
        ResultTable(
            "", f"{caption} Cores: {get_thread_count()}.", header, rows, digits
        ).format_markdown(),
        flush=True,
    )


def build_ricker_matrix(n):
    """Return the convolution matrix of a Ricker wavelet that peaks at 0.1 cycles per sample."""
    t = 0.1 * np.pi * (np.arange(n)[:, None] - np.arange(n))
    return normalize_columns((1 - 2 * t**2) * np.exp(-(t**2)))[0]


def draw_gaussian(m, n, condition=None):
    """Draw a Gaussian matrix with unit columns in float64, as SPAMS's stopping rule requires."""
    return normalize_columns(
        draw_gaussian_matrix(np.random.default_rng(1), m, n, condition).astype(float)
    )[0]


def draw_sparse_matrix(m, n, entries_per_column=8):
    """Draw a matrix with unit columns, each with Gaussian entries in a few random rows."""
    rng = np.random.default_rng(1)
    matrix = rng.standard_normal((m, n)) * (rng.random((m, n)).argsort(0) < entries_per_column)
    return normalize_columns(matrix)[0]


def draw_mixtures(library, count, snr_db):
    """Draw x and y for mixtures of four spectra of `library`, with Dirichlet weights."""
    rng, x = np.random.default_rng(2), np.zeros((count, library.shape[1]))
    for row in x:
        row[rng.choice(len(row), 4, replace=False)] = rng.dirichlet(np.ones(4))
    return x, add_noise(x @ library.T, snr_db)


def draw_signals(matrix, count, density=0.1, snr_db=np.inf):
    """Draw sparse x and noisy y in double precision; complex if `matrix` is."""
    parts = 2 if matrix.dtype.kind == "c" else 1
    x = draw_bernoulli_gaussian(np.random.default_rng(2), count, matrix.shape[1], density, parts)
    x = merge_complex(x.astype(float)) if parts == 2 else x.astype(float)
    return x, add_noise(x @ matrix.T, snr_db)


def add_noise(y, snr_db):
    real, imaginary = np.random.default_rng(3).standard_normal((2, *y.shape))
    noise = real + 1j * imaginary if np.iscomplexobj(y) else real
    return y + y.real.std(1, keepdims=True) * 10 ** (-snr_db / 20) * noise


def compute_relative_errors(x, truth):
    return np.linalg.norm(x - truth, axis=-1) / np.linalg.norm(truth, axis=-1)

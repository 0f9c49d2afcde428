"""Score `reconstruct` against total variation: python benchmarks/reconstruction.py DATA [PART …]"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.linalg
from common import FIGURES, format_duration, get_data_path, print_table, run_parts, time_once
from scipy import fft, ndimage
from scipy.sparse.linalg import LinearOperator
from skimage.transform import iradon

import sparsefold as sf
from sparsefold.imaging import reconstruct
from sparsefold.operators import Fourier, Hadamard, Mask, Radon, Sense

SIZE = 256
SHAPE = SIZE, SIZE
FREQUENCY = np.fft.fftfreq(SIZE)
RAMP = np.linspace(-1, 1, SIZE)
TOOTH_CENTER = 295  # bins, as in TomoPy's documentation


class Problem(NamedTuple):
    operator: object
    targets: np.ndarray
    guides: np.ndarray | None = None
    noise: float = 0.0
    phase: np.ndarray | float = 1.0

    def measure(self, index, target=None):
        x = (self.targets[index] if target is None else target) * self.phase
        y = self.operator @ x.ravel()
        return y + self.noise * np.random.default_rng(index).standard_normal(y.shape)

    def solve(self, index, guide=None, target=None, **options):
        return reconstruct(self.operator, self.measure(index, target), guide, SHAPE, **options)


def load_medical(name):
    return np.load(get_data_path(f"medical/{name}.npz"))


def compute_psnr(x, truth, peak=1):
    x = np.abs(x) if np.iscomplexobj(x) else x
    return 10 * np.log10(peak**2 / np.mean((x - truth) ** 2))


@cache
def load_problems():
    pairs, brains = load_medical("mri_pairs_test"), load_medical("mri_single_test")
    columns = (np.random.default_rng(0).random(SIZE) - (abs(FREQUENCY) <= 0.04)).argsort()
    lines = np.tile(np.isin(np.arange(SIZE), columns[: SIZE // 4]), (SIZE, 1))
    phase = np.exp(1j * (0.5 + RAMP + RAMP[:, None] ** 2))

    def crop(image):
        top, left = ((length - SIZE) // 2 for length in image.shape[:2])
        return image[top : top + SIZE, left : left + SIZE] / 255

    scenes = [
        pair for _, pair in sf.imaging.read_pairs(get_data_path("nir/test"), "*_nir.*", "*_rgb.*")
    ]
    nir, rgb = (np.array([*map(crop, images)]) for images in zip(*scenes, strict=True))
    sequency = (np.diff(scipy.linalg.hadamard(SIZE)) != 0).sum(1)
    rows = np.hypot.outer(sequency, sequency).argsort(None, stable=True)[: SIZE**2 // 10]
    response = np.exp(-2 * (2 * np.pi) ** 2 * (FREQUENCY[:, None] ** 2 + FREQUENCY[:129] ** 2))

    def blur(x):
        return fft.irfft2(fft.rfft2(x.reshape(SHAPE)) * response).ravel()

    t2, t1 = (pairs[name][::2] / 255 for name in ("target", "guide"))
    ct = load_medical("ct_test")["images"][::3] / 255
    return {
        "T2 from 25% of the lines": Problem(Fourier(lines), t2, t1, phase=phase),
        "50 brains, 20% radial": Problem(Fourier(brains["mask_20"]), brains["images"] / 255),
        "CT, 40 views": Problem(Radon(SHAPE, np.arange(40) * 4.5, circle=False), ct),
        "NIR from 10% of the Hadamard rows": Problem(Hadamard(rows, SHAPE), nir, rgb),
        "NIR, blurred": Problem(LinearOperator((SIZE**2,) * 2, blur, blur), nir, rgb, 0.01),
        "NIR, noise of 25 levels": Problem(Mask(np.ones(SHAPE)), nir, rgb, 25 / 255),
    }


def score_problem(problem, get_guide: Callable | None = None, **options):
    """Return each image's PSNR, its estimated over its true error, and its seconds."""
    scores = []
    for index, target in enumerate(problem.targets):
        result, seconds = time_once(problem.solve, index, get_guide and get_guide(index), **options)
        error = np.linalg.norm(result.x - target * problem.phase) / np.linalg.norm(target)
        scores.append((compute_psnr(result.x, target), result.error / error, seconds))
    return np.transpose(scores)


def benchmark_accuracy():
    rows, ratios = [], []
    for name, problem in load_problems().items():
        sources = [None] if problem.guides is None else [None, problem.guides.__getitem__]
        tv, default = (
            np.array([score_problem(problem, source, method=method) for source in sources])
            for method in ("tv", None)
        )
        psnr = [" / ".join(f"{v:.1f}" for v in each[:, 0].mean(1)) for each in (tv, default)]
        seconds = [format_duration(np.median(each[-1, 2])) for each in (tv, default)]
        rows.append([name, *psnr, (default[:, 0] - tv[:, 0]).min(), *seconds])
        ratios += default[:, 1].ravel().tolist()
    header = ["Problem", "TV", "Default", "Worst lead", "TV time", "Default time"]
    print_table("PSNR in dB without / with the guide.", header, rows)
    within = np.mean(np.abs(np.log2(ratios)) < 1)
    print(f"`error` is within a factor of 2 for {within:.0%} of {len(ratios)} results.\n")


def benchmark_guides():
    rows, rng = [], np.random.default_rng(0)
    for name, problem in load_problems().items():
        if (guides := problem.guides) is not None:
            faults = (
                np.roll(guides, 1, 0),
                np.roll(guides, (2, 3), (1, 2)),
                guides + 0.2 * rng.standard_normal(guides.shape),
            )
            baseline = score_problem(problem)[0]
            gains = [score_problem(problem, each.__getitem__)[0] - baseline for each in faults]
            rows.append([name, *(f"{gain.mean():+.2f} ({gain.min():+.2f})" for gain in gains)])
    header = ["Problem", "Wrong", "Shifted by 3.6 pixels", "Noise of 0.2"]
    print_table("Gain in dB of a faulty guide over none: mean (worst image).", header, rows)


def benchmark_lesions():
    problem, rows = load_problems()["T2 from 25% of the lines"], []
    for radius, contrast in ((2, 0.3), (3, 0.15), (5, 0.1)):
        disc, fractions = np.hypot(*(np.indices(SHAPE) - [[[110]], [[150]]])) <= radius, []
        for index, (target, guide) in enumerate(zip(problem.targets, problem.guides, strict=True)):
            lesion = contrast * disc
            changes = ((None, None, lesion), (guide, guide, lesion), (guide, guide + lesion, 0))
            fractions.append([])
            for guide_before, guide_after, change in changes:
                before = abs(problem.solve(index, guide_before).x)
                after = abs(problem.solve(index, guide_after, target + change).x)
                fractions[-1].append((after - before)[disc].mean() / contrast)
        rows.append([f"radius {radius}, contrast {contrast}", *np.mean(fractions, 0)])
    header = ["Lesion", "In the target, no guide", "In the target, guided", "In the guide only"]
    print_table("Fraction of a lesion's contrast in the result.", header, rows, ".2f")


def benchmark_acquisitions():
    brain, tooth = load_medical("brain_8coil"), load_medical("tooth_sinogram")
    kspace, maps = brain["kspace"], brain["maps"]
    is_held_out = kspace.any(0) & (np.random.default_rng(0).random(kspace.shape[1:]) < 0.1)
    is_held_out[103:127, 78:102] = False
    fitted, held_out = (Sense(maps, m, True) for m in (kspace.any(0) & ~is_held_out, is_held_out))
    truth = kspace[:, is_held_out].ravel()

    sinogram, angles = tooth["sinogram"][:, 0], tooth["theta_degrees"]
    shape = (sinogram.shape[1],) * 2
    centered = ndimage.shift(sinogram, (0, shape[0] // 2 - TOOTH_CENTER), order=0, mode="nearest")
    reference, views = iradon(centered.T, angles), np.arange(20) * 9
    is_inside = np.hypot(*(np.indices(shape) - shape[0] // 2)) < TOOTH_CENTER
    radon, rows = Radon(shape, angles[views], TOOTH_CENTER), []
    for method in ("tv", "default"):
        result, brain_seconds = time_once(reconstruct, fitted, kspace, method=method)
        error = np.linalg.norm(held_out @ result.x.ravel() - truth) / np.linalg.norm(truth)
        result, tooth_seconds = time_once(reconstruct, radon, sinogram[views], method=method)
        psnr = compute_psnr(result.x[is_inside], reference[is_inside], reference.max())
        durations = map(format_duration, (brain_seconds, tooth_seconds))
        rows.append([method, f"{error:.3f} ({next(durations)})", f"{psnr:.1f} ({next(durations)})"])
    header = ["Method", "Brain: error on held-out k-space", "Tooth: dB against all 181 views"]
    print_table("Real acquisitions.", header, rows)


def benchmark_picture():
    from matplotlib.figure import Figure

    problem, index = load_problems()["T2 from 25% of the lines"], 2
    target, guide = problem.targets[index], problem.guides[index]
    images = {
        "Zero-filled": (problem.operator.H @ problem.measure(index)).reshape(SHAPE),
        "Total variation": problem.solve(index, method="tv").x,
        "sparsefold": problem.solve(index).x,
        "sparsefold, guided": problem.solve(index, guide).x,
    }
    panels = {f"{name}: {compute_psnr(x, target):.1f} dB": abs(x) for name, x in images.items()}
    panels = {"Guide (T1)": guide} | panels | {"All of k-space (T2)": target}
    figure = Figure((13, 2.95), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(image[16:240, 36:220], "gray", vmin=0, vmax=0.85)
        axes.set_title(title, fontsize=10)
        axes.axis("off")
    figure.savefig(FIGURES / "mri.png", dpi=110)


if __name__ == "__main__":
    run_parts(
        benchmark_accuracy,
        benchmark_guides,
        benchmark_lesions,
        benchmark_acquisitions,
        benchmark_picture,
    )

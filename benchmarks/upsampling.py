"""Compare `upsample` with its peers: python benchmarks/upsampling.py DATA [PART …]

Peers are tuned, for each row, on held-out scenes of the training data. With --validation, those
scenes are also the ones that are scored.
"""

from functools import cache, partial
from itertools import islice

import cv2
import numpy as np
from common import (
    FIGURES,
    format_score,
    get_data_path,
    parse_arguments,
    print_table,
    run_parts,
    time_best_of,
)
from upsampling_peers import PEERS, downsample_box, resize_image, upsample_bicubic

import sparsefold as sf
from sparsefold.files.image_output import write_image
from sparsefold.imaging.panels import convert_to_display, render_panels
from sparsefold.imaging.pixels import crop_center
from sparsefold.imaging.upsampling.scenes import VALIDATION_STRIDE

SCORED_SPLIT = "train" if parse_arguments().validation else "test"


@cache
def load_scenes(kind, split):
    """Return pairs of (truth, guide), each float32 (h, w, bands)."""
    if kind in ("sentinel", "landsat", "visible"):
        return load_satellite_scenes(kind, split)
    directory = "nir/train/lossless" if (kind, split) == ("nir", "train") else f"{kind}/{split}"
    pairs = sf.imaging.read_pairs(
        get_data_path(directory), f"*_{kind.replace('thermal', 'ir')}.*", "*_rgb.*"
    )
    selected_pairs = (
        islice(pairs, 0, 6 * VALIDATION_STRIDE, VALIDATION_STRIDE) if split == "train" else pairs
    )
    side = 256 if kind == "nir" else 1000
    return [
        tuple(np.atleast_3d(crop_center(v, side)).astype("f") for v in p) for _, p in selected_pairs
    ]


def load_satellite_scenes(kind, split):
    """Apply Wald's protocol: the coarse bands are the truth, and the guide is downsampled."""
    if split == "train":
        with np.load(get_data_path("satellite/train_s2.npz")) as scene:
            coarse, fine = scene["bands_20m"].astype("f"), scene["bands_10m"].astype("f")
    else:
        coarse, fine = (
            sf.read_image(get_data_path(f"satellite/test_s2_{m}m.tif")).astype("f")
            for m in (20, 10)
        )
    guide = downsample_box(fine, coarse.shape)
    if kind == "sentinel":
        return [(coarse, guide)]
    if kind == "visible":  # the red edge and green, which are nearly linear in the other bands
        return [(coarse[..., :1], guide[..., :3]), (fine[..., 1:2], fine[..., [0, 2, 3]])]
    if split == "train":
        return [(guide[..., :3], guide[..., 1:3].mean(2, keepdims=True))]
    bands, pan = (
        sf.read_image(get_data_path(f"satellite/test_landsat_{n}.tif")).astype("f")
        for n in ("30m", "pan")
    )
    taps = np.array([0.25, 0.5, 0.25])  # the panchromatic grid starts half a pixel earlier
    return [(bands, cv2.sepFilter2D(pan, -1, taps, taps)[1::2, 1::2, None])]


def sample_points(image, shape, phase=0):
    step = len(image) // shape[0]
    return image[phase::step, phase::step]


def blur_and_sample(image, shape, phase=0):
    return sample_points(
        np.atleast_3d(cv2.GaussianBlur(image, (0, 0), 0.45 * len(image) / shape[0])), shape, phase
    )


def generate_problems(
    kind, split, factor, downsample=downsample_box, noise=0.0, degrade_guide=None
):
    """Yield (truth, small, guide). `noise` is in grey levels, with 255 for the truth's range."""
    rng = np.random.default_rng(0)
    for truth, guide in load_scenes(kind, split):
        shape = [int(length / factor) for length in truth.shape[:2]]
        complete = np.s_[: round(shape[0] * factor), : round(shape[1] * factor)]
        truth, guide = truth[complete], guide[complete]
        small = downsample(truth, shape)
        level = noise * (1 if truth.max() < 256 else np.ptp(truth, (0, 1)) / 255)
        small = (small + level * rng.standard_normal(small.shape)).astype("f")
        yield truth, small, degrade_guide(guide) if degrade_guide else guide


def compute_rmse(image, truth):
    return float(np.sqrt(np.nanmean(np.square(image - truth, dtype=float))))


def compute_errors(method, cases):
    return np.array([compute_rmse(method(small, guide), truth) for truth, small, guide in cases])


def run_peer(function, setting, small, guide):
    return function(small, (guide - guide.mean((0, 1))) / guide.std((0, 1)), *setting)


ACCURACY_CASES = {
    "Depth ×4, RMSE": ("depth", 4, resize_image),
    "Depth ×8, RMSE": ("depth", 8, resize_image),
    "Depth ×16, RMSE": ("depth", 16, resize_image),
    "Depth, x[::4, ::4], ratio": ("depth", 4, sample_points),
    "Depth, x[2::4, 2::4], ratio": ("depth", 4, partial(sample_points, phase=2)),
    "Depth ×4, noise of 4 levels, ratio": ("depth", 4, resize_image, 4.0),
    "Sentinel-2, six bands ×2, ratio": ("sentinel", 2),
    "Landsat pansharpening ×2, ratio": ("landsat", 2),
    "A visible band under others ×4, ratio": ("visible", 4),
    "Thermal ×4, dB": ("thermal", 4),
    "Near-infrared ×4, dB": ("nir", 4),
}


def compare_with_peers(name, kind, *degradation):
    cases, tuning = (
        list(generate_problems(kind, split, *degradation)) for split in (SCORED_SPLIT, "train")
    )
    methods = {"Bicubic": upsample_bicubic, "sparsefold": sf.imaging.upsample}
    for peer_name, (function, settings) in PEERS.items():
        if peer_name != "GDAL" or kind in ("sentinel", "landsat"):
            candidates = [partial(run_peer, function, setting) for setting in settings]
            methods[peer_name] = min(
                candidates, key=lambda method: compute_errors(method, tuning).mean()
            )
    score = {
        "RMSE": np.mean,
        "ratio": lambda errors: errors.mean() / compute_errors(upsample_bicubic, cases).mean(),
        "dB": lambda errors: 20 * np.log10(255 / errors).mean(),
    }[name.split()[-1]]
    cells = {}
    for column, method in methods.items():
        rmse_values, seconds = time_best_of(compute_errors, method, cases)
        cells[column] = format_score(score(rmse_values), seconds / len(cases), ".2f")
    return [name, *map(cells.get, ("Bicubic", *PEERS, "sparsefold"))]


def benchmark_accuracy():
    rows = [compare_with_peers(name, *case) for name, case in ACCURACY_CASES.items()]
    header = ["Test", "Bicubic", *PEERS, "sparsefold"]
    print_table("A ratio is the RMSE divided by bicubic's. Times are for one image.", header, rows)


def add_missing_pixels(small, fraction=0.05):
    return np.where(np.random.default_rng(1).random(small.shape) < fraction, np.nan, small)


def benchmark_faults():
    cases = {
        "box, ×2": (2, downsample_box),
        "bicubic, ×2.7": (2.7, resize_image),
        "box, ×9": (9, downsample_box),
        "bicubic, ×16": (16, resize_image),
        "point-sampled, ×4": (4, sample_points),
        "point-sampled at 2, ×4": (4, partial(sample_points, phase=2)),
        "Gaussian blur and point-sampled, ×4": (4, blur_and_sample),
        "Gaussian blur and point-sampled at 2, ×4": (4, partial(blur_and_sample, phase=2)),
        "noise of 4 levels, ×4": (4, downsample_box, 4.0),
        "guide shifted (2, −3), ×4": (4, downsample_box, 0, lambda g: np.roll(g, (2, -3), (0, 1))),
        "guide upside down, ×4": (4, downsample_box, 0, lambda g: g[::-1]),
        "blank guide, ×4": (4, downsample_box, 0, np.zeros_like),
        "box, ×4": (4, downsample_box),
    }
    kinds, rows = ("depth", "thermal", "nir", "sentinel", "landsat"), []
    for name, degradation in cases.items():
        rows.append([name])
        for kind in kinds:
            problems = list(generate_problems(kind, SCORED_SPLIT, *degradation))
            errors = compute_errors(sf.imaging.upsample, problems)
            error_ratios = errors / compute_errors(upsample_bicubic, problems)
            rows[-1].append(
                f"{error_ratios.mean():.2f}" + f" ({error_ratios.max():.2f})" * (len(problems) > 1)
            )
    header = ["Input", "Depth", "Thermal", "Near-infrared", "Sentinel-2", "Landsat"]
    print_table("RMSE divided by bicubic's: the mean, and the worst image's.", header, rows)

    depth, rows = list(generate_problems("depth", SCORED_SPLIT, 4, downsample_box)), []
    for name, method in {
        "upsample": sf.imaging.upsample,
        "nir-upsample-4": lambda y, g: sf.load("nir-upsample-4").recover(y, g)[..., None],
        "bicubic": upsample_bicubic,
    }.items():
        error_growth, flying = [], []
        for truth, small, guide in depth:
            complete, with_holes = method(small, guide), method(add_missing_pixels(small), guide)
            error_growth.append(
                compute_rmse(with_holes, truth) / compute_rmse(complete + 0 * with_holes, truth)
            )
            flying.append(100 * compute_flying_pixel_fraction(complete, truth))
        spread = ["", ""] if name == "bicubic" else [np.mean(error_growth), max(error_growth)]
        rows.append([name, *spread, np.mean(flying)])
    header = ["Method", "Error with 5% holes, times", "At worst", "Flying pixels at edges, %"]
    print_table("Depth, box-averaged, ×4.", header, rows, ".2f")


def compute_flying_pixel_fraction(image, truth, step=20, tolerance=5):
    """Return the fraction of edge pixels far from every true depth in their 5×5 neighbourhood."""
    windows = np.lib.stride_tricks.sliding_window_view(truth[..., 0], (5, 5))
    is_edge = np.ptp(windows, (2, 3)) > step
    distances = np.abs(windows[is_edge] - image[2:-2, 2:-2][is_edge][..., None]).min((1, 2))
    return float(np.mean(distances > tolerance))


def benchmark_speed():
    model, rows = sf.load("nir-upsample-4"), []
    for kind, side in (("nir", 256), ("depth", 480), ("nir", 1024), ("depth", 2048)):
        truth, guide = (
            np.pad(v, ((0, side), (0, side), (0, 0)), "symmetric")[:side, :side]
            for v in load_scenes(kind, SCORED_SPLIT)[0]
        )
        small = downsample_box(truth, (side // 4,) * 2)
        times = [time_best_of(f, small, guide)[1] for f in (model.recover, sf.imaging.upsample)]
        six_bands = small * np.arange(1, 7, dtype="f") + np.random.default_rng(0).random(
            (*small.shape[:2], 6), "f"
        )
        rows.append(
            [
                f"{kind}, {side}×{side}",
                *times,
                time_best_of(sf.imaging.upsample, six_bands, guide)[1],
            ]
        )
    print_table(
        "Seconds at ×4.",
        ["Image", "nir-upsample-4", "upsample", "upsample, six bands"],
        rows,
        ".2f",
    )


def benchmark_pictures():
    for name, case, bands, window in (
        ("depth", ("depth", SCORED_SPLIT, 8, resize_image), [0], np.s_[100:400, 170:470]),
        ("satellite", ("sentinel", SCORED_SPLIT, 2), [5, 3, 0], np.s_[60:160, 60:160]),
    ):
        truth, small, guide = next(generate_problems(*case))
        images = {
            "bicubic": upsample_bicubic(small, guide),
            "sparsefold": sf.imaging.upsample(small, guide),
            "truth": truth,
        }
        colors = guide[window][..., :3] if name == "depth" else guide[window][..., 2::-1]
        panels = {"guide": convert_to_display(colors, colors)}
        panels |= {
            k: convert_to_display(v[window][..., bands], truth[window][..., bands])
            for k, v in images.items()
        }
        panels = {
            k: cv2.resize(v, (300, 300), interpolation=cv2.INTER_NEAREST) for k, v in panels.items()
        }
        write_image(FIGURES / f"{name}.png", render_panels(panels))


if __name__ == "__main__":
    run_parts(benchmark_accuracy, benchmark_faults, benchmark_speed, benchmark_pictures)

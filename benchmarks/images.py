"""Compare the image models with classical methods: python benchmarks/images.py DATA [PART …]

Models that do not ship are trained once, into build/. Peers are tuned on training images.
"""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from common import format_score, get_data_path, print_table, run_parts, time_best_of
from image_peers import DENOISING_PEERS, NOISELESS_PEERS, ImageProblem
from skimage.restoration import inpaint_biharmonic
from torch.utils.flop_counter import FlopCounterMode

import sparsefold as sf
from sparsefold.imaging.block_model.evaluate import compute_psnr
from sparsefold.imaging.pixels import crop_center, merge_blocks, split_blocks

MODEL_DIRECTORY = Path(__file__).parents[1] / "build/models"
NIR_PATTERNS = "*_nir.*", "*_rgb.*"
# PSNR and GFLOPs on Set11 at ratio 0.25, as reported by the authors of DMP-DUN.
PUBLISHED_RESULTS = {
    "ISTA-Net+": (32.44, 56),
    "AMP-Net": (34.63, 45),
    "OCTUF": (36.10, 189),
    "DMP-DUN+": (38.29, 303),
}


def read_pairs(directory, *patterns):
    return (pair for _, pair in sf.imaging.read_pairs(get_data_path(directory), *patterns))


@cache
def read_crops(directory="nir/test"):
    """Return one crop per scene category, since most training scenes are urban."""
    pairs = {
        name.split("_")[0]: pair
        for name, pair in sf.imaging.read_pairs(get_data_path(directory), *NIR_PATTERNS)
    }
    return [tuple(crop_center(image, 256) for image in pair) for pair in pairs.values()]


def load_or_train(name, pairs, **options):
    path = MODEL_DIRECTORY / f"{name}.sfold"
    if not path.exists():
        MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        sf.imaging.train(pairs, **options).save(path)
    return sf.load(path)


def fine_tune_model(task):
    pairs = read_pairs("nir/train", *NIR_PATTERNS)
    return load_or_train(task, pairs, task=task, start=sf.load("nir-compress-25"), steps=1500)


def draw_observed_mask(shape):
    return np.random.default_rng(0).random(shape) < 0.5


def create_compression_problem(model, target, guide):
    """Measure the blocks' principal components, which suit the peers better than a learned Φ."""
    # Not `evaluate`'s projection, whose double precision and padding would double TV's time.
    vectors = np.linalg.eigh(model.file.weights["operator.moments"])[1]
    basis = vectors[:, -model.settings.measurements :].astype("f")

    def estimate_linearly(image):
        if image.ndim == 3:
            return np.dstack([estimate_linearly(band) for band in np.moveaxis(image, 2, 0)])
        blocks = split_blocks(image[None, None], 16).reshape(256, 256) @ basis @ basis.T
        return merge_blocks(blocks.reshape(1, 16, 16, 256), 16)[0, 0]

    initial_estimate = estimate_linearly(target)
    return ImageProblem(
        guide,
        initial_estimate,
        estimate_linearly,
        lambda image: image + initial_estimate - estimate_linearly(image),
    )


def create_inpainting_problem(model, target, guide):
    observed_mask = draw_observed_mask(target.shape)

    def estimate_linearly(image):
        return inpaint_biharmonic(
            image, ~observed_mask, channel_axis=2 if image.ndim == 3 else None
        )

    return ImageProblem(
        guide,
        estimate_linearly(target),
        estimate_linearly,
        lambda image: np.where(observed_mask, target, image),
    )


def create_denoising_problem(model, target, guide):
    return ImageProblem(guide, model.measure(target), None, None)


def compute_mean_psnr(images, pairs):
    return np.mean([compute_psnr(x, target) for x, (target, _) in zip(images, pairs, strict=True)])


def format_cell(recover, inputs, pairs):
    images, seconds = time_best_of(lambda: [recover(item) for item in inputs])
    return format_score(compute_mean_psnr(images, pairs), seconds / len(pairs), ".2f")


def format_model_cell(model, pairs, guided=True):
    def get_mask(target):
        return draw_observed_mask(target.shape) if model.settings.task == "inpaint" else None

    def recover(case):
        y, target, guide = case
        return model.recover(
            y, guide if guided else None, shape=target.shape, mask=get_mask(target)
        )

    return format_cell(recover, [(model.measure(t, get_mask(t)), t, g) for t, g in pairs], pairs)


def format_best_peer(peers, create_problem):
    """Tune each peer on training images, and report the best one on the test images."""

    def recover(function, setting, problem):
        return 255 * function(problem, *setting)

    def select_best(candidates, problems, pairs):
        return max(
            candidates, key=lambda key: compute_mean_psnr(map(candidates[key], problems), pairs)
        )

    training, test, tuned = read_crops("nir/train/lossless"), read_crops(), {}
    tuning_problems, test_problems = (
        [create_problem(*(image.astype("f") / 255 for image in pair)) for pair in pairs]
        for pairs in (training, test)
    )
    for name, (function, settings) in peers.items():
        candidates = {setting: partial(recover, function, setting) for setting in settings}
        tuned[name] = candidates[select_best(candidates, tuning_problems, training)]
    name = select_best(tuned, test_problems, test)
    return f"{name} {format_cell(tuned[name], test_problems, test)}"


def benchmark_tasks():
    cases = {
        f"Ratio {percent / 100}": (
            sf.load(f"nir-compress-{percent}"),
            create_compression_problem,
            NOISELESS_PEERS,
        )
        for percent in (10, 25, 50)
    }
    cases["Denoising, σ = 0.1"] = (
        fine_tune_model("denoise"),
        create_denoising_problem,
        DENOISING_PEERS,
    )
    cases["Inpainting, half missing"] = (
        fine_tune_model("inpaint"),
        create_inpainting_problem,
        NOISELESS_PEERS,
    )
    rows = []
    for name, (model, create_problem, (unguided, guided)) in cases.items():
        create_case, pairs = partial(create_problem, model), read_crops()
        row = [format_best_peer(unguided, create_case), format_model_cell(model, pairs, False)]
        row += [format_best_peer(guided, create_case), format_model_cell(model, pairs)]
        rows.append([name, *row])
    header = ["Task", "Best peer, no guide", "sparsefold", "Best peer, guided", "sparsefold"]
    print_table("Mean PSNR in dB, and the time per image.", header, rows)


def compute_scores(model, pairs, key="psnr"):
    return np.array([sf.imaging.compare(model, *pair).scores()[key] for pair in pairs])


def benchmark_bad_guides():
    rng, rows, test = np.random.default_rng(0), [], read_crops()
    corruptions = {
        "shifted 2 px": lambda i, g: np.roll(g, 2, 1),
        "noisy (σ = 25)": lambda i, g: g + rng.normal(0, 25, g.shape),
        "blank": lambda i, g: np.full_like(g, 128),
        "another scene": lambda i, g: test[i - 1][1],
    }
    corrupted_pairs = [
        [(t, corrupt(i, g)) for i, (t, g) in enumerate(test)] for corrupt in corruptions.values()
    ]
    for name in ("nir-compress-25", "nir-upsample-4"):
        model = sf.load(name)
        unguided = compute_scores(model, [(target, None) for target, _ in test]).mean()
        rows.append(
            [name, *(compute_scores(model, pairs).mean() - unguided for pairs in corrupted_pairs)]
        )
    print_table(
        "Change in dB with a bad guide, against none.", ["Model", *corruptions], rows, "+.2f"
    )


def benchmark_set11():
    model, pairs = load_or_train("t91", read_pairs("t91"), steps=9000), list(read_pairs("set11"))
    network, image = model.network(), torch.zeros(1, 1, 256, 256)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(network.operator.measure(image, image), image.repeat(1, 3, 1, 1), image)
    columns = {
        "Linear decoder": (compute_scores(model, pairs, "baseline_psnr").mean(), None),
        "sparsefold": (format_model_cell(model, pairs), counter.get_total_flops() / 1e9),
    } | PUBLISHED_RESULTS
    psnrs, costs = zip(*columns.values(), strict=True)
    rows = [["PSNR", *psnrs], ["GFLOPs for 256×256", *costs]]
    print_table("Set11 at ratio 0.25.", ["", *columns], rows, ".2f")


if __name__ == "__main__":
    run_parts(benchmark_tasks, benchmark_bad_guides, benchmark_set11)

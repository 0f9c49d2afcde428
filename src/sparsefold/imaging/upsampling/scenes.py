"""Read the training and validation scenes of the shipped upsamplers from a data directory."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.parallel import run_in_threads
from sparsefold.common.validation import Array
from sparsefold.imaging.pairs import read_pairs
from sparsefold.imaging.pixels import normalize_to_unit_range
from sparsefold.imaging.upsampling import synthetic
from sparsefold.imaging.upsampling.filters import map_bands
from sparsefold.imaging.upsampling.kernels import GUIDE_BANDS
from sparsefold.imaging.upsampling.synthetic import ImagePair

CREDIT = (
    "Trained on synthetic scenes; NYU Depth v2 (Silberman et al., ECCV 2012); EPFL RGB-NIR Scene"
    " (Brown and Süsstrunk, CVPR 2011); RoadScene (Xu et al., AAAI 2020, from FLIR ADAS); and"
    " modified Copernicus Sentinel data (CC BY 4.0, by way of Lanaras et al.'s DSen2)."
)
VALIDATION_STRIDE = 14  # every 14th pair is held out for validation
VALIDATION_ROWS = 40  # of the one satellite scene
MAX_STORED_VALUE = 2**15 - 1  # scenes are stored as int16, which PyTorch can index on any device
DEPTH_SOURCES = ("depth", "synthetic")
# The directory of each source of real pairs, and the suffix of its targets' file names.
SOURCE_DIRECTORIES = {
    "depth": ("depth/train", "depth"),
    "nir": ("nir/train/lossless", "nir"),
    "nir jpeg": ("nir/train/jpeg", "nir"),
    "thermal": ("thermal/train", "ir"),
}


class TrainingScene(NamedTuple):
    bands: Array  # (h, w, 5): the target and the guide's bands, each from 0 to `MAX_STORED_VALUE`
    guide_bands: int


SceneSources = dict[str, list[TrainingScene]]


def read_scenes(data_directory: Path, synthetic_count: int) -> tuple[SceneSources, SceneSources]:
    """Return the training scenes, which include rescaled copies, and the validation scenes."""

    def read_source(name: str) -> list[ImagePair]:
        directory, suffix = SOURCE_DIRECTORIES[name]
        pairs = read_pairs(data_directory / directory, f"*_{suffix}.*", "*_rgb.*")
        return [_normalize_pair(*pair) for _, pair in pairs]

    names = list(SOURCE_DIRECTORIES)
    real_pairs = dict(zip(names, run_in_threads(read_source, names), strict=True))
    validation_pairs = {name: pairs[::VALIDATION_STRIDE] for name, pairs in real_pairs.items()}
    training_pairs = {
        name: [pair for index, pair in enumerate(pairs) if index % VALIDATION_STRIDE]
        for name, pairs in real_pairs.items()
    }
    satellite = _read_satellite_pairs(data_directory / "satellite/train_s2.npz")
    validation_pairs["satellite"] = [
        (t[:VALIDATION_ROWS], g[:VALIDATION_ROWS]) for t, g in satellite
    ]
    training_pairs["satellite"] = [(t[VALIDATION_ROWS:], g[VALIDATION_ROWS:]) for t, g in satellite]
    photographs = [color for _, color in training_pairs["depth"] + training_pairs["nir"]]
    rendered = run_in_threads(
        lambda seed: synthetic.render_scene(
            np.random.default_rng(seed), training_pairs["depth"], photographs
        ),
        range(synthetic_count),
    )
    validation_pairs["synthetic"], training_pairs["synthetic"] = rendered[:16], rendered[16:]
    training_pairs["depth"] += run_in_threads(_sharpen_depth, training_pairs["depth"])
    for name, copies in (("nir", 1), ("thermal", 3)):
        training_pairs[name] += _augment_pairs(training_pairs[name] * copies)
    training_pairs["satellite rescaled"] = _augment_pairs(training_pairs["satellite"] * 8)
    training, validation = (
        {k: run_in_threads(pack_scene, v) for k, v in s.items()}
        for s in (training_pairs, validation_pairs)
    )
    return training, validation


def _read_satellite_pairs(path: Path) -> list[ImagePair]:
    """Pair each 20 m band with the 10 m bands resized to 20 m, as in Wald's protocol."""
    with np.load(path) as scene:
        coarse, fine = scene["bands_20m"], scene["bands_10m"].astype(np.float32)
    guide = cv2.resize(fine, coarse.shape[1::-1], interpolation=cv2.INTER_AREA)
    return [_normalize_pair(band, guide) for band in np.moveaxis(coarse, 2, 0)]


def _sharpen_depth(pair: ImagePair) -> ImagePair:
    """Return a smaller copy, in which each pixel on a depth edge takes the nearer side's value."""
    depth, color = pair
    low, high = cv2.erode(depth, np.ones((3, 3))), cv2.dilate(depth, np.ones((3, 3)))
    nearest_side = np.where(depth - low < high - depth, low, high)
    depth = np.where(high - low > 0.04, nearest_side, depth)
    size = round(0.75 * depth.shape[1]), round(0.75 * depth.shape[0])
    return (
        cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT),
        cv2.resize(color, size, interpolation=cv2.INTER_AREA),
    )


def _augment_pairs(pairs: list[ImagePair]) -> list[ImagePair]:
    return run_in_threads(lambda seed: _augment_pair(pairs[seed], seed), range(len(pairs)))


def _augment_pair(pair: ImagePair, seed: int) -> ImagePair:
    """Return a smaller, rotated copy with another gamma."""
    rng, bands = np.random.default_rng(seed), np.dstack(pair)
    height, width = bands.shape[:2]
    scale = rng.uniform(0.65, 1.0)
    warp = cv2.getRotationMatrix2D((0, 0), rng.uniform(-20, 20), scale)
    size = round(scale * width), round(scale * height)
    options = cv2.INTER_LANCZOS4, cv2.BORDER_REFLECT
    warped = map_bands(lambda band: cv2.warpAffine(band.copy(), warp, size, None, *options), bands)
    bands = (0.05 + warped.clip(0, 1)) ** rng.uniform(0.7, 1.4)
    return _normalize_pair(bands[..., 0], bands[..., 1:])


def _normalize_pair(target: Array, guide: Any) -> ImagePair:
    return normalize_to_unit_range(target), normalize_to_unit_range(guide)


def pack_scene(pair: ImagePair) -> TrainingScene:
    bands = np.rint(np.dstack(pair) * MAX_STORED_VALUE).astype(np.int16)
    padding = 1 + GUIDE_BANDS - bands.shape[2]
    return TrainingScene(np.pad(bands, ((0, 0), (0, 0), (0, padding))), GUIDE_BANDS - padding)

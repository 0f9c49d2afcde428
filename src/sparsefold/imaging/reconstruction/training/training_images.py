"""The tiles that the shipped network is trained on: public images, and synthetic phantoms."""

from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.imaging.pairs import read_pairs
from sparsefold.imaging.reconstruction.training.sampling_patterns import draw_smooth_field

TILE_SIZE = 256
PHANTOM_COUNT = 480
CREDITS = (
    "Trained on MRI (Lesjak et al.; studyforrest; SynDiff), CT (The Cancer Imaging Archive), EPFL"
    " RGB-NIR Scene, NYU Depth v2, RoadScene, the Berkeley Segmentation Dataset and synthetic"
    " phantoms."
)


def read_training_tiles(directory: Path) -> dict[str, Array]:
    """Return uint8 tiles (N, 4, 256, 256) of each kind: a target, and a guide or zeros.

    Tiles of one subject or scene are consecutive, so the last of each kind can be held out.
    """

    def read_medical(name: str, *keys: str) -> Iterable[tuple[Array, ...]]:
        with np.load(directory / f"medical/{name}_train.npz") as file:
            order = np.argsort(file.get("subject", file.get("source")), stable=True)
            return zip(*(file[key][order] for key in keys), strict=True)

    def read_images(name: str, *patterns: str) -> Iterable[tuple[Any, ...]]:
        return (pair for _, pair in read_pairs(directory / name, *patterns))

    sources = {
        "mri_pairs": (read_medical("mri_pairs", "target", "guide"), 1),
        "mri": (read_medical("mri_single", "images"), 1),
        "ct": (read_medical("ct", "images"), 1),
        "nir": (read_images("nir/train", "*_nir.*", "*_rgb.*"), 3),
        "depth": (read_images("depth/train", "*_depth.*", "*_rgb.*"), 1),
        "thermal": (read_images("thermal/train", "*_ir.*", "*_rgb.*"), 1),
        "photographs": (read_images("bsd400", "*.png"), 1),
    }
    return {
        kind: np.array([tile for pair in pairs for tile in _cut_tiles(count, *pair)])
        for kind, (pairs, count) in sources.items()
    }


def _cut_tiles(max_count: int, target: Array, guide: Array | None = None) -> Iterator[Array]:
    """Yield up to `max_count`² tiles from the middle of the pair, mirrored if it is smaller."""
    guide = np.zeros_like(target) if guide is None else guide
    stack = np.dstack(
        [
            np.atleast_3d(target)[..., 0],
            np.broadcast_to(np.atleast_3d(guide), (*guide.shape[:2], 3)),
        ]
    )
    padding = [(0, max(TILE_SIZE - length, 0)) for length in stack.shape[:2]]
    stack = np.pad(stack, [*padding, (0, 0)], "reflect").transpose(2, 0, 1)

    def list_starts(length: int) -> range:
        margin = (length - min(length // TILE_SIZE, max_count) * TILE_SIZE) // 2
        return range(margin, length - margin - TILE_SIZE + 1, TILE_SIZE)

    for top, left in product(*map(list_starts, stack.shape[1:])):
        yield stack[:, top : top + TILE_SIZE, left : left + TILE_SIZE]


def draw_phantoms(count: int = PHANTOM_COUNT) -> Array:
    """Return tiles whose target and guide share their edges: regions, ellipses, or fine objects."""
    rng, tiles = np.random.default_rng(0), np.empty((count, 4, TILE_SIZE, TILE_SIZE), np.uint8)
    for index, tile in enumerate(tiles):
        labels = (_draw_regions, _draw_regions, _draw_ellipses, _draw_ellipses, _draw_points)[
            index % 5
        ](rng)
        blur = rng.choice([0, rng.uniform(0.4, 1.2)])
        for channels in (tile[:1], tile[1:]):
            image = rng.uniform(0.05, 1, 256)[labels] * (labels > 0)
            image *= 1 + max(rng.uniform(-0.1, 0.08), 0) * draw_smooth_field(rng, TILE_SIZE, 12)
            channels[:] = (220 * ndimage.gaussian_filter(image, blur)).round().clip(0, 255)
    return tiles


def _draw_regions(rng: np.random.Generator) -> Array:
    fine, coarse, outline = (
        draw_smooth_field(rng, TILE_SIZE, w) for w in (rng.uniform(2, 8), 15, 25)
    )
    field = fine + rng.uniform(0.5, 2) * coarse
    labels = 1 + np.digitize(field, np.sort(rng.normal(0, field.std(), rng.integers(2, 6))))
    return labels * (outline > rng.uniform(-1.5, 0))


def _draw_ellipses(rng: np.random.Generator) -> Array:
    labels = np.zeros((TILE_SIZE, TILE_SIZE), np.uint8)
    outline = rng.uniform(0.55, 0.95, 2) * TILE_SIZE
    for label, axes in enumerate((outline, outline - rng.uniform(4, 24)), 1):
        cv2.ellipse(labels, ((TILE_SIZE / 2,) * 2, tuple(axes), 0), label, -1)
    for label in range(3, rng.integers(8, 40)):
        center = TILE_SIZE / 2 + outline * rng.uniform(-0.33, 0.33, 2)
        box = tuple(center), tuple(3 + rng.exponential(200 / (label + 2), 2)), rng.uniform(0, 180)
        if rng.random() < 0.75:
            cv2.ellipse(labels, box, label, -1)
        else:
            cv2.fillConvexPoly(labels, cv2.boxPoints(box).astype(np.int32), label)
    return labels


def _draw_points(rng: np.random.Generator) -> Array:
    """Return spots and filaments on an empty background, as in microscopy or astronomy."""
    labels, max_radius = np.zeros((TILE_SIZE, TILE_SIZE), np.uint8), rng.integers(1, 7)
    for center in rng.integers(TILE_SIZE, size=(rng.integers(30, 400), 2)).tolist():
        cv2.circle(labels, center, int(rng.integers(max_radius)), int(rng.integers(1, 256)), -1)
    for label in range(1, rng.integers(1, 25)):
        path = rng.uniform(0, TILE_SIZE, 2) + (
            rng.normal(0, 1, (30, 2)).cumsum(0) + rng.normal(0, 3, 2)
        ).cumsum(0)
        cv2.polylines(labels, [path.astype(np.int32)], False, label, int(rng.integers(1, 4)))
    return labels

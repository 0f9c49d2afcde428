"""Training crops, drawn at random from pairs of (target, guide)."""

from collections.abc import Sequence

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.imaging.pixels import (
    convert_to_guide_channels,
    crop_center,
    normalize_to_unit_range,
    pad_to_size,
)

type Pair = tuple[Array, Array | None]


class CropSampler:
    """Samples square crops in [0, 1]: targets (N, 1, size, size), guides (N, 3, size, size)."""

    def __init__(self, pairs: Sequence[Pair], size: int) -> None:
        self.size = size
        self.pairs = [tuple(map(self._prepare_image, pair)) for pair in pairs]
        # Weight by side length rather than area, so that a few large images do not dominate.
        side_lengths = np.sqrt([target.size for target, _ in pairs])
        self.probabilities = side_lengths / side_lengths.sum()

    def _prepare_image(self, image: Array | None) -> Array:
        if image is None:
            return np.zeros((self.size, self.size), np.float32)
        return pad_to_size(normalize_to_unit_range(image), self.size, self.size)

    def draw_batch(
        self, rng: np.random.Generator, count: int, corrupt_guides: bool = False
    ) -> list[Array]:
        """Draw `count` crops. With `corrupt_guides`, 42% of the guides are degraded."""
        samples = [self._draw_crop(rng) for _ in range(count)]
        if corrupt_guides:
            samples = [(target, self._corrupt_guide(rng, guide)) for target, guide in samples]
        return _stack_samples(samples)

    def get_central_crops(self) -> list[Array]:
        return _stack_samples(
            [(crop_center(t, self.size), crop_center(g, self.size)) for t, g in self.pairs]
        )

    def _draw_crop(self, rng: np.random.Generator) -> tuple[Array, Array]:
        pair = self.pairs[rng.choice(len(self.pairs), p=self.probabilities)]
        position, quarter_turns, row_step = rng.random(2), int(rng.integers(4)), rng.choice([1, -1])

        def crop_image(image: Array) -> Array:
            top, left = (position * (np.array(image.shape[:2]) - self.size + 1)).astype(int)
            crop = image[top : top + self.size, left : left + self.size]
            return np.rot90(crop, quarter_turns)[::row_step]

        return crop_image(pair[0]), crop_image(pair[1])

    def _corrupt_guide(self, rng: np.random.Generator, guide: Array) -> Array:
        """Randomly blank, replace, shift, add noise to or desaturate `guide`."""
        choice = rng.random()
        if choice < 0.15:
            return np.zeros_like(guide)
        if choice < 0.20:
            return self._draw_crop(rng)[1]
        if choice < 0.32:
            shift = np.c_[np.eye(2), rng.normal(0, rng.choice([0.5, 2.0]), 2)]
            guide = np.ascontiguousarray(guide)
            return cv2.warpAffine(
                guide, shift, guide.shape[:2], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
            )
        if choice < 0.37:
            return guide + rng.normal(0, rng.uniform(0, 0.1), guide.shape)
        return np.atleast_3d(guide).mean(2) if choice < 0.42 else guide


def _stack_samples(samples: Sequence[tuple[Array, Array]]) -> list[Array]:
    targets = np.stack([target[None] for target, _ in samples], dtype=np.float32)
    guides = np.stack([convert_to_guide_channels(guide) for _, guide in samples], dtype=np.float32)
    return [targets, guides]


def draw_mask(rng: np.random.Generator, shape: tuple[int, int], missing: float | None) -> Array:
    """Draw a mask, 1 if observed. If `missing` is None: a random fraction, scratches, or both."""
    has_scratches = missing is None and rng.random() < 0.5
    if missing is None:
        missing = 0.0 if has_scratches and rng.random() < 0.7 else rng.uniform(0.1, 0.9)
    mask = (rng.random(shape) >= missing).astype(np.uint8)
    for _ in range(has_scratches * (1 + mask.size // 1500)):
        start = rng.integers(shape[::-1])
        end = start + rng.integers(-24, 25, 2)
        cv2.line(mask, start.tolist(), end.tolist(), (0,), int(rng.integers(1, 9)))
    return mask.astype(np.float32)

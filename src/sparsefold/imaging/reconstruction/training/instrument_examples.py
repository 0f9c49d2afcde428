"""Examples for fine-tuning: crops of the caller's images, measured with the caller's operator."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.missing_pixels import replace_outliers
from sparsefold.common.validation import Array, convert_to_array, require, require_finite
from sparsefold.imaging.reconstruction.guides import convert_to_float_array, prepare_guide
from sparsefold.imaging.reconstruction.imaging_operator import ImagingOperator
from sparsefold.imaging.reconstruction.training.augmentation import LESION_WEIGHT
from sparsefold.imaging.reconstruction.training.sampling_patterns import draw_phase
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.rows import draw_gaussian_rows

HELD_OUT_PERIOD = 8  # one pair in this many is held out
MAX_HELD_OUT_PAIRS = 16  # validation has time for no more
NOISE_SPREAD = 0.4  # relative, around a given noise level
UNKNOWN_NOISE_RANGE = (0.003, 0.2)  # of the deviation of the noise, relative to that of y
GUIDE_FAULTS = {"none": 0.55, "blank": 0.15, "wrong": 0.1, "shifted": 0.1, "noisy": 0.1}  # odds
MAX_GUIDE_SHIFT = 4  # pixels
LESION_PROBABILITY = 0.2  # for the target, and independently for the guide
LESION_RADII = (1.5, 7)  # pixels


class ImagePair(NamedTuple):
    target: Array  # (planes, 1, H, W), divided by its range
    guide: Array  # (1 or planes, 3, H, W), standardised, or zero


class MeasuredCrop(NamedTuple):
    y: Array  # (m,)
    target: Array  # (planes, 1, h, w)
    guide: Array  # (planes, 3, h, w)
    weights: Array  # (planes, 1, h, w), of each pixel in the loss


def convert_pairs(pairs: Iterable[tuple[Any, Any]], layout: ImagingOperator) -> list[ImagePair]:
    """Validate `pairs` against the image shape of `layout`, and convert them to planes."""
    converted_pairs = []
    for index, (target, guide) in enumerate(pairs):
        target = convert_to_array(target, f"target {index}")
        planes = _convert_target(target, f"target {index}", layout)
        guides = np.zeros((1, 3, 1, 1), "f")
        if guide is not None:
            guide = convert_to_float_array(guide, f"guide {index}")
            has_slices = target.ndim == 3 and not layout.has_bands_last
            stack = guide if has_slices and guide.shape[:3] == target.shape else guide[None]
            require(
                stack.ndim <= 4 and stack.shape[1:3] == planes.shape[2:],
                f"guide {index} has shape {guide.shape}, but its target has {target.shape};"
                " resample it to the target's grid, with any bands on a last axis",
            )
            guides = np.stack([prepare_guide(np.atleast_3d(each)) for each in stack])
        guides = np.broadcast_to(guides, (*guides.shape[:2], *planes.shape[2:]))
        converted_pairs.append(ImagePair(planes, guides))
    return converted_pairs


def _convert_target(target: Array, name: str, layout: ImagingOperator) -> Array:
    planes = np.moveaxis(np.atleast_3d(target), 2, 0) if layout.has_bands_last else target
    planes = planes[None] if len(layout.shape) == 2 else planes
    require(
        planes.ndim == 3
        and len(planes) == layout.plane_count
        and np.greater_equal(planes.shape[1:], layout.plane_shape).all(),
        f"{name} has shape {target.shape}, but operator measures images of shape {layout.shape};"
        " pass that shape, or a larger height and width",
    )
    require_finite(target, name)
    if np.iscomplexobj(planes) and planes.imag.any():
        return (planes / np.abs(planes).max()).astype("F")[:, None]
    planes = np.stack(
        [replace_outliers(each, isolated=False)[0] for each in planes.real], dtype=float
    )
    return (planes / (np.ptp(planes) or np.abs(planes).max() or 1)).astype("f")[:, None]


def split_pairs(
    pairs: list[ImagePair], plane_shape: tuple[int, ...]
) -> tuple[list[ImagePair], list[ImagePair]]:
    """Return the training pairs and the held-out ones. Of a single pair, a strip is held out."""
    if len(pairs) > 1:
        period = max(HELD_OUT_PERIOD, math.ceil(len(pairs) / MAX_HELD_OUT_PAIRS))
        return [pair for index, pair in enumerate(pairs) if index % period], pairs[::period]
    size = pairs[0].target.shape[2:]
    ratios = np.divide(size, plane_shape)
    require(
        ratios.max() >= 2,
        f"pairs has one target of size {size}, which leaves none for validation; pass a second,"
        f" or one with twice the height or width of {plane_shape}",
    )
    axis = int(ratios.argmax())
    strip_width = max(plane_shape[axis], size[axis] // HELD_OUT_PERIOD)
    held_out, training = zip(*(np.split(a, [strip_width], 2 + axis) for a in pairs[0]), strict=True)
    return [ImagePair(*training)], [ImagePair(*held_out)]


class CropSimulator:
    """Measures random crops with `operator`. A `noise` of None draws a level for each crop."""

    def __init__(
        self, operator: LinearOperator, pairs: Sequence[ImagePair], noise: float | None
    ) -> None:
        self.operator, self.pairs, self.noise = operator, pairs, noise
        # Weight by side length rather than area, so that a few large images do not dominate.
        side_lengths = np.sqrt([pair.target.size for pair in pairs])
        self.probabilities = side_lengths / side_lengths.sum()

    def draw_training_crop(self, rng: np.random.Generator, layout: ImagingOperator) -> MeasuredCrop:
        """Draw a flipped crop. Its guide may be faulty, and either image may gain a lesion."""
        first, second = rng.choice(len(self.pairs), 2, p=self.probabilities)
        flipped_axes = tuple(axis for axis in (2, 3) if rng.random() < 0.5)
        crop = _draw_crop(rng, self.pairs[first], layout)
        target, guide = (np.flip(planes, flipped_axes) for planes in crop)
        target_lesion, guide_lesion = (_draw_lesion(rng, layout.plane_shape) for _ in range(2))
        target, guide = target + target.std() * target_lesion, guide + guide.std() * guide_lesion
        match rng.choice(list(GUIDE_FAULTS), p=list(GUIDE_FAULTS.values())):
            case "blank":
                guide = np.zeros_like(guide)
            case "wrong":
                guide = _draw_crop(rng, self.pairs[second], layout).guide
            case "shifted":
                shift = rng.integers(-MAX_GUIDE_SHIFT, MAX_GUIDE_SHIFT + 1, 2)
                guide = np.roll(guide, shift.tolist(), (2, 3))
            case "noisy":
                guide = guide + rng.normal(0, rng.uniform() * guide.std(), layout.plane_shape)
        weights = 1 + LESION_WEIGHT * ((target_lesion != 0) | (guide_lesion != 0))
        return self._measure(rng, layout, ImagePair(target, guide), weights)

    def draw_validation_crop(self, index: int, layout: ImagingOperator) -> MeasuredCrop:
        """Draw a crop with its own guide, from the pairs in turn. `index` is the seed."""
        rng = np.random.default_rng(index)
        crop = _draw_crop(rng, self.pairs[index % len(self.pairs)], layout)
        return self._measure(rng, layout, crop, 1)

    def _measure(
        self, rng: np.random.Generator, layout: ImagingOperator, crop: ImagePair, weights: Any
    ) -> MeasuredCrop:
        (height, width), x = layout.plane_shape, crop.target
        if not layout.is_real and not np.iscomplexobj(x):
            # An instrument's complex images have a phase, which magnitude targets lack.
            phase = draw_phase(rng, max(height, width))[:height, :width]
            x = x * (phase if rng.random() < 0.5 else 1)
        x = x.astype("f" if layout.is_real else "F")
        if layout.support is not None:
            x = layout.to_planes(layout.to_rows(x) * layout.support)
        y = self.operator.forward(layout.to_rows(x))
        if self.noise is None:
            level = np.exp(rng.uniform(*np.log(UNKNOWN_NOISE_RANGE)))
            deviation = level * y.std() * (rng.random() < 0.5)
        else:
            deviation = self.noise * rng.uniform(1 - NOISE_SPREAD, 1 + NOISE_SPREAD)
        y = (y + deviation * draw_gaussian_rows(rng, y.shape, y.dtype)).astype(y.dtype)
        guide = np.broadcast_to(crop.guide, (len(x), *crop.guide.shape[1:])).astype("f")
        return MeasuredCrop(y[0], x, guide, np.full(x.shape, weights, "f"))


def _draw_crop(rng: np.random.Generator, pair: ImagePair, layout: ImagingOperator) -> ImagePair:
    height, width = layout.plane_shape
    top, left = rng.integers(np.subtract(pair.target.shape[2:], layout.plane_shape) + 1)
    return ImagePair(*(planes[..., top : top + height, left : left + width] for planes in pair))


def _draw_lesion(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return a bright or dark disc in units of an image's deviation, or zeros."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    row, column = rng.uniform(0.15, 0.85, 2) * shape
    disc = (rng.uniform(*LESION_RADII) + 0.5 - np.hypot(rows - row, columns - column)).clip(0, 1)
    return disc * rng.uniform(-1.5, 2.5) * (rng.random() < LESION_PROBABILITY)

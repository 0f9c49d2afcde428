"""Draw augmented crops of targets and guides, with the faults that real guides have."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sparsefold.imaging.reconstruction.unrolling import standardize_guide

LESION_COUNT = 3  # discs that are inserted into one image of a pair
LESION_WEIGHT = 5.0  # extra weight of their pixels in the loss


class Draws:
    """Random numbers of shape (count, channels, 1, 1), one for each image of a batch."""

    def __init__(self, count: int, device: str | torch.device) -> None:
        self.count, self.device = count, device

    def uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(self.count, channels, 1, 1, device=self.device).uniform_(low, high)

    def log_uniform(self, low: float, high: float, channels: int = 1) -> Tensor:
        return self.uniform(math.log(low), math.log(high), channels).exp()

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def field(self, size: int, knot_count: int) -> Tensor:
        """Return smooth random images with a deviation near 1."""
        knots = torch.randn(self.count, 1, knot_count, knot_count, device=self.device)
        return functional.interpolate(knots, size, mode="bicubic")


class TrainingCrops(NamedTuple):
    target: Tensor  # (N, 1, h, w), with an RMS near 1
    guide: Tensor  # (N, 3, h, w), standardised, or zero
    weights: Tensor  # of each pixel in the loss


def blur_images(images: Tensor, width: Tensor) -> Tensor:
    """Apply a periodic Gaussian blur of `width` pixels to square images."""
    frequency = torch.fft.fftfreq(images.shape[2], device=images.device)
    squares = frequency[:, None] ** 2 + frequency[: len(frequency) // 2 + 1] ** 2
    return torch.fft.irfft2(torch.fft.rfft2(images) * (-2 * (math.pi * width) ** 2 * squares).exp())


def augment_tiles(tiles: Tensor, other_tiles: Tensor, size: int) -> TrainingCrops:
    """Return crops of `tiles` (N, 4, H, H) in [0, 1]: a target and a guide, or zeros for none.

    `other_tiles` are of the same kinds, and supply wrong guides.
    """
    draws = Draws(len(tiles), tiles.device)
    tiles = _vary_contrast(tiles, other_tiles, draws)
    tiles = _cut_background(tiles, draws)
    grid = _draw_grid(tiles.shape[2], size, draws)
    target = _resample(tiles[:, :1], grid)
    shift = draws.bernoulli(0.16) * draws.log_uniform(0.3, 8) * draws.uniform(-1, 1, 2)
    guide = _resample(tiles[:, 1:], grid + 2 * shift / tiles.shape[2])
    has_guide = (guide.amax((1, 2, 3), keepdim=True) > 0) & draws.bernoulli(0.86)
    wrong_guide = _resample(other_tiles[:, 1:] + other_tiles[:, :1] * draws.bernoulli(0.3), grid)
    guide = torch.where(draws.bernoulli(0.08), wrong_guide, guide)

    level = _compute_level(target)
    target_lesions, guide_lesions = (_draw_lesions(image, draws) for image in (target, guide))
    target = (target + level * target_lesions).relu() / level
    guide = _degrade_guide(guide + _compute_level(guide) * guide_lesions, draws)
    # Some images have an offset, negative values or both.
    target = (
        target + draws.bernoulli(0.1) * draws.uniform(-1.5, 1.5) + 1e-4 * torch.randn_like(target)
    )
    has_lesion = (target_lesions != 0) | ((guide_lesions != 0) & has_guide)
    weights = 1 + LESION_WEIGHT * has_lesion
    return TrainingCrops(
        target / _compute_level(target), standardize_guide(guide) * has_guide, weights
    )


def _compute_level(images: Tensor) -> Tensor:
    return images.square().mean((1, 2, 3), keepdim=True).sqrt().clip(min=0.04)


def _vary_contrast(tiles: Tensor, other_tiles: Tensor, draws: Draws) -> Tensor:
    """Exchange and mix the modalities, and give some single images a synthetic guide."""
    size, (target, guide) = tiles.shape[2], tiles.split([1, 3], 1)
    is_pair = guide.amax((1, 2, 3), keepdim=True) > 0
    is_swapped = is_pair & draws.bernoulli(0.25)
    target, guide = (
        torch.where(is_swapped, guide[:, 1:2], target),
        torch.where(is_swapped, target, guide),
    )
    mixture = draws.uniform(0, 1) * target + (draws.uniform(-0.3, 0.6, 3) * guide).sum(1, True)
    target = torch.where(is_pair & draws.bernoulli(0.15), mixture.abs(), target)

    curve = (draws.uniform(1, 7) * blur_images(target, draws.uniform(0, 1.2))).sin().abs()
    clutter = 1 + draws.uniform(0, 1) * other_tiles[:, :1]
    synthetic = 0.6 * curve * clutter * (0.15 * draws.field(size, 12)).exp()
    guide = torch.where(~is_pair & draws.bernoulli(0.2), synthetic, guide)
    guide = torch.where(draws.bernoulli(0.2), guide.mean(1, keepdim=True), guide)

    target = target ** torch.where(draws.bernoulli(0.6), draws.log_uniform(0.65, 1.5), 1)
    target = target * (draws.bernoulli(0.4) * 0.15 * draws.field(size, 4)).exp()
    tiles = torch.cat([target, guide ** draws.log_uniform(0.7, 1.4)], 1)
    return torch.where(
        draws.bernoulli(0.2), blur_images(tiles, draws.uniform(0.4, 1.1)).relu(), tiles
    )


def _cut_background(tiles: Tensor, draws: Draws) -> Tensor:
    """Zero a dark background, or all but the inside of the object, as segmentation does."""
    target, size = tiles[:, :1], tiles.shape[2]
    level = _compute_level(target)
    is_object = (target > 0.25 * level).float()
    has_background = is_object.mean((2, 3), keepdim=True) < 0.7
    interior = blur_images(is_object, draws.uniform(5, 14)) + 0.04 * draws.field(size, 24)
    is_outside = (interior < draws.uniform(0.6, 0.92)) & has_background & draws.bernoulli(0.22)
    floor = has_background * draws.bernoulli(0.2) * draws.uniform(0, 0.2) * level
    return (tiles - floor).relu() * ~is_outside


def _draw_grid(tile_size: int, size: int, draws: Draws) -> Tensor:
    """Return sampling positions (N, 2, size, size): a plain crop, or one rotated and scaled."""
    is_warped = draws.bernoulli(0.55)
    angle = math.pi / 2 * draws.uniform(0, 4).floor() + is_warped * draws.uniform(-0.5, 0.5)
    widest = min(1.15 * tile_size / size, 1.7)
    spacing = torch.where(
        is_warped, draws.log_uniform(0.65, widest) * draws.log_uniform(0.9, 1.1, 2), 1
    )
    offsets = torch.arange(size, device=draws.device) - (size - 1) / 2
    across = spacing[:, :1] * offsets * draws.uniform(-1, 1).sign()
    down = spacing[:, 1:] * offsets[:, None]
    cosine, sine = angle.cos(), angle.sin()
    positions = torch.cat([cosine * across - sine * down, sine * across + cosine * down], 1)
    margin = (tile_size - size * spacing).relu() * 0.4 + 8 * is_warped
    return (positions + (margin * draws.uniform(-1, 1, 2)).round()) * (2 / tile_size)


def _resample(tiles: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(
        tiles, grid.permute(0, 2, 3, 1), "bicubic", "reflection", False
    ).relu()


def _draw_lesions(images: Tensor, draws: Draws) -> Tensor:
    """Return a few bright or dark discs inside the object, or zeros, relative to its level."""
    size = images.shape[2]
    offsets = torch.arange(size, device=images.device)
    rows, columns = (draws.uniform(0.15 * size, 0.85 * size, LESION_COUNT) for _ in range(2))
    distance = torch.hypot(offsets[:, None] - rows, offsets - columns)
    edge = draws.log_uniform(0.3, 3, LESION_COUNT)
    discs = ((draws.log_uniform(1.5, 7, LESION_COUNT) - distance) / edge + 0.5).clip(0, 1)
    lesions = (discs * draws.uniform(-0.8, 1.6, LESION_COUNT)).sum(1, keepdim=True)
    return lesions * draws.bernoulli(0.25) * (images[:, :1] > 0.02)


def _degrade_guide(guide: Tensor, draws: Draws) -> Tensor:
    guide = torch.where(draws.bernoulli(0.06), blur_images(guide, draws.uniform(0.7, 3)), guide)
    deviation = draws.bernoulli(0.15) * draws.log_uniform(0.01, 1.5) * _compute_level(guide)
    noise = torch.randn_like(guide)
    is_grey = (guide[:, :1] - guide[:, 1:2]).abs().amax((1, 2, 3), keepdim=True) < 1e-5
    guide = guide + deviation * torch.where(is_grey, noise[:, :1], noise)
    return torch.where(draws.bernoulli(0.15), -guide, guide)

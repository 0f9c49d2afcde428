"""Generate training examples on the device: crops of scenes, remixed and degraded at random."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparsefold.common.validation import Array
from sparsefold.core.products import multiply_full_precision
from sparsefold.imaging.upsampling.kernels import (
    GUIDE_BANDS,
    KERNEL_NAMES,
    KERNEL_PRIOR,
    KERNELS,
    list_phases,
)
from sparsefold.imaging.upsampling.sampling import SampleAxes, SampleAxis, build_downsampling_map
from sparsefold.imaging.upsampling.scenes import (
    DEPTH_SOURCES,
    MAX_STORED_VALUE,
    SceneSources,
    TrainingScene,
)
from sparsefold.imaging.windows import compute_curvature, smooth_maps, sum_channels

CHANNEL_COUNT = 1 + GUIDE_BANDS  # the target and the guide
# The probability that a scene of each source is remixed into another task.
REMIX_PROBABILITIES = {"nir": 0.4, "nir jpeg": 0.3, "satellite": 0.4, "satellite rescaled": 0.4}
MAX_LOGIT_BIAS = 3.0  # added to the true kernel's logit
MAX_DEFOCUS_SIGMA = 2.5  # pixels, the σ of the blur of a scene that is out of focus


class UpsamplingBatch(NamedTuple):
    truth: Tensor  # (N, 1, H, W)
    small: Tensor  # (N, 1, h, w)
    valid_mask: Tensor
    guide: Tensor  # (N, 4, H, W)
    axes: SampleAxes  # the network's input, which may differ from the true axes
    blur: Tensor  # (N, kernels)
    logit_bias: Tensor  # logits for the true kernel, which the rest of a large image would add
    noise: Tensor  # (N, 1), its standard deviation
    is_depth: Tensor  # (N, 1)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, SampleAxes]:
        return self.small, self.valid_mask, self.guide, self.axes


class ExampleSampler:
    """Holds all scenes on `device`, and draws independent degradations for each example."""

    def __init__(self, sources: SceneSources, device: str) -> None:
        self.sources, self.device = sources, device
        scenes = [scene for group in sources.values() for scene in group]
        sizes = [scene.bands.size // CHANNEL_COUNT for scene in scenes]
        self.starts = dict(zip(map(id, scenes), np.cumsum([0, *sizes]).tolist(), strict=False))
        self.pixels = torch.cat(
            [torch.from_numpy(s.bands).to(device).flatten(0, 1) for s in scenes]
        )

    def draw_batch(
        self,
        rng: np.random.Generator,
        source_weights: Mapping[str, float],
        count: int,
        side: int,
        factor: float,
        augment: bool = True,
    ) -> UpsamplingBatch:
        """Draw `count` crops of `side`² pixels. Without `augment`, they are only downsampled."""
        probabilities = np.divide(list(source_weights.values()), sum(source_weights.values()))
        names = rng.choice(list(source_weights), count, p=probabilities)
        scenes = [self.sources[name][rng.integers(len(self.sources[name]))] for name in names]
        is_depth = np.isin(names, DEPTH_SOURCES)
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
        bands = self._draw_crops(rng, scenes, side)
        if augment:
            mixing_matrices = [
                _draw_mixing_matrix(rng, scene, name)
                for scene, name in zip(scenes, names, strict=True)
            ]
            mixing = self._convert_to_tensor(mixing_matrices)
            bands = multiply_full_precision(mixing, bands.flatten(2)).reshape(bands.shape)
        truth, guide = bands[:, :1], bands[:, 1:]
        defocus = _draw_sparse_uniform(rng, 0.1 * augment * ~is_depth, 1, MAX_DEFOCUS_SIGMA / 0.75)
        if augment:
            softness = np.where(defocus, 1, _draw_sparse_uniform(rng, 0.2 * ~is_depth, -0.4, 1))
            truth = self._blur_and_shift(rng, truth, softness, 0, defocus.clip(min=1))
            guide = self._degrade_guide(rng, generator, guide, factor)
        guide = self._standardize_guide(rng, guide)

        blur = self._draw_blur(rng, count)
        axes, true_axes = self._draw_axes(rng, blur, side, factor, augment)
        mixture = self._convert_to_tensor(blur)
        small = build_downsampling_map(true_axes, mixture)(truth)
        noise, valid_mask = torch.zeros_like(small[:, :, 0, 0]), torch.ones_like(small)
        if augment:
            small, noise = self._add_noise(rng, generator, small, is_depth)
            valid_mask = self._draw_valid_mask(rng, generator, small, is_depth)
            level = (small * valid_mask).sum((2, 3), True) / valid_mask.sum((2, 3), True).clip(
                min=1
            )
            small = torch.where(valid_mask > 0, small, level)
        depth = self._convert_to_tensor(is_depth[:, None])
        # At run time, possible defocus is never attributed to a wide kernel.
        logit_bias = blur * (rng.uniform(0, MAX_LOGIT_BIAS, count) + 10 * (defocus > 0))[:, None]
        return UpsamplingBatch(
            truth,
            small,
            valid_mask,
            guide,
            axes,
            mixture,
            self._convert_to_tensor(logit_bias),
            noise,
            depth,
        )

    def _convert_to_tensor(self, values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.float32)).to(self.device, non_blocking=True)

    def _broadcast_to_maps(self, values: Array) -> Tensor:
        return self._convert_to_tensor(values)[:, None, None, None]

    def _draw_normal(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device)

    def _draw_crops(
        self, rng: np.random.Generator, scenes: list[TrainingScene], side: int
    ) -> Tensor:
        """Return (N, 5, side, side), randomly flipped and transposed. Small scenes are mirrored."""

        def draw_indices(length: int) -> Array:
            start = rng.integers(abs(length - side) + 1) + np.arange(side)
            return np.minimum(start % (2 * length), 2 * length - 1 - start % (2 * length))

        offsets = []
        for scene in scenes:
            height, width = scene.bands.shape[:2]
            rows = draw_indices(height)[:: rng.choice([1, 1, 1, -1])]
            columns = draw_indices(width)[:: rng.choice([1, -1])]
            offsets.append(
                [self.starts[id(scene)] + width * rows, columns][:: rng.choice([1, 1, -1])]
            )
        indices = torch.from_numpy(np.array(offsets)).to(self.device, non_blocking=True)
        crops = self.pixels[indices[:, 0, :, None] + indices[:, 1, None]]
        return crops.permute(0, 3, 1, 2) / MAX_STORED_VALUE

    def _blur_and_shift(
        self,
        rng: np.random.Generator,
        maps: Tensor,
        softness: Array,
        shift: Array | float,
        width: Array | None = None,
    ) -> Tensor:
        """Blur by `softness`, or sharpen if it is negative, and shift by about `shift` pixels.

        Full softness is a Gaussian of 0.75 pixels, times `width`.
        """
        side, blur = maps.shape[2], np.zeros((len(maps), len(KERNELS)))
        blur[:, KERNEL_NAMES.index("bicubic")] = 1 - softness
        blur[:, KERNEL_NAMES.index("gaussian 0.75")] = softness
        one, mixture = self._convert_to_tensor(1), self._convert_to_tensor(blur)
        step = one if width is None else self._broadcast_to_maps(width)
        centers = np.arange(side) + (shift * rng.standard_normal((2, len(maps))))[..., None]
        axes = [
            SampleAxis(axis_centers, step, one * side, side)
            for axis_centers in self._convert_to_tensor(centers)
        ]
        return build_downsampling_map(axes, mixture)(maps)

    def _degrade_guide(
        self, rng: np.random.Generator, generator: torch.Generator, guide: Tensor, factor: float
    ) -> Tensor:
        """Randomly shift, blur, add noise to, swap or zero the guides."""
        ones = np.ones(len(guide))
        shift = _draw_sparse_uniform(rng, 0.15 * ones, 0, 0.4)
        shift += _draw_sparse_uniform(rng, 0.07 * ones, 0, 1 + factor / 8)
        softness = _draw_sparse_uniform(rng, 0.15 * ones, -0.3, 1)
        guide = self._blur_and_shift(rng, guide, softness, shift)
        is_present = (guide.amax((2, 3), True) > guide.amin((2, 3), True)).float()
        noise = (
            self._broadcast_to_maps(_draw_sparse_uniform(rng, 0.2 * ones, 0, 0.25) ** 2)
            * is_present
        )
        guide = guide + noise * self._draw_normal(generator, *guide.shape)
        guide = torch.where(
            self._broadcast_to_maps(rng.random(len(guide))) < 0.03, guide.roll(1, 0), guide
        )
        return guide * self._broadcast_to_maps(rng.random(len(guide)) > 0.06)

    def _standardize_guide(self, rng: np.random.Generator, guide: Tensor) -> Tensor:
        """Standardise with random errors, because at run time the whole image sets the scale."""
        std, mean = torch.std_mean(guide, (2, 3), keepdim=True)
        level = self._broadcast_to_maps(rng.normal(0, 0.3, len(guide))) * (std > 0)
        gain = self._broadcast_to_maps(np.exp(rng.normal(-0.15, 0.25, len(guide))))
        return (guide - mean) / (std + 0.01) * gain + level

    def _draw_blur(self, rng: np.random.Generator, count: int) -> Array:
        """Draw kernel weights for each example. Gaussians are mixed, for intermediate widths."""
        first = rng.choice(len(KERNELS), count, p=KERNEL_PRIOR)
        gaussians = [index for index, name in enumerate(KERNEL_NAMES) if KERNELS[name].sigma]
        second = np.where(np.isin(first, gaussians), rng.choice(gaussians, count), first)
        weight = rng.uniform(0, 0.5, (count, 1))
        return (1 - weight) * np.eye(len(KERNELS))[first] + weight * np.eye(len(KERNELS))[second]

    def _draw_axes(
        self, rng: np.random.Generator, blur: Array, side: int, factor: float, augment: bool
    ) -> tuple[SampleAxes, SampleAxes]:
        """Return the sample axes that the network receives, and the true ones."""
        shifts, probabilities = list_phases(factor)
        phase = np.array([rng.choice(shifts, p=probabilities[kernel]) for kernel in blur.argmax(1)])
        centers = (np.arange(round(side / factor)) + 0.5) * factor - 0.5
        true_centers = np.stack([centers + phase[:, None]] * 2)
        errors = _draw_sparse_uniform(rng, np.full(len(blur), 0.25), -0.15 * factor, 0.15 * factor)
        nominal_centers = true_centers + (augment * (phase != 0) * errors)[:, None]
        is_snapped = (blur[:, KERNEL_NAMES.index("point")] > 0) & (phase != 0)
        true_centers = np.where(is_snapped[:, None], np.rint(true_centers), true_centers)
        step, end = self._convert_to_tensor([factor, side])
        sample_axes = [
            SampleAxis(axis_centers, step, end, side)
            for axis_centers in self._convert_to_tensor([*nominal_centers, *true_centers])
        ]
        return (sample_axes[0], sample_axes[1]), (sample_axes[2], sample_axes[3])

    def _add_noise(
        self, rng: np.random.Generator, generator: torch.Generator, small: Tensor, is_depth: Array
    ) -> tuple[Tensor, Tensor]:
        """Add signal-dependent noise and 8-bit quantisation; also return the noise's RMS."""
        count = len(small)
        level = 0.002 * 30 ** rng.random(count) * (rng.random(count) < 0.22 + 0.08 * is_depth)
        slope = self._broadcast_to_maps(_draw_sparse_uniform(rng, np.full(count, 0.25), -1, 1))
        std = self._broadcast_to_maps(level) * (1 + slope * (2 * small.abs().clip(max=1) - 1))
        noisy = small + std * self._draw_normal(generator, *small.shape)
        is_quantized = self._broadcast_to_maps(rng.random(count)) < 0.2
        noisy = torch.where(is_quantized, (noisy * 255).round() / 255, noisy)
        return noisy, (noisy - small).square().mean((2, 3)).sqrt()

    def _draw_valid_mask(
        self, rng: np.random.Generator, generator: torch.Generator, small: Tensor, is_depth: Array
    ) -> Tensor:
        """Return 1 where a pixel is valid. Holes are pixels or blobs, and may favour edges."""
        count, size = len(small), small.shape[2:]
        blobs = functional.interpolate(
            self._draw_normal(generator, count, 1, 8, 8), size, mode="bilinear"
        )
        edges = smooth_maps(compute_curvature(small).abs())
        edges = (edges / (edges.mean((2, 3), True) + 1e-9)).clip(max=4)
        field = torch.cat([self._draw_normal(generator, *small.shape), 1.5 * blobs, edges / 2], 1)
        mixtures = np.array([[1, 0, 0], [1, 0, 0], [0.2, 1, 0], [0.7, 0.7, 0.7]])
        weights = self._convert_to_tensor(mixtures[rng.integers(len(mixtures), size=count)])
        has_holes = rng.random(count) < 0.1 + 0.12 * is_depth
        threshold = np.where(has_holes, rng.uniform(0.9, 2.3, count), 1e9)
        scores = sum_channels(field * weights[:, :, None, None])
        return (scores < self._broadcast_to_maps(threshold)).float()


def _draw_mixing_matrix(rng: np.random.Generator, scene: TrainingScene, source: str) -> Array:
    """Draw a matrix (5, 5) that maps the bands of `scene` to a target and a guide.

    The task is the original one, one band guided by the others, pansharpening, or a target that is
    nearly linear in the guide.
    """
    bands = np.eye(CHANNEL_COUNT)[: 1 + scene.guide_bands]
    target, guide = bands[0], bands[1:]
    if rng.random() < REMIX_PROBABILITIES.get(source, 0):
        shuffled, task = rng.permutation(bands), rng.random()
        if task < 0.35:
            target, guide = shuffled[0], shuffled[1 : rng.integers(2, len(bands) + 1)]
        elif task < 0.7:
            target, guide = shuffled[0], rng.dirichlet(np.full(len(bands), 0.7))[None] @ bands
        else:
            nonlinear_fraction = 0.003 * 150 ** rng.random()
            weights = (1 - nonlinear_fraction) * rng.dirichlet(np.full(len(guide), 0.5))
            target = weights @ guide + nonlinear_fraction * target
    elif rng.random() < 0.1:
        guide = guide.mean(0, keepdims=True)
    if rng.random() < 0.25:
        guide = rng.permutation(guide) * rng.choice([1, 1, 1, -1], (len(guide), 1))
    if 1 < len(guide) < GUIDE_BANDS and rng.random() < 0.1:
        guide = np.vstack([guide, rng.dirichlet(np.ones(len(guide))) @ guide])
    is_inverted = rng.random() < (0.5 if source in DEPTH_SOURCES else 0.1)  # as in a disparity map
    padding = np.zeros((GUIDE_BANDS - len(guide), CHANNEL_COUNT))
    return np.vstack([-target if is_inverted else target, guide, padding])


def _draw_sparse_uniform(
    rng: np.random.Generator, probability: Array, low: float, high: float
) -> Array:
    """Draw values that are uniform with `probability`, and otherwise 0."""
    return rng.uniform(low, high, len(probability)) * (rng.random(len(probability)) < probability)

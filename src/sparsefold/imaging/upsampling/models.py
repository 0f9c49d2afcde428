"""Run the shipped networks on patches, with ONNX Runtime."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.model_file import ModelFile
from sparsefold.imaging.upsampling.kernels import (
    INVERSE_TEMPERATURE,
    IS_WIDE_KERNEL,
    KERNEL_NAMES,
    NOISE_FLOOR,
    SIDE_MULTIPLE,
    PhaseName,
)
from sparsefold.imaging.upsampling.patch import Patch
from sparsefold.runtime.graph import Graph

DEPTH_LOG_ODDS = -2.2  # of depth maps among the radiance model's training scenes
POINT_LOGIT_BIAS = 2.5  # on held-out depth maps at ×4, a true box kernel leads by 4 or more
MIN_CONTRAST = 1e-5  # relative to its range; a flatter band carries no evidence of its blur


class Degradation(NamedTuple):
    """The estimator's outputs for one band. `kind` names the model, "depth" or "radiance"."""

    kind: str
    blur_logits: Array
    log_noise: Array
    depth_logit: Array
    traits: Array
    contrast: Array

    @property
    def kernel_probabilities(self) -> Array:
        weights = np.exp(self.blur_logits[0] - self.blur_logits.max())
        return weights / weights.sum()

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise, as a fraction of the band's range."""
        return max(math.exp(self.log_noise.item()) - NOISE_FLOOR, 0) * self.contrast.item()


def estimate_degradation(patches: Sequence[Patch]) -> Degradation:
    """Estimate from equal-sized patches of one band. Every third patch selects the model."""

    def run_estimator(kind: str, batch: Sequence[Patch]) -> Degradation:
        return Degradation(kind, *_load_graph(kind, "estimate", 1)(**_build_inputs(batch)))

    preliminary = run_estimator("radiance", patches[::3])
    if preliminary.depth_logit.item() > DEPTH_LOG_ODDS:
        return run_estimator("depth", patches)
    return preliminary if len(patches) == 1 else run_estimator("radiance", patches)


def pool_blur_estimates(bands: dict[int, Degradation], phase: PhaseName) -> dict[int, Degradation]:
    """Give all bands the mean of their kernel logits, because they share one kernel.

    Deconvolving a blur that belongs to the scene is far worse than leaving one that does not. So
    the probability of the wide kernels moves to the narrow kernel that suits `phase`, unless that
    is the phase of x[::4]. Depth maps, whose edges may be soft, are biased towards point sampling.
    """
    textured = [b for b in bands.values() if b.contrast.item() > MIN_CONTRAST] or bands.values()
    logits = np.mean([band.blur_logits for band in textured], 0)
    if all(band.kind == "depth" for band in textured):
        logits[:, KERNEL_NAMES.index("point")] += POINT_LOGIT_BIAS
    logits = INVERSE_TEMPERATURE * logits
    if phase != "first pixel":
        narrow = KERNEL_NAMES.index("box" if phase == "center" else "point")
        merged = [narrow, *np.flatnonzero(IS_WIDE_KERNEL)]
        logits[:, narrow] = np.logaddexp.reduce(logits[:, merged], 1)
        logits[:, IS_WIDE_KERNEL] = logits.min()
    return {index: band._replace(blur_logits=logits) for index, band in bands.items()}


def restore_primary_band(patch: Patch, degradation: Degradation, thread_count: int) -> Array:
    """Return the one band of `patch` at the size of its guide, (H, W)."""
    graph = _load_graph(degradation.kind, "restore", thread_count)
    (image,) = graph(**_build_inputs([patch], pad_guide=True), **degradation._asdict())
    return image[0, 0, : patch.guide.shape[0], : patch.guide.shape[1]]


def restore_secondary_bands(
    patch: Patch, primaries: Collection[Degradation], contrast: Array, thread_count: int
) -> Array:
    """Return (H, W, bands) by `regression.regress_secondary_bands`, whose guide `patch` holds.

    `contrast` has one value for each band. The bands are assumed to have the kernel of the
    `primaries`, and the lowest of their noise-to-contrast ratios.
    """
    blur = next(iter(primaries)).kernel_probabilities[None]
    noise = min(band.noise_std / band.contrast.item() for band in primaries) * contrast[None]
    graph = _load_graph("radiance", "follow", thread_count)
    (image,) = graph(**_build_inputs([patch]), blur=blur, noise=noise.astype(np.float32))
    return np.moveaxis(image[:, 0], 0, 2)


def _build_inputs(patches: Sequence[Patch], pad_guide: bool = False) -> dict[str, Array]:
    def stack_field(name: str) -> Array:
        return np.stack([getattr(patch, name) for patch in patches]).astype(np.float32, copy=False)

    fields = {"small": "small", "known": "valid_mask", "guide": "guide"}  # by graph input
    inputs = {name: np.moveaxis(stack_field(field), 3, 1) for name, field in fields.items()}
    size = patches[0].guide.shape[:2]
    if pad_guide:
        padding = [(0, 0), (0, 0), *((0, -length % SIDE_MULTIPLE) for length in size)]
        inputs["guide"] = np.pad(inputs["guide"], padding, mode="edge")
    inputs |= {name: stack_field(name) for name in ("rows", "columns")}
    inputs["grid"] = np.column_stack([patches[0].factors, size])
    return {name: np.ascontiguousarray(value, np.float32) for name, value in inputs.items()}


@cache
def _load_graph(kind: str, name: str, thread_count: int) -> Graph:
    return Graph(_read_model_file(kind), name, thread_count)


@cache
def _read_model_file(kind: str) -> ModelFile:
    return ModelFile.read(Path(__file__).with_name(f"{kind}.sfold"))

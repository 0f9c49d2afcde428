"""The tasks of an image model. Each defines how its input is measured, with its parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sparsefold.common.image_validation import (
    convert_to_mask,
    require_same_size,
    split_missing_pixels,
)
from sparsefold.common.validation import Array, convert_to_array, require
from sparsefold.files.measurements import Measurements
from sparsefold.imaging import pixels
from sparsefold.imaging.block_model.crops import draw_mask

MAX_BLOCK = 64  # pixels per side; the block covariance has block⁴ entries


@dataclass(frozen=True)
class ImageTask:
    """Each square of `block`² pixels yields `measurements` values: by default, its mean."""

    name: ClassVar[str]
    baseline: ClassVar[str]  # the name of the method that results are compared with
    options: ClassVar[tuple[str, ...]] = ()  # the options of `train` that apply
    measures_pixels: ClassVar[bool] = True  # the measurements are themselves an image

    block: int = 1
    measurements: int = 1
    sensing: str = "fixed"  # or "learned", or learned and "binary"
    noise: float = 0.0  # standard deviation, as a fraction of the image's range
    missing: float | None = None  # the fraction of pixels that inpainting is trained to fill

    def __post_init__(self) -> None:
        min_block = min(type(self).block, 2)
        require(
            min_block <= self.block <= MAX_BLOCK,
            f"block or factor must be from 2 to {MAX_BLOCK}, got {self.block}",
        )
        require_noise(self.noise)

    def apply_options(self, options: dict[str, Any]) -> ImageTask:
        """Return a copy with the `options` that were passed to `train`."""
        return replace(self, **options)

    def get_default_noise(self) -> float:
        """Return the noise level that `measure` adds by default."""
        return 0.0

    def compute_noise_gains(self, matrix: Array) -> Array | float:
        return 1.0

    def format_measurements(
        self, y: Array, image: Array, missing_mask: Array | None, mask: Any, fingerprint: str
    ) -> Any:
        """Convert y (block rows, block columns, m) of `image` to the result of `measure`."""
        observed_mask = self.resolve_observed_mask(mask, image.shape)
        if missing_mask is not None:
            y[pixels.split_padded_blocks(missing_mask, self.block).any(2)] = np.nan
        return y[..., 0] if observed_mask is None else np.where(observed_mask, y[..., 0], 0)

    def parse_measurements(self, measurements: Any, fingerprint: str) -> tuple[Array, Array | None]:
        """Invert `format_measurements`, and also return the mask of unknown pixels, if any."""
        image, missing_mask = split_missing_pixels(measurements, "the degraded image")
        require(
            missing_mask is None or not missing_mask.all(),
            "the degraded image has no known pixel; pass y with at least one finite value",
        )
        return image[..., None], missing_mask

    def resolve_observed_mask(
        self, mask: Any, shape: tuple[int, ...], missing_mask: Array | None = None
    ) -> Array | None:
        """Return the mask of measured pixels, or None if the task takes no mask."""
        require(
            mask is None,
            f"mask is for inpainting, but this model's task is {self.name!r}; omit mask",
        )
        return None

    def draw_mask(
        self, rng: np.random.Generator, shape: tuple[int, int], missing: float | None = None
    ) -> Array | None:
        """Draw a mask for training or scoring. `missing` applies if the task sets no fraction."""
        return None


@dataclass(frozen=True)
class CompressionTask(ImageTask):
    name = "compress"
    baseline = "linear decoder"
    options = ("ratio", "block", "binary", "matrix")
    measures_pixels = False

    block: int = 16
    measurements: int = 64
    sensing: str = "learned"

    def apply_options(self, options: dict[str, Any]) -> ImageTask:
        if not options:
            return self
        if "matrix" in options:
            others = ", ".join(name for name in options if name != "matrix")
            require(not others, f"matrix determines ratio, block and binary; omit {others}")
            row_count, area = options["matrix"].shape
            return replace(self, block=math.isqrt(area), measurements=row_count, sensing="fixed")
        block = options.get("block", self.block)
        ratio = options.get("ratio", self.measurements / self.block**2)
        require(
            0.5 / max(block, 1) ** 2 < ratio <= 1,
            f"ratio must be from 1/{block}² to 1, got {ratio}",
        )
        sensing = "binary" if "binary" in options or self.sensing == "binary" else "learned"
        return replace(self, block=block, measurements=round(ratio * block**2), sensing=sensing)

    def compute_noise_gains(self, matrix: Array) -> Array:
        return np.linalg.norm(matrix, axis=1)

    def format_measurements(
        self, y: Array, image: Array, missing_mask: Array | None, mask: Any, fingerprint: str
    ) -> Any:
        self.resolve_observed_mask(mask, image.shape)
        require(
            missing_mask is None,
            "the image has pixels that are NaN or nodata; fill them before compression",
        )
        return Measurements.from_array(y, image.shape, image.dtype.name, fingerprint)

    def parse_measurements(self, measurements: Any, fingerprint: str) -> tuple[Array, None]:
        require(
            getattr(measurements, "fingerprint", None) in (None, fingerprint),
            "y was measured with another model's matrix; recover it with that model",
        )
        y, m = convert_to_array(measurements, "y"), self.measurements
        require(
            y.ndim == 3 and y.shape[2] == m and y.size and y.dtype.kind != "c",
            f"y has shape {y.shape}; this model needs real (block rows, block columns, {m})",
        )
        return y, None


@dataclass(frozen=True)
class UpsamplingTask(ImageTask):
    name = "upsample"
    baseline = "bicubic"
    options = ("factor",)

    block: int = 4

    def apply_options(self, options: dict[str, Any]) -> ImageTask:
        return replace(self, block=options.get("factor", self.block))


@dataclass(frozen=True)
class DenoisingTask(ImageTask):
    name = "denoise"
    baseline = "noisy input"

    noise: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.noise, f"noise must be > 0 for task 'denoise', got {self.noise}")

    def get_default_noise(self) -> float:
        return self.noise


@dataclass(frozen=True)
class InpaintingTask(ImageTask):
    name = "inpaint"
    baseline = "smooth fill"
    options = ("missing",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.missing is None or 0 < self.missing < 1,
            f"missing must be in (0, 1), got {self.missing}",
        )

    def resolve_observed_mask(
        self, mask: Any, shape: tuple[int, ...], missing_mask: Array | None = None
    ) -> Array:
        require(
            mask is not None or missing_mask is not None,
            "mask is None, but inpainting needs a mask that is true where a pixel is known",
        )
        observed_mask = np.ones(shape, bool) if mask is None else convert_to_mask(mask)
        require_same_size(observed_mask, "the mask", shape, "the image")
        if missing_mask is not None:
            observed_mask &= ~missing_mask
        require(observed_mask.any(), "mask marks no pixel as known; set it to true at known pixels")
        return observed_mask

    def draw_mask(
        self, rng: np.random.Generator, shape: tuple[int, int], missing: float | None = None
    ) -> Array:
        return draw_mask(rng, shape, self.missing or missing)


TASKS = {
    task.name: task for task in (CompressionTask, UpsamplingTask, DenoisingTask, InpaintingTask)
}


def require_noise(noise: float) -> None:
    require(
        0 <= noise <= 1,
        f"noise must be from 0 to 1, got {noise};"
        " it is a fraction of the image's range, such as 25/255 = 0.1",
    )

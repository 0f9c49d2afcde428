"""A trained image model. It runs without PyTorch."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.common.image_validation import require_same_size, split_missing_pixels
from sparsefold.common.missing_pixels import fill_missing_pixels, replace_outliers
from sparsefold.common.parallel import run_in_threads
from sparsefold.common.threads import get_thread_count, limit_blas_threads
from sparsefold.common.tiling import Tile, generate_tiles
from sparsefold.common.validation import (
    MAX_PIXELS,
    Array,
    convert_to_input_type,
    get_result_dtype,
    require,
    require_finite,
    require_size,
)
from sparsefold.files.model_file import ModelFile, compute_fingerprint
from sparsefold.imaging import pixels
from sparsefold.imaging.block_model.settings import ImageModelSettings, create_task
from sparsefold.imaging.block_model.tasks import require_noise
from sparsefold.runtime.model import Model

if TYPE_CHECKING:
    from sparsefold.imaging.block_model.networks import ImageNetwork


class ImageModel(Model):
    """Recovers one image band from its measurements and an optional guide image.

    Create one with `sparsefold.load` or `sparsefold.imaging.train`.

    Parameters
    ----------
    file : ModelFile
        The settings, weights and graphs of the model.

    Attributes
    ----------
    settings : ImageModelSettings
        The task, block size, noise level, architecture, description and validation PSNR.
    """

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self.settings: ImageModelSettings = file.parse_settings(ImageModelSettings)
        self.task = create_task(self.settings)

    def __repr__(self) -> str:
        return f"<ImageModel {self.settings.method} for {self.settings.task}>"

    def _build_network(self) -> ImageNetwork:
        from sparsefold.imaging.block_model.networks import build_network

        return build_network(self.settings)

    @property
    def matrix(self) -> Array:
        """The sensing matrix Φ, (m, block²), which multiplies each row-major flattened block."""
        area = self.settings.block**2
        return self.file.weights.get("operator.matrix", np.full((1, area), 1 / area)).copy()

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.matrix)

    @limit_blas_threads()
    def measure(
        self, image: Any, mask: Any = None, *, noise: float | None = None, seed: int = 0
    ) -> Any:
        """Simulate the instrument: y = Φ·block + noise, for each block of `image`.

        Parameters
        ----------
        image : array_like or Tensor, shape (h, w)
            The true image. Its bottom and right borders are mirrored to fill whole blocks.
        mask : array_like, shape (h, w), optional
            For inpainting only, and then required: true where a pixel is known.
        noise : float, optional
            Standard deviation of the noise, as a fraction of the image's range. The default is
            the trained level for denoising, and 0 otherwise.
        seed : int, default 0
            Seeds the noise.

        Returns
        -------
        numpy.ndarray or Tensor
            Shape (block rows, block columns, m) for compression, otherwise the degraded image.

        Raises
        ------
        InputError
            If `image` is not one band, has NaN under compression, `mask` does not suit the task,
            or `noise` is outside [0, 1].
        """
        target, missing_mask = split_missing_pixels(image, "the image")
        target = fill_missing_pixels(target, missing_mask)
        noise = self.task.get_default_noise() if noise is None else noise
        require_noise(noise)
        y = pixels.split_padded_blocks(target, self.task.block) @ self.matrix.T.astype(float)
        if noise:
            value_range = pixels.compute_value_range(target)[1]
            noise_std = noise * value_range * self.task.compute_noise_gains(self.matrix)
            y += noise_std * np.random.default_rng(seed).standard_normal(y.shape)
        y = y.astype(get_result_dtype(target), copy=False)
        y = self.task.format_measurements(y, target, missing_mask, mask, self.fingerprint)
        return convert_to_input_type(y, image)

    def recover(
        self,
        y: Any,
        guide: Any = None,
        *,
        shape: tuple[int, int] | None = None,
        mask: Any = None,
        fill: bool = False,
        device: str | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Recover an image from its measurements.

        Parameters
        ----------
        y : array_like or Tensor
            Shape (block rows, block columns, m) for compression, otherwise the degraded image, in
            which masked and non-finite pixels are unknown.
        guide : array_like, shape (h, w) or (h, w, 3), optional
            An aligned image of another band, in any units.
        shape : tuple of int, optional
            (h, w), if there is no guide and the image does not consist of whole blocks.
        mask : array_like, shape (h, w), optional
            For inpainting only: true where a pixel is known.
        fill : bool, default False
            Estimate unknown pixels instead of returning NaN there. Inpainting always does.
        device : str, optional
            Run in PyTorch on this device. By default, ONNX Runtime runs on the CPU, unless `y` is
            a tensor on a GPU.
        progress : bool, optional
            Show a progress bar. By default, only if standard error is a terminal.

        Returns
        -------
        numpy.ndarray or Tensor, shape (h, w)
            The image, in floating point and in the units of `y`.

        Raises
        ------
        InputError
            If the sizes of `y`, `guide`, `shape` and `mask` conflict, `y` was measured with
            another model's matrix, or block measurements are not finite.
        """
        device = device or self._get_input_device(y)
        return self._run_network("forward", y, guide, shape, mask, fill, device, progress)

    def baseline(self, y: Any, *, shape: tuple[int, int] | None = None, mask: Any = None) -> Any:
        """Compute the linear estimate from which the network starts.

        It is the linear decoder for compression, bicubic interpolation for upsampling, the input
        for denoising, and a smooth fill for inpainting.

        Parameters
        ----------
        y : array_like or Tensor
            Measurements or a degraded image, as for `recover`.
        shape : tuple of int, optional
            (h, w), if the image does not consist of whole blocks.
        mask : array_like, shape (h, w), optional
            For inpainting only: true where a pixel is known.

        Returns
        -------
        numpy.ndarray or Tensor, shape (h, w)

        Raises
        ------
        InputError
            As for `recover`.
        """
        return self._run_network("baseline", y, None, shape, mask, False, None, False)

    def _run_network(
        self,
        method: str,
        measurements: Any,
        guide: Any,
        shape: tuple[int, int] | None,
        mask: Any,
        fill: bool,
        device: str | None,
        progress: bool | None,
    ) -> Any:
        y, missing_mask = self.task.parse_measurements(measurements, self.fingerprint)
        dtype = get_result_dtype(y)
        if guide is not None:
            guide = fill_missing_pixels(*split_missing_pixels(guide, "the guide", allow_color=True))
            guide = replace_outliers(guide)[0]
        shape = shape or getattr(measurements, "image_shape", None)
        height, width = self._resolve_image_shape(y, guide, shape)
        observed_mask = self.task.resolve_observed_mask(mask, (height, width), missing_mask)
        if observed_mask is not None:
            y = np.where(observed_mask[..., None], y, y[observed_mask][0])
        elif missing_mask is not None:
            y = fill_missing_pixels(y, missing_mask)
            if guide is not None:
                guide = fill_missing_pixels(guide, missing_mask, self.settings.block)
        require_finite(y, "y")
        y, nodata_mask = replace_outliers(y, isolated=False)
        if nodata_mask is not None:  # untagged nodata values are unknown pixels too
            missing_mask = nodata_mask if missing_mask is None else missing_mask | nodata_mask
            observed_mask = None if observed_mask is None else observed_mask & ~nodata_mask
        offset, constant_response, value_range = self._compute_normalization(y)
        guide_range = (0.0, 1.0) if guide is None else pixels.compute_value_range(guide)
        block = self.settings.block
        tiles = generate_tiles(height, width, math.lcm(block, 16))
        engine = self._get_engine(method, device, get_thread_count() if len(tiles) == 1 else 1)
        image = np.empty((height, width), dtype)

        def recover_tile(tile: Tile) -> None:
            tile_y = y[tile.compute_block_window(block)]
            tile_y = pixels.normalize_image(tile_y, offset * constant_response, value_range)
            size = tile_y.shape[0] * block, tile_y.shape[1] * block
            tile_guide = np.zeros(size, np.float32)
            if guide is not None:
                tile_guide = pixels.normalize_image(guide[tile.outer], *guide_range)
                tile_guide = pixels.pad_to_size(tile_guide, *size)
            inputs = {
                "y": tile_y[None, ..., 0] if self.task.measures_pixels else tile_y,
                "guide": pixels.convert_to_guide_channels(tile_guide),
                "mask": (np.ones(size) if observed_mask is None else observed_mask[tile.outer])[
                    None
                ],
            }
            if observed_mask is not None:
                inputs["y"] = inputs["y"] * inputs["mask"]
            (result,) = engine(**{k: np.ascontiguousarray(v[None], "f") for k, v in inputs.items()})
            normalized = result[0, 0][tile.inner_in_outer].astype(float)
            image[tile.inner] = normalized * value_range + offset

        run_in_threads(recover_tile, tiles, "Recovering", progress)
        if missing_mask is not None and observed_mask is None and not fill:
            image[missing_mask.repeat(block, 0).repeat(block, 1)[:height, :width]] = np.nan
        return convert_to_input_type(image, measurements)

    def _compute_normalization(self, y: Array) -> tuple[float, Array, float]:
        """Return an offset near the image's level, Φ·1, and the range around that offset.

        The networks work in any units, but float32 is most precise near 0.
        """
        matrix = self.matrix.astype(float)
        constant_response = matrix.sum(1)
        energy = constant_response @ constant_response + 1e-9 * np.square(matrix).sum()
        offset = float(y[0, 0] @ constant_response / energy)
        extremes = np.stack([y.min((0, 1)), y.max((0, 1))]) - offset * constant_response
        value_range = np.abs(extremes).max() / np.abs(matrix).sum(1).max() or 1e-300
        return offset, constant_response, value_range

    def _resolve_image_shape(self, y: Array, guide: Array | None, shape: Any) -> tuple[int, int]:
        block = self.settings.block
        padded_shape = y.shape[0] * block, y.shape[1] * block
        if guide is not None and shape is not None:
            require_same_size(guide, "the guide", shape, "the measured image")
        size = tuple(
            guide.shape[:2] if guide is not None else padded_shape if shape is None else shape
        )
        require(
            len(size) == 2
            and all(0 <= w - s < block for w, s in zip(padded_shape, size, strict=True)),
            f"{'shape' if guide is None else 'the guide'} is {'×'.join(map(str, size))} but"
            f" y of shape {y.shape[:2]} covers {padded_shape[0]}×{padded_shape[1]} pixels;"
            " pass the size of the measured image",
        )
        require_size(padded_shape[0] * padded_shape[1], MAX_PIXELS, "the recovered image", "pixels")
        return int(size[0]), int(size[1])

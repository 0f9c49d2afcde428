"""A volume of noisy, blurred or incomplete images."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array, get_result_dtype
from sparsefold.imaging.acquisitions.base import Acquisition
from sparsefold.imaging.orientation import Orientation
from sparsefold.imaging.reconstruction.restore import compute_restoration
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.solvers.estimates import Status


class DegradedImages(Acquisition):
    """`images` is (frames, slices, height, width, bands). `nodata` marks missing values."""

    def __init__(self, images: Array, nodata: float | None) -> None:
        if 1 in images.shape[2:4]:  # a single sagittal or coronal slice
            axes = (1, 2, 0) if images.shape[2] == 1 else (2, 1, 0)
            self.volume_orientation = Orientation(axes)
            images = self.volume_orientation.apply(images)
        super().__init__(images.shape, get_result_dtype(images))
        self.images, self.nodata = images, nodata

    def compute_preview(self, slice_index: int) -> Array:
        return self._read_image((0, slice_index))

    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        image = self._read_image(index)
        if not np.isfinite(image).any():  # a slice outside a mask stays as it is
            return ImageResult(self.images[index], image.real, 1.0, False, Status.NODATA)
        return compute_restoration(image, guide, **options)

    def _read_image(self, index: tuple[int, ...]) -> Array:
        image = self.images[index].astype(self.dtype)
        if self.nodata is not None:
            image[self.images[index] == self.nodata] = np.nan
        return image

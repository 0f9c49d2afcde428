"""An image together with the metadata of its file."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from sparsefold.common.validation import Array
from sparsefold.files.georeferencing import Placement

NEAR_FLOAT32_MAX = 1e38  # programs round the float32 limit differently when they write it as text


@dataclass(frozen=True)
class BandMetadata:
    """The physical value of a pixel is `scale` × stored value + `offset`, in `unit`."""

    name: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    unit: str | None = None
    tags: dict[str, str] = field(default_factory=dict)  # other GDAL items, such as "wavelength"


@dataclass(frozen=True)
class Raster:
    """`pixels` has shape (height, width) or (height, width, bands), and the stored values."""

    pixels: Array
    alpha: Array | None = None  # 0 where missing; (height, width), or one mask for each band
    nodata: float | None = None
    placement: Placement = field(default_factory=Placement)
    bands: tuple[BandMetadata, ...] = ()  # one for each band, or none
    tags: dict[str, str] = field(default_factory=dict)  # GDAL's dataset metadata

    def find_missing_pixels(self) -> Array:
        """Return (height, width) flags of the pixels in which any band is missing."""
        return self.find_missing_values(is_photograph=True).max(2)

    def find_missing_values(self, is_photograph: bool) -> Array:
        """Return (height, width, bands) flags of transparent, non-finite and nodata values.

        In a photograph, one channel of a saturated color may be 0 or 255. Such a nodata value then
        counts only where all channels have it.
        """
        pixels = np.atleast_3d(self.pixels)
        is_float = pixels.dtype.kind == "f"
        is_missing = ~np.isfinite(pixels) if is_float else np.zeros(pixels.shape, bool)
        if self.alpha is not None:
            is_missing |= np.atleast_3d(self.alpha) == 0
        if self.nodata is not None:
            with np.errstate(over="ignore"):
                is_nodata = pixels == self.nodata
            if is_float and NEAR_FLOAT32_MAX < abs(self.nodata) < np.inf:
                is_nodata = pixels * np.sign(self.nodata).astype(pixels.dtype) > NEAR_FLOAT32_MAX
            may_be_saturation = is_photograph and self.nodata in (0, 255)
            is_missing |= is_nodata.all(2, keepdims=True) if may_be_saturation else is_nodata
        return is_missing

    def apply_mask(self) -> Array:
        """Return the pixels, as a masked array if any value is missing."""
        is_missing = self.find_missing_values(self.pixels.dtype == np.uint8)
        if not is_missing.any():
            return self.pixels
        return np.ma.array(self.pixels, mask=is_missing.reshape(self.pixels.shape))

    def list_bands(self) -> tuple[BandMetadata, ...]:
        """Return the metadata of each band, with defaults if the file has none."""
        return self.bands or (BandMetadata(),) * np.atleast_3d(self.pixels).shape[2]

    def select_rows(self, rows: slice) -> Raster:
        alpha = None if self.alpha is None else self.alpha[rows]
        return replace(self, pixels=self.pixels[rows], alpha=alpha)

    def select_bands(self, indices: list[int]) -> Raster:
        alpha, bands = self.alpha, self.list_bands()
        return replace(
            self,
            pixels=np.atleast_3d(self.pixels)[..., indices],
            alpha=alpha if alpha is None or alpha.ndim == 2 else alpha[..., indices],
            bands=tuple(bands[index] for index in indices),
        )


class RasterRows:
    """An image that is read by ranges of rows. It slices like a masked (height, width, bands).

    `first_row` provides the metadata and the data type.
    """

    def __init__(self, height: int, read: Callable[[slice], Raster]) -> None:
        self.read, self.first_row = read, read(slice(0, 1))
        self.shape = height, *np.atleast_3d(self.first_row.pixels).shape[1:]

    @staticmethod
    def from_raster(raster: Raster) -> RasterRows:
        return RasterRows(len(raster.pixels), raster.select_rows)

    def map(self, transform: Callable[[Raster], Raster]) -> RasterRows:
        return RasterRows(self.shape[0], lambda rows: transform(self.read(rows)))

    def __getitem__(self, window: tuple[slice, slice]) -> Array:
        return np.ma.atleast_3d(self.read(window[0]).apply_mask())[:, window[1]]

"""Read the pixels, masks and metadata of a GDAL dataset, a range of rows at a time."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from sparsefold.common.validation import MAX_FILE_BYTES, MAX_STREAMED_PIXELS, Array, require_size
from sparsefold.files.atomic import report_read_errors
from sparsefold.files.gdal import configure_gdal
from sparsefold.files.georeferencing import Placement, read_geotags, reorient_image
from sparsefold.files.raster import BandMetadata, Raster

CHUNK_BYTES = 2**22  # decoded at once when streaming, unless one row of blocks is larger
MAX_ALPHA_SAMPLE_CHUNKS = 8  # decoded to decide whether the last band is alpha
# Tags that describe the stored values or the pixel size, and so are wrong for a derived image.
STALE_TAG_PREFIXES = (
    "STATISTICS_",
    "TIFFTAG_M",
    "TIFFTAG_RES",
    "TIFFTAG_XRES",
    "TIFFTAG_YRES",
    "EXIF_",
    "NODATA_VALUES",
    "Band_",
)


class DatasetReader:
    """Decodes `dataset`, opened from `file`, to `Raster`s. One thread at a time may use it."""

    def __init__(self, dataset: Any, file: Path, orientation: int, block_orientation: int) -> None:
        self._dataset, self._file, self._block_orientation = dataset, file, block_orientation
        self.height, self.width = dataset.shape
        self._dtype = np.result_type(*dataset.dtypes)
        self._row_bytes = self.width * dataset.count * self._dtype.itemsize
        self.pixel_bytes = self.height * self._row_bytes
        require_size(self.height * self.width, MAX_STREAMED_PIXELS, str(file), "pixels")
        block_height = dataset.block_shapes[0][0]
        self._chunk_height = block_height * max(CHUNK_BYTES // (block_height * self._row_bytes), 1)
        self._chunks: dict[int, Raster] = {}
        with configure_gdal():
            if dataset.driver == "ENVI":
                self._require_complete_envi()
            bit_count = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * self._dtype.itemsize)
            self._max_value = 2 ** int(bit_count) - 1
            is_min_white = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE")
            self._is_inverted = is_min_white and self._dtype.kind == "u"
            self._palette = None if is_min_white else self._read_palette()
            self._is_cmyk = dataset.colorinterp[3:4] == (ColorInterp.black,)  # GDAL converts 8 bits
            self._has_alpha = self._detect_alpha()
            band_count = dataset.count - self._has_alpha
            has_one_nodata = len(set(map(str, dataset.nodatavals[:band_count]))) == 1
            self._mask_bands = self._find_mask_bands(band_count, has_one_nodata)
            is_converted = self._palette is not None or self._is_cmyk
            self._template = Raster(
                np.empty((0, 0)),
                nodata=dataset.nodata if has_one_nodata else None,
                placement=Placement(orientation, read_geotags(dataset)),
                bands=() if is_converted else _read_bands(dataset)[:band_count],
                tags=_remove_stale_tags(dataset.tags()),
            )

    def read_rows(self, rows: slice) -> Raster:
        """Decode `rows` through a cache, because the next range usually overlaps this one."""
        top, bottom, _ = rows.indices(self.height)
        step = self._chunk_height
        starts = range(top // step * step, bottom, step)
        self._chunks = {start: self._chunks[start] for start in starts if start in self._chunks}
        parts = []
        for start in starts:
            if start not in self._chunks:
                self._chunks[start] = self.decode_rows(start, min(start + step, self.height))
            parts.append(
                self._chunks[start].select_rows(slice(max(top - start, 0), bottom - start))
            )
        masks = [part.alpha for part in parts if part.alpha is not None]
        pixels = np.concatenate([part.pixels for part in parts])
        return replace(parts[0], pixels=pixels, alpha=np.concatenate(masks) if masks else None)

    def decode_rows(self, top: int, bottom: int) -> Raster:
        """Decode rows `top` to `bottom` as (rows, width, bands), with any palette expanded."""
        window = Window(0, top, self.width, bottom - top)
        byte_count = (bottom - top) * self._row_bytes
        require_size(byte_count, MAX_FILE_BYTES, str(self._file), "bytes of pixels")
        with report_read_errors(self._file, "image"), configure_gdal(byte_count):
            pixels, alpha, nodata = self._read_stored(window), None, self._template.nodata
            if self._has_alpha:
                pixels, alpha = pixels[..., :-1], pixels[..., -1]
            if self._mask_bands:
                alpha = np.moveaxis(self._dataset.read_masks(self._mask_bands, window=window), 0, 2)
                alpha = alpha[..., 0] if len(self._mask_bands) == 1 else alpha
        if self._palette is not None:
            colors = self._palette.take(pixels[..., 0], 0, mode="clip")
            if alpha is None and not self._palette[:, -1].all():
                alpha = colors[..., -1]
            pixels, nodata = colors[..., :-1], None
        elif self._is_cmyk:
            lightness = 1 - pixels[..., :4] / np.float32(self._max_value)
            pixels = np.rint(lightness[..., :3] * lightness[..., 3:] * 255).astype(np.uint8)
        elif self._is_inverted:
            pixels = (self._max_value - pixels) * (255 if self._max_value == 1 else 1)
            nodata = None if nodata is None else self._max_value - nodata
        return replace(self._template, pixels=pixels, alpha=alpha, nodata=nodata)

    def _read_stored(self, window: Any) -> Array:
        pixels = np.empty((window.height, window.width, self._dataset.count), self._dtype)
        if len(set(self._dataset.dtypes)) == 1:
            self._dataset.read(window=window, out=np.moveaxis(pixels, 2, 0))
        else:  # a VRT may mix data types
            for band in self._dataset.indexes:
                pixels[..., band - 1] = self._dataset.read(band, window=window)
        if self._block_orientation != 1:
            block_height, block_width = self._dataset.block_shapes[0]
            for top, left in product(
                range(0, len(pixels), block_height), range(0, self.width, block_width)
            ):
                block = pixels[top : top + block_height, left : left + block_width]
                block[:] = reorient_image(block, 1, self._block_orientation)
        return pixels

    def _read_palette(self) -> Array | None:
        """Return the color table as rows of (gray, alpha) or (red, green, blue, alpha)."""
        if self._dataset.colorinterp[0] != ColorInterp.palette:
            return None
        palette = np.array(list(self._dataset.colormap(1).values()), np.uint8)
        if self._dataset.nodata is not None:
            palette[np.arange(len(palette)) == self._dataset.nodata, -1] = 0
        return palette[:, 2:] if (palette[:, :3] == palette[:, :1]).all() else palette

    def _detect_alpha(self) -> bool:
        """Many programs tag any fourth band as alpha; true alpha is mostly 0 or opaque."""
        dataset = self._dataset
        if dataset.count < 2 or dataset.colorinterp[-1] != ColorInterp.alpha:
            return False
        chunk_count = math.ceil(self.height / self._chunk_height)
        step = self._chunk_height * math.ceil(chunk_count / MAX_ALPHA_SAMPLE_CHUNKS)
        heights = {
            top: min(self._chunk_height, self.height - top) for top in range(0, self.height, step)
        }
        windows = [Window(0, top, self.width, height) for top, height in heights.items()]
        band = np.concatenate([dataset.read(dataset.count, window=window) for window in windows])
        # GDAL's alpha ends at 255 also beside 16-bit bands.
        opaque_value = 255 if band.max() == 255 else self._max_value
        is_opaque = band == (1 if band.dtype.kind == "f" and band.max() <= 1 else opaque_value)
        is_binary = np.count_nonzero(band[~is_opaque]) < 0.5 * is_opaque.sum()
        return bool(is_binary or (dataset.driver == "PNG" and band.any()))

    def _find_mask_bands(self, band_count: int, has_one_nodata: bool) -> list[int]:
        """Return the bands whose GDAL mask differs from the alpha band or nodata."""
        flags = [set(band_flags) for band_flags in self._dataset.mask_flag_enums[:band_count]]
        redundant = [{MaskFlags.all_valid}, {MaskFlags.per_dataset, MaskFlags.alpha}]
        if has_one_nodata:
            redundant.append({MaskFlags.nodata})
        if all(band_flags in redundant for band_flags in flags):
            return []
        return [1] if MaskFlags.per_dataset in flags[0] else list(range(1, band_count + 1))

    def _require_complete_envi(self) -> None:
        """GDAL reads the missing end of an ENVI file as zeros."""
        header, size = self._dataset.tags(ns="ENVI"), self._file.stat().st_size
        expected_size = int(header.get("header_offset", 0)) + self.pixel_bytes
        if size < expected_size and header.get("file_compression", "0") == "0":
            raise ValueError(
                f"it is cut short, at {size:,} of the header's {expected_size:,} bytes"
            )


def _read_bands(dataset: Any) -> tuple[BandMetadata, ...]:
    """Return each band's metadata. ENVI's per-band lists and GDAL's wavelength become tags."""
    header = {key.lower(): value for key, value in dataset.tags(ns="ENVI").items()}
    names, good_flags = (
        [item.strip() for item in header.get(key, "").strip("{} ").split(",") if item.strip()]
        for key in ("band_names", "bbl")
    )
    if good_flags and len(good_flags) != dataset.count:
        raise ValueError(f"its bad-band list has {len(good_flags)} of {dataset.count} entries")
    names = names if len(names) == dataset.count else dataset.descriptions
    bands = []
    for index, values in enumerate(
        zip(names, dataset.scales, dataset.offsets, dataset.units, strict=True)
    ):
        tags = _remove_stale_tags(dataset.tags(index + 1))
        micrometers = dataset.tags(index + 1, "IMAGERY").get("CENTRAL_WAVELENGTH_UM")
        if micrometers and "wavelength" not in map(str.lower, tags):
            tags |= {"wavelength": micrometers, "wavelength_units": "Micrometers"}
        if good_flags:
            tags["bbl"] = good_flags[index]
        if "reflectance_scale_factor" in header:
            tags["reflectance_scale_factor"] = header["reflectance_scale_factor"]
        bands.append(BandMetadata(*values, tags))
    return tuple(bands)


def _remove_stale_tags(tags: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.startswith(STALE_TAG_PREFIXES)}

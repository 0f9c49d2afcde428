"""The display orientation and the georeferencing of an image."""

import io
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparsefold.common.validation import Array

# For each Exif orientation: whether display swaps the axes, then the row step and the column step.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
# The code and type of the raw GeoTIFF tags that measurement files held up to version 0.2.0.
_LEGACY_TAGS = {
    "ModelPixelScale": (33550, "d"),
    "ModelTiepoint": (33922, "d"),
    "ModelTransformation": (34264, "d"),
    "GeoKeyDirectory": (34735, "H"),
    "GeoDoubleParams": (34736, "d"),
    "GeoAsciiParams": (34737, "s"),
}


@dataclass(frozen=True)
class Placement:
    """An Exif `orientation` from 1 to 8, and JSON-compatible georeferencing.

    `geotags` may hold "crs" (WKT), "transform" (the 9 entries of `get_transform`), "gcps" (ground
    control points as [row, column, x, y, z]) and "rpcs" (rational polynomial coefficients).
    """

    orientation: int = 1
    geotags: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.geotags.keys() & _LEGACY_TAGS.keys():
            object.__setattr__(self, "geotags", _convert_legacy_tags(self.geotags))

    def rescale(self, factors: ArrayLike, origins: ArrayLike = 0.0) -> Placement:
        """Return the georeferencing of the same scene with `factors` times as many pixels.

        `origins` is the position of the old top left corner in new pixels. Both arguments are a
        number or a (row, column) pair.
        """
        geotags = dict(self.geotags)
        scale, shift = np.broadcast_to(factors, 2), np.broadcast_to(origins, 2)
        if (transform := self.get_transform()) is not None:
            old_to_new = [[scale[1], 0, shift[1]], [0, scale[0], shift[0]], [0, 0, 1]]
            geotags["transform"] = (transform @ np.linalg.inv(old_to_new)).ravel().tolist()
        if "gcps" in geotags:
            points = np.array(geotags["gcps"], float)
            points[:, :2] = points[:, :2] * scale + shift
            geotags["gcps"] = points.tolist()
        if "rpcs" in geotags:
            rpcs = geotags["rpcs"] = dict(geotags["rpcs"])
            for axis, name in enumerate(("line", "samp")):  # counted from the first pixel's center
                offset = (rpcs[f"{name}_off"] + 0.5) * scale[axis] + shift[axis] - 0.5
                rpcs[f"{name}_off"] = float(offset)
                rpcs[f"{name}_scale"] *= float(scale[axis])
        return replace(self, geotags=geotags)

    def get_transform(self) -> Array | None:
        """Return the 3×3 map from (column, row, 1), with 0 at the top left corner, to (x, y, 1)."""
        return (
            np.reshape(self.geotags["transform"], (3, 3)) if "transform" in self.geotags else None
        )

    def describe_crs(self) -> str:
        """Return the authority code of the coordinate reference system, or else its WKT."""
        return _parse_crs(self.geotags["crs"]).to_string()

    def has_compatible_crs(self, other: Placement) -> bool:
        """Whether the coordinate reference systems are equivalent, or either is unspecified."""
        first, second = self.geotags.get("crs"), other.geotags.get("crs")
        if not first or not second or _parse_crs(first) == _parse_crs(second):
            return True
        return self.describe_crs() == other.describe_crs()  # ESRI's WKT has another axis order


def read_geotags(dataset: Any) -> dict[str, Any]:
    """Return the georeferencing of a rasterio dataset, in the form of `Placement.geotags`."""
    points, point_crs = dataset.gcps
    crs = dataset.crs or point_crs
    geotags = {
        "crs": crs and crs.to_wkt(version="WKT2_2019"),
        "transform": not dataset.transform.is_identity and list(dataset.transform),
        "gcps": [[point.row, point.col, point.x, point.y, point.z or 0] for point in points],
        "rpcs": dataset.rpcs and dataset.rpcs.to_dict(),
    }
    return {name: value for name, value in geotags.items() if value}


def write_geotags(dataset: Any, geotags: dict[str, Any]) -> None:
    """Set the georeferencing of a writable rasterio dataset."""
    from rasterio import CRS, Affine
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    crs = _parse_crs(geotags["crs"]) if "crs" in geotags else CRS()
    if "transform" in geotags:
        dataset.transform = Affine(*geotags["transform"][:6])
    if "gcps" in geotags and "transform" not in geotags:
        dataset.gcps = [GroundControlPoint(*point) for point in geotags["gcps"]], crs
    elif crs:
        dataset.crs = crs
    if "rpcs" in geotags:
        dataset.rpcs = RPC(**geotags["rpcs"])


def parse_orientation(tag: object) -> int:
    """Return `tag` if it is a valid Exif orientation, or else 1. Cameras write 0 for unknown."""
    return int(tag) if isinstance(tag, int) and tag in _ORIENTATIONS else 1


def reorient_image(image: Array, source_orientation: int, target_orientation: int) -> Array:
    """Return a view of `image`, stored in one Exif orientation, as the other would store it."""
    is_swapped, row_step, column_step = _ORIENTATIONS[source_orientation]
    displayed = (image.swapaxes(0, 1) if is_swapped else image)[::row_step, ::column_step]
    is_swapped, row_step, column_step = _ORIENTATIONS[target_orientation]
    flipped = displayed[::row_step, ::column_step]
    return flipped.swapaxes(0, 1) if is_swapped else flipped


def _parse_crs(wkt: str) -> Any:
    from rasterio import CRS

    return CRS.from_wkt(wkt)


def _convert_legacy_tags(tags: dict[str, Any]) -> dict[str, Any]:
    """Let GDAL interpret raw GeoTIFF tags, by attaching them to a one-pixel file in memory."""
    import tifffile

    from sparsefold.files.gdal import configure_gdal, open_unchecked

    entries = [
        (
            *_LEGACY_TAGS[name],
            len(value),
            value.encode() if isinstance(value, str) else value,
            False,
        )
        for name, value in tags.items()
    ]
    stream: Any = io.BytesIO()
    tifffile.imwrite(stream, np.zeros((1, 1), np.uint8), extratags=entries)
    stream.seek(0)
    with configure_gdal(), open_unchecked(stream, driver="GTiff") as dataset:
        return read_geotags(dataset)

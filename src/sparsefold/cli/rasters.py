"""Options and output that the image commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsefold.common.validation import Array, require_choice

if TYPE_CHECKING:
    from sparsefold.files.raster import Raster

DEPTHS = ("uint8", "uint16", "float32")


def _validate_depth(depth: str | None) -> str | None:
    require_choice(depth or DEPTHS[0], DEPTHS, "depth")
    return depth


Depth = Annotated[
    str | None,
    Option(callback=_validate_depth, help="uint8, uint16 or float32; default: as the input."),
]
Nodata = Annotated[float | None, Option(help="The value of missing pixels; overrides the tag.")]
Fill = Annotated[bool, Option("--fill", help="Estimate the missing pixels too.")]


def get_dtype_name(pixels: Array) -> str:
    return "uint8" if pixels.dtype == bool else pixels.dtype.name


def require_image_path(path: Path, depth: str, band_count: int = 1) -> None:
    from sparsefold.files import array_output, image_output

    if path.suffix.lower() not in array_output.SUFFIXES:
        image_output.require_storable(path, depth, band_count)


def write_image_output(
    path: Path, image: Array, source: Raster, depth: str, converted: bool = False
) -> None:
    """Write `image` with the metadata of `source`. `converted` means `depth` is not the input's."""
    from sparsefold.files import array_output, image_output

    if path.suffix.lower() in array_output.SUFFIXES:
        array_output.write_array(path, image, "image")
        return
    if converted:
        image_output.require_dtype_holds(image, depth)
    image_output.write_image(path, image_output.encode_pixels(source, image, depth))

"""Read (target, guide) pairs from a directory."""

from collections.abc import Iterator
from pathlib import Path

from sparsefold.common.image_validation import convert_to_image, require_same_size
from sparsefold.common.validation import Array, require
from sparsefold.files.atomic import PathLike
from sparsefold.files.directories import find_pairs
from sparsefold.files.images import read_raster
from sparsefold.imaging.alignment import match_orientation


def read_pairs(
    folder: PathLike, target: str = "*", guide: str | None = None
) -> Iterator[tuple[str, tuple[Array, Array | None]]]:
    """Read the target images in a directory, each with its guide.

    Parameters
    ----------
    folder : str or path-like
        The directory, which is searched recursively.
    target : str, default "*"
        A pattern for the targets' file names, such as "*_nir.*". It may end in a band selector,
        as in "*.tif:4".
    guide : str, optional
        A pattern for the guides' file names, such as "*_rgb.*". A guide belongs to the target whose
        wildcards match the same text. By default there are no guides.

    Yields
    ------
    name : str
        The target's path relative to `folder`, in natural order (2 before 10).
    pair : tuple
        The target (height, width), and the guide (height, width), (height, width, 3) or None.

    Raises
    ------
    InputError
        If no file matches, a file has no partner, the two sizes differ, or an image is unreadable,
        has the wrong band count or has missing pixels.
    """
    for target_path, guide_path in find_pairs(folder, target, guide):
        (image, orientation), guide_image = _read_complete_image(target_path, target, False), None
        if guide and guide_path:
            guide_image, guide_orientation = _read_complete_image(guide_path, guide, True)
            guide_image = match_orientation(guide_image, guide_orientation, image, orientation)
            require_same_size(guide_image, str(guide_path), image.shape, str(target_path))
        yield target_path.relative_to(folder).as_posix(), (image, guide_image)


def _read_complete_image(path: Path, pattern: str, allow_color: bool) -> tuple[Array, int]:
    """Return the bands that `pattern` selects, and the orientation. No pixel may be missing."""
    _, colon, selector = pattern.partition(":")
    raster = read_raster(f"{path}{colon}{selector}")
    missing_count = raster.find_missing_pixels().sum()
    require(
        not missing_count,
        f"{path} has {missing_count:,} pixels that are nodata or transparent; crop them off,"
        " because training and evaluation need complete images",
    )
    image = convert_to_image(raster.pixels, str(path), allow_color=allow_color)
    return image, raster.placement.orientation

"""Find the files of a capture directory in the DiLiGenT, RTI or plain layout."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from sparsefold.common.validation import Array, require
from sparsefold.files import arrays, images
from sparsefold.files.atomic import PathLike, report_read_errors, split_path_selector
from sparsefold.files.directories import describe_unsupported_formats, sort_naturally
from sparsefold.files.lights import read_lights
from sparsefold.files.text import TextFile

# Masks, ground truth and output files, which are not photographs.
EXCLUDED_PATTERNS = ("*mask*", "normal*", "albedo.*", "confidence.*", "height.*", "error.*")


@dataclass(frozen=True)
class CaptureFiles:
    image_paths: list[Path]
    directions: Array | None  # the vectors of the lights file
    lights: PathLike | None
    mask: PathLike | None
    ambient: Path | None
    intensities: Path | None
    truth: Path | None

    def list_paths(self) -> list[PathLike | None]:
        auxiliary_paths = self.lights, self.mask, self.ambient, self.intensities, self.truth
        return [*self.image_paths, *auxiliary_paths]


def find_capture_files(
    directory: Path,
    lights: PathLike | None = None,
    mask: PathLike | None = None,
    ambient: PathLike | None = None,
    *,
    find_lights: bool = True,
) -> CaptureFiles:
    """Search `directory` for each file whose path is None; for lights only if `find_lights`."""
    require(
        directory.is_dir(), f"{directory}: no such directory; give the directory of the photographs"
    )
    files = [path for path in directory.iterdir() if path.is_file() and path.name[0] != "."]
    if find_lights and not lights:
        assembly_files = list(directory.glob("assembly-files/[!.]*"))  # RTIBuilder's layout
        lights = _find_file(files, "light_directions.*", "lights.*", "*.lp")
        lights = lights or _find_file(assembly_files, "*.lp")
    directions, names = read_lights(lights) if lights else (None, None)
    if names is None and (listing := _find_file(files, "filenames.txt")):
        with report_read_errors(listing, "list of files"):
            names = [line.strip() for _, line in TextFile(listing).iterate_lines()]
    mask = mask or _find_file(files, "mask.*", "*mask.*", suffixes=images.SUFFIXES)
    ambient_path = (
        Path(ambient) if ambient else _find_file(files, "ambient.*", suffixes=images.SUFFIXES)
    )
    auxiliary_paths = lights, mask, ambient_path
    if names is None:
        image_paths = _list_photographs(directory, files, auxiliary_paths)
    elif lights and _is_for_another_object(directory, Path(lights), names):
        image_paths = _order_by_names(names, _list_photographs(directory, files, auxiliary_paths))
    else:
        image_paths = _resolve_names(directory, names)
    optional_paths = (
        _find_file(files, pattern) for pattern in ("light_intensities.*", "normal_gt.*")
    )
    return CaptureFiles(image_paths, directions, lights, mask, ambient_path, *optional_paths)


def _is_for_another_object(directory: Path, lights: Path, names: list[str]) -> bool:
    """Return whether `lights` is outside `directory` and names none of its images.

    Such a file describes the rig, under the names of the mirror ball's photographs.
    """
    stems = {path.stem.lower() for path in _list_images(directory)}
    is_external = directory.resolve() not in lights.resolve().parents
    return is_external and not any(Path(name).stem.lower() in stems for name in names)


def _order_by_names(names: list[str], image_paths: list[Path]) -> list[Path]:
    """Pair `names` with `image_paths` in natural order, and return the paths in `names` order."""
    counts = len(image_paths), len(set(names))
    require(
        counts[0] == counts[1],
        f"there are {counts[0]} images but {counts[1]} lights; give one image for each light",
    )
    path_by_name = dict(zip(sort_naturally(map(Path, names)), image_paths, strict=True))
    return [path_by_name[Path(name)] for name in names]


def _list_images(directory: Path) -> list[Path]:
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    return [path for path in paths if path.suffix.lower() in images.SUFFIXES]


def _find_file(
    files: list[Path], *patterns: str, suffixes: tuple[str, ...] = (*arrays.SUFFIXES, ".lp")
) -> Path | None:
    """Return the file that matches the first matching pattern, or None."""
    for pattern in patterns:
        matches = [
            p for p in files if fnmatch(p.name.lower(), pattern) and p.suffix.lower() in suffixes
        ]
        if matches:
            names = " and ".join(sorted(path.name for path in matches))
            require(len(matches) == 1, f"{matches[0].parent} holds {names}; keep one")
            return matches[0]
    return None


def _list_photographs(
    directory: Path, files: list[Path], auxiliary_paths: tuple[PathLike | None, ...]
) -> list[Path]:
    """Return the photographs in natural order, without auxiliary and output files."""
    excluded_paths = {split_path_selector(path)[0].resolve() for path in auxiliary_paths if path}
    candidates = [
        path
        for path in [*files, *directory.glob("jpeg-exports/[!.]*")]
        if not any(fnmatch(path.name.lower(), pattern) for pattern in EXCLUDED_PATTERNS)
        and path.resolve() not in excluded_paths
    ]
    image_paths = [path for path in candidates if path.suffix.lower() in images.SUFFIXES]
    require(
        image_paths,
        f"{directory} holds no photographs"
        f"{describe_unsupported_formats(candidates) or '; give a directory of image files'}",
    )
    return sort_naturally(image_paths)


def _resolve_names(directory: Path, names: list[str]) -> list[Path]:
    """Return the image of each name, in `directory` or one level below; ignore case and suffix."""
    by_name: dict[str, list[Path]] = {}
    by_stem: dict[str, list[Path]] = {}
    for path in _list_images(directory):
        by_name.setdefault(path.name.lower(), []).append(path)
        by_stem.setdefault(path.stem.lower(), []).append(path)
    image_paths = []
    for name in names:
        matches = by_name.get(name.lower()) or by_stem.get(Path(name).stem.lower(), [])
        if (directory / name).is_file() and (
            not matches or Path(name).suffix.lower() in images.SUFFIXES
        ):
            matches = [directory / name]
        require(
            len(matches) == 1,
            f"{name} is listed, and {directory} holds {len(matches)} such images;"
            " each listed name must match exactly one",
        )
        image_paths.append(matches[0])
    duplicates = [path.name for path, count in Counter(image_paths).items() if count > 1]
    require(
        not duplicates,
        f"{directory}: {', '.join(duplicates[:3])} listed twice; list each image once",
    )
    return image_paths

"""Find images in directories, and pair targets with their guides."""

import re
from collections.abc import Iterable
from pathlib import Path

from sparsefold.common.validation import require
from sparsefold.files.atomic import PathLike
from sparsefold.files.images import FORMATS, SUFFIXES, is_image_path


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort case-insensitively, with numbers by value (2 before 10) and prefixes first."""

    def build_key(path: Path) -> list[list[int | str]]:
        parts = (*path.parent.parts, path.stem, path.suffix)
        pieces = (re.split(r"(\d+)", part.casefold()) for part in parts)
        return [[int(p) if i % 2 else p for i, p in enumerate(part)] for part in pieces]

    return sorted(sorted(paths), key=build_key)


def describe_unsupported_formats(paths: Iterable[Path]) -> str:
    """Return the end of an error message, which names the unsupported formats among `paths`."""
    suffixes = {path.suffix[1:].upper() for path in paths if path.suffix.lower() not in SUFFIXES}
    names = ", ".join(sorted(suffixes - {""}))
    return f"; {names} files are not read as images, so use {FORMATS}" if names else ""


def find_images(
    directory: PathLike, pattern: str = "*", recursive: bool = True
) -> dict[Path, Path]:
    """Return the matching images in natural order, keyed by the text that the wildcards match."""
    directory = Path(directory)
    require(directory.is_dir(), f"{directory}: no such directory; check the path")
    pattern = pattern.partition(":")[0]  # without the band selector
    wildcards = {"*": "([^/]*)", "?": "([^/])"}
    regex = "".join(wildcards.get(character, re.escape(character)) for character in pattern)
    images: dict[Path, Path] = {}
    paths = sort_naturally(directory.rglob("*") if recursive else directory.iterdir())
    for path in paths:
        relative = path.relative_to(directory)
        match = re.fullmatch(f"(.*/)?{regex}", relative.as_posix(), re.IGNORECASE)
        is_hidden = any(part.startswith(".") for part in relative.parts)
        # VRT and ENVI files often accompany other images, so the pattern must name their suffix.
        suffix = path.suffix.lower()
        is_named = bool(suffix) and pattern.lower().endswith(suffix)
        if match and not is_hidden and (suffix in SUFFIXES or (is_named and is_image_path(path))):
            # The suffix is not part of the key: a TIFF target may have a JPEG guide.
            name = "".join(match.groups("")).removesuffix(path.suffix[1:]).removesuffix(".")
            require(
                Path(name) not in images,
                f"{path} and {images.get(Path(name))} share a name; rename one",
            )
            images[Path(name)] = path
    require(
        images,
        f"{directory} holds no image that matches {pattern!r}{describe_unsupported_formats(paths)}",
    )
    return images


def find_pairs(
    directory: PathLike, target: str, guide: str | None
) -> list[tuple[Path, Path | None]]:
    """Pair the files for which the wildcards of the two patterns match the same text."""
    targets = find_images(directory, target)
    if guide is None:
        return [(path, None) for path in targets.values()]
    guides = find_images(directory, guide)
    for files, others, pattern in ((targets, guides, guide), (guides, targets, target)):
        for name, path in files.items():
            require(
                name in others,
                f"{path} has no partner that matches {pattern!r}; add one, or remove the file",
            )
    return [(path, guides[name]) for name, path in targets.items()]

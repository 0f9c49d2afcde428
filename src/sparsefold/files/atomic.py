"""Write files atomically, and report read failures as `InputError`."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsefold.common.validation import InputError, require
from sparsefold.files.scratch import create_temporary_directory

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block completes."""
    target = _resolve_target(path)
    with create_temporary_directory(target.parent) as temporary_directory:
        temporary_path = temporary_directory / f"output{target.suffix}"
        yield temporary_path
        _flush_and_copy_mode(temporary_path, target)
        temporary_path.replace(target)


@contextmanager
def write_directory_atomically(directory: PathLike) -> Iterator[Path]:
    """Yield an empty directory whose files then replace those in `directory`: all, or none."""
    with create_temporary_directory(Path(directory)) as temporary_directory:
        staging_directory = temporary_directory / "new"
        backup_directory = temporary_directory / "backup"
        staging_directory.mkdir()
        backup_directory.mkdir()
        yield staging_directory
        targets = {
            temporary_path: _resolve_target(Path(directory, temporary_path.name))
            for temporary_path in staging_directory.iterdir()
        }
        for temporary_path, target in targets.items():
            _flush_and_copy_mode(temporary_path, target)
        try:
            for temporary_path, target in targets.items():
                if target.exists():
                    target.replace(backup_directory / temporary_path.name)
                temporary_path.replace(target)
        except BaseException:
            for temporary_path, target in targets.items():
                if (backup_directory / temporary_path.name).exists():
                    (backup_directory / temporary_path.name).replace(target)
                elif not temporary_path.exists():
                    target.unlink()
            raise


def _resolve_target(path: PathLike) -> Path:
    target = Path(path).resolve()
    require(
        target.is_file() or not target.exists(),
        f"{path} exists and is not a regular file; choose another name",
    )
    return target


def _flush_and_copy_mode(temporary_path: Path, target: Path) -> None:
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, temporary_path)


@contextmanager
def report_read_errors(path: PathLike, kind: str) -> Iterator[Path]:
    """Yield `path`, and convert any exception in the block to an `InputError` that names it."""
    require(Path(path).is_file(), f"{path}: no such file; check the path")
    try:
        yield Path(path)
    except InputError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"{path} is not a readable {kind}: {reason}; copy or export it again"
        ) from error


def require_suffix(path: PathLike, suffixes: tuple[str, ...]) -> None:
    """Raise `InputError` unless the output `path` ends in one of the lower-case `suffixes`."""
    require(
        str(path).lower().endswith(suffixes),
        f"{path} has the suffix {Path(path).suffix!r}; use one of {', '.join(suffixes)}",
    )


def split_path_selector(path: PathLike) -> tuple[Path, str]:
    """Split `data.mat:A` or `scene.tif:4` into the file and the selector after the colon."""
    match = re.fullmatch(r"(.+?\.\w+):(.*)", str(path))
    if match and not Path(path).is_file() and Path(match[1]).is_file():
        return Path(match[1]), match[2]
    return Path(path), ""

"""Validate output paths before any work, so that no output overwrites a file that is needed."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsefold.common.validation import require
from sparsefold.files.atomic import PathLike


def require_writable(
    outputs: Iterable[Path | None], inputs: Iterable[PathLike | None] = ()
) -> None:
    """Require that each output is writable and is not, by any path, an input or another output.

    The sidecar files of an input raster count as inputs.
    """
    from sparsefold.files.images import list_sidecar_paths, list_source_files

    sources = (file for path in inputs if path for file in list_source_files(path))
    roles = {_get_file_identity(path): f"an input, {path}" for path in sources if path.exists()}
    for output in filter(None, outputs):
        require(not output.is_dir(), f"the output {output} is a directory; name a file")
        directory = next(parent for parent in output.resolve().parents if parent.exists())
        require(
            directory.is_dir() and os.access(directory, os.W_OK),
            f"cannot write in {directory}; choose another directory for {output}",
        )
        for path in (output, *list_sidecar_paths(output)):
            role = roles.get(_get_file_identity(path))
            subject = output if path == output else f"{path}, which writing {output} deletes,"
            require(not role, f"{subject} is also {role}; choose another name")
        roles[_get_file_identity(output)] = f"an output, {output}"


def _get_file_identity(path: Path) -> tuple[object, ...]:
    """Identify a file by its inode or, if it is new, by its directory and case-folded name."""
    path = path.resolve()
    if not path.exists():
        return *_get_file_identity(path.parent), path.name.casefold()
    status = path.stat()
    return status.st_dev, status.st_ino or path  # some network drives have no inode numbers


@contextmanager
def manage_checkpoint(output: Path) -> Iterator[Path]:
    """Yield a checkpoint path next to `output`, and remove the checkpoint after the block."""
    from sparsefold.files.checkpoints import remove_checkpoints

    checkpoint = output.with_name(f"{output.name}.checkpoint")
    yield checkpoint
    remove_checkpoints(checkpoint)

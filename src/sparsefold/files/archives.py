"""Choose one array in a file that holds several by name, and read NumPy's .npz."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import PathLike


class ArchiveEntry(NamedTuple):
    load: Callable[[], Any]
    is_auxiliary: bool = False  # a scalar or a coordinate axis, which is not chosen by default


def load_entry(entries: dict[str, ArchiveEntry], name: str, path: Path) -> Any:
    """Load the entry whose path ends in `name` or, with no name, the only non-auxiliary one."""
    dotted_name = name.replace("/", ".").strip(".")
    if name:
        keys = [key for key in entries if key.replace("/", ".") == dotted_name]
        keys = keys or [key for key in entries if key.replace("/", ".").endswith(f".{dotted_name}")]
    else:
        keys = [key for key, entry in entries.items() if not entry.is_auxiliary] or list(entries)
    require(entries, f"{path} holds no array of numbers; a string, cell or table is not read")
    require(len(keys) == 1, f"{path} holds {', '.join(entries)}; name one, as in {path}:NAME")
    return entries[keys[0]].load()


def require_small_zip(path: PathLike) -> None:
    """Raise `InputError` if the ZIP archive unpacks to more than `MAX_FILE_BYTES`."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    require_size(byte_count, MAX_FILE_BYTES, str(path), "bytes unpacked")


def read_npz(path: PathLike) -> dict[str, Array]:
    require_small_zip(path)
    with np.load(path) as arrays:
        return dict(arrays)


def read_npz_entry(path: Path, name: str) -> Any:
    """Read one array, or the sparse matrix that `scipy.sparse.save_npz` wrote."""
    require_small_zip(path)
    with np.load(path) as arrays:
        if {"format", "data", "shape"} <= set(arrays):
            from scipy.sparse import load_npz

            return load_npz(path)
        entries = {key: ArchiveEntry(partial(arrays.get, key)) for key in arrays}
        return load_entry(entries, name, path)

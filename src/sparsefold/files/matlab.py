"""Read a variable, or a field of a struct, from a MATLAB file."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sparsefold.common.validation import MAX_FILE_BYTES, require, require_size
from sparsefold.files.archives import ArchiveEntry, load_entry
from sparsefold.files.hdf5 import MATLAB_NUMERIC_CLASSES, read_hdf5_entry


def read_matlab_entry(path: Path, name: str) -> Any:
    """Read from a file of version 4 to 7.3, or from one that Octave saved with -hdf5."""
    from scipy.io import matlab

    with path.open("rb") as file:
        signature = file.read(8)
        require(
            not signature.startswith((b"#", b"Octave")),
            f"{path} is in Octave's native format; save it with -v7 or -hdf5, or as .csv",
        )
        version = 2 if signature.startswith(b"\x89HDF") else matlab.matfile_version(file)[0]
        if version == 2:
            return read_hdf5_entry(path, name)
        # Variables are parsed separately, so one that SciPy cannot parse affects no other.
        streams = [stream for _, stream in matlab.varmats_from_mat(file)] if version else [file]
        entries: dict[str, ArchiveEntry] = {}
        for stream in streams:
            with suppress(TypeError):  # a string, a table or another object
                for key, shape, matlab_class in matlab.whosmat(stream):
                    if not key.startswith("__"):
                        entries |= _list_entries(path, stream, key, shape, matlab_class)
        return load_entry(entries, name, path)


def _list_entries(
    path: Path, stream: Any, key: str, shape: tuple[int, ...], matlab_class: str
) -> dict[str, ArchiveEntry]:
    from scipy.io import loadmat

    def load_fields(as_class: bool) -> dict[str, Any]:
        if matlab_class != "sparse":
            require_size(8 * math.prod(shape), MAX_FILE_BYTES, f"{path}:{key}", "bytes")
        with warnings.catch_warnings(action="ignore"):
            value = loadmat(stream, variable_names=[key], mat_dtype=as_class, spmatrix=False)[key]
        return dict(_iterate_numeric_fields(key, value))

    def load_field(name: str) -> Any:
        # MATLAB stores integral doubles as integers, but `mat_dtype` drops imaginary parts.
        stored = load_fields(as_class=False)[name]
        return load_fields(as_class=True)[name] if stored.dtype.kind in "iu" else stored

    if matlab_class == "struct":
        shapes = {name: value.shape for name, value in load_fields(as_class=False).items()}
    else:
        shapes = {key: shape} if matlab_class in MATLAB_NUMERIC_CLASSES else {}
    return {
        name: ArchiveEntry(partial(load_field, name), math.prod(field_shape) <= 1)
        for name, field_shape in shapes.items()
    }


def _iterate_numeric_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numeric arrays in `value` with their dotted names, through nested structs."""
    if type(value).__name__ in ("MatlabOpaque", "MatlabFunction") or not hasattr(value, "dtype"):
        return
    if value.dtype.kind in "biufc":
        yield name, value
    for field in value.dtype.names or ():
        for number, element in enumerate(value.ravel("F"), 1):
            parent = name if value.size == 1 else f"{name}({number})"
            yield from _iterate_numeric_fields(f"{parent}.{field}", element[field])

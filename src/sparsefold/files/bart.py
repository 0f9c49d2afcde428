"""Read and write BART's pair of files: a text header (.hdr) and complex64 values (.cfl)."""

import math
from pathlib import Path

import numpy as np

from sparsefold.common.validation import Array, require
from sparsefold.files.atomic import PathLike, report_read_errors, write_directory_atomically
from sparsefold.files.sidecars import is_envi_header, read_header

DIMENSION_COUNT = 16
# The indices of BART's dimensions after the three spatial ones.
COIL_DIMENSION = 3
MAPS_DIMENSION = 4
TIME_DIMENSION = 10
SLICE_DIMENSION = 13
DTYPE = np.dtype("<c8")


def find_cfl_file(path: Path) -> Path | None:
    """Return the .cfl file that `path` names: itself, its header or, as in BART, its stem."""
    if path.suffix.lower() == ".cfl":
        return path
    is_header = path.suffix == ".hdr"
    data_path = path.with_suffix(".cfl") if is_header else Path(f"{path}.cfl")
    is_other_file = is_envi_header(path) if is_header else path.exists()
    return data_path if data_path.is_file() and not is_other_file else None


def read_cfl(path: Path) -> Array:
    """Return a read-only memory map with all 16 of BART's dimensions."""
    header_path = path.with_suffix(".hdr")
    with report_read_errors(path, "BART file"):
        require(header_path.is_file(), f"{path} needs its header {header_path}; copy it too")
        shape = _parse_dimensions(header_path)
        require(shape, f"{header_path} is no BART header: it lists no dimensions; copy it again")
        expected, actual = math.prod(shape) * DTYPE.itemsize, path.stat().st_size
        require(
            actual == expected,
            f"{path} has {actual:,} bytes, but {header_path} claims {expected:,}; copy both again",
        )
        return np.asarray(np.memmap(path, DTYPE, "r", shape=shape, order="F"))


def arrange_kspace(array: Array, path: str) -> Array:
    """Return (frames, slices, coils, z, y, x), with a spatial dimension of length 1 as z."""
    require(
        math.prod(array.shape[SLICE_DIMENSION + 1 :]) == 1,
        f"{path} has averages or batches in dimensions 14 and 15; combine or split them first",
    )
    slice_count = array.shape[SLICE_DIMENSION] if 1 in array.shape[:3] else 1
    array = array.reshape(*array.shape[:4], -1, slice_count, order="F").transpose(4, 5, 3, 0, 1, 2)
    return np.moveaxis(array, 3 + array.shape[3:].index(1), 3) if 1 in array.shape[3:] else array


def move_slices_from_third_dimension(array: Array) -> Array:
    """Many BART files hold 2-D slices in dimension 2, where 3-D k-space has frequencies."""
    return array.transpose(0, 5, 2, 1, 3, 4)


def require_replaceable_header(path: PathLike) -> None:
    """Raise InputError if writing the .cfl file `path` would replace another format's header."""
    header_path = Path(path).with_suffix(".hdr")
    require(
        not header_path.exists() or _parse_dimensions(header_path),
        f"writing {path} would replace {header_path}, which is no BART header; choose another name",
    )


def write_cfl(path: PathLike, array: Array, shape: tuple[int, ...]) -> None:
    """Write both files or neither. `array` is reshaped to `shape` in column-major order."""
    require_replaceable_header(path)
    with write_directory_atomically(Path(path).parent) as directory:
        data_path = directory / Path(path).name
        dimensions = " ".join(map(str, _pad_dimensions(shape)))
        data_path.with_suffix(".hdr").write_bytes(f"# Dimensions\n{dimensions}\n".encode())
        with data_path.open("wb") as file:
            for index in np.ndindex(array.T.shape[:-2]):
                file.write(array.T[index].astype(DTYPE).tobytes())


def _parse_dimensions(header_path: Path) -> tuple[int, ...]:
    """Return the 16 dimensions, or () if the file is no BART header."""
    lines = [line.strip() for line in read_header(header_path).splitlines()]
    lines = lines[lines.index(b"# Dimensions") :] if b"# Dimensions" in lines else lines
    words = next((line.split() for line in lines if line and not line.startswith(b"#")), [])
    if not words or not all(word.isdigit() and int(word) for word in words):
        return ()
    shape = tuple(map(int, words))
    return _pad_dimensions(shape) if math.prod(shape[DIMENSION_COUNT:]) == 1 else ()


def _pad_dimensions(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape + (1,) * DIMENSION_COUNT)[:DIMENSION_COUNT]

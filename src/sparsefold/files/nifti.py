"""Read and write NIfTI volumes."""

import gzip
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import PathLike, report_read_errors, write_atomically
from sparsefold.files.volume import Geometry, Volume, create_scratch_array
from sparsefold.files.warning_filters import ignore_warnings

CHUNK_BYTES = 2**24  # decompressed at a time
GZIP_LEVEL = 1  # higher levels hardly compress floating-point values further
MAX_NIFTI1_LENGTH = 2**15 - 1  # of one axis


def read_nifti(path: Path) -> Volume:
    """Read a NIfTI-1 or NIfTI-2 file, and apply its slope and intercept."""
    import nibabel

    with report_read_errors(path, "NIfTI file"), ignore_warnings():
        image = nibabel.load(path)
        if not isinstance(image, nibabel.Nifti1Image):
            raise ValueError("it holds surface data, not a volume")
        proxy: Any = image.dataobj
        require(
            len(proxy.shape) <= 5 and min(proxy.shape, default=0) > 0,
            f"{path} has shape {proxy.shape}; it must have one to five axes, none of them empty",
        )
        values = _read_stored_values(path, proxy)
        shape = (*proxy.shape, 1, 1, 1, 1)[:5]
        if values.dtype.names:  # RGB
            values = values.view(np.uint8).reshape(*shape[3::-1], -1).transpose(0, 1, 3, 2, 4)
        else:
            values = _apply_scaling(values, proxy.slope, proxy.inter)
            values = values.reshape(shape[::-1]).transpose(1, 2, 4, 3, 0)
        return Volume(values, _parse_geometry(image.header))


def write_nifti(path: PathLike, volume: Volume) -> None:
    """Write `volume` atomically. The header holds the geometry, and no text or extension."""
    import nibabel

    values, geometry = volume.to_slice_last_array(), volume.geometry
    is_long = max(values.shape) > MAX_NIFTI1_LENGTH
    image_class = nibabel.Nifti2Image if is_long else nibabel.Nifti1Image
    image = image_class(values, None, dtype=values.dtype)
    if geometry:
        header: Any = image.header
        header.set_qform(geometry.qform, geometry.qform_code)
        header.set_sform(geometry.sform, geometry.sform_code)
        header["xyzt_units"], header["pixdim"][4] = geometry.unit_code, geometry.frame_interval
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        is_compressed = Path(path).suffix.lower() == ".gz"
        with (
            gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0)
            if is_compressed
            else nullcontext(file) as stream
        ):
            image.to_stream(stream)


def _read_stored_values(path: Path, proxy: Any) -> Array:
    """Return the flat array. Memory is not committed before the file has proved to hold it."""
    count = math.prod(map(int, proxy.shape))
    byte_count = count * proxy.dtype.itemsize
    require_size(byte_count, MAX_FILE_BYTES, str(path), "bytes of voxels")
    message = f"{path} is truncated: its header claims shape {proxy.shape}; copy it again"
    if path.suffix.lower() != ".gz":
        require(path.stat().st_size >= proxy.offset + byte_count, message)
        return np.asarray(np.memmap(path, proxy.dtype, "r", proxy.offset, (count,)))
    buffer = create_scratch_array((byte_count,), np.uint8)
    with gzip.open(path) as stream:
        stream.seek(proxy.offset)
        for start in range(0, byte_count, CHUNK_BYTES):
            chunk = buffer[start : start + CHUNK_BYTES]
            require(stream.readinto(chunk.data) == len(chunk), message)
        stream.read(1)  # reaching the end verifies the checksum
    return buffer.view(proxy.dtype)


def _apply_scaling(stored: Array, slope: float, intercept: float) -> Array:
    is_scaled = (slope, intercept) != (1, 0)
    if not is_scaled and stored.dtype.isnative:
        return stored
    dtype = np.result_type(stored, np.float32 if is_scaled else stored)
    values = create_scratch_array(stored.shape, dtype.newbyteorder("="))
    values[:] = stored
    if is_scaled:
        values *= slope
        values += intercept
    return values


def _parse_geometry(header: Any) -> Geometry:
    qform_code, sform_code = int(header["qform_code"]), int(header["sform_code"])
    # An unused quaternion may be invalid, but the voxel sizes beside it still count.
    qform = header.get_qform() if qform_code else np.diag([*header["pixdim"][1:4], 1.0])
    return Geometry(
        qform,
        header.get_sform(),
        qform_code,
        sform_code,
        int(header["xyzt_units"]),
        float(header["pixdim"][4]),
        min(len(header.get_data_shape()), 3),
    )

"""Read k-space from the HDF5 files of fastMRI, and write images in its submission format."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import PathLike, report_read_errors, write_atomically
from sparsefold.files.volume import Geometry, create_scratch_array

SUFFIXES = (".h5", ".hdf5")
MAX_COMPRESSION_RATIO = 1100  # above that of deflate; a dataset that claims more was not written
MAX_XML_BYTES = 2**24


class FastMriScan(NamedTuple):
    kspace: Array  # (slices, readout, phase) or (slices, coils, readout, phase)
    mask: Array | None
    has_header: bool  # without one, the file may order its axes in another way
    image_shape: tuple[int, ...] | None  # without the oversampling
    geometry: Geometry | None  # only the voxel size


def read_fastmri(path: Path) -> FastMriScan | None:
    """Return None if the HDF5 file has no complex dataset `kspace`."""
    import h5py

    with report_read_errors(path, "HDF5 file"), h5py.File(path) as file:

        def get_dataset(name: str, max_bytes: int) -> Any:
            if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                return None
            dataset = file[name]
            if not isinstance(dataset, h5py.Dataset):
                return None
            require_size(dataset.nbytes, max_bytes, f"{path}:{name}", "bytes")
            require(
                not (dataset.external or dataset.is_virtual)
                and dataset.nbytes <= MAX_COMPRESSION_RATIO * dataset.id.get_storage_size(),
                f"{path}:{name} claims shape {dataset.shape}, but the file does not hold its"
                " values; copy them into it",
            )
            return dataset

        dataset = get_dataset("kspace", MAX_FILE_BYTES)
        if dataset is None or dataset.dtype.kind != "c" or dataset.ndim < 2:
            return None
        kspace = create_scratch_array(dataset.shape, dataset.dtype)
        dataset.read_direct(kspace)
        mask = get_dataset("mask", dataset.nbytes)
        mask = None if mask is None else mask[()]
        if (header := get_dataset("ismrmrd_header", MAX_XML_BYTES)) is None:
            return FastMriScan(kspace, mask, False, None, None)
        require(
            kspace.ndim in (3, 4),
            f"{path}:kspace has shape {kspace.shape}; it must be (slices, [coils,] height, width)",
        )
        return FastMriScan(kspace, mask, True, *_parse_reconstruction_space(header[()]))


def write_fastmri(path: PathLike, images: Array) -> None:
    """Write `images` atomically, as the dataset `reconstruction`."""
    import h5py

    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        file["reconstruction"] = images


def _parse_reconstruction_space(xml: Any) -> tuple[tuple[int, ...] | None, Geometry | None]:
    root = ElementTree.fromstring(np.asarray(xml).item())
    size, extent = (
        [root.findtext(f".//{{*}}reconSpace/{{*}}{name}/{{*}}{axis}") or "0" for axis in "xyz"]
        for name in ("matrixSize", "fieldOfView_mm")
    )
    shape, millimeters = np.array(size, int), np.array(extent, float)
    if shape[:2].min() <= 0:
        return None, None
    affine = np.diag([*millimeters / shape.clip(1), 1])
    geometry = Geometry(affine, affine, 0, 0) if millimeters.min() > 0 else None
    return tuple(shape[:2].tolist()), geometry

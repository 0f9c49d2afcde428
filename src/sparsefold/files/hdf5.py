"""Read a dataset from an HDF5 file, including those of MATLAB 7.3, Octave and netCDF-4."""

import posixpath
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.archives import ArchiveEntry, load_entry
from sparsefold.files.coordinates import (
    Coordinate,
    attach_coordinates,
    decode_text,
    list_auxiliary_names,
)
from sparsefold.files.packed_values import decode_packed_values
from sparsefold.files.tables import Table

MATLAB_NUMERIC_CLASSES = {"double", "single", "logical", "sparse"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def read_hdf5_entry(path: Path, name: str, is_netcdf: bool = False) -> Any:
    """Read the array `name`. With `is_netcdf`, netCDF's default fill values count as missing."""
    import h5py

    entries: dict[str, ArchiveEntry] = {}
    vectors: list[Any] = []  # the datasets with one axis, which may be coordinates
    auxiliary_names: set[str] = set()

    def register_node(key: str, node: Any) -> None:
        if "OCTAVE_NEW_FORMAT" in node.attrs:
            entry = _create_octave_entry(node)
            key = key.replace("/value/", ".")
        elif any("OCTAVE_NEW_FORMAT" in each.attrs for each in (node.parent, node.parent.parent)):
            return  # a part of an Octave variable
        elif key.startswith("#") or "MATLAB_sparse" in node.parent.attrs:
            return  # a part of a MATLAB variable
        else:
            entry = _create_entry(node, is_netcdf or "_NCProperties" in node.file.attrs, vectors)
            auxiliary_names.update(list_auxiliary_names(node.attrs))
            if getattr(node, "ndim", 0) == 1 and not _is_placeholder(node):
                vectors.append(node)
        if entry:
            entries[key] = entry

    def register_link(key: str, link: Any) -> None:
        """`visititems` reports one name for each dataset, but links give it further names."""
        if (
            key == name.strip("/")
            and key not in entries
            and not isinstance(link, h5py.ExternalLink)
        ):
            node = file.get(key)
            if node is not None and node.file == file:
                register_node(key, node)

    with h5py.File(path) as file:
        file.visititems(register_node)
        file.visititems_links(register_link)
        auxiliary_names.update(list_auxiliary_names(file.attrs))
        for key in entries:
            if posixpath.basename(key) in auxiliary_names:
                entries[key] = entries[key]._replace(is_auxiliary=True)
        return load_entry(entries, name, path)


def _create_entry(node: Any, is_netcdf: bool, vectors: list[Any]) -> ArchiveEntry | None:
    matlab_class = decode_text(node.attrs.get("MATLAB_class", ""))
    if matlab_class and (
        matlab_class not in MATLAB_NUMERIC_CLASSES or "MATLAB_empty" in node.attrs
    ):
        return None
    if "MATLAB_sparse" in node.attrs:
        return ArchiveEntry(partial(_read_sparse, node, node.attrs["MATLAB_sparse"], "ir", "jc"))
    if not _is_numeric(node) or _is_placeholder(node):
        return None
    if matlab_class:
        load = partial(_read_column_major, node, matlab_class == "logical")
        return ArchiveEntry(load, node.size <= 1)
    load_table = partial(_read_labeled_dataset, node, is_netcdf, vectors)
    return ArchiveEntry(load_table, node.size <= 1 or node.is_scale)


def _is_placeholder(dataset: Any) -> bool:
    """netCDF-4 stores a dimension without coordinates as a dataset without values."""
    return "not a netCDF variable" in decode_text(dataset.attrs.get("NAME", ""))


def _read_labeled_dataset(dataset: Any, is_netcdf: bool, vectors: list[Any]) -> Table:
    def load_values(node: Any) -> Array:
        return decode_packed_values(_read_dataset(node), node.attrs, is_netcdf)

    coordinates = (
        Coordinate(posixpath.basename(node.name), dimension, len(node), partial(load_values, node))
        for node in vectors
        if (dimension := _list_dimensions(node)[0])
    )
    return attach_coordinates(load_values(dataset), _list_dimensions(dataset), coordinates)


def _create_octave_entry(group: Any) -> ArchiveEntry | None:
    """Octave saves each variable as a group with the datasets `type` and `value`."""
    type_name, value = decode_text(_read_dataset(group["type"])), group["value"]
    if type_name.startswith("sparse"):
        return ArchiveEntry(lambda: _read_sparse(value, _read_dataset(value["nr"]), "ridx", "cidx"))
    if type_name.endswith("range"):
        return ArchiveEntry(partial(_read_octave_range, value))
    if "string" in type_name or "OCTAVE_EMPTY_MATRIX" in group.attrs or not _is_numeric(value):
        return None
    return ArchiveEntry(partial(_read_column_major, value, "bool" in type_name), value.size <= 1)


def _list_dimensions(dataset: Any) -> list[str]:
    """Return the name of each axis's dimension scale, or "" if it has none."""
    # A scale that was deleted, or left behind when the dataset was copied, has no valid reference.
    with suppress(KeyError, OSError, RuntimeError, ValueError):
        scales = (
            [dataset] if dataset.is_scale else [axis[0] if axis else None for axis in dataset.dims]
        )
        return [posixpath.basename(getattr(scale, "name", None) or "") for scale in scales]
    return [""] * dataset.ndim


def _is_numeric(node: Any) -> bool:
    if getattr(node, "shape", None) is None:  # a group, or a dataset without a dataspace
        return False
    return node.dtype.kind in "biufc" or node.dtype.names == ("real", "imag")


def _read_dataset(dataset: Any) -> Array:
    name = f"{dataset.file.filename}:{dataset.name}"
    is_external = dataset.external or dataset.is_virtual
    require(not is_external, f"{name} keeps its values in other files; copy them into it")
    require_size(dataset.nbytes, MAX_FILE_BYTES, name, "bytes")
    values = np.asarray(dataset[()])
    return (
        values["real"] + 1j * values["imag"] if values.dtype.names == ("real", "imag") else values
    )


def _read_column_major(dataset: Any, is_boolean: bool) -> Array:
    values = np.atleast_2d(_read_dataset(dataset).T)
    return values.astype(bool) if is_boolean else values


def _read_octave_range(dataset: Any) -> Array:
    bounds, count = _read_dataset(dataset), int(dataset.attrs["OCTAVE_RANGE_NELEM"])
    require_size(8 * count, MAX_FILE_BYTES, f"{dataset.file.filename}:{dataset.name}", "bytes")
    return (bounds["base"] + bounds["increment"] * np.arange(count))[None]


def _read_sparse(group: Any, row_count: Any, indices_key: str, pointers_key: str) -> Any:
    """Read a matrix in compressed sparse column format."""
    from scipy.sparse import csc_array

    pointers = _read_dataset(group[pointers_key]).ravel()
    shape = int(row_count), len(pointers) - 1
    if not pointers[-1]:
        return csc_array(shape)
    data, indices = (_read_dataset(group[key]).ravel() for key in ("data", indices_key))
    return csc_array((data, indices, pointers), shape)

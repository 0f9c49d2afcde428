"""Read a variable from a netCDF file."""

from functools import partial
from pathlib import Path
from typing import Any

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.archives import ArchiveEntry, load_entry
from sparsefold.files.coordinates import Coordinate, attach_coordinates, list_auxiliary_names
from sparsefold.files.hdf5 import read_hdf5_entry
from sparsefold.files.packed_values import decode_packed_values
from sparsefold.files.tables import Table


def read_netcdf_entry(path: Path, name: str) -> Any:
    """Read from netCDF-4, which is HDF5, or from the classic and 64-bit offset formats."""
    with path.open("rb") as stream:
        signature = stream.read(4)
        if not signature.startswith(b"CDF"):
            return read_hdf5_entry(path, name, is_netcdf=True)
        from scipy.io import netcdf_file

        require(signature != b"CDF\x05", f"{path} is CDF-5; convert it with `nccopy -k netCDF-4`")
        require_size(path.stat().st_size, MAX_FILE_BYTES, str(path), "bytes")
        stream.seek(0)
        with netcdf_file(stream, mmap=False) as file:
            variables = file.variables
            auxiliary = {
                key
                for each in (file, *variables.values())
                for key in list_auxiliary_names(vars(each))
            }
            coordinates = [
                Coordinate(key, each.dimensions[0], len(each.data), partial(_decode_variable, each))
                for key, each in variables.items()
                if each.data.ndim == 1 + (each.data.dtype.kind == "S")  # text has a length axis
            ]

            def load_table(variable: Any) -> Table:
                values = _decode_variable(variable)
                return attach_coordinates(values, variable.dimensions, coordinates)

            entries = {
                key: ArchiveEntry(
                    partial(load_table, variable),
                    variable.data.size <= 1 or variable.dimensions == (key,) or key in auxiliary,
                )
                for key, variable in variables.items()
                if variable.data.dtype.kind in "iuf"
            }
            return load_entry(entries, name, path)


def _decode_variable(variable: Any) -> Array:
    # SciPy sets a variable's netCDF attributes as Python attributes.
    return decode_packed_values(variable.data, vars(variable), is_netcdf=True)

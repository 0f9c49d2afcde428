"""Read a command's arrays and images, with the rows and columns that its options select."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from sparsefold.common.validation import require
from sparsefold.files.atomic import PathLike, split_path_selector
from sparsefold.files.selection import Ranges, Selection

if TYPE_CHECKING:
    from sparsefold.files.raster import Raster, RasterRows
    from sparsefold.files.tables import Table

Rows = Annotated[
    list[str] | None,
    Option(
        metavar="RANGES",
        help="The rows to read, such as 2: or 1,4:9, counted from 1 as in the file."
        " FILE=2: selects in another input.",
    ),
]
Columns = Annotated[
    list[str] | None, Option(metavar="RANGES", help="The columns to read, as for --rows.")
]
Transpose = Annotated[
    bool,
    Option("--transpose", help="Swap the first input's rows and columns; put a cube's bands last."),
]


def get_suffix(path: PathLike) -> str:
    return split_path_selector(path)[0].suffix.lower()


def is_array_file(path: PathLike | None) -> bool:
    """Return whether `path` is a medical or array file, but no ENVI raster, which may be .dat."""
    from sparsefold.files.arrays import SUFFIXES
    from sparsefold.files.medical import detect_format
    from sparsefold.files.sidecars import is_envi_data

    if path and detect_format(path):
        return True
    if not path or get_suffix(path) not in SUFFIXES:
        return False
    return get_suffix(path) != ".dat" or not is_envi_data(split_path_selector(path)[0])


class Inputs:
    """The files that a command reads. An option that names no file applies to the first."""

    def __init__(
        self,
        paths: Sequence[PathLike | None],
        rows: list[str] | None,
        columns: list[str] | None,
        transpose: bool = False,
    ) -> None:
        self.paths, self.transpose = [str(path) for path in paths if path], transpose
        self.rows, self.columns = self._parse_ranges(rows), self._parse_ranges(columns)
        self._cache: dict[str, Table] = {}

    def _parse_ranges(self, options: list[str] | None) -> dict[Path, Ranges]:
        ranges_by_file: dict[Path, Ranges] = {}
        for option in options or ():
            name, _, ranges = option.rpartition("=")
            file = Path(name or self.paths[0])
            require(
                file in map(Path, self.paths),
                f"{option}: {name} is no input of this command; use one of {', '.join(self.paths)}",
            )
            require(
                file not in ranges_by_file, f"{option}: join the ranges for one file, as in 1,4:9"
            )
            ranges_by_file[file] = Ranges(ranges)
        return ranges_by_file

    def get_selection(self, path: PathLike) -> Selection:
        prefix = "" if str(path) == self.paths[0] else f"{path}="
        return Selection(self.rows.get(Path(path)), self.columns.get(Path(path)), prefix)

    def is_transposed(self, path: PathLike) -> bool:
        return self.transpose and str(path) == self.paths[0]

    def require_no_selection(self, path: PathLike) -> None:
        selection = self.get_selection(path)
        require(
            not (selection.rows or selection.columns),
            f"{path} is no table, so drop --rows and --columns; select bands as in {path}:1:3",
        )

    def read_raw_table(self, path: PathLike, keep_sparse: bool = False) -> Table:
        """Read the selected rows and columns, including axis values. The result is cached.

        If a netCDF cube's first axis has band labels, that axis is moved to the end.
        """
        from sparsefold.files.arrays import read_table

        if str(path) not in self._cache:
            table = read_table(path, self.get_selection(path), keep_sparse)
            has_bands_first = table.values.ndim == 3 and table.labels and not table.titles
            if has_bands_first and not self.is_transposed(path):
                table = table.transpose()
            self._cache[str(path)] = table
        return self._cache[str(path)]

    def orient_table(self, path: PathLike, table: Table, width: int | None = None) -> Table:
        """Remove axis values and apply --transpose. `width` is the expected column count."""
        from sparsefold.files.arrays import remove_axis_values

        shape = (width, None) if self.is_transposed(path) else (None, width)
        table = remove_axis_values(table, str(path), self.get_selection(path), shape)
        return table.transpose() if self.is_transposed(path) else table

    def read_table(
        self, path: PathLike, width: int | None = None, keep_sparse: bool = False
    ) -> Table:
        """Read `path` and pass it through `orient_table`."""
        return self.orient_table(path, self.read_raw_table(path, keep_sparse), width)

    def open_raster_rows(self, path: PathLike) -> AbstractContextManager[RasterRows]:
        """Open an image or array for reading by rows. A large raster stays on disk."""
        from sparsefold.files.images import open_raster
        from sparsefold.files.raster import RasterRows

        if is_array_file(path):
            raster = self.read_raster(path)
            require(
                raster.pixels.ndim in (2, 3),
                f"{path} has shape {raster.pixels.shape}; save it as (height, width) or (height,"
                " width, bands)",
            )
            return nullcontext(RasterRows.from_raster(raster))
        self.require_no_selection(path)
        return open_raster(path)

    def read_raster(self, path: PathLike, mask: bool = False) -> Raster:
        """Read an image or array. With `mask`, an alpha channel that varies is the result."""
        from sparsefold.files import arrays, images
        from sparsefold.files.raster import Raster

        if not is_array_file(path):
            self.require_no_selection(path)
            return Raster(images.read_mask(path)) if mask else images.read_raster(path)
        is_table = get_suffix(path) in (*arrays.TEXT_SUFFIXES, ".xlsx")
        return Raster((self.read_table(path) if is_table else self.read_raw_table(path)).values)

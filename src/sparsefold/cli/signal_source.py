"""Stream measurements from a table, an array or a raster, and write results in the same layout."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.cli import common, problem
from sparsefold.cli.inputs import Inputs, get_suffix, is_array_file
from sparsefold.common.parallel import split_range
from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import Array, InputError, require
from sparsefold.files import array_output
from sparsefold.files.atomic import require_suffix
from sparsefold.files.georeferencing import Placement
from sparsefold.files.images import is_image_path
from sparsefold.files.tables import RowLabels
from sparsefold.signals import batch
from sparsefold.signals.labels import (
    LabeledArray,
    Labels,
    find_label_order,
    format_labels,
    is_serial_numbering,
    is_wavelength_axis,
    match_labels,
)

if TYPE_CHECKING:
    from sparsefold.files.cubes import Cube

BLOCK_ENTRIES = 400_000  # of x or y for each thread, that are solved and written at a time
MAP_SUFFIXES = (".tif", ".tiff")


def require_result_paths(*paths: Path | None) -> None:
    for path in filter(None, paths):
        require_suffix(path, (*array_output.SUFFIXES, *MAP_SUFFIXES))


class SignalSource(ExitStack):
    """The measurements Y of `solve` or `lasso`. As a context manager it closes a raster.

    After `pair_bands`, column `valid_columns[i]` of Y belongs to row `valid_rows[i]` of A.
    """

    def __init__(self, inputs: Inputs, path: str, joint: bool = False, scale: float = 1) -> None:
        super().__init__()
        require(0 < scale < math.inf, f"--scale must be positive and finite, got {scale}")
        self.inputs, self.path, self.joint, self.scale = inputs, path, joint, scale
        self.cube: Cube | None = None
        self.row_labels: RowLabels | None = None
        if not is_array_file(path) and is_image_path(path):
            from sparsefold.files.cubes import open_cube

            inputs.require_no_selection(path)
            require(
                not (joint or inputs.transpose),
                f"{path} is a raster with one signal per pixel; drop --joint and --transpose",
            )
            self.cube = self.enter_context(open_cube(path))

    def read_sensing(self, path: str, kind: str | None, length: str | None) -> LabeledArray:
        """Read A, pair its rows with the bands of Y, and return the rows that are used."""
        if kind:
            matrix = LabeledArray(problem.read_operator(self.inputs, path, kind, length, self.path))
        else:
            matrix = problem.read_matrix(self.inputs, path, *self._describe_bands())
        self.pair_bands(matrix)
        is_complete = len(self.valid_rows) == matrix.values.shape[0]
        return matrix if is_complete else batch.select_bands(matrix, self.valid_rows)

    def _describe_bands(self) -> tuple[Labels | None, int | None]:
        """Return the labels and the number of Y's bands, as far as Y alone determines them."""
        if self.cube:
            wavelengths = self.cube.wavelengths
            return self.cube.band_names if wavelengths is None else wavelengths, self.cube.shape[2]
        table = self.inputs.read_raw_table(self.path)
        table = table.transpose() if self.inputs.is_transposed(self.path) else table
        return table.titles, table.values.shape[-1] if table.values.ndim else None

    def pair_bands(self, matrix: LabeledArray) -> None:
        """Load Y, match its bands to the rows of `matrix`, and leave out the missing ones."""
        row_count, labels = matrix.values.shape[0], matrix.get_labels(0)
        band_labels = self._open_cube_rows(labels) if self.cube else self._load(row_count, labels)
        if band_labels is None or labels is None or is_serial_numbering(band_labels):
            self._require_band_count(matrix.values.shape)
        is_missing = self._find_missing_bands()
        require(
            not is_missing.all(),
            f"{self.path} has no valid value: it holds nan from row 0, column 0 to the end;"
            " check its nodata value",
        )
        rows = self._match_bands(band_labels, labels, is_missing, matrix.values.shape)
        if isinstance(matrix.values, np.ndarray):
            # A library's spectra often have different gaps; a cube loses the bands of any gap.
            has_gap = (np.any if self.cube else np.all)(np.isnan(matrix.values), axis=1)
            is_missing = is_missing | (has_gap[rows] & ~has_gap.all())
            if len(self.shape) > 2 and not self.joint and np.isrealobj(matrix.values):
                is_positive = (matrix.values > 0).all(1)
                is_missing |= self._find_zero_filled_bands(is_positive[rows], is_missing)
        columns = np.flatnonzero(~is_missing)
        require(len(columns), f"A is NaN in every valid band of {self.path}; check their bands")
        self.valid_columns = columns[np.argsort(rows[columns])]
        self.valid_rows = rows[self.valid_columns]

    def _open_cube_rows(self, labels: Labels | None) -> Labels | None:
        """Set up reading from the raster, and return its labels of the same kind as `labels`."""
        assert self.cube
        self.shape: tuple[int, ...] = self.cube.shape
        self._read: Callable[[slice], Array] = self.cube.read_rows
        names = self.cube.band_names
        if labels is None or not is_wavelength_axis(labels):
            return names
        if self.cube.wavelengths is None and is_wavelength_axis(names):
            return names
        return self.cube.wavelengths

    def _load(self, row_count: int, labels: Labels | None) -> Labels | None:
        """Set up reading from the table or array, and return its column titles."""
        table = problem.read_signal_table(self.inputs, self.path, row_count, labels)
        values = table.values.reshape(0, row_count) if table.values.shape == (0,) else table.values
        self.shape = np.atleast_1d(values).shape
        self.row_labels = table.labels
        is_single = len(self.shape) <= 1 + self.joint
        self._read = (values.reshape(1, *self.shape) if is_single else values).__getitem__
        return table.titles

    def _require_band_count(self, matrix_shape: tuple[int, ...]) -> None:
        is_matrix_transposed = (
            self.shape[-1] == matrix_shape[1] and matrix_shape[0] not in self.shape
        )
        if self.joint or is_matrix_transposed:
            batch.require_measurement_shape(self.shape, matrix_shape, self.joint, self.path)
        problem.require_width(self.inputs, self.path, self.shape, matrix_shape[0])

    def _find_missing_bands(self) -> Array:
        """Return the mask of bands without any value. Reading stops once all others have one."""
        is_missing = np.full(self.shape[-1], bool(self.signal_count))
        is_listed_bad = self.cube.bad_bands if self.cube else np.zeros_like(is_missing)
        for rows in self._split_rows(self.shape[-1]):
            is_missing &= batch.find_missing_bands(self._read(rows))
            if not (is_missing & ~is_listed_bad).any():
                break
        return is_missing

    def _find_zero_filled_bands(self, is_positive: Array, is_missing: Array) -> Array:
        """Return the bands that are 0 in every pixel although all spectra are positive there."""
        is_zero = np.ones(self.shape[-1], bool)
        for rows in self._split_rows(self.shape[-1]):
            if not (is_zero & is_positive & ~is_missing).any():
                break
            is_zero &= ~(np.abs(self._read(rows)) > 0).reshape(-1, len(is_zero)).any(0)
        return is_zero & is_positive & (not (is_zero | is_missing).all())

    def _match_bands(
        self,
        band_labels: Labels | None,
        labels: Labels | None,
        is_missing: Array,
        matrix_shape: tuple[int, ...],
    ) -> Array:
        """Return the row of A for each band of Y. A may have more bands than Y."""
        if band_labels is not None and labels is not None:
            rows = match_labels(labels, band_labels)
            is_unmatched = (rows < 0) & ~is_missing
            if not is_unmatched.any():
                return rows
            if is_wavelength_axis(labels) and is_wavelength_axis(band_labels):
                index = int(is_unmatched.argmax())
                option = f"{self.path}:FIRST:LAST" if self.cube else "--columns"
                raise InputError(
                    f"band {index + 1} of {self.path} is at {band_labels[index]}, but A has no"
                    f" unique row at that wavelength (it spans {labels[0]} to {labels[-1]});"
                    f" resample A to these bands, or select bands with {option}"
                )
            find_label_order(band_labels, labels, self.path, "A")  # raises unless they are serial
            self._require_band_count(matrix_shape)
        return np.arange(self.shape[-1])

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return self.shape[: -1 - self.joint]

    @property
    def signal_count(self) -> int:
        return math.prod(self.leading_shape)

    @property
    def layout(self) -> batch.BatchLayout:
        return batch.BatchLayout(self.leading_shape)

    @property
    def signal_names(self) -> list[str] | None:
        return [row[0] for row in self.row_labels] if self.row_labels and not self.joint else None

    @property
    def column_selection(self) -> Array | None:
        """`valid_columns`, or None if they are all the columns in order."""
        is_identity = np.array_equal(self.valid_columns, np.arange(self.shape[-1]))
        return None if is_identity else self.valid_columns

    def _split_rows(self, signal_length: int, block_multiple: int = 1) -> list[slice]:
        signal_length = max(signal_length, self.shape[-1])
        row_entries = signal_length * math.prod(self.shape[:-1][bool(self.leading_shape) :])
        block_rows = (
            max(BLOCK_ENTRIES * block_multiple // max(row_entries, 1), 1) * get_thread_count()
        )
        return split_range((*self.leading_shape, 1)[0] * bool(self.signal_count), block_rows)

    def is_streamed(self, signal_length: int) -> bool:
        """Return whether `iterate_blocks` yields more than one block."""
        return len(self._split_rows(signal_length)) > 1

    def read_signals(self, rows: slice = slice(None)) -> Array:
        """Return `rows` of the first axis as signals, (N, bands) or (N, snapshots, bands)."""
        y = self._read(rows).reshape(-1, *self.shape[-1 - self.joint :])
        if self.cube:  # a nodata value in any band that is used makes the pixel nodata
            y[np.isnan(y)[:, self.valid_columns].any(1)] = np.nan
        return y if self.scale == 1 else y * self.scale

    def iterate_blocks(
        self, signal_length: int, block_multiple: int = 1
    ) -> Iterator[tuple[slice, Array]]:
        """Yield the indices and the values of consecutive blocks of signals."""
        signals_per_row = math.prod(self.leading_shape[1:])
        for rows in self._split_rows(signal_length, block_multiple):
            indices = slice(rows.start * signals_per_row, rows.stop * signals_per_row)
            yield indices, self.read_signals(rows)

    def require_output_formats(self, output: Path, scores: Path | None) -> None:
        """Require that `output` can hold x, and `scores` one value for each signal."""
        self._require_format(output, len(self.shape))
        if scores:
            self._require_format(scores, len(self.leading_shape))

    def _require_format(self, path: Path, axis_count: int) -> None:
        """Require that `path` can hold a result with `axis_count` axes."""
        suffix, is_image = path.suffix.lower(), len(self.shape) == 3 and not self.joint
        require(
            is_image or suffix not in MAP_SUFFIXES,
            f"{path} needs Y as (height, width, bands), but {self.path} has shape {self.shape};"
            " use .npy or .csv",
        )
        require(
            axis_count < 3 or suffix not in array_output.DELIMITERS,
            f"{path} cannot hold three axes; use {'.tif, ' * is_image}.npy, .npz or .mat",
        )

    def write_solutions(
        self, path: Path, blocks: Iterable[Array], width: int, dtype: Any, names: Labels | None
    ) -> None:
        """Write consecutive blocks of x. In a TIFF, each entry of x is a band with its name."""
        if get_suffix(path) in MAP_SUFFIXES:
            require(np.dtype(dtype).kind == "f", f"{path} cannot hold x of {dtype}; use .npy")
            self._write_map(path, (x.reshape(-1, self.shape[1], width) for x in blocks), names)
            return
        shape = (*self.shape[:-1], width)
        with (
            array_output.open_array_writer(path, shape, dtype, "x", self.row_labels) as append,
            ThreadPoolExecutor(1) as writer,  # writes one block while the next is solved
        ):
            pending = writer.submit(object)  # a completed future
            for x in blocks:
                pending.result()
                pending = writer.submit(append, x.reshape(-1, width))
            pending.result()

    def write_scores(self, path: Path, scores: Array, name: str) -> None:
        """Write one value for each signal, as a column or as a map."""
        scores = scores.reshape(self.leading_shape or -1)
        if get_suffix(path) in MAP_SUFFIXES:
            self._write_map(path, [scores[..., None]], [name])
        else:
            is_column = scores.ndim == 1 and get_suffix(path) != ".npy"
            labels = None if self.joint else self.row_labels
            array_output.write_array(path, scores[:, None] if is_column else scores, name, labels)

    def print_report(
        self, as_json: bool, figures: dict[str, Any], summary: str, nodata_count: int
    ) -> None:
        """Print a command's report, with the numbers of nodata signals and excluded bands."""
        band_count = self.shape[-1] - len(self.valid_columns)
        if nodata_count:
            summary += f" Nodata: {common.format_count(nodata_count, 'signal')}."
        if band_count:
            summary += f" Left out as missing: {common.format_count(band_count, 'band')}."
        counts = {"nodata": nodata_count, "excluded_bands": band_count}
        common.print_report(as_json, figures | counts, summary)

    def _write_map(self, path: Path, blocks: Iterable[Array], names: Labels | None) -> None:
        from sparsefold.files.cubes import write_cube

        placement = self.cube.placement if self.cube else Placement()
        write_cube(path, self.shape[0], placement, blocks, format_labels(names))

"""The base class of fitted solvers: input validation, batching and results. It needs no PyTorch."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sparsefold.common.extras import report_missing_extras
from sparsefold.common.metrics import compute_squared_norms
from sparsefold.common.validation import (
    Array,
    InputError,
    get_result_dtype,
    is_complex,
    is_instance,
    require,
    require_finite,
)
from sparsefold.files.atomic import PathLike
from sparsefold.files.model_file import ModelFile
from sparsefold.operators.base import LinearOperator, Matrix
from sparsefold.runtime.model import Model
from sparsefold.signals import batch
from sparsefold.signals.labels import LabeledArray, SolverLabels
from sparsefold.signals.layout import (
    MAX_MAGNITUDE,
    convert_to_real_side,
    convert_to_side,
    flatten_images,
)
from sparsefold.signals.result import STATUSES, Result
from sparsefold.signals.scale_check import flag_scale_mismatch
from sparsefold.signals.settings import Settings
from sparsefold.solvers.batches import run_in_batches
from sparsefold.solvers.estimates import MAX_OK_ERROR, NODATA, Estimates
from sparsefold.solvers.planner import require_supported_call
from sparsefold.solvers.problem import SolveCall

SAFE_NORM = 1e15  # the square of a norm within 1e±15 neither overflows nor underflows in float32


class SolverBackend(NamedTuple):
    """`solve(y, side, estimates)` fills zeroed `estimates` from contiguous doubles."""

    solve: Callable[[Array, Array | None, Estimates], None]
    batch_size: int | None  # preferred signals per call, or None for the batch runner's default


class Solver(Model):
    """Recovers x from y = A x + noise, for the A that it was fitted to.

    `sparsefold.fit` and `sparsefold.load` create solvers. They pickle and are thread-safe.

    Parameters
    ----------
    file : ModelFile
        The matrix, settings and weights, as `save` writes them.

    Attributes
    ----------
    matrix : ndarray, sparse matrix or LinearOperator, shape (m, n)
        A, as it was passed to `fit`, without labels.
    settings : Settings
        The method, the algorithm and the constraints.
    """

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self.sensing: Array | LinearOperator = (
            file.operators["A"] if file.matrix is None else file.matrix
        )
        self.matrix: Any = self.sensing.matrix if isinstance(self.sensing, Matrix) else self.sensing
        self.settings: Settings = file.parse_settings(Settings)
        self.side_width = self.settings.side_width or self.matrix.shape[1]
        self._band_subset: tuple[bytes, Self] | None = None

    def __repr__(self) -> str:
        (m, n), settings = self.matrix.shape, self.settings
        description = settings.algorithm or f"{settings.layers} layers"
        return f"<Solver {settings.method} for {m}×{n}, {description}>"

    def _get_backend(self, device: str | None, snapshots: int | None) -> SolverBackend:
        raise NotImplementedError

    def _get_exportable_file(self) -> ModelFile:
        raise NotImplementedError

    @property
    def labels(self) -> SolverLabels:
        return SolverLabels(**self.file.settings.get("labels", {}))

    def store_labels(self, labels: SolverLabels) -> None:
        """Record `labels` in the model file, unless there are none."""
        if labels != SolverLabels():
            self.file = replace(self.file, settings=self.file.settings | {"labels": asdict(labels)})

    def solve(
        self,
        Y: Any,
        side: Any = None,
        *,
        joint: bool = False,
        device: str | None = None,
        out: Array | None = None,
        progress: bool | None = False,
    ) -> Result:
        """Recover the signals x from their measurements.

        Parameters
        ----------
        Y : array_like, shape (m,), (N, m) or (…, m)
            Measurements, such as a cube (height, width, bands). If Y and A both have labels, the
            bands are aligned by label. Bands that are NaN or masked in every signal are left out.
            A signal that is NaN or masked in every band gives NaN and the status "nodata".
            With an operator, the last axes may also be a layout of it, such as a k-space grid.
        side : array_like, shape (…, side width), optional
            Side information, required if and only if the solver was fitted with it. It may be
            complex, and its last axes may be the image shape of the operator or the basis.
        joint : bool, default False
            Y is (…, snapshots, m), and the snapshots of a scene share one support and one error.
        device : str, optional
            Solve in PyTorch on this device. A tensor on a GPU implies its own device.
        out : ndarray, optional
            Receives x, for example in a memory map. It must have the shape and dtype of x.
        progress : bool or None, default False
            Show a progress bar. None shows one only on a terminal.

        Returns
        -------
        Result
            Arrays with the leading axes of Y. They are tensors or lazy Dask arrays if Y is.

        Raises
        ------
        InputError
            If a shape or label does not match, Y holds any other non-finite value, a value lies
            outside 1e±30, or x overflows its dtype.
        """
        self.require_side(side)
        measurements = batch.align_measurements(Y, self.labels)
        if side is not None:
            operators = self.file.operators.values()
            side = flatten_images(side, [operator.signal_shape for operator in operators])
        if is_instance(measurements.values, "dask.array", "Array"):
            from sparsefold.signals.distributed import solve_lazily

            self._require_supported(is_lazy=True, is_joint=joint, has_out=out is not None)
            return solve_lazily(self, measurements, side, device)
        y, layout = batch.flatten_measurements(measurements, self.sensing, joint)
        if side is not None:
            side = layout.flatten_argument(side, "side", self.labels.side)
            side = convert_to_side(side, self.side_width, self.matrix, len(y))
        if out is not None:
            out = self._flatten_output(out, y, side, layout.leading_shape)
        valid_bands = layout.find_valid_bands(y, self.sensing)
        result = self.restrict_to_bands(valid_bands).solve_block(
            y,
            side,
            valid_bands=valid_bands,
            device=device or self._get_input_device(measurements.values),
            out=out,
            progress=progress,
        )
        return Result(*map(layout.restore_result, vars(result).values()))

    def solve_block(
        self,
        y: Array,
        side: Array | None,
        first_row: int = 0,
        *,
        valid_bands: Array | None = None,
        device: str | None = None,
        out: Array | None = None,
        progress: bool | None = False,
    ) -> Result:
        """Solve rows (N, m), or scenes (N, snapshots, m), that start at `first_row` of a batch.

        `valid_bands` are the columns of `y` that belong to the rows of A; by default, all.
        """
        (m, n), dtype = self.matrix.shape, self.get_output_dtype(y)
        snapshots = y.shape[1] if y.ndim == 3 else None
        settings, is_real_side = self.settings, False
        if side is not None and side.dtype.kind == "c" and not settings.complex_side:
            is_real_side = dtype.kind != "c" or bool(settings.experts)
        splits_y = dtype.kind == "c" and not self._takes_complex
        if snapshots or splits_y or is_real_side:
            self._require_supported(
                is_joint=bool(snapshots),
                splits_y=splits_y,
                has_unexpected_complex_side=is_real_side,
            )
        operators = self.file.operators
        if "basis" in operators and "A" in operators and valid_bands is None:  # x is an image
            operators["A"].check_measurements(y.reshape(-1, m), "Y")
        backend = self._get_backend(device, snapshots)
        x = np.zeros((*y.shape[:-1], n), dtype) if out is None else out
        estimates = Estimates.allocate_for(x.reshape(len(y), snapshots * n) if snapshots else x)
        is_nodata = np.zeros(len(y), bool)
        is_plain_matrix = isinstance(self.matrix, np.ndarray) and not self.settings.experts
        checks_scale = self.settings.sum_to_one and is_plain_matrix and not snapshots

        def solve_chunk(rows: slice) -> None:
            start, chunk_estimates = first_row + rows.start, estimates.select(rows)
            if out is not None:
                out[rows] = 0
            chunk, is_nodata[rows] = batch.extract_valid_rows(y[rows], valid_bands, start)
            chunk, chunk_side = chunk.reshape(len(chunk), -1), None
            if side is not None:
                chunk_side = batch.replace_nodata_rows(side[rows], is_nodata[rows], 0)
                _require_magnitude_in_range(chunk_side, "side", start)
                if is_real_side:
                    chunk_side = (np.abs if settings.nonnegative else convert_to_real_side)(
                        chunk_side
                    )
            _require_magnitude_in_range(chunk, "Y", start)
            if splits_y:
                self._solve_parts(backend, chunk, chunk_side, chunk_estimates)
            else:  # y = 0 gives x = 0, unless x must sum to 1
                is_active = ~is_nodata[rows] if settings.sum_to_one else chunk.any(1)
                self._run_backend(backend, chunk, chunk_side, chunk_estimates, is_active)
            if checks_scale:
                flag_scale_mismatch(self.matrix, chunk, chunk_estimates)
            batch.require_representable(
                chunk_estimates.x, chunk_estimates.error < MAX_OK_ERROR, start
            )

        run_in_batches(solve_chunk, len(y), (m, n * (snapshots or 1)), progress, backend.batch_size)
        if is_nodata.any():
            x[is_nodata] = estimates.error[is_nodata] = np.nan
            estimates.cause[is_nodata] = NODATA
        is_ok = estimates.error < MAX_OK_ERROR
        status = STATUSES[estimates.cause * ~is_ok]
        return Result(x, estimates.error.astype(x.real.dtype), is_ok, status, estimates.iterations)

    def _require_supported(self, **call: Any) -> None:
        """Let the planner refuse a call with these fields of `SolveCall`."""
        settings = self.settings
        require_supported_call(
            SolveCall(
                is_trained=bool(settings.experts) or not settings.algorithm,
                is_learned=bool(settings.experts),
                is_constrained=settings.nonnegative or settings.sum_to_one,
                **call,
            )
        )

    def require_side(self, side: Any) -> None:
        """Raise `InputError` unless `side` is given exactly when the solver was fitted with it."""
        require(
            (side is not None) == self.settings.side,
            f"side is None, but this solver needs side information of shape (N, {self.side_width});"
            " pass side"
            if self.settings.side
            else "side was passed, but this solver takes no side information;"
            " omit side, or pass side to fit",
        )

    @report_missing_extras()
    def export(self, path: PathLike) -> None:
        """Write the solver as an ONNX file. This needs the extra `train`.

        The graph maps `y` (N, m), and `side` if the solver reads it, to `x` (N, n) and `error`
        (N, 1). All are float32, and N is free.

        Parameters
        ----------
        path : str or PathLike
            The file to write. It is replaced atomically.

        Raises
        ------
        InputError
            If ONNX cannot express the solver's algorithm, or `path` is a file of another type.
        """
        from sparsefold.runtime.eager import use_torch_defaults
        from sparsefold.runtime.standalone import write_onnx

        with use_torch_defaults():
            file = self._get_exportable_file()
        write_onnx(file, path, self.settings.passes)

    @property
    def _takes_complex(self) -> bool:
        return self.settings.complex or self.matrix.dtype.kind == "c"

    def get_output_dtype(self, y: Array) -> np.dtype[Any]:
        """Return the dtype of x for measurements `y`."""
        dtype = np.result_type(get_result_dtype(y), "F" if self.settings.complex else "f")
        return np.finfo(dtype).dtype if self._takes_complex and not self.settings.complex else dtype

    def _flatten_output(
        self, out: Array, y: Array, side: Array | None, leading_shape: tuple[int, ...]
    ) -> Array:
        """Validate `out`, and return a view of it with one row per signal."""
        row_shape, dtype = (*y.shape[1:-1], self.matrix.shape[1]), self.get_output_dtype(y)
        expected_shape = (*leading_shape, *row_shape)
        require(
            out.shape in (expected_shape, (len(y), *row_shape)) and out.dtype == dtype,
            f"out must be {expected_shape} {dtype}, got {out.shape} {out.dtype}",
        )
        require(
            not _shares_storage(out, y) and not _shares_storage(out, side),
            "out overlaps Y or side; pass a separate array or file",
        )
        require(
            out.ndim <= 2 or out.flags.c_contiguous,
            f"out has {out.ndim} axes, so it must be C-contiguous; got strides {out.strides}",
        )
        return out.reshape(len(y), *row_shape)

    def restrict_to_bands(self, rows: Array | None) -> Self:
        """Return this solver for the ascending `rows` of A. The latest subset is cached."""
        band_count, cached = self.matrix.shape[0], self._band_subset
        if rows is None or len(rows) == band_count:
            return self
        if cached is None or cached[0] != rows.tobytes():
            self._require_supported(missing_bands=np.setdiff1d(np.arange(band_count), rows))
            matrix = batch.select_bands(LabeledArray(self.sensing), rows).values
            if isinstance(matrix, LinearOperator):
                # The product has lost any structure for which the algorithm was chosen.
                settings = self.file.settings | {"algorithm": "auto"}
                operators = self.file.operators | {"A": matrix}
                file = replace(self.file, settings=settings, operators=operators)
            else:
                file = replace(self.file, matrix=matrix)
            cached = self._band_subset = rows.tobytes(), type(self)(file)
        return cached[1]

    def _solve_parts(
        self, backend: SolverBackend, y: Array, side: Array | None, estimates: Estimates
    ) -> None:
        """Solve the real and imaginary parts of complex `y` separately, with a real solver."""
        real, imaginary = (Estimates.allocate_for(x) for x in (estimates.x.real, estimates.x.imag))
        for part, part_estimates in ((np.real, real), (np.imag, imaginary)):
            # The default solver fits the gain of real side information, so both parts can use it.
            is_shared = self.settings.algorithm and not is_complex(side)
            part_side = side if side is None or is_shared else part(side)
            self._run_backend(backend, part(y), part_side, part_estimates, part(y).any(1))
        energies = [
            compute_squared_norms(part(y).astype(float)) + 1e-300 for part in (np.real, np.imag)
        ]
        squared_errors = np.square([real.error, imaginary.error])
        estimates.error[:] = np.sqrt(np.average(squared_errors, 0, energies))
        estimates.cause[:] = np.where(real.error > imaginary.error, real.cause, imaginary.cause)
        estimates.iterations[:] = real.iterations + imaginary.iterations

    def _run_backend(
        self,
        backend: SolverBackend,
        y: Array,
        side: Array | None,
        estimates: Estimates,
        is_active: Array,
    ) -> None:
        """Pass the rows where `is_active` to `backend`, as contiguous doubles."""
        settings = self.settings
        dtype = complex if settings.complex else float
        if not is_active.any():
            return
        rows = slice(None) if is_active.all() else np.flatnonzero(is_active)
        y = np.ascontiguousarray(y[rows], complex if self._takes_complex else float)
        if side is not None:
            is_complex_side = settings.complex_side or (settings.complex and not settings.experts)
            side = np.ascontiguousarray(side[rows], complex if is_complex_side else float)
        if is_active.all() and estimates.x.dtype == dtype and estimates.x.flags.c_contiguous:
            backend.solve(y, side, estimates)
            return
        buffer = Estimates.allocate_for(np.zeros((len(y), estimates.x.shape[1]), dtype))
        backend.solve(y, side, buffer)
        with np.errstate(over="ignore"):  # `require_representable` reports an overflow
            estimates.update(rows, buffer)


def _shares_storage(out: Array, source: Array | None) -> bool:
    """Return whether two arrays share memory, or map the same file."""
    if source is None:
        return False
    first, second = (_get_mapped_path(array) for array in (out, source))
    return np.shares_memory(out, source) or bool(first and second and first.samefile(second))


def _get_mapped_path(array: Any) -> Path | None:
    while array is not None and not getattr(array, "filename", None):
        array = getattr(array, "base", None)
    return Path(array.filename) if array is not None and Path(array.filename).exists() else None


def _require_magnitude_in_range(rows: Array, name: str, first_row: int) -> None:
    if rows.dtype.kind not in "fc":
        return
    with np.errstate(all="ignore"):
        norms = np.sqrt(compute_squared_norms(rows), dtype=float)
    suspects = np.flatnonzero(~((norms > 1 / SAFE_NORM) & (norms < SAFE_NORM)))
    if not len(suspects):
        return
    peaks = np.abs(rows[suspects]).max(1).astype(float)
    is_invalid = (peaks != 0) & ~((peaks > 1 / MAX_MAGNITUDE) & (peaks < MAX_MAGNITUDE))
    if is_invalid.any():
        row = int(suspects[is_invalid.argmax()])
        require_finite(rows[row : row + 1], name, first_row + row)
        raise InputError(
            f"row {first_row + row} of {name} has the magnitude {peaks[is_invalid.argmax()]:.0e};"
            " change its units to lie within 1e±30"
        )

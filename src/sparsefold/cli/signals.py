"""`sparsefold fit` and `sparsefold solve`."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from sparsefold.cli import common, problem
from sparsefold.cli.inputs import Columns, Inputs, Rows, Transpose, is_array_file
from sparsefold.cli.outputs import manage_checkpoint, require_writable
from sparsefold.common.validation import Array, require
from sparsefold.signals.labels import LabeledArray

if TYPE_CHECKING:
    from sparsefold.cli.signal_source import SignalSource
    from sparsefold.signals.solver import Solver
    from sparsefold.solvers.estimates import Status


Noise = Annotated[float | None, Option(help="The noise's standard deviation, in units of y.")]


def fit_solver(
    matrix: problem.MatrixPath,
    output: common.Output,
    operator: problem.OperatorKind = None,
    length: problem.Length = None,
    method: Annotated[str | None, Option(help="A published method, such as lista-ss.")] = None,
    layers: Annotated[int | None, Option(help="A fixed number of layers per signal.")] = None,
    density: Annotated[float | None, Option(help="The fraction of non-zero entries.")] = None,
    snr_db: Annotated[float | None, Option(help="The SNR; inf is noiseless.")] = None,
    noise: Noise = None,
    codes: Annotated[str | None, Option(help="Example signals, sparse or not, (N, n).")] = None,
    side: Annotated[str | None, Option(help="The codes' side information, any width.")] = None,
    with_side: Annotated[bool, Option("--with-side", help="Simulate side information.")] = False,
    measurements: Annotated[str | None, Option(help="Example measurements, (N, m).")] = None,
    basis: problem.Basis = None,
    groups: problem.GroupLabels = None,
    sum_to_one: problem.SumToOne = False,
    joint: Annotated[bool, Option("--joint", help="Fit for solve --joint.")] = False,
    nonnegative: Annotated[bool | None, Option("--nonnegative/--signed", help="x ≥ 0.")] = None,
    complex: Annotated[bool, Option("--complex", help="x is complex, though A is real.")] = False,
    lam: Annotated[float | None, Option(help="The penalty of ista, fista or sita.")] = None,
    norm: Annotated[int, Option(help="The norm of an EBT method's error, 1 or 2.")] = 2,
    steps: common.Steps = None,
    minutes: common.Minutes = None,
    learning_rate: Annotated[float, Option(help="For thresholds and step sizes.")] = 0.03,
    rows: Rows = None,
    columns: Columns = None,
    transpose: Transpose = False,
    seed: common.Seed = 0,
    device: common.TrainingDevice = "cpu",
    as_json: common.Json = False,
) -> None:
    """Fit a solver for y = A x + noise. --codes, --method and --layers train; rerun to resume.

    Example: sparsefold fit A.npy --density 0.1 -o radar.sfold
    """
    import sparsefold
    from sparsefold.files.model_file import require_same_kind

    inputs = Inputs(
        [matrix, codes, side, measurements, groups, _get_basis_path(basis)],
        rows,
        columns,
        transpose,
    )
    require_writable([output], inputs.paths)
    require_same_kind(output, "signals")
    problem.require_use_for_length(length, operator, basis)
    start_time = time.perf_counter()
    if operator:
        A = LabeledArray(problem.read_operator(inputs, matrix, operator, length))
    else:
        A = problem.read_matrix(inputs, matrix)
    X, Y = (
        problem.attach_labels(inputs.read_table(path, A.values.shape[axis])) if path else None
        for path, axis in ((codes, 1), (measurements, 0))
    )
    code_names = X.get_labels(0) if X else None
    W = problem.order_rows(inputs.read_table(side, A.values.shape[1]), code_names) if side else None
    with manage_checkpoint(output) as checkpoint:
        solver = sparsefold.fit(
            A,
            method=method,
            layers=layers,
            density=density,
            snr_db=snr_db,
            noise=noise,
            codes=X,
            side=with_side if W is None else W,
            measurements=Y,
            nonnegative=nonnegative,
            complex=complex,
            lam=lam,
            norm=norm,
            steps=steps,
            minutes=minutes,
            learning_rate=learning_rate,
            seed=seed,
            device=device,
            checkpoint=checkpoint,
            sum_to_one=sum_to_one,
            joint=joint,
            **problem.read_structure(inputs, basis, length, groups),
        )
        solver.save(output)
    seconds, settings = time.perf_counter() - start_time, solver.settings
    nmse, candidates = settings.validation_db, settings.candidates or {}
    summary = f"Wrote {output} in {seconds:.1f} s: {settings.algorithm or settings.method}"
    test_set = "held-out examples" if codes else "simulated signals"
    summary += "." if nmse is None else f", NMSE {nmse} dB on {test_set}."
    summary += "".join(f"\n  {name:18} {score:6.1f} dB" for name, score in candidates.items())
    figures = {"seconds": seconds, "validation_nmse_db": nmse, "algorithm": settings.algorithm}
    common.print_report(as_json, figures | {"candidates": candidates}, summary)


def _get_basis_path(basis: str | None) -> str | None:
    return basis if is_array_file(basis) else None


def solve_signals(
    model: Annotated[str, Argument(metavar="MODEL", help="A .sfold file, or the matrix A itself.")],
    measurements: problem.MeasurementsPath,
    output: common.Output,
    side: Annotated[str | None, Option(help="Side information, a row for each signal.")] = None,
    errors: Annotated[Path | None, Option(help="Also write each signal's error estimate.")] = None,
    plot: Annotated[Path | None, Option(help="Plot the first signals and the worst.")] = None,
    joint: Annotated[
        bool, Option("--joint", help="Y is (N, snapshots, m); snapshots share a support.")
    ] = False,
    operator: problem.OperatorKind = None,
    length: problem.Length = None,
    noise: Noise = None,
    nonnegative: problem.Nonnegative = False,
    basis: problem.Basis = None,
    groups: problem.GroupLabels = None,
    sum_to_one: problem.SumToOne = False,
    scale: problem.Scale = 1,
    strict: common.Strict = False,
    rows: Rows = None,
    columns: Columns = None,
    transpose: Transpose = False,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Recover signals. From .npy or a raster to .npy or .tif, the files may exceed memory.

    With A in place of a model, --operator to --sum-to-one describe the problem, as for `fit`.

    Example: sparsefold solve radar.sfold Y.csv -o X.csv
    """
    import sparsefold
    from sparsefold.cli.signal_source import SignalSource, require_result_paths
    from sparsefold.loading import locate_model

    is_matrix = is_array_file(model)
    model_path = model if is_matrix else locate_model(model)
    paths = [measurements, side, model_path, groups, _get_basis_path(basis)]
    inputs = Inputs(paths, rows, columns, transpose)
    require_result_paths(output, errors)
    require_writable([output, errors, plot], inputs.paths)
    with SignalSource(inputs, measurements, joint, scale) as source:
        solver: Solver
        if is_matrix:
            problem.require_use_for_length(length, operator, basis)
            solver = sparsefold.fit(
                source.read_sensing(model, operator, length),
                side=bool(side),
                noise=noise,
                nonnegative=nonnegative,
                sum_to_one=sum_to_one,
                joint=joint,
                **problem.read_structure(inputs, basis, length, groups),
            )
        else:
            has_fit_option = operator or length or basis or groups or sum_to_one or nonnegative
            require(
                noise is None and not has_fit_option,
                f"{model} is already fitted; give --noise, --nonnegative, --operator, --length,"
                " --basis, --groups and --sum-to-one to fit",
            )
            solver = common.load_model(model, "signals")
            solver.require_side(side)
            source.pair_bands(LabeledArray(solver.matrix, (solver.labels.rows, None)))
            solver = solver.restrict_to_bands(source.valid_rows)
        side_rows = _read_side(inputs, side, source, solver) if side else None
        start_time = time.perf_counter()
        counts, failed_rows = _solve_and_write(
            source, solver, side_rows, output, errors, plot, device
        )
    _report_statuses(source, counts, failed_rows, time.perf_counter() - start_time, as_json)
    if failed_rows:
        common.exit_after_failures(strict)


def _read_side(inputs: Inputs, path: str, source: SignalSource, solver: Solver) -> Array:
    from sparsefold.signals.layout import convert_to_side

    side = problem.read_signal_argument(inputs, path, solver.side_width, source.signal_names)
    rows = source.layout.flatten_argument(side, path, solver.labels.side)
    return convert_to_side(rows, solver.side_width, solver.matrix, source.signal_count, path)


def _solve_and_write(
    source: SignalSource,
    solver: Solver,
    side: Array | None,
    output: Path,
    errors: Path | None,
    plot: Path | None,
    device: str | None,
) -> tuple[Counter[Status], list[int]]:
    """Return the count of each status other than ok, and the first rows that failed."""
    from sparsefold.common.progress import open_progress_bar

    source.require_output_formats(output, errors)
    n, signal_plot = solver.matrix.shape[1], None
    if plot:
        from sparsefold.signals.plot import SignalPlot

        signal_plot = SignalPlot(plot, getattr(solver.matrix, "signal_shape", (n,)))
    dtype = solver.get_output_dtype(source.read_signals(slice(0, 1)))
    error_blocks, counts, failed_rows = [np.empty(0, np.finfo(dtype).dtype)], Counter[Any](), []

    def solve_blocks() -> Iterator[Array]:
        for rows, y in source.iterate_blocks(n):
            result = solver.solve_block(
                y,
                None if side is None else side[rows],
                rows.start,
                valid_bands=source.column_selection,
                device=device,
            )
            if signal_plot:
                signal_plot.add_results(result, rows.start)
            if errors:
                error_blocks.append(result.error)
            counts.update(result.status[~result.ok])
            is_failed = ~result.ok & (result.status != "nodata")
            failed_rows.extend((rows.start + np.flatnonzero(is_failed)).tolist())
            del failed_rows[common.MAX_LISTED_FAILURES :]
            update_progress(rows.stop / source.signal_count, "")
            yield result.x

    with open_progress_bar("Solving", None if source.is_streamed(n) else False) as update_progress:
        source.write_solutions(output, solve_blocks(), n, dtype, solver.labels.columns)
    if errors:
        source.write_scores(errors, np.concatenate(error_blocks), "error")
    if signal_plot:
        signal_plot.save()
    return counts, failed_rows


def _report_statuses(
    source: SignalSource,
    counts: Counter[Status],
    failed_rows: list[int],
    seconds: float,
    as_json: bool,
) -> None:
    from sparsefold.solvers.estimates import Status

    nodata_count = counts.pop(Status.NODATA, 0)
    figures = {"signals": source.signal_count, "failed": counts.total(), "seconds": seconds}
    signals = common.format_count(source.signal_count, "signal")
    summary = f"Solved {signals} in {seconds:.2f} s; {counts.total():,} failed."
    source.print_report(as_json, figures, summary, nodata_count)
    if failed_rows:
        indices = np.transpose(np.unravel_index(failed_rows, source.leading_shape or 1)).tolist()
        noun = "pixels" if len(source.leading_shape) > 1 else "rows"
        common.print_failures(
            noun, [tuple(index) if index[1:] else index[0] for index in indices], counts
        )

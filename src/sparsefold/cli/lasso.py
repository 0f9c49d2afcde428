"""`sparsefold lasso`."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from sparsefold.cli import common, problem
from sparsefold.cli.inputs import Columns, Inputs, Rows, Transpose
from sparsefold.cli.outputs import require_writable
from sparsefold.common.validation import Array, require

BLOCK_MULTIPLE = 8  # of the block size of `solve`, because each block repeats the set-up for A


def solve_lasso(
    matrix: problem.MatrixPath,
    measurements: problem.MeasurementsPath,
    output: common.Output,
    lam: Annotated[float, Option(help="The penalty λ.")],
    operator: problem.OperatorKind = None,
    length: problem.Length = None,
    nonnegative: problem.Nonnegative = False,
    weights: Annotated[str | None, Option(help="A file with a weight per entry or group.")] = None,
    groups: problem.GroupLabels = None,
    start: Annotated[str | None, Option(help="The initial x, (n,) or (N, n).")] = None,
    side: Annotated[str | None, Option(help="Adds λ‖x − side‖₁; (N, n).")] = None,
    tol: Annotated[
        float, Option(help="The duality gap to reach, relative to the objective.")
    ] = 1e-4,
    max_iterations: Annotated[int, Option(help="The iteration limit per signal.")] = 20_000,
    gaps: Annotated[Path | None, Option(help="Also write each signal's duality gap.")] = None,
    scale: problem.Scale = 1,
    strict: common.Strict = False,
    rows: Rows = None,
    columns: Columns = None,
    transpose: Transpose = False,
    as_json: common.Json = False,
) -> None:
    """Minimise ½‖A x − y‖² + λ‖x‖₁ for each signal.

    Example: sparsefold lasso A.npy Y.csv --lam 0.1 -o X.csv
    """
    import sparsefold
    from sparsefold.cli.signal_source import SignalSource, require_result_paths
    from sparsefold.signals.batch import extract_valid_rows

    inputs = Inputs([measurements, matrix, weights, groups, start, side], rows, columns, transpose)
    require_result_paths(output, gaps)
    require_writable([output, gaps], inputs.paths)
    problem.require_use_for_length(length, operator)
    with SignalSource(inputs, measurements, scale=scale) as source:
        A = source.read_sensing(matrix, operator, length)
        source.require_output_formats(output, gaps)
        n, atom_names = A.values.shape[1], A.get_labels(1)

        def read_per_signal(path: str | None, may_be_shared: bool = False) -> Any:
            if not path:
                return None
            argument = problem.read_signal_argument(inputs, path, n, source.signal_names)
            values = source.layout.flatten_argument(argument, path, atom_names)
            values = np.ravel(values) if may_be_shared and values.shape[:-1] == (1,) else values
            require(
                values.ndim == 1 or len(values) == source.signal_count,
                f"{path} has shape {values.shape}; give it one row for each signal,"
                f" {(source.signal_count, n)}",
            )
            return values

        side_rows, initial_x = read_per_signal(side), read_per_signal(start, may_be_shared=True)
        options: dict[str, Any] = {
            name: problem.read_vector(inputs, path)
            for name, path in (("weights", weights), ("groups", groups))
            if path
        }
        options |= {"tol": tol, "max_iterations": max_iterations, "nonnegative": nonnegative}
        gap_blocks, counts = [], Counter[str]()

        def solve_blocks() -> Iterator[Array]:
            blocks = source.iterate_blocks(n, BLOCK_MULTIPLE)
            for rows, y in (
                blocks if source.signal_count else [(slice(0, 0), source.read_signals())]
            ):
                y, is_nodata = extract_valid_rows(y, source.column_selection, rows.start)
                w, x0 = (a if np.ndim(a) < 2 else a[rows] for a in (side_rows, initial_x))
                result = sparsefold.lasso(A, y, lam, w, start=x0, **options)
                counts.update(
                    failed=int(np.sum(~result.ok & ~is_nodata)), nodata=int(is_nodata.sum())
                )
                result.x[is_nodata] = result.gap[is_nodata] = np.nan
                gap_blocks.append(result.gap)
                yield result.x

        start_time, solutions = time.perf_counter(), solve_blocks()
        first = next(solutions)
        source.write_solutions(output, chain([first], solutions), n, first.dtype, atom_names)
        seconds, all_gaps = time.perf_counter() - start_time, np.concatenate(gap_blocks)
        if gaps:
            source.write_scores(gaps, all_gaps, "gap")
    failed_count, largest_gap = counts["failed"], float(np.nanmax(all_gaps, initial=0))
    figures = {"signals": source.signal_count, "failed": failed_count, "largest_gap": largest_gap}
    signals = common.format_count(source.signal_count, "signal")
    summary = f"Solved {signals} in {seconds:.2f} s, to a gap of {largest_gap:.1e}."
    source.print_report(as_json, figures | {"seconds": seconds}, summary, counts["nodata"])
    if failed_count:
        print(
            f"{failed_count:,} are short of --tol {tol:g}; raise --max-iterations or --lam.",
            file=sys.stderr,
        )
        common.exit_after_failures(strict)

"""Shared infrastructure of the experiments: cached results, tables and figures."""

import csv
import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sparsefold.common.validation import InputError, require
from sparsefold.files.atomic import report_read_errors, write_atomically
from sparsefold.files.checkpoints import remove_checkpoints
from sparsefold.files.text import escape_spreadsheet_text
from sparsefold.runtime.eager import seed_generator, use_torch_defaults
from sparsefold.training.trainer import TrainingConfig


@dataclass(frozen=True)
class ResultTable:
    """One table of an experiment. Its fields are the keys that `reproduce --json` prints."""

    name: str
    caption: str
    header: list[str]
    rows: list[list[Any]]
    digits: str = ".2f"  # format specification of the float cells

    def format_markdown(self) -> str:
        def format_cell(cell: Any) -> str:
            if isinstance(cell, float | np.floating):
                return format(cell, self.digits)
            return "" if cell is None else re.sub(r"[\\`*<>|\[\]&]", r"\\\g<0>", str(cell))

        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"{self.caption}\n\n" + "".join(
            f"| {' | '.join(map(format_cell, row))} |\n" for row in lines
        )


@dataclass
class Experiment:
    """The settings of one run. `seconds` accumulates the compute time of its results."""

    name: str
    output_directory: Path
    data_directory: Path | None
    quick: bool
    seed: int
    device: str
    seconds: float = field(default=0.0, init=False)

    def select_size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def create_rng(self, stream: int) -> np.random.Generator:
        """Return the generator number `stream`, which is independent of those of training steps."""
        return np.random.default_rng([self.seed, stream, 7])

    def get_data_directory(self, contents: str) -> Path:
        if self.data_directory is None or not self.data_directory.is_dir():
            raise InputError(
                f"{self.name} needs --data, a directory of {contents}; got {self.data_directory}"
            )
        return self.data_directory

    def load_or_compute(self, name: str, compute_result: Callable[[TrainingConfig], Any]) -> Any:
        """Return the cached result `name`, or call `compute_result` and cache its JSON value.

        `compute_result` receives a TrainingConfig with the seed, device and checkpoint path set.
        """
        path = self.output_directory / "cells" / f"{name}.json"
        run_settings = {"experiment": self.name, "seed": self.seed, "quick": self.quick}
        run_settings["data"] = self.data_directory.resolve().name if self.data_directory else None
        if not path.exists():
            print(f"{self.name}: {name}", file=sys.stderr)
            stem = f"{name}.{self.seed}{'.quick' if self.quick else ''}"
            checkpoint = path.with_name(f"{stem}.checkpoint")
            config = TrainingConfig(
                0, seed=self.seed, device=self.device, checkpoint=checkpoint, title=name
            )
            start_time = time.perf_counter()
            with use_torch_defaults(), seed_generator(self.seed):
                record = run_settings | {"result": compute_result(config)}
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(
                    json.dumps(record | {"seconds": time.perf_counter() - start_time})
                )
            remove_checkpoints(checkpoint)
        with report_read_errors(path, "result"):
            record = json.loads(path.read_text())
            for key, value in run_settings.items():
                require(
                    record[key] == value,
                    f"{self.output_directory} was made with {key} {record[key]}, not {value};"
                    " choose another output directory",
                )
            self.seconds += record["seconds"]
            return record["result"]

    @contextmanager
    def open_figure(self, name: str, rows: int, columns: int) -> Iterator[Any]:
        """Yield a grid of axes, and save the figure."""
        figure = Figure((4 * columns, 3.2 * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False)
        with write_atomically(self.output_directory / f"{name}.png") as temporary_path:
            figure.savefig(temporary_path, dpi=90)

    def write_tables(self, tables: list[ResultTable]) -> None:
        for table in tables:
            path = self.output_directory / f"{table.name}.csv"
            with (
                write_atomically(path) as temporary_path,
                temporary_path.open("w", newline="", encoding="utf-8") as file,
            ):
                csv.writer(file).writerows(
                    [escape_spreadsheet_text(c) if isinstance(c, str) else c for c in row]
                    for row in [table.header, *table.rows]
                )
        suffix = " (quick)" if self.quick else ""
        footer = f"Seed {self.seed}; {self.seconds / 60:.1f} minutes{suffix}.\n"
        with write_atomically(self.output_directory / "tables.md") as temporary_path:
            temporary_path.write_text(
                "\n".join([*(t.format_markdown() for t in tables), footer]), encoding="utf-8"
            )

"""Options and output that several commands share."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Exit, Option

from sparsefold.common.validation import require

if TYPE_CHECKING:
    from sparsefold.solvers.estimates import Status

MAX_LISTED_FAILURES = 10  # signals or images that a report names
EXIT_SIGNALS_FAILED = 3  # the exit code under --strict

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A .sfold file, or a shipped model's name.")
]
Output = Annotated[Path, Option("--output", "-o", help="The output path.")]
Json = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 3 if any signal or image failed.")]
Seed = Annotated[int, Option(help="The random seed.")]
Steps = Annotated[int | None, Option(help="Stop training after this many steps.")]
Minutes = Annotated[float | None, Option(help="Stop training after this many minutes.")]
TrainingDevice = Annotated[str, Option(help="The PyTorch device for training: cpu or cuda.")]
Device = Annotated[str | None, Option(help="Run in PyTorch on this device, such as cuda.")]


def load_model(name: str, job: str) -> Any:
    """Load the model `name`, which must be one for `job`."""
    from sparsefold.files.model_file import JOBS
    from sparsefold.loading import load

    model = load(name)
    require(model.file.job == job, f"{name} is {JOBS[model.file.job]}; pass {JOBS[job]}")
    return model


def format_count(number: int, noun: str) -> str:
    """Format a count with its noun: "1 band", "1,200 bands"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_failures(noun: str, names: Sequence[object], counts: Counter[Status]) -> None:
    """Print the first `names` of the items that failed, and the remedy for each status."""
    listed = ", ".join(map(str, names[:MAX_LISTED_FAILURES]))
    listed += ", …" * (counts.total() > MAX_LISTED_FAILURES)
    print(f"Do not trust {noun} {listed} (counting from 0).", file=sys.stderr)
    for status, count in counts.most_common():
        print(f"{count:,} {status}: {status.remedy}.", file=sys.stderr)


def exit_after_failures(strict: bool) -> NoReturn:
    raise Exit(EXIT_SIGNALS_FAILED if strict else 0)


def print_report(as_json: bool, figures: dict[str, Any], summary: str) -> None:
    print(json.dumps(figures) if as_json else summary)

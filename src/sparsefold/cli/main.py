"""The `sparsefold` command."""

import io
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from sparsefold import __version__
from sparsefold.cli import images, lasso, models, reconstruct, restore, signals, surfaces, upsample
from sparsefold.common.extras import MissingExtraError, report_missing_extras
from sparsefold.common.validation import IdentifiabilityWarning, InputError

app = Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": models.run_demo,
    "fit": signals.fit_solver,
    "solve": signals.solve_signals,
    "lasso": lasso.solve_lasso,
    "reconstruct": reconstruct.reconstruct_images,
    "restore": restore.restore_images,
    "upsample": upsample.upsample_image,
    "normals": surfaces.estimate_normals,
    "lights": surfaces.estimate_lights,
    "reproduce": models.reproduce_experiment,
    "info": models.describe_model,
    "export": models.export_model,
}
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(images.app, name="image")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"sparsefold {__version__}")
        raise Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Recover signals and images from too few measurements.

    Example: sparsefold demo

    Exit codes: 0 done, 1 bad input or files, 2 bad usage, 3 signals failed under --strict,
    130 interrupted, 143 terminated.
    """


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows, a pipe uses a legacy code page
            stream.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():
        # Raise SystemExit, so that temporary files are removed.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with report_missing_extras(), warnings.catch_warnings():
            warnings.simplefilter("always", IdentifiabilityWarning)
            warnings.showwarning = lambda message, *_: print(
                f"sparsefold: {message}", file=sys.stderr
            )
            app(arguments, prog_name="sparsefold", windows_expand_args=False)
    except (InputError, MissingExtraError, OSError, MemoryError) as error:
        print(f"sparsefold: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        sys.exit(1)

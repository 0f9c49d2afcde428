"""Report which optional dependency group (extra) a feature requires."""

from collections.abc import Iterator
from contextlib import contextmanager

EXTRA_BY_PACKAGE = {
    "torch": "train",
    "onnx": "train",
    "matplotlib": "plot",
    "sklearn": "sklearn",
    "joblib": "sklearn",
}


class MissingExtraError(ModuleNotFoundError):
    """An optional package is not installed. The message names the extra that provides it."""


@contextmanager
def report_missing_extras(extra: str | None = None) -> Iterator[None]:
    """Convert the ModuleNotFoundError of an optional package to a MissingExtraError.

    The message recommends `extra`, or by default the smallest extra that contains the package.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRA_BY_PACKAGE or (isinstance(error, MissingExtraError) and not extra):
            raise
        extra = extra or EXTRA_BY_PACKAGE[package]
        message = f"this needs {package}, of the extra `{extra}`: pip install 'sparsefold[{extra}]'"
        raise MissingExtraError(message, name=package) from None

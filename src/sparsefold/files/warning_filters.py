"""Suppress the warnings of file parsers, which may run in several threads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

_FILTER_LOCK = Lock()  # warnings.catch_warnings is not thread-safe


@contextmanager
def ignore_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    with _FILTER_LOCK, warnings.catch_warnings(action="ignore", category=category):
        yield

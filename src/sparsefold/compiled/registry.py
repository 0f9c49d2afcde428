"""The functions that kernels may call."""

from collections.abc import Callable
from typing import Any

# The compiler removes each function from this list when it registers the function with Numba.
PENDING_FUNCTIONS: list[Callable[..., Any]] = []


def mark_jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Allow kernels to call `function`. A call from Python runs it uncompiled."""
    PENDING_FUNCTIONS.append(function)
    return function

"""The rows and columns of a file that a user selects."""

import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from sparsefold.common.validation import Array, InputError, require


@dataclass(frozen=True)
class Ranges:
    """Ranges such as "2:", "3" or "1,4:9". They count from 1 and include their end."""

    text: str

    @cached_property
    def slices(self) -> list[slice]:
        slices = []
        for part in self.text.split(","):
            match = re.fullmatch(r"(?=.)([1-9]\d{0,17})?([:-]([1-9]\d{0,17})?)?", part.strip())
            if not match:
                raise InputError(f"{self.text!r} is no range; count from 1, as in 2: or 1,4:9")
            start = int(match[1] or 1) - 1
            stop = int(match[3] or sys.maxsize) if match[2] else start + 1
            require(start < stop, f"the range {part} ends before it starts; swap its bounds")
            slices.append(slice(start, stop))
        return slices

    def __contains__(self, number: int) -> bool:
        return any(part.start < number <= part.stop for part in self.slices)

    def select[T](self, items: list[T]) -> list[T]:
        """Return the selected `items`. Ranges beyond the end select nothing."""
        return [item for part in self.slices for item in items[part]]

    def list_indices(self, count: int, description: str) -> list[int]:
        """Return zero-based indices among `count` items, described as in "bands in a.tif"."""
        for part in self.slices:
            last = part.start + 1 if part.stop == sys.maxsize else part.stop
            require(
                last <= count,
                f"{self.text} is out of range: there are {count} {description}; count from 1",
            )
        return [index for part in self.slices for index in range(count)[part]]


@dataclass(frozen=True)
class Selection:
    """Rows and columns as the file numbers them. `prefix` addresses the file in an option."""

    rows: Ranges | None = None
    columns: Ranges | None = None
    prefix: str = ""

    def has_explicit_start(self, axis: str) -> bool:
        """Return whether the ranges of `axis` give a start, as "2:" does and ":9" does not."""
        ranges = getattr(self, axis)
        return bool(ranges and ranges.text.strip()[:1].isdecimal())

    def format_option(self, axis: str, ranges: object = "FIRST:LAST") -> str:
        return f"--{axis} {self.prefix}{ranges}"

    def reject_ambiguous_start(self, description: str, axis: str, number: int) -> NoReturn:
        """Raise an error that names the options to skip or keep row or column `number`."""
        raise InputError(
            f"{description}; leave it out with {self.format_option(axis, f'{number + 1}:')},"
            f" or keep it with {self.format_option(axis, f'{number}:')}"
        )

    def apply_to_array(self, array: Array, name: str) -> Array:
        for axis, (ranges, noun) in enumerate([(self.rows, "rows"), (self.columns, "columns")]):
            if ranges:
                require(axis < array.ndim, f"{name} has shape {array.shape}; drop --{noun}")
                indices = ranges.list_indices(array.shape[axis], f"{noun} in {name}")
                # A single range gives a view, so a memory-mapped file stays on disk.
                index = ranges.slices[0] if len(ranges.slices) == 1 else np.array(indices)
                array = array[index] if axis == 0 else array[:, index]
        return array


SELECT_ALL = Selection()

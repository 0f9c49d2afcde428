"""Split a large image into overlapping tiles, to bound memory use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product, starmap

import numpy as np

from sparsefold.common.parallel import split_range
from sparsefold.common.validation import Array

DEFAULT_TILE_SIDE = 768  # pixels; bounds the memory of one thread
DEFAULT_HALO = 64  # pixels; the image networks' response beyond it is far below one grey level

type Window = tuple[slice, ...]


@dataclass(frozen=True)
class Tile:
    """A model reads the window `outer`, and its output is kept on the window `inner`."""

    inner: Window
    outer: Window

    @property
    def inner_in_outer(self) -> Window:
        """The window `inner`, relative to the top left corner of `outer`."""
        pairs = zip(self.inner, self.outer, strict=True)
        return tuple(slice(i.start - o.start, i.stop - o.start) for i, o in pairs)

    def compute_block_window(self, block: int) -> Window:
        """Return the window `outer` in units of `block` pixels."""
        return tuple(slice(o.start // block, math.ceil(o.stop / block)) for o in self.outer)


def generate_tiles(
    height: int, width: int, grid: int, side: int = DEFAULT_TILE_SIDE, halo: int = DEFAULT_HALO
) -> list[Tile]:
    """Return tiles of nearly equal size, at most `side`, that start on multiples of `grid`."""

    def compute_edges(length: int) -> list[int]:
        cells = split_range(math.ceil(length / grid), max(side // grid, 1))
        return [*(cell.start * grid for cell in cells), length]

    return build_tiles(compute_edges(height), compute_edges(width), math.ceil(halo / grid) * grid)


def sum_blocks(image: Array, side: int, dtype: type | None = None) -> Array:
    """Sum each block of `side`² pixels. Blocks at the bottom and right borders may be smaller."""
    for axis in (0, 1):
        image = np.add.reduceat(image, range(0, image.shape[axis], side), axis, dtype)
    return image


def build_tiles(row_edges: Sequence[int], column_edges: Sequence[int], halo: int) -> list[Tile]:
    """Return the tiles between consecutive edges in row-major order, each padded by `halo` pixels.

    The edges of each axis run from 0 to the image's length along it.
    """
    lengths = row_edges[-1], column_edges[-1]
    spans = (starmap(slice, pairwise(edges)) for edges in (row_edges, column_edges))
    return [
        Tile(inner, tuple(map(pad_span, inner, (halo, halo), lengths, strict=True)))
        for inner in product(*spans)
    ]


def pad_span(span: slice, margin: int, length: int) -> slice:
    """Extend `span` by `margin` on both sides, within `range(length)`."""
    return slice(max(span.start - margin, 0), min(span.stop + margin, length))

"""Vector operations for kernels. `simd.py` has the compiled `add_rows` and `find_above`."""

import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

from sparsefold.common.validation import Array
from sparsefold.compiled.elementwise import clip_max, clip_min, f32
from sparsefold.compiled.registry import mark_jitable

LANES = 32  # rows are padded to a multiple of this many elements
CACHE_LINE_BYTES = 64  # the alignment of padded arrays


@mark_jitable
def pad_length(length: int) -> int:
    return (length + LANES - 1) // LANES * LANES


def allocate_padded(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros that are aligned to a cache line, with the last axis padded to `LANES`."""
    *leading_shape, width = (shape,) if isinstance(shape, int) else shape
    shape, dtype = (*leading_shape, pad_length(width)), np.dtype(dtype)
    memory = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))  # faster than `memory.ctypes`
    return np.ndarray(shape, dtype, memory, -address % CACHE_LINE_BYTES)


def allocate_square(length: int) -> Array:
    """Return float32 zeros whose row stride, an odd multiple of `LANES`, avoids cache conflicts."""
    return allocate_padded((length, pad_length(length) | LANES), np.float32)


def pad_rows(matrix: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return an aligned, padded copy of `matrix` for `add_rows`."""
    rows = allocate_padded(matrix.shape, dtype)
    rows[..., : matrix.shape[-1]] = matrix
    return rows


def pack_bfloat16(matrix: Array) -> Array:
    """Like `pad_rows`, with two bfloat16 values in each word: 0.1% error and half the bandwidth.

    The upper value is read as the whole float32 word, so its rounding accounts for the lower one.
    """
    bits = pad_rows(matrix).view(np.uint32)
    lower = (bits[:, 0::2] + 0x8000) >> 16
    sign = bits[:, 1::2] & 0x80000000
    magnitude = np.maximum(bits[:, 1::2] & 0x7FFFFFFF, 0x20000000)
    words = allocate_padded(bits.shape, np.uint16).view(np.uint32)
    words[:] = sign | (magnitude + 0x8000 - lower) & 0xFFFF0000 | lower
    return words


def add_rows(total: Array, rows: Array, index: Array, weights: Array, count: int) -> None:
    """total += Σ weights[i]·rows[index[i]], for i < `count`. `total` is padded to `LANES`."""
    selected = rows[index[:count]]
    if rows.dtype == np.uint32:
        selected = np.dstack([selected << 16, selected]).view(np.float32).reshape(count, -1)
    total += weights[:count] @ selected[:, : len(total)]


def find_above(values: Array, threshold: float, index: Array) -> int:
    """Fill `index` where the padded float32 |values| > `threshold`, and return the count."""
    (indices,) = np.nonzero(np.abs(values) > threshold)
    index[: len(indices)] = indices
    return len(indices)


@mark_jitable
def dot(a: Array, b: Array) -> float:
    """Return the real part of Σ conj(a)·b, over the length of `a`."""
    total = f32(0)  # promoted to the precision of the terms
    for i in range(len(a)):
        total += (a[i].conjugate() * b[i]).real
    return total


@mark_jitable
def find_argmax(scores: Array) -> int:
    """Return the first index of the maximum of float32 `scores`, or −1 if none is positive."""
    bits = scores.view(np.int32)  # positive floats sort like their bits, which vectorises
    largest, index = np.int32(0), np.int32(len(bits))
    for j in range(len(bits)):
        largest = clip_min(bits[j], largest)
    for j in range(len(bits)):
        index = clip_max(np.int32(j) if bits[j] == largest else np.int32(len(bits)), index)
    return int(index) if largest > 0 else -1


@mark_jitable
def square_magnitude(value: complex) -> float:
    return (value.conjugate() * value).real


@mark_jitable
def add_scaled(total: Array, factor: complex, values: Array) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]


@mark_jitable
def set_scaled(result: Array, factor: complex, values: Array) -> None:
    for i in range(len(values)):
        result[i] = factor * values[i]


@mark_jitable
def fill(result: Array, value: float) -> None:
    for i in range(len(result)):
        result[i] = value

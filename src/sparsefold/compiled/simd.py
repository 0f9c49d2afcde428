"""The compiled implementations of `vectors.py` and `elementwise.py`.

They use LLVM vectors of arbitrary width, so one definition serves AVX2, AVX-512 and NEON. The
element-wise functions call no library, so that LLVM can vectorise loops over them.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from sparsefold.compiled import elementwise, vectors
from sparsefold.compiled.elementwise import cast_like, clip_max, clip_min, exp, f32
from sparsefold.compiled.target import detect_target
from sparsefold.compiled.vectors import LANES

JIT_OPTIONS: Any = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
# The accumulators fill eight vector registers, which hides the latency of the multipliers.
REGISTER_BYTES = 512 if "+avx512f" in detect_target().cpu_features else 256
intrinsic: Any = extending.intrinsic
LOG_2 = math.log(2)
# Abramowitz and Stegun, 7.1.26
ERF_COEFFICIENTS = (0.3275911, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _implement(function: Any) -> Any:
    """Register the decorated function as the compiled implementation of `function`."""
    return extending.overload(function, jit_options=JIT_OPTIONS, strict=False)


def _get_vector_pointer(builder: Any, array: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())


def _broadcast(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, width)(None))


def _add_tile(builder: Any, arrays: list[Any], count: Any, column: Any, width: int) -> None:
    """Emit `add_rows` for `width` columns, with the accumulators in registers."""
    total, rows, index, weights = arrays
    scalar_type, is_bfloat16 = total.data.type.pointee, rows.data.type.pointee == INT32
    values_per_word = 2 if is_bfloat16 else 1
    vector = ir.VectorType(scalar_type, width // values_per_word)
    stored_type = ir.VectorType(rows.data.type.pointee, vector.count)
    sums = [cgutils.alloca_once(builder, vector) for _ in range(values_per_word)]
    for slot in sums:
        builder.store(vector(None), slot)
    with cgutils.for_range(builder, count) as loop:
        row = builder.zext(builder.load(builder.gep(index.data, [loop.index])), INT64)
        start = builder.mul(row, builder.extract_value(rows.shape, 1))
        offset = builder.add(start, builder.udiv(column, INT64(values_per_word)))
        values = [builder.load(_get_vector_pointer(builder, rows, offset, stored_type), align=4)]
        if is_bfloat16:
            words = builder.shl(values[0], stored_type([16] * stored_type.count)), values[0]
            values = [builder.bitcast(word, vector) for word in words]
        weight = builder.load(builder.gep(weights.data, [loop.index]))
        for slot, value in zip(sums, values, strict=True):
            term = builder.fmul(
                value, _broadcast(builder, weight, vector.count), flags=["contract"]
            )
            builder.store(builder.fadd(builder.load(slot), term, flags=["contract"]), slot)
    result, tile_type = builder.load(sums[0]), ir.VectorType(scalar_type, width)
    if is_bfloat16:
        order = ir.VectorType(INT32, width)([i // 2 + i % 2 * width // 2 for i in range(width)])
        result = builder.shuffle_vector(result, builder.load(sums[1]), order)
    target = _get_vector_pointer(builder, total, column, tile_type)
    builder.store(builder.fadd(builder.load(target, align=4), result), target, align=4)


@intrinsic
def _add_rows(_: Any, total: Any, rows: Any, index: Any, weights: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        typed_values = zip(signature.args[:4], values, strict=False)
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in typed_values
        ]
        start, length = INT64(0), builder.extract_value(arrays[0].shape, 0)
        max_width = 8 * REGISTER_BYTES // total.dtype.bitwidth
        for width in sorted({max_width, max(max_width // 2, LANES), LANES}, reverse=True):
            stop = builder.and_(length, INT64(-width))
            with cgutils.for_range_slice(builder, start, stop, INT64(width)) as (column, _):
                _add_tile(builder, arrays, values[4], column, width)
            start = stop

    return types.void(total, rows, index, weights, types.int64), generate


@_implement(vectors.add_rows)
def _(total: Any, rows: Any, index: Any, weights: Any, count: Any) -> Any:
    def add_complex_rows(total: Any, rows: Any, index: Any, weights: Any, count: Any) -> None:
        for i in range(count):
            for j in range(len(total)):
                total[j] += weights[i] * rows[index[i], j]

    if isinstance(total.dtype, types.Complex):
        return add_complex_rows
    return lambda total, rows, index, weights, count: _add_rows(total, rows, index, weights, count)


@intrinsic
def _compare_lanes(_: Any, values: Any, start: Any, threshold: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(values)(context, builder, arguments[0])
        vector = ir.VectorType(array.data.type.pointee, LANES)
        lanes = builder.load(_get_vector_pointer(builder, array, arguments[1], vector), align=4)
        bound = _broadcast(builder, arguments[2], LANES)
        absolute = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector]), f"llvm.fabs.v{LANES}f32"
        )
        above = builder.fcmp_ordered(">", builder.call(absolute, [lanes]), bound)
        return builder.zext(builder.bitcast(above, ir.IntType(LANES)), INT64)

    return types.int64(values, types.int64, values.dtype), generate


@intrinsic
def _count_trailing_zeros(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, values: builder.cttz(values[0], ir.IntType(1)(1))


@_implement(vectors.find_above)
def _(values: Any, threshold: Any, index: Any) -> Any:
    def find_above(values: Any, threshold: Any, index: Any) -> int:
        count = 0
        for start in range(0, len(values), 2 * LANES):  # halves the branch mispredictions
            bits = _compare_lanes(values, start, threshold)
            if start + LANES < len(values):
                bits |= _compare_lanes(values, start + LANES, threshold) << LANES
            while bits:
                index[np.uint64(count)] = start + _count_trailing_zeros(bits)
                bits &= bits - 1
                count += 1
        return count

    return find_above


@intrinsic
def _select(_: Any, condition: Any, a: Any, b: Any) -> Any:
    return a(condition, a, a), lambda _, builder, __, values: builder.select(*values)


@_implement(elementwise.cast_like)
def _(constant: Any, v: Any) -> Any:
    return lambda constant, v: type(v)(constant)


@_implement(elementwise.clip_min)
def _(v: Any, bound: Any) -> Any:
    return lambda v, bound: _select(v > type(v)(bound), v, type(v)(bound))


@_implement(elementwise.clip_max)
def _(v: Any, bound: Any) -> Any:
    return lambda v, bound: _select(v < type(v)(bound), v, type(v)(bound))


@intrinsic
def _call_sqrt(_: Any, v: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [values[0].type]), values)

    return v(v), generate


@_implement(elementwise.sqrt)
def _(v: Any) -> Any:
    return lambda v: _call_sqrt(v)


@_implement(elementwise.exp)
def _(v: Any) -> Any:
    def exp(v: Any) -> Any:
        """2ᵏ·eᵗ for an integer k and |t| < 0.35, in float32. `v` is clipped to ±80."""
        t = clip_max(clip_min(f32(v), -80), 80)
        k = np.int32(t * f32(1 / LOG_2) + f32(127.5))
        t -= (f32(k) - f32(127)) * f32(LOG_2)
        series = f32(1 / 6) + t * (f32(1 / 24) + t * f32(1 / 120))
        series = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * series))
        return cast_like(series * np.int32(k << 23).view(np.float32), v)

    return exp


@_implement(elementwise.log)
def _(v: Any) -> Any:
    def log(v: Any) -> Any:
        """k·log 2 + 2·artanh((t − 1)/(t + 1)) for v = 2ᵏ·t with t near 1, in float32."""
        bits = f32(clip_min(v, 1e-37)).view(np.int32)
        k = np.int32(bits - 0x3F3504F3) >> 23  # the bits of √½
        t = np.int32(bits - (k << 23)).view(np.float32)
        s = (t - f32(1)) / (t + f32(1))
        series = f32(2) + s * s * (f32(2 / 3) + s * s * (f32(2 / 5) + s * s * f32(2 / 7)))
        return cast_like(f32(np.int32(k)) * f32(LOG_2) + s * series, v)

    return log


@_implement(elementwise.sigmoid)
def _(v: Any) -> Any:
    # The clip keeps products of the result from becoming subnormal, which is slow.
    return lambda v: cast_like(1, v) / (cast_like(1, v) + exp(clip_max(-v, 40)))


@_implement(elementwise.erf)
def _(v: Any) -> Any:
    def erf(v: Any) -> Any:
        p, a, b, c, d, e = ERF_COEFFICIENTS
        t = cast_like(1, v) / (cast_like(1, v) + cast_like(p, v) * abs(v))
        series = cast_like(c, v) + t * (cast_like(d, v) + t * cast_like(e, v))
        magnitude = cast_like(1, v) - t * (
            cast_like(a, v) + t * (cast_like(b, v) + t * series)
        ) * exp(-v * v)
        return _select(v < 0, -magnitude, magnitude)

    return erf

"""Compile a kernel to object code that needs neither Numba nor Python at run time."""

import gc
import pickle
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AttributeTemplate

from sparsefold.compiled.registry import PENDING_FUNCTIONS
from sparsefold.compiled.simd import INT64, JIT_OPTIONS
from sparsefold.compiled.target import ENTRY_SYMBOL, create_target_machine


class PackedTuple(types.Type):
    """A tuple passed as the address of its words. Numba copies its own tuples into every call."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.members: dict[Any, tuple[Any, int]] = {}  # name: (type, offset in words)
        self.word_count = 0
        for name, member in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            member_type = _infer_type(member)
            self.members[name] = member_type, self.word_count
            if isinstance(member_type, PackedTuple):
                self.word_count += member_type.word_count
            else:
                self.word_count += 1 + getattr(member_type, "ndim", 0)
        super().__init__(f"{type(value).__name__}{hash(tuple(self.members.items())):x}")


@extending.register_model(PackedTuple)
class _PackedTupleModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, tuple_type: PackedTuple) -> None:
        super().__init__(manager, tuple_type, INT64.as_pointer())


@extending.infer_getattr
class _PackedTupleAttributes(AttributeTemplate):
    key = PackedTuple

    def generic_resolve(self, tuple_type: PackedTuple, name: str) -> Any:  # type: ignore[override]
        return tuple_type.members[name][0]


@extending.lower_getattr_generic(PackedTuple)
def _load_member(
    context: Any, builder: Any, tuple_type: PackedTuple, address: Any, name: Any
) -> Any:
    member_type, offset = tuple_type.members[name]
    if isinstance(member_type, PackedTuple):
        return builder.gep(address, [INT64(offset)])

    def load_word(index: int, word_type: Any = INT64) -> Any:
        pointer = builder.gep(address, [INT64(offset + index)])
        value = builder.load(builder.bitcast(pointer, word_type.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if not isinstance(member_type, types.Array):
        return load_word(0, context.get_value_type(member_type))
    array = context.make_array(member_type)(context, builder)
    shape = [*map(load_word, range(1, member_type.ndim + 1))]
    strides = [INT64(context.get_abi_sizeof(context.get_data_type(member_type.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = load_word(0, array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def _infer_type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
    if isinstance(value, tuple):
        return PackedTuple(value)
    return types.float64 if isinstance(value, float) else types.int64


@global_compiler_lock
def compile_kernel(function: Callable[..., None], arguments: tuple[Any, ...]) -> bytes:
    """Return object code whose entry point takes `arguments` as `Kernel.bind` packs them."""
    jit_was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0  # type: ignore[attr-defined]
    try:
        entry_point = _compile_entry_point(function, PackedTuple(arguments))
    finally:
        numba.config.DISABLE_JIT = jit_was_disabled  # type: ignore[attr-defined]
    module = binding.parse_assembly(entry_point.inspect_llvm())
    module.link_in(binding.parse_assembly(_build_trap_module(module)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "internal"
    exported = module.get_function(entry_point.native_name)
    exported.name, exported.linkage = ENTRY_SYMBOL, "external"
    machine, tuning = create_target_machine(), binding.PipelineTuningOptions(speed_level=3)
    tuning.loop_vectorization, tuning.loop_unrolling = True, False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    if external := [name for name in _list_undefined(module) if not name.startswith("llvm.")]:
        raise RuntimeError(
            f"the kernel {function.__name__} calls the external functions {', '.join(external)};"
            " use those of sparsefold.compiled instead"
        )
    return machine.emit_object(module)


def _compile_entry_point(function: Callable[..., None], packed_type: PackedTuple) -> Any:
    while PENDING_FUNCTIONS:
        extending.register_jitable(**JIT_OPTIONS)(PENDING_FUNCTIONS.pop())
    members = packed_type.members
    unpacked_type = types.Tuple([member_type for member_type, _ in members.values()])

    @extending.intrinsic
    def unpack(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            loaded = [_load_member(context, builder, packed_type, values[0], i) for i in members]
            return context.make_tuple(builder, unpacked_type, loaded)

        return unpacked_type(address), generate

    options = {name: value for name, value in JIT_OPTIONS.items() if name != "no_cfunc_wrapper"}

    @numba.cfunc(types.void(types.CPointer(types.int64)), **options)
    def call_kernel(address: Any) -> None:
        function(*unpack(address))  # type: ignore[call-arg]

    return call_kernel


def _list_undefined(module: Any) -> list[str]:
    return [function.name for function in module.functions if function.is_declaration]


def _build_trap_module(module: Any) -> str:
    """Define as traps the functions with which Numba would report an exception to Python."""
    traps = ir.Module()
    traps.triple, traps.data_layout = module.triple, module.data_layout
    void_function = ir.FunctionType(ir.VoidType(), [])
    for name in _list_undefined(module):
        if name.startswith(("Py", "numba_")):
            builder = ir.IRBuilder(ir.Function(traps, void_function, name).append_basic_block())
            builder.call(traps.declare_intrinsic("llvm.trap", fnty=void_function), [])
            builder.unreachable()
    return str(traps)


if __name__ == "__main__":
    gc.disable()  # garbage collection takes a fifth of the compile time
    job_path, output_path = map(Path, sys.argv[1:])
    module_name, kernel_name, example_arguments = pickle.loads(job_path.read_bytes())
    kernel = getattr(import_module(module_name), kernel_name)
    output_path.write_bytes(compile_kernel(kernel.function, example_arguments))

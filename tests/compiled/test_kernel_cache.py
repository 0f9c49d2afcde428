"""The kernel cache: its key, damaged entries, and unusual interpreters."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec

import llvmlite
import numpy as np
import pytest

from sparsefold.compiled import cache, kernels, launcher, target

KERNEL_MODULE = """
from sparsefold.compiled.kernels import Kernel
from sparsefold.compiled.vectors import dot

@Kernel
def compute_energy(values, result):
    result[0] = dot(values, values)
"""
PROGRAM = """
import pathlib, sys, numpy as np
{setup}
from example_kernel import compute_energy
result = np.zeros(1)
compute_energy(np.array([3.0, 4.0]), result)
print(result[0], "numba" in sys.modules)
"""


@pytest.fixture
def run_program(tmp_path):
    """Run a kernel in a new process with a private cache. Return its last line and its stderr."""
    (tmp_path / "example_kernel.py").write_text(KERNEL_MODULE)

    def run(setup="", **variables):
        environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
        command = [sys.executable, "-c", PROGRAM.format(setup=setup)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()[-1], process.stderr

    return run


def test_child_output_and_unusual_sys_attributes_do_not_affect_the_cache(run_program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(1, b'banner\\n')")
    setup = "sys.path.append(pathlib.Path('library')); sys.stderr = None"
    assert run_program(setup, NUMBA_DUMP_IR="1", NUMBA_DISABLE_JIT="1") == ("25.0 False", "")
    assert run_program() == ("25.0 False", "")


def test_executable_that_only_pretends_to_be_python_falls_back_in_process(run_program, tmp_path):
    executable = tmp_path / "python-wrapper"
    executable.write_text("#!/bin/sh\necho not object code\n")
    executable.chmod(0o755)
    output, notice = run_program(f"sys.executable = {str(executable)!r}", NUMBA_DISABLE_JIT="1")
    assert output == "25.0 True"
    assert "compiling example_kernel.compute_energy" in notice
    assert run_program() == ("25.0 False", "")


@pytest.mark.parametrize("executable", ["", None, "/opt/host/application"])
def test_host_program_is_never_started(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a process"))
    monkeypatch.setattr("sparsefold.compiled.compiler.compile_kernel", lambda *_: b"in process")
    assert launcher.run_compiler(print, ()) == b"in process"


def test_damaged_entry_is_recompiled_and_replaced(run_program, tmp_path):
    assert "compiling" in run_program()[1]
    (entry,) = tmp_path.glob("sparsefold/*")
    entry.write_bytes(entry.read_bytes()[:-50])
    output, notice = run_program()
    assert output == "25.0 False"
    assert "compiling" in notice
    assert run_program() == ("25.0 False", "")


def test_entry_with_any_changed_byte_or_another_name_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache.write_entry("first.o", b"object code")
    assert cache.read_entry("first.o") == b"object code"
    entry = tmp_path / "sparsefold" / "first.o"
    contents = entry.read_bytes()
    entry.with_name("second.o").write_bytes(contents)
    assert cache.read_entry("second.o") is None
    for index, byte in enumerate(contents):
        for damaged in (
            contents[:index],
            contents[:index] + bytes([byte ^ 1]) + contents[index + 1 :],
        ):
            entry.write_bytes(damaged)
            assert cache.read_entry("first.o") is None


def test_code_that_fails_to_load_is_not_cached(tmp_path, monkeypatch):
    from llvmlite import binding

    module = binding.parse_assembly("define void @another_symbol() { ret void }")
    object_code = target.create_target_machine().emit_object(module)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "run_compiler", lambda *_: object_code)
    with pytest.raises(RuntimeError, match="does not define the symbol"):
        kernels.Kernel(lambda values: None)(np.zeros(1))
    assert not list(tmp_path.rglob("*.o"))


def test_key_covers_nested_sources_library_versions_and_target(tmp_path, monkeypatch):
    source, numba_version = tmp_path / "solvers" / "nested" / "a.py", tmp_path / "_version.py"
    source.parent.mkdir(parents=True)
    source.write_text("LIMIT = 1")
    (kernel_source := tmp_path / "kernel.py").write_text("LIMIT = 1")
    numba_version.write_text("version = '1'")
    numba_spec = ModuleSpec("numba", None, origin=str(tmp_path / "__init__.py"))
    other_target = target.detect_target()._replace(triple="riscv64-unknown-linux-gnu")
    monkeypatch.setattr(cache, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(cache, "find_spec", lambda _: numba_spec)
    monkeypatch.setattr(cache, "describe_build", cache.describe_build.__wrapped__)
    names = set()
    for apply_change in (
        lambda: None,
        lambda: kernel_source.write_text("LIMIT = 2"),
        lambda: source.write_text("LIMIT = 2"),
        lambda: numba_version.write_text("version = '2'"),
        lambda: monkeypatch.setattr(llvmlite, "__version__", "0.0"),
        lambda: monkeypatch.setattr(cache, "detect_target", lambda: other_target),
    ):
        apply_change()
        names.add(cache.compute_entry_name("kernel", kernel_source, "d1"))
    assert len(names) == 6

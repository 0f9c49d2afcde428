"""Thread limits, cancellation, forking and console encodings."""

import os
import subprocess
import sys
import threading

import pytest
import threadpoolctl

from sparsefold.common import threads
from sparsefold.common.parallel import register_cancel_callback, run_in_threads

FORK_SCRIPT = """
import gc, os, sys
import numpy as np, sparsefold as sf
models = [sf.load("nir-upsample-4") for _ in range(2)]
small = np.random.default_rng(0).random((16, 16))
expected = [model.recover(small) for model in models][0]
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
np.testing.assert_allclose(models[0].recover(small), expected, atol=1e-5)
del models
gc.collect()
"""


def test_forked_child_runs_and_frees_image_model():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], env=environment, check=True, timeout=60)


@pytest.mark.parametrize("command", ["--help", "fit --help", "image train --help"])
def test_help_prints_under_cp1252(command):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    arguments = [sys.executable, "-m", "sparsefold", *command.split()]
    assert b"Example" in subprocess.check_output(arguments, env=environment)


@pytest.mark.parametrize(
    ("files", "omp_num_threads", "expected"),
    [
        ({"cpu.max": "150000 100000"}, "", 2),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, "", 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "", 64),
        ({}, "5,2", 5),
    ],
)
def test_thread_count_follows_cpu_quota_and_environment(
    tmp_path, monkeypatch, files, omp_num_threads, expected
):
    for name, text in (files | {"cgroup": "1:cpu,cpuacct:/\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(threads, "_read_cpu_quota", threads._read_cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    assert threads.get_thread_count() == expected


def test_blas_uses_lowest_limit_and_restores_thread_count():
    def get_blas_thread_count():
        pools = threadpoolctl.threadpool_info()
        return max(p["num_threads"] for p in pools if "numpy" in p["filepath"])

    with threadpoolctl.threadpool_limits(2):
        with threads.limit_blas_threads(1), threads.limit_blas_threads(8):
            assert get_blas_thread_count() == 1
        assert get_blas_thread_count() == 2


def test_keyboard_interrupt_cancels_other_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    started, stopped = threading.Event(), threading.Event()

    def process_item(item):
        if not item:
            started.wait(30)
            raise KeyboardInterrupt
        with register_cancel_callback(stopped.set):
            started.set()
            stopped.wait(30)

    with pytest.raises(KeyboardInterrupt):
        run_in_threads(process_item, [0, 1])
    assert stopped.is_set()

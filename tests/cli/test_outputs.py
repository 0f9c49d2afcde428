"""No command overwrites or loses a file that the user needs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from problems import build_dome_lights, build_sphere_normals, draw_guided_scene, render_images

import sparsefold as sf
from sparsefold.files.atomic import write_atomically

PAIRS = "--target *_nir.* --guide *_rgb.*"


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def files(cli, solver, matrix):
    solver.save("m.sfold")
    sf.load("nir-upsample-4").save("image.sfold")
    np.save("A.npy", matrix)
    np.save("y.npy", matrix.T[:3])
    for directory in ("data", "ball", "out"):
        Path(directory).mkdir()
    for band, image in zip(("nir", "rgb"), draw_guided_scene(0), strict=True):
        cv2.imwrite(f"data/0_{band}.png", image)
    for number, image in enumerate(render_images(build_sphere_normals()[0], build_dome_lights(6))):
        cv2.imwrite(f"ball/{number}.tif", image.astype("f"))
    np.save("ball/lights.npy", build_dome_lights(6))
    cv2.imwrite("out/confidence.png", build_sphere_normals()[1].astype("B"))
    Path("link").symlink_to(".")
    Path("hard.npy").hardlink_to("y.npy")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve m.sfold y.npy -o x.npy --errors {}/x.npy", "also an output"),
        ("solve m.sfold y.npy -o x.npy --errors link/X.NPY", "also an output"),
        ("solve m.sfold y.npy -o hard.npy", "also an input"),
        ("export m.sfold -o image.sfold", "holds an image model"),
        ("export m.sfold -o A.npy", "another kind"),
        ("fit A.npy -o y.npy", "another kind"),
        ("fit A.npy -o image.sfold", "holds an image model"),
        (f"image train data {PAIRS} -o link/data/0_rgb.png", "also an input"),
        (f"image train data {PAIRS} --start image.sfold -o image.sfold", "also an input"),
        (f"image train data {PAIRS} -o m.sfold", "holds a solver"),
        ("image recover image.sfold data/0_rgb.png:1 -o data/0_rgb.png", "also an input"),
        ("normals ball --mask out/confidence.png -o out", "also an input"),
    ],
)
def test_output_path_that_overwrites_another_file_raises(cli, files, tmp_path, command, message):
    before = read_all_files()
    assert message in cli(command.format(tmp_path), 1)
    assert read_all_files() == before


def test_save_and_export_replace_only_a_file_of_the_same_kind(files, solver):
    before = read_all_files()
    for write in (solver.save, solver.export):
        with pytest.raises(sf.InputError, match="another kind"):
            write("A.npy")
    assert read_all_files() == before


def test_fit_removes_only_its_own_checkpoints(cli, files):
    cli("export m.sfold -o m.onnx")
    sf.fit(
        np.load("A.npy"), method="alista", layers=1, steps=1, checkpoint="m.sfold.old.checkpoint"
    )
    Path("m.sfold.autoencoder.checkpoint").write_text("the user's")
    before = set(read_all_files())
    cli("fit A.npy --method lista --layers 2 --steps 4 -o m.sfold")
    assert set(read_all_files()) == before


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failed_normals_keeps_all_previous_outputs(cli, files, monkeypatch, function_name):
    cli("normals ball -o out --method least-squares")
    Path("out/height.png").unlink()
    before, calls, original_function = read_all_files(), iter(range(99)), getattr(os, function_name)

    def fail_once(*arguments):
        if next(calls) == 9:
            raise OSError(28, "No space left on device")
        original_function(*arguments)

    monkeypatch.setattr(os, function_name, fail_once)
    assert "No space" in cli("normals ball -o out", 1)
    assert read_all_files() == before


def test_normals_deletes_only_the_sidecars_of_replaced_images(cli, files):
    Path("out/confidence.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    Path("out/other.pgw").touch()
    cli("normals ball -o out --method least-squares")
    assert [path.name for path in Path("out").glob("*.pgw")] == ["other.pgw"]


BLOCKING_SCRIPT = """
import sys, time
from sparsefold.cli.main import main
from sparsefold.signals.solver import Solver
Solver.solve_block = lambda *_, **__: print("writing", flush=True) or time.sleep(60)
main(sys.argv[1:])
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_temporary_directory_is_removed_after_a_signal(cli, files, signal_number):
    command = "solve m.sfold y.npy -o x.npy"
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_SCRIPT, *command.split()], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        cli(command)
        assert len(list(Path().glob(".sparsefold*"))) == 1, (
            "the running process keeps its directory"
        )
        child.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        cli(command)
    assert not list(Path().glob(".sparsefold*"))


def test_outputs_get_default_permissions(tmp_path):
    (tmp_path / "plain").touch()
    with write_atomically(tmp_path / "new") as temporary_path:
        temporary_path.touch()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode

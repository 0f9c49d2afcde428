import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from problems import (
    compute_nmse_db,
    compute_psnr_db,
    draw_guided_scene,
    draw_sparse_signals,
    read_satellite_pair,
)

import sparsefold as sf

COMMANDS = ["demo", "fit", "solve", "lasso", "normals", "reproduce", "info", "export"]
COMMANDS += [f"image {name}" for name in ("train", "measure", "recover", "evaluate")]


@pytest.fixture
def problem(cli, solver, matrix, rng):
    x = draw_sparse_signals(rng, 6, 80, 4)
    solver.save("m.sfold")
    np.save("y.npy", x @ matrix.T)
    np.save("A.npy", matrix)
    return x


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"Example: sparsefold {command}" in cli(f"{command} --help")


def test_version_and_usage(cli):
    assert cli("--version") == f"sparsefold {sf.__version__}\n"
    assert "Missing" in cli("solve", 2)


def test_demo(cli):
    figures = json.loads(cli("demo --json"))
    assert figures["psnr"] > figures["baseline_psnr"] + 1
    assert cv2.imread("demo.png").shape == (323, 1212, 3)  # under a row of labels


def test_fit_and_solve_with_side_information(cli, matrix, rng):
    x = draw_sparse_signals(rng, 60, 80, 6)
    for name, array in (
        ("A", matrix),
        ("X", x[10:]),
        ("W", 2 * x[10:]),
        ("Y", x[:10] @ matrix.T),
        ("S", 2 * x[:10]),
    ):
        np.savetxt(f"{name}.csv", array, delimiter=",")
    cli("fit A.csv --codes X.csv --side W.csv --steps 5 -o m.sfold")
    assert "10 signals" in cli("solve m.sfold Y.csv --side S.csv -o out.csv --errors e.csv")
    assert compute_nmse_db(np.loadtxt("out.csv", delimiter=","), x[:10]) < -80
    assert np.loadtxt("e.csv").max() < 1e-3
    assert json.loads(cli("info m.sfold --json"))["matrix"] == [40, 80]
    assert not list(Path().glob("*checkpoint"))


def test_failures_are_counted(cli, problem, rng):
    np.save("y.npy", np.vstack([np.load("y.npy"), rng.standard_normal((2, 40))]))
    assert json.loads(cli("solve m.sfold y.npy -o x.npy --json"))["failed"] == 2
    stderr = cli("solve m.sfold y.npy -o x.npy --strict", 3)
    assert "rows 6, 7" in stderr
    assert sf.Status.DENSE.remedy in stderr
    assert compute_nmse_db(np.load("x.npy")[:6], problem) < -80


def test_solve_accepts_a_matrix_as_the_model(cli, problem):
    cli("solve A.npy y.npy --noise 0 -o x.npy")
    assert compute_nmse_db(np.load("x.npy"), problem) < -280
    assert "to fit" in cli("solve m.sfold y.npy --noise 0 -o x.npy", 1)


def test_empty_batch(cli, problem):
    np.save("y.npy", np.empty((0, 40)))
    cli("solve m.sfold y.npy -o x.npy")
    assert np.load("x.npy").shape == (0, 80)


def test_interrupted_fit_keeps_the_old_model_and_resumes(cli, problem, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original = Path("m.sfold").read_bytes()
    with monkeypatch.context() as patched:
        patched.setattr("sparsefold.signals.sparse_fit.validate_solver", raise_interrupt)
        cli("fit A.npy --steps 5 --layers 2 -o m.sfold", 130)
    assert Path("m.sfold").read_bytes() == original
    assert "delete this checkpoint" in cli("fit A.npy --steps 5 --layers 3 -o m.sfold", 1)
    cli("fit A.npy --steps 5 --layers 2 -o m.sfold")
    assert not list(Path().glob("*checkpoint"))


def test_one_signal_as_a_column(cli, problem):
    np.savetxt("y.txt", np.load("y.npy")[0])
    cli("solve m.sfold y.txt -o x.npy")
    assert compute_nmse_db(np.load("x.npy"), problem[0]) < -80


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve m.sfold transposed.npy -o existing.npy", "transpose"),
        ("solve m.sfold nan.npy -o existing.npy", "row 0, column 0"),
        ("solve truncated.sfold y.npy -o existing.npy", "not a readable model file"),
        ("solve m.sfold absent.csv -o existing.npy", "no such file"),
        ("solve m.sfold existing.npy -o existing.npy", "also an input"),
        ("solve m.sfold y.npy -o existing.npy/x.npy", "cannot write"),
        ("solve m.sfold y.npy -o x.xlsx", "use one of"),
        ("solve nir-compress-25 y.npy -o existing.npy", "an image model"),
        ("fit nan.npy -o new.sfold", "A holds nan"),
        ("image recover nir-compress-25 y.npy -o existing.npy", "block rows"),
        ("reproduce table9 -o out", "choose from"),
    ],
)
def test_invalid_input_prints_one_line_and_keeps_the_output(cli, problem, command, message):
    np.save("transposed.npy", np.load("y.npy").T)
    np.save("nan.npy", np.load("y.npy") * np.nan)
    Path("truncated.sfold").write_bytes(Path("m.sfold").read_bytes()[:-99])
    Path("existing.npy").write_text("original")
    assert message in cli(command, 1)
    assert Path("existing.npy").read_text() == "original"


def test_measure_and_recover_keep_size_and_depth(cli):
    nir, rgb = read_satellite_pair(37, 53)
    cv2.imwrite("nir.png", nir)
    cv2.imwrite("rgb.png", rgb[..., ::-1])
    for model, measurement_path in (("nir-compress-50", "y.npz"), ("nir-upsample-4", "small.png")):
        cli(f"image measure {model} nir.png -o {measurement_path}")
        cli(f"image recover {model} {measurement_path} --guide rgb.png -o out.png")
        recovered = cv2.imread("out.png", -1)
        assert (recovered.shape, recovered.dtype) == (nir.shape, np.uint16)
        assert compute_psnr_db(recovered, nir) > 22
    assert "another model" in cli("image recover nir-compress-25 y.npz -o out.png", 1)
    assert "cannot hold uint16" in cli("image recover nir-compress-50 y.npz -o out.jpg", 1)


def test_train_and_evaluate_on_a_directory(cli):
    Path("data").mkdir()
    for seed in range(3):
        for band, image in zip(("nir", "rgb"), draw_guided_scene(seed), strict=True):
            cv2.imwrite(f"data/{seed}_{band}.png", image)
    patterns = "--target *_nir.* --guide *_rgb.*"
    cli(f"image train data {patterns} --task denoise --steps 20 --layers 2 --width 8 -o m.sfold")
    figures = json.loads(
        cli(f"image evaluate m.sfold data {patterns} --crop 48 --pictures p --json")
    )
    assert [row["name"] for row in figures["images"]] == [f"{seed}_nir.png" for seed in range(3)]
    assert figures["mean"]["psnr"] > figures["mean"]["baseline_psnr"]
    assert len(list(Path("p").iterdir())) == 3
    assert "noisy input" in cli(f"image evaluate m.sfold data {patterns}")


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "fit A.npy -o n.sfold",
        "solve m.sfold y.npy -o x.npy",
        "demo",
        "export nir-upsample-4 -o m.onnx",
    ],
)
def test_running_a_model_does_not_import_pytorch(problem, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "sparsefold", *command.split()]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert " typer\n" in imports
    assert " torch\n" not in imports
    assert " numba\n" not in imports

"""The package as strangers get it: from a wheel and from git, run outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import platformdirs
import pytest
from problems import (
    build_dome_lights,
    build_sphere_normals,
    compute_nmse_db,
    draw_sparse_signals,
    render_images,
)

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_the_plain_install_runs_models_and_names_its_extras(matrix, rng, tmp_path):
    run(
        *UV,
        "build",
        "--wheel",
        "--no-build-isolation",
        "--python",
        sys.executable,
        "-o",
        tmp_path,
        ROOT,
    )
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty")
    python, home = tmp_path / "empty/bin/python", tmp_path / "home"
    constraints = ("--constraints", ROOT / "constraints.txt")
    run(*UV, "pip", "install", "--python", python, *constraints, *tmp_path.glob("*.whl"))
    (site,) = tmp_path.glob("empty/lib/*/site-packages")
    assert not {"torch", "onnx", "matplotlib"} & {path.name for path in site.iterdir()}
    assert "Permission is hereby granted" in (site / "sparsefold/sample/CREDIT.txt").read_text()
    assert (site / "sparsefold/py.typed").exists()
    home.mkdir()
    outside = {"cwd": tmp_path, "env": {"HOME": str(home)}}

    def sparsefold(command):
        return run(python.with_name("sparsefold"), *command.split(), **outside)

    figures = json.loads(sparsefold("demo --json"))
    assert figures["psnr"] > figures["baseline_psnr"]
    assert not list(home.iterdir()), "ONNX Runtime's telemetry leaves a device ID here"
    outside["env"]["XDG_CACHE_HOME"] = str(platformdirs.user_cache_path())  # compiled kernels

    small = np.kron([[0.0, 1], [2, 3]], np.ones((8, 8)))
    np.save(tmp_path / "small.npy", small)
    sparsefold("upsample small.npy --factor 2 -o large.npy")
    assert np.abs(np.load(tmp_path / "large.npy")[::2, ::2] - small).mean() < 0.1

    x = draw_sparse_signals(rng, 5, 80, 4)
    np.save(tmp_path / "A.npy", matrix)
    sparsefold("fit A.npy -o m.sfold")
    np.savetxt(tmp_path / "y.csv", x @ matrix.T, delimiter=",")
    sparsefold("solve m.sfold y.csv -o x.npy")
    assert compute_nmse_db(np.load(tmp_path / "x.npy"), x) < -80

    (tmp_path / "ball").mkdir()
    for number, image in enumerate(render_images(build_sphere_normals()[0], build_dome_lights(8))):
        cv2.imwrite(str(tmp_path / f"ball/{number}.tif"), image.astype("f"))
    np.save(tmp_path / "ball/lights.npy", build_dome_lights(8))
    np.save(tmp_path / "ball/normal_gt.npy", build_sphere_normals()[0])
    assert json.loads(sparsefold("normals ball -o out --json"))["mean_angular_error"] < 0.2

    for command, extra in {
        "fit y.csv --method lista -o n.sfold": "train",
        "export nir-upsample-4 -o m.onnx": "train",
        "image train ball -o n.sfold": "train",
        "normals ball --method ebt-lista-ss -o out": "train",
        "solve m.sfold y.csv --device cpu -o x.npy": "train",
        "solve m.sfold y.csv --plot x.png -o x.npy": "plot",
        "reproduce lesita-table1 -o out": "papers",
    }.items():
        with pytest.raises(subprocess.CalledProcessError) as failure:
            sparsefold(command)
        assert failure.value.stderr.endswith(f"pip install 'sparsefold[{extra}]'\n")
        assert failure.value.stderr.count("\n") == 1
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(python, "-c", "import sparsefold as sf; sf.load('m.sfold').network()", **outside)
    assert failure.value.stderr.endswith("pip install 'sparsefold[train]'\n")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_the_demo_runs_once_installed_from_git(tmp_path):
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--python", sys.executable)
    run(*UV, "pip", "install", *offline, "--target", site, f"git+{ROOT.as_uri()}")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run(sys.executable, "-c", "import sparsefold; print(sparsefold.__file__)", **outside)
    assert where.startswith(str(site))
    figures = json.loads(run(site / "bin/sparsefold", "demo", "--json", **outside))
    assert figures["psnr"] > figures["baseline_psnr"]

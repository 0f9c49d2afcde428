"""Operators, structure, examples and `lasso` from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from PIL import Image
from problems import build_ricker_matrix, compute_nmse_db, draw_sparse_signals

import sparsefold as sf


def test_convolution_with_trace_and_kernel_as_columns(cli, rng):
    kernel, x = build_ricker_matrix(41, 0.2)[20], draw_sparse_signals(rng, 1, 3000, 30)[0]
    np.savetxt("kernel.csv", kernel)
    np.savetxt("y.csv", np.convolve(x, kernel, "same"), header="amplitude", comments="")
    cli("solve kernel.csv y.csv --operator convolution -o x.npy --plot x.png")
    assert compute_nmse_db(np.load("x.npy"), x) < -60
    assert np.ptp(Image.open("x.png").convert("L")) > 200
    assert "needs --length" in cli("fit kernel.csv --operator convolution -o m.sfold", 1)
    assert "deconvolution" in cli("fit kernel.csv --operator convolution --length 3000 -o m.sfold")
    cli("solve m.sfold y.csv -o again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), np.load("x.npy"))
    np.save("columns.npy", np.tile(np.convolve(x, kernel, "same"), (3, 1)).T)
    assert "--transpose" in cli("solve kernel.csv columns.npy --operator convolution -o x.npy", 1)
    cli("solve kernel.csv columns.npy --operator convolution --transpose -o x.npy")
    assert compute_nmse_db(np.load("x.npy")[2], x) < -60
    assert "to fit" in cli("solve m.sfold y.csv --basis dct -o x.npy", 1)
    assert "use one of" in cli("solve m.sfold y.csv -o x.npy --plot x.gif", 1)


@pytest.mark.parametrize("kind", ["fourier", "hadamard"])
def test_transform_operator_with_a_basis_file(cli, rng, kind):
    mask = rng.random((16, 16)) < 0.4
    np.savetxt("A.txt", mask if kind == "fourier" else np.flatnonzero(mask), "%d")
    A = sf.operators.Fourier(mask) if kind == "fourier" else sf.operators.Hadamard(mask, (16, 16))
    np.save("B.npy", basis := np.linalg.qr(rng.standard_normal((256, 256)))[0])
    x = draw_sparse_signals(rng, 4, 256, 8) @ basis.T
    np.save("y.npy", x @ A.T)
    length = "--length 16,16" * (kind == "hadamard")
    cli(f"solve A.txt y.npy --operator {kind} {length} --basis B.npy -o x.npy --plot x.svg")
    assert compute_nmse_db(np.load("x.npy"), x) < -80
    assert Path("x.svg").read_text().count("estimated error") == 4
    assert "also an input" in cli(f"solve A.txt y.npy --operator {kind} --basis B.npy -o B.npy", 1)


@pytest.mark.parametrize("name", ["A.npz", "A.mtx", "A.mat"])
def test_large_sparse_matrix_stays_sparse(cli, rng, name):
    A = scipy.sparse.random_array((5000, 30_000), density=0.002, rng=rng, format="csc")
    savers = {"A.npz": scipy.sparse.save_npz, "A.mtx": scipy.io.mmwrite}
    savers.get(name, lambda path, A: scipy.io.savemat(path, {"A": A}))(name, A)
    np.save("y.npy", y := A @ draw_sparse_signals(rng, 1, 30_000, 50)[0])
    cli(f"lasso {name} y.npy --lam 0.1 -o x.csv")
    assert Path("x.csv").read_text().count("\n") == 30_000
    np.testing.assert_allclose(np.loadtxt("x.csv"), sf.lasso(A, y, 0.1).x, atol=1e-4)


def test_joint_with_groups_and_sum_to_one(cli, matrix, rng):
    x = np.abs(draw_sparse_signals(rng, 3, 20, 5)).repeat(4, 1)[:, None] * rng.random((3, 2, 80))
    x /= x.sum(2, keepdims=True)
    np.save("A.npy", matrix)
    np.save("y.npy", x @ matrix.T)
    np.savetxt("groups.txt", np.arange(80) // 4, "%d")
    options = "--joint --groups groups.txt --nonnegative --sum-to-one"
    cli(f"solve A.npy y.npy {options} -o x.npy --errors e.csv --plot x.png")
    assert compute_nmse_db(np.load("x.npy"), x) < -60
    assert np.loadtxt("e.csv").shape == (3,)
    assert "three axes" in cli(f"solve A.npy y.npy {options} -o x.csv", 1)


def test_fit_reports_the_selected_decoder(cli, matrix, rng):
    x = rng.standard_normal((200, 80)).cumsum(1)
    for name, array in {"A": matrix, "X": x, "W": x[:, ::8] ** 3, "Y": x @ matrix.T}.items():
        np.save(name, array)
    figures = json.loads(cli("fit A.npy --codes X.npy --side W.npy --steps 0 -o m.sfold --json"))
    assert figures["algorithm"] == "linear"
    assert {"linear", "mixture", "linear with side"} <= set(figures["candidates"])
    cli("solve m.sfold Y.npy --side W.npy -o x.npy")
    assert compute_nmse_db(np.load("x.npy"), x) < -15
    assert "(N, 10)" in cli("solve m.sfold Y.npy --side X.npy -o x.npy", 1)


def test_lasso_reads_groups_weights_and_start(cli, matrix, rng):
    y, labels = draw_sparse_signals(rng, 5, 80, 6) @ matrix.T, np.arange(80) // 4
    options = {"groups": labels, "weights": np.arange(1, 21) / 10, "start": np.ones(80)}
    for name, array in {"A": matrix, "Y": y, **options}.items():
        np.savetxt(f"{name}.csv", array, delimiter=",")
    files = " ".join(f"--{name} {name}.csv" for name in options)
    command = f"lasso A.csv Y.csv --lam 0.1 --nonnegative {files} -o x.csv"
    cli(f"{command} --gaps gaps.npy")
    expected = sf.lasso(matrix, y, 0.1, nonnegative=True, **options)
    np.testing.assert_allclose(np.loadtxt("x.csv", delimiter=","), expected.x)
    np.testing.assert_allclose(np.load("gaps.npy"), expected.gap)
    assert "5 are short" in cli(f"{command} --max-iterations 1 --strict", 3)

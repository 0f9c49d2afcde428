import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from problems import build_dome_lights, build_sphere_normals, draw_guided_scene

from sparsefold.papers import baselines, convergence, sparse, table2
from sparsefold.papers.experiment import Experiment, ResultTable


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_table1_matches_published_ranking(cli):
    cli("reproduce lesita-table1 --quick -o out")
    table = {(row["Method"], row["ρ"]): row for row in read_csv_rows("out/nmse.csv")}
    assert float(table["SITA", "25"]["T = 7"]) == pytest.approx(-3.00, abs=0.5)
    assert float(table["LeSITA", "25"]["T = 7"]) < float(table["LISTA", ""]["T = 7"]) < -15
    assert float(table["Default solver", "25"]["T = 7"]) < -43.54


def test_convergence_writes_table_and_plot(cli):
    cli("reproduce ebt-convergence --quick -o out")
    assert len(read_csv_rows("out/nmse.csv")) == 13
    assert all(float(row["noiseless"]) < -5 for row in read_csv_rows("out/nmse.csv"))
    assert cv2.imread("out/convergence.png") is not None


def test_adaptivity_resumes_from_cached_results(cli):
    first_output = cli("reproduce ebt-adaptivity --quick -o out --json")
    assert json.loads(first_output)["nmse"]["rows"][2][3] > 10  # EBT's gain on much sparser signals
    modified_time = Path("out/cells/alista.json").stat().st_mtime_ns
    Path("out/cells/lista-cp.json").unlink()
    assert cli("reproduce ebt-adaptivity --quick -o out --json") == first_output
    assert Path("out/cells/alista.json").stat().st_mtime_ns == modified_time
    assert "seed 0, not 1" in cli("reproduce ebt-adaptivity --quick --seed 1 -o out", 1)


def test_ebt_lista_beats_least_squares_on_outliers(cli):
    assert "needs --data" in cli("reproduce ebt-photometric --quick -o out", 1)
    Path("data").mkdir()
    normals, mask = build_sphere_normals(17)
    np.save("data/normals.npy", normals)
    np.save("data/lights.npy", build_dome_lights(40))
    cv2.imwrite("data/mask.png", mask.astype("B") * 255)
    cli("reproduce ebt-photometric --quick --data data -o out")
    assert all(
        float(r["ebt-lista-ss"]) < float(r["least-squares"])
        for r in read_csv_rows("out/errors.csv")
    )


def test_table2_holds_out_paper_scenes_in_original_layout(cli):
    Path("data/country").mkdir(parents=True)
    for number in (1, 2, 70):
        for band, image in zip(("nir", "rgb"), draw_guided_scene(number), strict=True):
            cv2.imwrite(f"data/country/{number:04}_{band}.tiff", image)
    training, tests = table2._read_scenes(Path("data"), quick=False)
    assert (len(training), list(tests["paper-scenes"])) == (2, ["country/0070"])
    cli("reproduce lesita-table2 --quick --data data -o out")
    overlapping, _, true_rate, *_ = read_csv_rows("out/means.csv")
    assert float(true_rate["Measurements a pixel"]) == 0.5
    assert float(overlapping["Linear"]) > float(true_rate["Linear"])


def test_coupled_codes_have_requested_common_support(rng):
    _, x, side = sparse.draw_coupled_codes(np.eye(256, dtype="f"), 15, rng, 50)
    assert {*(x != 0).sum(1), *(side != 0).sum(1)} == {25}
    assert {*(x * side > 0).sum(1), *(x * side != 0).sum(1)} == {15}


def test_ternary_rows_have_13_entries_of_equal_magnitude(rng):
    start = torch.tensor(rng.standard_normal((4, 256), np.float32))
    for row in baselines.TernaryBlockMatrix(start, torch.eye(256), "learned").matrix.abs():
        assert (row > 1e-6).sum() == 13
        assert row[row > 1e-6].std() < 1e-6


def test_two_phase_fit_recovers_slopes_and_break_layer():
    curve = np.cumsum([-2] * 6 + [-7] * 10)
    assert convergence._fit_two_phases(list(curve)) == pytest.approx([-2, 6, -7])


def test_image_names_are_escaped_in_csv_and_markdown(tmp_path):
    table = ResultTable("t", "", ["Image"], [["=1+1|<b>"]])
    Experiment("", tmp_path, None, True, 0, "cpu").write_tables([table])
    assert read_csv_rows(tmp_path / "t.csv") == [{"Image": "'=1+1|<b>"}]
    assert r"=1+1\|\<b\>" in table.format_markdown()

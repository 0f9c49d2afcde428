import json
import pickle
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies as st
from problems import compute_nmse_db, read_satellite_pair

import sparsefold as sf
from sparsefold.files import migrations
from sparsefold.files.measurements import Measurements
from sparsefold.files.model_file import ModelFile
from sparsefold.runtime.graph import Graph

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "0.1.0"


def test_format_1_files_reproduce_saved_results():
    expected = np.load(FIXTURES / "expected-1.npz")
    solver, model = sf.load(FIXTURES / "solver-1.sfold"), sf.load(FIXTURES / "image-1.sfold")
    y = Measurements.read(FIXTURES / "measurements-1.npz")
    for device in (None, "cpu"):
        np.testing.assert_allclose(
            solver.solve(expected["y"], device=device).x, expected["x"], atol=1e-3
        )
        np.testing.assert_allclose(model.recover(y, device=device), expected["image"], atol=1e-2)
    expected.close()


@settings(max_examples=150)
@given(st.data())
def test_damaged_model_file_raises(scratch, data):
    contents = (FIXTURES / "solver-1.sfold").read_bytes()
    header = 8 + int.from_bytes(contents[:8], "little")
    position = data.draw(st.integers(0, header) | st.integers(0, len(contents) - 1))
    flipped = (
        contents[:position]
        + bytes([contents[position] ^ data.draw(st.integers(1, 255))])
        + contents[position + 1 :]
    )
    (scratch / "m.sfold").write_bytes(data.draw(st.sampled_from([contents[:position], flipped])))
    try:
        loaded = sf.load(scratch / "m.sfold")
    except sf.InputError as error:
        assert "m.sfold" in str(error)  # noqa: PT017
    else:  # only whitespace in the header changed
        assert loaded.file.settings == sf.load(FIXTURES / "solver-1.sfold").file.settings
        assert position < header


def test_foreign_newer_and_truncated_model_files_raise(solver, tmp_path, monkeypatch):
    oversized_header = json.dumps(
        {"a": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}
    )
    files = {
        "not a readable": [
            pickle.dumps({}),
            struct.pack("<Q", len(oversized_header)) + oversized_header.encode(),
        ],
        "not a sparsefold model": [safetensors.numpy.save({"a": np.ones(1)})],
    }
    for message, contents in files.items():
        for content in contents:
            (tmp_path / "m").write_bytes(content)
            with pytest.raises(sf.InputError, match=message):
                sf.load(tmp_path / "m")
    (tmp_path / "m").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "STEPS", [*migrations.STEPS, None])
        solver.save(tmp_path / "m")
    with pytest.raises(sf.InputError, match="upgrade sparsefold"):
        sf.load(tmp_path / "m")


def parametrize_released_files(kind):
    return pytest.mark.parametrize(
        "path", sorted(RELEASED.glob(f"{kind}-*.sfold")), ids=lambda p: p.stem
    )


@parametrize_released_files("solver")
@pytest.mark.parametrize("device", [None, "cpu"])
def test_released_solvers_reproduce_saved_results(path, device, tmp_path):
    with np.load(path.with_suffix(".npz")) as file:
        saved = dict(file)
    sf.load(path).save(tmp_path / "again.sfold")
    result = sf.load(tmp_path / "again.sfold").solve(saved["y"], saved.get("side"), device=device)
    solver = sf.load(path)
    if solver.settings.algorithm:  # the compiled solver has replaced the trained network
        assert (
            compute_nmse_db(result.x, saved["truth"])
            < compute_nmse_db(saved["x"], saved["truth"]) + 1.5
        )
        assert solver.settings.uneven == ("log_odds" in solver.file.weights)
    assert compute_nmse_db(result.x, saved["x"]) < (-54 if solver.settings.algorithm else -70)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("0.2.0/*.sfold")), ids=lambda p: p.stem)
def test_format_3_solvers_reproduce_saved_results(path, tmp_path):
    with np.load(path.with_suffix(".npz")) as file:
        saved = dict(file)
    sf.load(path).save(tmp_path / "again.sfold")
    solver = sf.load(tmp_path / "again.sfold")
    result = solver.solve(saved["y"], saved.get("side"))
    assert solver.settings.algorithm == saved["algorithm"]
    assert compute_nmse_db(result.x, saved["x"]) < compute_nmse_db(saved["x"], saved["truth"]) - 10
    np.testing.assert_allclose(result.error, saved["error"], rtol=0.2)
    if solver.settings.experts:
        rebuilt = solver.solve(saved["y"], saved.get("side"), device="cpu")
        assert compute_nmse_db(rebuilt.x, saved["x"]) < -70


@parametrize_released_files("image")
@pytest.mark.parametrize("device", [None, "cpu"])
def test_released_image_models_reproduce_saved_results(path, device):
    with np.load(path.with_suffix(".npz")) as saved:
        y = (
            Measurements.read(RELEASED / "measurements.npz")
            if "compress" in path.name
            else saved["y"]
        )
        result = sf.load(path).recover(y, saved["guide"], mask=saved.get("mask"), device=device)
        np.testing.assert_allclose(result, saved["image"], atol=1e-2)


def test_setting_missing_from_old_file_has_default():
    @dataclass
    class NewerSettings:
        layers: int
        added: str = "default"

    assert ModelFile.read(RELEASED / "solver-lesita.sfold").parse_settings(
        NewerSettings
    ) == NewerSettings(3)


def test_each_migration_step_runs_once_and_in_order(tmp_path, monkeypatch):
    def create_step(letter):
        return lambda file: replace(
            file, settings={"steps": file.settings.get("steps", "") + letter}
        )

    monkeypatch.setattr(migrations, "STEPS", [create_step("a"), create_step("b")])
    ModelFile.read(RELEASED / "solver-lesita.sfold").save(tmp_path / "m.sfold")
    migrations.STEPS.append(create_step("c"))
    assert ModelFile.read(tmp_path / "m.sfold").settings == {"steps": "abc"}


def test_pickled_measurements_preserve_metadata(image_model):
    y = image_model.measure(read_satellite_pair(37, 53)[0])
    copy = pickle.loads(pickle.dumps(y))
    assert (copy.image_type, copy.fingerprint) == ("uint16", image_model.fingerprint)
    np.testing.assert_array_equal(image_model.recover(copy), image_model.recover(y))


@pytest.mark.parametrize("tensor_source", ["initializer", "constant"])
@pytest.mark.parametrize("location", ["secret", "./secret", "../..{}/secret", "{}/secret"])
def test_graph_cannot_read_local_file(tmp_path, monkeypatch, tensor_source, location):
    monkeypatch.chdir(tmp_path)
    np.arange(4096, dtype="f").tofile("secret")
    tensor = onnx.numpy_helper.from_array(np.zeros(4096, "f"), "w")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]>'
        "g (float[4096] y) => (float[4096] x) { x = Add (y, w) }"
    )

    def run_graph():
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        if tensor_source == "constant":
            copy.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
        else:
            copy.graph.initializer.append(tensor)
        file = ModelFile("signals", {"shared": {"g": []}}, {}, {"g": copy.SerializeToString()})
        return Graph(file, "g")(y=np.ones(4096, "f"))[0]

    assert run_graph().sum() == 4096
    onnx.external_data_helper.set_external_data(tensor, location.format(tmp_path))
    tensor.ClearField("raw_data")
    with pytest.raises(sf.InputError, match="cannot run this model"):
        run_graph()


def test_measurements_read_plain_archive_and_reject_newer_format(image_model, tmp_path):
    y = image_model.measure(read_satellite_pair()[0])
    np.savez(tmp_path / "plain.npz", readings=np.asarray(y))
    assert np.array_equal(Measurements.read(tmp_path / "plain.npz"), y)
    y.save(tmp_path / "y.npz")
    with np.load(tmp_path / "y.npz") as saved:
        np.savez(tmp_path / "newer.npz", **dict(saved) | {"version": 2})
    with pytest.raises(sf.InputError, match="format 2; upgrade"):
        Measurements.read(tmp_path / "newer.npz")

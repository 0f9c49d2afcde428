"""`sf.imaging.train(pairs, operator=A)`, and loading the models that it returns."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, sparse

import sparsefold as sf
from sparsefold.imaging.reconstruction.imaging_operator import ImagingOperator
from sparsefold.imaging.reconstruction.training import fine_tuning, instrument_examples
from sparsefold.runtime.eager import copy_weights

MASK = np.random.default_rng(0).random((16, 24)) < 0.3
SAMPLING, FOURIER = sf.operators.Mask(MASK), sf.operators.Fourier(MASK)


def draw_pair(seed, shape=MASK.shape):
    """Return a target with row stripes, which the shipped network does not know, and a guide."""
    guide = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2)
    return 1 + guide + 0.3 * (np.arange(shape[0]) % 2)[:, None], guide


PAIRS = [draw_pair(seed) for seed in range(3)]


@pytest.fixture
def train_weights(monkeypatch):
    """`train` without tracing, which takes seconds: it returns the weights."""
    monkeypatch.setattr(fine_tuning, "pack_network", lambda network, _: copy_weights(network))
    return sf.imaging.train


def have_equal_values(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


def test_tuned_model_gains_on_new_image_and_round_trips(tmp_path):
    model = sf.imaging.train(
        PAIRS, operator=SAMPLING, steps=8, learning_rate=0.002, noise=0, description="Mine."
    )
    model.save(tmp_path / "tuned.sfold")
    loaded, (target, guide) = sf.load(tmp_path / "tuned.sfold"), draw_pair(9)
    shipped_x, tuned_x, loaded_x = (
        sf.imaging.reconstruct(SAMPLING, target[MASK], guide, model=each).x
        for each in (None, model, loaded)
    )
    assert np.linalg.norm(tuned_x - target) < np.linalg.norm(shipped_x - target)
    np.testing.assert_array_equal(loaded_x, tuned_x)
    assert loaded.settings.description == f"{sf.load('guided').settings.description} Mine."
    module = sf.network("guided", SAMPLING, model=loaded)
    assert have_equal_values(copy_weights(module.network), model.file.weights)


def test_diverging_run_returns_start_weights(train_weights):
    weights = train_weights(PAIRS, operator=SAMPLING, steps=1, learning_rate=30)
    assert have_equal_values(weights, sf.load("guided").file.weights)


def test_checkpoint_resumes_only_with_same_operator(train_weights, tmp_path):
    options = {"steps": 1, "checkpoint": tmp_path / "run.checkpoint"}
    first, second = (train_weights(PAIRS, operator=SAMPLING, **options) for _ in range(2))
    assert have_equal_values(first, second)
    with pytest.raises(sf.InputError, match="was made with operator"):
        train_weights(PAIRS, operator=sf.operators.Mask(MASK[::-1]), **options)


@pytest.mark.parametrize(
    ("operator", "phase", "expected"),
    [(SAMPLING, 1, {True}), (SAMPLING, 1j, {False}), (FOURIER, 1, {True, False})],
)
def test_training_covers_each_domain_of_x(train_weights, monkeypatch, operator, phase, expected):
    reconstruct_planes, is_real_values = fine_tuning.reconstruct_planes, set()

    def record_domain(network, layout, y, guide):
        if network.training:
            is_real_values.add(layout.is_real)
        return reconstruct_planes(network, layout, y, guide, stage_count=1)

    monkeypatch.setattr(fine_tuning, "reconstruct_planes", record_domain)
    train_weights([phase * target for target, _ in PAIRS], operator=operator, steps=8)
    assert is_real_values == expected


@pytest.mark.parametrize("shape", [(2, 16, 24), (16, 24, 2)])
def test_operator_with_slices_or_bands_trains(monkeypatch, shape):
    monkeypatch.setattr(fine_tuning, "pack_network", lambda network, _: network)
    operator = sf.operators.Mask(np.random.default_rng(0).random(shape) < 0.4)
    pairs = [(np.stack([target] * 2, shape.index(2)), guide) for target, guide in PAIRS]
    network = sf.imaging.train(pairs, operator=operator, steps=1)
    assert 0 < network.head.weight.grad.norm() < np.inf


def create_simulator(pairs, noise):
    layout = ImagingOperator(SAMPLING, MASK.shape, is_real=True)
    images = instrument_examples.convert_pairs(pairs, layout)
    return instrument_examples.CropSimulator(SAMPLING, images, noise), layout


def test_noise_is_relative_to_range_of_target():
    simulator, layout = create_simulator([(1000 * PAIRS[0][0], None)], noise=0.1)
    crops = [simulator.draw_validation_crop(index, layout) for index in range(40)]
    noise = np.array([crop.y - crop.target[0, 0][MASK] for crop in crops])
    assert noise.std() / np.ptp(crops[0].target) == pytest.approx(0.1, rel=0.15)


def test_training_guides_are_aligned_blank_or_wrong(rng):
    images = rng.standard_normal((4, 40, 40))
    simulator, layout = create_simulator(zip(images, images, strict=True), noise=0)
    crops = [simulator.draw_training_crop(rng, layout) for _ in range(200)]
    correlations = np.array(
        [np.corrcoef(c.target.ravel(), c.guide[0, 0].ravel())[0, 1] for c in crops if c.guide.any()]
    )
    assert 150 < len(correlations) < 190
    assert np.mean(correlations > 0.6) > 0.6
    assert np.mean(correlations < 0.3) > 0.1


def test_single_image_is_split_without_overlap():
    simulator, _ = create_simulator([(np.arange(20.0 * 60).reshape(20, 60), None)], noise=0)
    (training,), (held_out,) = instrument_examples.split_pairs(simulator.pairs, MASK.shape)
    assert (training.target.shape[2:], held_out.target.shape[2:]) == ((20, 36), (20, 24))
    assert not np.isin(held_out.target, training.target).any()


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (PAIRS, {"task": "denoise", "ratio": 0.1}, "operator excludes task, ratio"),
        (PAIRS, {"layers": 3}, "operator excludes layers"),
        (PAIRS, {"operator": None, "shape": (16, 24)}, "applies only with operator"),
        (PAIRS, {"operator": SAMPLING.toarray()}, "pass shape="),
        (PAIRS, {"operator": sf.operators.Mask(np.ones((600, 600), bool))}, "limit is 262,144"),
        (PAIRS, {"start": "guided"}, "start has type str"),
        (PAIRS, {"noise": -1}, "noise must be"),
        (PAIRS, {"learning_rate": -1}, "learning_rate must be .* got -1$"),
        ([], {}, "pairs is empty"),
        (PAIRS[:1], {}, "none for validation"),
        ([np.ones((24, 16))], {}, r"target 0 has shape \(24, 16\)"),
        ([np.full((16, 24), np.nan)], {}, "target 0"),
        ([(np.ones((16, 24)), np.ones((8, 12)))], {}, r"guide 0 has shape \(8, 12\)"),
    ],
)
def test_invalid_arguments_raise(pairs, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.imaging.train(pairs, **{"operator": SAMPLING, "steps": 0} | options)


def test_guided_model_is_rejected_where_block_model_is_required():
    with pytest.raises(sf.InputError, match="start has type ReconstructionModel"):
        sf.imaging.train(PAIRS, start=sf.load("guided"))
    with pytest.raises(sf.InputError, match="pass an ImageModel"):
        sf.imaging.compare(sf.load("guided"), PAIRS[0][0])


def test_command_trains_model_for_reconstruct_command(cli):
    Path("scenes").mkdir()
    for index, (target, _) in enumerate(PAIRS):
        Image.fromarray((100 * target).astype("uint8")).save(f"scenes/{index}.png")
    sparse.save_npz("A.npz", sparse.csr_array(SAMPLING.toarray()))
    np.save("y.npy", PAIRS[0][0][MASK])
    command, options = (
        "image train scenes --steps 1 -o tuned.sfold",
        "--operator A.npz --shape 16,24",
    )
    assert "add --shape" in cli(f"{command} --operator A.npz", 1)
    assert "in Python" in cli(f"{command} --operator mri", 1)
    assert "excludes ratio" in cli(f"{command} {options} --ratio 0.5", 1)
    assert json.loads(cli(f"{command} {options} --json"))["validation_db"] < -8
    cli(f"reconstruct y.npy {options} --model tuned.sfold -o x.npy")
    expected = sf.imaging.reconstruct(SAMPLING, np.load("y.npy"), model=sf.load("tuned.sfold")).x
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-3)


def test_commands_describe_or_reject_guided_model(cli):
    np.save("y.npy", np.ones((2, 5)))
    assert json.loads(cli("info guided --json"))["job"] == "reconstruction"
    assert "pass a solver" in cli("solve guided y.npy -o x.npy", 1)
    assert "pass an image model" in cli("image recover guided y.npy -o x.png", 1)
    assert "ONNX cannot" in cli("export guided -o x.onnx", 1)

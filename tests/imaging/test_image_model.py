from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from problems import compute_psnr_db, draw_guided_scene, read_satellite_pair
from skimage.metrics import structural_similarity

import sparsefold as sf
from sparsefold.common.tiling import generate_tiles
from sparsefold.imaging import windows
from sparsefold.imaging.block_model import fit, measurement_layers, model as model_module
from sparsefold.imaging.block_model.evaluate import compare, compute_ssim
from sparsefold.training.checkpoint import TrainingHistory

NIR, RGB = read_satellite_pair()
PAIRS = [draw_guided_scene(seed) for seed in range(6)]
SMALL_MODEL = {"layers": 2, "width": 12, "steps": 60}
PHI = np.random.default_rng(0).standard_normal((12, 25))

LAYERS = {
    "denoise": measurement_layers.IdentityLayer(),
    "inpaint": measurement_layers.MaskLayer(),
    **{f"upsample-{factor}": measurement_layers.BlockMeanLayer(factor) for factor in (2, 4, 8)},
    **{
        sensing: measurement_layers.BlockMatrixLayer(
            torch.tensor(PHI).float(), torch.eye(25), sensing
        )
        for sensing in ("learned", "binary", "fixed")
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_pseudo_inverse_matches_minimum_norm_solution(name, rng):
    layer, size = LAYERS[name], 10 if name in ("learned", "binary", "fixed") else 16
    x = torch.tensor(rng.standard_normal((2, 1, size, 2 * size), np.float32))
    mask = torch.tensor(rng.random((1, 1, size, 2 * size)) < 0.5).float()
    unit_images = torch.eye(2 * size**2).reshape(-1, 1, size, 2 * size)
    matrix = layer.measure(unit_images, mask).flatten(1).double().numpy().T
    y = layer.measure(x, mask)
    np.testing.assert_allclose(y.flatten(1), x.flatten(1).numpy() @ matrix.T, atol=1e-4)
    expected = y.flatten(1).numpy() @ np.linalg.pinv(matrix).T
    np.testing.assert_allclose(layer.apply_pseudo_inverse(y, mask).flatten(1), expected, atol=1e-4)


def test_local_gains_solve_the_normal_equations(rng):
    regressors, target = rng.standard_normal((1, 6, 9, 9)), rng.standard_normal((1, 1, 9, 9))
    design = regressors.reshape(6, -1)
    gram = design @ design.T
    expected = np.linalg.solve(gram + 0.02 * gram.trace() / 6 * np.eye(6), design @ target.ravel())
    gains = windows.fit_local_gains(torch.tensor(target), torch.tensor(regressors), 6, 3, 0.02)
    np.testing.assert_allclose(gains[0, :, 4, 4], expected, atol=1e-6)


def test_measure_multiplies_each_block_by_matrix(image_model):
    y = image_model.measure(NIR)
    assert y.shape == (6, 6, 64)
    np.testing.assert_allclose(
        y[1, 2], image_model.matrix.astype(float) @ NIR[16:32, 32:48].ravel()
    )
    np.testing.assert_allclose(image_model.measure(image_model.recover(y, RGB)), y, atol=0.05)


@pytest.mark.parametrize(
    "name", ["nir-compress-10", "nir-compress-25", "nir-compress-50", "nir-upsample-4"]
)
def test_shipped_model_improves_on_baseline_and_uses_guide(name):
    model, (nir, rgb) = sf.load(name), read_satellite_pair(160, 160)
    guided, unguided = (compare(model, nir, guide).scores() for guide in (rgb, None))
    assert guided["psnr"] > unguided["psnr"] + 0.3
    assert unguided["psnr"] > unguided["baseline_psnr"]
    assert "EPFL" in model.settings.description
    assert sum(weight.nbytes for weight in model.file.weights.values()) < 2.5e6
    y = model.measure(nir[:50, :70])
    onnx_image, torch_image = (model.recover(y, rgb[:50, :70], device=d) for d in (None, "cpu"))
    assert compute_psnr_db(onnx_image, torch_image) > 90


def test_wrong_guide_loses_less_than_0_3_db(image_model, rng):
    nir, rgb = read_satellite_pair(192, 192)
    y = image_model.measure(nir)
    unguided = compute_psnr_db(image_model.recover(y), nir)
    for bad_guide in (np.roll(rgb, 2, 1), rng.random(rgb.shape), np.ones(nir.shape), rgb[::-1]):
        assert compute_psnr_db(image_model.recover(y, bad_guide), nir) > unguided - 0.3


@pytest.mark.parametrize("name", ["nir-compress-25", "nir-upsample-4"])
@pytest.mark.parametrize("shape", [(37, 53), (16, 40), (16, 16), (5, 5), (1, 1)])
def test_recover_preserves_any_image_shape(name, shape):
    model, image = sf.load(name), np.add.outer(np.arange(shape[0]), 100.0 + np.arange(shape[1]))
    y = np.array(model.measure(image))
    for recovered in (model.recover(y, guide=image), model.recover(y, shape=shape)):
        assert recovered.shape == shape
        np.testing.assert_allclose(recovered, image, atol=3)


@pytest.mark.parametrize(("gain", "offset"), [(1 / 16, 0), (1e-4, -5), (1e-12, 0), (1e3, 1e8)])
def test_recover_is_equivariant_to_gain_and_offset(image_model, gain, offset):
    expected = image_model.recover(image_model.measure(NIR), RGB)
    recovered = image_model.recover(image_model.measure(NIR * gain + offset), RGB * 1e-3 - 1)
    assert compute_psnr_db((recovered - offset) / gain, expected) > 70


def test_tiled_recovery_matches_untiled(image_model, monkeypatch):
    nir, rgb = read_satellite_pair(300, 290)
    y = image_model.measure(nir)
    untiled = image_model.recover(y, rgb)
    monkeypatch.setattr(model_module, "generate_tiles", partial(generate_tiles, side=112))
    assert 0 < np.abs(image_model.recover(y, rgb) - untiled).max() < np.ptp(nir) / 255 / 2


def test_tensor_input_returns_tensor(image_model):
    image = torch.tensor(NIR.astype("f"))
    assert image_model.recover(image_model.measure(image)).dtype == torch.float32


@pytest.mark.parametrize(
    "options",
    [
        {"task": "upsample", "factor": 2},
        {"task": "upsample", "factor": 8},
        {"task": "denoise"},
        {"task": "inpaint"},
        {"binary": True, "noise": 0.02},
        {"matrix": PHI},
    ],
    ids=str,
)
def test_trained_model_exceeds_baseline_psnr(options, tmp_path):
    sf.imaging.train(PAIRS, **SMALL_MODEL, **options).save(tmp_path / "m.sfold")
    model = sf.load(tmp_path / "m.sfold")
    scores = compare(model, *(image[:59, :47] for image in draw_guided_scene(99))).scores()
    assert scores["psnr"] > scores["baseline_psnr"] + 1
    if "binary" in options:
        assert set(np.unique(model.matrix)) == {-1, 1}
    if "matrix" in options:
        np.testing.assert_allclose(model.matrix, PHI, rtol=1e-6)


@pytest.mark.parametrize("coupling", ["a", "b"])
def test_lesita_training_improves_validation_psnr(coupling):
    options = {"method": "lesita", "coupling": coupling, "layers": 3}
    model, untrained = (sf.imaging.train(PAIRS, steps=steps, **options) for steps in (14, 0))
    assert model.settings.validation_db > untrained.settings.validation_db
    assert model.file.weights["decoder.dictionary.matrix"].shape == (256, 512)
    target, guide = (image[:40, :55] for image in draw_guided_scene(99))
    y = model.measure(target)
    recovered = model.recover(y, guide)
    assert compute_psnr_db(recovered, target) > compute_psnr_db(model.baseline(y), target) - 1
    assert compute_psnr_db(recovered, model.recover(y, guide, device="cpu")) > 90
    assert not np.allclose(recovered, model.recover(y))


def test_fine_tuning_copies_start_weights(image_model):
    unchanged = sf.imaging.train([target for target, _ in PAIRS], start=image_model, steps=0)
    actual, expected = (model.recover(model.measure(NIR)) for model in (unchanged, image_model))
    assert compute_psnr_db(actual, expected) > 80
    other = sf.imaging.train(PAIRS, ratio=0.5, start=image_model, steps=0)
    assert other.matrix.shape == (128, 256)
    assert "EPFL" in other.settings.description
    smaller = sf.imaging.train(PAIRS, factor=2, start=sf.load("nir-upsample-4"), steps=0)
    assert smaller.measure(NIR).shape == (48, 48)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor": 2}, "factor is not an option of task 'compress'"),
        ({"ratio": 25}, "ratio"),
        ({"task": "denoise", "noise": 25}, "got 25; it is a fraction of the image's range"),
        ({"matrix": PHI.T}, "block²"),
        ({"task": "inpaint", "method": "lesita"}, "only task 'compress', got 'inpaint'"),
    ],
)
def test_invalid_training_options_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.imaging.train(PAIRS, **options)


def test_inpainting_ignores_values_of_unknown_pixels(rng):
    model = sf.imaging.train(PAIRS, "inpaint", **SMALL_MODEL | {"steps": 2})
    observed_mask = rng.random(NIR.shape) < 0.5
    recovered = model.recover(np.where(observed_mask, NIR, np.nan), mask=observed_mask)
    np.testing.assert_array_equal(
        recovered, model.recover(NIR * observed_mask, mask=255 * observed_mask)
    )
    np.testing.assert_allclose(recovered[observed_mask], NIR[observed_mask], rtol=1e-5)
    with pytest.raises(sf.InputError, match="needs a mask"):
        model.recover(NIR)


def test_upsampling_baseline_matches_opencv_bicubic():
    model = sf.load("nir-upsample-4")
    small = cv2.resize(NIR.astype("f"), (24, 24), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(model.measure(NIR), small, rtol=1e-5)
    bicubic = cv2.resize(small, (96, 96), interpolation=cv2.INTER_CUBIC)
    np.testing.assert_allclose(model.baseline(small), bicubic, rtol=1e-4)


def test_mismatched_inputs_raise(image_model):
    y = image_model.measure(NIR)
    with pytest.raises(sf.InputError, match=r"90×96.*96×96"):
        image_model.recover(y, RGB[:90])
    with pytest.raises(sf.InputError, match=r"40×96.*96×96"):
        image_model.recover(np.array(y), RGB[:40])
    with pytest.raises(sf.InputError, match="another model's matrix"):
        sf.imaging.train(PAIRS, **SMALL_MODEL | {"steps": 0}).recover(y)
    with pytest.raises(sf.InputError, match="one band"):
        image_model.measure(RGB)
    with pytest.raises(sf.InputError, match="the limit is"):
        image_model.measure(np.broadcast_to(0, (10**5, 10**5)))
    y[2, 3, 0] = np.nan
    with pytest.raises(sf.InputError, match="row 2, column 3"):
        image_model.recover(y)


@pytest.mark.parametrize("name", ["nir-compress-25", "nir-upsample-4"])
def test_untagged_nodata_value_in_y_is_an_unknown_block(name):
    model = sf.load(name)
    y = np.array(model.measure(NIR))
    expected, block = model.recover(y, RGB), model.settings.block
    y[0, 0] = -3.4e38
    recovered = model.recover(y, RGB)
    assert np.isnan(recovered[:block, :block]).all()
    assert np.isnan(recovered).sum() == block**2
    assert compute_psnr_db(recovered[48:], expected[48:]) > 50


def test_ssim_agrees_with_scikit_image():
    target, other = draw_guided_scene(0)[0], draw_guided_scene(0)[1][..., 0]
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255}
    assert compute_ssim(other, target) == pytest.approx(
        structural_similarity(other, target, **options)
    )


def test_time_budget_includes_reading_and_fixed_matrix_omits_moments(monkeypatch, rng):
    clock, configs = [0.0], []

    def read_slowly():
        clock[0] += 50
        yield rng.random((40, 40))

    def record_config(self, network, config, identity):
        configs.append(config)
        return TrainingHistory(0, 0)

    monkeypatch.setattr(fit, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(fit.TrainingData, "train_network", record_config)
    matrix = rng.standard_normal((16, 64), "f")
    model = sf.imaging.train(read_slowly(), matrix=matrix, layers=1, width=4, minutes=2)
    assert 60 < 60 * configs[0].minutes < 70
    operator_weights = [
        weight for name, weight in model.file.weights.items() if name.startswith("operator.")
    ]
    assert sum(weight.nbytes for weight in operator_weights) == 3 * matrix.nbytes


def test_picture_panels_have_distinct_labels(image_model, rng):
    picture = compare(image_model, rng.random((32, 120)), rng.random((32, 120))).picture()
    labels = [picture[:-32, left : left + 120] for left in range(0, 4 * 124, 124)]
    assert len({label.tobytes() for label in labels}) == 4
    assert all(label.min() < 100 for label in labels)


def test_coupling_changes_lesita_dictionary():
    options = {"method": "lesita", "layers": 1, "steps": 7}
    a, b = (sf.imaging.train(PAIRS, coupling=name, **options).file.weights for name in "ab")
    assert not np.array_equal(a["decoder.dictionary.matrix"], b["decoder.dictionary.matrix"])


def test_comparison_baseline_exceeds_linear_decoder_of_learned_matrix(image_model):
    target = draw_guided_scene(3)[0]
    linear_estimate = image_model.baseline(image_model.measure(target))
    baseline = compare(image_model, target).baseline
    assert compute_psnr_db(baseline, target) > compute_psnr_db(linear_estimate, target)

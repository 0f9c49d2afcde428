"""The components of `upsample`, against Pillow, SciPy, GDAL and plain algebra."""

import numpy as np
import pytest
import rasterio
import torch
from hypothesis import given, strategies as st
from PIL import Image
from rasterio import Affine
from scipy import ndimage

from sparsefold.files import images
from sparsefold.imaging.upsampling import grids, mixing, synthetic, training
from sparsefold.imaging.upsampling.examples import ExampleSampler
from sparsefold.imaging.upsampling.kernels import KERNELS
from sparsefold.imaging.upsampling.network import Upsampler
from sparsefold.imaging.upsampling.phase import PhaseModel
from sparsefold.imaging.upsampling.registration import Offset
from sparsefold.imaging.upsampling.sampling import SampleAxis, build_operators
from sparsefold.imaging.upsampling.scenes import pack_scene
from sparsefold.training.trainer import Objective, TrainingConfig, train_module


def infer_alignment(offset, kernel):
    return PhaseModel(offset, (4, 4)).infer_alignment(encode_one_hot(kernel))


def encode_one_hot(kernel):
    return np.array([name == kernel for name in KERNELS], "f")


def build_square_operators(kernel, small, large, phase=0.0):
    factor = large / small
    centers = (torch.arange(small)[None] + 0.5) * factor - 0.5 + phase
    axis = SampleAxis(centers, torch.tensor(factor), torch.tensor(float(large)), large)
    return build_operators((axis, axis), torch.tensor(encode_one_hot(kernel))[None])


@pytest.mark.parametrize(
    ("kernel", "small"), [("bicubic", 12), ("bicubic", 17), ("bilinear", 19), ("box", 16)]
)
def test_downsampling_matches_pillow(rng, kernel, small):
    image = rng.random((48, 48), "f")
    expected = Image.fromarray(image).resize((small, small), Image.Resampling[kernel.upper()])
    actual = build_square_operators(kernel, small, 48).downsample(torch.tensor(image)[None, None])
    np.testing.assert_allclose(actual[0, 0], expected, atol=1e-5)


def test_first_pixel_phase_matches_strided_sampling(rng):
    image = rng.random((48, 48), "f")
    point, blurred = (
        build_square_operators(kernel, 12, 48, -1.5).downsample(torch.tensor(image)[None, None])[
            0, 0
        ]
        for kernel in ("point", "gaussian 0.5")
    )
    np.testing.assert_allclose(point, image[::4, ::4], atol=1e-6)
    expected = ndimage.gaussian_filter(image, 2)[::4, ::4]
    np.testing.assert_allclose(blurred[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-3)


@pytest.mark.parametrize("kernel", ["point", "box", "bicubic"])
def test_upsampling_is_right_inverse_of_downsampling(rng, kernel):
    operators, small = (
        build_square_operators(kernel, 17, 48),
        torch.tensor(rng.random((1, 1, 17, 17), "f")),
    )
    assert (operators.downsample(operators.upsample(small)) - small).std() < 0.04 * small.std()
    np.testing.assert_allclose(operators.upsample(torch.ones_like(small)), 1, atol=1e-5)


@given(st.floats(1.5, 16), st.floats(-30, 30), st.integers(0, 200), st.integers(16, 99))
def test_find_small_span_contains_all_covered_centers(factor, origin, start, length):
    axis = grids.GridAxis(400, 300, factor, origin)
    edges = origin + (np.arange(400) + 0.5) * factor
    inside = np.flatnonzero((edges >= start + 1e-9) & (edges < start + length - 1e-9))
    actual = axis.find_small_span(slice(start, start + length))
    assert set(inside) <= set(range(400)[actual])
    assert actual.stop - actual.start <= max(len(inside) + 2, 1)


@pytest.mark.parametrize("kind", ["Area", "Point"])
@pytest.mark.parametrize("rotation", [0, 30])
def test_grids_from_georeferencing_agree_with_gdal(tmp_path, kind, rotation):
    fine = (
        Affine.translation(455467.5, 3405652.5) @ Affine.rotation(rotation) @ Affine.scale(15, -15)
    )
    coarse = fine @ Affine.translation(0.5, 4) @ Affine.scale(2, 3)
    for name, transform in (("fine", fine), ("coarse", coarse)):
        with rasterio.open(
            tmp_path / f"{name}.tif", "w", "GTiff", 9, 9, 1, 32633, transform, "uint8"
        ) as f:
            f.update_tags(AREA_OR_POINT=kind)
    small_placement, guide = (
        images.read_raster(tmp_path / f"{n}.tif").placement for n in ("coarse", "fine")
    )
    rows, columns = grids.build_grid_from_georeferencing((9, 9), (30, 19), small_placement, guide)
    assert (rows.factor, rows.origin, columns.factor, columns.origin) == (3, 4, 2, 0.5)
    np.testing.assert_allclose(
        small_placement.rescale((3, 2), (4, 0.5)).get_transform().ravel(), fine
    )


@pytest.mark.parametrize(
    ("kernel", "offset", "std", "phase", "shift"),
    [
        ("point", (-1.6, -1.4), 0.2, -1.5, (0, 0)),
        ("point", (0.45, 0.55), 0.1, 0.5, (0, 0)),
        ("box", (-2.1, -1.9), 0.2, 0, (-2, -2)),
        ("box", (0.2, -0.3), 0.3, 0, (0, 0)),
        ("box", (2, 3), 6, 0, (0, 0)),
        ("point", (2, 3), np.inf, 0, (0, 0)),
    ],
)
def test_offset_is_attributed_to_phase_only_if_kernel_allows(kernel, offset, std, phase, shift):
    actual = infer_alignment(Offset(np.array(offset), np.full(2, std), 1), kernel)
    np.testing.assert_allclose(actual.phase, phase, atol=0.1)
    np.testing.assert_array_equal(actual.shift, shift)


def test_uncertain_phase_is_averaged():
    impulse = np.zeros((9, 9, 1), "f")
    impulse[4, 4] = 1
    actual = infer_alignment(Offset(np.full(2, -0.7), np.full(2, 0.6), 1), "point")
    averaged = actual.average_over_phases(impulse)[..., 0]
    assert averaged.sum() == pytest.approx(1)
    assert (averaged * np.indices((9, 9))).sum((1, 2)) == pytest.approx([4, 4])
    assert averaged.max() < 0.5
    # The first pixel lies up and to the left, and is the less likely phase.
    assert np.sum(averaged * (np.indices((9, 9))[0] - 4) ** 3) < 0
    certain = infer_alignment(Offset(np.full(2, 0.5), np.full(2, 0.1), 1), "point")
    assert certain.average_over_phases(impulse) is impulse


def test_primary_bands_come_from_different_clusters(rng):
    sources = rng.standard_normal((3, 500))
    bands = sources[[0, 0, 0, 1, 1, 2]] + 0.1 * rng.standard_normal((6, 500))
    first, second = mixing.select_primary_bands(np.cov(bands))
    assert first in (0, 1, 2)
    assert second in (3, 4)


def test_training_on_synthetic_scenes_lowers_the_error(rng):
    photograph = ndimage.gaussian_filter(rng.random((64, 64, 3), "f"), (2, 2, 0))
    real = [(photograph[..., 0], photograph)]
    scenes = [pack_scene(synthetic.render_scene(rng, real, [photograph])) for _ in range(3)]
    examples = ExampleSampler({"synthetic": scenes}, "cpu").draw_batch(
        rng, {"synthetic": 1}, 4, 32, 2.6
    )
    network = Upsampler("radiance")

    def compute_loss(rng=None):
        rmse, _, estimation_loss = training.compute_errors(network, examples)
        return rmse.mean() + 0.1 * estimation_loss.mean()

    config = TrainingConfig(25, learning_rate=0.002, matrix_rate=0.008, validation_count=1)
    history = train_module(network, Objective(compute_loss, lambda: float(compute_loss())), config)
    assert history.best < 0.8 * history.untrained

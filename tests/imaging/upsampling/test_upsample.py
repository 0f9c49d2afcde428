"""`upsample` as users call it, on the sample scene and on synthetic depth maps."""

import json
from importlib.resources import files

import cv2
import dask.array as da
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from rasterio import Affine
from scipy import ndimage

import sparsefold as sf
from sparsefold.files import images
from sparsefold.imaging import upsample
from sparsefold.imaging.upsampling import models, tile_restoration
from sparsefold.imaging.upsampling.network import Upsampler
from sparsefold.runtime.eager import set_weights

NIR, RGB = (
    sf.read_image(files("sparsefold") / f"sample/scene_{band}.png")[:144, :192].astype("f")
    for band in ("nir", "rgb")
)
TRANSFORM = Affine(10, 0, 441720, 0, -10, 4173460)


def resize_image(image, shape, method="BOX"):
    if image.ndim == 3:
        return np.dstack([resize_image(band, shape, method) for band in np.moveaxis(image, 2, 0)])
    return np.array(
        Image.fromarray(image.astype("f")).resize(shape[1::-1], Image.Resampling[method])
    )


def downsample_image(image, factor, method="BOX"):
    return resize_image(image, [round(length / factor) for length in image.shape[:2]], method)


def compute_rmse(image, truth):
    return np.sqrt(np.nanmean(np.square(image - truth)))


def compute_error_ratio(image, small, truth):
    """Return the RMSE of `image` as a fraction of that of bicubic interpolation."""
    return compute_rmse(image, truth) / compute_rmse(
        resize_image(small, truth.shape, "BICUBIC"), truth
    )


def render_room():
    """Return the depth and the textured colours of three flat objects before a slanted wall."""
    labels = np.zeros(NIR.shape, "uint8")
    cv2.circle(labels, (60, 70), 37, 1, -1)
    cv2.fillPoly(labels, [np.array([[110, 20], [175, 35], [160, 120], [101, 99]])], 2)
    cv2.ellipse(labels, (90, 115), (50, 14), 15, 0, 360, 3, -1)
    depth = np.choose(labels, [np.linspace(200, 215, 192), 120, 150, 60]).astype("f")
    colors = np.array([[150, 150, 140], [40, 90, 160], [190, 60, 50], [70, 160, 60]])[labels]
    return depth, ndimage.gaussian_filter(colors + 6 * RGB / RGB.std(), (0.5, 0.5, 0)).astype("f")


DEPTH, COLORS = render_room()


def write_geotiff(path, image, transform=None, crs=32633, **options):
    height, width, count = np.atleast_3d(image).shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, crs, transform, image.dtype, **options
    ) as file:
        file.write(np.moveaxis(np.atleast_3d(image), 2, 0))


@pytest.mark.parametrize("factor", [1.5, 2, 2.7, 4, 9, 16])
@pytest.mark.parametrize(
    ("truth", "guide", "bound"), [(NIR, RGB, 0.95), (DEPTH, COLORS, 0.75)], ids=["nir", "depth"]
)
def test_any_factor_beats_bicubic(factor, truth, guide, bound):
    small = downsample_image(truth, factor, "BICUBIC")
    assert compute_error_ratio(upsample(small, guide), small, truth) < bound


@pytest.mark.parametrize(
    "degrade",
    [
        lambda x, rng: x[::4, ::4],
        lambda x, rng: x[2::4, 2::4],
        lambda x, rng: ndimage.gaussian_filter(x, 1.8)[::4, ::4],
        lambda x, rng: downsample_image(x, 4) + rng.normal(0, 0.02 * np.ptp(x), (36, 48)),
    ],
    ids=["first pixel", "middle pixel", "blurred", "noisy"],
)
@pytest.mark.parametrize(
    ("truth", "guide", "bound"), [(NIR, RGB, 0.95), (DEPTH, COLORS, 0.7)], ids=["nir", "depth"]
)
def test_unknown_degradation_beats_bicubic(rng, degrade, truth, guide, bound):
    small = degrade(truth, rng)
    assert compute_error_ratio(upsample(small, guide), small, truth) < bound


def test_integer_guide_shift_is_corrected():
    truth = RGB[..., 1]
    small, inner = downsample_image(truth, 4), np.s_[8:-8, 8:-8]
    aligned, shifted = (upsample(small, np.roll(RGB[..., ::2], s, (0, 1))) for s in (0, (2, -3)))
    assert compute_rmse(shifted[inner], truth[inner]) < 1.1 * compute_rmse(
        aligned[inner], truth[inner]
    )


def test_subpixel_guide_shift_is_estimated(cli):
    truth = RGB[..., 1]
    np.save("small.npy", downsample_image(truth, 4))
    np.save("guide.npy", ndimage.shift(RGB[..., ::2], (0.6, -1.4, 0), mode="nearest"))
    figures = json.loads(cli("upsample small.npy --guide guide.npy -o out.npy --json"))
    assert figures["guide_shift"] == pytest.approx([0.6, -1.4], abs=0.15)


@pytest.mark.parametrize(("truth", "guide"), [(NIR, RGB), (DEPTH, COLORS)], ids=["nir", "depth"])
def test_defocused_scene_is_not_deconvolved(truth, guide):
    soft = ndimage.gaussian_filter(truth, 1.8)
    small = downsample_image(soft, 4)
    assert compute_error_ratio(upsample(small, guide), small, soft) < 1


def test_unrelated_guide_matches_unguided_error():
    small = downsample_image(NIR, 3)
    unguided = upsample(small, factor=3)
    assert compute_error_ratio(unguided, small, NIR) < 1
    assert compute_rmse(upsample(small, RGB[::-1, ::-1]), NIR) < 1.04 * compute_rmse(unguided, NIR)


def test_target_linear_in_guide_is_nearly_exact():
    truth = RGB @ np.array([0.6, -0.2, 0.5], "f")
    small = downsample_image(truth, 4)
    assert compute_error_ratio(upsample(small, RGB), small, truth) < 0.08


@pytest.mark.parametrize("count", [4, 9])
def test_last_guide_band_is_used(count):
    others = [np.roll(RGB[..., i % 3], 17 * (i // 3), 0) for i in range(count - 1)]
    small = downsample_image(NIR, 2)
    assert (
        compute_error_ratio(upsample(small, np.dstack([*others, np.sqrt(NIR)])), small, NIR) < 0.15
    )


def test_each_of_many_bands_beats_bicubic():
    truth = np.dstack(
        [NIR, NIR - RGB[..., 0], RGB * [1, 1e-3, 1], np.sqrt(NIR * RGB[..., 1]), 0 * NIR + 7]
    )
    small = downsample_image(truth, 2)
    image = upsample(small, RGB.mean(2))
    assert image.shape == truth.shape
    assert all(
        compute_error_ratio(image[..., b], small[..., b], truth[..., b]) < 0.98 for b in range(6)
    )
    assert (image[..., 6] == 7).all()


def test_all_nan_band_stays_nan():
    small = downsample_image(NIR, 4)
    image = upsample(np.dstack([np.nan * small, small]), RGB, fill=True)
    assert np.isnan(image[..., 0]).all()
    assert compute_rmse(image[..., 1], upsample(small, RGB)) < 0.01


def test_depth_edges_have_no_flying_pixels():
    def count_flying_pixels(image):
        neighborhoods = np.lib.stride_tricks.sliding_window_view(np.pad(DEPTH, 2, "edge"), (5, 5))
        return np.sum(np.abs(neighborhoods - image[..., None, None]).min((2, 3)) > 10)

    small = downsample_image(DEPTH, 4)
    assert count_flying_pixels(upsample(small, COLORS)) < 0.25 * count_flying_pixels(
        resize_image(small, DEPTH.shape, "BICUBIC")
    )


def test_nonnegative_input_gives_nonnegative_output():
    small = downsample_image(np.maximum(NIR - np.median(NIR), 0), 4)
    assert upsample(small, RGB).min() == 0
    assert upsample(small - 1e-3, RGB).min() < -1


def test_result_is_equivariant_to_scale_and_offset():
    small = downsample_image(NIR, 4).astype(float) + 1000
    expected = upsample(small, RGB)
    actual = upsample(1e-9 * small + 1e-3, 1e6 * RGB.astype(float) * [1, 0.01, 1] - 1e12)
    assert actual.dtype == float
    assert compute_rmse((actual - 1e-3) * 1e9, expected) < 1e-3 * NIR.std()


@pytest.mark.parametrize("marking", ["nan", "masked", "nodata"])
def test_upsample_preserves_nan_mask_and_bounds_rmse(rng, marking):
    small = downsample_image(DEPTH, 4)
    holes = rng.random(small.shape) < 0.05
    holes[2:8, 2:10] = True
    marked = {
        "nan": np.where(holes, np.nan, small),
        "masked": np.ma.array(small - 1e4 * holes, mask=holes),
    }
    options = {"nodata": 0} if marking == "nodata" else {}
    degraded = marked.get(marking, small * ~holes)
    image, reference = upsample(degraded, COLORS, **options), upsample(small, COLORS)
    np.testing.assert_array_equal(np.isnan(image), holes.repeat(4, 0).repeat(4, 1))
    assert compute_rmse(image, DEPTH) < 1.2 * compute_rmse(reference + 0 * image, DEPTH)
    filled = upsample(degraded, COLORS, fill=True, **options)
    np.testing.assert_array_equal(filled + 0 * image, image)
    assert np.isfinite(filled).all()
    assert compute_error_ratio(filled, small, DEPTH) < 0.8


def test_recover_fills_missing_pixels_if_fill_is_set():
    model, small = sf.load("nir-upsample-4"), downsample_image(DEPTH, 4)
    small[3:6, 3:6] = np.nan
    assert np.isnan(model.recover(small, COLORS)[12:24, 12:24]).all()
    assert np.abs(model.recover(small, COLORS, fill=True) - DEPTH)[12:24, 12:24].max() < 3


def test_missing_guide_pixels_have_local_effect():
    small, guide = downsample_image(RGB[..., 1], 4), np.dstack([RGB[..., ::2], np.nan * NIR])
    reference = upsample(small, guide)
    guide[:9, :9], guide[70, 90, 0] = np.nan, np.inf
    image = upsample(small, guide)
    assert np.isfinite(image).all()
    assert compute_rmse(image[12:], RGB[12:, :, 1]) < 1.03 * compute_rmse(
        reference[12:], RGB[12:, :, 1]
    )


def test_tiles_join_without_seams_and_dask_is_lazy(monkeypatch):
    small, read_sizes = downsample_image(NIR, 2.4), []
    small[20:45, 30:60] = np.nan
    reference = upsample(small, RGB, fill=True)
    monkeypatch.setattr(tile_restoration, "BASE_TILE_SIDE", 40)
    tiled = upsample(small, RGB, fill=True)
    assert 0 < compute_rmse(tiled[:40], reference[:40]) < 0.15 * compute_rmse(reference, NIR)

    def record_read(block):
        read_sizes.append(block.size)
        return block

    guide = da.from_array(RGB, (50, 70, 2)).map_blocks(record_read, meta=RGB[:0])
    lazy = upsample(da.from_array(small, 25), guide, fill=True)
    assert not any(read_sizes)
    assert lazy.npartitions > 1
    np.testing.assert_allclose(lazy.compute(), tiled, rtol=1e-4)


def test_parameters_are_estimated_from_valid_regions():
    truth, guide = (
        np.pad(v, ((0, 300), (0, 250), (0, 0)), "reflect") for v in (RGB[..., 1:2], RGB[..., ::2])
    )
    small = downsample_image(truth, 2)
    degraded = np.full_like(small, np.nan)
    degraded[170:, 160:] = small[170:, 160:]
    image = upsample(degraded, np.roll(guide, 3, 1))
    assert np.isnan(image[:340]).all()
    window = np.s_[344:, 324:-4]
    assert compute_rmse(image[window], truth[window]) < 0.5 * compute_rmse(
        resize_image(small, truth.shape, "BICUBIC")[window], truth[window]
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (5, 5), (3, 40)])
def test_tiny_images_keep_shape_and_range(rng, shape):
    small = rng.integers(100, 110, shape, "uint8")
    image = upsample(small, rng.random((3 * shape[0], 3 * shape[1])))
    assert image.shape == (3 * shape[0], 3 * shape[1])
    assert np.abs(image - 105).max() < 10


def test_guide_with_remainder_pixels_is_aligned():
    truth, guide = RGB[:143, :191, 1], RGB[:143, :191, ::2]
    image = upsample(downsample_image(truth[:140, :188], 4), guide)
    exact = upsample(downsample_image(truth[:140, :188], 4), guide[:140, :188])
    assert compute_rmse(image[:140, :188], truth[:140, :188]) < 1.1 * compute_rmse(
        exact, truth[:140, :188]
    )
    assert np.isfinite(image).all()


@pytest.mark.parametrize("value", [-3.4e38, 1e9, 65535])
@pytest.mark.parametrize("is_in_guide", [False, True])
@pytest.mark.parametrize(("truth", "guide"), [(NIR, RGB), (DEPTH, COLORS)], ids=["nir", "depth"])
def test_untagged_extreme_pixel_has_local_effect(truth, guide, is_in_guide, value):
    small, guide = downsample_image(truth, 4), guide.copy()
    reference = upsample(small, guide)
    if is_in_guide:
        guide[9, 13] = value
    else:
        small[2, 3] = value
    image = upsample(small, guide)
    assert np.isfinite(image).all()
    assert is_in_guide or (image[8:12, 12:16] == np.float32(value)).all()
    image[8:12, 12:16] = reference[8:12, 12:16]
    assert compute_rmse(image, truth) < 1.03 * compute_rmse(reference, truth)


@pytest.mark.parametrize("convert", [np.asarray, da.from_array, torch.tensor])
def test_bands_first_arrays_raise_without_channel_axis(convert):
    guide, small = RGB[:48, :64], downsample_image(np.dstack([NIR, RGB[..., 1]])[:48, :64], 2)
    expected = upsample(small, guide)
    small, guide = (convert(np.moveaxis(image, 2, 0)) for image in (small, guide))
    for arguments, factor in (((small[:1],), 2), ((small, guide), None), ((small[0], guide), None)):
        with pytest.raises(sf.InputError, match="put the bands last"):
            upsample(*arguments, factor=factor)
    actual = np.asarray(upsample(small, guide, channel_axis=0))
    np.testing.assert_allclose(actual, np.moveaxis(expected, 2, 0), rtol=1e-4)


def test_elongated_cube_is_upsampled_without_guide():
    cube = NIR[:40, :17, None] * np.linspace(1, 2, 16)
    assert upsample(cube, factor=2).shape == (80, 34, 16)


def test_guide_confirms_bands_last_layout_of_narrow_cube(rng):
    assert upsample(rng.random((12, 6, 7)), rng.random((24, 12))).shape == (24, 12, 7)


def test_bands_first_arrays_raise_in_other_functions_and_commands(cli, image_model):
    with pytest.raises(sf.InputError, match="put the bands last"):
        image_model.measure(NIR[None])
    np.save("cube.npy", np.zeros((100, 30, 40), np.float32))
    assert "put the bands last" in cli("upsample cube.npy --factor 2 -o a.tif", 1)


def test_tensor_input_returns_tensor():
    small = torch.tensor(downsample_image(NIR, 8))
    image = upsample(small, torch.tensor(RGB), factor=np.int64(8))
    assert image.dtype == torch.float32
    np.testing.assert_array_equal(image, upsample(small.numpy(), RGB))


@pytest.mark.parametrize(
    ("small", "guide", "options", "message"),
    [
        (NIR[:36, :48], None, {}, "give a guide, or else the factor"),
        (NIR[:36, :48], None, {"factor": 17}, "from 1.5 to 16"),
        (NIR[:36, :48], RGB, {"factor": 2}, "4 times as fine, not 2"),
        (NIR[:48, :36], RGB, {}, "144×192 and the small image 48×36"),
        (NIR, RGB, {}, "1 times as fine"),
        (NIR[:6, :8], RGB, {}, "24 times as fine"),
        (NIR[:36, :48] * np.nan, RGB, {}, "no known pixel"),
        (NIR[:36, :48] * 1j, RGB, {}, "real numbers"),
        (NIR[0], RGB, {}, r"shape \(192,\)"),
        (np.broadcast_to(0, (4000, 4000)), None, {"factor": 16}, "limit"),
    ],
)
def test_invalid_arrays_raise(small, guide, options, message):
    with pytest.raises(sf.InputError, match=message):
        upsample(small, guide, **options)


@pytest.mark.parametrize("kind", ["depth", "radiance"])
def test_shipped_graphs_match_pytorch_networks(monkeypatch, kind):
    network, small = Upsampler(kind), downsample_image(DEPTH if kind == "depth" else NIR, 2.7)
    set_weights(network, models._read_model_file(kind).weights)
    expected, graph = upsample(small, COLORS), models._load_graph

    @torch.no_grad()
    def run_eager_network(**inputs):
        del inputs["kind"]
        order = [
            "small",
            "known",
            "guide",
            "rows",
            "columns",
            "grid",
            *models.Degradation._fields[1:],
        ]
        return [
            network.restore_primary_band(*(torch.tensor(inputs[name]) for name in order)).numpy()
        ]

    monkeypatch.setattr(
        models,
        "_load_graph",
        lambda k, m, t: run_eager_network if m == "restore" else graph(k, m, t),
    )
    assert 0 < compute_rmse(upsample(small, COLORS), expected) < 1e-3 * small.std()


def test_satellite_files_stream_to_a_geotiff(cli, monkeypatch):
    truth = np.dstack([NIR, RGB[..., 1], NIR + RGB[..., 0], np.sqrt(NIR * RGB[..., 1])])
    small, guide = downsample_image(truth, 2).round().astype("uint16"), RGB.astype("uint16")
    small[:5, :9, 1] = 0
    write_geotiff("a.tif", small[..., :1], TRANSFORM @ Affine.scale(2), nodata=0)
    write_geotiff("b.tif", small[..., 1:], TRANSFORM @ Affine.scale(2), nodata=0, compress="lzw")
    write_geotiff(
        "g.tif", guide, TRANSFORM, tiled=True, blockxsize=64, blockysize=64, compress="deflate"
    )
    monkeypatch.setattr(images, "MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr(tile_restoration, "BASE_TILE_SIDE", 64)
    monkeypatch.setattr("sparsefold.imaging.upsampling.upsample.BATCH_VALUES", 1)
    figures = json.loads(
        cli("upsample a.tif b.tif --guide g.tif:1,2 --guide g.tif:3 -o out.tif --json")
    )
    assert (figures["shape"], figures["factor"]) == ([144, 192, 4], [2, 2])
    with rasterio.open("out.tif") as file:
        assert (file.transform, file.crs.to_epsg(), file.nodata) == (TRANSFORM, 32633, 0)
        actual = np.moveaxis(file.read(), 0, 2)
    assert actual.dtype == np.uint16
    np.testing.assert_allclose(actual, np.nan_to_num(upsample(small, guide, nodata=0)), atol=1.01)
    assert not actual[:10, :18, 1].any()
    assert actual[..., 0].all()


def test_offset_and_partly_overlapping_grids_are_aligned(cli):
    truth, pan = RGB[:129, :, 1], RGB[:129, :, ::2].mean(2)
    small = ndimage.convolve(truth, np.outer([1, 2, 1], [1, 2, 1]) / 16)[1::2, 1:129:2]
    write_geotiff("small.tif", small, TRANSFORM @ Affine.translation(0.5, 0.5) @ Affine.scale(2))
    write_geotiff("pan.tif", pan, TRANSFORM)
    figures = json.loads(cli("upsample small.tif --guide pan.tif -o out.tif --json"))
    assert figures["guide_shift"] == [0, 0]
    image = tifffile.imread("out.tif")
    assert np.isfinite(image[:, :129]).all()
    assert np.isnan(image[:, 131:]).all()
    centers = np.mgrid[:129, :129] / 2 - 0.5
    cubic = ndimage.map_coordinates(small, centers, mode="nearest")
    assert compute_rmse(image[:, :129], truth[:, :129]) < 0.6 * compute_rmse(cubic, truth[:, :129])


def test_depth_png_with_zero_nodata_keeps_or_fills_holes(cli):
    small = (downsample_image(DEPTH, 4) * 20).astype("uint16")
    small[3:6, 3:6] = 0
    cv2.imwrite("small.png", small)
    cv2.imwrite("guide.jpg", COLORS.astype("uint8"))
    assert "depth model" in cli("upsample small.png --guide guide.jpg --nodata 0 -o a.png")
    cli("upsample small.png --guide guide.jpg --nodata 0 --fill -o b.npy")
    with_holes, filled = cv2.imread("a.png", -1), np.load("b.npy")
    assert np.count_nonzero(with_holes == 0) == 144
    assert np.abs(filled - 20 * DEPTH)[:28, :28].max() < 40
    assert np.abs(filled - with_holes)[with_holes > 0].max() <= 0.5


def test_unguided_output_keeps_bounds_and_scale(cli):
    write_geotiff("small.tif", NIR[:20, :30], TRANSFORM)
    with rasterio.open("small.tif", "r+") as file:
        file.scales = (1e-4,)
    cli("upsample small.tif --factor 2.5 -o out.tif")
    with rasterio.open("small.tif") as small, rasterio.open("out.tif") as large:
        assert (large.shape, large.bounds, large.scales) == ((50, 75), small.bounds, (1e-4,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("small.tif --guide elsewhere.tif -o a.tif", "do not overlap"),
        ("small.tif --guide other_zone.tif -o a.tif", "EPSG:32633 and the guide in EPSG:32634"),
        ("small.tif --guide guide.tif --guide elsewhere.tif -o a.tif", "same pixels"),
        ("small.tif guide.tif --factor 2 -o a.tif", "resample guide.tif to that size"),
        ("small.tif small.tif --guide guide.tif -o a.png", "cannot hold 2 bands"),
        ("small.tif --guide guide.tif --depth uint8 -o a.tif", "which uint8 cannot hold"),
        ("small.tif --guide guide.tif -o guide.tif", "also an input"),
        ("small.tif --guide missing.tif -o a.tif", "no such file"),
    ],
)
def test_inconsistent_files_raise_and_write_nothing(cli, tmp_path, arguments, message):
    band = NIR[:40, :40].astype("uint16")
    write_geotiff("small.tif", band[::2, ::2], TRANSFORM @ Affine.scale(2))
    write_geotiff("guide.tif", band, TRANSFORM)
    write_geotiff("elsewhere.tif", band, TRANSFORM @ Affine.translation(500, 0))
    write_geotiff("other_zone.tif", band, TRANSFORM, 32634)
    assert message in cli(f"upsample {arguments}", 1)
    assert len(list(tmp_path.iterdir())) == 4


def test_bands_in_two_coordinate_systems_are_refused(cli):
    for name, crs in (("a.tif", "EPSG:32610"), ("b.tif", "EPSG:32611")):
        with rasterio.open(name, "w", "GTiff", 192, 144, 1, crs, TRANSFORM, "float32") as file:
            file.write(NIR, 1)
    assert "same pixels" in cli("upsample a.tif b.tif --factor 2 -o large.tif", 1)

import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import scipy.io
import tifffile
from PIL import Image, ImageOps
from problems import compute_psnr_db, draw_guided_scene, read_satellite_pair
from rasterio.transform import Affine

import sparsefold as sf
from sparsefold import read_image
from sparsefold.files.directories import find_pairs
from sparsefold.files.image_output import write_image
from sparsefold.files.images import read_raster

NIR, RGB = read_satellite_pair(64, 80)
SMALL = cv2.resize(NIR, (20, 16), interpolation=cv2.INTER_AREA)
RECOVER = "image recover nir-upsample-4"
TRANSFORM = Affine(40, 0, 500_000, 0, -40, 4_000_000)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_round_trip_preserves_values_and_dtype(tmp_path, rng, shape, dtype):
    image = (rng.random(shape) * 250 + {"uint8": 0, "uint16": 1000, "float32": -99}[dtype]).astype(
        dtype
    )
    tifffile.imwrite(
        tmp_path / "Łódź 图.TIF", image, photometric="rgb" if len(shape) == 3 else None
    )
    np.testing.assert_array_equal(read_image(tmp_path / "Łódź 图.TIF"), image, strict=True)
    name = tmp_path / ("é.tiff" if dtype == "float32" else "é.PNG")
    write_image(name, image)
    np.testing.assert_array_equal(read_image(name), image, strict=True)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["P", "RGBA", "LA"])
def test_palette_is_expanded_and_alpha_is_removed(tmp_path, rng, suffix, mode):
    image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    expected = image.convert("L" if mode == "LA" else "RGB")
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}"), expected)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_truncated_images_raise_without_stderr_output(tmp_path, suffix, capfd):
    encoded = cv2.imencode(suffix, (read_satellite_pair()[1] // 16).astype("B"))[1].tobytes()
    (tmp_path / f"a{suffix}").write_bytes(encoded[: len(encoded) * 2 // 3])
    with pytest.raises(sf.InputError, match="not a readable image"):
        read_image(tmp_path / f"a{suffix}")
    assert not capfd.readouterr().err


def test_header_above_pixel_limit_raises(tmp_path):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "png")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(sf.InputError, match="limit"):
        read_image(tmp_path / "a.png")


def test_tiff_preview_is_skipped_and_stack_raises(tmp_path):
    page = Image.new("L", (8, 6), 7)
    page.save(tmp_path / "preview.tif", save_all=True, append_images=[page.resize((4, 3))])
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    assert read_image(tmp_path / "preview.tif").shape == (6, 8)
    with pytest.raises(sf.InputError, match="several pages"):
        read_image(tmp_path / "stack.tif")


def test_find_pairs_matches_wildcards_in_natural_order(tmp_path):
    for name in ("a/10_nir.TIF", "a/10_rgb.jpg", "a/2_nir.png", "a/2_rgb.png", "a/._2_nir.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    pairs = [(a.name, b.name) for a, b in find_pairs(tmp_path, "*_nir.*", "*_rgb.*")]
    assert pairs == [("2_nir.png", "2_rgb.png"), ("10_nir.TIF", "10_rgb.jpg")]
    (tmp_path / "3_rgb.png").touch()
    with pytest.raises(sf.InputError, match=r"3_rgb\.png has no partner"):
        find_pairs(tmp_path, "*_nir.*", "*_rgb.*")


def write_with_gdal(path, pixels, transform=TRANSFORM, point=False, **options):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    with rasterio.open(
        path, "w", crs="EPSG:32633", transform=transform, **layout, **options
    ) as file:
        file.write(bands)
        file.update_tags(AREA_OR_POINT="Point" if point else "Area")


@pytest.mark.parametrize("bands", [1, 2, 3, 4, 12])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {}),
        ("uint8", {"alpha": "yes"}),
        ("uint16", {"interleave": "band", "compress": "lzw", "predictor": 2}),
        ("uint16", {"nbits": 12}),
        ("uint16", {"nbits": 10, "tiled": True, "blockxsize": 16, "blockysize": 16}),
        ("int16", {"compress": "zstd", "endianness": "big"}),
        ("uint32", {"compress": "lzma", "bigtiff": "yes"}),
        ("float32", {"compress": "lerc", "interleave": "band"}),
        ("float32", {"nbits": 16}),
        ("float64", {"compress": "deflate", "predictor": 3}),
    ],
    ids=str,
)
def test_tiff_layouts_preserve_every_band(tmp_path, rng, bands, dtype, options):
    pixels = rng.integers(0, 250 if dtype == "uint8" else 1000, (21, 35, bands)).astype(dtype)
    write_with_gdal(tmp_path / "a.tif", pixels, **options)
    np.testing.assert_array_equal(np.atleast_3d(read_image(tmp_path / "a.tif")), pixels)
    np.testing.assert_array_equal(read_image(f"{tmp_path}/a.tif:{bands}"), pixels[..., -1])


def test_leading_thumbnail_page_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(SMALL, subfiletype=1)
        file.write(NIR)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), NIR)


@pytest.mark.parametrize("orientation", [1, 2, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize(
    ("mode", "compression"), [("CMYK", "raw"), ("YCbCr", "jpeg"), ("1", "group4")]
)
def test_converted_color_spaces_ignore_orientation_tag(tmp_path, mode, compression, orientation):
    picture = Image.fromarray(draw_guided_scene(0)[1][:40]).convert(mode)
    picture.save(tmp_path / "a.tif", compression=compression, tiffinfo={274: orientation})
    picture.save(tmp_path / "untagged.tif", compression=compression)
    with Image.open(tmp_path / "untagged.tif") as untagged:
        expected = np.asarray(untagged.convert("L" if mode == "1" else "RGB"), float)
    assert np.abs(read_image(tmp_path / "a.tif") - expected).mean() < 1


@pytest.mark.parametrize(("suffix", "dtype"), [(".pgm", "u2"), (".pfm", "f4"), (".tga", "u1")])
def test_netpbm_and_tga_values_are_exact(tmp_path, suffix, dtype):
    Image.fromarray(SMALL.astype(dtype)).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(
        read_image(tmp_path / f"a{suffix}"), SMALL.astype(dtype), strict=True
    )


def test_unsupported_format_is_named_in_error(cli):
    Path("a.exr").write_bytes(b"v/1\x01" + bytes(99))
    assert "EXR files are not read" in cli(f"{RECOVER} a.exr -o b.tif", 1)
    assert "EXR files are not read" in cli("image evaluate nir-upsample-4 .", 1)
    np.savetxt("lights.txt", np.eye(3))
    assert "EXR files are not read" in cli("normals . -o out", 1)


@pytest.fixture
def reference_image(cli):
    """The image that is recovered from the untagged files small.png and guide.png."""
    cv2.imwrite("small.png", SMALL)
    cv2.imwrite("guide.png", RGB[..., ::-1])
    cli(f"{RECOVER} small.png --guide guide.png -o clean.png")
    return cv2.imread("clean.png", -1)


def test_wrong_band_count_raises_and_selector_resolves_it(cli, reference_image, image_model):
    write_with_gdal("small.tif", np.dstack([SMALL // 2, SMALL]))
    write_with_gdal("guide.tif", np.dstack([RGB, NIR]), photometric="rgb", alpha="yes")
    assert "small.tif has 2 bands" in cli(f"{RECOVER} small.tif -o a.png", 1)
    assert "guide.tif has 4 bands" in cli(f"{RECOVER} small.png --guide guide.tif -o a.png", 1)
    assert "there are 2 bands" in cli(f"{RECOVER} small.tif:3 -o a.png", 1)
    scipy.io.savemat("a.mat", {"small": SMALL, "guide": RGB})
    for inputs in ("small.tif:2 --guide guide.tif:1:3", "a.mat:small --guide a.mat:guide"):
        cli(f"{RECOVER} {inputs} -o a.png")
        np.testing.assert_array_equal(cv2.imread("a.png", -1), reference_image)
    [(_, pair)] = sf.imaging.read_pairs(".", "guide.tif:4", "guide.tif:1,2,3")
    np.testing.assert_array_equal(np.dstack(pair), np.dstack([NIR, RGB]))
    with pytest.raises(sf.InputError, match="has 4 bands"):
        image_model.measure(np.dstack([RGB, NIR]))


@pytest.mark.parametrize("point", [False, True])
@pytest.mark.parametrize("transform", [TRANSFORM, TRANSFORM @ Affine.rotation(20)])
def test_output_georeferencing_matches_input(cli, transform, point):
    write_with_gdal("small.tif", SMALL, transform, point)
    cli(f"{RECOVER} small.tif -o big.tif")
    cli("image measure nir-upsample-4 big.tif -o again.tif")
    cli("image measure nir-compress-25 big.tif -o y.npz")
    cli("image recover nir-compress-25 y.npz -o decoded.tif")
    for name, factor in (("big", 4), ("again", 1), ("decoded", 4)):
        with rasterio.open(f"{name}.tif") as file:
            assert file.crs == "EPSG:32633"
            assert file.transform.almost_equals(transform @ Affine.scale(1 / factor))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("marking", ["tag", "lowest", "nan", "inf", "mask", "alpha", "option"])
def test_missing_pixels_are_preserved_and_bound_psnr_loss(cli, reference_image, marking):
    missing_mask = np.zeros(SMALL.shape, bool)
    missing_mask[:5, :5] = missing_mask[9, 12] = True
    value = {"tag": -9999, "lowest": np.finfo("f").min, "nan": np.nan, "inf": np.inf}.get(
        marking, 0
    )
    pixels = np.where(missing_mask, value, SMALL.astype("i2" if value in (0, -9999) else "f"))
    if marking == "alpha":
        write_with_gdal(
            "small.tif", np.dstack([pixels, ~missing_mask * 255]).astype("u2"), alpha="yes"
        )
    else:
        write_with_gdal("small.tif", pixels, nodata=value if marking in ("tag", "lowest") else None)
    if marking == "mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open("small.tif", "r+") as file:
            file.write_mask(~missing_mask)
    cli(f"{RECOVER} small.tif --guide guide.png -o a.tif" + " --nodata 0" * (marking == "option"))
    with rasterio.open("a.tif") as file:
        actual = file.read(1, masked=True)
    np.testing.assert_array_equal(actual.mask, np.kron(missing_mask, np.ones((4, 4))))
    is_valid = ~actual.mask
    assert (
        compute_psnr_db(actual.data[is_valid], NIR[is_valid])
        > compute_psnr_db(reference_image[is_valid], NIR[is_valid]) - 0.3
    )
    with pytest.raises(sf.InputError, match="416 pixels that are nodata"):
        list(sf.imaging.read_pairs(".", "a.tif"))


def test_nodata_guide_pixel_does_not_reduce_psnr(cli, reference_image):
    guide = RGB.astype("f")
    guide[30, 30] = -9999
    write_with_gdal("guide.tif", guide, TRANSFORM @ Affine.scale(1 / 4), nodata=-9999)
    cli(f"{RECOVER} small.png --guide guide.tif -o a.tif")
    assert compute_psnr_db(read_image("a.tif"), NIR) > compute_psnr_db(reference_image, NIR) - 0.05


def save_tagged(name, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(name, exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize("orientation", [2, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_guide_is_reoriented_to_match_target(cli, orientation, suffix):
    target, upright = draw_guided_scene(3)
    cv2.imwrite("small.png", cv2.resize(target, (16, 16), interpolation=cv2.INTER_AREA))
    save_tagged("turn.png", upright, {6: 8, 8: 6}.get(orientation, orientation))
    with Image.open("turn.png") as picture:
        stored = np.asarray(ImageOps.exif_transpose(picture))
    # The second guide is stored like its target, which has lost its tag.
    for guide in (stored, upright):
        save_tagged(f"guide{suffix}", guide, orientation)
        assert np.abs(read_image(f"guide{suffix}") - guide.astype(int)).mean() < 1
        cli(f"{RECOVER} small.png --guide guide{suffix} -o a.png")
        assert compute_psnr_db(read_image("a.png"), target) > 36
    cli(f"{RECOVER} guide{suffix}:1 -o big{suffix}")
    assert read_raster(f"big{suffix}").placement.orientation == orientation


def test_lossy_depth_conversion_raises(cli, reference_image):
    tifffile.imwrite("reflectance.tif", (SMALL / 1e4).astype("f"))
    assert "which uint8 cannot hold" in cli(f"{RECOVER} small.png --depth uint8 -o a.png", 1)
    assert "run from 0." in cli(f"{RECOVER} reflectance.tif --depth uint16 -o a.png", 1)
    assert not Path("a.png").exists()
    tifffile.imwrite("counts.tif", SMALL.astype("f"))
    cli(f"{RECOVER} counts.tif --guide guide.png --depth uint16 -o a.png")
    assert np.abs(read_image("a.png") - reference_image.astype(int)).max() <= 1


def test_miniswhite_tiff_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", draw_guided_scene(0)[0], photometric="miniswhite")
    assert np.array_equal(read_image(tmp_path / "a.tif"), 255 - draw_guided_scene(0)[0])


def test_truncated_tiff_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", NIR)
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-2000])
    with pytest.raises(sf.InputError, match="cut short"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", ["jpeg2000", "jpegxl", "png"])
@pytest.mark.parametrize("shape", [(20, 24), (20, 24, 3)])
def test_tiff_codecs_that_gdal_lacks_keep_values_and_tags(tmp_path, rng, compression, shape):
    pixels = rng.integers(0, 4000, shape, np.uint16)
    tags = [
        (33550, "d", 3, (10, 10, 0)),
        (33922, "d", 6, (0, 0, 0, 50, 70, 0)),
        (42113, "s", 0, "7"),
    ]
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression=compression, extratags=tags)
    raster = read_raster(tmp_path / "a.tif")
    np.testing.assert_array_equal(raster.pixels, tifffile.imread(tmp_path / "a.tif"))
    assert raster.nodata == 7
    assert raster.placement.geotags["transform"][:6] == [10, 0, 50, 0, -10, 70]

import json
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pytest
import rasterio
from phantoms import PATIENT_NAME, draw_phantom, draw_volume, save_dicom_series
from scipy.signal import convolve

import sparsefold as sf

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def save_geotiff(path, bands, transform=TRANSFORM, nodata=None):
    count, height, width = bands.shape
    arguments = (width, height, count, "EPSG:32633", transform, bands.dtype, nodata)
    with rasterio.open(path, "w", "GTiff", *arguments) as file:
        file.write(bands)
        file.set_band_description(1, "red")


def test_geotiff_is_filled_and_keeps_its_metadata(cli, rng):
    truth = 1000 + 3000 * np.array([draw_phantom(), draw_phantom(contrast="t1")])
    bands = (truth + rng.normal(0, 100, truth.shape)).astype(np.uint16)
    bands[:, 14:17, 10:13] = 0
    save_geotiff("noisy.tif", bands, nodata=0)
    cv2.imwrite("guide.png", (255 * draw_phantom(contrast="t1")).astype(np.uint8))
    command = "restore noisy.tif --guide guide.png -o clean.tif --error-map error.tif --json"
    assert json.loads(cli(command))["shape"] == [32, 32, 2]
    degraded = np.ma.masked_equal(np.moveaxis(bands, 0, 2), 0)
    expected = np.moveaxis(sf.imaging.restore(degraded, sf.read_image("guide.png")), 2, 0)
    with rasterio.open("clean.tif") as file, rasterio.open("error.tif") as error_file:
        assert (file.transform, file.crs.to_epsg(), file.nodata) == (TRANSFORM, 32633, 0)
        assert (file.dtypes, file.descriptions[0]) == (("uint16",) * 2, "red")
        assert np.allclose(file.read(), expected, atol=1)
        assert file.read().min() > 0
        assert (error_file.transform, error_file.count) == (TRANSFORM, 2)
        assert error_file.read().min() > 0


def test_kernel_is_passed_to_the_library(cli):
    kernel = np.array([[1.0, 2, 0], [1, 4, 1], [0, 2, 3]])
    np.save("blurred.npy", blurred := convolve(draw_phantom(), kernel / 14, "same"))
    np.savetxt("kernel.csv", kernel, delimiter=",")
    cli("restore blurred.npy --kernel kernel.csv -o x.npy")
    assert np.allclose(np.load("x.npy"), sf.imaging.restore(blurred, kernel=kernel))


def test_dicom_series_with_a_nifti_guide_keeps_its_own_geometry(cli, rng):
    volume = (200 + 1000 * draw_volume(2) + rng.normal(0, 30, (2, 32, 32))).astype(np.int16)
    guide = draw_volume(2, contrast="t1")
    save_dicom_series("t2", volume)
    # The layout that converters write: columns first, and rows reversed.
    affine = np.array([[-0.5, 0, 0, -10], [0, 2, 0, -82], [0, 0, 3, 30], [0, 0, 0, 1]])
    nibabel.Nifti1Image(guide.T[:, ::-1], affine).to_filename("t1.nii")
    cli("restore t2 --guide t1.nii -o x.nii")
    result = nibabel.load("x.nii")
    expected = np.dstack([*map(sf.imaging.restore, volume, guide, strict=True)])
    assert np.allclose(result.dataobj, expected, atol=1)
    assert result.get_data_dtype() == np.int16
    assert np.allclose(result.affine @ [1, 2, 1, 1], [-11, -22, 33, 1])
    assert PATIENT_NAME.encode() not in Path("x.nii").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.tif -o a.tif", "is also an input"),
        ("a.tif --guide shifted.tif -o x.tif", "do not lie on the same pixels"),
        ("a.tif --guide small.tif -o x.tif", "16×32 but a.tif is 32×32"),
        ("a.tif -o x.jpg", "cannot hold uint16"),
        ("series -o series/IM1", "is also an input"),
        ("series -o x.nii", "unevenly spaced"),
    ],
)
def test_invalid_input_raises(cli, arguments, message):
    bands = (1000 * draw_volume(4)).astype(np.uint16)
    save_geotiff("a.tif", bands[:1])
    save_geotiff("small.tif", bands[:1, :16])
    save_geotiff("shifted.tif", bands[:1], rasterio.Affine(10, 0, 500_050, 0, -10, 4_000_000))
    save_dicom_series("series", bands)
    Path("series/IM2").unlink()
    assert message in cli(f"restore {arguments}", 1)
    assert not list(Path().glob("x.*"))


def test_complex_nifti_series_keeps_its_shape_and_its_empty_slice(cli):
    values = np.full((32, 32, 2, 2), np.nan, np.complex64)
    values[:, :, 0] = np.moveaxis(draw_volume(2), 0, 2) * [1j, 1]
    nibabel.Nifti1Image(values, np.eye(4)).to_filename("a.nii")
    assert "2 nodata" in cli("restore a.nii --noise 0 -o x.nii --strict", 3)
    assert np.allclose(nibabel.load("x.nii").dataobj, values, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 32, 24), (32, 1, 24)])
def test_single_slice_along_another_axis(cli, shape):
    image = draw_phantom((32, 24))
    nibabel.Nifti1Image(image.reshape(shape), np.eye(4)).to_filename("a.nii")
    cli("restore a.nii --noise 0 -o x.nii")
    assert nibabel.load("x.nii").get_fdata() == pytest.approx(image.reshape(shape), abs=1e-3)

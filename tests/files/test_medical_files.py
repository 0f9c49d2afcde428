import gzip
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from phantoms import load_cfl, save_cfl, save_dicom, save_dicom_series
from pydicom import Dataset

import sparsefold as sf
from sparsefold.files.fastmri import read_fastmri
from sparsefold.files.medical import read_volume
from sparsefold.files.volume_output import write_volume

AFFINE = np.array([[0, -2, 0, 5], [1.5, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pixels(rng):
    return rng.integers(-500, 500, (4, 6, 5), dtype=np.int16)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", ">f4", "<c8"])
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 1), (6, 5, 4, 3)])
def test_nifti_round_trip_matches_nibabel(name, dtype, shape, rng):
    values = rng.normal(size=shape) * (1 + 2j if "c" in dtype else 1)
    header = nibabel.Nifti1Header(endianness=dtype[0])
    header["descrip"] = "Jane Doe"
    nibabel.Nifti1Image(values, AFFINE, header, dtype=dtype).to_filename(name)
    expected = np.asarray(nibabel.load(name).dataobj)  # integers have a slope and an intercept
    assert sf.read_array(name) == pytest.approx(expected, abs=1e-5)
    write_volume(Path(f"b{name}"), read_volume(name))
    copy = nibabel.load(f"b{name}")
    assert np.asarray(copy.dataobj) == pytest.approx(expected, abs=1e-5)
    assert np.allclose(copy.affine, AFFINE)
    assert copy.header["descrip"] == b""


def test_slice_selector_moves_the_origin(pixels):
    nibabel.Nifti2Image(pixels, AFFINE).to_filename("a.nii.gz")
    assert np.array_equal(sf.read_image("a.nii.gz:2"), pixels[..., 1])
    expected = nibabel.load("a.nii.gz").slicer[:, :, 1:5:2].affine
    assert np.allclose(read_volume("a.nii.gz:2,4").geometry.affine, expected)
    with pytest.raises(sf.InputError, match="holds 5 images"):
        sf.read_image("a.nii.gz")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize(("side", "message"), [(1000, "truncated"), (30000, "the limit is")])
def test_nifti_that_claims_too_much_raises(name, side, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    header.set_data_offset(352)
    content = header.binaryblock + bytes(100)
    Path(name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    with pytest.raises(sf.InputError, match=message):
        sf.read_array(name)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.dcm", "a.cfl"])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.7, 0.97])
def test_truncated_file_raises(name, fraction, pixels):
    save_cfl("a", pixels)
    save_dicom("a.dcm", pixels)
    for suffix in ("nii", "nii.gz"):
        nibabel.Nifti1Image(pixels, AFFINE).to_filename(f"a.{suffix}")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(sf.InputError, match=name):
        sf.read_array(name)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.dcm", "a.cfl"])
def test_foreign_file_raises(name, rng):
    Path(name).write_bytes(rng.bytes(2000))
    Path("a.hdr").write_text("ENVI\nsamples = 250\n")
    with pytest.raises(sf.InputError, match=r"not a readable|no BART header"):
        sf.read_array(name)


@pytest.mark.parametrize("name", ["a.cfl", "a.hdr", "a"])
def test_cfl_keeps_barts_dimension_order(name, pixels):
    expected = (pixels * (1 + 2j))[:, :, None]
    save_cfl("a", expected[..., None, None])
    assert np.array_equal(sf.read_array(name), expected)
    write_volume(Path("b.cfl"), read_volume(name), expected.shape)
    assert np.array_equal(load_cfl("b").reshape(expected.shape), expected)


def test_envi_header_is_neither_read_nor_replaced_as_bart(pixels):
    pixels[0].tofile("a.img")
    header = "ENVI\nsamples = 5\nlines = 6\nbands = 1\ndata type = 2\ninterleave = bsq\n"
    Path("a.hdr").write_text(header)
    Path("a.cfl").touch()
    assert np.array_equal(sf.read_image("a.hdr"), pixels[0])
    save_cfl("b", pixels)
    with pytest.raises(sf.InputError, match="no BART header"):
        write_volume(Path("a.cfl"), read_volume("b.cfl"))
    assert Path("a.hdr").read_text() == header


def test_dicom_series_is_sorted_rescaled_and_positioned(pixels):
    save_dicom_series("series", pixels, RescaleSlope=2, RescaleIntercept=-1024)
    Path("series/notes.txt").write_text("not an image")
    assert np.array_equal(sf.read_array("series"), 2.0 * pixels - 1024)
    assert np.array_equal(sf.read_image("series/IM1"), 2.0 * pixels[0] - 1024)
    # Row 1, column 2 of slice 3 is at left 10 + 2·0.5, posterior 20 + 1·2, superior 30 + 3·3.
    assert np.allclose(read_volume("series").geometry.affine @ [1, 2, 3, 1], [-11, -22, 39, 1])


def test_enhanced_multi_frame_dicom_uses_functional_groups(pixels):
    def create_item(**attributes):
        item = Dataset()
        item.update(attributes)
        return item

    frames = [
        create_item(
            PlanePositionSequence=[create_item(ImagePositionPatient=[0, 0, -(index % 2)])],
            PixelValueTransformationSequence=[create_item(RescaleSlope=index + 1)],
        )
        for index in range(4)
    ]
    orientation = create_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    shared = [create_item(PlaneOrientationSequence=[orientation])]
    save_dicom(
        "a.dcm",
        pixels,
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=shared,
    )
    expected = (pixels * np.arange(1, 5)[:, None, None]).reshape(2, 2, 6, 5)[:, ::-1]
    assert np.array_equal(sf.read_array("a.dcm"), expected)


@pytest.mark.parametrize(
    "variant", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"]
)
def test_dicom_transfer_syntaxes_give_the_same_pixels(variant):
    directory = Path(pydicom.__file__).parent / "data/test_files"
    expected = pydicom.dcmread(directory / "MR_small.dcm").pixel_array
    assert np.array_equal(sf.read_image(directory / f"MR_small_{variant}.dcm"), expected)


def test_lossless_jpeg_dicom_keeps_negative_values(pixels):
    save_dicom("a.dcm", pixels[0], BitsStored=12, HighBit=11)
    dataset = pydicom.dcmread("a.dcm")
    stored = pixels[0].view(np.uint16) & 0xFFF
    stream = imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=12)
    dataset.PixelData = pydicom.encaps.encapsulate([stream])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    dataset.save_as("a.dcm")
    assert np.array_equal(sf.read_image("a.dcm"), pixels[0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"SeriesInstanceUID": "1.2.4"}, "2 series"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, 1]}, "several orientations"),
        ({"ImagePositionPatient": [10, 20, 33]}, "from 1 to 2 images of each slice"),
        ({"NumberOfFrames": 10**9}, "the limit is"),
    ],
)
def test_inconsistent_dicom_series_raises(attributes, message, pixels):
    save_dicom_series("series", pixels)
    dataset = pydicom.dcmread("series/IM0")
    dataset.update(attributes)
    dataset.save_as("series/IM0")
    with pytest.raises(sf.InputError, match=message):
        sf.read_array("series")


def test_fastmri_dataset_without_values_raises():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("kspace", (100, 16, 640, 368), np.complex64, chunks=True)
    with pytest.raises(sf.InputError, match="does not hold its values"):
        read_fastmri(Path("a.h5"))

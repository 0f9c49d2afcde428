import json
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from phantoms import (
    PATIENT_NAME,
    compute_centered_fft,
    create_column_mask,
    draw_phantom,
    draw_volume,
    load_cfl,
    save_cfl,
    save_dicom_series,
    simulate_coil_maps,
)
from scipy.linalg import hadamard
from skimage.transform import radon

import sparsefold as sf

AFFINE = np.array([[0, -2, 0, 5], [1.5, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1]])
SHAPE = (40, 32)
MAX_ERROR = 0.15  # relative; a flipped or shifted phantom has more than 0.3
FASTMRI_HEADER = """<?xml version="1.0" encoding="utf-8"?>
<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">
<subjectInformation><patientName>Doe^Jane</patientName></subjectInformation>
<encoding><reconSpace><matrixSize><x>32</x><y>32</y><z>1</z></matrixSize>
<fieldOfView_mm><x>64</x><y>48</y><z>5</z></fieldOfView_mm></reconSpace></encoding>
</ismrmrdHeader>"""


def assert_matches(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(np.abs(actual) - expected) < MAX_ERROR * np.linalg.norm(expected)


def simulate_kspace(images, coil_count=4):
    """Return (…, coils, h, w) with about 60% of the columns."""
    coil_images = images[..., None, :, :] * simulate_coil_maps(coil_count, images.shape[-2:])
    return compute_centered_fft(coil_images) * create_column_mask(images.shape[-1])


@pytest.mark.parametrize("command", ["reconstruct", "restore"])
def test_help_has_an_example(cli, command):
    assert f"Example: sparsefold {command}" in cli(f"{command} --help")


@pytest.mark.parametrize("slice_dimension", [2, 13])
def test_bart_kspace_with_reoriented_nifti_guide(cli, slice_dimension):
    target, guide = (draw_volume(2, SHAPE, contrast) for contrast in ("t2", "t1"))
    kspace = simulate_kspace(target).transpose(2, 3, 0, 1).reshape(*SHAPE, 2, 4, *[1] * 12)
    save_cfl("kspace", kspace.swapaxes(2, slice_dimension))
    nibabel.Nifti1Image(guide.T[::-1], AFFINE).to_filename("t1.nii.gz")
    command = "reconstruct kspace.cfl --operator mri --guide t1.nii.gz -o t2.nii.gz"
    assert "transposed and flipped along its columns" in cli(f"{command} --error-map error.cfl")
    result = nibabel.load("t2.nii.gz")
    assert_matches(result.get_fdata(), target.T[::-1])
    assert np.allclose(result.affine, AFFINE)
    assert result.get_data_dtype() == np.float32
    assert load_cfl("error").shape == kspace[:, :, :, :1].swapaxes(2, slice_dimension).shape


def test_dicom_guide_gives_its_geometry_and_no_patient_data(cli):
    target, guide = (draw_volume(2, SHAPE, contrast) for contrast in ("t2", "t1"))
    np.save("k.npy", simulate_kspace(target, 1)[:, 0])
    save_dicom_series("t1", (1000 * guide[::-1]).astype(np.uint16))
    figures = json.loads(cli("reconstruct k.npy --operator mri --guide t1 -o t2.nii --json"))
    assert (figures["images"], figures["guide_change"]) == (2, "flipped along its slices")
    assert_matches(nibabel.load("t2.nii").get_fdata(), np.moveaxis(target[::-1], 0, 2))
    assert np.allclose(nibabel.load("t2.nii").affine[:3, 3], [-10, -20, 30])
    assert PATIENT_NAME.encode() not in Path("t2.nii").read_bytes()


def test_frames_share_a_guide_and_their_coil_maps(cli, monkeypatch):
    monkeypatch.setattr("sparsefold.files.volume.MIN_SCRATCH_BYTES", 0)  # as for a large stack
    image = draw_phantom(SHAPE)
    kspace = simulate_kspace(np.array([image, 1j * image])).transpose(2, 3, 1, 0)
    save_cfl("k", kspace.reshape(*SHAPE, 1, 4, *[1] * 6, 2))
    nibabel.Nifti1Image(draw_phantom(SHAPE, "t1"), AFFINE).to_filename("t1.nii.gz")
    cli("reconstruct k --operator mri --guide t1.nii.gz -o x.cfl --error-map error.nii.gz")
    assert sf.read_array("x.cfl").shape == (*SHAPE, *[1] * 8, 2)
    first, second = np.moveaxis(load_cfl("x").squeeze(), 2, 0)
    assert_matches(first, image)
    assert np.angle(np.vdot(first, second)) == pytest.approx(np.pi / 2, abs=0.02)
    assert nibabel.load("error.nii.gz").shape == (*SHAPE, 1, 2)


def test_command_equals_the_library(cli):
    kspace, guide = simulate_kspace(draw_phantom(SHAPE)), draw_phantom(SHAPE, "t1")
    np.save("k.npy", np.stack([kspace.real, kspace.imag], -1))
    np.save("guide.npy", guide.T)
    cli("reconstruct k.npy --operator mri --guide guide.npy -o x.npy")
    operator = sf.operators.Sense(sf.imaging.estimate_coil_maps(kspace), kspace[0] != 0, True)
    assert np.allclose(
        np.load("x.npy"), sf.imaging.reconstruct(operator, kspace, guide).x, atol=1e-3
    )


@pytest.mark.parametrize("options", ["--real", "--maps maps.npy", "--maps maps.cfl"])
def test_unshifted_kspace_with_coils_last(cli, options):
    image, maps = draw_phantom((33, 35)), simulate_coil_maps(4, (33, 35))
    kspace = np.fft.fft2(maps * image, norm="ortho") * np.fft.ifftshift(create_column_mask(35))
    np.save("k.npy", np.moveaxis(kspace, 0, 2))
    np.save("maps.npy", maps)
    save_cfl("maps", np.moveaxis(np.fft.fftshift(maps, (1, 2)), 0, 2)[:, :, None])
    cli(f"reconstruct k.npy --operator mri -o x.npy {options}")
    assert_matches(np.load("x.npy"), image)
    assert np.iscomplexobj(np.load("x.npy")) == (options != "--real")


@pytest.mark.parametrize("storage", ["full", "samples", "unshifted mask", "columns"])
def test_mask_selects_the_samples(cli, storage):
    image, mask = draw_phantom(), np.broadcast_to(create_column_mask(32), (32, 32))
    kspace = compute_centered_fft(image)
    np.save("k.npy", kspace[mask] if storage == "samples" else kspace)
    masks = {"unshifted mask": np.fft.ifftshift(mask), "columns": mask[0]}
    np.save("mask.npy", masks.get(storage, mask))
    figures = json.loads(cli("reconstruct k.npy --operator mri --mask mask.npy -o x.tif --json"))
    assert figures["sampled"] == pytest.approx(mask.mean(), abs=0.005)
    assert_matches(sf.read_image("x.tif"), image)


@pytest.mark.parametrize("coil_count", [1, 4])
def test_fastmri_file_is_masked_and_cropped(cli, coil_count):
    target = draw_volume(2)
    images = np.pad(target, [(0, 0), (16, 16), (4, 4)])[:, None]
    kspace = compute_centered_fft(images * simulate_coil_maps(coil_count, (64, 40)))
    kspace[..., :2] = kspace[..., -2:] = 0
    mask = create_column_mask(40) | (np.arange(40) < 2)
    with h5py.File("scan.h5", "w") as file:
        file["kspace"], file["mask"] = kspace.squeeze().astype(np.complex64), mask.astype("f")
        file["ismrmrd_header"] = FASTMRI_HEADER
    np.save("guide.npy", draw_volume(2, contrast="t1"))
    command = "reconstruct scan.h5 --operator mri --guide guide.npy -o x.h5 --error-map e.nii"
    assert json.loads(cli(f"{command} --json"))["sampled"] == pytest.approx(mask[2:-2].sum() / 40)
    assert_matches(sf.read_array("x.h5:reconstruction"), target)
    assert nibabel.load("e.nii").header.get_zooms() == (2, 1.5, 5)


@pytest.mark.parametrize(("name", "is_shifted"), [("k.cfl", True), ("k.npy", False)])
def test_3d_kspace_is_split_along_its_readout(cli, name, is_shifted, rng):
    volume = draw_volume(8, (24, 20)) * np.array([0, 0, 0, 1, 0.8, 0.6, 0, 0])[:, None, None]
    volume = volume + 2 * np.pad([draw_phantom((24, 20))] * 6, [(1, 1), (0, 0), (0, 0)])
    mask = (rng.random((24, 20)) < 0.7) | np.pad(np.ones((10, 10), bool), [(7, 7), (5, 5)])
    images = simulate_coil_maps(2, (24, 20))[:, None] * volume
    images = images if is_shifted else np.fft.fftshift(images, (1, 2, 3))
    kspace = compute_centered_fft(images, (1, 2, 3)) * mask
    save_cfl("k", np.moveaxis(kspace, 0, 3))
    np.save("k.npy", np.moveaxis(kspace, 1, 3))
    assert "split into 8 slices" in cli(f"reconstruct {name} --operator mri -o x{name}")
    assert_matches(sf.read_array(f"x{name}"), volume if is_shifted else np.moveaxis(volume, 0, 2))


@pytest.mark.parametrize("suffix", ["cfl", "npy"])
def test_radial_trajectory_with_estimated_maps(cli, suffix):
    image, angles = draw_phantom(), np.linspace(0, np.pi, 24, endpoint=False)
    points = np.arange(-16, 16, 0.5)[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    pixels = np.indices((32, 32)).reshape(2, -1) - 16
    coil_images = (simulate_coil_maps(3, (32, 32)) * image).reshape(3, -1)
    kspace = np.exp(-2j * np.pi * points @ pixels / 32) @ coil_images.T / 32
    save_cfl("k", kspace[None])
    save_cfl("t", np.pad(np.moveaxis(points, 2, 0), [(0, 1), (0, 0), (0, 0)]))
    np.save("k.npy", np.moveaxis(kspace, 2, 0))
    np.save("t.npy", points / 32)
    command = f"reconstruct k.{suffix} --operator mri --trajectory t.{suffix} -o x.{suffix}"
    cli(command + " --shape 32" * (suffix == "npy"))
    assert_matches(sf.read_array(f"x.{suffix}"), image)


@pytest.mark.parametrize(
    "options", ["", "--angles 0:180", "--angles 0:180:9", "--angles theta.txt"]
)
def test_off_center_sinogram(cli, options):
    image, angles = np.pad(draw_phantom(), 4), np.arange(0, 180, 9)
    np.save("s.npy", np.roll(radon(image, angles), 2, 0))
    np.savetxt("theta.txt", np.radians(angles))
    figures = json.loads(cli(f"reconstruct s.npy --operator ct -o x.npy --json {options}"))
    assert figures["center"] == pytest.approx(22, abs=0.05)
    assert_matches(np.load("x.npy"), image)


def test_projection_stack_with_a_guide_of_the_diagonal_detector(cli):
    volume, angles = draw_volume(2), np.arange(0, 180, 6)
    sinograms = np.array([radon(image, angles, circle=False) for image in volume], np.float32)
    tifffile.imwrite("s.tif", sinograms.transpose(2, 0, 1), photometric="minisblack")
    np.save("guide.npy", draw_volume(2, contrast="t1"))
    cli("reconstruct s.tif --operator ct --guide guide.npy -o x.tif")
    assert_matches(tifffile.imread("x.tif"), volume)


@pytest.mark.parametrize(("first_row", "is_binary"), [(0, False), (1, True)])
def test_single_pixel_camera(cli, first_row, is_binary, rng):
    image, rows = 200 * draw_phantom(), np.append(0, rng.permutation(1023)[:700] + 1)
    matrix = hadamard(1024)[rows]
    np.savetxt("y.csv", ((matrix + 1) / 2 if is_binary else matrix / 32) @ image.ravel())
    np.savetxt("rows.csv", rows + first_row, "%d")
    cli("reconstruct y.csv --operator hadamard --rows rows.csv --shape 32,32 -o x.png")
    assert_matches(sf.read_image("x.png"), image)


def test_matrix_file_with_color_bands(cli, rng):
    image = np.dstack([draw_phantom((16, 16), name) for name in ("t1", "t2", "t1")])
    np.save("A.npy", matrix := rng.normal(size=(220, 256)))
    np.save("y.npy", matrix @ image.reshape(256, 3))
    cli("reconstruct y.npy --operator A.npy --method tv --nonnegative -o x.npy")
    assert_matches(np.load("x.npy"), image)
    assert np.load("x.npy").min() >= 0


def test_strict_exits_with_3_for_an_untrustworthy_image(cli, rng):
    np.save("A.npy", rng.normal(size=(20, 256)))
    np.save("y.npy", rng.normal(size=20))
    assert "Do not trust images 0" in cli("reconstruct y.npy --operator A.npy -o x.npy --strict", 3)
    assert Path("x.npy").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("k.cfl --operator mri -o k.cfl", "is also an input"),
        ("k.hdr --operator mri -o k.cfl", "is also an input"),
        ("k --operator mri -o x.npy --error-map k.cfl", "is also an input"),
        ("k.cfl --operator mri -o x.dcm", "use one of .nii"),
        ("k.cfl --operator mri -o x.png", "cannot hold 2 images"),
        ("k.cfl --operator mri --guide g.nii -o x.nii", "(3, 40, 32), but the result has"),
        ("k.cfl --operator mri --maps s.npy -o x.nii", "s.npy has shape"),
        ("k.cfl --operator mri --mask rows.npy -o x.nii", "--mask has shape (5,)"),
        ("k.cfl --operator mri --angles 0:180 -o x.nii", "does not take --angles"),
        ("k.cfl --operator pet -o x.nii", "it must be mri, ct, hadamard"),
        ("s.npy --operator mri -o x.npy", "kspace is real"),
        ("s.npy --operator ct --angles 0:180:1 -o x.npy", "check --angles"),
        ("s.npy --operator ct --angles missing.txt -o x.npy", "an existing file"),
        ("s.npy --operator ct --axes angle,x -o x.npy", "name each axis once"),
        ("s.npy --operator ct -o x.npy", "transmitted intensities"),
        ("s.npy --operator hadamard -o x.npy", "needs one --rows"),
    ],
)
def test_invalid_input_writes_nothing(cli, arguments, message):
    save_cfl("k", simulate_kspace(draw_volume(2, SHAPE)).transpose(2, 3, 0, 1))
    nibabel.Nifti1Image(np.ones((*SHAPE, 3)), AFFINE).to_filename("g.nii")
    np.save("s.npy", np.exp(-radon(draw_phantom(), np.arange(0, 180, 9)) / 20))
    np.save("rows.npy", np.ones(5))
    contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(f"reconstruct {arguments}", 1)
    assert contents == {path: path.read_bytes() for path in Path().iterdir()}


def test_model_and_device_options_and_a_georeferenced_guide(cli, rng):
    rows, columns = np.mgrid[:16, :16]
    image = 1.0 * (np.hypot(rows - 4, columns - 10) < 3.5)
    matrix, transform = rng.standard_normal((600, 256)), rasterio.Affine(10, 0, 500, 0, -10, 900)
    np.save("A.npy", matrix)
    np.save("y.npy", matrix @ image.ravel())
    profile = {"height": 16, "width": 16, "count": 1, "dtype": "float64", "transform": transform}
    with rasterio.open("guide.tif", "w", **profile) as file:
        file.write(image, 1)
    sf.load("guided").save("copy.sfold")
    command = "reconstruct y.npy --operator A.npy --guide guide.tif"
    cli(f"{command} -o expected.npy")
    cli(f"{command} --model copy.sfold --device cpu -o actual.tif")
    with rasterio.open("actual.tif") as file:
        assert file.transform == transform
        np.testing.assert_allclose(file.read(1), np.load("expected.npy"), atol=1e-3)
    assert "pass a guided network" in cli(f"{command} --model nir-compress-25 -o x.npy", 1)

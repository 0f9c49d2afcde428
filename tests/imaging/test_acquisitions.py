"""The conventions that `sparsefold reconstruct` detects."""

import numpy as np
import pytest
from phantoms import (
    compute_centered_fft,
    create_column_mask,
    draw_phantom,
    draw_volume,
    simulate_coil_maps,
)
from problems import read_satellite_pair
from skimage.transform import radon

from sparsefold import InputError
from sparsefold.imaging import orientation
from sparsefold.imaging.acquisitions import ct, kspace_layout
from sparsefold.imaging.acquisitions.base import arrange_axes
from sparsefold.imaging.acquisitions.mri import CartesianAcquisition


@pytest.mark.parametrize(
    "names",
    [
        "coil,y,x",
        "y,x,coil",
        "slice,y,x",
        "y,x,slice",
        "slice,coil,y,x",
        "y,x,coil,slice",
        "coil,slice,y,x",
    ],
)
@pytest.mark.parametrize("is_centered", [True, False])
def test_kspace_axes_are_detected(names, is_centered):
    names, order = names.split(","), ["slice", "coil", "y", "x"]
    images = draw_volume(4, (48, 40))[:, None] * simulate_coil_maps(4, (48, 40))
    kspace = compute_centered_fft(images) * create_column_mask(40)
    kspace = kspace if is_centered else np.fft.ifftshift(kspace, (2, 3))
    kspace = kspace[*(slice(None) if name in names else 0 for name in order)]
    kspace = kspace.transpose([sorted(names, key=order.index).index(name) for name in names])
    assert kspace_layout.detect_kspace_axes(kspace) == names


@pytest.mark.parametrize("shape", [(32, 40), (33, 41)])
@pytest.mark.parametrize("kspace_axes", [(), (0, 1)])
@pytest.mark.parametrize("image_axes", [(), (0, 1)])
@pytest.mark.parametrize("has_background", [True, False])
def test_every_shift_convention_gives_the_upright_image(
    shape, kspace_axes, image_axes, has_background
):
    ramp = np.add.outer(*map(np.arange, shape)) / sum(shape)
    image = draw_phantom(shape) if has_background else 1 + ramp + 0.2 * draw_phantom(shape)
    kspace = np.fft.fft2(np.fft.ifftshift(image) if image_axes else image, norm="ortho")
    kspace = np.fft.fftshift(kspace) if kspace_axes else kspace
    acquisition = CartesianAcquisition(arrange_axes(kspace, "yx", kspace_layout.KSPACE_AXES))
    assert np.allclose(acquisition.compute_preview(0), image, atol=1e-3)


@pytest.mark.parametrize("shift", [-3, 0, 2])
@pytest.mark.parametrize("air_level", [0, 0.5])
def test_center_is_estimated_from_20_noisy_views(shift, air_level, rng):
    angles = np.linspace(0, 180, 20, endpoint=False)
    sinogram = np.roll(radon(np.pad(draw_phantom(), ((12, 4), (5, 11))), angles).T, shift, 1)
    sinogram += air_level + rng.normal(0, 0.05, sinogram.shape)
    assert ct.estimate_center(sinogram, angles) == pytest.approx(24 + shift, abs=0.1)


def test_center_of_an_object_wider_than_the_detector():
    angles = np.linspace(0, 180, 60, endpoint=False)
    sinogram = radon(draw_phantom((96, 96)), angles).T[:, 22:66]
    assert ct.estimate_center(sinogram, angles) == pytest.approx(48 - 22, abs=0.5)


@pytest.mark.parametrize("stop", [180, 360])
@pytest.mark.parametrize("has_end", [False, True])
def test_angular_range_is_detected(stop, has_end):
    angles = np.linspace(0, stop, 20, endpoint=has_end)
    sinogram = radon(np.pad(draw_phantom(), ((12, 4), (5, 11))), angles).T
    assert ct.estimate_angles(sinogram) == pytest.approx(angles)


@pytest.mark.parametrize("names", [*ct.LAYOUTS[2], *ct.LAYOUTS[3]])
def test_sinogram_axes_are_detected_when_all_lengths_are_equal(names):
    angles = np.linspace(0, 180, 16, endpoint=False)
    volume = draw_volume(16, (16, 16)) * np.linspace(0.7, 1, 16)[:, None, None]
    sinograms = np.array([radon(image, angles).T for image in volume])
    order = ct.SINOGRAM_AXES[-len(names) :]
    values = (sinograms if len(names) == 3 else sinograms[0]).transpose([*map(order.index, names)])
    assert ct.detect_sinogram_axes(values, None) == names


def test_every_guide_orientation_is_undone():
    target, guide = (draw_volume(3, contrast=name) for name in ("t2", "t1"))
    identity = orientation.Orientation()
    candidates = orientation.list_orientations(target.shape, target.shape, identity)
    assert len(candidates) == 16
    for expected in candidates:
        stored = expected.invert(guide[None, ..., None])
        match = orientation.match_guide_orientation(stored, dict(enumerate(target)), candidates)
        assert match == (expected, True, True)


@pytest.mark.parametrize("side", [16, 32])
def test_noisy_preview_does_not_reorient_correct_guide(side, rng):
    rows, columns = np.indices((side, side)) / side
    image, shape = (rows < 0.375) + 0.5 * (columns > 0.625), (1, side, side)
    candidates = orientation.list_orientations(shape, shape, orientation.Orientation())
    for preview in image + 0.4 * rng.standard_normal((30, side, side)):
        guide = image[None, None, ..., None]
        match = orientation.match_guide_orientation(guide, {0: preview}, candidates)
        assert match.orientation == candidates[0]


def test_unrelated_guide_keeps_its_orientation():
    candidates = orientation.list_orientations((1, 96, 96), (1, 96, 96), orientation.Orientation())
    guide = np.atleast_3d(read_satellite_pair()[0])[None, None]
    match = orientation.match_guide_orientation(guide, {0: draw_phantom((96, 96))}, candidates)
    assert match == (candidates[0], False, False)


@pytest.mark.parametrize("slice_count", [12, 24])
def test_slices_with_a_central_object_are_not_3d_kspace(slice_count):
    positions = np.arange(slice_count) - slice_count // 2
    weights = np.abs(positions) <= slice_count / 5
    volume = weights[:, None, None] * draw_volume(slice_count)
    assert kspace_layout.detect_kspace_axes(compute_centered_fft(volume)) == ["slice", "y", "x"]
    kspace = compute_centered_fft(volume + draw_phantom(), (0, 1, 2))
    assert kspace_layout.detect_kspace_axes(kspace) == ["z", "y", "x"]


def test_axis_that_may_hold_slices_or_frequencies_raises():
    volume = np.array([0, 1, 1, 3, 2.6, 2.2, 1, 0])[:, None, None] * draw_phantom()
    with pytest.raises(InputError, match="slices or frequencies; name the axes"):
        kspace_layout.detect_kspace_axes(compute_centered_fft(volume, (0, 1, 2)))

import numpy as np
import pytest
from phantoms import compute_centered_fft, create_column_mask, draw_phantom, simulate_coil_maps

import sparsefold as sf


def simulate_scan(shape, coil_count=4, center_count=12):
    image, maps = draw_phantom(shape), simulate_coil_maps(coil_count, shape)
    mask = np.broadcast_to(create_column_mask(shape[1], center_count), shape)
    return image, maps, mask, compute_centered_fft(maps * image) * mask


@pytest.mark.parametrize("shape", [(48, 40), (33, 47), (96, 80)])
@pytest.mark.parametrize("center_count", [6, 16])
def test_maps_match_simulated_ones_up_to_a_smooth_phase(shape, center_count):
    image, expected, _, kspace = simulate_scan(shape, center_count=center_count)
    maps = sf.imaging.estimate_coil_maps(kspace)
    overlap, is_inside = (maps.conj() * expected).sum(0), image > 0
    assert np.abs(overlap[is_inside]).min() > 0.98
    assert np.abs(np.angle(overlap[1:] * overlap[:-1].conj()))[is_inside[1:]].max() < 0.1
    norms = np.linalg.norm(maps, axis=0)
    assert np.allclose(norms[norms > 0], 1, atol=1e-5)
    assert center_count < 16 or not norms[0, 0]


@pytest.mark.parametrize("is_centered", [True, False])
def test_maps_fit_sense_of_the_same_convention(is_centered):
    image, true_maps, mask, kspace = simulate_scan((33, 47))
    if not is_centered:
        mask = np.fft.ifftshift(mask)
        kspace = np.fft.fft2(true_maps * image, norm="ortho") * mask
    maps = sf.imaging.estimate_coil_maps(kspace)
    x = (maps.conj() * true_maps).sum(0) * image
    y = sf.operators.Sense(maps, mask, centered=is_centered) @ x.ravel()
    assert np.linalg.norm(y - kspace[:, mask].ravel()) < 0.02 * np.linalg.norm(y)


@pytest.mark.filterwarnings("ignore")
def test_maps_agree_with_sigpy():
    from sigpy.mri.app import EspiritCalib

    image, *_, kspace = simulate_scan((48, 40), center_count=24)
    expected = EspiritCalib(kspace, show_pbar=False, max_iter=30).run()
    overlap = (sf.imaging.estimate_coil_maps(kspace).conj() * expected).sum(0)
    assert np.abs(overlap[image > 0]).min() > 0.999


def test_scale_precision_and_storage_do_not_change_maps():
    kspace = simulate_scan((32, 32))[-1]
    expected = sf.imaging.estimate_coil_maps(kspace)
    parts = 1e-20 * np.stack([kspace.real, kspace.imag], -1).astype(np.float32)
    maps = sf.imaging.estimate_coil_maps(np.where(kspace[..., None], parts, np.nan))
    assert (maps.dtype, expected.dtype) == (np.complex64, np.complex128)
    assert np.allclose(maps, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda kspace: kspace * (np.arange(32) % 2 == 0), "fully sampled only in 28×1"),
        (lambda kspace: 0 * kspace, "all zeros"),
        (lambda kspace: kspace[0], r"\(coils, height, width\)"),
        (lambda kspace: np.moveaxis(kspace, 0, 2), "coils first"),
        (np.abs, "kspace is real"),
        (lambda kspace: np.fft.ifftshift(kspace, 1), "centered only along axis 2"),
    ],
)
def test_invalid_kspace_raises(transform, message):
    with pytest.raises(sf.InputError, match=message):
        sf.imaging.estimate_coil_maps(transform(simulate_scan((32, 32))[-1]))

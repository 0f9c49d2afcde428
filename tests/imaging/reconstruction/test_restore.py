"""`restore` against the classical methods of SciPy and scikit-image."""

import numpy as np
import pytest
from problems import compute_nmse_db, read_satellite_pair
from scipy import ndimage
from skimage import restoration

import sparsefold as sf
from sparsefold.imaging import restore

NIR, RGB = (image / 1.0 for image in read_satellite_pair(61, 75))


def test_denoising_beats_tuned_total_variation(rng):
    deviation = 0.5 * NIR.std()
    noisy = NIR + deviation * rng.standard_normal(NIR.shape)
    weights = deviation * np.array([0.2, 0.4, 0.8])
    best = min(
        compute_nmse_db(restoration.denoise_tv_chambolle(noisy, weight), NIR) for weight in weights
    )
    assert compute_nmse_db(restore(noisy, RGB), NIR) < best


def test_bands_are_denoised_better_together(rng):
    noisy = RGB + 0.4 * RGB.std() * rng.standard_normal(RGB.shape)
    separately = np.dstack([restore(band) for band in np.moveaxis(noisy, 2, 0)])
    assert compute_nmse_db(restore(noisy), RGB) < compute_nmse_db(separately, RGB) - 0.4


def test_missing_pixels_are_filled_in_any_notation(rng):
    is_missing = rng.random(NIR.shape) < 0.6
    x = restore(np.where(is_missing, np.nan, NIR), RGB, noise=0)
    assert compute_nmse_db(x, NIR) < compute_nmse_db(
        restoration.inpaint_biharmonic(NIR, is_missing), NIR
    )
    np.testing.assert_allclose(x[~is_missing], NIR[~is_missing], rtol=1e-3)
    masked = np.ma.array(NIR.astype("u2"), mask=is_missing)
    np.testing.assert_allclose(restore(masked, RGB, noise=0), x, rtol=1e-3)


def test_large_hole_is_filled_with_plausible_values():
    image = read_satellite_pair(160, 160)[0] / 1.0
    degraded = image.copy()
    degraded[10:150, 10:150] = np.nan
    assert np.abs(restore(degraded) - image).mean() < 1.5 * image.std()


def test_band_with_holes_is_guided_by_the_others():
    degraded = RGB.copy()
    degraded[20:30, 20:40, 1] = np.nan
    assert (
        compute_nmse_db(restore(degraded, noise=0)[..., 1], RGB[..., 1])
        < compute_nmse_db(restore(degraded[..., 1], noise=0), RGB[..., 1]) - 1.5
    )


@pytest.mark.parametrize("mode", ["wrap", "reflect", "constant"])
def test_deblurring_needs_no_border_convention(mode, rng):
    kernel = np.outer([1, 2, 3, 2, 1], [1, 3, 2, 1, 1])
    blurred = ndimage.convolve(NIR, kernel / kernel.sum(), mode=mode) + 3 * rng.normal(
        size=NIR.shape
    )
    inner = np.s_[4:-4, 4:-4]
    assert (
        compute_nmse_db(restore(blurred, kernel=kernel)[inner], NIR[inner])
        < compute_nmse_db(blurred[inner], NIR[inner]) - 4
    )


@pytest.mark.parametrize("value", [0, -3.5])
def test_constant_image_is_unchanged(value):
    np.testing.assert_allclose(restore(np.full((16, 20), value)), value, atol=1e-4)


@pytest.mark.parametrize("value", [-3.4e38, 1e9])
def test_untagged_nodata_pixel_does_not_spread(value):
    degraded = NIR.copy()
    degraded[30, 30] = value
    assert compute_nmse_db(restore(degraded), NIR) < -30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degraded": np.ones(9)}, "height, width"),
        ({"degraded": RGB.T}, "bands last"),
        ({"degraded": np.full((9, 9), np.nan)}, "no finite pixel"),
        ({"guide": RGB[1:]}, "60×75"),
        ({"kernel": [[1, -1]]}, "sums to 0"),
        ({"kernel": [1, 2]}, "rows, columns"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        restore(**{"degraded": NIR} | options)

"""`reconstruct` with the shipped network, on small images that it was not trained on."""

import dask.array
import numpy as np
import pytest
import scipy.sparse
import sigpy
import torch
from problems import compute_nmse_db, read_satellite_pair
from scipy.sparse.linalg import LinearOperator, lsqr
from skimage.data import shepp_logan_phantom

import sparsefold as sf
from sparsefold.imaging import reconstruct
from sparsefold.imaging.reconstruction import model
from sparsefold.operators import Convolution, Fourier, Hadamard, Mask, Nufft, Radon, Sense

SIZE = 64
SHAPE = SIZE, SIZE
NIR, RGB = (image / 1.0 for image in read_satellite_pair(*SHAPE))
GREEN = RGB[..., 1]
RNG = np.random.default_rng(0)
RADIUS = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIZE)] * 2))
MASK = RNG.random(SHAPE) * RADIUS < 0.09
RAMP = np.linspace(-1, 1, SIZE)
PHASE = np.exp(1j * (1 + RAMP + RAMP[:, None] ** 2))
PHANTOM = shepp_logan_phantom()[8:-8:6, 8:-8:6]
FOURIER = Fourier(MASK)


def build_coil_maps():
    maps = np.stack(
        [np.exp((a + 1j * b) * (RAMP + b * RAMP[:, None])) for a, b in RNG.normal(size=(4, 2))]
    )
    return maps / np.linalg.norm(maps, axis=0)


def build_spokes():
    angles = np.pi * np.arange(20) / 20
    return 32 * RAMP[:, None, None] * np.column_stack([np.cos(angles), np.sin(angles)])


def build_hadamard():
    sequency = (np.diff(scipy.linalg.hadamard(SIZE)) != 0).sum(1)
    return Hadamard(np.add.outer(sequency, sequency).argsort(None)[: SIZE**2 // 5], SHAPE)


OPERATORS = {
    "fourier": (FOURIER, 1),
    "complex fourier": (Fourier(np.fft.fftshift(MASK), centered=True), PHASE),
    "sense": (Sense(build_coil_maps(), RADIUS[0] * RNG.random(SIZE) < 0.04), PHASE),
    "nufft": (Nufft(SHAPE, build_spokes()), PHASE),
    "radon": (Radon(SHAPE, np.arange(0, 180, 9), circle=False), 1),
    "hadamard": (build_hadamard(), 1),
    "mask": (Mask(RNG.random(SHAPE) < 0.3), 1),
}


def solve_minimum_norm(A, y):
    return lsqr(A, y, iter_lim=60)[0].reshape(SHAPE)


def compute_relative_error(x, truth):
    return np.linalg.norm(x - truth) / np.linalg.norm(truth)


@pytest.mark.parametrize("name", OPERATORS)
def test_network_beats_least_squares_and_a_guide_helps(name):
    A, phase = OPERATORS[name]
    truth = GREEN * phase
    y = A @ truth.ravel()
    alone, guided = reconstruct(A, y), reconstruct(A, y, RGB[..., 2])
    assert compute_nmse_db(alone.x, truth) < compute_nmse_db(solve_minimum_norm(A, y), truth) - 0.5
    assert compute_nmse_db(guided.x, truth) < compute_nmse_db(alone.x, truth) - 0.5
    assert 0.4 < alone.error / compute_relative_error(alone.x, truth) < 2.5
    assert alone.x.dtype == y.dtype
    assert alone.error_map.shape == SHAPE


@pytest.mark.parametrize("form", ["scipy", "sigpy", "dense", "sparse"])
def test_result_does_not_depend_on_the_form_of_the_operator(form):
    is_known = np.random.default_rng(1).random((32, 32)) < 0.5
    A, image = Mask(is_known), NIR[:32, :32]
    other = {
        "scipy": lambda: LinearOperator(A.shape, A.matvec, A.rmatvec),
        "sigpy": lambda: sigpy.linop.Slice((32, 32), is_known),
        "dense": A.toarray,
        "sparse": lambda: scipy.sparse.csr_array(A.toarray()),
    }[form]()
    x = reconstruct(other, image[is_known], shape=(32, 32), real=True).x
    assert compute_nmse_db(x, reconstruct(A, image[is_known]).x) < -70


def test_patterns_of_zeros_and_ones_are_as_good_as_signs(rng):
    signs, image = rng.choice([-1.0, 1], (400, 1024)), PHANTOM[::2, ::2]
    errors = [
        compute_nmse_db(reconstruct(A, A @ image.ravel(), shape=(32, 32)).x, image)
        for A in (signs, signs > 0)
    ]
    minimum_norm = np.linalg.pinv(signs) @ signs @ image.ravel()
    assert errors[0] < compute_nmse_db(minimum_norm, image.ravel()) - 5
    assert errors[1] < errors[0] + 1


@pytest.mark.parametrize("fault", ["blank", "unrelated", "shifted", "noise", "nan"])
def test_faulty_guide_costs_little(fault, rng):
    guide = {
        "blank": np.full(SHAPE, 7),
        "unrelated": RGB[::-1],
        "shifted": np.roll(RGB, 5, 1),
        "noise": rng.random(SHAPE),
        "nan": np.full(SHAPE, np.nan),
    }[fault]
    y = FOURIER @ NIR.ravel()
    assert (
        compute_nmse_db(reconstruct(FOURIER, y, guide).x, NIR)
        < compute_nmse_db(reconstruct(FOURIER, y).x, NIR) + 0.3
    )


def test_guide_neither_erases_nor_invents_a_lesion():
    disc = np.hypot(*(np.indices(SHAPE) - 30)) < 3
    contrast = 3 * GREEN.std()

    def measure_contrast(target_contrast, guide):
        images = (GREEN + amount * disc for amount in (0, target_contrast))
        before, after = (
            reconstruct(FOURIER, FOURIER @ x.ravel(), guide, real=True).x for x in images
        )
        return (after - before)[disc].mean() / contrast

    assert measure_contrast(contrast, RGB[..., 2]) > measure_contrast(contrast, None) - 0.05
    y = FOURIER @ GREEN.ravel()
    x = reconstruct(FOURIER, y, RGB[..., 2] + 3 * RGB[..., 2].std() * disc, real=True).x
    assert abs((x - GREEN)[disc].mean()) < 0.1 * contrast


@pytest.mark.parametrize(("gain", "offset"), [(1e-30, 0), (1e30, 0), (1, 3e6), (1, -3e6)])
def test_units_do_not_matter(gain, offset):
    A = OPERATORS["mask"][0]
    expected = compute_nmse_db(reconstruct(A, A @ NIR.ravel(), RGB).x, NIR)
    x = reconstruct(A, A @ (gain * NIR + offset).ravel(), RGB * gain + offset).x
    assert compute_nmse_db((x - offset) / gain, NIR) == pytest.approx(expected, abs=0.01)


def test_stack_equals_single_images_also_lazily():
    images, guides = np.stack([NIR, GREEN, 0 * NIR])[:, :33, :37], np.stack([RGB] * 3)[:, :33, :37]
    A = Mask(MASK[:33, :37])
    y = images[:, A.mask].astype("f")
    result = reconstruct(A, y, guides)
    lazy = reconstruct(A, dask.array.from_array(y, (2, -1)), dask.array.from_array(guides))
    np.testing.assert_allclose(result.x[1], reconstruct(A, y[1], guides[1]).x, rtol=1e-4)
    np.testing.assert_allclose(lazy.x.compute(scheduler="sync"), result.x, rtol=1e-4)
    assert result.x.dtype == lazy.x.dtype == np.float32
    assert not result.x[2].any()
    assert result.status[2] == "ok"
    assert reconstruct(A, y[:0]).x.shape == (0, 33, 37)


def test_operator_that_mixes_bands():
    mosaic = (np.indices(SHAPE).sum(0) % 3)[..., None] == np.arange(3)
    x = reconstruct(Mask(mosaic), RGB[mosaic], GREEN).x
    assert x.shape == RGB.shape
    assert compute_nmse_db(x, RGB) < -26


def test_tiles_leave_no_seam(monkeypatch):
    image, guide = (each / 1.0 for each in read_satellite_pair(40, 200))
    A = Mask(np.random.default_rng(1).random(image.shape) < 0.4)
    whole = reconstruct(A, image[A.mask], guide).x
    monkeypatch.setattr(model, "TILE_SIDE", 112)
    assert (
        compute_nmse_db(reconstruct(A, image[A.mask], guide).x, whole)
        < compute_nmse_db(whole, image) - 15
    )


def test_pytorch_matches_onnx_runtime():
    A, phase = OPERATORS["sense"]
    y = A @ (NIR * phase).ravel()
    result = reconstruct(A, torch.tensor(y), RGB, device="cpu")
    assert isinstance(result.x, torch.Tensor)
    assert compute_nmse_db(result.x.numpy(), reconstruct(A, y, RGB).x) < -60


@pytest.mark.parametrize("method", [None, "tv"])
def test_piecewise_constant_image_is_recovered_almost_exactly(method):
    result = reconstruct(FOURIER, FOURIER @ PHANTOM.ravel(), method=method, nonnegative=True)
    assert compute_nmse_db(result.x, PHANTOM) < -45
    assert result.x.min() >= 0


def test_directional_tv_uses_only_a_guide_that_helps():
    y = FOURIER @ GREEN.ravel()
    guides = None, RGB[..., 2], RGB[::-1]
    alone, guided, misled = (
        compute_nmse_db(reconstruct(FOURIER, y, g, method="tv").x, GREEN) for g in guides
    )
    assert guided < alone - 0.5
    assert misled < alone + 0.3


@pytest.mark.parametrize("noise", [0, 5])
def test_known_noise_bounds_the_residual(noise, rng):
    A = Convolution([[0, 0.1, 0], [0.1, 0.6, 0.1], [0, 0.1, 0]], SHAPE)
    y = A @ NIR.ravel() + 100 * rng.standard_normal(SIZE**2)
    assert np.std(A @ reconstruct(A, y, noise=noise).x.ravel() - y) < noise + 0.2


def test_further_stages_do_not_amplify_noise_under_a_blur(rng):
    taps = np.exp(-(np.arange(-6, 7) ** 2) / 8)
    A = Convolution(np.outer(taps, taps) / taps.sum() ** 2, SHAPE)
    y = torch.tensor(A @ NIR.ravel() + 30 * rng.standard_normal(SIZE**2))
    with torch.no_grad():
        short, long = (sf.network("guided", A, layers)(y).numpy() for layers in (6, 16))
    assert compute_nmse_db(long, NIR) < compute_nmse_db(short, NIR) + 0.5


def test_unmeasured_mean_is_not_ok():
    A = Fourier(MASK & (RADIUS > 0))
    assert not reconstruct(A, A @ NIR.ravel()).ok


def test_centered_kspace_with_an_unshifted_operator_raises():
    kspace, mask = np.fft.fftshift(np.fft.fft2(NIR)), np.fft.fftshift(MASK)
    with pytest.raises(sf.InputError, match="centered=True"):
        reconstruct(Fourier(mask), kspace * mask)


@pytest.mark.parametrize(
    "image",
    [np.pad(PHANTOM[::2, ::2], 16), NIR + 2000 * (RAMP + RAMP[:, None])],
    ids=["object", "scene"],
)
def test_kspace_of_an_image_with_the_other_origin_raises(image):
    kspace, mask = np.fft.fftshift(np.fft.fft2(image)), np.fft.fftshift(MASK)
    with pytest.raises(sf.InputError, match="centered=False"):
        reconstruct(Fourier(mask, centered=True), kspace * mask)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_scale_of_the_operator_does_not_matter(factor):
    A, image = Convolution([[1, 2, 1]], (32, 32)), NIR[:32, :32].ravel()
    scaled = Convolution(factor * A.kernel, (32, 32))
    assert compute_nmse_db(reconstruct(scaled, scaled @ image).x, reconstruct(A, A @ image).x) < -60


def test_textured_object_on_an_empty_background_is_not_taken_for_exact(rng):
    image, A = np.pad(NIR[:20, :20], 22), Mask(rng.random(SHAPE) < 0.7)
    result = reconstruct(A, image[A.mask])
    assert result.error > compute_relative_error(result.x, image) / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"A": np.ones((5, 100)), "y": np.ones(5)}, "pass shape="),
        ({"shape": (64, 32)}, "4096 entries"),
        ({"y": np.ones(7)}, r"y has shape \(7,\)"),
        ({"y": np.full(MASK.sum(), np.nan)}, "row 0, column 0"),
        ({"guide": RGB[1:]}, r"guide has shape \(63, 64, 3\)"),
        ({"guide": RGB.T}, "bands on a last axis"),
        ({"method": "fista"}, "unknown method"),
        ({"noise": -1}, "noise must be"),
        ({"real": False, "nonnegative": True}, "needs a real x"),
        ({"model": "guided"}, "sf.load"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        reconstruct(**{"A": FOURIER, "y": FOURIER @ NIR.ravel()} | options)

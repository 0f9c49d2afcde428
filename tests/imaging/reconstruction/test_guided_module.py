"""`sf.network("guided", A)`, compared with `reconstruct`."""

import numpy as np
import pytest
import torch
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator

import sparsefold as sf
from sparsefold.imaging.reconstruction import reconstructor

RNG = np.random.default_rng(0)
TEXTURES = ndimage.gaussian_filter(RNG.standard_normal((4, 32, 32)), (0, 1.5, 1.5))
IMAGE = 1 + 2 * TEXTURES[0]
GUIDE = np.dstack(TEXTURES[0] + 0.3 * TEXTURES[1:]) * [1, 40, 7] + 100
MASK = RNG.random((32, 32)) < 0.3
MASK[0, 0] = True
FOURIER = sf.operators.Fourier(MASK)
REAL_TO_COMPLEX = LinearOperator(FOURIER.shape, FOURIER.matvec, lambda y: FOURIER.rmatvec(y).real)


@pytest.mark.parametrize(
    ("operator", "image", "guide", "real"),
    [
        (FOURIER, IMAGE, GUIDE, True),
        (FOURIER, IMAGE * np.exp(1j * TEXTURES[1]), GUIDE[..., 0], None),
        (REAL_TO_COMPLEX, IMAGE, None, None),
        (sparse.csr_array(RNG.random((200, 1024)) < 0.5), IMAGE, GUIDE, None),
        (sf.operators.Mask(MASK), 300 + IMAGE, np.ones((32, 32)), None),
        (sf.operators.Mask(np.tile(np.arange(32) < 12, (32, 1))), IMAGE, None, None),
    ],
    ids=["real", "complex", "real-to-complex", "binary", "offset", "gap"],
)
def test_module_matches_reconstruct_without_tv(monkeypatch, operator, image, guide, real):
    monkeypatch.setattr(reconstructor, "solve_piecewise_constant", lambda *_: None)
    monkeypatch.setattr(reconstructor, "fuse_with_tv", lambda step, x, variance, *_: (x, variance))
    y = operator @ image.ravel()
    expected = sf.imaging.reconstruct(operator, y, guide, (32, 32), real=real).x
    module = sf.network("guided", operator, shape=(32, 32), real=real)
    x = module(torch.tensor(y).requires_grad_(), None if guide is None else torch.tensor(guide))
    np.testing.assert_allclose(x.detach(), expected, atol=0.01 * image.std())


def test_images_of_batch_are_independent():
    module = sf.network("guided", sf.operators.Mask(MASK), 2)
    y = torch.tensor(np.stack([IMAGE[MASK], 50 * TEXTURES[1][MASK]]), dtype=torch.float32)
    guides = torch.tensor(TEXTURES[:2])
    torch.testing.assert_close(module(y, guides)[1], module(y[1], guides[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["y", "guide", "weights"])
def test_step_against_gradient_reduces_loss(name):
    module = sf.network("guided", FOURIER, 3)
    y = torch.tensor(FOURIER @ IMAGE.ravel(), requires_grad=True)
    guide = torch.tensor(GUIDE, requires_grad=True)
    tensors = {"y": [y], "guide": [guide], "weights": [module.network.head.weight]}[name]

    def compute_loss():
        return (module(y, guide) - torch.tensor(IMAGE)).abs().square().mean()

    loss = compute_loss()
    (gradient,) = torch.autograd.grad(loss, tensors)
    expected_decrease = 0.002 * loss.item()
    tensors[0].detach().sub_(gradient * (expected_decrease / gradient.abs().square().sum()))
    assert 0.3 < (loss - compute_loss()).item() / expected_decrease < 3


def test_gradients_are_finite_for_blank_inputs():
    module = sf.network("guided", FOURIER, 2, real=True)
    y = torch.tensor(np.outer([1, 0], FOURIER @ IMAGE.ravel()), requires_grad=True)
    guide = torch.zeros(32, 32, requires_grad=True)
    gradients = torch.autograd.grad(module(y, guide).sum(), [y, guide, module.network.head.weight])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_module_owns_its_weights():
    first, second = (sf.network("guided", FOURIER, 1) for _ in range(2))
    first.network.head.weight.detach().zero_()
    assert second.network.head.weight.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 0.1}, "does not take lam"),
        ({"layers": 0}, "layers must be from 1"),
        ({"shape": (16, 16)}, r"shape is \(16, 16\)"),
        ({"model": "guided"}, "open it with sf.load"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.network("guided", FOURIER, **options)


@pytest.mark.parametrize(
    ("y", "guide", "message"),
    [
        (IMAGE[MASK], None, "y has type ndarray"),
        (torch.ones(5), None, r"y has shape \(5,\)"),
        (torch.tensor(1j * IMAGE[MASK]), None, "real=False"),
        (torch.tensor(IMAGE[MASK]), torch.ones(16, 16), r"guide has shape \(16, 16\)"),
        (torch.tensor(IMAGE[MASK]), torch.ones(32, 32, 2), "guide has 2 bands"),
    ],
)
def test_invalid_inputs_raise(y, guide, message):
    with pytest.raises(sf.InputError, match=message):
        sf.network("guided", sf.operators.Mask(MASK))(y, guide)

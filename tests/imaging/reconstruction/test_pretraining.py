"""The pretraining objective, and its simulated data steps compared with dense solves."""

import numpy as np
import pytest
import torch
from scipy.linalg import dft

import sparsefold as sf
from sparsefold.imaging.reconstruction.network import GuidedNetwork
from sparsefold.imaging.reconstruction.training import pretraining, simulated_operators
from sparsefold.imaging.reconstruction.training.training_images import draw_phantoms
from sparsefold.runtime.eager import seed_generator

FAMILIES = list(simulated_operators.NOISE)
SIZE = 16  # pixels a side of the dense comparisons
IDENTITY = np.eye(SIZE**2)
FOURIER = np.kron(dft(SIZE, "sqrtn"), dft(SIZE, "sqrtn"))
RIDGE = 0.5  # large enough that the coils' few conjugate gradient iterations converge


@pytest.fixture(autouse=True)
def seed_torch():
    with seed_generator(0):
        yield


@pytest.fixture(scope="module")
def simulator():
    """A simulator with one pattern for each family."""
    return simulated_operators.OperatorSimulator(SIZE, 0, 1, "cpu")


def test_objective_gives_every_parameter_finite_gradient(monkeypatch, rng):
    monkeypatch.setattr(pretraining, "BANK_SIZE", 8)
    monkeypatch.setattr(pretraining, "RADON_COUNT", 2)
    network = GuidedNetwork((8, 8, 8))
    torch.nn.init.normal_(network.tail.weight, std=0.05)  # its initial 0 blocks the gradient
    spec = pretraining.BatchSpec(32, 2, dict.fromkeys(FAMILIES, 1), 1.0)
    objective = pretraining.build_objective(network, {"phantoms": draw_phantoms(5)}, "cpu", (spec,))
    objective.loss(rng).backward()
    for name, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name
    with torch.no_grad():
        assert -40 < objective.score() == objective.score() < 0


def build_normal_matrix(simulator, family):
    """Return AᴴA for the pattern of `family`."""
    if family == "denoising":
        return IDENTITY
    weights = simulator.banks["mri" if family == "coils" else family].numpy().reshape(-1, 1)
    walsh = simulator.walsh.numpy()
    basis = {"inpainting": IDENTITY, "walsh": np.kron(walsh, walsh)}.get(family, FOURIER)
    normal = basis.conj().T @ (weights * basis)
    if family == "coils":
        maps = simulator.banks["coils"].numpy().reshape(-1, SIZE**2)
        return normal * (maps.conj().T @ maps)
    return normal


def recover_normal_matrix(step):
    """Return AᴴA from `step.project`, which multiplies by (AᴴA + λI)⁻¹AᴴA."""
    units = torch.tensor(IDENTITY, dtype=torch.complex64).reshape(1, -1, SIZE, SIZE)
    projection = step.project(units, torch.full((1, 1, 1, 1), RIDGE)).reshape(SIZE**2, -1).numpy().T
    return RIDGE * np.linalg.solve(IDENTITY - projection, projection)


@pytest.mark.parametrize("family", FAMILIES)
def test_data_step_matches_dense_solve(simulator, monkeypatch, family):
    monkeypatch.setitem(simulated_operators.NOISE, family, (0, 1, 1))
    count = 1 if family in ("radon", "random") else 6  # these two draw a part of A for each batch
    truths, step = simulator.simulate(torch.rand(count, 1, SIZE, SIZE), {family: count})
    z = torch.where(step.is_complex > 0, torch.randn_like(truths), torch.randn_like(truths.real))
    ridge = torch.full((count, 1, 1, 1), RIDGE)
    corrections, projections = step.compute_correction(z, ridge), step.project(truths - z, ridge)
    normal = recover_normal_matrix(step) if count == 1 else build_normal_matrix(simulator, family)
    for index, is_complex in enumerate(step.is_complex.ravel()):
        matrix = normal if is_complex else normal.real
        error = (truths - z)[index].numpy().ravel()
        expected = np.linalg.solve(matrix + RIDGE * IDENTITY, matrix @ error)
        np.testing.assert_allclose(projections[index].ravel(), expected, atol=1e-3)
        # The true blur differs slightly from the operator's in some images.
        tolerance = 0.02 if family == "blur" else 1e-3
        np.testing.assert_allclose(corrections[index].ravel(), expected, atol=tolerance)


def test_random_operator_has_orthonormal_rows(simulator):
    _, step = simulator.simulate(torch.rand(1, 1, SIZE, SIZE), {"random": 1})
    normal = recover_normal_matrix(step)
    np.testing.assert_allclose(normal.T @ normal, normal, atol=1e-4)
    assert 1 <= np.trace(normal).real / simulator.banks["random"].sum() <= 2


def test_simulated_radon_is_close_to_radon_operator(simulator):
    _, step = simulator.simulate(torch.rand(1, 1, SIZE, SIZE), {"radon": 1})
    matrix = sf.operators.Radon((SIZE, SIZE), np.arange(4) * 45.0).toarray()
    rows, columns = np.indices((SIZE, SIZE)).reshape(2, -1) - SIZE // 2
    inside = np.ix_(*[np.hypot(rows, columns) < SIZE / 2 - 1] * 2)
    actual, expected = recover_normal_matrix(step).real[inside], (matrix.T @ matrix)[inside]
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.95

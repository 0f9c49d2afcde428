"""Batches of simulated measurements, with another operator for each image.

Shapes are fixed and no value returns to the host, so a whole step can be one CUDA graph.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sparsefold.imaging.reconstruction.training import sampling_patterns as patterns
from sparsefold.imaging.reconstruction.training.augmentation import Draws, blur_images
from sparsefold.imaging.reconstruction.unrolling import DataStep
from sparsefold.operators.autograd import RegularizedSolve
from sparsefold.operators.conjugate_gradients import solve_conjugate_gradients

type Transform = Callable[[Tensor], Tensor]

COIL_ITERATIONS = 8  # of conjugate gradients
MAX_VIEWS_PER_PIXEL = 0.25  # bounds the rank of an explicit Radon matrix
PATTERNS = {
    "mri": patterns.draw_mri_mask,
    "tomography": patterns.draw_tomography_weights,
    "blur": patterns.draw_blur_weights,
    "random": patterns.draw_uniform_mask,
    "walsh": patterns.draw_walsh_mask,
    "inpainting": patterns.draw_pixel_mask,
    "phase": patterns.draw_phase,
    "coils": patterns.draw_coil_maps,
}
# The probability of noise, and the range of its deviation for an image whose RMS is 1.
NOISE = {
    "mri": (0.5, 0.003, 0.2),
    "coils": (0.8, 0.003, 0.25),
    "tomography": (0.7, 0.0005, 0.05),
    "radon": (0.5, 0.0003, 0.02),
    "blur": (0.95, 0.002, 0.1),
    "random": (0.5, 0.003, 0.1),
    "walsh": (0.5, 0.003, 0.2),
    "inpainting": (0.5, 0.003, 0.2),
    "denoising": (0.98, 0.02, 0.6),
}

fft = partial(torch.fft.fft2, norm="ortho")
ifft = partial(torch.fft.ifft2, norm="ortho")


class DiagonalStep:
    """AᴴA = Bᴴ·diag(weights)·B, where B has orthonormal rows. `data` is B Aᴴy."""

    def __init__(
        self,
        data: Tensor,
        weights: Tensor,
        is_complex: Tensor,
        transforms: tuple[Transform, Transform],
    ) -> None:
        self.data, self.weights, self.is_complex = data, weights, is_complex
        self.transform, self.invert = transforms
        self.start: Tensor | float = 0

    def compute_correction(self, z: Tensor, ridge: Tensor) -> Tensor:
        return self.invert((self.data - self.weights * self.transform(z)) / (self.weights + ridge))

    def project(self, images: Tensor, ridge: Tensor) -> Tensor:
        return self.invert(self.transform(images) * (self.weights / (self.weights + ridge)))


class CoilStep:
    """Multi-coil MRI, whose data step is conjugate gradients."""

    def __init__(self, x: Tensor, maps: Tensor, mask: Tensor, deviation: Tensor) -> None:
        self.maps, self.mask = maps[:, None], mask[:, None]
        self.conjugate_maps = self.maps.conj().resolve_conj()
        self.is_complex = torch.ones_like(deviation)
        noise = math.sqrt(2) * deviation[:, None] * torch.randn_like(self.maps)
        self.data = self._apply_normal(x.flatten(2)) + self._apply_adjoint(noise)

    def _apply_adjoint(self, spectra: Tensor) -> Tensor:
        return (self.conjugate_maps * ifft(self.mask * spectra)).sum(2).flatten(2)

    def _apply_normal(self, rows: Tensor) -> Tensor:
        return self._apply_adjoint(fft(self.maps * rows.unflatten(2, (1, *self.mask.shape[3:]))))

    def _solve(self, rhs: Tensor, ridge: Tensor) -> Tensor:
        solve = partial(
            solve_conjugate_gradients,
            self._apply_normal,
            max_iterations=COIL_ITERATIONS,
            tolerance=0,
        )
        return RegularizedSolve.apply(rhs, ridge[..., 0], solve).unflatten(2, self.mask.shape[3:])

    def compute_correction(self, z: Tensor, ridge: Tensor) -> Tensor:
        return self._solve(self.data - self._apply_normal(z.flatten(2)), ridge)

    def project(self, images: Tensor, ridge: Tensor) -> Tensor:
        return self._solve(self._apply_normal(images.flatten(2)), ridge)


class StackedStep:
    """Several data steps, each on its own consecutive images of the batch."""

    def __init__(self, steps: Sequence[DataStep]) -> None:
        self.steps, self.counts = steps, [len(step.is_complex) for step in steps]
        self.is_complex = torch.cat([step.is_complex for step in steps])

    def stack_starts(self, x: Tensor) -> Tensor:
        """Return the first z of images like `x`: an interpolation for a pixel mask, or else 0."""
        pairs = zip(self.steps, x.split(self.counts), strict=True)
        return torch.cat(
            [torch.zeros_like(part) + getattr(step, "start", 0) for step, part in pairs]
        )

    def _apply(self, method: str, images: Tensor, ridge: Tensor) -> Tensor:
        parts = zip(self.steps, images.split(self.counts), ridge.split(self.counts), strict=True)
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([getattr(step, method)(*arguments) for step, *arguments in parts])

    def compute_correction(self, z: Tensor, ridge: Tensor) -> Tensor:
        return self._apply("compute_correction", z, ridge)

    def project(self, images: Tensor, ridge: Tensor) -> Tensor:
        return self._apply("project", images, ridge)


class OperatorSimulator:
    """Draws operators for `size`×`size` images from banks of `bank_size` random patterns."""

    def __init__(self, size: int, bank_size: int, radon_count: int, device: str) -> None:
        rng, self.size, self.device = np.random.default_rng(size), size, device
        self.banks = {}
        for name, draw in PATTERNS.items():
            count = bank_size // 8 if name in ("phase", "coils") else bank_size
            bank = np.array([draw(rng, size) for _ in range(count + 1)])
            bank = bank.astype("F" if np.iscomplexobj(bank) else "f").reshape(
                len(bank), -1, size, size
            )
            self.banks[name] = torch.tensor(bank, device=device)
        self.walsh = torch.tensor(patterns.build_walsh_matrix(size).astype("f"), device=device)
        if radon_count:
            fractions = np.geomspace(MAX_VIEWS_PER_PIXEL, 0.07, radon_count)
            factors = [self._factorize_radon(rng, fraction) for fraction in fractions]
            self.banks["radon_weights"], self.banks["radon_rows"] = map(
                torch.stack, zip(*factors, strict=True)
            )

    def simulate(self, x: Tensor, counts: dict[str, int]) -> tuple[Tensor, StackedStep]:
        """Measure `counts[family]` consecutive images of x (N, 1, h, w) with each family.

        Return the true images, some of which gain a phase, and the data step.
        """
        images = dict(zip(counts, x.split(list(counts.values())), strict=True))
        truths, steps = zip(*(self._simulate(*item) for item in images.items()), strict=True)
        return torch.cat(truths).to(torch.complex64), StackedStep(steps)

    def _draw_pattern(self, name: str, count: int) -> Tensor:
        bank = self.banks[name]
        return bank[torch.randint(len(bank), (count,), device=self.device)]

    def _simulate(self, family: str, x: Tensor) -> tuple[Tensor, DataStep]:
        draws, (probability, low, high) = Draws(len(x), self.device), NOISE[family]
        deviation = draws.log_uniform(low, high) * draws.bernoulli(probability)
        is_complex, noise = torch.zeros_like(deviation), deviation * torch.randn_like(x)
        if family == "coils":
            x = x * self._draw_pattern("phase", len(x))
            maps, mask = (self._draw_pattern(name, len(x)) for name in ("coils", "mri"))
            return x, CoilStep(x, maps, mask, deviation)
        if family == "denoising":
            # Sensor noise often grows with the signal, and demosaicking correlates it.
            noise = noise * (1 + draws.bernoulli(0.3) * draws.uniform(0, 1) * (x.abs() - 1)).sqrt()
            noise = torch.where(
                draws.bernoulli(0.12), 1.5 * blur_images(noise, draws.uniform(0.3, 0.9)), noise
            )
        if family == "mri":
            is_complex = draws.bernoulli(0.55).float()
            x = torch.where(is_complex > 0, x * self._draw_pattern("phase", len(x)), x)
            noise = torch.complex(noise, is_complex * deviation * torch.randn_like(noise))
        weights, transforms = self._draw_spectrum(family, x, is_complex)
        # The true response is at times slightly wider or narrower than the operator's.
        response = weights ** (
            1 + draws.bernoulli(0.15) * draws.uniform(-0.03, 0.03) * (family == "blur")
        )
        data = response * transforms[0](x) + weights.sqrt() * transforms[0](noise)
        step = DiagonalStep(data, weights, is_complex, transforms)
        if family == "inpainting":
            step.start = _interpolate(data, weights) * draws.bernoulli(0.9)
        return x, step

    def _draw_spectrum(
        self, family: str, x: Tensor, is_complex: Tensor
    ) -> tuple[Tensor, tuple[Transform, Transform]]:
        """Return the eigenvalues of AᴴA, and the transforms to and from its eigenvectors."""
        if family == "radon":
            index = torch.randint(len(self.banks["radon_rows"]), (1,), device=self.device)
            weights, rows = (self.banks[f"radon_{name}"][index][0] for name in ("weights", "rows"))
            return weights, (
                lambda images: (images.real.flatten(2).contiguous() @ rows.T)[:, :, None],
                lambda values: (values[:, :, 0] @ rows).unflatten(2, x.shape[2:]),
            )
        if family == "denoising":
            return torch.ones_like(is_complex), (torch.real, torch.real)
        weights, walsh = self._draw_pattern(family, len(x)), self.walsh
        if family == "inpainting":
            return weights, (torch.real, torch.real)
        if family == "walsh":
            return weights, (lambda v: walsh @ v.real @ walsh.T, lambda v: walsh.T @ v @ walsh)
        # For real x, a frequency also measures its negative.
        mirrored = weights.flip(2, 3).roll((1, 1), (2, 3))
        weights = torch.where(is_complex > 0, weights, (weights + mirrored) / 2)
        if family == "random":  # random signs make the rows incoherent, as in a Gaussian matrix
            signs = torch.randn_like(x).sign()
            return (weights > 0).float(), (lambda v: fft(signs * v), lambda v: signs * ifft(v))
        return weights, (fft, ifft)

    def _factorize_radon(self, rng: np.random.Generator, fraction: float) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues and eigenvectors of AᴴA for `fraction`·size parallel views."""
        size, view_count = self.size, round(fraction * self.size)
        offsets = torch.arange(size, device=self.device, dtype=torch.float64) - size // 2
        matrix = offsets.new_zeros(round(MAX_VIEWS_PER_PIXEL * size), size, size, size)
        arc = math.pi * (0.7 if rng.random() < 0.15 else 1)
        for view, angle in enumerate(np.arange(view_count) * arc / view_count):
            cosine, sine = math.cos(angle), math.sin(angle)
            distance = cosine * offsets - sine * offsets[:, None] - offsets[:, None, None]
            width = rng.uniform(0.98, 1.02) * max(abs(cosine), abs(sine))
            matrix[view] = (1 - distance.abs() / width).relu() / width
        matrix = matrix.reshape(-1, size * size)
        values, vectors = torch.linalg.eigh(matrix @ matrix.T)
        is_resolved = values > 1e-7 * values[-1]
        rows = (vectors * torch.where(is_resolved, values.abs().rsqrt(), 0)).T @ matrix
        return (is_resolved * values / values[-1]).abs().float(), rows.float()


def _interpolate(values: Tensor, mask: Tensor) -> Tensor:
    """Imitate `estimate_gaps` by normalised convolution, with wider kernels inside holes."""
    width = 0.5 * mask.mean((2, 3), keepdim=True).rsqrt()
    stack = torch.cat([values, mask], 1)
    layers = [blur_images(stack, scale * (width + 0.5)) / scale**4 for scale in (1, 3, 9)]
    total, weight = torch.stack(layers).sum(0).chunk(2, 1)
    return total / weight.clip(min=1e-6)

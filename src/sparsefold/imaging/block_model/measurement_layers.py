"""The layers of a saved image network that apply its measurement map A.

They are not general linear operators (see `sparsefold.operators`): they are traced into the
network's graph, may be trained with it, and are saved under the weight keys `operator.*`.
Images are (N, 1, h, w), with h and w multiples of `block`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsefold.core.products import multiply_full_precision
from sparsefold.imaging.pixels import merge_blocks, split_blocks
from sparsefold.imaging.windows import compute_local_mean, interpolate_cells


class MeasurementLayer(nn.Module):
    """Applies A and its pseudo-inverse. `mask` has the image's shape, and is 1 if observed."""

    block = 1

    def measure(self, image: Tensor, mask: Tensor) -> Tensor:
        """Return A x."""
        raise NotImplementedError

    def apply_pseudo_inverse(self, y: Tensor, mask: Tensor) -> Tensor:
        """Return A⁺ y, the minimum-norm image with measurements y."""
        return self.measure(y, mask)  # if A is an orthogonal projection

    def compute_baseline(self, y: Tensor, mask: Tensor) -> Tensor:
        """Return the linear estimate of the image, from which the network starts."""
        return self.apply_pseudo_inverse(y, mask)

    def get_noise_gain(self, mask: Tensor) -> Tensor | float:
        """Return the standard deviation of each measurement's noise, for a noise level of 1."""
        return 1.0

    def refresh_buffers(self) -> None:
        """Recompute the buffers that depend on trainable weights."""


class RecoveryNetwork(nn.Module):
    """Maps y, guide (N, 3, h, w) and mask (N, 1, h, w) to the image (N, 1, h, w)."""

    def __init__(self, operator: MeasurementLayer) -> None:
        super().__init__()
        self.operator = operator

    def baseline(self, y: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        """Run the graph "baseline", which model files store under this method's name."""
        return self.operator.compute_baseline(y, mask)


class IdentityLayer(MeasurementLayer):
    """A = I."""

    def measure(self, image: Tensor, mask: Tensor) -> Tensor:
        return image


class MaskLayer(MeasurementLayer):
    """A = diag(mask)."""

    def measure(self, image: Tensor, mask: Tensor) -> Tensor:
        return image * mask

    def get_noise_gain(self, mask: Tensor) -> Tensor:
        return mask

    def compute_baseline(self, y: Tensor, mask: Tensor) -> Tensor:
        """Fill missing pixels with multi-scale means of observed ones, weighted by proximity."""
        masked_channels = torch.cat([y * mask, mask], 1)
        sums = functional.avg_pool2d(masked_channels, 3, 1, 1)
        for cell in (2, 4, 8, 16, 32):
            cell_means = compute_local_mean(masked_channels, cell)
            sums = sums + interpolate_cells(cell_means, cell, y) / cell**3
        sums = sums + masked_channels.mean((2, 3), keepdim=True) * 1e-9
        return y * mask + (1 - mask) * sums[:, :1] / (sums[:, 1:] + 1e-30)


class BlockMeanLayer(MeasurementLayer):
    """Each measurement is the mean of a square of `factor`² pixels."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.block = factor

    def measure(self, image: Tensor, mask: Tensor) -> Tensor:
        return functional.avg_pool2d(image, self.block)

    def apply_pseudo_inverse(self, y: Tensor, mask: Tensor) -> Tensor:
        return functional.interpolate(y, scale_factor=self.block, mode="nearest")

    def compute_baseline(self, y: Tensor, mask: Tensor) -> Tensor:
        return functional.interpolate(y, scale_factor=self.block, mode="bicubic")


class BlockMatrixLayer(MeasurementLayer):
    """y (N, block rows, block columns, m) is Φ (m, block²) times each block, row-major.

    `sensing` says whether Φ is "fixed", "learned", or learned and "binary" (±1). The baseline is
    the best linear decoder, C Φᵀ (Φ C Φᵀ)⁻¹, for blocks with second moments C.
    """

    moments: Tensor
    matrix: Tensor
    pseudo_inverse: Tensor
    decoder: Tensor
    RELATIVE_LEARNING_RATE = 0.25  # Φ's learning rate, relative to the network's matrices

    def __init__(self, matrix: Tensor, moments: Tensor, sensing: str) -> None:
        super().__init__()
        self.block, self.sensing = round(matrix.shape[1] ** 0.5), sensing
        for name in ("matrix", "pseudo_inverse", "decoder"):
            self.register_buffer(name, None)
        if sensing == "fixed":  # the decoder never changes, so the large `moments` are not stored
            self._set_matrix(matrix.double(), moments)
            return
        self.latent = nn.Parameter(matrix / self.RELATIVE_LEARNING_RATE)
        self.register_buffer("moments", moments)
        with torch.no_grad():
            self.refresh_buffers()

    def refresh_buffers(self) -> None:
        if self.sensing != "fixed":
            matrix = self.constrain_matrix(self.latent.double() * self.RELATIVE_LEARNING_RATE)
            self._set_matrix(matrix, self.moments)

    def _set_matrix(self, matrix: Tensor, moments: Tensor) -> None:
        self.matrix = matrix.float().contiguous()
        self.pseudo_inverse = _compute_linear_decoder(matrix, matrix)
        self.decoder = _compute_linear_decoder(matrix, matrix @ moments.double())

    def get_noise_gain(self, mask: Tensor) -> Tensor:
        return self.matrix.norm(dim=1)

    def constrain_matrix(self, latent: Tensor) -> Tensor:
        """Map the unconstrained trainable matrix to Φ."""
        if self.sensing == "binary":
            latent = latent / latent.abs().mean()
            return torch.where(latent < 0, -1.0, 1.0) + (latent - latent.detach())
        # Orthonormal rows prevent Φ from raising its SNR by growing.
        cholesky_factor = torch.linalg.cholesky(latent @ latent.T)
        return torch.linalg.solve_triangular(cholesky_factor, latent, upper=False)

    def measure(self, image: Tensor, mask: Tensor) -> Tensor:
        return multiply_full_precision(split_blocks(image, self.block), self.matrix.T)

    def apply_pseudo_inverse(self, y: Tensor, mask: Tensor) -> Tensor:
        return merge_blocks(multiply_full_precision(y, self.pseudo_inverse), self.block)

    def compute_baseline(self, y: Tensor, mask: Tensor) -> Tensor:
        return merge_blocks(multiply_full_precision(y, self.decoder), self.block)


def _compute_linear_decoder(matrix: Tensor, weighted: Tensor) -> Tensor:
    """Return (Φ C Φᵀ)⁻¹ Φ C from Φ and `weighted` = Φ C. The ridge allows repeated rows."""
    gram = weighted @ matrix.T
    ridge = 1e-12 * gram.trace() * torch.eye(len(gram), device=gram.device)
    return torch.linalg.solve(gram + ridge, weighted).float().contiguous()

"""The LeSITA paper's image models, which recover each block independently."""

import torch
from torch import Tensor, nn

from sparsefold.core.products import compute_row_norms, sum_rows
from sparsefold.imaging.block_model.measurement_layers import BlockMatrixLayer, RecoveryNetwork
from sparsefold.imaging.pixels import merge_blocks, split_blocks


class PatchNetwork(RecoveryNetwork):
    """Runs `decoder(measurements (P, m), guide patches (P, block²))` on an image's blocks.

    Each block is standardised to mean 0 and variance 1, from its measurements. The guide's patch
    is scaled by the gain that best matches its measurements to the target's.
    """

    operator: BlockMatrixLayer

    def __init__(self, operator: BlockMatrixLayer, decoder: nn.Module) -> None:
        super().__init__(operator)
        self.decoder = decoder

    def standardize_patches(
        self, y: Tensor, guide: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the standardised measurements and guide patches, and the means and scales."""
        operator, y = self.operator, y.flatten(0, 2)
        with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
            gray = split_blocks(guide.mean(1, keepdim=True), operator.block).flatten(0, 2)
            gray = gray - gray.mean(-1, keepdim=True)
            decoded = y @ operator.decoder
            decoded_gray = gray @ operator.matrix.T @ operator.decoder
            mean = decoded.mean(-1, keepdim=True)
            scale = compute_row_norms(decoded - mean) / operator.block + 1e-7
            gradients = self._compute_gradients(decoded)
            gray_gradients = self._compute_gradients(decoded_gray)
            gray_energy = sum_rows(gray_gradients * gray_gradients) + 1e-5
            gain = sum_rows(gradients * gray_gradients) / gray_energy
        return (y - mean * operator.matrix.sum(1)) / scale, gray * (gain / scale), mean, scale

    def _compute_gradients(self, patches: Tensor) -> Tensor:
        blocks = patches.reshape(-1, self.operator.block, self.operator.block)
        vertical, horizontal = blocks[:, 1:] - blocks[:, :-1], blocks[:, :, 1:] - blocks[:, :, :-1]
        return torch.cat([vertical.flatten(1), horizontal.flatten(1)], -1)

    def forward(self, y: Tensor, guide: Tensor, mask: Tensor) -> Tensor:
        measurements, side, mean, scale = self.standardize_patches(y, guide)
        patches = self.decoder(measurements, side) * scale + mean
        return merge_blocks(patches.reshape(*y.shape[:3], -1), self.operator.block)

"""The LeSITA paper's coupled autoencoder, which learns sparse codes and their coupling at once."""

import torch
from torch import Tensor, nn

from sparsefold.core import methods
from sparsefold.core.loop import UnrolledNetwork
from sparsefold.core.products import TrainableLinear, sum_rows

ATOM_COUNT = 512  # dictionary size in the paper
AUTOENCODER_FRACTION = 0.15  # of the training budget; it only initialises the reconstruction


def build_encoder(method: str, matrix: Tensor, layers: int) -> UnrolledNetwork:
    return methods.network(method, matrix, layers, lam=0.02, tied=True)


def draw_dictionary(size: int, atom_count: int = ATOM_COUNT) -> Tensor:
    """Draw a random dictionary (size, atom_count). It is a tight frame, so ISTA converges fast."""
    return nn.init.orthogonal_(torch.empty(size, max(atom_count, size)))


class CoupledAutoencoder(nn.Module):
    """Figure 3 of the paper: x̂ = D·LeSITA(input; w), where w = SINET(side information) is a LISTA.

    The input is the signal itself in the autoencoder, and its measurements in the reconstruction.
    """

    def __init__(self, sensing: Tensor, layers: int, side_size: int | None = None) -> None:
        super().__init__()
        dictionary = side_dictionary = draw_dictionary(sensing.shape[1])
        if side_size not in (None, len(dictionary)):
            side_dictionary = draw_dictionary(side_size, dictionary.shape[1])
        self.sinet = build_encoder("lista", side_dictionary, layers)
        self.lesita = build_encoder("lesita", sensing @ dictionary, layers)
        self.dictionary = TrainableLinear(dictionary)

    def forward(self, measurements: Tensor, side: Tensor) -> Tensor:
        return self.dictionary(self.lesita(measurements, self.sinet(side)))

    def compute_autoencoder_loss(self, x: Tensor, side: Tensor, coupling: str) -> Tensor:
        """Return equation 16, ½‖x − x̂‖² + ½·L₂; L₂ = ‖α − w‖₁ ("a") or ‖α‖₁ + ‖w‖₁ ("b")."""
        w = self.sinet(side)
        codes = self.lesita(x, w)
        penalty = (codes - w).abs() if coupling == "a" else codes.abs() + w.abs()
        return (sum_rows((self.dictionary(codes) - x).square()) + sum_rows(penalty)).mean() / 2

    @torch.no_grad()
    def initialize_from(
        self, autoencoder: CoupledAutoencoder, sensing: Tensor, decoder: Tensor
    ) -> None:
        """Copy the autoencoder's weights; the linear `decoder` (m, n) precedes its encoder."""
        weights = autoencoder.state_dict()
        drive = next(v for name, v in weights.items() if "lesita" in name and "drive" in name)
        drive = drive @ decoder.T
        gram = drive @ sensing @ autoencoder.dictionary.matrix
        for name in weights:
            if name.startswith("lesita") and name.endswith("matrix"):
                weights[name] = drive if "drive" in name else gram
        self.load_state_dict(weights)

"""Random numbers and smooth random fields for a batch of scenes."""

import math

import numpy as np
import torch
from torch import Tensor

WAVE_COUNT = 8  # enough for a random field to show no period within a scene


class SceneSampler:
    """Draws tensors (scenes, rows, columns); by default one value for each scene."""

    def __init__(self, rng: np.random.Generator, scene_count: int, device: str) -> None:
        self.scene_count, self.device = scene_count, device
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def draw_uniform(self, low: float, high: float, rows: int = 1, columns: int = 1) -> Tensor:
        return self._allocate_tensor(rows, columns).uniform_(low, high, generator=self._generator)

    def draw_log_uniform(self, low: float, high: float, rows: int = 1) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), rows).exp()

    def draw_normal(self, rows: int = 1, columns: int = 1) -> Tensor:
        return self._allocate_tensor(rows, columns).normal_(generator=self._generator)

    def draw_bernoulli(self, probability: float, rows: int = 1) -> Tensor:
        return self.draw_uniform(0, 1, rows) < probability

    def draw_field(self, points: Tensor, frequency: Tensor | float) -> Tensor:
        """Return a smooth unit-variance field at `points` (scenes, 2, n), as (scenes, 1, n).

        It is an anisotropic sum of plane waves of about `frequency` radians per unit length.
        """
        waves = self.draw_normal(WAVE_COUNT, 2) @ self.draw_normal(2, 2) * (frequency / 2)
        phases = torch.baddbmm(self.draw_uniform(0, 2 * math.pi, WAVE_COUNT), waves, points)
        return phases.sin_().sum(1, keepdim=True) * math.sqrt(2 / WAVE_COUNT)

    def build_grid(self, size: int) -> Tensor:
        """Return the cell centres (scenes, 2, size²) of a grid on [−1, 1]², top row first."""
        centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=self.device)
        points = torch.stack(torch.meshgrid(centers, -centers, indexing="xy"))
        return points.flatten(1).expand(self.scene_count, -1, -1)

    def _allocate_tensor(self, rows: int, columns: int) -> Tensor:
        return torch.empty(self.scene_count, rows, columns, device=self.device)

"""Shrinkers: map the step's output u and a threshold θ to a sparser estimate."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsefold.core.loop import State
from sparsefold.core.products import EPSILON, PositiveParameter
from sparsefold.priors import prox


@prox.clip.register
def _clip_tensor(v: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clip `v`. On a CPU, the gradient of two ReLUs is three times as fast as that of `clip`."""
    if not torch.is_grad_enabled():
        return v.clip(low, high)
    return v - (v - high).relu() + (low - v).relu()


class Shrinker(nn.Module):
    """Base class of a layer's non-linearity. A subclass implements `shrink`."""

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        """Map the step's output to the new estimate.

        Parameters
        ----------
        point : Tensor, shape (N, n)
            The step's output u.
        threshold : Tensor, shape () or (N, 1)
            The threshold θ.
        side : Tensor, shape (N, n)
            Side information, or zeros if there is none.

        Returns
        -------
        Tensor, shape (N, n)
        """
        raise NotImplementedError

    def forward(self, state: State) -> State:
        return replace(state, x=self.shrink(state.point, state.threshold, state.side))


class Soft(Shrinker):
    """sign(u)·max(|u| − θ, 0)."""

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        return prox.soft_threshold(point, threshold)


class ScaledSoft(Shrinker):
    """β·soft(u, θ)."""

    def __init__(self, beta: PositiveParameter) -> None:
        super().__init__()
        self.beta = beta

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        return self.beta() * prox.soft_threshold(point, threshold)


class TowardsSide(Shrinker):
    """LeSITA's ξ(u; w, θ): the proximal operator of θ·(|x| + |x − w|), for side information w."""

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        return prox.soft_threshold_with_side(point, side, threshold)


class SupportSelection(Shrinker):
    """Soft thresholding that leaves unshrunk the `count` largest entries, if they exceed θ."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        magnitudes = point.detach().abs()
        largest = magnitudes.topk(self.count + 1, sorted=False).values
        largest_unselected = largest.amin(-1, keepdim=True)
        is_selected = magnitudes > torch.maximum(largest_unselected, threshold.detach())
        return torch.where(is_selected, point, prox.soft_threshold(point, threshold))


class Multistage(Shrinker):
    """ELISTA's shrinker: 0 below θ, the identity above (1 + g)·θ, and linear between."""

    def __init__(self, gap: float = 1.0) -> None:
        super().__init__()
        self.gap = PositiveParameter(gap)

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        shrunk = prox.soft_threshold(point, threshold)
        return shrunk + prox.project_dual(shrunk / self.gap(), threshold)


class Rectified(Shrinker):
    """Apply `inner` to max(u, 0), for non-negative signals."""

    def __init__(self, inner: Shrinker) -> None:
        super().__init__()
        self.inner = inner

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        return self.inner.shrink(point.relu(), threshold, side)


class Radial(Shrinker):
    """Apply `inner` to complex magnitudes, and keep the phase.

    Rows hold all real parts and then all imaginary parts.
    """

    def __init__(self, inner: Shrinker) -> None:
        super().__init__()
        self.inner = inner

    def shrink(self, point: Tensor, threshold: Tensor, side: Tensor) -> Tensor:
        magnitudes = compute_magnitudes(point)
        shrunk = self.inner.shrink(magnitudes, threshold, compute_magnitudes(side))
        return point * (shrunk / magnitudes).repeat(1, 2)


def compute_magnitudes(parts: Tensor) -> Tensor:
    """Return |re + i·im|, (N, n), of rows [re, im], (N, 2n)."""
    real, imaginary = parts.chunk(2, -1)
    return (real * real + imaginary * imaginary + EPSILON).sqrt()

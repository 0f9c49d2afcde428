"""Run a loss and its backward pass as one CUDA graph, which removes the cost of kernel launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

WARM_UP_CALLS = 2  # cuDNN and cuFFT choose their plans before the capture


def capture_loss(module: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Return a function whose result has the gradient of `compute_loss()`, but not its value.

    `compute_loss` must use fixed shapes, draw from PyTorch's default generator, and read no value.
    """
    parameters = list(module.parameters())

    def flatten(tensors: Sequence[Tensor]) -> Tensor:
        return parameters_to_vector(tensor.contiguous() for tensor in tensors)

    def compute_gradient() -> Tensor:
        return flatten(torch.autograd.grad(compute_loss(), parameters))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):
            compute_gradient()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        gradient = compute_gradient()

    def replay() -> Tensor:
        graph.replay()
        return (flatten(parameters) * gradient).sum()

    return replay

"""PyTorch helpers for weights, devices and seeds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sparsefold.common.parallel import raise_if_cancelled
from sparsefold.common.threads import get_thread_count, limit_blas_threads
from sparsefold.common.validation import Array, InputError


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Copy the parameters and buffers. A tensor that layers share appears once."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def set_weights(module: nn.Module, weights: Mapping[str, Tensor | Array]) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        tensor.detach().copy_(torch.asarray(weights[name], copy=True))


def bind_to_device(module: nn.Module, method: str, device: str) -> Callable[..., list[Array]]:
    """Wrap a method of `module` to run on `device`, with NumPy inputs and outputs like `Graph`."""
    function = getattr(module.to(require_device(device)), method)

    @torch.no_grad()
    def run_method(**inputs: Array) -> list[Array]:
        raise_if_cancelled()
        torch.set_num_threads(min(torch.get_num_threads(), get_thread_count()))
        outputs = function(**{name: torch.tensor(v, device=device) for name, v in inputs.items()})
        return [v.cpu().numpy() for v in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run_method


def require_device(device: str) -> str:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {device!r} is not available to PyTorch; use 'cpu'") from error
    return device


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Build and train in float32 and with gradients, whatever the caller has set."""
    dtype, thread_count = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(min(thread_count, get_thread_count()))
    try:
        with torch.inference_mode(False), torch.enable_grad(), limit_blas_threads():
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(thread_count)


@contextmanager
def seed_generator(seed: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator inside the context, and restore the caller's state after it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield

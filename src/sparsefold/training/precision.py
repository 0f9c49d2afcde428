"""Detect hardware support for bfloat16."""

import torch


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether bfloat16 is native. Emulated products are tens of times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

"""Trace a trained network into a model."""

from dataclasses import asdict

import torch

from sparsefold.imaging.reconstruction.model import JOB, ReconstructionModel, ReconstructionSettings
from sparsefold.imaging.reconstruction.network import SCALAR_COUNT, SUMMARY_WIDTH, GuidedNetwork
from sparsefold.runtime.trace import MethodModule, pack_model, trace_module

TRACED_SHAPE = (40, 56)  # pixels; the graphs take any size


def pack_network(network: GuidedNetwork, settings: ReconstructionSettings) -> ReconstructionModel:
    network = network.cpu().to(memory_format=torch.contiguous_format)
    height, width = TRACED_SHAPE
    context, state = (torch.ones(1, settings.widths[0], height // 2, width // 2) for _ in range(2))
    summary, scalars = torch.ones(1, SUMMARY_WIDTH, 1, 1), torch.ones(1, SCALAR_COUNT, 1, 1)
    signatures = {
        "encode": (9, {}, ["context", "state", "summary"]),
        "refine": (
            7,
            {"context": context, "state": state, "summary": summary, "scalars": scalars},
            ["update", "next_state", "next_summary"],
        ),
        "estimate_error": (4, {"state": state, "summary": summary}, ["log_variance"]),
    }
    graphs = {
        name: trace_module(
            MethodModule(network, name),
            {"images": torch.ones(1, channel_count, height, width)} | inputs,
            outputs,
            free_axes=(2, 3),
        )
        for name, (channel_count, inputs, outputs) in signatures.items()
    }
    return ReconstructionModel(pack_model(JOB, asdict(settings), network, graphs))

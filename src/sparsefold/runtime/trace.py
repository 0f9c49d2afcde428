"""Trace a PyTorch module to ONNX graphs, and pack them into a model file."""

import io
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from sparsefold.common.validation import Array, require_size
from sparsefold.files.model_file import ModelFile
from sparsefold.runtime.eager import copy_weights

OPSET = 20  # the ONNX operator set version of saved graphs
MAX_WEIGHT_BYTES = 2_000_000_000  # a traced graph is one protobuf message, of at most 2 GiB
INLINE_BYTES = 1024  # ONNX Runtime needs to see small constants when it infers shapes


class MethodModule(nn.Module):
    """A module whose `forward` is the method `name` of `module`, with the same weight names."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self._modules, self._parameters = module._modules, module._parameters
        self._buffers = module._buffers
        self.forward = getattr(module, name)


def require_traceable(weight_bytes: int) -> None:
    """Reject weights that are too large to trace. Call this before training, not after it."""
    require_size(weight_bytes, MAX_WEIGHT_BYTES, "this network", "bytes of weights")


def trace_module(
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: Sequence[str],
    free_axes: Sequence[int] = (0,),
) -> onnx.ModelProto:
    """Trace `module` with its weights, for inputs of any length along `free_axes`."""
    axes = {
        name: {axis: f"{name}_{axis}" for axis in free_axes if axis < value.ndim}
        for name, value in inputs.items()
    }
    for lengths in axes.values():
        lengths[0] = "batch"
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        # The deprecated exporter takes a second where the default one takes half a minute.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Constant folding")  # ONNX Runtime does its own
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes | {name: {0: "batch"} for name in outputs},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Precompute constant subgraphs, which ONNX Runtime would otherwise do for every session."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = path = str(Path(directory, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        result = onnx.load(path)
    result.graph.ClearField("value_info")
    return result


def pack_model(
    job: str,
    settings: dict[str, Any],
    module: nn.Module,
    graphs: dict[str, onnx.ModelProto],
    matrix: Array | None = None,
) -> ModelFile:
    """Build a model file that stores each weight once. Graphs refer to large ones by name."""
    weights = {name: tensor.numpy(force=True) for name, tensor in copy_weights(module).items()}
    external_weights: dict[str, list[str]] = {name: [] for name in graphs}
    for name, model in graphs.items():
        _shorten_names(model.graph)
        for tensor in model.graph.initializer:
            if tensor.name in weights and weights[tensor.name].nbytes > INLINE_BYTES:
                onnx.external_data_helper.set_external_data(tensor, "weights")
                tensor.ClearField("raw_data")
                external_weights[name].append(tensor.name)
    serialized_graphs = {name: model.SerializeToString() for name, model in graphs.items()}
    return ModelFile(
        job, settings | {"shared": external_weights}, weights, serialized_graphs, matrix
    )


def _shorten_names(graph: onnx.GraphProto) -> None:
    # Nodes and values carry their module paths as names, which is most of a graph's size.
    short_names = {value.name: value.name for value in graph.output}
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [short_names.get(name, name) for name in node.input]
        node.output[:] = [
            short_names.setdefault(name, f"v{len(short_names)}") for name in node.output
        ]

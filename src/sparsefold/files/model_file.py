"""The .sfold file: safetensors with the weights, the ONNX graphs, and the settings as JSON."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import PathLike, report_read_errors, write_atomically
from sparsefold.files.migrations import get_format_version, migrate_file
from sparsefold.files.operator_file import (
    deserialize_operator,
    merge_parts,
    serialize_operator,
    stack_parts,
)

JOBS = {
    "signals": "a solver, for `solve`",
    "imaging": "an image model, for `image`",
    "reconstruction": "a guided network, for `reconstruct` and `restore`",
    "photometric": "a photometric model, for `normals`",
    "upsampling": "a part of `upsample`",
}


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file. `job` is a key of `JOBS`; `weights` have PyTorch's names."""

    job: str
    settings: dict[str, Any]
    weights: dict[str, Array]
    graphs: dict[str, bytes]
    matrix: Array | None = None
    operators: dict[str, Any] = field(default_factory=dict)  # "A" replaces `matrix`; "basis"

    def parse_settings(self, settings_class: Any) -> Any:
        """Build `settings_class` from the settings. A field that the file lacks has its default."""
        names = {setting.name for setting in fields(settings_class)}
        return settings_class(**{k: v for k, v in self.settings.items() if k in names})

    def save(self, path: PathLike) -> None:
        require_same_kind(path, self.job)
        tensors = {f"weights/{name}": weight for name, weight in self.weights.items()}
        tensors |= {
            f"graphs/{name}": np.frombuffer(graph, np.uint8) for name, graph in self.graphs.items()
        }
        if self.matrix is not None:
            tensors["matrix"] = stack_parts(self.matrix)
        header = {"version": get_format_version(), "job": self.job, "settings": self.settings}
        if self.operators:
            header["operators"] = {
                k: serialize_operator(v, tensors) for k, v in self.operators.items()
            }
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        header["sha256"] = _compute_checksum(header, tensors)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(
                safetensors.numpy.save(tensors, {"sparsefold": json.dumps(header)})
            )

    @staticmethod
    def read(path: PathLike) -> ModelFile:
        with report_read_errors(path, "model file") as source:
            require_size(source.stat().st_size, MAX_FILE_BYTES, str(path), "bytes")
            with safetensors.safe_open(source, "numpy") as file:
                metadata = file.metadata() or {}
                require(
                    "sparsefold" in metadata,
                    f"{path} is not a sparsefold model; pass a .sfold file",
                )
                header = json.loads(metadata["sparsefold"])
                require(
                    header["version"] <= get_format_version(),
                    f"{path} has format {header['version']}, newer than {get_format_version()};"
                    " upgrade sparsefold",
                )
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            is_intact = header.pop("sha256") == _compute_checksum(header, tensors)
            require(
                is_intact, f"{path} is damaged: its checksum does not match; restore it from a copy"
            )
            matrix = merge_parts(tensors["matrix"]) if "matrix" in tensors else None
            operators = {
                k: deserialize_operator(v, tensors) for k, v in header.get("operators", {}).items()
            }
            graphs = {
                name: graph.tobytes()
                for name, graph in _select_by_prefix(tensors, "graphs/").items()
            }
            weights = _select_by_prefix(tensors, "weights/")
            contents = ModelFile(
                header["job"], header["settings"], weights, graphs, matrix, operators
            )
            return migrate_file(contents, header["version"])


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return the metadata of a safetensors file, or an empty dict for any other file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError, OSError:
        return {}


def require_same_kind(path: PathLike, kind: str) -> None:
    """Reject an existing `path` of another `kind`, which is a key of `JOBS` or "onnx"."""
    file = Path(path)
    if not file.is_file() or not file.stat().st_size:
        return
    if header := read_metadata(file).get("sparsefold"):
        job = json.loads(header)["job"]
        require(job == kind, f"{path} holds {JOBS.get(job, job)}; choose another name")
    else:
        has_expected_suffix = file.suffix.lower() == (".onnx" if kind == "onnx" else ".sfold")
        require(
            has_expected_suffix, f"{path} exists and is a file of another kind; choose another name"
        )


def compute_fingerprint(*arrays: Array | None) -> str:
    """Return a short hash that identifies a matrix or a training set."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(b"none" if array is None else array.tobytes())
    return digest.hexdigest()[:16]


def _select_by_prefix(tensors: dict[str, Array], prefix: str) -> dict[str, Array]:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _compute_checksum(header: dict[str, Any], tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.data)
    return digest.hexdigest()

"""The state of a training run, saved to and restored from one safetensors file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefold.common.validation import require
from sparsefold.files.atomic import report_read_errors, write_atomically
from sparsefold.runtime.eager import copy_weights, set_weights


@dataclass
class TrainingHistory:
    """The progress of a run. `untrained` and `best` are validation errors; lower is better.

    Checkpoints store these field names.
    """

    untrained: float
    best: float
    steps: int = 0
    seconds: float = 0.0
    rounds: list[float] = field(default_factory=list)  # `best` at the start of each extra round


@dataclass
class TrainingState:
    """A training run. It resumes only from a checkpoint with the same `identity` values."""

    model: nn.Module
    optimizers: list[Optimizer]
    identity: dict[str, Any]
    history: TrainingHistory
    best_weights: dict[str, Tensor]

    def save(self, path: Path) -> None:
        groups = {"weights": copy_weights(self.model), "best": self.best_weights}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, moments in optimizer.state_dict()["state"].items():
                groups[f"optimiser/{optimizer_index}/{parameter_index}"] = moments
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        metadata = {
            "identity": json.dumps(self.identity),
            "record": json.dumps(asdict(self.history)),
        }
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))

    def resume(self, path: Path) -> None:
        with report_read_errors(path, "checkpoint"), safetensors.safe_open(path, "pt") as file:
            saved_identity = json.loads(file.metadata()["identity"])
            for key, value in json.loads(json.dumps(self.identity)).items():
                require(
                    saved_identity.get(key) == value,
                    f"{path} was made with {key} {saved_identity.get(key)}, not {value};"
                    " delete this checkpoint to restart training",
                )
            self.history = TrainingHistory(**json.loads(file.metadata()["record"]))
            groups: dict[str, dict[str, Tensor]] = {}
            for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                group, _, name = key.rpartition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
            self.best_weights = groups.pop("best")
            set_weights(self.model, groups.pop("weights"))
            states = [optimizer.state_dict() for optimizer in self.optimizers]
            for group, moments in groups.items():
                optimizer_index, parameter_index = map(int, group.split("/")[1:])
                states[optimizer_index]["state"][parameter_index] = moments
            for optimizer, state in zip(self.optimizers, states, strict=True):
                optimizer.load_state_dict(state)

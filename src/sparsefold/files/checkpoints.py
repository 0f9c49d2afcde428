"""The paths of a training run's checkpoint files."""

from pathlib import Path
from typing import Literal, get_args

from sparsefold.files.atomic import PathLike
from sparsefold.files.model_file import read_metadata

Stage = Literal["", "scalars", "autoencoder", "estimator", "side"]


def get_stage_path(checkpoint: PathLike, stage: Stage) -> Path:
    path = Path(checkpoint)
    return path.with_stem(f"{path.stem}.{stage}") if stage else path


def remove_checkpoints(checkpoint: PathLike) -> None:
    """Remove the checkpoint of each stage. Other files with those names are kept."""
    for stage in get_args(Stage):
        path = get_stage_path(checkpoint, stage)
        if "identity" in read_metadata(path):
            path.unlink()

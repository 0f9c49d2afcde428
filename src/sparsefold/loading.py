"""Open a saved or shipped model of any kind."""

from pathlib import Path
from typing import Any

from sparsefold.common.validation import require
from sparsefold.files.atomic import PathLike, report_read_errors
from sparsefold.files.model_file import ModelFile

MODEL_DIRECTORY = Path(__file__).parent / "models"


def locate_model(source: PathLike) -> Path:
    """Return the path `source` if it is a file, otherwise that of the shipped model so named."""
    shipped_paths = {path.stem: path for path in sorted(MODEL_DIRECTORY.glob("*.sfold"))}
    path = Path(source) if Path(source).is_file() else shipped_paths.get(str(source), Path(source))
    require(
        path.is_file(),
        f"{source}: no such file, nor a shipped model;"
        f" pass a .sfold path or one of {', '.join(shipped_paths)}",
    )
    return path


def load(source: PathLike) -> Any:
    """Load a saved or shipped model.

    Parameters
    ----------
    source : str or os.PathLike
        A file written by `save`, or the name of a shipped model, such as "guided" or
        "nir-compress-25".

    Returns
    -------
    Solver, ImageModel or ReconstructionModel

    Raises
    ------
    InputError
        If `source` does not exist, is damaged, has a newer format, or holds neither a solver nor
        an image model.
    """
    path = locate_model(source)
    with report_read_errors(path, "model file"):
        file = ModelFile.read(path)
        if file.job == "signals":
            from sparsefold.signals.learned.solver import LearnedSolver
            from sparsefold.signals.sparse_solver import SparseSolver

            return (LearnedSolver if file.settings.get("experts") else SparseSolver)(file)
        if file.job == "reconstruction":
            from sparsefold.imaging.reconstruction.model import ReconstructionModel

            return ReconstructionModel(file)
        require(
            file.job == "imaging",
            f"{source} holds a model for job {file.job!r}; pass a solver or an image model",
        )
        from sparsefold.imaging.block_model.model import ImageModel

        return ImageModel(file)

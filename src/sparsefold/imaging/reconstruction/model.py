"""A trained guided network. It runs on ONNX Runtime, in tiles."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparsefold.common.parallel import run_in_threads
from sparsefold.common.tiling import Tile, Window, generate_tiles
from sparsefold.common.validation import Array, InputError
from sparsefold.files.atomic import PathLike
from sparsefold.files.model_file import ModelFile
from sparsefold.imaging.reconstruction.unrolling import Stages
from sparsefold.runtime.model import Engine, Model

if TYPE_CHECKING:
    from torch import nn

JOB = "reconstruction"
SHIPPED_PATH = Path(__file__).parents[2] / "models/guided.sfold"
TILE_SIDE = 448  # pixels
TILE_GRID = 16  # pixels in the widest cell of the guide's regression
HALO = 32  # pixels; a stage's response beyond it is far below its error


@dataclass(frozen=True)
class ReconstructionSettings:
    widths: list[int]  # channels of the U-Net's levels
    description: str = ""
    steps: int = 0
    validation_db: float | None = None  # error on held-out images, relative to their RMS


class ReconstructionModel(Model):
    """The network of `reconstruct` and `restore`: the shipped one, or one from `train`.

    Parameters
    ----------
    file : ModelFile
        The contents of a model file. Use `sparsefold.load` to open one.
    """

    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self.settings: ReconstructionSettings = file.parse_settings(ReconstructionSettings)
        self._modules: dict[str, Stages] = {}  # by device

    def __repr__(self) -> str:
        return "<ReconstructionModel for any operator>"

    def _build_network(self) -> nn.Module:
        from sparsefold.imaging.reconstruction.network import GuidedNetwork

        return GuidedNetwork(self.settings.widths)

    def export(self, path: PathLike) -> None:
        """Refuse to export, because the operator's data steps lie between the network's stages.

        Parameters
        ----------
        path : str or os.PathLike

        Raises
        ------
        InputError
            Always.
        """
        raise InputError(
            f"cannot export {self} to {path}: it alternates with an operator, which ONNX cannot"
            " hold; save it, and pass it to reconstruct as model"
        )

    def _create_stages(self, device: str | None, thread_count: int) -> Stages:
        """Return the network on ONNX Runtime or, given a `device`, in PyTorch."""
        if device is None:
            return TiledStages(self, thread_count)
        if device not in self._modules:
            network = self.network()
            from sparsefold.runtime.eager import require_device

            self._modules[device] = network.to(require_device(device))
        return self._modules[device]


@cache
def load_shipped_model() -> ReconstructionModel:
    return ReconstructionModel(ModelFile.read(SHIPPED_PATH))


class TiledStages:
    """The `Stages` of a model on NumPy arrays, one tile of one image at a time."""

    def __init__(self, model: ReconstructionModel, thread_count: int) -> None:
        self.model, self.thread_count = model, thread_count

    def encode(self, images: Array) -> Any:
        return self._run("encode", images=images)

    def refine(
        self, images: Array, context: Array, state: Array, summary: Array, scalars: Array
    ) -> Any:
        inputs = {"context": context, "state": state, "summary": summary, "scalars": scalars}
        return self._run("refine", images=images, **inputs)

    def estimate_error(self, images: Array, state: Array, summary: Array) -> Array:
        return self._run("estimate_error", images=images, state=state, summary=summary)[0]

    def _run(self, graph: str, **inputs: Array) -> list[Array]:
        """Maps of any resolution are cut and joined. An output without pixels is averaged."""
        count, _, height, width = inputs["images"].shape
        tiles = generate_tiles(height, width, TILE_GRID, TILE_SIDE, HALO)
        if count == len(tiles) == 1:
            return self.model._get_engine(graph, None, self.thread_count)(**inputs)
        engine: Engine = self.model._get_engine(graph, None)
        outputs: dict[int, Array] = {}
        means: dict[tuple[int, int, int], Array] = {}

        def scale_window(window: Window, factor: int) -> Window:
            return tuple(slice(part.start // factor, part.stop // factor) for part in window)

        def cut(maps: Array, tile: Tile) -> Array:
            window = scale_window(tile.outer, height // maps.shape[2]) if maps.shape[2] > 1 else ()
            return np.ascontiguousarray(maps[:, :, *window])

        def run_tile(indices: tuple[int, int]) -> None:
            image, tile = slice(indices[0], indices[0] + 1), tiles[indices[1]]
            results = engine(**{name: cut(maps[image], tile) for name, maps in inputs.items()})
            for position, result in enumerate(results):
                if result.shape[2] == 1:
                    means[position, *indices] = result[0]
                    continue
                factor = (tile.outer[0].stop - tile.outer[0].start) // result.shape[2]
                shape = (count, result.shape[1], height // factor, width // factor)
                output = outputs.setdefault(position, np.empty(shape, np.float32))
                inner, within = (
                    scale_window(window, factor) for window in (tile.inner, tile.inner_in_outer)
                )
                output[image, :, *inner] = result[:, :, *within]

        run_in_threads(run_tile, list(np.ndindex(count, len(tiles))))
        for position in {key[0] for key in means}:
            values = [[means[position, i, j] for j in range(len(tiles))] for i in range(count)]
            outputs[position] = np.mean(values, 1)
        return [outputs[position] for position in sorted(outputs)]

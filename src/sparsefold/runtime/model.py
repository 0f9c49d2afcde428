"""The base class of trained models: saving, pickling, and running in ONNX Runtime or PyTorch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sparsefold.common.extras import report_missing_extras
from sparsefold.common.validation import Array
from sparsefold.files.atomic import PathLike
from sparsefold.files.model_file import ModelFile

if TYPE_CHECKING:
    from torch import nn

type Engine = Callable[..., list[Array]]


class Model:
    """A trained model, defined by the contents of its model `file`."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._engines: dict[tuple[str, str | None, int], Engine] = {}

    def __reduce__(self) -> tuple[type[Model], tuple[ModelFile]]:
        return type(self), (self.file,)

    def save(self, path: PathLike) -> None:
        """Write the model to one file, which `sparsefold.load` reads.

        Parameters
        ----------
        path : str or os.PathLike
            The output file, conventionally `*.sfold`. An existing file is replaced atomically.

        Raises
        ------
        InputError
            If `path` holds a model for another job, or a file of another type.
        OSError
            If `path` cannot be written.
        """
        self.file.save(path)

    @report_missing_extras()
    def export(self, path: PathLike) -> None:
        """Write a standalone ONNX file, which needs only ONNX Runtime.

        Parameters
        ----------
        path : str or os.PathLike
            The output file, conventionally `*.onnx`.

        Raises
        ------
        InputError
            If `path` holds a file of another type.
        ModuleNotFoundError
            If the extra `train` is not installed.
        """
        from sparsefold.runtime.standalone import write_onnx

        write_onnx(self.file, path)

    @report_missing_extras()
    def network(self) -> Any:
        """Build a new PyTorch module with the trained weights.

        Returns
        -------
        torch.nn.Module
            In evaluation mode, for float32 tensors. A solver's module maps y (..., m), and `side`
            if the solver was fitted with it, to a named tuple with x (..., n) and
            error (..., 1). An image model's module maps y, guide and mask to the image.

        Raises
        ------
        ModuleNotFoundError
            If the extra `train` is not installed.
        """
        from sparsefold.runtime.eager import seed_generator, set_weights, use_torch_defaults

        with use_torch_defaults(), seed_generator(0):
            module = self._build_network()
        if self.file.graphs:
            set_weights(module, self.file.weights)
        return module.eval()

    def _build_network(self) -> nn.Module:
        """Build the module, without its trained weights."""
        raise NotImplementedError

    def _get_engine(self, method: str, device: str | None, threads: int = 1) -> Engine:
        """Return `method` as a function of arrays: its ONNX graph, or PyTorch given a `device`."""
        key = (method, device, threads)
        if key not in self._engines:
            if device is None:
                from sparsefold.runtime.graph import Graph

                self._engines[key] = Graph(self.file, method, threads)
            else:
                network = self.network()
                from sparsefold.runtime.eager import bind_to_device

                self._engines[key] = bind_to_device(network, method, device)
        return self._engines[key]

    @staticmethod
    def _get_input_device(value: object) -> str | None:
        """Return the device of a tensor on an accelerator, otherwise None."""
        device = str(getattr(value, "device", "cpu"))
        return None if device == "cpu" else device

"""Run a traced graph in ONNX Runtime."""

import ctypes
import os
from weakref import WeakSet

import onnxruntime

from sparsefold.common.parallel import register_cancel_callback
from sparsefold.common.validation import Array, InputError
from sparsefold.files.model_file import ModelFile

FATAL_LOG_SEVERITY = 4  # ONNX Runtime's level that logs only fatal errors

# For Windows, which ignores ORT_DISABLE_TELEMETRY, and for a program that imported it first.
onnxruntime.disable_telemetry_events()


class Graph:
    """One of a model file's graphs. Several threads may call it at once."""

    def __init__(self, file: ModelFile, name: str, threads: int = 1) -> None:
        self._graph = file.graphs[name]
        self._options = options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, FATAL_LOG_SEVERITY
        # Memory patterns speed up many small calls, but raise the peak memory of large ones.
        options.enable_mem_pattern = file.job not in ("imaging", "upsampling")
        # Weights come from the model file alone, never from a path that a graph names.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.devnull
        )
        self._weights = {
            key: onnxruntime.OrtValue.ortvalue_from_numpy(file.weights[key])
            for key in file.settings["shared"][name]
        }
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        self._session: onnxruntime.InferenceSession | None = None
        self._input_names = [value.name for value in self._get_session().get_inputs()]
        if threads > 1:
            _threaded_graphs.add(self)

    def _get_session(self) -> onnxruntime.InferenceSession:
        try:
            self._session = self._session or onnxruntime.InferenceSession(
                self._graph, self._options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot run this model's graph; fit or train it again: {error}"
            ) from error
        return self._session

    def __call__(self, **inputs: Array) -> list[Array]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = FATAL_LOG_SEVERITY
        with register_cancel_callback(lambda: setattr(options, "terminate", True)):
            return self._get_session().run(
                None, {name: inputs[name] for name in self._input_names}, options
            )


_threaded_graphs: WeakSet[Graph] = WeakSet()


def _leak_threaded_sessions() -> None:
    """Leak the threaded sessions in a forked child: freeing one would join missing threads."""
    for graph in _threaded_graphs:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph._session))
        graph._session = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_threaded_sessions)

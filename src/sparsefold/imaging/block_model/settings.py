"""The settings of an image model: everything except its weights."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from sparsefold.common.validation import MAX_LAYERS, require, require_choice
from sparsefold.imaging.block_model.tasks import TASKS, CompressionTask, ImageTask

MAX_WIDTH = 512  # channels of the codes
METHODS = ("default", "lesita")
DEFAULT_ARCHITECTURE: dict[str, Any] = {"method": "default", "layers": 7, "width": 32}


@dataclass(frozen=True)
class ImageModelSettings:
    """The settings that a model file stores. `ImageTask` documents `block` to `missing`."""

    task: str
    method: str
    block: int
    measurements: int
    sensing: str
    noise: float
    missing: float | None
    layers: int
    width: int
    description: str = ""
    validation_db: float | None = None


def create_task(settings: ImageModelSettings) -> ImageTask:
    return TASKS[settings.task](**{f.name: getattr(settings, f.name) for f in fields(ImageTask)})


def resolve_settings(
    start: ImageModelSettings | None,
    task_name: str | None,
    architecture: dict[str, Any],
    options: dict[str, Any],
    noise: float | None,
) -> ImageModelSettings:
    """Merge, by priority: the caller's options, the settings of `start`, and the defaults."""
    task_name = task_name or (start.task if start else CompressionTask.name)
    require_choice(task_name, TASKS, "task")
    task = create_task(start) if start and start.task == task_name else TASKS[task_name]()
    for option in options:
        require(
            option in task.options,
            f"{option} is not an option of task {task_name!r}; omit it, or change task",
        )
    task = replace(task.apply_options(options), noise=task.noise if noise is None else noise)
    if start:
        inherited = {key: getattr(start, key) for key in DEFAULT_ARCHITECTURE}
        require(
            inherited | architecture == inherited,
            f"{architecture} conflicts with {inherited} of start; omit these options",
        )
        architecture = inherited
    settings = ImageModelSettings(task_name, **asdict(task), **DEFAULT_ARCHITECTURE | architecture)
    require_choice(settings.method, METHODS, "method")
    require(
        settings.method == "default" or isinstance(task, CompressionTask),
        f"method 'lesita' supports only task 'compress', got {task_name!r}; omit method",
    )
    require(
        1 <= settings.layers <= MAX_LAYERS,
        f"layers must be from 1 to {MAX_LAYERS}, got {settings.layers}",
    )
    require(
        1 <= settings.width <= MAX_WIDTH,
        f"width must be from 1 to {MAX_WIDTH}, got {settings.width}",
    )
    return settings

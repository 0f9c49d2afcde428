"""`train`: validate the shared options, and train a block model or the guided network."""

from collections.abc import Iterable, Iterator
from typing import Any

from sparsefold.common.validation import require, unwrap_scalar_arguments
from sparsefold.files.atomic import PathLike
from sparsefold.imaging.block_model.fit import train_block_model
from sparsefold.imaging.block_model.model import ImageModel
from sparsefold.imaging.reconstruction.model import ReconstructionModel, load_shipped_model
from sparsefold.imaging.reconstruction.training.fine_tuning import fine_tune_network
from sparsefold.runtime.eager import use_torch_defaults
from sparsefold.training.trainer import TrainingConfig

DEFAULT_MINUTES = 10  # time limit if neither `minutes` nor `steps` is set


@unwrap_scalar_arguments
@use_torch_defaults()
def train(
    pairs: Iterable[Any],
    task: str | None = None,
    *,
    operator: Any = None,
    shape: Any = None,
    method: str | None = None,
    ratio: float | None = None,
    block: int | None = None,
    binary: bool = False,
    matrix: Any = None,
    factor: int | None = None,
    noise: float | None = None,
    missing: float | None = None,
    coupling: str = "a",
    layers: int | None = None,
    width: int | None = None,
    start: ImageModel | ReconstructionModel | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: str = "cpu",
    checkpoint: PathLike | None = None,
    description: str = "",
    progress: bool | None = None,
) -> Any:
    """Train a model that recovers one image band from measurements and an optional guide.

    With `operator`, it fine-tunes the network of `reconstruct` for one instrument. Otherwise it
    trains a block model for `task`.

    Parameters
    ----------
    pairs : iterable
        Tuples (target, guide), or targets alone. A target is (h, w). A guide is (h, w),
        (h, w, 3) or None. With `operator`, a target has its image shape or a larger height and
        width, and may be complex; a guide may have any number of bands.
    task : {"compress", "upsample", "denoise", "inpaint"}, default "compress"
        How the target is measured.
    operator : operator or matrix, (m, n), optional
        The instrument, in any form that `reconstruct` takes as A. It excludes `task`, and the
        options from `method` to `width` except `noise`.
    shape : tuple of int, optional
        With `operator`: (height, width), if it has no image shape.
    method : {"default", "lesita"}, default "default"
        The whole-image network, or the LeSITA paper's patch model (for "compress" only).
    ratio : float, default 0.25
        For "compress": measurements per pixel.
    block : int, default 16
        For "compress": the side length of a block in pixels, from 2 to 64.
    binary : bool, default False
        For "compress": learn a sensing matrix Φ with entries ±1.
    matrix : array_like, shape (m, block²), optional
        For "compress": a fixed Φ, instead of `ratio`, `block` and `binary`.
    factor : int, default 4
        For "upsample": the scale factor.
    noise : float, optional
        Standard deviation of the noise, as a fraction of the image's range. The default is 0.1
        for "denoise", and 0 for the other tasks. With `operator`, it is the noise in y = A x, and
        by default half of the examples have noise of a random level.
    missing : float, optional
        For "inpaint": the fraction of unknown pixels. By default, random fractions and scratches.
    coupling : {"a", "b"}, default "a"
        For "lesita": the autoencoder's penalty, ‖α − w‖₁ ("a") or ‖α‖₁ + ‖w‖₁ ("b").
    layers : int, default 7
        Number of unrolled layers.
    width : int, default 32
        Channels of the convolutional codes.
    start : ImageModel or ReconstructionModel, optional
        A model to fine-tune. It fixes `method`, `layers` and `width`, and supplies the defaults
        of the other settings. With `operator`, the default is the shipped model "guided".
    minutes : float, optional
        Time limit of the whole call. The default is 10 if `steps` is None too.
    steps : int, optional
        Limit on training steps. With `steps` alone, a run is reproducible from `seed`.
    learning_rate : float, optional
        The default is 0.015, 0.004 for "lesita", or 0.0005 with `operator`.
    seed : int, default 0
        Seeds the initial weights and the batches.
    device : str, default "cpu"
        The PyTorch device to train on.
    checkpoint : str or os.PathLike, optional
        A file that is saved during training, and resumed from if it exists.
    description : str, default ""
        Stored in the model, for example to credit the training data.
    progress : bool, optional
        Show a progress bar. By default, only if standard error is a terminal.

    Returns
    -------
    ImageModel or ReconstructionModel
        The model with the weights that validated best. With `operator`, it is a
        `ReconstructionModel`, to pass to `reconstruct` as `model`.

    Raises
    ------
    InputError
        If an image is invalid, an option is out of range or does not apply to `task` or
        `operator`, the network is too large to trace, or `checkpoint` belongs to another run.
    """
    architecture = _drop_none(method=method, layers=layers, width=width)
    task_options = _drop_none(
        ratio=ratio,
        block=block,
        binary=binary or None,
        matrix=matrix,
        factor=factor,
        missing=missing,
    )
    if operator is None:
        require(shape is None, f"shape {shape} applies only with operator; pass it, or omit shape")
    else:
        block_options = _drop_none(task=task, coupling=None if coupling == "a" else coupling)
        names = ", ".join(block_options | architecture | task_options)
        require(not names, f"operator excludes {names}; omit {names}, or omit operator")
        start = load_shipped_model() if start is None else start
    require(
        isinstance(start, ImageModel | None if operator is None else ReconstructionModel),
        f"start has type {type(start).__name__}; pass an ImageModel from load or train or, with"
        " operator, a ReconstructionModel",
    )
    minutes = DEFAULT_MINUTES if minutes is None and steps is None else minutes
    config = TrainingConfig(
        steps, minutes, seed=seed, device=device, checkpoint=checkpoint, progress=progress
    )
    # A fine-tuned model keeps the data credit of `start`.
    credits = dict.fromkeys([start.settings.description if start else "", description])
    options: dict[str, Any] = {
        "noise": noise,
        "start": start,
        "learning_rate": learning_rate,
        "description": " ".join(credits).strip(),
    }
    pairs = _iterate_pairs(pairs)
    if operator is not None:
        return fine_tune_network(pairs, config, operator=operator, shape=shape, **options)
    options |= {"architecture": architecture, "task_options": task_options}
    return train_block_model(pairs, config, task=task, coupling=coupling, **options)


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _iterate_pairs(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield (target, guide) for each item. A target alone has the guide None."""
    is_empty = True
    for item in items:
        is_empty, is_pair = False, isinstance(item, tuple | list) and len(item) == 2
        yield (item[0], item[1]) if is_pair else (item, None)
    require(not is_empty, "pairs is empty; pass at least one target image")

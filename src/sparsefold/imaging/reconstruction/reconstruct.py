"""`reconstruct`: an image from the measurements of any linear operator."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparsefold.common.extras import report_missing_extras
from sparsefold.common.parallel import run_in_threads
from sparsefold.common.progress import open_progress_bar
from sparsefold.common.threads import get_thread_count, limit_blas_threads
from sparsefold.common.validation import (
    Array,
    InputError,
    convert_to_input_type,
    get_result_dtype,
    is_instance,
    require,
    require_choice,
    require_finite,
    unwrap_scalar_arguments,
)
from sparsefold.imaging.reconstruction.guides import convert_to_float_array
from sparsefold.imaging.reconstruction.image_origin import require_unwrapped_image
from sparsefold.imaging.reconstruction.imaging_operator import (
    ImagingOperator,
    has_real_solution,
    resolve_image_shape,
)
from sparsefold.imaging.reconstruction.model import (
    TILE_SIDE,
    ReconstructionModel,
    load_shipped_model,
)
from sparsefold.imaging.reconstruction.reconstructor import Reconstructor
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.base import LinearOperator, convert_to_operator
from sparsefold.operators.transforms import Fourier
from sparsefold.solvers.estimates import MAX_OK_ERROR, Status

METHODS = ("default", "tv")
MAX_BANDS = 1024


@unwrap_scalar_arguments
@report_missing_extras()
@limit_blas_threads()
def reconstruct(
    A: Any,
    y: Any,
    guide: Any = None,
    shape: Any = None,
    *,
    noise: float | None = None,
    real: bool | None = None,
    nonnegative: bool = False,
    method: str | None = None,
    model: ReconstructionModel | None = None,
    device: str | None = None,
    progress: bool | None = None,
) -> ImageResult:
    """Reconstruct an image x from measurements y = A x + noise, with the help of a guide.

    A trained network alternates with the data step x = z + (AᴴA + λI)⁻¹Aᴴ(y − A z). It needs no
    training, no regularisation weight and no noise level.

    Parameters
    ----------
    A : operator or matrix, (m, n)
        One of `sparsefold.operators`, an operator of SciPy, PyLops or SigPy, or a dense or sparse
        matrix. It acts on the image flattened in row-major order.
    y : array, tensor or Dask array
        Measurements (m,), or in the operator's own layout, such as a sinogram or zero-filled
        k-space. Leading axes are a stack of images. A last axis holds the bands of one image.
    guide : array, optional
        An aligned image of the same scene in any units: (height, width), with any bands on a last
        axis. For a stack, pass one guide for all images or one for each.
    shape : tuple of int, optional
        (height, width), if A has no image shape. If A mixes bands or slices, include their axis.
    noise : float, optional
        Standard deviation of the noise in y. The residual of x is then at most this large.
    real : bool, optional
        Whether x is real. By default it is if A and y are real, or a real x fits y exactly.
    nonnegative : bool, default False
        Constrain x to be real and at least 0.
    method : {"default", "tv"}, optional
        "tv" minimises total variation, or directional total variation if the guide helps.
    model : ReconstructionModel, optional
        A network from `train(pairs, operator=A)`, in place of the shipped one.
    device : str, optional
        Run the network in PyTorch on this device. The default is that of a tensor `y` on a GPU.
    progress : bool, optional
        Show a progress bar for a stack. By default only on a terminal.

    Returns
    -------
    ImageResult
        `x`, `error_map`, `error`, `ok` and `status`. x is complex if A or y is, unless `real` or
        `nonnegative` is set. The fields are tensors for a tensor, and lazy for a Dask array.

    Raises
    ------
    InputError
        If a shape does not match, y is not finite, or its k-space is shifted against A's mask.
    """
    method, operator = method or "default", convert_to_operator(A)
    require_choice(method, METHODS, "method")
    require(noise is None or 0 <= noise < math.inf, f"noise must be finite and >= 0, got {noise}")
    require(
        real is not False or not nonnegative, "nonnegative=True needs a real x; drop real=False"
    )
    require(
        isinstance(model, ReconstructionModel | None),
        f"model is {model!r}; pass one from train(pairs, operator=A), or open it with sf.load",
    )
    shape, real = resolve_image_shape(operator, shape), nonnegative or real
    if is_instance(y, "dask.array", "Array") and _is_stack(operator, y):
        from sparsefold.imaging.reconstruction.distributed import reconstruct_lazily

        options: dict[str, Any] = {
            "noise": noise,
            "real": real,
            "nonnegative": nonnegative,
            "method": method,
        }
        solve = partial(reconstruct, operator, shape=shape, model=model, device=device, **options)
        return reconstruct_lazily(solve, y, guide)

    rows, has_bands = flatten_measurements(operator, convert_to_float_array(y, "y"))
    flat_rows = rows.reshape(-1, operator.shape[0])
    require_finite(flat_rows, "y")
    operator.check_measurements(flat_rows)
    if isinstance(operator, Fourier):
        require_unwrapped_image(operator, flat_rows)
    has_complex_operator = operator.dtype.kind == "c"
    if rows.dtype.kind == "c" and real and not has_complex_operator:
        rows = rows.real  # the imaginary part can only be noise
    dtype = get_result_dtype(rows, operator.dtype.type())
    dtype = np.finfo(dtype).dtype if real else np.result_type(dtype, "f" if real is None else "F")
    is_real = dtype.kind == "f"
    if real is None and has_complex_operator:
        is_real = has_real_solution(operator, flat_rows)
    imaging_operator = ImagingOperator(operator, shape, is_real)

    leading_shape = rows.shape[: -1 - has_bands]
    guides = None
    if guide is not None:
        guides = imaging_operator.broadcast_guide(
            convert_to_float_array(guide, "guide"), leading_shape
        )
    model = model or load_shipped_model()
    device = device or model._get_input_device(y)
    # Many small images take one thread each. Otherwise the threads share the work on one image.
    is_parallel = math.prod(leading_shape) >= get_thread_count() and device is None
    is_parallel &= operator.shape[1] <= TILE_SIDE**2
    stages = model._create_stages(device, 1 if is_parallel else get_thread_count())
    reconstructor = Reconstructor(imaging_operator, stages, device, method, noise, nonnegative)
    solve_image = reconstructor.solve_bands if has_bands else reconstructor.solve

    x = np.empty((*leading_shape, *shape, *rows.shape[len(leading_shape) : -1]), dtype)
    error_map, error = np.empty_like(x.real), np.empty(leading_shape, x.real.dtype)
    status = np.empty(leading_shape, object)

    def solve_index(index: tuple[int, ...]) -> None:
        estimate = solve_image(rows[index], None if guides is None else guides[index])
        x[index] = estimate.x.reshape(x[index].shape)
        error_map[index] = deviation = np.sqrt(estimate.variance).reshape(x[index].shape)
        error[index] = np.linalg.norm(deviation) / (np.linalg.norm(estimate.x) or 1)
        status[index] = Status.OK if error[index] < MAX_OK_ERROR else estimate.cause

    _run_all(solve_index, list(np.ndindex(leading_shape)), is_parallel, progress)
    convert = partial(convert_to_input_type, original=y)
    is_ok = error[()] < MAX_OK_ERROR
    return ImageResult(
        convert(x), convert(error_map), convert(error[()]), convert(is_ok), status[()]
    )


def flatten_measurements(operator: LinearOperator, y: Array) -> tuple[Array, bool]:
    """Return rows (..., m) and False or, if `y` has its bands last, (..., bands, m) and True."""
    try:
        return operator.flatten_measurements(y), False
    except InputError as error:
        if y.ndim < 2 or y.shape[-1] > MAX_BANDS:
            raise
        try:
            return np.moveaxis(operator.flatten_measurements(np.moveaxis(y, -1, 0)), 0, -2), True
        except InputError:
            raise error from None


def _is_stack(operator: LinearOperator, y: Any) -> bool:
    try:
        rows, has_bands = flatten_measurements(operator, np.zeros((1, *y.shape[1:]), y.dtype))
    except InputError:
        return False
    return rows.ndim > 1 + has_bands


def _run_all[Item](
    function: Callable[[Item], None], items: list[Item], is_parallel: bool, progress: bool | None
) -> None:
    if is_parallel:
        run_in_threads(function, items, "Reconstructing", progress)
        return
    with open_progress_bar("Reconstructing", len(items) > 1 and progress) as update:
        for count, item in enumerate(items, 1):
            function(item)
            update(count / len(items), "")

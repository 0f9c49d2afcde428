"""`fit` and `solve`: from A and the prior information to a solver or a result."""

import math
from typing import Any

from sparsefold.common.extras import report_missing_extras
from sparsefold.common.threads import limit_blas_threads
from sparsefold.common.validation import (
    MAX_LAYERS,
    Array,
    convert_to_array,
    is_complex,
    require,
    require_finite,
    unwrap_scalar_arguments,
)
from sparsefold.files.atomic import PathLike
from sparsefold.operators.base import LinearOperator, convert_to_shape
from sparsefold.priors.groups import Groups
from sparsefold.signals import layout
from sparsefold.signals.adapters import align_fit_arguments, exclude_missing_bands
from sparsefold.signals.fit_request import FitRequest
from sparsefold.signals.formulation import convert_to_basis
from sparsefold.signals.result import Result
from sparsefold.signals.settings import Settings
from sparsefold.signals.solver import Solver
from sparsefold.signals.sparse_fit import fit_compiled, fit_network
from sparsefold.solvers.method_names import DEFAULT_METHOD
from sparsefold.solvers.planner import plan_fit
from sparsefold.solvers.problem import Task


def solve(A: Any, Y: Any, *, side: Any = None, joint: bool = False, **options: Any) -> Result:
    """Recover x from y = A x + noise for each signal y of `Y`: `fit`, then `Solver.solve`.

    Parameters
    ----------
    A : array_like, sparse matrix or operator, shape (m, n)
        The measurement matrix.
    Y : array_like, shape (m,), (N, m) or (..., m)
        The measurements. Labelled inputs (pandas, xarray, Polars) are aligned with `A` by label.
        Bands that are NaN or masked in every signal are excluded, and a signal that is all NaN
        gives NaN. With an operator, the last axes may also be a layout of it, such as a sinogram,
        a zero-filled k-space grid, or real and imaginary parts.
    side : array_like, shape (N, n), optional
        Side information: for each signal, another that is correlated with x, in any units. It may
        be complex, and its last axes may be the image shape.
    joint : bool, default False
        `Y` is (N, snapshots, m) or (snapshots, m), and the snapshots of a scene share a support.
    **options
        Further keyword arguments of `fit`.

    Returns
    -------
    Result
        `x`, with the leading axes of `Y`, and each signal's `error`, `ok`, `status` and
        `iterations`.

    Raises
    ------
    InputError
        If an argument has an invalid shape or value, or the options cannot be combined.
    """
    require(
        side is None or options.get("codes") is None,
        "side was passed with codes, but codes and Y need separate side information;"
        " call fit with the side of codes, and then its solve with the side of Y",
    )
    A, Y, options["measurements"] = exclude_missing_bands(A, Y, options.get("measurements"), joint)
    solver = fit(A, side=side is not None, joint=joint, **options)
    if options.get("shape") is not None:
        side = layout.flatten_images(side, [convert_to_shape(options["shape"], "shape")])
    return solver.solve(Y, side, joint=joint, progress=options.get("progress", False))


@unwrap_scalar_arguments
@limit_blas_threads()
@report_missing_extras()
@align_fit_arguments
def fit(
    A: Any,
    *,
    method: str | None = None,
    layers: int | None = None,
    density: float | None = None,
    snr_db: float | None = None,
    noise: float | None = None,
    codes: Any = None,
    side: Any = None,
    measurements: Any = None,
    basis: Any = None,
    shape: Any = None,
    groups: Any = None,
    nonnegative: bool | None = None,
    sum_to_one: bool = False,
    complex: bool = False,
    joint: bool = False,
    lam: float | None = None,
    norm: int = 2,
    steps: int | None = None,
    minutes: float | None = None,
    learning_rate: float = 0.03,
    seed: int = 0,
    device: str = "cpu",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Solver:
    """Build a solver that recovers x from y = A x + noise.

    Without `codes`, `method` or `layers`, it is a compiled solver for sparse x, and nothing is
    trained. With `codes` it is the best of several decoders, and fitting may take over a minute.
    `settings.algorithm` names the choice.

    Parameters
    ----------
    A : array_like, sparse matrix or operator, shape (m, n)
        The measurement matrix.
    method : str, optional
        A published method, such as "lista", which runs exactly `layers` layers.
    layers : int, optional
        The depth of the network; 16 for a published method. It gives the default solver a fixed
        depth, so that every signal has the same cost.
    density : float, optional
        A hint: the fraction of non-zero entries in x, in (0, 1].
    snr_db : float, optional
        A hint: the signal-to-noise ratio of y in dB, or `math.inf` if there is no noise.
    noise : float, optional
        The known standard deviation of the noise, in the units of y. 0 requests double precision.
    codes : array_like, shape (N, n), optional
        Example signals, sparse or not. Windows of a recording should be in their original order.
    side : array_like, shape (N, any width), or bool, optional
        The side information of `codes`, or True to simulate side information for sparse x.
    measurements : array_like, shape (N, m), optional
        Example measurements, from which `density` and `snr_db` are estimated.
    basis : str, array_like or operator, shape (n, k), optional
        x = basis @ c for a sparse c: "dct", a wavelet name such as "db4", a matrix or an operator.
    shape : int or tuple of int, optional
        The shape of x, such as (height, width), for a `basis` that is given by name. By default
        it is the operator's own shape of x, or (n,).
    groups : array_like, shape (n,) or (k,), optional
        A label for each entry of x, or of c. Entries with the same label are active together.
    nonnegative : bool, optional
        Enforce x ≥ 0. By default x ≥ 0 is assumed, but not enforced, if no code is negative.
    sum_to_one : bool, default False
        Enforce Σx = 1.
    complex : bool, default False
        x is complex although `A` is real.
    joint : bool, default False
        The solver is for `solve(..., joint=True)`, so it is not validated on single signals.
    lam : float, optional
        The penalty of "ista", "fista" or "sita" in the caller's units. Nothing is then trained.
    norm : {1, 2}, default 2
        The norm of the error in a method with error-based thresholding ("ebt-").
    steps : int, optional
        The maximum number of training steps.
    minutes : float, optional
        The maximum training time.
    learning_rate : float, default 0.03
        The peak learning rate.
    seed : int, default 0
        The seed of the training data and the initial weights.
    device : str, default "cpu"
        The PyTorch device for training.
    checkpoint : str or os.PathLike, optional
        A file from which an interrupted training run resumes.
    progress : bool, optional
        Whether to show a progress bar. By default it is shown on a terminal.

    Returns
    -------
    Solver

    Raises
    ------
    InputError
        If an argument has an invalid shape or value, or the options cannot be combined.
    ModuleNotFoundError
        If training is needed and the extra `train` is not installed.

    Warns
    -----
    IdentifiabilityWarning
        If columns of `A` are collinear, or the solver fails on simulated signals.
    UserWarning
        If `basis` is a name, and neither `shape` nor another library's operator gives a shape.
    """
    sensing = layout.convert_to_sensing(A)
    (m, n), method = sensing.shape, method or DEFAULT_METHOD
    require(
        layers is None or 1 <= layers <= MAX_LAYERS,
        f"layers must be from 1 to {MAX_LAYERS}, got {layers}",
    )
    require(density is None or 0 < density <= 1, f"density must be in (0, 1], got {density}")
    require(snr_db is None or snr_db > -math.inf, f"snr_db must be finite or +inf, got {snr_db}")
    require(noise is None or 0 <= noise < math.inf, f"noise must be finite and >= 0, got {noise}")
    require(seed >= 0, f"seed must be >= 0, got {seed}")
    require(lam is None or 0 < lam < math.inf, f"lam must be positive and finite, got {lam}")
    if device != "cpu":
        from sparsefold.runtime.eager import require_device

        require_device(device)
    has_side = side is not None and side is not False
    side = None if isinstance(side, bool) else side
    require(
        side is None or codes is not None,
        "side is an array, but codes is None; pass the codes that it belongs to,"
        " or side=True to simulate both",
    )
    require(
        not has_side or codes is None or side is not None,
        "side is True, which simulates side information, but codes was passed;"
        " pass the side information of codes as an array (N, any width)",
    )
    codes = _convert_examples(codes, "codes", n, sensing)
    side = None if side is None or codes is None else _convert_example_side(side, len(codes))
    measurements = _convert_examples(measurements, "measurements", m, sensing)
    shape = None if shape is None else convert_to_shape(shape, "shape")
    require(
        shape is None or math.prod(shape) == n,
        f"shape is {shape} but A {sensing.shape} has {n} columns; pass a shape with {n} entries",
    )
    basis = None if basis is None else convert_to_basis(basis, sensing, shape)
    groups = None if groups is None else Groups.from_labels(groups, basis.shape[1] if basis else n)

    is_side_aligned = side is not None and side.shape[1] == n
    complex = complex or any(map(is_complex, (codes, basis, side if is_side_aligned else None)))
    complex = complex or (not nonnegative and any(map(is_complex, (sensing, measurements))))
    may_guess_sign = nonnegative is None and not complex
    settings = Settings(
        method,
        layers=1,
        complex=complex,
        nonnegative=bool(nonnegative),
        side=has_side,
        lam=lam,
        norm=norm,
        known_noise=None if noise is None else float(noise),
        sum_to_one=bool(sum_to_one),
        sign_guessed=may_guess_sign and codes is not None and bool(codes.min() >= 0),
        complex_side=is_complex(side),
        side_width=None if side is None or is_side_aligned else side.shape[1],
    )
    request = FitRequest(
        sensing, settings, basis, groups, codes, side, measurements, density, snr_db, joint, layers
    )
    tasks = plan_fit(request.describe_problem())
    if tasks == (Task.RECOVER,):
        return fit_compiled(request).emit_warning()
    training_options: dict[str, Any] = {
        "steps": steps,
        "minutes": minutes,
        "learning_rate": learning_rate,
        "seed": seed,
        "device": device,
        "checkpoint": checkpoint,
        "progress": progress,
    }
    if Task.NETWORK in tasks:
        return fit_network(request, training_options)
    from sparsefold.signals.learned.fit import fit_learned_solver, fit_lesita_solver

    if Task.AUTOENCODE in tasks:
        return fit_lesita_solver(request, training_options)
    sparse_fit = fit_compiled(request) if Task.RECOVER in tasks else None
    return fit_learned_solver(request, sparse_fit, training_options)


def _convert_examples(
    value: Any, name: str, width: int, sensing: Array | LinearOperator
) -> Array | None:
    if value is None:
        return None
    rows = layout.convert_to_rows(value, name, width, sensing)
    require_finite(rows, name)
    require(rows.any(), f"{name} of shape {rows.shape} is all zeros; pass a non-zero signal")
    return rows


def _convert_example_side(value: Any, code_count: int) -> Array:
    side = convert_to_array(value, "side")
    is_vector = side.ndim == 1 and code_count in (1, len(side))
    rows = side.reshape(code_count, -1) if is_vector else side
    hint = "; signals are rows, so transpose it" if rows.shape[1:] == (code_count,) else ""
    require(
        rows.ndim == 2 and len(rows) == code_count and rows.size,
        f"side has shape {side.shape} but {code_count} codes need ({code_count}, any width){hint}",
    )
    require_finite(rows, "side")
    return rows

"""`network`: a published method or the guided network, as a PyTorch module."""

from typing import Any

from torch import nn

from sparsefold.common.validation import require, require_choice, unwrap_scalar_arguments
from sparsefold.core import methods
from sparsefold.core.operator_network import OperatorNetwork, returns_split_rows
from sparsefold.operators.base import convert_to_operator, is_operator

GUIDED = "guided"


@unwrap_scalar_arguments
def network(
    method: str,
    matrix: Any,
    layers: int | None = None,
    *,
    norm: int = 2,
    shape: Any = None,
    real: bool | None = None,
    model: Any = None,
    **setup_options: Any,
) -> nn.Module:
    """Build a published method, or the guided network, as a differentiable `torch.nn.Module`.

    A published method is untrained: with the default options, it computes `layers` iterations of
    its classical algorithm. The guided network has the weights that `imaging.reconstruct` uses.

    Parameters
    ----------
    method : str
        "guided", or a key of `core.methods.METHODS` such as "fista", "lista" or "lesita". The
        prefix "ebt-" selects error-based thresholds for the methods in `EBT_METHODS`.
    matrix : array_like, sparse matrix or operator, shape (m, n)
        The sensing matrix A. An operator or a sparse matrix is never made dense, so each matrix
        that a published method learns becomes a learned multiple of Aᴴ or AᴴA. A dense A must be
        real, except for "guided".
    layers : int, optional
        Number of layers, from 1 to 1000. The default is 16, or 8 stages for "guided".
    norm : {1, 2}, default 2
        The norm of error-based thresholds.
    shape : tuple of int, optional
        For "guided": (height, width), if A has no image shape.
    real : bool, optional
        For "guided", an operator or a sparse matrix: whether x is real. By default it is if A is.
    model : ReconstructionModel, optional
        For "guided": a model from `imaging.train`, in place of the shipped one.
    **setup_options
        For a published method, fields of `Setup`: `lam` (the penalty λ, default 0.1), `tied`
        (share matrices between layers, default False), `signal_norm` and `noise`.

    Returns
    -------
    torch.nn.Module
        A published method maps float32 or complex64 y (..., m) to x (..., n). "sita", "lesita" and
        "ebt-lesita" require a second argument, `side`, that broadcasts to x. The others reject it.
        "guided" maps y (..., m) and an optional guide to images (..., height, width). A call with
        a wrong shape, or with a missing or unused `side`, raises `InputError`.

    Raises
    ------
    InputError
        If `method` is unknown, an option is out of range or does not apply, `matrix` is invalid,
        or it is an operator and the method needs its entries ("alista", or `signal_norm`).
    """
    require_choice(method, [*methods.get_method_names(), GUIDED], "method")
    is_guided, is_dense = method == GUIDED, not is_operator(matrix)
    unused_options = {"shape": shape, "model": model, "real": real if is_dense else None}
    if is_guided:
        unused_options = setup_options | {"norm": None if norm == 2 else norm}
    names = ", ".join(name for name, value in unused_options.items() if value is not None)
    require(
        not names,
        f"method {method!r} on {'a dense matrix' if is_dense else 'an operator'} does not take"
        f" {names}; omit {names}",
    )
    options = setup_options | {"norm": norm} | ({} if layers is None else {"layers": layers})
    if is_dense and not is_guided:
        return methods.network(method, matrix, **options)
    operator = convert_to_operator(matrix)
    is_real = operator.dtype.kind != "c" if real is None else real
    require(
        is_real or not returns_split_rows(operator),
        f"real is False, but A, {operator}, is defined only for real x; omit real",
    )
    if not is_guided:
        return OperatorNetwork(method, operator, is_real, **options)
    from sparsefold.imaging.reconstruction.module import build_guided_module

    return build_guided_module(operator, shape, is_real, layers, model)

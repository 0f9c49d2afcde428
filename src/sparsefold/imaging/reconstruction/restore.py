"""`restore`: denoise, deblur and fill an image, as a reconstruction from a mask and a blur."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparsefold.common.band_layout import require_bands_last
from sparsefold.common.image_validation import require_same_size
from sparsefold.common.outliers import find_outliers
from sparsefold.common.validation import (
    Array,
    convert_to_array,
    convert_to_input_type,
    get_result_dtype,
    require,
    require_finite,
)
from sparsefold.imaging.reconstruction.guides import convert_to_float_array
from sparsefold.imaging.reconstruction.model import ReconstructionModel
from sparsefold.imaging.reconstruction.reconstruct import reconstruct
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.convolution import Convolution
from sparsefold.operators.transforms import Mask


def restore(
    degraded: Any,
    guide: Any = None,
    *,
    kernel: Any = None,
    noise: float | None = None,
    nonnegative: bool = False,
    method: str | None = None,
    model: ReconstructionModel | None = None,
    device: str | None = None,
) -> Any:
    """Remove noise from an image, fill its missing pixels and, given the `kernel`, undo its blur.

    Parameters
    ----------
    degraded : array or tensor, (height, width) or (height, width, bands)
        In any units. Pixels that are NaN, infinite or masked are missing.
    guide : array, (height, width) or (height, width, bands), optional
        An aligned image of the same scene, in any units.
    kernel : array, (rows, columns), optional
        The blur, centred as in `scipy.signal.convolve(x, kernel, "same")`. It is scaled to a sum
        of 1. Nothing is assumed of the scene beyond the image's borders.
    noise : float, optional
        Standard deviation of the noise, in the image's units. No more than this is removed, so 0
        keeps every known pixel of an image without blur.
    nonnegative, method, model, device
        As for `reconstruct`.

    Returns
    -------
    array or tensor
        The image, with the shape and units of `degraded`: float32 for float32, otherwise float64.

    Raises
    ------
    InputError
        If a band has no known pixel, `guide` has another size, or `kernel` sums to 0.
    """
    options = {"noise": noise, "nonnegative": nonnegative, "method": method, "model": model}
    result = compute_restoration(degraded, guide, kernel, device=device, **options)
    return convert_to_input_type(result.x, degraded)


def compute_restoration(degraded: Any, guide: Any, kernel: Any, **options: Any) -> ImageResult:
    """As `restore`, with the estimated error. `options` are those of `reconstruct`."""
    image = convert_to_float_array(degraded, "degraded")
    require(
        image.ndim in (2, 3) and image.size,
        f"degraded has shape {image.shape}; it must be (height, width) or (height, width, bands)",
    )
    require_bands_last(image.shape, "degraded", values=image)
    bands, kernel = np.atleast_3d(image), None if kernel is None else _normalize_kernel(kernel)
    # An extreme pixel would set the scale. A sentinel is filled, and any other one is kept.
    values = np.abs(bands) if np.iscomplexobj(bands) else bands
    is_outlier, is_sentinel = (
        np.zeros(bands.shape, bool) if flags is None else flags
        for flags in (find_outliers(values, True), find_outliers(values, False))
    )
    is_valid = np.isfinite(bands) & ~is_outlier
    # The blur reaches in from beyond the borders, so x has a margin that is not observed.
    padding = [(0, 0)] * 2 if kernel is None else [(k // 2, (k - 1) // 2) for k in kernel.shape]
    window = [
        slice(before, before + n) for (before, _), n in zip(padding, bands.shape, strict=False)
    ]
    if guide is not None:
        guide = np.atleast_3d(convert_to_float_array(guide, "guide"))
        require_bands_last(guide.shape, "guide", values=guide)
        require_same_size(guide, "guide", image.shape, "degraded")
        guide = np.pad(guide, [*padding, (0, 0)], "symmetric")
    result = np.empty(bands.shape, get_result_dtype(image))
    error_map, estimates = np.empty_like(result.real), list[ImageResult]()
    for indices in _group_bands(is_valid):
        is_known = is_valid[..., indices[0]]
        require(
            is_known.any(), f"band {indices[0]} of degraded has no finite pixel; drop that band"
        )
        operator: LinearOperator = Mask(np.pad(is_known, padding))
        if kernel is not None:
            operator = operator @ Convolution(kernel, operator.signal_shape)
        y = bands[is_known][:, indices]
        estimates.append(reconstruct(operator, y, guide, progress=False, **options))
        x = estimates[-1].x
        result[..., indices], error_map[..., indices] = x[*window], estimates[-1].error_map[*window]
        # Bands with more missing pixels are guided by those with the fewest.
        guide = x if guide is None else guide
    np.copyto(result, bands, where=is_outlier & ~is_sentinel)
    worst = max(estimates, key=lambda estimate: estimate.error)
    return replace(worst, x=result.reshape(image.shape), error_map=error_map.reshape(image.shape))


def _group_bands(is_known: Array) -> list[list[int]]:
    """Return the indices of the bands that share a mask, with the fullest mask first."""
    groups: dict[bytes, list[int]] = {}
    for index in np.argsort(-is_known.sum((0, 1)), stable=True).tolist():
        groups.setdefault(np.packbits(is_known[..., index]).tobytes(), []).append(index)
    return list(groups.values())


def _normalize_kernel(value: Any) -> Array:
    kernel = convert_to_array(value, "kernel").astype(float)
    require(kernel.ndim == 2, f"kernel has shape {kernel.shape}; it must be (rows, columns)")
    require_finite(kernel, "kernel")
    total = kernel.sum()
    require(
        abs(total) > 1e-6 * np.abs(kernel).sum(),
        f"kernel sums to {total:.3g}; pass a point spread function, whose sum is not 0",
    )
    return kernel / total

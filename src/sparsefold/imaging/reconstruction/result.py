"""What `reconstruct` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ImageResult:
    """A reconstructed image, or a stack of them, with its estimated error.

    Attributes
    ----------
    x : array, (..., height, width) or (..., height, width, bands)
        The image, in the units and precision of the measurements.
    error_map : array, of the shape of `x`
        The estimated standard deviation of each pixel's error, in the units of `x`.
    error : float or array, (...)
        The estimate of ‖x − truth‖ / ‖truth‖ for each image.
    ok : bool or array, (...)
        Whether `error` is below 0.2.
    status : Status or array, (...)
        `Status.OK`, or the most likely cause of a large error.
    """

    x: Any
    error_map: Any
    error: Any
    ok: Any
    status: Any

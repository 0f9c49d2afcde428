"""Photometric stereo: a surface from photographs under several lights."""

from typing import TYPE_CHECKING

from sparsefold.lazy import lazy_names

if TYPE_CHECKING:
    from sparsefold.photometric.ball import mirror_ball
    from sparsefold.photometric.capture import open_capture
    from sparsefold.photometric.stereo import LightsWarning, normals
    from sparsefold.photometric.surface import Surface, angular_error

__all__ = ["LightsWarning", "Surface", "angular_error", "mirror_ball", "normals", "open_capture"]
__getattr__ = lazy_names(
    __name__,
    {
        "LightsWarning": "stereo",
        "Surface": "surface",
        "angular_error": "surface",
        "mirror_ball": "ball",
        "normals": "stereo",
        "open_capture": "capture",
    },
)

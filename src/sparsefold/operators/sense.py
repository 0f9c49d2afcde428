"""Multi-coil MRI."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array, convert_to_array, require, require_finite
from sparsefold.operators.base import Layouts, LinearOperator, flatten_rows
from sparsefold.operators.transforms import Fourier, convert_to_sampling_mask


class Sense(LinearOperator):
    """Multi-coil MRI (SENSE): coil c measures `Fourier(mask, centered)` of `maps[c]·x`.

    The measurements are (coils, samples), or zero-filled k-space (coils, height, width).

    Parameters
    ----------
    maps : array, (coils, height, width)
        Coil sensitivities, as from `sparsefold.imaging.estimate_coil_maps`.
    mask : array or Nufft
        True where a frequency is measured: (height, width), or (width,) for whole columns. Pass a
        `Nufft` for a non-Cartesian trajectory.
    centered : bool, default False
        Whether frequency 0 is at the centre of `mask`, as for `Fourier`.

    Raises
    ------
    InputError
        If the shapes of `maps` and `mask` disagree, or `maps` is zero or not finite.
    """

    def __init__(self, maps: Any, mask: Any, centered: bool = False) -> None:
        maps = convert_to_array(maps, "maps")
        require(maps.ndim >= 3, f"maps has shape {maps.shape}; it must be (coils, height, width)")
        require_finite(flatten_rows(maps), "maps")
        require(maps.any(), "maps is all zeros; estimate it with sf.imaging.estimate_coil_maps")
        if isinstance(mask, LinearOperator):
            self.encoding = mask
        else:
            mask = convert_to_sampling_mask(mask)
            lengths = zip(mask.shape[::-1], maps.shape[::-1], strict=False)
            if mask.ndim < maps.ndim and all(length in (1, full) for length, full in lengths):
                mask = np.broadcast_to(mask, maps.shape[1:])
            self.encoding = Fourier(mask, centered)
        shape = self.encoding.signal_shape
        require(
            maps.shape[1:] == shape,
            f"maps has shape {maps.shape} but mask has {shape}; put the coils on the first axis",
        )
        super().__init__(len(maps) * self.encoding.shape[0], shape, complex)
        self.measurement_shape = (len(maps), *self.encoding.measurement_shape)
        self.maps = flatten_rows(maps).astype(np.result_type(maps, np.complex64))
        self.conjugate_maps = self.maps.conj()
        self.arguments = {"maps": maps, "mask": mask, "centered": bool(centered)}

    def forward(self, x: Any) -> Any:
        coil_images = x[:, None] * self._get_constant("maps", x)
        return self.encoding.forward(coil_images.reshape(-1, self.shape[1])).reshape(len(x), -1)

    def adjoint(self, y: Any) -> Any:
        coil_images = self.encoding.adjoint(y.reshape(-1, self.encoding.shape[0]))
        coil_images = coil_images.reshape(len(y), *self.maps.shape)
        return (coil_images * self._get_constant("conjugate_maps", y)).sum(1)

    def _list_layouts(self) -> Layouts:
        def flatten(y: Array) -> Array:
            return flatten_rows(self.encoding.flatten_measurements(y))

        shapes = [(len(self.maps), *shape) for shape in self.encoding._list_layouts()]
        return dict.fromkeys(shapes, flatten) | {self.shape[:1]: flatten_rows}

    def check_measurements(self, rows: Array, name: str = "y") -> None:
        self.encoding.check_measurements(rows.reshape(-1, self.encoding.shape[0]), name)

    def compute_column_norms(self) -> Array | None:
        norms = self.encoding.compute_column_norms()
        return None if norms is None else norms * np.linalg.norm(self.maps, axis=0)

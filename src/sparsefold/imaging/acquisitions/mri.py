"""Cartesian and non-Cartesian MRI, with one or several coils."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from scipy import fft

from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import Array, get_result_dtype, require, require_finite
from sparsefold.imaging import coil_maps
from sparsefold.imaging.acquisitions import kspace_layout as layout
from sparsefold.imaging.acquisitions.base import (
    Acquisition,
    select_preview_indices,
    solve_least_squares,
)
from sparsefold.imaging.orientation import Orientation
from sparsefold.imaging.reconstruction.imaging_operator import MAX_VALUES
from sparsefold.imaging.reconstruction.reconstruct import reconstruct
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.base import LinearOperator
from sparsefold.operators.nufft import Nufft
from sparsefold.operators.sense import Sense
from sparsefold.operators.transforms import Fourier, convert_to_sampling_mask

MIN_SHIFT_GAIN = 1.02  # in explained energy, for which a mask or maps are shifted by half
GRIDDING_SIDE = 40  # pixels of the coil images from which a trajectory's calibration is computed
GRIDDING_ITERATIONS = 30  # of conjugate gradients, for those coil images


class MriAcquisition(Acquisition):
    """`kspace` is (frames, slices, coils, …), and `maps` None or (1 or slices, coils, h, w)."""

    def __init__(self, kspace: Array, maps: Array | None, image_shape: tuple[int, ...]) -> None:
        super().__init__((*kspace.shape[:2], *image_shape, 1), get_result_dtype(kspace))
        self.kspace, self.maps, self.figures = kspace, maps, {"coils": kspace.shape[2]}
        # The frames of a slice share their maps, which keeps their relative phase.
        self._get_maps = lru_cache(get_thread_count())(self._compute_maps)
        if kspace.shape[2] > 1 and maps is None:
            self.notes.append(f"The maps of {kspace.shape[2]} coils were estimated.")

    @abstractmethod
    def _compute_calibration(self, slice_index: int) -> tuple[Array, tuple[int, ...]]:
        """Return the calibration region of a slice, and the shape of its maps."""

    def _require_maps_shape(self, image_shape: tuple[int, ...]) -> None:
        expected = (*self.kspace.shape[1:3], *image_shape)
        if self.maps is not None:
            require(
                self.maps.shape in (expected, (1, *expected[1:])),
                f"--maps has (slices, coils, height, width) = {self.maps.shape}, but k-space needs"
                f" {expected}; pass its maps, or drop --maps to estimate them",
            )

    def _select_user_maps(self, maps: Array, slice_index: int) -> Array:
        return maps[slice_index % len(maps)]

    def _compute_maps(self, slice_index: int, is_real: bool) -> Array:
        if self.maps is not None:
            return self._select_user_maps(self.maps, slice_index)
        calibration, shape = self._compute_calibration(slice_index)
        maps = coil_maps.compute_espirit_maps(calibration, shape)
        if is_real:  # the maps absorb the image's smooth phase
            images = coil_maps.compute_low_resolution_images(calibration, shape)
            maps *= np.exp(1j * np.angle((maps.conj() * images).sum(0)))
        return maps

    def _solve_samples(
        self,
        encoding: LinearOperator,
        y: Array,
        slice_index: int,
        guide: Array | None,
        options: dict[str, Any],
    ) -> ImageResult:
        """`y` is (coils, samples). A slice without any signal gives zeros."""
        if (len(y) > 1 or self.maps is not None) and y.any():
            maps = self._get_maps(slice_index, bool(options["real"] or options["nonnegative"]))
            if maps.any():
                return reconstruct(Sense(maps, encoding), y.ravel(), guide, **options)
            y = np.zeros_like(y)
        return reconstruct(encoding, y[0], guide, **options)


class CartesianAcquisition(MriAcquisition):
    """Zero-filled k-space (frames, slices, coils, z, y, x), which is 2-D if z has length 1.

    `maps` is (slices, coils, z, y, x), and `mask` has some of the axes z, y, x. The result is
    cropped to `image_shape`. `is_wrapped` overrides the detection of an image whose centre is at
    index 0. 3-D k-space is split along `readout_axis`, or else along another fully sampled axis.
    """

    def __init__(
        self,
        kspace: Array,
        maps: Array | None = None,
        mask: Array | None = None,
        image_shape: tuple[int, ...] | None = None,
        is_wrapped: bool | None = None,
        readout_axis: int = 2,
    ) -> None:
        profiles = layout.compute_energy_profiles(kspace)[3:]
        require(profiles[0].any(), "k-space is all zeros; pass the measured samples")
        is_centered = [coil_maps.compute_mean_cosine(profile) < 0 for profile in profiles]
        self.is_3d, self.readout_axis = kspace.shape[3] > 1, 0
        if mask is not None or self.is_3d:
            energy = sum(
                coil_maps.compute_sample_energy(coil_maps.replace_nonfinite(coil)[None])
                for frame in kspace[:, kspace.shape[1] // 2]
                for coil in frame
            )
            mask = None if mask is None else _align_mask(mask, np.asarray(energy))
        if self.is_3d:
            require(
                kspace.shape[1] == 1,
                f"3-D k-space has {kspace.shape[1]} slices, but cannot have a slice axis; name that"
                " axis frame in --axes",
            )
            measured = coil_maps.find_measured_samples(np.asarray(energy))
            measured = measured if mask is None else measured & mask
            axis = self.readout_axis = layout.find_readout_axis(measured, readout_axis)
            kspace = np.moveaxis(kspace[:, 0], 2 + axis, 1)
            kspace = layout.split_readout(kspace, is_centered[axis])
            maps = None if maps is None else np.moveaxis(maps[0], 1 + axis, 0)
            mask = measured.any(axis)
        else:
            kspace, maps = kspace[:, :, :, 0], None if maps is None else maps[:, :, 0]
            mask = None if mask is None else mask[0]
        del is_centered[self.readout_axis]
        grid_shape = kspace.shape[3:]
        image_shape = tuple(map(min, image_shape or grid_shape, grid_shape, strict=True))
        super().__init__(kspace, maps, image_shape)
        self._require_maps_shape(grid_shape)
        self.mask, self.unshifted_axes = mask, [a - 2 for a in (0, 1) if not is_centered[a]]
        self.window = [
            slice((length - size) // 2, (length - size) // 2 + size)
            for length, size in zip(grid_shape, image_shape, strict=True)
        ]
        self._detect_shifts(is_wrapped)
        if self.is_3d:
            axes = (self.readout_axis, *(axis for axis in range(3) if axis != self.readout_axis))
            self.array_orientation = Orientation(axes)
            self.volume_orientation = Orientation(tuple((axis + 1) % 3 for axis in axes))
            lengths = np.take(self.shape[1:4], np.argsort(axes)).tolist()
            self.array_shape = (*self.array_shape[:-3], *lengths)
            self.notes.append(f"3-D k-space was split into {self.shape[1]} slices.")
        # Oversampling of a fully sampled readout is removed first, which halves the work.
        masks = [self._read_kspace((0, i))[1] for i in select_preview_indices(self.shape[1])]
        self.crops_rows = image_shape[0] < grid_shape[0] and all(
            mask.sum() >= 0.999 * len(mask) * mask.any(0).sum() for mask in masks
        )
        sampled_fraction = float(max(mask.mean() for mask in masks))
        self.figures |= {
            "sampled": sampled_fraction,
            "centered": not self.unshifted_axes,
            "image_shift": bool(self.wrapped_axes),
        }
        self.notes.insert(0, f"{sampled_fraction:.0%} of k-space is sampled.")
        if self.unshifted_axes:
            self.notes.append("Frequency 0 is at index 0.")
        elif self.wrapped_axes:
            self.notes.append("The image was shifted by half, to put the object at its center.")

    def compute_preview(self, slice_index: int) -> Array:
        images = self._compute_coil_images((0, slice_index))
        return np.sqrt(coil_maps.compute_sample_energy(images))[*self.window]

    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        kspace, mask = self._read_cropped_kspace(index)
        window = [slice(0, len(mask)) if self.crops_rows else self.window[0], self.window[1]]
        if guide is not None:
            padding = [(w.start, n - w.stop) for w, n in zip(window, mask.shape, strict=True)]
            guide = np.pad(guide, [*padding, (0, 0)], "edge")
        mask = mask if mask.any() else ~mask
        encoding = Fourier(mask, centered=True)
        result = self._solve_samples(encoding, kspace[:, mask], index[1], guide, options)
        return replace(result, x=result.x[*window], error_map=result.error_map[*window])

    def _detect_shifts(self, is_wrapped: bool | None) -> None:
        """Set `wrapped_axes`, `slice_offset` and `maps_axes`, along which the maps are shifted."""
        self.wrapped_axes: list[int] = []
        self.slice_offset, self.maps_axes = 0, list[int]()
        indices = select_preview_indices(self.shape[1])
        if is_wrapped is None:
            images = (self._compute_coil_images((0, index)) for index in indices)
            energy = np.sum([*map(coil_maps.compute_sample_energy, images)], 0)
            flags = layout.detect_wrapped_axes(energy, default=bool(self.unshifted_axes))
        else:
            flags = [is_wrapped] * 2
        self.wrapped_axes = [axis - 2 for axis in (0, 1) if flags[axis]]
        self.slice_offset = self.shape[1] // 2 if self.is_3d and all(flags) else 0
        if self.maps is not None and self.maps.shape[1] > 1:
            center = self.shape[1] // 2
            coil_images, scores = self._compute_coil_images((0, center)), []
            candidates = [[], [-2, -1], self.wrapped_axes]
            for axes in candidates:
                self.maps_axes = axes
                maps = self._shift_maps(self.maps, center)
                weights = maps.conj() / np.linalg.norm(maps, axis=0).clip(1e-30)
                scores.append(np.linalg.norm((weights * coil_images).sum(0)) ** 2)
            scores[0] *= MIN_SHIFT_GAIN
            self.maps_axes = candidates[int(np.argmax(scores))]

    def _shift_maps(self, maps: Array, slice_index: int) -> Array:
        offset = self.slice_offset if self.maps_axes else 0
        return np.roll(
            maps[(slice_index + offset) % len(maps)],
            [-(maps.shape[axis] // 2) * (axis in self.maps_axes) for axis in (-2, -1)],
            (-2, -1),
        )

    def _select_user_maps(self, maps: Array, slice_index: int) -> Array:
        maps = self._shift_maps(maps, slice_index)
        return maps[:, self.window[0]] if self.crops_rows else maps

    def _read_kspace(self, index: tuple[int, ...]) -> tuple[Array, Array]:
        """Return k-space (coils, h, w) and its mask, for the centred Fourier transform."""
        stored = self.kspace[index[0], (index[1] + self.slice_offset) % self.shape[1]]
        kspace = coil_maps.replace_nonfinite(stored).astype(self.dtype)
        kspace *= True if self.mask is None else self.mask
        for axis in self.unshifted_axes:
            kspace = fft.fftshift(kspace, axis)
        for axis in self.wrapped_axes:
            length = kspace.shape[axis]
            phases = np.exp(2j * np.pi * (np.arange(length) - length // 2) * (length // 2) / length)
            kspace *= phases[:, None] if axis == -2 else phases
        mask = coil_maps.find_measured_samples(coil_maps.compute_sample_energy(kspace))
        return kspace * mask, mask

    def _read_cropped_kspace(self, index: tuple[int, ...]) -> tuple[Array, Array]:
        kspace, mask = self._read_kspace(index)
        if not self.crops_rows:
            return kspace, mask
        rows = layout.transform_to_image(kspace, (1,))[:, self.window[0]]
        return layout.transform_to_kspace(rows, (1,)), np.broadcast_to(mask.any(0), rows.shape[1:])

    def _compute_coil_images(self, index: tuple[int, ...]) -> Array:
        return layout.transform_to_image(self._read_kspace(index)[0])

    def _compute_calibration(self, slice_index: int) -> tuple[Array, tuple[int, ...]]:
        """Average the frames, whose masks may fill the calibration region only together."""
        total: Any = 0
        count: Any = 0
        for frame in range(self.shape[0]):
            kspace, mask = self._read_cropped_kspace((frame, slice_index))
            total, count = total + kspace, count + mask
        return coil_maps.extract_calibration(total / count.clip(1)), count.shape


class NonCartesianAcquisition(MriAcquisition):
    """`kspace` is (frames, slices, coils, samples), at the frequencies `points` (samples, 2)."""

    def __init__(
        self, kspace: Array, points: Array, maps: Array | None, shape: tuple[int, ...] | None
    ) -> None:
        require_finite(points, "--trajectory")
        shape, extent = shape or (None if maps is None else maps.shape[2:]), np.abs(points).max()
        if extent <= 1.01 * np.pi:
            require(
                shape,
                f"--trajectory reaches only {extent:.3g}, so it does not give the image's size; add"
                " --shape",
            )
            period = next(period for period in (1, 2, 2 * np.pi) if extent <= 0.505 * period)
            points = points * shape / period
        shape = shape or (2 * math.ceil(extent - 1e-3),) * 2
        require(
            math.prod(shape) <= MAX_VALUES,
            f"--trajectory implies an image of {shape}; scale it to cycles per field of view",
        )
        super().__init__(kspace, maps, shape)
        self._require_maps_shape(shape)
        self.encoding, self.points = Nufft(shape, points), points

    def has_consistent_coils(self) -> bool:
        """Return False if the images along the coil axis look like different slices."""
        calibration = self._compute_calibration(self.shape[1] // 2)[0]
        return layout.compute_coil_mismatch(calibration) < layout.MIN_SLICE_MISMATCH

    def compute_preview(self, slice_index: int) -> Array:
        images = solve_least_squares(self.encoding, self.kspace[0, slice_index])
        return np.linalg.norm(images, axis=0)

    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        return self._solve_samples(self.encoding, self.kspace[index], index[1], guide, options)

    def _compute_calibration(self, slice_index: int) -> tuple[Array, tuple[int, ...]]:
        """Grid the samples of low frequency, which a trajectory covers densely."""
        grid_shape = tuple(min(length, GRIDDING_SIDE) for length in self.shape[2:4])
        is_low = (np.abs(self.points) <= np.divide(grid_shape, 2)).all(1)
        samples = self.kspace[:, slice_index][..., is_low].mean(0)
        encoding = Nufft(grid_shape, self.points[is_low])
        kspace = layout.transform_to_kspace(
            solve_least_squares(encoding, samples, GRIDDING_ITERATIONS)
        )
        # A grid point counts as measured if a sample lies within one cell of it.
        cells = np.floor(self.points[is_low]).astype(int) + np.floor_divide(grid_shape, 2)
        is_covered = np.zeros(grid_shape, bool)
        for offset in np.ndindex(2, 2):
            is_covered[*((cells + offset) % grid_shape).T] = True
        return coil_maps.extract_calibration(kspace * is_covered), self.shape[2:4]


def _align_mask(values: Array, energy: Array) -> Array:
    """Broadcast a mask to k-space (z, y, x), along the axes and with the shift that fit best."""
    mask = convert_to_sampling_mask(np.abs(values))
    lengths, measured = mask.squeeze().shape, coil_maps.find_measured_samples(energy)
    shapes = [
        tuple(length if axis in axes else 1 for axis, length in enumerate(energy.shape))
        for axes in combinations(range(3), len(lengths))
        if tuple(energy.shape[axis] for axis in axes) == lengths
    ]
    require(
        shapes,
        f"--mask has shape {lengths}, but k-space has {energy.squeeze().shape}; it must have that"
        " shape, or one value for each line",
    )
    shapes.reverse()  # as in broadcasting, the last axes are preferred
    shapes.sort(key=lambda shape: shape[-mask.ndim :] != mask.shape)
    candidates = []
    for shape in shapes:
        full = np.broadcast_to(mask.reshape(shape), energy.shape)
        shifted = [full, fft.fftshift(full), fft.ifftshift(full)]
        scores = np.array([energy[flags].sum() for flags in shifted]) * [MIN_SHIFT_GAIN, 1, 1]
        candidates.append(shifted[scores.argmax()])
    return max(candidates, key=lambda candidate: np.count_nonzero(candidate & measured))

"""Read the inputs of `sparsefold reconstruct --operator mri`, and arrange their axes."""

from typing import NamedTuple

import numpy as np

from sparsefold.cli.acquisitions import Shape, read_values
from sparsefold.cli.inputs import Inputs
from sparsefold.common.validation import Array, InputError, require
from sparsefold.files import bart, fastmri, medical
from sparsefold.files.atomic import split_path_selector
from sparsefold.files.volume import Geometry, create_scratch_array
from sparsefold.imaging.acquisitions.base import Acquisition, arrange_axes
from sparsefold.imaging.acquisitions.kspace_layout import (
    KSPACE_AXES,
    compute_energy_profiles,
    detect_kspace_axes,
    is_third_frequency_axis,
)
from sparsefold.imaging.acquisitions.mri import CartesianAcquisition, NonCartesianAcquisition
from sparsefold.imaging.coil_maps import convert_to_complex_kspace

SAMPLE_AXES = ("frame", "slice", "coil", "sample")


class MriInput(NamedTuple):
    acquisition: Acquisition
    geometry: Geometry | None = None
    bart_shape: Shape | None = None  # of the result, if the input is a BART file


def read_mri(
    inputs: Inputs,
    axes: list[str] | None,
    maps_path: str | None,
    mask_path: str | None,
    trajectory_path: str | None,
    shape: Shape | None,
    image_shift: bool | None,
) -> MriInput:
    if trajectory_path:
        require(
            not mask_path and image_shift is None,
            "--trajectory lists the samples; drop --mask and --image-shift",
        )
        return _read_non_cartesian(inputs, axes, maps_path, trajectory_path, shape)
    path = inputs.paths[0]
    file, selector = split_path_selector(path)
    mask = read_values(inputs, mask_path) if mask_path else None
    if _is_bart(path) and not axes:
        array = medical.read_bart_array(path)
        require(
            np.count_nonzero(np.greater(array.shape[:3], 1)) >= 2,
            f"{path} has the spatial dimensions {array.shape[:3]}; add its --trajectory",
        )
        kspace = bart.arrange_kspace(array, path)
        first = kspace[0, 0]
        if len(first[0]) > 1 and not is_third_frequency_axis(
            first, compute_energy_profiles(first), 3
        ):
            kspace = bart.move_slices_from_third_dimension(kspace)
        maps = _read_maps(inputs, maps_path, kspace, [])
        acquisition = CartesianAcquisition(kspace, maps, mask, shape, image_shift, readout_axis=0)
        bart_shape = (*array.shape[:3], 1, *array.shape[4:])
        return MriInput(acquisition, None, None if shape else bart_shape)

    is_hdf5 = file.suffix.lower() in fastmri.SUFFIXES and selector in ("", "kspace")
    scan = fastmri.read_fastmri(file) if is_hdf5 else None
    values = scan.kspace if scan else read_values(inputs, path)
    mask = scan.mask if scan and mask is None else mask
    if scan and scan.has_header:
        axes = axes or ["slice", *["coil"] * (values.ndim - 3), "y", "x"]
        shape = shape or scan.image_shape
    values = convert_to_complex_kspace(values if axes else values.squeeze())
    if mask is not None and values.shape[-1] == np.count_nonzero(mask) and mask.squeeze().ndim > 1:
        values = _fill_grid(values, mask.squeeze() != 0)
    require(values.ndim > 1, f"{path} is a vector of samples; add its --mask or --trajectory")
    if not axes:
        maps_shape = _read_complex(inputs, maps_path).shape if maps_path else ()
        axes = detect_kspace_axes(values, maps_shape)
    require({"y", "x"} <= set(axes), f"--axes is {','.join(axes)}; it must include y and x")
    kspace = arrange_axes(values, axes, KSPACE_AXES)
    maps = _read_maps(inputs, maps_path, kspace, axes)
    acquisition = CartesianAcquisition(kspace, maps, mask, shape, image_shift)
    return MriInput(acquisition, scan.geometry if scan else None)


def _is_bart(path: str) -> bool:
    return medical.detect_format(path) == "bart"


def _read_complex(inputs: Inputs, path: str) -> Array:
    """Read coil maps, which may also be real, without their axes of length 1."""
    values = read_values(inputs, path).squeeze()
    return convert_to_complex_kspace(values) if values.shape[-1:] == (2,) else values


def _read_bart_kspace(path: str) -> Array:
    return bart.arrange_kspace(medical.read_bart_array(path), path)


def _fill_grid(samples: Array, mask: Array) -> Array:
    """Return zero-filled k-space for `samples` (…, m), unless they already are a grid."""
    if samples.shape[-mask.ndim :] == mask.shape:
        return samples
    grid = create_scratch_array((*samples.shape[:-1], *mask.shape), samples.dtype)
    grid[..., mask] = samples
    return grid


def _read_maps(inputs: Inputs, path: str | None, kspace: Array, axes: list[str]) -> Array | None:
    """Return (1 or slices, coils, z, y, x). The file has that order of axes, or k-space's."""
    if not path:
        return None
    if _is_bart(path):  # of several sets of maps, the first has the largest eigenvalue
        maps = _read_bart_kspace(path)
        candidates = [maps[0], bart.move_slices_from_third_dimension(maps)[0]]
    else:
        maps = _read_complex(inputs, path)
        lengths = dict(zip(KSPACE_AXES, kspace.shape, strict=True))
        orders = [
            [name for name in order if lengths[name] > 1 and name not in omitted]
            for order in (axes, KSPACE_AXES)
            for omitted in (["frame"], ["frame", "slice"])
        ]
        candidates = [
            arrange_axes(maps, names, KSPACE_AXES[1:])
            for names in orders
            if len(names) == maps.ndim
        ]
    for candidate in candidates:
        if candidate.shape[1:] == kspace.shape[2:] and len(candidate) in (1, kspace.shape[1]):
            return candidate
    raise InputError(
        f"{path} has shape {maps.squeeze().shape}, but k-space has (slices, coils, z, y, x) ="
        f" {kspace.shape[1:]}; pass its maps, or drop --maps to estimate them"
    )


def _read_trajectory(inputs: Inputs, path: str) -> Array:
    """Return coordinates (…, 2), without axes of length 1."""
    values = read_values(inputs, path).squeeze()
    if _is_bart(path):
        values = np.moveaxis(values.real, 0, -1)
    elif np.iscomplexobj(values):
        values = np.stack([values.real, values.imag], -1)
    elif values.shape[-1:] not in ((2,), (3,)) and values.ndim:
        values = np.moveaxis(values, 0, -1)
    require(
        values.ndim > 1 and values.shape[-1] in (2, 3) and not values[..., 2:].any(),
        f"{path} has shape {values.shape} with its coordinates last; a trajectory must have 2"
        " coordinates for each sample, or 3 of which the last is 0",
    )
    return values[..., :2].astype(float)


def _read_non_cartesian(
    inputs: Inputs,
    axes: list[str] | None,
    maps_path: str | None,
    trajectory_path: str,
    shape: Shape | None,
) -> MriInput:
    path, points = inputs.paths[0], _read_trajectory(inputs, trajectory_path)
    sample_shape, bart_shape = points.shape[:-1], None
    if _is_bart(path) and not axes:
        array = medical.read_bart_array(path)
        values, bart_shape = bart.arrange_kspace(array, path)[:, :, :, 0], array.shape[4:]
        values, axes = values[..., 0] if values.shape[-1] == 1 else values, list(SAMPLE_AXES)
    else:
        values = convert_to_complex_kspace(read_values(inputs, path).squeeze())
    stored_shape = values.shape
    if values.shape[-len(sample_shape) :] != sample_shape:
        if values.shape[: len(sample_shape)] == sample_shape:  # MATLAB's order
            values, points = values.T, np.moveaxis(points.T, 0, -1)
            axes = axes and axes[::-1]
        else:
            points = points.reshape(-1, 2)
    leading_shape = values.shape[: values.ndim - points.ndim + 1]
    require(
        values.shape[len(leading_shape) :] == points.shape[:-1] and len(leading_shape) <= 3,
        f"{path} has shape {stored_shape}, but {trajectory_path} has {sample_shape} samples; the"
        " first or last axes must match them, with one trajectory for all images",
    )
    values = values.reshape(*leading_shape, -1)
    kspace = arrange_axes(values, axes or SAMPLE_AXES[-values.ndim :], SAMPLE_AXES)
    maps = None
    if maps_path and _is_bart(maps_path):
        maps = _read_bart_kspace(maps_path)[0, :, :, 0]
    elif maps_path:
        maps = _read_complex(inputs, maps_path)
        has_coils_last = maps.ndim == 3 and maps.shape[2] == kspace.shape[2] != len(maps)
        maps = np.moveaxis(maps, 2, 0) if has_coils_last else maps
        maps = np.expand_dims(maps, tuple(range(4 - maps.ndim)))
    acquisition = NonCartesianAcquisition(kspace, points.reshape(-1, 2), maps, shape)
    require(
        axes or maps_path or values.ndim != 2 or acquisition.has_consistent_coils(),
        f"the {len(values)} signals of {path} do not look like coils; name the axes, as in --axes"
        " slice,sample or --axes coil,sample",
    )
    return MriInput(acquisition, None, bart_shape and (*acquisition.shape[2:4], 1, 1, *bart_shape))

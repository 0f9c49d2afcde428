"""Read the inputs of `sparsefold reconstruct` for CT, single-pixel cameras and matrices."""

import math
import re

import numpy as np

from sparsefold.cli import problem
from sparsefold.cli.inputs import Inputs, is_array_file
from sparsefold.common.validation import Array, InputError, require
from sparsefold.files.tiff import read_tiff_pages
from sparsefold.imaging.acquisitions.base import Acquisition, arrange_axes
from sparsefold.imaging.acquisitions.ct import SINOGRAM_AXES, CtAcquisition, detect_sinogram_axes
from sparsefold.imaging.acquisitions.linear import HadamardAcquisition, LinearAcquisition
from sparsefold.operators.base import convert_to_operator
from sparsefold.operators.radon import MAX_RADIANS

MAX_VIEW_COUNT = 100_000
MAX_DIAGONAL_PADDING = 5  # bins that MATLAB's radon adds to an image's diagonal

type Shape = tuple[int, ...]


def parse_shape(text: str | None) -> Shape | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d{0,5})(?:[,x×]([1-9]\d{0,5}))?", text)
    if not match:
        raise InputError(f"--shape must be a height and a width, as in 256,256, got {text}")
    return int(match[1]), int(match[2] or match[1])


def read_values(inputs: Inputs, path: str) -> Array:
    """Read an array, an image, or the pages of a TIFF stack."""
    if is_array_file(path):
        shape = inputs.read_raw_table(path).values.shape
        require(shape and all(shape), f"{path} has shape {shape}; it must hold an array of values")
        is_vector = sorted(shape)[:-1] == [1]
        return (
            problem.read_vector(inputs, path).values
            if is_vector
            else inputs.read_raster(path).pixels
        )
    pages = read_tiff_pages(path)
    return inputs.read_raster(path).pixels if pages is None else pages


def read_ct(
    inputs: Inputs,
    axes: list[str] | None,
    angles: str | None,
    center: float | None,
    shape: Shape | None,
    guide_shape: Shape | None,
) -> Acquisition:
    values = read_values(inputs, inputs.paths[0])
    values = values if axes else values.squeeze()
    if np.iscomplexobj(values):
        require(
            not values.imag.any(), f"the sinogram {inputs.paths[0]} is complex; pass its real part"
        )
        values = values.real
    degrees, bounds = None, []
    if angles in inputs.paths:
        degrees = read_values(inputs, angles).ravel().real.astype(float)
        is_radians = len(degrees) >= 4 and np.abs(degrees).max() <= MAX_RADIANS
        degrees = np.degrees(degrees) if is_radians else degrees
    elif angles:
        bounds = _parse_angle_range(angles)
        if len(bounds) == 3:
            degrees = np.arange(bounds[0], bounds[1] - 1e-6 * bounds[2], bounds[2])
    names = axes or detect_sinogram_axes(values, None if degrees is None else len(degrees))
    sinograms = arrange_axes(values, names, SINOGRAM_AXES)
    if len(bounds) == 2:
        degrees = np.linspace(bounds[0], bounds[1], sinograms.shape[1], endpoint=False)
    if guide_shape and not shape:  # the detector may cover the guide's inscribed circle or diagonal
        bin_count = sinograms.shape[2]
        diagonals = math.hypot(*guide_shape), math.sqrt(2) * max(guide_shape)
        covers_diagonal = any(0 <= bin_count - each <= MAX_DIAGONAL_PADDING for each in diagonals)
        shape = guide_shape if covers_diagonal or bin_count == min(guide_shape) else None
    return CtAcquisition(sinograms, degrees, center, shape)


def read_hadamard(inputs: Inputs, row_files: list[str], shape: Shape | None) -> Acquisition:
    require(
        len(row_files) == 1,
        "--operator hadamard needs one --rows FILE, with the index of each measured row, got"
        f" {len(row_files)} existing files",
    )
    indices = read_values(inputs, row_files[0])
    if indices.ndim == 2:  # a mask of the measured coefficients
        indices, shape = indices != 0, shape or indices.shape
    if not shape:
        raise InputError("--operator hadamard needs the image's size; add --shape, as in 64,64")
    return HadamardAcquisition(indices, read_values(inputs, inputs.paths[0]), shape)


def read_linear(
    inputs: Inputs, matrix_path: str, shape: Shape | None, guide_shape: Shape | None
) -> Acquisition:
    operator = convert_to_operator(problem.read_matrix(inputs, matrix_path).values)
    pixel_count = operator.shape[1]
    shape = shape or guide_shape or (math.isqrt(pixel_count),) * 2
    require(
        math.prod(shape) == pixel_count,
        f"{matrix_path} has {pixel_count:,} columns, but an image of shape {shape} has"
        f" {math.prod(shape):,} pixels; pass the right --shape",
    )
    return LinearAcquisition(operator, read_values(inputs, inputs.paths[0]), shape)


def _parse_angle_range(text: str) -> list[float]:
    is_range = re.fullmatch(r"-?\d+\.?\d*(:-?\d+\.?\d*){1,2}", text)
    bounds = [float(part) for part in text.split(":")] if is_range else [0.0, 0.0]
    step = bounds[2] if bounds[2:] else bounds[1] - bounds[0]
    require(
        step and 0 < (bounds[1] - bounds[0]) / step <= MAX_VIEW_COUNT,
        f"--angles is {text}; it must be an existing file, or degrees as START:STOP or"
        " START:STOP:STEP, without STOP",
    )
    return bounds

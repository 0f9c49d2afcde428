"""Hyperspectral cubes are accepted with their bands last, and refused with their bands first."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, strategies as st
from problems import read_satellite_pair

from sparsefold import InputError
from sparsefold.common.band_layout import require_bands_last

# Indian Pines, Salinas, Pavia University and Samson, then crops of them.
SCENE_SHAPES = [(145, 145, 200), (512, 217, 204), (610, 340, 103), (95, 95, 156)]
CROP_SHAPES = [(40, 50, 204), (30, 20, 156), (10, 12, 200), (8, 8, 204), (5, 6, 103)]
AMBIGUOUS_SHAPES = [(300, 200, 200), (64, 80, 31), (12, 100, 103)]


def check_layout(cube):
    require_bands_last(cube.shape, "cube", values=cube)


def build_cube(height, width, band_count):
    """Interpolate spectra between the four bands of the sample scene."""
    bands = np.dstack(read_satellite_pair(300, 300)).astype("f")
    bands = np.pad(bands, [(0, 310), (0, 310), (0, 0)], "symmetric")[:height, :width]
    wavelengths = np.linspace(0, 3, band_count)
    return bands @ np.array([np.interp(wavelengths, range(4), row) for row in np.eye(4)], "f")


@pytest.mark.parametrize("shape", SCENE_SHAPES + CROP_SHAPES + AMBIGUOUS_SHAPES, ids=str)
def test_only_bands_first_cube_raises(shape):
    cube = build_cube(*shape)
    cube[0, 0] = np.nan
    check_layout(cube)
    with pytest.raises(InputError, match="put the bands last"):
        check_layout(np.moveaxis(cube, 2, 0))


@pytest.mark.parametrize("shape", [*SCENE_SHAPES, *CROP_SHAPES, (1476, 256, 145)], ids=str)
def test_bands_last_shape_is_accepted_without_values(shape):
    check_layout(da.empty(shape))


@pytest.mark.parametrize(
    "shape", [(1, 10, 200), (3, 480, 640), (13, 40, 50), (103, 610, 340), (200, 145, 145)], ids=str
)
def test_bands_first_shape_raises_without_values(shape):
    with pytest.raises(InputError, match="put the bands last"):
        check_layout(da.empty(shape))


@given(st.integers(1, 40), st.integers(5, 40))
def test_square_cube_of_noise_is_accepted(side, band_count):
    check_layout(np.random.default_rng(side).random((side, side, band_count)))

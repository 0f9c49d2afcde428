"""Outlier detection flags planted values, and nothing in natural or sparse images."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from sparsefold.common.outliers import find_outliers

EXTREME_VALUES = st.sampled_from([-3.4e38, -1e9, 1e9, 65535, 3.4e38])


@given(
    st.lists(
        st.tuples(st.integers(0, 29), st.integers(0, 39), EXTREME_VALUES), min_size=1, max_size=4
    )
)
def test_planted_values_are_flagged_exactly(pixels):
    image = np.random.default_rng(0).uniform(100, 4000, (30, 40, 2)).astype(np.float32)
    image[3:9, 5] = np.nan
    for row, column, value in pixels:
        image[row, column, 1] = value
    np.testing.assert_array_equal(find_outliers(image), np.abs(image) > 4000)


@pytest.mark.parametrize("noise_std", [0, 1e-7, 1e-2])
def test_object_on_flat_background_is_not_flagged(rng, noise_std):
    image = rng.normal(0, noise_std, (64, 64))
    image[20:26, 30:36] = 1000
    assert find_outliers(image) is None


def test_heavy_tail_is_not_flagged(rng):
    assert find_outliers(rng.lognormal(0, 1, (200, 200, 3))) is None

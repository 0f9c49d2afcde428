import numpy as np
from hypothesis import given, strategies

from sparsefold.common.tiling import generate_tiles

LENGTHS = strategies.integers(1, 90)


@given(LENGTHS, LENGTHS, strategies.integers(1, 8), strategies.integers(8, 60), LENGTHS)
def test_tiles_cover_each_pixel_once_with_aligned_halo(height, width, grid, side, halo):
    image = np.arange(height * width).reshape(height, width)
    coverage = np.zeros_like(image)
    for tile in generate_tiles(height, width, grid, side, halo):
        coverage[tile.inner] += 1
        np.testing.assert_array_equal(image[tile.outer][tile.inner_in_outer], image[tile.inner])
        for inner, outer, length in zip(tile.inner, tile.outer, image.shape, strict=True):
            assert inner.stop - inner.start <= side
            assert outer.start % grid == 0
            assert 0 <= outer.start <= max(inner.start - halo, 0)
            assert min(inner.stop + halo, length) <= outer.stop <= length
    assert (coverage == 1).all()

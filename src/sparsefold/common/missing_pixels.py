"""Replace missing and extreme pixels, so that they do not disturb their valid neighbours."""

import numpy as np

from sparsefold.common.outliers import find_outliers
from sparsefold.common.validation import Array


def fill_missing_pixels(image: Array, missing_mask: Array | None, block_size: int = 1) -> Array:
    """Copy the nearest valid pixel into each missing one; 0 if no pixel is valid.

    With a `block_size`, each flag of `missing_mask` covers a square block of `image`. A guide then
    gets its blocks from the same positions as its target, so that the two still agree.
    """
    if missing_mask is None or not missing_mask.any():
        return image
    if missing_mask.all():
        return np.zeros_like(image)
    from scipy.ndimage import distance_transform_edt

    nearest = distance_transform_edt(missing_mask, return_distances=False, return_indices=True)
    (row_count, column_count), (height, width) = missing_mask.shape, image.shape[:2]
    padding = [(0, row_count * block_size - height), (0, column_count * block_size - width), (0, 0)]
    filled = np.ascontiguousarray(np.pad(image, padding[: image.ndim], mode="symmetric"))
    blocks = filled.reshape(row_count, block_size, column_count, block_size, -1).swapaxes(1, 2)
    blocks[missing_mask] = blocks[*nearest[:, missing_mask]]
    return filled[:height, :width]


def replace_outliers(image: Array, isolated: bool = True) -> tuple[Array, Array | None]:
    """Return `image` with the outliers of `find_outliers` filled, and their (h, w) flags if any."""
    outlier_mask = find_outliers(image, isolated)
    if outlier_mask is None:
        return image, None
    outlier_mask = np.atleast_3d(outlier_mask).any(2)
    return fill_missing_pixels(image, outlier_mask), outlier_mask

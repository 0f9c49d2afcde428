"""Convert a guide of any layout, band count and units to the network's three channels."""

from typing import Any

import numpy as np

from sparsefold.common.missing_pixels import fill_missing_pixels, replace_outliers
from sparsefold.common.validation import Array, convert_to_array

GUIDE_CHANNELS = 3


def convert_to_float_array(value: Any, name: str) -> Array:
    """Return `value` as an array in which masked entries are NaN."""
    if np.ma.is_masked(value):
        return value.astype(np.result_type(value, np.float32)).filled(np.nan)
    return convert_to_array(value, name)


def prepare_guide(guide: Array) -> Array:
    """Return (3, h, w) in single precision for a guide (h, w, bands), with NaN filled."""
    guide = np.abs(guide) if np.iscomplexobj(guide) else guide.astype(float)
    guide = guide[..., np.isfinite(guide).any((0, 1))]
    if guide.size:
        guide = replace_outliers(fill_missing_pixels(guide, ~np.isfinite(guide).all(2)))[0]
        guide = guide[..., np.ptp(guide, axis=(0, 1)) > 0]  # drops opaque alpha too
    if not guide.size:
        return np.zeros((GUIDE_CHANNELS, *guide.shape[:2]), np.float32)
    bands = np.moveaxis(guide - guide.mean((0, 1)), 2, 0)
    bands /= np.abs(bands).max((1, 2), keepdims=True)
    bands /= bands.std((1, 2), keepdims=True)
    if len(bands) > GUIDE_CHANNELS:
        # Three mixtures of the principal components, correlated as red, green and blue are.
        rows = bands.reshape(len(bands), -1)
        components = np.linalg.eigh(rows @ rows.T)[1][:, : -GUIDE_CHANNELS - 1 : -1].T
        mixing = np.array([[1, 1.2, 0.7], [1, 0, -1.4], [1, -1.2, 0.7]])
        bands = np.tensordot(mixing @ components, bands, 1)
    return bands[np.arange(GUIDE_CHANNELS) * len(bands) // GUIDE_CHANNELS].astype(np.float32)

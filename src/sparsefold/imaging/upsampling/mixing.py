"""Adapt any number of bands to networks that take one target band and four guide bands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array
from sparsefold.imaging.upsampling.filters import compute_curvature, map_bands
from sparsefold.imaging.upsampling.kernels import GUIDE_BANDS, PRIMARY_BANDS
from sparsefold.imaging.upsampling.patch import Patch

MAX_SAMPLED_PIXELS = 20_000  # enough for the bands' means and covariance
WINSORIZED_FRACTION = 0.002  # of a band's values, at each end, that are clipped for its statistics
RIDGE = 1e-4  # relative to the mean energy of the guide's bands


class GuideProjection(NamedTuple):
    """The map from the guide's bands g to the networks' four: ((g − `mean`) / `std`) `matrix`."""

    mean: Array
    std: Array
    matrix: Array

    def __call__(self, guide: Array) -> Array:
        # NumPy broadcasts over whole rows many times faster than over a few bands.
        mean, std = (np.tile(vector, guide.shape[1]) for vector in (self.mean, self.std))
        scores = ((guide.reshape(len(guide), -1) - mean) / std).astype(np.float32, copy=False)
        np.putmask(scores, np.isnan(scores), 0)
        return (scores.reshape(-1, len(self.mean)) @ self.matrix).reshape(*guide.shape[:2], -1)


class BandRegression(NamedTuple):
    """A global fit of the small image's curvature by that of the downsampled guide."""

    contrast: Array  # (bands,): the RMS of the curvature
    gains: Array  # (guide bands, bands), for curvatures of unit contrast
    unexplained: Array  # (bands,): the residual's fraction of the variance
    correlation: Array  # (bands, bands)


def fit_guide_projection(guides: Sequence[Array]) -> GuideProjection:
    """Standardise the bands; more than four are projected on their principal components."""
    pixels = np.concatenate([guide.reshape(-1, guide.shape[2]) for guide in guides])
    pixels = pixels[:: len(pixels) // MAX_SAMPLED_PIXELS + 1]
    mean, std = np.array([[band.mean(), band.std()] for band in map(_winsorize_band, pixels.T)]).T
    is_constant, band_count = std <= 1e-7 * np.abs(mean), len(mean)
    projection = GuideProjection(
        mean.astype(pixels.dtype),
        np.where(is_constant, np.inf, std).astype(pixels.dtype),
        np.eye(band_count, max(band_count, GUIDE_BANDS), dtype=np.float32),
    )
    if band_count <= GUIDE_BANDS:
        return projection
    scores = projection(pixels[None])[0]
    components = np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :GUIDE_BANDS]
    return projection._replace(matrix=_normalize_columns(components))


def regress_bands(patches: Sequence[Patch], projection: GuideProjection) -> BandRegression:
    """Regress on all standardised bands of the guide, which `patches` hold unprojected."""
    standardize = projection._replace(matrix=np.eye(len(projection.mean), dtype=np.float32))

    def stack_pixels(images: list[Array]) -> Array:
        return np.concatenate([image.reshape(-1, image.shape[2]) for image in images], dtype=float)

    targets = stack_pixels([compute_curvature(patch.small) * patch.valid_mask for patch in patches])
    regressors = stack_pixels(
        [compute_curvature(_downsample_guide(standardize(p.guide), p)) for p in patches]
    )
    contrast = np.sqrt(np.square(targets).mean(0))
    targets /= contrast + 1e-20
    gram = regressors.T @ regressors
    ridge = (RIDGE * gram.trace() / len(gram) + 1e-20) * np.eye(len(gram))
    gains = np.linalg.solve(gram + ridge, regressors.T @ targets)
    unexplained = np.square(targets - regressors @ gains).mean(0)
    return BandRegression(contrast, gains, unexplained, targets.T @ targets / len(targets))


def select_primary_bands(correlation: Array) -> list[int]:
    """Select the bands that the network restores; the others are regressed on them and the guide.

    Each step takes the band that explains the most remaining variance (greedy column selection).
    """
    if len(correlation) <= PRIMARY_BANDS + 1:
        return list(range(len(correlation)))
    selected, residual = list[int](), correlation
    for _ in range(PRIMARY_BANDS):
        variance = residual.diagonal() + 1e-12
        explained = np.square(residual).sum(0) / variance
        explained[selected] = -np.inf
        selected.append(best := int(explained.argmax()))
        residual = residual - np.outer(residual[best], residual[best]) / variance[best]
    return selected


def adapt_projection(projection: GuideProjection, gains: Array) -> tuple[GuideProjection, Array]:
    """Replace the weakest principal components by the directions that best predict the target.

    Also return the weights (4,) that combine the projected bands into the best single predictor.
    """
    directions = np.linalg.svd(gains, full_matrices=False)[0]
    if len(gains) > GUIDE_BANDS:
        matrix = np.hstack([directions[:, : GUIDE_BANDS - 1], projection.matrix])[:, :GUIDE_BANDS]
        projection = projection._replace(matrix=_normalize_columns(matrix))
    return projection, np.linalg.lstsq(projection.matrix, directions[:, 0])[0].astype(np.float32)


def _winsorize_band(band: Array) -> Array:
    values = band[~np.isnan(band)].astype(float)
    if not values.size:
        return np.zeros(1)
    low, high = np.quantile(values, [WINSORIZED_FRACTION, 1 - WINSORIZED_FRACTION])
    return values.clip(low, high) if low < high else values


def _normalize_columns(matrix: Array) -> Array:
    """Scale to unit L1 norm and a positive sum, so that equal bands keep their scale and sign."""
    signs = np.where(matrix.sum(0) < 0, -1, 1)
    return (matrix * signs / (np.abs(matrix).sum(0) + 1e-20)).astype(np.float32)


def _downsample_guide(guide: Array, patch: Patch) -> Array:
    """Box-average `guide` over the small pixels of `patch`, to the nearest large pixel."""
    rows, columns = (
        slice(
            max(round(centers[0] + (1 - factor) / 2), 0),
            max(round(centers[-1] + (1 + factor) / 2), 1),
        )
        for centers, factor in zip((patch.rows, patch.columns), patch.factors, strict=True)
    )
    size = patch.small.shape[1::-1]
    return map_bands(
        lambda band: cv2.resize(band, size, interpolation=cv2.INTER_AREA), guide[rows, columns]
    )

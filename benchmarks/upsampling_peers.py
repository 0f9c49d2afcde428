"""Guided upsamplers to compare with. Each maps (small, guide, *setting) to the large image.

Images are float32 (h, w, bands), and guides are scaled to unit variance.
"""

import tempfile
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import rasterio
from PIL import Image
from scipy.optimize import nnls


def resize_image(image, shape, method=Image.Resampling.BICUBIC):
    bands = np.moveaxis(np.atleast_3d(image).astype("f"), 2, 0)
    return np.dstack([np.asarray(Image.fromarray(b).resize(shape[1::-1], method)) for b in bands])


def downsample_box(image, shape):
    return resize_image(image, shape, Image.Resampling.BOX)


def upsample_bicubic(small, guide):
    return resize_image(small, guide.shape)


def reduce_to_three_bands(guide):
    """OpenCV's filters take one or three, so four bands become their principal components."""
    if guide.shape[2] <= 3:
        return guide
    pixels = guide.reshape(-1, guide.shape[2])
    return (guide @ np.linalg.eigh(np.cov(pixels.T))[1][:, -3:]).astype("f")


def filter_each_band(function, small, guide):
    return np.dstack(
        [function(b.copy()) for b in np.moveaxis(upsample_bicubic(small, guide), 2, 0)]
    )


def apply_guided_filter(image, guide, radius, ridge):
    """Scale the guide up first, because OpenCV treats a small determinant as 0."""
    return cv2.ximgproc.guidedFilter(255 * guide, image, radius, 255**2 * ridge)


def upsample_guided_filter(small, guide, relative_radius, ridge):
    radius, colors = (
        max(round(relative_radius * len(guide) / len(small)), 1),
        reduce_to_three_bands(guide),
    )
    return filter_each_band(
        lambda band: apply_guided_filter(band, colors, radius, ridge), small, guide
    )


def upsample_joint_bilateral(small, guide, relative_radius, range_sigma):
    spatial_sigma, colors = relative_radius * len(guide) / len(small), reduce_to_three_bands(guide)
    return filter_each_band(
        lambda b: cv2.ximgproc.jointBilateralFilter(colors, b, -1, range_sigma, spatial_sigma),
        small,
        guide,
    )


def fit_local_gains(guide, target, size, ridge):
    """Return the window-averaged slopes (h, w, guide bands, target bands) of a linear fit."""

    def compute_local_mean(image):
        return cv2.blur(image.reshape(*image.shape[:2], -1), (size, size)).reshape(image.shape)

    def compute_covariance(a, b):
        return (
            compute_local_mean(a[..., None] * b[:, :, None])
            - compute_local_mean(a)[..., None] * compute_local_mean(b)[:, :, None]
        )

    gram = compute_covariance(guide, guide) + ridge * np.eye(guide.shape[2])
    return compute_local_mean(
        np.linalg.solve(gram, compute_covariance(guide, target.astype(float)))
    )


def upsample_regression(small, guide, ridge, iterations):
    """Fit a linear model in each 3×3 window of `small`, then back-project `iterations` times."""
    downsampled = downsample_box(guide, small.shape).astype(float)
    gains = fit_local_gains(downsampled, small, 3, ridge)
    large = upsample_bicubic(gains.reshape(*small.shape[:2], -1), guide).reshape(*guide.shape, -1)
    image = upsample_bicubic(small, guide) + np.einsum(
        "hwgb,hwg->hwb", large, guide - upsample_bicubic(downsampled, guide)
    )
    for _ in range(iterations):
        image += upsample_bicubic(small - downsample_box(image, small.shape), guide)
    return image


def upsample_gdal(small, guide, fit_weights):
    """Run weighted Brovey, with the guide's mean fitted to the bands' sum as panchromatic band."""
    pan, count = guide.mean(2, keepdims=True), small.shape[2]
    downsampled, weights = downsample_box(pan, small.shape).ravel(), np.full(count, 1 / count)
    bands = small.reshape(-1, count)
    if fit_weights:
        weights = nnls(bands - bands.mean(0), downsampled - downsampled.mean())[0] + 1e-9
        weights /= weights.sum()
    pan = np.polyval(np.polyfit(downsampled, bands @ weights, 1), pan)
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "pan.tif"), Path(directory, "bands.tif")
        for path, image in zip(paths, (pan, small), strict=True):
            height, width, band_count = image.shape
            transform = rasterio.transform.from_bounds(0, 0, 1, 1, width, height)
            with rasterio.open(
                path, "w", "GTiff", width, height, band_count, None, transform, "float32"
            ) as file:
                file.write(np.moveaxis(image, 2, 0).astype("f"))
        source = "<SourceFilename>{}</SourceFilename><SourceBand>{}</SourceBand>".format
        spectral = "".join(
            f'<SpectralBand dstBand="{n}">{source(paths[1], n)}</SpectralBand>'
            for n in range(1, count + 1)
        )
        description = (
            '<VRTDataset subClass="VRTPansharpenedDataset"><PansharpeningOptions>'
            f"<AlgorithmOptions><Weights>{','.join(map(str, weights))}</Weights></AlgorithmOptions>"
            f"<PanchroBand>{source(paths[0], 1)}</PanchroBand>{spectral}"
            "</PansharpeningOptions></VRTDataset>"
        )
        with rasterio.open(description) as sharpened:
            return np.moveaxis(sharpened.read(), 0, 2)


PEERS = {
    "Guided filter": (
        upsample_guided_filter,
        list(product((0.25, 0.5, 1), (1e-4, 1e-3, 1e-2, 0.1))),
    ),
    "Joint bilateral": (upsample_joint_bilateral, list(product((0.15, 0.3, 0.6), (0.1, 0.4, 1.6)))),
    "3×3 regression": (
        upsample_regression,
        list(product((1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1), (0, 3))),
    ),
    "GDAL": (upsample_gdal, [(False,), (True,)]),
}

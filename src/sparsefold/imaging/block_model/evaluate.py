"""Measure and recover reference images, and score the result beside a baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsefold.common.image_validation import convert_to_image
from sparsefold.common.opencv import cv2
from sparsefold.common.validation import Array, require
from sparsefold.imaging import pixels
from sparsefold.imaging.block_model.model import ImageModel
from sparsefold.imaging.panels import convert_to_display, render_panels


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    target : numpy.ndarray, shape (h, w)
        The true image.
    guide : numpy.ndarray or None
        The guide that was used.
    baseline : numpy.ndarray, shape (h, w)
        The estimate without a network.
    recovered : numpy.ndarray, shape (h, w)
        The model's estimate.
    baseline_name : str
        The baseline's method, such as "bicubic".
    """

    target: Array
    guide: Array | None
    baseline: Array
    recovered: Array
    baseline_name: str = "baseline"

    def scores(self) -> dict[str, float]:
        """Score both estimates against the target.

        Returns
        -------
        dict
            "psnr" and "baseline_psnr" in dB, "ssim" and "baseline_ssim". The peak is 255 for an
            8-bit target, and the target's range otherwise.
        """
        return {
            "psnr": compute_psnr(self.recovered, self.target),
            "ssim": compute_ssim(self.recovered, self.target),
            "baseline_psnr": compute_psnr(self.baseline, self.target),
            "baseline_ssim": compute_ssim(self.baseline, self.target),
        }

    def picture(self) -> Array:
        """Render the guide (if any), baseline, recovered image and target side by side.

        Returns
        -------
        numpy.ndarray of uint8, shape (height, width, 3)
            The labelled RGB picture.
        """
        guide = {} if self.guide is None else {"guide": convert_to_display(self.guide, self.guide)}
        images = {
            self.baseline_name: self.baseline,
            "sparsefold": self.recovered,
            "truth": self.target,
        }
        return render_panels(
            guide | {name: convert_to_display(image, self.target) for name, image in images.items()}
        )


def compare(
    model: ImageModel, target: Any, guide: Any = None, crop: int | None = None
) -> Comparison:
    """Degrade a reference image as in the model's training, and recover it.

    Parameters
    ----------
    model : ImageModel
        The model to evaluate.
    target : array_like, shape (h, w)
        The true image.
    guide : array_like, shape (h, w) or (h, w, 3), optional
        An aligned image of another band.
    crop : int, optional
        Use only the central `crop` × `crop` pixels.

    Returns
    -------
    Comparison
        With the methods `scores` and `picture`.

    Raises
    ------
    InputError
        If `model` is of another type, `target` is not one finite band, or `guide` has another size.
    """
    require(
        isinstance(model, ImageModel),
        f"model is {model!r}, which has no task to simulate; pass an ImageModel",
    )
    settings, target = model.settings, convert_to_image(target, "the target")
    if crop:
        target = pixels.crop_center(target, crop)
        guide = None if guide is None else pixels.crop_center(guide, crop)
    shape = target.shape[0], target.shape[1]
    mask = model.task.draw_mask(np.random.default_rng(0), shape, missing=0.5)
    y = model.measure(target, mask, noise=settings.noise)
    recovered = model.recover(y, guide, shape=shape, mask=mask, progress=False)
    if settings.sensing == "learned" and not settings.noise:
        baseline = _project_on_principal_components(model, target)
    else:
        baseline = model.baseline(y, shape=shape, mask=mask)
    return Comparison(target, guide, baseline, recovered, model.task.baseline)


def _project_on_principal_components(model: ImageModel, target: Array) -> Array:
    """Compute the best linear reconstruction. A linear decoder of the learned Φ is weaker."""
    block = model.settings.block
    _, eigenvectors = np.linalg.eigh(model.file.weights["operator.moments"])
    basis = eigenvectors[:, -model.settings.measurements :]
    blocks = pixels.split_padded_blocks(target, block) @ basis @ basis.T
    return pixels.merge_blocks(blocks[None], block)[0, 0, : target.shape[0], : target.shape[1]]


def _normalize_by_peak(estimate: Array, target: Array) -> tuple[Array, Array]:
    """Divide both images by the peak: 255 for an 8-bit target, otherwise its range."""
    if target.dtype == np.uint8:
        return estimate.clip(0, 255) / 255, target / 255
    minimum, span = pixels.compute_value_range(target)
    return (estimate.astype(float) - minimum) / span, (target.astype(float) - minimum) / span


def compute_psnr(estimate: Array, target: Array) -> float:
    error = np.mean(np.subtract(*_normalize_by_peak(estimate, target)) ** 2)
    return float(-10 * np.log10(error + 1e-20))


def compute_ssim(estimate: Array, target: Array) -> float:
    """Compute SSIM with the 11×11 Gaussian window of Wang et al., mirroring smaller images."""
    a, b = (
        pixels.pad_to_size(image, 11, 11).astype(float)
        for image in _normalize_by_peak(estimate, target)
    )

    def compute_window_mean(image: Array) -> Array:
        return cv2.GaussianBlur(image, (11, 11), 1.5)[5:-5, 5:-5]

    mean_a, mean_b = compute_window_mean(a), compute_window_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance = compute_window_mean(a * b) - product
    variances = compute_window_mean(a * a + b * b) - squares
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    return float(np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)))

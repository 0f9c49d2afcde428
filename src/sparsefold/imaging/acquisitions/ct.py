"""Parallel-beam CT: detect a sinogram's layout, its angles and its rotation axis."""

from typing import Any

import numpy as np
from scipy import fft

from sparsefold.common.validation import Array, get_result_dtype, require, require_finite
from sparsefold.imaging.acquisitions.base import Acquisition, select_preview_indices
from sparsefold.imaging.reconstruction.reconstruct import reconstruct
from sparsefold.imaging.reconstruction.result import ImageResult
from sparsefold.operators.radon import Radon

SINOGRAM_AXES = ("slice", "angle", "bin")
LAYOUTS: dict[int, list[tuple[str, ...]]] = {
    2: [("bin", "angle"), ("angle", "bin")],
    3: [
        ("angle", "slice", "bin"),  # TomoPy
        ("slice", "angle", "bin"),
        ("slice", "bin", "angle"),  # stacked results of scikit-image
        ("bin", "angle", "slice"),  # MATLAB
    ],
}
MIN_BIN_COUNT = 8  # a shorter axis is not a detector
COARSE_BIN_COUNT = 16  # to which projections are averaged, which suppresses their noise
MAX_SCORE_RATIO = 0.3  # of the chosen layout to the next best
MAX_RESIDUAL_RATIO = 0.6  # of the chosen angular range to the default one
MIN_MOMENT_VIEWS = 12  # fewer views fit the moments of any angular range
BORDER_FRACTION = 0.02  # of the detector, on each side, that gives the level of the air
MAX_AIR_FRACTION = 0.15  # of the peak; a higher border means that the object exceeds the detector
NOISE_THRESHOLD = 3  # in standard deviations of the air, below which a bin is taken to be air


class CtAcquisition(Acquisition):
    """`sinograms` is (slices, angles, bins). `angles` and `center` are estimated if None."""

    def __init__(
        self,
        sinograms: Array,
        angles: Array | None,
        center: float | None,
        shape: tuple[int, ...] | None,
    ) -> None:
        slice_count, view_count, bin_count = sinograms.shape
        shape = shape or (bin_count, bin_count)
        super().__init__((1, slice_count, *shape, 1), get_result_dtype(sinograms))
        self.sinograms = sinograms
        # A sum of slices is the sinogram of their sum, with less noise.
        sinogram = sinograms[select_preview_indices(slice_count)].sum(0, dtype=float)
        require_finite(sinogram, "the sinogram")
        left, right = (border.mean() for border in _split_borders(sinogram))
        require(
            not (sinogram.min() >= 0 and min(left, right) > 1.05 * sinogram.mean()),
            f"the sinogram is {min(left, right):.3g} at the detector's ends, above its mean of"
            f" {sinogram.mean():.3g}, so it holds transmitted intensities;"
            " convert them to attenuation, −log(intensity / flat field)",
        )
        if angles is None:
            angles = estimate_angles(sinogram)
            self.notes.append(
                f"{view_count} views were taken to run evenly from 0° to {angles[-1]:.4g}°."
            )
        require(
            len(angles) == view_count,
            f"--angles has {len(angles)} angles, but the sinogram has {view_count} views; list one"
            " for each",
        )
        if center is None:
            center = estimate_center(sinogram, angles)
            self.notes.append(f"The rotation axis is at bin {center:.2f}.")
        self.operator = Radon(shape, angles, center, bins=bin_count)
        self.figures = {"views": view_count, "last_angle": float(angles[-1]), "center": center}

    def compute_preview(self, slice_index: int) -> Array:
        """Filtered back-projection, with a window against the streaks of few views."""
        sinogram = np.nan_to_num(self.sinograms[slice_index].astype(float))
        length = 2 * sinogram.shape[1]
        frequencies = fft.rfftfreq(length)
        cutoff = min(0.5, 1.5 * len(sinogram) / sinogram.shape[1])
        ramp = frequencies * np.cos(np.pi / 2 * (frequencies / cutoff).clip(max=1))
        filtered = fft.irfft(fft.rfft(sinogram, length) * ramp, length)[:, : sinogram.shape[1]]
        return self.operator.adjoint(filtered.T.reshape(1, -1)).reshape(self.shape[2:4])

    def solve_image(
        self, index: tuple[int, ...], guide: Array | None, options: dict[str, Any]
    ) -> ImageResult:
        return reconstruct(self.operator, self.sinograms[index[1]].T.ravel(), guide, **options)


def detect_sinogram_axes(values: Array, view_count: int | None) -> tuple[str, ...]:
    """Name the axes. From angle to angle, a projection changes but its sum does not."""
    require(
        values.ndim in LAYOUTS,
        f"the sinogram has shape {values.shape}; it must have angles, bins and perhaps slices",
    )
    layouts = [
        names
        for names in LAYOUTS[values.ndim]
        if view_count in (None, values.shape[names.index("angle")])
        and values.shape[names.index("bin")] >= MIN_BIN_COUNT
    ]
    require(
        layouts,
        f"the sinogram has shape {values.shape}; it needs an axis of at least {MIN_BIN_COUNT} bins"
        f" and one of {view_count or 'the'} angles, so check --angles",
    )
    if len(layouts) == 1:
        return layouts[0]
    scores = [_compute_mass_variation(values, names) for names in layouts]
    order = np.argsort(scores, stable=True)
    require(
        scores[order[0]] < MAX_SCORE_RATIO * scores[order[1]],
        f"the sinogram of shape {values.shape} may have the axes {','.join(layouts[order[0]])} or"
        f" {','.join(layouts[order[1]])}; name them with --axes",
    )
    return layouts[order[0]]


def estimate_angles(sinogram: Array) -> Array:
    """Return even angles over 180°, or another usual range if the moments clearly fit it better.

    The n-th central moment of a projection is a sum of the harmonics n, n − 2, … of the angle
    (the Helgason–Ludwig conditions).
    """
    candidates = [
        np.linspace(0, stop, len(sinogram), endpoint=has_end)
        for stop in (180, 360)
        for has_end in (False, True)
    ]
    weights, positions = _compute_weights(sinogram), np.arange(sinogram.shape[1])
    if len(sinogram) < MIN_MOMENT_VIEWS or weights is None:
        return candidates[0]
    centroids = weights @ positions
    widths = np.sqrt(np.abs((weights * (positions - centroids[:, None]) ** 2).sum(1)))
    moments = {1: centroids, 2: widths**2 / (2 * widths.mean() or 1)}  # both vary in bins
    residuals = np.array(
        [
            sum(_fit_harmonic(moment, angles, order)[1] for order, moment in moments.items())
            for angles in candidates
        ]
    )
    residuals += 1e-4  # squared bins; the sampling of a symmetric object leaves less
    best = int(residuals.argmin())
    return candidates[best if residuals[best] < MAX_RESIDUAL_RATIO * residuals[0] else 0]


def estimate_center(sinogram: Array, angles: Array) -> float:
    """Return the bin of the rotation axis, for a `sinogram` (angles, bins) with few or many views.

    A projection's centroid is `center` + a·cos θ + b·sin θ. That fails if the object exceeds the
    detector; then the two most nearly opposite views are matched as mirror images.
    """
    if not sinogram.any() or len(angles) < 3:
        return float(sinogram.shape[1] // 2)
    weights = _compute_weights(sinogram)
    if weights is None:
        return _match_opposite_views(sinogram, angles)
    return _fit_harmonic(weights @ np.arange(sinogram.shape[1]), angles, 1)[0]


def _split_borders(sinogram: Array) -> tuple[Array, Array]:
    width = max(1, round(BORDER_FRACTION * sinogram.shape[1]))
    return sinogram[:, :width], sinogram[:, -width:]


def _compute_weights(sinogram: Array) -> Array | None:
    """Return the projections above the air, with unit sums, or None if the object is truncated."""
    left, right = (np.median(border, axis=1) for border in _split_borders(sinogram))
    if max(left.mean(), right.mean()) > MAX_AIR_FRACTION * np.quantile(sinogram, 0.99):
        return None
    # A low quantile is the air's level even if the object reaches the border in some views.
    air_level = min(np.median(left), np.median(right))
    borders = np.hstack(_split_borders(sinogram))
    noise = 1.48 * np.median(np.abs(borders - np.median(borders, axis=0)))
    weights = sinogram - air_level
    is_object = (weights > NOISE_THRESHOLD * noise).astype(int)
    # An isolated bin above the threshold is noise; everything between the object's ends counts.
    is_object[:, 1:-1] &= is_object[:, 2:] & is_object[:, :-2]
    is_object[:, [0, -1]] &= is_object[:, [1, -2]]
    is_inside = (is_object.cumsum(1) > 0) & (is_object[:, ::-1].cumsum(1)[:, ::-1] > 0)
    is_inside[:, 1:-1] |= is_inside[:, 2:] | is_inside[:, :-2]
    weights = weights * is_inside
    masses = weights.sum(1, keepdims=True)
    return weights / masses if (masses > 0).all() else None


def _fit_harmonic(values: Array, angles: Array, order: int) -> tuple[float, float]:
    """Fit c + a·cos(order·θ) + b·sin(order·θ), and return c and the mean squared residual."""
    radians = order * np.radians(angles)
    design = np.column_stack([np.ones(len(angles)), np.cos(radians), np.sin(radians)])
    coefficients = np.linalg.lstsq(design, values)[0]
    return float(coefficients[0]), float(np.mean((design @ coefficients - values) ** 2))


def _match_opposite_views(sinogram: Array, angles: Array) -> float:
    gaps = np.abs((angles[:, None] - angles) % 360 - 180)
    first, second = (sinogram[i] for i in np.unravel_index(gaps.argmin(), gaps.shape))
    bin_count = len(first)
    doubled_centers = range(bin_count // 2, 3 * bin_count // 2)

    def compute_mismatch(doubled_center: int) -> float:
        bins = np.arange(max(0, doubled_center - bin_count + 1), min(bin_count, doubled_center + 1))
        views = first[bins], second[doubled_center - bins]
        return float(np.var(views[0] - views[1]) / (np.var(views) or 1))

    return float(min(doubled_centers, key=compute_mismatch) / 2)


def _compute_mass_variation(values: Array, names: tuple[str, ...]) -> float:
    """Return the variance of the projections' sums, relative to that of their shapes."""
    view = np.moveaxis(values, [names.index("angle"), names.index("bin")], [-2, -1])
    view = view if view.ndim == 3 else view[None]
    sinograms = np.nan_to_num(view[select_preview_indices(len(view))].astype(float))
    sinograms /= np.sqrt(np.mean(sinograms**2)) or 1
    parts = np.array_split(sinograms, min(COARSE_BIN_COUNT, view.shape[2]), axis=2)
    shape_variance = np.mean([part.mean(2).var(1) for part in parts])
    return float((sinograms.mean(2).var(1).mean() + 1e-6) / (shape_variance + 1e-4))

"""Detect the conventions of a k-space array: the roles of its axes, and its shifts by half."""

import math
from collections import Counter

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter

from sparsefold.common.validation import Array, InputError, require
from sparsefold.files.volume import create_scratch_array
from sparsefold.imaging.coil_maps import (
    MIN_CALIBRATION_SIDE,
    compute_mean_cosine,
    compute_sample_energy,
    find_calibration_window,
    find_measured_samples,
    replace_nonfinite,
)

KSPACE_AXES = ("frame", "slice", "coil", "z", "y", "x")
MIN_FREQUENCY_COUNT = 8  # along an axis that is detected as one of frequencies
MIN_FREQUENCY_COSINE = 0.6  # magnitude of `compute_mean_cosine` along such an axis
# By which factor, or else by how much, Σ|v|⁴ / ‖v‖⁴ of frequencies exceeds that of their transform.
MIN_CONCENTRATION_RATIO = 3
MIN_CONCENTRATION = 0.2
EMPTY_SLICE_FRACTION = 1e-5  # of the largest sample; a weaker slice holds only round-off
# Bounds on `compute_coil_mismatch`. Between them, the axis is ambiguous.
MAX_COIL_MISMATCH = 2.3
MIN_SLICE_MISMATCH = 3.0
MAX_COMPARED_IMAGES = 8  # bounds the time of `compute_coil_mismatch`
BAND_FRACTION = 1 / 32  # half the width of the bands at an image's border and centre
BACKGROUND_FRACTION = 0.02  # of the mean energy; darker bands count as equal
MAX_BACKGROUND_FRACTION = 0.25  # of the mean energy; a brighter band is not background
# Energy ratios of the two bands that decide a single axis, and all axes together.
MIN_AXIS_RATIO = 10
MIN_JOINT_RATIO = 3
MIN_SEAM_RATIO = 2  # of the squared steps across the centre and across the border


def transform_to_image(kspace: Array, axes: tuple[int, ...] = (-2, -1)) -> Array:
    """Apply the centred, orthonormal inverse Fourier transform."""
    return fft.fftshift(fft.ifftn(fft.ifftshift(kspace, axes), axes=axes, norm="ortho"), axes)


def transform_to_kspace(images: Array, axes: tuple[int, ...] = (-2, -1)) -> Array:
    return fft.fftshift(fft.fftn(fft.ifftshift(images, axes), axes=axes, norm="ortho"), axes)


def compute_energy_profiles(kspace: Array) -> list[Array]:
    """Return the energy at each index of each axis. The array is read once, in storage order."""
    order = np.argsort([-abs(stride) for stride in kspace.strides], stable=True)
    stored = kspace.transpose(order)
    long_axes = np.flatnonzero(np.greater(stored.shape, 1))
    loop_count = int(long_axes[-3]) + 1 if len(long_axes) > 2 else 0
    profiles = [np.zeros(length) for length in stored.shape]
    for index in np.ndindex(stored.shape[:loop_count]):
        energy = np.square(np.abs(replace_nonfinite(stored[index])), dtype=float)
        for profile, position in zip(profiles, index, strict=False):
            profile[position] += energy.sum()
        for axis, profile in enumerate(profiles[loop_count:]):
            profile += energy.sum(tuple(set(range(energy.ndim)) - {axis}))
    return [profiles[axis] for axis in np.argsort(order)]


def is_third_frequency_axis(kspace: Array, profiles: list[Array], axis: int) -> bool:
    """Distinguish a third frequency axis from slices, whose energy may peak at the centre too.

    A line through frequency 0 is more concentrated than its Fourier transform. A line across
    slices is not.
    """
    profile = profiles[axis]
    is_one_sided = profile.argmax() == 0 and profile[-1] < profile[1] / 100  # compressed coils
    if is_one_sided or abs(compute_mean_cosine(profile)) < MIN_FREQUENCY_COSINE:
        return False
    index = [slice(None) if i == axis else energy.argmax() for i, energy in enumerate(profiles)]
    line = replace_nonfinite(kspace[*index]).astype(complex)
    concentration, transformed = (
        np.sum(np.abs(values / (np.linalg.norm(values) or 1)) ** 4)
        for values in (line, fft.fft(line))
    )
    threshold = min(MIN_CONCENTRATION_RATIO * transformed, MIN_CONCENTRATION + transformed)
    require(
        not transformed < concentration < threshold,
        f"the axis of length {len(line)} of k-space may hold slices or frequencies; name the axes,"
        " as in --axes y,x,slice,coil or --axes z,y,x,coil",
    )
    return bool(concentration > transformed)


def detect_kspace_axes(kspace: Array, maps_shape: tuple[int, ...] = ()) -> list[str]:
    """Name the axes of `kspace`. Neither it nor `maps_shape` has an axis of length 1."""
    profiles = compute_energy_profiles(kspace)
    frequency_axes = [
        axis
        for axis, profile in enumerate(profiles)
        if len(profile) >= MIN_FREQUENCY_COUNT
        and abs(compute_mean_cosine(profile)) > MIN_FREQUENCY_COSINE
    ]
    for axis in sorted(frequency_axes, key=kspace.shape.__getitem__):
        if len(frequency_axes) > 2 and not is_third_frequency_axis(kspace, profiles, axis):
            frequency_axes.remove(axis)
    frequency_axes = [0, 1] if kspace.ndim == 2 else frequency_axes
    other_axes = [axis for axis in range(kspace.ndim) if axis not in frequency_axes]
    require(
        len(frequency_axes) in (2, 3) and len(other_axes) <= 3,
        f"k-space of shape {kspace.shape} has its energy at low frequencies along"
        f" {len(frequency_axes)} axes, not 2 or 3; name them, as in --axes slice,coil,y,x",
    )
    names = dict(zip(frequency_axes[::-1], "xyz", strict=False))
    if len(maps_shape) == len(frequency_axes) + 1:
        lengths = Counter(maps_shape) - Counter(kspace.shape[axis] for axis in frequency_axes)
        mismatches = {axis: 0 if kspace.shape[axis] in lengths else np.inf for axis in other_axes}
    else:
        peaks = [int(profile.argmax()) for profile in profiles]
        mismatches = {}
        for axis in other_axes:
            plane_axes = [axis, *sorted(frequency_axes, key=kspace.shape.__getitem__)[-2:]]
            index = [slice(None) if i in plane_axes else peak for i, peak in enumerate(peaks)]
            planes = np.moveaxis(kspace[*index], sorted(plane_axes).index(axis), 0)
            mismatches[axis] = compute_coil_mismatch(planes)
    coil_axis = min(other_axes[::-1], key=mismatches.__getitem__, default=None)
    if coil_axis is not None and mismatches[coil_axis] < MIN_SLICE_MISMATCH:
        require(
            mismatches[coil_axis] < MAX_COIL_MISMATCH,
            f"axis {coil_axis} of k-space of shape {kspace.shape} may hold coils or slices; name"
            " the axes, as in --axes coil,y,x or --axes slice,y,x",
        )
        names[coil_axis] = "coil"
    stack_axes = [axis for axis in other_axes if axis not in names]
    stack_names = ["frame"] if len(frequency_axes) == 3 else ["slice", "frame"]
    require(
        len(stack_axes) <= len(stack_names),
        f"no axis of k-space of shape {kspace.shape} looks like coils; name the axes, as in --axes"
        " frame,slice,coil,y,x",
    )
    is_column_major = frequency_axes[0] == 0
    names |= zip(stack_axes if is_column_major else stack_axes[::-1], stack_names, strict=False)
    return [names[axis] for axis in range(kspace.ndim)]


def compute_coil_mismatch(kspace: Array) -> float:
    """Return a low score if the planes of `kspace` (planes, h, w) are coils, and not slices.

    Coil images are proportional to each other in any small window, though not as a whole. The
    result is the ratio of the energies that those two rank-one fits leave unexplained, above the
    noise, times the side of the calibration region, which sets the window's size.
    """
    step = math.ceil(len(kspace) / MAX_COMPARED_IMAGES)
    planes = replace_nonfinite(kspace[::step]).astype(complex)
    masks = np.array([find_measured_samples(np.abs(plane) ** 2) for plane in planes])
    if (masks != masks[0]).mean() > 0.01:  # coils share one mask
        return np.inf
    if compute_mean_cosine(compute_sample_energy(planes).sum(0)) > 0:
        planes = fft.fftshift(planes, (1, 2))
    calibration = planes[:, *find_calibration_window(compute_sample_energy(planes), 64)]
    if min(calibration.shape[1:]) < MIN_CALIBRATION_SIDE:
        return MAX_COIL_MISMATCH
    images = np.moveaxis(fft.ifft2(calibration), 0, 2)
    products = images[..., :, None] * images[..., None, :].conj()
    window = [1, 1, 1, 1]
    window[int(np.argmax(images.shape[:2]))] = 3
    local = np.linalg.eigvalsh(uniform_filter(products, window, mode="wrap"))
    residuals, energies = local[..., :-1].sum(-1), local.sum(-1)
    noise = np.median(residuals[energies <= np.median(energies)])
    is_object = energies >= energies.mean()
    overall = np.linalg.eigvalsh(products[is_object].mean(0))[:-1].sum() - noise
    if overall < 1e-9 * energies.mean() + noise:
        return np.inf
    ratio = (residuals[is_object].mean() - noise) / overall
    return float(ratio * max(images.shape[:2]))


def detect_wrapped_axes(energy: Array, default: bool) -> list[bool]:
    """Return for both axes of an image's `energy` whether its centre lies at index 0.

    An object has background at the image's border. An image without background has a seam there.
    """
    band_ratios, seam_ratios = [], []
    for lines in (energy, energy.T):
        center, half_width = len(lines) // 2, max(1, round(BAND_FRACTION * len(lines)))
        profile = lines.mean(1) + BACKGROUND_FRACTION * energy.mean() + 1e-300
        offsets = np.arange(-half_width, half_width)
        border, middle = profile[offsets].mean(), profile[center + offsets].mean()
        has_background = min(border, middle) < MAX_BACKGROUND_FRACTION * energy.mean()
        band_ratios.append(np.log(border / middle) * has_background)
        steps = np.square(np.sqrt(lines) - np.sqrt(np.roll(lines, 1, 0))).mean(1)
        steps += steps.mean() + 1e-300
        seam_ratios.append(np.log(steps[center] / steps[0]))
    for ratio, threshold in (
        (np.sum(band_ratios), MIN_JOINT_RATIO),
        (np.mean(seam_ratios), MIN_SEAM_RATIO),
    ):
        if abs(ratio) > np.log(threshold):
            default = bool(ratio > 0)
            break
    return [bool(r > 0 if abs(r) > np.log(MIN_AXIS_RATIO) else default) for r in band_ratios]


def find_readout_axis(mask: Array, preferred: int) -> int:
    """Return an axis of a 3-D `mask` along which every measured line has the same samples."""
    for axis in (preferred, 0, 1, 2):
        lines = np.moveaxis(mask, axis, 0)
        readout, pattern = lines.any((1, 2)), lines.any(0)
        is_contiguous = np.count_nonzero(readout != np.roll(readout, 1)) <= 2
        if is_contiguous and lines.sum() > 0.98 * readout.sum() * pattern.sum():
            return axis
    raise InputError(
        f"3-D k-space of shape {mask.shape} is undersampled along all three axes; it can be split"
        " into slices only along a fully sampled readout"
    )


def split_readout(kspace: Array, is_centered: bool) -> Array:
    """Transform (frames, readout, coils, h, w) along the readout, one coil at a time."""
    slices = create_scratch_array(kspace.shape, np.result_type(kspace, np.complex64))
    for frame, coil in np.ndindex(len(kspace), kspace.shape[2]):
        volume = replace_nonfinite(kspace[frame, :, coil])
        volume = volume if is_centered else fft.fftshift(volume, 0)
        slices[frame, :, coil] = transform_to_image(volume, (0,))
    peaks = np.array([[np.abs(planes).max() for planes in frame] for frame in slices])
    slices[peaks < EMPTY_SLICE_FRACTION * peaks.max()] = 0
    return slices

"""Alternate an operator's data step with the guided network, on NumPy arrays or tensors.

Stage t computes x = z + (AᴴA + λI)⁻¹Aᴴ(y − A z), and the network then gives the next z and λ. The
network never sees A, so one set of weights serves every operator. Images are (N, channels, h, w),
and A is scaled to ‖A‖₂ = 1.
"""

import math
from typing import Any, NamedTuple, Protocol

from sparsefold.common.namespaces import get_fft_module, get_namespace, is_complex_array

SIDE_MULTIPLE = 8  # the network halves the resolution three times
INITIAL_RIDGE = 0.01
LOG_RIDGE_MIN = math.log(1e-5)
LOG_RIDGE_MAX = math.log(10)
# λ is the noise's variance over the error's, so under noise it must not fall as the error does.
# Otherwise late stages amplify the noise under a blur.
NOISE_RIDGE = 0.02  # a larger λ indicates noise
UNBOUNDED_STAGE_COUNT = 3  # after these, such a λ is a lower bound
PHASE_SMOOTHING = 3.0  # standard deviation in pixels
MIN_DETAIL = 2e-3  # lower bound of the detail's RMS, relative to the image's RMS


class DataStep(Protocol):
    """The measurements and their operator. `ridge` is (N, 1, 1, 1)."""

    is_complex: Any  # (N, 1, 1, 1): 1.0 where x is complex, 0.0 where it is real

    def compute_correction(self, z: Any, ridge: Any) -> Any:
        """Return (AᴴA + ridge·I)⁻¹Aᴴ(y − A z) for z (N, 1, h, w)."""

    def project(self, images: Any, ridge: Any) -> Any:
        """Return (AᴴA + ridge·I)⁻¹AᴴA g, the measured part of each channel g of `images`."""


class Stages(Protocol):
    """The methods of `GuidedNetwork`, in PyTorch or in ONNX Runtime."""

    def encode(self, images: Any) -> tuple[Any, Any, Any]: ...

    def refine(
        self, images: Any, context: Any, state: Any, summary: Any, scalars: Any
    ) -> tuple[Any, Any, Any]: ...

    def estimate_error(self, images: Any, state: Any, summary: Any) -> Any: ...


class Reconstruction(NamedTuple):
    """`x` is the image and `log_variance` the logarithm of each pixel's expected squared error."""

    x: Any
    log_variance: Any
    ridge: Any  # λ of the last data step: near 0 if the network finds no noise


def run_stages(
    stages: Stages, step: DataStep, guide: Any, probe: Any, stage_count: int, start: Any = None
) -> Reconstruction:
    """Return the `Reconstruction` after `stage_count` stages.

    `guide` (N, 3, h, w) is standardised, or zero. `probe` (N, 1, h, w) holds random signs, whose
    projection shows the network what A does not measure. Its dtype is that of x. `start`
    is the first z, by default 0.
    """
    xp, (height, width) = get_namespace(guide), guide.shape[2:]
    z = xp.zeros_like(probe) if start is None else start
    ridge = xp.full_like(guide[:, :1, :1, :1], INITIAL_RIDGE)
    for index in range(stage_count):
        correction = step.compute_correction(z, ridge)
        x = z + correction
        phase = _estimate_phase(detach(x), step.is_complex)
        image, change = _split_parts(x, phase), _split_parts(correction, phase)
        level, step_size = compute_rms(image), compute_rms(change)
        detail = compute_rms(image[..., 1:, 1:] - image[..., :-1, :-1]) + MIN_DETAIL * level
        if index == 0:
            measured = step.project(xp.concat([guide * phase, probe], axis=1), ridge)
            measured_guide = xp.real(measured[:, :3] * xp.conj(phase))
            unmeasured = xp.real(probe - measured[:, 3:])
            inputs = [image[:, :1] / level, guide, measured_guide, unmeasured]
            context, state, summary = stages.encode(_pad([*inputs, unmeasured * xp.real(probe)]))
        ratios = [step_size / detail + 1e-5, detail / level, detach(ridge)]
        progress = [xp.full_like(ridge, 1 / count) for count in (index + 1, stage_count - index)]
        scalars = xp.concat([xp.log(xp.concat(ratios, axis=1)), *progress, step.is_complex], axis=1)
        images = _pad([image / level, change / (step_size + 0.02 * detail), guide])
        update, state, summary = stages.refine(images, context, state, summary, scalars)
        update = update[..., :height, :width] * detail
        if is_complex_array(x):
            z = x + phase * (update[:, :1] + 1j * (update[:, 1:] * step.is_complex))
        else:
            z = x + update[:, :1]
        fraction = (1 + xp.tanh(summary[:, :1])) / 2
        floor = ridge * (ridge > NOISE_RIDGE) * (index >= UNBOUNDED_STAGE_COUNT)
        ridge = xp.maximum(
            xp.exp(LOG_RIDGE_MIN + (LOG_RIDGE_MAX - LOG_RIDGE_MIN) * fraction), floor
        )
    correction = step.compute_correction(z, ridge)
    changes = _pad([detach(_split_parts(correction, phase)) / detail, detach(update) / detail])
    log_variance = stages.estimate_error(changes, detach(state), detach(summary))
    log_variance = log_variance[..., :height, :width] + 2 * xp.log(detail)
    return Reconstruction(z + correction, log_variance, ridge)


def compute_rms(images: Any) -> Any:
    """Return the RMS over pixels of the norm over channels, (N, 1, 1, 1), with no gradient."""
    xp, images = get_namespace(images), detach(images)
    energy = xp.mean(images * images, axis=(1, 2, 3), keepdims=True)
    return xp.sqrt(images.shape[1] * energy + 1e-16)


def standardize_guide(guide: Any) -> Any:
    """Give each channel of `guide` (N, 3, h, w) mean 0, and all together a deviation of 0.2."""
    xp = get_namespace(guide)
    centered = guide - xp.mean(guide, axis=(2, 3), keepdims=True)
    return centered * (0.2 * math.sqrt(3) / (compute_rms(centered) + 1e-4 * compute_rms(guide)))


def detach(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


def _estimate_phase(x: Any, is_complex: Any) -> Any:
    """Return the smooth phase of x, so that the network sees a nearly real image."""
    xp = get_namespace(x)
    if not is_complex_array(x):
        return xp.ones_like(is_complex)
    fft = get_fft_module(x)
    rows, columns = (xp.fft.fftfreq(length, device=x.device) for length in x.shape[2:])
    response = xp.exp(-2 * (math.pi * PHASE_SMOOTHING) ** 2 * (rows[:, None] ** 2 + columns**2))
    smooth = fft.ifftn(
        fft.fftn(x, axes=(2, 3)) * xp.astype(response, is_complex.dtype), axes=(2, 3)
    )
    smooth = smooth * is_complex + 1e-12
    return smooth / xp.abs(smooth)


def _split_parts(x: Any, phase: Any) -> Any:
    """Return the real and imaginary parts of x relative to `phase`, as two channels."""
    xp = get_namespace(x)
    if not is_complex_array(x):
        return xp.concat([x, xp.zeros_like(x)], axis=1)
    rotated = x * xp.conj(phase)
    return xp.concat([xp.real(rotated), xp.imag(rotated)], axis=1)


def _pad(channels: list[Any]) -> Any:
    """Concatenate `channels`, and mirror the last rows and columns up to `SIDE_MULTIPLE`."""
    xp = get_namespace(channels[0])
    images = xp.concat(channels, axis=1)
    if count := -images.shape[2] % SIDE_MULTIPLE:
        images = xp.concat([images, xp.flip(images[..., -count:, :], axis=2)], axis=2)
    if count := -images.shape[3] % SIDE_MULTIPLE:
        images = xp.concat([images, xp.flip(images[..., -count:], axis=3)], axis=3)
    return images

"""Scale, pad and crop images, and split them into blocks."""

from typing import Any

import numpy as np

from sparsefold.common.validation import Array


def compute_value_range(image: Array) -> tuple[float, float]:
    """Return the minimum and the range of `image`. A constant image has a range of 1."""
    offset = float(image.min())
    return offset, float(image.max()) - offset or 1.0


def normalize_image(image: Array, offset: float | Array, value_range: float) -> Array:
    """Return (image − offset) / value_range in float32."""
    return ((image - np.asarray(offset, float)) / value_range).astype(np.float32)


def normalize_to_unit_range(image: Array) -> Array:
    """Map the minimum of `image` to 0 and its maximum to 1, in float32."""
    return normalize_image(image, *compute_value_range(image))


def convert_to_guide_channels(guide: Array) -> Array:
    """Convert a guide (h, w) or (h, w, 3) to (3, h, w)."""
    return np.broadcast_to(np.moveaxis(np.atleast_3d(guide), 2, 0), (3, *guide.shape[:2]))


def pad_to_size(image: Array, height: int, width: int) -> Array:
    """Mirror the bottom and right borders until the image is at least `height` × `width`."""
    padding = [(0, max(height - image.shape[0], 0)), (0, max(width - image.shape[1], 0))]
    return np.pad(image, padding + [(0, 0)] * (image.ndim - 2), mode="symmetric")


def crop_center(image: Array, size: int) -> Array:
    """Return the central `size` × `size` pixels, or fewer if the image is smaller."""
    top, left = (max(length - size, 0) // 2 for length in image.shape[:2])
    return image[top : top + size, left : left + size]


def split_blocks(images: Any, block: int) -> Any:
    """Reshape an array or tensor (N, 1, h, w) to (N, h / block, w / block, block²)."""
    count, _, height, width = images.shape
    block_rows, block_columns = height // block, width // block
    blocks = images.reshape(count, block_rows, block, block_columns, block).swapaxes(2, 3)
    return blocks.reshape(count, block_rows, block_columns, block**2)


def merge_blocks(blocks: Any, block: int) -> Any:
    """Invert `split_blocks`."""
    count, block_rows, block_columns, _ = blocks.shape
    images = blocks.reshape(count, block_rows, block_columns, block, block).swapaxes(2, 3)
    return images.reshape(count, 1, block_rows * block, block_columns * block)


def split_padded_blocks(image: Array, block: int) -> Array:
    """Mirror (h, w) to whole blocks, and reshape it to (block rows, block columns, block²)."""
    padded = pad_to_size(image, *(length + -length % block for length in image.shape))
    return split_blocks(padded[None, None], block)[0]

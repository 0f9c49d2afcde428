"""Render images side by side, each below its label."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sparsefold.common.validation import Array
from sparsefold.imaging import pixels

GAP_PIXELS = 4  # between panels, and around labels
MIN_FONT_SIZE = 13  # pixels
FONT_SIZE_RATIO = 0.05  # of a panel's width


def convert_to_display(image: Array, reference: Array) -> Array:
    """Convert `image` to 8-bit RGB, scaled to the 0.5th and 99.5th percentiles of `reference`."""
    low, high = np.percentile(reference.astype(float), [0.5, 99.5])
    normalized = pixels.normalize_image(image, low, high - low or 1).clip(0, 1)
    channels = pixels.convert_to_guide_channels(np.rint(255 * normalized).astype(np.uint8))
    return channels.transpose(1, 2, 0).copy()


def render_panels(panels: Mapping[str, Array]) -> Array:
    """Concatenate and label `panels`, which are 8-bit RGB images of one size."""
    height, width, _ = next(iter(panels.values())).shape
    font_size = max(round(FONT_SIZE_RATIO * width), MIN_FONT_SIZE)
    font, label_height = ImageFont.load_default(font_size), font_size + 2 * GAP_PIXELS
    label_width = max(round(font.getlength(label)) for label in panels) + GAP_PIXELS
    stride = max(width, label_width) + GAP_PIXELS
    picture = Image.new("RGB", (stride * len(panels) - GAP_PIXELS, label_height + height), "white")
    for index, (label, panel) in enumerate(panels.items()):
        picture.paste(Image.fromarray(panel), (index * stride, label_height))
        position = index * stride + 2, label_height / 2
        ImageDraw.Draw(picture).text(position, label, "black", font, "lm")
    return np.asarray(picture)

"""Detect radiometric JPEG files, whose visible picture is only a rendering of the temperatures."""

from typing import Any

from PIL import ExifTags

MIN_RAW_BYTES = 2 * 160 * 120  # 16-bit values of the smallest sensor that DJI uses


def is_radiometric_jpeg(image: Any) -> bool:
    """Whether a Pillow image has the raw-data segments of a FLIR, InfiRay or DJI thermal camera."""
    segments = getattr(image, "applist", [])
    if any(
        (marker == "APP1" and payload.startswith(b"FLIR\0"))
        or (marker == "APP2" and payload[4:9] == b"IJPEG")
        for marker, payload in segments
    ):
        return True
    raw_bytes = sum(len(payload) for marker, payload in segments if marker == "APP3")
    if raw_bytes == 2 * image.width * image.height:
        return True
    return raw_bytes >= MIN_RAW_BYTES and "DJI" in str(image.getexif().get(ExifTags.Base.Make))

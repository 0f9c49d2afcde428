"""Read the pixels and the geometry of a DICOM file or series. No other attribute is returned."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsefold.common.validation import MAX_FILE_BYTES, Array, require, require_size
from sparsefold.files.atomic import report_read_errors
from sparsefold.files.sidecars import read_header
from sparsefold.files.volume import Geometry, Volume, create_scratch_array
from sparsefold.files.warning_filters import ignore_warnings

SUFFIXES = (".dcm", ".dicom", ".ima")
POSITION_TOLERANCE = 0.01  # millimeters between two images of the same slice
MAX_GRID_DEVIATION = 0.1  # of a slice from the regular grid, as a fraction of the spacing
MAX_DIRECTION_DEVIATION = 1e-3  # between the direction cosines of parallel slices
MAX_IMAGE_COUNT = 100_000
DEFERRED_BYTES = 4096  # a longer value, such as the pixels, is not read with the header
RAS_FROM_LPS = np.diag([-1.0, -1, 1, 1])  # DICOM's axes point left and posterior
# Transfer syntaxes that pydicom decodes only with plug-ins, and their decoders in imagecodecs.
DECODERS = {
    "1.2.840.10008.1.2.4.51": "jpeg8_decode",
    "1.2.840.10008.1.2.4.57": "jpeg8_decode",
    "1.2.840.10008.1.2.4.70": "jpeg8_decode",
    "1.2.840.10008.1.2.4.80": "jpegls_decode",
    "1.2.840.10008.1.2.4.81": "jpegls_decode",
}


class DicomImage(NamedTuple):
    """The header of a single-frame file, or of one frame of a multi-frame file."""

    path: Path
    frame_index: int
    instance_number: int
    series: tuple[Any, Any]  # its UID and its number
    shape: tuple[int, int, int]
    position: Any  # of the first pixel, or None
    directions: Any  # of a row and of a column, or None
    spacing: tuple[float, ...]  # between rows, columns and slices
    rescale: tuple[float, float]  # slope and intercept


def is_dicom_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or read_header(path)[128:132] == b"DICM"


def list_dicom_files(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.is_file() and is_dicom_file(path))


def read_dicom(path: Path) -> Volume:
    """Read a file or a directory, with the slices sorted by position and the rescale applied."""
    files = list_dicom_files(path) if path.is_dir() else [path]
    images = [image for file in files for image in _read_headers(file)]
    require(images, f"{path} holds no DICOM image; pass an image file or a series' directory")
    _require_one_series(path, images)
    grid = _sort_images(path, images)
    shape = (len(grid), len(grid[0]), *images[0].shape)
    require_size(4 * math.prod(shape), MAX_FILE_BYTES, str(path), "bytes of pixels")
    indices = {
        (image.path, image.frame_index): (frame_index, slice_index)
        for frame_index, row in enumerate(grid)
        for slice_index, image in enumerate(row)
    }
    is_rescaled, values = any(image.rescale != (1, 0) for image in images), None
    for file in dict.fromkeys(image.path for image in images):
        with report_read_errors(file, "DICOM image"), ignore_warnings():
            frames = _decode_frames(file).reshape(-1, *shape[2:])
            if values is None:
                dtype = np.result_type(frames, np.float32 if is_rescaled else frames)
                values = create_scratch_array(shape, dtype.newbyteorder("="))
            for frame_index, pixels in enumerate(frames):
                index = indices[file, frame_index]
                slope, intercept = grid[index[0]][index[1]].rescale
                pixels = slope * pixels + intercept if is_rescaled else pixels
                np.copyto(values[index], pixels, "same_kind" if is_rescaled else "safe")
    return Volume(np.asarray(values), _compute_geometry(grid[0]))


def _open_dataset(path: Path) -> Any:
    import pydicom

    require_size(path.stat().st_size, MAX_FILE_BYTES, str(path), "bytes")
    dataset = pydicom.dcmread(path, DEFERRED_BYTES, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a preamble
        if "SOPClassUID" not in dataset:
            raise ValueError("it is damaged, or its content does not match its suffix")
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def _read_headers(path: Path) -> list[DicomImage]:
    """Return no image for a file such as a report or a DICOMDIR."""
    with report_read_errors(path, "DICOM image"), ignore_warnings():
        dataset = _open_dataset(path)
        if "Rows" not in dataset:
            if "Image Storage" in getattr(
                dataset.file_meta.get("MediaStorageSOPClassUID"), "name", ""
            ):
                raise ValueError("it is truncated")
            return []
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        require_size(frame_count, MAX_IMAGE_COUNT, str(path), "frames")
        return [_parse_frame(path, dataset, index) for index in range(frame_count)]


def _parse_frame(path: Path, dataset: Any, index: int) -> DicomImage:
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]

    def get_value(sequence: str, name: str, default: Any = None) -> Any:
        """An enhanced multi-frame file holds the attribute `name` in a functional group."""
        items = [item for group in groups for item in group.get(sequence, [])]
        values = (item.get(name) for item in (*items, dataset))
        return next((np.array(v, float) for v in values if v not in (None, "")), default)

    thickness = get_value("PixelMeasuresSequence", "SliceThickness") or 1
    is_palette = dataset.get("PhotometricInterpretation") == "PALETTE COLOR"
    return DicomImage(
        path,
        index,
        int(dataset.get("InstanceNumber") or 0),
        (dataset.get("SeriesInstanceUID"), dataset.get("SeriesNumber")),
        (dataset.Rows, dataset.Columns, 3 if is_palette else dataset.get("SamplesPerPixel", 1)),
        get_value("PlanePositionSequence", "ImagePositionPatient"),
        get_value("PlaneOrientationSequence", "ImageOrientationPatient"),
        (*get_value("PixelMeasuresSequence", "PixelSpacing", (1, 1)), float(thickness)),
        (
            float(get_value("PixelValueTransformationSequence", "RescaleSlope") or 1),
            float(get_value("PixelValueTransformationSequence", "RescaleIntercept", 0)),
        ),
    )


def _require_one_series(path: Path, images: list[DicomImage]) -> None:
    counts = Counter((image.series, image.shape) for image in images)
    descriptions = (
        f"number {number}: {count} of {shape[0]}×{shape[1]}"
        for ((_, number), shape), count in counts.items()
    )
    require(
        len(counts) == 1,
        f"{path} holds {len(counts)} series or image sizes ({'; '.join(descriptions)}); move each"
        " to its own directory",
    )


def _sort_images(path: Path, images: list[DicomImage]) -> list[list[DicomImage]]:
    """Return [frame][slice]. Images of the same position are frames, in the order of instances."""
    images = sorted(images, key=lambda image: (image.instance_number, image.frame_index))
    if any(image.position is None or image.directions is None for image in images):
        return [images]
    directions = np.array([image.directions for image in images])
    require(
        np.ptp(directions, axis=0).max() < MAX_DIRECTION_DEVIATION,
        f"{path} holds slices of several orientations; move each stack to its own directory",
    )
    normal = np.cross(directions[0, :3], directions[0, 3:])
    distances = np.array([image.position for image in images]) @ normal
    order = np.argsort(distances, stable=True)
    slices = np.split(order, np.flatnonzero(np.diff(distances[order]) > POSITION_TOLERANCE) + 1)
    if len(slices) == 1:
        return [images]
    counts = sorted({len(indices) for indices in slices})
    require(
        len(counts) == 1,
        f"{path} has from {counts[0]} to {counts[-1]} images of each slice; add the missing files,"
        " or remove the duplicates",
    )
    return [[images[index] for index in row] for row in np.sort(slices).T]


def _compute_geometry(images: list[DicomImage]) -> Geometry | None:
    first = images[0]
    if any(image.position is None or image.directions is None for image in images):
        affine = np.diag([*first.spacing, 1])
        return Geometry(affine, affine, 0, 0)
    along_row, along_column = first.directions.reshape(2, 3)
    positions = np.array([image.position for image in images])
    step = (positions[-1] - positions[0]) / max(len(images) - 1, 1)
    deviation = np.abs(positions - positions[0] - np.outer(range(len(images)), step)).max()
    if np.linalg.norm(step) < POSITION_TOLERANCE / len(images):
        step = np.cross(along_row, along_column) * first.spacing[2]
    affine = np.eye(4)
    affine[:3] = np.transpose(
        [along_column * first.spacing[0], along_row * first.spacing[1], step, first.position]
    )
    affine = RAS_FROM_LPS @ affine
    if deviation > MAX_GRID_DEVIATION * np.linalg.norm(step):
        affine *= np.nan
    return Geometry(affine, affine)


def _decode_frames(path: Path) -> Array:
    from pydicom import encaps, pixels

    dataset = _open_dataset(path)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    decoder = DECODERS.get(dataset.file_meta.TransferSyntaxUID)
    if decoder and dataset.SamplesPerPixel == 1:
        import imagecodecs

        streams = encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count)
        frames = np.array([getattr(imagecodecs, decoder)(stream) for stream in streams])
        if dataset.PixelRepresentation:  # extend the sign of the stored bits
            shift = 8 * frames.itemsize - dataset.BitsStored
            frames = (frames << shift).view(f"i{frames.itemsize}") >> shift
    else:
        frames = pixels.pixel_array(dataset, allow_excess_frames=False)
    if frames.size != frame_count * dataset.Rows * dataset.Columns * dataset.SamplesPerPixel:
        raise ValueError(f"its pixels have shape {frames.shape}, which its header contradicts")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pixels.apply_color_lut(frames, dataset)[..., :3]
    return (
        pixels.apply_modality_lut(frames, dataset) if "ModalityLUTSequence" in dataset else frames
    )

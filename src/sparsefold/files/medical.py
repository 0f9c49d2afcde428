"""Identify NIfTI, DICOM and BART files, and read them as volumes or arrays."""

from pathlib import Path
from typing import Literal

from sparsefold.common.validation import Array, require
from sparsefold.files import bart, dicom, nifti
from sparsefold.files.atomic import PathLike, split_path_selector
from sparsefold.files.selection import Ranges
from sparsefold.files.volume import Volume, drop_trailing_axes

NIFTI_SUFFIXES = (".nii", ".nii.gz")


def is_nifti_path(path: PathLike) -> bool:
    return str(path).lower().endswith(NIFTI_SUFFIXES)


def detect_format(path: PathLike) -> Literal["nifti", "bart", "dicom"] | None:
    file = split_path_selector(path)[0]
    if is_nifti_path(file):
        return "nifti"
    if bart.find_cfl_file(file):
        return "bart"
    is_dicom = dicom.list_dicom_files(file) if file.is_dir() else dicom.is_dicom_file(file)
    return "dicom" if is_dicom else None


def list_medical_files(file: Path) -> list[Path]:
    """List all files that reading the medical file or directory `file` opens."""
    if data_path := bart.find_cfl_file(file):
        return [data_path, data_path.with_suffix(".hdr")]
    return dicom.list_dicom_files(file) if file.is_dir() else [file]


def read_bart_array(path: PathLike) -> Array:
    """Return all 16 dimensions of the BART file that `path` names."""
    file, selector = split_path_selector(path)
    require(not selector, f"{file} is read as a whole; drop :{selector}")
    return bart.read_cfl(bart.find_cfl_file(file) or file)


def read_volume(path: PathLike) -> Volume:
    """Read images from a medical file. A selector, as in `t1.nii:40:60`, picks slices from 1."""
    (file, selector), file_format = split_path_selector(path), detect_format(path)
    if file_format == "bart":
        array = read_bart_array(path)
        slice_axis = bart.SLICE_DIMENSION if array.shape[2] == 1 else 2
        array = array.swapaxes(2, slice_axis)
        volume = Volume(array.reshape(*array.shape[:3], -1, 1, order="F").transpose(3, 2, 0, 1, 4))
    else:
        volume = nifti.read_nifti(file) if file_format == "nifti" else dicom.read_dicom(file)
    if not selector:
        return volume
    slice_count = volume.values.shape[1]
    return volume.select_slices(Ranges(selector).list_indices(slice_count, f"slices in {file}"))


def read_medical_array(path: PathLike) -> Array:
    """Return the axes in the order of the format's own library: BART, nibabel or pydicom."""
    file_format = detect_format(path)
    if file_format == "bart":
        return drop_trailing_axes(read_bart_array(path), 1)
    volume = read_volume(path)
    return volume.to_slice_last_array() if file_format == "nifti" else volume.to_slice_first_array()


def read_medical_image(path: PathLike) -> Array:
    """Return the only image of a medical file, as (height, width, bands)."""
    values = read_volume(path).values
    # A single image may lie along any two of the three spatial axes.
    shape = [length for length in values.shape[1:4] if length > 1]
    require(
        len(values) == 1 and len(shape) <= 2,
        f"{path} holds {len(values) * values.shape[1]} images; select a slice, as in FILE:1, or"
        " read them all with read_array",
    )
    return values.reshape(*(shape if len(shape) == 2 else values.shape[2:4]), -1)

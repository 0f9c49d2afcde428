"""Small medical test objects, and writers of their formats that do not use sparsefold."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

# Center row, center column and the two radii of each ellipse, in half fields of view.
ELLIPSES = [
    (0, 0, 0.8, 0.7),
    (-0.3, -0.25, 0.25, 0.2),
    (0.35, 0.2, 0.15, 0.3),
    (-0.1, 0.35, 0.12, 0.12),
]
CONTRASTS = {"t2": [0.5, 1, 0.2, 0.9], "t1": [0.8, 0.3, 1, 0.4]}
PATIENT_NAME = "Doe^Jane"


def draw_phantom(shape=(32, 32), contrast="t2", depth=0.0):
    """Return an asymmetric image, whose inner ellipses turn with `depth`."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    image = np.zeros(shape)
    for (row, column, *radii), value in zip(ELLIPSES, CONTRASTS[contrast], strict=True):
        center = complex(row, column) * np.exp(1j * depth)
        image[np.hypot((rows - center.real) / radii[0], (columns - center.imag) / radii[1]) < 1] = (
            value
        )
    return image


def draw_volume(slice_count, shape=(32, 32), contrast="t2"):
    return np.array([draw_phantom(shape, contrast, 0.7 * i) for i in range(slice_count)])


def simulate_coil_maps(coil_count, shape):
    """Return smooth complex maps with unit norm over the coils."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    coils = 1.5 * np.exp(2j * np.pi * np.arange(coil_count) / coil_count)[:, None, None]
    maps = coils / (coils - rows - 1j * columns) * np.exp(1j * np.arange(coil_count))[:, None, None]
    return maps / np.linalg.norm(maps, axis=0)


def compute_centered_fft(images, axes=(-2, -1)):
    spectrum = np.fft.fftn(np.fft.ifftshift(images, axes), axes=axes, norm="ortho")
    return np.fft.fftshift(spectrum, axes)


def create_column_mask(width, center_count=12):
    mask = np.random.default_rng(0).random(width) < 0.45
    mask[width // 2 - center_count // 2 : width // 2 + center_count // 2] = True
    return mask


def save_cfl(stem, array):
    header = f"# Dimensions\n{' '.join(map(str, array.shape))} \n# Creator\nBART v0.9\n"
    Path(f"{stem}.hdr").write_text(header)
    Path(f"{stem}.cfl").write_bytes(array.astype("<c8").tobytes("F"))


def load_cfl(stem):
    shape = [int(word) for word in Path(f"{stem}.hdr").read_text().splitlines()[1].split()]
    return np.fromfile(f"{stem}.cfl", "<c8").reshape(shape, order="F")


def save_dicom(path, pixels, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SeriesInstanceUID = uid.MRImageStorage, "1.2.3"
    dataset.PatientName = PATIENT_NAME
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update(attributes)
    dataset.save_as(path, enforce_file_format=True)


def save_dicom_series(directory, volume, **attributes):
    """Save axial slices 3 mm apart. Neither names nor instance numbers follow their positions."""
    Path(directory).mkdir()
    for index, pixels in enumerate(volume):
        geometry = {
            "ImagePositionPatient": [10, 20, 30 + 3 * index],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [2, 0.5],
            "InstanceNumber": len(volume) - index,
        }
        save_dicom(
            Path(directory, f"IM{(index + 1) % len(volume)}"), pixels, **geometry | attributes
        )

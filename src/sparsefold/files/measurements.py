"""Block measurements of an image, and the .npz file that holds them."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from sparsefold.common.validation import Array, require
from sparsefold.files.archives import read_npz
from sparsefold.files.atomic import PathLike, report_read_errors, write_atomically
from sparsefold.files.georeferencing import Placement
from sparsefold.files.raster import BandMetadata

FORMAT_VERSION = 1  # of the .npz file


class Measurements(np.ndarray[Any, Any]):
    """An array (block rows, block columns, m) with its image's metadata and its matrix's hash."""

    image_shape: tuple[int, ...] | None = None
    image_type: str | None = None
    fingerprint: str | None = None
    placement = Placement()
    bands: tuple[BandMetadata, ...] = ()

    @staticmethod
    def from_array(
        y: Array, shape: tuple[int, ...], image_type: str, fingerprint: str
    ) -> Measurements:
        measurements = y.view(Measurements)
        measurements.image_shape, measurements.image_type = shape, image_type
        measurements.fingerprint = fingerprint
        return measurements

    def __array_finalize__(self, source: Any) -> None:
        self.fingerprint = getattr(source, "fingerprint", None)
        self.image_type = getattr(source, "image_type", None)
        self.bands = getattr(source, "bands", ())
        if getattr(source, "shape", None) == self.shape:
            self.image_shape = getattr(source, "image_shape", None)
            self.placement = getattr(source, "placement", Placement())

    def __reduce__(self) -> tuple[Any, ...]:
        reduced = super().__reduce__()
        return reduced[0], reduced[1], (reduced[2], vars(self))

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        vars(self).update(state[1])

    def save(self, path: PathLike) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                y=self,
                version=FORMAT_VERSION,
                shape=np.array(self.image_shape),
                type=str(self.image_type),
                fingerprint=str(self.fingerprint),
                placement=json.dumps(asdict(self.placement)),
                bands=json.dumps(list(map(asdict, self.bands))),
            )

    @staticmethod
    def read(path: PathLike) -> Measurements:
        """Read a file written by `save`, or an .npz archive that holds one array."""
        with report_read_errors(path, "measurement file"):
            arrays = read_npz(path)
            if len(arrays) == 1:
                return arrays.popitem()[1].view(Measurements)
            require(
                "version" in arrays,
                f"{path} holds {', '.join(arrays)}; save the measurements as its only array",
            )
            version = int(arrays["version"])
            require(version <= FORMAT_VERSION, f"{path} has format {version}; upgrade sparsefold")
            shape, image_type = tuple(arrays["shape"].tolist()), np.dtype(str(arrays["type"])).name
            y = Measurements.from_array(arrays["y"], shape, image_type, str(arrays["fingerprint"]))
            y.placement = Placement(**json.loads(str(arrays.get("placement", "{}"))))
            bands = json.loads(str(arrays.get("bands", "[]")))
            y.bands = tuple(BandMetadata(**band) for band in bands)
            return y

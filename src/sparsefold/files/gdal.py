"""Open GDAL datasets from local files only. Import this module late: rasterio loads slowly."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import rasterio
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import MemoryFile
from rasterio.session import DummySession

from sparsefold.common.threads import get_thread_count
from sparsefold.common.validation import require
from sparsefold.files import sidecars
from sparsefold.files.vrt import parse_vrt, require_nesting_depth
from sparsefold.files.warning_filters import ignore_warnings

BLOCK_CACHE_BYTES = 2**25  # GDAL's default is 5% of the machine's memory
MIN_THREADED_BYTES = 2**22  # of pixels; a smaller image does not repay starting a thread pool
ERDAS_SIGNATURE = b"EHFA_HEADER_TAG\0"


@contextmanager
def configure_gdal(pixel_bytes: int = 0) -> Iterator[None]:
    """Apply the options that every GDAL call needs, and unwrap rasterio's generic errors."""
    with rasterio.Env(
        session=DummySession(),
        GDAL_CACHEMAX=BLOCK_CACHE_BYTES,
        GDAL_NUM_THREADS=get_thread_count() if pixel_bytes >= MIN_THREADED_BYTES else 1,
        # GDAL then probes for the same sidecar names as `sidecars.find_files`.
        GDAL_DISABLE_READDIR_ON_OPEN="TRUE",
        GDAL_ERROR_ON_LIBJPEG_WARNING="TRUE",
        GDAL_TIFF_INTERNAL_MASK="YES",
        GDAL_VRT_ENABLE_PYTHON="NO",
        CPL_VSIL_CURL_ALLOWED_FILENAME="none",
    ):
        try:
            yield
        except RasterioError as error:
            raise OSError(str(error.__cause__ or error)) from error


def open_unchecked(name: str | Path, mode: str = "r", **options: Any) -> Any:
    """Call `rasterio.open` without its warning about missing georeferencing."""
    with ignore_warnings(NotGeoreferencedWarning):
        return rasterio.open(name, mode, **options)


@contextmanager
def open_dataset(file: Path, driver: str, prefix: str = "") -> Iterator[Any]:
    """Open `file` with `driver` only, after validating every file that GDAL would open for it.

    `prefix` selects a subdataset, such as a TIFF page. Read the dataset under `configure_gdal`.
    """
    with ExitStack() as stack:
        with configure_gdal():
            name = _SourceValidator(stack).validate(file.absolute(), driver, 0)
            dataset = stack.enter_context(open_unchecked(prefix + name, driver=driver))
            _require_no_overview_file(dataset, file)
        yield dataset


class _SourceValidator:
    """GDAL opens VRT sources and sidecars with any driver, including those of web services."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._names: dict[Path, str] = {}

    def validate(self, file: Path, driver: str, depth: int) -> str:
        """Return the name under which GDAL can safely open `file`."""
        require_nesting_depth(depth, file)
        require(
            not str(file).startswith("/vsi") and "<" not in str(file),
            f"GDAL would not read the path {file} as a local file; rename it",
        )
        if file not in self._names:
            is_virtual = driver == "VRT"
            validate = self._rewrite_vrt if is_virtual else self._validate_sidecars
            self._names[file] = validate(file, depth)
            if depth and not is_virtual:
                with open_unchecked(file, driver=driver) as dataset:
                    _require_no_overview_file(dataset, file)
        return self._names[file]

    def _validate_sidecars(self, file: Path, depth: int) -> str:
        remedy = "remove it, or convert it to that format"
        for sidecar in sidecars.find_raster_sidecars(file):
            is_tiff = sidecars.detect_driver(sidecar) == "GTiff"
            require(is_tiff, f"the sidecar {sidecar} is not a TIFF file; {remedy}")
            self.validate(sidecar, "GTiff", depth + 1)
        for sidecar in sidecars.find_erdas_sidecars(file):
            require(
                sidecars.read_header(sidecar).startswith(ERDAS_SIGNATURE),
                f"the sidecar {sidecar} is not an ERDAS file; {remedy}",
            )
        return str(file)

    def _rewrite_vrt(self, file: Path, depth: int) -> str:
        """Copy the VRT to memory, with each source pinned to its allow-listed driver."""
        document = parse_vrt(file)
        for element, source in document.sources.items():
            driver = sidecars.detect_driver(source) or ""
            require(
                driver,
                f"{file} has the source {source}, which is not TIFF, JPEG 2000, PNG, JPEG, ENVI or"
                " VRT; convert the source to GeoTIFF",
            )
            name = self.validate(source, driver, depth + 1)
            element.text = name if driver == "VRT" else f"vrt://{name}?if={driver}"
        text = ElementTree.tostring(document.root, "unicode")
        return self._stack.enter_context(MemoryFile(text.encode(), ext=".vrt")).name


def _require_no_overview_file(dataset: Any, file: Path) -> None:
    overview_tags = dataset.tags(ns="OVERVIEWS")
    require(
        not overview_tags,
        f"the metadata of {file} refers to another file, {overview_tags}, which may not be local;"
        " remove that item from the file or its .aux.xml",
    )

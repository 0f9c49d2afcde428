"""Identify raster formats and their sidecar files, without importing GDAL."""

from collections.abc import Iterable
from pathlib import Path

from sparsefold.common.validation import require

# Leading bytes of each binary format that GDAL may open, by the name of its driver.
SIGNATURES = {
    "GTiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"),
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
}
ENVI_DATA_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".cube", ".envi")
HEADER_BYTES = 1024  # as many as GDAL inspects to identify a format


def read_header(file: Path) -> bytes:
    """Return the leading bytes of `file`, or no bytes if it is not a regular file."""
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        return stream.read(HEADER_BYTES)


def detect_driver(file: Path) -> str | None:
    """Return the GDAL driver of `file`, or None if its format is not on the allow-list."""
    header = read_header(file)
    driver = next((name for name, magic in SIGNATURES.items() if header.startswith(magic)), None)
    if (not driver or file.suffix.lower() in ENVI_DATA_SUFFIXES) and is_envi_data(file):
        return "ENVI"
    return driver or ("VRT" if b"<VRTDataset" in header else None)


def is_envi_data(file: Path) -> bool:
    return bool(_find_envi_headers(file))


def is_envi_header(file: Path) -> bool:
    return file.suffix.lower() == ".hdr" and read_header(file).startswith(b"ENVI")


def resolve_data_file(file: Path) -> Path:
    """Return the data file that the ENVI header `file` describes; any other file unchanged."""
    if not is_envi_header(file):
        return file
    candidates = find_files(file.with_suffix(""), ENVI_DATA_SUFFIXES)
    names = ", ".join(path.name for path in candidates) or "none"
    require(
        len(candidates) == 1,
        f"{file} is an ENVI header with {len(candidates)} data files beside it ({names}); pass"
        f" the data file, such as {file.stem}.img",
    )
    return candidates[0]


def find_files(base: Path, suffixes: Iterable[str]) -> list[Path]:
    """Return the existing files named `base` plus a suffix, in lower or upper case as GDAL does."""
    files: list[Path] = []
    for suffix in suffixes:
        for path in (Path(f"{base}{suffix}"), Path(f"{base}{suffix.upper()}")):
            if path.is_file() and not any(map(path.samefile, files)):
                files.append(path)
    return files


def find_raster_sidecars(file: Path) -> list[Path]:
    """Return the external mask and overviews of `file`, which are rasters themselves."""
    return find_files(file, (".msk", ".ovr"))


def find_erdas_sidecars(file: Path) -> list[Path]:
    """Return the ERDAS .aux files of `file`. GDAL ignores other .aux files, such as LaTeX's."""
    candidates = find_files(file, [".aux"]) + find_files(file.with_suffix(""), [".aux"])
    return [path for path in candidates if read_header(path).upper().startswith(b"EHFA")]


def find_sidecars(file: Path) -> list[Path]:
    """Return all existing files beside `file` that change how GDAL reads it."""
    extension = file.suffix.lower()[1:]
    world_suffixes = (f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld")
    rasters = find_raster_sidecars(file)
    return [
        *find_files(file, [".aux.xml"]),
        *find_files(file.with_suffix(""), (*world_suffixes, ".rpb", "_rpc.txt")),
        *filter(_is_mapinfo_raster, find_files(file.with_suffix(""), [".tab"])),
        *find_erdas_sidecars(file),
        *_find_envi_headers(file),
        *rasters,
        *(nested for raster in rasters for nested in find_sidecars(raster)),
    ]


def _is_mapinfo_raster(file: Path) -> bool:
    return b'TYPE "RASTER"' in read_header(file).upper()


def _find_envi_headers(file: Path) -> list[Path]:
    if not file.name:
        return []
    headers = find_files(file, [".hdr"])
    if file.suffix.lower() in ENVI_DATA_SUFFIXES:
        headers += find_files(file.with_suffix(""), [".hdr"])
    return list(filter(is_envi_header, headers))

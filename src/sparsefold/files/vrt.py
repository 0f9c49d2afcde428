"""Parse GDAL virtual rasters (VRT), and reject those that could read remote data or run code."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from sparsefold.common.validation import require, require_size
from sparsefold.files.sidecars import find_files

MAX_VRT_BYTES = 2**26  # enough for a mosaic of 100,000 sources
MAX_NESTING_DEPTH = 16  # of VRTs and sidecars; it also ends reference cycles

# GDAL ignores case and does not distinguish attributes from elements, so one list covers both.
_ALLOWED_NAMES = """
    vrtdataset rasterxsize rasterysize subclass blockxsize blockysize srs dataaxistosrsaxismapping
    coordinateepoch geotransform gcplist projection gcp id info pixel line x y z metadata domain
    mdi key vrtrasterband datatype band description nodatavalue hidenodatavalue colorinterp
    colortable entry c1 c2 c3 c4 unittype offset scale maskband simplesource complexsource
    averagedsource nodatafrommasksource resampling sourceband sourceproperties srcrect dstrect xoff
    yoff xsize ysize nodata usemaskband scaleoffset scaleratio exponent srcmin srcmax dstmin dstmax
    clip lut colortablecomponent maskvaluethreshold remappedvalue name relativetovrt shared
    pixelfunctiontype sourcetransfertype skipnoncontributingsources gdalwarpoptions warpmemorylimit
    resamplealg workingdatatype option transformer approxtransformer maxerror basetransformer
    genimgprojtransformer srcgeotransform srcinvgeotransform dstgeotransform dstinvgeotransform
    reprojecttransformer reprojectiontransformer sourcesrs targetsrs options bandlist bandmapping
    src dst srcnodatareal srcnodataimag dstnodatareal dstnodataimag srcalphaband dstalphaband
    cutline
"""
ALLOWED_NAMES = frozenset(_ALLOWED_NAMES.split())
ALLOWED_SUBCLASSES = (
    "vrtsourcedrasterband",
    "vrtderivedrasterband",
    "vrtwarpeddataset",
    "vrtwarpedrasterband",
)
SOURCE_ELEMENTS = ("sourcefilename", "sourcedataset")
# These do not change full-resolution pixel values, so they are removed instead of validated.
IGNORED_ELEMENTS = (
    "overview",
    "overviewlist",
    "histograms",
    "categorynames",
    "gdalrasterattributetable",
    "openoptions",
)
_MASK_BAND = """<MaskBand><VRTRasterBand dataType="Byte"><SimpleSource>
    <SourceFilename relativeToVRT="1"/></SimpleSource></VRTRasterBand></MaskBand>"""


@dataclass(frozen=True)
class VirtualRaster:
    """A validated VRT document, and the local file that each of its source elements names."""

    root: Element
    sources: dict[Element, Path]


def parse_vrt(file: Path) -> VirtualRaster:
    """Parse `file`; raise InputError for a source that is not local or an unsupported element."""
    require_size(file.stat().st_size, MAX_VRT_BYTES, str(file), "bytes")
    root, sources = ElementTree.parse(file).getroot(), {}
    for mask_file in find_files(file, [".msk"]):  # GDAL reads a copy, which has no sidecars
        root.append(mask_band := ElementTree.fromstring(_MASK_BAND))
        next(mask_band.iter("SourceFilename")).text = mask_file.name
    for element in root.iter():
        element[:] = [child for child in element if not _is_ignored(child)]
        attributes = {name.lower(): value for name, value in element.items()}
        if element.tag.lower() in SOURCE_ELEMENTS:
            is_relative = attributes.get("relativetovrt", "0") != "0"
            sources[element] = _resolve_source((element.text or "").strip(), is_relative, file)
            element.clear()
        else:
            for name, value in [(element.tag, element.text or ""), *element.items()]:
                _require_allowed(name, value.strip(), file)
    return VirtualRaster(root, sources)


def require_nesting_depth(depth: int, file: Path) -> None:
    require(
        depth <= MAX_NESTING_DEPTH,
        f"{file} is nested more than {MAX_NESTING_DEPTH} VRTs deep; remove the circular reference",
    )


def _is_ignored(element: Element) -> bool:
    """Metadata domains other than the default one may name further files."""
    tag = element.tag.lower()
    has_domain = bool(element.attrib) or any(child.tag.lower() != "mdi" for child in element)
    return tag in IGNORED_ELEMENTS or (tag == "metadata" and has_domain)


def _require_allowed(name: str, value: str, file: Path) -> None:
    key = name.lower()
    is_allowed = key in ALLOWED_NAMES
    if key == "subclass":
        is_allowed = value.lower() in ALLOWED_SUBCLASSES
    elif key == "pixelfunctiontype":  # a built-in function; Python functions have dotted names
        is_allowed = value.isidentifier()
    elif key in ("srs", "sourcesrs", "targetsrs", "projection"):
        is_allowed = bool(re.match(r"$|\w+ *\[|\w+:\d+$|\+proj=", value)) and "://" not in value
    require(
        is_allowed,
        f"{file} uses {name}={value[:40]!r}, which is not allowed because a VRT may only combine"
        " local rasters; convert it to GeoTIFF with gdal_translate",
    )


def _resolve_source(name: str, is_relative: bool, file: Path) -> Path:
    source = (file.parent / name if is_relative else Path(name)).absolute()
    is_remote = re.match(r"[/\\]vsi|[/\\]{2}|\w{2,}:", name) or "?" in str(source)
    require(
        not is_remote and source.is_file(),
        f"{file} has the source {name!r}, which is not a local file; copy the source to this"
        " machine and correct its path",
    )
    return source

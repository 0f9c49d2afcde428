"""Geospatial rasters against GDAL's own reading, and the restriction of GDAL to local files."""

import io
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from rasterio.vrt import WarpedVRT

import sparsefold as sf
from sparsefold.files import gdal_input, images
from sparsefold.files.cubes import open_cube, write_cube
from sparsefold.files.georeferencing import Placement
from sparsefold.files.image_output import write_image
from sparsefold.files.raster import Raster
from sparsefold.files.tiff_output import write_tiff

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

TRANSFORM = Affine(20, 0, 500_000, 0, -20, 4_000_000)
PIXELS = np.random.default_rng(0).integers(1, 4000, (40, 36, 5), "uint16")
VALID_MASK = np.add.outer(np.arange(40), np.arange(36)) > 12
LOSSLESS = {"reversible": "yes", "quality": 100}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["whole", "streamed"])
def read_mode(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(images, "MIN_STREAMED_BYTES", 0)
        monkeypatch.setattr(gdal_input, "CHUNK_BYTES", 1000)


def write_raster(path, pixels=PIXELS, driver="GTiff", mask=None, **options):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    options = {"crs": "EPSG:32633", "transform": TRANSFORM} | options
    with rasterio.open(path, "w", driver, **layout, **options) as dataset:
        dataset.write(bands)
        if mask is not None:
            with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
                dataset.write_mask(mask)


def write_vrt(path, *sources, band_content=""):
    bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{number}">{band_content}<SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
        "</SimpleSource></VRTRasterBand>"
        for number, source in enumerate(sources, 1)
    )
    Path(path).write_text(f'<VRTDataset rasterXSize="36" rasterYSize="40">{bands}</VRTDataset>')


def write_envi(data_name="cube.img", header_lines="", pixels=PIXELS):
    pixels.swapaxes(1, 2).astype(">u2").tofile(data_name)
    Path("cube.hdr").write_text(
        "ENVI\nsamples = 36\nlines = 40\nbands = 5\ndata type = 12\ninterleave = bil\n"
        "byte order = 1\nmap info = {UTM, 1, 1, 500000, 4000000, 20, 20, 33, North, WGS-84}\n"
        + header_lines
    )


def create_jp2():
    write_raster("a.jp2", driver="JP2OpenJPEG", **LOSSLESS)
    return "a.jp2"


def create_tiff_with_sidecars():
    write_raster("a.tif", mask=VALID_MASK, profile="baseline", tfw="yes")
    assert all(Path(name).exists() for name in ("a.tfw", "a.tif.aux.xml", "a.tif.msk"))
    return "a.tif"


def create_png_with_world_file():
    write_raster("a.png", PIXELS[..., :3], "PNG", worldfile="yes")
    return "a.png"


def create_lerc_with_nan():
    write_raster("a.tif", np.where(VALID_MASK, PIXELS[..., 0], np.nan).astype("f"), compress="lerc")
    return "a.tif"


def create_sparse_tiff():
    nodata = float(np.finfo("f").min)
    pixels = PIXELS[..., 0].astype("f")
    pixels[:16, :16] = nodata
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    write_raster("a.tif", pixels, nodata=nodata, sparse_ok=True, **tiles)
    return "a.tif"


def create_jpeg_tiff_tagged_grey():
    write_raster(
        "a.tif", (PIXELS[..., :3] // 16).astype("B"), compress="jpeg", photometric="minisblack"
    )
    return "a.tif"


def create_envi():
    write_envi("cube.dat", f"data ignore value = {PIXELS[3, 4, 1]}\n")
    return "cube.dat"


def create_nested_vrt():
    rasterio.shutil.copy(create_tiff_with_sidecars(), "inner.vrt", "VRT")
    write_vrt("a.vrt", "inner.vrt", create_jp2(), create_envi(), create_png_with_world_file())
    return "a.vrt"


def create_vrt_with_mask():
    rasterio.shutil.copy(create_tiff_with_sidecars(), "a.vrt", "VRT")
    return "a.vrt"


def create_vrt_with_nodata_per_band():
    write_raster("a.tif")
    write_vrt("a.vrt", "a.tif", "a.tif", band_content="<NoDataValue>N</NoDataValue>")
    text = Path("a.vrt").read_text().replace(">N<", f">{PIXELS[0, 0, 0]}<", 1)
    Path("a.vrt").write_text(text.replace(">N<", f">{PIXELS[9, 9, 0]}<"))
    return "a.vrt"


def create_warped_vrt():
    write_raster("a.tif", nodata=0)
    with rasterio.open("a.tif") as source, WarpedVRT(source, crs="EPSG:32634") as warped:
        rasterio.shutil.copy(warped, "a.vrt", "VRT")
    return "a.vrt"


@pytest.mark.parametrize(
    "create_file", [value for name, value in globals().copy().items() if name.startswith("create_")]
)
@pytest.mark.usefixtures("read_mode")
def test_pixels_mask_and_georeferencing_match_gdal(create_file):
    path = create_file()
    with rasterio.open(path) as dataset, images.open_raster(path) as rows:
        expected = np.ma.masked_invalid(np.moveaxis(dataset.read(masked=True), 0, 2))
        for window in (np.s_[:, :], np.s_[13:35, 9:30], np.s_[30:40, :]):
            np.testing.assert_array_equal(
                np.ma.getmaskarray(rows[window]), np.ma.getmaskarray(expected[window])
            )
            np.testing.assert_array_equal(
                rows[window].filled(0), expected[window].filled(0), strict=True
            )
        geotags = rows.first_row.placement.geotags
        assert geotags.get("transform", list(Affine.identity())) == list(dataset.transform)
        assert geotags.get("crs") == dataset.crs


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">", "planarconfig": "separate"},
        {"compression": "zlib", "rowsperstrip": 7, "predictor": True},
        {"compression": "zlib", "tile": (16, 32), "planarconfig": "separate"},
        {"tile": (32, 16)},
        {"compression": "zlib", "rowsperstrip": 1000},
    ],
    ids=str,
)
@pytest.mark.usefixtures("read_mode")
def test_row_ranges_of_tiff_layouts_are_exact(layout):
    layout = {"planarconfig": "contig"} | layout
    stored = np.moveaxis(PIXELS, 2, 0) if layout["planarconfig"] == "separate" else PIXELS
    tifffile.imwrite("a.tif", stored, photometric="minisblack", **layout)
    with images.open_raster("a.tif:4,2") as rows:
        assert rows.shape == (40, 36, 2)
        for window in (np.s_[:1, :], np.s_[13:36, 9:30], np.s_[30:40, :]):
            np.testing.assert_array_equal(rows[window], PIXELS[window][..., [3, 1]])


@pytest.mark.parametrize("orientation", [1, 6])
def test_tiff_written_in_parts_keeps_its_mask(rng, orientation):
    pixels, is_valid = rng.integers(255, size=(600, 301, 2), dtype="B"), np.ones((600, 301), bool)
    is_valid[500:, 290:] = False
    first = Raster(pixels[:100], placement=Placement(orientation))
    write_tiff(Path("a.tif"), 600, [first, Raster(pixels[100:], is_valid[100:])])
    with rasterio.open("a.tif") as dataset:
        np.testing.assert_array_equal(np.moveaxis(dataset.read(), 0, 2), pixels)
        np.testing.assert_array_equal(dataset.dataset_mask() > 0, is_valid)
    raster = images.read_raster("a.tif")
    np.testing.assert_array_equal(raster.find_missing_pixels(), ~is_valid)
    assert raster.placement.orientation == orientation


@pytest.mark.parametrize(
    ("command", "band_numbers"),
    [
        ("upsample a.tif:2 --factor 2", [2]),
        ("upsample a.tif:3,1 a.tif:2 --factor 2", [3, 1, 2]),
        ("image recover nir-upsample-4 a.tif:2", [2]),
        ("image recover nir-compress-25 y.npz", [2]),
    ],
)
def test_band_metadata_is_kept_and_statistics_are_dropped(cli, command, band_numbers):
    write_raster("a.tif", PIXELS[:16, :16, :3])
    with rasterio.open("a.tif", "r+") as dataset:
        dataset.scales, dataset.offsets = (1, 2, 3), (-1, -2, -3)
        dataset.units, dataset.descriptions = ("u1", "u2", "u3"), ("b1", "b2", "b3")
        dataset.update_tags(2, STATISTICS_MAXIMUM=1, wavelength=705)
    if "y.npz" in command:
        cli("image measure nir-compress-25 a.tif:2 -o y.npz")
    cli(f"{command} -o out.tif")
    with rasterio.open("out.tif") as dataset:
        actual = zip(
            dataset.scales, dataset.offsets, dataset.units, dataset.descriptions, strict=True
        )
        assert list(actual) == [(n, -n, f"u{n}", f"b{n}") for n in band_numbers]
        assert dataset.tags(band_numbers.index(2) + 1) == {"wavelength": "705"}


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "int64", "float16", "float64"])
def test_tiff_round_trip_preserves_dtype(dtype):
    pixels = (PIXELS % 100).astype(dtype)
    write_image("a.tif", pixels)
    np.testing.assert_array_equal(sf.read_image("a.tif"), pixels, strict=True)


def test_palette_nodata_index_is_missing():
    indices = (PIXELS[..., 0] % 3).astype("B")
    write_raster("a.tif", indices, nodata=2, photometric="palette")
    colors = np.array([(9, 8, 7), (200, 0, 1), (5, 5, 5)], "B")
    with rasterio.open("a.tif", "r+") as dataset:
        dataset.write_colormap(1, dict(enumerate(colors.tolist())))
    raster = images.read_raster("a.tif")
    np.testing.assert_array_equal(raster.pixels, colors[indices])
    np.testing.assert_array_equal(raster.find_missing_pixels(), indices == 2)


def test_16_bit_cmyk_is_converted_to_rgb():
    inks = np.broadcast_to(np.array([65535, 0, 32768, 13107], "u2"), (4, 5, 4))
    tifffile.imwrite("a.tif", inks, photometric="separated")
    np.testing.assert_array_equal(sf.read_image("a.tif"), np.broadcast_to([0, 204, 102], (4, 5, 3)))


def test_rational_polynomial_coefficients_are_scaled(cli):
    terms = np.eye(20).tolist()  # 1, longitude, latitude, …
    rpcs = RPC(0, 1, 45, 0.1, terms[0], terms[2], 8, 8, 9, 0.1, terms[0], terms[1], 7, 7)
    write_raster("a.tif", PIXELS[:16, :16, 0], transform=None, crs=None, rpcs=rpcs)
    cli("upsample a.tif --factor 2 -o out.tif")
    with rasterio.open("out.tif") as dataset, RPCTransformer(dataset.rpcs) as large:
        actual = large.xy(10, 6, offset="ul")
    with RPCTransformer(rpcs) as small:
        assert actual == pytest.approx(small.xy(5, 3, offset="ul"))


def test_ground_control_points_are_scaled(cli):
    points = [GroundControlPoint(*p) for p in [(0, 0, 7, 9), (10, 0, 7, 5), (0, 12, 11, 9)]]
    write_raster("a.tif", PIXELS[:16, :16, 0], transform=None, gcps=points)
    cli("upsample a.tif --factor 2 -o out.tif")
    with rasterio.open("out.tif") as dataset:
        actual, crs = dataset.gcps
    assert [(p.row, p.col, p.x, p.y) for p in actual] == [
        (0, 0, 7, 9),
        (20, 0, 7, 5),
        (0, 24, 11, 9),
    ]
    assert crs == "EPSG:32633"


def test_geotiff_tags_of_old_measurement_files_are_converted():
    old_json = """{"orientation": 3, "geotags": {"ModelPixelScale": [20.0, 20.0, 0.0],
        "ModelTiepoint": [0.0, 0.0, 0.0, 500010.0, 3999990.0, 0.0], "GeoAsciiParams": "UTM|",
        "GeoKeyDirectory": [1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 2, 3072, 0, 1, 32633]}}"""
    placement = Placement(**json.loads(old_json))
    assert (placement.orientation, placement.describe_crs()) == (3, "EPSG:32633")
    np.testing.assert_array_equal(placement.get_transform().ravel(), TRANSFORM)


@pytest.mark.parametrize(("data_name", "path"), [("cube", "cube.hdr"), ("cube.bil", "cube.bil")])
@pytest.mark.usefixtures("read_mode")
def test_envi_cube_has_physical_values_and_band_metadata(data_name, path):
    header_lines = (
        "wavelength units = Nanometers\nwavelength = {400, 500,\n 600, 700, 800}\n"
        "bbl = {1, 1, 0, 1, 1}\nband names = {a, b, c, d, e}\nreflectance scale factor = 1000\n"
        "data gain values = {2, 2, 2, 2, 2}\ndata offset values = {1, 1, 1, 1, 1}\n"
    )
    write_envi(data_name, header_lines)
    expected = np.where([True, False, True], (2.0 * PIXELS[..., 1:4] + 1) / 1000, np.nan)
    with open_cube(f"{path}:2:4") as cube:
        assert cube.band_names == ("b", "c", "d")
        assert cube.wavelengths.tolist() == [500, 600, 700]
        assert cube.bad_bands.tolist() == [False, True, False]
        write_cube(
            "out.tif", 40, cube.placement, map(cube.read_rows, np.s_[:7, 7:40]), ["x", "y", "z"]
        )
    with rasterio.open("out.tif") as dataset:
        np.testing.assert_allclose(np.moveaxis(dataset.read(), 0, 2), expected, rtol=1e-6)
        assert (dataset.transform, dataset.crs.to_epsg()) == (TRANSFORM, 32633)
        assert (dataset.descriptions, dataset.scales) == (("x", "y", "z"), (1, 1, 1))


def test_envi_and_geotiff_coordinate_systems_are_compatible(cli):
    write_envi("cube.dat")
    write_raster("g.tif", PIXELS[..., 0], transform=TRANSFORM @ Affine.scale(0.5))
    assert "40×36 pixels in 2 bands" in cli("upsample cube.dat:1,2 --guide g.tif -o out.tif")


@pytest.mark.parametrize("create_file", [create_envi, create_jp2])
def test_truncated_raster_raises_without_stderr_output(create_file, capfd):
    path = Path(create_file())
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(sf.InputError, match="not a readable image"):
        sf.read_image(path)
    assert not capfd.readouterr().err


def test_envi_header_without_data_file_raises():
    write_envi("other.img")
    with pytest.raises(sf.InputError, match="0 data files"):
        sf.read_image("cube.hdr")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids these characters")
@pytest.mark.parametrize("name", ["a b#c!d?e%20.tif", "zip:a.tif"])
def test_url_characters_in_file_names_are_literal(name):
    write_image(name, PIXELS)
    np.testing.assert_array_equal(sf.read_image(name), PIXELS)


@pytest.mark.parametrize(
    "segment",
    [b"\xff\xe1\x00\x0aFLIR\0\1\0\0", b"\xff\xe3\x02\x02" + bytes(2 * 16 * 16)],
    ids=["FLIR", "DJI"],
)
def test_radiometric_jpeg_raises_unless_bands_are_selected(cli, segment):
    stream = io.BytesIO()
    Image.new("RGB", (16, 16), (200, 90, 10)).save(stream, "jpeg")
    Path("a.jpg").write_bytes(stream.getvalue()[:2] + segment + stream.getvalue()[2:])
    assert "radiometric thermal JPEG" in cli("upsample a.jpg --factor 2 -o out.tif", 1)
    assert sf.read_image("a.jpg:1:").shape == (16, 16, 3)


def test_stale_sidecars_of_replaced_output_are_deleted():
    create_tiff_with_sidecars()
    Path("a.wld").write_text("1\n0\n0\n-1\n0\n0\n")
    Image.new("L", (4, 4)).save("a.jpg")
    for unrelated_name in ("a.aux", "a.tab"):
        Path(unrelated_name).write_text("1\t2")
    write_image("a.tif", PIXELS)
    remaining_suffixes = sorted(path.name[1:] for path in Path().iterdir())
    assert remaining_suffixes == [".aux", ".jpg", ".tab", ".tif", ".wld"]


@pytest.mark.parametrize("output", ["a.tif", "a.png"])
def test_output_that_overwrites_vrt_source_raises(cli, output):
    path, content = create_nested_vrt(), Path(output).read_bytes()
    assert "also an input" in cli(f"upsample {path}:1 --factor 2 -o {output}", 1)
    assert Path(output).read_bytes() == content
    assert {"cube.hdr", "a.tif.msk", "a.tfw"} <= {p.name for p in images.list_source_files(path)}


@pytest.mark.skipif(sys.platform == "win32", reason="needs the resource module")
def test_full_disk_keeps_earlier_output():
    Path("a.tif").write_bytes(b"earlier")
    program = """if True:
        import resource, numpy as np
        from sparsefold.files.image_output import write_image
        import sparsefold.files.tiff_output
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        write_image("a.tif", np.random.default_rng(0).random((50, 50)))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "OSError" in result.stderr
    assert Path("a.tif").read_bytes() == b"earlier"


def test_reading_png_does_not_import_gdal():
    Image.new("L", (4, 4)).save("a.png")
    program = (
        "import sys, sparsefold as sf; sf.read_image('a.png'); print('rasterio' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.fixture
def loopback_url():
    """Yield the URL of a local server, and fail the test if anything connects to it."""
    connections = []

    def close_connections():
        while True:
            connection, _ = server.accept()
            with connection:
                if connection.recv(4) == b"stop":
                    return
                connections.append(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=close_connections)
        thread.start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        with socket.create_connection(server.getsockname()) as client:
            client.sendall(b"stop")
        thread.join()
    assert not connections


def format_web_service(url):
    content = f"<ServerUrl>{url}?</ServerUrl><TiledGroupName>a</TiledGroupName>"
    return f'<GDAL_WMS><Service name="TiledWMS">{content}</Service></GDAL_WMS>'


@pytest.mark.parametrize(
    "template", ["{}", "/vsicurl/{}", "/vsizip//vsicurl/{}", "vrt://{}", "WMS:{}"]
)
def test_remote_path_or_vrt_source_raises(loopback_url, template):
    name = template.format(loopback_url)
    write_vrt("inner.vrt", name)
    write_vrt("outer.vrt", "inner.vrt")
    for path in (name, "inner.vrt", "outer.vrt"):
        with pytest.raises(sf.InputError, match=r"no such file|not a local file"):
            sf.read_image(path)


@pytest.mark.parametrize(
    "band_content",
    [
        '<SimpleSource SourceFilename="{}"/>',
        "<ComplexSource><sourceFILENAME>{}</sourceFILENAME></ComplexSource>",
        "<subClass>VRTRawRasterBand</subClass>",
        "<PixelFunctionLanguage>Python</PixelFunctionLanguage>",
        "<PixelFunctionType>os.getcwd</PixelFunctionType>",
        "<SRS>{}</SRS>",
    ],
)
def test_vrt_element_outside_allow_list_raises(loopback_url, band_content):
    write_raster("a.tif")
    write_vrt("a.vrt", "a.tif", band_content=band_content.format(loopback_url))
    with pytest.raises(sf.InputError, match=r"not allowed|not a local file"):
        sf.read_image("a.vrt")


@pytest.mark.parametrize("name", ["a.tif.msk", "a.tif.OVR", "a.tif.aux.xml", "a.tif"])
def test_file_or_sidecar_that_names_remote_data_raises(loopback_url, name):
    write_raster("a.tif")
    write_vrt("a.vrt", "a.tif")
    overview = (
        f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{loopback_url}</MDI></Metadata>'
    )
    is_metadata = name.endswith(".xml")
    Path(name).write_text(
        f"<PAMDataset>{overview}</PAMDataset>" if is_metadata else format_web_service(loopback_url)
    )
    for path in ("a.tif", "a.vrt"):
        with pytest.raises(sf.InputError, match=r"not a? ?TIFF|may not be local|damaged"):
            sf.read_image(path)


def test_envi_data_that_resembles_web_service_is_read_as_pixels(loopback_url):
    write_envi()
    Path("cube.img").write_bytes(format_web_service(loopback_url).encode().ljust(PIXELS.nbytes))
    write_vrt("a.vrt", "cube.img")
    expected = np.fromfile("cube.img", ">u2").reshape(40, 5, 36)[:, 0]
    np.testing.assert_array_equal(sf.read_image("a.vrt"), expected)


def test_circular_vrt_raises():
    write_vrt("a.vrt", "a.vrt")
    with pytest.raises(sf.InputError, match="circular"):
        sf.read_image("a.vrt")

"""Labelled tables, spectral libraries and cubes on the command line."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import scipy.io
import xarray as xr
from rasterio.transform import Affine

import sparsefold as sf

RNG = np.random.default_rng(5)
NAMES = ["soil", "dry grass", "water"]
WAVELENGTHS = np.linspace(400, 2400, 30).round(2)
LIBRARY = pd.DataFrame(
    RNG.uniform(0.1, 0.9, (30, 3)), pd.Index(WAVELENGTHS, name="Wavelength (nm)"), NAMES
)
ABUNDANCES = RNG.dirichlet([3, 3, 3], (4, 5))
CUBE = ABUNDANCES @ LIBRARY.to_numpy().T
PIXELS = pd.DataFrame(CUBE.reshape(20, 30), columns=WAVELENGTHS)
TRANSFORM = Affine(30, 0, 500_000, 0, -30, 4_000_000)
UNMIX = "--nonnegative --sum-to-one"


def write_envi_header(path, **fields):
    def format_value(value):
        return value if np.isscalar(value) else "{\n" + ",\n".join(map(str, value)) + "}"

    lines = (f"{key.replace('_', ' ')} = {format_value(value)}" for key, value in fields.items())
    Path(path).write_text("\n".join(["ENVI", *lines, ""]))


def write_envi_cube(wavelengths=WAVELENGTHS, name="cube.img"):
    """Write CUBE as scaled BIL integers, with a corrupt bad band and two nodata pixels."""
    stored = np.rint(CUBE * 1e4).astype("<i2")
    stored[..., 7], stored[1, 2], stored[3, 0, 20] = 30_000, -9999, -9999
    stored.transpose(0, 2, 1).tofile(name)
    write_envi_header(
        "cube.hdr",
        samples=5,
        lines=4,
        bands=30,
        data_type=2,
        interleave="bil",
        byte_order=0,
        map_info="{UTM, 1, 1, 500000, 4000000, 30, 30, 33, North, WGS-84}",
        data_ignore_value=-9999,
        reflectance_scale_factor=10_000,
        wavelength=wavelengths,
        bbl=(np.arange(30) != 7).astype(int),
    )


def write_envi_library():
    stored = (100 * LIBRARY.to_numpy().T).astype(">f4")
    stored[1, 12] = -1.23e34
    stored.tofile("library.sli")
    write_envi_header(
        "library.hdr",
        samples=30,
        lines=3,
        bands=1,
        file_type="ENVI Spectral Library",
        data_type=4,
        byte_order=1,
        reflectance_scale_factor=100,
        spectra_names=NAMES,
        wavelength=(WAVELENGTHS / 1000).round(4),
    )


def write_library(layout):
    """Write LIBRARY in `layout`, and return its path."""
    if layout == "envi":
        write_envi_library()
        return "library.sli"
    extra_rows = pd.DataFrame(0.5, pd.Index([350.0, 2500.0], name=LIBRARY.index.name), NAMES)
    frames = {
        "columns": LIBRARY,
        "shuffled": pd.concat([LIBRARY, extra_rows]).sample(frac=1, random_state=0),
        "untitled": LIBRARY.rename_axis(None),
        "rows": LIBRARY.T.rename_axis("material"),
    }
    frames[layout].to_csv("library.csv")
    return "library.csv"


@pytest.mark.parametrize("layout", ["columns", "shuffled", "untitled", "rows", "envi"])
def test_envi_cube_gives_georeferenced_abundance_maps(cli, layout):
    write_envi_cube()
    command = f"solve {write_library(layout)} cube.hdr {UNMIX} -o maps.tif --errors errors.tif"
    figures = json.loads(cli(f"{command} --json --strict"))
    assert (figures["signals"], figures["failed"], figures["nodata"]) == (20, 0, 2)
    assert figures["excluded_bands"] == (2 if layout == "envi" else 1)
    expected = ABUNDANCES.copy()
    expected[1, 2] = expected[3, 0] = np.nan
    with rasterio.open("maps.tif") as maps, rasterio.open("errors.tif") as errors:
        assert maps.descriptions == tuple(NAMES)
        assert maps.transform == errors.transform == TRANSFORM
        assert maps.crs.to_epsg() == 32633
        actual = maps.read(masked=True).transpose(1, 2, 0)
        np.testing.assert_array_equal(actual.mask, np.isnan(expected))
        np.testing.assert_allclose(actual.data, expected, atol=1e-3)
        assert errors.read(1, masked=True).max() < 0.01


def test_fitted_solver_and_lasso_take_a_cube(cli):
    write_envi_cube(name="cube.dat")
    cli(f"fit {write_library('shuffled')} {UNMIX} -o m.sfold")
    for command in ("solve m.sfold cube.dat", "lasso library.csv cube.dat --lam 1e-5 --gaps g.npy"):
        assert "Nodata: 2 signals. Left out as missing: 1 band." in cli(f"{command} -o x.npy")
        np.testing.assert_allclose(np.load("x.npy")[0], ABUNDANCES[0], atol=1e-3)
    assert np.load("g.npy").shape == (4, 5)


def test_wavelength_mismatch_names_the_band(cli):
    write_envi_cube(WAVELENGTHS + 20 * (np.arange(30) == 29))
    command = f"solve {write_library('columns')} {{}} -o x.npy"
    assert "band 30 of cube.hdr is at 2420" in cli(command.format("cube.hdr"), 1)
    cli(command.format("cube.hdr:1:29"))
    np.testing.assert_allclose(np.load("x.npy")[0], ABUNDANCES[0], atol=1e-3)


@pytest.mark.parametrize("name", ["cube.npy", "cube.mat", "cube.npy --transpose"])
def test_array_cube_with_a_missing_band(cli, name):
    cube = np.where(np.arange(30) == 4, np.nan, CUBE)
    np.save("cube.npy", cube.transpose(2, 0, 1) if "transpose" in name else cube)
    scipy.io.savemat("cube.mat", {"Y": cube})
    command = f"solve {write_library('columns')} {name} {UNMIX}"
    cli(f"{command} -o x.tif --errors e.csv --plot x.png")
    np.testing.assert_allclose(sf.read_image("x.tif"), ABUNDANCES, atol=1e-3)
    assert sf.read_array("e.csv").shape == (4, 5)
    assert "three axes" in cli(f"{command} -o x.csv", 1)
    if "transpose" in name:
        assert "bands last with --transpose" in cli("solve library.csv cube.npy -o x.npy", 1)


def write_geotiff(bands, names=None):
    count, height, width = bands.shape
    profile = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open("cube.tif", "w", crs="EPSG:32633", transform=TRANSFORM, **profile) as file:
        file.write(bands)
        if names:
            file.descriptions = names


def test_geotiff_bands_match_by_name_and_scale_is_checked(cli):
    names = [f"{letter}{letter}" for letter in "abcdefghijklmnopqrstuvwxyzäöüß"]
    LIBRARY.set_axis(names).to_csv("library.csv")
    write_geotiff(np.rint(1e4 * CUBE.transpose(2, 0, 1)[::-1]).astype("u2"), names[::-1])
    command = f"solve library.csv cube.tif {UNMIX} -o x.npy --strict"
    stderr = cli(command, 3)
    assert f"20 scale: {sf.Status.SCALE.remedy}" in stderr
    assert "pixels (0, 0), (0, 1)" in stderr
    cli(f"{command} --scale 1e-4")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES, atol=1e-3)


@pytest.mark.parametrize("subcommand", ["solve", "lasso --lam 1e-6"])
def test_raster_is_streamed_by_rows(cli, monkeypatch, subcommand):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("sparsefold.files.images.MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr("sparsefold.files.gdal_input.CHUNK_BYTES", 2**16)
    monkeypatch.setattr("sparsefold.cli.signal_source.BLOCK_ENTRIES", 10_000)
    monkeypatch.setattr("sparsefold.cli.lasso.BLOCK_MULTIPLE", 1)
    bands = np.zeros((30, 400, 100), "f")
    bands[:, ::100, :5] = CUBE.transpose(2, 0, 1)
    write_geotiff(bands)
    command = f"{subcommand} {write_library('columns')} cube.tif --nonnegative -o x.tif"
    cli(command)  # warms up the imports
    tracemalloc.start()
    cli(command)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < bands.nbytes / 2
    np.testing.assert_allclose(sf.read_image("x.tif")[::100, :5], ABUNDANCES, atol=1e-2)


@pytest.mark.parametrize("comment", ["", "# "])
def test_csv_titles_are_aligned_with_row_labels(cli, comment):
    names = ["blue", "green", "red", "nir", "swir1", "swir2"]
    LIBRARY[:6].set_axis(names).to_csv("library.csv")
    pixels = PIXELS.iloc[:, :6].set_axis(names, axis=1)[sorted(names)]
    Path("y.csv").write_text(comment + pixels.to_csv(index=False))
    cli("fit library.csv --nonnegative -o m.sfold")
    for command in ("solve library.csv", "solve m.sfold", "lasso --lam 1e-6 library.csv"):
        cli(f"{command} y.csv -o x.npy")
        np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES.reshape(20, 3), atol=0.02)
    cli("solve m.sfold y.csv --rows 5:6 -o x.npy")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES[0, 3:], atol=0.02)
    pixels.rename(columns={"nir": "thermal"}).to_csv("y.csv", index=False)
    assert "'nir'" in cli("solve m.sfold y.csv -o x.npy", 1)


def test_csv_with_shuffled_wavelengths_and_nan(cli):
    pixels, expected = PIXELS.copy(), ABUNDANCES.reshape(20, 3).copy()
    pixels.iloc[:, 3] = pixels.iloc[0] = expected[0] = np.nan
    pixels = pixels.sample(frac=1, axis=1, random_state=0)
    pixels.to_csv("y.csv", index=False, na_rep="NaN")
    command = f"solve {write_library('columns')} y.csv {UNMIX} -o x.csv"
    cli(command)
    np.testing.assert_allclose(np.loadtxt("x.csv", delimiter=","), expected, atol=1e-3)
    pixels.iloc[5, 9] = np.nan
    pixels.to_csv("y.csv", index=False, na_rep="NaN")
    assert "row 5, column 9" in cli(command, 1)


def test_side_information_is_aligned_by_title_and_label(cli, monkeypatch):
    monkeypatch.setattr("sparsefold.cli.signal_source.BLOCK_ENTRIES", 20)
    sites = [f"site {index}" for index in range(20)]
    PIXELS.set_axis(sites).to_csv("y.csv")
    side = pd.DataFrame(ABUNDANCES.reshape(20, 3), sites, NAMES)
    side.iloc[::-1, ::-1].to_csv("w.csv")
    cli(f"lasso {write_library('columns')} y.csv --side w.csv --lam 1 -o x.npy")
    expected = sf.lasso(LIBRARY.to_numpy(), PIXELS.to_numpy(), 1, side.to_numpy()).x
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-9)


def test_output_that_overwrites_a_source_of_the_cube_raises(cli):
    write_envi_cube(name="cube.dat")
    command = f"solve {write_library('columns')} cube.hdr -o x.tif --errors cube.dat"
    assert "also an input" in cli(command, 1)


@pytest.mark.parametrize("command", ["solve --nonnegative", "lasso --lam 1e-6"])
def test_zero_filled_band_of_a_cube_is_left_out(cli, command):
    write_geotiff(np.where(np.arange(30) % 10 == 4, 0, CUBE).transpose(2, 0, 1))
    assert "3 bands" in cli(f"{command} {write_library('columns')} cube.tif -o x.npy")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES, atol=1e-3)


@pytest.mark.parametrize("dimensions", [("y", "x", "wavelength"), ("wavelength", "y", "x")])
def test_netcdf_cube_and_library_are_aligned_by_wavelength(cli, dimensions):
    coordinates = {"y": range(4), "x": np.arange(500.0, 505), "wavelength": WAVELENGTHS}
    cube = xr.DataArray(CUBE, coordinates, name="reflectance").transpose(*dimensions)
    cube.isel(wavelength=slice(None, 2, -1)).to_netcdf("cube.nc")
    library = LIBRARY.to_numpy().T
    xr.DataArray(library, {"material": NAMES, "wavelength": WAVELENGTHS}).to_netcdf("library.nc")
    for path in (write_library("columns"), "library.nc"):
        cli(f"solve {path} cube.nc {UNMIX} -o x.tif")
        np.testing.assert_allclose(sf.read_image("x.tif"), ABUNDANCES, atol=1e-3)


@pytest.mark.parametrize(
    ("domain", "key", "template"),
    [
        ("IMAGERY", "CENTRAL_WAVELENGTH_UM", "{micrometers:.4f}"),
        (None, "WAVELENGTH", "{nanometers} nm"),
    ],
)
def test_geotiff_bands_match_by_wavelength_tags(cli, domain, key, template):
    write_geotiff(CUBE.transpose(2, 0, 1)[::-1])
    with rasterio.open("cube.tif", "r+") as file:
        for band, nanometers in enumerate(WAVELENGTHS[::-1], 1):
            text = template.format(nanometers=nanometers, micrometers=nanometers / 1000)
            file.update_tags(band, domain, **{key: text})
    cli(f"solve {write_library('columns')} cube.tif {UNMIX} -o x.npy")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES, atol=1e-3)


@pytest.mark.parametrize("layout", ["numbered", "rows"])
def test_band_numbers_and_names_across_are_aligned(cli, layout):
    numbers = pd.Index(range(2, 32), name="band")
    names = [f"B{number}" for number in numbers]
    library = LIBRARY.set_axis(numbers) if layout == "numbered" else LIBRARY.set_axis(names).T
    library.to_csv("library.csv")
    PIXELS.set_axis(names, axis=1).sort_index(axis=1).to_csv("y.csv", index=False)
    cli(f"solve library.csv y.csv {UNMIX} -o x.npy")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES.reshape(20, 3), atol=1e-3)


def test_default_pandas_index_names_an_option_that_keeps_the_titles(cli):
    PIXELS.sample(frac=1, axis=1, random_state=0).to_csv("y.csv")
    command = f"solve {write_library('columns')} y.csv {UNMIX} -o x.npy"
    assert "--columns 2:" in cli(command, 1)
    cli(f"{command} --columns 2:")
    np.testing.assert_allclose(np.load("x.npy"), ABUNDANCES.reshape(20, 3), atol=1e-3)

import csv
import datetime
import re
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import hdf5storage
import netCDF4
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.fft
import scipy.io
import scipy.sparse
import xarray as xr
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays
from problems import build_dome_lights, compute_nmse_db, draw_gaussian_matrix, draw_sparse_signals

import sparsefold as sf
from sparsefold import read_array
from sparsefold.files.array_output import SUFFIXES, write_array
from sparsefold.files.arrays import read_table
from sparsefold.files.lights import read_lights

TABLE = [[1.5, -2, 0.003], [4, 5.25, 6]]
SPECTRA = np.random.default_rng(0).random((5, 12))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3e-3\n4,5.25,6",
        "1,5;-2;0,003\n4;5,25;6\n",
        "1,5\t-2\t0,003\n4\t5,25\t6\n",
        "1,5 -2 0,003\n4 5,25 6\n",
        "  1.5  -2 .003\n4 5.25 6\n",
        "\ufeff1.5, -2, 0.003\r\n4, 5.25, 6\r\n",
        "Run 7\nfirst,second,third\n\n1.5,-2,0.003\n\n4,5.25,6\n,,\n\n",
        ",,\n,,\n1.5,-2,0.003\n4,5.25,6\n,,\n,,\n",
        "leaf,1.5,-2,0.003\n007,4,5.25,6\n",
        "007,1.5,-2,0.003\nleaf,4,5.25,6\n",
        "id,a,b,c\n12,1.5,-2,0.003\nB7,4,5.25,6\n",
        "007,on,1.5,-2,0.003\nleaf,off,4,5.25,6\n",
        '"two\n\nlines",1.5,-2,0.003\n"1,2,3\r\n4,5,6",4,5.25,6\n',
        '"first\nband",b,c\n1.5,-2,0.003\n4,5.25,6\n',
        '"leaf,1.5,-2,0.003\nstem,4,5.25,6\n',
        "Results,,,\nleaf 1,1.5,-2,0.003\nleaf 2,4,5.25,6\nrows,2\n",
        '# a comment\n"1,5","-2","0,003"\n"4","5,25","6"',
        "1.5;−2;0.003;\n4;5.25;6;\n",
        "leaf 1,1.5,-2,0.003,dry\nleaf 2,4,5.25,6,\n",
        "leaf 1\t1.5\t-2\t0.003\nleaf 2\t4\t5.25\t6\n",
        '"a, b" 1.5 -2 0.003\n2024_01 4 5.25 6\n',
        "2027-01-02 10:00,on,1.5,-2,0.003\n2027-01-02 10:01,off,4,5.25,6\n",
        "gain,2\nexposure,10,ms\na,b,c\nV,V,V\n1.5,-2,0.003\n4,5.25,6\nrows,2\n",
        "Made on 3 May 2026 at 20 C\nGain: 2\n1.5 -2 0.003\n4 5.25 6\n2 rows were saved\n",
        "sep=;\na;b;c\n-;-;-\n1,5;-2;0,003;;;\n4;5,25;6;;;\n>>> end; thank you <<<\n",
        ",,1.5,-2,0.003\r,,4,5.25,6\r",
        ",0,1,2\na,1.5,-2,0.003\nb,4,5.25,6\n",
        "+1.5D+00 -2 3.0d-03\n04 5.25 6.\n",
    ],
)
def test_text_variants_give_the_same_array(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, newline="")
    np.testing.assert_array_equal(read_array(tmp_path / "a.csv"), TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n\n3\n4,5", "line 3: 1 values, not 2"),
        ("1,2\n3,oops", "line 2, value 2: 'oops'"),
        ("1,(2)\n3,4", r"'\(2\)' is no number"),
        ("1,oops\n3,4", "line 1, value 2"),
        ("NA,NA\n3,4", "line 1, value 1"),
        ("1,2\n,4", "line 2, value 1"),
        ("1,2\ntotal,sum\n3,4", "line 2"),
        ("1,234;2\n3;4,500", "thousands or decimals"),
        ("0,1,2\n0.5,1.5,2.5", "header or data"),
        (",a,b\n0,1.5,2.5", "row labels"),
        ("a,b", "no numbers"),
        ("1,9,3\n,,\n4,5,6", "line 2: the row is empty"),
        ("1\t9\t3\n\t\t\n4\t5\t6", "line 2: the row is empty"),
        ("a,b,c\n,,\n1,9,3\n4,5,6", "line 2: the row is empty"),
        ('1\n""\n3', "line 2: the row is empty"),
        ('y\n""\n1\n3', "line 2: the row is empty"),
        ("a,,,\nb,1,9,3\nc,4,5,6", "line 1, value 2"),
        ("a,1,9,3\nb,,,\nc,4,5,6", "line 2, value 2"),
        ("a,1,9,3\nb,4,5,6\nc,,,", "line 3, value 2"),
        ("a,1,9,3\nb,4,5,6\nc,7", "line 3: 1 values, not 3"),
        ("a,1,9,3\nb,4,5,6\nc", "line 3: 0 values, not 3"),
        ("a,7,\nb,1,9\nc,4,5", "line 1, value 3"),
        ("name,u,v,w\nwet soil,,,\nb,1,9,3\nc,4,5,6", "line 2, value 2"),
        ("dry soil,1,9,3\nleaf 2,4,5,6\nwater,,,", "line 3, value 2"),
        ("", "empty"),
        ("1,2,3\n4,5,6\n7,8", "line 3: 2 values, not 3"),
        ("a,1,9,3\nb,4,5,6\nc,7,,", "line 3, value 3"),
        ("oops,2,3\n4,9,6\n7,8,9", "line 1, value 1"),
        ("1,9,3\n4,5,6\nn/a,n/a,n/a", "line 3, value 1"),
        ("1,9,NA\n4,5,NA", "line 1, value 3"),
        ("1 234,5;2;9\n2 000,5;3;4", "line 1, value 1.*--columns"),
        ("1,9,5%\n4,5,6%", "line 1, value 3"),
        ("a,1,9\nb,4,5\nTotal,5,14", "--rows :2"),
        ("1,a,3\n2,b,4", "line 1, value 2"),
        ("1,2,true\n3,null,4\n5,6,7", "line 1, value 3"),
    ],
)
def test_ambiguous_text_raises_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(sf.InputError, match=message):
        read_array(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("unit", [1, 1 - 2j])
def test_write_array_round_trips(tmp_path, rng, suffix, unit):
    array = rng.standard_normal((3, 4)) * unit
    write_array(tmp_path / f"a{suffix}", array)
    np.testing.assert_array_equal(read_array(tmp_path / f"a{suffix}"), array)


def test_sparse_and_named_archive_entries(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"A": scipy.sparse.csc_array(TABLE), "Y": [1, 2]})
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(TABLE))
    for path in (f"{tmp_path}/a.mat:A", tmp_path / "a.npz"):
        np.testing.assert_array_equal(read_array(path), TABLE)
    with pytest.raises(sf.InputError, match="holds A, Y; name one"):
        read_array(tmp_path / "a.mat")


def test_pickled_and_truncated_npy_files_raise(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("objects.npy", "huge.npy"):
        with pytest.raises(sf.InputError, match="not a readable"):
            read_array(tmp_path / name)


@settings(max_examples=200)
@given(
    st.sampled_from(["a.lp", "a.txt"]),
    st.binary(max_size=60) | st.text('0123456789 .,;-e"\n\tj²a', max_size=60).map(str.encode),
)
def test_any_lights_file_parses_or_raises_input_error(scratch, name, content):
    (scratch / name).write_bytes(content)
    try:
        assert read_lights(scratch / name)[0].ndim == 2
    except sf.InputError as error:
        assert name in str(error)  # noqa: PT017


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_row_labels_are_written_as_escaped_text(cli, solver, matrix, rng, encoding):
    labels = ["Blätter à 20 °C", "=1+1", 'a "b", c']
    x = draw_sparse_signals(rng, 3, 80, 3)
    cells = [
        ['"{}"'.format(a.replace('"', '""')), *map(str, y)]
        for a, y in zip(labels, x @ matrix.T, strict=True)
    ]
    header = ["sample", *map(str, range(400, 800, 10))]
    Path("y.csv").write_text("\n".join(map(",".join, [header, *cells])), encoding)
    solver.save("m.sfold")
    cli("solve m.sfold y.csv -o x.csv --errors e.csv")
    with Path("x.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == [labels[0], "'=1+1", labels[2]]
    assert compute_nmse_db(np.array([row[1:] for row in rows], float), x) < -80
    assert read_array("e.csv").shape == (3, 1)


@given(arrays.arrays(st.sampled_from(["f4", "f8"]), (1, 5)), st.sampled_from([".csv", ".txt"]))
def test_any_float_round_trips_through_text(scratch, array, suffix):
    write_array(scratch / f"a{suffix}", array)
    np.testing.assert_array_equal(read_array(scratch / f"a{suffix}").astype(array.dtype), array)


def test_one_column_with_decimal_commas(tmp_path):
    (tmp_path / "a.csv").write_text("-2,6\n2,02\n7\n")
    np.testing.assert_array_equal(read_array(tmp_path / "a.csv"), [[-2.6], [2.02], [7]])


@pytest.mark.parametrize(
    "axis",
    [
        np.linspace(400, 510, 12),
        np.linspace(0.4, 0.9, 12),
        np.linspace(4000, 600, 12),
        [0.44, 0.49, 0.56, 0.66, 0.7, 0.74, 0.78, 0.84, 0.86, 0.94, 1.6, 2.2],
        [400, 410, 420, 430, 440, 450, 445, 455, 465, 475, 485, 495],
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".mat"])
def test_axis_row_or_column_requires_a_selection(tmp_path, axis, suffix):
    path, table = tmp_path / f"a{suffix}", np.vstack([axis, SPECTRA])
    for option, array in (("rows", table), ("columns", table.T)):
        write_array(path, array)
        with pytest.raises(sf.InputError, match=f"--{option} 2:"):
            read_array(path)
        np.testing.assert_array_equal(read_array(path, **{option: "1:"}), array)
        assert read_array(path, **{option: "2:"}).sum() == pytest.approx(SPECTRA.sum())


@pytest.mark.parametrize(
    "matrix",
    [
        np.exp(-((np.arange(30)[:, None] - np.arange(30)) ** 2) / 50),
        np.exp(-np.arange(30)[:, None] / np.geomspace(3, 300, 20)),
        scipy.fft.dct(np.eye(32), axis=0, norm="ortho")[1:],
        np.tril(np.ones((9, 9))),
        np.arange(20.0).reshape(4, 5),
    ],
)
def test_smooth_matrices_are_not_detected_as_axes(tmp_path, matrix):
    write_array(tmp_path / "a.csv", matrix)
    np.testing.assert_array_equal(read_array(tmp_path / "a.csv"), matrix)


def test_options_select_rows_and_columns(cli, side_solver, matrix, rng):
    x = draw_sparse_signals(rng, 2, 80, 3)
    side_solver.save("m.sfold")
    np.savetxt("y.txt", np.c_[400:440, matrix @ x.T], header="nm a b", comments="")
    np.savetxt("w.txt", np.vstack([np.arange(80), x]))
    command = "solve m.sfold y.txt --side w.txt -o x.txt"
    assert "--columns 2:" in cli(command, 1)
    assert "--transpose" in cli(f"{command} --columns 2:", 1)
    assert "--rows w.txt=2:" in cli(f"{command} --columns 2: --transpose", 1)
    cli(f"{command} --columns 2: --transpose --rows w.txt=2:")
    assert compute_nmse_db(read_array("x.txt"), x) < -80
    assert Path("x.txt").read_text().startswith('"a" ')
    cli(f"{command} --columns 3 --rows w.txt=3")
    assert compute_nmse_db(read_array("x.txt")[0], x[1]) < -80
    assert "no range" in cli(f"{command} --columns 0:", 1)
    assert "no input" in cli(f"{command} --columns z.txt=2:", 1)


def test_workbook_sheet_selection(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Run 1")
    for row in (["gain", 2], [], [None, "when", "a", "b", "c"]):
        sheet.append(row)
    for row in TABLE:
        sheet.append([None, datetime.date(2027, 1, 2), *row])
    book.save(tmp_path / "a.xlsx")
    np.testing.assert_array_equal(read_array(tmp_path / "a.xlsx"), TABLE)
    book.create_sheet("Run 2").append([7, 8])
    book.save(tmp_path / "a.xlsx")
    np.testing.assert_array_equal(read_array(f"{tmp_path}/a.xlsx:Run 2"), [[7, 8]])
    with pytest.raises(sf.InputError, match="holds Run 1, Run 2"):
        read_array(tmp_path / "a.xlsx")


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab_struct_fields_keep_their_class(tmp_path, version):
    cube = np.arange(24, dtype="i2").reshape(2, 3, 4)
    run = {"Y": np.array(TABLE), "deep": {"z": np.array(TABLE) * 1j, "cube": cube}, "rate": 5.0}
    path = tmp_path / "a.mat"
    hdf5storage.savemat(
        str(path), {"run": run, "note": "text"}, format=version, store_python_metadata=False
    )
    for name, expected in (("run.Y", run["Y"]), ("z", run["deep"]["z"]), ("run.deep.cube", cube)):
        np.testing.assert_array_equal(read_array(f"{path}:{name}"), expected, strict=True)
    with pytest.raises(sf.InputError, match="name one"):
        read_array(path)


def test_matlab_doubles_that_are_stored_as_integers(tmp_path):
    path, huge = tmp_path / "a.mat", scipy.sparse.csc_array((10**5, 10**5))
    scipy.io.savemat(path, {"T": np.array([[7, 3], [1, 9]], "u1"), "S": huge})
    data = bytearray(path.read_bytes())
    data[144] = 6  # the first array's class, from uint8 to double
    path.write_bytes(data)
    np.testing.assert_array_equal(
        read_array(f"{path}:T"), np.array([[7.0, 3], [1, 9]]), strict=True
    )


def test_hdf5_and_matrix_market(tmp_path):
    stored = scipy.sparse.csc_array(TABLE)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/Y"], file["scan/rate"], file["note"] = TABLE, 5.0, "text"
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_group("S").attrs.update(MATLAB_class="double", MATLAB_sparse=2)
        file["S/data"], file["S/ir"], file["S/jc"] = stored.data, stored.indices, stored.indptr
        file.create_dataset("huge", (10**6, 10**6), "f8", chunks=(9, 9))
        file.create_dataset("outside", (4,), "u1", external=[(tmp_path / "a.h5", 0, 4)])
    scipy.io.mmwrite(tmp_path / "a.mtx", stored)
    for name in ("a.h5", "a.h5:/scan/Y", "b.h5:S", "a.mtx"):
        np.testing.assert_array_equal(read_array(tmp_path / name), TABLE)
    for name, message in (("huge", "the limit is"), ("outside", "in other files")):
        with pytest.raises(sf.InputError, match=message):
            read_array(tmp_path / f"b.h5:{name}")


@pytest.mark.parametrize(("name", "message"), [("a.json", r"use \.npy, "), ("a.mat", "Octave")])
def test_unsupported_formats_raise(tmp_path, name, message):
    (tmp_path / name).write_text("# Created by Octave\n1 2\n3 4\n")
    with pytest.raises(sf.InputError, match=message):
        read_array(tmp_path / name)


def test_text_peak_memory_is_below_three_times_the_file_size(tmp_path):
    np.savetxt(tmp_path / "a.csv", draw_gaussian_matrix(2000, 250), "%.7g", ",")
    read_array(tmp_path / "a.csv")  # warms up the imports
    tracemalloc.start()
    read_array(tmp_path / "a.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * (tmp_path / "a.csv").stat().st_size


LIGHTS = build_dome_lights(6)
AZIMUTH, ELEVATION = np.arctan2(LIGHTS[:, 1], LIGHTS[:, 0]), np.arcsin(LIGHTS[:, 2])


@pytest.mark.parametrize(
    ("name", "header", "columns"),
    [
        ("a.csv", "y,x,z", LIGHTS[:, [1, 0, 2]]),
        ("a.txt", "# Lz (mm) Lx (mm) Ly (mm)", LIGHTS[:, [2, 0, 1]]),
        ("a.csv", "led,azimuth,elevation", np.c_[1:7, np.degrees([AZIMUTH, ELEVATION]).T]),
        ("a.csv", "Zenith [rad],Azimuth [rad]", np.c_[np.pi / 2 - ELEVATION, AZIMUTH]),
        ("a.txt", "6", LIGHTS),
        ("a.lp", "6", LIGHTS),
    ],
)
def test_light_file_variants_give_the_same_directions(tmp_path, name, header, columns):
    delimiter = "," if name.endswith("csv") else " "
    np.savetxt(tmp_path / name, columns, delimiter=delimiter, header=header, comments="")
    directions, names = read_lights(tmp_path / name)
    np.testing.assert_allclose(directions, LIGHTS, atol=1e-12)
    assert names is None


@pytest.mark.parametrize(
    ("header", "message"), [("r,theta,phi", "conventions"), ("7", "announces 7")]
)
def test_ambiguous_light_file_raises(tmp_path, header, message):
    np.savetxt(tmp_path / "a.csv", LIGHTS, delimiter=",", header=header, comments="")
    with pytest.raises(sf.InputError, match=message):
        read_lights(tmp_path / "a.csv")


@pytest.mark.parametrize("footer", ["", "End of run\n", "\n# checked\n"])
def test_long_table_ignores_its_footer(footer, rng, tmp_path):
    values, path = rng.standard_normal((500, 2)), tmp_path / "trace.csv"
    lines = "".join(f"{a!r};{b!r}\r\n" for a, b in values.tolist())
    path.write_bytes(f"\ufeffGain: 3\n\nleft;right\n{lines}{footer}".encode())
    assert np.array_equal(sf.read_array(path), values)


@pytest.mark.parametrize("invalid_row", ["1.5;", "1.5;2.5;3.5", "1.5;n/a", "1.5;2,500"])
def test_invalid_row_after_the_head_raises_with_its_line(invalid_row, tmp_path):
    (tmp_path / "trace.csv").write_text("0.5;0.25\n" * 300 + f"{invalid_row}\n" + "0.5;0.25\n" * 9)
    with pytest.raises(sf.InputError, match="line 301"):
        sf.read_array(tmp_path / "trace.csv")


def test_packed_netcdf_values_are_unpacked(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["y"] = np.array([[10, -99, 30]], "h")
        file["y"].attrs.update(scale_factor=0.5, add_offset=100, _FillValue=-99)
    assert np.array_equal(read_array(tmp_path / "a.h5"), [[105, np.nan, 115]], equal_nan=True)


def test_text_output_holds_non_finite_values(tmp_path):
    values = np.array([[1.5, np.inf, np.nan], [-np.inf, 0, 2]])
    write_array(tmp_path / "a.csv", values)
    assert np.array_equal(np.loadtxt(tmp_path / "a.csv", delimiter=","), values, equal_nan=True)


def test_unknown_encoding_raises(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"1,2\n\x81\x8d\x90,4\n5")
    with pytest.raises(sf.InputError, match="not text in UTF-8"):
        read_array(tmp_path / "a.csv")


@given(st.lists(st.booleans(), min_size=3, max_size=8), st.booleans(), st.sampled_from(",;\t"))
def test_no_missing_row_is_dropped_silently(scratch, is_missing, has_labels, delimiter):
    values = np.where(np.c_[is_missing], np.nan, SPECTRA.reshape(-1, 2)[: len(is_missing)])
    rows = [["" if np.isnan(value) else str(value) for value in row] for row in values]
    rows = [[f"site {index}"] * has_labels + row for index, row in enumerate(rows)]
    lines = map(delimiter.join, [["site"] * has_labels + ["u", "v"], *rows])
    (scratch / "a.csv").write_text("\n".join(lines))
    valid_count = [*is_missing, True].index(True)
    is_only_trailing = not has_labels and valid_count and all(is_missing[valid_count:])
    if valid_count == len(values) or is_only_trailing:
        np.testing.assert_array_equal(read_array(scratch / "a.csv"), values[:valid_count])
    else:
        with pytest.raises(sf.InputError, match=r"line \d|no numbers"):
            read_array(scratch / "a.csv")


def test_numeric_labels_after_the_head_stay_labels(tmp_path, rng):
    values, labels = rng.standard_normal((300, 2)), [f"s{index}" for index in range(300)]
    labels[250], labels[299] = "1e5", "42"
    lines = (f"{label},{u!r},{v!r}" for label, (u, v) in zip(labels, values.tolist(), strict=True))
    (tmp_path / "a.csv").write_text("\n".join(lines))
    table = read_table(tmp_path / "a.csv")
    np.testing.assert_array_equal(table.values, values)
    assert table.labels == [(label,) for label in labels]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 9], [], [4, 5]], "line 2: the row is empty"),
        ([[1, 9], [4, 5], ["=A1", "=B1"]], "line 3, value 1: 'formula without"),
        ([["=A2", "=B2"], [1, 9], [4, 5]], "line 1, value 1: 'formula without"),
        ([[1, 9, "=A1"], [4, 5, "=A2"]], "line 1, value 3: 'formula without"),
    ],
)
def test_workbook_gaps_raise_with_their_line(tmp_path, rows, message):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(sf.InputError, match=message):
        read_array(tmp_path / "a.xlsx")


def test_workbook_formulas_give_their_stored_values(tmp_path):
    book = openpyxl.Workbook()
    for row in ([], [1, 9], [4, "=A2+4"], [7, 2]):
        book.active.append(row)
    book.save(tmp_path / "unevaluated.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "unevaluated.xlsx") as source,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>5</v>", source.read(name)))
    np.testing.assert_array_equal(read_array(tmp_path / "a.xlsx"), [[1, 9], [4, 5], [7, 2]])


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"_Unsigned": "true", "scale_factor": 0.5, "_FillValue": np.int16(-1)}),
        ("i2", {"_Unsigned": "true", "valid_range": np.array([8, -2], "i2")}),
        ("i2", {"missing_value": np.array([7, -1], "i2"), "add_offset": np.float32(2.5)}),
        ("i2", {"scale_factor": np.float32(0.1), "valid_min": np.int16(0)}),
        ("i1", {"_Unsigned": "true"}),
        ("f4", {"missing_value": np.float32(7), "valid_max": np.float32(99)}),
        ("f8", {}),
    ],
)
def test_netcdf_matches_the_netcdf4_library(tmp_path, file_format, dtype, attributes):
    attributes = dict(attributes)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=file_format) as file:
        for name, size in (("pixel", 3), ("band", 2)):
            file.createDimension(name, size)
        file.createVariable("band", "f8", ["band"])[:] = [450, 550]
        fill_value = attributes.pop("_FillValue", None)
        variable = file.createVariable("y", dtype, ["pixel", "band"], fill_value=fill_value)
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:2] = [[100, -100], [-1, 7]]
        if dtype == "i1":  # bytes have no default fill value
            variable[2] = 1
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        expected = file["y"][:].astype(float).filled(np.nan)
    np.testing.assert_allclose(read_array(tmp_path / "a.nc"), expected, rtol=1e-6)


def test_octave_hdf5_variables(tmp_path):
    def create_variable(parent, name, type_name):
        group = parent.create_group(name)
        group.attrs["OCTAVE_NEW_FORMAT"], group["type"] = np.uint8(1), np.bytes_(type_name)
        return group

    stored = scipy.sparse.csc_array(TABLE)
    with h5py.File(tmp_path / "a.mat", "w") as file:
        create_variable(file, "A", "matrix")["value"] = np.transpose(TABLE)
        create_variable(file, "note", "string")["value"] = np.frombuffer(b"text", "i1")[:, None]
        fields = create_variable(file, "run", "scalar struct").create_group("value")
        create_variable(fields, "Y", "matrix")["value"] = np.transpose(TABLE)
        parts = create_variable(file, "S", "sparse matrix").create_group("value")
        parts.update(nr=2, nc=3, nz=6, data=stored.data[:, None])
        parts.update(cidx=stored.indptr[:, None], ridx=stored.indices[:, None])
    for name in ("A", "run.Y", "S"):
        np.testing.assert_array_equal(read_array(f"{tmp_path}/a.mat:{name}"), TABLE)
    with pytest.raises(sf.InputError, match=r"holds A, S, run\.Y; name one"):
        read_array(tmp_path / "a.mat")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("columns", [[0], [0, 1], [5]])
def test_titled_empty_column_is_nan(tmp_path, suffix, index, columns):
    frame = pd.DataFrame(SPECTRA, list("vwxyz"), [f"B{i}" for i in range(12)], copy=True)
    frame.iloc[:, columns] = np.nan
    annotated = frame.assign(B12=np.nan, notes=np.nan)
    write = annotated.to_csv if suffix == ".csv" else annotated.to_excel
    write(path := tmp_path / f"y{suffix}", index=index)
    np.testing.assert_allclose(read_array(path), frame)
    assert read_table(path).titles == list(frame.columns)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('""\n1.5\n-2\n4\n', 1),
        ('y\n1.5\n-2\n""\n', 4),
        (",a,b,c\noak,1.5,-2,3\nash,4,5,1\nsweet chestnut tree,,,7\n", 4),
    ],
)
def test_gap_in_the_first_or_last_row_raises(tmp_path, text, line):
    (tmp_path / "y.csv").write_text(text)
    with pytest.raises(sf.InputError, match=f"line {line}"):
        read_array(tmp_path / "y.csv")


def test_empty_row_above_labeled_rows_is_skipped(tmp_path):
    titles = pd.MultiIndex.from_product([["leaf"], list("abc")])
    pd.DataFrame(TABLE, ["oak", "ash"], titles).to_excel(tmp_path / "y.xlsx")
    np.testing.assert_array_equal(read_array(tmp_path / "y.xlsx"), TABLE)


def test_unsorted_wavelength_row_raises_but_a_large_feature_does_not(tmp_path):
    table = np.vstack([[490, 842, 560, 665, 705], SPECTRA[:, :5]])
    np.savetxt(path := tmp_path / "y.txt", table)
    with pytest.raises(sf.InputError, match="--rows 2:"):
        read_array(path)
    np.savetxt(path, table.T)
    np.testing.assert_array_equal(read_array(path), table.T)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_64BIT"])
def test_netcdf_coordinates_are_labels_and_not_data(tmp_path, file_format):
    sites, wavelengths = ["Zürich", *"abcd"], np.arange(400.5, 412)
    coordinates = {"site": sites, "wavelength": ("band", wavelengths), "lat": ("site", range(5))}
    array = xr.DataArray(SPECTRA, coordinates, ("site", "band"), "Y")
    array.to_netcdf(tmp_path / "y.nc", format=file_format)
    table = read_table(tmp_path / "y.nc")
    assert table.labels == [(site,) for site in sites]
    np.testing.assert_array_equal(np.array(table.titles, float), wavelengths)
    np.testing.assert_array_equal(table.values, SPECTRA)


@pytest.mark.parametrize("name", ["scan/Y", "hard", "soft"])
def test_hdf5_links_name_their_dataset(tmp_path, name):
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file["scan/Y"], file["soft"] = TABLE, h5py.SoftLink("/scan/Y")
        file["hard"] = file["scan/Y"]
    np.testing.assert_array_equal(read_array(f"{tmp_path}/y.h5:{name}"), TABLE)


def test_hdf5_dataset_with_a_broken_dimension_scale_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, h5py.File(tmp_path / "b.h5", "w") as copy:
        file["Y"], file["wavelength"] = TABLE, [400, 500, 600]
        file["wavelength"].make_scale()
        file["Y"].dims[1].attach_scale(file["wavelength"])
        file.copy("Y", copy)
        del file["wavelength"]
    for name in ("a.h5", "b.h5"):
        np.testing.assert_array_equal(read_array(tmp_path / name), TABLE)

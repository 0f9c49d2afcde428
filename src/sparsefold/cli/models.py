"""`sparsefold demo`, `info`, `export` and `reproduce`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparsefold.cli import common
from sparsefold.cli.outputs import require_writable
from sparsefold.common.extras import report_missing_extras

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "sample"


def run_demo(output: common.Output = Path("demo.png"), as_json: common.Json = False) -> None:
    """Recover a satellite's near-infrared band from a quarter of the measurements and RGB.

    Example: sparsefold demo -o demo.png
    """
    from sparsefold.files.image_output import require_storable, write_image
    from sparsefold.files.images import read_image
    from sparsefold.imaging import compare

    require_storable(output, "uint8")
    require_writable([output], SAMPLE_DIRECTORY.iterdir())
    model = common.load_model("nir-compress-25", "imaging")
    nir, rgb = (read_image(SAMPLE_DIRECTORY / f"scene_{band}.png") for band in ("nir", "rgb"))
    comparison, y = compare(model, nir, rgb), model.measure(nir)
    start_time = time.perf_counter()
    model.recover(y, rgb)
    metrics = comparison.scores() | {"seconds": time.perf_counter() - start_time}
    write_image(output, comparison.picture())
    common.print_report(
        as_json,
        metrics,
        f"Recovered {nir.shape[0]}×{nir.shape[1]} near-infrared pixels from a quarter as many"
        f" measurements in {metrics['seconds']:.2f} s.\n"
        f"PSNR {metrics['psnr']:.2f} dB; a linear decoder {metrics['baseline_psnr']:.2f} dB.\n"
        f"Wrote {output}.\n"
        "Contains modified Copernicus Sentinel data.",
    )


def describe_model(name: common.ModelName, as_json: common.Json = False) -> None:
    """Describe a model.

    Example: sparsefold info nir-compress-25
    """
    from sparsefold.loading import load

    model = load(name)
    matrix = {} if model.file.job == "reconstruction" else {"matrix": list(model.matrix.shape)}
    properties = {"job": model.file.job} | matrix | asdict(model.settings)
    lines = [f"{key}: {value}" for key, value in properties.items() if value not in (None, "")]
    common.print_report(as_json, properties, "\n".join(lines))


def export_model(name: common.ModelName, output: common.Output) -> None:
    """Write a model as an ONNX file that needs only ONNX Runtime, for any batch size.

    Example: sparsefold export radar.sfold -o radar.onnx
    """
    from sparsefold.loading import load, locate_model

    require_writable([output], [locate_model(name)])
    load(name).export(output)


def reproduce_experiment(
    name: Annotated[
        str,
        Argument(
            help="lesita-table1, lesita-table2, ebt-convergence, ebt-adaptivity or ebt-photometric."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="A directory for tables and plots.")],
    data: Annotated[
        Path | None, Option(help="RGB-NIR pairs for lesita-table2; the bunny for ebt-photometric.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="A reduced run of about a minute.")] = False,
    seed: common.Seed = 0,
    device: common.TrainingDevice = "cpu",
    as_json: common.Json = False,
) -> None:
    """Train and evaluate one of the papers' experiments. Run it again to resume.

    Example: sparsefold reproduce lesita-table1 -o table1
    """
    with report_missing_extras("papers"):
        from sparsefold.papers import run_experiment

    tables = run_experiment(name, output, data=data, quick=quick, seed=seed, device=device)
    text = "\n".join(table.format_markdown() for table in tables)
    common.print_report(as_json, {table.name: asdict(table) for table in tables}, text)

"""The `sparsefold image` commands: train, measure, recover and evaluate."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from sparsefold.cli import common
from sparsefold.cli.inputs import Columns, Inputs, Rows, is_array_file
from sparsefold.cli.outputs import manage_checkpoint, require_writable
from sparsefold.cli.rasters import (
    Depth,
    Fill,
    Nodata,
    get_dtype_name,
    require_image_path,
    write_image_output,
)
from sparsefold.common.validation import require
from sparsefold.loading import locate_model

if TYPE_CHECKING:
    from sparsefold.files.raster import Raster
    from sparsefold.imaging.block_model.model import ImageModel

app = Typer(no_args_is_help=True, help="Recover an image from its measurements and a guide.")

Directory = Annotated[
    Path, Argument(metavar="DIR", help="A directory of images, searched recursively.")
]
Target = Annotated[str, Option(help="A pattern for the targets' file names, such as '*_nir.*'.")]
Guide = Annotated[str | None, Option(help="A pattern for the guides' file names.")]
Mask = Annotated[Path | None, Option(help="For inpainting: white where a pixel is valid.")]
Noise = Annotated[
    float | None, Option(help="Noise standard deviation, as a fraction of the image's range.")
]


@app.command("train")
def train_model(
    directory: Directory,
    output: common.Output,
    target: Target = "*",
    guide: Guide = None,
    task: Annotated[str | None, Option(help="compress, upsample, denoise or inpaint.")] = None,
    operator: Annotated[
        str | None, Option(help="A matrix file (m, n): fine-tune `reconstruct`'s network for it.")
    ] = None,
    shape: Annotated[
        str | None, Option(help="With --operator: height and width, as 64,64.")
    ] = None,
    method: Annotated[str | None, Option(help="lesita for the paper's patch model.")] = None,
    ratio: Annotated[float | None, Option(help="Measurements per pixel (default: 0.25).")] = None,
    block: Annotated[int | None, Option(help="Block side length (default: 16).")] = None,
    binary: Annotated[bool, Option("--binary", help="Learn a matrix of ±1.")] = False,
    matrix: Annotated[str | None, Option(help="A fixed sensing matrix, (m, block²).")] = None,
    factor: Annotated[int | None, Option(help="Upsampling factor (default: 4).")] = None,
    noise: Noise = None,
    missing: Annotated[float | None, Option(help="Fraction of pixels to inpaint.")] = None,
    coupling: Annotated[str, Option(help="LeSITA's autoencoder loss, a or b.")] = "a",
    layers: Annotated[int | None, Option(help="Unrolled layers (default: 7).")] = None,
    width: Annotated[int | None, Option(help="Channels of the codes (default: 32).")] = None,
    start: Annotated[str | None, Option(help="A model to fine-tune.")] = None,
    minutes: common.Minutes = None,
    steps: common.Steps = None,
    learning_rate: Annotated[float | None, Option(help="The default depends on --method.")] = None,
    description: Annotated[str, Option(help="Stored in the model, such as a data credit.")] = "",
    rows: Rows = None,
    columns: Columns = None,
    seed: common.Seed = 0,
    device: common.TrainingDevice = "cpu",
    as_json: common.Json = False,
) -> None:
    """Train an image model, for 10 minutes by default. Run it again to resume.

    Example: sparsefold image train scenes --target '*_nir.*' --guide '*_rgb.*' -o nir.sfold
    """
    from sparsefold import imaging
    from sparsefold.cli.acquisitions import parse_shape
    from sparsefold.cli.problem import read_matrix
    from sparsefold.files.directories import find_pairs
    from sparsefold.files.model_file import require_same_kind

    require(
        matrix or operator or not (rows or columns),
        "--rows and --columns select from --matrix or --operator; pass either, or omit them",
    )
    require(
        not operator or is_array_file(operator),
        f"--operator is {operator}; pass a matrix file or, for other operators, call"
        " sparsefold.imaging.train(pairs, operator=A) in Python",
    )
    require(shape or not operator, "--operator needs the image's size; add --shape, as in 64,64")
    inputs = Inputs([matrix, operator], rows, columns)
    job = "reconstruction" if operator else "imaging"
    images = chain(*find_pairs(directory, target, guide))
    require_writable([output], [*inputs.paths, start and locate_model(start), *images])
    require_same_kind(output, job)
    pairs = (pair for _, pair in imaging.read_pairs(directory, target, guide))
    with manage_checkpoint(output) as checkpoint:
        model = imaging.train(
            pairs,
            task,
            operator=read_matrix(inputs, operator).values if operator else None,
            shape=parse_shape(shape),
            method=method,
            ratio=ratio,
            block=block,
            binary=binary,
            matrix=inputs.read_table(matrix).values if matrix else None,
            factor=factor,
            noise=noise,
            missing=missing,
            coupling=coupling,
            layers=layers,
            width=width,
            start=common.load_model(start, job) if start else None,
            minutes=minutes,
            steps=steps,
            learning_rate=learning_rate,
            seed=seed,
            device=device,
            checkpoint=checkpoint,
            description=description,
        )
        model.save(output)
    score = model.settings.validation_db
    key, unit = ("validation_db", "dB of relative error") if operator else ("validation_psnr", "dB")
    common.print_report(as_json, {key: score}, f"Wrote {output}: {score} {unit} on validation.")


@app.command("measure")
def measure_image(
    name: common.ModelName,
    image: Annotated[Path, Argument(help="A single-band image.")],
    output: common.Output,
    mask: Mask = None,
    noise: Noise = None,
    nodata: Nodata = None,
    rows: Rows = None,
    columns: Columns = None,
    seed: common.Seed = 0,
) -> None:
    """Simulate the instrument: block measurements as .npz, or else a degraded image.

    Example: sparsefold image measure nir-compress-25 nir.png -o y.npz
    """
    model: ImageModel = common.load_model(name, "imaging")
    inputs = Inputs([image, mask], rows, columns)
    require_writable([output], [locate_model(name), *inputs.paths])
    is_compression = not model.task.measures_pixels
    require(
        not is_compression or output.suffix.lower() == ".npz",
        f"--output is {output}, but block measurements need the suffix .npz",
    )
    target = _read_single_band(inputs, image, nodata)
    valid_mask = inputs.read_raster(mask, mask=True).pixels if mask else None
    y = model.measure(target.apply_mask(), valid_mask, noise=noise, seed=seed)
    if is_compression:
        y.placement, y.bands = target.placement, target.bands
        y.save(output)
    else:
        placement = target.placement.rescale(1 / model.settings.block)
        write_image_output(
            output, y, replace(target, placement=placement), get_dtype_name(target.pixels)
        )


@app.command("recover")
def recover_image(
    name: common.ModelName,
    measurements: Annotated[Path, Argument(help="A .npz from `measure`, or a degraded image.")],
    output: common.Output,
    guide: Annotated[Path | None, Option(help="Gray or RGB, at the size of the result.")] = None,
    mask: Mask = None,
    depth: Depth = None,
    nodata: Nodata = None,
    fill: Fill = False,
    rows: Rows = None,
    columns: Columns = None,
    device: common.Device = None,
) -> None:
    """Recover an image.

    Example: sparsefold image recover nir-compress-25 y.npz --guide rgb.png -o nir.png
    """
    from sparsefold.common.image_validation import convert_to_image
    from sparsefold.files.measurements import Measurements
    from sparsefold.files.raster import Raster
    from sparsefold.imaging.alignment import match_orientation

    model: ImageModel = common.load_model(name, "imaging")
    inputs = Inputs([measurements, guide, mask], rows, columns)
    require_writable([output], [locate_model(name), *inputs.paths])
    if not model.task.measures_pixels:
        is_archive = measurements.suffix.lower() == ".npz"
        y = (
            Measurements.read(measurements)
            if is_archive
            else inputs.read_raster(measurements).pixels
        )
        source = (
            Raster(y, placement=y.placement, bands=y.bands)
            if isinstance(y, Measurements)
            else Raster(y)
        )
        input_depth = getattr(y, "image_type", None) or "float32"
    else:
        source = _read_single_band(inputs, measurements, nodata)
        source = replace(source, placement=source.placement.rescale(model.settings.block))
        y, input_depth = source.apply_mask(), get_dtype_name(source.pixels)
    require_image_path(output, depth or input_depth)
    guide_pixels = None
    valid_mask = inputs.read_raster(mask, mask=True).pixels if mask else None
    if guide:
        guide_raster = inputs.read_raster(guide)
        convert_to_image(guide_raster.pixels, str(guide), allow_color=True, finite=False)
        guide_pixels = guide_raster.apply_mask()
        guide_orientation = guide_raster.placement.orientation
        target_orientation = source.placement.orientation
        if guide_orientation != target_orientation:
            guide_pixels = match_orientation(
                guide_pixels,
                guide_orientation,
                model.baseline(y, mask=valid_mask),
                target_orientation,
            )
        elif not source.placement.geotags:
            source = replace(source, placement=guide_raster.placement)
    image = model.recover(y, guide_pixels, mask=valid_mask, fill=fill, device=device)
    write_image_output(
        output, image, source, depth or input_depth, converted=depth not in (None, input_depth)
    )


@app.command("evaluate")
def evaluate_model(
    name: common.ModelName,
    directory: Directory,
    target: Target = "*",
    guide: Guide = None,
    crop: Annotated[
        int | None, Option(min=1, help="Score only a central square of this size.")
    ] = None,
    pictures: Annotated[Path | None, Option(help="A directory for comparison pictures.")] = None,
    as_json: common.Json = False,
) -> None:
    """Degrade and recover each image, and print PSNR and SSIM beside the baseline's.

    Example: sparsefold image evaluate nir.sfold scenes --target '*_nir.*' --guide '*_rgb.*'
    """
    from statistics import fmean

    from sparsefold.files.directories import find_pairs
    from sparsefold.files.image_output import write_image
    from sparsefold.imaging import compare, read_pairs

    model: ImageModel = common.load_model(name, "imaging")
    if pictures:
        pairs = find_pairs(directory, target, guide)
        outputs = [pictures / f"{path.relative_to(directory)}.comparison.png" for path, _ in pairs]
        require_writable(outputs, [*chain(*pairs)])
    rows: list[dict[str, Any]] = []
    for image_name, pair in read_pairs(directory, target, guide):
        comparison = compare(model, *pair, crop)
        rows.append({"name": image_name} | comparison.scores())
        if pictures:
            write_image(pictures / f"{image_name}.comparison.png", comparison.picture())
    mean = {key: fmean(row[key] for row in rows) for key in rows[0] if key != "name"}
    baseline, name_width = model.task.baseline, max(4, *(len(row["name"]) for row in rows))
    row_format = "{name:{name_width}}  {psnr:6.2f}  {ssim:6.4f}"
    row_format += "    {baseline_psnr:6.2f}  {baseline_ssim:6.4f}"
    lines = [
        f"{'':{name_width}}  {'recovered':18}{baseline}",
        f"{'':{name_width}}" + "    PSNR    SSIM  " * 2,
    ]
    lines += [
        row_format.format(name_width=name_width, **row) for row in [*rows, {"name": "mean"} | mean]
    ]
    common.print_report(
        as_json, {"baseline": baseline, "images": rows, "mean": mean}, "\n".join(lines)
    )


def _read_single_band(inputs: Inputs, path: Path, nodata: float | None) -> Raster:
    from sparsefold.common.image_validation import convert_to_image

    raster = inputs.read_raster(path)
    pixels = convert_to_image(raster.pixels, str(path), finite=False)
    return replace(raster, pixels=pixels, nodata=raster.nodata if nodata is None else nodata)

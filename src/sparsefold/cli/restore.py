"""`sparsefold restore`."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Argument, Option

from sparsefold.cli import common, stacks
from sparsefold.cli.inputs import Columns, Inputs, Rows
from sparsefold.cli.outputs import require_writable
from sparsefold.cli.rasters import (
    Depth,
    Nodata,
    get_dtype_name,
    require_image_path,
    write_image_output,
)
from sparsefold.common.validation import require, require_size


class RestoreRequest(NamedTuple):
    inputs: Inputs
    guides: list[str]
    output: Path
    error_map: Path | None
    nodata: float | None
    depth: str | None
    options: dict[str, Any]  # of `compute_restoration`
    as_json: bool
    strict: bool


def restore_images(
    degraded: Annotated[str, Argument(help="An image, or a NIfTI or DICOM volume.")],
    output: common.Output,
    guide: Annotated[
        list[str] | None, Option(help="An aligned image of the scene. Repeat it for more bands.")
    ] = None,
    kernel: Annotated[str | None, Option(help="The blur, as an array or an image.")] = None,
    nodata: Nodata = None,
    depth: Depth = None,
    method: stacks.Method = None,
    model: stacks.Model = None,
    noise: stacks.Noise = None,
    nonnegative: stacks.Nonnegative = False,
    error_map: stacks.ErrorMap = None,
    strict: common.Strict = False,
    rows: Rows = None,
    columns: Columns = None,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Remove noise from an image, fill its missing pixels and, with --kernel, undo its blur.

    Example: sparsefold restore noisy.tif --guide rgb.jpg -o clean.tif
    """
    from sparsefold.files import medical

    guides = guide or []
    inputs = Inputs([degraded, *guides, kernel, model], rows, columns)
    require_writable([output, error_map], inputs.paths)
    options = stacks.build_options(
        model, noise=noise, nonnegative=nonnegative, method=method, device=device
    )
    options["kernel"] = inputs.read_raster(kernel).pixels if kernel else None
    is_volume = medical.detect_format(degraded) or Path(degraded).is_dir()
    is_volume = is_volume or medical.is_nifti_path(output)
    restore_file = _restore_volume if is_volume else _restore_raster
    restore_file(
        RestoreRequest(inputs, guides, output, error_map, nodata, depth, options, as_json, strict)
    )


def _restore_raster(request: RestoreRequest) -> None:
    from sparsefold.imaging.reconstruction.imaging_operator import MAX_VALUES
    from sparsefold.imaging.reconstruction.restore import compute_restoration
    from sparsefold.imaging.upsampling.raster_pairs import read_aligned_guide

    inputs, guides, output, error_map, nodata, depth, options, as_json, strict = request
    start_time, path = time.perf_counter(), inputs.paths[0]
    with ExitStack() as stack:
        image, *guide_rows = (
            stack.enter_context(inputs.open_raster_rows(p)) for p in (path, *guides)
        )
        height, width, band_count = image.shape[0], image.shape[1], image.shape[-1]
        require_size(height * width, MAX_VALUES, path, "pixels")
        input_depth = get_dtype_name(image.first_row.pixels)
        require_image_path(output, depth := depth or input_depth, band_count)
        if error_map:
            require_image_path(error_map, "float32", band_count)
        guide_files = list(zip(guides, guide_rows, strict=True))
        guide = read_aligned_guide(guide_files, path, image) if guides else None
        raster = image.read(slice(0, height))
    raster = raster if nodata is None else replace(raster, nodata=nodata)
    result = compute_restoration(raster.apply_mask(), guide, **options)
    x = result.x.astype(np.result_type(input_depth, np.float32))
    write_image_output(output, x, raster, depth, converted=depth != input_depth)
    if error_map:
        bands = tuple(replace(band, offset=0.0) for band in raster.bands)
        write_image_output(
            error_map, result.error_map, replace(raster, nodata=None, bands=bands), "float32"
        )
    errors, statuses = np.array([result.error]), np.array([result.status], object)
    stacks.report_images(
        output, {"shape": x.shape}, [], errors, statuses, start_time, as_json, strict
    )


def _restore_volume(request: RestoreRequest) -> None:
    from sparsefold.files import image_output, medical, volume_output
    from sparsefold.imaging.acquisitions.degraded import DegradedImages

    inputs, guides, output, error_map, nodata, depth, options, as_json, strict = request
    path = inputs.paths[0]
    require(len(guides) <= 1, f"a volume takes one --guide, got {len(guides)}; merge them")
    file_format = medical.detect_format(path)
    volume = (
        medical.read_volume(path) if file_format else stacks.GuideFile.read(inputs, path).volume
    )
    acquisition = DegradedImages(volume.values, nodata)
    dtype = np.dtype(depth or get_dtype_name(volume.values))
    if dtype.kind == "c":
        is_complex_format = output.suffix.lower() in volume_output.COMPLEX_SUFFIXES
        dtype = dtype if is_complex_format or medical.is_nifti_path(output) else np.dtype("f")
    elif depth:
        image_output.require_dtype_holds(volume.values[0, volume.values.shape[1] // 2], depth)
    guide = stacks.GuideFile.read(inputs, guides[0]) if guides else None
    bart_shape = medical.read_bart_array(path).shape if file_format == "bart" else None
    has_position = volume.geometry is not None
    job = stacks.StackJob(
        acquisition, guide, output, error_map, volume.geometry, bart_shape, not has_position
    )
    job.run(options, dtype, as_json, strict)

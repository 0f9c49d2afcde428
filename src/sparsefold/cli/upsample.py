"""`sparsefold upsample`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsefold.cli import common
from sparsefold.cli.inputs import Columns, Inputs, Rows
from sparsefold.cli.outputs import require_writable
from sparsefold.cli.rasters import (
    Depth,
    Fill,
    Nodata,
    get_dtype_name,
    require_image_path,
    write_image_output,
)

if TYPE_CHECKING:
    from sparsefold.imaging.upsampling.global_parameters import GlobalParameters

BANDS_LAST_ALTERNATIVE = ", or save the image as a TIFF or ENVI file, which records its layout"


def upsample_image(
    small: Annotated[
        list[Path], Argument(help="One file, or several with the bands of one image.")
    ],
    output: common.Output,
    guide: Annotated[
        list[Path] | None, Option(help="A finer image of the same view. Repeat it for more bands.")
    ] = None,
    factor: Annotated[float | None, Option(help="From 1.5 to 16, if there is no guide.")] = None,
    nodata: Nodata = None,
    fill: Fill = False,
    depth: Depth = None,
    rows: Rows = None,
    columns: Columns = None,
    as_json: common.Json = False,
) -> None:
    """Enlarge a depth, thermal, satellite or other image to the size of its guide.

    Example: sparsefold upsample depth.png --guide colour.png --nodata 0 -o large.png
    """
    import numpy as np

    from sparsefold.files import image_output, images
    from sparsefold.imaging.upsampling.global_parameters import estimate_parameters
    from sparsefold.imaging.upsampling.raster_pairs import match_rasters
    from sparsefold.imaging.upsampling.upsample import (
        UpsamplingJob,
        require_fits_in_memory,
        require_layout,
    )

    guides = guide or []
    inputs = Inputs([*small, *guides], rows, columns)
    require_writable([output], inputs.paths)
    with ExitStack() as stack:
        small_files, guide_files = (
            [(str(path), stack.enter_context(inputs.open_raster_rows(path))) for path in paths]
            for paths in (small, guides)
        )
        if not images.is_image_path(small[0]):
            guide_shape = guide_files[0][1].shape if guide_files else None
            first = small_files[0][1]
            require_layout(first.shape, guide_shape, BANDS_LAST_ALTERNATIVE, first[:, :])
        pair = match_rasters(small_files, guide_files, factor, nodata)
        (height, width, _), band_count = pair.guide.shape, pair.small.shape[2]
        input_depth = get_dtype_name(pair.template.pixels)
        depth, dtype = depth or input_depth, np.result_type(input_depth, np.float32)
        require_image_path(output, depth, band_count)
        is_streamed = output.suffix.lower() in image_output.TIFF_SUFFIXES
        if not is_streamed:
            require_fits_in_memory(pair.small, pair.guide, dtype)
        parameters = estimate_parameters(pair.small, pair.guide, pair.grids)
        if depth != input_depth:
            overview = parameters.overview
            image_output.require_dtype_holds(overview.denormalize(overview.means), depth)
        template = pair.build_output_template(parameters.grid)
        job = UpsamplingJob(parameters, pair.small, pair.guide, fill, dtype)
        if is_streamed:
            image_output.write_rows(output, height, job.generate_strips(), template, depth)
        else:
            image = job.compute_image()
            write_image_output(output, image if band_count > 1 else image[..., 0], template, depth)
    summary = {"shape": [height, width, band_count]} | _summarize_parameters(parameters)
    common.print_report(as_json, summary, f"Wrote {output}: {_format_summary(summary)}")


def _summarize_parameters(parameters: GlobalParameters) -> dict[str, Any]:
    from sparsefold.imaging.upsampling.kernels import KERNEL_NAMES

    band, degradation = max(parameters.primaries.items(), key=lambda item: item[1].contrast.item())
    value_range = float(parameters.overview.high[band] - parameters.overview.low[band])
    return {
        "factor": [axis.factor for axis in parameters.grid],
        "model": degradation.kind,
        "blur": KERNEL_NAMES[degradation.kernel_probabilities.argmax()],
        "noise": degradation.noise_std * value_range,
        "phase": (parameters.alignment.phase.round(2) + 0).tolist(),  # adding 0 turns −0 into 0
        "guide_shift": (parameters.alignment.shift.round(2) + 0).tolist(),
    }


def _format_summary(summary: dict[str, Any]) -> str:
    height, width, band_count = summary["shape"]
    row_shift, column_shift = summary["guide_shift"]
    text = (
        f"{height}×{width} pixels in {common.format_count(band_count, 'band')},"
        f" {summary['factor'][0]:.3g} times as fine, by the {summary['model']} model."
    )
    if row_shift or column_shift:
        text += f" The guide was shifted by {row_shift:g} rows and {column_shift:g} columns."
    return text

"""`sparsefold reconstruct`."""

from typing import Annotated

from typer import Argument, Option

from sparsefold.cli import common, stacks
from sparsefold.cli.inputs import Columns, Inputs
from sparsefold.cli.outputs import require_writable
from sparsefold.common.validation import require
from sparsefold.files.atomic import split_path_selector

# The options that each operator takes, besides the common ones.
OPERATOR_OPTIONS = {
    "mri": ("axes", "maps", "mask", "trajectory", "image-shift"),
    "ct": ("axes", "angles", "center"),
    "hadamard": (),
}


def reconstruct_images(
    measurements: Annotated[str, Argument(help="K-space, sinograms or measurement vectors.")],
    output: common.Output,
    operator: Annotated[str, Option(help="mri, ct, hadamard, or a file with a matrix (m, n).")],
    guide: Annotated[str | None, Option(help="An aligned image or volume of the scene.")] = None,
    shape: Annotated[str | None, Option(help="The image's height and width, as 256,256.")] = None,
    axes: Annotated[
        str | None, Option(help="The input's axes, as slice,coil,y,x or angle,slice,bin.")
    ] = None,
    maps: Annotated[str | None, Option(help="mri: coil maps; default: estimated.")] = None,
    mask: Annotated[str | None, Option(help="mri: the samples; default: non-zero ones.")] = None,
    trajectory: Annotated[str | None, Option(help="mri: non-Cartesian coordinates.")] = None,
    image_shift: Annotated[
        bool | None, Option(help="mri: shift the image by half; default: if the object is split.")
    ] = None,
    angles: Annotated[
        str | None, Option(help="ct: a file, or degrees as 0:360 or 0:180:4.5; default: 0:180.")
    ] = None,
    center: Annotated[
        float | None, Option(help="ct: the rotation axis, in bins from 0; default: estimated.")
    ] = None,
    rows: Annotated[
        list[str] | None,
        Option(help="hadamard: a file with the measured rows. Or a table's rows to read, as 2:."),
    ] = None,
    columns: Columns = None,
    method: stacks.Method = None,
    model: stacks.Model = None,
    noise: stacks.Noise = None,
    real: Annotated[bool, Option("--real", help="The image is real.")] = False,
    nonnegative: stacks.Nonnegative = False,
    error_map: stacks.ErrorMap = None,
    strict: common.Strict = False,
    device: common.Device = None,
    as_json: common.Json = False,
) -> None:
    """Reconstruct MRI, CT or single-pixel images, with the help of a guide if there is one.

    Example: sparsefold reconstruct kspace.cfl --operator mri --guide t1.nii.gz -o t2.nii.gz
    """
    import numpy as np

    from sparsefold.cli import acquisitions
    from sparsefold.cli.kspace import read_mri
    from sparsefold.files.volume_output import COMPLEX_SUFFIXES, require_volume_path

    kind = operator.lower()
    require(
        kind in OPERATOR_OPTIONS or _is_file(operator),
        f"--operator is {operator}; it must be {', '.join(OPERATOR_OPTIONS)} or a matrix file",
    )
    operator_options = {
        "axes": axes,
        "maps": maps,
        "mask": mask,
        "trajectory": trajectory,
        "image-shift": image_shift,
        "angles": angles,
        "center": center,
    }
    for name, value in operator_options.items():
        is_allowed = value is None or name in OPERATOR_OPTIONS.get(kind, ())
        require(is_allowed, f"--operator {operator} does not take --{name}; drop it")
    row_files = [each for each in rows or () if kind == "hadamard" and _is_file(each)]
    paths = [measurements, guide, maps, mask, trajectory, model, *row_files]
    paths += [each for each in (operator, angles) if each and _is_file(each)]
    inputs = Inputs(paths, [each for each in rows or () if each not in row_files], columns)
    for path in filter(None, (output, error_map)):
        require_volume_path(path)
    require_writable([output, error_map], inputs.paths)
    options = stacks.build_options(
        model, noise=noise, real=real or None, nonnegative=nonnegative, method=method, device=device
    )
    guide_file = stacks.GuideFile.read(inputs, guide) if guide else None
    guide_shape = guide_file.image_shape if guide_file else None
    image_shape, axis_names = acquisitions.parse_shape(shape), axes.split(",") if axes else None
    geometry = bart_shape = None
    if kind == "mri":
        acquisition, geometry, bart_shape = read_mri(
            inputs, axis_names, maps, mask, trajectory, image_shape, image_shift
        )
    elif kind == "ct":
        acquisition = acquisitions.read_ct(
            inputs, axis_names, angles, center, image_shape, guide_shape
        )
    elif kind == "hadamard":
        acquisition = acquisitions.read_hadamard(inputs, row_files, image_shape or guide_shape)
    else:
        acquisition = acquisitions.read_linear(inputs, operator, image_shape, guide_shape)
    dtype = acquisition.dtype
    if output.suffix.lower() not in COMPLEX_SUFFIXES:
        dtype = np.dtype(np.float32)
    elif real or nonnegative:
        dtype = np.finfo(dtype).dtype
    job = stacks.StackJob(acquisition, guide_file, output, error_map, geometry, bart_shape)
    job.run(options, dtype, as_json, strict)


def _is_file(path: str) -> bool:
    return split_path_selector(path)[0].is_file()

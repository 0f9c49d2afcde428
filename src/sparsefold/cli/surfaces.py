"""`sparsefold normals` and `sparsefold lights`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from sparsefold.cli import common
from sparsefold.cli.outputs import require_writable
from sparsefold.common.validation import Array, InputError, require, require_choice

if TYPE_CHECKING:
    from sparsefold.photometric.capture import Capture
    from sparsefold.photometric.surface import Surface

BALL_LIGHTS_FILE_NAME = "lights.lp"

CircleOption = Annotated[
    str | None, Option(metavar="X,Y,RADIUS", help="The mirror ball in pixels; default: detect.")
]


def estimate_normals(
    directory: Annotated[Path, Argument(metavar="DIR", help="Directory of the photographs.")],
    output: Annotated[Path, Option("--output", "-o", help="Output directory.")],
    method: Annotated[str, Option(help="default, least-squares, l1 or ebt-lista-ss.")] = "default",
    lights: Annotated[Path | None, Option(help="Lights file; default: search DIR.")] = None,
    ball: Annotated[
        Path | None, Option(help="Photographs of a mirror ball under the lights.")
    ] = None,
    circle: CircleOption = None,
    mask: Annotated[Path | None, Option(help="White on the object; default: DIR/mask.*.")] = None,
    ambient: Annotated[
        Path | None, Option(help="Photograph with every light off; default: DIR/ambient.*.")
    ] = None,
    crop: Annotated[
        str | None, Option(metavar="LEFT,TOP,WIDTH,HEIGHT", help="Region to solve, in pixels.")
    ] = None,
    srgb: Annotated[
        bool | None, Option("--srgb/--linear", help="Tone curve; default: detect.")
    ] = None,
    calibrate: Annotated[
        bool | None,
        Option("--calibrate/--no-calibrate", help="Refine the lights; on for method default."),
    ] = None,
    pixel_size: Annotated[
        float | None, Option(metavar="MM", help="A pixel's width on the object, for heights in mm.")
    ] = None,
    near: Annotated[
        bool | None,
        Option("--near/--distant", help="Lights are positions in mm; default: by length."),
    ] = None,
    falloff: Annotated[float, Option(help="Distance exponent of near lights' falloff.")] = 2.0,
    flatten: Annotated[
        bool, Option("--flatten", help="Remove a flat object's tilt and curvature.")
    ] = False,
    normal_map: Annotated[str, Option(help="opengl (green is up) or directx (down).")] = "opengl",
    as_json: common.Json = False,
) -> None:
    """Find normals, albedo, confidence, heights and a mesh from photographs under several lights.

    Example: sparsefold normals coin --ball mirror-ball -o coin-surface
    """
    from sparsefold import photometric
    from sparsefold.files.image_output import write_image_directory
    from sparsefold.files.lights import write_lights
    from sparsefold.photometric.capture_files import find_capture_files
    from sparsefold.photometric.solvers import METHODS
    from sparsefold.photometric.surface import NORMAL_MAP_SIGNS, OUTPUT_FILE_NAMES

    require_choice(method, METHODS, "method")
    require_choice(normal_map, NORMAL_MAP_SIGNS, "--normal-map")
    ball_circle = _parse_numbers(circle, float, "--circle")
    crop_box = _parse_numbers(crop, int, "--crop")
    input_directories = [path.resolve() for path in (directory, ball) if path]
    require(
        output.resolve() not in input_directories,
        f"--output {output} holds the photographs; choose another directory",
    )
    files = find_capture_files(directory, lights, mask, ambient, find_lights=not (ball or circle))
    inputs = files.list_paths() + (
        find_capture_files(ball, find_lights=False).list_paths() if ball else []
    )
    names = OUTPUT_FILE_NAMES if files.lights else (*OUTPUT_FILE_NAMES, BALL_LIGHTS_FILE_NAME)
    require_writable([output / name for name in names], inputs)

    with photometric.open_capture(
        directory,
        lights=lights,
        ball=ball,
        circle=ball_circle,
        mask=mask,
        ambient=ambient,
        srgb=srgb,
        scratch=_find_scratch_directory(output),
    ) as capture:
        truth = _get_true_normals(capture, crop_box)
        surface = photometric.normals(
            capture.images,
            capture.lights,
            capture.mask,
            intensities=capture.intensities,
            ambient=capture.ambient,
            crop=crop_box,
            pixel_size=pixel_size,
            near=near,
            falloff=falloff,
            method=method,
            calibrate=calibrate,
            exponent=None if srgb is None else 1,
        )
    surface = surface.flattened() if flatten else surface
    errors = None if truth is None else _compute_errors(surface, truth)
    with write_image_directory(output) as temporary_directory:
        surface.write_files(temporary_directory, errors, normal_map)
        if capture.ball:
            write_lights(
                temporary_directory / BALL_LIGHTS_FILE_NAME, capture.lights, capture.images.names
            )
    metrics = _collect_metrics(capture, surface, errors)
    common.print_report(as_json, metrics, _format_summary(output, metrics))


def estimate_lights(
    directory: Annotated[Path, Argument(metavar="BALL_DIR", help="Photographs of a mirror ball.")],
    output: Annotated[Path, Option("--output", "-o", help="The .lp file to write.")],
    mask: Annotated[
        Path | None, Option(help="White on the ball; default: BALL_DIR/mask.*.")
    ] = None,
    circle: CircleOption = None,
    as_json: common.Json = False,
) -> None:
    """Find the lights' directions from their highlights on a mirror ball.

    Example: sparsefold lights mirror-ball -o rig.lp
    """
    from sparsefold.files.lights import write_lights
    from sparsefold.photometric.capture import read_mirror_ball
    from sparsefold.photometric.capture_files import find_capture_files

    require(
        output.suffix.lower() == ".lp", f"--output {output} must be an .lp file; change its suffix"
    )
    files = find_capture_files(directory, mask=mask, find_lights=False)
    require_writable([output], files.list_paths())
    ball = read_mirror_ball(
        files, _parse_numbers(circle, float, "--circle"), _find_scratch_directory(output.parent)
    )
    write_lights(output, ball.lights, [path.name for path in files.image_paths])
    (x, y, radius), count = ball.circle, len(ball.lights)
    common.print_report(
        as_json,
        {"lights": count, "circle": [x, y, radius]},
        f"Wrote {output}: {count} lights, from the ball at {x:.1f},{y:.1f} of radius {radius:.1f}.",
    )


def _parse_numbers(text: str | None, number_type: type, option: str) -> list[Any] | None:
    try:
        return None if text is None else [number_type(part) for part in text.split(",")]
    except ValueError as error:
        raise InputError(
            f"{option} must be comma-separated numbers of pixels, got {text!r}"
        ) from error


def _find_scratch_directory(directory: Path) -> Path:
    """Return the nearest existing ancestor; the system's temporary directory may be in RAM."""
    return next(path for path in (directory, *directory.resolve().parents) if path.exists())


def _get_true_normals(capture: Capture, crop: list[int] | None) -> Array | None:
    """Return the ground-truth normals within `crop`, set to 0 outside the mask, or None."""
    from sparsefold.photometric.image_source import convert_crop_to_window

    truth, image_shape = capture.truth, capture.images.shape[1:3]
    if truth is None:
        return None
    require(
        truth.shape == (*image_shape, 3),
        f"normal_gt must have shape {(*image_shape, 3)}, got {truth.shape}; replace or remove it",
    )
    if capture.mask is not None:
        truth = truth * capture.mask[..., None]
    return truth[convert_crop_to_window(crop, image_shape)]


def _compute_errors(surface: Surface, truth: Array) -> Array | None:
    import numpy as np

    from sparsefold.photometric.surface import angular_error

    has_truth = truth.any(2)
    errors = np.where(has_truth, angular_error(surface.normals, truth), np.nan)
    return errors if has_truth.any() else None


def _collect_metrics(capture: Capture, surface: Surface, errors: Array | None) -> dict[str, Any]:
    import numpy as np

    from sparsefold.photometric.near_lights import is_position_array

    calibration, solved, names = surface.calibration, surface.normals.any(2), capture.images.names
    assert calibration is not None
    metrics = {
        "pixels": int(solved.sum()),
        "lights": len(names),
        "curve": "sRGB" if capture.images.srgb else "linear",
        "exponent": calibration.exponent,
        "strengths": calibration.strengths.mean(1).tolist(),
        "misfits": {
            name: misfit
            for name, misfit in zip(names, calibration.misfits.tolist(), strict=True)
            if misfit >= 0
        },
        "left_out": [name for name, used in zip(names, calibration.used, strict=True) if not used],
        "confidence": float(surface.confidence.sum() / max(solved.sum(), 1)),
        "positions_unused": surface.pixel_size is None and is_position_array(capture.lights),
    }
    if errors is not None:
        metrics["mean_angular_error"] = float(np.nanmean(errors))
    return metrics


def _format_summary(output: Path, metrics: dict[str, Any]) -> str:
    sentences = [
        "Wrote {}: {pixels:,} pixels from {lights} {curve} photographs.".format(output, **metrics),
        f"Mean confidence {metrics['confidence']:.2f}.",
    ]
    if metrics["exponent"] != 1:
        sentences.append(f"Values were raised to the power {metrics['exponent']:.2f}.")
    if metrics["positions_unused"]:
        sentences.append("If the lights are positions in millimeters, give --pixel-size.")
    if "mean_angular_error" in metrics:
        sentences.append(f"Mean angular error {metrics['mean_angular_error']:.2f}°.")
    return " ".join(sentences)

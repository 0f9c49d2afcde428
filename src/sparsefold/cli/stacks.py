"""What `reconstruct` and `restore` share: their options, guide volumes, outputs and report."""

import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Option

from sparsefold.cli import common
from sparsefold.cli.inputs import Inputs, is_array_file
from sparsefold.common.validation import Array, InputError

if TYPE_CHECKING:
    from sparsefold.files.georeferencing import Placement
    from sparsefold.files.volume import Geometry, Volume
    from sparsefold.imaging.acquisitions.base import Acquisition
    from sparsefold.imaging.orientation import Orientation


Method = Annotated[str | None, Option(help="tv: total variation, in place of the network.")]
Model = Annotated[str | None, Option(help="A fine-tuned .sfold file, in place of the shipped one.")]
Noise = Annotated[float | None, Option(help="The noise's standard deviation in the input's units.")]
Nonnegative = Annotated[bool, Option("--nonnegative", help="The image is real and at least 0.")]
ErrorMap = Annotated[Path | None, Option(help="Write each pixel's estimated error to this file.")]


def build_options(model: str | None, **options: Any) -> dict[str, Any]:
    """Return the keyword arguments of `reconstruct` or `restore`."""
    return options | {"model": common.load_model(model, "reconstruction") if model else None}


@dataclass(frozen=True)
class GuideFile:
    """A guide file. An array of three axes is a volume, or else an image with its bands last."""

    name: str
    volume: Volume
    is_medical: bool
    is_ambiguous_array: bool = False
    placement: Placement | None = None  # of a georeferenced raster

    @staticmethod
    def read(inputs: Inputs, path: str) -> GuideFile:
        from sparsefold.files import medical
        from sparsefold.files.georeferencing import reorient_image
        from sparsefold.files.volume import Volume
        from sparsefold.imaging.reconstruction.guides import convert_to_float_array

        if medical.detect_format(path) or Path(path).is_dir():
            volume = medical.read_volume(path)
            # The frames, such as echoes, become bands.
            values = np.moveaxis(volume.values, 0, 3)
            values = values.reshape(1, *values.shape[:3], -1)
            return GuideFile(path, replace(volume, values=values), True)
        raster = inputs.read_raster(path)
        values = convert_to_float_array(raster.apply_mask(), path)
        if not 2 <= values.ndim <= 4:
            raise InputError(f"{path} has shape {values.shape}; a guide has 2 to 4 axes")
        values = reorient_image(values, raster.placement.orientation, 1)
        volume = Volume(values[None] if values.ndim == 4 else np.atleast_3d(values)[None, None])
        placement = raster.placement if raster.placement.orientation == 1 else None
        return GuideFile(path, volume, False, values.ndim == 3 and is_array_file(path), placement)

    @property
    def image_shape(self) -> tuple[int, ...]:
        shape = self.volume.values.shape[2:]
        return shape[1:] if self.is_ambiguous_array and shape[0] < shape[2] else shape[:2]


@dataclass(frozen=True)
class StackJob:
    """Reconstruct every image of an acquisition, write the outputs and print the report.

    `geometry` and `bart_shape` are those of the input, if it has any.
    """

    acquisition: Acquisition
    guide: GuideFile | None
    output: Path
    error_map: Path | None
    geometry: Geometry | None = None
    bart_shape: tuple[int, ...] | None = None
    inherits_guide_geometry: bool = True

    def run(self, options: dict[str, Any], dtype: Any, as_json: bool, strict: bool) -> None:
        from sparsefold.files.volume_output import require_volume_path

        start_time, acquisition = time.perf_counter(), self.acquisition
        guides, orientation, geometry = None, acquisition.volume_orientation, self.geometry
        is_series = False  # whether all images lie in the guide's only slice
        if self.guide:
            guides, guide_orientation = self._match_guide(self.guide)
            if self.guide.volume.geometry and self.inherits_guide_geometry:
                orientation, geometry = guide_orientation, self.guide.volume.geometry
                is_series = len(guides) == 1
        for path in filter(None, (self.output, self.error_map)):
            require_volume_path(path, acquisition.shape, geometry)
        result = acquisition.solve_stack(guides, options, dtype, bool(self.error_map))
        self._write_images(self.output, result.x, orientation, geometry, is_series)
        if self.error_map and result.error_map is not None:
            self._write_images(self.error_map, result.error_map, orientation, geometry, is_series)
        figures = {"shape": acquisition.array_shape} | acquisition.figures
        errors, statuses, notes = result.errors.ravel(), result.statuses.ravel(), acquisition.notes
        report_images(self.output, figures, notes, errors, statuses, start_time, as_json, strict)

    def _match_guide(self, guide: GuideFile) -> tuple[Array, Orientation]:
        """Return the guide as (1 or slices, h, w, bands), and the orientation that gave it."""
        from sparsefold.imaging.acquisitions.base import select_preview_indices
        from sparsefold.imaging.orientation import match_guide_orientation

        acquisition = self.acquisition
        values, preferred, candidates = self._list_guide_orientations(guide)
        indices = select_preview_indices(acquisition.shape[1])
        previews = {index: acquisition.compute_preview(index) for index in indices}
        match = match_guide_orientation(values, previews, candidates)
        change = match.orientation.describe_change(preferred)
        acquisition.figures |= {"guide_change": change or None, "guide_matches": match.is_similar}
        if change:
            acquisition.notes.append(f"The guide was {change}.")
        if not match.is_similar:
            _print_warning(
                f"{guide.name} does not share the image's edges in any orientation, so it may have"
                " no effect; register it to the image"
            )
        elif not match.is_unique and guide.is_medical and self.inherits_guide_geometry:
            _print_warning(
                f"{guide.name} fits the image in more than one orientation; check left and right"
                f" in {self.output}"
            )
        return match.orientation.apply(values)[0], match.orientation

    def _list_guide_orientations(
        self, guide: GuideFile
    ) -> tuple[Array, Orientation, list[Orientation]]:
        """Return the guide's values, the orientation that the formats imply, and all that fit."""
        from sparsefold.imaging import orientation

        acquisition, values = self.acquisition, guide.volume.values
        preferred = acquisition.array_orientation
        if guide.is_medical:
            preferred = acquisition.volume_orientation
        if self.geometry and guide.volume.geometry and not self.inherits_guide_geometry:
            affines = guide.volume.geometry.affine, self.geometry.affine
            preferred = orientation.compute_affine_orientation(*affines)
        shape = acquisition.shape[1:4]
        attempts = [(values, shape), (values, (1, *shape[1:]))]
        if guide.is_ambiguous_array:
            attempts.insert(0, (values[0, ..., None], shape))
        for values, target_shape in attempts:
            if candidates := orientation.list_orientations(
                values.shape[1:4], target_shape, preferred
            ):
                return values, preferred, candidates
        guide_shape = guide.volume.values.shape[1:4]
        if guide.is_ambiguous_array:
            guide_shape = guide.volume.values.shape[2:]
        raise InputError(
            f"{guide.name} has shape {guide_shape}, but the result has (slices, height, width) ="
            f" {shape}; resample the guide to that grid, or select slices as in FILE:10:20"
        )

    def _write_images(
        self,
        path: Path,
        images: Array,
        orientation: Orientation,
        geometry: Geometry | None,
        is_series: bool,
    ) -> None:
        """NIfTI takes the `orientation` and `geometry` of a guide; a TIFF its georeferencing."""
        from sparsefold.files.medical import is_nifti_path
        from sparsefold.files.volume import Volume
        from sparsefold.files.volume_output import write_images, write_volume

        acquisition = self.acquisition
        if is_nifti_path(path):
            images = images.reshape(-1, 1, *images.shape[2:]) if is_series else images
            write_volume(path, Volume(orientation.invert(images), geometry))
        elif path.suffix.lower() == ".cfl":
            volume = Volume(acquisition.volume_orientation.invert(images))
            write_volume(path, volume, self.bart_shape)
        else:
            images = acquisition.array_orientation.invert(images)
            is_aligned = not acquisition.figures.get("guide_change")
            placement = self.guide.placement if self.guide and is_aligned else None
            write_images(path, images, acquisition.array_shape, placement)


def report_images(
    output: Path,
    figures: dict[str, Any],
    notes: list[str],
    errors: Array,
    statuses: Array,
    start_time: float,
    as_json: bool,
    strict: bool,
) -> None:
    """Print the summary and the images that failed, and exit with 3 for those under `strict`."""
    from sparsefold.solvers.estimates import Status

    failed = [index for index, status in enumerate(statuses) if status != Status.OK]
    seconds, error = time.perf_counter() - start_time, float(np.median(errors))
    totals = {"images": len(errors), "failed": len(failed), "error": error, "seconds": seconds}
    summary = (
        f"Wrote {output} in {seconds:.1f} s: {common.format_count(len(errors), 'image')}, with an"
        f" estimated error of {error:.1%}; {len(failed):,} failed."
    )
    common.print_report(as_json, totals | figures | {"notes": notes}, "\n".join([summary, *notes]))
    if failed:
        common.print_failures("images", failed, Counter(statuses[failed]))
        common.exit_after_failures(strict)


def _print_warning(message: str) -> None:
    print(f"sparsefold: {message}", file=sys.stderr)

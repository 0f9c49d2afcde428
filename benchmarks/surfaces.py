"""Photometric stereo: python benchmarks/surfaces.py DATA [PART …]"""

import warnings
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from common import (
    FIGURES,
    format_duration,
    get_data_path,
    print_table,
    run_parts,
    time_best_of,
    time_once,
)
from matplotlib.colors import LightSource
from matplotlib.figure import Figure

from sparsefold import photometric
from sparsefold.files.stack import encode_srgb
from sparsefold.photometric.circles import Circle, fit_circle_to_mask

OBJECTS = ("ball", "cat", "reading")
DRAW_COUNT = 10  # random subsets of 10 lights, as in published results
COIN = Circle(142, 142, 132)  # pixels; estimated from one photograph


@dataclass(frozen=True)
class SurfaceCase:
    images: np.ndarray
    lights: np.ndarray
    mask: np.ndarray
    truth: np.ndarray
    options: dict = field(default_factory=dict)

    def solve(self, method="default", **options):
        options = self.options | options
        return photometric.normals(self.images, self.lights, self.mask, method=method, **options)

    def compute_errors(self, surface):
        return photometric.angular_error(surface.normals, self.truth)[self.mask]

    def compute_mean_error(self, method="default", **options):
        return self.compute_errors(self.solve(method, **options)).mean()

    def select_lights(self, indices):
        options = {name: value[indices] for name, value in self.options.items()}
        return replace(
            self, images=self.images[indices], lights=self.lights[indices], options=options
        )

    def select_evenly(self, count):
        return self.select_lights(np.linspace(0, len(self.lights) - 1, count).round().astype(int))

    def scale_images(self, factors):
        shape = (-1, *[1] * (self.images.ndim - 1))
        return replace(self, images=self.images * np.reshape(factors, shape).astype("f"))


def read_case(directory, **options):
    with photometric.open_capture(get_data_path(directory), **options) as capture:
        images = capture.images[:, :]
    mask = np.ones(images.shape[1:3], bool) if capture.mask is None else capture.mask
    solver_options = {} if capture.intensities is None else {"intensities": capture.intensities}
    flat = np.broadcast_to([0.0, 0, 1], (*mask.shape, 3))
    return SurfaceCase(
        images,
        capture.lights,
        mask,
        flat if capture.truth is None else capture.truth,
        solver_options,
    )


@cache
def read_objects():
    return {name: read_case(f"diligent/{name}") for name in OBJECTS}


def compute_sphere_normals(circle, shape):
    rows, columns = np.indices(shape)
    x, y = (columns - circle.x) / circle.radius, (circle.y - rows) / circle.radius
    return np.dstack([x, y, np.sqrt((1 - x**2 - y**2).clip(0))])


def build_light_ring(count):
    azimuths = np.arange(count) * 2 * np.pi / count
    return np.column_stack([0.6 * np.cos(azimuths), 0.6 * np.sin(azimuths), np.full(count, 0.8)])


def render_manual_ball():
    truth = compute_sphere_normals(Circle(32, 32, 32), (65, 65))
    images = np.einsum("hwc,qc->qhw", truth, build_light_ring(12)).clip(min=0)
    return SurfaceCase(images, build_light_ring(12), truth[..., 2] ** 2 > 0.2, truth)


def read_gray_ball():
    case = read_case("rti/ball/gray", ball=get_data_path("rti/ball/chrome"))
    return replace(
        case, truth=compute_sphere_normals(fit_circle_to_mask(case.mask), case.mask.shape)
    )


def render_near_plate():
    """Render a 100 mm plate under 12 LEDs that are 300 mm from its centre."""
    y, x = np.mgrid[50:-50:101j, -50:50:101j]
    offsets = 300 * build_light_ring(12)[:, None, None] - np.dstack([x, y, 0 * x])
    images = 5e4 * offsets[..., 2] / np.linalg.norm(offsets, axis=3) ** 3
    return SurfaceCase(
        images, 300 * build_light_ring(12), x < np.inf, np.dstack([0 * x, 0 * x, 1 + 0 * x])
    )


def generate_faulty_cases():
    rng, ball = np.random.default_rng(0), render_manual_ball()
    for name, case in read_objects().items():
        yield f"{name}, as calibrated", case
        yield f"{name}, no intensities file", replace(case, options={})
        yield (
            f"{name}, strengths vary by 20%",
            case.scale_images(np.exp(0.2 * rng.standard_normal(96))),
        )
        yield f"{name}, 14 lights", case.select_evenly(14)
        varied = case.select_evenly(14).scale_images(np.exp(0.2 * rng.standard_normal(14)))
        yield f"{name}, 14 lights that vary by 20%", varied
    is_fourth = np.arange(12) == 3
    yield "manual's ball, one photograph twice as bright", ball.scale_images(1 + is_fourth)
    white_images = np.where(is_fourth[:, None, None], 1, ball.images)
    yield "manual's ball, one photograph white", replace(ball, images=white_images)
    yield "manual's ball, overexposed twice", replace(ball, images=(2 * ball.images).clip(max=1))
    yield (
        "manual's ball, two lights swapped",
        replace(ball, lights=ball.lights[[6, *range(1, 6), 0, *range(7, 12)]]),
    )
    yield "manual's ball, all white", replace(ball, images=np.ones_like(ball.images))
    yield (
        "noise under 3 lights",
        replace(ball.select_evenly(3), images=rng.random((3, 65, 65)), lights=build_light_ring(3)),
    )
    yield "rti/ball/gray", read_gray_ball()
    yield "rti/icon, against a plane", read_case("rti/icon")
    yield "plate under near lights", replace(render_near_plate(), options={"pixel_size": 1})


def benchmark_faults():
    rows = []
    for name, case in generate_faulty_cases():
        surface = case.solve()
        errors, confidence = case.compute_errors(surface), surface.confidence[case.mask]
        expected = 10 / confidence.clip(min=0.1) - 10
        rows.append(
            [name, case.compute_mean_error("l1"), errors.mean(), expected.mean(), confidence.mean()]
        )
    header = ["Case", "l1", "default", "Expected by confidence", "Confidence"]
    print_table("Mean angular error in degrees.", header, rows, ".2f")


def benchmark_accuracy():
    rows, rng = [], np.random.default_rng(0)
    draws = [rng.permutation(96)[:10] for _ in range(DRAW_COUNT)]
    for count, choices in {"96": [np.arange(96)], "10": draws}.items():
        cases = [
            case.select_lights(indices) for case in read_objects().values() for indices in choices
        ]
        pixels = sum(case.mask.sum() for case in cases)
        for method in ("least-squares", "l1", "default"):
            errors, seconds = np.transpose(
                [time_once(case.compute_mean_error, method) for case in cases]
            )
            means = errors.reshape(len(OBJECTS), -1).mean(1)
            rows.append(
                [count, method, *means, means.mean(), format_duration(seconds.sum() / pixels)]
            )
        observed = cases[0].images.mean(3)[:, cases[0].mask].T[::50]
        gray = observed / cases[0].options["intensities"].mean(1)
        seconds = time_best_of(solve_l1_per_pixel, gray, cases[0].lights)[1] / len(gray)
        rows.append([count, "ℓ1 by a loop over pixels", *[None] * 4, format_duration(seconds)])
    header = ["Lights", "Method", *OBJECTS, "Mean", "Time a pixel"]
    print_table("Mean angular error in degrees.", header, rows, ".2f")


def benchmark_flat_objects():
    icon, coin, plate = read_case("rti/icon"), read_case("rti/coin"), render_near_plate()
    on_coin = COIN._replace(radius=COIN.radius - 5).rasterize(coin.mask.shape)
    on_table = ~COIN._replace(radius=COIN.radius + 5).rasterize(coin.mask.shape)
    columns = []
    for method in ("l1", "default"):
        painting, heights = icon.solve(method), coin.solve(method).height
        columns.append(
            {
                "rti/icon: pixels over 30° off, %": 100
                * np.mean(icon.compute_errors(painting) > 30),
                "rti/icon: variance of heights that flattening removes, %": 100
                * (1 - painting.flattened().height.var() / painting.height.var()),
                "rti/coin: pixels above its table": np.median(heights[on_coin])
                - np.median(heights[on_table]),
                "plate: range of heights from directions, mm": np.ptp(plate.solve(method).height),
                "plate: the same, flattened, mm": np.ptp(plate.solve(method).flattened().height),
                "plate: from positions, mm": np.ptp(plate.solve(method, pixel_size=1).height),
            }
        )
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table("Flat objects.", ["Figure", "l1", "default"], rows, ".2f")


def solve_l1_per_pixel(observed, lights):
    """Run the conventional ℓ1 solver: reweighted least squares to convergence on each pixel."""
    for pixel in observed:
        weights, previous_fit = np.ones(len(lights)), np.zeros(3)
        for _ in range(1000):
            fit = np.linalg.lstsq(lights * weights[:, None], pixel * weights)[0]
            if np.linalg.norm(fit - previous_fit) < 1e-8:
                break
            weights, previous_fit = 1 / np.sqrt(np.abs(pixel - lights @ fit)).clip(1e-8), fit


def benchmark_picture():
    photograph, surface = read_objects()["cat"].images[40], read_objects()["cat"].solve()
    inside = surface.normals.any(2)
    relief = LightSource(315, 50).hillshade(surface.height) * inside
    colors = [
        encode_srgb(image / np.percentile(image, 99)).clip(0, 1)
        for image in (photograph, surface.albedo)
    ]
    panels = {
        "one photograph": colors[0],
        "normals": (surface.normals + 1) / 2 * inside[..., None],
        "albedo": colors[1],
        "confidence": surface.confidence,
        "height, shaded": relief,
    }
    figure = Figure((10, 2.5), layout="constrained")
    for axis, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axis.imshow(image.clip(0, 1), cmap="gray")
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(FIGURES / "surface.png", dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore", photometric.LightsWarning)
    run_parts(benchmark_accuracy, benchmark_faults, benchmark_flat_objects, benchmark_picture)

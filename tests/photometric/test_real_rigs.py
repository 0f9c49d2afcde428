"""Captures with the errors of real rigs, rendered independently of the package's simulator."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings, strategies
from problems import build_dome_lights, build_sphere_normals, compute_mean_angle, render_images

import sparsefold as sf
from sparsefold.photometric import LightsWarning, Surface, angular_error, mirror_ball, normals

TRUTH, MASK = build_sphere_normals(49)
AZIMUTHS = np.arange(12) * np.pi / 6
RING = np.column_stack([0.6 * np.cos(AZIMUTHS), 0.6 * np.sin(AZIMUTHS), np.full(12, 0.8)])
IMAGES = 2 * render_images(TRUTH, RING)
IS_FOURTH_IMAGE = (np.arange(12) == 3)[:, None, None]


def compute_error(images, lights=RING, **options):
    return compute_mean_angle(normals(images, lights, MASK, **options).normals, TRUTH, MASK)


def write_capture(directory, images, lights=None, name="{}.png"):
    Path(directory).mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(
            f"{directory}/{name.format(index)}", np.rint(image.clip(0, 1) * 65535).astype("H")
        )
    if lights is not None:
        np.savetxt(f"{directory}/lights.txt", lights)


@settings(max_examples=8)
@given(count=strategies.integers(6, 30), seed=strategies.integers(0, 1000))
def test_unknown_strengths_are_estimated(count, seed):
    strengths = np.exp(0.4 * np.random.default_rng(seed).standard_normal(count))
    surface = normals(
        render_images(TRUTH, build_dome_lights(count)) * strengths[:, None, None],
        build_dome_lights(count),
        MASK,
    )
    assert compute_mean_angle(surface.normals, TRUTH, MASK) < 0.2
    ratios = surface.calibration.strengths[:, 0] / strengths
    assert np.ptp(ratios) < 0.01 * ratios.mean()


def test_unknown_strengths_add_under_one_degree_on_glossy_object(rng):
    images = render_images(TRUTH, build_dome_lights(14), gloss=1.0) + 0.002 * rng.standard_normal(
        (14, 49, 49)
    )
    varied = images * np.exp(0.2 * rng.standard_normal((14, 1, 1)))
    assert (
        compute_error(varied, build_dome_lights(14))
        < compute_error(images, build_dome_lights(14)) + 1
        < compute_error(varied, build_dome_lights(14), calibrate=False)
    )


def test_light_colors_are_estimated(rng):
    colors = np.exp(0.2 * rng.standard_normal((12, 1, 1, 3)))
    albedo = np.where(np.arange(49)[:, None] < 24, [0.8, 0.2, 0.1], [0.1, 0.3, 0.7])
    assert compute_error(IMAGES[..., None] * albedo * colors) < 0.5


def test_correct_lights_are_unchanged():
    actual = normals(IMAGES, RING, MASK).calibration
    np.testing.assert_allclose(actual.directions, RING)
    assert (actual.strengths == 1).all()
    assert actual.exponent == 1


def test_one_doubled_exposure_preserves_normals_and_albedo():
    surface = normals(IMAGES * (1 + IS_FOURTH_IMAGE), RING, MASK)
    assert compute_mean_angle(surface.normals, TRUTH, MASK) < 0.1
    assert np.median(surface.albedo[MASK]) == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("level", [0, 0.7, 1])
def test_blank_image_is_excluded_with_warning(level):
    with pytest.warns(LightsWarning, match=r": image 3$"):
        assert compute_error(np.where(IS_FOURTH_IMAGE, level, IMAGES)) < 0.1


def test_overexposure_keeps_error_under_five_degrees():
    assert compute_error((2 * IMAGES).clip(max=1)) < 5


def test_calibration_reduces_direction_errors(rng):
    perturbed_lights = build_dome_lights(16) + np.radians(3) * rng.standard_normal((16, 3))
    images = render_images(TRUTH, build_dome_lights(16))
    actual = normals(images, perturbed_lights, MASK).calibration.directions
    assert (
        angular_error(actual, build_dome_lights(16)).mean()
        < 0.6 * angular_error(perturbed_lights, build_dome_lights(16)).mean()
    )
    assert compute_error(images, perturbed_lights) < compute_error(
        images, perturbed_lights, method="l1"
    )


@pytest.mark.parametrize("exponent", [0.6, 1.4, 2.2])
def test_response_exponent_is_estimated(exponent):
    surface = normals(IMAGES ** (1 / exponent), RING, MASK)
    assert surface.calibration.exponent == pytest.approx(exponent, rel=0.02)
    assert compute_mean_angle(surface.normals, TRUTH, MASK) < 0.5


def test_8_bit_files_under_uneven_lights_are_detected_as_linear(cli, rng):
    Path("in").mkdir()
    for index, image in enumerate(IMAGES * rng.uniform(0.6, 1, (12, 1, 1))):
        cv2.imwrite(f"in/{index}.png", np.rint(255 * image).astype("B"))
    np.save("in/lights.npy", RING)
    assert "12 linear photographs" in cli("normals in -o out")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 1


@pytest.mark.filterwarnings("always::sparsefold.photometric.LightsWarning")
def test_swapped_images_are_reported_and_excluded(cli):
    write_capture("in", IMAGES[[0, 7, 2, 3, 4, 5, 6, 1, 8, 9, 10, 11]], RING)
    assert json.loads(cli("normals in -o out --json"))["left_out"] == ["1.png", "7.png"]
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 0.1


def test_permuted_lights_raise(cli, rng):
    write_capture("in", IMAGES, rng.permutation(RING))
    assert "do not fit the images (worst: " in cli("normals in -o out", 1)
    assert not Path("out").exists()
    assert json.loads(cli("normals in -o out --no-calibrate --json"))["confidence"] < 0.5


@pytest.mark.parametrize("method", ["default", "l1"])
def test_confidence_is_low_for_noise_and_constant_images(rng, method):
    for images, lights in ((rng.random((3, 49, 49)), RING[::4]), (np.ones_like(IMAGES), RING)):
        assert normals(images, lights, MASK, method=method).confidence[MASK].mean() < 0.45


def test_expected_error_is_within_factor_two_of_true_error(rng):
    for noise in (0.02, 0.1):
        surface = normals(IMAGES + noise * rng.standard_normal(IMAGES.shape), RING, MASK)
        expected = np.mean(10 / surface.confidence[MASK] - 10)
        assert 0.5 < expected / compute_mean_angle(surface.normals, TRUTH, MASK) < 2


def test_ambient_image_is_subtracted_within_crop(cli):
    ambient = 0.3 * MASK * (1 + TRUTH[..., 0]) / 2
    write_capture("in", 0.6 * IMAGES + ambient, RING)
    cv2.imwrite("in/ambient.png", np.rint(ambient * 65535).astype("H"))
    np.save("in/normal_gt.npy", TRUTH)
    assert json.loads(cli("normals in -o out --crop 5,10,40,30 --json"))["mean_angular_error"] < 0.1
    assert np.load("out/normals.npy").shape == (30, 40, 3)
    assert "does not lie within" in cli("normals in -o out --crop 20,10,40,30", 1)
    assert "four integers" in cli("normals in -o out --crop 20,10", 1)


def test_directx_normal_map_inverts_green(cli):
    write_capture("in", IMAGES, RING)
    cli("normals in -o gl")
    cli("normals in -o dx --normal-map directx")
    opengl, directx = (cv2.imread(f"{name}/normals.png").astype(int)[MASK] for name in ("gl", "dx"))
    assert np.abs(np.where([False, True, False], 255 - opengl, opengl) - directx).max() <= 1
    assert opengl[0, 1] > 200


def render_near_lights(positions, bump=0.0, falloff=2):
    """Return the images and heights of a 100 mm plate with a smooth bump, at 2 mm per pixel."""
    y, x = np.mgrid[50:-50:51j, -50:50:51j]
    z = bump * np.exp(-((x - 10) ** 2 + y**2) / 500)
    normal_map = np.dstack([z * (x - 10) / 250, z * y / 250, np.ones_like(z)])
    normal_map /= np.linalg.norm(normal_map, axis=2, keepdims=True)
    rays = positions[:, None, None] - np.dstack([x, y, z])
    images = np.vecdot(rays, normal_map).clip(0) / np.linalg.norm(rays, axis=3) ** (1 + falloff)
    return 0.9 * images / images.max(), z


@pytest.mark.parametrize(("bump", "falloff"), [(0, 2), (20, 2), (20, 3)])
def test_near_lights_give_heights_in_millimeters(bump, falloff):
    images, heights = render_near_lights(300 * RING, bump, falloff)
    surface = normals(images, 300 * RING, pixel_size=2, falloff=falloff)
    assert np.ptp(surface.height - heights) < 0.3


def test_near_lights_of_unknown_strengths_in_a_crop(cli, rng):
    positions = build_dome_lights(12) * rng.uniform(200, 300, (12, 1))
    images, heights = render_near_lights(positions, 20)
    write_capture("in", images * rng.uniform(0.6, 1, (12, 1, 1)), positions)
    assert "give --pixel-size" in cli("normals in -o out")
    assert "size of a pixel" in cli("normals in -o out --near", 1)
    cli("normals in -o out --pixel-size 2 --crop 10,0,41,45")
    assert np.ptp(np.load("out/height.npy") - heights[:45, 10:]) < 0.5
    assert trimesh.load("out/surface.ply").extents == pytest.approx([80, 88, 20], abs=0.5)


def test_flattening_removes_curvature_from_near_lights(cli):
    write_capture("in", render_near_lights(300 * RING)[0], RING)
    cli("normals in -o domed --pixel-size 2")
    cli("normals in -o flat --pixel-size 2 --flatten")
    assert np.ptp(np.load("flat/height.npy")) < 0.5 < 5 < np.ptp(np.load("domed/height.npy"))


def test_flattening_keeps_detail():
    y, x = np.mgrid[:60, :90]
    ripple = 0.3 * np.sin(x / 2)
    down, right = np.gradient(ripple + 0.1 * x + 0.002 * (y - 20) * (y + x))
    normal_map = np.dstack([-right, down, np.ones_like(down)])
    normal_map /= np.linalg.norm(normal_map, axis=2, keepdims=True)
    assert np.std(Surface(normal_map, x, x).flattened().height - ripple) < 0.04


@pytest.mark.parametrize("scale", [1, 4])
def test_cast_shadows_give_step_height(scale):
    """All normals point up, so only shadows show the step. `scale` 4 uses a coarse grid."""
    y, x = np.mgrid[50 : -50 : 100j * scale, -50 : 50 : 100j * scale]
    coin, images = np.hypot(x, y) < 25, []
    for right, up, z in RING:
        heights = np.linspace(0, 8, 17)[:, None, None] / z
        shadow = (np.hypot(x + right * heights, y + up * heights) < 25).any(0) & ~coin
        images.append(z * np.where(coin, 0.4, 0.7) * np.where(shadow, 0.02, 1))
    height = normals(images, RING, pixel_size=1 / scale).height
    assert np.median(height[coin]) - np.median(height[~coin]) == pytest.approx(8, abs=1.5)
    assert height[np.hypot(x, y) < 22].std() < 0.3


def test_integration_preserves_discontinuities_beside_ramp():
    heights, normal_map = np.zeros((64, 64)), np.tile([0.0, 0, 1], (64, 64, 1))
    heights[20:44, 24:], normal_map[20:44, 24:] = 0.75 * (np.arange(40) + 0.5), [-0.6, 0, 0.8]
    assert np.abs(Surface(normal_map, heights, heights).height - heights).mean() < 0.5


def render_mirror_ball(lights, x, y, radius, shape=(120, 160)):
    """Render a dark ball that reflects small lights, on a textured table, supersampled 3×."""
    rows, columns = (np.indices(3 * np.array(shape)) - 1) / 3
    right, up = (columns - x) / radius, (y - rows) / radius
    on_ball = right**2 + up**2 < 1
    z = np.sqrt((1 - right**2 - up**2).clip(0))
    reflected = 2 * z[..., None] * np.dstack([right, up, z]) - [0, 0, 1]
    table = 0.3 + 0.1 * np.sin(rows / 5) * np.sin(columns / 7)
    supersampled = (
        np.where(on_ball, 0.02 + (reflected @ light > 0.99), table * light[2]) for light in lights
    )
    return np.stack(
        [cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA) for image in supersampled]
    )


@pytest.mark.parametrize("circle", [(80, 60, 50), (130.4, 25.7, 18.5)])
def test_mirror_ball_is_detected_and_gives_lights(circle):
    actual = mirror_ball(render_mirror_ball(build_dome_lights(8), *circle))
    assert actual.circle == pytest.approx(circle, abs=0.4)
    assert angular_error(actual.lights, build_dome_lights(8)).mean() < 1.5


def test_missing_highlight_or_ball_raises():
    images = render_mirror_ball(build_dome_lights(8), 80, 60, 50)
    images[5] = 0.02
    with pytest.raises(sf.InputError, match=r"no highlight in image 5;"):
        mirror_ball(images, circle=(80, 60, 50))
    with pytest.raises(sf.InputError, match="no mirror ball"):
        mirror_ball(IMAGES, MASK)


def test_lights_from_ball_directory_are_reusable(cli):
    write_capture("ball", render_mirror_ball(RING, 80, 60, 50), name="chrome.{}.png")
    write_capture("in", IMAGES)
    assert "holds no lights.txt" in cli("normals in -o out", 1)
    cli("lights ball -o rig.lp")
    assert np.loadtxt("rig.lp", skiprows=1, usecols=(1, 2, 3)) == pytest.approx(RING, abs=0.01)
    for source in ("--ball ball", "--lights rig.lp", "--lights out/lights.lp"):
        cli(f"normals in {source} -o out")
        assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 0.5
    assert ".lp file" in cli("lights ball -o ball/chrome.0.png", 1)
    Path("ball/chrome.0.png").unlink()
    assert "holds 11" in cli("normals in --ball ball -o out", 1)


def test_ball_beside_object_gives_lights_and_is_masked(cli):
    images = render_mirror_ball(RING, 120, 40, 30)
    images[:, 60:109, 10:59] = np.where(MASK, 0.8 * IMAGES, images[:, 60:109, 10:59])
    write_capture("in", images)
    cli("normals in -o out")
    actual = np.load("out/normals.npy")
    assert compute_mean_angle(actual[60:109, 10:59], TRUTH, MASK) < 1.5
    assert not actual[40, 120].any()
    with sf.photometric.open_capture("in") as capture:
        assert capture.mask.dtype == bool
        assert capture.mask[[40, 80], [120, 30]].tolist() == [False, True]


def test_circle_outside_images_raises():
    with pytest.raises(sf.InputError, match="does not lie in images 49 wide"):
        mirror_ball(IMAGES, circle=(200, 20, 10))


def test_black_images_give_zero_normals_and_confidence():
    surface = normals(0 * IMAGES, RING, MASK, calibrate=False)
    assert not surface.normals.any()
    assert not surface.confidence.any()

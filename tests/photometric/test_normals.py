import json

import cv2
import numpy as np
import pytest
import scipy.io
import scipy.optimize
import tifffile
import trimesh
from problems import build_dome_lights, build_sphere_normals, compute_mean_angle, render_images

import sparsefold as sf
from sparsefold.photometric import solvers, tiles

TRUTH, MASK = build_sphere_normals()
LIGHTS = build_dome_lights(12)
IMAGES = render_images(TRUTH, LIGHTS)
normals = sf.photometric.normals


@pytest.mark.parametrize("count", [6, 15, 96, 300])
def test_lambertian_sphere_with_shadows_is_exact(count):
    surface = normals(
        render_images(TRUTH, build_dome_lights(count)), build_dome_lights(count), MASK
    )
    assert compute_mean_angle(surface.normals, TRUTH, MASK) < 0.1
    assert np.median(surface.albedo[MASK]) == pytest.approx(0.5, abs=1e-3)
    assert np.median(surface.confidence[MASK]) > 0.9
    assert not surface.normals[~MASK].any()


@pytest.mark.parametrize("count", [3, 4])
def test_three_or_four_lights_are_exact_on_lit_pixels(count):
    images = render_images(TRUTH, build_dome_lights(count))
    assert (
        compute_mean_angle(
            normals(images, build_dome_lights(count).T).normals, TRUTH, (images > 0.05).all(0)
        )
        < 0.1
    )


def test_axes_are_right_up_and_towards_the_camera():
    surface = normals(IMAGES, LIGHTS)
    assert surface.normals[16, 28, 0] > 0.7
    assert surface.normals[4, 16, 1] > 0.7
    np.testing.assert_allclose(
        surface.height[MASK], 16 * (TRUTH[MASK, 2] - TRUTH[MASK, 2].min()), atol=0.15
    )


def test_robust_methods_beat_least_squares_on_a_shiny_sphere():
    lights = build_dome_lights(30)
    images = render_images(TRUTH, lights, gloss=1.0)
    error = {
        m: compute_mean_angle(normals(images, lights, method=m).normals, TRUTH, MASK)
        for m in solvers.METHODS
    }
    assert error["default"] < error["l1"] < error["least-squares"]
    assert error["ebt-lista-ss"] < error["least-squares"]


def test_l1_matches_linear_program(rng):
    observed, slack = rng.random((1, 12)), np.hstack([np.eye(12), -np.eye(12)])
    bounds = [(None, None)] * 3 + [(0, None)] * 24
    optimum = scipy.optimize.linprog(
        [0] * 3 + [1] * 24, A_eq=np.hstack([LIGHTS, slack]), b_eq=observed[0], bounds=bounds
    )
    estimate = solvers.build_l1_solver(LIGHTS)(observed)
    assert np.abs(observed - estimate @ LIGHTS.T).sum() == pytest.approx(optimum.fun, rel=1e-3)


def test_tiled_result_matches_untiled(rng, monkeypatch):
    truth, mask = build_sphere_normals(101)
    images = render_images(truth, LIGHTS, gloss=1.0) + 0.02 * rng.standard_normal((12, 101, 101))
    untiled = normals(images, LIGHTS, mask)
    monkeypatch.setattr(tiles, "MAX_TILE_SIDE", 80)
    tiled = normals(images, LIGHTS, mask)
    assert sf.photometric.angular_error(tiled.normals, untiled.normals)[mask].max() < 0.05
    np.testing.assert_allclose(tiled.confidence, untiled.confidence, atol=1e-3)


def test_normals_are_invariant_to_light_order_length_and_exposure(rng):
    images, order = render_images(TRUTH, LIGHTS, gloss=1.0), rng.permutation(12)
    lights = (LIGHTS * rng.uniform(0.5, 40, (12, 1)))[order].T
    estimate = normals(images[order] * 1e-6, lights).normals
    assert np.abs(estimate - normals(images, LIGHTS).normals).mean() < 1e-4


@pytest.mark.parametrize(
    ("lights", "message"),
    [
        (LIGHTS[:11], "12 images but 11 lights"),
        (LIGHTS * [1, 0, 1], "one plane"),
        (LIGHTS * [1, 1, -1], "behind"),
        (LIGHTS * (np.arange(12) != 4)[:, None], "light 4"),
    ],
)
def test_invalid_lights_raise(lights, message):
    with pytest.raises(sf.InputError, match=message):
        normals(IMAGES, lights)


def test_nan_raises_only_inside_mask():
    images = np.where(MASK, IMAGES, np.nan)
    assert compute_mean_angle(normals(images, LIGHTS, MASK).normals, TRUTH, MASK) < 0.1
    images[5, 16, 17] = np.nan
    with pytest.raises(sf.InputError, match="image 5 holds nan at row 16, column 17"):
        normals(images, LIGHTS, MASK)


def test_diligent_layout_gives_normals_albedo_and_mesh(cli, tmp_path, rng):
    directory = tmp_path / "in"
    strengths = rng.uniform(0.5, 2, (12, 3))
    color = np.array([1, 0.6, 0.3])
    directory.mkdir()
    names = [f"{12 - i:03}.png" for i in range(12)]
    for name, image, strength in zip(names, IMAGES, strengths, strict=True):
        cv2.imwrite(
            str(directory / name),
            (image[..., None] * color * strength * 65535).astype("H")[..., ::-1],
        )
    (directory / "filenames.txt").write_text("\n".join(names))
    np.savetxt(directory / "light_directions.txt", LIGHTS)
    np.savetxt(directory / "light_intensities.txt", strengths)
    cv2.imwrite(str(directory / "mask.png"), MASK.astype("B") * 255)
    scipy.io.savemat(directory / "Normal_gt.mat", {"Normal_gt": TRUTH})
    assert json.loads(cli("normals in -o out --json"))["mean_angular_error"] < 0.1
    np.testing.assert_allclose(np.load("out/albedo.npy")[16, 16], 0.5 * color, atol=2e-3)
    mesh = trimesh.load("out/surface.ply", process=False)
    assert len(mesh.vertices) == MASK.sum()
    assert (mesh.face_normals[:, 2] > 0).all()
    assert cv2.imread("out/normals.png")[16, 16].tolist() == pytest.approx([255, 128, 128], abs=1)
    assert cv2.imread("out/error.png").shape == (33, 33, 3)
    assert not list(tmp_path.glob(".sparsefold*"))


@pytest.mark.parametrize("count_line", ["12\r\n", ""])
def test_rti_layout_with_srgb_jpegs(cli, tmp_path, count_line):
    (tmp_path / "in").mkdir()
    lines = []
    for index, (image, light) in enumerate(zip(IMAGES, LIGHTS, strict=True)):
        encoded = np.where(image < 0.0031308, 12.92 * image, 1.055 * image ** (1 / 2.4) - 0.055)
        cv2.imwrite(
            f"in/shot {20 - index}.JPG",
            np.rint(encoded * 255).astype("B"),
            [cv2.IMWRITE_JPEG_QUALITY, 100],
        )
        lines.append("C:\\My captures\\shot {}.jpg {} {} {}".format(20 - index, *light))
    (tmp_path / "in/coin.lp").write_text(count_line + "\r\n".join(lines))
    cli("normals in -o out")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 1
    cli("normals in -o out --linear")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) > 3


@pytest.mark.parametrize(("curve", "gamma"), [("linear", 1), ("sRGB", 2.2)])
def test_tone_curve_of_8_bit_files_is_detected(cli, tmp_path, curve, gamma):
    (tmp_path / "in").mkdir()
    for index, image in enumerate(IMAGES):
        cv2.imwrite(f"in/{index}.png", np.rint(255 * (1.8 * image) ** (1 / gamma)).astype("B"))
    np.save("in/lights.npy", LIGHTS)
    assert f"12 {curve} photographs" in cli("normals in -o out")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 1


def test_plain_layout_is_read_in_natural_order(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for index, image in enumerate(IMAGES, 1):
        cv2.imwrite(f"in/{index}.tif", image.astype("f"))
    np.savetxt("in/lights.csv", LIGHTS.T, delimiter=",")
    cli("normals in -o out")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 0.1
    cv2.imwrite("in/12.tif", np.zeros((5, 5), "f"))
    assert "12.tif is 5×5" in cli("normals in -o out", 1)
    cv2.imwrite("in/13.tif", IMAGES[0].astype("f"))
    assert "13 images but 12 lights" in cli("normals in -o out", 1)


@pytest.mark.parametrize("alpha_source", ["mask.png", "photographs"])
def test_alpha_channel_is_used_as_mask(cli, tmp_path, alpha_source):
    (tmp_path / "in").mkdir()
    alpha = MASK & (np.arange(33) < 20)
    for index, image in enumerate(IMAGES):
        opacity = alpha if alpha_source == "photographs" else np.ones_like(alpha)
        cv2.imwrite(f"in/{index}.png", (np.dstack([image] * 3 + [opacity]) * 65535).astype("H"))
    if alpha_source == "mask.png":
        cv2.imwrite("in/mask.png", np.dstack([alpha | True] * 3 + [alpha]).astype("B") * 255)
    np.save("in/lights.npy", LIGHTS)
    cli("normals in -o out")
    np.testing.assert_array_equal(np.load("out/normals.npy").any(2), alpha)
    with sf.photometric.open_capture("in") as capture:
        np.testing.assert_array_equal(capture.mask, alpha, strict=True)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("mask.png", MASK.astype("B") * 255),
        ("mask.png", MASK.astype("B")),
        ("mask.png", MASK.astype("H") * 65535),
        ("mask.png", (MASK[..., None] * [0, 0, 255]).astype("B")),
        ("mask.jpg", MASK.astype("B") * 255),
        ("mask.tif", MASK.astype("f")),
    ],
    ids=["8-bit", "0-or-1", "16-bit", "color", "jpeg", "float"],
)
def test_capture_mask_is_boolean_and_indexes_errors(tmp_path, name, pixels):
    for index, image in enumerate(IMAGES):
        cv2.imwrite(str(tmp_path / f"{index}.tif"), image.astype("f"))
    np.save(tmp_path / "lights.npy", LIGHTS)
    cv2.imwrite(str(tmp_path / name), pixels)
    with sf.photometric.open_capture(tmp_path) as capture:
        surface = normals(capture.images, capture.lights, capture.mask)
    np.testing.assert_array_equal(capture.mask, MASK, strict=True)
    assert sf.photometric.angular_error(surface.normals, TRUTH)[capture.mask].mean() < 0.1

    cv2.imwrite(str(tmp_path / name), pixels[1:])
    with pytest.raises(sf.InputError, match="32×33"), sf.photometric.open_capture(tmp_path):
        pass


@pytest.mark.parametrize(
    "mask",
    [MASK.astype("B") * 255, MASK.astype(int), MASK * 0.5, np.dstack([MASK] * 3), MASK.tolist()],
)
def test_numeric_mask_gives_same_result_as_boolean(mask):
    actual, expected = (
        normals(IMAGES + 0.1, LIGHTS, flags, method="least-squares") for flags in (mask, MASK)
    )
    np.testing.assert_array_equal(actual.normals, expected.normals)


def test_rtibuilder_layout_with_16_bit_srgb_tiffs(cli, tmp_path):
    for directory in ("assembly-files", "jpeg-exports"):
        (tmp_path / "in" / directory).mkdir(parents=True)
    for index, image in enumerate(IMAGES):
        encoded = np.where(image < 0.0031308, 12.92 * image, 1.055 * image ** (1 / 2.4) - 0.055)
        planes = np.stack([encoded * 65535] * 3).astype("H")
        orientation_tag = [(274, "H", 1, 1 + index % 8)]
        tifffile.imwrite(
            f"in/jpeg-exports/{index}.tif",
            planes,
            photometric="rgb",
            planarconfig="separate",
            extratags=orientation_tag,
        )
    lines = ["D:\\Münzen\\{}.jpg {} {} {}".format(i, *light) for i, light in enumerate(LIGHTS)]
    (tmp_path / "in/assembly-files/a.lp").write_text("\n".join(lines[::-1]), "cp1252")
    assert "12 sRGB photographs" in cli("normals in -o out")
    assert compute_mean_angle(np.load("out/normals.npy"), TRUTH, MASK) < 0.1

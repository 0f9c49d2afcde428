"""Time and peak memory of every feature, through Python and the command line, at three sizes.

python benchmarks/sizes.py [FEATURE …]

`huge` (24 megapixels) and `tile` (a whole Sentinel-2 tile) take minutes, and run only if named.

Every run is a fresh process, so start-up and reading the input are included. Run it twice:
the first run on a machine also compiles.
"""

import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import tifffile
from common import build_ricker_matrix, draw_gaussian, draw_signals, print_table

import sparsefold as sf
from sparsefold.cli.models import SAMPLE_DIRECTORY
from sparsefold.operators import Convolution

PRELUDE = "import numpy as np, sparsefold as sf\n"
# A child process inherits its parent's peak memory, so measure from a small launcher.
LAUNCHER = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(time.perf_counter() - started, peak)"""


def measure_process(*arguments):
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *arguments]
    seconds, megabytes = map(float, subprocess.check_output(command).split())
    return [seconds, round(megabytes)]


def measure_row(label, code, command):
    """Return `label`, then the seconds and megabytes of the Python `code` and of the `command`."""
    python = measure_process("-c", PRELUDE + code) if code else [None, None]
    cli = measure_process("-m", "sparsefold", *command.split()) if command else [None, None]
    return [label, *python, *cli]


def benchmark_start():
    yield measure_row("import torch", "import torch", None)
    yield measure_row("--help", None, "--help")
    yield measure_row("demo", None, "demo")
    yield measure_row(
        "export", "sf.load('nir-compress-25').export('m.onnx')", "export nir-compress-25 -o m.onnx"
    )


def benchmark_fit():
    for m, n in ((30, 50), (250, 500), (800, 1600)):
        np.save("A.npy", draw_gaussian(m, n))
        yield measure_row(f"{m}×{n}", "sf.fit(np.load('A.npy'))", "fit A.npy -o m.sfold")


def write_batches():
    np.save("A.npy", draw_gaussian(250, 500))
    for count in (10, 10_000, 100_000):
        np.save("Y.npy", draw_signals(draw_gaussian(250, 500), count, snr_db=40)[1].astype("f"))
        yield count


def benchmark_solve():
    sf.fit(draw_gaussian(250, 500), density=0.1, snr_db=40).save("m.sfold")
    for count in write_batches():
        yield measure_row(
            f"{count:,} signals",
            "sf.load('m.sfold').solve(np.load('Y.npy'))",
            "solve m.sfold Y.npy -o X.npy",
        )
    np.save("few.npy", np.load("Y.npy")[:10])
    yield measure_row(
        "10 signals, from A",
        "sf.solve(np.load('A.npy'), np.load('few.npy'))",
        "solve A.npy few.npy -o X.npy",
    )
    np.savetxt("Y.csv", np.load("Y.npy")[:10_000], "%.7g", ",")
    yield measure_row("10,000 signals, CSV", None, "solve m.sfold Y.csv -o X.csv")


def benchmark_lasso():
    for count in write_batches():
        yield measure_row(
            f"{count:,} signals",
            "sf.lasso(np.load('A.npy'), np.load('Y.npy'), 0.1)",
            "lasso A.npy Y.npy --lam 0.1 -o X.npy",
        )


def benchmark_omp():
    for count in write_batches():
        yield measure_row(
            f"{count:,} signals", "sf.omp(np.load('A.npy'), np.load('Y.npy'), 50)", None
        )


def benchmark_convolution():
    wavelet = build_ricker_matrix(41)[20]
    np.savetxt("wavelet.txt", wavelet)
    for length in (1000, 100_000, 1_000_000):
        np.savetxt("y.txt", draw_signals(Convolution(wavelet, length), 1, 0.02, 30)[1].T, "%.7g")
        code = "y = np.loadtxt('y.txt')\n"
        code += "sf.solve(sf.operators.Convolution(np.loadtxt('wavelet.txt'), len(y)), y)"
        command = "solve wavelet.txt y.txt --operator convolution -o x.txt"
        yield measure_row(f"{length:,} samples, text", code, command)


def benchmark_fourier():
    for side in (64, 256, 800):
        write_scene(side, side)
        frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(side)] * 2))
        mask = np.random.default_rng(0).random((side, side)) * frequency < 0.07
        np.savez("k.npz", mask=mask, y=np.fft.fft2(sf.read_image("nir.png"), norm="ortho")[mask])
        code = (
            "k = np.load('k.npz')\nsf.solve(sf.operators.Fourier(k['mask']), k['y'], basis='db4')"
        )
        command = "solve k.npz:mask k.npz:y --operator fourier --basis db4 -o x.npy"
        yield measure_row(f"{side}×{side}", code, command)


def benchmark_examples():
    """Fit with steps=0, since training the network takes a fixed time."""
    nir = sf.read_image(SAMPLE_DIRECTORY / "scene_nir.png")
    blocks = np.lib.stride_tricks.sliding_window_view(nir, (8, 8)).reshape(-1, 64)
    np.save("A.npy", draw_gaussian(16, 64))
    for count in (100, 5000, 50_000):
        np.save("X.npy", np.random.default_rng(0).permutation(blocks)[:count])
        code = "sf.fit(np.load('A.npy'), codes=np.load('X.npy'), steps=0)"
        yield measure_row(
            f"{count:,}, steps=0", code, "fit A.npy --codes X.npy --steps 0 -o m.sfold"
        )


def write_scene(height, width, prefix=""):
    for band in ("nir", "rgb"):
        image = cv2.imread(str(SAMPLE_DIRECTORY / f"scene_{band}.png"), cv2.IMREAD_UNCHANGED)
        image = cv2.copyMakeBorder(image, 0, height, 0, width, cv2.BORDER_REFLECT)
        cv2.imwrite(f"{prefix}{band}.png", image[:height, :width])


def benchmark_recover(sizes=((64, 64), (768, 1024), (2400, 3200))):
    for height, width in sizes:
        write_scene(height, width)
        measure_process(
            "-m", "sparsefold", "image", "measure", "nir-compress-25", "nir.png", "-o", "y.npz"
        )
        code = "sf.load('nir-compress-25').recover(np.load('y.npz')['y'], sf.read_image('rgb.png'))"
        yield measure_row(
            f"{height}×{width}",
            code,
            "image recover nir-compress-25 y.npz --guide rgb.png -o out.png",
        )


def benchmark_upsample(sides=(64, 1000, 3200), counts=(1,), python=True):
    """Upsample 20 m satellite bands with four 10 m bands as guide, in tiled, compressed TIFFs."""
    scene = np.dstack(
        [sf.read_image(SAMPLE_DIRECTORY / f"scene_{band}.png") for band in ("rgb", "nir")]
    )
    for side in sides:
        guide = np.pad(scene, ((0, max(side - 300, 0)),) * 2 + ((0, 0),), "symmetric")[:side, :side]
        small = cv2.resize(guide, (side // 2,) * 2, interpolation=cv2.INTER_AREA)
        bands = [
            np.sqrt(small[..., 3] * small[..., n % 4].astype("f")).astype("H")
            for n in range(max(counts))
        ]
        options = {"tile": (512, 512), "compression": "zstd", "photometric": "minisblack"}
        tifffile.imwrite("guide.tif", guide, planarconfig="contig", **options)
        for count in counts:
            layout = "separate" if count > 1 else None
            tifffile.imwrite("small.tif", np.squeeze(bands[:count]), planarconfig=layout, **options)
            code = "sf.imaging.upsample(sf.read_image('small.tif'), sf.read_image('guide.tif'))"
            command = "upsample small.tif --guide guide.tif -o out.tif"
            yield measure_row(f"{side}×{side}×{count}, ×2", python and code, command)


def benchmark_train():
    for count in (2, 20, 200):
        Path("pairs").mkdir(exist_ok=True)
        for index in range(count):
            write_scene(300, 300, f"pairs/{index}_")
        code = "pairs = dict(sf.imaging.read_pairs('pairs', '*_nir.*', '*_rgb.*')).values()\n"
        code += "sf.imaging.train(pairs, steps=20)"
        command = "image train pairs --target *_nir.* --guide *_rgb.* --steps 20 -o m.sfold"
        yield measure_row(f"{count} pairs, 20 steps", code, command)


def benchmark_normals(sizes=((12, 64, 64), (50, 400, 500), (50, 1200, 1600)), python=True):
    for count, height, width in sizes:
        directory, rng = Path(f"capture-{height}"), np.random.default_rng(0)
        directory.mkdir()
        lights = np.column_stack([rng.uniform(-0.8, 0.8, (count, 2)), np.ones(count)])
        np.savetxt(directory / "lights.txt", lights)
        up, right = (0.4 * np.sin(np.arange(n, dtype="f") / 30) for n in (height, width))
        for index, (x, y, z) in enumerate(
            (lights / np.linalg.norm(lights, axis=1)[:, None]).tolist()
        ):
            shade = (x * right + y * up[:, None] + z) / np.sqrt(1 + right**2 + up[:, None] ** 2)
            gray = (250 * shade.clip(0) ** (1 / 2.2)).astype("B")
            cv2.imwrite(str(directory / f"{index}.jpg"), cv2.merge([gray // 2, gray, gray]))
        code = f"with sf.photometric.open_capture('{directory}') as capture:\n"
        code += "    sf.photometric.normals(capture.images, capture.lights)"
        yield measure_row(
            f"{count} of {height}×{width}", python and code, f"normals {directory} -o out"
        )


def benchmark_huge():
    yield from benchmark_recover([(4000, 6000)])
    yield from benchmark_normals([(50, 4000, 6000)], python=False)


def benchmark_tile():
    yield from benchmark_upsample([10_980], [6], python=False)


FEATURES = {
    f.__name__.removeprefix("benchmark_"): f
    for f in (
        benchmark_start,
        benchmark_fit,
        benchmark_solve,
        benchmark_lasso,
        benchmark_omp,
        benchmark_convolution,
        benchmark_fourier,
        benchmark_examples,
        benchmark_recover,
        benchmark_upsample,
        benchmark_train,
        benchmark_normals,
        benchmark_huge,
        benchmark_tile,
    )
}

if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or list(FEATURES)[:-2]:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            rows += [[name, *row] for row in FEATURES[name]()]
    header = ["Feature", "Size", "Python, s", "MB", "Command, s", "MB"]
    print_table("Whole processes: seconds and peak memory.", header, rows, ".2f")

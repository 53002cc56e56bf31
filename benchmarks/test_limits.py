"""Memory limits at full size, decoding, and the times that a user waits for."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import ROOT, run_measured
from PIL import Image
from workloads import SHAPES, float64_variances, known_variances, photo_windows, prepare, seconds

from gpu_pca import PCA, load, open_data
from gpu_pca.runtime.resources import available_threads
from gpu_pca.sizes import MIB, parse_size

EXTRA = pytest.mark.extra
CLI = [sys.executable, "-m", "gpu_pca"]
MEASURED_DATA_SET = """
import re, sys, numpy as np
from gpu_pca import PCA
rows = np.random.default_rng(0).standard_normal((100, 3, 16, 16), np.float32)
class Samples:
    def __len__(self): return int(sys.argv[1])
    def __getitem__(self, number): return rows[number % 100], 0
pca = PCA(10, device="cpu", memory_limit="100MB").fit(Samples())
print(pca.explained_variance_[0], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def best(*steps, rounds):
    """Return each step's least time, over rounds in which they take turns."""
    return np.min([[seconds(step) for step in steps] for _ in range(rounds)], axis=0)


@pytest.fixture(scope="module")
def photos(size, data_folder):
    folder = data_folder / f"photos-{size}"
    if not folder.exists():
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        for number, pixels in enumerate(photo_windows(SHAPES["wide"][size])):
            Image.fromarray(pixels).save(partial / f"{number:04}.jpg", quality=90)
        partial.rename(folder)
    return folder


def decoded(folder):
    """Pillow alone, on every core."""
    paths = sorted(folder.iterdir())
    X = np.empty((len(paths), np.asarray(Image.open(paths[0])).size), np.uint8)

    def decode(number):
        X[number] = np.asarray(Image.open(paths[number])).ravel()

    with ThreadPoolExecutor(available_threads()) as pool:
        list(pool.map(decode, range(len(paths))))
    return X


def decode_only(folder):
    """As `decoded`, but each array is dropped at once, which saves a copy and its page faults."""
    with ThreadPoolExecutor(available_threads()) as pool:
        list(pool.map(lambda path: np.asarray(Image.open(path)).size, folder.iterdir()))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kind", "limit"), [("file", "256MB"), pytest.param("photos", "400MB", marks=EXTRA)])
def test_peak_memory(figure, request, size, data_folder, tmp_path, kind, limit):
    if kind == "file":
        workload = prepare("tall-floats", size, data_folder)
        path, truth = workload.path, known_variances(workload)
        what = f"a float32 file of {path.stat().st_size / 1e9:.2g} GB"
    else:
        path = request.getfixturevalue("photos")
        truth = float64_variances(decoded(path), 50)
        what = "{:,} JPEGs of {width}×{height}".format(
            (shape := SHAPES["wide"][size])[0], width=shape[2], height=shape[1]
        )
    *_, peak = run_measured(tmp_path, f"fit {path} -k 50 --memory-limit {limit} -o m.npz --scores z.npy")
    allowed = parse_size(limit) + 200 * MIB
    error = np.abs(load(tmp_path / "m.npz").explained_variance_ / truth - 1).max()
    assert error <= 1e-5
    figure(
        f"`gpu-pca fit -k 50 --scores --memory-limit {limit}` on {what}",
        f"peak {peak / 1e6:.0f} MB, error {error:.0e}",
        f"{allowed / 1e6:.0f} MB (the limit plus 200 MiB)",
        peak <= allowed,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_of_a_data_set(figure, size):
    count = {"tiny": 3000, "quick": 100_000, "full": 300_000}[size]
    command = [sys.executable, "-c", MEASURED_DATA_SET, str(count)]
    variance, peak = subprocess.check_output(command, cwd=ROOT).split()
    rows = np.random.default_rng(0).standard_normal((100, 768), np.float32).astype(np.float64)
    truth = np.linalg.norm(rows - rows.mean(axis=0), 2) ** 2 * (count / 100) / (count - 1)
    assert float(variance) == pytest.approx(truth, rel=1e-5)
    peak, allowed = 1024 * int(peak), 100e6 + 200 * MIB
    figure(
        f"A fit of a map-style data set of {count * 768 * 4 / 1e6:.0f} MB, under a limit of 100MB",
        f"peak {peak / 1e6:.0f} MB",
        f"{allowed / 1e6:.0f} MB (the limit plus 200 MiB)",
        peak <= allowed,
    )


@EXTRA
def test_the_colours_of_a_jpeg_folder_cost_little_more_than_its_decoding(figure, rounds, photos):
    pca = PCA(3, device="cpu")
    steps = (lambda: decode_only(photos), lambda: pca.fit(open_data(photos, feature_axis=-1)))
    decoding, fitting = best(*steps, rounds=rounds)
    # Whole numbers in float64, whose sums stay below 2⁵³ and so are exact.
    products, sums = np.zeros((3, 3)), np.zeros(3)
    for path in photos.iterdir():
        pixels = np.asarray(Image.open(path), np.float64).reshape(-1, 3)
        products, sums = products + pixels.T @ pixels, sums + pixels.sum(axis=0)
    truth = np.linalg.eigvalsh(products - np.outer(sums, sums) / pca.n_samples_)[::-1] / (pca.n_samples_ - 1)
    np.testing.assert_allclose(pca.explained_variance_, truth, rtol=1e-10)
    ratio, what = fitting / decoding, f"The colour PCA of {pca.n_samples_:,} pixels in JPEGs, against decoding them"
    figure(what, f"{ratio:.2f}× ({fitting:.2f} s; {decoding:.2f} s)", "1.5×", ratio <= 1.5)


def test_help(figure):
    (taken,) = best(lambda: subprocess.check_output([*CLI, "--help"], cwd=ROOT), rounds=5)
    figure("`gpu-pca --help`", f"{taken:.2f} s", "0.3 s", taken <= 0.3)


def test_a_small_fit(figure):
    from sklearn.datasets import load_iris

    X = load_iris().data
    (taken,) = best(lambda: PCA(2).fit(X), rounds=100)
    figure("A fit of 150 × 4, warm", f"{taken * 1e3:.1f} ms", "5 ms", taken <= 5e-3)


def test_transform_of_one_row(figure):
    from sklearn.decomposition import PCA as Peer

    X = np.random.default_rng(0).standard_normal((1000, 768), np.float32)
    models = PCA(50, device="cpu").fit(X), Peer(50).fit(X)
    ours, theirs = best(*[lambda model=model: model.transform(X[:1]) for model in models], rounds=500)
    measured = f"{theirs / ours:.2f}× as fast ({ours * 1e6:.0f} µs)"
    figure("`transform` of one row of 768, against scikit-learn", measured, "1×", ours <= theirs)


def test_ctrl_c(figure, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 255, (6000, 6000), np.uint8))
    command = [*CLI, "fit", tmp_path / "x.npy", "--solver=full", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        next(line for line in process.stderr if "memory:" in line)
        time.sleep(1.5)
        taken = seconds(lambda: (process.send_signal(signal.SIGINT), process.wait()))
    assert process.returncode == 130
    figure("From Ctrl-C to exit, inside a large SVD", f"{taken:.2f} s", "2 s", taken <= 2)

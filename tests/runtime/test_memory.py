"""Peak resident memory, measured in a process of its own. benchmarks/test_limits.py does so at full size."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from oracle import ROOT
from PIL import Image
from pyarrow import parquet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# The interpreter, its libraries and BLAS's buffers are outside the limit, so a small job loads them first.
MEASURE = """
import os, re, sys
os.environ["OPENBLAS_NUM_THREADS"] = "2"
import dask.threaded, numpy, scipy.linalg
from gpu_pca.cli import main
size = lambda name: 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
main(["fit", sys.argv[1], "-k", "2", "--device", "cpu", "--scores", sys.argv[1] + ".npy"], standalone_mode=False)
before = size("VmRSS")
main(["fit", "--device", "cpu", *sys.argv[2:]], standalone_mode=False)
print(size("VmHWM") - before)
"""


def growth(small, *arguments):
    command = [sys.executable, "-c", MEASURE, small, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("memory"), np.random.default_rng(0)
    part = rng.standard_normal((20_000, 128), dtype=np.float32) / np.arange(1, 129, dtype=np.float32)
    np.save(folder / "small.npy", part[:3000])
    np.save(folder / "tall.npy", np.tile(part, (15, 1)))
    np.save(folder / "wide.npy", np.tile(part.T, (1, 15)))
    for name, count, side in (("small", 3, 8), ("photos", 300, 400)):
        (folder / name).mkdir()
        for number in range(count):
            pixels = rng.integers(0, 255, (4, 4, 3), np.uint8)
            Image.fromarray(pixels).resize((side, side)).save(folder / name / f"{number}.jpg")
    return folder


@pytest.mark.parametrize(
    ("name", "solver"),
    [("tall", "covariance_eigh"), ("tall", "randomized"), ("tall", "full"), ("wide", "gram_eigh")],
)
@pytest.mark.slow
def test_a_file_four_times_the_limit(folder, name, solver):
    options = ["-k", 3, "--solver", solver, "--memory-limit", "38MB", "--scores", folder / "z.npy"]
    components = 3 * 300_000 * 4 * (name == "wide")
    assert growth(folder / "small.npy", folder / f"{name}.npy", *options) <= 38e6 + components


def test_photos_that_decode_to_more_than_the_limit(folder):
    options = ["-k", 2, "--memory-limit", "60MB", "--scores", folder / "z.npy"]
    components = 3 * 480_000 * 8
    assert growth(folder / "small", folder / "photos", *options) <= 60e6 + components


@pytest.mark.slow
@pytest.mark.parametrize(("name", "missing", "limit"), [("tall", "impute", 75), ("wide", "mean", 100)])
def test_a_file_with_gaps_that_is_larger_than_the_limit(folder, name, missing, limit):
    X = np.load(folder / f"{name}.npy")
    X.ravel()[::11] = np.nan
    np.save(folder / "gaps.npy", X)
    options = ["-k", 3, "--missing", missing, "--iterated-power", 2, "--memory-limit", f"{limit}MB"]
    options += ["--scores", folder / "z.npy"]
    assert growth(folder / "small.npy", folder / "gaps.npy", *options) <= 1e6 * limit + 3 * 300_000 * 4 * (
        name == "wide"
    )


@pytest.mark.slow
def test_many_parquet_shards(tmp_path):
    columns = np.random.default_rng(0).standard_normal((384, 50), np.float32)
    parquet.write_table(pa.table(list(columns), [f"feature_{i}" for i in range(384)]), tmp_path / "small.parquet")
    (tmp_path / "shards").mkdir()
    for number in range(1200):
        (tmp_path / "shards" / f"{number}.parquet").hardlink_to(tmp_path / "small.parquet")
    assert growth(tmp_path / "small.parquet", tmp_path / "shards", "-k", 3, "--memory-limit", "150MB") <= 150e6


@pytest.mark.slow
def test_the_scores_of_kept_pixels(folder):
    options = ["-k", 3, "--feature-axis", -1, "--memory-limit", "60MB", "--scores", folder / "z.npy"]
    assert growth(folder / "small", *sorted((folder / "photos").iterdir())[:100], *options) <= 60e6


@pytest.mark.slow
def test_a_very_wide_csv(tmp_path):
    for name, width in (("small.csv", 5), ("wide.csv", 850_000)):
        header = ",".join(f"cg{i:08}" for i in range(width))
        np.savetxt(tmp_path / name, np.random.default_rng(0).random((6, width)), "%.4f", ",", header=header)
    options = ["-k", 3, "--memory-limit", "400MB", "-o", tmp_path / "model.npz"]
    assert growth(tmp_path / "small.csv", tmp_path / "wide.csv", *options) <= 400e6

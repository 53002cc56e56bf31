"""More workers, more rows, and what checkpoints cost. Each figure is a ratio of runs that take turns."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from oracle import ROOT

from gpu_pca import PCA
from gpu_pca.runtime.resources import available_cores
from gpu_pca.sizes import MIB

pytestmark = pytest.mark.extra

ROWS = {"tiny": 20_000, "quick": 300_000, "full": 1_000_000}
FEATURES = {"tiny": 64, "quick": 768, "full": 768}
COMPONENTS = 50


def embeddings(folder, rows, features):
    """float32 rows with variances 1/i."""
    path = folder / f"scaling-{rows}x{features}.npy"
    if not path.exists():
        rng, spreads = np.random.default_rng(0), np.arange(1, features + 1, dtype=np.float32) ** -0.5
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, features)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, rows, 10_000):
                (rng.standard_normal((min(10_000, rows - start), features), np.float32) * spreads).tofile(file)
        partial.rename(path)
    return path


def recorded(path, *flags):
    """The record of `gpu-pca fit`, whose seconds leave out the interpreter's start."""
    command = [
        sys.executable,
        "-m",
        "gpu_pca",
        "fit",
        path,
        "-k",
        COMPONENTS,
        "--device",
        "cpu",
        "--json",
        "-q",
        *flags,
    ]
    return json.loads(subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, check=True).stdout)


def fastest(records):
    return min(record["seconds"]["total"] for record in records)


def test_two_workers(size, data_folder, in_turns, figure):
    distributed = pytest.importorskip("distributed")
    if available_cores() < 2 and size != "tiny":
        pytest.skip("needs two cores")
    path, variances = embeddings(data_folder, ROWS[size], FEATURES[size]), []
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    before = dict(os.environ)
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **settings) as small,
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as large,
    ):
        os.environ.clear()  # of the one BLAS thread that nannies set, which later benchmarks would inherit
        os.environ.update(before)

        def seconds(cluster, data=path):
            with distributed.Client(cluster, set_as_default=False) as client:
                began = time.perf_counter()
                pca = PCA(COMPONENTS, svd_solver="covariance_eigh", device="cpu", client=client).fit(data)
                variances.append(pca.explained_variance_)
                return time.perf_counter() - began

        for cluster in (small, large):
            seconds(cluster, np.load(path, mmap_mode="r")[:1000])
        one, two = map(min, in_turns(lambda: seconds(small), lambda: seconds(large)))
    np.testing.assert_allclose(variances[-1], variances[-2], rtol=1e-5)
    what = f"Two one-thread workers against one, {ROWS[size]:,} × {FEATURES[size]} float32"
    figure(what, f"{one / two:.2f}× ({one:.1f} s and {two:.1f} s)", "at least 1.7×", one / two >= 1.7)


def test_ten_times_the_rows(size, data_folder, in_turns, figure):
    rows, features = ROWS[size], FEATURES[size]
    paths = [embeddings(data_folder, count, features) for count in (rows // 10, rows)]
    few, many = in_turns(*(lambda path=path: recorded(path, "--solver", "covariance_eigh") for path in paths))
    assert many[0]["n_samples"] == 10 * few[0]["n_samples"]
    what, ratio = f"{rows:,} rows of {features} float32 against a tenth of them", fastest(many) / fastest(few)
    figure(
        f"{what}: time", f"{ratio:.1f}× ({fastest(many):.1f} s and {fastest(few):.2f} s)", "at most 11×", ratio <= 11
    )
    low, high = (max(record["peak_memory"] for record in records) / MIB for records in (few, many))
    figure(f"{what}: peak memory", f"{high:.0f} MiB and {low:.0f} MiB", "the same, within 10%", high <= 1.1 * low)


@pytest.mark.parametrize("solver", ["covariance_eigh", "randomized"])
def test_checkpoint_overhead(size, data_folder, in_turns, figure, solver):
    path, folder = embeddings(data_folder, ROWS[size], FEATURES[size]), data_folder / "scaling.checkpoint"

    def seconds(checkpoint):
        shutil.rmtree(folder, ignore_errors=True)
        began = time.perf_counter()
        pca = PCA(COMPONENTS, svd_solver=solver, device="cpu", checkpoint=checkpoint).fit(path)
        assert not any("resuming" in note for note in pca.report_.notes)
        return time.perf_counter() - began

    with_one, without = map(min, in_turns(lambda: seconds(folder), lambda: seconds(None)))
    extra = with_one / without - 1
    what = f"Checkpoints at the default interval, {solver}, {ROWS[size]:,} × {FEATURES[size]} float32"
    figure(what, f"{extra:+.1%} ({with_one:.2f} s and {without:.2f} s)", "under 5%", extra < 0.05)

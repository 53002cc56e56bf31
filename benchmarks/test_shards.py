"""`transform -o FOLDER/`: what a second worker gives, and the memory for many files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from oracle import run_measured
from workloads import on_cores

from gpu_pca.runtime.resources import available_cores

SHARDS = {"tiny": (4, 500), "quick": (40, 20_000), "full": (150, 20_000)}
MANY = {"tiny": 30, "quick": 400, "full": 2000}


def shards(data_folder, count, rows):
    """Return a folder with `in/`, which holds float16 embeddings with ids, and with their model."""
    folder = data_folder / f"shards-{count}x{rows}"
    if not (folder / "model.npz").exists():
        (folder / "in").mkdir(parents=True, exist_ok=True)
        vectors = (np.random.default_rng(0).standard_normal((rows, 384)) / np.arange(1, 385) ** 0.5).astype("f2")
        pd.DataFrame({"id": np.arange(rows), "embedding": list(vectors)}).to_parquet(folder / "in/0.parquet")
        for number in range(1, count):
            shutil.copy(folder / "in/0.parquet", folder / f"in/{number}.parquet")
        run_measured(folder, "fit in/0.parquet -k 128 -o model.npz")
    return folder


def scored(folder, output, flags=""):
    shutil.rmtree(output, ignore_errors=True)
    return run_measured(folder, f"transform model.npz in -o {output}/ --dtype float16 --list-column embedding {flags}")


@pytest.mark.skipif(available_cores() < 2, reason="needs two cores")
def test_two_workers(figure, in_turns, size, data_folder, tmp_path):
    folder = shards(data_folder, *SHARDS[size])

    def seconds(workers):
        with on_cores(workers):
            return scored(folder, tmp_path / "out", f"--workers {workers}")[1]

    one, two = map(min, in_turns(lambda: seconds(1), lambda: seconds(2)))
    what = "Two one-thread workers against one, with their start, on {} Parquet files of {:,} × 384 float16"
    figure(what.format(*SHARDS[size]), f"{one / two:.2f}× ({one:.1f} s and {two:.1f} s)", "1.7×", one / two >= 1.7)


def test_memory_for_many_files(figure, size, data_folder, tmp_path):
    few, many = (scored(shards(data_folder, count, 500), tmp_path / "out")[2] / 1e6 for count in (20, MANY[size]))
    what = f"Peak memory for {MANY[size]:,} files of 500 rows, and for 20"
    figure(what, f"{many:.0f} MB and {few:.0f} MB", "the same, within 10%", many <= 1.1 * few)

"""Tables to scores, against polars with scikit-learn."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from oracle import ROOT
from pyarrow import csv, parquet
from sklearn import decomposition
from workloads import seconds

from gpu_pca import PCA

COMPONENTS = 10
ROWS = {"tiny": 500, "quick": 100_000, "full": 300_000}
# The peer's job. It is timed with each of the two types, and the faster counts.
PEER = """
import polars as pl
from sklearn.decomposition import PCA

def job(path, output, k, dtype):
    frame = pl.read_csv(path) if path.endswith(".csv") else pl.read_parquet(path)
    X = frame["embedding"].to_numpy() if "embedding" in frame else frame.drop("name").to_numpy()
    scores = pl.DataFrame(PCA(k).fit_transform(X.astype(dtype, copy=False))).insert_column(0, frame["name"])
    if output:
        scores.write_csv(output) if path.endswith(".csv") else scores.write_parquet(output)
"""


def numbers(rows, width):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 20)) @ rng.normal(size=(20, width)) + rng.normal(size=(rows, width))


def plain_table(rows):
    columns = {f"v{i}": column for i, column in enumerate(numbers(rows, 100).round(5).T)}
    return pa.table({"name": [f"row{i}" for i in range(rows)], **columns})


def embeddings(rows):
    lists = pa.FixedSizeListArray.from_arrays(numbers(rows, 384).astype(np.float32).ravel(), 384)
    return pa.table({"name": [f"row{i}" for i in range(rows)], "embedding": lists})


UNQUOTED = csv.WriteOptions(quoting_style="none", quoting_header="none")
WRITERS = {
    "columns.csv": lambda rows, path: csv.write_csv(plain_table(rows), path, UNQUOTED),
    "columns.parquet": lambda rows, path: parquet.write_table(plain_table(rows), path),
    "embeddings.parquet": lambda rows, path: parquet.write_table(embeddings(rows // 2), path),
}


@pytest.fixture(scope="module", params=WRITERS)
def path(request, size, data_folder):
    path = data_folder / f"table-{size}-{request.param}"
    if not path.exists():
        WRITERS[request.param](ROWS[size], path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
    return path


def compare(figure, in_turns, what, target, *steps):
    ours, *theirs = (min(times) for times in in_turns(*(partial(seconds, step) for step in steps)))
    ratio = min(theirs) / ours
    figure(what, f"{ratio:.2f}× ({ours:.2f} s against {min(theirs):.2f} s)", f"{target}×", ratio >= target)


def test_the_command_from_a_table_to_scores(figure, in_turns, path, tmp_path):
    pytest.importorskip("polars")
    output = tmp_path / f"scores{path.suffix}"
    run = partial(subprocess.run, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    ours = [sys.executable, "-m", "gpu_pca", "fit", path, f"-k{COMPONENTS}", "-q", "--device=cpu", "--scores", output]
    calls = (f"job({str(path)!r}, {str(output)!r}, {COMPONENTS}, {dtype!r})" for dtype in ("float32", "float64"))
    theirs = [partial(run, [sys.executable, "-c", PEER + call]) for call in calls]
    what = f"`fit --scores` of {path.name} ({path.stat().st_size / 1e6:.0f} MB), against polars with scikit-learn"
    compare(figure, in_turns, what, 1.5, partial(run, ours), *theirs)


def test_python_from_a_table_to_scores(figure, in_turns, path):
    pytest.importorskip("polars")
    exec(PEER, peer := {})
    theirs = [partial(peer["job"], str(path), None, COMPONENTS, dtype) for dtype in ("float32", "float64")]
    what = f"`fit_transform` of {path.name}, against polars with scikit-learn"
    compare(figure, in_turns, what, 1.5, partial(PCA(COMPONENTS, device="cpu").fit_transform, path), *theirs)


@pytest.mark.parametrize("width", [10, 100, 1000])
def test_the_scores_of_a_data_frame(figure, in_turns, size, width):
    frame = pd.DataFrame(numbers(ROWS[size] * 100 // max(width, 100), width)).add_prefix("v")
    k = min(COMPONENTS, width // 2)
    steps = (partial(pca.fit_transform, frame) for pca in (PCA(k, device="cpu"), decomposition.PCA(k)))
    compare(
        figure, in_turns, f"`fit_transform` of a frame of {len(frame):,} × {width:,}, against scikit-learn", 1, *steps
    )

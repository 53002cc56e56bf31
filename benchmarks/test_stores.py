"""A fit from a store that takes 30 ms to answer each request, against the same fit from the local disk."""

import io
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import ROOT
from PIL import Image
from store_server import confine_s3
from workloads import photo_windows

from gpu_pca import PCA, open_data

pytestmark = pytest.mark.extra

LATENCY = 0.03
SHARDS = 8
ROWS = {"tiny": 200, "quick": 25_000, "full": 60_000}  # in a shard
PHOTOS = {"tiny": 10, "quick": 400, "full": 1000}


def embeddings(size, number):
    values = np.random.default_rng(number).standard_normal((ROWS[size], 768), np.float32)
    return values * np.arange(1, 769, dtype=np.float32) ** -0.5


def write_npy(file, size, number):
    np.save(file, embeddings(size, number))


def write_parquet(file, size, number):
    column = pa.FixedSizeListArray.from_arrays(embeddings(size, number).ravel(), 768)
    pq.write_table(pa.table({"embedding": column}), file, row_group_size=5000, use_dictionary=False)


def write_tar(file, size, number):
    with tarfile.open(fileobj=file, mode="w") as archive:
        for index, photo in enumerate(photo_windows((PHOTOS[size], 240 + number, 320, 3))):
            Image.fromarray(photo).save(data := io.BytesIO(), "JPEG", quality=90)
            member = tarfile.TarInfo(f"{number}-{index}.jpg")
            member.size = data.tell()
            archive.addfile(member, io.BytesIO(data.getvalue()))


WRITERS = {"npy": write_npy, "parquet": write_parquet, "tar": write_tar}


@contextmanager
def served(folder, seconds):
    """In a process of its own, though on the same cores."""
    command = [sys.executable, ROOT / "tests" / "store_server.py", folder, str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@pytest.mark.parametrize("kind", WRITERS)
def test_latency_is_hidden(size, data_folder, in_turns, figure, monkeypatch, kind):
    folder = data_folder / "bucket" / f"{kind}-{size}"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(SHARDS):
        if not (path := folder / f"{number}.{kind}").exists():
            with (partial := folder / ".partial").open("wb") as file:
                WRITERS[kind](file, size, number)
            partial.rename(path)
    variances = []

    def seconds(endpoint, place):
        confine_s3(monkeypatch, endpoint)
        open_data(f"s3://bucket/{folder.name}/0.{kind}")  # starts the client, which a process does once
        began = time.perf_counter()
        data = open_data(place, resize=(32, 32) if kind == "tar" else None)
        variances.append(PCA(50, device="cpu").fit(data).explained_variance_)
        return time.perf_counter() - began

    with served(data_folder, LATENCY) as slow, served(data_folder, 0) as quick:
        s3, web = f"s3://bucket/{folder.name}/", f"{slow}/bucket/{folder.name}/"
        runs = [(slow, folder), (slow, s3), (slow, web), (quick, s3)]
        local, by_s3, by_web, undelayed = map(min, in_turns(*(lambda run=run: seconds(*run) for run in runs)))
    np.testing.assert_allclose(variances, [variances[0]] * len(variances), rtol=1e-5)
    what = f"{SHARDS} {kind} shards ({sum(path.stat().st_size for path in folder.iterdir()) / 1e6:,.0f} MB)"
    for how, taken in [("s3://", by_s3), ("http://", by_web)]:
        measured = f"{taken / local:.2f}× ({taken:.1f} s and {local:.1f} s)"
        figure(f"{what} by {how} at 30 ms a request, against the disk", measured, "at most 1.5×", taken <= 1.5 * local)
    figure(f"{what} by s3:// at 30 ms a request, against no delay", f"{by_s3 / undelayed:.2f}×")

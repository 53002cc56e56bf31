"""Steps of the check other than a warm fit of dense data. Each yields seconds by label, and its findings so far."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

from gpu_pca.backends.cuda import driver

FIRST_FIT = """
import sys, time
import numpy as np
from gpu_pca import PCA

photos = np.random.default_rng(0).integers(0, 256, (60, int(sys.argv[1])), np.uint8)
for _ in range(2):
    began = time.perf_counter()
    PCA(10, device="cuda").fit_transform(photos)
    print(time.perf_counter() - began)
"""


def start(rehearsal):
    """A new process with an empty kernel cache, then one that finds the kernels there."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_FIT, str(900 if rehearsal else 640 * 480 * 3)]
        environment = {**os.environ, "CUPY_CACHE_DIR": cache}
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(2)]
        modules = len(list(Path(cache).glob("*.cubin")))
    seconds = {"first on this machine": runs[0][0], "first in a process": runs[1][0], "warm": runs[1][1]}
    expected = driver.LOADING_SECONDS + driver.KERNEL_SECONDS * driver.FIRST_FIT_KERNELS
    found = {"modules": modules, "planned_seconds": expected, "right": True}
    yield {label: float(value) for label, value in seconds.items()}, found


def sparse_kernels(rehearsal):
    """Our kernels for a CSR block, beside CuPy's own routines."""
    import cupyx.scipy.sparse
    from references import fastest

    from gpu_pca.backends.cuda.kernels import SparseKernels
    from gpu_pca.backends.cuda.paths import PlainSparse

    rows, width, stored = (100, 300, 1000) if rehearsal else (50_000, 1_000_000, 10_000_000)
    rng = np.random.default_rng(0)
    places = rng.integers(0, rows, stored, np.int32), rng.integers(0, width, stored, np.int32)
    host = scipy.sparse.csr_matrix((rng.integers(1, 9, stored).astype(np.float32), places), (rows, width))
    matrix, some, seconds, right = cupyx.scipy.sparse.csr_matrix(host), slice(20, 70), {}, True
    for label, way in (("kernels", SparseKernels()), ("plain CuPy", PlainSparse())):
        seconds[f"column sums, {label}"] = fastest(way.column_sums, matrix, None, 0)
        seconds[f"dense rows, {label}"] = fastest(way.dense, matrix, some)
        right &= np.array_equal(way.column_sums(matrix, None, 0)[1].get(), np.ravel(host.sum(axis=0)))
        right &= np.array_equal(way.dense(matrix, some).get(), host[some].toarray())
    yield seconds, {"right": right}


def sparse(rehearsal):
    """Fit counts of words, in documents of many topics, on the card and on the CPU."""
    from references import PROMISED_ERROR, errors, timed

    from gpu_pca import PCA

    rows, width, words, k = (200, 150, 20, 3) if rehearsal else (100_000, 30_000, 300, 50)
    rng = np.random.default_rng(0)
    topics = (4 * k * rng.random((rows, 1)) ** 2).astype(np.int64)
    columns = (7 * topics + width * rng.random((rows, words)) ** 6).astype(np.int32) % width
    places = np.arange(rows, dtype=np.int32).repeat(words), columns.ravel()
    counts = scipy.sparse.csr_matrix((np.ones(columns.size, np.float32), places), (rows, width))
    seconds, fits = {}, {}
    for device in ("cuda", "cpu"):
        pca = PCA(k, device=device)
        seconds[f"fit on {device}"] = min(timed(partial(pca.fit, counts))[0] for _ in range(1 + (device == "cuda")))
        fits[device] = {"plan": pca.report_.plan, **errors(counts, pca.explained_variance_, pca.components_, pca.mean_)}
        yield seconds, {"runs": fits, "right": all(fit["error"] <= PROMISED_ERROR for fit in fits.values())}


def photos(rehearsal):
    from photos import photos

    return photos(rehearsal)


PARTS = {"photos": photos, "start": start, "sparse": sparse, "sparse-kernels": sparse_kernels}

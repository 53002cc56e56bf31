"""Sizes that only a real card can take."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pca import PCA

pytestmark = pytest.mark.skipif("EMULATED_GPU" in os.environ, reason="too large to emulate")


def need(cupy, size):
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[0] < size:
        pytest.skip(f"needs {size / 1e9:.0f} GB of GPU memory")


def test_an_input_of_more_than_2_to_the_32_values(cupy):
    need(cupy, 7e9)
    rng, copies = np.random.default_rng(0), 4400
    first, last = rng.integers(0, 256, (2, 1000, 1000), np.uint8)
    data = cupy.empty((copies, 1000, 1000), np.uint8)
    data[:], data[-100:] = cupy.asarray(first), cupy.asarray(last)
    weights = np.repeat([copies - 100, 100], 1000)
    expected = np.linalg.eigvalsh(np.cov(np.concatenate([first, last]).T, fweights=weights))[::-1][:5]
    pca = PCA(5, device="cuda", svd_solver="covariance_eigh").fit(data.reshape(-1, 1000))
    assert_allclose(pca.explained_variance_, expected, rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_a_sum_of_more_than_2_to_the_31_entries(cupy, working, dtype):
    need(cupy, 24e9)
    order = 46_411
    values = np.random.default_rng(0).integers(0, 256, (200, order), np.uint8)
    shifted = values - 128.0
    with working() as backend:
        total = backend.symmetric_sum(order)
        if dtype == np.uint8:
            total.add_bytes(cupy.asarray(values), gram=False)
        else:
            total.add(cupy.asarray(shifted.astype(dtype)))
        matrix = total.result()
        for row in (0, 2047, 2048, 32_768, order - 1):
            assert_array_equal(matrix[row].get(), shifted[:, row] @ shifted)
        assert_array_equal(matrix.sum(axis=1).get(), shifted.sum(axis=1) @ shifted)


def test_copies_and_arithmetic_overlap_without_a_race(cupy):
    """Blocks large enough that the card lags far behind the host. Exact sums show a single wrong byte."""
    data = np.random.default_rng(0).integers(0, 256, (60_000, 3000), np.uint8)
    fits = [
        PCA(3, device="cuda", svd_solver="covariance_eigh", device_memory_limit=limit).fit(data)
        for limit in ("200MB", "400MB", None)
    ]
    on_cpu = PCA(3, device="cpu", svd_solver="covariance_eigh").fit(data)
    for pca in fits:
        assert_array_equal(pca.mean_, on_cpu.mean_)
        assert_allclose(pca.explained_variance_, on_cpu.explained_variance_, rtol=1e-12)
        assert_allclose(pca.explained_variance_ratio_, on_cpu.explained_variance_ratio_, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_float16_sums_at_a_size_where_the_planner_takes_them(cupy, dtype):
    need(cupy, 8e9)
    rng, width = cupy.random.default_rng(0), 4099
    spreads = (1 / cupy.sqrt(cupy.arange(1, 257))).astype("f4")
    data = rng.standard_normal((300_000, 256), dtype="f4") * spreads @ rng.standard_normal((256, width), dtype="f4")
    data = data.astype(dtype, copy=False)
    data += 5
    pca = PCA(20, device="cuda", svd_solver="covariance_eigh").fit(data)
    assert pca.report_.precision == "mixed" and pca.report_.passes <= 3 and not pca.report_.notes
    mean, scatter = data.mean(axis=0, dtype="f8"), cupy.zeros((width, width))
    for start in range(0, len(data), 10_000):
        centred = data[start : start + 10_000] - mean
        scatter += centred.T @ centred
    assert_allclose(pca.explained_variance_, cupy.linalg.eigvalsh(scatter).get()[::-1][:20] / 299_999, rtol=1e-6)

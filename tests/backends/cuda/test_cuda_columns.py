"""Column statistics of weighted and sparse blocks, and the formulas applied to them, against plain NumPy."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpu_pca.backends import formulas
from gpu_pca.errors import NonFiniteError
from gpu_pca.io.source import Batch, LoadedBlock


def sent(backend, values, weights=None):
    (batch,) = backend.feed([LoadedBlock(Batch(values, weights=weights))])
    return batch


def assert_sums(found, values, origin, weights):
    deviations = values.astype(float) - origin
    for part, expected in zip(found, (origin, weights @ deviations, weights @ deviations**2), strict=True):
        assert_allclose(part.get(), expected, rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), [((1, 3), "f8"), ((700, 45), "u1"), ((40_000, 3), "f4")])
def test_weighted_sums(cupy, cuda, shape, dtype, fused):
    rng = np.random.default_rng(0)
    values, weights = rng.uniform(0, 255, shape).astype(dtype), rng.uniform(0.1, 9, shape[0])
    kernels, row = cuda("kernels").FusedKernels() if fused else cuda("paths").PlainKernels(), len(values) // 2
    for order in "CF":
        found = kernels.column_sums(cupy.asarray(values, order=order), cupy.asarray(weights), row)
        assert_sums(found, values, values[row].astype(float), weights)


def patchy(dtype):
    """With a full column far from zero, an empty column, and empty rows if the full column is left out."""
    rng = np.random.default_rng(0)
    values = rng.integers(1, 100, (90, 12)) * (rng.random((90, 12)) < 0.2)
    values[[0, 40, 41, 89]] = values[:, 5] = 0
    values[:, 0] = 10_000 + rng.integers(0, 9, 90)
    return values.astype(dtype)


@pytest.fixture(params=["kernels", "plain CuPy"])
def sparse_path(request, cuda, monkeypatch):
    if request.param == "plain CuPy":
        monkeypatch.setattr(cuda("backend").CudaBackend, "_sparse_kernels", lambda _: cuda("paths").PlainSparse())


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_sums(working, sparse_path, dtype, weighted):
    weights = np.linspace(1, 3, 90) if weighted else None
    with working() as backend:
        for values in (patchy(dtype), patchy(dtype)[:, 1:], np.zeros((90, 4), dtype)):
            batch = sent(backend, scipy.sparse.csr_array(values), weights)
            found = backend.column_sums(batch.values, batch.weights, 7)
            origin = np.where(values.all(axis=0), values[7], 0).astype(float)
            assert_sums(found, values, origin, weights if weighted else np.ones(90))


@pytest.mark.parametrize("rows", [slice(None), slice(0, 1), slice(39, 43), slice(88, 200), slice(5, 5)])
def test_rows_of_a_sparse_block_become_dense(working, sparse_path, rows):
    values = patchy("f4")[:, 1:]
    matrix = scipy.sparse.csr_array(values)
    matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
    with working() as backend:
        block = sent(backend, matrix).values
        assert block.indices.dtype == block.indptr.dtype == np.int32
        assert_array_equal(backend.dense(block, rows).get(), values[rows], strict=True)


def test_sparse_blocks_take_no_wait_sort_or_scratch(emulator, working):
    width = 1_000_000
    matrix = scipy.sparse.csr_array((np.ones(3), ([0, 1, 1], [5, 5, width - 1])), shape=(2, width))
    with working() as backend:
        assert backend.paths.works("sparse")
        emulator.reset_counts()
        block = sent(backend, matrix).values
        emulator.counts.waits.clear()
        backend.column_sums(block, None, 0)
        assert backend.memory.peak < 4.2 * 8 * width  # the counts and three results
        before = backend.memory.peak
        backend.dense(block)
        assert backend.memory.peak - before < 1.1 * 8 * 2 * width
        assert not emulator.counts.waits and not emulator.counts.operations
        assert not [name for name in emulator.counts.kernels if name.startswith("cupy_")]


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")])
def test_the_formulas_agree_on_both_devices(cupy, dtype):
    origin = np.array([0.0, 3.0, 1e9 + 0.3, -7.1, 1e-140, 1e30, 255.0, 0.1])
    sums = np.array([0.0, 5.0, -11.0, 1e-170, 3e-141, 1e25, -900.0, 0.0])
    squares = np.array([0.0, 31.0, 4e3, 0.0, 7e-280, 1e55, 1e5, 0.0])
    offset, centred = formulas.about_mean(sums, squares, 12.5)
    assert centred[3] == formulas.LEAST_SQUARES and centred[0] == 0
    for found, expected in zip(
        formulas.about_mean(*cupy.asarray([sums, squares]), 12.5), (offset, centred), strict=True
    ):
        assert_allclose(found.get(), expected, rtol=1e-15)
    shift, excess = formulas.short_shift(origin, offset, centred, 12.5, dtype)
    on_gpu = formulas.short_shift(*cupy.asarray([origin, offset, centred]), 12.5, dtype)
    assert_array_equal(on_gpu[0].get(), shift)
    assert_allclose(on_gpu[1].get(), excess, rtol=1e-15)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_bad_value_is_found_on_leaving(cupy, working, dtype, bad):
    values = cupy.ones((50, 7), dtype)
    values[49, 6] = bad
    with working() as backend:
        backend.check_finite(values[:, :6])
    with pytest.raises(NonFiniteError), working() as backend:
        backend.check_finite(values.T)
        backend.check_finite(values[:49])

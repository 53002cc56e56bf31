"""Device memory and pinned memory: the limits hold, and the caller's pools and settings are left alone."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpu_pca import PCA
from gpu_pca.backends.base import Allowance
from gpu_pca.io.source import Batch, LoadedBlock
from gpu_pca.sizes import MIB


def test_a_full_job_raises_the_error_that_cupy_falls_back_on(cupy, working):
    with working(limit=MIB), pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(MIB + 1, np.uint8)


def test_a_small_array_keeps_no_large_one_from_being_made_or_released(cupy, emulator, working):
    """CuPy's own pool fails both."""
    with working():
        pass
    before = emulator.cards[0].allocated
    with working(limit=100 * MIB):
        cupy.empty(60 * MIB, np.uint8)
        small = cupy.empty(1)
        large = cupy.empty(70 * MIB, np.uint8)
    del large
    assert emulator.cards[0].allocated - before <= 512
    del small
    assert emulator.cards[0].allocated == before


def test_a_fit_leaves_the_callers_pool_and_allocator_alone(cupy, unchecked):
    data, pool, requests = np.random.default_rng(0).random((300, 20)), cupy.get_default_memory_pool(), []

    def allocator(size):
        requests.append(size)
        return pool.malloc(size)

    cupy.empty(MIB)  # now idle in the pool
    before = pool.total_bytes(), pool.get_limit()
    with cupy.cuda.using_allocator(allocator):
        PCA(3, device="cuda", device_memory_limit="64MB").fit_transform(data)
        assert cupy.cuda.get_allocator() is allocator
    assert not requests and (pool.total_bytes(), pool.get_limit()) == before


def test_small_arrays_share_pages_that_go_back_to_the_driver(cupy, emulator, working):
    with working():
        pass
    before = emulator.cards[0].allocated
    with working():
        emulator.reset_counts()
        arrays = [cupy.full(1000 + number, number) for number in range(100)]
        assert emulator.counts.mallocs == 1
        assert all((array.get() == number).all() for number, array in enumerate(arrays))
        del arrays
    assert emulator.cards[0].allocated == before


def test_unified_memory_is_budgeted_once(emulator, cuda, monkeypatch):
    """CUDA says that little is free, because the file cache holds the rest."""
    pool, card = 8000 * MIB, emulator.cards[0]
    card.integrated, card.capacity = True, card.allocated + 100 * MIB
    real = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: real._replace(available=pool))
    for limit, least in [(None, pool // 3), (pool, pool // 2)]:
        hardware = cuda("backend").CudaBackend(0, limit).hardware
        device, host = hardware.sharing(pool)
        assert least < device.memory and pool // 5 < host == pool - device.memory


def test_a_shortage_under_wsl_is_a_shortage(cupy, working, monkeypatch):
    def not_ready(size):
        raise cupy.cuda.runtime.CUDARuntimeError(600)

    with working(), monkeypatch.context() as patches, pytest.raises(MemoryError):
        patches.setattr(cupy.cuda, "Memory", not_ready)
        cupy.empty(MIB)


def test_memory_that_pytorch_has_cached_can_be_used(cupy, emulator, working, monkeypatch):
    with working():
        pass
    emulator.cards[0].capacity = emulator.cards[0].allocated + 100 * MIB
    cached = [cupy.cuda.Memory(90 * MIB)]
    sizes = {"reserved_bytes.all.current": 90 * MIB, "active_bytes.all.current": 0}
    torch_cuda = SimpleNamespace(is_initialized=lambda: True, memory_stats=lambda _: sizes, empty_cache=cached.clear)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=torch_cuda))
    with working():
        cupy.empty(MIB, np.uint8)
        assert cached
        cupy.empty(60 * MIB, np.uint8)
    assert not cached


def send(cuda, threads, arrays):
    backend = cuda("backend").CudaBackend(0)
    with backend.job(Allowance(1, threads, 0, MIB)), backend.activate():
        return [batch.values.copy() for batch in backend.feed(LoadedBlock(Batch(array)) for array in arrays)]


def test_blocks_of_every_size_and_kind_pin_at_most_128_mib(cupy, emulator, cuda):
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    dense = [np.broadcast_to(np.uint8(1), (rows, MIB)) for rows in (8, 16, 32, 64, 128, 256)]
    entries = 20_000_000
    sparse = scipy.sparse.csr_array((1, entries))
    sparse.data, sparse.indices = np.broadcast_to(1.0, entries), np.broadcast_to(np.int32(0), entries)
    sparse.indptr, sparse.has_canonical_format = np.array([0, entries], np.int32), True
    emulator.reset_counts()
    with emulator.dry():
        send(cuda, 64, [*dense, sparse])
        pinned_mallocs = emulator.counts.pinned_mallocs
        send(cuda, 64, dense[-1:])
    assert 64 * MIB < emulator.pinned_peak <= 128 * MIB
    assert emulator.counts.pinned_mallocs == pinned_mallocs  # the next job pins nothing more


def test_jobs_that_share_the_pinned_buffers_do_not_mix_their_blocks(cupy, cuda):
    rng = np.random.default_rng(0)
    jobs = [[rng.integers(0, 256, (700, 1000), np.uint8) for _ in range(4)] for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        arrived = list(threads.map(lambda arrays: send(cuda, 2, arrays), jobs))
    assert_array_equal([[array.get() for array in arrays] for arrays in arrived], jobs)

"""Transfers, resident blocks and the limit on device memory."""

import threading

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from gpu_pca.errors import InputError
from gpu_pca.io.source import Batch, LoadedBlock

KIB = 1024


class Counted(LoadedBlock):
    def __init__(self, values, key=None, **rest):
        super().__init__(Batch(values, **rest))
        self.key, self.reads = key, 0

    def read(self):
        self.reads += 1
        return self.batch


def numbered(count, shape=(256, 1024)):
    rng = np.random.default_rng(0)
    return [Counted(rng.integers(0, 256, shape, np.uint8), key) for key in range(count)]


def scatter(backend, blocks):
    total = backend.symmetric_sum(blocks[0].batch.values.shape[1])
    for batch in backend.feed(blocks):
        total.add_bytes(batch.values, gram=False)
    return total.result()


def exact_scatter(blocks):
    shifted = np.concatenate([block.batch.values for block in blocks]) - 128.0
    return shifted.T @ shifted


def assert_fed(backend, blocks):
    # Copied on the device, without a wait that could hide a missing one.
    copies = [batch.values.copy() for batch in backend.feed(blocks)]
    for copy, block in zip(copies, blocks, strict=True):
        assert_array_equal(copy.get(), block.batch.values, strict=True)


@pytest.mark.parametrize("read_ahead", [0, 3])
def test_blocks_of_any_layout_and_size_arrive_in_order(cupy, working, read_ahead):
    data = np.random.default_rng(0).standard_normal((700, 900))
    arrays = [data[:3], data, data.T, data[::-2, 5::3], data[:0], data[:, :1], data.reshape(3, -1)]
    arrays += [
        np.broadcast_to(data[0], (50, 900)),
        data.astype("f2"),
        data.astype("i8")[:, 100:333],
        data[:0],
    ]
    with working(read_ahead=read_ahead) as backend:
        assert_fed(backend, [Counted(array) for array in arrays])
        assert_fed(backend, [])


def test_labels_and_weights_travel_with_their_block(cupy, working):
    block = Counted(np.ones((2, 3)), 0, labels={"name": ["a", "b"]}, skipped={"c": "cut"}, weights=np.arange(2.0))
    with working(resident_bytes=KIB) as backend:
        for _ in range(2):
            (batch,) = backend.feed([block])
            assert (batch.labels, batch.skipped) == (block.batch.labels, block.batch.skipped)
            assert_array_equal(batch.weights.get(), [0, 1])
    assert block.reads == 1


def test_blocks_stay_resident_within_the_allowance_and_the_job(cupy, working):
    blocks = [Counted(np.ones((4, 4)), key=None), *numbered(5)]
    with working(resident_bytes=3 * 256 * KIB) as backend:
        for _ in range(3):
            assert_fed(backend, blocks)
    assert [block.reads for block in blocks] == [3, 1, 1, 1, 3, 3]
    assert backend.memory.held == 0


def test_resident_blocks_give_way_and_the_limit_holds(cupy, working):
    blocks = numbered(12, (4096, 64))
    with working(limit=2600 * KIB, resident_bytes=1 << 30) as backend:
        assert_array_equal(scatter(backend, blocks).get(), exact_scatter(blocks))
        cupy.empty(1200 * KIB, np.uint8)
        assert_array_equal(scatter(backend, blocks).get(), exact_scatter(blocks))
        with pytest.raises(MemoryError, match="no room"):
            cupy.empty(2601 * KIB, np.uint8)
    assert blocks[0].reads == 1 and blocks[-1].reads == 2
    assert backend.memory.peak <= 2600 * KIB


def test_short_of_memory_it_works_in_smaller_pieces(cupy, working):
    """There is room for the sum, two blocks, and a fraction of the scratch that it would like."""
    blocks = numbered(4, (1024, 256))
    with working(limit=(512 + 2 * 256 + 100) * KIB) as backend:
        assert_array_equal(scatter(backend, blocks).get(), exact_scatter(blocks))


def test_memory_that_another_process_takes_meanwhile(emulator, working):
    blocks = numbered(12, (4096, 64))
    with working(resident_bytes=1 << 30) as backend:
        emulator.cards[0].capacity = emulator.cards[0].allocated + 1500 * KIB
        for _ in range(2):
            assert_array_equal(scatter(backend, blocks).get(), exact_scatter(blocks))


def test_the_host_does_not_wait_or_allocate_for_each_block(cupy, emulator, working):
    counts = []
    for blocks in (numbered(8, (16384, 32)), numbered(24, (16384, 32))):
        with working() as backend:
            cupy.get_default_pinned_memory_pool().free_all_blocks()
            emulator.reset_counts()
            pinned = emulator.pinned
            scatter(backend, blocks)
            waits = emulator.counts.waits  # those for events are the copying thread's, for a free buffer
            counts.append([waits.total() - waits["event"], emulator.counts.mallocs, emulator.pinned_peak - pinned])
    assert counts[0] == counts[1]
    assert counts[0][0] == 1 and counts[0][2] <= 512 * KIB  # the one wait is for the last copy


def test_the_next_copy_is_under_way_while_a_block_is_in_use(emulator, working):
    with working() as backend:
        emulator.reset_counts()
        batches = backend.feed(numbered(3))
        next(batches)
        for _ in range(1000):
            if emulator.counts.bytes_moved["upload"] < 512 * KIB:
                threading.Event().wait(0.01)
        assert emulator.counts.bytes_moved["upload"] == 512 * KIB
        batches.close()


def test_a_failed_read_or_an_early_stop_leaves_nothing_behind(cupy, working):
    class Cut(Counted):
        def read(self):
            raise InputError("cut short")

    with working() as backend:
        with pytest.raises(InputError, match="cut short"):
            list(backend.feed([*numbered(3), Cut(np.ones((1, 1))), *numbered(3)]))
        batches = backend.feed(numbered(9))
        next(batches)
        batches.close()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpu-pca-copy")]
        assert_fed(backend, numbered(2))


def test_device_blocks_are_used_in_place(cupy, working):
    values = cupy.ones((10, 4))
    with working(data_gpu=0, resident_bytes=KIB) as backend:
        (batch,) = backend.feed([Counted(values, key=0)])
        assert batch.values is values and backend.to_device(values) is values
        assert backend.memory.peak == 0


def test_sparse_blocks_stay_sparse(cupy, working):
    from cupyx.scipy import sparse

    counts = scipy.sparse.random_array((30, 20), density=0.2, format="csr", rng=0) * 100
    on_card = sparse.csr_matrix(counts)
    blocks = [Counted(counts.astype(np.int32), 0), Counted(counts.astype(np.uint8), 1), Counted(on_card, 2)]
    with working(resident_bytes=1 << 20) as backend:
        for _ in range(2):
            whole, small, same = (batch.values for batch in backend.feed(blocks))
            assert same is on_card and sparse.issparse(whole) and whole.format == "csr"
            assert (whole.dtype, small.dtype) == (np.float64, np.float32)
            assert_array_equal(whole.toarray().get(), counts.toarray().astype(int))
    assert blocks[0].reads == 1


def test_a_large_host_array_reaches_the_device_in_its_own_order(cupy, working):
    array = np.random.default_rng(0).standard_normal((1100, 1000))
    with working() as backend:
        for host in (array, array.T, array[:, ::-1]):
            assert_array_equal(backend.to_device(host).get(), host)

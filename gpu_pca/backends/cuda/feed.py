"""Blocks for the arithmetic: while one is worked on, the next is copied on its own stream and later ones are read.

One core cannot fill pinned memory as fast as the bus empties it, and pinning is slow. So an array is cut into pieces,
which several threads move through a few small pinned buffers. The whole process shares one set of those buffers.
"""

import threading
from collections import deque
from collections.abc import Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from typing import Any

import cupy
import numpy as np

from gpu_pca.arrays import SINGLE, Array, DType, from_host, gpu_of, is_on_gpu, is_sparse, spans
from gpu_pca.backends.base import Allowance, exact_in
from gpu_pca.backends.cuda.kernels import csr_from, parts_of
from gpu_pca.backends.cuda.memory import DeviceMemory, carve_like, is_column_major
from gpu_pca.gpus import on_gpu
from gpu_pca.io.source import Batch, Block
from gpu_pca.prefetch import prefetch
from gpu_pca.sizes import MIB

# The host queues no more than this many blocks ahead of the card, so that Ctrl-C has little to wait for.
QUEUED_BLOCKS = 3

# The buffers pin at most (12 + 3) × 8 MiB. That leaves 8 of the promised 128 MiB for CuPy's copies of small arrays.
MOST_THREADS = 12
SPARE_BUFFERS = 3  # on the bus while every thread fills another
SMALLEST_PIECE, LARGEST_PIECE = 64 * 1024, 8 * MIB
PORTABLE = 1  # cudaHostAllocPortable: pinned for every card


class Feed:
    """One run over some blocks, by a thread inside `activate`."""

    def __init__(self, memory: DeviceMemory, allowance: Allowance, data_gpu: int | None) -> None:
        self.memory, self.allowance, self.data_gpu = memory, allowance, data_gpu
        self._uploader: Uploader | None = None
        self._queued: deque[Any] = deque()

    def batches(self, blocks: Iterable[Block]) -> Generator[Batch, None, None]:
        # Blocks of a device array are views, which are not worth a thread.
        ahead = self.allowance.read_ahead if self.data_gpu is None else 0
        reads: Any = prefetch(self._read, blocks, ahead)
        ready: list[Batch] = []  # emptied as it is yielded, so that only the consumer holds the block
        try:
            with closing(reads):
                for key, batch in reads:
                    started = self._start_if_room(batch) if ready else None
                    if ready:
                        yield ready.pop()
                        self._throttle()
                    ready.append(self._finish(key, batch, started or self._start(batch)))
                    del batch, started
            if ready:
                yield ready.pop()
        finally:
            if self._uploader:
                self._uploader.close()
            self._uploader = None
            self._queued.clear()

    def _read(self, block: Block) -> tuple[Hashable, Batch]:
        """Return the batch, and the key under which it may be kept."""
        if (batch := self.memory.resident(block.key)) is not None:
            return None, batch
        with on_gpu(self.memory.device if self.data_gpu is None else self.data_gpu), cupy.cuda.Stream.null:
            return block.key, block.read()

    def _start_if_room(self, batch: Batch) -> Batch | None:
        """Start the copy or, short of memory, leave it until the consumer has let go of an earlier block."""
        try:
            return self._start(batch)
        except MemoryError:
            if self._uploader:
                self._uploader.finish()  # lets go of the parts that did fit
            return None

    def _start(self, batch: Batch) -> Batch:
        values = self._start_values(batch.values)
        if batch.weights is None or is_on_gpu(batch.weights):
            return replace(batch, values=values)
        return replace(batch, values=values, weights=self._upload(batch.weights), host_weights=batch.weights)

    def _start_values(self, values: Array) -> Array:
        if not is_sparse(values):
            return on_current_gpu(values) if is_on_gpu(values) else self._upload(values)
        dtype = exact_in(values.dtype, SINGLE)  # cuSPARSE has no integer values
        if is_on_gpu(values):
            return on_current_gpu(values).astype(dtype, copy=False)
        index_dtype = np.dtype(np.int32 if max(values.nnz, *values.shape) < 1 << 31 else np.int64)
        data = self._upload(values.data[: values.nnz], dtype)
        indices = self._upload(values.indices[: values.nnz], index_dtype)
        return csr_from([data, indices, self._upload(values.indptr, index_dtype)], like=values)

    def _upload(self, array: Array, dtype: DType | None = None) -> Array:
        self._uploader = self._uploader or Uploader(self.allowance.threads)
        return self._uploader.start(array, dtype)

    def _finish(self, key: Hashable, read: Batch, started: Batch) -> Batch:
        if self._uploader:
            self._uploader.finish()
        if started.values is not read.values:
            self.memory.keep(key, started, _size(started))
        return started

    def _throttle(self) -> None:
        self._queued.append(mark(cupy.cuda.get_current_stream()))
        if len(self._queued) > QUEUED_BLOCKS:
            self._queued.popleft().synchronize()


def on_current_gpu(array: Array) -> Array:
    """Copy a dense array, or a CSR matrix that is on some GPU, to this one, unless it is here already."""
    if not is_on_gpu(array):
        return from_host(cupy, np.asarray(array))
    if gpu_of(array) == cupy.cuda.get_device_id():
        return array
    if is_sparse(array):
        return csr_from([on_current_gpu(part) for part in parts_of(array)], like=array)
    # CuPy would read it in place, over the bus, and would not wait for the other card's queue.
    with on_gpu(gpu_of(array)):
        source = cupy.ascontiguousarray(array)
        cupy.cuda.runtime.deviceSynchronize()
    copy = source.copy()
    cupy.cuda.get_current_stream().synchronize()
    return copy


def _size(batch: Batch) -> int:
    parts = parts_of(batch.values) if is_sparse(batch.values) else [batch.values]
    return sum(int(part.nbytes) for part in [*parts, batch.weights] if part is not None)


class _PinnedBuffer:
    """Not from CuPy's pinned pool, which would keep each size that a buffer has outgrown."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.bytes: Array = np.empty(0, np.uint8)
        self.emptied: Any = None  # the event that follows the last copy out of it

    def wait(self) -> None:
        if self.emptied is not None:
            self.emptied.synchronize()
            self.emptied = None

    def grow(self, size: int) -> None:
        if self.bytes.size < size:
            self.bytes = np.empty(0, np.uint8)  # the old memory is unpinned first
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, PORTABLE), 0)
            self.bytes = np.frombuffer(memory, np.uint8, size)


_BUFFERS = [_PinnedBuffer() for _ in range(MOST_THREADS + SPARE_BUFFERS)]


class Uploader:
    """Call `start` for each array of a block, then `finish`. The current stream is the one that computes."""

    def __init__(self, threads: int) -> None:
        threads = max(1, min(threads, MOST_THREADS))
        self._device = cupy.cuda.get_device_id()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="gpu-pca-copy")
        self._buffers = _BUFFERS[: threads + SPARE_BUFFERS]
        self._turns = cycle(self._buffers)
        self._copies: list[Future[None]] = []
        self._targets: list[Array] = []  # held, so that their memory is not reused while copies are under way

    def start(self, array: Array, dtype: DType | None = None) -> Array:
        """Return the device array that will hold a host matrix or vector, cast to `dtype` on the way."""
        if array.ndim == 1:
            return self.start(array[None], dtype)[0]
        target = cupy.empty(array.size, dtype or array.dtype)
        self._targets.append(target)
        # Arithmetic that is already queued may still use this memory for the array that had it before.
        self._stream.wait_event(mark(cupy.cuda.get_current_stream()))
        # Powers of two, so that the buffers seldom have to grow.
        share = (1 << (target.nbytes // len(self._buffers)).bit_length()) // 2
        piece_bytes = min(LARGEST_PIECE, max(SMALLEST_PIECE, share))
        lines = array.T if is_column_major(array) else array
        piece_size, length = piece_bytes // target.itemsize, lines.shape[1]
        for rows in spans(len(lines), piece_size // max(1, length)):
            for columns in spans(length, piece_size):
                piece, start = lines[rows, columns], rows.start * length + columns.start
                place = target[start : start + piece.size]
                self._copies.append(self._threads.submit(self._copy, piece, place, next(self._turns), piece_bytes))
        return carve_like(target, array)

    def finish(self) -> None:
        """Make later arithmetic wait for the copies. The host waits only until their last piece is queued."""
        for copy in self._copies:
            copy.result()
        cupy.cuda.get_current_stream().wait_event(mark(self._stream))
        self._copies, self._targets = [], []

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._stream.synchronize()
        self._copies, self._targets = [], []
        for buffer in self._buffers:  # no event is left for a job on another card to destroy
            with buffer.lock:
                buffer.wait()

    def _copy(self, piece: Array, place: Array, buffer: _PinnedBuffer, piece_bytes: int) -> None:
        with on_gpu(self._device), buffer.lock:
            buffer.wait()
            buffer.grow(piece_bytes)
            staged = buffer.bytes[: place.nbytes].view(place.dtype)
            np.copyto(staged.reshape(piece.shape), piece)
            place.set(staged, self._stream)
            # A blocking event, on which a waiting thread sleeps and does not spin.
            buffer.emptied = self._stream.record(cupy.cuda.Event(block=True, disable_timing=True))


def mark(stream: Any) -> Any:
    """Return an event that is done when all that `stream` has queued so far is."""
    return stream.record(cupy.cuda.Event(disable_timing=True))

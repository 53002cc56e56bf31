"""Copies from host memory to the device, on a stream of their own.

One core cannot fill pinned memory as fast as the bus empties it, and pinning is slow. So a block is cut into
pieces, which several threads move through a few small pinned buffers.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import cupy
import cupyx
import numpy as np

from gpu_pca.arrays import Array, spans
from gpu_pca.backends.cuda.layout import carve_like, is_column_major
from gpu_pca.sizes import MIB

MOST_THREADS = 12
SPARE_BUFFERS = 4  # on the bus while every thread fills another
SMALLEST_PIECE, LARGEST_PIECE = 64 * 1024, 8 * MIB


class Uploader:
    """Copies one block at a time: `start`, then `finish`. The current stream is the one that computes."""

    def __init__(self, threads: int) -> None:
        threads = max(1, min(threads, MOST_THREADS))
        self._device = cupy.cuda.Device()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="gpu-pca-copy")
        self._copies: list[Future[None]] = []
        self._target: Array = None  # held, so that its memory is not handed out while copies are under way
        self._buffer_count = threads + SPARE_BUFFERS
        self._buffers: SimpleQueue[tuple[Array, Any]] = SimpleQueue()
        for _ in range(self._buffer_count):
            emptied = cupy.cuda.Event(block=True, disable_timing=True)  # waiting threads sleep, not spin
            self._buffers.put((np.empty(0, np.uint8), emptied))

    def start(self, values: Array) -> Array:
        """The device array that will hold a host matrix."""
        self._target = target = cupy.empty(values.size, values.dtype)
        # Arithmetic that is already queued may still use this memory for the array that had it before.
        self._stream.wait_event(mark(cupy.cuda.get_current_stream()))
        lines = values.T if is_column_major(values) else values
        # A power of two, since CuPy would round a pinned buffer up to one.
        share = 1 << (values.nbytes // self._buffer_count).bit_length() >> 1
        piece_bytes = min(LARGEST_PIECE, max(SMALLEST_PIECE, share))
        most, length = piece_bytes // values.itemsize, lines.shape[1]
        for rows in spans(len(lines), most // max(1, length)):
            for columns in spans(length, most):
                piece, start = lines[rows, columns], rows.start * length + columns.start
                place = target[start : start + piece.size]
                self._copies.append(self._pool.submit(self._copy, piece, place, piece_bytes))
        return carve_like(target, values)

    def finish(self) -> None:
        """Make later arithmetic wait for the block. The host waits only until its last piece is queued."""
        for copy in self._copies:
            copy.result()
        cupy.cuda.get_current_stream().wait_event(mark(self._stream))
        self._copies, self._target = [], None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._stream.synchronize()
        self._copies, self._target = [], None

    def _copy(self, piece: Array, place: Array, piece_bytes: int) -> None:
        pinned, emptied = self._buffers.get()
        try:
            with self._device:
                emptied.synchronize()
                if pinned.size < piece.nbytes:
                    pinned = cupyx.empty_pinned(piece_bytes, np.uint8)
                staged = pinned[: piece.nbytes].view(piece.dtype)
                np.copyto(staged.reshape(piece.shape), piece)
                place.set(staged, self._stream)
                emptied.record(self._stream)
        finally:
            self._buffers.put((pinned, emptied))


def mark(stream: Any) -> Any:
    """An event that is done when all that `stream` has queued so far is."""
    return stream.record(cupy.cuda.Event(disable_timing=True))

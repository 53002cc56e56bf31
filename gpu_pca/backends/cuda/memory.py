"""A job's device memory: one limit over every array, and the blocks that stay while there is room.

A `cupy.cuda.MemoryPool` with a limit cannot do this. It splits large free chunks, so one small array can keep
gigabytes from being used or released, and chunks that are free when a pool is dropped never return to the driver.
"""

import gc
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import cupy
from cupy.cuda.memory import OutOfMemoryError

from gpu_pca.arrays import Array, DType
from gpu_pca.gpus import on_gpu
from gpu_pca.io.source import Batch
from gpu_pca.sizes import MIB, format_size

# cudaErrorMemoryAllocation; and cudaErrorNotReady, which is how a shortage can show under WSL.
SHORTAGES = (2, 600)
# Small arrays are cut from pages of the driver's own size, since each call to allocate or free takes its time.
PAGE_BYTES = 2 * MIB
LARGEST_PIECE = PAGE_BYTES // 4
LEAST_PAGED_LIMIT = 128 * PAGE_BYTES


class NoRoomError(OutOfMemoryError):  # type: ignore[misc]
    """CuPy's routines fall back on leaner methods after an error of their own class, and after no other."""

    def __init__(self, size: int, held: int, limit: int) -> None:
        super().__init__(size, held, limit)
        self.args = (
            f"The GPU has no room for {format_size(size)} more: "
            f"the job holds {format_size(held)} and may use {format_size(limit)}.",
        )


class DeviceMemory:
    """Freed memory is handed out again at once, which is safe because all arithmetic is on one stream."""

    def __init__(self, device: int, limit: int) -> None:
        self.device, self.limit = device, limit
        self.used = 0  # by live arrays
        self.held = 0  # taken from the driver
        self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may free an array in the middle of `allocate`
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)
        self._keeps_spares = self._collected = False
        self._resident: dict[Hashable, tuple[Batch, int]] = {}
        self._resident_room = 0
        self._page: Any = None
        self._page_room = 0

    def open(self, resident_bytes: int) -> None:
        self._keeps_spares, self._collected, self._resident_room = True, False, resident_bytes

    def close(self) -> None:
        """Release all that is unused. Arrays that live on go back to the driver when they die."""
        with self._lock, on_gpu(self.device):
            self._resident.clear()
            self._keeps_spares, self._resident_room = False, 0
            self._page, self._page_room = None, 0
            self._release_spares(self.held)

    @property
    def room(self) -> int:
        """The bytes that could still be allocated, at the cost of the resident blocks."""
        with self._lock:
            return int(self.limit - self.used + sum(size for _, size in self._resident.values()))

    def keep(self, key: Hashable, batch: Batch, size: int) -> None:
        """Keep a block if there is room. Passes run in a cycle, so replacing old ones would never give a hit."""
        with self._lock:
            if key is not None and size <= self._resident_room and key not in self._resident:
                self._resident[key] = batch, size
                self._resident_room -= size

    def resident(self, key: Hashable) -> Batch | None:
        entry = self._resident.get(key)
        return entry[0] if entry else None

    def allocate(self, size: int) -> Any:
        """Allocate, for `cupy.cuda.using_allocator`."""
        if not size or cupy.cuda.get_device_id() != self.device:
            return cupy.get_default_memory_pool().malloc(size)
        # Rounding up by at most 3% lets arrays of nearly equal size reuse each other's memory.
        size = round_up(size, min(2 * MIB, max(512, 1 << size.bit_length() >> 6)))
        with self._lock:
            while (memory := self._take(size)) is None:
                if not (self._release_spares(self._shortfall(size)) or self._collect() or self._drop_resident()):
                    raise NoRoomError(size, self.held, self.limit)
            self.used += size
        leased = cupy.cuda.UnownedMemory(memory.ptr, size, _Lease(self, memory), self.device)
        return cupy.cuda.MemoryPointer(leased, 0)

    def _shortfall(self, size: int) -> int:
        """Return what is missing under the limit, or all of `size` if it was the card that had no room."""
        return over if (over := self.held + size - self.limit) > 0 else size

    def _take(self, size: int) -> Any:
        if self._spare[size]:
            return self._spare[size].pop()
        if self.held + size > self.limit:
            return None
        is_piece = self._keeps_spares and size <= LARGEST_PIECE and self.limit >= LEAST_PAGED_LIMIT
        memory = self._piece(size) if is_piece else _from_card(size)
        if memory is not None:
            self.held += size
            self.peak = max(self.peak, self.held)
        return memory

    def _piece(self, size: int) -> Any:
        """Cut memory from the current page, which goes back to the driver with its last piece."""
        if self._page_room < size:
            if (page := _from_driver(PAGE_BYTES)) is None:
                return _from_card(size)
            self._page, self._page_room = page, PAGE_BYTES
        self._page_room -= size
        return cupy.cuda.UnownedMemory(self._page.ptr + self._page_room, size, self._page, self.device)

    def take_back(self, lease: "_Lease") -> None:
        size = lease.memory.size
        with self._lock:
            self.used -= size
            if self._keeps_spares:
                self._spare[size].append(lease.memory)
                lease.memory = None
            else:
                self.held -= size
                with on_gpu(self.device):  # freeing memory on a thread with no card selected would start card 0
                    lease.memory = None

    def _release_spares(self, wanted: int) -> bool:
        before = self.held
        for size in sorted(self._spare, reverse=True):
            while self._spare[size] and before - self.held < wanted:
                self._spare[size].pop()
                self.held -= size
        return self.held < before

    def _collect(self) -> bool:
        """Collect garbage, since an abandoned attempt's traceback may hold its sums. It is slow, so only once."""
        if self._collected:
            return False
        self._collected = True
        gc.collect()
        return True

    def _drop_resident(self) -> bool:
        self._resident_room = 0
        return bool(self._resident and self._resident.popitem())


class _Lease:
    """Lives as long as the last array on its memory, and then hands that memory back."""

    def __init__(self, owner: DeviceMemory, memory: Any) -> None:
        self.owner, self.memory = owner, memory

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, modules may be gone
            self.owner.take_back(self)


def idle_in_pools(device: int) -> int:
    """Return the bytes that CuPy and PyTorch hold unused on the current card. CUDA counts them as used."""
    idle = int(cupy.get_default_memory_pool().free_bytes())
    if torch := _started_torch():
        sizes = torch.cuda.memory_stats(device)
        idle += sizes.get("reserved_bytes.all.current", 0)
        idle -= sizes.get("active_bytes.all.current", 0) + sizes.get("inactive_split_bytes.all.current", 0)
    return idle


def _started_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _from_card(size: int) -> Any:
    """Allocate, or return None. Other libraries' idle memory is released only if the card is full."""
    if (memory := _from_driver(size)) is not None:
        return memory
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := _started_torch():
        torch.cuda.empty_cache()
    return _from_driver(size)


def _from_driver(size: int) -> Any:
    try:
        return cupy.cuda.Memory(size)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status not in SHORTAGES:
            raise
        return None


def scratch(lines: int, length: int, dtype: DType, multiple: int = 1) -> tuple[Array, int]:
    """Return a flat buffer for `lines` lines of `length`, or for fewer if memory is short; and for how many."""
    while True:
        lines = round_up(lines, multiple)
        try:
            return cupy.empty(lines * length, dtype), lines
        except MemoryError:
            if lines <= multiple:
                raise
            lines //= 2


def strides(matrix: Array) -> tuple[int, int]:
    """Return the strides in elements."""
    return matrix.strides[0] // matrix.itemsize, matrix.strides[1] // matrix.itemsize


def is_column_major(matrix: Array) -> bool:
    """Tell whether a column's entries lie closer together than a row's."""
    if 1 in matrix.shape:
        return bool(matrix.shape[1] == 1)
    return bool(abs(matrix.strides[0]) < abs(matrix.strides[1]))


def carve(buffer: Array, *shape: int) -> Array:
    """Return the start of a flat buffer, as a contiguous array."""
    return buffer[: math.prod(shape)].reshape(shape)


def carve_like(buffer: Array, matrix: Array) -> Array:
    """Carve with a matrix's shape and order, so that copying into it needs no transpose."""
    rows, columns = matrix.shape
    return carve(buffer, columns, rows).T if is_column_major(matrix) else carve(buffer, rows, columns)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

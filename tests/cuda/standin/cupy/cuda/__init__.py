"""Devices, memory and streams.

The default stream runs at once. Any other holds its copies back until something waits for them, so that a
missing wait shows as a wrong result.
"""

from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakSet

from cupy._card import Address, Allocation, card, lock, thread
from cupy.cuda import runtime

_streams = WeakSet()


def is_available():
    return card.count > 0


def get_device_id():
    return thread.device


class Device:
    def __init__(self, device=None):
        self.id = thread.device if device is None else int(device)

    def __enter__(self):
        if self.id >= card.count:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        thread.__dict__.setdefault("earlier_devices", []).append(thread.device)
        thread.device = self.id
        return self

    def __exit__(self, *_):
        thread.device = thread.earlier_devices.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def synchronize(self):
        for stream in list(_streams):
            stream.synchronize()

    @property
    def compute_capability(self):
        return card.capability

    @property
    def attributes(self):
        return {"MultiProcessorCount": 80, "SingleToDoublePrecisionPerfRatio": card.double_ratio}

    @property
    def mem_info(self):
        return card.capacity - card.allocated, card.capacity


class Memory:
    size = 0

    def __init__(self, size):
        with lock:
            if card.allocated + size > card.capacity:
                raise runtime.CUDARuntimeError(2)
            self.size = size
            card.allocated += size
            card.peak = max(card.peak, card.allocated)
            card.counts["mallocs"] += 1
        allocation = Allocation(size)
        self.ptr, self.device_id = Address(allocation.address, allocation), thread.device

    def __del__(self, card=card, lock=lock):
        with lock:
            card.allocated -= self.size


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        assert size <= ptr.allocation.bytes.size and device_id == ptr.allocation.device
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, Address(mem.ptr + offset, mem.ptr.allocation)


def _malloc(size):
    try:
        return MemoryPointer(Memory(size), 0)
    except runtime.CUDARuntimeError:
        raise MemoryError(f"Out of memory allocating {size:,} bytes") from None


_default_pool = SimpleNamespace(malloc=_malloc, free_bytes=lambda: 0, free_all_blocks=lambda: None)


def alloc(size):
    return (thread.allocator or _malloc)(size)


@contextmanager
def using_allocator(allocator=None):
    earlier, thread.allocator = thread.allocator, allocator
    try:
        yield
    finally:
        thread.allocator = earlier


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device, self._stream = thread.device, None

    def record(self, stream=None):
        stream = stream or get_current_stream()
        if self._device != (stream._device if stream.ptr else thread.device):
            raise RuntimeError("cudaErrorInvalidResourceHandle: the event belongs to another device")
        self._stream, self._position = stream, stream._queued
        self._clock = stream._seen if stream.ptr else card.clock

    def synchronize(self):
        if self._stream:
            self._stream._run(self._position)
            card.finished = max(card.finished, self._clock)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "a blocking stream would take turns with the default one"
        self.ptr, self._device = 0 if null else id(self), thread.device
        self._pending, self._queued = deque(), 0
        _streams.add(self)
        self._seen = 0  # how much of the default stream's work this one waits for

    def __enter__(self):
        thread.__dict__.setdefault("earlier_streams", []).append(thread.stream)
        thread.stream = self
        return self

    def __exit__(self, *_):
        thread.stream = thread.earlier_streams.pop()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event._stream._run(event._position)
        self._seen = max(self._seen, event._clock)

    def synchronize(self):
        if self.ptr:
            self._run(self._queued)
        else:
            card.wait()

    def _submit(self, copy, allocation):
        if not self.ptr:
            return copy()
        if allocation.last_used > max(self._seen, card.finished):
            raise RuntimeError("a copy may overwrite memory that the default stream is still using")
        with lock:
            self._pending.append(copy)
            self._queued += 1

    def _run(self, position):
        with lock:
            while self._queued - len(self._pending) < position:
                self._pending.popleft()()


Stream.null = Stream(null=True)


def get_current_stream():
    stream = thread.stream
    return stream if stream and stream._device == thread.device else Stream.null

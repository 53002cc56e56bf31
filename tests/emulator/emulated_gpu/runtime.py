"""The CUDA runtime: devices, memory, copies, streams and events."""

import ctypes
from functools import cache, partial

from emulated_gpu import contexts, memory, streams
from emulated_gpu.calls import Failure, Int, entry_point, objects, put, put_handle, put_word, without_effect
from emulated_gpu.contexts import card_of, current_card, thread
from emulated_gpu.hardware import MOST_CARDS, machine
from emulated_gpu.streams import stream_of

ERRORS = {
    1: ("cudaErrorInvalidValue", "invalid argument"),
    2: ("cudaErrorMemoryAllocation", "out of memory"),
    46: ("cudaErrorDevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable"),
    100: ("cudaErrorNoDevice", "no CUDA-capable device is detected"),
    101: ("cudaErrorInvalidDevice", "invalid device ordinal"),
    400: ("cudaErrorInvalidResourceHandle", "invalid resource handle"),
}
NON_BLOCKING = 1
UNREGISTERED, PINNED, DEVICE = 0, 1, 2
# A copy up to this size from ordinary memory does not hold up the host.
SMALL_COPY = 64 << 10

without_effect("cudaGetLastError", "cudaDeviceEnablePeerAccess")


@cache
def c_string(text):
    """The address of a string that is never freed."""
    objects[text] = ctypes.create_string_buffer(text.encode())
    return ctypes.addressof(objects[text])


@entry_point
def cudaGetErrorName(status: Int):
    return c_string(ERRORS[status][0] if status in ERRORS else "cudaErrorUnknown")


@entry_point
def cudaGetErrorString(status: Int):
    return c_string(ERRORS[status][1] if status in ERRORS else "".join(machine.misuses[-1:]))


@entry_point
def cudaDriverGetVersion(version):
    put(version, machine.cuda_version)


@entry_point
def cudaRuntimeGetVersion(version):
    put(version, machine.cuda_version)


@entry_point
def cudaGetDeviceCount(count):
    card_of(0)
    put(count, MOST_CARDS)  # see loading.py


@entry_point
def cudaGetDevice(device):
    card_of(0)
    put(device, thread.device)


@entry_point
def cudaSetDevice(device: Int):
    machine.counts.selections[device] += 1
    contexts.select(device)


@entry_point
def cudaDeviceGetAttribute(value, attribute: Int, device: Int):
    card = card_of(device)
    known = {
        1: 1024,  # threads in a block
        8: 48 << 10,  # shared memory of a block
        10: 32,  # threads in a warp
        16: card.model.multiprocessors,
        18: card.integrated,
        20: 3 if card.busy else 0,  # the compute mode: exclusive to a process, or the default
        33: card.index,  # its PCI bus
        36: card.model.memory_kilohertz,
        37: card.model.bus_bits,
        75: card.model.capability[0],
        76: card.model.capability[1],
        87: card.model.double_ratio,
    }
    put(value, known.get(attribute, 0))


def card_name(device):
    return f"Emulated {card_of(device).model.title} (not a GPU)".encode()


class _Properties(ctypes.Structure):
    """The start of cudaDeviceProp, and room for the rest."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("identifiers", ctypes.c_char * 32),
        ("memory", ctypes.c_size_t),
        ("shared_memory_and_registers", ctypes.c_char * 12),
        ("warp_size", ctypes.c_int),
        ("limits", ctypes.c_char * 48),
        ("major", ctypes.c_int),
        ("minor", ctypes.c_int),
        ("rest", ctypes.c_char * 384),
    )


@entry_point
def cudaGetDeviceProperties(address, device: Int):
    card = card_of(device)
    major, minor = card.model.capability
    properties = _Properties(name=card_name(device), memory=card.capacity, warp_size=32, major=major, minor=minor)
    ctypes.memmove(address, bytes(properties), ctypes.sizeof(properties))


@entry_point
def cudaDeviceCanAccessPeer(answer):
    put(answer, 0)


@entry_point
def cudaDeviceSynchronize():
    current_card()
    streams.wait(streams.device_clock(thread.device), "device")


@entry_point
def cudaMemGetInfo(free, total):
    card = current_card()
    put_word(free, max(0, card.capacity - card.allocated))
    put_word(total, card.capacity)


@entry_point
def cudaMalloc(pointer, size):
    card = current_card()
    put_word(pointer, memory.allocate(size, card) if size else 0)
    machine.counts.mallocs += 1


@entry_point
def cudaHostAlloc(pointer, size):
    current_card()
    put_word(pointer, memory.allocate(size, None) if size else 0)
    machine.counts.pinned_mallocs += 1


@entry_point
def cudaFree(address):
    if not address:  # the usual way to ask for a context
        current_card()
        return
    streams.wait(streams.device_clock(memory.on_device(address, 0).device), "free")
    memory.release(address)
    machine.counts.frees += 1


@entry_point
def cudaFreeHost(address):
    if address:
        streams.wait(streams.device_clock(), "free")
        memory.release(address)


def _kind(address):
    allocation = memory.allocation_at(address)
    if allocation is None:
        return UNREGISTERED
    return PINNED if allocation.card is None else DEVICE


@entry_point
def cudaPointerGetAttributes(attributes, address):
    kind = _kind(address)
    put(attributes, kind)
    put(attributes + 4, -2 if kind == UNREGISTERED else memory.allocation_at(address).device)
    put_word(attributes + 8, 0 if kind == UNREGISTERED else address)
    put_word(attributes + 16, 0 if kind == DEVICE else address)


def _copy(target, source, size, stream, is_blocking):
    if not size:
        return
    target_kind, source_kind = _kind(target), _kind(source)
    direction = "upload" if source_kind != DEVICE else "download" if target_kind != DEVICE else "device"
    machine.counts.copies[direction] += 1
    machine.counts.bytes_moved[direction] += size
    if direction != "download":
        stream.check_overwrite(target, size)
    if direction != "upload":
        memory.on_device(source, size)
    moved = 0 if machine.is_dry else size
    if direction == "download" and not moved:  # or the host would go on with whatever its memory held
        ctypes.memset(target, 0, size)

    if source_kind == PINNED:
        stream.uploads.append((stream.queue(), partial(ctypes.memmove, target, source, moved)))
    elif target_kind == PINNED:
        stream.run(source)
        content = memory.view(source, moved, "u1").tobytes()
        stream.downloads.append((stream.clock[stream], partial(ctypes.memmove, target, content, moved)))
    else:
        stream.run(target, source)
        ctypes.memmove(target, source, moved)
    is_staged = target_kind == UNREGISTERED or (source_kind == UNREGISTERED and size > SMALL_COPY)
    if is_staged or (is_blocking and direction != "device"):
        streams.wait(stream.now(), "copy")


@entry_point
def cudaMemcpy(target, source, size):
    _copy(target, source, size, stream_of(0), is_blocking=True)


@entry_point
def cudaMemcpyAsync(target, source, size, _kind, stream):
    _copy(target, source, size, stream_of(stream), is_blocking=False)


@entry_point
def cudaMemcpyPeer(target, _target_device, source, _source_device, size):
    cudaMemcpy(target, source, size)


@entry_point
def cudaMemcpyPeerAsync(target, _target_device, source, _source_device, size, stream):
    cudaMemcpyAsync(target, source, size, None, stream)


@entry_point
def cudaMemsetAsync(target, byte: Int, size, stream):
    if size:
        memory.on_device(target, size)
        stream_of(stream).run(target)
        machine.counts.kernels["memset"] += 1
        if not machine.is_dry:
            ctypes.memset(target, byte, size)


@entry_point
def cudaMemset(target, byte: Int, size):
    cudaMemsetAsync(target, byte, size, 0)


@entry_point
def cudaStreamCreateWithFlags(handle, flags: Int):
    current_card()
    put_handle(handle, streams.Stream(thread.device, is_blocking=not flags & NON_BLOCKING))


entry_point(cudaStreamCreateWithFlags, "cudaStreamCreateWithPriority")


@entry_point
def cudaStreamIsCapturing(_stream, status):
    put(status, 0)


@entry_point
def cudaStreamSynchronize(stream):
    streams.wait(stream_of(stream).now(), "stream")


@entry_point
def cudaStreamQuery(stream):
    streams.finish(stream_of(stream).now())


@entry_point
def cudaStreamWaitEvent(stream, event):
    stream_of(stream).follow(objects[event].clock)


@entry_point
def cudaEventCreateWithFlags(handle):
    current_card()
    put_handle(handle, streams.Event(thread.device))


@entry_point
def cudaEventRecord(event, stream):
    event, stream = objects[event], stream_of(stream)
    if event.device != stream.device:
        raise Failure(streams.INVALID_HANDLE)
    event.clock = stream.now()


@entry_point
def cudaEventSynchronize(event):
    streams.wait(objects[event].clock, "event")


@entry_point
def cudaEventQuery(event):
    streams.finish(objects[event].clock)


def destroy(handle):
    del objects[handle]


entry_point(destroy, "cudaStreamDestroy")
entry_point(destroy, "cudaEventDestroy")

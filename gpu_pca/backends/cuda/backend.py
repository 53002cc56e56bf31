"""The backend interface on one GPU.

All arithmetic, from any thread, is queued on the device's default stream. That orders it without events, and
lets memory be reused as soon as it is freed. Only copies from the host run beside it.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import cupy
import cupy.cublas
import cupyx
import psutil

from gpu_pca.arrays import Array, DType, is_sparse, spans
from gpu_pca.backends.base import Allowance, Backend, ByteMultiplier, Hardware, exact_in
from gpu_pca.backends.cuda import libraries
from gpu_pca.backends.cuda.checks import checked_paths
from gpu_pca.backends.cuda.feed import Feed, mark, on_current_gpu
from gpu_pca.backends.cuda.memory import DeviceMemory, carve_like, idle_in_pools, round_up
from gpu_pca.backends.cuda.paths import Paths, PlainSparse
from gpu_pca.backends.cuda.sums import ALIGNMENT, TriangleSum
from gpu_pca.errors import NonFiniteError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.source import Batch, Block
from gpu_pca.sizes import MIB, format_size

# A float32 product is summed in runs of this length, which keeps its rounding error near 1e-6.
MATMUL_TERMS = 4096
DOT_TERMS = 1 << 30  # cuBLAS counts them in an int32

# `isfinite(x).all()` would need a temporary, and a CUB reduction that takes seconds to compile.
_flag_non_finite = cupy.ElementwiseKernel("T x", "raw int32 flag", "if (!isfinite(x)) flag[0] = 1;", "flag_non_finite")

INTEGRATED = 18  # cudaDevAttrIntegrated
TYPICAL_CLOCK = 1.5e9
# Compute capabilities with 64 float32 units in a multiprocessor; the others have 128.
HALF_WIDTH = ("60", "70", "72", "75", "80")
# Those whose tensor cores double the float64 rate, and those whose int8 and float16 rates are far above the rest.
DOUBLE_TENSOR_CORES = ("80", "90")
FAST_INT8 = ("80", "90", "100")
FIRST_TENSOR_CORES = 70
# Kernels reach about this share of the memory's nominal bandwidth, and a card that does not say has about this much.
BANDWIDTH_SHARE, TYPICAL_BANDWIDTH = 0.8, 5e11


class _ThreadState(threading.local):
    depth = 0  # of nested calls of `activate`
    buffer: Array = None  # of `shifted`
    non_finite: Array = None  # a flag on the device, which `check_finite` sets


class CudaBackend(Backend):
    xp = cupy

    def __init__(self, device: int, memory_limit: int | None = None, data_gpu: int | None = None) -> None:
        self.device, self.data_gpu = device, data_gpu
        for gpu in {device, device if data_gpu is None else data_gpu}:
            with on_gpu(gpu):
                _follow_caller()
        with on_gpu(device), cupy.cuda.Stream.null:
            # The self-checks have memory of their own, so that they leave nothing in the caller's pool.
            with cupy.cuda.using_allocator(DeviceMemory(device, cupy.cuda.runtime.memGetInfo()[1]).allocate):
                self.paths = checked_paths(device)
            usable, is_unified = usable_memory(device), _is_unified(device)
            self.memory = DeviceMemory(device, min(usable, memory_limit or (usable // 2 if is_unified else usable)))
            hardware = card_hardware(device, self.paths, self.memory.limit)
            self.hardware = replace(
                hardware, largest_eigh=libraries.largest_order(), emulated=is_emulated(device), unified=is_unified
            )
        self.allowance = Allowance(tasks=1, threads=1, read_ahead=0, work_bytes=self.hardware.block_bytes)
        self.notes = []
        self._note_faults()
        self._thread = _ThreadState()

    @contextmanager
    def job(self, allowance: Allowance) -> Iterator[None]:
        self.allowance = allowance
        self.memory.open(allowance.resident_bytes)
        try:
            yield
        finally:
            self._thread.buffer = None
            self.memory.close()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Select the card. Only the outermost exit on a thread waits for it: inner ones would stall its queue."""
        state = self._thread
        with on_gpu(self.device):
            _follow_caller()
            with (
                cupy.cuda.Stream.null,
                nullcontext() if self.uses_callers_pool else cupy.cuda.using_allocator(self.memory.allocate),
                cupyx.errstate(linalg="raise"),
            ):
                state.depth += 1
                try:
                    yield
                except Exception:
                    self._finish_work()  # a NaN, if there was one, is the cause, and is raised instead
                    raise
                else:
                    self._finish_work()
                finally:
                    state.depth -= 1
                    if not state.depth:
                        state.buffer = state.non_finite = None
                        self._note_faults()

    def _finish_work(self) -> None:
        flag, self._thread.non_finite = self._thread.non_finite, None
        if flag is not None and flag.item():
            raise NonFiniteError
        if self._thread.depth == 1:
            cupy.cuda.Stream.null.synchronize()

    def _note_faults(self) -> None:
        self.notes += [note for note in map(self.paths.note, list(self.paths.faults)) if note not in self.notes]

    def feed(self, blocks: Iterable[Block]) -> Iterator[Batch]:
        return Feed(self.memory, self.allowance, self.data_gpu).batches(blocks)

    def to_device(self, array: Array) -> Array:
        with nullcontext() if self._thread.depth else self.activate():
            return on_current_gpu(array)

    def check_finite(self, array: Array) -> None:
        if self._thread.non_finite is None:
            self._thread.non_finite = cupy.zeros(1, cupy.int32)
        _flag_non_finite(array, self._thread.non_finite)

    def column_sums(self, values: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        if is_sparse(values):
            return self._sparse_kernels().column_sums(values, weights, origin_row)
        return self.paths.kernels.column_sums(values, weights, origin_row)

    def dense(self, values: Array, rows: slice = slice(None)) -> Array:
        return self._sparse_kernels().dense(values, rows) if is_sparse(values) else values[rows]

    def _sparse_kernels(self) -> PlainSparse:
        self.paths.works("sparse")
        return self.paths.sparse

    def shifted(self, values: Array, shift: Array, dtype: DType) -> Array:
        state, size = self._thread, values.size * dtype.itemsize
        if state.buffer is None or state.buffer.size < size:
            state.buffer = None
            state.buffer = cupy.empty(size, cupy.uint8)
        if not size:
            return cupy.empty(values.shape, dtype)
        out = carve_like(state.buffer[:size].view(dtype), values)
        self.paths.kernels.shift(values, cupy.ascontiguousarray(shift, exact_in(values.dtype, dtype)), out)
        return out

    def matmul(self, left: Array, right: Array) -> Array:
        if is_sparse(left) or is_sparse(right):
            return left @ right
        # cuBLAS is given bare pointers, so it would notice neither mismatch.
        if left.dtype != right.dtype or left.shape[1] != right.shape[0]:
            raise TypeError(f"cannot multiply {left.dtype}{left.shape} by {right.dtype}{right.shape}")
        if not (left.size and right.size):
            return cupy.zeros((left.shape[0], right.shape[1]), left.dtype)
        out = cupy.empty((left.shape[0], right.shape[1]), left.dtype)
        for run in spans(len(right), MATMUL_TERMS if left.itemsize == 4 else len(right)):
            self.paths.floats.gemm(left[:, run], right[run], out, int(run.start > 0))
        return out

    def sum_of_squares(self, matrix: Array) -> float:
        """Sum through cuBLAS, since CuPy's own `x @ x` would first store every product."""
        entries = (matrix.T if matrix.flags.f_contiguous else matrix).ravel()
        return sum(float(cupy.cublas.dot(entries[run], entries[run])) for run in spans(len(entries), DOT_TERMS))

    def symmetric_sum(self, order: int) -> TriangleSum:
        return TriangleSum(order, self.paths, self.memory, self.allowance.work_bytes)

    def half_sum(self, order: int) -> TriangleSum | None:
        return self.symmetric_sum(order) if self.hardware.half_rate and self.paths.works("halves") else None

    def byte_multiplier(self, left: Array, dtype: DType) -> ByteMultiplier | None:
        # Cutting the rows into digits takes up to three float64 copies of them.
        has_room = 32 * round_up(len(left), ALIGNMENT) * left.shape[1] <= self.memory.room
        usable = has_room and self.paths.works("integers") and self.paths.works("digits")
        return self.paths.digits(left, dtype, self.paths, self.allowance.work_bytes) if usable else None

    def leading_eigh(self, matrix: Array, count: int, reach: float = 0.0) -> tuple[Array, Array]:
        return libraries.leading_eigh(matrix, count)


def _follow_caller() -> None:
    """Put our work after what is queued on the calling thread's own stream, which may produce our input."""
    if (stream := cupy.cuda.get_current_stream()).ptr:
        cupy.cuda.Stream.null.wait_event(mark(stream))


def describe_card(device: int) -> str:
    name, card = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode(), cupy.cuda.Device(device)
    return f"{name}, sm_{card.compute_capability}, {format_size(card.mem_info[1])}"


def is_emulated(device: int) -> bool:
    return bool(cupy.cuda.runtime.getDeviceProperties(device)["name"].startswith(b"Emulated"))


def _is_unified(device: int) -> bool:
    return bool(cupy.cuda.runtime.deviceGetAttribute(INTEGRATED, device))


def usable_memory(device: int) -> int:
    """Return what is free or idle in a pool, less a margin for kernels and libraries that load later."""
    with cupy.cuda.Device(device) as card:
        # Where memory is unified, CUDA counts the file cache as used, although Linux gives it up on demand.
        free = psutil.virtual_memory().available if _is_unified(device) else card.mem_info[0]
        free += idle_in_pools(device)
    return int(free - min(free // 8, 1024 * MIB))


def card_hardware(device: int, paths: Paths, memory: int) -> Hardware:
    card = cupy.cuda.Device(device)
    capability, attributes = card.compute_capability, card.attributes
    single = attributes["MultiProcessorCount"] * (64 if capability in HALF_WIDTH else 128) * 2 * TYPICAL_CLOCK
    double = single / attributes.get("SingleToDoublePrecisionPerfRatio", 32)
    if capability in DOUBLE_TENSOR_CORES:
        double *= 2
    exact = single / 2 if "integers" in paths.faults else single * (24 if capability in FAST_INT8 else 8)
    has_halves = int(capability) >= FIRST_TENSOR_CORES and "halves" not in paths.faults
    half = single * (12 if capability in FAST_INT8 else 3) if has_halves else 0.0
    if "floats" in paths.faults:
        single = double = double / 2
    # The clock is in kilohertz, and each bit of the bus moves twice a cycle.
    bandwidth = attributes.get("MemoryClockRate", 0) * 1e3 * attributes.get("GlobalMemoryBusWidth", 0) / 4
    block_bytes = max(1, min(256 * MIB, memory // 16))
    bandwidth = BANDWIDTH_SHARE * bandwidth or TYPICAL_BANDWIDTH
    return Hardware(
        f"cuda:{device}", single, double, exact, 10e9, block_bytes, memory, half_rate=half, bandwidth=bandwidth
    )

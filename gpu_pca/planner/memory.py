"""Fitting a pass into memory: how many tasks run at once, and how long their blocks are."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpu_pca.backends.base import Allowance
from gpu_pca.backends.cpu.backend import CACHED_BYTES
from gpu_pca.io.fetch.ahead import FETCH_BYTES
from gpu_pca.io.source import Source
from gpu_pca.planner.plan import Machine
from gpu_pca.runtime.segments import Schedule, traffic_bytes
from gpu_pca.sizes import MIB
from gpu_pca.solvers.cost import Cost

# Blocks may take this much even where the components leave less of the limit.
MIN_WORKING_MEMORY = 96 * MIB
# Larger sums are held once, by one task with threaded BLAS.
MAX_PARALLEL_SUM = 160 * MIB
# Work below this is over before a thread has started.
MIN_PARALLEL_BYTES = 2 * MIB
# Up to these sizes, in memory and in a file, the caller's thread takes the rows as one block, and shares its products
# with other threads. Tasks would spend much of so short a pass on their start and on the interpreter lock.
ONE_BLOCK_BYTES, ONE_READ_BYTES = 96 * MIB, 32 * MIB
MIN_LINES = 16
# A panel takes one read for each row, however narrow it is. Below this width, one task with a wider panel is faster.
MIN_PARALLEL_PANEL = 4096
# Blocks on a GPU at once: one arriving, one in use, and the one before, which is not yet let go.
DEVICE_BLOCKS = 3
MAX_PINNED_BYTES = 128 * MIB
# Not derived from the device's memory, or the size quoted in a refusal would grow when it is granted.
MAX_DEVICE_WORK_BYTES = 2048 * MIB
# Kept free on a GPU for CuPy's temporaries and cuSOLVER's work space: a quarter on top, within these bounds.
MIN_HEADROOM, MAX_HEADROOM = MIB // 4, 512 * MIB


@dataclass(frozen=True)
class Reading:
    """What reading a source takes."""

    lines: int
    views: bool  # blocks are views of the caller's array
    costly: bool
    overhead: int
    on_device: bool = False  # the rows are on the GPU that does the work
    remote: bool = False
    one_task: bool = False
    one_thread: bool = False  # the rows come from a GPU or from a generator, so threads cannot share a block

    @classmethod
    def by_rows(cls, source: Source, machine: Machine) -> "Reading":
        return cls(
            source.estimated_rows,
            source.access.in_memory,
            source.access.costly,
            source.access.read_overhead,
            machine.holds(source),
            source.access.is_remote,
            source.access.once is not None,
            source.access.once is not None or source.access.gpu is not None,
        )


@dataclass(frozen=True)
class Footprint:
    schedule: Schedule
    host_bytes: int
    device_bytes: int  # 0 on the CPU


def footprints(cost: Cost, reading: Reading, machine: Machine) -> Iterator[Footprint]:
    """Yield ways to run a pass, from the fastest to the smallest."""
    hardware, threads = machine.hardware, machine.threads
    total_bytes = reading.lines * max(cost.line_bytes, cost.work_line_bytes / 2)
    is_plain = not (hardware.is_gpu or machine.segmented or reading.costly or reading.one_thread or reading.remote)
    if cost.shareable and is_plain and total_bytes <= (ONE_BLOCK_BYTES if reading.views else ONE_READ_BYTES):
        yield _as_one_block(cost, reading, machine)
    if total_bytes < MIN_PARALLEL_BYTES and not reading.costly:
        threads = 1
    # A panel is read in one piece for each row, so it pays to make it wide.
    lines = int(hardware.block_bytes * (4 if cost.by_columns else 1) // max(1.0, cost.line_bytes))
    if lines > cost.efficient_lines:
        lines -= lines % cost.efficient_lines
    lines = max(lines, min(cost.efficient_lines, int(64 * hardware.block_bytes // max(1.0, cost.line_bytes))), 1)
    fewest = MIN_LINES if cost.line_bytes < MIB // 16 and not cost.single_lines else 1
    # Photos may shrink to a single block and still take minutes to decode, so each worker is left a share of them.
    own_lines = reading.lines
    if machine.driver and reading.costly and not cost.by_columns:
        own_lines = min(own_lines, max(MIN_LINES * threads, -(-own_lines // max(1, machine.driver.workers))))
    lines = min(max(lines, fewest), max(1, own_lines))

    shared = -(-own_lines // threads)
    is_lone = hardware.is_gpu or reading.one_task
    if not is_lone and threads > 1 and cost.sum_bytes <= MAX_PARALLEL_SUM and shared >= MIN_LINES:
        # Equal blocks, as many for each task.
        parallel = -(-shared // -(-shared // lines))
        least = MIN_PARALLEL_PANEL if cost.by_columns and not reading.views else cost.efficient_lines // 4
        for block in _halvings(parallel, min(parallel, least)):
            yield _footprint(cost, reading, machine, block, tasks=threads, threads=threads, ahead=0)
    blocks = list(_halvings(lines, min(lines, fewest)))
    if reading.costly and not cost.by_columns and not reading.one_thread:
        # Decoding is most of the work, so every core does it for as long as any length of block leaves room.
        for readers in _halvings(threads, 2) if threads > 1 else ():
            for block in blocks:
                few = min(readers, max(2, -(-readers // block)))
                for ahead in dict.fromkeys((readers, few) if block < reading.lines else (0,)):
                    yield _footprint(cost, reading, machine, block, 1, threads, ahead, readers)
    for block in blocks:
        ahead = threads if reading.costly else min(threads, 4) if hardware.is_gpu else 0 if reading.views else 1
        for count in dict.fromkeys((ahead, min(ahead, 1)) if block < reading.lines else (0,)):
            yield _footprint(cost, reading, machine, block, tasks=1, threads=threads, ahead=count)


def _as_one_block(cost: Cost, reading: Reading, machine: Machine) -> Footprint:
    """Return the footprint of a pass that holds all its lines and their scores once, and waits for nothing."""
    lines, alone = max(1, reading.lines), (replace(cost, work_copies=1), replace(reading, views=True), machine)
    footprint = _footprint(*alone, lines, tasks=1, threads=machine.threads, ahead=0)
    line_bytes = cost.score_line_bytes + (0 if reading.views else cost.line_bytes)
    return replace(footprint, host_bytes=footprint.host_bytes + int(lines * line_bytes))


def _halvings(first: int, least: int) -> Iterator[int]:
    while first > max(1, least):
        yield first
        first //= 2
    yield max(1, least)


def _footprint(
    cost: Cost, reading: Reading, machine: Machine, block: int, tasks: int, threads: int, ahead: int, readers: int = 1
) -> Footprint:
    on_gpu = machine.hardware.is_gpu
    block_bytes = int(block * cost.line_bytes)
    work_bytes = MAX_DEVICE_WORK_BYTES if on_gpu else 8 * machine.hardware.block_bytes
    if cost.whole_lines:
        work_bytes = max(work_bytes if on_gpu else 0, cost.efficient_lines * cost.work_line_bytes)
    elif not on_gpu and 2 * block < cost.efficient_lines:
        work_bytes = max(block_bytes // 2, MIB)
    work_bytes = max(min(work_bytes, block * cost.work_line_bytes), 4096)
    # A block is still held while the next is read, and short ones are copied once more to join them.
    # One more lies freed in the thread's heap, which keeps it resident.
    decoding = max(1, ahead) if reading.costly else 0
    drawn_ahead = 1 if tasks > 1 else 0
    host_blocks = 0 if reading.views else tasks * (3 * machine.cards + ahead + decoding) + drawn_ahead
    host = host_blocks * block_bytes + reading.overhead * tasks * max(readers, ahead)
    host += FETCH_BYTES if reading.remote else 0
    if machine.driver:  # what comes with its tasks, and what waits to be sent back
        host += 3 * tasks * max(block_bytes, traffic_bytes(block_bytes)) + 2 * cost.sum_bytes
    # Of the sums: one for each task, one that waits, and the total. A lone task's are the total, unless it is cut.
    copies = tasks + 2 if tasks > 1 or machine.driver else 2 if machine.segmented else 1
    buffers = tasks * (
        cost.work_copies * work_bytes + cost.task_bytes + (0 if on_gpu else min(CACHED_BYTES, 8 * block_bytes))
    )
    buffers += tasks * cost.block_copies * block_bytes
    if on_gpu:
        buffers += 0 if reading.on_device else DEVICE_BLOCKS * block_bytes
        host += 0 if reading.on_device else min(max(block_bytes, MIB), MAX_PINNED_BYTES)
    during = cost.held_bytes + copies * cost.sum_bytes + buffers
    allowance = Allowance(tasks, threads, ahead, work_bytes)
    # Where fewer blocks are in flight than there are readers, each is read in parts.
    parts = -(-readers // ahead) if ahead else 1
    schedule = Schedule(block, allowance, cost.by_columns, cost.sum_bytes, -(-readers // machine.cards), parts)
    if on_gpu:
        device = max(during, cost.solve_bytes + buffers)
        return Footprint(schedule, host, device + min(max(device // 4, MIN_HEADROOM), MAX_HEADROOM))
    return Footprint(schedule, max(host + during, cost.solve_bytes), 0)


def first_fitting(cost: Cost, reading: Reading, machine: Machine, host_bytes: int) -> tuple[Footprint, bool]:
    """Return the fastest footprint within the memory; else the smallest, and False."""
    smallest = None
    for footprint in footprints(cost, reading, machine):
        if footprint.host_bytes <= host_bytes and footprint.device_bytes <= (machine.hardware.memory or 0):
            return footprint, True
        if (
            smallest is None
            or footprint.host_bytes + footprint.device_bytes <= smallest.host_bytes + smallest.device_bytes
        ):
            smallest = footprint
    assert smallest is not None
    return smallest, False


def fitting_beside(
    cost: Cost, reading: Reading, machine: Machine, left: int, most: int
) -> tuple[Footprint, int | None]:
    """Fit a pass into the host memory that the components have `left` if possible, and else into `most`, beside them.

    Returns the budget that was met too; or the smallest footprint, and None.
    """
    for budget in dict.fromkeys((min(most, max(left, MIN_WORKING_MEMORY)), most)):
        footprint, fits = first_fitting(cost, reading, machine, budget)
        if fits:
            return footprint, budget
    return footprint, None

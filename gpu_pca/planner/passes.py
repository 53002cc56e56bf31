"""Schedules for the passes that are no step of a solver: reading alone, and scoring."""

from dataclasses import replace

from gpu_pca.arrays import SINGLE, DType
from gpu_pca.errors import InputError, advice
from gpu_pca.io.cache import PIECE_BYTES
from gpu_pca.io.source import Source
from gpu_pca.planner.memory import MIN_LINES, Reading, first_fitting, fitting_beside
from gpu_pca.planner.plan import Machine
from gpu_pca.reductions.gaps import TILE_BYTES
from gpu_pca.reductions.scores import ScoresPass
from gpu_pca.runtime.segments import Schedule
from gpu_pca.sizes import format_size
from gpu_pca.solvers.cost import Cost


def reading_schedule(source: Source, machine: Machine) -> Schedule:
    """Schedule a pass that counts, keeps or identifies the rows, which is the host's work whatever the device.

    Kept blocks stay as they are cut, so they leave room for a solver.
    """
    budget, hardware = machine.memory_limit, machine.hardware
    host = replace(hardware, device="cpu", memory=None, block_bytes=min(hardware.block_bytes, PIECE_BYTES))
    cost = Cost(_row_bytes(source), work_line_bytes=1, efficient_lines=MIN_LINES, held_bytes=budget // 2)
    one_task = hardware.is_gpu or machine.driver is None
    reading = replace(Reading.by_rows(source, machine), views=False, costly=True, on_device=False, one_task=one_task)
    footprint, fits = first_fitting(cost, reading, replace(machine, hardware=host), budget)
    if not fits and (needed := footprint.host_bytes - cost.held_bytes) > budget:
        raise InputError(
            f"The job cannot fit: reading {source.name} needs {format_size(needed * 4 / 3)} of memory. "
            + advice("Raise {memory_limit}.")
        )
    schedule = footprint.schedule
    return replace(schedule, block=max(schedule.block, min(MIN_LINES, budget // (64 * source.row_bytes))))


def scoring_schedule(source: Source, machine: Machine, work: ScoresPass) -> Schedule:
    components, excerpt = work.projection.components, work.excerpt
    cost = scoring_cost(source, machine, len(components), components.dtype, work.projection.dtype, bool(work.errors))
    if excerpt:  # it is held by the task that makes it, while it waits, and by its consumer
        kept, preview = (
            3 * source.dtype.itemsize * one.shape[-1] for one in (excerpt.columns, excerpt.preview_columns)
        )
        if source.schema.density is None:  # at most every row of a block is kept
            cost = replace(cost, line_bytes=cost.line_bytes + preview + kept + source.row_bytes)
        else:
            task_bytes = cost.task_bytes + excerpt.most_rows * kept
            cost = replace(cost, line_bytes=cost.line_bytes + preview, task_bytes=task_bytes)
    if work.filling:
        cost = with_filling(cost, source, 0 if work.filling.basis is None else len(work.filling.basis))
    if work.keeps_rows:  # the filled rows wait for their turn, and are copied by their consumer
        cost = replace(cost, block_copies=2 * cost.block_copies, line_bytes=max(cost.line_bytes, source.row_bytes))
    reading, limit = Reading.by_rows(source, machine), machine.usable_memory
    footprint, budget = fitting_beside(cost, reading, machine, limit - components.nbytes, limit)
    if budget is not None:
        return footprint.schedule
    needed, argument = footprint.host_bytes + machine.reserved, "memory_limit"
    if footprint.device_bytes > (machine.hardware.memory or 0):
        needed, argument = footprint.device_bytes, "device_memory_limit"
    raise InputError(f"The job cannot fit: scoring {source.name} needs {format_size(needed)}. Raise {argument}.")


def scoring_cost(source: Source, machine: Machine, k: int, held: DType, working: DType, errors: bool) -> Cost:
    """Return the memory of a pass for scores, with components of dtype `held` and products in `working`."""
    d, is_gpu = source.n_features, machine.hardware.is_gpu
    # float64 rows of length d: the mean, its parts for single precision, and a sparse product's own matrix.
    vectors = (4 if working == SINGLE else 1) + (0 if source.schema.density is None else k)
    # Beside the work buffer: a CPU task's results, the errors' temporaries, a strip of components in another dtype.
    extras = [0 if is_gpu else 2, 1 if errors else 0, 0 if working == held else 1]
    return Cost(
        line_bytes=_row_bytes(source) + 16 * k,
        work_line_bytes=d * working.itemsize,
        efficient_lines=256,
        work_copies=1 + sum(extras),
        shareable=not errors and source.schema.density is None,
        score_line_bytes=24 * k,
        single_lines=is_gpu,  # or wide rows would need far more of a card to be scored than to be fitted
        task_bytes=8 * d * vectors,
        held_bytes=k * d * held.itemsize if is_gpu else 0,
    )


def with_filling(cost: Cost, source: Source, k: int) -> Cost:
    """Return the cost of a pass that first fills the gaps of each block, from `k` components."""
    d, tile_bytes = source.n_features, min(TILE_BYTES, 8 * source.n_features * source.estimated_rows)
    return replace(
        cost,
        shareable=False,
        # The filled block, the one before it, the rows that are kept, and a mask or the tiles of a large block.
        block_copies=8 if source.dtype.itemsize == 2 else 4,
        task_bytes=cost.task_bytes + (6 if k else 2) * tile_bytes + 8 * d * (k + 8),
        held_bytes=cost.held_bytes + 8 * d * (k + 5),
    )


def _row_bytes(source: Source) -> float:
    """Return what a row takes. A sparse one's values and indices are copied and widened along the way."""
    return source.row_bytes if source.schema.density is None else 32 * source.n_features * source.schema.peak_density

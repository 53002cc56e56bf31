"""What a solver tells the planner."""

from dataclasses import dataclass

from gpu_pca.arrays import DType
from gpu_pca.backends.base import GPU_SINGLE_TERMS, LARGEST_STACKED_ORDER, Hardware

# What the host takes to launch a product on a GPU.
LAUNCH_SECONDS = 25e-6


@dataclass(frozen=True)
class Problem:
    n: int
    d: int
    k: int  # a guess, where a share of the variance is asked for
    dtype: DType
    density: float | None = None
    scale: bool = False
    weighted: bool = False
    oversamples: int = 10
    peak_density: float = 1.0
    on_device: bool = False  # the rows are on the GPU that does the work
    earlier_rank: int | None = None  # the rows of length d that stand for a model which is being updated

    @property
    def has_exact_sums(self) -> bool:
        return self.dtype.itemsize == 1 and not self.weighted and self.density is None

    def feed_seconds(self, hardware: Hardware) -> float:
        """Estimate the time to bring every value to the arithmetic once. For a GPU that is any copy from the host."""
        copied = max(1.0, self.dtype.itemsize / 2) if hardware.is_gpu else 1.0
        return 0.0 if self.on_device else self.n * self.d * copied / hardware.feed_rate

    def traffic_seconds(self, hardware: Hardware, value_bytes: int) -> float:
        """Estimate the time for a GPU's kernels to read and write this many bytes for each value."""
        return self.n * self.d * value_bytes / hardware.bandwidth

    def statistics_seconds(self, hardware: Hardware) -> float:
        """Column sums in float64, which a GPU does while it waits for the next block."""
        return 0.0 if hardware.is_gpu else 2.5 * self.feed_seconds(hardware)


@dataclass(frozen=True)
class Cost:
    """Bytes are those on the device that does the arithmetic. A line is a row, or a column if `by_columns`."""

    line_bytes: float  # as stored
    work_line_bytes: int  # in the work buffer
    efficient_lines: int  # a block shorter than this slows the products down
    # The work buffer must hold whole lines, and cannot take them a strip at a time.
    whole_lines: bool = False
    work_copies: int = 1  # arrays of the work buffer's size
    block_copies: int = 0  # arrays of the block's size, for filling its gaps
    by_columns: bool = False
    shareable: bool = False  # nearly all of its work is in products, which threads can share within one block
    score_line_bytes: int = 0  # for a line's products with the vectors, and their copies
    single_lines: bool = False  # rather than be refused, it takes blocks down to one line

    sum_bytes: int = 0  # one task's sums
    task_bytes: int = 0  # a task's other arrays, beside its block and its work buffer
    held_bytes: int = 0  # what the solver keeps while a pass runs
    solve_bytes: int = 0  # its peak between passes

    passes: int = 1
    flops: float = 0.0
    seconds: float = 0.0
    solve_seconds: float = 0.0  # the part of `seconds` that lies between passes
    step_seconds: float = 0.0  # of one more step, for an iteration
    feeds: float = 1.0  # how many times `seconds` includes `Problem.feed_seconds`
    dense_order: int = 0  # of the largest matrix that it must give to the dense eigensolver
    exact: bool = False  # the sums are integers
    ends_in_double: bool = False  # whichever precision it starts in


def rate(hardware: Hardware, double: bool) -> float:
    return hardware.double_rate if double else hardware.single_rate


def symmetric_seconds(problem: Problem, hardware: Hardware, order: int, exact: bool, double: bool) -> float:
    """Estimate the time of the pass that sums a scatter or Gram matrix of that order."""
    values = float(problem.n) * problem.d
    seconds = problem.feed_seconds(hardware)
    if exact:  # the values are packed, and read again
        return seconds + values * (order + 64) / hardware.exact_rate + problem.traffic_seconds(hardware, 3)
    seconds += values * (order + 64) / rate(hardware, double) + problem.statistics_seconds(hardware)
    if hardware.is_gpu and not double and order <= LARGEST_STACKED_ORDER:  # both triangles are computed
        seconds += values * order / hardware.single_rate
    elif hardware.is_gpu and not double:  # each short product reads and writes the whole triangle
        seconds += values / order / GPU_SINGLE_TERMS * max(LAUNCH_SECONDS, 4 * order**2 / hardware.bandwidth)
    # They are read for their means, shifted, and read again.
    return seconds + problem.traffic_seconds(hardware, 2 * problem.dtype.itemsize + (16 if double else 8))


def product_seconds(problem: Problem, hardware: Hardware, block: int, double: bool) -> float:
    """Estimate the time of a pass that multiplies vectors by the scatter matrix. It reads shifted values twice."""
    seconds = 4.0 * problem.n * problem.d * (block + 6) / rate(hardware, double) + problem.feed_seconds(hardware)
    return seconds + problem.traffic_seconds(hardware, problem.dtype.itemsize + (24 if double else 12))


def tile_bytes(order: int, double: bool) -> int:
    """The scratch for one tile of a symmetric product."""
    return min(order, 2048) ** 2 * (8 if double else 4)

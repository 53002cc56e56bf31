"""How a pass is cut into segments, one for each task, and how far it has come.

Cuts fall between the blocks that a task joins, so they change no product, only the order in which sums are added.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from gpu_pca.backends.base import Allowance
from gpu_pca.errors import InputError
from gpu_pca.io.source import Batch, Block
from gpu_pca.reductions.base import Statistics, Stored
from gpu_pca.sizes import MIB

# Bytes a second at which a task's sums are finished, sent and merged.
SUM_RATE = 1e9


@dataclass(frozen=True)
class Schedule:
    block: int  # rows, or the columns of a panel
    allowance: Allowance
    by_columns: bool = False
    sum_bytes: int = 0  # of one task
    readers: int = 1  # threads that decode for each task, whichever blocks the parts belong to
    parts: int = 1  # a block of rows is read in at least so many, which threads share

    @property
    def part_rows(self) -> int:
        return max(1, self.block // self.parts)


def waiting_sums(tasks: int, sum_bytes: int) -> int:
    """Return how many finished sums a cluster's workers may hold for so many tasks, until they can be merged."""
    return tasks * (4 if sum_bytes <= 16 * MIB else 1)


def traffic_bytes(block_bytes: int) -> int:
    """Return the most bytes of rows that may travel with a task to a worker, or of their results that come back."""
    return min(16 * MIB, 4 * block_bytes)


# An open-ended segment holds at least this many blocks, unless it is told to end.
MIN_BLOCKS = 40
# A segment is at most this many times as long as the last one timed, since a short one tells little of a long one.
MAX_GROWTH = 16


@dataclass(frozen=True)
class Segment:
    """Consecutive blocks, the work of one task."""

    blocks: Iterable[Block]  # a list, unless the task is the only one
    start: int  # the rows, or columns, before it
    join: int  # short blocks are joined up to this size
    sampled: bool = False  # its blocks are not consecutive, so `start` does not name them
    readers: int = 1
    is_fetching: bool = False  # its remote bytes are being fetched ahead already


@dataclass
class Throughput:
    """The rows or columns that the last task covered, and the time that it took."""

    size: int = 0
    seconds: float = 0.0

    def covers(self, seconds: float) -> int:
        """Return what a task would get through in `seconds`, or 0 until one has been timed."""
        return int(self.size * min(seconds / max(self.seconds, 1e-6), MAX_GROWTH))


class Segmenter:
    """Hands out the segments of a pass of about `length` rows or columns, from `start` on."""

    def __init__(
        self, blocks: Iterator[Block], start: int, length: int, block: int, sampled: bool = False, readers: int = 1
    ) -> None:
        self.readers = readers
        self.start, self.length, self.block, self.sampled = start, length, block, sampled
        self._blocks = blocks
        self.breaks: set[int] = set()  # positions across which no blocks are joined
        self._groups = grouped(blocks, block, lambda covered: start + covered in self.breaks)

    @property
    def left(self) -> int:
        return self.length - self.start

    def whole(self) -> Segment:
        return Segment(self._blocks, self.start, self.block, self.sampled, self.readers)

    def cut(
        self, size: int, may_cut: Callable[[int], bool] = lambda position: True, stop: int | None = None
    ) -> Segment | None:
        """Cut at least one block, and about `size` rows or columns, unless the position `stop` comes sooner.

        `may_cut` keeps together blocks that share a read.
        """
        blocks: list[Block] = []
        start = self.start
        for group in self._groups:
            blocks += group
            self.start += sum(block.size for block in group)
            if self.start - start + self.block > size and may_cut(self.start):
                break
            if stop is not None and self.start >= stop:
                break
        return Segment(blocks, start, self.block, self.sampled, self.readers) if blocks else None

    def open_ended(self, must_end: Callable[[], bool], seconds: float) -> Iterator[Segment]:
        """Yield segments that run until `must_end`, or for `seconds`. Each is to be used up before the next."""

        def blocks(first: list[Block]) -> Iterator[Block]:
            deadline = time.monotonic() + seconds
            for count, group in enumerate(chain([first], self._groups), 1):
                self.start += sum(block.size for block in group)
                yield from group
                if must_end() or (count >= MIN_BLOCKS and time.monotonic() > deadline):
                    return

        for group in self._groups:
            yield Segment(blocks(group), self.start, self.block, self.sampled, self.readers)


def grouped(
    blocks: Iterable[Block], size: int, breaks_after: Callable[[int], bool] = lambda covered: False
) -> Iterator[list[Block]]:
    """Yield groups of consecutive blocks, as many as stay within `size`."""
    group: list[Block] = []
    held = covered = 0
    for block in blocks:
        if group and held + block.size > size:
            yield group
            group, held = [], 0
        group.append(block)
        held, covered = held + block.size, covered + block.size
        if held >= size or breaks_after(covered):
            yield group
            group, held = [], 0
    if group:
        yield group


@dataclass(frozen=True)
class Position:
    done: int = 0  # the rows or columns that have been merged, skipped files included
    skipped: dict[str, str] = field(default_factory=dict)  # among those done
    complete: bool = False

    def advanced(self, size: int, skipped: dict[str, str]) -> "Position":
        return Position(self.done + size, {**self.skipped, **skipped} if skipped else self.skipped)


@dataclass
class PassState:
    """A pass under way. `total` is always the statistics of all that lies before `position`."""

    name: str = ""  # the reduction's stored name
    passes_before: int = 0
    solver_state: Stored = field(default_factory=dict)  # all that the solver needs to start this pass again
    position: Position = field(default_factory=Position)
    total: Statistics | None = None


def remaining(blocks: Iterator[Block], position: Position) -> Iterator[Block]:
    """Yield the rows after those done, which a run with another plan may have cut differently."""
    left, skipped = position.done, frozenset(position.skipped)
    while left and (block := next(blocks, None)) is not None:
        if block.size > left:
            yield _Tail(block, left, skipped)
        left -= min(left, block.size)
    yield from blocks


class _Tail(Block):
    """A block without its first `done` rows."""

    def __init__(self, block: Block, done: int, skipped: frozenset[str]) -> None:
        self.block, self.done, self.skipped = block, done, skipped
        self.size = block.size - done

    def read(self) -> Batch:
        batch = self.block.read()
        rows = batch.values.shape[0]
        if batch.kept is not None:
            first = int((batch.kept < self.done).sum())
        elif rows + len(batch.skipped) == self.block.size:
            first = self.done - len(self.skipped.intersection(batch.skipped))
        else:
            raise InputError(
                "The checkpoint ends among damaged files of the same name. Resume with the memory limit and device "
                "of the first run, or delete the checkpoint folder to start again."
            )
        weights = None if batch.weights is None else batch.weights[first:]
        return replace(batch, values=batch.values[first:], labels={}, weights=weights, kept=None)

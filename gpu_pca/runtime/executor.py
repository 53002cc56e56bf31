"""The executor: an ordered, bounded map of one pass over its segments. `cluster` has its second form."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, takewhile
from operator import call
from typing import Any, Generic, Self, TypeVar

from gpu_pca.backends.base import Backend
from gpu_pca.backends.threads import blas_limit
from gpu_pca.io.cache import CachedSource
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import fetched_ahead
from gpu_pca.reductions.base import Pass, Reduction, map_arrays
from gpu_pca.runtime.journal import Journal
from gpu_pca.runtime.segments import SUM_RATE, Schedule, Segment, Segmenter, Throughput
from gpu_pca.runtime.task import Cancelled, Control, Outcome, Slots, fold_segment

Task = TypeVar("Task")
Result = TypeVar("Result")

# Tasks in one Dask graph. A map of unknown length is a series of graphs.
MAX_WINDOW = 256
# The caller waits in steps this long: Python misses a Ctrl-C that comes just before an endless wait.
SIGNAL_SECONDS = 0.05


class TaskPool(ThreadPoolExecutor):
    """The threads on which Dask runs tasks. Each keeps a heap, so there are no more than the plan has memory for.

    The caller's thread only schedules, so Ctrl-C reaches it at once and tears no task.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, thread_name_prefix="gpu-pca-task")
        self.width = self._room = width
        self._submitted: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        """Submit, and return when there is room for more, so that the scheduler waits here, where Ctrl-C is noticed."""
        future = super().submit(function, *arguments, **keywords)
        self._submitted = {other for other in self._submitted if not other.done()} | {future}
        while len(self._submitted) >= self._room:
            self._submitted = wait(self._submitted, SIGNAL_SECONDS, FIRST_COMPLETED).not_done
        return future

    def ordered_map(
        self,
        work: Callable[[Task], Result],
        tasks: Iterator[Task],
        consume: Callable[[Result], None],
        expected: int,
        stop: threading.Event,
        waiting: int = 1,
    ) -> None:
        """Consume the results of about `expected` tasks in order.

        Task i is not drawn before result i − width − waiting is consumed, which bounds the memory in flight.
        """
        steps, window = _Steps(work, tasks, consume, self.width + waiting, stop), min(expected + 1, MAX_WINDOW)
        while not steps.exhausted:
            # A task waits behind each thread, which so goes on without a turn of the scheduler.
            self._compute([steps.take] * window, 2 * self.width, stop)
            window = min(max(window, 4 * self.width), MAX_WINDOW)

    def run_one(self, work: Callable[[], None], stop: threading.Event) -> None:
        self._compute([work], 1, stop)

    def _compute(self, calls: list[Callable[[], None]], room: int, stop: threading.Event) -> None:
        """Run calls as a graph. On an error or Ctrl-C, set `stop` and wait for the running tasks."""
        from dask.local import get_async

        graph, self._room = {("fold", number): (one,) for number, one in enumerate(calls)}, room
        try:
            get_async(self.submit, room, graph, list(graph))
        except BaseException:
            stop.set()
            wait(self._submitted)
            raise


class _Steps(Generic[Task, Result]):
    """The state of an ordered map, which each of Dask's tasks takes one step further."""

    def __init__(
        self,
        work: Callable[[Task], Result],
        tasks: Iterator[Task],
        consume: Callable[[Result], None],
        most_in_flight: int,
        stop: threading.Event,
    ) -> None:
        self._work, self._tasks, self._consume = work, tasks, consume
        self._most_in_flight, self._stop = most_in_flight, stop
        self._drawing, self._changed = threading.Lock(), threading.Condition()
        self._drawn = self._consumed = 0
        self._results: dict[int, Result] = {}
        self._has_failed = self.exhausted = False

    def take(self) -> None:
        """Draw the next task, do its work, and consume the results whose turn has come."""
        try:
            if drawn := self._draw():
                number, task = drawn
                self._results[number] = self._work(task)  # no other thread writes under this number
                del drawn, task
                self._drain()
        except BaseException:
            with self._changed:
                self._has_failed = True
                self._changed.notify_all()
            raise

    def _draw(self) -> tuple[int, Task] | None:
        with self._drawing:
            with self._changed:
                self._changed.wait_for(lambda: self._has_failed or self._drawn - self._consumed < self._most_in_flight)
            if self._has_failed or self.exhausted:
                return None
            if self._stop.is_set():
                raise Cancelled
            if (task := next(self._tasks, None)) is None:
                self.exhausted = True
                return None
            self._drawn += 1
            return self._drawn - 1, task

    def _drain(self) -> None:
        """The thread that takes a result out is the only one to consume, until it has counted that result."""
        while True:
            with self._changed:
                if self._has_failed or self._consumed not in self._results:
                    return
                result = self._results.pop(self._consumed)
            self._consume(result)
            del result
            with self._changed:
                self._consumed += 1
                self._changed.notify_all()


@dataclass(frozen=True)
class PassRun:
    """One pass, as an executor is given it."""

    work: Pass[Any]
    segmenter: Segmenter
    control: Control
    accept: Callable[[Outcome], None]  # is given the outcomes in order, one at a time
    journal: Journal | None  # if the pass is checkpointed

    def task_seconds(self, usual: float) -> float:
        """Return how long a task may take. Tasks in flight are lost with the job, so checkpoints keep them short."""
        return min(usual, self.journal.every / 10) if self.journal else usual


class Executor(ABC):
    """Runs passes over one source under one schedule. `backend` is the driver's, on which results are merged.

    Use it in a `with` block, which ends its threads.
    """

    def __init__(self, source: Source, backend: Backend, schedule: Schedule, threads: int) -> None:
        self.source, self.backend, self.schedule = source, backend, schedule
        self.pool = TaskPool(threads)
        self._throughputs: dict[type, Throughput] = defaultdict(Throughput)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.pool.shutdown()

    @abstractmethod
    def map(self, run: PassRun) -> None:
        """Fold every segment, and have the outcomes accepted. Ctrl-C never interrupts `run.accept`."""

    @property
    def can_sample(self) -> bool:
        """Whether a few blocks from all over the source cost only their own share of a pass."""
        return not self.source.access.sequential

    def throughput(self, run: PassRun) -> Throughput:
        return self._throughputs[type(run.work)]

    def accept(self, run: PassRun, outcome: Outcome) -> None:
        run.accept(outcome)
        self._throughputs[type(run.work)] = Throughput(outcome.size, outcome.seconds)


# With a checkpoint: the longest task among several, and how long a lone one may take to hand in its sums on Ctrl-C.
LONGEST_TASK_SECONDS = 5.0
GRACE_SECONDS = 3.0
# A checkpointed lone task hands in its sums whenever it has worked this many times as long as that takes.
WORK_PER_MERGE = 40
# Early in a long pass, a segment is up to this many times its usual size.
STRETCH = 8
# With a checkpoint, each of several cards hands in its sums after so many blocks.
CHECKPOINTED_BLOCKS = 4


class ThreadExecutor(Executor):
    def __init__(self, source: Source, backend: Backend, schedule: Schedule) -> None:
        super().__init__(source, backend, schedule, schedule.allowance.tasks)
        self._slots = Slots(backend)

    def map(self, run: PassRun) -> None:
        allowance = self.schedule.allowance
        # One block is not worth a thread. A generator may rely on its thread's state, as torch.no_grad does.
        if (
            allowance.tasks == 1
            and (self.source.access.once or run.segmenter.length <= self.schedule.block)
            and not run.journal
        ):
            self._lone_task(run, self.backend)
            return
        # Here as well as in the tasks: threadpoolctl heeds only this thread if the caller has set a limit on it.
        with blas_limit(allowance.threads_per_task):
            if allowance.tasks == 1:
                self.pool.run_one(partial(self._lone_task_in_slot, run), run.control.stop)
            else:
                usual = self._usual_size(run)
                expected = -(-run.segmenter.length // usual) + 3 * allowance.tasks
                segments, accept = self._segments(run, usual), partial(self.accept, run)
                self.pool.ordered_map(partial(self._task, run), segments, accept, expected, run.control.stop)

    def _task(self, run: PassRun, segment: Segment) -> Outcome:
        with self._slots.borrow() as backend:
            return fold_segment(run.work, segment, backend, run.control)

    def _lone_task_in_slot(self, run: PassRun) -> None:
        with self._slots.borrow() as backend:
            self._lone_task(run, backend)

    def _lone_task(self, run: PassRun, backend: Backend) -> None:
        """Run the whole pass as one task, so its sums are held once and a GPU drains only for checkpoints."""
        journal, control = run.journal, run.control
        segments: Iterator[Segment] = iter([run.segmenter.whole()])
        if journal:
            control.grace = GRACE_SECONDS
            seconds = max(0.25, WORK_PER_MERGE * self.schedule.sum_bytes / SUM_RATE)
            segments = run.segmenter.open_ended(lambda: journal.due or control.stop.is_set(), seconds)
        emit = (lambda result: run.accept(Outcome([result]))) if run.work.yields_per_batch else None
        for segment in takewhile(lambda _: not control.stop.is_set(), segments):
            run.accept(fold_segment(run.work, segment, backend, control, emit))

    def _segments(self, run: PassRun, usual: int) -> Iterator[Segment]:
        tasks, seconds = self.schedule.allowance.tasks, run.task_seconds(LONGEST_TASK_SECONDS)
        untimed = 0 if self.source.access.costly or seconds < LONGEST_TASK_SECONDS else usual
        # A task that holds only its sums may run on, which saves merges.
        longest = usual if run.work.yields_per_batch or self.source.access.sequential else STRETCH * usual
        is_remote = self.source.access.is_remote

        def cut() -> Segment | None:
            # Shorter towards the end, so that the tasks finish together.
            size = min(longest, max(usual // 4, run.segmenter.left // (2 * tasks)))
            if run.journal:
                size = min(size, self.throughput(run).covers(seconds) if self.throughput(run).size else untimed)
            segment = run.segmenter.cut(size)
            if segment and is_remote:  # it waits for a free thread, and its first bytes arrive meanwhile
                return replace(segment, blocks=fetched_ahead(segment.blocks, tasks), is_fetching=True)
            return segment

        return iter(cut, None)

    def _usual_size(self, run: PassRun) -> int:
        """Return a size that pays for the merge, yet gives each task the same number of segments."""
        work, allowance, block = run.work, self.schedule.allowance, self.schedule.block
        is_kept = isinstance(self.source, CachedSource) and self.source.cache is not None
        if self.source.access.sequential and not work.by_columns and not is_kept:
            return block  # its blocks hold their rows
        wanted = work.least_segment(allowance.work_bytes)
        if not work.yields_per_batch:  # merges are made one at a time, and must keep up with all the tasks
            wanted *= max(1, allowance.tasks // 8)
        if wanted <= block:
            return block
        rounds = max(1, -(-run.segmenter.length // (wanted * allowance.tasks)))
        return block * max(1, -(-run.segmenter.length // (rounds * allowance.tasks * block)))


class CardsExecutor(Executor):
    """Several GPUs of this process take consecutive segments in turn. The first card merges the results.

    They share the host's kept rows, and their sums go straight from card to card. Every pass is cut alike, so that a
    card meets the blocks that it has kept.
    """

    def __init__(self, source: Source, cards: Sequence[Backend], schedule: Schedule) -> None:
        super().__init__(source, cards[0], schedule, threads=len(cards))
        self.cards = cards

    def map(self, run: PassRun) -> None:
        size, cards = self._segment_size(run), cycle(self.cards)
        works = {card: map_arrays(run.work, card.to_device) for card in self.cards}
        segments = zip(iter(partial(run.segmenter.cut, size), None), cards, strict=False)
        folds = (partial(fold_segment, works[card], segment, card, run.control) for segment, card in segments)
        # No result waits, so a card has handed in one task's sums before it begins the next.
        expected = -(-run.segmenter.left // size)
        self.pool.ordered_map(call, folds, partial(self._merge, run), max(1, expected), run.control.stop, waiting=0)

    def _merge(self, run: PassRun, outcome: Outcome) -> None:
        if not run.work.merges_across_cards:
            outcome.results = [map_arrays(result, self.backend.to_device) for result in outcome.results]
        run.accept(outcome)

    def _segment_size(self, run: PassRun) -> int:
        """Return an equal share of the pass, unless rows, results or work that a kill would lose are to be kept few."""
        block = self.schedule.block
        if not isinstance(run.work, Reduction) or (self.source.access.sequential and not run.work.by_columns):
            return block
        blocks = -(-run.segmenter.length // (len(self.cards) * block))
        if run.journal:  # the bus is to carry several times as many bytes of rows as of sums
            sum_blocks = self.schedule.sum_bytes // self.backend.hardware.block_bytes
            blocks = min(blocks, CHECKPOINTED_BLOCKS * max(1, sum_blocks))
        return block * max(1, blocks)

"""The executor for one machine."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile

from gpu_pca.backends.base import Backend
from gpu_pca.backends.blas_threads import blas_limit
from gpu_pca.io.fetched_blocks import fetched_ahead
from gpu_pca.io.source import Source
from gpu_pca.runtime.executor import Executor, Run
from gpu_pca.runtime.schedule import SUM_RATE, Schedule
from gpu_pca.runtime.segments import Segment
from gpu_pca.runtime.task import Outcome, Slots, fold_segment

# With a checkpoint: the longest task among several, and how long a lone one may take to hand in its sums on Ctrl-C.
LONGEST_TASK_SECONDS = 5.0
GRACE_SECONDS = 3.0
# A checkpointed lone task hands in its sums whenever it has worked this many times as long as that takes.
WORK_PER_MERGE = 40
# Early in a long pass, a segment is up to this many times its usual size.
STRETCH = 8


class ThreadExecutor(Executor):
    def __init__(self, source: Source, backend: Backend, schedule: Schedule) -> None:
        super().__init__(source, backend, schedule, schedule.allowance.tasks)
        self._slots = Slots(backend)

    def map(self, run: Run) -> None:
        allowance = self.schedule.allowance
        # One block is not worth a thread. A generator may rely on its thread's state, as torch.no_grad does.
        if (
            allowance.tasks == 1
            and (self.source.access.once or run.segmenter.length <= self.schedule.block)
            and not run.journal
        ):
            self._lone_task(run)
            return
        # Here as well as in the tasks: threadpoolctl heeds only this thread if the caller has set a limit on it.
        with blas_limit(allowance.threads_per_task):
            if allowance.tasks == 1:
                self.pool.run_one(partial(self._lone_task, run), run.control.stop)
            else:
                usual = self._usual_size(run)
                expected = -(-run.segmenter.length // usual) + 3 * allowance.tasks
                segments, accept = self._segments(run, usual), partial(self.accept, run)
                self.pool.ordered_map(partial(self._task, run), segments, accept, expected, run.control.stop)

    def _task(self, run: Run, segment: Segment) -> Outcome:
        with self._slots.borrow() as backend:
            return fold_segment(run.work, segment, backend, run.control)

    def _lone_task(self, run: Run) -> None:
        """One task takes the whole pass, so its sums are held once and a GPU's pipeline drains only for checkpoints."""
        journal, control = run.journal, run.control
        segments: Iterator[Segment] = iter([run.segmenter.whole()])
        if journal:
            control.grace = GRACE_SECONDS
            seconds = max(0.25, WORK_PER_MERGE * self.schedule.sum_bytes / SUM_RATE)
            segments = run.segmenter.open_ended(lambda: journal.due or control.stop.is_set(), seconds)
        emit = (lambda result: run.accept(Outcome([result]))) if run.work.yields_per_batch else None
        with self._slots.borrow() as backend:
            for segment in takewhile(lambda _: not control.stop.is_set(), segments):
                run.accept(fold_segment(run.work, segment, backend, control, emit))

    def _segments(self, run: Run, usual: int) -> Iterator[Segment]:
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

    def _usual_size(self, run: Run) -> int:
        """Long enough to pay for the merge, yet short enough to give each task the same number of segments."""
        work, allowance, block = run.work, self.schedule.allowance, self.schedule.block
        if self.source.access.sequential and not work.by_columns:
            return block  # its blocks hold their rows
        wanted = work.least_segment(allowance.work_bytes)
        if not work.yields_per_batch:  # merges are made one at a time, and must keep up with all the tasks
            wanted *= max(1, allowance.tasks // 8)
        if wanted <= block:
            return block
        rounds = max(1, -(-run.segmenter.length // (wanted * allowance.tasks)))
        return block * max(1, -(-run.segmenter.length // (rounds * allowance.tasks * block)))

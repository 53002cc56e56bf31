"""Runs passes over one source. Progress, cancellation and the order of merging live here, once."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpu_pca.arrays import spans
from gpu_pca.backends.base import Allowance, Backend
from gpu_pca.errors import InputError, NonFiniteError
from gpu_pca.passes.bad_values import explain_non_finite
from gpu_pca.passes.base import Pass, Sums
from gpu_pca.passes.segments import Outcome, Segment, Watch, fold_segment, grouped
from gpu_pca.passes.threads import run_in_order
from gpu_pca.progress import Progress
from gpu_pca.sources.base import Block, Source

SAMPLING = "sampling"


@dataclass(frozen=True)
class Pacing:
    """How a plan cuts the data and shares out the machine."""

    block: int  # rows, or the columns of a panel
    allowance: Allowance


class Runner:
    def __init__(self, source: Source, backend: Backend, pacing: Pacing, progress: Progress) -> None:
        self.source, self.backend, self.pacing, self.progress = source, backend, pacing, progress
        self.passes = 0
        self.planned_passes = ""  # for the progress line: "of 2"
        self.skipped: dict[str, str] = {}
        self.seconds: dict[str, float] = {}
        # The `state` that a solver gave to `total`, if the job resumes from a checkpoint.
        self.resumed: Sums = {}

    def total(self, work: Pass, state: Sums | None = None, counted: bool = True) -> Sums:
        """The merged sums of a whole pass. `state` is all that the solver needs to start this pass again."""
        self.passes += counted
        title = f"pass {self.passes}{self.planned_passes}: {work.title}" if counted else work.title
        return self._total(work, self._blocks(work), self._length(work), title)

    def sample(self, work: Pass, every: int) -> Sums | None:
        """The sums over one block in `every`, spread through the rows; None if there are too few for that."""
        if self.source.sequential or self.source.estimated_rows < every * self.pacing.block:
            return None
        blocks = self.source.blocks(max(1, self.pacing.block // 4))
        chosen = [block for number, block in enumerate(blocks) if number % every == every // 2]
        try:
            return self._total(work, iter(chosen), sum(block.size for block in chosen), SAMPLING)
        except NoRowsError:
            return None

    def stream(self, work: Pass, consume: Callable[[Sums], None]) -> None:
        """Hand on the results for rows, in order."""
        work = work.placed(self.backend.to_device)
        self._run(work, self._blocks(work), self._length(work), work.title, consume)

    def _total(self, work: Pass, blocks: Iterator[Block], length: int, title: str) -> Sums:
        work = work.placed(self.backend.to_device)
        total: Sums | None = None

        def merge(part: Sums) -> None:
            nonlocal total
            total = work.merge(self.backend, total, part)

        self._run(work, blocks, length, title, merge)
        if total is None:
            raise NoRowsError(f"{self.source.name} has 0 sample(s). PCA needs at least two rows.")
        return total

    def _run(
        self, work: Pass, blocks: Iterator[Block], length: int, title: str, consume: Callable[[Sums], None]
    ) -> None:
        began, done = time.perf_counter(), 0
        tasks, block = self.pacing.allowance.tasks, self.pacing.block

        def finish(segment: Segment, outcome: Outcome) -> None:
            nonlocal done
            done = segment.start
            self.skipped.update(outcome.skipped)
            with self.backend.activate():
                while outcome.parts:
                    consume(outcome.parts.pop(0))

        with self.progress.stage(title, length) as advance, self.backend.running_tasks():
            watch = Watch(advance)
            if tasks == 1:
                # One task takes the whole pass, so its sums are held once and a GPU's pipeline never drains.
                segments, count, emit = iter([Segment(blocks, 0, 0, block)]), 1, consume
            else:
                size = self._segment_size(work, length)
                segments, count, emit = _segments(blocks, size, block), -(-length // size), None

            def fold(segment: Segment) -> Outcome:
                return fold_segment(work, replace(segment, sampled=title == SAMPLING), self.backend, watch, emit)

            try:
                if tasks == 1 and length <= block:  # not worth a thread
                    whole = next(segments)
                    finish(whole, fold(whole))
                else:
                    run_in_order(segments, fold, finish, tasks, count, watch.stop)
            except NonFiniteError:
                raise explain_non_finite(self.source.original, 0 if work.by_columns else done) from None
        stage = title if title == SAMPLING else work.title
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - began

    def _segment_size(self, work: Pass, length: int) -> int:
        """Long enough to pay for the merge, yet short enough to give each task the same number."""
        tasks, block = self.pacing.allowance.tasks, self.pacing.block
        if self.source.sequential and not work.by_columns:
            return block  # its blocks hold their rows
        wanted = work.min_segment * max(1, tasks // 8)
        if wanted <= block:
            return block
        rounds = -(-length // (wanted * tasks))
        return block * max(1, -(-length // (max(1, rounds) * tasks * block)))

    def _blocks(self, work: Pass) -> Iterator[Block]:
        if work.by_columns:
            return map(self.source.panel, spans(self.source.n_features, self.pacing.block))
        return self.source.blocks(self.pacing.block)

    def _length(self, work: Pass) -> int:
        return self.source.n_features if work.by_columns else self.source.estimated_rows


class NoRowsError(InputError):
    pass


def _segments(blocks: Iterator[Block], size: int, join: int) -> Iterator[Segment]:
    first = start = 0
    for group in grouped(blocks, size):
        yield Segment(group, first, start, join)
        first += len(group)
        start += sum(block.size for block in group)

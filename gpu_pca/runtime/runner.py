"""Runs passes over one source. Merging, progress and checkpoints are the same under every executor, and live here."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

from gpu_pca.arrays import Array
from gpu_pca.backends.base import Backend
from gpu_pca.errors import InputError, NonFiniteError, TooLargeError
from gpu_pca.io.source import Block, Source, refusal_of, with_origins
from gpu_pca.io.stacked import changed_file, leaves
from gpu_pca.reductions.base import Pass, Reduction, Result, Stored, Summed, map_arrays
from gpu_pca.reductions.gaps import FilledPass, Filling
from gpu_pca.runtime.executor import Executor, PassRun
from gpu_pca.runtime.journal import Journal
from gpu_pca.runtime.progress import Progress
from gpu_pca.runtime.segments import PassState, Position, Segmenter, remaining
from gpu_pca.runtime.task import Control, Outcome
from gpu_pca.sizes import MIB


@dataclass
class PassLog:
    """What all of a job's passes have done so far."""

    count: int = 0  # of a solver's passes
    seconds: dict[str, float] = field(default_factory=dict)  # by title
    skipped: dict[str, str] = field(default_factory=dict)  # inputs that were left out, with the reasons
    # In passes for scores: the gaps that were filled, and the rows that were dropped.
    filled: int = 0
    dropped: int = 0


@dataclass(frozen=True)
class Runner:
    executor: Executor
    log: PassLog
    progress: Progress
    journal: Journal | None = None
    planned: str = ""  # for the progress line: "2", or "about 8"

    @property
    def source(self) -> Source:
        return self.executor.source

    @property
    def backend(self) -> Backend:
        return self.executor.backend

    @property
    def count(self) -> int:
        return self.log.count

    def say(self, text: str) -> None:
        self.progress.say(text)

    def saved_state(self) -> Stored:
        """Return the `solver_state` of a checkpoint's pass, on the host. It is empty unless the job resumes."""
        saved = self.journal.unfinished if self.journal else None
        return saved.solver_state if saved else {}

    def reduce(self, work: Reduction[Summed], solver_state: Stored | None = None) -> Summed:
        """Run, count and checkpoint a solver's pass. `solver_state` is all that it needs to start the pass again."""
        state = PassState(work.stored_name, self.log.count, solver_state or {})
        saved = self.journal.take_unfinished() if self.journal else None
        if saved and saved.name == state.name and saved.total is not None:
            state.passes_before, state.position = saved.passes_before, saved.position
            state.total = work.statistics.from_stored(map_arrays(saved.total, self.backend.to_device))
        del saved
        self.log.count += 1
        title = f"pass {self.log.count}{f' of {self.planned}' if self.planned else ''}: {work.title}"
        with self.journal.following(state) if self.journal else nullcontext():
            if not state.position.complete:
                self._run(state, work, self._segmenter(work, state.position), title, self.journal)
        return cast(Summed, self._total(state))

    def reduce_aside(self, work: Reduction[Summed]) -> Summed:
        """Run a pass that is no step of a solver, and is neither counted nor checkpointed."""
        state = PassState()
        self._run(state, work, self._segmenter(work, state.position), work.title)
        return cast(Summed, self._total(state))

    def sample(self, work: Reduction[Summed], every: int) -> Summed | None:
        """Sum one block in `every`, spread through the rows. Return None if the source does not allow that."""
        if not self.executor.can_sample:
            return None
        size, state = self.executor.schedule.block, PassState()
        blocks = self.source.blocks(max(1, min(size // 4, self.source.estimated_rows // (8 * every))))
        chosen = [block for number, block in enumerate(blocks) if number % every == every // 2]
        segmenter = Segmenter(
            iter(chosen), 0, sum(block.size for block in chosen), size, True, self.executor.schedule.readers
        )
        self._run(state, work, segmenter, "sampling")
        return cast(Summed | None, state.total)

    def stream(self, work: Pass[Result], consume: Callable[[Result], None]) -> None:
        """Hand on the results of each batch, in order."""
        state = PassState()
        self._run(state, work, self._segmenter(work, state.position), work.title, consume=consume)

    def _run(
        self,
        state: PassState,
        work: Any,
        segmenter: Segmenter,
        title: str,
        journal: Journal | None = None,
        consume: Callable[[Any], None] | None = None,
    ) -> None:
        """Run a pass. The results are merged into the state's total, unless they are to be consumed."""
        work = map_arrays(work, self.backend.to_device)

        def merge(part: Any) -> None:
            state.total = work.combine(self.backend, state.total, part)

        def accept(outcome: Outcome) -> None:
            with journal.merging() if journal else nullcontext():
                # A result that comes without a size comes from within its task, where the backend is active already.
                with self.backend.activate() if outcome.size else nullcontext():
                    while outcome.results:
                        (consume or merge)(outcome.results.pop(0))
                state.position = state.position.advanced(outcome.size, outcome.skipped)
                self.log.skipped.update(outcome.skipped)

        began = time.perf_counter()
        with self.progress.stage(title, segmenter.length, state.position.done) as advance:
            try:
                self.executor.map(PassRun(work, segmenter, Control(advance), accept, journal))
            except NonFiniteError:
                clean_rows = 0 if work.by_columns or segmenter.sampled else state.position.done
                raise explain_non_finite(self.source.original, clean_rows, work.takes_gaps) from None
        if not segmenter.sampled and (changed := changed_file(self.source)):  # a whole pass follows a sample
            raise InputError(
                f"An input changed while it was being read: {changed}. Run the job again when nothing writes to it."
            )
        stage = title if segmenter.sampled else work.title
        self.log.seconds[stage] = self.log.seconds.get(stage, 0.0) + time.perf_counter() - began

    def _segmenter(self, work: Pass[Any], position: Position) -> Segmenter:
        source, size = self.source, self.executor.schedule.block
        blocks: Iterator[Block]
        if work.by_columns:
            length = source.n_features
            blocks = (source.panel(slice(at, min(at + size, length))) for at in range(position.done, length, size))
        else:
            length, blocks = source.estimated_rows, remaining(source.blocks(self.executor.schedule.part_rows), position)
        return Segmenter(blocks, position.done, length, size, readers=self.executor.schedule.readers)

    def _total(self, state: PassState) -> object:
        if state.total is None:
            raise InputError(f"{self.source.name} has 0 sample(s). PCA needs at least two rows.")
        return state.total


# Before the names under which a checkpoint holds the state of the filling, beside the solver's own.
_PREFIX = "gaps_"


def take_saved(runner: Runner) -> Stored:
    """Take `FilledRunner.state` out of a checkpoint, so that only the solver's own state stays there."""
    saved = runner.saved_state()
    return {name.removeprefix(_PREFIX): saved.pop(name) for name in list(saved) if name.startswith(_PREFIX)}


@dataclass(frozen=True)
class FilledRunner:
    runner: Runner
    source: Source  # describes the rows that are kept
    state: Stored
    filling: Filling | None  # None if the data has proved to be complete
    dropped_at: Array | None = None
    coefficients: Array | None = None

    @property
    def backend(self) -> Backend:
        return self.runner.backend

    @property
    def count(self) -> int:
        return self.runner.count

    def say(self, text: str) -> None:
        self.runner.say(text)

    def saved_state(self) -> Stored:
        return self.runner.saved_state()

    def reduce(self, work: Reduction[Summed], solver_state: Stored | None = None) -> Summed:
        own = {_PREFIX + name: value for name, value in self.state.items()}
        return self.runner.reduce(self._filled(work), own | (solver_state or {}))

    def sample(self, work: Reduction[Summed], every: int) -> Summed | None:
        return self.runner.sample(self._filled(work), every)

    def _filled(self, work: Reduction[Summed]) -> Reduction[Summed]:
        return FilledPass(work, self.filling, self.dropped_at, self.coefficients) if self.filling else work


def explain_non_finite(source: Source, clean_rows: int, takes_gaps: bool = False) -> InputError:
    """Return an error that names the first infinity past `clean_rows` or, unless gaps are taken, the first NaN."""
    parts = leaves(source.original) if source.access.once else [source.for_faults()]
    found = (_first_refusal(part, 0 if source.access.once else clean_rows, takes_gaps) for part in parts)
    return next(filter(None, found), None) or TooLargeError(
        f"The values of {source.name} are so large that sums of them overflow. Divide the data by a constant."
    )


def _first_refusal(source: Source, clean_rows: int, takes_gaps: bool) -> InputError | None:
    if source.access.once:
        return source.access.once.refusals.get(takes_gaps)
    start = 0
    for block, origin in with_origins(source, max(1, 4 * MIB // source.row_bytes)):
        start += block.size
        is_clean = source.n_rows is not None and start <= clean_rows
        if not is_clean and (found := refusal_of(block.read(), origin, source.schema, takes_gaps)):
            return found
    return None

"""The executor: an ordered, bounded map of one pass over its segments. `threads` and `cluster` have its two forms."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Source
from gpu_pca.reductions.base import Pass
from gpu_pca.runtime.schedule import Schedule
from gpu_pca.runtime.segments import Segmenter, Throughput
from gpu_pca.runtime.task import Control, Outcome
from gpu_pca.runtime.task_pool import TaskPool

if TYPE_CHECKING:
    from gpu_pca.runtime.checkpoints.journal import Journal


@dataclass(frozen=True)
class Run:
    """One pass, as an executor is given it."""

    work: Pass[Any]
    segmenter: Segmenter
    control: Control
    accept: Callable[[Outcome], None]  # is given the outcomes in order, one at a time
    journal: "Journal | None"  # if the pass is checkpointed

    def task_seconds(self, usual: float) -> float:
        """Tasks in flight are lost with the job, so they are kept short beside the interval between checkpoints."""
        return min(usual, self.journal.every / 10) if self.journal else usual


class Executor(ABC):
    """For one source and one schedule. `backend` is the driver's, on which results are merged.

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
    def map(self, run: Run) -> None:
        """Fold every segment, and have the outcomes accepted. Ctrl-C never interrupts `run.accept`."""

    @property
    def can_sample(self) -> bool:
        """Whether a few blocks from all over the source cost only their own share of a pass."""
        return not self.source.access.sequential

    def throughput(self, run: Run) -> Throughput:
        return self._throughputs[type(run.work)]

    def accept(self, run: Run, outcome: Outcome) -> None:
        run.accept(outcome)
        self._throughputs[type(run.work)] = Throughput(outcome.size, outcome.seconds)

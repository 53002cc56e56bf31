"""A solver's passes over data with gaps. It sees complete rows, and so needs no code of its own for them."""

from dataclasses import dataclass

from gpu_pca.arrays import Array
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Source
from gpu_pca.reductions.base import Reduction, Stored, Summed
from gpu_pca.reductions.gaps import FilledPass, Filling
from gpu_pca.runtime.runner import Runner

# Before the names under which a checkpoint holds the state of the filling, beside the solver's own.
_PREFIX = "gaps_"


def take_saved(runner: Runner) -> Stored:
    """What `FilledRunner.state` was in a checkpoint. The solver's own state is all that stays there."""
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

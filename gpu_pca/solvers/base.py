"""What a solver is given, what it returns, and the eigen-solve that the direct solvers share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, result_dtype
from gpu_pca.backends.base import Backend, Hardware
from gpu_pca.errors import InputError, advice
from gpu_pca.io.source import Source
from gpu_pca.linalg.eigenpairs import (
    Tail,
    leading_eigenpairs,
    least_dense_order,
    least_eigen_bytes,
    relative_residuals,
    tail_of_matrix,
    tail_of_values,
)
from gpu_pca.reductions.base import Reduction, Stored, Summed
from gpu_pca.reductions.moments import Moments
from gpu_pca.reductions.scatter import Earlier, LowRankScatter, ScatterStatistics
from gpu_pca.settings import Settings
from gpu_pca.sizes import format_size
from gpu_pca.solvers.columns import ColumnSummary
from gpu_pca.solvers.cost import Cost, Problem

# A scatter matrix up to this order (2 MB) stays with the model, so that `partial_fit` can follow `fit`.
MAX_KEPT_ORDER = 512
# Rounding a component to float32 moves its scores by about 1e-8 of a row's length. That spoils the scores of a
# component which holds less than this share of the variance.
SINGLE_SCORES_SHARE = 1e-7


class Passes(Protocol):
    """A solver's only way to the data. `runtime.runner.Runner` documents the methods."""

    @property
    def source(self) -> Source: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def count(self) -> int: ...

    def reduce(self, work: Reduction[Summed], solver_state: Stored | None = None) -> Summed: ...

    def sample(self, work: Reduction[Summed], every: int) -> Summed | None: ...

    def saved_state(self) -> Stored: ...

    def say(self, text: str) -> None: ...


class Remedy(Enum):
    DOUBLE = auto()  # the same solver in double precision
    UNROUNDED = auto()  # the same solver without float16
    DIRECT = auto()  # a solver that does not iterate
    UNSQUARED = auto()  # a solver that does not square the condition number


@dataclass(frozen=True)
class Need:
    """Returned in place of a solution. The fit starts again under the planner's plan for the remedy."""

    remedy: Remedy
    reason: str


@dataclass(frozen=True)
class Attempt:
    """One solver's turn at the data, under one plan."""

    passes: Passes
    settings: Settings
    double: bool
    cost: Cost  # as planned
    solve_bytes: int  # device memory for the solver's own arrays
    weight: float | None = None  # the sum of the sample weights, if there are any
    step_seconds: float = 0.0  # of one more step, for an iteration
    # What the fit would take with a remedy; infinite if the memory or the user's settings rule it out.
    seconds_with: Callable[[Remedy], float] = lambda remedy: math.inf
    warnings: list[str] = field(default_factory=list)
    earlier: Earlier | None = None  # rows that count too, and that no pass reads
    start: Array | None = None  # rows on the host that span nearly the components, for an iteration to begin with

    @property
    def backend(self) -> Backend:
        return self.passes.backend

    @property
    def dtype(self) -> DType:
        return DOUBLE if self.double else SINGLE

    @property
    def precision(self) -> str:
        """The name of the sums' precision."""
        return "exact" if self.cost.exact else "double" if self.double else "single"

    def summarise(self, moments: Moments | None) -> ColumnSummary:
        """Summarise the rows with these moments, together with those that `earlier_factor` stands for."""
        moments = moments and moments.on_host()
        if isinstance(self.earlier, LowRankScatter):
            moments = self.earlier.moments.merge(moments) if moments else self.earlier.moments
        assert moments is not None
        return ColumnSummary.of(moments, self.settings, self.passes.source.name)

    def earlier_factor(self, moments: Moments | None) -> Array | None:
        """Return the rows R whose RᵀR an update without sums adds to the new rows' matrix, before scaling."""
        if not isinstance(self.earlier, LowRankScatter):
            return None
        return self.backend.to_device(self.earlier.factor_beside(moments and moments.on_host()))

    def need(self, remedy: Remedy, reason: str, within_seconds: float = math.inf) -> Need | None:
        """None if the planner could not meet it in that time, and the solver should go on as it is."""
        return Need(remedy, reason) if self.seconds_with(remedy) < within_seconds else None

    def need_double(self, reason: str | None) -> Need | None:
        """Ask for double precision, if there is a `reason` why single falls short. Where that is ruled out, warn."""
        if reason is None or self.precision != "single":
            return None
        if need := self.need(Remedy.DOUBLE, reason):
            return need
        remedy = advice("a higher {memory_limit}." if self.settings.precision == "auto" else '{precision="auto"}.')
        self.warnings.append(f"Single precision is not enough: {reason}. Any variance may be off; use " + remedy)
        return None

    def need_range(self) -> Need:
        """Ask for double precision, or refuse, where products are not finite although the data is."""
        if not self.double and (need := self.need(Remedy.DOUBLE, "products overflowed in single precision")):
            return need
        raise overflow_error(self.double)

    @property
    def keeps_sums(self) -> bool:
        source = self.passes.source
        is_small = source.n_features <= MAX_KEPT_ORDER and source.access.gpu is None
        is_accurate = self.precision != "single" and not isinstance(self.earlier, LowRankScatter)
        return self.settings.keep_sums or (is_small and is_accurate)


@dataclass(frozen=True)
class Solution:
    """Eigenpairs of the scatter matrix, in descending order.

    `values` holds only those above rounding level. `components` has a row for every component asked for, and
    its rows past `values` are still to be filled.
    """

    columns: ColumnSummary
    values: Array
    components: Array
    residuals: Array  # ‖Cv − λv‖ / λ for each of `values`
    precision: str
    converged: bool = True
    # Accurate sums of the data as stored, on the host, to which more rows can be added.
    sums: ScatterStatistics | None = None
    flops: float | None = None  # of its passes, where a plan cannot know them
    tail: Tail | None = None  # of the eigenvalues past `values`
    # Unit rows whose multiples √value are the scores of the data, where they are as accurate as a pass would be.
    left_vectors: Array | None = None


@dataclass(frozen=True)
class Solver:
    """A method, and all that the rest of the package may know of it."""

    name: str  # as users give it, and as reports store it
    cost: Callable[[Problem, Hardware, bool], Cost]  # the flag asks for double precision
    solve: Callable[[Attempt], Solution | Need]
    iterative: bool = False  # its number of passes is a guess
    squares: bool = True  # it squares the condition number; one that does not has no use for single precision
    streams: bool = False  # it can start without knowing the number of rows
    has_sums: bool = False  # it can hand over the d×d sums
    continues: tuple[type, ...] = ()  # the kinds of `Attempt.earlier` that it can start from
    form: str = ""  # tells it from another solver of the same name
    # It is the float16 form of the solver of that name, to which it can fall back. It takes a pass or two more.
    rough: bool = False
    applies: Callable[[Problem, Hardware, Settings], bool] = lambda problem, hardware, settings: True

    @property
    def title(self) -> str:
        """The name with its form, which tells two solvers of one name apart. Checkpoints store it."""
        return f"{self.name} in mixed precision" if self.rough else f"{self.name} {self.form}".rstrip()


def overflow_error(double: bool) -> InputError:
    if double:
        return InputError("The values are so large that their products overflow. Divide the data by a constant.")
    return InputError(
        advice('The values are out of range for single precision. Use {precision="double"}, or rescale them.')
    )


def needs_double_scores(values: Array, total: float, share: float = SINGLE_SCORES_SHARE) -> bool:
    """Tell whether a variance is below `share` of the total. Eigenvalues and their trace will do as well."""
    return bool(np.count_nonzero(values[values < share * total]))


def component_dtype(stored: DType, values: Array, trace: float) -> DType:
    return DOUBLE if needs_double_scores(values, trace) else result_dtype(stored)


def padded(backend: Backend, vectors: Array, count: int) -> Array:
    """`count` rows, of which `vectors` gives the first."""
    if len(vectors) >= count:
        return vectors[:count]
    components = backend.xp.zeros((count, vectors.shape[1]))
    components[: len(vectors)] = vectors
    return components


class Pairs(NamedTuple):
    """The leading eigenpairs that are not null, and what they leave of their matrix."""

    wanted: int  # the number of components, null ones included
    values: Array  # on the host
    vectors: Array
    residuals: Array
    tail: Tail | None


def leading_pairs(attempt: Attempt, columns: ColumnSummary, matrix: Array) -> Pairs:
    settings, values, vectors, converged = attempt.settings, np.empty(0), matrix[:0], True
    while (sought := columns.to_seek(settings, values)) > len(values):
        check_room(attempt, len(matrix), sought, least_eigen_bytes(len(matrix), sought))
        reach = (settings.share or 0.0) * columns.trace if sought < columns.rank else 0.0
        values, vectors, converged = leading_eigenpairs(
            attempt.backend, matrix, sought, attempt.solve_bytes, settings.random_state, reach
        )
    if not converged:
        attempt.warnings.append(
            advice("The eigen-solve did not converge, so any variance may be off. Raise {memory_limit}.")
        )
    count = columns.count(settings, values)
    known = min(count, columns.count_nonzero(values))
    kept, vectors = values[:known], vectors[:known]
    if len(values) == len(matrix):
        tail = tail_of_values(values[known : columns.rank], columns.trace)
    else:
        tail = tail_of_matrix(attempt.backend, matrix, columns.trace, kept, vectors)
    return Pairs(count, kept, vectors, relative_residuals(matrix, kept, vectors), tail)


def check_room(attempt: Attempt, order: int, count: int, needed: int) -> None:
    """A plan can only guess how many components a share of the variance takes."""
    if least_dense_order(order, count) > attempt.backend.hardware.largest_eigh:
        raise InputError(
            f"The share of the variance calls for a search among {count} components, which is beyond this CUDA "
            "release's eigensolver. " + advice('Ask for less, or use {device="cpu"}.')
        )
    if needed > attempt.solve_bytes and (share := attempt.settings.share):
        raise InputError(
            f"A share of {share:g} of the variance calls for a search among {count} components, which needs "
            f"{format_size(needed - attempt.solve_bytes)} more memory. Raise the limit, or ask for less."
        )

"""Fits that are over in some milliseconds, of which opening a job and planning its memory would take much.

The rows are one block, and the solvers are the usual ones. Whatever is unusual, such as a bad value, a warning or a
second attempt, is left to a planned fit, which starts from the beginning.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, Array
from gpu_pca.backends.base import Allowance
from gpu_pca.backends.cpu.backend import FIRST_STAGED_ORDER, SHARED_SIZE, UNTHREADED_ORDER, CpuBackend
from gpu_pca.backends.selection import select_backend
from gpu_pca.core.finalize import conditioning_warning, model_of, report_of
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import InputError, NonFiniteError
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.stacked import changed_file
from gpu_pca.planner.plan import Machine
from gpu_pca.planner.planner import SHORT_SECONDS, Planner
from gpu_pca.reductions.base import Reduction, Stored, Summed
from gpu_pca.reductions.moments import CentredCopy
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.runtime.cluster.clients import find_client
from gpu_pca.runtime.resources import available_threads
from gpu_pca.sizes import MIB
from gpu_pca.solvers import covariance, gram
from gpu_pca.solvers.base import Attempt, Need, Solution, Solver
from gpu_pca.solvers.cost import Cost

MOST_VALUES = 1 << 23
# Up to so many values of narrow rows or of others, and so many multiplications, BLAS is done with a centred float64
# copy sooner than the kernels are with the rows themselves.
COPIED_NARROW, COPIED_VALUES, COPIED_PRODUCTS = 120_000, 320_000, 1 << 28
# The machine is not asked how much memory is free, so a solver's own arrays stay within this much.
MEMORY = 128 * MIB
# What a planned fit has words or a remedy for.
_UNUSUAL = (InputError, NonFiniteError, MemoryError)
# Of its cost, a direct solver reads only whether its sums are to be exact.
_ROUNDED, _EXACT = Cost(0, 0, 0), Cost(0, 0, 0, exact=True)


class ShortFit(NamedTuple):
    model: Model
    scores: Array | None  # before whitening, where the fit gave them
    rows: Array


def is_at_hand(source: Source, options: Options) -> bool:
    """Tell whether the rows are few and quickly read, and no option asks for what only a job has."""
    schema, access = source.schema, source.access
    if not schema.n_rows or schema.n_rows * source.n_features > MOST_VALUES or not access.has_panels or access.costly:
        return False
    is_plain = schema.density is None and schema.weights is None and access.gpu is None and access.dask_array is None
    needs_job = options.memory_limit or options.checkpoint or options.missing != "error"
    is_here = options.device in ("cpu", "auto") and find_client(options.client, source, options.device) is None
    return is_plain and is_here and not needs_job


def all_rows(source: Source) -> Array:
    """Read rows that are at hand. As a panel, they come without their labels."""
    rows = source.panel(slice(0, source.n_features)).read().values
    if changed := changed_file(source):
        raise InputError(f"An input changed while it was being read: {changed}.")
    return rows


def short_fit(source: Source, options: Options) -> ShortFit | None:
    """Fit the rows, or return None if that takes a planned fit."""
    began = time.perf_counter()
    if options.svd_solver != "auto" or options.precision == "single" or not is_at_hand(source, options):
        return None
    n, d = source.estimated_rows, source.n_features
    block = _OneBlock(source, options, min(n, d))
    if not (choice := block.choose(options)):
        return None
    solver, double, cost = choice
    with suppress(*_UNUSUAL), block.working():
        attempt = Attempt(block, options, double, cost, MEMORY)
        solution = block.solve_copy(solver, attempt) if block.is_copied else solver.solve(attempt)
        if isinstance(solution, Need) or attempt.warnings or conditioning_warning(solution, lambda _: True):
            return None
        plan = f"Plan: {solver.name} on cpu, in one block\n  why: {n:,} × {d:,} is too little to plan for"
        plan += f"\n  kernels: {block.backend.hardware.kernels}"
        notes = [*source.schema.notes, *block.backend.notes]
        report = report_of(source, solution, solver.name, plan, block.count, block.products, notes, began)
        return ShortFit(*model_of(source, options, solution, report), block.rows)
    return None


def short_sums(source: Source, options: Options) -> ScatterStatistics | None:
    """Sum the rows' scatter matrix accurately, or return None if that takes a planned pass."""
    if not is_at_hand(source, options) or not has_room(source.n_features):
        return None
    block = _OneBlock(source, options, source.n_features)
    if block.products > SHORT_SECONDS * block.backend.hardware.double_rate:
        return None
    with suppress(*_UNUSUAL), block.working():
        if block.is_copied:
            return ScatterStatistics.of_copy(CentredCopy.of(block.rows))
        return covariance.sum_scatter(block, source.dtype.itemsize == 1, DOUBLE)
    return None


def has_room(order: int) -> bool:
    """Tell whether a matrix of this order, its copies and its eigen-solve are too small to plan for."""
    return 64 * order**2 <= MEMORY


class _OneBlock:
    """`Passes` over rows that are in memory, on the caller's thread, for a matrix of some order."""

    rows: Array  # while it is `working`

    def __init__(self, source: Source, options: Options, order: int) -> None:
        n, d = source.estimated_rows, source.n_features
        self.source, self.count = source, 0
        self.products = float(n) * d * order
        # Bytes are left to the pass whose sums have the same bits everywhere.
        is_small = n * d <= (COPIED_NARROW if n > 8 * d else COPIED_VALUES) and self.products <= COPIED_PRODUCTS
        self.is_copied = is_small and source.dtype.itemsize > 1
        self.is_alone = self.is_copied or (is_small and self.products <= SHARED_SIZE)
        self.threads = 1 if self.is_alone else available_threads()
        backend = select_backend(options.device, self.threads, None, None, 0)
        assert isinstance(backend, CpuBackend)
        # scikit-learn has imported SciPy. But bytes take the eigensolver that a command does, and so keep their bits.
        if source.dtype.itemsize > 1:
            backend.first_staged_order = FIRST_STAGED_ORDER
        self.backend = backend

    def choose(self, options: Options) -> tuple[Solver, bool, Cost] | None:
        """Choose as `Planner.short_choice`, which is not asked where the answer is plain."""
        n, d = self.source.estimated_rows, self.source.n_features
        if self.is_alone and not options.keep_sums and not d // 2 < n < d:
            solver = covariance.SOLVER if n >= d else gram.SOLVER
            is_exact = not self.is_copied and (n >= d or not options.rescales)
            return solver, True, (_EXACT if is_exact else _ROUNDED)
        choice = Planner(self.source, options, Machine(self.backend.hardware, 1, MEMORY, MEMORY, 0)).short_choice()
        if not choice or not has_room(d if choice[0].has_sums else n):
            return None
        return (choice[0], True, _ROUNDED) if self.is_copied else choice

    @contextmanager
    def working(self) -> Iterator[None]:
        backend, self.rows = self.backend, all_rows(self.source)
        if self.is_alone:
            with backend.activate():
                yield
            return
        # BLAS's threads would spin on the cores that the kernels need.
        limit = backend.without_blas_threads() if self.source.n_features > UNTHREADED_ORDER else nullcontext()
        with backend.job(Allowance(1, self.threads, 0, backend.allowance.work_bytes)), backend.activate(), limit:
            yield

    def solve_copy(self, solver: Solver, attempt: Attempt) -> Solution | Need:
        copy = CentredCopy.of(self.rows)
        if solver is covariance.SOLVER:
            self.count = 1
            return covariance.decompose(attempt, ScatterStatistics.of_copy(copy), attempt.keeps_sums)
        self.count = 2
        return gram.solve_centred(attempt, copy.moments(np.einsum("ij,ij->j", copy.rows, copy.rows)), copy.rows)

    def reduce(self, work: Reduction[Summed], solver_state: Stored | None = None) -> Summed:
        self.count += 1
        total = None
        for part in work.fold(self.backend, iter([Batch(self.rows)]), 0):
            total = work.combine(self.backend, total, part)
        assert total is not None
        return total

    def sample(self, work: Reduction[Summed], every: int) -> None:
        return None

    def saved_state(self) -> Stored:
        return {}

    def say(self, text: str) -> None:
        """Only a fit that is not verbose is short."""

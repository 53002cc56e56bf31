"""Fits that are over in a few milliseconds, of which opening a job and planning its memory would take most.

The rows are one block, and the solvers are the usual ones. Whatever is unusual, such as a bad value, a warning or a
second attempt, is left to a planned fit, which then starts from the beginning.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, Array
from gpu_pca.backends.base import Allowance, Backend
from gpu_pca.backends.cpu.backend import SHARED_SIZE, CpuBackend
from gpu_pca.backends.selection import select_backend, stays_on_cpu
from gpu_pca.core.finalize import conditioning_warning, model_of, report_of
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.errors import InputError, NonFiniteError
from gpu_pca.io.source import Batch, Source
from gpu_pca.io.stacked import changed_file
from gpu_pca.planner.plan import Machine
from gpu_pca.planner.planner import SHORT_SECONDS, Planner
from gpu_pca.reductions.base import Reduction, Stored, Summed
from gpu_pca.reductions.moments import centred_copy, moments_of_copy
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.runtime.cluster.clients import find_client
from gpu_pca.runtime.resources import available_threads
from gpu_pca.sizes import MIB
from gpu_pca.solvers import covariance, gram
from gpu_pca.solvers.base import Attempt, Need, Solution, Solver
from gpu_pca.solvers.cost import Cost

MOST_VALUES = 1 << 23
# Up to so many values and multiplications, NumPy has centred a float64 copy before a kernel's pass is under way.
COPIED_TALL, COPIED_WIDE, COPIED_PRODUCTS = 220_000, 1 << 20, 1 << 28
# No machine is asked how much it has free, so the arrays of a short fit stay within about this much.
MEMORY = 128 * MIB
_UNPLANNED = Cost(line_bytes=0, work_line_bytes=0, efficient_lines=0)


class ShortFit(NamedTuple):
    model: Model
    scores: Array | None  # before whitening, where the fit gave them
    rows: Array


class _OneBlock:
    """`Passes` over rows that are in memory, on the caller's thread."""

    def __init__(self, source: Source, backend: Backend) -> None:
        self.source, self.backend, self.count = source, backend, 0
        self.rows = all_rows(source)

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
        pass


def short_fit(source: Source, options: Options) -> ShortFit | None:
    """Fit the rows, or return None if that takes a planned fit."""
    began = time.perf_counter()
    if options.svd_solver != "auto" or options.precision == "single" or not is_at_hand(source, options):
        return None
    n, d = source.estimated_rows, source.n_features
    is_copied = _is_copied(source)
    threads = 1 if is_copied else available_threads()
    backend = select_backend(options.device, threads, None, None, 0)
    solver, double, cost = covariance.SOLVER if n >= d or options.keep_sums else gram.SOLVER, True, _UNPLANNED
    if not is_copied or d // 2 < n < d or options.keep_sums:
        planner = Planner(source, options, Machine(backend.hardware, threads, MEMORY, MEMORY, 0))
        if not (choice := planner.short_choice()):
            return None
        solver, double, cost = (choice[0], True, _UNPLANNED) if is_copied else choice
    with suppress(InputError, NonFiniteError, MemoryError), _working(backend, threads, cost):
        passes = _OneBlock(source, backend)
        attempt = Attempt(passes, options, double, cost, MEMORY)
        solution = _solve_copy(solver, attempt, passes) if is_copied else solver.solve(attempt)
        if isinstance(solution, Need) or attempt.warnings or conditioning_warning(solution, lambda _: True):
            return None
        plan = f"Plan: {solver.name} on cpu, in one block\n  why: {n:,} × {d:,} takes less time to fit than to plan"
        plan += f"\n  kernels: {backend.hardware.kernels}"
        flops, notes = float(n) * d * min(n, d), [*source.schema.notes, *backend.notes]
        report = report_of(source, solution, solver.name, plan, passes.count, flops, notes, began)
        return ShortFit(*model_of(source, options, solution, report), passes.rows)
    return None


def short_sums(source: Source, options: Options) -> ScatterStatistics | None:
    """Sum the rows' scatter matrix accurately, or return None if that takes a planned pass."""
    if not is_at_hand(source, options) or 32 * source.n_features**2 > MEMORY:
        return None
    is_copied, flops = _is_copied(source), float(source.estimated_rows) * source.n_features**2
    threads = 1 if is_copied else available_threads()
    backend = select_backend(options.device, threads, None, None, 0)
    cost = _UNPLANNED if is_copied else Cost(0, 0, 0, flops=flops, exact=source.dtype.itemsize == 1)
    if flops > SHORT_SECONDS * backend.hardware.double_rate:
        return None
    with suppress(InputError, NonFiniteError, MemoryError), _working(backend, threads, cost):
        passes = _OneBlock(source, backend)
        return _sums_of_copy(passes.rows) if is_copied else covariance.sum_scatter(passes, cost.exact, DOUBLE)
    return None


def is_at_hand(source: Source, options: Options) -> bool:
    """Tell whether the rows are few and quickly read, and no option asks for what only a job has."""
    schema, access = source.schema, source.access
    if not schema.n_rows or schema.n_rows * source.n_features > MOST_VALUES or not access.has_panels or access.costly:
        return False
    if (
        schema.density is not None
        or schema.weights is not None
        or access.gpu is not None
        or access.dask_array is not None
    ):
        return False
    if options.memory_limit or options.checkpoint or options.missing != "error" or not stays_on_cpu(options.device):
        return False
    return find_client(options.client, source, options.device) is None


def all_rows(source: Source) -> Array:
    """Read the rows that are at hand. As a panel, they come without their labels."""
    rows = source.panel(slice(0, source.n_features)).read().values
    if changed := changed_file(source):
        raise InputError(f"An input changed while it was being read: {changed}.")
    return rows


def _is_copied(source: Source) -> bool:
    """Bytes are left to the pass whose sums have the same bits everywhere."""
    n, d = source.estimated_rows, source.n_features
    return n * d <= (COPIED_TALL if 2 * n > d else COPIED_WIDE) and n * d * min(n, d) <= COPIED_PRODUCTS and source.dtype.itemsize > 1


@contextmanager
def _working(backend: Backend, threads: int, cost: Cost) -> Iterator[None]:
    assert isinstance(backend, CpuBackend)
    backend.has_scipy = not cost.exact
    if cost is _UNPLANNED:
        with backend.activate():
            yield
        return
    limit = backend.without_blas_threads() if cost.flops > SHARED_SIZE else nullcontext()
    with backend.job(Allowance(1, threads, 0, MEMORY // 8)), backend.activate(), limit:
        yield


def _solve_copy(solver: Solver, attempt: Attempt, passes: _OneBlock) -> Solution | Need:
    if solver is covariance.SOLVER:
        passes.count = 1
        return covariance.decompose(attempt, _sums_of_copy(passes.rows), attempt.keeps_sums)
    passes.count = 2
    origin, offset, centred = centred_copy(passes.rows)
    moments = moments_of_copy(len(centred), origin, offset, np.einsum("ij,ij->j", centred, centred))
    return gram.solve_centred(attempt, moments, centred)


def _sums_of_copy(rows: Array) -> ScatterStatistics:
    origin, offset, centred = centred_copy(rows)
    matrix = centred.T @ centred
    return ScatterStatistics(moments_of_copy(len(rows), origin, offset, matrix.diagonal()), matrix)

"""The model of rows that are no longer at hand, from their statistics alone. It serves `partial_fit` and `merge`."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpu_pca.core.conditioning import conditioning_warning
from gpu_pca.core.earlier import continued
from gpu_pca.core.finalize import finalize
from gpu_pca.core.job import Job
from gpu_pca.core.model import Model
from gpu_pca.core.options import Options
from gpu_pca.core.summing import scatter_plan
from gpu_pca.errors import InputError
from gpu_pca.io.source import Access, Block, Schema, Source
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.base import array_bytes, map_arrays
from gpu_pca.reductions.scatter import LowRankScatter, ScatterStatistics
from gpu_pca.runtime.cluster.clients import find_client
from gpu_pca.runtime.progress import Progress
from gpu_pca.solvers import covariance, update
from gpu_pca.solvers.base import Attempt, Solution


@dataclass(frozen=True)
class Summed:
    """`name`, `reason` and `remedy` are for the report, for the plan, and for a matrix that cannot fit."""

    outline: Model
    name: str
    reason: str
    remedy: str
    held_bytes: int  # the caller's, with its d×d matrix
    passes: int

    def check_room(self, options: Options) -> None:
        """Refuses a matrix that could be summed and not solved."""
        with self._job(self.outline.n_features, options, Progress()) as job:
            self._dense_plan(job)

    def solve(
        self, sums: ScatterStatistics | None, low_rank: LowRankScatter | None, options: Options, progress: Progress
    ) -> Model:
        """Of the rows behind both, which are left as they are."""
        began, earlier = time.perf_counter(), low_rank or sums
        assert earlier is not None
        with self._job(max(sums.moments.rows, int(sums.moments.weight)) if sums else 1, options, progress) as job:
            job.reserve(array_bytes(low_rank))
            plan = replace(self._dense_plan(job) if sums else self._low_rank_plan(job, low_rank), reason=self.reason)
            job.log.count = self.passes
            attempt = Attempt(job.runner(plan.schedule), options, True, plan.cost, plan.solve_bytes, earlier=low_rank)
            with job.backend.activate():
                solution = _decompose_copy(attempt, sums) if sums else update.decompose(attempt, None)
            solution = replace(solution, sums=sums if options.keep_sums else None)
            warned = [*filter(None, [*attempt.warnings, conditioning_warning(solution)])]
            return continued(finalize(job, plan, solution, [], warned, began), self.outline, earlier, solution)

    def _job(self, n_rows: int, options: Options, progress: Progress) -> Job:
        source, d = _Described(self.outline, n_rows, self.name), self.outline.n_features
        return Job(source, here(options, source), progress, flops=10.0 * d * d * min(d, n_rows))

    def _dense_plan(self, job: Job) -> Plan:
        # Any weight makes it a plan for float64 sums, whatever the rows' dtype.
        return scatter_plan(job, 1.0, self.remedy, self.held_bytes)

    def _low_rank_plan(self, job: Job, low_rank: LowRankScatter | None) -> Plan:
        plan = Planner(job.source, job.options, job.machine, earlier=low_rank).plan_for(update.SOLVER, double=True)
        if not isinstance(plan, Plan):
            raise InputError(f"The job cannot fit: it {plan}.")
        return plan


def _decompose_copy(attempt: Attempt, sums: ScatterStatistics) -> Solution:
    moved = map_arrays(sums, attempt.backend.to_device)
    own = replace(moved, matrix=sums.matrix.copy()) if moved.matrix is sums.matrix else moved
    solution = covariance.decompose(attempt, own)
    assert isinstance(solution, Solution)  # the attempt offers no remedy
    return solution


def here(options: Options, source: Source) -> Options:
    """For work in this process. Beside a cluster that is on the CPU, since `device` then means the workers'."""
    on_cluster = options.client or find_client(options.client, source, options.device)
    return replace(options, client=False, checkpoint=None, device="cpu" if on_cluster else options.device)


class _Described(Source):
    """Describes the rows for the plan and the model. They cannot be read."""

    def __init__(self, outline: Model, n_rows: int, name: str) -> None:
        schema = Schema(
            name, np.dtype(outline.stored_dtype), outline.sample_shape, n_rows, options=outline.read_options
        )
        super().__init__(schema, Access(in_memory=True))

    def describe(self, counted: int | None = None) -> str:
        """`n_rows` counts only the rows behind a d×d matrix, which is what a plan needs."""
        whole = copy.copy(self)
        whole.amend(n_rows=counted)
        return Source.describe(whole)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        raise TypeError(f"{self.name} are not kept")

"""The scatter statistics of a source as a result of their own, for `partial_fit` and `mean_and_covariance`."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, to_host
from gpu_pca.core.job import Job
from gpu_pca.core.options import Options
from gpu_pca.core.short_fit import short_sums
from gpu_pca.errors import InputError
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import checked_weights, weighted
from gpu_pca.planner.plan import Plan
from gpu_pca.planner.planner import Planner
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import format_size
from gpu_pca.solvers import covariance


class SumsTooLargeError(InputError):
    """The d×d matrix does not fit in memory."""


def scatter_of(
    source: Source, options: Options, progress: Progress, sample_weight: Any, remedy: str, held_bytes: int = 0
) -> tuple[ScatterStatistics, dict[str, str]]:
    """Return the sums, on the host, and the inputs that were skipped. `remedy` is for a matrix that cannot fit."""
    options = options.having(n_components=1, checkpoint=None)
    if sample_weight is None and not progress.verbose and (sums := short_sums(source, options)):
        return checked_finite(sums.having(whole=sums.whole and options.keep_sums)), {}
    with Job(source, options, progress, flops=float(source.estimated_rows) * source.n_features**2) as job:
        plan = scatter_plan(job, None if sample_weight is None else 1.0, remedy, held_bytes)
        runner = job.runner(plan.schedule, None if sample_weight is None else _weighted(job, plan, sample_weight))
        with job.backend.activate():
            sums = map_arrays(covariance.sum_scatter(runner, plan.cost.exact, DOUBLE), to_host)
        # A merge to the bit takes longer, and only sums that are kept can show it.
        return checked_finite(replace(sums, whole=sums.whole and options.keep_sums)), job.log.skipped


def scatter_plan(job: Job, weight: float | None, remedy: str, held_bytes: int) -> Plan:
    """Plan in double precision, since the rows will not be read again. `held_bytes` are the caller's."""
    limit = job.machine.usable_memory
    job.reserve(held_bytes)
    plan = Planner(job.source, replace(job.options, keep_sums=False), job.machine, weight).plan_for(
        covariance.SOLVER, double=True
    )
    if isinstance(plan, Plan):
        return plan
    d, shortage = job.source.n_features, plan.shortage
    if plan.of_host_memory:
        shortage = f"needs {format_size(plan.needed + held_bytes)} of memory, and may use {format_size(limit)}"
    raise SumsTooLargeError(f"The {d:,} × {d:,} covariance matrix cannot fit: the job " + shortage + ". " + remedy)


def checked_finite(sums: ScatterStatistics) -> ScatterStatistics:
    if not np.isfinite(sums.matrix.trace()):
        raise InputError("The values are so large that their squares overflow. Divide the data by a constant.")
    return sums


def _weighted(job: Job, plan: Plan, sample_weight: Any) -> Source:
    if job.source.n_rows is None:  # weights are matched to rows by number
        job.keep_rows(plan.spare_host_bytes, plan.schedule.block)
        job.fill_cache(plan.schedule)
    return weighted(job.source, checked_weights(sample_weight, job.source.estimated_rows))

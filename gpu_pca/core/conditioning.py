"""What a solver that squares the data cannot resolve: very small variances, and their difference from zero."""

from collections.abc import Callable

import numpy as np

from gpu_pca.arrays import DOUBLE, EPS_DOUBLE, to_host
from gpu_pca.core.job import Job
from gpu_pca.io.source import Source
from gpu_pca.planner.passes import scoring_schedule
from gpu_pca.reductions.gaps import FilledPass, Filling
from gpu_pca.reductions.residual import ResidualPass
from gpu_pca.reductions.scores import Projection, ScoresPass
from gpu_pca.solvers.base import Solution

# Even in float64, such a solver resolves variances only down to this share of the largest.
SQUARED_RANGE = 1e-9
# Rows that hold more than this share of the trace beside the components hold a variance that an SVD would find.
LOST_SHARE = 1e-20
_REMEDY = (
    'Use svd_solver="full", or ask for fewer components. Look for rows with huge values, and use scale=True if the '
    "columns have different units."
)


def conditioning_warning(solution: Solution, holds_more: Callable[[Solution], bool] | None = None) -> str | None:
    """`holds_more` checks variances of zero against the rows, where those can be read again."""
    values, columns = solution.values, solution.columns
    if not len(values):
        return None
    if (weak := np.flatnonzero(values < SQUARED_RANGE * values[0])).size:
        return (
            f"Variances {weak[0] + 1} to {len(values)} are below {SQUARED_RANGE:g} of the largest, and may be off "
            f"by more than 1e-5. {_REMEDY}"
        )
    has_zeros = len(values) < min(len(solution.components), columns.rank)
    if has_zeros and (columns.least_diagonal < SQUARED_RANGE * values[0] or (holds_more and holds_more(solution))):
        return f"Variances from {len(values) + 1} on are lost beside the largest, and are reported as 0. {_REMEDY}"
    return None


def rows_hold_more(job: Job, source: Source, filling: Filling | None, solution: Solution) -> bool:
    """Whether the rows lie further from the components' span than rounding explains. It takes a pass."""
    values, columns = solution.values, solution.columns
    mean = columns.mean if job.options.center else np.zeros(len(columns.mean))
    with job.backend.activate():
        projection = Projection(to_host(solution.components[: len(values)]), mean, columns.scale, DOUBLE)
    schedule = scoring_schedule(job.source, job.machine, ScoresPass(projection, "scaled", filling=filling))
    runner, work = job.runner(schedule, source), ResidualPass(projection)
    with job.backend.activate():
        error, beyond = to_host(runner.reduce_aside(FilledPass(work, filling) if filling else work).value).tolist()
    # A component that is off by an angle δ leaves λ·δ² of its own variance outside the span.
    angles = 4 * solution.residuals + 1000 * EPS_DOUBLE * (columns.trace / values)
    # The rounding of long rows tilts the span a little, which shows beyond the rounding of a few short ones.
    return bool(beyond > max(error / 20, min(LOST_SHARE * columns.trace, values @ angles**2)))

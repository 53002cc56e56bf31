"""SVD of the centred data, or of its R factor. One pass; the choice for ill-conditioned data.

The other solvers square the condition number; this one does not.
"""

import math

import numpy as np

from gpu_pca.arrays import EPS_DOUBLE, Array, to_host
from gpu_pca.backends.base import Hardware
from gpu_pca.errors import advice
from gpu_pca.linalg.eigenpairs import tail_of_values
from gpu_pca.linalg.orthonormal import row_norms
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.rows import QrPass
from gpu_pca.reductions.scatter import LowRankScatter, ScatterStatistics
from gpu_pca.solvers.base import Attempt, Solution, Solver, overflow_error, padded
from gpu_pca.solvers.columns import ColumnSummary
from gpu_pca.solvers.cost import Cost, Problem

# Variances below this share of the largest are not sure to be within 1e-5.
RANGE = 1e-20


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    n, d = problem.n, problem.d
    side = min(n, d) + (problem.earlier_rank or 0)
    qr_flops, svd_flops = 3.0 * n * d * side, 20.0 * side * side * d
    rate = min(hardware.double_rate / 3, 2e12 if hardware.is_gpu else 2e11)
    reading = 2 * problem.feed_seconds(hardware) + problem.statistics_seconds(hardware)
    return Cost(
        passes=1,
        flops=qr_flops + svd_flops,
        seconds=(qr_flops + svd_flops) / rate + reading,
        solve_seconds=(qr_flops * side / n + svd_flops) / rate,
        sum_bytes=8 * (side + 4) * d,
        task_bytes=8 * d * (n if n <= d else 3 * min(n, 3 * d)),
        solve_bytes=8 * side * (5 * d + 7 * side),
        # A block is centred into float64, joined to R, and copied twice by the QR.
        line_bytes=d * (problem.dtype.itemsize + 16),
        work_line_bytes=8 * d,
        efficient_lines=256,
    )


def solve(attempt: Attempt) -> Solution:
    backend, total = attempt.backend, attempt.passes.reduce(QrPass())
    moments, rows = total.moments, total.factor
    del total  # so that the factor is freed if it is replaced
    columns = attempt.summarise(moments)
    sums = map_arrays(ScatterStatistics(moments, rows.T @ rows), to_host) if attempt.keeps_sums else None
    if not attempt.settings.center:
        rows = backend.xp.concatenate([rows, math.sqrt(moments.weight) * moments.mean[None]])
    if (factor := attempt.earlier_factor(moments)) is not None:
        rows = backend.xp.concatenate([rows, factor])
    if columns.scale is not None:
        rows /= backend.to_device(columns.scale)
    if not np.isfinite(columns.trace):
        raise overflow_error(double=True)
    left, singular, vectors = backend.xp.linalg.svd(rows, full_matrices=False)
    values = to_host(singular)[: columns.rank] ** 2
    count = columns.count(attempt.settings, values)
    known = int((values[:count] > _rounding_level(columns, moments.weight)).sum())
    attempt.warnings.extend(_warnings(columns, values[:known], count))
    residual = (left[:, :known].T @ rows) / singular[:known, None] - vectors[:known]
    residuals = to_host(row_norms(residual)) if known else np.empty(0)
    tail = tail_of_values(values[known:], columns.trace)
    return Solution(columns, values[:known], padded(backend, vectors, count), residuals, "double", sums=sums, tail=tail)


def _rounding_level(columns: ColumnSummary, weight: float) -> float:
    """Far from zero, storing the values has rounded them more coarsely than the arithmetic does."""
    mean = columns.mean if columns.scale is None else columns.mean / columns.scale
    storage = (4 * EPS_DOUBLE) ** 2 * weight * float(mean @ mean)
    return max((32 * EPS_DOUBLE) ** 2 * columns.trace, min(storage, RANGE * columns.trace))


def _warnings(columns: ColumnSummary, values: Array, count: int) -> list[str]:
    if (weak := np.flatnonzero(values < RANGE * values[:1])).size:
        return [
            f"Variances {weak[0] + 1} to {len(values)} are below {RANGE:g} of the largest, and may be off by more than "
            + advice("1e-5. Ask for fewer components, or use {scale=True} if the columns have different units.")
        ]
    if len(values) < min(count, columns.rank) and columns.least_diagonal < RANGE * columns.trace:
        return [
            f"Variances from {len(values) + 1} on are lost beside the largest and are reported as 0. The columns' "
            + advice("spreads differ enormously: use {scale=True}.")
        ]
    return []


SOLVER = Solver("full", cost, solve, squares=False, has_sums=True, continues=(LowRankScatter,))

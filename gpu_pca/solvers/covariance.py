"""Eigenvectors of the d×d scatter matrix. One pass; the choice when d×d fits and d is not far above k."""

from dataclasses import replace

import numpy as np

from gpu_pca.arrays import Array, DType, to_host
from gpu_pca.backends.base import Hardware
from gpu_pca.linalg.eigenpairs import eigen_cost, least_dense_order, relative_residuals, tail_of_matrix
from gpu_pca.linalg.orthonormal import add_outer
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scatter import ByteScatterPass, LowRankScatter, ScatterPass, ScatterStatistics
from gpu_pca.solvers.base import Attempt, Need, Passes, Solution, Solver, leading_pairs, padded
from gpu_pca.solvers.columns import ColumnSummary
from gpu_pca.solvers.cost import Cost, Problem, symmetric_seconds, tile_bytes

# Entry (i, j) errs in proportion to √(Cᵢᵢ·Cⱼⱼ), so λ errs in proportion to Σⱼ vⱼ²·Cⱼⱼ. Up to this multiple of λ,
# single precision keeps well within 1e-5.
MAX_AMPLIFICATION = 5


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    n, d, exact = problem.n, problem.d, problem.has_exact_sums
    double = double and not exact
    eigen_seconds, eigen_bytes = eigen_cost(d, problem.k, hardware)
    return Cost(
        passes=1,
        flops=float(n) * d * d,
        seconds=symmetric_seconds(problem, hardware, d, exact, double) + eigen_seconds,
        solve_seconds=eigen_seconds,
        dense_order=least_dense_order(d, problem.k),
        sum_bytes=8 * d * (d + 4),
        task_bytes=tile_bytes(d, double) + 8 * d * 32,
        solve_bytes=8 * d * (d + problem.k) + eigen_bytes,
        line_bytes=d * problem.dtype.itemsize,
        work_line_bytes=d * (8 if double else 4),
        efficient_lines=1024 if exact else 2048,
        whole_lines=True,
        exact=exact,
    )


def solve(attempt: Attempt) -> Solution | Need:
    sums = sum_scatter(attempt.passes, attempt.cost.exact, attempt.dtype)
    if isinstance(attempt.earlier, ScatterStatistics):
        sums = sums.merge(map_arrays(attempt.earlier, attempt.backend.to_device))
    kept = map_arrays(sums, _host_copy) if attempt.keeps_sums else None
    result = decompose(attempt, sums)
    return result if isinstance(result, Need) else replace(result, sums=kept)


def _host_copy(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else to_host(array)


def sum_scatter(passes: Passes, exact: bool, dtype: DType) -> ScatterStatistics:
    """The pass behind `fit`, `partial_fit` and `mean_and_covariance`."""
    source = passes.source
    if exact:
        return passes.reduce(ByteScatterPass(source.n_features)).centred(source.dtype)
    return passes.reduce(ScatterPass(source.n_features, dtype))


def decompose(attempt: Attempt, sums: ScatterStatistics) -> Solution | Need:
    """The sums' matrix is overwritten."""
    put, scatter, columns = attempt.backend.to_device, sums.matrix, attempt.summarise(sums.moments)
    if need := attempt.need_double(columns.underflow):
        return need
    diagonal = to_host(scatter.diagonal().copy())
    if not np.isfinite(diagonal.sum() + columns.trace):
        return attempt.need_range()
    diagonal = standardise(attempt, columns, sums, diagonal)
    count, values, vectors = leading_pairs(attempt, columns, scatter)
    if attempt.precision == "single":
        weakness = single_weakness(put(diagonal), values, vectors, min(count, columns.rank))
        if need := attempt.need_double(weakness):
            return need
    residuals = relative_residuals(scatter, values, vectors)
    tail = tail_of_matrix(attempt.backend, scatter, columns.trace, values, vectors)
    return Solution(columns, values, padded(attempt.backend, vectors, count), residuals, attempt.precision, tail=tail)


def standardise(attempt: Attempt, columns: ColumnSummary, sums: ScatterStatistics, diagonal: Array) -> Array:
    """Turn the sums' matrix into the one that is decomposed. Returns its centred `diagonal`, scaled alike."""
    put, scatter = attempt.backend.to_device, sums.matrix
    if not attempt.settings.center:
        add_outer(scatter, sums.moments.mean[None], sums.moments.mean[None] * sums.moments.weight)
    if (factor := attempt.earlier_factor(sums.moments)) is not None:
        add_outer(scatter, factor, factor)
    if columns.scale is None:
        return diagonal
    scale = put(columns.scale)
    scatter /= scale
    scatter /= scale[:, None]
    return diagonal / columns.scale**2


def single_weakness(diagonal: Array, values: Array, vectors: Array, expected: int) -> str | None:
    """Why sums in single precision are not enough for these pairs, if they are not."""
    if len(values) < expected:
        return f"variance {len(values) + 1} is lost in rounding"
    if expected and (weak := np.flatnonzero(to_host(vectors**2 @ diagonal) > MAX_AMPLIFICATION * values)).size:
        return f"variance {weak[0] + 1} is small beside those of the columns it is made of"
    return None


SOLVER = Solver(
    "covariance_eigh", cost, solve, streams=True, has_sums=True, continues=(ScatterStatistics, LowRankScatter)
)

"""Eigenvectors of the d×d scatter matrix. One pass; the choice when d×d fits and d is not far above k."""

import math

import numpy as np

from gpu_pca.arrays import SINGLE, Array, DType, from_host, is_on_gpu, module_of, to_host
from gpu_pca.backends.base import Hardware
from gpu_pca.linalg.eigenpairs import eigen_cost, least_dense_order, likely_errors
from gpu_pca.linalg.orthonormal import add_outer
from gpu_pca.reductions.base import map_arrays
from gpu_pca.reductions.scatter import ByteScatterPass, LowRankScatter, ScatterPass, ScatterStatistics
from gpu_pca.solvers.base import Attempt, Need, Passes, Remedy, Solution, Solver, leading_pairs, padded
from gpu_pca.solvers.columns import ColumnSummary
from gpu_pca.solvers.cost import Cost, Problem, symmetric_seconds, tile_bytes

# An estimate of a variance's relative error is accepted up to this, which leaves a margin of three to the promise.
ACCEPTED_ERROR = 1e-5 / 3
# Entry (i, j) errs in proportion to √(Cᵢᵢ·Cⱼⱼ), so λ errs in proportion to Σⱼ vⱼ²·Cⱼⱼ. Up to this multiple of λ, the
# errors of the diagonal stand for λ's own, and may reach half the promise.
PLAIN_AMPLIFICATION, PLAIN_ERROR = 5, 5e-6
# Of a float32 sum of so many terms, where they round at random.
RUN_ERROR, RUN_TERMS = 1.5e-7, 256
# A fit of all the components first looks at one row in this many, if that leaves so many rows for each column.
SAMPLE_EVERY, SAMPLE_ROWS = 32, 3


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
        shareable=problem.density is None and not problem.weighted,
        exact=exact,
    )


def solve(attempt: Attempt) -> Solution | Need:
    if need := _foreseen_weakness(attempt):
        return need
    sums = sum_scatter(attempt.passes, attempt.cost.exact, attempt.dtype)
    if isinstance(attempt.earlier, ScatterStatistics):
        sums = sums.merge(map_arrays(attempt.earlier, attempt.backend.to_device))
    return decompose(attempt, sums, attempt.keeps_sums)


def _foreseen_weakness(attempt: Attempt) -> Need | None:
    """Ask for double precision if a sample shows that the least variance would fail its test in single precision.

    Its amplification is one over the least eigenvalue of the correlations, which a Cholesky factorisation tests.
    """
    passes, wanted = attempt.passes, attempt.settings.n_components
    n, d = passes.source.estimated_rows, passes.source.n_features
    is_first = attempt.precision == "single" and attempt.settings.precision == "auto" and not passes.count
    if not is_first or wanted not in (None, d) or n < SAMPLE_EVERY * SAMPLE_ROWS * d or attempt.earlier:
        return None
    if (sample := passes.sample(ScatterPass(d, SINGLE), SAMPLE_EVERY)) is None:
        return None
    matrix = to_host(sample.matrix)
    least = 3 * random_error(n) / ACCEPTED_ERROR * (1 - np.sqrt(d / sample.moments.rows)) ** 2
    matrix.flat[:: d + 1] = np.where(matrix.diagonal() > 0, (1 - least) * matrix.diagonal(), 1)
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return attempt.need(Remedy.DOUBLE, "a sample shows variances that are small beside those of the columns")
    return None


def random_error(rows: int) -> float:
    """Return the relative error that rounding at random leaves in a sum of squares in single precision."""
    return RUN_ERROR * math.sqrt(max(RUN_TERMS / max(rows, RUN_TERMS), 1e-3))


def sum_scatter(passes: Passes, exact: bool, dtype: DType) -> ScatterStatistics:
    """The pass behind `fit`, `partial_fit` and `mean_and_covariance`."""
    source = passes.source
    if exact:
        return passes.reduce(ByteScatterPass(source.n_features)).centred(source.dtype)
    return passes.reduce(ScatterPass(source.n_features, dtype))


def decompose(attempt: Attempt, sums: ScatterStatistics, keeps_sums: bool = False) -> Solution | Need:
    """The sums' matrix is overwritten."""
    scatter, moments = sums.matrix, sums.moments.on_host()
    kept = None
    if keeps_sums:
        kept = ScatterStatistics(moments, to_host(scatter) if is_on_gpu(scatter) else scatter.copy(), sums.whole)
    columns = attempt.summarise(moments)
    if need := attempt.need_double(columns.underflow):
        return need
    # In double precision the sums, which were taken about a point near the mean, are finite if twice the moments are.
    is_single = attempt.precision == "single"
    diagonal = to_host(scatter.diagonal().copy()) if is_single else moments.squares
    if not math.isfinite(2 * float(diagonal.sum()) + columns.trace):
        return attempt.need_range()
    scaled = standardise(attempt, columns, sums, diagonal)
    count, values, vectors, residuals, tail = leading_pairs(attempt, columns, scatter)
    if is_single:
        errors = np.maximum(diagonal_errors(diagonal, moments.squares), random_error(moments.rows))
        if need := attempt.need_double(single_weakness(scaled, errors, values, vectors, min(count, columns.rank))):
            return need
    components = padded(attempt.backend, vectors, count)
    return Solution(columns, values, components, residuals, attempt.precision, sums=kept, tail=tail)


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


def diagonal_errors(diagonal: Array, squares: Array) -> Array:
    """Return the relative error of each entry of the matrix's diagonal, which the moments hold in float64."""
    with np.errstate(all="ignore"):
        return abs(diagonal - squares) / np.where(squares, squares, 1)


def along(vectors: Array, *columns: Array) -> Array:
    """Return Σⱼ vⱼ²·cⱼ for each vector v, as one row on the host for each vector c of the columns' values."""
    return to_host(vectors**2 @ from_host(module_of(vectors), np.stack(columns, axis=1))).T


def single_weakness(diagonal: Array, errors: Array, values: Array, vectors: Array, expected: int) -> str | None:
    """Return why sums in single precision, with these errors on their diagonal, are not enough for these pairs."""
    if len(values) < expected:
        return f"variance {len(values) + 1} is lost in rounding"
    if not expected:
        return None
    shares, values = diagonal / values[0], values / values[0]
    sizes, squares = along(vectors, shares, shares * errors**2)
    error, amplification = np.sqrt(squares / np.maximum(sizes, 1e-300)), sizes / values
    is_plain = (amplification <= PLAIN_AMPLIFICATION) & (error * np.maximum(amplification, 1) <= PLAIN_ERROR)
    rest = len(diagonal) - len(values)
    spreads = np.sqrt(2) * error * sizes + 1e-300
    likely = likely_errors(values, spreads, rest, (shares.sum() - values.sum()) / max(rest, 1)) / values + error
    if not (weak := np.flatnonzero(~is_plain & (likely > ACCEPTED_ERROR))).size:
        return None
    if amplification[weak[0]] <= 1:
        return f"the sums behind variance {weak[0] + 1} lost small terms beside large ones"
    return f"variance {weak[0] + 1} is small beside those of the columns it is made of"


SOLVER = Solver(
    "covariance_eigh", cost, solve, streams=True, has_sums=True, continues=(ScatterStatistics, LowRankScatter)
)

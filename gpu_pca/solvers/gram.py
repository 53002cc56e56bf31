"""Eigenvectors U of the n×n Gram matrix, then components from UᵀX. Two passes; the choice for wide data."""

import math
from dataclasses import dataclass

import numpy as np

from gpu_pca.arrays import (
    DOUBLE,
    EPS_DOUBLE,
    EPS_SINGLE,
    SINGLE,
    Array,
    DType,
    from_host,
    module_of,
    result_dtype,
    spans,
    to_host,
)
from gpu_pca.backends.base import Hardware, byte_shift
from gpu_pca.linalg.eigenpairs import Tail, eigen_cost, least_dense_order
from gpu_pca.linalg.orthonormal import add_outer, mix_rows, orthonormalise
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.gram import ByteGramPass, ComponentsPass, GramPass
from gpu_pca.reductions.moments import Moments
from gpu_pca.solvers.base import Attempt, Need, Solution, Solver, component_dtype, leading_pairs
from gpu_pca.solvers.columns import ColumnSummary, sample_count
from gpu_pca.solvers.cost import Cost, Problem, rate, symmetric_seconds, tile_bytes
from gpu_pca.solvers.covariance import random_error, single_weakness

# Single precision resolves variances down to this share of the largest, and further only if an estimate says so.
SINGLE_RANGE = 1e-4
# The two passes each give the variances, with different roundings. In single precision they must agree to this.
AGREEMENT = 2e-6
# Eigenvectors stand in for a pass for scores if the two differ by at most this share of each component's spread.
SCORE_TOLERANCE = 1e-8
# Components in float64 may be this far from orthonormal, by an estimate that errs on the high side.
SKEW = 1e-12


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    n, d, k = problem.n, problem.d, problem.k
    exact = problem.has_exact_sums and not problem.scale
    eigen_seconds, eigen_bytes = eigen_cost(n, k, hardware)
    seconds = symmetric_seconds(problem, hardware, n, exact, double) + _components_seconds(problem, hardware, double)
    is_orthonormal = double and result_dtype(problem.dtype) == SINGLE
    solve_seconds = eigen_seconds + (0 if is_orthonormal else 4.0 * k * k * d / hardware.double_rate)
    # On a GPU the components are made in its own memory, and not in the array that the caller gets.
    components = 8 * k * d if hardware.is_gpu else 0
    return Cost(
        passes=2,
        flops=float(n) * d * (n + 2 * k),
        seconds=seconds + solve_seconds,
        solve_seconds=solve_seconds,
        feeds=2,
        dense_order=least_dense_order(n, k),
        sum_bytes=8 * n * (n + 1),
        task_bytes=tile_bytes(n, double and not exact),
        held_bytes=8 * d * (4 if exact else 5),
        solve_bytes=max(8 * n * (n + k) + eigen_bytes, components + 8 * k * (n + 6 * k)) + 8 * d * (3 if exact else 6),
        line_bytes=n * problem.dtype.itemsize,
        work_line_bytes=n * (8 if double else 4),
        efficient_lines=1024 if exact else 2048,
        whole_lines=True,
        shareable=problem.density is None and not problem.weighted,
        by_columns=True,
        exact=exact,
    )


def _components_seconds(problem: Problem, hardware: Hardware, double: bool) -> float:
    flops, seconds = 2.0 * problem.n * problem.d * (problem.k + 8), problem.feed_seconds(hardware)
    if hardware.is_gpu and problem.dtype.itemsize == 1:  # by `Backend.byte_multiplier`, in some four digits
        return seconds + 4 * flops / hardware.exact_rate + problem.traffic_seconds(hardware, 3)
    traffic = problem.traffic_seconds(hardware, problem.dtype.itemsize + (16 if double else 8))
    return seconds + flops / rate(hardware, double) + traffic


@dataclass(frozen=True)
class _LeftVectors:
    """What the first pass and its eigen-solve give, and all that the second pass needs."""

    columns: ColumnSummary
    count: int
    values: Array
    vectors: Array
    residuals: Array
    tail: Tail | None

    def stored(self) -> Stored:
        pairs = {"values": self.values, "vectors": self.vectors, "residuals": self.residuals}
        return {**self.columns.stored(), "count": self.count, **pairs, "tail": self.tail and np.array(self.tail)}

    @classmethod
    def from_stored(cls, stored: Stored) -> "_LeftVectors":
        pairs = stored["values"], stored["vectors"], stored["residuals"]
        tail = None if stored.get("tail") is None else tuple(stored["tail"].tolist())
        return cls(ColumnSummary.from_stored(stored), int(stored["count"]), *pairs, tail)


def solve(attempt: Attempt) -> Solution | Need:
    saved = attempt.passes.saved_state()
    left = _LeftVectors.from_stored(saved) if saved else _left_vectors(attempt)
    return left if isinstance(left, Need) else _components(attempt, left)


def solve_centred(attempt: Attempt, moments: Moments, rows: Array) -> Solution | Need:
    """Solve for a few rows that are at hand, centred and in float64. They are overwritten."""
    columns = attempt.summarise(moments)
    if not math.isfinite(columns.trace):
        return attempt.need_range()
    if not attempt.settings.center:
        rows += columns.mean
    if columns.scale is not None:
        rows /= columns.scale
    left = _LeftVectors(columns, *leading_pairs(attempt, columns, rows @ rows.T))
    components = np.zeros((left.count, len(columns.mean)))
    known = np.matmul(left.vectors / np.sqrt(left.values)[:, None], rows, out=components[: len(left.values)])
    if _is_skewed(left.values, component_dtype(attempt.passes.source.dtype, left.values, columns.trace)):
        orthonormalise(known)
    return _solution(attempt, left, left.values, components)


def _left_vectors(attempt: Attempt) -> _LeftVectors | Need:
    weights = attempt.passes.source.schema.weights
    roots = None if weights is None else attempt.backend.to_device(np.sqrt(weights[weights > 0]))
    columns, gram = _byte_gram(attempt) if attempt.cost.exact else _float_gram(attempt, roots)
    if need := attempt.need_double(columns.underflow):
        return need
    if not np.isfinite(_trace(gram)):
        return attempt.need_range()
    count, values, vectors, residuals, tail = leading_pairs(attempt, columns, gram)
    if attempt.precision == "single" and _is_steep(values, expected := min(count, columns.rank)):
        errors = np.full(len(gram), random_error(len(columns.mean)))
        if need := attempt.need_double(
            single_weakness(to_host(gram.diagonal().copy()), errors, values, vectors, expected)
        ):
            return need
    return _LeftVectors(columns, count, values, vectors.copy() if roots is None else vectors * roots, residuals, tail)


def _components(attempt: Attempt, left: _LeftVectors) -> Solution | Need:
    backend, settings, columns, values = attempt.backend, attempt.settings, left.columns, left.values
    result = component_dtype(attempt.passes.source.dtype, values, columns.trace)
    if not len(values):
        components = backend.xp.zeros((left.count, len(columns.mean)), result)
        return Solution(columns, values, components, values, attempt.precision, tail=left.tail)

    is_single, is_steep = attempt.precision == "single", _is_steep(values, min(left.count, columns.rank))
    dtype = DOUBLE if attempt.double or (is_steep and not is_single and settings.precision == "auto") else SINGLE
    components = _right_vectors(attempt, left, dtype, result)
    if is_single:  # the singular values of UᵀX are right to the square of U's error, if that product itself is
        lengths = np.sqrt(values / values[0])[:, None]
        factor = lengths * orthonormalise(components[: len(values)])
        values = values[0] * np.linalg.eigvalsh(factor @ factor.T)[::-1]
        if abs(values / left.values - 1).max() > AGREEMENT:
            if is_steep and (need := attempt.need_double("the two passes disagree on the variances")):
                return need
            del components
            components = _right_vectors(attempt, left, DOUBLE, result)
            _, singular, rotation = np.linalg.svd(lengths * orthonormalise(components[: len(values)]))
            mix_rows(rotation, components[: len(values)])
            values = left.values[0] * singular**2
    elif dtype == SINGLE or _is_skewed(values, result):
        orthonormalise(components[: len(values)])
    return _solution(attempt, left, values, components)


def _is_skewed(values: Array, result: DType) -> bool:
    """Tell whether UᵀX / √λ from float64 products is too far from orthonormal for components of this type."""
    return bool(len(values)) and EPS_DOUBLE * values[0] > (EPS_SINGLE if result == SINGLE else SKEW) * values[-1]


def _solution(attempt: Attempt, left: _LeftVectors, values: Array, components: Array) -> Solution:
    own = left.vectors if len(values) and _gives_scores(attempt, left) else None
    return Solution(
        left.columns, values, components, left.residuals, attempt.precision, tail=left.tail, left_vectors=own
    )


def _right_vectors(attempt: Attempt, left: _LeftVectors, dtype: DType, result: DType) -> Array:
    """Return UᵀX / √λ, from a pass with products in `dtype`. Its rows are orthonormal only if that and U are exact."""
    put, columns = attempt.backend.to_device, left.columns
    vectors = put(left.vectors) / put(np.sqrt(left.values))[:, None]
    shift = columns.mean if attempt.settings.center else np.zeros(len(columns.mean))
    work = ComponentsPass(vectors, shift, columns.scale, dtype, left.count, result)
    return attempt.passes.reduce(work, left.stored()).values


def _gives_scores(attempt: Attempt, left: _LeftVectors) -> bool:
    """Tell whether √λ·u may stand for the scores Gu/√λ. They differ by the residual, and by the rounding of G."""
    if attempt.precision == "single" or attempt.passes.source.schema.weights is not None:
        return False
    return bool((left.residuals + EPS_DOUBLE * left.columns.trace / left.values).max() <= SCORE_TOLERANCE)


def _is_steep(values: Array, expected: int) -> bool:
    return int((values >= SINGLE_RANGE * values[:1]).sum()) < expected


def _float_gram(attempt: Attempt, roots: Array | None) -> tuple[ColumnSummary, Array]:
    """`roots` are those of the rows' weights."""
    source, settings = attempt.passes.source, attempt.settings
    rows = source.estimated_rows if roots is None else len(roots)
    weight = attempt.weight or float(rows)
    divisor = sample_count(rows, weight, settings.ddof, source.name)[1]
    total = attempt.passes.reduce(
        GramPass(rows, attempt.dtype, settings.center, settings.scale, divisor, settings.factors)
    )
    if settings.center:
        _centre(total.matrix, np.ones(rows) if roots is None else to_host(roots), whole=False)
    moments = Moments(rows, weight, to_host(total.mean), np.zeros(1), to_host(total.squares))
    return attempt.summarise(moments), total.matrix


def _byte_gram(attempt: Attempt) -> tuple[ColumnSummary, Array]:
    xp, source, center = attempt.backend.xp, attempt.passes.source, attempt.settings.center
    rows = source.estimated_rows
    n_samples, divisor = sample_count(rows, float(rows), attempt.settings.ddof, source.name)
    total = attempt.passes.reduce(ByteGramPass(rows, with_row_sums=not center))
    gram = total.matrix
    row_sums: Array = total.row_sums
    if center:
        centre_whole(gram)
    else:  # undo the byte shift
        shift = byte_shift(source.dtype)
        half = shift * (row_sums - shift * source.n_features / 2)
        ones = xp.ones(rows)
        add_outer(gram, xp.stack([half, ones]), xp.stack([ones, half]))
    trace = _trace(gram)
    rank = min(rows - 1 if center else rows, source.n_features) if trace > 0 else 0
    mean, diagonal = to_host(total.mean), to_host(total.squares)
    if diagonal is not None and not center:  # a checkpoint of the first release has none
        diagonal += rows * mean * mean
    return ColumnSummary(n_samples, divisor, mean, None, trace, rank, diagonal=diagonal), gram


def _trace(gram: Array) -> float:
    return float(to_host(gram.diagonal()).sum())


def centre_whole(gram: Array) -> None:
    """Centre a Gram matrix of integers: first by whole numbers, which is exact and leaves little to cancel."""
    for whole in (True, False):
        _centre(gram, np.ones(len(gram)), whole)


def _centre(gram: Array, along: Array, whole: bool) -> None:
    """Project `along`, a vector on the host, out of both sides of the Gram matrix. That centres the data's columns."""
    xp, length = module_of(gram), along @ along
    beside = from_host(xp, along)
    means = to_host(xp.concatenate([gram[rows] @ beside for rows in spans(len(gram), 8192)])) / length
    half = means - along * (means @ along) / (2 * length)
    if whole:
        half = np.rint(2 * half) / 2
    add_outer(gram, from_host(xp, np.array([half, along])), from_host(xp, -np.array([along, half])))


SOLVER = Solver("gram_eigh", cost, solve)

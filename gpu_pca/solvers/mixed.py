"""The covariance method in mixed precision: a rough scatter matrix from 16-bit products, then thin accurate passes.

The residuals of those passes, against the data itself, decide. If they do not pass, the fit goes on without 16 bits.
A CPU rounds at random, so the errors of its matrix are known beforehand, and long data needs no thin pass at all.
"""

import math
from dataclasses import replace

import numpy as np

from gpu_pca.arrays import EPS_SINGLE, Array, to_host
from gpu_pca.backends.base import Hardware
from gpu_pca.linalg.eigenpairs import eigen_cost, leading_eigenpairs, likely_errors, tail_of_matrix
from gpu_pca.linalg.refinement import Refinement, ceiling_outside, refinement_block, refinement_bytes
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.scatter import RoughScatterPass
from gpu_pca.settings import Settings
from gpu_pca.solvers import covariance
from gpu_pca.solvers.base import Attempt, Need, Remedy, Solution, Solver
from gpu_pca.solvers.columns import ColumnSummary
from gpu_pca.solvers.cost import Cost, Problem, product_seconds
from gpu_pca.solvers.operator import CovarianceOperator

TOLERANCE = 1e-5  # of a residual, as a share of its eigenvalue
USUAL_PASSES, MAX_PASSES = 1.5, 6  # thin ones
# For the host's work on each, and the waits for it. A job that is over sooner keeps its accurate matrix.
PASS_SECONDS = 0.01
# A pass that does not divide the worst residual by this has stalled.
LEAST_GAIN = 3
# Rounding to float16 moves a sum of squares by up to 2⁻¹⁰, and the tensor cores' sums by a little more.
MAX_DIAGONAL_ERROR = 2.0**-8
# Single precision cannot give such residuals below this share of the largest variance.
SINGLE_RANGE = 1e-5
# Values that are rounded at random need no thin pass from about this many rows, times Σⱼ vⱼ²·Cⱼⱼ / λ.
AMPLE_ROWS = 60_000


def applies(problem: Problem, hardware: Hardware, settings: Settings) -> bool:
    """Rounding at random is left out of imputing, whose rounds it would keep from settling."""
    is_thin = not settings.share and refinement_block(problem.k, problem.d) <= min(problem.n, problem.d) // 4
    is_dense_floats = problem.density is None and not problem.has_exact_sums
    is_allowed = settings.precision == "auto" and settings.n_components != 0
    is_allowed &= hardware.is_gpu or settings.missing != "impute"
    return hardware.half_rate > 0 and is_thin and is_dense_floats and is_allowed


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    """It takes no less memory than the accurate method, so that one can always take over."""
    n, d, block = problem.n, problem.d, refinement_block(problem.k, problem.d)
    accurate = covariance.cost(problem, hardware, double)
    eigen_seconds, eigen_bytes = eigen_cost(d, problem.k, hardware, block)
    # Tiles reach past the diagonal. Values are read for their means, read again, and written and read as float16.
    rough = float(n) * d * (d + min(d, 2048 if hardware.is_gpu else 160)) / (hardware.half_rate or hardware.single_rate)
    rough += problem.feed_seconds(hardware) + problem.statistics_seconds(hardware)
    rough += problem.traffic_seconds(hardware, 2 * problem.dtype.itemsize + 4)
    thin = product_seconds(problem, hardware, block, double) + PASS_SECONDS
    # A thin pass would cost a CPU more than the rough one saves, so this assumes steep variances, of i^−1.5.
    ample = AMPLE_ROWS * max(0.5, 2.6 * problem.k**1.5 / d)
    thin_passes = USUAL_PASSES * (1.0 if double or hardware.is_gpu else min(1.0, (ample / n) ** 4))
    held = 8 * d * d + refinement_bytes(d, block)
    return replace(
        accurate,
        passes=1 + (thin_passes > 0.5),
        seconds=rough + thin_passes * thin + eigen_seconds,
        solve_seconds=eigen_seconds,
        score_line_bytes=24 * block,
        feeds=1 + thin_passes,
        # The matrix is the first pass's sum, and is held through the others.
        task_bytes=accurate.task_bytes + refinement_bytes(d, block) + 4 * d * min(d, 2048) * hardware.is_gpu,
        solve_bytes=max(accurate.solve_bytes, held + eigen_bytes),
        efficient_lines=16384 if hardware.is_gpu else accurate.efficient_lines,
    )


def solve(attempt: Attempt) -> Solution | Need:
    operator = CovarianceOperator(attempt)
    if saved := attempt.passes.saved_state():
        operator.prepare(saved)
        refinement, worst = _from_stored(attempt, saved), saved["history"].tolist()
        saved.clear()  # it holds a second copy of the matrix
        return _refine(attempt, operator, refinement, worst)
    start = _rough_pairs(attempt, operator)
    return _refine(attempt, operator, start, []) if isinstance(start, Refinement) else start


def _rough_pairs(attempt: Attempt, operator: CovarianceOperator) -> Refinement | Solution | Need:
    backend, settings, order = attempt.backend, attempt.settings, operator.order
    rough = attempt.passes.reduce(RoughScatterPass(order))
    sums = rough.sums
    operator.prepare(sums.moments.stored())
    columns, squares = operator.columns, to_host(sums.moments.squares)
    count = columns.count(settings, np.empty(0))

    # The columns' moments are accurate, which makes the diagonal a check of this very matrix.
    error = float(covariance.diagonal_errors(to_host(sums.matrix.diagonal().copy()), squares).max())
    if not (error <= MAX_DIAGONAL_ERROR and math.isfinite(columns.trace)):
        return Need(Remedy.UNROUNDED, f"the {_kind(attempt)} sums of squares came out wrong")

    diagonal = covariance.standardise(attempt, columns, sums, squares)
    block = refinement_block(count, order)
    memory = attempt.solve_bytes - 8 * order**2
    values, vectors, converged = leading_eigenpairs(
        backend, sums.matrix, count, memory, settings.random_state, block=block
    )
    values = values[: len(vectors)]
    ceiling = ceiling_outside(sums.matrix, values, vectors, diagonal, error)
    if not (converged and values[count - 1] > ceiling):
        reason = f"{_kind(attempt)} sums cannot tell variance {count} from those after it"
        return _accurate_sums(attempt, diagonal, values[:count], vectors[:count], reason)
    refinement = Refinement(sums.matrix, ceiling, count, values, vectors)
    if (
        rough.steps is not None
        and not attempt.double
        and (solved := _unrefined(attempt, columns, refinement, rough.steps))
    ):
        return solved
    if values[count - 1] < SINGLE_RANGE * values[0] and not operator.double:
        operator.use_double("the smaller variances are beyond single precision")
    return refinement


def _unrefined(attempt: Attempt, columns: ColumnSummary, rough: Refinement, steps: Array) -> Solution | None:
    """Return the pairs of a matrix whose values were rounded at random, if they are likely to be right as they are.

    A value's error has a variance of at most step² / 4. So with N = Σⱼ vⱼ²·stepⱼ², that of λ is at most λ·N.
    """
    assert columns.diagonal is not None
    wanted, unit = slice(rough.count), rough.values[0]
    steps = np.where(columns.diagonal, steps, 0) / (1 if columns.scale is None else columns.scale) / np.sqrt(unit)
    values, (noises,) = rough.values / unit, covariance.along(rough.vectors, steps**2)
    spreads = np.sqrt(np.maximum(values, 0) * noises) + 1e-300
    # Each row's errors add their own squares too, and casting to float32 comes before the rounding.
    bias = columns.n_samples * noises / 4 + EPS_SINGLE * values
    errors = likely_errors(values, spreads, len(steps) - len(values), rough.ceiling / unit) + bias
    residuals = np.sqrt(noises * columns.trace / unit + values.clip(0) * (steps @ steps))[wanted] / 2 / values[wanted]
    if (errors > covariance.ACCEPTED_ERROR * values)[wanted].any() or residuals.max() > (
        attempt.settings.tol or np.inf
    ):
        return None
    values, vectors = rough.values[wanted], rough.vectors[wanted]
    tail = tail_of_matrix(attempt.backend, rough.rough, columns.trace, values, vectors)
    return Solution(columns, values, vectors, residuals, "mixed", tail=tail)


def _kind(attempt: Attempt) -> str:
    return "float16" if attempt.backend.hardware.is_gpu else "16-bit"


def _refine(
    attempt: Attempt, operator: CovarianceOperator, refinement: Refinement, worst: list[float]
) -> Solution | Need:
    """`worst` has the worst relative residual of each pass so far."""
    wanted, tolerance = slice(refinement.count), min(attempt.settings.tol or TOLERANCE, TOLERANCE)
    while True:
        probes = operator.rounded(refinement.probes().T)
        with operator.resumable({**vars(refinement), "history": np.array(worst, float)}):
            pairs = refinement.ritz_pairs(probes.T, (operator @ probes).T)
        values, vectors = pairs.values[wanted], pairs.vectors[wanted]
        if not values[-1] > refinement.ceiling:
            break
        residuals = pairs.errors[wanted] / values
        worst.append(float(residuals.max()))
        if worst[-1] <= tolerance:
            flops = attempt.cost.flops + operator.flops
            tail = tail_of_matrix(attempt.backend, refinement.rough, operator.columns.trace, values, vectors, 1e-4)
            return Solution(operator.columns, values, vectors, residuals, "mixed", flops=flops, tail=tail)
        has_stalled = len(worst) > 1 and worst[-1] > worst[-2] / LEAST_GAIN
        if len(worst) >= MAX_PASSES or (has_stalled and operator.double):
            break
        if has_stalled:
            operator.use_double("single precision cannot make the residuals small enough")
            worst[-1] = math.inf  # what it measured says nothing of the next pass's gain
        refinement = refinement.corrected(pairs)
    reason = f"the components from {_kind(attempt)} sums failed their test against the data"
    return _accurate_sums(attempt, to_host(refinement.rough.diagonal().copy()), values, vectors, reason)


def _accurate_sums(attempt: Attempt, diagonal: Array, values: Array, vectors: Array, reason: str) -> Need:
    """The rough pairs show whether single precision would be enough."""
    errors = np.full(len(diagonal), covariance.RUN_ERROR)
    is_weak = not values[-1] > 0 or covariance.single_weakness(diagonal, errors, values, vectors, len(values))
    return (attempt.need(Remedy.DOUBLE, reason) if is_weak else None) or Need(Remedy.UNROUNDED, reason)


def _from_stored(attempt: Attempt, saved: Stored) -> Refinement:
    rough, vectors = map(attempt.backend.to_device, (saved["rough"], saved["vectors"]))
    return Refinement(rough, float(saved["ceiling"]), int(saved["count"]), saved["values"], vectors)


SOLVER = Solver(covariance.SOLVER.name, cost, solve, applies=applies, rough=True)

"""The covariance method in mixed precision: a rough scatter matrix from float16 products, then thin accurate passes.

The residuals of those passes, against the data itself, decide. If they do not pass, the fit goes on without float16.
"""

import math
from dataclasses import replace

import numpy as np

from gpu_pca.arrays import SINGLE, Array, to_host
from gpu_pca.backends.base import Hardware
from gpu_pca.linalg.eigenpairs import eigen_cost, leading_eigenpairs, tail_of_matrix
from gpu_pca.linalg.refinement import Refinement, ceiling_outside, refinement_block, refinement_bytes
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.scatter import RoughScatterPass
from gpu_pca.solvers import covariance
from gpu_pca.solvers.base import MAX_KEPT_ORDER, Attempt, Need, Remedy, Solution, Solver
from gpu_pca.solvers.cost import Cost, Problem, product_seconds
from gpu_pca.solvers.operator import CovarianceOperator
from gpu_pca.solvers.settings import Settings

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


def applies(problem: Problem, hardware: Hardware, settings: Settings) -> bool:
    """A small matrix is kept with the model, and so must be accurate."""
    is_thin = not settings.share and refinement_block(problem.k, problem.d) <= min(problem.n, problem.d) // 4
    is_dense_floats = problem.density is None and not problem.has_exact_sums
    is_allowed = settings.precision == "auto" and settings.n_components != 0 and problem.d > MAX_KEPT_ORDER
    return hardware.half_rate > 0 and is_thin and is_dense_floats and is_allowed


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    """It takes no less memory than the accurate method, so that one can always take over."""
    n, d, block = problem.n, problem.d, refinement_block(problem.k, problem.d)
    accurate = covariance.cost(problem, hardware, double)
    eigen_seconds, eigen_bytes = eigen_cost(d, problem.k, hardware, block)
    # Tiles reach past the diagonal. Values are read for their means, read again, and written and read as float16.
    rough = float(n) * d * (d + min(d, 2048)) / (hardware.half_rate or hardware.single_rate)
    rough += problem.feed_seconds(hardware) + problem.traffic_seconds(hardware, 2 * problem.dtype.itemsize + 4)
    thin = product_seconds(problem, hardware, block, double) + PASS_SECONDS
    held = 8 * d * d + refinement_bytes(d, block)
    return replace(
        accurate,
        passes=2,
        seconds=rough + USUAL_PASSES * thin + eigen_seconds,
        solve_seconds=eigen_seconds,
        feeds=1 + USUAL_PASSES,
        # The matrix is the first pass's sum, and is held through the others.
        task_bytes=accurate.task_bytes + refinement_bytes(d, block) + 4 * d * min(d, 2048),
        solve_bytes=max(accurate.solve_bytes, held + eigen_bytes),
        efficient_lines=16384,
    )


def solve(attempt: Attempt) -> Solution | Need:
    operator = CovarianceOperator(attempt)
    if saved := attempt.passes.saved_state():
        operator.prepare(saved)
        refinement, worst = _from_stored(attempt, saved), saved["history"].tolist()
        saved.clear()  # it holds a second copy of the matrix
        return _refine(attempt, operator, refinement, worst)
    start = _rough_pairs(attempt, operator)
    return start if isinstance(start, Need) else _refine(attempt, operator, start, [])


def _rough_pairs(attempt: Attempt, operator: CovarianceOperator) -> Refinement | Need:
    backend, settings, order = attempt.backend, attempt.settings, operator.order
    sums = attempt.passes.reduce(RoughScatterPass(order, SINGLE))
    operator.prepare(sums.moments.stored())
    columns, squares = operator.columns, to_host(sums.moments.squares)
    count = columns.count(settings, np.empty(0))

    # The columns' moments are accurate, which makes the diagonal a check of this very matrix.
    with np.errstate(all="ignore"):
        error = float((abs(to_host(sums.matrix.diagonal().copy()) - squares) / np.where(squares, squares, 1)).max())
    if not (error <= MAX_DIAGONAL_ERROR and math.isfinite(columns.trace)):
        return Need(Remedy.UNROUNDED, "the float16 sums of squares came out wrong")

    diagonal = covariance.standardise(attempt, columns, sums, squares)
    block = refinement_block(count, order)
    memory = attempt.solve_bytes - 8 * order**2
    values, vectors, converged = leading_eigenpairs(
        backend, sums.matrix, count, memory, settings.random_state, block=block
    )
    ceiling = ceiling_outside(sums.matrix, values, vectors, diagonal, error)
    if not (converged and values[count - 1] > ceiling):
        reason = f"float16 sums cannot tell variance {count} from those after it"
        return _accurate_sums(attempt, diagonal, values[:count], vectors[:count], reason)
    if values[count - 1] < SINGLE_RANGE * values[0] and not operator.double:
        operator.use_double("the smaller variances are beyond single precision")
    return Refinement(sums.matrix, ceiling, count, values, vectors)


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
    reason = "the components from float16 sums failed their test against the data"
    return _accurate_sums(attempt, to_host(refinement.rough.diagonal().copy()), values, vectors, reason)


def _accurate_sums(attempt: Attempt, diagonal: Array, values: Array, vectors: Array, reason: str) -> Need:
    """The rough pairs show whether single precision would be enough."""
    is_weak = covariance.single_weakness(attempt.backend.to_device(diagonal), values, vectors, len(values))
    return (attempt.need(Remedy.DOUBLE, reason) if is_weak else None) or Need(Remedy.UNROUNDED, reason)


def _from_stored(attempt: Attempt, saved: Stored) -> Refinement:
    rough, vectors = map(attempt.backend.to_device, (saved["rough"], saved["vectors"]))
    return Refinement(rough, float(saved["ceiling"]), int(saved["count"]), saved["values"], vectors)


SOLVER = Solver(covariance.SOLVER.name, cost, solve, applies=applies, rough=True)

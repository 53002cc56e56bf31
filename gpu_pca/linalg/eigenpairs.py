"""The leading eigenpairs of a symmetric matrix that is at hand, and a summary of the eigenvalues past them."""

import math
from bisect import bisect
from functools import cache
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import Array, module_of, spans, to_host
from gpu_pca.backends.base import Backend, Hardware
from gpu_pca.backends.cpu.backend import LAST_STAGED_ORDER, CpuBackend
from gpu_pca.linalg.krylov import MIN_BLOCKS, OVERSAMPLES, MatrixKrylov, block_size, matrix_krylov_bytes, step_seconds
from gpu_pca.linalg.lanczos import MOST_TEST_STEPS, expected_steps, lanczos_pairs, lanczos_seconds
from gpu_pca.linalg.orthonormal import gaussian, row_norms

# Of a residual. Eigenvalues then err by its square over the relative gap, and vectors by itself over that gap.
TOLERANCE = 1e-9
USUAL_STEPS = 14
SMALL_ORDER = 64  # up to which no iteration is faster or smaller
MAX_STEPS = 500
# Of a solve in stages, on one core: the order cubed in a second, and the time for each entry of a vector.
TRIDIAGONALISING_RATE, TRIDIAGONAL_SECONDS = 1.6e10, 3e-7
RESIDUAL_PROBES = 24
# The eigenvalues that a model leaves out, as Σλ² and Σλ³, which decide how far a row may lie from the model. Each λ is
# a share of the trace, so that its powers stay in range.
Tail = tuple[float, float]
PROBES = 8


class Eigenpairs(NamedTuple):
    values: Array  # descending, on the host; all of them, where that cost nothing
    vectors: Array  # as rows
    converged: bool = True


def leading_eigenpairs(
    backend: Backend, matrix: Array, count: int, memory: int, seed: int, reach: float = 0.0, block: int = 0
) -> Eigenpairs:
    """Iterate, with one vector or else a block, while that is cheaper than tridiagonalising or `memory` lacks room.

    With a `block`, that many pairs are returned, but those past `count` need not have converged. With a
    `reach`, any number may be: enough to sum to it, or else estimates that fall short.
    """
    order, kept = len(matrix), block or count
    if order <= SMALL_ORDER:
        return Eigenpairs(*backend.leading_eigh(matrix, order if reach else kept, reach))
    block = block or block_size(count, OVERSAMPLES, order)
    dense_fits = _dense_bytes(order) <= memory and order <= backend.hardware.largest_eigh
    dense_seconds = _dense_seconds(order, order if reach else count, backend.hardware)
    block_seconds = _step_seconds(order, block, backend.hardware)
    if isinstance(backend, CpuBackend):
        seconds = min(dense_seconds, USUAL_STEPS * block_seconds)
        steps = min(_lanczos_steps(order, seconds, backend.hardware), memory // (40 * order) - MOST_TEST_STEPS)
        if found := lanczos_pairs(backend, matrix, kept, reach, TOLERANCE, steps):
            return Eigenpairs(*found)
    affordable_steps = dense_seconds / block_seconds
    is_leaner = matrix_krylov_bytes(order, block) < _dense_bytes(order) or order > backend.hardware.largest_eigh
    if affordable_steps >= USUAL_STEPS or (not dense_fits and is_leaner):
        krylov = MatrixKrylov(backend, matrix, count, memory, np.random.default_rng(seed), block)
        steps = int(min(2 * affordable_steps, MAX_STEPS)) if dense_fits else MAX_STEPS
        converged = krylov.converge(TOLERANCE, steps, reach)
        kept = krylov.count if reach else kept
        if converged or not dense_fits:
            return Eigenpairs(krylov.values[:kept], krylov.vectors(kept), converged)
        del krylov
    return Eigenpairs(*backend.leading_eigh(matrix, order if reach else kept, reach))


def relative_residuals(matrix: Array, values: Array, vectors: Array) -> Array:
    """‖Av − λv‖ / λ for each pair, on the host."""
    if not len(values):
        return np.empty(0)
    if len(values) > 8 * RESIDUAL_PROBES:  # their lengths along a few random directions, which are right to about 15%
        probes = gaussian(module_of(matrix), np.random.default_rng(0), len(matrix), RESIDUAL_PROBES)
        along = to_host(vectors @ (matrix @ probes)) / values[:, None] - to_host(vectors @ probes)
        return row_norms(along) / np.sqrt(RESIDUAL_PROBES)
    residuals = vectors @ matrix
    residuals /= module_of(residuals).asarray(values)[:, None]
    residuals -= vectors
    return to_host(row_norms(residuals))


def likely_errors(values: Array, spreads: Array, rest_count: int, rest_value: float) -> Array:
    """Return how far some leading eigenvalues may be off, if the matrix's entries err independently.

    `spreads` are the standard deviations of vᵀEv for the error E. Twice those are allowed for, and beside them the push
    of each neighbour, which adds up in a cluster. The other `rest_count` eigenvalues are taken to be at `rest_value`.
    """
    pushes = rest_count / (np.maximum(values - rest_value, 0) + spreads * np.sqrt(rest_count + 1))
    for rows in spans(len(values), (1 << 18) // len(values)):
        pushes[rows] += (1 / (abs(values[rows, None] - values) + spreads[rows, None])).sum(axis=1)
    return spreads * (1 + spreads * pushes)  # a value's distance from itself has added one spread


def eigen_cost(order: int, count: int, hardware: Hardware, block: int = 0) -> tuple[float, int]:
    """Return the seconds of the fastest method, and the bytes of the surer one beside the matrix."""
    # Mirroring, centring and testing the matrix take as long as some more steps.
    one_by_one = math.inf if hardware.is_gpu else lanczos_seconds(order, expected_steps(block or count) + 30, hardware)
    block = block or block_size(count, OVERSAMPLES, order)
    iterating = USUAL_STEPS * _step_seconds(order, block, hardware)
    if (dense := _dense_seconds(order, count, hardware)) < iterating and order <= hardware.largest_eigh:
        return min(dense, one_by_one), _dense_bytes(order)
    return min(iterating, one_by_one), matrix_krylov_bytes(order, block)


def least_dense_order(order: int, count: int) -> int:
    """The matrix that the dense eigensolver must take, even for an iteration: that of its smallest basis."""
    return min(order, MIN_BLOCKS * block_size(count, OVERSAMPLES, order))


def least_eigen_bytes(order: int, count: int) -> int:
    return min(_dense_bytes(order), matrix_krylov_bytes(order, block_size(count, OVERSAMPLES, order)))


def _dense_bytes(order: int) -> int:
    return 5 * 8 * order**2


def _dense_seconds(order: int, count: int, hardware: Hardware) -> float:
    """Half of tridiagonalising is bound by memory, so it gains little from more cores or a GPU's rate."""
    rate = min(hardware.double_rate, 5e12 if hardware.is_gpu else 3e11)
    is_staged = order <= LAST_STAGED_ORDER and 7 * count <= order
    if hardware.is_gpu:
        return (7 if is_staged else 10) * order**3 / rate
    if is_staged:
        return order**3 / TRIDIAGONALISING_RATE + TRIDIAGONAL_SECONDS * order * (count + order / 25) + 1e-4
    return 5 * order**3 / rate + 5e-8 * order**2


def _lanczos_steps(order: int, seconds: float, hardware: Hardware) -> int:
    """Return how many steps with one vector take that long."""
    return bisect(range(2 * order // 3), seconds, key=lambda steps: lanczos_seconds(order, steps, hardware))


def _step_seconds(order: int, block: int, hardware: Hardware) -> float:
    return sum(step_seconds(order, block, hardware))


def tail_of_values(values: Array, trace: float, rest: float = 0.0, rest_count: int = 0) -> Tail | None:
    """Return the tail of these eigenvalues, and of `rest_count` unknown, equal ones that sum to `rest`."""
    if not trace > 0:
        return None
    shares, each = np.maximum(values, 0) / trace, max(rest, 0.0) / trace / max(rest_count, 1)
    return float(shares @ shares + rest_count * each**2), float((shares * shares) @ shares + rest_count * each**3)


def tail_of_matrix(
    backend: Backend, matrix: Array, trace: float, values: Array, vectors: Array, rounding: float = 1e-12
) -> Tail | None:
    """Estimate a symmetric matrix's tail beyond its leading eigenpairs, which are right to within `rounding`."""
    if not 1e-140 < trace < 1e140:
        return None
    vectors, order = to_host(vectors), len(matrix)
    if len(vectors) == order:
        return 0.0, 0.0

    def outside(rows: Array) -> Array:
        return rows - (rows @ vectors.T) @ vectors

    def times_matrix(rows: Array) -> Array:
        return to_host(backend.to_device(rows) @ matrix) / trace

    # Hutchinson's estimate: with R for the matrix outside the vectors, E‖gR‖² = Σλ² and E[gR·R·Rgᵀ] = Σλ³.
    probes = _signs(order) if order > 1024 else _first_signs()[:, :order]
    images = outside(times_matrix(outside(probes)))
    squares, cubes = float(np.vdot(images, images)), float(np.vdot(images, times_matrix(images)))
    if not squares:
        return 0.0, 0.0
    # The sum of the squared entries gives Σλ² exactly, unless the leading eigenvalues cancel all its digits.
    whole = backend.sum_of_squares(matrix) / trace**2
    exact = whole - float(((values / trace) ** 2).sum())
    best = exact if exact > 100 * rounding * whole else squares / PROBES
    return best, best * max(cubes, 0.0) / squares


def _signs(order: int) -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], (PROBES, order))


@cache
def _first_signs() -> Array:
    """Return signs for any small order. Seeding a generator takes longer than their products do."""
    return _signs(1024)

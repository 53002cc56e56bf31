"""Randomized SVD by block Krylov iteration, one pass a step. The choice when both n and d are large.

It runs until every residual meets the tolerance: 6 to 10 passes on most data, 20 or more on a flat spectrum.
"""

from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from gpu_pca.arrays import Array
from gpu_pca.backends.base import Hardware
from gpu_pca.errors import advice
from gpu_pca.linalg.eigenpairs import tail_of_values
from gpu_pca.linalg.krylov import (
    LARGEST_HOST_BLOCK,
    MIN_BLOCKS,
    MIN_STEPS,
    Convergence,
    Krylov,
    block_size,
    expected_steps,
    krylov_bytes,
    power_start,
    rounding_level,
    step_flops,
    step_seconds,
)
from gpu_pca.linalg.orthonormal import gaussian
from gpu_pca.reductions.base import Stored
from gpu_pca.reductions.scatter import LowRankScatter
from gpu_pca.solvers.base import Attempt, Need, Remedy, Solution, Solver, check_room, padded
from gpu_pca.solvers.columns import check_count
from gpu_pca.solvers.cost import Cost, Problem, product_seconds, rate
from gpu_pca.solvers.operator import CovarianceOperator

TOLERANCE = 1e-5
FULL_TOLERANCE = 1e-12  # for `Settings.to_rounding`
USUAL_PASSES = 8
MAX_PASSES = 200
FIRST_RESIDUAL = 0.3  # what the first pass usually leaves
FIRST_COUNT = 24  # the components that are sought first, for a share of the variance
# The start is refined on one row in this many, if that sample has this many rows for each vector.
SAMPLE_EVERY, SAMPLE_ROWS = 16, 4
# Single precision cannot give residuals of 1e-5 below about this share of the largest variance.
SINGLE_RANGE = 1e-6


def cost(problem: Problem, hardware: Hardware, double: bool) -> Cost:
    n, d = problem.n, problem.d
    block = block_size(problem.k, problem.oversamples, d)
    itemsize = 8 if double else 4
    if problem.density is None:
        flops, line_bytes = 4.0 * n * d * (block + 6), float(d * problem.dtype.itemsize)
        seconds = product_seconds(problem, hardware, block, double)
        statistics = problem.statistics_seconds(hardware)
    else:
        flops, line_bytes = 4.0 * n * d * problem.density * block, 32 * d * problem.peak_density + 24 * block
        seconds, statistics = flops / rate(hardware, double) / hardware.sparse_share, 0.0
    step = step_seconds(d, block, hardware)[1] + 1e-3  # the last term is for starting a pass
    # As for variances of 1/i.
    steps = expected_steps(block / problem.k, block, problem.k, FIRST_RESIDUAL / TOLERANCE)
    return Cost(
        passes=USUAL_PASSES + 1 if problem.scale else USUAL_PASSES,
        flops=USUAL_PASSES * flops,
        seconds=steps * (seconds + step) + statistics,
        solve_seconds=steps * step,
        step_seconds=seconds + step,
        feeds=steps if problem.density is None else 1,
        dense_order=min(d, MIN_BLOCKS * block),
        sum_bytes=8 * d * (block + 4),
        task_bytes=d * (2 * itemsize * block + 8 * 16),
        held_bytes=krylov_bytes(d, block) - 3 * 8 * d * block,
        solve_bytes=krylov_bytes(d, block),
        line_bytes=line_bytes,
        work_line_bytes=d * itemsize if problem.density is None else 8,
        efficient_lines=4096 if problem.density is not None else 256 if hardware.is_gpu else 1024,
        shareable=problem.density is None and not problem.weighted,
        score_line_bytes=24 * block,
        ends_in_double=problem.density is not None,
    )


def solve(attempt: Attempt) -> Solution | Need:
    search = _Search(attempt)
    with search.iterating(search.first_count()):
        need = search.begin()
    while not need:
        with search.iterating(search.krylov.count):
            need = search.converge()
        if need or (count := search.to_seek()) <= search.krylov.count:
            break
        need = search.grow(count)
    return need or search.solution()


class _Search:
    """Krylov iteration on the covariance operator. A step returns a `Need` if a direct solver would finish sooner."""

    krylov: Krylov
    convergence: Convergence

    def __init__(self, attempt: Attempt) -> None:
        settings = attempt.settings
        self.attempt, self.settings, self.passes = attempt, settings, attempt.passes
        self.covariance = CovarianceOperator(attempt)
        self.tolerance = settings.tol or (FULL_TOLERANCE if settings.to_rounding else TOLERANCE)
        cap = settings.iterated_power
        self.max_passes = self.passes.count + (MAX_PASSES if isinstance(cap, str) or settings.to_rounding else cap)
        self.rng = np.random.default_rng(settings.random_state)

    def iterating(self, count: int) -> AbstractContextManager[None]:
        return self.passes.backend.iterating(step_flops(self.covariance.order, self._block_size(count)))

    def begin(self) -> Need | None:
        saved = self.passes.saved_state()
        self.covariance.prepare(saved)
        if saved:
            self._restart(self._random(int(saved["block"])), int(saved["count"]))
            self.krylov.restore(saved)
            self.max_passes, self.convergence.history = int(saved["max_passes"]), saved["history"].tolist()
            saved.clear()  # it holds a second copy of the basis
            return None
        count = self.first_count()
        start = self._random(self._block_size(count))
        if (known := self.attempt.start) is not None:
            known = known[known.any(axis=1)][: len(start)]
            start[: len(known)] = self.passes.backend.to_device(known / np.linalg.norm(known, axis=1)[:, None])
        # Power steps on a sample save a pass or two, and show a flat spectrum early.
        # In an update they could turn the start away from directions that only the earlier rows have.
        elif self.passes.source.estimated_rows >= SAMPLE_EVERY * SAMPLE_ROWS * len(start) and not self.attempt.earlier:
            sampled = partial(self.covariance.sampled, every=SAMPLE_EVERY)
            start, values = power_start(self.passes.backend, sampled, start, self.rng)
            if values is not None and (need := self._direct_if_slow(values, count, FIRST_RESIDUAL)):
                return need
        self._restart(start, count)
        return None

    def converge(self) -> Need | None:
        covariance = self.covariance
        while True:
            with covariance.resumable(self._stored()):
                images = covariance @ self.krylov.pending.T
            self.krylov.take(images.T)
            del images
            wanted = self._wanted()
            values, residuals = self.krylov.values[:wanted], self.krylov.residuals[:wanted]
            settled = self.convergence.settled(values, residuals, covariance.double)
            finished = self.krylov.exhausted or (settled.all() and self.krylov.may_stop)
            if self.passes.count >= self.max_passes or self._needs_more():
                return None
            if not covariance.double and self._is_beyond_single(values, residuals[~settled]):
                if not covariance.use_double("the smaller variances are beyond single precision"):
                    return None
                self._restart(self.krylov.vectors(self.krylov.block), self.krylov.count)
            elif finished and covariance.is_biased:
                covariance.double = True  # for a last step
                self._restart(self.krylov.vectors(self.krylov.block), self.krylov.count, steps=MIN_STEPS - 1)
            elif finished:
                return None
            else:
                worst = self.convergence.history[-1]
                # The first step's Ritz values may say little of the spectrum.
                if self.krylov.steps > 1 and (need := self._direct_if_slow(self.krylov.values, max(1, wanted), worst)):
                    return need
                self.krylov.advance(settled)

    def to_seek(self) -> int:
        return self.covariance.columns.to_seek(self.settings, self.krylov.values[: self.krylov.count])

    def grow(self, count: int) -> Need | None:
        """Seek more components, starting from those found."""
        block = self._block_size(count)
        seconds = self._seconds(USUAL_PASSES) * block / self.krylov.block
        if need := self.attempt.need(Remedy.DIRECT, f"about {count} components are needed", seconds):
            return need
        check_room(self.attempt, self.covariance.order, count, krylov_bytes(self.covariance.order, block))
        found = self.krylov.vectors(self.krylov.block)
        self._restart(self.passes.backend.xp.concatenate([found, self._random(block - len(found))]), count)
        return None

    def solution(self) -> Solution:
        krylov, covariance, columns = self.krylov, self.covariance, self.covariance.columns
        count = columns.count(self.settings, krylov.values[: krylov.count])
        known = min(count, columns.count_nonzero(krylov.values[: krylov.count]))
        values, residuals = krylov.values[:known], krylov.residuals[:known]
        floor = rounding_level(values.max(initial=0)) if self.settings.to_rounding else 0.0
        unmet = np.flatnonzero(residuals > np.maximum(self.tolerance * values, floor))
        converged = not len(unmet) and krylov.may_stop and not covariance.is_biased
        if not converged:
            self.attempt.warnings.append(self._warning(unmet, (residuals / values).max(initial=0)))
        components = padded(self.passes.backend, krylov.vectors(krylov.count)[: columns.rank], count)
        precision = "double" if covariance.double else "single"
        ritz = krylov.all_values()
        tail = tail_of_values(ritz[known:], columns.trace, columns.trace - ritz.sum(), max(0, columns.rank - len(ritz)))
        return Solution(
            columns, values, components, residuals / values, precision, converged, flops=covariance.flops, tail=tail
        )

    def first_count(self) -> int:
        source, wanted = self.passes.source, self.settings.n_components
        most, earlier_rows = source.n_features, self.attempt.earlier.moments.rows if self.attempt.earlier else 0
        if source.n_rows:
            most = min(most, max(source.n_rows, int(self.attempt.weight or 0)) + earlier_rows)
        return most if wanted is None else max(1, min(most, FIRST_COUNT if self.settings.share else int(wanted)))

    def _wanted(self) -> int:
        """Ritz values only grow, so once they reach a share of the variance, later ones will not be needed."""
        columns, share = self.covariance.columns, self.settings.share
        check_count(self.settings.n_components, columns.n_samples, self.covariance.order)
        count = min(self.krylov.count, columns.rank)
        return min(count, columns.count_reaching(share, self.krylov.values[:count]) or count) if share else count

    def _needs_more(self) -> bool:
        columns, share = self.covariance.columns, self.settings.share or 0.0
        return self.krylov.count < columns.rank and self.krylov.falls_short(share * columns.trace)

    def _is_beyond_single(self, values: Array, unsettled_residuals: Array) -> bool:
        krylov = self.krylov
        if (krylov.steps < 2 and not krylov.exhausted) or not len(values):
            return False
        if values[-1] < SINGLE_RANGE * values[0]:
            return krylov.may_stop or self.settings.precision == "auto"
        if not len(unsettled_residuals):
            return False
        return krylov.exhausted or self.convergence.has_stalled(values[0], unsettled_residuals)

    def _direct_if_slow(self, values: Array, count: int, residual: float) -> Need | None:
        if values[-1] <= 0:
            return None
        reduction = min(residual, FIRST_RESIDUAL) / self.tolerance
        steps = expected_steps(values[count - 1] / values[-1], len(values), count, reduction)
        return self.attempt.need(Remedy.DIRECT, "the spectrum is flat, and the iteration slow", self._seconds(steps))

    def _seconds(self, steps: float) -> float:
        slowdown = 2 if self.covariance.double and not self.attempt.double else 1
        return steps * self.attempt.step_seconds * slowdown

    def _restart(self, start: Array, count: int, steps: int = 0) -> None:
        vars(self).pop("krylov", None)  # the old basis is freed before the new one is made
        backend, cost = self.passes.backend, self.attempt.cost
        is_lean = (
            not backend.hardware.is_gpu and len(start) > LARGEST_HOST_BLOCK and 4 * cost.solve_seconds > cost.seconds
        )
        self.krylov = Krylov(backend, start, count, self.attempt.solve_bytes, self.rng, is_lean)
        self.krylov.steps, self.convergence = steps, Convergence(self.tolerance)

    def _block_size(self, count: int) -> int:
        return block_size(count, self.settings.n_oversamples, self.covariance.order)

    def _random(self, rows: int) -> Array:
        return gaussian(self.passes.backend.xp, self.rng, rows, self.covariance.order)

    def _stored(self) -> Stored:
        krylov, history = self.krylov, np.array(self.convergence.history, float)
        sizes = {"block": krylov.block, "count": krylov.count, "max_passes": self.max_passes}
        return {**krylov.state(), **sizes, "history": history}

    def _warning(self, unmet: Array, worst: float) -> str:
        if self.passes.count >= self.max_passes:
            remedy = advice("Raise {iterated_power} or {n_oversamples}, or choose a direct solver.")
        else:
            remedy = advice(
                'Rounding stopped the iteration: use {precision="double"}, a larger {tol}, or {svd_solver="full"}.'
            )
        which = f"Variances from {unmet[0] + 1} on" if len(unmet) else "The variances"
        return (
            f"{which} have not converged after {self.passes.count} passes (worst residual {worst:.1e}, "
            f"tolerance {self.tolerance:g}). " + remedy
        )


SOLVER = Solver("randomized", cost, solve, iterative=True, continues=(LowRankScatter,))

"""Column means and spreads, and the shifts that keep products accurate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType, is_on_gpu, module_of, subtract_row, to_host
from gpu_pca.backends.base import Backend, exact_in
from gpu_pca.backends.formulas import LEAST_SQUARES, about_mean, short_shift
from gpu_pca.errors import NonFiniteError
from gpu_pca.io.source import Batch
from gpu_pca.pickling import StablePickle
from gpu_pca.reductions.base import Reduction, Statistics, Stored


@dataclass(frozen=True, eq=False)
class Moments(Statistics, StablePickle):
    """The mean is `origin + offset`: in two terms, so that a large mean costs differences no digits.

    `origin` is one of the rows, so a constant column has an offset and squares of exactly zero.
    """

    rows: int
    weight: float
    origin: Array
    offset: Array
    squares: Array  # the sum of squared deviations from the mean

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def varies(self) -> Array:
        return (self.squares > 0) | (self.offset != 0)

    def on_host(self) -> "Moments":
        """Fetch the three vectors from a GPU with one wait."""
        if not is_on_gpu(self.origin):
            return self
        vectors = to_host(module_of(self.origin).stack([self.origin, self.offset, self.squares]))
        return Moments(self.rows, self.weight, *vectors)

    def merge(self, later: "Moments") -> "Moments":
        return self.merge_with_gap(later)[0]

    def merge_with_gap(self, later: "Moments") -> tuple["Moments", Array]:
        """Chan's update. The gap is the row g for which scatter = scatter₁ + scatter₂ + gᵀg."""
        weight = self.weight + later.weight
        step = (later.origin - self.origin) + (later.offset - self.offset)
        gap = step * math.sqrt(self.weight * later.weight / weight)
        offset = self.offset + step * (later.weight / weight)
        squares = self.squares + later.squares + gap * gap
        return Moments(self.rows + later.rows, weight, self.origin, offset, squares), gap

    def shift(self, stored: DType, working: DType) -> tuple[Array, Array]:
        """A shift near the mean, and the excess: the row e for which scatter = (X − shift)ᵀ(X − shift) − eᵀe."""
        return short_shift(self.origin, self.offset, self.squares, self.weight, exact_in(stored, working))

    def stored(self) -> Stored:
        counts = {"rows": self.rows, "weight": self.weight}
        return {**counts, "origin": self.origin, "offset": self.offset, "squares": self.squares}

    @classmethod
    def from_stored(cls, stored: Stored) -> "Moments":
        return cls(int(stored["rows"]), float(stored["weight"]), stored["origin"], stored["offset"], stored["squares"])


def measure(backend: Backend, batch: Batch) -> Moments:
    rows, weights = batch.values.shape[0], batch.weights if batch.host_weights is None else batch.host_weights
    # About the heaviest row: a light outlier as origin would cancel the digits of the rest.
    weight, origin_row = (float(rows), 0) if weights is None else (float(weights.sum()), int(weights.argmax()))
    origin, sums, squares = backend.column_sums(batch.values, batch.weights, origin_row)
    backend.check_finite(squares)
    return Moments(rows, weight, origin, *about_mean(sums, squares, weight))


class CentredCopy(NamedTuple):
    """A few dense rows on the host, less their mean `origin + offset`, in float64."""

    rows: Array
    origin: Array
    offset: Array

    @classmethod
    def of(cls, values: Array) -> "CentredCopy":
        rows = values.astype(DOUBLE)
        subtract_row(rows, origin := rows[0].copy())
        subtract_row(rows, offset := np.full(len(rows), 1 / len(rows)) @ rows)
        return cls(rows, origin, offset)

    def moments(self, squares: Array) -> Moments:
        """Return the moments, given the sums of the columns' squares."""
        if not math.isfinite(squares.sum()):
            raise NonFiniteError
        squares = np.maximum(squares, LEAST_SQUARES * (self.offset != 0))
        return Moments(len(self.rows), float(len(self.rows)), self.origin, self.offset, squares)


class BlockCentring:
    """Shifts each block by its own mean, and collects the rows that move the products to the overall mean.

    `correct(rows, negate)` is called to add or subtract rowsᵀ·rows.
    """

    def __init__(self, backend: Backend, dtype: DType, correct: Callable[[Array, bool], None]) -> None:
        self.backend, self.dtype, self.correct = backend, dtype, correct
        self.moments: Moments | None = None
        self._excesses: list[Array] = []
        self._gaps: list[Array] = []

    def shift_for(self, batch: Batch) -> Array:
        return self.take(measure(self.backend, batch), batch.values.dtype)[0]

    def take(self, own: Moments, stored: DType) -> tuple[Array, Array]:
        """Count a block by its moments. Returns its shift and its excess, as `Moments.shift` does."""
        shift, excess = own.shift(stored, self.dtype)
        self._excesses.append(excess)
        if self.moments is None:
            self.moments = own
        else:
            self.moments, gap = self.moments.merge_with_gap(own)
            self._gaps.append(gap)
        # Each correction rewrites the whole sum, so they are applied many at a time.
        if len(self._excesses) >= min(32, self.backend.allowance.work_bytes // (16 * excess.nbytes)):
            self.flush()
        return shift, excess

    def flush(self) -> None:
        for rows, negate in ((self._excesses, True), (self._gaps, False)):
            if rows:
                self.correct(self.backend.xp.stack(rows), negate)
                rows.clear()


@dataclass(frozen=True)
class MomentsPass(Reduction[Moments]):
    title = "means and spreads"
    statistics = Moments
    stored_name = "moments"

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Moments]:
        each = (measure(backend, batch) for batch in batches)
        if (first := next(each, None)) is not None:
            yield reduce(Moments.merge, each, first)

"""Missing values: the pass that finds them, and the filling of each batch on its way into another pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, is_sparse, module_of, spans
from gpu_pca.backends.base import Backend, exact_in
from gpu_pca.io.source import Batch
from gpu_pca.linalg.imputing import bit_mask, blend, gap_coefficients
from gpu_pca.reductions.base import Pass, Reduction, Statistics, Stored, Summed, Total
from gpu_pca.sizes import MIB

# Only a solver that reads by columns needs to know which rows are dropped, and it could not take this many rows.
LISTED_ROWS = 1 << 20
# Rows are solved for an eighth of a block at a time, or this many bytes of float64 if that is more.
TILE_BYTES = 2 * MIB
# A row with this many values for each component is well conditioned, and single precision will do for it.
AMPLE_VALUES = 8
SINGLE_TOLERANCE, SINGLE_STEPS = 2e-5, 12
DOUBLE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class GapStatistics(Statistics):
    """The fields' names are those of a checkpoint."""

    rows: int
    dropped_rows: int
    dropped_at: Array  # their numbers, among the first LISTED_ROWS rows
    kept_weight: float
    # For each column: its gaps in all the rows, and the weight and the mean of its values.
    gaps: Array
    weights: Array
    means: Array

    def merge(self, later: "GapStatistics") -> "GapStatistics":
        xp, weights, at = module_of(self.means), self.weights + later.weights, later.dropped_at + self.rows
        return GapStatistics(
            self.rows + later.rows,
            self.dropped_rows + later.dropped_rows,
            xp.concatenate([self.dropped_at, at[at < LISTED_ROWS]]),
            self.kept_weight + later.kept_weight,
            self.gaps + later.gaps,
            weights,
            self.means + (later.means - self.means) * (later.weights / xp.where(weights > 0, weights, 1)),
        )

    def stored(self) -> Stored:
        return dict(vars(self))

    @classmethod
    def from_stored(cls, stored: Stored) -> "GapStatistics":
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class GapsPass(Reduction[GapStatistics]):
    """A row is dropped if it has more than `most_gaps` gaps."""

    title = "missing values"
    statistics = GapStatistics
    stored_name = "gaps"
    takes_gaps = True

    most_gaps: int

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[GapStatistics]:
        each = (self._measure(backend, batch) for batch in batches)
        if (first := next(each, None)) is not None:
            yield reduce(GapStatistics.merge, each, first)

    def _measure(self, backend: Backend, batch: Batch) -> GapStatistics:
        """Each gap stands in as another value of its column, so that a constant column's mean is exact."""
        xp, rows, weights = backend.xp, batch.values.shape[0], batch.weights
        stand_in = _sparse_stand_ins if is_sparse(batch.values) else _dense_stand_ins
        values, stand_ins, in_rows, gaps, gap_weights = stand_in(batch.values, weights)
        origin, sums, _ = backend.column_sums(values, weights, 0)
        backend.check_finite(sums)
        dropped = xp.flatnonzero(in_rows > self.most_gaps)
        weight = float(rows if weights is None else weights.sum())
        kept_weight = weight - float(len(dropped) if weights is None else weights[dropped].sum())
        seen = xp.where(gaps < rows, weight - gap_weights, 0.0)
        offsets = (sums - gap_weights * (stand_ins - origin)) / xp.where(seen > 0, seen, 1)
        return GapStatistics(rows, len(dropped), dropped, kept_weight, gaps, seen, (origin + offsets) * (seen > 0))


def _dense_stand_ins(values: Array, weights: Array | None) -> tuple[Array, Array, Array, Array, Array]:
    """The values with stand-ins; those; the gaps in each row and in each column; and the latter's weight."""
    xp = module_of(values)
    gaps = xp.isnan(values)
    in_rows, in_columns = (gaps.view("u1").sum(axis=axis, dtype="i4").astype("i8") for axis in (1, 0))
    stand_ins = values[gaps.argmin(axis=0), xp.arange(values.shape[1])]
    stand_ins[in_columns == len(values)] = 0
    filled = blend(bit_mask(gaps, values.dtype), stand_ins, values, xp.empty(values.shape, values.dtype))
    gap_weights = in_columns if weights is None else weights @ gaps.astype(DOUBLE)
    return filled, stand_ins.astype(DOUBLE), in_rows, in_columns, gap_weights


def _sparse_stand_ins(values: Array, weights: Array | None) -> tuple[Array, Array, Array, Array, Array]:
    xp, (length, width), (at, rows, columns) = module_of(values), values.shape, stored_gaps(values)
    filled, stand_ins = values.copy(), xp.zeros(width, values.dtype)
    is_value = ~xp.isnan(values.data)
    stand_ins[values.indices[is_value]] = values.data[is_value]
    filled.data[at] = stand_ins[columns]
    in_columns = counts(columns, width)
    gap_weights = in_columns if weights is None else counts(columns, width, weights[rows])
    return filled, stand_ins.astype(DOUBLE), counts(rows, length), in_columns, gap_weights


def stored_gaps(values: Array) -> tuple[Array, Array, Array]:
    """Find each NaN of a CSR block: its place among the stored values, its row and its column. Zeros are values."""
    xp = module_of(values)
    at = xp.flatnonzero(xp.isnan(values.data))
    return at, xp.searchsorted(values.indptr, at.astype(values.indptr.dtype), side="right") - 1, values.indices[at]


def counts(numbers: Array, length: int, weights: Array | None = None) -> Array:
    """Count each index. CuPy's `bincount` refuses an empty array, and takes gigabytes for a million bins."""
    xp = module_of(numbers)
    totals = xp.zeros(length)
    xp.add.at(totals, numbers, 1.0 if weights is None else weights)
    return totals.astype("i8") if weights is None else totals


class Filled(NamedTuple):
    values: Array
    gaps: Array  # how many each row had, in the columns that are used
    dropped: Array  # the rows that are to have no part in a fit, and no scores


@dataclass(frozen=True, eq=False)
class Filling:
    """A gap takes its column's mean, plus scale · u · basis if there is a basis. `gap_coefficients` defines u."""

    means: Array
    most_gaps: int  # a row with more is dropped
    unused: Array | None = None  # true for the dropped columns, whose values all give way to their mean of 0
    basis: Array | None = None
    scale: Array | None = None
    dtype: DType = DOUBLE  # of the products, for the rows that allow it
    tolerance: float = SINGLE_TOLERANCE  # of a row's residual, in single precision

    def apply(self, backend: Backend, values: Array) -> Filled:
        if is_sparse(values):
            filled, gaps = self._sparse(backend, values)
        else:
            filled, gaps, _ = self.dense(backend, values)
        return Filled(filled, gaps, gaps > self.most_gaps)

    def dense(self, backend: Backend, values: Array) -> tuple[Array, Array, Array]:
        """The filled rows, their numbers of gaps, and their coefficients."""
        xp, (length, width) = backend.xp, values.shape
        filled, in_rows = xp.empty(values.shape, exact_in(values.dtype, SINGLE)), xp.empty(length, "i4")
        coefficients = xp.zeros((length, 0 if self.basis is None else len(self.basis)))
        means, n_unused = self.means.astype(filled.dtype), 0 if self.unused is None else int(self.unused.sum())
        for rows in spans(length, max(TILE_BYTES // (8 * width), length // 8)):
            tile = values[rows].astype(filled.dtype, order="C", copy=False)
            gaps = xp.isnan(tile)
            if self.unused is not None:
                gaps |= self.unused
            in_rows[rows] = gaps.view("u1").sum(axis=1, dtype="i4")
            mask = bit_mask(gaps, filled.dtype)
            fills = means
            if coefficients.size and (in_rows[rows] > n_unused).any():
                coefficients[rows] = found = self._coefficients(backend, tile, gaps, mask, in_rows[rows])
                fills = self._predicted(backend, found, slice(None), filled.dtype)
            blend(mask, fills, tile, filled[rows])
        return filled, in_rows - n_unused, coefficients

    def with_unused(self, filled: Array, given: Array) -> Array:
        """The dropped columns as they were given, gaps and all."""
        return filled if self.unused is None else module_of(filled).where(self.unused, given, filled)

    def panel(self, backend: Backend, values: Array, columns: slice, coefficients: Array | None) -> Array:
        """Every row of some columns. With a basis, it takes the rows' coefficients from an earlier pass."""
        xp, dtype = backend.xp, exact_in(values.dtype, SINGLE)
        values, filled = backend.dense(values).astype(dtype, copy=False), xp.empty(values.shape, dtype)
        gaps = xp.isnan(values)
        if self.unused is not None:
            gaps |= self.unused[columns]
        filled[:] = (
            self.means[columns] if self.basis is None else self._predicted(backend, coefficients, columns, dtype)
        )
        return blend(bit_mask(gaps, dtype), filled, values, filled)

    def _sparse(self, backend: Backend, values: Array) -> tuple[Array, Array]:
        xp, (length, width) = backend.xp, values.shape
        filled = values.astype(exact_in(values.dtype, SINGLE)).copy()
        if self.unused is not None:
            filled.data[self.unused[filled.indices]] = 0
        at, rows, columns = stored_gaps(filled)
        if self.basis is None:
            filled.data[at] = self.means[columns]
        else:
            gappy = xp.unique(rows)
            for part in spans(len(gappy), TILE_BYTES // (8 * width)):
                chosen = gappy[part]
                own = (rows >= chosen[0]) & (rows <= chosen[-1])
                tile = self.dense(backend, backend.dense(values[chosen]))[0]
                filled.data[at[own]] = tile[xp.searchsorted(chosen, rows[own]), columns[own]]
        return filled, counts(rows, length)

    def _coefficients(self, backend: Backend, tile: Array, gaps: Array, mask: Array, in_rows: Array) -> Array:
        assert self.basis is not None
        xp, k = backend.xp, len(self.basis)

        def solve(rows: Any, dtype: DType, tolerance: float, steps: int) -> tuple[Array, Array]:
            assert self.basis is not None
            deviations = tile[rows] - self.means.astype(dtype)
            if self.scale is not None:
                deviations /= self.scale.astype(dtype)
            bits = mask[rows] if dtype == tile.dtype else bit_mask(gaps[rows], dtype)
            seen = deviations.view(bits.dtype)
            seen &= ~bits
            basis = self.basis.astype(dtype, copy=False)
            return gap_coefficients(deviations, bits, basis, backend.matmul, tolerance, steps)

        most_steps, is_ample = 20 + 10 * k, tile.shape[1] - in_rows >= AMPLE_VALUES * k
        if self.dtype != SINGLE or tile.dtype != SINGLE or not is_ample.any():
            return solve(slice(None), DOUBLE, DOUBLE_TOLERANCE, most_steps)[0]
        found, converged = solve(slice(None), SINGLE, self.tolerance, SINGLE_STEPS)
        if len(again := xp.flatnonzero(~(converged & is_ample))):
            found[again] = solve(again, DOUBLE, DOUBLE_TOLERANCE, most_steps)[0]
        return found

    def _predicted(self, backend: Backend, coefficients: Array, columns: slice, dtype: DType) -> Array:
        assert self.basis is not None
        predicted = backend.matmul(coefficients, self.basis[:, columns].astype(coefficients.dtype, copy=False))
        if self.scale is not None:
            predicted *= self.scale[columns].astype(predicted.dtype)
        predicted += self.means[columns].astype(predicted.dtype)
        return predicted.astype(dtype, copy=False)


@dataclass(frozen=True)
class CoefficientsPass(Pass[Array]):
    """What a pass by columns cannot find for itself."""

    title = "missing values"
    yields_per_batch = takes_gaps = True

    filling: Filling

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Array]:
        return (self.filling.dense(backend, backend.dense(batch.values))[2] for batch in batches)


@dataclass(frozen=True)
class RegressionPass(Reduction[Total]):
    """The sums that regress each column on the rows' leading scores, where its gaps follow the regression.

    With a for a row's m regressors and e for its residual, row j of the total holds Σ a·eⱼ, and then the lower triangle
    of Σ aᵀa over the gaps of column j. One more row holds that triangle over all the rows.
    """

    title = "testing the filling"
    statistics = Total
    takes_gaps = True

    filling: Filling
    shrinkage: Array  # of each row of the filling's basis
    units: Array  # what turns the leading coefficients into scores of unit variance
    centred: bool  # the first regressor is 1

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Total]:
        xp, width, count = backend.xp, len(self.filling.means), self.centred + len(self.units)
        left, right = map(xp.asarray, np.tril_indices(count))
        total = xp.zeros((width + 1, count + len(left)))
        for batch in batches:
            for rows in spans(batch.values.shape[0], TILE_BYTES // (8 * max(width, len(left)))):
                values = backend.dense(batch.values, rows)
                _, in_rows, coefficients = self.filling.dense(backend, values)
                weights = (in_rows <= self.filling.most_gaps) * (1.0 if batch.weights is None else batch.weights[rows])
                regressors = xp.ones((len(values), count))
                regressors[:, int(self.centred) :] = coefficients[:, : len(self.units)] * self.units
                weighted, gaps = regressors * weights[:, None], xp.isnan(values)
                pairs = weighted[:, left] * regressors[:, right]
                total[:width, :count] += self._residuals(values, gaps, coefficients).T @ weighted
                total[:width, count:] += gaps.astype(DOUBLE).T @ pairs
                total[width, count:] += pairs.sum(axis=0)
        yield Total(total)

    def _residuals(self, values: Array, gaps: Array, coefficients: Array) -> Array:
        """Return the filled rows less their reconstruction. The regression would magnify any rounding of a fill."""
        filling, deviations = self.filling, values - self.filling.means
        if filling.scale is not None:
            deviations /= filling.scale
        residuals = coefficients @ filling.basis
        blend(bit_mask(gaps, DOUBLE), residuals, deviations, residuals)
        residuals -= (coefficients / self.shrinkage) @ filling.basis
        return residuals if filling.unused is None else residuals * ~filling.unused


@dataclass(frozen=True)
class FilledPass(Reduction[Summed]):
    """Another reduction, of the rows as they are once filled, and without those that are dropped."""

    takes_gaps = True

    work: Reduction[Summed]
    filling: Filling
    # For a pass by columns: the numbers of the dropped rows, and the coefficients of all.
    dropped_at: Array | None = None
    coefficients: Array | None = None

    def __post_init__(self) -> None:
        like = ("title", "by_columns", "yields_per_batch", "min_segment", "statistics", "stored_name")
        vars(self).update({name: getattr(self.work, name) for name in (*like, "merges_across_cards")})

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Summed]:
        filled = self._panels(backend, batches, start) if self.by_columns else self._blocks(backend, batches)
        return self.work.fold(backend, filled, start)

    def combine(self, backend: Backend, total: Summed | None, part: Summed) -> Summed:
        return self.work.combine(backend, total, part)

    def _blocks(self, backend: Backend, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            values, _, dropped = self.filling.apply(backend, batch.values)
            if not dropped.all():
                yield _without(backend, replace(batch, values=values), dropped)

    def _panels(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Batch]:
        for batch in batches:
            length, width = batch.values.shape
            values = self.filling.panel(backend, batch.values, slice(start, start + width), self.coefficients)
            dropped = backend.xp.zeros(length, bool)
            dropped[self.dropped_at] = True
            yield _without(backend, replace(batch, values=values), dropped)
            start += width


def _without(backend: Backend, batch: Batch, dropped: Array) -> Batch:
    if not dropped.any():
        return batch
    kept = backend.xp.flatnonzero(~dropped)
    return Batch(batch.values[kept], weights=None if batch.weights is None else batch.weights[kept])

"""What `partial_fit` keeps between batches, and how that becomes a model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, to_host
from gpu_pca.core.earlier import (
    carried_rank,
    check_treatment,
    common_dtype,
    low_rank_behind,
    outline_of,
    with_bound_stated,
)
from gpu_pca.core.fit import Fit, open_fit
from gpu_pca.core.fit_report import FitReport
from gpu_pca.core.model import Model
from gpu_pca.core.options import AtMost, Options
from gpu_pca.core.summed import Summed, here
from gpu_pca.core.summing import SumsTooLargeError, checked_finite, scatter_of
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import checked_weights
from gpu_pca.pickling import StablePickle
from gpu_pca.reductions.base import dense
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import MIB
from gpu_pca.solvers.columns import check_count

# Short batches wait until they make a block, since each update rewrites the whole d×d matrix.
WAITING_ROWS = 1024
WAITING_BYTES = 8 * MIB
# Values and weights below this cannot overflow a sum later, when their batch could no longer be refused.
_SAFE_SIZE = 1e80
_REMEDY = (
    "Without that matrix, partial_fit can carry a whole number of components (n_components, and no keep_sums), within "
    "a stated bound. Or give fit all the data at once, as files or a Dask array, which it streams. Or raise the limit."
)


@dataclass(frozen=True, eq=False)
class RunningSums(StablePickle):
    """Immutable, so a batch that fails changes nothing."""

    outline: Model  # has no components: it says how batches are read, and holds their notes
    total: ScatterStatistics | None = None
    waiting: tuple[tuple[Array, Array], ...] = ()  # rows and their weights, which are not yet in `total`
    waiting_rows: int = 0
    rows: int = 0
    weight: float = 0.0
    # (center, scale), where the sums were rebuilt from a model and serve no other setting.
    treatment: tuple[bool, bool] | None = None

    @property
    def n_samples(self) -> int:
        return max(self.rows, int(self.weight))

    def added(self, source: Source, sample_weight: Any, options: Options, progress: Progress) -> "RunningSums":
        if self.treatment:
            check_treatment(self.treatment, options)
        if _adds_nothing(source, sample_weight, options):
            return self
        if short := self._short(source, sample_weight):
            rows, weights = short
            sums = replace(self, waiting=(*self.waiting, short), waiting_rows=self.waiting_rows + len(rows))
            sums = sums._counting(source, len(rows), float(weights.sum()), {})
            return sums if sums.waiting_rows < sums._most_waiting else sums._flushed(options)
        part, skipped = self._sum(source, sample_weight, options, progress)
        sums = replace(self, total=self._total_with(part))
        return sums._counting(source, part.moments.rows, part.moments.weight, skipped)

    def flushed_total(self, options: Options) -> ScatterStatistics | None:
        return self._flushed(options).total

    def solve(self, options: Options, progress: Progress) -> Model:
        return _summed(self.outline).solve(self.flushed_total(options), None, options, progress)

    @property
    def _most_waiting(self) -> int:
        return min(WAITING_ROWS, WAITING_BYTES // (8 * self.outline.n_features))

    def _short(self, source: Source, sample_weight: Any) -> tuple[Array, Array] | None:
        """A copy of the rows and their weights, if they can wait. A pass finds and names any bad value."""
        n = source.n_rows
        if self.total is None or n is None or n > self._most_waiting // 2:
            return None
        weights = checked_weights(1.0 if sample_weight is None else sample_weight, n)
        blocks = [dense(to_host(block.read().values)) for block in source.blocks(n)]
        kept = weights > 0
        # 8-bit rows stay so, for their sums to be exact.
        rows = np.concatenate(blocks, dtype=source.dtype if source.dtype.itemsize == 1 else DOUBLE)[kept]
        return (rows, weights[kept]) if float(np.abs(rows).max()) < _SAFE_SIZE > weights.max() else None

    def _flushed(self, options: Options) -> "RunningSums":
        if not self.waiting:
            return self
        rows, weights = (np.concatenate(arrays) for arrays in zip(*self.waiting, strict=True))
        source = ArraySource(rows)
        part, _ = self._sum(source, None if (weights == 1).all() else weights, here(options, source), Progress())
        return replace(self, total=self._total_with(part), waiting=(), waiting_rows=0)

    def _sum(
        self, source: Source, sample_weight: Any, options: Options, progress: Progress
    ) -> tuple[ScatterStatistics, dict[str, str]]:
        return scatter_of(source, options, progress, sample_weight, _REMEDY, _held_bytes(source.n_features))

    def _total_with(self, part: ScatterStatistics) -> ScatterStatistics:
        if self.total is None:
            return part
        # A merge overwrites the earlier matrix, which has to stay as it is.
        if self.total.whole and part.whole:
            return part.merge(self.total)
        # Their sum is the same if they swap.
        earlier, later = replace(self.total, matrix=part.matrix), replace(part, matrix=self.total.matrix)
        with np.errstate(over="ignore", invalid="ignore"):
            return checked_finite(earlier.merge(later))

    def _counting(self, source: Source, rows: int, weight: float, skipped: dict[str, str]) -> "RunningSums":
        outline, report = self.outline, self.outline.report
        if source.dtype.name != outline.stored_dtype:
            outline = replace(outline, stored_dtype=common_dtype(source.dtype, np.dtype(outline.stored_dtype)).name)
        if skipped or source.schema.notes:
            notes = list(dict.fromkeys([*report.notes, *source.schema.notes]))
            outline = replace(outline, report=replace(report, notes=notes, skipped={**report.skipped, **skipped}))
        return replace(self, outline=outline, rows=self.rows + rows, weight=self.weight + weight)


@dataclass(frozen=True, eq=False)
class RunningComponents(StablePickle):
    """In place of sums: a model with more components than are asked for, so that later batches lose less."""

    outline: Model
    carried: Model | None = None
    result: Model | None = None  # `carried`, cut to what the last call asked for

    @property
    def n_samples(self) -> int:
        return self.carried.n_samples if self.carried else 0

    def added(self, source: Source, sample_weight: Any, options: Options, progress: Progress) -> "RunningComponents":
        before, count = self.carried, options.n_components
        check_treatment(before.treatment if before else (options.center, options.scale), options)
        if _adds_nothing(source, sample_weight, options):
            return self
        if self.result and not isinstance(count, int) and (count is not None or self.result.discarded):
            count = self.result.n_components  # what a share of the variance takes can no longer be known
        carry = None if count is None else AtMost(carried_rank(int(count)))
        settings = replace(options, n_components=carry, svd_solver="auto", checkpoint=None)
        with open_fit(source, settings, progress) as job:
            carried = replace(Fit(job, sample_weight, update=before).run(), sums=None)
        result = carried if count is None else carried.truncated(min(int(count), carried.n_components))
        result = with_bound_stated(replace(result, parameters=options.settings()))
        return RunningComponents(carried.truncated(0), carried, result)

    def solve(self, options: Options, progress: Progress) -> Model:
        assert self.result is not None
        return self.result


Batches: TypeAlias = RunningSums | RunningComponents


def no_batches(source: Source, options: Options) -> Batches:
    """Sums, unless they cannot fit. That is found out before the first batch, and not after the last."""
    d = source.n_features
    outline = Model(
        components=np.empty((0, d)),
        variances=np.empty(0),
        total_variance=0.0,
        mean=np.zeros(d),
        scale=None,
        n_samples=0,
        divisor=0.0,
        whiten=False,
        sample_shape=source.sample_shape,
        feature_names=source.schema.feature_names,
        feature_axes=source.schema.feature_axes,
        is_image=source.schema.is_image,
        stored_dtype=source.dtype.name,
        read_options=source.schema.options,
        parameters={},
        report=FitReport("", "", 0, np.empty(0), True),
    )
    try:
        _summed(outline).check_room(options)
    except SumsTooLargeError:
        if options.keep_sums or not isinstance(options.n_components, int):
            raise
        return RunningComponents(outline)
    return RunningSums(outline)


def batches_behind(model: Model, options: Options) -> Batches:
    """Sums, if the model has them or still determines them."""
    outline, (center, scale) = outline_of(model), model.treatment
    if total := model.sums:
        return RunningSums(outline, total, rows=total.moments.rows, weight=total.moments.weight)
    if model.holds_all_variance and (center or not scale):
        with suppress(SumsTooLargeError):
            _summed(outline).check_room(options)
            rows = low_rank_behind(model)
            total = checked_finite(ScatterStatistics(rows.moments, rows.factor.T @ rows.factor))
            return RunningSums(
                outline, total, rows=model.n_samples, weight=rows.moments.weight, treatment=(center, scale)
            )
    return RunningComponents(outline, model, model)


def _adds_nothing(source: Source, sample_weight: Any, options: Options) -> bool:
    check_count(options.n_components, None, source.n_features)
    if source.n_rows == 0:
        raise InputError(f"{source.name} has 0 sample(s), and a minimum of 1 is required.")
    return _all_zero(sample_weight, source.n_rows)


def _all_zero(sample_weight: Any, n_rows: int | None) -> bool:
    """One batch among others may weigh nothing."""
    if sample_weight is None:
        return False
    try:
        weights = np.asarray(to_host(sample_weight), DOUBLE)
    except (TypeError, ValueError):
        return False  # `checked_weights` says what is wrong
    return not weights.any() and weights.shape in ((), (weights.size if n_rows is None else n_rows,))


def _held_bytes(n_features: int) -> int:
    return 8 * n_features**2 + 3 * min(WAITING_BYTES, 8 * n_features * WAITING_ROWS)


def _summed(outline: Model) -> Summed:
    reason = "partial_fit sums the covariance matrix"
    return Summed(outline, "the batches of partial_fit", reason, _REMEDY, _held_bytes(outline.n_features), passes=1)

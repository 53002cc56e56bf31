"""How `partial_fit` adds a batch to an accumulator: to its sums if they fit in memory, and else to its components."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, to_host
from gpu_pca.core.accumulator import Accumulator, Purpose, carried_rank, here, with_bound_stated
from gpu_pca.core.finalize import described
from gpu_pca.core.fit import Fit
from gpu_pca.core.model import FitReport, Model
from gpu_pca.core.options import AtMost, Options
from gpu_pca.core.summing import SumsTooLargeError, checked_finite, scatter_of
from gpu_pca.errors import InputError, advice
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.io.marks import refuse_held
from gpu_pca.io.source import Source
from gpu_pca.io.transforms import checked_weights
from gpu_pca.reductions.base import dense
from gpu_pca.reductions.scatter import ScatterStatistics
from gpu_pca.runtime.progress import Progress
from gpu_pca.sizes import MIB
from gpu_pca.solvers.base import MAX_KEPT_ORDER
from gpu_pca.solvers.columns import check_count

# Short batches wait until they make a block, since each update rewrites the whole d×d matrix.
WAITING_ROWS = 1024
WAITING_BYTES = 8 * MIB
# Values and weights below this cannot overflow a sum later, when their batch could no longer be refused.
_SAFE_SIZE = 1e80
_REMEDY = advice(
    "Without that matrix, partial_fit can carry a whole number of components ({n_components}, and no {keep_sums}), "
    "within a stated bound. Or give fit all the data at once, as files or a Dask array, which it streams. Or raise "
    "the limit."
)


def no_batches(source: Source) -> Accumulator:
    """Begin with no rows, of the kind that a source has."""
    return Accumulator(replace(_outline(source, {}), input_marks=()))


def batches_behind(model: Model, options: Options) -> Accumulator:
    """Begin with a model's rows: as sums, if the model has them or still determines them."""
    total, (center, scale) = Accumulator.of(model), model.treatment
    if (rows := total.low_rank) and model.holds_all_variance and (center or not scale):
        with suppress(SumsTooLargeError):
            total.check_room(options, _purpose(total))
            sums = checked_finite(ScatterStatistics(rows.moments, rows.factor.T @ rows.factor))
            return replace(total, sums=sums, low_rank=None, result=None)
    return total


def takes_sums(total: Accumulator, options: Options) -> bool:
    """Tell whether batches are summed. A matrix that cannot fit is found before the first batch, not after the last."""
    if total.statistics or total.waiting:
        return total.low_rank is None
    try:
        total.check_room(options, _purpose(total))
    except SumsTooLargeError:
        if options.keep_sums or not isinstance(options.n_components, int):
            raise
        return False
    return True


def add_batch(total: Accumulator, source: Source, weights: Any, options: Options, progress: Progress) -> Accumulator:
    is_summed = takes_sums(total, options)
    total.check_settings(options)
    check_count(options.n_components, None, source.n_features)
    if source.n_rows == 0:
        raise InputError(f"{source.name} has 0 sample(s), and a minimum of 1 is required.")
    if _all_zero(weights, source.n_rows):
        return total
    if not is_summed:
        return _add_to_components(total, source, weights, options, progress)
    refuse_held(source, total.outline.input_marks)
    skipped: dict[str, str] = {}
    if short := _short(total, source, weights):
        total = replace(
            total,
            waiting=(*total.waiting, short),
            waiting_rows=total.waiting_rows + len(short[0]),
            waiting_weight=total.waiting_weight + float(short[1].sum()),
        )
        total = total if total.waiting_rows < _most_waiting(total) else flushed(total, options)
    else:
        total = total if total.sums else flushed(total, options)
        sums, skipped = scatter_of(source, options, progress, weights, _REMEDY, _purpose(total).held_bytes)
        total = total.with_sums(sums)
    is_news = skipped or source.schema.notes or source.access.files or source.dtype.name != total.outline.stored_dtype
    return total.with_outline(_outline(source, skipped)) if is_news else total


def flushed(total: Accumulator, options: Options) -> Accumulator:
    """Add the batches that are waiting to the sums."""
    if not total.waiting:
        return total
    rows, weights = _waiting_rows(total)
    source = ArraySource(rows)
    sums, _ = scatter_of(source, here(options, source), Progress(), weights, _REMEDY, _purpose(total).held_bytes)
    return replace(total.with_sums(sums), waiting=(), waiting_rows=0, waiting_weight=0.0)


def solve_batches(total: Accumulator, options: Options, progress: Progress) -> Model:
    if total.result:
        return total.result
    if total.sums or options.keep_sums:
        return flushed(total, options).solve(options, _purpose(total), progress)
    return _fit_waiting(total, options, progress)


def _fit_waiting(total: Accumulator, options: Options, progress: Progress) -> Model:
    """Fit rows that are all still waiting, by their Gram matrix, since there are far fewer of them than features."""
    outline, (rows, weights) = total.outline, _waiting_rows(total)
    if np.dtype(outline.stored_dtype).itemsize < 8:  # wider integers were rounded, perhaps out of their range
        rows = rows.astype(outline.stored_dtype, copy=False)
    source = ArraySource(rows.reshape(-1, *outline.sample_shape))
    settings = replace(here(options, source), svd_solver="gram_eigh", precision="double")
    with Fit(source, settings, progress, weights, earlier=Accumulator(outline)) as fit:
        model = fit.run()
    report = replace(model.report, input=f"{_purpose(total).name}: {len(rows):,} rows")
    return replace(model, parameters=options.settings(), report=report, stored_dtype=outline.stored_dtype)


def _waiting_rows(total: Accumulator) -> tuple[Array, Array | None]:
    """Return the rows that are waiting, and their weights unless all are 1."""
    rows, weights = (np.concatenate(arrays) for arrays in zip(*total.waiting, strict=True))
    return rows, None if (weights == 1).all() else weights


def _add_to_components(
    total: Accumulator, source: Source, weights: Any, options: Options, progress: Progress
) -> Accumulator:
    """Fit more components than are asked for, so that later batches lose less."""
    count = options.n_components
    if total.result and not isinstance(count, int) and (count is not None or total.result.discarded):
        count = total.result.n_components  # what a share of the variance takes can no longer be known
    carry = None if count is None else AtMost(carried_rank(int(count)))
    settings = replace(options, n_components=carry, svd_solver="auto", checkpoint=None)
    with Fit(source, settings, progress, weights, earlier=total if total.statistics else None) as fit:
        carried = replace(fit.run(), sums=None)
    result = carried if count is None else carried.truncated(min(int(count), carried.n_components))
    result = with_bound_stated(replace(result, parameters=options.settings()))
    return replace(Accumulator.of(with_bound_stated(carried, warns=False)), result=result)


def _short(total: Accumulator, source: Source, sample_weight: Any) -> tuple[Array, Array] | None:
    """Copy the rows and their weights, if they can wait. A pass finds and names any bad value."""
    n = source.n_rows
    if n is None or n > _most_waiting(total) // 2:
        return None
    weights = checked_weights(1.0 if sample_weight is None else sample_weight, n)
    blocks = [dense(to_host(block.read().values)) for block in source.blocks(n)]
    kept = weights > 0
    # 8-bit rows stay so, for their sums to be exact.
    rows = np.concatenate(blocks, dtype=source.dtype if source.dtype.itemsize == 1 else DOUBLE)[kept]
    return (rows, weights[kept]) if float(np.abs(rows).max()) < _SAFE_SIZE > weights.max() else None


def _all_zero(sample_weight: Any, n_rows: int | None) -> bool:
    """Tell whether a batch weighs nothing, as one among others may."""
    if sample_weight is None:
        return False
    try:
        weights = np.asarray(to_host(sample_weight), DOUBLE)
    except (TypeError, ValueError):
        return False  # `checked_weights` says what is wrong
    return not weights.any() and weights.shape in ((), (weights.size if n_rows is None else n_rows,))


def _outline(source: Source, skipped: dict[str, str]) -> Model:
    return Model(
        components=np.empty((0, source.n_features)),
        variances=np.empty(0),
        total_variance=0.0,
        mean=np.zeros(source.n_features),
        scale=None,
        n_samples=0,
        divisor=0.0,
        whiten=False,
        stored_dtype=source.dtype.name,
        parameters={},
        report=FitReport("", "", 0, np.empty(0), True, skipped=skipped, notes=list(source.schema.notes)),
        **described(source),
    )


def _most_waiting(total: Accumulator) -> int:
    """Return how many rows may wait. The first of wide data, with their copy, may take the room of its matrix."""
    d = total.outline.n_features
    if total.sums is None:
        return d // 3 if d > MAX_KEPT_ORDER else 0
    return min(WAITING_ROWS, WAITING_BYTES // (8 * d))


def _purpose(total: Accumulator) -> Purpose:
    d = total.outline.n_features
    held_bytes = 8 * d * d + 3 * min(WAITING_BYTES, 8 * d * WAITING_ROWS)
    return Purpose("the batches of partial_fit", "partial_fit sums the covariance matrix", _REMEDY, held_bytes, 1)

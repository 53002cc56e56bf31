"""Projecting rows on components."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, is_sparse, spans, to_host
from gpu_pca.backends.base import Backend, Standardised, column_strips, exact_in
from gpu_pca.io.source import Batch
from gpu_pca.reductions.base import Pass, Reduction, Total
from gpu_pca.reductions.excerpt import Excerpt, Extract, take_columns
from gpu_pca.reductions.gaps import Filling

# The units of a squared reconstruction error: the data's own, or those after scaling.
ErrorUnits = Literal["original", "scaled"]
_LABEL_BYTES = 100
_LEAST_ROUGH_SHARE = 0.01


class Scorer(Protocol):
    """From a dense block to its scores, in `out` if that is given. It holds what is worked out once for all blocks."""

    def __call__(self, values: Array, out: Array | None = None) -> Array: ...


@dataclass(frozen=True, eq=False)
class Projection:
    """scores = (X − mean) / scale · componentsᵀ, with the products in `dtype`."""

    components: Array
    mean: Array
    scale: Array | None
    dtype: DType
    result: DType = DOUBLE  # of dense scores; it is float32 only where `dtype` is

    def columns(self, columns: slice) -> "Projection":
        scale = None if self.scale is None else self.scale[columns]
        return Projection(self.components[:, columns], self.mean[columns], scale, self.dtype)

    def each(self, backend: Backend, batches: Iterator[Batch]) -> Iterator[tuple[Batch, Array]]:
        """Yield each batch with its scores. A value that is not finite shows in them, and the caller must check."""
        score_dense = score_sparse = None
        for batch in batches:
            if is_sparse(batch.values):
                score_sparse = score_sparse or self._sparse_scorer()
                yield batch, score_sparse(batch.values)
            else:
                score_dense = score_dense or self.dense_scorer(backend, batch.values.dtype)
                yield batch, score_dense(batch.values)

    def dense_scorer(self, backend: Backend, stored: DType) -> Scorer:
        return self._byte_scorer(backend, stored) or self._float_scorer(backend, stored)

    def errors(self, backend: Backend, values: Array, scores: Array, units: ErrorUnits) -> Array:
        """Return squared errors, from the residual itself: ‖x‖² − ‖scores‖² would lose a small one to cancellation.

        They are those of as many leading components as `scores` has columns.
        """
        errors, components = backend.xp.zeros(len(scores)), self.components[: scores.shape[1]]
        for rows, columns, residual in self.deviations(backend, values, self.mean):
            residual -= scores[rows] @ components[:, columns].astype(DOUBLE, copy=False)
            if units == "original" and self.scale is not None:
                residual *= self.scale[columns]
            residual *= residual
            errors[rows] += residual.sum(axis=1)
        backend.check_finite(errors)
        return errors

    def rough_errors(self, backend: Backend, values: Array, scores: Array) -> Array:
        """Return scaled errors of dense bytes to about four digits, as ‖x‖² − ‖scores‖² where that does not cancel."""
        xp, lengths = backend.xp, backend.xp.zeros(len(scores))
        for _, tile in column_strips(backend, Standardised(values, self.mean, SINGLE, self.scale)):
            tile *= tile
            lengths += tile.sum(axis=1)
        errors = lengths - xp.square(scores.astype(DOUBLE)).sum(axis=1)
        if len(cancelled := xp.flatnonzero(errors < _LEAST_ROUGH_SHARE * lengths)):
            errors[cancelled] = self.errors(backend, values[cancelled], scores[cancelled].astype(DOUBLE), "scaled")
        return errors

    def deviations(self, backend: Backend, values: Array, origin: Array) -> Iterator[tuple[slice, slice, Array]]:
        """Yield (values − origin) / scale in float64, a tile of rows and columns at a time."""
        length = values.shape[0]
        for rows in spans(length, backend.allowance.work_bytes // origin.nbytes if is_sparse(values) else length):
            block = Standardised(backend.dense(values, rows), origin, DOUBLE, self.scale)
            for columns, tile in column_strips(backend, block):
                yield rows, columns, tile

    def _float_scorer(self, backend: Backend, stored: DType) -> Scorer:
        """Subtract the mean as far as the working precision holds it, and afterwards the scores of what remains."""
        shift, start, held = self.mean, backend.xp.zeros(len(self.components)), exact_in(stored, self.dtype)
        if held != DOUBLE:
            shift = self.mean.astype(held).astype(DOUBLE)
            left = (self.mean - shift) if self.scale is None else (self.mean - shift) / self.scale
            start -= backend.matmul(self.components, left.astype(self.components.dtype)[:, None])[:, 0]

        def score(values: Array, out: Array | None = None) -> Array:
            out = backend.xp.empty((len(values), len(start)), self.result) if out is None else out
            backend.project_into(out, Standardised(values, shift, self.dtype, self.scale), self.components, start)
            return out

        return score

    def _byte_scorer(self, backend: Backend, stored: DType) -> Scorer | None:
        """Multiply bytes as they are stored, where the device can. That is as accurate as float64."""
        if stored.itemsize > 1 or not backend.hardware.is_gpu:
            return None
        vectors = self.components.astype(DOUBLE, copy=False) if self.scale is None else self.components / self.scale
        if (multiply := backend.byte_multiplier(vectors, DOUBLE)) is None:
            return None
        mean_scores = backend.matmul(vectors, self.mean[:, None])[:, 0]

        def score(values: Array, out: Array | None = None) -> Array:
            scores = backend.xp.empty((len(values), len(mean_scores))) if out is None else out
            for rows, product in multiply(values.T, backend.xp.zeros(len(values))):
                backend.xp.subtract(product.T, mean_scores, out=scores[rows])
            return scores

        return score

    def _sparse_scorer(self) -> Callable[[Array], Array]:
        matrix = self.components.T.astype(DOUBLE, order="C")  # a sparse product takes this order without a copy
        if self.scale is not None:
            matrix /= self.scale[:, None]
        mean_scores = self.mean @ matrix
        return lambda values: values.astype(DOUBLE) @ matrix - mean_scores


@dataclass(frozen=True, eq=False)
class Finishing:
    """The steps after a projection, on whichever device holds the scores: whitening, unit length, and the cast."""

    factors: Array | None
    normalize: bool
    dtype: DType

    def takes(self, working: DType) -> DType:
        """Return the type in which it is to be given scores that were multiplied in `working`."""
        return DOUBLE if self.factors is not None or self.normalize else max(working, self.dtype)

    def apply(self, scores: Array) -> Array:
        """Return the finished scores, and overwrite those given. An overflow leaves infinities, and zeros stay."""
        if self.factors is not None:
            scores *= self.factors
        if self.normalize and scores.size:
            largest = abs(scores).max(axis=1, keepdims=True)
            scores /= largest + (largest == 0)  # which keeps the squares in range
            scores /= (scores * scores).sum(axis=1, keepdims=True) ** 0.5 + (largest == 0)
        return scores.astype(self.dtype, copy=False)


UNFINISHED = Finishing(None, False, DOUBLE)


@dataclass(frozen=True, eq=False)
class Scored:
    """The results for consecutive rows."""

    scores: Array
    labels: dict[str, Sequence[str]]
    errors: Array | None = None
    extract: Extract | None = None
    probe: Array | None = None  # the values in the pass's `probe_columns`, on the host
    # With a `Filling`: each row's number of gaps, whether it is dropped, and on request its values, filled.
    gaps: Array | None = None
    dropped: Array | None = None
    rows: Array | None = None
    is_final: bool = False  # the scores are what `transform` returns, in the model's `dtype` and normalised


@dataclass(frozen=True)
class ScoresPass(Pass[Scored]):
    """Finished scores, and reconstruction errors if asked. The rows themselves stay where they are read."""

    title = "scores"
    yields_per_batch = True

    projection: Projection
    errors: ErrorUnits | None = None  # they are rough, and scaled, if the projection is in single precision
    excerpt: Excerpt | None = None  # needs `errors`
    filling: Filling | None = None
    keeps_rows: bool = False
    probe_columns: Array | None = None
    finishing: Finishing = UNFINISHED

    def __post_init__(self) -> None:
        vars(self)["takes_gaps"] = self.filling is not None

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Scored]:
        if (filling := self.filling) is None:
            yield from self._scored(backend, batches, [], self.keeps_rows)
            return
        latest: dict[str, Array] = {}
        unfilled: list[Array] = []

        def filled(batch: Batch) -> Batch:
            unfilled[:] = [batch.values] if self.excerpt else []
            values, latest["gaps"], latest["dropped"] = filling.apply(backend, batch.values)
            if self.keeps_rows:
                latest["rows"] = filling.with_unused(backend.dense(values), backend.dense(batch.values))
            elif not is_sparse(values):  # at the mean, a dropped row is no outlier
                values[backend.xp.flatnonzero(latest["dropped"])] = self.projection.mean
            return replace(batch, values=values)

        for scored in self._scored(backend, map(filled, batches), unfilled, False):
            yield replace(scored, **latest)

    def _scored(
        self, backend: Backend, batches: Iterator[Batch], unfilled: list[Array], with_rows: bool
    ) -> Iterator[Scored]:
        """Scores each batch. If its gaps were filled, `unfilled` holds its values as they were read."""
        for batch, scores in self.projection.each(backend, batches):
            scored = Scored(self.finishing.apply(scores.copy() if self.errors else scores), batch.labels)
            backend.check_finite(scored.scores)
            leading = scores[:, : self.excerpt.rank] if self.excerpt else scores
            if self.errors and self.projection.dtype == SINGLE:
                scored = replace(scored, errors=self.projection.rough_errors(backend, batch.values, leading))
            elif self.errors:
                scored = replace(scored, errors=self.projection.errors(backend, batch.values, leading, self.errors))
            if self.excerpt:
                measured = unfilled[0] if unfilled else batch.values
                scored = replace(scored, extract=self.excerpt.extract(backend, measured, scores, scored.errors))
            if (columns := self.probe_columns) is not None:
                probe = to_host(take_columns(backend, batch.values, columns.ravel()))
                scored = replace(scored, probe=probe.reshape(len(probe), *columns.shape))
            # A copy, since the batch's buffer is used again.
            yield replace(scored, rows=backend.dense(batch.values).copy()) if with_rows else scored

    def least_segment(self, work_bytes: int) -> int:
        """Return the rows whose results, labels included, fill a work buffer. One block is too little for a task."""
        row_bytes = len(self.projection.components) * self.finishing.dtype.itemsize + _LABEL_BYTES
        return 1 if self.excerpt or self.keeps_rows or self.probe_columns is not None else work_bytes // row_bytes


@dataclass(frozen=True)
class PanelScoresPass(Reduction[Total]):
    """The scores of every row, summed over panels of columns, which a GPU still holds after a pass by columns."""

    title = "scores"
    statistics = Total
    by_columns = True

    projection: Projection

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[Total]:
        total = 0.0
        for batch in batches:
            columns = slice(start, start + batch.values.shape[1])
            _, scores = next(self.projection.columns(columns).each(backend, iter([batch])))
            total = backend.xp.add(scores, total, dtype=DOUBLE)
            start = columns.stop
        yield Total(total)

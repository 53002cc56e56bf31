"""The two reads of the Gram method, by panels of columns. A panel holds its columns whole, means included."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from gpu_pca.arrays import DOUBLE, Array, DType, module_of, spans
from gpu_pca.backends.base import Backend, Standardised, byte_shift, exact_in
from gpu_pca.io.source import Batch
from gpu_pca.reductions.base import Reduction, Statistics, Stored, map_arrays
from gpu_pca.reductions.moments import measure
from gpu_pca.sizes import MIB

SLAB_BYTES = 128 * MIB


@dataclass(frozen=True, eq=False)
class GramStatistics(Statistics):
    """Of some consecutive columns."""

    matrix: Array
    mean: Array
    squares: Array | None = None  # of each column, about its mean
    row_sums: Array | None = None

    def merge(self, later: "GramStatistics", fetch: Callable[[Array], Array] = lambda array: array) -> "GramStatistics":
        """Add the later columns, whose arrays `fetch` brings to this device, the matrix a slab at a time."""
        xp, matrix = module_of(self.matrix), self.matrix
        for rows in spans(len(matrix), min(len(matrix) // 16, SLAB_BYTES // (8 * len(matrix)))):
            matrix[rows] += fetch(later.matrix[rows])
        later = map_arrays(replace(later, matrix=None), fetch)
        return GramStatistics(
            matrix,
            xp.concatenate([self.mean, later.mean]),
            None if self.squares is None or later.squares is None else xp.concatenate([self.squares, later.squares]),
            None if self.row_sums is None else self.row_sums + later.row_sums,
        )

    def stored(self) -> Stored:
        return {"gram": self.matrix, "mean": self.mean, "squares": self.squares, "row_sums": self.row_sums}

    @classmethod
    def from_stored(cls, stored: Stored) -> "GramStatistics":
        return cls(stored["gram"], stored["mean"], stored.get("squares"), stored.get("row_sums"))


class _GramReduction(Reduction[GramStatistics]):
    title = "Gram matrix"
    statistics = GramStatistics
    by_columns = True
    min_segment = 16384
    merges_across_cards = True

    def combine(self, backend: Backend, total: GramStatistics | None, part: GramStatistics) -> GramStatistics:
        return map_arrays(part, backend.to_device) if total is None else total.merge(part, backend.to_device)


@dataclass(frozen=True)
class GramPass(_GramReduction):
    """ZZᵀ, where Z is X shifted to near its means if `center`, and divided by its spreads if `scale`."""

    stored_name = "gram"

    order: int
    dtype: DType
    center: bool
    scale: bool
    divisor: float  # of a variance
    factors: Array | None = None  # by which the columns are multiplied last

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[GramStatistics]:
        xp, gram = backend.xp, backend.symmetric_sum(self.order)
        means, squares = [], []
        for batch in batches:
            values = backend.dense(batch.values)
            moments = measure(backend, replace(batch, values=values))
            means.append(moments.mean)
            squares.append(moments.squares)
            shift = moments.shift(values.dtype, self.dtype)[0] if self.center else xp.zeros(values.shape[1])
            scale = xp.where(moments.squares > 0, xp.sqrt(moments.squares / self.divisor), 1.0) if self.scale else None
            if self.factors is not None:
                scale = (1.0 if scale is None else scale) / self.factors[start : start + values.shape[1]]
            start += values.shape[1]
            backend.add_products(gram, Standardised(values, shift, self.dtype, scale, batch.weights), gram=True)
        yield GramStatistics(gram.result(), xp.concatenate(means), squares=xp.concatenate(squares))


@dataclass(frozen=True)
class ByteGramPass(_GramReduction):
    """ZZᵀ in integers, where Z is 8-bit data less its byte shift. The row sums can undo that shift."""

    stored_name = "byte gram"

    order: int
    with_row_sums: bool

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[GramStatistics]:
        xp, gram = backend.xp, backend.symmetric_sum(self.order)
        means, squares, row_sums = [], [], xp.zeros(self.order)
        for batch in batches:
            values = backend.dense(batch.values)
            means.append((gram.add_bytes(values, gram=True) + byte_shift(values.dtype) * self.order) / self.order)
            _, sums, about_first = backend.column_sums(values, None, 0)
            squares.append(about_first - sums * sums / self.order)
            if self.with_row_sums:
                row_sums += values.sum(axis=1, dtype=xp.int64)
        yield GramStatistics(gram.result(), xp.concatenate(means), xp.concatenate(squares), row_sums)


@dataclass(frozen=True, eq=False)
class ComponentColumns(Statistics):
    """The components' columns from `start` on. A total has room for all, and merging a part twice does no harm."""

    values: Array
    start: int = 0

    def merge(self, later: "ComponentColumns") -> "ComponentColumns":
        rows, width = later.values.shape
        self.values[:rows, later.start : later.start + width] = later.values
        return self

    def stored(self) -> Stored:
        return {"components": self.values}

    @classmethod
    def from_stored(cls, stored: Stored) -> "ComponentColumns":
        return cls(stored["components"])


@dataclass(frozen=True)
class ComponentsPass(Reduction[ComponentColumns]):
    """left · (X − shift) / scale, written into the first rows of a `count`×d array of `result` dtype."""

    title = "components"
    statistics = ComponentColumns
    stored_name = "components"
    by_columns = True
    yields_per_batch = True

    left: Array
    shift: Array
    scale: Array | None
    dtype: DType
    count: int
    result: DType

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[ComponentColumns]:
        left, multiply = self.left.astype(self.dtype, copy=False), None
        for batch in batches:
            values = backend.dense(batch.values)
            own = slice(start, start + values.shape[1])
            scale = None if self.scale is None else self.scale[own]
            if values.itemsize == 1 and (multiply := multiply or backend.byte_multiplier(self.left, self.dtype)):
                products = multiply(values, self.shift[own])
                strips = ((at, product if scale is None else product / scale[at]) for at, product in products)
                yield from _placed(strips, start)
            else:
                shift = self.shift[own].astype(exact_in(values.dtype, self.dtype)).astype(DOUBLE)
                yield from _placed(backend.combine(left, Standardised(values, shift, self.dtype, scale)), start)
            start = own.stop

    def combine(self, backend: Backend, total: ComponentColumns | None, part: ComponentColumns) -> ComponentColumns:
        return (total or ComponentColumns(backend.xp.zeros((self.count, len(self.shift)), self.result))).merge(part)


def _placed(strips: Iterator[tuple[slice, Array]], start: int) -> Iterator[ComponentColumns]:
    return (ComponentColumns(values, start + columns.start) for columns, values in strips)

"""The d×d scatter matrix Σ weight · (x − mean)ᵀ(x − mean): summed in one read, or known by its leading directions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias, TypeVar

import numpy as np

from gpu_pca.arrays import SINGLE, Array, DType, from_host, is_on_gpu, module_of, spans, to_host
from gpu_pca.backends.base import Backend, Standardised, byte_shift
from gpu_pca.backends.formulas import half_units
from gpu_pca.io.source import Batch
from gpu_pca.linalg.orthonormal import Tsqr, add_outer
from gpu_pca.pickling import StablePickle
from gpu_pca.reductions.base import Reduction, Statistics, Stored
from gpu_pca.reductions.moments import BlockCentring, CentredCopy, Moments, measure

# Multiples of 3 and of a vector's length. Much wider, and the blocks off the diagonal cost more than is gained.
FOLDED_WIDTH, FOLDED_BYTES, FOLDED_ON_CPU = 48, 96, 18
# Fewer rows than this are not worth a second set of sums.
MIN_ROWS = 1 << 15

Sums = TypeVar("Sums", bound=Statistics)


@dataclass(frozen=True, eq=False)
class ScatterStatistics(Statistics, StablePickle):
    """All that PCA needs to know of some rows, in float64."""

    moments: Moments
    matrix: Array  # about the mean
    # They are `ByteSums.centred`, so rounding gives back the whole numbers, and a merge can be exact.
    whole: bool = False

    @classmethod
    def of_copy(cls, copy: CentredCopy) -> "ScatterStatistics":
        matrix = copy.rows.T @ copy.rows
        return cls(copy.moments(matrix.diagonal()), matrix)

    def merge(self, later: "ScatterStatistics") -> "ScatterStatistics":
        if self.whole and later.whole:
            return self._merge_whole(later)
        moments, gap = self.moments.merge_with_gap(later.moments)
        matrix = self.matrix
        matrix += later.matrix
        add_outer(matrix, gap[None], gap[None])
        return ScatterStatistics(moments, matrix)

    def _merge_whole(self, later: "ScatterStatistics") -> "ScatterStatistics":
        """The same bits as `ByteSums.centred` gives for all the rows.

        Of n rows, let r = Σ (x − origin) and W = Σ (x − origin)ᵀ(x − origin). Both are whole, and matrix = W − rᵀr / n.
        """
        xp, matrix, parts = module_of(self.matrix), self.matrix, (self.moments, later.moments)
        rows, rests = sum(part.rows for part in parts), [xp.rint(part.offset * part.rows) for part in parts]
        sums = sum(part.rows * part.origin + rest for part, rest in zip(parts, rests, strict=True))
        origin = xp.rint(sums / rows)
        steps, rest = [part.origin - origin for part in parts], sums - rows * origin
        # Moving the origin by −s adds sᵀ(r + n·s) + rᵀs to W.
        moved = [own + part.rows * step for part, own, step in zip(parts, rests, steps, strict=True)]
        left, right = xp.stack([*steps, *rests]), xp.stack([*moved, *steps])
        for strip in spans(len(matrix), (1 << 16) // len(matrix)):
            products = left[:, strip].T @ right
            for part, own in zip((self, later), rests, strict=True):
                products += xp.rint(part.matrix[strip] + own[strip, None] * part.moments.offset)
            matrix[strip] = products + rest[strip, None] * (-rest / rows)
        moments = Moments(rows, float(rows), origin, rest / rows, matrix.diagonal().copy())
        return ScatterStatistics(moments, matrix, whole=True)

    def of_columns(self, columns: slice) -> "ScatterStatistics":
        whole = self.moments
        moments = Moments(
            whole.rows, whole.weight, whole.origin[columns], whole.offset[columns], whole.squares[columns]
        )
        return replace(self, moments=moments, matrix=self.matrix[columns, columns].copy())

    def stored(self) -> Stored:
        return {**self.moments.stored(), "scatter": self.matrix}

    @classmethod
    def from_stored(cls, stored: Stored) -> "ScatterStatistics":
        return cls(Moments.from_stored(stored), stored["scatter"])


@dataclass(frozen=True, eq=False)
class ByteSums(Statistics):
    """For Z = 8-bit data less its byte shift. They are whole numbers, so merging them in any order rounds nothing."""

    rows: int
    sums: Array  # of Z's columns
    products: Array  # ZᵀZ

    def merge(self, later: "ByteSums") -> "ByteSums":
        products = self.products
        products += later.products
        return ByteSums(self.rows + later.rows, self.sums + later.sums, products)

    def of_columns(self, columns: slice) -> "ByteSums":
        return ByteSums(self.rows, self.sums[columns], self.products[columns, columns].copy())

    def centred(self, stored: DType) -> ScatterStatistics:
        """Centre the sums in place: first on the nearest integer to each mean, which is exact, and then on the mean."""
        # The vectors are worked out on the host, which spares a GPU a kernel for each operation.
        put, sums, rows, matrix = partial(from_host, module_of(self.sums)), to_host(self.sums), self.rows, self.products
        whole = np.rint(sums / rows)
        rest = sums - rows * whole
        add_outer(matrix, put(np.array([whole, rest])), put(-np.array([sums, whole])))
        add_outer(matrix, put(rest[None]), put(-rest[None] / rows))
        origin, offset = put(whole + byte_shift(stored)), put(rest / rows)
        moments = Moments(rows, float(rows), origin, offset, matrix.diagonal().copy())
        return ScatterStatistics(moments, matrix, whole=True)

    def stored(self) -> Stored:
        return {"rows": self.rows, "sums": self.sums, "scatter": self.products}

    @classmethod
    def from_stored(cls, stored: Stored) -> "ByteSums":
        return cls(int(stored["rows"]), stored["sums"], stored["scatter"])


@dataclass(frozen=True)
class ScatterPass(Reduction[ScatterStatistics]):
    """Products in `dtype`, of blocks shifted by their own means; sums across blocks in float64."""

    title = "covariance"
    statistics = ScatterStatistics
    stored_name = "scatter"
    min_segment = 16384

    width: int
    dtype: DType

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[ScatterStatistics]:
        return fold_narrow(backend, batches, self.width, self._sum, ScatterStatistics.of_columns)

    def _sum(self, backend: Backend, batches: Iterator[Batch], width: int) -> Iterator[ScatterStatistics]:
        scatter = backend.symmetric_sum(width)
        centring = BlockCentring(backend, self.dtype, scatter.add)
        for batch in batches:
            batch = replace(batch, values=backend.dense(batch.values))
            block = Standardised(batch.values, centring.shift_for(batch), self.dtype, weights=batch.weights)
            backend.add_products(scatter, block, gram=False)
        if centring.moments is not None:
            centring.flush()
            yield ScatterStatistics(centring.moments, scatter.result())


@dataclass(frozen=True, eq=False)
class RoughStatistics(Statistics):
    """Accurate moments, and a matrix from values of 16 bits."""

    sums: ScatterStatistics
    steps: Array | None  # each column's largest, if all the values were rounded at random

    def merge(self, later: "RoughStatistics") -> "RoughStatistics":
        steps = None if self.steps is None or later.steps is None else np.maximum(self.steps, later.steps)
        return RoughStatistics(self.sums.merge(later.sums), steps)

    def stored(self) -> Stored:
        return {**self.sums.stored(), "steps": self.steps}

    @classmethod
    def from_stored(cls, stored: Stored) -> "RoughStatistics":
        return cls(ScatterStatistics.from_stored(stored), stored.get("steps"))


@dataclass(frozen=True)
class RoughScatterPass(Reduction[RoughStatistics]):
    """Products in float16 on tensor cores, in fixed point with the CPU's kernels, and otherwise in single precision."""

    title = "covariance"
    statistics = RoughStatistics
    stored_name = "rough scatter"
    min_segment = 16384

    width: int

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[RoughStatistics]:
        halves, steps = backend.half_sum(self.width), None
        scatter = halves or backend.symmetric_sum(self.width)
        centring = BlockCentring(backend, SINGLE, scatter.add)
        for batch in batches:
            own = measure(backend, batch)
            shift, excess = centring.take(own, batch.values.dtype)
            if halves:
                halves.add_halves(batch.values, shift, half_units(own.squares, excess), batch.weights)
                continue
            block = Standardised(batch.values, shift, SINGLE, weights=batch.weights)
            latest = backend.add_rounded(scatter, block, seed=start)
            steps = latest if steps is None or latest is None else np.maximum(steps, latest)
            start += own.rows
        if centring.moments is not None:
            centring.flush()
            yield RoughStatistics(ScatterStatistics(centring.moments, scatter.result()), steps)


@dataclass(frozen=True)
class ByteScatterPass(Reduction[ByteSums]):
    """Integer sums of 8-bit data: the same bits for every chunking, thread count and device."""

    title = "covariance"
    statistics = ByteSums
    stored_name = "byte scatter"
    min_segment = 8192

    width: int

    def fold(self, backend: Backend, batches: Iterator[Batch], start: int) -> Iterator[ByteSums]:
        return fold_narrow(backend, batches, self.width, self._sum, ByteSums.of_columns)

    def _sum(self, backend: Backend, batches: Iterator[Batch], width: int) -> Iterator[ByteSums]:
        products = backend.symmetric_sum(width)
        rows, sums = 0, backend.xp.zeros(width)
        for batch in batches:
            sums += products.add_bytes(backend.dense(batch.values), gram=False)
            rows += batch.values.shape[0]
        if rows:
            yield ByteSums(rows, sums, products.result())


def side_by_side(batch: Batch) -> int:
    """How many of its rows to read as one."""
    rows, width = batch.values.shape
    is_plain = batch.weights is None and hasattr(batch.values, "flags") and batch.values.flags.c_contiguous
    wanted = FOLDED_WIDTH if is_on_gpu(batch.values) else FOLDED_ON_CPU
    wanted = FOLDED_BYTES if batch.values.dtype.itemsize == 1 else wanted
    return wanted // width if is_plain and rows >= MIN_ROWS and 2 * width < wanted else 1


def fold_narrow(
    backend: Backend,
    batches: Iterator[Batch],
    width: int,
    fold: Callable[[Backend, Iterator[Batch], int], Iterator[Sums]],
    part: Callable[[Sums, slice], Sums],
) -> Iterator[Sums]:
    """Sum batches with `fold`, laying very narrow rows, such as a pixel's colours, side by side to fill the tiles.

    Reading n × d values as (n / g) × (g · d) moves no byte. The diagonal blocks of that product, which `part` takes,
    are those of every gth row, and they merge as any other statistics do.
    """
    if (first := next(batches, None)) is None:
        return
    count, batches = side_by_side(first), _after(first, batches)
    del first
    if count == 1:
        yield from fold(backend, batches, width)
        return
    left_over: list[Array] = []

    def folded() -> Iterator[Batch]:
        for batch in batches:
            whole = len(batch.values) - len(batch.values) % count
            if whole < len(batch.values):
                left_over.append(batch.values[whole:].copy())
            if whole:
                yield Batch(batch.values[:whole].reshape(-1, count * width))

    (wide,) = fold(backend, folded(), count * width)
    parts = [part(wide, slice(at, at + width)) for at in range(0, count * width, width)]
    if left_over:
        parts += fold(backend, iter([Batch(backend.xp.concatenate(left_over))]), width)
    yield reduce(lambda total, later: total.merge(later), parts)


def _after(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    """Yield a batch and then the rest. Unlike `chain`, it lets go of the first."""
    yield first
    del first
    yield from rest


@dataclass(frozen=True, eq=False)
class LowRankScatter(StablePickle):
    """With S for the rows' scatter matrix and F for `factor`: 0 ⪯ S − FᵀF ⪯ diag(lost). On the host, in stored units.

    A bound for each column stays true when more rows change the columns' scales.
    """

    moments: Moments
    factor: Array
    lost: Array
    centred: bool  # otherwise S is about zero

    def factor_beside(self, later: Moments | None) -> Array:
        """The rows R for which the scatter matrix of all the data is that of the later rows alone, plus RᵀR."""
        if later is None or not self.centred:
            return self.factor
        return np.concatenate([self.factor, self.moments.merge_with_gap(later)[1][None]])

    def merge(self, later: "LowRankScatter") -> "LowRankScatter":
        moments, gap = self.moments.merge_with_gap(later.moments)
        factor = np.concatenate([self.factor, later.factor, gap[None][: int(self.centred)]])
        return LowRankScatter(moments, factor, self.lost + later.lost, self.centred)

    def reduced(self) -> "LowRankScatter":
        """The same matrix from no more than d rows."""
        return replace(self, factor=Tsqr(self.factor).factor())

    def cut(self, rank: int, scale: bool, factors: Array | None) -> "LowRankScatter":
        """Keep the leading directions of the columns, once divided by their spreads if `scale`, and times `factors`."""
        if min(self.factor.shape) <= rank:
            return self.reduced()
        moments = self.moments
        units = np.where(moments.varies, moments.squares / moments.weight, 1.0) if scale else 1.0
        units = units if factors is None else units / factors**2
        values, vectors = np.linalg.eigh((self.factor / units if np.ndim(units) else self.factor) @ self.factor.T)
        reached = self.factor.any(axis=0)  # the other columns lose nothing
        lost = self.lost + max(0.0, values[-rank - 1]) * units * reached
        return replace(self, factor=vectors[:, : -rank - 1 : -1].T.copy() @ self.factor, lost=lost)


# What a fit may start from: all that is known of rows which cannot be read again.
Earlier: TypeAlias = ScatterStatistics | LowRankScatter

"""The CPU backend on the native kernels, which read blocks as they are stored and sum in float64."""

import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import product

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, even_spans, is_sparse, spans
from gpu_pca.backends.base import Standardised, SymmetricSum, byte_shift
from gpu_pca.backends.cpu.backend import SHARED_SIZE, CpuBackend
from gpu_pca.backends.cpu.kernels import (
    BLOCK_LANES,
    BYTES,
    DIGITS,
    FixedPoint,
    Kernels,
    Operand,
    chosen_kernels,
    sparse_groups,
)
from gpu_pca.backends.threads import is_blas_alone
from gpu_pca.sizes import MIB

# One call of a kernel has at most this many multiplications, a fraction of a second, so that Ctrl-C is answered.
CALL_SIZE = 1 << 32
# The side of the part of a result that one call computes. Each call packs its operands, so parts are kept large.
LARGEST_PART, SMALLEST_PART = 2048, 96
# Reading and packing a value takes about as long as this many multiplications.
READING_COST = 12
# A thread is worth waking for this many terms of a small product, and for the column sums of this many values.
LEAST_SHARED_DEPTH, SHARED_VALUES = 128, 1 << 18
# In narrower rows, splitting the scores into digits takes longer than the integer products save.
LEAST_FIXED_POINT_WIDTH = 2048
# Sums in the product's own type are moved to float64 after this many rows, which bounds their rounding.
RUN_ROWS = 8192
# So few scores leave most of a register idle. Of long rows that are stored by columns, the transposed product fills it.
FEW_SCORES, LONG_ROW = 4, 64
# With this many vectors BLAS is as fast, and the threads that the eigen-solve has left spinning are its own.
BLAS_VECTORS = 200
# One call of the kernel has about this many stored values at most, so that Ctrl-C is answered.
CALL_VALUES = 1 << 25


def cpu_backend(threads: int) -> CpuBackend:
    """The native backend, or the one on BLAS where no kernel can be used."""
    kernels = chosen_kernels().kernels
    return CpuBackend(threads) if kernels is None else NativeBackend(threads, kernels)


class NativeBackend(CpuBackend):
    def __init__(self, threads: int, kernels: Kernels) -> None:
        super().__init__(threads)
        self.kernels = kernels

    @property
    def _needs_blas_threads(self) -> bool:
        return False

    def column_sums(self, values: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        if not is_sparse(values):
            return super().column_sums(values, weights, origin_row)
        origin = np.zeros(values.shape[1])
        counts, sums, squares = self.kernels.sparse_power_sums(values, weights, origin).T
        if (is_full := counts == values.shape[0]).any():
            origin[is_full] = values[origin_row : origin_row + 1].toarray()[0, is_full]
            _, sums, squares = self.kernels.sparse_power_sums(values, weights, origin).T
        return origin, sums, squares

    def plain_column_sums(self, values: Array) -> tuple[Array, Array, Array]:
        first, (rows, width) = values[0].astype(DOUBLE), values.shape
        shares = max(1, min(self.helpers, values.size // SHARED_VALUES))
        by_rows = rows > width
        parts = even_spans(max(rows, width), -(-max(rows, width) // shares))
        sums = np.empty((len(parts) if by_rows else 1, 2, width))

        def add(number: int) -> None:
            part = parts[number]
            if by_rows:
                sums[number] = self.kernels.power_sums(values[part], first)
            else:
                sums[0, :, part] = self.kernels.power_sums(values[:, part], first[part])

        self.share(add, range(len(parts)))
        return first, *sums.sum(axis=0)

    def symmetric_sum(self, order: int) -> "_LowerSum":
        return _LowerSum(self, order)

    def add_products(self, total: SymmetricSum, block: Standardised, gram: bool) -> None:
        assert isinstance(total, _LowerSum)
        operand = _operand(block, summed_axis=int(gram))
        self.add_product(total.total, operand, operand, block.dtype, lower=True)

    def add_rounded(self, total: SymmetricSum, block: Standardised, seed: int) -> Array:
        assert isinstance(total, _LowerSum)
        operand, steps, lock = _operand(block, summed_axis=0), np.zeros(len(total.total)), threading.Lock()

        def add(into: Array, rows: slice, columns: slice, depth: slice) -> None:
            right = None if rows == columns else operand.part(columns, depth)
            own_seed = hash((seed, rows.start, columns.start, depth.start))
            own = self.kernels.add_rounded_product(into, operand.part(rows, depth), right, own_seed)
            with lock:
                for lanes, found in zip((rows, columns), np.split(own, [rows.stop - rows.start]), strict=True):
                    np.maximum(steps[lanes], found, out=steps[lanes])

        self._in_parts(add, total.total, operand.depth, BLOCK_LANES, lower=True)
        return steps

    def project(self, block: Standardised, vectors: Array) -> Array:
        scores = np.empty((len(block.values), len(vectors)))
        self.project_into(scores, block, vectors, np.zeros(len(vectors)))
        return scores

    def project_into(self, out: Array, block: Standardised, vectors: Array, start: Array) -> None:
        left, right = _operand(block, summed_axis=1), Operand(vectors, summed_axis=1)
        size = block.values.size * (len(vectors) + READING_COST)
        shares = max(min(self.helpers, size // SHARED_SIZE), size // CALL_SIZE, 1)
        # Each share packs the vectors anew, and sums in float32 are kept short.
        if len(out) < shares * min(len(vectors), SMALLEST_PART) or (out.dtype == SINGLE and left.depth > RUN_ROWS):
            total = np.tile(start, (len(out), 1))
            self.add_product(total, left, right, block.dtype)
            out[...] = total
            return

        is_by_columns = block.values.strides[0] == block.values.itemsize
        is_turned = is_by_columns and len(vectors) <= FEW_SCORES and left.depth >= LONG_ROW

        def project(rows: slice) -> None:
            if is_turned:
                total = np.zeros((len(vectors), rows.stop - rows.start))
                self.kernels.add_product(total, right, left.part(rows, slice(None)), block.dtype)
                np.add(total, start[:, None], out=out[rows].T, casting="same_kind")
            else:
                self.kernels.set_product(out[rows], left.part(rows, slice(None)), right, block.dtype, start)

        self.share(project, even_spans(len(out), -(-len(out) // shares)))

    def combine(self, left: Array, block: Standardised) -> Iterator[tuple[slice, Array]]:
        if len(left) >= BLAS_VECTORS and self._pool and not is_blas_alone():
            yield from super().combine(left, block)
            return
        most = min(self.allowance.work_bytes, 4 * MIB * self.helpers) // (DOUBLE.itemsize * len(left))
        for columns in even_spans(block.values.shape[1], most):
            total = np.zeros((len(left), columns.stop - columns.start))
            self.add_product(total, Operand(left, 1), _operand(block.part(slice(None), columns), 0), block.dtype)
            yield columns, total

    def product_sum(self, vectors: Array, dtype: DType, scaled: bool = False) -> "_ProductSum":
        pays = self.kernels.variant.byte_speedup > DIGITS and vectors.shape[1] >= LEAST_FIXED_POINT_WIDTH
        return _ProductSum(self, vectors, dtype, fixed_point=pays and dtype == SINGLE and not scaled)

    def add_product(
        self,
        total: Array,
        left: Operand | FixedPoint,
        right: Operand,
        dtype: DType,
        sign: float = 1.0,
        lower: bool = False,
        short_runs: bool = False,
    ) -> None:
        """total += sign · leftᵀ·right, in short calls that a lone task shares out. `lower` asks for that triangle."""
        if total.size * left.depth * max(dtype.itemsize, 4) // (8 if lower else 4) < 2 * SHARED_SIZE:
            self.kernels.add_product(total, left, right, dtype, sign, 0 if lower else None, short_runs)
            return

        def add(into: Array, rows: slice, columns: slice, depth: slice) -> None:
            other, diagonal = right.part(columns, depth), 0 if lower and rows == columns else None
            own = other if left is right and rows == columns else left.part(rows, depth)
            self.kernels.add_product(into, own, other, dtype, sign, diagonal, short_runs)

        self._in_parts(add, total, left.depth, LARGEST_PART, lower)

    def _in_parts(
        self, add: Callable[[Array, slice, slice, slice], None], total: Array, depth: int, side: int, lower: bool
    ) -> None:
        """Call `add` with each part of a sum, the part's rows and columns, and each run of the depth.

        Threads share a small, deep sum by its depth, each with a copy, since each part packs its operands anew.
        """
        helpers = self.helpers
        is_deep = depth >= helpers * max(LEAST_SHARED_DEPTH, max(total.shape) // 2)
        copies = helpers if is_deep and (helpers - 1) * total.nbytes <= self.allowance.work_bytes else 1
        wanted = min(4 * helpers, total.size * depth // (2 * SHARED_SIZE)) if helpers > copies else 1
        while len(parts := _parts(total.shape, side, lower)) < wanted and side > SMALLEST_PART:
            side //= 2
        shares = even_spans(depth, -(-depth // copies))
        sums = [total, *np.zeros((len(shares) - 1, *total.shape))]

        def add_part(task: tuple[tuple[Array, slice], tuple[slice, slice]]) -> None:
            (own, share), part = task
            for run in even_spans(share.stop - share.start, CALL_SIZE // own[part].size):
                add(own[part], *part, slice(share.start + run.start, share.start + run.stop))

        self.share(add_part, list(product(zip(sums, shares, strict=True), parts)))
        for own in sums[1:]:
            total += own


def _operand(block: Standardised, summed_axis: int) -> Operand:
    roots = None if block.weights is None else np.sqrt(block.weights)
    return Operand(block.values, summed_axis, block.shift, block.scale, roots)


def _parts(shape: tuple[int, int], side: int, lower: bool) -> list[tuple[slice, slice]]:
    grid = product(even_spans(shape[0], side), even_spans(shape[1], side))
    return [(rows, columns) for rows, columns in grid if not lower or columns.start <= rows.start]


class _ProductSum:
    """X·Vᵀ and then its product with X, while the block is in cache."""

    def __init__(self, backend: NativeBackend, vectors: Array, dtype: DType, fixed_point: bool) -> None:
        self.backend, self.dtype, self._given, self._fixed_point = backend, dtype, vectors, fixed_point
        self.total = np.zeros(vectors.shape)
        self._sparse: SparseProductSum | None = None
        self._bytes: _ByteProductSum | None = None

    @cached_property
    def _vectors(self) -> Array:
        return self._given.astype(self.dtype, copy=False)

    def add(self, values: Array, shift: Array, weights: Array | None) -> None:
        if is_sparse(values):
            self._sparse = self._sparse or SparseProductSum(self.backend.kernels, self._vectors, self.total)
            self._sparse.add(values, shift, weights)
        elif self._fixed_point and values.itemsize == 1 and weights is None:
            self._bytes = self._bytes or _ByteProductSum(self.backend, self._given, self.total)
            self._bytes.add(values, shift)
        else:
            block = Standardised(values, shift, self.dtype)
            scores = Operand(self.backend.project(block, self._vectors), factor=weights)
            # After one huge row, a whole run of equal terms could round the same way by 1.5e-5, and leave no residual.
            rows = _operand(block, summed_axis=0)
            self.backend.add_product(self.total, scores, rows, self.dtype, short_runs=self.dtype == SINGLE)

    def result(self) -> Array:
        if self._bytes:
            self._bytes.flush()
        if self._sparse:
            self._sparse.flush()
        return self.total


class _ByteProductSum:
    """Vectors and scores keep 24 bits, as in float32, and are multiplied in integers. The shift is applied after."""

    def __init__(self, backend: NativeBackend, vectors: Array, total: Array) -> None:
        self.backend, self.vectors, self.total = backend, FixedPoint.nearest(vectors), total
        self._shift: Array | None = None
        self._offset: Array = None  # the shift, for bytes that the kernel has made signed
        self._offset_scores, self._score_sums = np.zeros((2, len(vectors)))

    def add(self, values: Array, shift: Array) -> None:
        if shift is not self._shift:
            self.flush()
            self._shift, self._offset = shift, shift.astype(DOUBLE) - byte_shift(values.dtype)
            self._offset_scores = self.vectors @ self._offset
        scores = np.repeat(-self._offset_scores[:, None], len(values), axis=1)
        self.backend.add_product(scores, self.vectors, Operand(values, summed_axis=1), BYTES)
        rounded = FixedPoint.nearest(scores)
        self.backend.add_product(self.total, rounded, Operand(values), BYTES)
        self._score_sums += rounded @ np.ones(len(values))

    def flush(self) -> None:
        if self._shift is not None:
            sums, offset = Operand(self._score_sums[None]), Operand(self._offset[None])
            self.backend.add_product(self.total, sums, offset, DOUBLE, sign=-1.0)
            self._score_sums.fill(0)


class _LowerSum:
    """Only the lower triangle is computed. It is mirrored at the end."""

    def __init__(self, backend: NativeBackend, order: int) -> None:
        self.backend = backend
        self.total = np.zeros((order, order))

    def add(self, terms: Array, negate: bool = False) -> None:
        operand = Operand(terms)
        self.backend.add_product(self.total, operand, operand, terms.dtype, -1.0 if negate else 1.0, lower=True)

    def add_bytes(self, values: Array, gram: bool) -> Array:
        sums, operand = self.backend.kernels.byte_sums(values), Operand(values, summed_axis=int(gram))
        self.backend.add_product(self.total, operand, operand, BYTES, lower=True)
        return sums

    def result(self) -> Array:
        self.backend.kernels.mirror(self.total)
        return self.total


class SparseProductSum:
    """Adds to `total` when it is flushed. The kernel takes the vectors as columns, a group at a time."""

    def __init__(self, kernels: Kernels, vectors: Array, total: Array) -> None:
        self.kernels, self.vectors, self.total = kernels, vectors, total
        self._groups, self._sums = (sparse_groups(vectors) for _ in range(2))
        self._lanes = spans(len(vectors), self._groups.shape[2])
        for lanes, group in zip(self._lanes, self._groups, strict=True):
            group[:, : lanes.stop - lanes.start] = vectors[lanes].T
        self._shift: Array | None = None
        self._shift_scores, self._score_sums = np.zeros((2, len(self._groups), self._groups.shape[2]))
        self._rows = 0

    def add(self, values: Array, shift: Array, weights: Array | None) -> None:
        if shift is not self._shift:
            self.flush()
            self._shift = shift
            self._shift_scores.flat[: len(self.vectors)] = np.einsum("ij,j->i", self.vectors, shift)
        length = values.shape[0]
        for rows in spans(length, min(RUN_ROWS, CALL_VALUES * length // max(1, values.nnz))):
            if self._rows + rows.stop - rows.start > RUN_ROWS:
                self.flush()
            groups = zip(self._lanes, self._groups, self._sums, self._shift_scores, self._score_sums, strict=True)
            for lanes, *group in groups:
                self.kernels.add_sparse_product(values, rows, weights, lanes.stop - lanes.start, *group)
            self._rows += rows.stop - rows.start

    def flush(self) -> None:
        if not self._rows:
            return
        for lanes, sums, score_sums in zip(self._lanes, self._sums, self._score_sums, strict=True):
            self.kernels.move_sparse_sums(sums, score_sums, self._shift, self.total[lanes])
        self._rows = 0

"""NumPy and BLAS. `a.T @ a` is a SYRK, and NumPy releases the interpreter lock for it."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import TypeVar

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, even_spans, is_sparse, spans, to_host
from gpu_pca.backends.base import Allowance, Backend, Hardware, SymmetricSum, byte_shift, exact_in
from gpu_pca.backends.cpu.kernels import Choice, chosen_kernels
from gpu_pca.backends.threads import Helpers, blas_limit, is_blas_alone
from gpu_pca.errors import NonFiniteError
from gpu_pca.io.source import Batch, Block
from gpu_pca.prefetch import prefetch
from gpu_pca.sizes import MIB

Item = TypeVar("Item")

# 1,024 products of numbers in [−128, 127] sum to at most 2²⁴, which float32 holds exactly.
EXACT_TERMS = 1024
# Longer float32 sums are flushed to float64, which bounds their rounding error.
SINGLE_TERMS = 2048
# Keeps a product's scratch small, and far from the orders at which OpenBLAS's SYRK has crashed.
TILE_ORDER = 2048
# A strip that stays in cache from one elementwise step to the next. In shorter steps, threads queue for the
# interpreter lock.
CACHED_BYTES = MIB
# A sum of squares may be this many times its part about the mean: four of float64's sixteen digits.
MAX_CANCELLATION = 1e4
# After a call, OpenBLAS's threads spin for about 0.1 s, on the cores that the next pass needs. So a solver's step of
# up to about twice that time on one core leaves them asleep, and shares its products among a few threads of ours.
SHORT_STEP_FLOPS, STEP_THREADS = 8e9, 8
# Products with fewer multiplications than this are over before another thread has woken.
SHARED_SIZE = 1 << 23
# An eigen-solve in stages pays for a few vectors from the first order on. Below the second it saves less than the 0.2 s
# that importing SciPy costs a command. Above the third it holds the interpreter lock, and so Ctrl-C, too long.
FIRST_STAGED_ORDER, IMPORTING_ORDER, LAST_STAGED_ORDER = 32, 1200, 2048
# Between these orders it pays for half the vectors too. Above them, NumPy's solve has more use of threads.
STAGED_ORDER, THREADED_ORDER = 100, 600
UNTHREADED_ORDER = 64  # up to which BLAS wakes no thread for a solve


def cpu_hardware(threads: int) -> Hardware:
    return _hardware(threads, chosen_kernels())


@cache
def _hardware(threads: int, choice: Choice) -> Hardware:
    single = 75e9 * threads
    hardware = Hardware("cpu", single, single / 2, single, 2e9 * threads, 4 * MIB, kernels=choice.description)
    if choice.kernels is None:
        return hardware
    exact, half = single * choice.kernels.variant.byte_speedup, single * choice.kernels.variant.pair_speedup
    return replace(hardware, exact_rate=exact, half_rate=half, feed_rate=8e9 * threads, sparse_share=1 / 3)


class CpuBackend(Backend):
    xp = np
    first_staged_order = IMPORTING_ORDER

    def __init__(self, threads: int) -> None:
        self.hardware = cpu_hardware(threads)
        self.allowance = Allowance(tasks=1, threads=1, read_ahead=0, work_bytes=16 * MIB)
        self.notes = []
        self._buffers: dict[tuple[str, int], Array] = {}
        self._pool: Helpers | None = None
        self._step_pool: Helpers | None = None
        self._step_threads = min(threads, STEP_THREADS)

    @contextmanager
    def job(self, allowance: Allowance) -> Iterator[None]:
        self.allowance = allowance
        if allowance.tasks == 1 and allowance.threads > 1:
            self._pool = Helpers(allowance.threads - 1)
        try:
            yield
        finally:
            if self._pool:
                self._pool.close()
            self._buffers, self._pool = {}, None

    def slot(self) -> "CpuBackend":
        twin = copy.copy(self)
        twin._buffers = {}
        return twin

    def activate(self) -> AbstractContextManager[object]:
        # Overflow and NaN are found in the sums, and answered there.
        return np.errstate(over="ignore", invalid="ignore", under="ignore")

    def feed(self, blocks: Iterable[Block]) -> Iterator[Batch]:
        for batch in prefetch(lambda block: block.read(), blocks, self.allowance.read_ahead):
            yield replace(batch, values=to_host(batch.values))

    def to_device(self, array: Array) -> Array:
        return to_host(array)

    def check_finite(self, array: Array) -> None:
        if not np.isfinite(array).all():
            raise NonFiniteError

    def column_sums(self, values: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        if is_sparse(values):
            return sparse_sums(values, weights, origin_row)
        return self.plain_column_sums(values) if weights is None else weighted_sums(self, values, weights, origin_row)

    def plain_column_sums(self, values: Array) -> tuple[Array, Array, Array]:
        rows, first = len(values), values[0].astype(DOUBLE)
        if values.itemsize not in (2, 4):
            return first, *self._power_sums(values, first)
        # float64 has digits to spare for these, so only columns far from zero need a subtraction for each value.
        plain, plain_squares = self._power_sums(values, None)
        sums = plain - rows * first
        squares = plain_squares - first * (plain + sums)
        far = np.flatnonzero(plain_squares - plain * plain / rows < plain_squares / MAX_CANCELLATION)
        if 4 * len(far) > len(first):
            return first, *self._power_sums(values, first)
        if len(far):
            sums[far], squares[far] = self._power_sums(values[:, far], first[far])
        return first, sums, squares

    def _power_sums(self, values: Array, origin: Array | None) -> tuple[Array, Array]:
        rows, width = values.shape
        sums, squares = np.zeros(width), np.zeros(width)
        # 256 squared differences of bytes stay below 2²⁴, so float32 is exact for them.
        dtype = SINGLE if values.itemsize == 1 else DOUBLE
        origin = None if origin is None else origin.astype(dtype, copy=False)

        def add(columns: slice) -> None:
            length = columns.stop - columns.start
            height = CACHED_BYTES // (dtype.itemsize * length)
            for strip in spans(rows, min(height, 256) if dtype == SINGLE else height):
                terms = self.buffer("sums", (strip.stop - strip.start, length), dtype)
                np.copyto(terms, values[strip, columns])
                if origin is not None:
                    terms -= origin[columns]
                sums[columns] += np.einsum("ij->j", terms)
                squares[columns] += np.einsum("ij,ij->j", terms, terms)

        self.each(add, even_spans(width, 1024), values.size)
        return sums, squares

    def dense(self, values: Array, rows: slice = slice(None)) -> Array:
        if rows != slice(None):  # SciPy would copy the whole block
            values = values[rows]
        return values.toarray() if is_sparse(values) else values

    def shifted(self, values: Array, shift: Array, dtype: DType) -> Array:
        out = self.buffer("shifted", values.shape, dtype)
        shift = shift.astype(exact_in(values.dtype, dtype), copy=False)

        def subtract(rows: slice) -> None:
            if values.dtype == dtype or shift.dtype != dtype:
                np.subtract(values[rows], shift, out=out[rows], casting="same_kind")
            else:  # two plain loops beat NumPy's buffered cast
                np.copyto(out[rows], values[rows])
                out[rows] -= shift

        self.each(subtract, spans(len(values), CACHED_BYTES // 4 // values.shape[1]), values.size)
        return out

    @staticmethod
    def matmul(left: Array, right: Array) -> Array:
        if left.dtype == DOUBLE or len(right) <= SINGLE_TERMS:
            return left @ right
        total = np.zeros((len(left), right.shape[1]))
        for run in even_spans(len(right), SINGLE_TERMS):
            total += left[:, run] @ right[run]
        return total.astype(SINGLE)

    @property
    def _needs_blas_threads(self) -> bool:
        """Whether a limit on BLAS would slow the passes, in which it holds too."""
        return self.allowance.threads_per_task > 1 or self.allowance.tasks == 1

    def without_blas_threads(self) -> AbstractContextManager[None]:
        return nullcontext() if self._needs_blas_threads else blas_limit(1)

    @contextmanager
    def iterating(self, step_flops: float) -> Iterator[None]:
        if step_flops > SHORT_STEP_FLOPS or self._needs_blas_threads:
            yield
            return
        with blas_limit(1), closing(Helpers(self._step_threads - 1)) as self._step_pool:
            try:
                yield
            finally:
                self._step_pool = None

    def dot(self, left: Array, right: Array, out: Array) -> None:
        def multiply(columns: slice) -> None:
            with self.activate(), blas_limit(1):
                np.matmul(left, right[:, columns], out=out[:, columns])

        shares, width = min(self._step_threads, out.size * len(right) // SHARED_SIZE), out.shape[1]
        if self._step_pool and shares > 1:
            self._step_pool.share(multiply, even_spans(width, -(-width // shares)))
        else:
            np.dot(left, right, out=out)

    def symmetric_sum(self, order: int) -> SymmetricSum:
        return _TiledSum(self, order)

    def leading_eigh(self, matrix: Array, count: int, reach: float = 0.0) -> tuple[Array, Array]:
        order = len(matrix)
        if self._pays_to_stage(order, count, reach):
            from gpu_pca.backends.cpu.lapack import staged_eigh

            with _scipy_alone(order):
                return staged_eigh(matrix, count, reach)
        values, vectors = np.linalg.eigh(matrix)
        return values[::-1].copy(), vectors.T[::-1][:count].copy()

    def tridiagonal_eigh(self, diagonal: Array, beside: Array) -> tuple[Array, Array]:
        """Return all the eigenvalues of a tridiagonal matrix, descending, and its eigenvectors as rows."""
        if len(diagonal) > 1 and self.first_staged_order <= max(len(diagonal), FIRST_STAGED_ORDER):
            from scipy.linalg import eigh_tridiagonal

            with _scipy_alone(len(diagonal)):
                values, vectors = eigh_tridiagonal(diagonal, beside, check_finite=False)
        else:
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        return values[::-1], vectors.T[::-1]

    def _pays_to_stage(self, order: int, count: int, reach: float) -> bool:
        if not self.first_staged_order <= order <= LAST_STAGED_ORDER:
            return False
        if STAGED_ORDER <= order < THREADED_ORDER:
            return bool(reach) or 2 * count <= order
        return 7 * count <= order

    def buffer(self, purpose: str, shape: tuple[int, ...], dtype: DType) -> Array:
        """This slot's reused memory for a purpose. The threads among which `each` shares work have their own."""
        size = shape[0] * shape[1] * dtype.itemsize
        held, key = self._buffers, (purpose, threading.get_ident() if self._pool else 0)
        if key not in held or held[key].size < size:
            held.pop(key, None)
            held[key] = np.empty(size, np.uint8)
        return held[key][:size].view(dtype).reshape(shape)

    @property
    def helpers(self) -> int:
        """The threads among which this task may share its work."""
        return self.allowance.threads if self._pool else 1

    def each(self, work: Callable[[Item], None], items: Sequence[Item], values: int) -> None:
        """Elementwise work on `values` values. A lone task shares it out, or the cores would wait for it."""
        shares = min(self.helpers, len(items), 2 * values // CACHED_BYTES)

        def run(share: slice) -> None:
            with self.activate():
                for item in items[share]:
                    work(item)

        self.share(run, spans(len(items), -(-len(items) // max(1, shares))))

    def share(self, work: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Do the work for each item: on this thread and, in a lone task, on its helpers too."""
        if self._pool and len(items) > 1:
            self._pool.share(work, items)
            return
        for item in items:
            work(item)


def _scipy_alone(order: int) -> AbstractContextManager[None]:
    """Keep a solve from waking the threads of SciPy's own BLAS, which would spin beside NumPy's."""
    return blas_limit(1) if order > UNTHREADED_ORDER and not is_blas_alone() else nullcontext()


class _TiledSum:
    """Only the tiles on and below the diagonal are computed."""

    def __init__(self, backend: CpuBackend, order: int) -> None:
        self.backend = backend
        self.total = np.zeros((order, order))
        self.edges = even_spans(order, TILE_ORDER)

    def add(self, terms: Array, negate: bool = False) -> None:
        combine = np.subtract if negate else np.add
        for run in even_spans(len(terms), SINGLE_TERMS if terms.dtype == SINGLE else len(terms)):
            for number, rows in enumerate(self.edges):
                for columns in self.edges[: number + 1]:
                    self._update(self.total[rows, columns], combine, terms[run, rows].T, terms[run, columns])

    def _update(self, tile: Array, combine: Callable[..., None], left: Array, right: Array) -> None:
        product = np.matmul(left, right, out=self.backend.buffer("tile", tile.shape, left.dtype))
        self.backend.each(lambda s: combine(tile[s], product[s], out=tile[s]), spans(len(tile), 512), tile.size)

    def add_bytes(self, values: Array, gram: bool) -> Array:
        sums = np.zeros(values.shape[1])
        terms = min(EXACT_TERMS, self.backend.allowance.work_bytes // (4 * len(self.total)))
        for run in even_spans(values.shape[1 if gram else 0], terms):
            columns = run if gram else slice(None)
            z = self._cast(values[:, run] if gram else values[run])
            for rows in spans(len(z), 1 << 17):
                sums[columns] += np.ones(rows.stop - rows.start, SINGLE) @ z[rows]
            self.add(z.T if gram else z)
        return sums

    def _cast(self, values: Array) -> Array:
        out = self.backend.buffer("shifted", values.shape, SINGLE)
        shift = byte_shift(values.dtype)

        def cast(rows: slice) -> None:
            np.copyto(out[rows], (values[rows] ^ shift).view(np.int8))

        self.backend.each(cast, spans(len(values), CACHED_BYTES // 4 // values.shape[1]), values.size)
        return out

    def result(self) -> Array:
        for number, rows in enumerate(self.edges):
            for columns in self.edges[:number]:
                self.total[columns, rows] = self.total[rows, columns].T
        return self.total


def weighted_sums(backend: Backend, values: Array, weights: Array, origin_row: int) -> tuple[Array, Array, Array]:
    origin = values[origin_row].astype(DOUBLE)
    sums, squares = np.zeros((2, len(origin)))
    for rows in even_spans(len(values), backend.allowance.work_bytes // origin.nbytes):
        deviations = backend.shifted(values[rows], origin, DOUBLE)
        sums += weights[rows] @ deviations
        deviations *= deviations
        squares += weights[rows] @ deviations
    return origin, sums, squares


def sparse_sums(values: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
    rows, width = values.shape
    if not values.nnz:  # `bincount` would return integers
        return np.zeros(width), np.zeros(width), np.zeros(width)
    is_full = np.bincount(values.indices, minlength=width) == rows
    origin = np.where(is_full, values[origin_row : origin_row + 1].toarray()[0].astype(DOUBLE), 0.0)
    deviations = values.data - origin[values.indices]
    weighted = deviations if weights is None else deviations * np.repeat(weights, np.diff(values.indptr))
    sums, squares = (np.bincount(values.indices, terms, width) for terms in (weighted, weighted * deviations))
    return origin, sums, squares

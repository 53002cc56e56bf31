"""The interface behind which NumPy and CuPy do the arithmetic, and the products that both form a strip at a time.

It knows no files, no Dask and no solver.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType, even_spans, is_sparse
from gpu_pca.io.source import Batch, Block

# A GPU adds the terms of a float32 product one after another. On data with few distinct values they all round the
# same way: in a simulation, by up to 4e-6 over 256 terms and 3e-5 over 2,048. So a symmetric sum takes this many.
GPU_SINGLE_TERMS = 256
# Up to this order, one such product cannot fill a card or pay for its launch, so many are made in one call.
LARGEST_STACKED_ORDER = 1024


@dataclass(frozen=True)
class Hardware:
    """What the planner needs to know of a device. Rates are rough: only their ratios decide anything."""

    device: str  # "cpu", or "cuda:0"
    # Operations a second in large matrix products.
    single_rate: float
    double_rate: float
    exact_rate: float  # on 8-bit data
    # Values a second that are brought from host memory, shifted and cast.
    feed_rate: float
    # The size of block, as stored, from which the device runs at full speed.
    block_bytes: int
    # What a job may use of the device's own memory. None where that is the host's memory.
    memory: int | None = None
    # Operations a second in products of 16-bit values: float16 on tensor cores, or fixed point on a CPU. Or zero.
    half_rate: float = 0.0
    # Bytes a second that kernels read or write in the device's own memory. On a CPU, `feed_rate` covers that.
    bandwidth: float = float("inf")
    # The largest order that `Backend.leading_eigh` takes, however much memory there is.
    largest_eigh: int = sys.maxsize
    # The card is the one of scripts/emulate-gpu, which is no GPU.
    emulated: bool = False
    # Operations a second in products with the stored values of a CSR block, as a share of the dense rate.
    sparse_share: float = 1 / 12
    unified: bool = False  # the GPU has no memory of its own, so `memory` comes out of the host's
    kernels: str = ""  # what does a CPU's arithmetic, for the plan

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    def sharing(self, free: int) -> tuple["Hardware", int]:
        """Divide the host's free memory. Returns the device with its part, and what is left for the host."""
        if not self.unified:
            return self, free
        own = min(self.memory or 0, 3 * free // 4)
        return replace(self, memory=own), free - own


@dataclass(frozen=True)
class Allowance:
    """The share of the machine that a plan gives to a backend."""

    tasks: int  # folds that run at once
    threads: int  # host threads, for all tasks together
    read_ahead: int  # blocks that one `feed` may hold on the host beside the one it has handed out
    work_bytes: int  # for the buffer of `shifted`, in each task
    resident_bytes: int = 0  # device memory in which blocks may stay between passes

    @property
    def threads_per_task(self) -> int:
        return max(1, self.threads // self.tasks)


class Standardised(NamedTuple):
    """√weights · (values − shift) / scale in `dtype`, for dense values. A product with it never forms it whole.

    `shift` is as for `Backend.shifted`.
    """

    values: Array
    shift: Array
    dtype: DType
    scale: Array | None = None
    weights: Array | None = None

    def part(self, rows: slice, columns: slice) -> "Standardised":
        scale = None if self.scale is None else self.scale[columns]
        weights = None if self.weights is None else self.weights[rows]
        return Standardised(self.values[rows, columns], self.shift[columns], self.dtype, scale, weights)


class ProductSum(Protocol):
    """A running float64 sum of vectors · Σ weight · (x − shift)ᵀ(x − shift), over dense or CSR blocks."""

    total: Array  # may be added to at any time, and is complete after `result`

    def add(self, values: Array, shift: Array, weights: Array | None) -> None: ...

    def result(self) -> Array: ...


class SymmetricSum(Protocol):
    """A running float64 sum of AᵀA over matrices A of `order` columns."""

    def add(self, terms: Array, negate: bool = False) -> None:
        """Add or subtract AᵀA, in A's precision, for a result of `shifted`, its transpose, or a float64 array."""

    def add_bytes(self, values: Array, gram: bool) -> Array:
        """With Z = values − byte_shift(dtype), add ZᵀZ, or ZZᵀ if `gram`, without any rounding.

        Returns the exact sums of Z's columns, as float64.
        """

    def result(self) -> Array:
        """Return the whole symmetric matrix. The caller owns it, and the sum is not used again."""


class HalfSum(SymmetricSum, Protocol):
    def add_halves(self, values: Array, shift: Array, units: Array, weights: Array | None) -> None:
        """Add Σ weight · (x − shift)ᵀ(x − shift) over the rows x, to about three digits.

        Each √weight · (x − shift) is rounded to float16 in `units`, powers of two that must bring it within 2¹⁵.
        """


# From 8-bit values and a shift to strips of columns, each with left · (values − shift) in float64.
ByteMultiplier: TypeAlias = Callable[[Array, Array], Iterator[tuple[slice, Array]]]


def byte_shift(dtype: DType) -> int:
    """Return the shift that brings 8-bit values into [−128, 127]."""
    return 128 if dtype.kind == "u" else 0


class Backend(ABC):
    """One job's use of one device. Several threads share it, each inside `activate`."""

    xp: Any  # numpy or cupy
    hardware: Hardware
    allowance: Allowance
    uses_callers_pool = False  # a GPU's arrays come from the caller's allocator, and under no limit of ours
    notes: list[str]  # lines for the fit report, such as a fast path that failed its check

    @abstractmethod
    def job(self, allowance: Allowance) -> AbstractContextManager[None]:
        """Take up an allowance; on leaving, free every buffer, thread and resident block."""

    def slot(self) -> "Backend":
        """Return a backend for one task at a time, on any thread, with buffers of its own. It lasts for the job."""
        return self

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Prepare the calling thread for arithmetic. It nests; on leaving, the queued work is done."""

    @abstractmethod
    def feed(self, blocks: Iterable[Block]) -> Iterator[Batch]:
        """Read blocks and yield them in order, with values and weights on the device, in the stored dtype.

        A batch is valid until the next one is asked for. Batches without rows are yielded too.
        """

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return the array on the device: itself, if it is there already."""

    @abstractmethod
    def check_finite(self, array: Array) -> None:
        """Raise NonFiniteError for a NaN or an infinity: at once, or on leaving `activate` to avoid a wait."""

    @abstractmethod
    def column_sums(self, values: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        """Return an origin, then the weighted column sums of D and of D², where D = values − origin; all in float64.

        The origin is the given row, which is 0 unless there are weights. In a CSR block, it is zero in each column
        that has an implicit zero.
        """

    @abstractmethod
    def dense(self, values: Array, rows: slice = slice(None)) -> Array:
        """Return consecutive rows of a block as a dense array: a view, unless the block is sparse."""

    @abstractmethod
    def shifted(self, values: Array, shift: Array, dtype: DType) -> Array:
        """Return values − shift as `dtype`, in a buffer that the thread's next call reuses.

        `shift` is a float64 row that `exact_in(values.dtype, dtype)` can hold. The subtraction is done in that
        type and the cast afterwards, so a large offset costs no digits.
        """

    @abstractmethod
    def matmul(self, left: Array, right: Array) -> Array:
        """Return left @ right for two matrices of one float dtype, in its full precision."""

    @abstractmethod
    def symmetric_sum(self, order: int) -> SymmetricSum: ...

    def add_products(self, total: SymmetricSum, block: Standardised, gram: bool) -> None:
        """Add blockᵀ·block to one of this backend's sums, or block·blockᵀ if `gram`."""
        if gram:
            for _, strip in column_strips(self, block):
                total.add(strip.T)
        else:
            for rows in _strips(self, len(block.values), block.values.shape[1], block.dtype):
                total.add(_formed(self, block.part(rows, slice(None))))

    def project(self, block: Standardised, vectors: Array) -> Array:
        """Return block · vectorsᵀ, for a few rows of any float dtype."""
        scores = None
        for columns, strip in column_strips(self, block):
            part = self.matmul(strip, vectors[:, columns].astype(block.dtype, copy=False).T)
            scores = part if scores is None else self.xp.add(scores, part, dtype=DOUBLE)
        return scores

    def project_into(self, out: Array, block: Standardised, vectors: Array, start: Array) -> None:
        """Set each row of `out`, which is of float64 or of the block's dtype, to `start` plus its projection."""
        self.xp.add(self.project(block, vectors), start, out=out, casting="same_kind")

    def combine(self, left: Array, block: Standardised) -> Iterator[tuple[slice, Array]]:
        """Yield left · block, for a few rows of the block's dtype, in strips of columns."""
        return ((columns, self.matmul(left, strip)) for columns, strip in column_strips(self, block))

    def product_sum(self, vectors: Array, dtype: DType, scaled: bool = False) -> ProductSum:
        """Start a sum for float64 rows, with products in `dtype`. If `scaled`, small entries matter as much as any."""
        return StripProductSum(self, vectors, dtype)

    def iterating(self, step_flops: float) -> AbstractContextManager[None]:
        """Prepare for a solver that takes turns with its passes, and does this much float64 work between them."""
        return nullcontext()

    def without_blas_threads(self) -> AbstractContextManager[None]:
        """Keep BLAS to one thread, unless this backend's passes need its threads."""
        return nullcontext()

    def dot(self, left: Array, right: Array, out: Array) -> None:
        """Set out = left · right in float64, for a solver's own steps."""
        self.xp.dot(left, right, out=out)

    def sum_of_squares(self, matrix: Array) -> float:
        """Sum the squared entries of a contiguous float64 matrix, with no temporary of its size."""
        entries = matrix.ravel("K")
        return float(entries @ entries)

    def half_sum(self, order: int) -> HalfSum | None:
        """Start a sum of rounded products; or return None, on a device that has no fast float16 products."""
        return None

    def add_rounded(self, total: SymmetricSum, block: Standardised, seed: int) -> Array | None:
        """Add blockᵀ·block from values that are each rounded up or down at random, with no bias.

        Returns the largest step of that rounding in each column; or None, from a device that has no such products and
        has used the block's dtype.
        """
        self.add_products(total, block, gram=False)
        return None

    def byte_multiplier(self, left: Array, dtype: DType) -> ByteMultiplier | None:
        """Return a multiplier by float64 rows, as accurate as `dtype`; or None where `combine` is as fast."""
        return None

    @abstractmethod
    def leading_eigh(self, matrix: Array, count: int, reach: float = 0.0) -> tuple[Array, Array]:
        """Return the largest eigenvalues, descending and on the host, and `count` vectors as rows, by a dense method.

        Where the method finds all the values, all are returned. With a `reach`, the vectors may end with the first
        whose value takes their sum past it.
        """


def exact_in(stored: DType, working: DType) -> DType:
    """Return the float type in which stored values are shifted: `working`, unless that would round them."""
    return np.promote_types(stored, working)


class StripProductSum:
    def __init__(self, backend: Backend, vectors: Array, dtype: DType) -> None:
        self.backend, self.vectors = backend, vectors.astype(dtype, copy=False)
        self.total = backend.xp.zeros(vectors.shape)

    def add(self, values: Array, shift: Array, weights: Array | None) -> None:
        (self._add_sparse if is_sparse(values) else self._add_dense)(values, shift, weights)

    def result(self) -> Array:
        return self.total

    def _add_dense(self, values: Array, shift: Array, weights: Array | None) -> None:
        """Add a dense block. One too wide for the work buffer is shifted twice."""
        backend, vectors, dtype = self.backend, self.vectors, self.vectors.dtype
        strips = _strips(backend, values.shape[1], len(values), dtype)
        scores = backend.xp.zeros((len(vectors), len(values)))
        for columns in strips:
            shifted = backend.shifted(values[:, columns], shift[columns], dtype)
            # OpenBLAS is faster with the block on the left, but on several threads its scratch then grows with it.
            if len(shifted) <= shifted.shape[1]:
                scores += backend.matmul(shifted, vectors[:, columns].T).T
            else:
                scores += backend.matmul(vectors[:, columns], shifted.T)
        if weights is not None:
            scores *= weights
        scores = scores.astype(dtype, copy=False)
        for columns in reversed(strips):
            if columns is not strips[-1]:  # the last strip is still in the buffer
                shifted = backend.shifted(values[:, columns], shift[columns], dtype)
            self.total[:, columns] += backend.matmul(scores, shifted)

    def _add_sparse(self, values: Array, shift: Array, weights: Array | None) -> None:
        """Add a CSR block. The shift is applied to the products and not to the values, so the block stays sparse."""
        vectors, dtype = self.vectors, self.vectors.dtype
        values = values if values.dtype == dtype else values.astype(dtype)
        scores = values @ vectors.T - vectors.astype(DOUBLE, copy=False) @ shift
        if weights is not None:
            scores *= weights[:, None]
        scores = scores.astype(dtype, copy=False)
        self.total += (values.T @ scores).T
        self.total -= scores.sum(axis=0, dtype=DOUBLE)[:, None] * shift


def column_strips(backend: Backend, block: Standardised) -> Iterator[tuple[slice, Array]]:
    """Yield the block's values, in strips of columns that share one buffer."""
    for columns in _strips(backend, block.values.shape[1], len(block.values), block.dtype):
        yield columns, _formed(backend, block.part(slice(None), columns))


def _strips(backend: Backend, length: int, width: int, dtype: DType) -> list[slice]:
    """Cut `length` lines of `width` values into strips that fit the backend's work buffer."""
    return even_spans(length, backend.allowance.work_bytes // (width * dtype.itemsize))


def _formed(backend: Backend, block: Standardised) -> Array:
    values = backend.shifted(block.values, block.shift, block.dtype)
    if block.scale is not None:
        values /= block.scale.astype(block.dtype)
    if block.weights is not None:
        values *= backend.xp.sqrt(block.weights).astype(block.dtype)[:, None]
    return values

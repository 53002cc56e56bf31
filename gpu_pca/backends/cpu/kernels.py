"""Calls into kernels/cpu/, and the choice of its variant. ctypes releases the interpreter lock for each call."""

import ctypes
import mmap
import os
import platform
import sys
import threading
from collections import deque
from dataclasses import dataclass
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, spans
from gpu_pca.backends.base import exact_in
from gpu_pca.backends.cpu.variants import VARIANTS, Variant, source_digest
from gpu_pca.errors import InputError

# As the `dtype` of a product: exact sums of signed bytes, or of unsigned ones less 128.
BYTES: DType = np.dtype(np.int8)
# As in kernels/cpu/.
SPARSE_ROW_BYTES, CACHE_LINE, DIGITS, BLOCK_LANES, BLOCK_DEPTH = 256, 64, 3, 1024, 256
SPARE_SCRATCH = 3  # of threads that have ended, at about 2 MB each
SETTING = "GPU_PCA_KERNELS"
_REBUILD = "Install gpu-pca again, with g++ or clang++ on PATH"


class Operand(NamedTuple):
    """(values − shift) / scale · factor, which a product sums along `summed_axis`. It is never formed whole."""

    values: Array
    summed_axis: int = 0
    shift: Array | None = None  # for each column
    scale: Array | None = None  # for each column
    factor: Array | None = None  # for each row

    @property
    def depth(self) -> int:
        return int(self.values.shape[self.summed_axis])

    @property
    def lanes(self) -> int:
        return int(self.values.shape[1 - self.summed_axis])

    def part(self, lanes: slice, depth: slice) -> "Operand":
        rows, columns = (depth, lanes) if self.summed_axis == 0 else (lanes, depth)
        shift = None if self.shift is None else self.shift[columns]
        scale = None if self.scale is None else self.scale[columns]
        factor = None if self.factor is None else self.factor[rows]
        return Operand(self.values[rows, columns], self.summed_axis, shift, scale, factor)


@dataclass(frozen=True)
class FixedPoint:
    """Rows as whole multiples of a unit each, in 24 bits. As the left operand, they multiply `BYTES` exactly."""

    digits: Array  # int8: for each row, `DIGITS` rows of base 256, the lowest first
    units: Array

    @classmethod
    def nearest(cls, rows: Array) -> "FixedPoint":
        (count, length), largest = rows.shape, 127 * 0x010101
        digits, units = np.empty((count, DIGITS, length), np.int8), np.empty(count)
        for few in spans(count, (1 << 15) // length):
            units[few] = np.maximum(abs(rows[few]).max(axis=1), 1e-300) / largest
            whole = np.rint(rows[few] / units[few, None]).astype(np.int32)
            # With 128 added to each digit none is negative, so the digits are the number's bytes.
            whole += 0x808080
            whole ^= 0x808080
            for place in range(DIGITS):
                digits[few, place] = whole >> 8 * place
        return cls(digits.reshape(-1, length), units)

    def __matmul__(self, vector: Array) -> Array:
        """Multiply by a vector, in float64."""
        by_digit = np.einsum("ij,j->i", self.digits, vector).reshape(-1, DIGITS)
        return self.units * (by_digit @ 256.0 ** np.arange(DIGITS))

    @property
    def depth(self) -> int:
        return int(self.digits.shape[1])

    @property
    def lanes(self) -> int:
        return len(self.units)

    def part(self, lanes: slice, depth: slice) -> "FixedPoint":
        return FixedPoint(self.digits[DIGITS * lanes.start : DIGITS * lanes.stop, depth], self.units[lanes])


class _Operand(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "row_stride", "column_stride")),
        *((name, ctypes.c_int64) for name in ("kind", "item_bytes", "summed_axis")),
        *((name, ctypes.c_void_p) for name in ("shift", "scale", "factor")),
    )


class _Result(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("stride", ctypes.c_int64),
        ("sign", ctypes.c_double),
        ("diagonal", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("units", ctypes.c_void_p),
        ("run", ctypes.c_int64),
        ("start", ctypes.c_void_p),
        ("item_bytes", ctypes.c_int64),
    )


class _SparseRows(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "columns", "pointers", "weights")),
        *((name, ctypes.c_int64) for name in ("count", "width", "value_bytes", "column_bytes")),
    )


class _SparseProduct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("vectors", "result", "shift_scores", "score_sums", "scratch")),
        ("used_bytes", ctypes.c_int64),
    )


def sparse_groups(vectors: Array) -> Array:
    """Zeros for these rows as the sparse kernel takes them: by group, then by column, then by vector."""
    (count, width), dtype = vectors.shape, vectors.dtype
    groups = -(-count * dtype.itemsize // SPARSE_ROW_BYTES)
    memory = np.zeros(groups * width * SPARSE_ROW_BYTES + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: len(memory) - CACHE_LINE].view(dtype).reshape(groups, width, -1)


class _Scratch:
    """Memory that is taken from the `spare` ones if it can be, since new pages take longer than a small product."""

    def __init__(self, size: int, spare: deque[Array]) -> None:
        self.spare = spare
        try:
            self.memory = spare.pop()
        except IndexError:  # mapped, since malloc would keep it resident after the thread
            self.memory = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        self.address = self.memory.ctypes.data

    def __del__(self) -> None:
        self.spare.append(self.memory)


class Kernels:
    """One variant's library. Every shape is checked here, since the library trusts what it is given."""

    def __init__(self, library: ctypes.CDLL, variant: Variant) -> None:
        self.variant = variant
        self._library = library
        self._products = {
            SINGLE: library.add_single_product,
            DOUBLE: library.add_double_product,
            BYTES: library.add_byte_product,
        }
        library.scratch_bytes.restype = ctypes.c_int64
        self._scratch_bytes = library.scratch_bytes()
        self._local = threading.local()
        self._spare_scratch: deque[Array] = deque(maxlen=SPARE_SCRATCH)

    def add_product(
        self,
        total: Array,
        left: Operand | FixedPoint,
        right: Operand,
        dtype: DType,
        sign: float = 1.0,
        diagonal: int | None = None,
        short_runs: bool = False,
    ) -> None:
        """total += sign · leftᵀ·right, multiplied in `dtype` and summed in float64.

        With a `diagonal`, the entries (i, j) for which j > i + diagonal are left undefined. `short_runs` halves the
        number of terms that are summed in `dtype`, and so the worst case of their rounding.
        """
        if not _has_product(total, left, right):
            return
        reach = right.lanes if diagonal is None else diagonal
        units = None
        if isinstance(left, FixedPoint):
            if len(left.digits) != DIGITS * len(total) or dtype != BYTES or diagonal is not None:
                raise ValueError("fixed-point rows need all their digits, and a whole product with bytes")
            units = _vector(sign * left.units, len(total), DOUBLE)
            left = Operand(left.digits, summed_axis=1)
        run, described = BLOCK_DEPTH >> short_runs, _described(left, dtype)
        result = self._result(total, reach, sign, units, run)
        self._products[dtype](described, described if right is left else _described(right, dtype), result)

    def set_product(self, out: Array, left: Operand, right: Operand, dtype: DType, start: Array) -> None:
        """Set each row of `out` to `start` plus that of leftᵀ·right. `out` is of float64, or of `dtype`."""
        if not _has_product(out, left, right, out.dtype if out.dtype == dtype else DOUBLE):
            out[...] = start
            return
        start = _vector(start, right.lanes, out.dtype)
        result = self._result(out, right.lanes, start=start)
        self._products[dtype](_described(left, dtype), _described(right, dtype), result)

    def add_rounded_product(self, total: Array, left: Operand, right: Operand | None, seed: int) -> Array:
        """Add leftᵀ·right, or else the lower triangle of leftᵀ·left, from values rounded at random to 16 bits.

        Returns the largest step of that rounding in each row of `total`, and then in each column.
        """
        if max(total.shape) > BLOCK_LANES:
            raise ValueError(f"a rounded product has at most {BLOCK_LANES} rows and columns")
        steps = np.zeros(sum(total.shape))
        if _has_product(total, left, right or left):
            result = self._result(total, right.lanes if right else 0)
            operands = _described(left, SINGLE), right and _described(right, SINGLE)
            others = result, ctypes.c_uint64(seed), ctypes.c_void_p(steps.ctypes.data)
            self._library.add_rounded_product(*operands, *others)
        return steps

    def add_sparse_product(
        self,
        matrix: Array,
        rows: slice,
        weights: Array | None,
        count: int,
        vectors: Array,
        sums: Array,
        shift_scores: Array,
        score_sums: Array,
    ) -> None:
        """Add XᵀS to `sums`, for some rows X of a canonical CSR matrix and S = weights · (X·vectors − shift_scores).

        The columns of S are added to `score_sums`. `vectors` and `sums` are each one of the `sparse_groups`, and
        hold `count` vectors.
        """
        _check_group(vectors, shift_scores, matrix.shape[1])
        _check_group(sums, score_sums, matrix.shape[1])
        arrays = vectors, sums, shift_scores, score_sums
        task = _SparseProduct(*map(_address, arrays), self._scratch(), count * vectors.itemsize)
        described = _described_rows(matrix, rows, weights)
        self._library.add_sparse_product(described, ctypes.byref(task), ctypes.c_int64(vectors.itemsize))

    def sparse_power_sums(self, matrix: Array, weights: Array | None, origin: Array) -> Array:
        """Return each column's count of stored values, and their weighted sums of value − origin and its square."""
        origin, sums = _vector(origin, matrix.shape[1], DOUBLE), np.zeros((matrix.shape[1], 3))
        described = _described_rows(matrix, slice(0, matrix.shape[0]), weights)
        self._library.add_sparse_power_sums(described, *(ctypes.c_void_p(_address(array)) for array in (origin, sums)))
        return sums

    def move_sparse_sums(self, sums: Array, score_sums: Array, shift: Array, total: Array) -> None:
        """total += sumsᵀ − score_sumsᵀ·shift, for as many vectors as `total` has rows. Both sums become zero."""
        _check_group(sums, score_sums, total.shape[1])
        if total.dtype != DOUBLE or not total.flags.carray or len(total) > len(score_sums):
            raise ValueError("the total must be a contiguous float64 array, with no more rows than the group")
        arrays = sums, score_sums, _vector(shift, len(sums), DOUBLE), total
        sizes = map(ctypes.c_int64, (*total.shape, sums.itemsize))
        self._library.move_sparse_sums(*(ctypes.c_void_p(_address(array)) for array in arrays), *sizes)

    def _result(
        self,
        values: Array,
        reach: int,
        sign: float = 1.0,
        units: Array | None = None,
        run: int = BLOCK_DEPTH,
        start: Array | None = None,
    ) -> Any:
        """Return a pointer to the result's C structure. The caller keeps the arrays alive."""
        size, scratch = values.itemsize, self._scratch()
        layout = values.ctypes.data, values.strides[0] // size
        return ctypes.byref(_Result(*layout, sign, reach, scratch, _address(units), run, _address(start), size))

    def _scratch(self) -> int:
        """The address of this thread's memory for packed blocks, which it gives up when it ends."""
        if not hasattr(self._local, "scratch"):
            self._local.scratch = _Scratch(self._scratch_bytes, self._spare_scratch)
        return int(self._local.scratch.address)

    def power_sums(self, values: Array, origin: Array) -> Array:
        """Two float64 rows: the column sums of values − origin, and those of its squares."""
        sums = np.zeros((2, values.shape[1]))
        if values.size:
            operand = _described(Operand(values, shift=origin), DOUBLE)
            self._library.add_power_sums(operand, *(ctypes.c_void_p(row.ctypes.data) for row in sums))
        return sums

    def byte_sums(self, values: Array) -> Array:
        """The exact column sums of signed bytes, or of unsigned ones less 128."""
        sums = np.zeros(values.shape[1])
        if values.size:
            self._library.add_byte_sums(_described(Operand(values), BYTES), ctypes.c_void_p(sums.ctypes.data))
        return sums

    def mirror(self, matrix: Array) -> None:
        """Copy the lower triangle onto the upper one."""
        if matrix.dtype != DOUBLE or not matrix.flags.carray or matrix.shape != (len(matrix),) * 2:
            raise ValueError("only a square, contiguous float64 matrix can be mirrored")
        self._library.mirror(ctypes.c_void_p(matrix.ctypes.data), ctypes.c_int64(len(matrix)))


def _has_product(total: Array, left: Operand | FixedPoint, right: Operand, dtype: DType = DOUBLE) -> bool:
    """Tell whether there is anything to add to `total`, and refuse one that does not suit the operands."""
    if total.shape != (left.lanes, right.lanes) or left.depth != right.depth:
        shapes = f"{left.depth, left.lanes} and {right.depth, right.lanes}"
        raise ValueError(f"{shapes} give no product of shape {total.shape}")
    if not total.size or not left.depth:
        return False
    if total.dtype != dtype or not total.flags.behaved or (total.shape[1] > 1 and total.strides[1] != total.itemsize):
        raise ValueError(f"the total must be a writable {dtype} array with contiguous rows")
    return True


def _described(operand: Operand, dtype: DType) -> Any:
    """A pointer to the operand's C structure, which keeps the arrays that it points to alive."""
    values = operand.values
    if values.dtype.kind not in "buif" or (dtype == BYTES and values.itemsize != 1):
        raise TypeError(f"the kernels cannot read {values.dtype} as {dtype}")
    if values.itemsize > 8:
        values = values.astype(DOUBLE)
    elif not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    rows, columns = values.shape
    vectors = (
        _vector(operand.shift, columns, exact_in(values.dtype, dtype)),
        _vector(operand.scale, columns, dtype),
        _vector(operand.factor, rows, dtype),
    )
    # Booleans are 0 and 1, and so have no offset.
    kind = "i" if values.dtype.kind == "b" else values.dtype.kind
    layout = (rows, columns, *values.strides, ord(kind), values.itemsize, operand.summed_axis)
    described = _Operand(_address(values), *layout, *map(_address, vectors))
    described.arrays = (values, vectors)
    return ctypes.byref(described)


def _described_rows(matrix: Array, rows: slice, weights: Array | None) -> Any:
    pointers = matrix.indptr[rows.start : rows.stop + 1].astype(np.int64)
    entries = slice(pointers[0], pointers[-1])
    values = np.require(matrix.data[entries], exact_in(matrix.dtype, SINGLE), ("C", "A"))
    columns = np.require(matrix.indices[entries], None, ("C", "A"))
    pointers -= pointers[0]
    # SciPy does not check these when a matrix is made from its arrays. Read as unsigned, a negative one is large.
    outside = columns.view(f"u{columns.itemsize}").max(initial=0) >= matrix.shape[1]
    if outside or (np.diff(pointers) < 0).any() or not len(values) == len(columns) == pointers[-1]:
        raise InputError("The sparse matrix has indices outside its shape. Build it again, with the right shape.")
    arrays = values, columns, pointers, _vector(None if weights is None else weights[rows], len(pointers) - 1, DOUBLE)
    sizes = len(pointers) - 1, matrix.shape[1], values.itemsize, columns.itemsize
    described = _SparseRows(*map(_address, arrays), *sizes)
    described.arrays = arrays
    return ctypes.byref(described)


def _address(array: Array | None) -> int | None:
    return None if array is None else int(array.ctypes.data)


def _check_group(group: Array, lanes: Array, width: int) -> None:
    is_packed = group.flags.carray and group.ctypes.data % CACHE_LINE == 0 and group.dtype in (SINGLE, DOUBLE)
    fits = group.shape == (width, SPARSE_ROW_BYTES // group.itemsize) and lanes.shape == group.shape[1:]
    if not (is_packed and fits and lanes.dtype == DOUBLE and lanes.flags.carray):
        raise ValueError("the vectors and their sums must come from sparse_groups")


def _vector(vector: Array | None, length: int, dtype: DType) -> Array | None:
    if vector is None:
        return None
    if vector.shape != (length,):
        raise ValueError(f"{length} coefficients are needed, not {vector.shape}")
    return vector if vector.dtype == dtype and vector.flags.carray else np.array(vector, dtype, order="C")


class Choice(NamedTuple):
    kernels: Kernels | None  # None where NumPy and BLAS do the work
    description: str


class _Unavailable(Exception):
    """Says why, in a clause."""


def chosen_kernels() -> Choice:
    return _choose(os.environ.get(SETTING, "").strip().lower() or "auto")


@cache
def _choose(asked: str) -> Choice:
    if asked == "blas":
        return Choice(None, f"BLAS, since {SETTING}=blas")
    if asked != "auto" and asked not in VARIANTS:
        raise InputError(f"{SETTING} is {asked!r}. Set it to auto, blas, {', '.join(VARIANTS)}, or unset it.")
    try:
        kernels = _fastest() if asked == "auto" else _load(asked)
    except _Unavailable as problem:
        if asked != "auto":
            raise InputError(f"{SETTING}={asked} cannot be used, since {problem}. Or unset {SETTING}.") from None
        return Choice(None, f"BLAS, since {problem}")
    return Choice(kernels, f"native {kernels.variant.title}")


def _fastest() -> Kernels:
    """A compiler may have been too old for the best variant that the processor runs."""
    *faster, slowest = VARIANTS
    for name in faster:
        try:
            return _load(name)
        except _Unavailable:
            continue
    return _load(slowest)


def _load(name: str) -> Kernels:
    if platform.machine() != "x86_64" or sys.platform == "win32":
        raise _Unavailable("the native kernels are for x86-64 processors under Linux or macOS")
    runs = _library("processor")[f"runs_{name}"]
    runs.restype = ctypes.c_bool
    if not runs():
        raise _Unavailable(f"this processor lacks {VARIANTS[name].title}")
    return Kernels(_library(name), VARIANTS[name])


@cache
def _library(name: str) -> ctypes.CDLL:
    path = Path(__file__).with_name(f"_{name}{EXTENSION_SUFFIXES[0]}")
    if not path.exists():
        raise _Unavailable(f"the native kernels were not built. {_REBUILD}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise _Unavailable(f"the native kernels do not load ({error}). {_REBUILD}") from None
    library.source_digest.restype = ctypes.c_uint64
    if library.source_digest() != source_digest():
        raise _Unavailable(f"the native kernels were built from other sources. {_REBUILD}")
    return library

"""Our own kernels: those in kernels/cuda, and those for CSR blocks.

`PlainKernels` and `PlainSparse` state in CuPy what they compute. CuPy's routines are avoided where they cost more than
the work: `toarray` copies and sorts the matrix, and `bincount` takes gigabytes of scratch for a million columns.
"""

from functools import cache
from typing import Any

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array
from gpu_pca.backends.base import byte_shift, exact_in
from gpu_pca.backends.cuda.driver import kernel_source
from gpu_pca.backends.cuda.memory import is_column_major, strides
from gpu_pca.backends.cuda.paths import PlainKernels, PlainSparse

THREADS = 256
# Enough threads to fill the largest card. A constant, so that sums come out the same on every card.
REDUCING_THREADS = 1 << 18
ROWS_PER_LANE = 128
LANES_PER_FOLD = 128


class FusedKernels(PlainKernels):
    """Python integers reach a kernel as int64, floats as float64, and None as a null pointer."""

    def column_sums(self, values: Array, weights: Array = None, origin_row: int = 0) -> tuple[Array, Array, Array]:
        width, lanes = values.shape[1], _lanes(values)
        origin, partial = cupy.empty(width, DOUBLE), cupy.empty((lanes, 2, width), DOUBLE)
        is_exact = values.itemsize == 1 and weights is None
        types = {"STORED": values.dtype.name, "TOTAL": "int64" if is_exact else "float64"}
        _reduce(_kernel("columns", "column_sums", **types), values, weights, origin_row, origin, partial)
        while lanes > 1:
            left = -(-lanes // LANES_PER_FOLD)
            grid = _grid((1, left * 2 * width), 1, THREADS)
            _kernel("columns", "fold_lanes", **types)(grid, (THREADS,), (partial, lanes, left, 2 * width))
            lanes = left
        return origin, partial[0, 0], partial[0, 1]

    def shift(self, values: Array, shift: Array, out: Array) -> None:
        by_columns = is_column_major(values)
        lines = values.T if by_columns else values
        width = min(THREADS, 1 << (lines.shape[1] - 1).bit_length())
        height = THREADS // width
        kernel = _kernel("shift", "shift", STORED=values.dtype.name, EXACT=shift.dtype.name, WORKING=out.dtype.name)
        arguments = (lines, *lines.shape, *strides(lines), shift, int(by_columns), out)
        kernel(_grid(lines.shape, 8 * height, width), (width, height), arguments)

    def pack_bytes(self, lines: Array, out: Array, sums: Array, sum_each_term: bool) -> None:
        extra = (byte_shift(lines.dtype), int(sum_each_term), sums)
        _pack("pack_bytes", 128, lines.view(np.uint8), out, *extra)

    def pack_halves(self, lines: Array, out: Array, shift: Array, units: Array, weights: Array | None) -> None:
        types = {"STORED": lines.dtype.name, "EXACT": exact_in(lines.dtype, SINGLE).name}
        _pack("pack_halves", 64, lines, out, shift, units, weights, **types)

    def widen(self, tile: Array, total: Array, top: int, left: int, units: Array = None) -> None:
        order = len(total)
        layers, layer_stride = (len(tile), strides(tile)[0]) if tile.ndim == 3 else (1, 0)
        tile = (tile[0] if tile.ndim == 3 else tile)[: order - top, : order - left]
        arguments = (tile, *tile.shape, strides(tile)[0], layers, layer_stride, total, order, top, left, units)
        _kernel("widen", "widen", NARROW=tile.dtype.name)(_grid(tile.shape, 8, THREADS), (THREADS,), arguments)

    def mirror(self, matrix: Array) -> None:
        _kernel("mirror", "mirror")(_grid(matrix.shape, 32, 32), (THREADS,), (matrix, len(matrix)))


@cache
def _kernel(file: str, name: str, **types: str) -> Any:
    """Return a kernel, which is compiled on its first launch on each device; CuPy keeps the result on disk."""
    options = tuple(f"-D{macro}={dtype}" for macro, dtype in types.items())
    return cupy.RawKernel(kernel_source(f"{file}.cu"), name, options)


def _grid(shape: tuple[int, ...], height: int, width: int) -> tuple[int]:
    return (-(-shape[0] // height) * -(-shape[1] // width),)


def _lanes(values: Array) -> int:
    rows, width = values.shape
    return int(max(1, min(rows // ROWS_PER_LANE, REDUCING_THREADS // width)))


def _reduce(kernel: Any, values: Array, *extra: object) -> None:
    lanes = _lanes(values)
    arguments = (values, *values.shape, *strides(values), lanes, int(is_column_major(values)), *extra)
    kernel(_grid((1, lanes * values.shape[1]), 1, THREADS), (THREADS,), arguments)


def _pack(name: str, side: int, lines: Array, out: Array, *extra: object, **types: str) -> None:
    padded = out.shape
    arguments = (lines, *lines.shape, *strides(lines), int(is_column_major(lines)), out, *padded, *extra)
    _kernel(name, name, **types)(_grid(padded, side, side), (THREADS,), arguments)


_ROW_OF = """
// The row that holds a stored entry, by bisection between rows `first` and `stop`.
template <class Pointers>
__device__ long long row_of(long long entry, const Pointers& pointers, long long first, long long stop) {
    while (stop - first > 1) {
        const long long middle = (first + stop) / 2;
        if (pointers[middle] <= entry) first = middle; else stop = middle;
    }
    return first;
}
"""

_scatter = cupy.ElementwiseKernel(
    "T value, I column, raw I pointers, int64 first, int64 stop, int64 width",
    "raw T out",
    """
    if (pointers[first] <= i && i < pointers[stop])
        atomicAdd(&out[(row_of(i, pointers, first, stop) - first) * width + column], value);
    """,
    "sparse_to_dense",
    preamble=_ROW_OF,
)

_count = cupy.ElementwiseKernel(
    "I column", "raw uint64 counts", "atomicAdd(&counts[column], 1ULL);", "sparse_column_counts"
)

_origin = cupy.ElementwiseKernel(
    "T value, I column, raw I pointers, raw uint64 counts, int64 rows, int64 row",
    "raw float64 origin",
    "if (pointers[row] <= i && i < pointers[row + 1] && counts[column] == rows) origin[column] = value;",
    "sparse_origin",
)

_sum = cupy.ElementwiseKernel(
    "T value, I column, raw I pointers, raw float64 origin, raw float64 weights, bool is_weighted, int64 rows",
    "raw float64 sums, raw float64 squares",
    """
    const double deviation = value - origin[column];
    const double weighted = is_weighted ? deviation * weights[row_of(i, pointers, 0, rows)] : deviation;
    atomicAdd(&sums[column], weighted);
    atomicAdd(&squares[column], weighted * deviation);
    """,
    "sparse_column_sums",
    preamble=_ROW_OF,
)


class SparseKernels(PlainSparse):
    """There is a thread for each stored entry, and nothing waits for the card."""

    def dense(self, matrix: Array, rows: slice) -> Array:
        first, stop, _ = rows.indices(matrix.shape[0])
        out = cupy.zeros((stop - first, matrix.shape[1]), matrix.dtype)
        _scatter(matrix.data, matrix.indices, matrix.indptr, first, stop, matrix.shape[1], out)
        return out

    def column_sums(self, matrix: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        rows, width = matrix.shape
        entries = matrix.data, matrix.indices, matrix.indptr
        counts, origin, sums, squares = cupy.zeros(width, cupy.uint64), *(cupy.zeros(width) for _ in range(3))
        _count(matrix.indices, counts)
        _origin(*entries, counts, rows, origin_row, origin)
        # The kernel takes an array even where it reads no weights.
        _sum(*entries, origin, origin if weights is None else weights, weights is not None, rows, sums, squares)
        return origin, sums, squares


def csr_from(parts: list[Array], like: Array) -> Array:
    """Return a matrix on the given values, column indices and row pointers, shaped as the one they came from."""
    from cupyx.scipy.sparse import csr_matrix

    # Given the parts, the constructor would read the row pointers back.
    matrix = csr_matrix(like.shape, dtype=parts[0].dtype)
    matrix.data, matrix.indices, matrix.indptr = parts
    matrix.has_canonical_format = like.has_canonical_format  # or each product would wait for the card to check
    return matrix


def parts_of(matrix: Array) -> list[Array]:
    return [matrix.data, matrix.indices, matrix.indptr]

"""A few float64 rows times 8-bit data, on the int8 tensor cores.

The rows are cut into digits of base 256, whose products with the data are exact. The data then moves at one byte a
value, where a float product would first write it out at four or eight and read it back.
"""

from collections.abc import Iterator

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, even_spans, spans
from gpu_pca.backends.base import byte_shift
from gpu_pca.backends.cuda.layout import carve, round_up
from gpu_pca.backends.cuda.paths import Paths
from gpu_pca.backends.cuda.sums import ALIGNMENT, INT8, INT8_TILE_WIDTH, INT32, INT32_TERMS

# They resolve 2⁻³⁰ and 2⁻⁵⁴ of a row's length.
DIGITS = {SINGLE: 4, DOUBLE: 7}

# With 128 added in every place, each byte less 128 is a signed digit, and packing subtracts just that.
_round = cupy.ElementwiseKernel(
    "float64 value, float64 unit, int64 bias",
    "float64 whole, int64 raised",
    "whole = rint(value / unit); raised = (long long)whole + bias;",
    "round_to_digits",
)
# `sums` has the shape (places, height, padded), and `product` the shape (at most height, width).
# The first run of terms brings in the shift, and later ones are added.
_join = cupy.ElementwiseKernel(
    "raw int32 sums, bool is_first, int64 places, int64 height, int64 padded, int64 width, "
    "float64 unit, float64 row_sum, float64 byte_shift, float64 shift",
    "float64 product",
    """
    double total = is_first ? row_sum * (byte_shift - shift) : product / unit, place_value = 1;
    for (long long place = 0; place < places; ++place, place_value *= 256)
        total += sums[(place * height + i / width) * padded + i % width] * place_value;
    product = total * unit;
    """,
    "join_digits",
)


class DigitMultiplier:
    """Multiplies the same rows by one block of bytes after another, as a `ByteMultiplier`."""

    def __init__(self, left: Array, dtype: DType, paths: Paths, work_bytes: int) -> None:
        self.paths, self.work_bytes = paths, work_bytes
        self.count, places = len(left), DIGITS[dtype]
        exponents = np.frexp(np.sqrt((left * left).sum(axis=1).get()))[1]
        self._units = cupy.asarray(np.ldexp(4 / 256.0**places, exponents))[:, None]
        whole, raised = cupy.empty(left.shape, DOUBLE), cupy.empty(left.shape, np.int64)
        _round(left, self._units, int.from_bytes(b"\x80" * places), whole, raised)
        self._row_sums = whole.sum(axis=1)[:, None]
        self._digits = cupy.empty((places, *(round_up(length, ALIGNMENT) for length in left.shape)), INT8)
        for place, out in enumerate(self._digits):
            self._pack(raised.view(np.uint8)[:, place::8], out)

    def __call__(self, values: Array, shift: Array) -> Iterator[tuple[slice, Array]]:
        places, height, depth = self._digits.shape
        digits = self._digits.reshape(places * height, depth)
        column_bytes = depth + 4 * len(digits) + 16 * self.count
        most = min(INT8_TILE_WIDTH, max(ALIGNMENT, self.work_bytes // column_bytes))
        width = round_up(even_spans(values.shape[1], most)[0].stop, ALIGNMENT)
        packed, sums = cupy.empty((width, depth), INT8), cupy.empty((len(digits), width), INT32)
        for columns in spans(values.shape[1], width):
            count = columns.stop - columns.start
            padded = round_up(count, ALIGNMENT)
            self._pack(values[:, columns].T, packed[:padded])
            by_place = carve(sums.ravel(), len(digits), padded)
            product = cupy.empty((self.count, count), DOUBLE)
            scalars = self._units, self._row_sums, float(byte_shift(values.dtype)), shift[columns]
            for run in spans(depth, INT32_TERMS // ALIGNMENT * ALIGNMENT):
                for rows in spans(len(digits), INT8_TILE_WIDTH):
                    self.paths.byte_product(digits[rows, run], packed[:padded, run], by_place[rows], 0)
                _join(by_place.ravel(), not run.start, places, height, padded, count, *scalars, product)
            yield columns, product

    def _pack(self, lines: Array, out: Array) -> None:
        self.paths.kernels.pack_bytes(lines, out, cupy.zeros(len(lines), np.int64), False)

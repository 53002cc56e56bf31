"""Products in narrow types whose sums are widened to float64: Σ AᵀA, and a few float64 rows times 8-bit data."""

import math
from collections.abc import Iterator
from itertools import accumulate

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, HALF, SINGLE, Array, DType, even_spans, spans
from gpu_pca.backends.base import GPU_SINGLE_TERMS, LARGEST_STACKED_ORDER, byte_shift
from gpu_pca.backends.cuda.memory import DeviceMemory, carve, round_up, scratch
from gpu_pca.backends.cuda.paths import Paths
from gpu_pca.sizes import MIB

INT8, INT32 = np.dtype(np.int8), np.dtype(np.int32)
# Tensor cores want every size and address of a product to be a multiple of this.
ALIGNMENT = 16
# 131,071 products of int8 values cannot overflow int32.
INT32_TERMS = 131_071
# There is no int8 or float16 SYRK. Lower tiles waste less above the diagonal, but leave part of a large card idle.
INT8_TILE_HEIGHT = 2048
# Some cuBLAS releases refuse int8 products wider than 65,536.
INT8_TILE_WIDTH = 32_768
FLOAT_TILE_HEIGHT = 4096
SINGLE_RUNS = 16  # of GPU_SINGLE_TERMS, summed in float32 before they are widened
# Up to this order a product has too few entries for float32 to gain anything on float64.
LARGEST_DOUBLE_ORDER = 32
# Such short products are added to a stack of sums, which stays in the card's cache.
STACK_BYTES = 32 * MIB
MOST_LAYERS = 256
# Tensor cores cut each partial sum toward zero, so a sum shrinks in proportion to its length: squares by some 5e-5
# over this many terms. Runs are added to each other with proper rounding.
HALF_TERMS = 4096
HALF_RUNS = 16  # summed in float32 before they are widened

Tile = tuple[slice, slice]


class TriangleSum:
    """Σ AᵀA, of which only the lower triangle is computed, in tiles.

    Each method takes the memory it needs before it changes the sum.
    """

    def __init__(self, order: int, paths: Paths, memory: DeviceMemory, work_bytes: int) -> None:
        self.paths, self.memory, self.work_bytes = paths, memory, work_bytes
        self.total = cupy.zeros((order, order), DOUBLE)
        self.order, self.padded = order, round_up(order, ALIGNMENT)
        # Where there is room, int32 sums stay in tiles of their own from one block to the next.
        self._held: list[tuple[Tile, Array]] | None = None
        self._held_terms = 0

    def add(self, terms: Array, negate: bool = False) -> None:
        if not len(terms):
            return
        if terms.dtype == DOUBLE or negate or self.order <= LARGEST_DOUBLE_ORDER:
            self._add_double(terms, -1 if negate else 1)
        elif (layers := self._layers(len(terms))) > 1:
            self._add_stacked(terms, layers)
        else:
            self._add_single(terms)

    def add_bytes(self, values: Array, gram: bool) -> Array:
        lines = values if gram else values.T
        sums = cupy.zeros(values.shape[1], np.int64)
        buffer, runs = self._operand_buffer(lines.shape[1], INT8, INT32_TERMS)
        if self._held is None:
            self._held = self._tiles_to_hold()
        tiles = self._held or self._scratch_tiles(INT32)
        for run in runs:
            count = run.stop - run.start
            packed = carve(buffer, self.padded, round_up(count, ALIGNMENT))
            self.paths.kernels.pack_bytes(lines[:, run], packed, sums[run] if gram else sums, gram)
            if self._held_terms + count > INT32_TERMS:
                self._widen_held()
            for (rows, columns), tile in tiles:
                self.paths.byte_product(packed[rows], packed[columns], tile, int(self._held_terms > 0))
                if not self._held:
                    self.paths.kernels.widen(tile, self.total, rows.start, columns.start)
            if self._held:
                self._held_terms += count
        return sums.astype(DOUBLE)

    def add_halves(self, values: Array, shift: Array, units: Array, weights: Array | None) -> None:
        shift, units = map(cupy.ascontiguousarray, (shift, units))
        weights = None if weights is None else cupy.ascontiguousarray(weights, DOUBLE)
        buffer, strips = self._operand_buffer(len(values), HALF, HALF_TERMS * HALF_RUNS)
        tiles = self._scratch_tiles(SINGLE)
        for strip in strips:
            packed = carve(buffer, self.padded, round_up(strip.stop - strip.start, ALIGNMENT))
            own_weights = None if weights is None else weights[strip]
            self.paths.kernels.pack_halves(values[strip].T, packed, shift, units, own_weights)
            for (rows, columns), tile in tiles:
                for run in spans(packed.shape[1], HALF_TERMS):
                    self.paths.halves.gemm(packed[rows, run], packed[columns, run].T, tile, int(run.start > 0))
                self.paths.kernels.widen(tile, self.total, rows.start, columns.start, units)

    def result(self) -> Array:
        self._widen_held()
        total, self.total, self._held = self.total, None, None
        self.paths.kernels.mirror(total)
        return total

    def _add_double(self, terms: Array, sign: int) -> None:
        step = len(terms) if terms.dtype == DOUBLE else self.work_bytes // (16 * self.order)
        for run in spans(len(terms), step):
            wide = terms[run].astype(DOUBLE, copy=False)
            for rows in even_spans(self.order, FLOAT_TILE_HEIGHT):
                self._float_panel(wide, rows, self.total[rows, : rows.stop], 1, sign)

    def _layers(self, terms: int) -> int:
        """Return how many short products to make in one call."""
        if self.order > LARGEST_STACKED_ORDER:
            return 1
        room = min(STACK_BYTES, self.memory.room // 8) // (SINGLE.itemsize * self.order**2)
        return min(MOST_LAYERS, room, terms // GPU_SINGLE_TERMS)

    def _add_stacked(self, terms: Array, layers: int) -> None:
        stack, step = cupy.empty((layers, self.order, self.order), SINGLE), layers * GPU_SINGLE_TERMS
        for group in spans(len(terms), step * SINGLE_RUNS):
            stack.fill(0)
            for call in spans(group.stop - group.start, step):
                part = terms[group][call]
                runs, rest = divmod(len(part), GPU_SINGLE_TERMS)
                if runs:
                    self.paths.floats.add_stacked(part[: len(part) - rest], stack[:runs])
                if rest:
                    self.paths.floats.add_stacked(part[-rest:], stack[runs : runs + 1])
            self.paths.kernels.widen(stack, self.total, 0, 0)

    def _add_single(self, terms: Array) -> None:
        buffer, height = scratch(self._scratch_height(FLOAT_TILE_HEIGHT, self.order), self.order, SINGLE)
        for rows in spans(self.order, height):
            panel = carve(buffer, rows.stop - rows.start, rows.stop)
            for group in spans(len(terms), GPU_SINGLE_TERMS * SINGLE_RUNS):
                for run in spans(group.stop - group.start, GPU_SINGLE_TERMS):
                    self._float_panel(terms[group][run], rows, panel, int(run.start > 0), 1)
                self.paths.kernels.widen(panel, self.total, rows.start, 0)

    def _float_panel(self, terms: Array, rows: slice, out: Array, beta: int, alpha: int) -> None:
        """Compute some rows of the product, as far as the diagonal."""
        own = terms[:, rows]
        if rows.start:
            self.paths.floats.gemm(own.T, terms[:, : rows.start], out[:, : rows.start], beta, alpha)
        self.paths.floats.syrk(own, out[:, rows], beta, alpha)

    def _operand_buffer(self, terms: int, dtype: DType, most: int) -> tuple[Array, list[slice]]:
        """Return room for packed operands, and the runs of terms that fit it."""
        most = min(most, self.work_bytes // (dtype.itemsize * self.padded)) // ALIGNMENT * ALIGNMENT
        wanted = even_spans(terms, max(ALIGNMENT, most))[0].stop if terms else 1
        buffer, length = scratch(wanted, self.padded, dtype, ALIGNMENT)
        return buffer, spans(terms, length)

    def _tiles(self, height: int) -> Iterator[Tile]:
        for rows in spans(self.padded, height):
            for columns in spans(rows.stop, INT8_TILE_WIDTH):
                yield rows, columns

    def _tiles_to_hold(self) -> list[tuple[Tile, Array]]:
        tiles = list(self._tiles(INT8_TILE_HEIGHT))
        sizes = [math.prod(_shape(tile)) for tile in tiles]
        if 4 * sum(sizes) > self.memory.room // 4:
            return []
        try:  # in one piece, since the driver takes its time over each
            buffer = cupy.empty(sum(sizes), INT32)
        except MemoryError:
            return []
        starts = accumulate(sizes, initial=0)
        return [(tile, carve(buffer[start:], *_shape(tile))) for tile, start in zip(tiles, starts, strict=False)]

    def _scratch_tiles(self, dtype: DType) -> list[tuple[Tile, Array]]:
        """Return tiles that share one buffer, so that each is widened before the next is computed."""
        width = min(self.padded, INT8_TILE_WIDTH)
        buffer, height = scratch(self._scratch_height(INT8_TILE_HEIGHT, width), width, dtype, ALIGNMENT)
        return [(tile, carve(buffer, *_shape(tile))) for tile in self._tiles(height)]

    def _scratch_height(self, most: int, width: int) -> int:
        """Halve the height to fit, so that it stays the same from block to block and the buffer is reused."""
        height, room = min(most, self.order), self.memory.room
        while height > 1 and 4 * height * width > room // 2:
            height //= 2
        return height

    def _widen_held(self) -> None:
        if self._held and self._held_terms:
            for (rows, columns), tile in self._held:
                self.paths.kernels.widen(tile, self.total, rows.start, columns.start)
        self._held_terms = 0


def _shape(tile: Tile) -> tuple[int, int]:
    rows, columns = tile
    return rows.stop - rows.start, columns.stop - columns.start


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
    """A `ByteMultiplier` on the int8 tensor cores.

    The rows are cut into digits of base 256, whose products with the data are exact. The data then moves at one byte a
    value, where a float product would first write it out at four or eight and read it back.
    """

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

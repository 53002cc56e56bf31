// One tile of a product, summed in registers and then added to the float64 result.
#pragma once

#include <type_traits>

#include "intrinsics.hpp"
#include "operand.hpp"
#include "prefetch.hpp"

// A fixed-point number is multiplied with bytes as this many digits of base 256, each in a lane of its own.
constexpr Index digits = 3;

// A word is one float32, one float64, or an int32 that holds `Terms` terms of 8 or of 16 bits.
template <class Word, int Terms = Isa::terms_per_word>
struct Tile {
    using Vector = decltype(Isa::broadcast(Word()));
    static constexpr int lanes = Isa::vector_bytes / sizeof(Word);
    static constexpr int rows = Isa::tile_rows;
    static constexpr int columns = 2 * lanes;
    // Tiles at the edge of the result have a multiple of this many rows.
    static constexpr int row_step = rows / 3;

    // Steps along the depth from one prefetch to the next.
    static constexpr Index stretch = 16;

    alignas(cache_line) Word sums[rows][columns];
    // The part of the result to which this tile will be added, and the block that will be packed next.
    Prefetcher destination, upcoming;

    static Vector multiply_add(Vector a, Vector b, Vector sum) {
        if constexpr (std::is_integral_v<Word>) {
            sum = Terms == 2 ? Isa::pair_add(a, b, sum) : Isa::byte_add(a, b, sum);
            KEEP_IN_REGISTER(sum);
            return sum;
        } else {
            return Isa::multiply_add(a, b, sum);
        }
    }

    // sums[i][j] = start[j] + Σₚ a[i·RowStride + p·DepthStride] · b[p·columns + j]
    template <int Rows, int Vectors, int RowStride, int DepthStride>
    __attribute__((noinline)) void multiply(const Word* a, const Word* b, const Word* start, Index depth) {
        Vector sum[Rows][Vectors];
        UNROLLED for (int i = 0; i < Rows; ++i) {
            UNROLLED for (int v = 0; v < Vectors; ++v) sum[i][v] = reinterpret_cast<const Vector*>(start)[v];
        }
        const auto add_term = [&]() __attribute__((always_inline)) {
            Vector right[Vectors];
            UNROLLED for (int v = 0; v < Vectors; ++v) right[v] = reinterpret_cast<const Vector*>(b)[v];
            UNROLLED for (int i = 0; i < Rows; ++i) {
                const Vector left = Isa::broadcast(a[i * RowStride]);
                UNROLLED for (int v = 0; v < Vectors; ++v) sum[i][v] = multiply_add(left, right[v], sum[i][v]);
            }
            a += DepthStride;
            b += columns;
        };
        for (; depth >= stretch; depth -= stretch) {
            destination.step();
            upcoming.step();
#pragma GCC unroll 4
            for (Index p = 0; p < stretch; ++p) add_term();
        }
#pragma GCC unroll 1
        for (; depth > 0; --depth) add_term();
        UNROLLED for (int i = 0; i < Rows; ++i) {
            UNROLLED for (int v = 0; v < Vectors; ++v) reinterpret_cast<Vector*>(sums[i])[v] = sum[i][v];
        }
    }

    // The smallest micro-kernel that covers `height` by `width`.
    template <int RowStride, int DepthStride, int Rows = rows>
    void compute(const Word* a, const Word* b, const Word* start, Index depth, Index height, Index width) {
        if constexpr (Rows > row_step) {
            if (height <= Rows - row_step) {
                return compute<RowStride, DepthStride, Rows - row_step>(a, b, start, depth, height, width);
            }
        }
        if (width > lanes) {
            multiply<Rows, 2, RowStride, DepthStride>(a, b, start, depth);
        } else {
            multiply<Rows, 1, RowStride, DepthStride>(a, b, start, depth);
        }
    }

    void add_to(double* __restrict result, Index stride, double sign, Index height, Index width) const {
        for (Index i = 0; i < height; ++i, result += stride) {
            if (width == columns) {
#pragma GCC unroll 1
                for (Index j = 0; j < columns; ++j) result[j] += sign * sums[i][j];
            } else {
                for (Index j = 0; j < width; ++j) result[j] += sign * sums[i][j];
            }
        }
    }

    void add_scaled_to(double* __restrict result, Index stride, const double* __restrict row_units,
                       const double* __restrict column_units, Index height, Index width) const {
        for (Index i = 0; i < height; ++i, result += stride) {
            if (width == columns) {
#pragma GCC unroll 1
                for (Index j = 0; j < columns; ++j) result[j] += row_units[i] * (column_units[j] * sums[i][j]);
            } else {
                for (Index j = 0; j < width; ++j) result[j] += row_units[i] * (column_units[j] * sums[i][j]);
            }
        }
    }

    // Each row of the result takes the sums of its digits, the lowest first, times its unit.
    void add_digits_to(double* __restrict result, Index stride, const double* units, Index height, Index width) const {
        static_assert(digits == 3 && rows % digits == 0);
        for (Index i = 0; i < height; i += digits, result += stride) {
            const double unit = units[i / digits];
            for (Index j = 0; j < width; ++j) {
                result[j] += unit * (sums[i][j] + 256.0 * sums[i + 1][j] + 65536.0 * sums[i + 2][j]);
            }
        }
    }
};

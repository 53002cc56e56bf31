// The statistics of a block. This first read of it also brings it into cache for the product.
#pragma once

#include "byte_reader.hpp"
#include "float_reader.hpp"
#include "pack.hpp"

// This many float64 values are read at once, and stay in the first-level cache beside their sums.
constexpr Index strip_values = 2048;

// Sums of values and of their squares, in the lanes of several registers so that no addition waits for the last.
struct PowerSums {
    static constexpr int width = panel_width<double>, lanes = width / 2;
    using Vector = VectorOf<double, lanes>::Type;
    Vector sums[4] = {}, squares[4] = {};

    // Adds `count` runs of `width` values. The second pair of registers takes every other one.
    PowerSums(const double* values, Index count, Index stride) {
        const auto add = [&](int pair) __attribute__((always_inline)) {
            UNROLLED for (int v = 0; v < 2; ++v) {
                const Vector value = load<Vector>(values + v * lanes);
                sums[2 * pair + v] += value;
                squares[2 * pair + v] += value * value;
            }
            values += stride;
        };
        for (; count >= 2; count -= 2) add(0), add(1);
        if (count) add(0);
        UNROLLED for (int v = 0; v < 2; ++v) sums[v] += sums[2 + v], squares[v] += squares[2 + v];
    }
};

inline void add_row_powers(const FloatReader<double>& reader, double* sums, double* squares) {
    using Vector = PowerSums::Vector;
    constexpr Index width = PowerSums::width, longest = 256;
    alignas(cache_line) double strip[strip_values];
    const Lines& rows = reader.lines;
    const Index step = even_step(rows.length, longest, width), height = strip_values / step;
    for (Index row = 0; row < rows.count; row += height) {
        const Index count = std::min(height, rows.count - row);
        for (Index first = 0; first < rows.length; first += step) {
            const Index length = std::min(step, rows.length - first);
            read_lines(reader, {row, count, first, length}, strip, step);
            for (Index at = 0; at < length; at += width) {
                const PowerSums own(strip + at, count, step);
                const auto add = [&](const Vector* found, double* to) __attribute__((always_inline)) {
                    if (at + width <= length) {
                        UNROLLED for (int v = 0; v < 2; ++v, to += PowerSums::lanes) {
                            const Vector total = load<Vector>(to) + found[v];
                            std::memcpy(to, &total, sizeof total);
                        }
                    } else {
                        double values[width];
                        std::memcpy(values, found, sizeof values);
                        for (Index j = 0; j < length - at; ++j) to[j] += values[j];
                    }
                };
                add(own.sums, sums + first + at);
                add(own.squares, squares + first + at);
            }
        }
    }
}

inline void add_column_powers(const FloatReader<double>& reader, double* sums, double* squares) {
    alignas(cache_line) double strip[strip_values];
    const Lines& columns = reader.lines;
    const Index step = even_step(columns.length, longest_patch, PowerSums::width), height = strip_values / step;
    for (Index column = 0; column < columns.count; column += height) {
        const Index count = std::min(height, columns.count - column);
        for (Index first = 0; first < columns.length; first += step) {
            const Index length = std::min(step, columns.length - first);
            read_lines(reader, {column, count, first, length}, strip, step);
            for (Index i = 0; i < count; ++i) {
                const PowerSums own(strip + i * step, divide_up(length, PowerSums::width), PowerSums::width);
                sums[column + i] += sum_of_lanes<double, PowerSums::lanes>(own.sums[0] + own.sums[1]);
                squares[column + i] += sum_of_lanes<double, PowerSums::lanes>(own.squares[0] + own.squares[1]);
            }
        }
    }
}

// The exact sums of the columns of signed bytes, or of unsigned ones less 128.
inline void add_byte_columns(const Operand& operand, double* sums) {
    // 256 signed bytes sum to a value that 16 bits hold.
    constexpr Index short_sum = 256, width = 4096;
    const Lines lines(operand);
    const std::uint8_t flip = flip_to_signed(operand);
    const Index stride = lines.item_stride;
    if (!lines.are_rows) {
        for (Index column = 0; column < lines.count; ++column) {
            const char* from = lines.at(column, 0);
            Index sum = 0;
            for (Index i = 0; i < lines.length; ++i) sum += std::int8_t(from[i * stride] ^ flip);
            sums[column] += sum;
        }
        return;
    }
    alignas(cache_line) std::int16_t partial[width];
    for (Index top = 0; top < lines.count; top += short_sum) {
        for (Index first = 0; first < lines.length; first += width) {
            const Index length = std::min(width, lines.length - first);
            std::fill_n(partial, length, 0);
            for (Index row = top; row < std::min(top + short_sum, lines.count); ++row) {
                lines.prefetch(row + 2, first, length);
                const char* __restrict from = lines.at(row, first);
                if (stride == 1) {
                    for (Index j = 0; j < length; ++j) partial[j] += std::int8_t(from[j] ^ flip);
                } else {
                    for (Index j = 0; j < length; ++j) partial[j] += std::int8_t(from[j * stride] ^ flip);
                }
            }
            for (Index j = 0; j < length; ++j) sums[first + j] += partial[j];
        }
    }
}

// The statistics of a block. This first read of it also brings it into cache for the product.
#pragma once

#include "byte_reader.hpp"
#include "float_reader.hpp"
#include "pack.hpp"

inline void add_row_powers(const FloatReader<double>& reader, double* sums, double* squares) {
    constexpr Index width = panel_width<double>;
    const Lines& rows = reader.lines;
    // Each row is read from its start to its end, or nearly so, which lets the processor fetch ahead.
    const Index step = even_step(rows.length, longest_patch, width), height = step < rows.length ? 16 : rows.count;
    for (Index row = 0; row < rows.count; row += height) {
        for (Index first = 0; first < rows.length; first += step) {
            const Index length = std::min(step, rows.length - first);
            alignas(cache_line) double own[2][AddPowers::to_squares] = {};
            reader.read<width, AddPowers>({row, std::min(height, rows.count - row), first, length}, {own[0], 0, width});
            for (Index j = 0; j < length; ++j) {
                sums[first + j] += own[0][j];
                squares[first + j] += own[1][j];
            }
        }
    }
}

inline void add_column_powers(const FloatReader<double>& reader, double* sums, double* squares) {
    // Four registers of sums, so that no addition waits for the last.
    constexpr Index lanes = panel_width<double> / 2, width = 4 * lanes;
    using Vector = VectorOf<double, lanes>::Type;
    alignas(cache_line) double strip[2 * longest_patch];
    const Lines& columns = reader.lines;
    const Index step = even_step(columns.length, longest_patch, width), height = 2 * longest_patch / step;
    for (Index column = 0; column < columns.count; column += height) {
        const Index count = std::min(height, columns.count - column);
        for (Index first = 0; first < columns.length; first += step) {
            const Index length = std::min(step, columns.length - first);
            read_lines(reader, {column, count, first, length}, strip, step);
            for (Index i = 0; i < count; ++i) {
                double* line = strip + i * step;
                std::fill(line + round_up(length, 2 * lanes), line + round_up(length, width), 0.0);
                Vector sum[4] = {}, square[4] = {};
                for (Index at = 0; at < length; at += width) {
                    UNROLLED for (int v = 0; v < 4; ++v) {
                        const Vector values = load<Vector>(line + at + v * lanes);
                        sum[v] += values;
                        square[v] += values * values;
                    }
                }
                sums[column + i] += sum_of_lanes<double, lanes>((sum[0] + sum[1]) + (sum[2] + sum[3]));
                squares[column + i] += sum_of_lanes<double, lanes>((square[0] + square[1]) + (square[2] + square[3]));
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

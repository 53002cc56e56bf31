// A matrix as the caller stores it, and how its lines lie in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define UNROLLED _Pragma("GCC unroll 12")

using Index = std::int64_t;

constexpr Index cache_line = 64;

constexpr Index divide_up(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }

// The step, a multiple of `unit`, that covers `length` in as few steps as `most` does, without a short last one.
constexpr Index even_step(Index length, Index most, Index unit) {
    return round_up(divide_up(length, divide_up(length, most)), unit);
}

// NumPy arrays need not be aligned.
template <class T>
T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

// Stands for (values − shift) / scale · factor. gpu_pca/backends/cpu/kernels.py has the same fields.
struct Operand {
    const char* values;
    Index rows, columns;
    Index row_stride, column_stride;  // in bytes
    Index kind, item_bytes;           // NumPy's dtype.kind and dtype.itemsize
    Index summed_axis;                // a product sums over the rows (0) or over the columns (1)
    // Each may be null. A shift is float64 if the product is, or if float32 cannot hold the stored type.
    const void* shift;   // for each column
    const void* scale;   // for each column, in the product's type
    const void* factor;  // for each row, in the product's type

    // As in BLIS, the depth is the axis that is summed over. Lanes are the positions on the other axis.
    Index depth() const { return summed_axis == 0 ? rows : columns; }
    Index lanes() const { return summed_axis == 0 ? columns : rows; }
};

// What a reader is asked for at once: some lines, and up to `longest_patch` items of each.
struct Patch {
    Index line, lines;
    Index item, items;
};
constexpr Index longest_patch = 1024;

// Where a reader puts them. In panels of some width, item j of line i goes to
// values[i·line_stride + (j / width)·panel_stride + j % width], and the last panel is filled up with zeros.
template <class Word>
struct Panels {
    Word* values;
    Index line_stride, panel_stride;
};

// An operand's rows or its columns, whichever are contiguous, or more nearly so.
struct Lines {
    const char* values;
    bool are_rows;
    bool along_depth;
    Index count, length;
    Index line_stride, item_stride;

    explicit Lines(const Operand& from) : values(from.values) {
        are_rows = from.rows == 1 || (from.columns > 1 && std::abs(from.column_stride) <= std::abs(from.row_stride));
        along_depth = are_rows == (from.summed_axis == 1);
        count = are_rows ? from.rows : from.columns;
        length = are_rows ? from.columns : from.rows;
        line_stride = are_rows ? from.row_stride : from.column_stride;
        item_stride = are_rows ? from.column_stride : from.row_stride;
    }

    const char* at(Index line, Index item) const { return values + line * line_stride + item * item_stride; }

    // The processor's own prefetcher does not follow short runs in lines that lie far apart.
    void prefetch(Index line, Index first, Index items) const {
        if (line >= count || item_stride <= 0 || item_stride > 8) return;
        const char* start = at(line, first);
        const Index bytes = std::min(items, length - first) * item_stride;
        for (Index offset = 0; offset < bytes; offset += cache_line) __builtin_prefetch(start + offset, 0, 2);
        __builtin_prefetch(start + bytes - 1, 0, 2);
        // Without this, GCC finds that the function changes nothing, and removes every call of it.
        asm volatile("");
    }
};

// Column statistics. The rows are dealt out to `lanes` threads for each column, and each thread writes a
// partial result of its own. Nothing depends on the order in which threads run.
#include "common.cuh"

#ifndef STORED
#define STORED float32
#define TOTAL float64  // int64 for 8-bit values, which spares cards with slow float64
#endif

// A thread issues this many loads before it uses the first, or it would wait for memory at each.
constexpr int LOADS = 8;

struct Share {
    int64 column, lane;
};

// Neighbouring threads take neighbouring addresses. A thread with nothing to do gets a column past the end.
__device__ inline Share my_share(int64 columns, int64 lanes, int64 line_is_column) {
    const int64 thread = (int64)blockIdx.x * THREADS + threadIdx.x;
    if (thread >= columns * lanes) return {columns, 0};
    return line_is_column ? Share{thread / lanes, thread % lanes} : Share{thread % columns, thread / columns};
}

// With D = values - values[origin_row]: that row, and partial[lane] = (column sums of W * D, of W * D * D).
// W is the rows' `weights`, or 1 if that is null, as it must be where TOTAL is an integer type.
extern "C" __global__ void column_sums(const STORED* __restrict__ values, int64 rows, int64 columns,
                                       int64 row_stride, int64 column_stride, int64 lanes,
                                       int64 line_is_column, const float64* __restrict__ weights,
                                       int64 origin_row, float64* __restrict__ origins,
                                       float64* __restrict__ partial) {
    const Share share = my_share(columns, lanes, line_is_column);
    if (share.column == columns) return;
    const STORED* column = values + share.column * column_stride;
    const TOTAL origin = convert<TOTAL>(column[origin_row * row_stride]);
    TOTAL sum = 0, squares = 0;
    const auto add = [&](STORED value, int64 row) {
        const TOTAL deviation = convert<TOTAL>(value) - origin;
        const TOTAL term = weights ? deviation * (TOTAL)weights[row] : deviation;
        sum += term;
        squares += term * deviation;
    };
    int64 row = share.lane;
    for (; row + (LOADS - 1) * lanes < rows; row += LOADS * lanes) {
        STORED loaded[LOADS];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) loaded[load] = column[(row + load * lanes) * row_stride];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) add(loaded[load], row + load * lanes);
    }
    for (; row < rows; row += lanes) add(column[row * row_stride], row);
    if (share.lane == 0) origins[share.column] = (float64)origin;
    partial[2 * share.lane * columns + share.column] = (float64)sum;
    partial[(2 * share.lane + 1) * columns + share.column] = (float64)squares;
}

// Adds `lanes` partial results of `length` values into the first `left` of them, in place.
extern "C" __global__ void fold_lanes(float64* partial, int64 lanes, int64 left, int64 length) {
    const int64 mine = (int64)blockIdx.x * THREADS + threadIdx.x;
    if (mine >= left * length) return;
    float64 sum = 0;
#pragma unroll 8
    for (int64 other = mine; other < lanes * length; other += left * length) sum += partial[other];
    partial[mine] = sum;
}

// Adds a tile of int32 or float32 sums, or a stack of them, to the lower triangle of a float64 matrix.
#include "common.cuh"

#ifndef NARROW
#define NARROW int32
#endif

constexpr int HEIGHT = 8;

// The tile's first entry belongs at (top, left). Unless `units` is null, the entry for (i, j) is multiplied
// by units[i] * units[j]. Entries above the diagonal are not read: SYRK leaves them unwritten.
extern "C" __global__ void widen(const NARROW* __restrict__ tile, int64 rows, int64 columns, int64 tile_stride,
                                 int64 layers, int64 layer_stride, float64* __restrict__ total, int64 order,
                                 int64 top, int64 left, const float64* __restrict__ units) {
    const Corner corner = tile_corner(columns, HEIGHT, THREADS);
    const int64 column = corner.column + threadIdx.x, j = left + column;
    if (column >= columns) return;

    float64 sums[HEIGHT] = {};
    for (int64 layer = 0; layer < layers; ++layer, tile += layer_stride) {
        NARROW loaded[HEIGHT] = {};
#pragma unroll
        for (int step = 0; step < HEIGHT; ++step) {
            const int64 row = corner.row + step;
            if (row < rows && j <= top + row) loaded[step] = tile[row * tile_stride + column];
        }
#pragma unroll
        for (int step = 0; step < HEIGHT; ++step) sums[step] += convert<float64>(loaded[step]);
    }
#pragma unroll
    for (int step = 0; step < HEIGHT; ++step) {
        const int64 row = corner.row + step, i = top + row;
        if (row >= rows || j > i) continue;
        sums[step] = total[i * order + j] + (units ? sums[step] * units[i] * units[j] : sums[step]);
    }
#pragma unroll
    for (int step = 0; step < HEIGHT; ++step) {
        const int64 row = corner.row + step, i = top + row;
        if (row < rows && j <= i) total[i * order + j] = sums[step];
    }
}

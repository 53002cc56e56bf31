// Shifts 8-bit values into [-128, 127], transposes and pads them for an int8 product, and sums them.
#include "pack.cuh"

constexpr int SIDE = 128;

// Fills the tile with four values from each load, so that a warp asks for a whole cache line at once.
__device__ inline void read_words(const uint8* __restrict__ first, int64 stride, bool transposing, uint8 mask,
                                  Tile<int8, SIDE>& tile) {
    constexpr int WORDS = SIDE / 4, STEP = THREADS / WORDS, LOADS = SIDE / STEP;
    const int word = threadIdx.x % WORDS, start = threadIdx.x / WORDS;
    uint32 loaded[LOADS];
#pragma unroll
    for (int load = 0; load < LOADS; ++load)
        loaded[load] = ((const uint32*)(first + (start + load * STEP) * stride))[word] ^ mask * 0x01010101u;
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
        const int across = start + load * STEP;
        if (transposing) {
            for (int byte = 0; byte < 4; ++byte) tile.at(4 * word + byte, across) = (int8)(loaded[load] >> 8 * byte);
        } else {
            tile.words[across][word] = loaded[load];
        }
    }
}

// `flip` is 128 for unsigned values and 0 for signed ones: x ^ 128, read as int8, is x - 128.
// `sums` gains one sum for each term if `sum_each_term`, else one for each line. Integer addition is
// associative, so the atomic additions give the same result in any order.
extern "C" __global__ void pack_bytes(const uint8* __restrict__ values, int64 lines, int64 terms,
                                      int64 line_stride, int64 term_stride, int64 transposing,
                                      int8* __restrict__ out, int64 padded_lines, int64 padded_terms,
                                      int64 flip, int64 sum_each_term, int64* sums) {
    __shared__ Tile<int8, SIDE> tile;
    const Corner corner = tile_corner(padded_terms, SIDE, SIDE);
    const uint8 mask = (uint8)flip;
    const uint8* first = values + corner.row * line_stride + corner.column * term_stride;
    const int64 along = transposing ? line_stride : term_stride, across = transposing ? term_stride : line_stride;
    const bool is_whole = corner.row + SIDE <= lines && corner.column + SIDE <= terms;
    if (is_whole && along == 1 && ((uint64)first | (uint64)across) % 4 == 0) {
        read_words(first, across, transposing, mask, tile);
    } else {
        read_tile<SIDE>(values, corner, lines, terms, line_stride, term_stride, transposing, mask,
                        [&](int line, int term, uint8 value) { tile.at(line, term) = (int8)(value ^ mask); });
    }
    __syncthreads();
    tile.store(out, corner, padded_lines, padded_terms);

    const int mine = threadIdx.x;
    const int64 index = (sum_each_term ? corner.column : corner.row) + mine;
    if (mine >= SIDE || index >= (sum_each_term ? terms : lines)) return;
    int sum = 0;
    for (int other = 0; other < SIDE; ++other) sum += sum_each_term ? tile.at(other, mine) : tile.at(mine, other);
    atomicAdd((uint64*)(sums + index), (uint64)(int64)sum);
}

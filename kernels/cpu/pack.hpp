// Copies a block of an operand into the order in which the micro-kernel reads it.
#pragma once

#include "intrinsics.hpp"
#include "operand.hpp"

// Words summed in registers before they are added to the float64 result. This bounds float32's rounding error too.
constexpr Index block_depth = 256;
// The most lanes that are packed at once.
constexpr Index block_lanes = longest_patch;

// A part of an operand: its first lane and first word of depth, and how many of each.
struct Block {
    Index lane, lanes;
    Index word, depth;
};

// The spare cache line keeps consecutive panels from competing for the same cache sets.
template <class Word>
constexpr Index panel_stride(Index width, Index depth) {
    constexpr Index line = cache_line / sizeof(Word);
    return round_up(width * depth, line) + line;
}

// The width of the right operand's panels: two registers.
template <class Word>
constexpr int panel_width = 2 * Isa::vector_bytes / sizeof(Word);

// Reads whole lines, `stride` apart. Each is filled up with zeros to a multiple of `panel_width`.
template <class Reader, class Word>
void read_lines(const Reader& reader, Patch patch, Word* to, Index stride) {
    reader.template read<panel_width<Word>>(patch, {to, stride, panel_width<Word>});
}

// The lines that are transposed at once, and the words of each in a step: together, a square of 256-bit registers.
template <class Word>
constexpr int square_side = 32 / sizeof(Word);

// Writes the lines as adjacent columns of a panel.
template <int Width, class Word>
void transpose(const Word (&lines)[square_side<Word>][block_depth], Index depth, Word* to) {
    constexpr int side = square_side<Word>, half = side / 2;
    Index p = 0;
    for (; p + half <= depth; p += half) {
        __m256 rows[half];  // each holds some words of a line, and then those of the line `half` further on
        UNROLLED for (int i = 0; i < half; ++i) {
            rows[i] = _mm256_set_m128(load<__m128>(lines[i + half] + p), load<__m128>(lines[i] + p));
        }
        if constexpr (half == 4) {
            const __m256 first = _mm256_unpacklo_ps(rows[0], rows[1]), second = _mm256_unpacklo_ps(rows[2], rows[3]);
            rows[3] = _mm256_unpackhi_ps(rows[2], rows[3]);
            rows[2] = _mm256_unpackhi_ps(rows[0], rows[1]);
            rows[0] = first;
            rows[1] = second;
        }
        UNROLLED for (int i = 0; i < half; i += 2) {
            const __m256 low = _mm256_shuffle_ps(rows[i], rows[i + 1], 0x44);
            const __m256 high = _mm256_shuffle_ps(rows[i], rows[i + 1], 0xee);
            std::memcpy(to + (p + i) * Width, &low, sizeof low);
            std::memcpy(to + (p + i + 1) * Width, &high, sizeof high);
        }
    }
    for (; p < depth; ++p) {
        for (int i = 0; i < side; ++i) to[p * Width + i] = lines[i][p];
    }
}

// Panels of [depth][Width], from lines that run across the lanes.
template <int Width, class Reader, class Word>
void pack_panels(const Reader& reader, Block block, Word* to) {
    const Patch patch = {block.word, block.depth, block.lane, block.lanes};
    reader.template read<Width>(patch, {to, Width, panel_stride<Word>(Width, block.depth)});
}

// The same panels, from lines that run along the depth.
template <int Width, class Reader, class Word>
void pack_transposed_panels(const Reader& reader, Block block, Word* to) {
    constexpr Index side = square_side<Word>;
    alignas(cache_line) Word lines[side][block_depth];
    const Index stride = panel_stride<Word>(Width, block.depth);
    for (Index first = 0; first < round_up(block.lanes, Width); first += side) {
        const Index count = std::clamp<Index>(block.lanes - first, 0, side);
        if (count) read_lines(reader, {block.lane + first, count, block.word, block.depth}, lines[0], block_depth);
        for (Index i = count; i < side; ++i) std::fill_n(lines[i], block.depth, Word());
        transpose<Width>(lines, block.depth, to + first / Width * stride + first % Width);
    }
}

template <int Width, class Reader, class Word>
void pack_any_panels(const Reader& reader, Block block, Word* to) {
    reader.lines.along_depth ? pack_transposed_panels<Width>(reader, block, to) : pack_panels<Width>(reader, block, to);
}

// Lines along the depth, one after another. The left operand is read a word at a time, so it needs no transposing.
template <int Height, class Reader, class Word>
void pack_lines(const Reader& reader, Block block, Word* to) {
    constexpr Index stride = panel_stride<Word>(1, block_depth);
    read_lines(reader, {block.lane, block.lanes, block.word, block.depth}, to, stride);
    for (Index lane = block.lanes; lane < round_up(block.lanes, Height); ++lane) {
        std::fill_n(to + lane * stride, block.depth, Word());
    }
}

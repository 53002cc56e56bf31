// Copies a block of an operand into the order in which the micro-kernel reads it.
#pragma once

#include "intrinsics.hpp"
#include "operand.hpp"

// Words summed in registers before they are added to the float64 result. This bounds float32's rounding error too.
constexpr Index block_depth = 256;
// The most lanes that are packed at once.
constexpr Index block_lanes = 1024;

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

// Writes four lines as four adjacent columns of a panel.
template <int Width, class Word>
void transpose(const Word (&lines)[4][block_depth], Index depth, Word* to) {
    Index p = 0;
    if constexpr (sizeof(Word) == sizeof(float)) {
        for (; p + 4 <= depth; p += 4) {
            __m128 square[4];
            for (int i = 0; i < 4; ++i) square[i] = load<__m128>(lines[i] + p);
            _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
            for (int i = 0; i < 4; ++i) std::memcpy(to + (p + i) * Width, &square[i], sizeof square[i]);
        }
    }
    for (; p < depth; ++p) {
        for (int i = 0; i < 4; ++i) to[p * Width + i] = lines[i][p];
    }
}

// Panels of [depth][Width], from lines that run across the lanes. The last panel is filled up with zeros.
template <int Width, class Reader, class Word>
void pack_panels(const Reader& reader, Block block, Word* to) {
    // Several lines are read before any is copied, since a load that spans two recent stores has to wait for both.
    constexpr Index at_once = 4;
    alignas(cache_line) Word lines[at_once][round_up(block_lanes + Width, cache_line / sizeof(Word))];
    const Index panels = divide_up(block.lanes, Width), stride = panel_stride<Word>(Width, block.depth);
    for (Word* line : lines) std::fill_n(line + block.lanes, Width, Word());
    for (Index p = 0; p < block.depth; p += at_once) {
        const Index count = std::min(at_once, block.depth - p);
        for (Index i = 0; i < count; ++i) reader.read(block.word + p + i, block.lane, block.lanes, lines[i]);
        for (Index panel = 0; panel < panels; ++panel) {
            Word* own = to + panel * stride + p * Width;
            if (count == at_once) {
                for (Index i = 0; i < at_once; ++i) std::memcpy(own + i * Width, lines[i] + panel * Width, sizeof(Word[Width]));
            } else {
                for (Index i = 0; i < count; ++i) std::memcpy(own + i * Width, lines[i] + panel * Width, sizeof(Word[Width]));
            }
        }
    }
}

// The same panels, from lines that run along the depth.
template <int Width, class Reader, class Word>
void pack_transposed_panels(const Reader& reader, Block block, Word* to) {
    alignas(cache_line) Word lines[4][block_depth];
    const Index stride = panel_stride<Word>(Width, block.depth);
    for (Index first = 0; first < round_up(block.lanes, Width); first += 4) {
        for (Index lane = first; lane < first + 4; ++lane) {
            if (lane < block.lanes) {
                reader.read(block.lane + lane, block.word, block.depth, lines[lane - first]);
            } else {
                std::fill_n(lines[lane - first], block.depth, Word());
            }
        }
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
    for (Index lane = 0; lane < round_up(block.lanes, Height); ++lane, to += panel_stride<Word>(1, block_depth)) {
        if (lane < block.lanes) {
            reader.read(block.lane + lane, block.word, block.depth, to);
        } else {
            std::fill_n(to, block.depth, Word());
        }
    }
}

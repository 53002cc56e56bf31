// result += leftᵀ·right from values that are rounded to 16 bits, which multiply at up to twice the rate of float32.
//
// In each run of `block_depth` terms, each lane has a unit of its own. The lane's length is then at most √2³¹ units, so
// by the Cauchy–Schwarz inequality no 32-bit sum overflows. A value is rounded up with a chance equal to its fraction,
// so that the errors are independent and have a mean of zero whatever the data.
#pragma once

#include <cmath>

#include "float_reader.hpp"
#include "product.hpp"

// Rounding adds up to 1 to a value, and so up to √block_depth to a length.
constexpr float longest_lane = 46300, largest_value = 32760;
static_assert(block_depth <= 256);

class RoundedBlock {
public:
    using Sums = Tile<std::int32_t, 2>;
    static constexpr int width = Sums::columns;
    static constexpr Index stride = panel_stride<std::int32_t>(width, block_depth / 2);
    // The lanes that are held as floats at once, in the second-level cache.
    static constexpr Index strip_lanes = 128;
    static constexpr Index strip_bytes = strip_lanes / width * panel_stride<float>(width, block_depth) * sizeof(float);
    static constexpr Index bytes = block_lanes / width * stride * sizeof(std::int32_t);

    std::int32_t* const words;
    double units[block_lanes];

    RoundedBlock(const Operand& operand, char* memory, std::uint64_t seed)
        : words(reinterpret_cast<std::int32_t*>(memory)), reader_(operand), lanes_(operand.lanes()) {
        for (std::uint32_t& state : states_) {  // SplitMix64
            std::uint64_t mixed = seed += 0x9e3779b97f4a7c15;
            mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
            mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
            state = std::uint32_t(mixed >> 32) | 1;
        }
    }

    // Packs the terms from `first` on, as panels of [pair of terms][width].
    void pack(Index first, Index terms, float* strip) {
        for (Index lane = 0; lane < lanes_; lane += strip_lanes) {
            const Block block = {lane, std::min(strip_lanes, lanes_ - lane), first, terms};
            pack_any_panels<width>(reader_, block, strip);
            for (Index at = 0; at < block.lanes; at += width) {
                const float* panel = strip + at / width * panel_stride<float>(width, terms);
                round_panel(panel, terms, words + (lane + at) / width * stride, units + lane + at);
            }
        }
    }

private:
    // GCC's and Clang's vectors, which span a panel's row on every instruction set.
    typedef float Floats __attribute__((vector_size(Isa::vector_bytes)));
    typedef std::int32_t Wholes __attribute__((vector_size(Isa::vector_bytes)));
    typedef std::uint32_t Bits __attribute__((vector_size(Isa::vector_bytes)));
    static constexpr int vectors = 2, lanes = width / vectors;

    const FloatReader<float> reader_;
    const Index lanes_;
    std::uint32_t states_[width];

    void round_panel(const float* panel, Index terms, std::int32_t* to, double* own_units) {
        const Floats* from = reinterpret_cast<const Floats*>(panel);
        Floats squares[vectors] = {}, largest[vectors] = {}, scales[vectors];
        for (Index p = 0; p < terms; ++p) {
            UNROLLED for (int v = 0; v < vectors; ++v) {
                const Floats square = from[p * vectors + v] * from[p * vectors + v];
                squares[v] += square;
                largest[v] = square > largest[v] ? square : largest[v];
            }
        }
        for (int j = 0; j < width; ++j) {
            const float length = std::sqrt(squares[j / lanes][j % lanes]), most = std::sqrt(largest[j / lanes][j % lanes]);
            // The floor is for squares that underflow. Those that overflow leave no finite sum.
            const float unit = std::max(std::max(length / longest_lane, most / largest_value), 1e-22f);
            scales[j / lanes][j % lanes] = 65536 / unit;
            own_units[j] = 65536.0 / scales[j / lanes][j % lanes];
        }
        Bits states[vectors];
        std::memcpy(states, states_, sizeof states);
        for (Index p = 0; p < terms; p += 2) {
            UNROLLED for (int v = 0; v < vectors; ++v) {
                // With 16 bits of fraction, random bits that are added carry into the whole part with the right chance.
                const Floats second = p + 1 < terms ? from[(p + 1) * vectors + v] : Floats{};
                const Bits low = Bits(__builtin_convertvector(from[p * vectors + v] * scales[v], Wholes));
                const Bits high = Bits(__builtin_convertvector(second * scales[v], Wholes));
                Bits& state = states[v];  // Marsaglia's xorshift
                state ^= state << 13;
                state ^= state >> 17;
                state ^= state << 5;
                const Bits pair = (low + (state & 0xffff)) >> 16 | ((high + (state >> 16)) & 0xffff0000);
                std::memcpy(to + p / 2 * width + v * lanes, &pair, sizeof pair);
            }
        }
        std::memcpy(states_, states, sizeof states);
    }
};

static_assert(2 * RoundedBlock::bytes + RoundedBlock::strip_bytes + cache_line <= most_scratch_bytes);

// Each operand has at most `block_lanes`. Without a right one it is the left one, which is then rounded only once.
// `steps` is raised to the largest unit of each lane, the left operand's first.
inline void add_rounded(const Operand& left, const Operand* right, const Result& result, std::uint64_t seed, double* steps) {
    char* memory = result.aligned_scratch<char>();
    float* strip = reinterpret_cast<float*>(memory + 2 * RoundedBlock::bytes);
    RoundedBlock a(left, memory, seed), b(right ? *right : left, memory + RoundedBlock::bytes, ~seed);
    const Index rows = left.lanes(), columns = right ? right->lanes() : rows;
    const RoundedBlock& other = right ? b : a;
    for (Index first = 0; first < left.depth(); first += block_depth) {
        const Index terms = std::min(block_depth, left.depth() - first);
        a.pack(first, terms, strip);
        if (right) b.pack(first, terms, strip);
        for (Index i = 0; i < rows; ++i) steps[i] = std::max(steps[i], a.units[i]);
        for (Index j = 0; j < columns; ++j) steps[rows + j] = std::max(steps[rows + j], other.units[j]);
        multiply_panels<RoundedBlock::Sums>(
            a.words, rows, other.words, columns, RoundedBlock::stride, divide_up(terms, 2), result,
            [&](const auto& tile, double* corner, Index row, Index column, Index height, Index width) {
                tile.add_scaled_to(corner, result.stride, a.units + row, other.units + column, height, width);
            });
    }
}

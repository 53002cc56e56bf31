// Reads 8-bit values as 32-bit words, each with as many consecutive terms of a sum as one instruction multiplies.
#pragma once

#include <type_traits>

#include "operand.hpp"

// Flipping the top bit turns an unsigned byte x into the signed byte x − 128, and a signed z into z + 128.
constexpr std::uint8_t top_bit = 0x80;

inline std::uint8_t flip_to_signed(const Operand& operand) { return operand.kind == 'u' ? top_bit : 0; }

// A word has two terms of 16 bits, or four of 8 bits. Terms past the operand's depth are zero.
template <int Terms>
class ByteReader {
public:
    using Word = std::int32_t;
    static constexpr int terms = Terms;
    const Lines lines;

    // Each byte is combined with `flip` by exclusive or.
    ByteReader(const Operand& operand, std::uint8_t flip) : lines(operand), flip_(flip) {}

    // Along the depth, a patch is counted in words.
    template <int Width>
    void read(Patch patch, Panels<Word> to) const {
        if (lines.item_stride == 1) return read_with<Width>(patch, to, std::integral_constant<Index, 1>());
        read_with<Width>(patch, to, lines.item_stride);
    }

private:
    using Term = std::conditional_t<Terms == 2, std::int16_t, std::int8_t>;
    // Words are interleaved so many at a time. The last group overlaps the one before, since a remainder would be slow.
    static constexpr Index group = 16;
    const std::uint8_t flip_;

    template <int Width, class Stride>
    void read_with(Patch patch, Panels<Word> to, Stride stride) const {
        // Several lines are read before any is copied, since a load that spans two recent stores has to wait for both.
        constexpr Index at_once = 4;
        alignas(cache_line) Word words[at_once][longest_patch + 4 * group];
        for (Index first = 0; first < patch.lines; first += at_once) {
            const Index count = std::min(at_once, patch.lines - first);
            for (Index i = 0; i < count; ++i) {
                Term* terms = reinterpret_cast<Term*>(words[i]);
                const Index made = lines.along_depth ? copy(patch.line + first + i, patch, stride, terms)
                                                     : interleave(patch.line + first + i, patch, stride, terms);
                std::memset(terms + made, 0, sizeof(Word[Width]));
            }
            Word* panel = to.values + first * to.line_stride;
            for (Index item = 0; item < patch.items; item += Width, panel += to.panel_stride) {
                for (Index i = 0; i < count; ++i) std::memcpy(panel + i * to.line_stride, words[i] + item, sizeof(Word[Width]));
            }
        }
    }

    // Both return the number of terms that they made.
    template <class Stride>
    Index copy(Index line, Patch patch, Stride stride, Term* __restrict to) const {
        const char* __restrict from = lines.at(line, patch.item * Terms);
        const Index count = std::min(patch.items * Terms, lines.length - patch.item * Terms);
        const std::uint8_t flip = flip_;
        for (Index i = 0; i < count; ++i) to[i] = std::int8_t(from[i * stride] ^ flip);
        return count;
    }

    template <class Stride>
    Index interleave(Index line, Patch patch, Stride stride, Term* __restrict to) const {
        const char* __restrict from = lines.at(line * Terms, patch.item);
        const Index terms = std::min<Index>(Terms, lines.count - line * Terms), next = lines.line_stride;
        const std::uint8_t flip = flip_;
        if (terms == Terms && patch.items >= group) {
            for (Index first = 0; first < patch.items; first += group) {
                const Index at = std::min(first, patch.items - group);
#pragma GCC unroll 1
                for (Index i = at; i < at + group; ++i) {
                    for (int t = 0; t < Terms; ++t) to[i * Terms + t] = std::int8_t(from[t * next + i * stride] ^ flip);
                }
            }
        } else {
            for (Index i = 0; i < patch.items; ++i) {
                for (int t = 0; t < Terms; ++t) {
                    to[i * Terms + t] = t < terms ? std::int8_t(from[t * next + i * stride] ^ flip) : 0;
                }
            }
        }
        return patch.items * Terms;
    }
};

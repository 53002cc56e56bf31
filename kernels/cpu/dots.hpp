// A product with few rows or few columns, of operands whose lines both run along the depth, as scores are.
//
// Each entry is a dot product whose terms fill the lanes of a register. So nothing is transposed, and no lane is idle.
#pragma once

#include "float_reader.hpp"
#include "product.hpp"

// The lines of the thin operand that stay in the second-level cache.
constexpr Index most_held_lines = 64;

// In a short product, adding up the lanes would take too much of the time.
inline bool suits_dots(const Operand& left, const Operand& right) {
    const Index thin = std::min(left.lanes(), right.lanes());
    return Lines(left).along_depth && Lines(right).along_depth && thin <= most_held_lines && left.depth() >= 6 * thin + 16;
}

template <class Real, int Bytes>
struct Lanes {
    typedef Real Vector __attribute__((vector_size(Bytes)));

    static Real sum(Vector whole) {
        if constexpr (Bytes == 2 * sizeof(Real)) {
            return whole[0] + whole[1];
        } else {
            typename Lanes<Real, Bytes / 2>::Vector halves[2];
            std::memcpy(halves, &whole, Bytes);
            return Lanes<Real, Bytes / 2>::sum(halves[0] + halves[1]);
        }
    }
};

template <class Real>
class Dots {
    using Register = Lanes<Real, Isa::vector_bytes>;
    using Vector = typename Register::Vector;
    static constexpr int lanes = Isa::vector_bytes / sizeof(Real), tile_streamed = 4, tile_held = 3;
    // No lane sums more than half of `block_depth` terms.
    static constexpr Index run = 4096 / sizeof(Real), stride = run + cache_line / sizeof(Real);
    static_assert(2 * run <= lanes * block_depth);
    static_assert((tile_streamed + most_held_lines) * stride * sizeof(Real) + cache_line <= most_scratch_bytes);

public:
    Dots(const Operand& left, const Operand& right, const Result& result)
        : holds_left_(left.lanes() < right.lanes()), streamed_(holds_left_ ? right : left),
          held_(holds_left_ ? left : right), result_(result) {}

    void add() {
        const Index count = streamed_.lines.count, depth = streamed_.lines.length;
        const Index step = even_step(depth, run, lanes);
        Real *streamed = result_.aligned_scratch<Real>(), *held = streamed + tile_streamed * stride;
        std::fill(streamed, held, Real());
        for (first_ = 0; first_ < depth; first_ += step) {
            terms_ = std::min(step, depth - first_);
            pack(held_, 0, held_.lines.count, held);
            for (Index line = 0; line < count; line += tile_streamed) {
                const Index lines = std::min<Index>(tile_streamed, count - line);
                pack(streamed_, line, lines, streamed);
                upcoming_ = prefetcher(streamed_, {line + tile_streamed, tile_streamed, first_, terms_});
                for (Index other = 0; other < held_.lines.count; other += tile_held) {
                    const Index rest = held_.lines.count - other;
                    const auto tile = rest == 1 ? &Dots::multiply<1> : rest == 2 ? &Dots::multiply<2> : &Dots::multiply<3>;
                    (this->*tile)(streamed, held + other * stride, line, lines, other);
                }
            }
        }
    }

private:
    const bool holds_left_;
    const FloatReader<Real> streamed_, held_;
    const Result& result_;
    Index first_ = 0, terms_ = 0;  // the run of the depth that is packed
    Prefetcher upcoming_;

    void pack(const FloatReader<Real>& reader, Index line, Index lines, Real* to) const {
        for (Index i = 0; i < lines; ++i, to += stride) {
            *reinterpret_cast<Vector*>(to + round_up(terms_, lanes) - lanes) = Vector{};
            reader.read(line + i, first_, terms_, to);
        }
    }

    template <int Held>
    void multiply(const Real* a, const Real* b, Index line, Index lines, Index other) {
        Vector sums[tile_streamed][Held] = {};
        for (Index p = 0; p < terms_;) {
            upcoming_.step();
            for (const Index stop = std::min<Index>(terms_, p + 16 * lanes); p < stop; p += lanes) {
                Vector right[Held];
                UNROLLED for (int j = 0; j < Held; ++j) right[j] = *reinterpret_cast<const Vector*>(b + j * stride + p);
                UNROLLED for (int i = 0; i < tile_streamed; ++i) {
                    Vector left = *reinterpret_cast<const Vector*>(a + i * stride + p);
                    KEEP_IN_REGISTER(left);
                    UNROLLED for (int j = 0; j < Held; ++j) sums[i][j] += left * right[j];
                }
            }
        }
        Real tile[tile_streamed][Held];
        UNROLLED for (int i = 0; i < tile_streamed; ++i) {
            UNROLLED for (int j = 0; j < Held; ++j) tile[i][j] = Register::sum(sums[i][j]);
        }
        for (Index i = 0; i < lines; ++i) {
            if (holds_left_) {
                for (int j = 0; j < Held; ++j) result_.add(other + j, line + i, &tile[i][j], 1, !first_);
            } else {
                result_.add(line + i, other, tile[i], Held, !first_);
            }
        }
    }
};

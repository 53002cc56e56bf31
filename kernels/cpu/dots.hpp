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

// Adds up the lanes of each of four registers, in fewer steps than one at a time would take.
template <class Real, int Count>
__attribute__((always_inline)) inline void sum_four(const typename VectorOf<Real, Count>::Type (&wholes)[4], Real* to) {
    if constexpr (Count * sizeof(Real) > 32) {
        typename VectorOf<Real, Count / 2>::Type halves[2], folded[4];
        UNROLLED for (int i = 0; i < 4; ++i) {
            std::memcpy(halves, &wholes[i], sizeof halves);
            folded[i] = halves[0] + halves[1];
        }
        sum_four<Real, Count / 2>(folded, to);
    } else if constexpr (sizeof(Real) == 4) {
        const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(wholes[0], wholes[1]), _mm256_hadd_ps(wholes[2], wholes[3]));
        _mm_storeu_ps(to, _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps(sums, 1)));
    } else {
        UNROLLED for (int i = 0; i < 4; i += 2) {
            const __m256d sums = _mm256_hadd_pd(wholes[i], wholes[i + 1]);
            _mm_storeu_pd(to + i, _mm_add_pd(_mm256_castpd256_pd128(sums), _mm256_extractf128_pd(sums, 1)));
        }
    }
}

template <class Real>
class Dots {
    static constexpr int lanes = Isa::vector_bytes / sizeof(Real), tile_streamed = 4, tile_held = 3;
    using Vector = typename VectorOf<Real, lanes>::Type;
    // No lane sums more than half of `block_depth` terms.
    static constexpr Index run = 4096 / sizeof(Real), longest_stride = run + cache_line / sizeof(Real);
    static_assert(2 * run <= lanes * block_depth && run <= longest_patch);
    // The room for streamed lines, in the first-level cache. Short ones are read several tiles at a time.
    static constexpr Index streamed_values = tile_streamed * longest_stride;
    static_assert((streamed_values + most_held_lines * longest_stride) * sizeof(Real) + cache_line <= most_scratch_bytes);

public:
    Dots(const Operand& left, const Operand& right, const Result& result)
        : holds_left_(left.lanes() < right.lanes()), streamed_(holds_left_ ? right : left),
          held_(holds_left_ ? left : right), result_(result),
          step_(even_step(left.depth(), run, panel_width<Real>)), stride_(step_ + cache_line / sizeof(Real)) {}

    void add() {
        const Index count = streamed_.lines.count, depth = streamed_.lines.length;
        const Index at_once = tile_streamed * std::max<Index>(1, longest_stride / 2 / stride_);
        Real *streamed = result_.aligned_scratch<Real>(), *held = streamed + streamed_values;
        std::fill_n(streamed, at_once * stride_, Real());
        for (first_ = 0; first_ < depth; first_ += step_) {
            terms_ = std::min(step_, depth - first_);
            read_lines(held_, {0, held_.lines.count, first_, terms_}, held, stride_);
            for (Index line = 0; line < count; line += at_once) {
                const Index lines = std::min(at_once, count - line);
                read_lines(streamed_, {line, lines, first_, terms_}, streamed, stride_);
                upcoming_ = prefetcher(streamed_, {line + at_once, at_once, first_, terms_});
                for (Index other = 0; other < held_.lines.count; other += tile_held) {
                    const Index rest = held_.lines.count - other;
                    const auto tiles = rest == 1 ? &Dots::multiply<1> : rest == 2 ? &Dots::multiply<2> : &Dots::multiply<3>;
                    (this->*tiles)(streamed, held + other * stride_, line, lines, other);
                }
            }
        }
    }

private:
    const bool holds_left_;
    const FloatReader<Real> streamed_, held_;
    const Result& result_;
    const Index step_, stride_;
    Index first_ = 0, terms_ = 0;  // the run of the depth that is packed
    Prefetcher upcoming_;

    template <int Held>
    void multiply(const Real* a, const Real* b, Index line, Index lines, Index other) {
        const Index stride = stride_, terms = terms_;
        for (const Index last = line + lines; line < last; line += tile_streamed, a += tile_streamed * stride) {
            Vector sums[Held][tile_streamed] = {};
            for (Index p = 0; p < terms;) {
                upcoming_.step();
                for (const Index stop = std::min<Index>(terms, p + 16 * lanes); p < stop; p += lanes) {
                    Vector right[Held];
                    UNROLLED for (int j = 0; j < Held; ++j) right[j] = *reinterpret_cast<const Vector*>(b + j * stride + p);
                    UNROLLED for (int i = 0; i < tile_streamed; ++i) {
                        Vector left = *reinterpret_cast<const Vector*>(a + i * stride + p);
                        KEEP_IN_REGISTER(left);
                        UNROLLED for (int j = 0; j < Held; ++j) sums[j][i] += left * right[j];
                    }
                }
            }
            Real tile[Held][tile_streamed];
            UNROLLED for (int j = 0; j < Held; ++j) sum_four<Real, lanes>(sums[j], tile[j]);
            const Index height = std::min<Index>(tile_streamed, last - line);
            if (holds_left_) {
                result_.add<tile_streamed>(other, line, Held, height, !first_, [&](Index j, Index i) { return tile[j][i]; });
            } else {
                result_.add<Held>(line, other, height, Held, !first_, [&](Index i, Index j) { return tile[j][i]; });
            }
        }
    }
};

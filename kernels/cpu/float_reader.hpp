// Reads lines of any stored type as shifted and scaled floats, straight into the panels of a product.
#pragma once

#include <functional>
#include <type_traits>

#include "intrinsics.hpp"
#include "operand.hpp"

struct Half {
    std::uint16_t bits;
};

// The type in which a value is shifted. Subtracting before the cast keeps a large offset from costing digits.
template <class Stored, class Real>
using ShiftType = std::conditional_t<sizeof(Stored) <= 2 || std::is_same_v<Stored, float>, Real, double>;

template <class Item, int Count>
struct VectorOf {
    typedef Item Type __attribute__((vector_size(Count * sizeof(Item))));
};

template <class Real, int Count>
Real sum_of_lanes(typename VectorOf<Real, Count>::Type whole) {
    if constexpr (Count == 2) {
        return whole[0] + whole[1];
    } else {
        typename VectorOf<Real, Count / 2>::Type halves[2];
        std::memcpy(halves, &whole, sizeof whole);
        return sum_of_lanes<Real, Count / 2>(halves[0] + halves[1]);
    }
}

// Loads as many stored values as fill 256 bits once they are `Exact`. Compilers widen short types one at a time.
template <class Stored, class Exact>
__attribute__((always_inline)) inline auto widened(const char* from) {
    constexpr int count = 32 / sizeof(Exact);
    using Wide = typename VectorOf<Exact, count>::Type;
    if constexpr (sizeof(Stored) <= 2) {
        __m128i bits;
        if constexpr (count * sizeof(Stored) == 16) bits = load<__m128i>(from);
        if constexpr (count * sizeof(Stored) == 8) bits = _mm_cvtsi64_si128(load<std::int64_t>(from));
        if constexpr (count * sizeof(Stored) == 4) bits = _mm_cvtsi32_si128(load<std::int32_t>(from));
        __m256 singles;
        if constexpr (std::is_same_v<Stored, Half>) singles = _mm256_cvtph_ps(bits);
        if constexpr (std::is_same_v<Stored, std::int8_t>) singles = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bits));
        if constexpr (std::is_same_v<Stored, std::uint8_t>) singles = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bits));
        if constexpr (std::is_same_v<Stored, std::int16_t>) singles = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(bits));
        if constexpr (std::is_same_v<Stored, std::uint16_t>) singles = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(bits));
        if constexpr (count == 8) {
            return Wide(singles);
        } else {
            return Wide(_mm256_cvtps_pd(_mm256_castps256_ps128(singles)));
        }
    } else if constexpr (std::is_same_v<Stored, float> && count == 4) {
        return Wide(_mm256_cvtps_pd(load<__m128>(from)));
    } else {
        return __builtin_convertvector(load<typename VectorOf<Stored, count>::Type>(from), Wide);
    }
}

// What becomes of each register of values: it is stored, or it and its squares are added to what is there.
struct Store {
    template <class Real, class Vector>
    static void put(Real* to, Vector values) {
        std::memcpy(to, &values, sizeof values);
    }
};

struct AddPowers {
    static constexpr Index to_squares = longest_patch + cache_line;

    template <class Real, class Vector>
    static void put(Real* to, Vector values) {
        Store::put(to, load<Vector>(to) + values);
        Store::put(to + to_squares, load<Vector>(to + to_squares) + values * values);
    }
};

// `shifts` has one for each column, or is null. Each register is loaded and stored whole: past the end of a line it is
// masked, and in a panel that is narrower it spills into the next line's place, or into the panel's spare cache line.
// A load may reach into the gaps between lines, but a line whose loads would pass the operand's end is copied first.
template <class Stored, class Real, int Width, class Sink>
void convert(const Lines& lines, const void* shifts, Patch patch, Panels<Real> to) {
    using Exact = ShiftType<Stored, Real>;
    constexpr int group = 32 / sizeof(Exact), reach = std::max(Width, group);
    constexpr Index size = sizeof(Stored);
    using Wide = typename VectorOf<Exact, group>::Type;
    using Narrow = typename VectorOf<Real, group>::Type;
    static constexpr Exact zeros[longest_patch] = {};

    const Exact* by_item = shifts && lines.are_rows ? static_cast<const Exact*>(shifts) + patch.item : zeros;
    const Exact* by_line = shifts && !lines.are_rows ? static_cast<const Exact*>(shifts) + patch.line : nullptr;
    const Index body = std::max<Index>(0, patch.items - reach + Width) / Width * Width;
    Exact last_shifts[3 * reach] = {}, kept[3 * reach] = {};
    std::copy(by_item + body, by_item + patch.items, last_shifts);
    std::fill_n(kept, patch.items - body, Exact(1));
    const Index read_bytes = (round_up(patch.items, Width) - Width + reach) * size;
    const char* const end = lines.at(lines.line_stride > 0 ? lines.count - 1 : 0, lines.length);
    const char* start = lines.at(patch.line, patch.item);
    const Index line_stride = lines.line_stride, item_stride = lines.item_stride;

    for (Index line = 0; line < patch.lines; ++line, start += line_stride) {
        const char* from = start;
        alignas(cache_line) Stored gathered[longest_patch + 2 * reach];
        if (item_stride != size || end - from < read_bytes) {
            for (Index i = 0; i < patch.items; ++i) gathered[i] = load<Stored>(from + i * item_stride);
            std::fill_n(gathered + patch.items, 2 * reach, Stored());
            from = reinterpret_cast<const char*>(gathered);
        }
        const Exact own_shift = by_line ? by_line[line] : 0;
        Real* panel = to.values + line * to.line_stride;
        const auto fill = [&](Index item, auto shifted) __attribute__((always_inline)) {
            UNROLLED for (int next = 0; next < Width; next += group) {
                const int at = std::min(next, reach - group);
                const Wide values = shifted(widened<Stored, Exact>(from + (item + at) * size), item + at);
                Sink::put(panel + at, __builtin_convertvector(values, Narrow));
            }
            panel += to.panel_stride;
        };
        Index item = 0;
        if (by_line) {
            for (; item < body; item += Width) fill(item, [&](Wide values, Index) { return values - own_shift; });
        } else {
            for (; item < body; item += Width) {
                fill(item, [&](Wide values, Index at) { return values - load<Wide>(by_item + at); });
            }
        }
        for (; item < patch.items; item += Width) {
            fill(item, [&](Wide values, Index at) {
                values -= load<Wide>(last_shifts + at - body) + own_shift;
                return load<Wide>(kept + at - body) > 0 ? values : Wide{};
            });
        }
    }
}

template <class Real>
class FloatReader {
public:
    using Word = Real;
    static constexpr int terms = 1;
    const Lines lines;

    explicit FloatReader(const Operand& operand) : lines(operand), operand_(operand) {}

    template <int Width, class Sink = Store>
    void read(Patch patch, Panels<Real> to) const {
        converter<Width, Sink>()(lines, operand_.shift, patch, to);
        if (operand_.scale) apply<Width>(operand_.scale, lines.are_rows, patch, to, std::divides<Real>());
        if (operand_.factor) apply<Width>(operand_.factor, !lines.are_rows, patch, to, std::multiplies<Real>());
    }

private:
    const Operand& operand_;

    template <int Width, class Operation>
    __attribute__((noinline)) static void apply(const void* values, bool by_item, Patch patch, Panels<Real> to,
                                                Operation operation) {
        const Real* __restrict by = static_cast<const Real*>(values) + (by_item ? patch.item : patch.line);
        for (Index line = 0; line < patch.lines; ++line) {
            Real* __restrict panel = to.values + line * to.line_stride;
            const auto change = [&](Index item, Index count) __attribute__((always_inline)) {
                for (Index i = 0; i < count; ++i) panel[i] = operation(panel[i], by_item ? by[item + i] : by[line]);
                panel += to.panel_stride;
            };
            Index item = 0;
            for (; item + Width <= patch.items; item += Width) change(item, Width);
            change(item, patch.items - item);
        }
    }

    template <int Width, class Sink>
    auto converter() const {
        const bool is_float = operand_.kind == 'f', is_signed = operand_.kind == 'i';
        switch (operand_.item_bytes) {
            case 1:
                return is_signed ? convert<std::int8_t, Real, Width, Sink> : convert<std::uint8_t, Real, Width, Sink>;
            case 2:
                if (is_float) return convert<Half, Real, Width, Sink>;
                return is_signed ? convert<std::int16_t, Real, Width, Sink> : convert<std::uint16_t, Real, Width, Sink>;
            case 4:
                if (is_float) return convert<float, Real, Width, Sink>;
                return is_signed ? convert<std::int32_t, Real, Width, Sink> : convert<std::uint32_t, Real, Width, Sink>;
            default:
                if (is_float) return convert<double, Real, Width, Sink>;
                return is_signed ? convert<std::int64_t, Real, Width, Sink> : convert<std::uint64_t, Real, Width, Sink>;
        }
    }
};

// Reads runs of any stored type as shifted and scaled floats.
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

// Calls `work` for each index below `count`, in groups that the compiler vectorises. The last group overlaps the one
// before it, since a short line would spend most of its time on a remainder.
template <class Work>
__attribute__((always_inline)) inline void in_groups(Index count, Work work) {
    constexpr Index group = 8;
    const auto from = [&](Index first) __attribute__((always_inline)) {
#pragma GCC unroll 1
        for (Index i = 0; i < group; ++i) work(first + i);
    };
    if (count < group) {
#pragma GCC unroll 1
        for (Index i = 0; i < count; ++i) work(i);
        return;
    }
    for (Index first = 0; first < count - group; first += group) from(first);
    from(count - group);
}

// There is a shift for each item (`step` 1), or the same for all of them (`step` 0).
template <class Stored, class Real>
void convert(const char* __restrict from, Index stride, const void* __restrict shifts, Index step, Index count,
             Real* __restrict to) {
    using Exact = ShiftType<Stored, Real>;
    const Exact* shift = static_cast<const Exact*>(shifts);
    constexpr Index size = sizeof(Stored);
    if (stride != size) {
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * stride)) - shift[i * step]);
    } else if (size < 4 && step) {  // a group would fill too little of a register
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * size)) - shift[i]);
    } else if (step) {
        in_groups(count, [&](Index i) { to[i] = Real(Exact(load<Stored>(from + i * size)) - shift[i]); });
    } else {
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * size)) - shift[0]);
    }
}

template <class Real>
void convert_halves(const char* from, Index stride, const void* shifts, Index step, Index count, Real* to) {
    constexpr Index run = 256;
    alignas(cache_line) float singles[run];
    for (Index first = 0; first < count; first += run) {
        const Index length = std::min(run, count - first);
        const char* start = from + first * stride;
        const auto widen = [&](const void* eight, Index to) {
            _mm256_storeu_ps(singles + to, _mm256_cvtph_ps(load<__m128i>(eight)));
        };
        if (stride == sizeof(Half) && length >= 8) {
            for (Index i = 0; i < length - 8; i += 8) widen(start + i * stride, i);
            widen(start + (length - 8) * stride, length - 8);
        } else {
            alignas(cache_line) Half halves[run] = {};
            for (Index i = 0; i < length; ++i) halves[i] = load<Half>(start + i * stride);
            for (Index i = 0; i < length; i += 8) widen(halves + i, i);
        }
        const Real* own = static_cast<const Real*>(shifts) + first * step;
        convert<float, Real>(reinterpret_cast<const char*>(singles), sizeof(float), own, step, length, to + first);
    }
}

template <class Real>
class FloatReader {
public:
    using Word = Real;
    static constexpr int terms = 1;
    const Lines lines;

    explicit FloatReader(const Operand& operand)
        : lines(operand), operand_(operand), convert_(converter(operand)),
          shift_(static_cast<const char*>(operand.shift ? operand.shift : &zero)),
          shift_bytes_(!operand.shift ? 0 : operand.item_bytes > (operand.kind == 'f' ? 4 : 2) ? 8 : sizeof(Real)) {}

    __attribute__((always_inline)) void read(Index line, Index first, Index count, Real* to) const {
        const bool across = lines.are_rows;
        const char* shift = shift_ + (across ? first : line) * shift_bytes_;
        convert_(lines.at(line, first), lines.item_stride, shift, across && shift_bytes_, count, to);
        if (operand_.scale) apply(operand_.scale, across, line, first, count, to, std::divides<Real>());
        if (operand_.factor) apply(operand_.factor, !across, line, first, count, to, std::multiplies<Real>());
    }

private:
    using Converter = void (*)(const char*, Index, const void*, Index, Index, Real*);
    static constexpr double zero = 0;
    const Operand& operand_;
    const Converter convert_;
    const char* const shift_;
    const Index shift_bytes_;  // of a `ShiftType`, or 0 where one zero stands for all the shifts

    template <class Operation>
    __attribute__((noinline)) static void apply(const void* values, bool varies_along_line, Index line, Index first,
                                                Index count, Real* __restrict to, Operation operation) {
        const Real* __restrict by = static_cast<const Real*>(values);
        if (varies_along_line) {
            for (Index i = 0; i < count; ++i) to[i] = operation(to[i], by[first + i]);
        } else {
            for (Index i = 0; i < count; ++i) to[i] = operation(to[i], by[line]);
        }
    }

    static Converter converter(const Operand& operand) {
        const bool is_float = operand.kind == 'f', is_signed = operand.kind == 'i';
        switch (operand.item_bytes) {
            case 1:
                return is_signed ? convert<std::int8_t, Real> : convert<std::uint8_t, Real>;
            case 2:
                if (is_float) return convert_halves<Real>;
                return is_signed ? convert<std::int16_t, Real> : convert<std::uint16_t, Real>;
            case 4:
                if (is_float) return convert<float, Real>;
                return is_signed ? convert<std::int32_t, Real> : convert<std::uint32_t, Real>;
            default:
                if (is_float) return convert<double, Real>;
                return is_signed ? convert<std::int64_t, Real> : convert<std::uint64_t, Real>;
        }
    }
};

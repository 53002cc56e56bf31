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

// One number for each item of a run (step 1), or the same for all of them (step 0).
struct Coefficients {
    const void* values;
    Index first, step;

    template <class T>
    const T* start() const {
        static constexpr T zero = 0;
        return values ? static_cast<const T*>(values) + first : &zero;
    }
};

// The first two loops are special cases of the third, written out so that the compiler vectorises them.
template <class Stored, class Real>
void convert(const char* __restrict from, Index stride, Coefficients shifts, Index count, Real* __restrict to) {
    using Exact = ShiftType<Stored, Real>;
    const Exact* __restrict shift = shifts.start<Exact>();
    constexpr Index size = sizeof(Stored);
    if (stride == size && shifts.step == 1) {
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * size)) - shift[i]);
    } else if (stride == size) {
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * size)) - shift[0]);
    } else {
        for (Index i = 0; i < count; ++i) to[i] = Real(Exact(load<Stored>(from + i * stride)) - shift[i * shifts.step]);
    }
}

template <class Real>
void convert_halves(const char* from, Index stride, Coefficients shifts, Index count, Real* to) {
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
        const Coefficients own = {shifts.values, shifts.first + first * shifts.step, shifts.step};
        convert<float, Real>(reinterpret_cast<const char*>(singles), sizeof(float), own, length, to + first);
    }
}

template <class Real>
class FloatReader {
public:
    using Word = Real;
    static constexpr int terms = 1;
    const Lines lines;

    explicit FloatReader(const Operand& operand) : lines(operand), operand_(operand), convert_(converter(operand)) {}

    void read(Index line, Index first, Index count, Real* to) const {
        const bool across = lines.are_rows;
        convert_(lines.at(line, first), lines.item_stride, select(operand_.shift, across, line, first), count, to);
        if (operand_.scale) apply(select(operand_.scale, across, line, first), count, to, std::divides<Real>());
        if (operand_.factor) apply(select(operand_.factor, !across, line, first), count, to, std::multiplies<Real>());
    }

private:
    using Converter = void (*)(const char*, Index, Coefficients, Index, Real*);
    const Operand& operand_;
    const Converter convert_;

    static Coefficients select(const void* values, bool varies_along_line, Index line, Index first) {
        return values && varies_along_line ? Coefficients{values, first, 1} : Coefficients{values, line, 0};
    }

    template <class Operation>
    static void apply(Coefficients coefficients, Index count, Real* __restrict to, Operation operation) {
        const Real* __restrict by = coefficients.start<Real>();
        if (coefficients.step == 1) {
            for (Index i = 0; i < count; ++i) to[i] = operation(to[i], by[i]);
        } else {
            for (Index i = 0; i < count; ++i) to[i] = operation(to[i], by[0]);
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

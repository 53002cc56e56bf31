// The functions that Python calls, compiled once for each `Isa`. No operand may be empty.
#pragma once

#include "byte_reader.hpp"
#include "column_sums.hpp"
#include "dots.hpp"
#include "export.hpp"
#include "float_reader.hpp"
#include "product.hpp"
#include "rounded.hpp"
#include "sparse.hpp"

template <class Real>
static void add_float_product(const Operand& left, const Operand& right, const Result& result) {
    if (&left != &right && suits_dots(left, right)) return Dots<Real>(left, right, result).add();
    using Sums = Tile<Real>;
    const FloatReader<Real> a(left), b(right);
    const Index lanes = left.lanes();
    // Where packing takes much of the time, an operand that is multiplied by itself is packed only once.
    if (&left != &right || lanes * sizeof(Real) > 2048) return Product(a, b, result).add(lanes, right.lanes(), left.depth());
    Real* panels = result.aligned_scratch<Real>();
    for (Index first = 0; first < left.depth(); first += result.run) {
        const Index depth = std::min(result.run, left.depth() - first);
        pack_any_panels<Sums::columns>(a, {0, lanes, first, depth}, panels);
        multiply_panels<Sums>(panels, lanes, panels, lanes, panel_stride<Real>(Sums::columns, depth), depth, result,
                              [&](const Sums& tile, double* corner, Index, Index, Index height, Index width) {
                                  tile.add_to(corner, result.stride, result.sign, height, width);
                              });
    }
}

EXPORT Index scratch_bytes() { return most_scratch_bytes; }

EXPORT void add_single_product(const Operand* left, const Operand* right, const Result* result) {
    add_float_product<float>(*left, *right, *result);
}

EXPORT void add_double_product(const Operand* left, const Operand* right, const Result* result) {
    add_float_product<double>(*left, *right, *result);
}

// The exact product of signed bytes, or of unsigned ones less 128.
EXPORT void add_byte_product(const Operand* left, const Operand* right, const Result* result) {
    constexpr int terms = Isa::terms_per_word;
    static_assert(block_depth * terms * (255 + 128) * 128 <= INT32_MAX, "a tile's sums must not overflow");
    const std::uint8_t offset = terms == 4 ? top_bit : 0;  // see Product::cancel_offset
    const ByteReader<terms> a(*left, flip_to_signed(*left) ^ offset), b(*right, flip_to_signed(*right));
    Product(a, b, *result).add(left->lanes(), right->lanes(), divide_up(left->depth(), terms));
}

EXPORT void add_rounded_product(const Operand* left, const Operand* right, const Result* result, std::uint64_t seed,
                                double* steps) {
    add_rounded(*left, right, *result, seed, steps);
}

EXPORT void add_sparse_power_sums(const SparseRows* rows, const double* origin, double (*sums)[3]) {
    add_sparse_powers(*rows, origin, sums);
}

EXPORT void add_sparse_product(const SparseRows* rows, const SparseProduct* task, Index real_bytes) {
    static_assert(sparse_block_rows * sparse_row_bytes + cache_line <= most_scratch_bytes);
    real_bytes == 4 ? add_sparse<float>(*rows, *task) : add_sparse<double>(*rows, *task);
}

EXPORT void move_sparse_sums(void* sums, double* score_sums, const double* shift, double* total, Index count,
                             Index width, Index real_bytes) {
    if (real_bytes == 4) return move_sums(static_cast<float*>(sums), score_sums, shift, total, count, width);
    move_sums(static_cast<double*>(sums), score_sums, shift, total, count, width);
}

// Adds each column's sum, and its sum of squares, in float64.
EXPORT void add_power_sums(const Operand* operand, double* sums, double* squares) {
    const FloatReader<double> reader(*operand);
    if (reader.lines.are_rows) {
        add_row_powers(reader, sums, squares);
    } else {
        add_column_powers(reader, sums, squares);
    }
}

EXPORT void add_byte_sums(const Operand* operand, double* sums) { add_byte_columns(*operand, sums); }

// Copies the lower triangle onto the upper one, a cache line of each row at a time.
EXPORT void mirror(double* matrix, Index order) {
    constexpr Index side = 8;
    for (Index top = 0; top < order; top += side) {
        for (Index column = top; column < order; ++column) {
            for (Index row = top; row < std::min(top + side, column); ++row) {
                matrix[row * order + column] = matrix[column * order + row];
            }
        }
    }
}

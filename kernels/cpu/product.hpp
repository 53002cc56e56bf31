// result += sign · leftᵀ·right, in the loops of BLIS: a block of the right operand stays in the outer caches, a block
// of the left one in the second level, and one panel of the right one in the first.
#pragma once

#include "micro_kernel.hpp"
#include "pack.hpp"

// gpu_pca/backends/cpu/kernels.py has the same fields.
struct Result {
    double* values;
    Index stride;  // between rows, in values
    double sign;
    // Entry (i, j) is needed only if j ≤ i + diagonal. A tile that the diagonal crosses is computed whole.
    Index diagonal;
    char* scratch;  // of `most_scratch_bytes`, in any alignment
    // If not null, the left operand holds `digits` lanes for each row of the result, and these replace `sign`.
    const double* units;
    Index run;  // the most words that are summed in registers, up to `block_depth`
    // If not null, the result is overwritten: each of its rows starts from this one. It may then be of float32.
    const void* start;
    Index item_bytes;

    template <class Word>
    Word* aligned_scratch() const {
        return reinterpret_cast<Word*>(round_up(reinterpret_cast<Index>(scratch), cache_line));
    }

    char* at(Index row, Index column) const { return reinterpret_cast<char*>(values) + (row * stride + column) * item_bytes; }

    // Adds `sum(i, j)` to a tile of up to `Width` columns. `is_first` tells that nothing has been added to it yet.
    template <int Width, class Sum>
    __attribute__((always_inline)) void add(Index row, Index column, Index height, Index width, bool is_first, Sum sum) const {
        const auto add_as = [&](auto factor) __attribute__((always_inline)) {
            using Item = decltype(factor);
            Item* to = reinterpret_cast<Item*>(values) + row * stride + column;
            const bool starts = start && is_first;
            const Item* from = starts ? static_cast<const Item*>(start) + column : to;
            add_pieces<Width>(to, stride, from, starts ? 0 : stride, height, 0, width, [&](Index i, Index j) {
                return factor * sum(i, j);
            });
        };
        item_bytes == sizeof(float) ? add_as(float(sign)) : add_as(sign);
    }

private:
    // A narrow tile is split into pieces whose widths the compiler knows, and so can move in whole registers.
    template <int Piece, class Item, class Term>
    __attribute__((always_inline)) static void add_pieces(Item* to, Index stride, const Item* from, Index from_stride,
                                                          Index height, Index done, Index width, Term term) {
        if (width - done >= Piece) {
#pragma GCC unroll 1
            for (Index i = 0; i < height; ++i) {
                Item line[Piece];
                for (Index j = 0; j < Piece; ++j) line[j] = from[i * from_stride + done + j] + term(i, done + j);
                std::memcpy(to + i * stride + done, line, sizeof line);
            }
            done += Piece;
        }
        if constexpr (Piece > 1) add_pieces<(Piece + 1) / 2>(to, stride, from, from_stride, height, done, width, term);
    }
};

constexpr Index left_block_bytes = 192 << 10;
// With a single block on the left, the right one is used only once, so it is kept to the second level too.
constexpr Index thin_block_lanes = 256;
// Both packed blocks, in float64, with their spare cache lines.
constexpr Index most_scratch_bytes = left_block_bytes + block_lanes * block_depth * 8 + (32 << 10);

// Multiplies two blocks that are both packed as right operands, so that a symmetric product packs its values only once.
// `add(tile, corner, row, column, height, width)` moves each tile to the result.
template <class Sums, class Word, class Add>
void multiply_panels(const Word* left, Index rows, const Word* right, Index columns, Index stride, Index depth,
                     const Result& result, Add add) {
    // No tile crosses the end of a panel, so they share its rows as evenly as they can.
    constexpr Index panel = Sums::columns, group_rows = 256;
    constexpr Index tile_rows = round_up(divide_up(panel, divide_up(panel, Sums::rows)), Sums::row_step);
    alignas(cache_line) const Word zeros[panel] = {};
    Sums tile;
    for (Index top = 0; top < rows; top += group_rows) {
        for (Index column = 0; column < columns; column += panel) {
            const Index width = std::min(panel, columns - column);
            for (Index row = top, height; row < std::min(rows, top + group_rows); row += height) {
                height = std::min({tile_rows, panel - row % panel, rows - row});
                if (column >= row + height + result.diagonal) continue;
                double* corner = result.values + row * result.stride + column;
                tile.destination = {corner, result.stride * 8, width * 8, height};
                const Word *a = left + row / panel * stride + row % panel, *b = right + column / panel * stride;
                tile.template compute<1, panel>(a, b, zeros, depth, height, width);
                add(tile, corner, row, column, height, width);
            }
        }
    }
}

template <class Reader>
Prefetcher prefetcher(const Reader& reader, Block block) {
    const Lines& lines = reader.lines;
    const Index term = block.word * Reader::terms, terms = block.depth * Reader::terms;
    const Index line = lines.along_depth ? block.lane : term, item = lines.along_depth ? term : block.lane;
    const Index count = std::min(lines.along_depth ? block.lanes : terms, lines.count - line);
    const Index items = std::min(lines.along_depth ? terms : block.lanes, lines.length - item);
    if (count <= 0 || items <= 0 || lines.item_stride <= 0 || lines.item_stride > 8) return {};
    return {lines.at(line, item), lines.line_stride, items * lines.item_stride, count};
}

template <class Reader>
class Product {
    using Word = typename Reader::Word;
    using Sums = Tile<Word>;
    static constexpr Index most_rows = left_block_bytes / (block_depth * sizeof(Word));
    static constexpr Index line_stride = panel_stride<Word>(1, block_depth);
    static_assert(most_rows % Sums::rows == 0 && most_rows <= block_lanes);

public:
    Product(const Reader& left, const Reader& right, const Result& result) : left_(left), right_(right), result_(result) {}

    void add(Index rows, Index columns, Index depth) {
        const Index row_step = even_step(rows, most_rows, Sums::rows);
        const Index column_step = even_step(columns, rows > most_rows ? block_lanes : thin_block_lanes, Sums::columns);
        const Index depth_step = even_step(depth, result_.run, cache_line / sizeof(Word));
        Word* packed_left = result_.aligned_scratch<Word>();
        Word* packed_right = packed_left + row_step * line_stride;

        for (Index word = 0; word < depth; word += depth_step) {
            const Index words = std::min(depth_step, depth - word);
            Index packed_row = -1;
            for (Index column = 0; column < columns; column += column_step) {
                const Block right = {column, std::min(column_step, columns - column), word, words};
                pack_right(right, packed_right);
                for (Index row = std::max<Index>(0, column - result_.diagonal); row < rows; row += row_step) {
                    const Block left = {row, std::min(row_step, rows - row), word, words};
                    if (row != packed_row) pack_left(left, packed_left);
                    packed_row = row;
                    // What is packed next: more rows, or else more columns, or else the next words of the longer side.
                    Prefetcher upcoming;
                    if (row + row_step < rows) {
                        upcoming = prefetcher(left_, {row + row_step, row_step, word, words});
                    } else if (column + column_step < columns) {
                        upcoming = prefetcher(right_, {column + column_step, column_step, word, words});
                    } else if (rows > columns) {
                        upcoming = prefetcher(left_, {0, row_step, word + words, depth_step});
                    } else {
                        upcoming = prefetcher(right_, {0, column_step, word + words, depth_step});
                    }
                    multiply_blocks(left, right, packed_left, packed_right, upcoming);
                }
            }
        }
    }

private:
    const Reader &left_, &right_;
    const Result& result_;
    // What the sums of each column of the right block start from.
    alignas(cache_line) Word start_[block_lanes] = {};

    void pack_left(Block block, Word* to) const {
        if (left_.lines.along_depth) {
            pack_lines<Sums::rows>(left_, block, to);
        } else {
            pack_panels<Sums::rows>(left_, block, to);
        }
    }

    void pack_right(Block block, Word* to) {
        pack_any_panels<Sums::columns>(right_, block, to);
        if constexpr (std::is_integral_v<Word> && Isa::terms_per_word == 4) cancel_offset(block, to);
    }

    // vpdpbusd takes its left operand unsigned, as z + 128. Sums that start from −128·Σ right cancel that offset.
    void cancel_offset(Block block, const Word* panel) {
        const Word offset = load<Word>("\x80\x80\x80\x80");
        alignas(cache_line) const Word zeros[Sums::columns] = {};
        Sums tile;
        for (Index first = 0; first < block.lanes; first += Sums::columns) {
            tile.template multiply<1, 2, 0, 0>(&offset, panel, zeros, block.depth);
            for (Index j = 0; j < Sums::columns; ++j) start_[first + j] = -tile.sums[0][j];
            panel += panel_stride<Word>(Sums::columns, block.depth);
        }
    }

    void multiply_blocks(Block left, Block right, const Word* packed_left, const Word* b, Prefetcher upcoming) const {
        const Index depth = left.depth;
        Sums tile;
        tile.upcoming = upcoming;
        for (Index j = 0; j < right.lanes; j += Sums::columns, b += panel_stride<Word>(Sums::columns, depth)) {
            const Index column = right.lane + j, width = std::min<Index>(Sums::columns, right.lanes - j);
            for (Index i = 0; i < left.lanes; i += Sums::rows) {
                const Index row = left.lane + i, height = std::min<Index>(Sums::rows, left.lanes - i);
                if (column >= row + height + result_.diagonal) continue;
                const Index top = result_.units ? row / digits : row;
                double* corner = reinterpret_cast<double*>(result_.at(top, column));
                const Index bytes = result_.item_bytes;
                tile.destination = {corner, result_.stride * bytes, width * bytes, result_.units ? height / digits : height};
                if (left_.lines.along_depth) {
                    const Word* a = packed_left + i * line_stride;
                    tile.template compute<line_stride, 1>(a, b, start_ + j, depth, height, width);
                } else {
                    const Word* a = packed_left + i / Sums::rows * panel_stride<Word>(Sums::rows, depth);
                    tile.template compute<1, Sums::rows>(a, b, start_ + j, depth, height, width);
                }
                if (result_.units) {
                    tile.add_digits_to(corner, result_.stride, result_.units + top, height, width);
                } else if (!result_.start) {
                    tile.add_to(corner, result_.stride, result_.sign, height, width);
                } else {
                    result_.add<Sums::columns>(row, column, height, width, !left.word,
                                               [&](Index i, Index j) { return tile.sums[i][j]; });
                }
            }
        }
    }
};

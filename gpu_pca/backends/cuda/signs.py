"""The signs of components that are on a GPU, without `argmax`, which takes seconds to compile."""

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, Array, spans

# A large entry is ranked by its distance from the row's end, with its own sign. So the first has the largest rank.
_rank = cupy.ElementwiseKernel(
    "T value, T top, T bottom, T share, int64 width",
    "float64 rank",
    """
    const T least = share * (top > -bottom ? top : -bottom);
    rank = value >= least ? width - i % width : -value >= least ? i % width - width : 0;
    """,
    "rank_large_entries",
)
_flip = cupy.ElementwiseKernel(
    "float64 top, float64 bottom", "T value", "if (top < -bottom) value = -value;", "flip_rows"
)


def make_first_large_positive(rows: Array, share: float) -> Array:
    """Flip rows in place, and return the sign that each was given, on the host.

    An entry is large if its magnitude reaches `share` of the largest in its row.
    """
    width = rows.shape[1]
    extremes = cupy.empty((2, len(rows), 1))
    for strip in spans(len(rows), min(1 << 24, rows.size // 8) // width):
        block = rows[strip]
        top, bottom = block.max(axis=1, keepdims=True), block.min(axis=1, keepdims=True)
        ranks = _rank(block, top, bottom, share, width, cupy.empty(block.shape, DOUBLE))
        top, bottom = extremes[:, strip]
        _flip(ranks.max(axis=1, keepdims=True, out=top), ranks.min(axis=1, keepdims=True, out=bottom), block)
    return np.sign(extremes.get().sum(axis=(0, 2)))

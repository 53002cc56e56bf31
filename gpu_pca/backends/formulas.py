"""The formulas that are applied to every block's column statistics, in NumPy and again as one GPU kernel each.

Written with CuPy's array operations they would be twenty kernels, each compiled on first use and launched for every
block. `cupy.fuse` is no substitute: it rounds their constants to float16.
"""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, DType, is_on_gpu

# A column that varies keeps at least this sum of squares, even where its squares underflow.
LEAST_SQUARES = 1e-300


def about_mean(sums: Array, squares: Array, weight: float) -> tuple[Array, Array]:
    """Return mean − origin and the squares about the mean, from the sums of deviations and of their squares."""
    if is_on_gpu(sums):
        code = f"""
            offset = sums / weight;
            centred = fmax(squares - sums * offset, sums != 0 ? {LEAST_SQUARES} : 0.0);
        """
        return tuple(_kernel("about_mean", "sums squares weight", "offset centred", code)(sums, squares, weight))
    offset = sums / weight
    return offset, np.maximum(squares - sums * offset, np.where(sums != 0, LEAST_SQUARES, 0.0))


def short_shift(origin: Array, offset: Array, squares: Array, weight: float, dtype: DType) -> tuple[Array, Array]:
    """Return a shift that `dtype` holds, near the mean `origin + offset`; and (mean − shift)·√weight.

    The shift is a multiple of the power of two in (σ/4, σ/2]. Discrete data then keeps its short mantissas, whose
    products would otherwise all round the same way.
    """
    if is_on_gpu(origin):
        code = """
            const double spread = sqrt(squares / weight);
            int exponent;
            frexp(spread, &exponent);
            const double step = ldexp(0.25, exponent);
            const double near = spread > 0 ? rint((origin + offset) / step) * step : origin;
            shift = is_single ? (double)(float)near : near;
            excess = ((origin - shift) + offset) * sqrt(weight);
        """
        kernel = _kernel("short_shift", "origin offset squares weight is_single", "shift excess", code)
        return tuple(kernel(origin, offset, squares, weight, float(dtype == SINGLE)))
    spread = np.sqrt(squares / weight)
    step = np.ldexp(0.25, np.frexp(spread)[1])
    shift = np.where(spread > 0, np.rint((origin + offset) / step) * step, origin).astype(dtype).astype(DOUBLE)
    return shift, ((origin - shift) + offset) * math.sqrt(weight)


def half_units(squares: Array, excess: Array) -> Array:
    """Return a power of two for each column, in units of which none of its shifted values overflows float16.

    No value exceeds the length of its column, whose square is `squares` + `excess`².
    """
    if is_on_gpu(squares):
        code = """
            int exponent;
            frexp(sqrt(squares + excess * excess), &exponent);
            units = ldexp(1.0, exponent - 15);
        """
        return _kernel("half_units", "squares excess", "units", code)(squares, excess)
    return np.ldexp(2.0**-15, np.frexp(np.sqrt(squares + excess * excess))[1])


@cache
def _kernel(name: str, inputs: str, outputs: str, code: str) -> Any:
    parameters = (", ".join(f"float64 {word}" for word in names.split()) for names in (inputs, outputs))
    return sys.modules["cupy"].ElementwiseKernel(*parameters, code, name)

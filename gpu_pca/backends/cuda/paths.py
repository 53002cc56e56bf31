"""Each operation in plain CuPy, and the record of which fast paths have passed their checks and replace those."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cupy
import numpy as np

from gpu_pca.arrays import DOUBLE, SINGLE, Array, spans
from gpu_pca.backends.base import byte_shift
from gpu_pca.backends.cuda.driver import first_line

# Bounds the temporaries, which the fast paths do without.
STRIP_VALUES = 1 << 22
# 1,024 products of int8 values sum to at most 2²⁴. TF32 holds the factors exactly too.
EXACT_TERMS = 1024

NOT_SUPPORTED = 15  # CUBLAS_STATUS_NOT_SUPPORTED

TITLES = {
    "kernels": "fused kernels",
    "floats": "cuBLAS float products",
    "integers": "int8 tensor-core products",
    "halves": "float16 tensor-core products",
    "digits": "products of floats and bytes",
    "sparse": "kernels for sparse blocks",
}
# Few fits use these, so each is compiled and checked only when one does. `doctor` lists it with the other path named.
OCCASIONAL = {"halves": "floats", "digits": "integers", "sparse": "kernels"}


def strips(matrix: Array) -> list[slice]:
    return spans(len(matrix), STRIP_VALUES * len(matrix) // max(1, matrix.size))


class PlainKernels:
    def column_sums(self, values: Array, weights: Array = None, origin_row: int = 0) -> tuple[Array, Array, Array]:
        """Sum as `Backend.column_sums` does, for dense values."""
        origin = values[origin_row].astype(DOUBLE)
        sums, squares = cupy.zeros_like(origin), cupy.zeros_like(origin)
        for rows in strips(values):
            deviations = values[rows] - origin
            terms = deviations if weights is None else deviations * weights[rows, None]
            sums += terms.sum(axis=0)
            terms *= deviations
            squares += terms.sum(axis=0)
        return origin, sums, squares

    def shift(self, values: Array, shift: Array, out: Array) -> None:
        """Set out = values − shift, for a contiguous `shift` and an `out` from `carve_like`."""
        for rows in strips(values):
            out[rows] = values[rows] - shift

    def pack_bytes(self, lines: Array, out: Array, sums: Array, sum_each_term: bool) -> None:
        """Set out = lines − byte_shift as int8, zero padded. `sums` gains its column sums or its row sums."""
        out.fill(0)
        inner = out[: lines.shape[0], : lines.shape[1]]
        for rows in strips(lines):
            inner[rows] = (lines[rows] ^ byte_shift(lines.dtype)).view(np.int8)
        sums += inner.sum(axis=0 if sum_each_term else 1, dtype=np.int64)

    def pack_halves(self, lines: Array, out: Array, shift: Array, units: Array, weights: Array | None) -> None:
        """Set out = (lines − shift) / units · √weights as float16, zero padded. Only `weights` runs along a line."""
        out.fill(0)
        roots = 1.0 if weights is None else cupy.sqrt(weights)
        for rows in strips(lines):
            out[rows, : lines.shape[1]] = (lines[rows] - shift[rows, None]) / units[rows, None] * roots

    def widen(self, tile: Array, total: Array, top: int, left: int, units: Array = None) -> None:
        """Add a tile to the lower triangle of `total`, times units[i]·units[j] if there are units.

        A tile with three axes is a stack, whose layers are all added. What reaches past the edge of `total` is padding.
        The upper triangle may be left in any state.
        """
        tile = tile.sum(axis=0, dtype=DOUBLE) if tile.ndim == 3 else tile
        target = total[top : top + tile.shape[0], left : left + tile.shape[1]]
        for rows in strips(target):
            terms = tile[rows, : target.shape[1]].astype(DOUBLE)
            if units is not None:
                terms *= units[top:][rows, None]
                terms *= units[left : left + target.shape[1]]
            target[rows] += terms

    def mirror(self, matrix: Array) -> None:
        """Copy the lower triangle onto the upper one."""
        for rows in strips(matrix):
            matrix[: rows.start, rows] = matrix[rows, : rows.start].T
            corner = cupy.tril(matrix[rows, rows])
            matrix[rows, rows] = corner + cupy.tril(corner, -1).T


class PlainSparse:
    def dense(self, matrix: Array, rows: slice) -> Array:
        return matrix[rows].toarray()

    def column_sums(self, matrix: Array, weights: Array | None, origin_row: int) -> tuple[Array, Array, Array]:
        """Sum as `Backend.column_sums` does, for a CSR block."""
        (rows, width), columns = matrix.shape, matrix.indices
        counts, sums, squares = cupy.zeros((3, width))
        cupy.add.at(counts, columns, 1.0)
        origin = self.dense(matrix, slice(origin_row, origin_row + 1))[0].astype(DOUBLE) * (counts == rows)
        terms = deviations = matrix.data - origin[columns]
        if weights is not None:
            terms = deviations * weights[cupy.searchsorted(matrix.indptr, cupy.arange(len(columns)), "right") - 1]
        cupy.add.at(sums, columns, terms)
        cupy.add.at(squares, columns, terms * deviations)
        return origin, sums, squares


class PlainProducts:
    """out = alpha·product + beta·out. alpha is ±1; beta is 1, or 0 if `out` is not initialised.

    The rows of `out` are contiguous.
    """

    def gemm(self, left: Array, right: Array, out: Array, beta: int, alpha: int = 1) -> None:
        """Compute left @ right, for two float32 or float64 matrices, or two int8 ones with an int32 `out`."""
        if not beta:
            out.fill(0)
        # Floats go through float64, which CUPY_TF32 does not touch.
        dtype = SINGLE if left.itemsize == 1 else DOUBLE
        for run in spans(len(right), EXACT_TERMS):
            factor = alpha * right[run].astype(dtype, copy=False)
            for rows in strips(out if out.shape[1] > len(factor) else left[:, run]):
                out[rows] += (left[rows, run].astype(dtype, copy=False) @ factor).astype(out.dtype, copy=False)

    def syrk(self, terms: Array, out: Array, beta: int, alpha: int = 1) -> None:
        """Compute at least the lower triangle of termsᵀ @ terms."""
        self.gemm(terms.T, terms, out, beta, alpha)

    def add_stacked(self, terms: Array, out: Array) -> None:
        """Cut the rows into equal runs R, one for each layer of the contiguous `out`, and add RᵀR to that layer."""
        for run, layer in zip(spans(len(terms), len(terms) // len(out)), out, strict=True):
            self.gemm(terms[run].T, terms[run], layer, 1)


@dataclass
class Paths:
    kernels: PlainKernels = field(default_factory=PlainKernels)
    floats: PlainProducts = field(default_factory=PlainProducts)
    integers: PlainProducts = field(default_factory=PlainProducts)
    halves: PlainProducts = field(default_factory=PlainProducts)
    digits: Any = None  # the class DigitMultiplier, once it has passed its check
    sparse: PlainSparse = field(default_factory=PlainSparse)
    # Why a fast path is not in use, by the name of its field.
    faults: dict[str, str] = field(default_factory=dict)
    # Fast paths that have yet to be checked, each with its check.
    candidates: dict[str, tuple[object, Callable[[Any], None]]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def works(self, name: str) -> bool:
        """Tell whether a fast path is in use. The first call checks it on the current device."""
        with self._lock:
            if name in self.candidates:
                fast, check = self.candidates[name]
                try:
                    check(fast)
                except MemoryError:
                    raise
                except Exception as error:  # NVRTC's, cuBLAS's and the driver's share no narrower class
                    self.give_up(name, first_line(error))
                else:
                    setattr(self, name, fast)
                del self.candidates[name]
        return name not in self.faults

    def check_all(self) -> dict[str, str | None]:
        """Return, by title, the fault of each kind of fast path."""
        faults = {name: None if self.works(name) else self.faults[name] for name in TITLES}
        for name, kind in OCCASIONAL.items():
            fault = faults.pop(name)
            faults[kind] = faults[kind] or fault
        return {TITLES[name]: fault for name, fault in faults.items()}

    def byte_product(self, left: Array, right: Array, out: Array, beta: int) -> None:
        """Compute left @ rightᵀ for packed int8 operands. cuBLAS may refuse a large shape after passing the check."""
        try:
            self.integers.gemm(left, right.T, out, beta)
        except RuntimeError as error:
            if getattr(error, "status", None) != NOT_SUPPORTED:
                raise
            self.integers = PlainProducts()
            self.give_up("integers", str(error))
            self.integers.gemm(left, right.T, out, beta)

    def give_up(self, name: str, reason: str) -> None:
        self.faults[name] = reason
        warnings.warn(self.note(name), RuntimeWarning, stacklevel=2)

    def note(self, name: str) -> str:
        substitute = "float32 or float64" if name in ("halves", "digits") else "Plain CuPy"
        return (
            f"The {TITLES[name]} do not work on this GPU ({self.faults[name]}). {substitute} is used instead, "
            "which is as accurate but slower. Newer CUDA libraries may help; see `gpu-pca doctor`."
        )

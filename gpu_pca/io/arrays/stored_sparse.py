"""A sparse matrix on disk, read a run of rows at a time. Only CSR can be read so: `sorted_entries.py` makes it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpu_pca.arrays import SINGLE, Array, DType, lazy_spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.raw import row_name
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.source import Access, Batch, Block, Schema, Source, checked_dtype, checked_shape

MAX_SIDE = 2**31 - 1
# Pointers or entries that are looked at together.
PIECE = 1 << 17
# The planner sizes blocks by the densest run of this many rows.
_RUN = 256


class Compressed(NamedTuple):
    """The vectors of CSR or CSC. Each has a `shape` and a `dtype`, and slicing it gives an array."""

    data: Any
    indices: Any
    indptr: Any


class StoredCompressed(Protocol):
    def open(self) -> AbstractContextManager[Compressed]: ...


def checked_sides(shape: Any, name: str) -> tuple[int, int]:
    sides = tuple(map(int, shape))
    checked_shape(sides, name)
    if len(sides) != 2 or min(sides) < 0 or max(sides) > MAX_SIDE:
        raise InputError(
            f"{name} declares the shape {sides}, and a sparse matrix may have two axes of up to {MAX_SIDE:,}. "
            "Save it in parts, without its empty rows and columns."
        )
    return sides[0], sides[1]


def checked_pointers(vectors: Compressed, lines: int) -> Iterator[tuple[int, Array]]:
    """Pieces of `indptr` that share their ends, each after its first line. SciPy would trust it, and crash."""
    data, indices, indptr = vectors
    if indptr.shape != (lines + 1,) or indices.shape != data.shape or indptr[lines:][0] > data.shape[0]:
        raise ValueError("the lengths of its data, indices and indptr do not fit its shape")
    for part in lazy_spans(lines, PIECE):
        pointers = indptr[part.start : part.stop + 1].astype(np.int64)
        if (np.diff(pointers) < 0).any() or (part.start == 0 and pointers[0] != 0):
            raise ValueError("its indptr does not rise from 0")
        yield part.start, pointers


def checked_indices(indices: Array, length: int) -> Array:
    if indices.dtype.kind not in "iu" or (indices.size and not 0 <= indices.min() <= indices.max() < length):
        raise ValueError("it has an entry outside its shape")
    return indices


def value_dtype(stored: DType, name: str) -> DType:
    """SciPy has no sparse float16."""
    dtype = checked_dtype(stored, name)
    return SINGLE if dtype == np.float16 else dtype


class CsrSource(Source):
    def __init__(self, stored: StoredCompressed, shape: tuple[int, int], name: str) -> None:
        self.stored = stored
        self.shape = shape
        entries = densest = 0
        with reading(name), stored.open() as vectors:
            dtype = value_dtype(vectors.data.dtype, name)
            for _, pointers in checked_pointers(vectors, shape[0]):
                edges = [*pointers[:-1:_RUN].tolist(), entries := int(pointers[-1])]
                densest = max(densest, *(stop - start for start, stop in pairwise(edges)))
        density = entries / max(1, shape[0] * shape[1])
        peak = densest / (max(1, min(_RUN, shape[0])) * shape[1])
        super().__init__(Schema(name, dtype, shape[1:], shape[0], density=density, peak_density=peak), Access())

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in lazy_spans(self.shape[0], max_rows):
            yield _Rows(self.stored, rows, self.shape[1], self.dtype, self.name)


class _Rows(Block):
    def __init__(self, stored: StoredCompressed, rows: slice, width: int, dtype: DType, name: str) -> None:
        self.stored, self.rows, self.width, self.dtype, self.name = stored, rows, width, dtype, name
        self.size = rows.stop - rows.start

    def read(self) -> Batch:
        from scipy.sparse import csr_matrix

        with reading(self.name), self.stored.open() as (data, indices, indptr):
            pointers = indptr[self.rows.start : self.rows.stop + 1]
            entries = slice(int(pointers[0]), int(pointers[-1]))
            values, columns = data[entries].astype(self.dtype, copy=False), indices[entries]
            vectors = values, checked_indices(columns, self.width), pointers - pointers[0]
            matrix = csr_matrix(vectors, (self.size, self.width))
        matrix.sum_duplicates()
        return Batch(matrix)

    def locate(self, row: int) -> str:
        return row_name(self.rows.start + row, self.name)

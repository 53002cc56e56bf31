"""Sparse matrices, in memory or on disk. Only CSR can be read by rows, so other forms are sorted in scratch files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpu_pca.arrays import SINGLE, Array, DType, gpu_of, lazy_spans, spans, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays.chunked import Held, Stored
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import (
    Access,
    Batch,
    Block,
    LoadedBlock,
    Schema,
    Source,
    checked_dtype,
    checked_shape,
    fingerprint_of,
)
from gpu_pca.scratch import ScratchArray

MAX_SIDE = 2**31 - 1
# Pointers or entries that are looked at together.
PIECE = 1 << 17
# The planner sizes blocks by the densest run of this many rows.
_RUN = 256
# The rows, columns and values of some entries.
Entries = tuple[Array, Array, Array]

# The row of every so many entries is kept in memory, to find rows by.
_STRIDE = 256
_MERGED_ENTRIES = 4 * PIECE


class SparseSource(Source):
    """Blocks are CSR matrices. Another format is converted once, which copies its stored entries."""

    def __init__(self, matrix: Array, name: str = "the sparse matrix") -> None:
        schema = Schema.of_array(name, matrix.shape, matrix.dtype)
        with on_gpu(gpu := gpu_of(matrix)):
            self.matrix = matrix.tocsr()
        self._pointers = to_host(self.matrix.indptr)  # so that cutting a block needs no wait for a GPU
        super().__init__(_with_density(schema, [self._pointers]), Access(has_panels=True, gpu=gpu))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in spans(self.matrix.shape[0], max_rows):
            yield _Slice(self, rows, None)

    def panel(self, columns: slice) -> Block:
        return _Slice(self, slice(None), columns)

    def band(self, rows: slice) -> Array:
        """View some rows. SciPy's own slicing copies entry by entry, at a third of the cost of a Krylov step."""
        matrix = self.matrix
        start = self._pointers[rows.start]
        entries = slice(start, self._pointers[rows.stop])
        band = type(matrix)((rows.stop - rows.start, matrix.shape[1]), dtype=matrix.dtype)
        band.data, band.indices = matrix.data[entries], matrix.indices[entries]
        band.indptr = matrix.indptr[rows.start : rows.stop + 1] - start
        # CuPy remembers the answer, and waits only the first time.
        if self.access.gpu is not None and matrix.has_canonical_format:
            band.has_canonical_format = True
        return band

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_of((self.matrix.indptr, self.matrix.indices, self.matrix.data), self.name)


def _with_density(schema: Schema, pieces: Iterable[Array]) -> Schema:
    """Add the share of stored entries, in all the rows and in their densest run, from pieces of `indptr`."""
    entries = densest = 0
    for pointers in pieces:
        entries = int(pointers[-1])
        densest = max(densest, int(np.diff(pointers[::_RUN], append=entries).max()))
    rows = max(1, schema.n_rows or 0)
    width = schema.sample_shape[0]
    return replace(schema, density=entries / (rows * width), peak_density=densest / (min(_RUN, rows) * width))


class _Slice(Block):
    def __init__(self, source: SparseSource, rows: slice, columns: slice | None) -> None:
        self.source = source
        self.rows = rows
        self.columns = columns
        self.size = rows.stop - rows.start if columns is None else columns.stop - columns.start

    def __reduce__(self) -> tuple[type[LoadedBlock], tuple[Batch, int]]:
        # A worker gets the slice, not the matrix.
        return LoadedBlock, (self.read(), self.size)

    def read(self) -> Batch:
        source = self.source
        with on_gpu(source.access.gpu):
            part = source.band(self.rows) if self.columns is None else source.matrix[:, self.columns]
            if not part.has_canonical_format:
                part = part.copy()  # it shares the caller's arrays
                part.sum_duplicates()
            return Batch(part if part.dtype == source.dtype else part.astype(source.dtype))


class Compressed(NamedTuple):
    """The vectors of CSR or CSC. Each has a `shape` and a `dtype`, and slicing it gives an array."""

    data: Any
    indices: Any
    indptr: Any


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
    """Yield pieces of `indptr` that share their ends, each after its first line. SciPy would trust it, and crash."""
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
    """Return the type in which entries are read. SciPy has no sparse float16."""
    dtype = checked_dtype(stored, name)
    return SINGLE if dtype == np.float16 else dtype


class CsrSource(Source):
    def __init__(self, stored: Stored, shape: tuple[int, int], name: str) -> None:
        self.stored = stored
        with reading(name), stored.open() as vectors:
            schema = Schema.of_array(name, shape, value_dtype(vectors.data.dtype, name))
            schema = _with_density(schema, (pointers for _, pointers in checked_pointers(vectors, shape[0])))
        super().__init__(schema, Access())

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (_StoredRows(self, rows) for rows in lazy_spans(self.estimated_rows, max_rows))


class _StoredRows(Block):
    def __init__(self, source: CsrSource, rows: slice) -> None:
        self.stored = source.stored
        self.schema = replace(source.schema, feature_names=None)  # which would go to a worker with each task
        self.rows = rows
        self.size = rows.stop - rows.start

    def read(self) -> Batch:
        from scipy.sparse import csr_matrix

        (width,) = self.schema.sample_shape
        dtype = self.schema.dtype
        with reading(self.schema.name), self.stored.open() as (data, indices, indptr):
            pointers = indptr[self.rows.start : self.rows.stop + 1]
            entries = slice(int(pointers[0]), int(pointers[-1]))
            # Repeated entries are summed as SciPy does it, for which True + True is True.
            values = data[entries].astype(bool if data.dtype == bool else dtype, copy=False)
            vectors = values, checked_indices(indices[entries], width), pointers - pointers[0]
            matrix = csr_matrix(vectors, (self.size, width))
        matrix.sum_duplicates()
        return Batch(matrix.astype(dtype, copy=False))


class ScratchCsrSource(CsrSource):
    def __init__(self, vectors: Compressed, shape: tuple[int, int], path: Location, name: str) -> None:
        super().__init__(Held(vectors), shape, name)
        self.amend(files=(path,), sequential=True)  # a cluster's workers cannot see the scratch files

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (LoadedBlock(block.read()) for block in super().blocks(max_rows))


def entries_by_column(vectors: Compressed, n_columns: int) -> Iterator[Entries]:
    """Yield the entries of a CSC matrix, in pieces."""
    for first, pointers in checked_pointers(vectors, n_columns):
        for start in range(pointers[0], pointers[-1], PIECE):
            part = slice(start, min(start + PIECE, pointers[-1]))
            counts = np.diff(pointers.clip(part.start, part.stop))
            yield vectors.indices[part], np.repeat(first + np.arange(len(counts)), counts), vectors.data[part]


def sorted_source(
    entries: Iterable[Entries], shape: tuple[int, int], dtype: DType, path: Location, name: str
) -> ScratchCsrSource:
    """Sort entries on disk: each piece is written in the order of its rows, and then the pieces are merged."""
    dtype = dtype if dtype.kind == "b" else value_dtype(dtype, name)
    with reading(name):
        runs = _Runs(dtype)
        for rows, columns, values in entries:
            runs.add(checked_indices(rows, shape[0]), checked_indices(columns, shape[1]), values)
        vectors = Compressed(*(ScratchArray.lasting(np.dtype(kind)) for kind in (dtype, np.int32, np.int64)))
        vectors.indptr.append([0])
        for band in runs.bands(shape[0]):
            records = runs.within(band)
            counts = np.bincount(records["row"] - band.start, minlength=band.stop - band.start)
            vectors.indptr.append(vectors.data.shape[0] + counts.cumsum())
            vectors.data.append(records["value"])
            vectors.indices.append(records["column"])
    return ScratchCsrSource(vectors, shape, path, name)


class _Runs:
    """Runs of entries, each sorted by row, one after another in a scratch file."""

    def __init__(self, dtype: DType) -> None:
        self.records = ScratchArray.lasting(np.dtype([("row", np.int32), ("column", np.int32), ("value", dtype)]))
        self.runs: list[tuple[int, int, Array]] = []  # the start, the stop, and the row of every _STRIDE-th entry

    def add(self, rows: Array, columns: Array, values: Array) -> None:
        records = _by_row(np.rec.fromarrays([rows, columns, values], self.records.dtype))
        start = self.records.shape[0]
        self.records.append(records)
        self.runs.append((start, start + len(records), records["row"][::_STRIDE].copy()))

    def bands(self, n_rows: int) -> Iterator[slice]:
        """Yield consecutive rows whose entries, and whose pointers, fit in memory."""
        marks = np.sort(np.concatenate([[0], *(marks for _, _, marks in self.runs)]))
        starts = np.unique(marks[:: _MERGED_ENTRIES // _STRIDE]).tolist()
        for start, stop in zip(starts, [*starts[1:], n_rows], strict=True):
            for part in lazy_spans(stop - start, _MERGED_ENTRIES):
                yield slice(start + part.start, start + part.stop)

    def within(self, band: slice) -> Array:
        found = [self.records[:0]]
        for start, stop, marks in self.runs:
            first, last = marks.searchsorted([band.start, band.stop]).tolist()
            near = self.records[start + max(0, first - 1) * _STRIDE : min(stop, start + last * _STRIDE)]
            found.append(near[(near["row"] >= band.start) & (near["row"] < band.stop)])
        return _by_row(np.concatenate(found))


def _by_row(records: Array) -> Array:
    return np.asarray(records).take(np.argsort(records["row"], kind="stable"))

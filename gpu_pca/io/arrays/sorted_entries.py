"""Sparse entries that come by column or in no order, sorted into CSR in scratch files, within bounded memory."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import Array, DType, lazy_spans
from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.io.arrays.stored_sparse import (
    PIECE,
    Compressed,
    CsrSource,
    checked_indices,
    checked_pointers,
    value_dtype,
)
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Block, LoadedBlock

# The rows, columns and values of some entries.
Entries = tuple[Array, Array, Array]

# The row of every so many entries is kept in memory, to find rows by.
_STRIDE = 256
_MERGED_ENTRIES = 4 * PIECE


class ScratchVector:
    """An array in a temporary file that lasts as long as this object. No file stays open, as shards may be many."""

    def __init__(self, dtype: DType, pieces: Iterable[Array] = ()) -> None:
        removal = ExitStack()
        self.path, self.dtype, self.shape = removal.enter_context(temporary(scratch_path())), dtype, (0,)
        weakref.finalize(self, removal.close)
        self.path.touch(0o600)
        for piece in pieces:
            self.append(piece)

    def append(self, values: Array) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(values, self.dtype).data)
        self.shape = (self.shape[0] + len(values),)

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.shape[0])
        return np.fromfile(self.path, self.dtype, stop - start, offset=start * self.dtype.itemsize)


class _Held(NamedTuple):
    vectors: Compressed

    def open(self) -> AbstractContextManager[Compressed]:
        return nullcontext(self.vectors)


class ScratchCsrSource(CsrSource):
    def __init__(self, vectors: Compressed, shape: tuple[int, int], path: Location, name: str) -> None:
        super().__init__(_Held(vectors), shape, name)
        self.amend(files=(path,), sequential=True)  # a cluster's workers cannot see the scratch files

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (LoadedBlock(block.read()) for block in super().blocks(max_rows))


def entries_by_column(vectors: Compressed, n_columns: int) -> Iterator[Entries]:
    """Those of CSC."""
    for first, pointers in checked_pointers(vectors, n_columns):
        for start in range(pointers[0], pointers[-1], PIECE):
            part = slice(start, min(start + PIECE, pointers[-1]))
            counts = np.diff(pointers.clip(part.start, part.stop))
            yield vectors.indices[part], np.repeat(first + np.arange(len(counts)), counts), vectors.data[part]


def sorted_source(
    entries: Iterable[Entries], shape: tuple[int, int], dtype: DType, path: Location, name: str
) -> ScratchCsrSource:
    """An external sort: each piece is written in the order of its rows, and then the pieces are merged."""
    dtype = value_dtype(dtype, name)
    with reading(name):
        runs = _Runs(dtype)
        for rows, columns, values in entries:
            runs.add(checked_indices(rows, shape[0]), checked_indices(columns, shape[1]), values)
        vectors = Compressed(*(ScratchVector(np.dtype(kind)) for kind in (dtype, np.int32, np.int64)))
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
        self.records = ScratchVector(np.dtype([("row", np.int32), ("column", np.int32), ("value", dtype)]))
        self.runs: list[tuple[int, int, Array]] = []  # the start, the stop, and the row of every _STRIDE-th entry

    def add(self, rows: Array, columns: Array, values: Array) -> None:
        records, start = _by_row(np.rec.fromarrays([rows, columns, values], self.records.dtype)), self.records.shape[0]
        self.records.append(records)
        self.runs.append((start, start + len(records), records["row"][::_STRIDE].copy()))

    def bands(self, n_rows: int) -> Iterator[slice]:
        """Consecutive rows whose entries, and whose pointers, fit in memory."""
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

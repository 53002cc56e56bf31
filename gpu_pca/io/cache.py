"""The row cache: decoded rows, kept in their own dtype so that a costly source is decoded once.

A source's blocks are numbered, and each is kept as a piece when it is first read. On one machine the pieces lie in
one array, and in scratch files when memory runs out. A cluster's workers each keep those that they read, on disk.
"""

import os
import pickle
import secrets
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_pca.arrays import Array, DType, is_sparse, to_host
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.layout import Layout
from gpu_pca.io.row_labels import Origin, Positions
from gpu_pca.io.source import Batch, Block, LoadedBlock, Placement, Source
from gpu_pca.io.transforms import MappedSource
from gpu_pca.scratch import ScratchArray, writing_scratch
from gpu_pca.sizes import MIB

PIECE_BYTES = 16 * MIB
LABEL_BYTES = 100  # a short Python string in a list
# A worker leaves this share of the disk space that was free at first.
SPARED_SHARE = 0.1


class RowCache:
    """Holds numbered batches: in memory while `memory_bytes` last, then in `folder`, which workers see if `shared`."""

    is_on_workers = False

    def __init__(
        self, width: int, dtype: DType, folder: Path | None, memory_bytes: int = 0, shared: bool = False
    ) -> None:
        self.width = width
        self.dtype = dtype
        self.folder = folder
        self.shared = shared
        self.memory_bytes = memory_bytes
        self.used_bytes = 0
        self.rows = np.empty((0, width), dtype)  # its pages take no memory until they are written
        # Made once, so that a task which outlives its job cannot bring the folder back.
        self._has_folder = shared
        self._held: dict[int, Batch] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCache, (self.width, self.dtype, self.folder, 0, self.shared)

    def __contains__(self, number: int) -> bool:
        return number in self._held or (self._has_folder and self._path(number, "rest").exists())

    def make_room(self, rows: int) -> None:
        """Set aside one array for up to so many dense rows."""
        self.rows = np.empty(
            (min(rows, self.memory_bytes // (self.width * self.dtype.itemsize)), self.width), self.dtype
        )

    def keep(self, number: int, block: Block, start: int = 0) -> Batch:
        """Read a block and keep it. `start` is the sum of the sizes of the blocks before it."""
        place = self.rows[start : start + block.size]
        has_place = 0 < block.size == len(place) and self._takes(place.nbytes)
        batch = block.read_into(place) if has_place else block.read()
        values = to_host(batch.values)
        if has_place and len(values) <= len(place):
            if values.base is not self.rows:
                place[: len(values)] = values
            values, size = place[: len(values)], 0
        elif is_sparse(values):
            size = values.data.nbytes + values.indices.nbytes + values.indptr.nbytes
        else:
            values = values if values.base is None else np.ascontiguousarray(values)  # a view may hold far more
            size = values.nbytes
        batch = replace(batch, values=values)
        size += LABEL_BYTES * sum(len(one) for one in batch.labels.values() if not isinstance(one, Positions))
        if self._takes(size):
            self._held[number] = batch
        else:
            self._spill(number, batch)
        return batch

    def get(self, number: int, columns: slice | None = None) -> Batch:
        if batch := self._held.get(number):
            return batch if columns is None else replace(batch, values=batch.values[:, columns])
        stored: tuple[int, Batch] = pickle.loads(self._path(number, "rest").read_bytes())
        count, batch = stored
        if batch.values is not None:
            return batch if columns is None else replace(batch, values=batch.values[:, columns])
        layout = Layout(self._path(number, "bin"), 0, (count, self.width), self.dtype)
        return replace(batch, values=layout.read(slice(0, count), columns or slice(0, self.width)))

    def close_up(self, pieces: int) -> bool:
        """Tell whether `rows` holds all the pieces, and if so move them together over the places of skipped rows."""
        batches = [self._held.get(number) for number in range(pieces)]
        if not all(batch and getattr(batch.values, "base", None) is self.rows for batch in batches):
            return False
        start = 0
        for number, batch in enumerate(filter(None, batches)):
            place = self.rows[start : start + len(batch.values)]
            place[...] = batch.values  # NumPy copies nothing where the two are the same
            self._held[number] = replace(batch, values=place)
            start += len(place)
        return True

    def _takes(self, size: int) -> bool:
        with self._lock:
            fits = self.memory_bytes > 0 and self.used_bytes + size <= self.memory_bytes
            self.used_bytes += size if fits else 0
        return fits

    def _spill(self, number: int, batch: Batch) -> None:
        assert self.folder
        rest = batch if is_sparse(batch.values) else replace(batch, values=None)
        with writing_scratch():
            if not self._has_folder:
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self._has_folder = True
            if rest.values is None:
                self._write(self._path(number, "bin"), batch.values)
            # Written last: it marks the batch as whole.
            self._write(
                self._path(number, "rest"), np.frombuffer(pickle.dumps((batch.values.shape[0], rest)), np.uint8)
            )

    def _path(self, number: int, suffix: str) -> Path:
        assert self.folder
        return self.folder / f"{number}.{suffix}"

    @staticmethod
    def _write(path: Path, values: Array) -> None:
        # A retried task may write the same batch while another reads it.
        partial = ScratchArray(values.dtype, path.with_suffix(f".{secrets.token_hex(4)}"))
        partial.append(values)
        os.replace(partial.path, path)


class WorkerCache(RowCache):
    """Stands for a cache on whichever worker reads a piece. It holds nothing until it is given a folder there.

    Every piece carries the way to decode it again, so one that is lost, or read on another worker, only costs time.
    """

    is_on_workers = True

    def __init__(self, width: int, dtype: DType, name: str | None = None) -> None:
        super().__init__(width, dtype, None)
        self.name = name or secrets.token_hex(8)
        self._spared = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerCache, (self.width, self.dtype, self.name)

    def open_in(self, folder: Path) -> None:
        self.folder = folder / self.name
        self._spared = SPARED_SHARE * shutil.disk_usage(folder).free

    def _spill(self, number: int, batch: Batch) -> None:
        """A disk that is nearly full takes no more."""
        size = getattr(batch.values, "nbytes", 0)
        with suppress(InputError, OSError):
            if self.folder and shutil.disk_usage(self.folder.parent).free - size > self._spared:
                super()._spill(number, batch)


class KeptPiece(Block):
    def __init__(self, cache: RowCache, number: int, block: Block | None, size: int, start: int = 0) -> None:
        self.cache = cache
        self.number = number
        self.block = block
        self.size = size
        self.start = start
        self.origin = block.origin if block and cache.is_on_workers else None

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.cache.shared and not self.cache.is_on_workers:
            return LoadedBlock, (self.read(), self.size)
        block = None if self.cache.shared and self.number in self.cache else self.block
        return type(self), (self.cache, self.number, block, self.size)

    def read(self) -> Batch:
        return self.keep() or self.cache.get(self.number)

    def read_columns(self, columns: slice) -> Batch:
        if batch := self.keep():
            return replace(batch, values=batch.values[:, columns].copy())
        return self.cache.get(self.number, columns)

    def keep(self) -> Batch | None:
        """Keep the rows, and let go of the block, which may hold them. Returns them if they had to be read."""
        block = self.block
        batch = self.cache.keep(self.number, block, self.start) if block and self.number not in self.cache else None
        if not self.cache.is_on_workers:
            self.block = None
        return batch

    def remote_ranges(self) -> Sequence[ByteRange]:
        ranges = block.remote_ranges() if (block := self.block) else ()
        return ranges if ranges and self.number not in self.cache else ()


class _ColumnsPiece(KeptPiece):
    """Is kept only for its columns. Its worker has the rows already, which are not worth a second copy."""

    def read(self) -> Batch:
        assert self.block
        return self.block.read()


class CachedSource(MappedSource):
    """Keeps each block as it is first read. After `completed`, it can be read by columns too.

    Without a cache, it keeps only the count of rows. Of a sequential source, the first `eager_rows` are kept as
    they are listed, for blocks that no task of this process will read.
    """

    def __init__(self, source: Source, cache: RowCache | None, block_rows: int, eager_rows: float = 0) -> None:
        super().__init__(source, transparent=True, has_panels=False)
        self.cache = cache
        self.piece_rows = rows_in_a_piece(source, block_rows)
        self.eager_rows = eager_rows
        self.pieces: list[KeptPiece] | None = None  # once all have been listed
        if cache and source.schema.density is None:
            # Rows past a poor estimate are kept all the same, though not in one array.
            cache.make_room(source.n_rows or 4 * source.estimated_rows + self.piece_rows)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Yield always the same pieces, whatever `max_rows`: a plan makes them no longer than its blocks."""
        if self.pieces is not None and not any(piece.block for piece in self.pieces):
            self.amend(versions=None)  # the pass that kept the last rows has checked the files, which are done with
        if self.cache is None or self.pieces is not None:
            yield from self.source.blocks(max_rows) if self.pieces is None else self.pieces
            return
        access = self.source.access
        kind = (
            _ColumnsPiece if self.cache.is_on_workers and access.placement.streams and not access.costly else KeptPiece
        )
        pieces = []
        start = 0
        for number, block in enumerate(self.source.blocks(self.piece_rows)):
            pieces.append(piece := kind(self.cache, number, block, block.size, start))
            if access.sequential and (start < self.eager_rows or block.holds_rows):
                piece.keep()
            start += block.size
            yield piece
        self.pieces = pieces
        self.amend(sequential=False)

    def completed(self, n_rows: int) -> None:
        """Note that a pass has read every block, and found `n_rows` rows."""
        self.amend(n_rows=n_rows)
        if self.cache is None or self.pieces is None:
            return
        self.amend(has_panels=self.schema.density is None, costly=False, once=None)
        if self.cache.close_up(len(self.pieces)):
            self.amend(in_memory=True, read_overhead=0)
        if not self.cache.is_on_workers:
            self.amend(versions=None)

    def panel(self, columns: slice) -> Block:
        assert self.cache and self.pieces is not None and self.n_rows is not None
        if self.access.in_memory:
            return LoadedBlock(Batch(self.cache.rows[: self.n_rows, columns]), columns.stop - columns.start)
        return KeptPanel(self.cache, self.pieces, self.n_rows, columns)

    def labelled(self) -> Iterator[Batch]:
        """Yield the batches with no columns, so that the labels of kept rows cost no reading of their values."""
        for block in self.blocks(self.piece_rows):
            yield block.read_columns(slice(0, 0)) if isinstance(block, KeptPiece) else block.read()


def rows_in_a_piece(source: Source, block_rows: int) -> int:
    return max(1, min(block_rows, PIECE_BYTES // source.row_bytes))


class KeptPanel(Block):
    """Some columns of every piece. If workers keep those, it arrives as a `GatheredPanel` of the strips they cut."""

    def __init__(self, cache: RowCache, pieces: list[KeptPiece], n_rows: int, columns: slice) -> None:
        self.cache = cache
        self.pieces = pieces
        self.n_rows = n_rows
        self.columns = columns
        self.size = columns.stop - columns.start

    def __reduce__(self) -> tuple[Any, ...]:
        if self.cache.shared:
            return KeptPanel, (self.cache, self.pieces, self.n_rows, self.columns)
        return LoadedBlock, (self.read(), self.size)

    def read(self) -> Batch:
        values = np.empty((self.n_rows, self.size), self.cache.dtype)
        row = 0
        for piece in self.pieces:
            part = piece.read_columns(self.columns).values
            values[row : row + len(part)] = part
            row += len(part)
        return Batch(values)


class Strip(NamedTuple):
    """Some columns of the rows that one worker keeps."""

    values: Array
    first_column: int
    piece_of_row: Array


def cut_strip(pieces: Sequence[KeptPiece], columns: slice) -> Strip:
    parts = [piece.read_columns(columns).values for piece in pieces]
    numbers = np.repeat([piece.number for piece in pieces], [len(part) for part in parts])
    return Strip(np.concatenate(parts), columns.start, numbers)


class GatheredPanel(Block):
    def __init__(self, strips: Sequence[Strip], columns: slice) -> None:
        self.strips = strips
        self.columns = columns
        self.size = columns.stop - columns.start

    def read(self) -> Batch:
        places = np.concatenate([strip.piece_of_row for strip in self.strips]).argsort(kind="stable").argsort()
        values = np.empty((len(places), self.size), self.strips[0].values.dtype)
        row = 0
        for strip in self.strips:
            first = self.columns.start - strip.first_column
            values[places[row : row + len(strip.values)]] = strip.values[:, first : first + self.size]
            row += len(strip.values)
        return Batch(values)


class Listed(NamedTuple):
    """What the driver is told of a block."""

    size: int
    origin: Origin | None

    @classmethod
    def of(cls, block: Block) -> "Listed":
        origin = block.origin
        if origin and len(origin.lines) and origin.lines[-1] - origin.lines[0] == len(origin.lines) - 1:
            origin = origin._replace(lines=range(origin.lines[0], origin.lines[-1] + 1))  # a few bytes in place of all
        return cls(block.size, origin)


class StreamedFile:
    """A file that can only be read from its start, such as CSV or .gz, as a cluster's workers read it.

    Nobody knows its rows until they are read. So one worker first reads it through, keeps its blocks, and reports
    their sizes. From then on the blocks are references like any others.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.cache = WorkerCache(source.n_features, source.dtype)
        self.piece_rows = 0
        self.listing: list[Listed] | None = None  # once a worker has read it

    @property
    def estimated_rows(self) -> int:
        return self.source.estimated_rows if self.listing is None else sum(size for size, _ in self.listing)

    def first_reading(self) -> Iterator[Block]:
        for number, block in enumerate(self.source.blocks(self.piece_rows)):
            yield KeptPiece(self.cache, number, block, block.size)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        if self.listing is None:  # the driver looks at the rows before any pass
            yield from self.source.blocks(max_rows)
            return
        cursor = _Cursor(self.source, self.piece_rows)
        for number, listed in enumerate(self.listing):
            yield KeptPiece(self.cache, number, _Reread(cursor, number, listed), listed.size)


class StreamedFiles(MappedSource):
    """A source that workers read a file each. `parts` hold its rows, in order."""

    def __init__(self, source: Source, parts: Sequence[Source]) -> None:
        super().__init__(source, transparent=True, sequential=False, costly=False, has_panels=False)
        self.streams = tuple(map(StreamedFile, parts))
        self.amend(own_placement=Placement(False, False, source.access.files, streams=self.streams))

    @property
    def estimated_rows(self) -> int:
        return sum(stream.estimated_rows for stream in self.streams)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Yield always the same pieces, whatever `max_rows`: they are no longer than the blocks of the first pass."""
        for stream in self.streams:
            yield from stream.blocks(max_rows)


def on_workers(source: Source, decoder_bytes: int) -> Source:
    """Give one of several inputs to a worker to read, if it is one file that only the driver would read otherwise."""
    is_stream = (
        source.access.sequential
        and len(source.access.files) == 1
        and source.schema.density is None
        and not source.access.once
    )
    return StreamedFiles(source, [source]) if is_stream and source.access.read_overhead < decoder_bytes else source


class _Cursor:
    """Reads a file again where its blocks were not kept. Those of one task share it, and ask in order."""

    def __init__(self, source: Source, piece_rows: int) -> None:
        self.source = source
        self.piece_rows = piece_rows
        self._lock = threading.Lock()
        self._blocks: Iterator[Block] | None = None
        self._next = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cursor, (self.source, self.piece_rows)

    def block(self, number: int) -> Block | None:
        with self._lock:
            if self._blocks is None or number < self._next:
                self._blocks, self._next = self.source.blocks(self.piece_rows), 0
            skipped, self._next = number - self._next, number + 1
            return next(islice(self._blocks, skipped, None), None)


class _Reread(Block):
    def __init__(self, cursor: _Cursor, number: int, listed: Listed) -> None:
        self.cursor = cursor
        self.number = number
        self.size, self.origin = listed

    def read(self) -> Batch:
        block = self.cursor.block(self.number)
        if block is None or block.size != self.size:
            raise InputError(f"{self.cursor.source.name} has changed since the job first read it. Run the job again.")
        return block.read()

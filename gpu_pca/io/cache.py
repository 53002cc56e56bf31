"""Decoded rows, kept in their own dtype so that a costly source is decoded once."""

import os
import pickle
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import Array, DType, is_sparse, to_host
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.raw import Layout
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.positions import Positions
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source
from gpu_pca.io.transforms import MappedSource

_LABEL_BYTES = 100  # a short Python string in a list


class Store:
    """Numbered batches: in memory while `memory_bytes` last, then as files in `folder`. Workers see it if `shared`."""

    def __init__(self, width: int, dtype: DType, memory_bytes: int, folder: Path, shared: bool = False) -> None:
        self.width, self.dtype, self.folder, self.shared = width, dtype, folder, shared
        # Made once, so that a task which outlives its job cannot bring the folder back.
        self._has_folder = shared
        self._room = memory_bytes
        self._held: dict[int, Batch] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.width, self.dtype, 0, self.folder, self.shared)

    def __contains__(self, number: int) -> bool:
        return number in self._held or self._path(number, "rest").exists()

    def put(self, number: int, batch: Batch) -> None:
        batch = replace(batch, values=to_host(batch.values))
        texts = sum(len(one) for one in batch.labels.values() if not isinstance(one, Positions))
        sparse = batch.values if is_sparse(batch.values) else None
        parts = [batch.values] if sparse is None else [sparse.data, sparse.indices, sparse.indptr]
        size = sum(part.nbytes for part in parts) + _LABEL_BYTES * texts
        with self._lock:
            if size <= self._room:
                self._room -= size
                self._held[number] = batch
                return
        try:
            if not self._has_folder:
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self._has_folder = True
            if sparse is None:
                self._write(self._path(number, "bin"), np.ascontiguousarray(batch.values).ravel().data)
            # Written last: it marks the batch as whole.
            self._write(self._path(number, "rest"), pickle.dumps([sparse, batch.labels, batch.skipped]))
        except OSError as error:
            raise InputError(
                f"Cannot keep the decoded rows in {self.folder.parent}: {error.strerror}. "
                "Set TMPDIR to a folder with more room, or raise the memory limit."
            ) from error

    def get(self, number: int) -> Batch:
        if number in self._held:
            return self._held[number]
        sparse, labels, skipped = pickle.loads(self._path(number, "rest").read_bytes())
        return Batch(self.columns(number, slice(0, self.width)) if sparse is None else sparse, labels, skipped)

    def columns(self, number: int, columns: slice) -> Array:
        if number in self._held:
            return self._held[number].values[:, columns]
        path = self._path(number, "bin")
        rows = path.stat().st_size // (self.width * self.dtype.itemsize)
        if not rows:
            return np.empty((0, columns.stop - columns.start), self.dtype)
        return Layout(path, 0, (rows, self.width), self.dtype).read(slice(0, rows), columns)

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / f"{number}.{suffix}"

    @staticmethod
    def _write(path: Path, data: bytes | memoryview) -> None:
        # A retried task may write the same batch while another reads it.
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        partial.write_bytes(data)
        os.replace(partial, path)


class CachedSource(MappedSource):
    """Keeps each block as it is first read. After `completed`, it can be read by columns too.

    Without a store, it keeps only the count of rows. Of a sequential source, the first `eager_rows` are stored as
    they are listed, for blocks that no task of this process will read.
    """

    def __init__(self, source: Source, piece_rows: int, store: Store | None, eager_rows: float = 0) -> None:
        super().__init__(source, transparent=True, has_panels=False)
        self.piece_rows, self.store, self.eager_rows = piece_rows, store, eager_rows
        self._pieces: list[Block] | None = None

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Always the same pieces, whatever `max_rows`: a plan makes them no longer than its blocks."""
        if self.store is None:
            yield from self.source.blocks(max_rows)
            return
        if self._pieces is not None:
            yield from self._pieces
            return
        pieces: list[Block] = []
        listed = 0
        for number, block in enumerate(self.source.blocks(self.piece_rows)):
            piece = _Piece(self.store, number, block.size, block)
            if self.source.access.sequential and (listed < self.eager_rows or block.holds_rows):
                piece.keep()
            listed += block.size
            pieces.append(piece)
            yield piece
        self._pieces = pieces
        self.amend(sequential=False)

    def completed(self, n_rows: int) -> None:
        """Note that a pass has read every block, and found `n_rows` rows."""
        self.amend(n_rows=n_rows)
        if self.store is not None:
            self.amend(has_panels=self.schema.density is None, costly=False, once=None)

    def panel(self, columns: slice) -> Block:
        assert self.store is not None and self._pieces is not None and self.n_rows is not None
        return _Panel(self.store, len(self._pieces), self.n_rows, columns)


class _Piece(Block):
    def __init__(self, store: Store, number: int, size: int, block: Block | None) -> None:
        self.store, self.number, self.size, self.block = store, number, size, block

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.store.shared:
            return LoadedBlock, (self.read(), self.size)
        return _Piece, (self.store, self.number, self.size, None if self.number in self.store else self.block)

    def read(self) -> Batch:
        return self.keep() or self.store.get(self.number)

    def remote_ranges(self) -> Sequence[ByteRange]:
        ranges = block.remote_ranges() if (block := self.block) else ()
        return ranges if ranges and self.number not in self.store else ()

    def keep(self) -> Batch | None:
        """Store the rows, and let go of the block, which may hold them. Returns them if they had to be read."""
        batch, block = None, self.block
        if block is not None and self.number not in self.store:
            batch = block.read()
            if getattr(batch.values, "base", None) is not None and block.size and not batch.values.flags.c_contiguous:
                batch = replace(batch, values=batch.values.copy())  # a view would keep its whole base alive
            self.store.put(self.number, batch)
        self.block = None
        return batch


class _Panel(Block):
    def __init__(self, store: Store, pieces: int, rows: int, columns: slice) -> None:
        self.store, self.pieces, self.rows, self.columns = store, pieces, rows, columns
        self.size = columns.stop - columns.start

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.store.shared:
            return LoadedBlock, (self.read(), self.size)
        return _Panel, (self.store, self.pieces, self.rows, self.columns)

    def read(self) -> Batch:
        values = np.empty((self.rows, self.size), self.store.dtype)
        row = 0
        for number in range(self.pieces):
            part = self.store.columns(number, self.columns)
            values[row : row + len(part)] = part
            row += len(part)
        return Batch(values)

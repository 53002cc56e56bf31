"""Decoded rows that each worker of a cluster keeps on its own disk.

Every block carries the way to decode it again, so a block that is lost, or read on another worker, only costs time.
"""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_pca.arrays import Array, DType, to_host
from gpu_pca.errors import InputError
from gpu_pca.io.cache import CachedSource, Store
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.source import Batch, Block, Source

# Of the disk space that was free at first.
SPARED_SHARE = 0.1


class WorkerStore:
    """Stands for a store on whichever worker reads the block. It holds nothing until it is given a folder there."""

    def __init__(self, width: int, dtype: DType, for_columns: bool = False) -> None:
        self.for_columns = for_columns  # whole rows are quick to read anyway, and are not worth a second copy
        self.width, self.dtype, self.name = width, dtype, secrets.token_hex(8)
        self.kept: Store | None = None
        self._spared = 0.0

    def open_in(self, folder: Path) -> None:
        self.kept = Store(self.width, self.dtype, 0, folder / self.name)
        self._spared = SPARED_SHARE * shutil.disk_usage(folder).free

    def holding(self, number: int) -> Store | None:
        return self.kept if self.kept is not None and number in self.kept else None

    def put(self, number: int, batch: Batch) -> None:
        """A disk that is nearly full takes no more."""
        with suppress(InputError, OSError):
            if self.kept and shutil.disk_usage(self.kept.folder.parent).free - batch.values.nbytes > self._spared:
                self.kept.put(number, batch)


class KeptPiece(Block):
    def __init__(self, store: WorkerStore, number: int, block: Block) -> None:
        self.store, self.number, self.block = store, number, block
        self.size, self.origin = block.size, block.origin

    def read(self) -> Batch:
        if kept := self.store.holding(self.number):
            return kept.get(self.number)
        batch = self.block.read()
        if not self.store.for_columns:
            self.store.put(self.number, batch)
        return batch

    def columns(self, columns: slice) -> Array:
        if kept := self.store.holding(self.number):
            return kept.columns(self.number, columns)
        batch = self.block.read()
        self.store.put(self.number, batch)
        return to_host(batch.values[:, columns]).copy()

    def remote_ranges(self) -> Sequence[ByteRange]:
        return () if self.store.holding(self.number) else self.block.remote_ranges()


class WorkerCachedSource(CachedSource):
    def __init__(self, source: Source, piece_rows: int) -> None:
        super().__init__(source, piece_rows, None)
        is_kept_already = bool(source.access.placement.streams) and not source.access.costly
        self.worker_store = WorkerStore(source.n_features, source.dtype, for_columns=is_kept_already)
        self.pieces: list[KeptPiece] = []  # once all have been listed

    def blocks(self, max_rows: int) -> Iterator[Block]:
        if self.pieces:
            yield from self.pieces
            return
        pieces = []
        for number, block in enumerate(self.source.blocks(self.piece_rows)):
            pieces.append(KeptPiece(self.worker_store, number, block))
            yield pieces[-1]
        self.pieces = pieces

    def completed(self, n_rows: int) -> None:
        self.amend(has_panels=self.schema.density is None, costly=False, n_rows=n_rows)

    def panel(self, columns: slice) -> Block:
        return KeptPanel(self.pieces, columns)


class KeptPanel(Block):
    """On its way to a worker, it is replaced by a `GatheredPanel` of the strips that each worker cuts for it."""

    def __init__(self, pieces: list[KeptPiece], columns: slice) -> None:
        self.pieces, self.columns, self.size = pieces, columns, columns.stop - columns.start

    def read(self) -> Batch:
        return Batch(cut_strip(self.pieces, self.columns).values)


class Strip(NamedTuple):
    """Some columns of the rows that one worker keeps."""

    values: Array
    first_column: int
    piece_of_row: Array


def cut_strip(pieces: Sequence[KeptPiece], columns: slice) -> Strip:
    parts = [piece.columns(columns) for piece in pieces]
    numbers = np.repeat([piece.number for piece in pieces], [len(part) for part in parts])
    return Strip(np.concatenate(parts), columns.start, numbers)


class GatheredPanel(Block):
    def __init__(self, strips: Sequence[Strip], columns: slice) -> None:
        self.strips, self.columns, self.size = strips, columns, columns.stop - columns.start

    def read(self) -> Batch:
        places = np.concatenate([strip.piece_of_row for strip in self.strips]).argsort(kind="stable").argsort()
        values, row = np.empty((len(places), self.size), self.strips[0].values.dtype), 0
        for strip in self.strips:
            first = self.columns.start - strip.first_column
            values[places[row : row + len(strip.values)]] = strip.values[:, first : first + self.size]
            row += len(strip.values)
        return Batch(values)

"""Arrays stored in chunks (HDF5, zarr), read so that each chunk is unpacked once in a pass.

A band is the rows that share their chunks. A block is whole bands where they fit in it; otherwise the blocks
of a band share one read of it.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpu_pca.arrays import Array, DType, lazy_spans, spans
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source, fingerprint_of_values
from gpu_pca.io.transforms import SharedRows
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

_BLOCK_BYTES = 32 * MIB
_UNCHUNKED_BYTES = MIB // 16
# A tile is what one call to the library is asked for, unless a chunk is larger. The number of its chunks is
# limited too, because HDF5 and zarr spend memory on each chunk of a request.
_TILE_BYTES, _TILE_CHUNKS = 4 * MIB, 256
# A band of many chunks that is larger than this, as when each column is a chunk, goes through a scratch file.
_BAND_BYTES = 64 * MIB
# A slice for each axis, and the values there.
Tile = tuple[tuple[slice, ...], Array]


class Stored(Protocol):
    """A picklable reference to what a container holds: an array that can be sliced, or a group of them."""

    @property
    def key(self) -> str:
        """Its name in its container."""

    def open(self) -> AbstractContextManager[Any]: ...


class Held(NamedTuple):
    """Refers to something that needs no opening."""

    item: Any
    key: str = ""

    def open(self) -> AbstractContextManager[Any]:
        return nullcontext(self.item)


class ChunkedSource(Source):
    def __init__(self, stored: Stored, array: Any, chunks: tuple[int, ...] | None, name: str) -> None:
        """Plan the reads. `chunks` is None where any rows can be read without their neighbours."""
        super().__init__(Schema.of_array(name, array.shape or (), np.dtype(array.dtype)), Access(window=stored.key))
        self.stored = stored
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.chunks = chunks or (max(1, _UNCHUNKED_BYTES // self.row_bytes), *self.sample_shape)
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self.tile_chunks = max(1, min(_TILE_CHUNKS, _TILE_BYTES // chunk_bytes))
        self.band_rows = max(1, min(self.chunks[0], self.shape[0]))
        band_bytes = self.band_rows * self.row_bytes
        sequential = band_bytes > max(_BAND_BYTES, chunk_bytes)
        # A tile is held three times: compressed, unpacked, and joined into one array.
        overhead = 3 * self.tile_chunks * chunk_bytes
        if not sequential and band_bytes > chunk_bytes:
            overhead += band_bytes
        self.amend(sequential=sequential, costly=sequential, read_overhead=overhead)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = max(1, min(max_rows, max(self.band_rows, _BLOCK_BYTES // self.row_bytes)))
        for band in lazy_spans(self.shape[0], max(1, step // self.band_rows) * self.band_rows):
            parts = spans(band.stop - band.start, step)
            if self.access.sequential and len(parts) > 1:
                rows = rows_through_scratch(self.tiles(band), parts, self.sample_shape, self.dtype)
                yield from (LoadedBlock(Batch(values)) for values in rows)
            else:
                yield from _Band(self, band).blocks(parts)

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() if self.access.files else fingerprint_of_values(self)

    def tiles(self, rows: slice) -> Iterator[Tile]:
        """Read groups of whole chunks that cover some bands, each with its place among those rows."""
        shape = (rows.stop - rows.start, *self.sample_shape)
        # A tile grows along the last axis first, with as many chunks as there is room for.
        steps = []
        room = self.tile_chunks
        for length, chunk in zip(shape[::-1], self.chunks[::-1], strict=True):
            count = min(room, -(-length // chunk))
            steps.append(count * chunk)
            room //= count
        with reading(self.name), self.stored.open() as array:
            for place in product(*map(spans, shape, steps[::-1])):
                stored_rows = slice(rows.start + place[0].start, rows.start + place[0].stop)
                yield place, array[(stored_rows, *place[1:])]


class _Band(SharedRows):
    def __init__(self, source: ChunkedSource, rows: slice) -> None:
        super().__init__()
        self.source = source
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _Band, (self.source, self.rows)

    def decode(self) -> Batch:
        values = np.empty((self.rows.stop - self.rows.start, *self.source.sample_shape), self.source.dtype)
        for place, tile in self.source.tiles(self.rows):
            if tile.shape == values.shape:
                values = np.ascontiguousarray(tile, values.dtype)
            else:
                values[place] = tile
        return Batch(values.reshape(len(values), -1))


def rows_through_scratch(
    tiles: Iterable[Tile], parts: list[slice], sample_shape: tuple[int, ...], dtype: DType
) -> Iterator[Array]:
    """Yield the flattened rows of each part. Every tile holds all the rows, and some of the features."""
    with closing(ScratchArray(dtype)) as scratch:
        written = []
        for place, tile in tiles:
            written.append((place[1:], scratch.append(tile).start, tile[0].size))
            del tile  # before the next one is made
        for part in parts:
            values = np.empty((part.stop - part.start, *sample_shape), dtype)
            for features, start, width in written:
                target = values[(slice(None), *features)]
                target[...] = scratch[start + part.start * width : start + part.stop * width].reshape(target.shape)
            yield values.reshape(len(values), -1)

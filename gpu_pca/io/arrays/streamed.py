"""An array inside a compressed stream, which can only be read from the start: .gz files and .npz members."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import IO

import numpy as np

from gpu_pca.arrays import Array, lazy_spans, spans
from gpu_pca.io.arrays.raw import Layout, RawSource, as_dtype, row_name
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.streams import open_bytes
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source
from gpu_pca.sizes import MIB

_BLOCK_BYTES = 16 * MIB
_PIECE_BYTES = MIB
_BEST_GZIP_RATIO = 1032  # deflate needs two bits for each run of 258 bytes


class StreamSource(Source):
    def __init__(self, layout: Layout, unpack: Callable[[], AbstractContextManager[IO[bytes]]], name: str) -> None:
        """`layout` describes the unpacked bytes."""
        access = Access((layout.path,), layout.describe(), costly=True, sequential=True, read_overhead=4 * _PIECE_BYTES)
        super().__init__(Schema.of_array(name, layout.shape, layout.dtype), access)
        self.layout = layout
        self.unpack = unpack

    def blocks(self, max_rows: int) -> Iterator[Block]:
        runs = lazy_spans(self.layout.shape[0], min(max_rows, _BLOCK_BYTES // self.row_bytes))
        read = self._in_order if self.layout.strides is None else self._through_scratch
        first_row = 0
        with reading(self.name), self.unpack() as stream:
            for values in read(stream, runs):
                yield LoadedRows(as_dtype(values, self.dtype), first_row, self.name)
                first_row += len(values)

    def _in_order(self, stream: IO[bytes], runs: Iterator[slice]) -> Iterator[Array]:
        stream.read(self.layout.offset)
        for rows in runs:
            values = np.empty((rows.stop - rows.start, self.n_features), self.layout.dtype)
            target = values.reshape(-1).view(np.uint8)
            for piece in spans(target.size, _PIECE_BYTES):
                data = stream.read(piece.stop - piece.start)
                if len(data) < piece.stop - piece.start:
                    raise EOFError(f"it ends before the {self.layout.shape[0]:,} rows that its header calls for")
                target[piece] = np.frombuffer(data, np.uint8)
            yield values
        # Reaching the end makes the stream check its CRC.
        if len(stream.read(enough := min(self.row_bytes, _PIECE_BYTES))) == enough:
            raise ValueError(f"it goes on after the {self.layout.shape[0]:,} rows that its header calls for")

    def _through_scratch(self, stream: IO[bytes], runs: Iterator[slice]) -> Iterator[Array]:
        """In Fortran order no row is complete before the last column."""
        with tempfile.TemporaryFile() as scratch:
            shutil.copyfileobj(stream, scratch, _PIECE_BYTES)
            for rows in runs:
                yield self.layout.read_from(scratch, rows, slice(0, self.n_features))


def open_layout(layout: Layout, name: str) -> Source:
    """An uncompressed array. A remote one in Fortran order is read once, since a block would need all of it."""
    raw = RawSource(layout, name)
    return (
        StreamSource(layout, partial(open_bytes, layout.path), name) if raw.access.is_remote and layout.strides else raw
    )


def is_gzip(path: Location) -> bool:
    """By content: browsers unpack a download and keep its name."""
    with open_bytes(path) as file:
        return file.read(2) == b"\x1f\x8b"


def check_unpacks_to(layout: Layout) -> None:
    """Of an array in a gzip file."""
    if layout.end > _BEST_GZIP_RATIO * layout.path.stat().st_size:
        raise ValueError(f"its header calls for {layout.end:,} bytes, more than it can unpack to")


class LoadedRows(LoadedBlock):
    def __init__(self, values: Array, first_row: int, name: str) -> None:
        super().__init__(Batch(values))
        self.first_row, self.name = first_row, name

    def locate(self, row: int) -> str:
        return row_name(self.first_row + row, self.name)

"""An array at an offset in a file, or in a compressed stream. Most formats, and memory maps, come down to that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import IO

import numpy as np

from gpu_pca.arrays import Array, DType, lazy_spans, spans
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.streams import open_bytes, reading
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.layout import SLAB_BYTES, Layout
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

_BLOCK_BYTES = 16 * MIB
_PIECE_BYTES = MIB
_BEST_GZIP_RATIO = 1032  # deflate needs two bits for each run of 258 bytes


class RawSource(Source):
    def __init__(self, layout: Layout, name: str | None = None) -> None:
        self.layout = layout
        # Of a remote file, a panel would take a request for each row. A job that needs panels keeps a copy.
        is_remote = isinstance(layout.path, Url)
        access = Access(
            (layout.path,),
            layout.describe(),
            costly=is_remote,
            has_panels=layout.column_step is not None and not is_remote,
            read_overhead=SLAB_BYTES,
        )
        super().__init__(Schema.of_array(name or str(layout.path), layout.shape, layout.dtype), access)
        needed = layout.end
        if (present := layout.path.stat().st_size) < needed:
            raise InputError(
                f"{self.name} is cut short: its header calls for {needed:,} bytes and it has {present:,}. "
                "Copy or write it again."
            )
        self.surplus_bytes = present - needed

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for rows in lazy_spans(self.layout.shape[0], max_rows):
            yield _Window(self, rows, slice(0, self.n_features), rows.stop - rows.start)

    def panel(self, columns: slice) -> Block:
        return _Window(self, slice(0, self.n_rows), columns, columns.stop - columns.start)


class _Window(Block):
    def __init__(self, source: RawSource, rows: slice, columns: slice, size: int) -> None:
        self.source = source
        self.rows = rows
        self.columns = columns
        self.size = size

    def read(self) -> Batch:
        return Batch(as_dtype(self.source.layout.read(self.rows, self.columns), self.source.dtype))

    def remote_ranges(self) -> Sequence[ByteRange]:
        layout = self.source.layout
        if not isinstance(layout.path, Url) or layout.strides:
            return ()
        start, stop = (layout.offset + row * layout.steps[0] for row in (self.rows.start, self.rows.stop))
        return [ByteRange(layout.path, start, stop)]


def as_dtype(values: Array, dtype: DType) -> Array:
    """Give freshly read values the source's dtype: in place, where no value changes."""
    if not values.dtype.isnative:
        values = values.byteswap(inplace=True).view(values.dtype.newbyteorder())
    return values.view(dtype) if values.dtype == bool else values.astype(dtype, copy=False)


class StreamSource(Source):
    def __init__(self, layout: Layout, unpack: Callable[[], AbstractContextManager[IO[bytes]]], name: str) -> None:
        """Describe the array, whose `layout` is that of the unpacked bytes."""
        access = Access((layout.path,), layout.describe(), costly=True, sequential=True, read_overhead=4 * _PIECE_BYTES)
        super().__init__(Schema.of_array(name, layout.shape, layout.dtype), access)
        self.layout = layout
        self.unpack = unpack

    def blocks(self, max_rows: int) -> Iterator[Block]:
        runs = lazy_spans(self.layout.shape[0], min(max_rows, _BLOCK_BYTES // self.row_bytes))
        read = self._in_order if self.layout.strides is None else self._through_scratch
        with reading(self.name), self.unpack() as stream:
            for values in read(stream, runs):
                yield LoadedBlock(Batch(as_dtype(values, self.dtype)))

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
        """Unpack the whole array first, since in Fortran order no row is complete before the last column."""
        with closing(ScratchArray(np.dtype(np.uint8))) as scratch:
            while piece := stream.read(_PIECE_BYTES):
                scratch.append(piece)
            with scratch.opened() as file:
                for rows in runs:
                    yield self.layout.read_from(file, rows, slice(0, self.n_features))


def open_layout(layout: Layout, name: str) -> Source:
    """Open an uncompressed array. A remote one in Fortran order is read once, since a block needs all of it."""
    raw = RawSource(layout, name)
    if raw.access.is_remote and layout.strides:
        return StreamSource(layout, partial(open_bytes, layout.path), name)
    return raw


def open_maybe_gzipped(layout: Layout, name: str) -> Source:
    """Open an array whose layout was read through `open_unzipped`."""
    if not _is_gzip(layout.path):
        return open_layout(layout, name)
    with reading(name):
        if layout.end > _BEST_GZIP_RATIO * layout.path.stat().st_size:
            raise ValueError(f"its header calls for {layout.end:,} bytes, more than it can unpack to")
    return StreamSource(layout, partial(open_bytes, layout.path, "gzip"), name)


def open_unzipped(path: Location) -> AbstractContextManager[IO[bytes]]:
    return open_bytes(path, "gzip" if _is_gzip(path) else None)


def _is_gzip(path: Location) -> bool:
    """Tell by the content, since browsers unpack a download and keep its name."""
    with open_bytes(path) as file:
        return file.read(2) == b"\x1f\x8b"

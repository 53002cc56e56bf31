"""An array at an offset in a file, or in a compressed stream. Most formats, and memory maps, come down to that.

Files are read, never mapped: mapped pages would count towards the process's resident memory.
"""

import math
import mmap
import os
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Literal

import numpy as np

from gpu_pca.arrays import Array, DType, lazy_spans, spans
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.streams import open_bytes, reading
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source
from gpu_pca.scratch import ScratchArray
from gpu_pca.sizes import MIB

# Reading through a gap this small is quicker than seeking past it.
_SMALL_GAP = 8192
_SLAB_BYTES = MIB
_MOST_AXES = 64  # in NumPy
_BLOCK_BYTES = 16 * MIB
_PIECE_BYTES = MIB
_BEST_GZIP_RATIO = 1032  # deflate needs two bits for each run of 258 bytes
# Linux's list of mappings knows what np.memmap does not: where any view starts, and whether the file has
# since been deleted or replaced.
_MAPPINGS = Path("/proc/self/maps")


@dataclass(frozen=True)
class Layout:
    path: Location
    offset: int  # of the first item
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None = None  # None for C order

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or c_strides(self.shape, self.dtype)

    def transposed(self, order: Sequence[int]) -> "Layout":
        return replace(self, shape=tuple(self.shape[at] for at in order), strides=tuple(self.steps[at] for at in order))

    def describe(self) -> str:
        return f"{self.dtype.str} {self.shape} at byte {self.offset}, in steps of {self.steps}"

    @property
    def column_step(self) -> int | None:
        """Bytes from one feature to the next, where that is the same for all of them."""
        axes = [(length, step) for length, step in zip(self.shape[1:], self.steps[1:], strict=True) if length > 1]
        if any(outer != length * step for (_, outer), (length, step) in pairwise(axes)):
            return None
        return axes[-1][1] if axes else self.dtype.itemsize

    @property
    def end(self) -> int:
        reach = sum((length - 1) * max(0, step) for length, step in zip(self.shape, self.steps, strict=True))
        return self.offset + (reach + self.dtype.itemsize if all(self.shape) else 0)

    def read(self, rows: slice, columns: slice) -> Array:
        """Read a window of the array, whose trailing axes are flattened in C order."""
        with reading(str(self.path)), self.path.open("rb", buffering=1024) as file:
            return self.read_from(file, rows, columns)

    def read_from(self, file: IO[bytes], rows: slice, columns: slice) -> Array:
        count = rows.stop - rows.start
        row_step = self.steps[0]
        start = self.offset + rows.start * row_step
        if (step := self.column_step) is None:
            out = np.empty((count, *self.shape[1:]), self.dtype)
            _gather(file, start, self.steps, out)
            return out.reshape(count, -1)[:, columns]
        order: Literal["C", "F"] = "F" if abs(row_step) < abs(step) else "C"
        out = np.empty((count, columns.stop - columns.start), self.dtype, order)
        _gather(file, start + columns.start * step, (row_step, step), out)
        return out


def possible_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a header's shape, if NumPy could make an array of it."""
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > sys.maxsize:
        raise ValueError(f"its header gives the shape {reprlib.repr(shape)}")
    return shape


def c_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return c_strides(shape[::-1], dtype)[::-1]


def _gather(file: IO[bytes], start: int, strides: tuple[int, ...], out: Array) -> None:
    """Fill `out` from items that lie `strides` apart in the file, holding at most a slab beside it."""
    if out.size == 0:
        return
    # The axis with the longest stride comes first.
    axes = sorted(range(out.ndim), key=lambda axis: (out.shape[axis] == 1, -abs(strides[axis])))
    out = out.transpose(axes)
    strides = tuple(strides[axis] for axis in axes)
    reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
    span = sum(map(abs, reaches)) + out.itemsize
    far_apart = len(out) > 1 and abs(strides[0]) - (span - abs(reaches[0])) > _SMALL_GAP
    if _lies_as_stored(out, strides):
        _fill(file, start, out)
    elif out.ndim > 1 and (far_apart or abs(strides[0]) > _SLAB_BYTES) and _lies_as_stored(out[0], strides[1:]):
        for number, line in enumerate(out):
            _fill(file, start + number * strides[0], line)
    elif far_apart or span > _SLAB_BYTES:
        step = 1 if far_apart else min(_SLAB_BYTES // abs(strides[0]), len(out) // 2)
        for part in spans(len(out), step):
            _gather(file, start + part.start * strides[0], strides, out[part])
    else:
        behind = sum(min(0, reach) for reach in reaches)
        slab = np.empty(span, np.uint8)
        _fill(file, start + behind, slab)
        out[...] = np.ndarray(out.shape, out.dtype, slab, -behind, strides)


def _lies_as_stored(out: Array, strides: tuple[int, ...]) -> bool:
    pairs = zip(out.shape, out.strides, strides, strict=True)
    return bool(out.flags.c_contiguous) and all(length == 1 or own == stored for length, own, stored in pairs)


def _fill(file: IO[bytes], start: int, out: Array) -> None:
    file.seek(start)
    if file.readinto(out.reshape(-1).view(np.uint8)) != out.nbytes:  # type: ignore[attr-defined]
        raise EOFError("it has become shorter since it was opened")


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
            read_overhead=_SLAB_BYTES,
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

    def locate(self, row: int) -> str:
        return row_name(self.rows.start + row, self.source.name)


def as_dtype(values: Array, dtype: DType) -> Array:
    """Give freshly read values the source's dtype: in place, where no value changes."""
    if not values.dtype.isnative:
        values = values.byteswap(inplace=True).view(values.dtype.newbyteorder())
    return values.view(dtype) if values.dtype == bool else values.astype(dtype, copy=False)


def row_name(row: int, source_name: str) -> str:
    return f"row {row} (counting from 0) of {source_name}"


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
    return (
        StreamSource(layout, partial(open_bytes, layout.path), name) if raw.access.is_remote and layout.strides else raw
    )


def is_gzip(path: Location) -> bool:
    """Tell by the content, since browsers unpack a download and keep its name."""
    with open_bytes(path) as file:
        return file.read(2) == b"\x1f\x8b"


def check_unpacks_to(layout: Layout) -> None:
    """Refuse a header that calls for more than its gzip file can hold."""
    if layout.end > _BEST_GZIP_RATIO * layout.path.stat().st_size:
        raise ValueError(f"its header calls for {layout.end:,} bytes, more than it can unpack to")


class LoadedRows(LoadedBlock):
    def __init__(self, values: Array, first_row: int, name: str) -> None:
        super().__init__(Batch(values))
        self.first_row = first_row
        self.name = name

    def locate(self, row: int) -> str:
        return row_name(self.first_row + row, self.name)


def layout_on_disk(array: Array) -> Layout | None:
    """Find where the array lies in a file, if it is mapped from one that is sure to hold the same values."""
    owner = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        owner = base
    if not isinstance(owner, mmap.mmap) or not _MAPPINGS.exists():
        return None
    address = array.__array_interface__["data"][0]
    for line in _MAPPINGS.read_bytes().splitlines():
        extent, permissions, offset, _, _, *name = line.split(maxsplit=5)
        start, stop = (int(edge, 16) for edge in extent.split(b"-"))
        if start <= address < stop:
            # A private (copy-on-write) map may differ from its file.
            if not permissions.endswith(b"s") or not name or not os.path.isfile(name[0]):
                return None
            if b"w" in permissions:
                owner.flush()  # for workers on other machines
            position = int(offset, 16) + address - start
            return Layout(Path(os.fsdecode(name[0])), position, array.shape, array.dtype, array.strides)
    return None

"""Rows along any axis of an array of which any box can be read, so that no sample need fit in memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpu_pca.arrays import Array, DType, beside
from gpu_pca.io.arrays.chunked import ChunkedSource, Stored
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.io.arrays.raw import Layout, RawSource, as_dtype
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.grids.cut import Box, Labelling, box_of, box_runs
from gpu_pca.io.row_labels import Axis, Run
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source
from gpu_pca.io.transforms import MappedSource
from gpu_pca.sizes import MIB

# Smaller samples of a chunked array are read whole, which unpacks each chunk once.
_LARGE_SAMPLE_BYTES = 16 * MIB


def has_boxes(source: Source, axis: int) -> bool:
    if isinstance(source, ChunkedSource):
        return axis > 0 and source.row_bytes > _LARGE_SAMPLE_BYTES
    return isinstance(source, ArraySource) or (isinstance(source, RawSource) and not source.access.is_remote)


class BoxSource(MappedSource):
    def __init__(self, source: Source, axis: int, axes: dict[str, Axis]) -> None:
        super().__init__(source)
        shape = (source.estimated_rows, *source.sample_shape)
        self.axis, self.labelling = axis, Labelling(source.name, axes)
        self.grid: tuple[int, ...] = shape[:axis] + shape[axis + 1 :]
        self.amend(
            n_rows=math.prod(self.grid),
            sample_shape=(shape[axis],),
            grid=self.grid,
            label_names=tuple(axes),
            label_types=self.labelling.types(),
            feature_names=None,
            feature_axes=None,
            has_panels=not isinstance(source, ChunkedSource),
        )
        if isinstance(source, ChunkedSource):  # no band of its chunks is held
            self.amend(
                sequential=False, costly=True, read_overhead=3 * math.prod(source.chunks) * source.dtype.itemsize
            )
        elif isinstance(source, ArraySource):
            is_flat = source.array.ndim == 2 or (axis in (0, len(self.grid)) and source.array.flags.c_contiguous)
            self.amend(in_memory=source.access.in_memory and is_flat)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        each = math.prod(self.grid[1:])
        for rows in box_runs(self.grid, max_rows):
            box = box_of(self.grid, rows)
            first, before = box[0].start, box[0].start * each
            run = Run((box[0].stop - first, *self.grid[1:]), rows.start - before, rows.stop - before)
            read = self._reader(box, slice(0, self.n_features))
            yield _Box(self, read, len(run), self.labelling.labels(run, first, {}))

    def panel(self, columns: slice) -> Block:
        box = tuple(slice(0, length) for length in self.grid)
        return _Box(self, self._reader(box, columns), columns.stop - columns.start, {})

    def _reader(self, box: Box, columns: slice) -> Callable[[], Array]:
        source, box = self.source, (*box[: self.axis], columns, *box[self.axis :])
        if isinstance(source, ArraySource):
            return partial(_held, source.array[box], self.dtype)
        if isinstance(source, RawSource):
            return partial(_from_file, _part_of(source.layout, box), self.dtype)
        assert isinstance(source, ChunkedSource)
        return partial(_from_chunks, source.stored, box, self.dtype, self.name)


class _Box(Block):
    def __init__(self, source: BoxSource, read: Callable[[], Array], size: int, labels: dict[str, Any]) -> None:
        self.axis, self.labelling, self.is_private = source.axis, source.labelling, source.access.sequential
        self._read, self.size, self.labels = read, size, labels

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Workers cannot see a scratch file."""
        return (LoadedBlock, (self.read(), self.size)) if self.is_private else super().__reduce_ex__(protocol)

    def read(self) -> Batch:
        with beside(box := self._read()) as xp:
            return Batch(xp.moveaxis(box, self.axis, -1).reshape(-1, box.shape[self.axis]), self.labels)


def _part_of(layout: Layout, box: Box) -> Layout:
    offset = layout.offset + sum(part.start * step for part, step in zip(box, layout.steps, strict=True))
    return replace(layout, offset=offset, shape=tuple(part.stop - part.start for part in box), strides=layout.steps)


def _held(view: Array, dtype: DType) -> Array:
    with beside(view):
        return view.astype(dtype, copy=False)


def _from_file(layout: Layout, dtype: DType) -> Array:
    values = layout.read(slice(0, layout.shape[0]), slice(0, math.prod(layout.shape[1:])))
    return as_dtype(values, dtype).reshape(layout.shape)


def _from_chunks(stored: Stored, box: Box, dtype: DType, name: str) -> Array:
    with reading(name), stored.open() as array:
        return np.asarray(array[box], dtype)

"""Rows along any axis of an array, read a box at a time, and features along the first, as in genes × samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_pca.arrays import Array, DType, beside, to_host
from gpu_pca.errors import InputError
from gpu_pca.gpus import on_gpu
from gpu_pca.io.arrays.chunked import ChunkedSource, Stored
from gpu_pca.io.arrays.memory import ArraySource
from gpu_pca.io.arrays.raw import RawSource, as_dtype
from gpu_pca.io.arrays.sparse import PIECE, Entries, SparseSource, sorted_source
from gpu_pca.io.feature_labels import distinct_names
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.grids.cut import Box, Labelling, box_of, box_runs
from gpu_pca.io.layout import Layout
from gpu_pca.io.row_labels import Axis, Run
from gpu_pca.io.source import Batch, Block, LoadedBlock, Source
from gpu_pca.io.transforms import MappedSource, Window, with_labels
from gpu_pca.scratch import ScratchArray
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
        self.axis = axis
        self.labelling = Labelling(axes)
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
        self.axis = source.axis
        self.is_private = source.access.sequential
        self._read = read
        self.size = size
        self.labels = labels

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Send the rows themselves where they are in a scratch file, which workers cannot see."""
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


_PIECE_BYTES = 2 * MIB


def transposed(source: Source, axes: dict[str, Axis]) -> Source:
    """Make features of the rows, named by the first label that tells most apart: a gene, not its chromosome."""
    if source.n_rows == 0:
        raise _no_features(source)
    labels: dict[str, list[str]] = {}
    result: Source
    if source.schema.density is not None:
        result = _sparse(source, labels, Labelling(axes))
    else:
        result = BoxSource(source if has_boxes(source, 0) else ScratchCopy(source, labels), 0, axes)
    telling = (texts for texts in labels.values() if 2 * len(set(texts)) > len(texts))
    names = next(telling, next(iter(labels.values()), []))
    are_files = len(source.sample_shape) > 1 and names is labels.get("file")
    result.amend(feature_names=distinct_names(names) if any(names) else None, features_are_files=are_files)
    return result


def _pieces(source: Source, rows: int, labels: dict[str, list[str]]) -> Iterator[Array]:
    for block in source.blocks(max(1, rows)):
        batch = block.read()
        for name in source.schema.label_names:
            labels.setdefault(name, []).extend(batch.labels[name])
        yield to_host(batch.values)


def _no_features(source: Source) -> InputError:
    return InputError(f"{source.name} has no rows, so transposed it has 0 feature(s). Pass data that has some.")


class ScratchCopy(RawSource):
    """A source in a scratch file, since no new row is whole before the last of its own has been read."""

    def __init__(self, source: Source, labels: dict[str, list[str]], order: Sequence[int] | None = None) -> None:
        """Copy the rows, and put their labels in `labels`. The copy gives its axes in `order`."""
        self.source = source
        self.scratch = ScratchArray.lasting(source.dtype, _pieces(source, _PIECE_BYTES // source.row_bytes, labels))
        if not (rows := self.scratch.shape[0] // source.n_features):
            raise _no_features(source)
        layout = Layout(self.scratch.path, 0, (rows, *source.sample_shape), source.dtype)
        super().__init__(layout.transposed(order) if order else layout, source.name)
        self.amend(
            sequential=True,  # a cluster's workers cannot see the copy
            has_panels=False,
            files=source.access.files,
            window=source.access.window,
            notes=source.schema.notes,
            options=source.schema.options,
            identifiable=source.access.identifiable,
        )

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (LoadedBlock(block.read()) for block in super().blocks(max_rows))

    def fingerprint(self) -> dict[str, str]:
        return self.source.fingerprint()


def _sparse(source: Source, labels: dict[str, list[str]], labelling: Labelling) -> Source:
    result: Source
    if isinstance(source, SparseSource):
        with on_gpu(source.access.gpu):
            result = SparseSource(source.matrix.T, source.name)
    else:
        shape = (source.n_features, source.estimated_rows)
        result = sorted_source(_entries(source, labels), shape, source.dtype, Path(), source.name)
        result.amend(files=source.access.files)
    result.amend(
        notes=source.schema.notes,
        options=source.schema.options,
        window=source.access.window,
        grid=(source.n_features,),
        label_types=labelling.types(),
    )
    return with_labels(result, tuple(labelling.axes), partial(_row_labels, labelling))


def _entries(source: Source, labels: dict[str, list[str]]) -> Iterator[Entries]:
    first = 0
    for values in _pieces(source, int(PIECE / max(1, source.n_features * source.schema.peak_density)), labels):
        entries = values.tocoo()
        yield entries.col, first + entries.row, entries.data
        first += values.shape[0]


def _row_labels(labelling: Labelling, window: Window) -> dict[str, Sequence[str]]:
    count = window.rows.stop - window.rows.start
    return labelling.labels(Run((count,), 0, count), window.rows.start, {})

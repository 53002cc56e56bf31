"""Cutting samples into rows, along a feature axis or into patches. Neither changes a value."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np

from gpu_pca.arrays import Array, beside, module_of
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.row_labels import POSITIONS, Axis, LabelTypes, Positions, Run
from gpu_pca.io.source import Batch, Block, Source
from gpu_pca.io.transforms import MappedBlock, MappedSource, SharedRows

Shape = tuple[int, ...]
Box = tuple[slice, ...]


class Cutter(ABC):
    @abstractmethod
    def grid(self, sample_shape: Shape) -> Shape:
        """Return the positions that one sample has rows at."""

    @abstractmethod
    def row_shape(self, sample_shape: Shape) -> Shape: ...

    @abstractmethod
    def view(self, samples: Array) -> Array:
        """View samples as an array of shape (n, *grid, *row_shape)."""

    def axis(self, number: int) -> Axis:
        """Say how to label rows along an axis of (n, *grid)."""
        return Axis(number)


@dataclass(frozen=True)
class FeatureAxis(Cutter):
    number: int  # among the axes of (n, *sample_shape), from 1

    def grid(self, sample_shape: Shape) -> Shape:
        return sample_shape[: self.number - 1] + sample_shape[self.number :]

    def row_shape(self, sample_shape: Shape) -> Shape:
        return sample_shape[self.number - 1 : self.number] or (1,)  # grey images have no axis for their channel

    def view(self, samples: Array) -> Array:
        return module_of(samples).moveaxis(samples, self.number, -1) if self.number < samples.ndim else samples


@dataclass(frozen=True)
class Patches(Cutter):
    """Cuts samples of height × width, or height × width × channels. Pairs are in that order too."""

    size: tuple[int, int]
    stride: tuple[int, int]
    # To rebuild a picture, its patches must cover it. It is mirrored at its lower and right edges until they do.
    cover: bool = False

    def grid(self, sample_shape: Shape) -> Shape:
        sides = zip(sample_shape, self.size, self.stride, strict=False)
        return tuple(max(0, (side - size + self.cover * (step - 1)) // step + 1) for side, size, step in sides)

    def row_shape(self, sample_shape: Shape) -> Shape:
        return (*self.size, *sample_shape[2:])

    def extent(self, grid: Shape) -> Shape:
        """Return the height and width that a grid of patches reaches."""
        return tuple((count - 1) * step + size for count, size, step in zip(grid, self.size, self.stride, strict=True))

    def view(self, samples: Array) -> Array:
        xp, grid = module_of(samples), self.grid(samples.shape[1:])
        if self.cover and self.extent(grid) != samples.shape[1:3]:
            margins = [(0, reach - side) for reach, side in zip(self.extent(grid), samples.shape[1:], strict=False)]
            samples = xp.pad(samples, [(0, 0), *margins, (0, 0)][: samples.ndim], "symmetric")
        between, down, across = samples.strides[:3]
        strides = (between, down * self.stride[0], across * self.stride[1], *samples.strides[1:])
        return xp.lib.stride_tricks.as_strided(
            samples, (len(samples), *grid, *self.row_shape(samples.shape[1:])), strides
        )

    def axis(self, number: int) -> Axis:
        """Place a patch at its top left pixel."""
        return Axis(number, step=(1, *self.stride)[number])

    def add(self, canvas: Array, patches: Array, top: int = 0, left: int = 0) -> None:
        """Add patches of shape (n, *grid, *row_shape) to pictures, from that position of their grid on."""
        (rows, columns), (down, across) = patches.shape[1:3], self.stride
        (height, width), canvas = self.size, canvas[:, top * down :, left * across :]
        if rows * columns < height * width:
            for row, column in product(range(rows), range(columns)):
                canvas[:, row * down :, column * across :][:, :height, :width] += patches[:, row, column]
        else:
            for y, x in product(range(height), range(width)):
                canvas[:, y::down, x::across][:, :rows, :columns] += patches[:, :, :, y, x]

    def average(self, canvas: Array, grid: Shape) -> None:
        """Divide each pixel of the pictures by the number of patches that were added to it."""
        for axis, (count, size, step) in enumerate(zip(grid, self.size, self.stride, strict=True), 1):
            starts = np.zeros((count - 1) * step + 1)
            starts[::step] = 1
            counts = np.convolve(starts, np.ones(size)).reshape(-1, *[1] * (canvas.ndim - axis - 1))
            counts[counts == 0] = np.nan  # a stride longer than the patch leaves gaps
            canvas /= module_of(canvas).asarray(counts, canvas.dtype)


def box_runs(grid: Shape, most: int, start: int = 0, stop: int | None = None) -> Iterator[slice]:
    """Cover positions of a grid, in C order, with runs of at most `most` that are each a box."""
    stop = math.prod(grid) if stop is None else stop
    steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    while start < stop:
        room = min(most, stop - start)
        axis = next(axis for axis, step in enumerate(steps) if step <= room and start % step == 0)
        length = steps[axis] * min(room // steps[axis], grid[axis] - start // steps[axis] % grid[axis])
        yield slice(start, start + length)
        start += length


def box_of(grid: Shape, rows: slice) -> Box:
    """Return the box that a run from `box_runs` fills."""
    corners = zip(np.unravel_index(rows.start, grid), np.unravel_index(rows.stop - 1, grid), strict=True)
    return tuple(slice(int(first), int(last) + 1) for first, last in corners)


@dataclass(frozen=True)
class Labelling:
    """The labels of rows on a grid: those of their sample, and their position along each axis."""

    axes: dict[str, Axis]

    def labels(self, run: Run, first: int, of_samples: dict[str, Sequence[str]]) -> dict[str, Sequence[str]]:
        """Label a run. `first` is the number of the first sample of the run's grid."""
        axes = {name: Axis(0, texts) for name, texts in of_samples.items()}
        for name, axis in self.axes.items():
            if axis.number == 0:
                axis = replace(axis, texts=axis.texts and axis.texts[first : first + run.grid[0]], first=first)
            axes[name] = axis
        return {name: Positions([(run, axis)]) for name, axis in axes.items()}

    def types(self) -> LabelTypes:
        return {name: None if axis.texts else POSITIONS for name, axis in self.axes.items()}


class CutSource(MappedSource):
    """Reads whole samples. One with more rows than a block may have is read once, for all its blocks."""

    def __init__(self, source: Source, cutter: Cutter, axes: dict[str, Axis]) -> None:
        super().__init__(source)
        self.cutter = cutter
        self.labelling = Labelling(axes)
        row_shape = cutter.row_shape(source.sample_shape)
        self.amend(
            sample_shape=row_shape,
            label_names=tuple(dict.fromkeys((*source.schema.label_names, *axes))),
            label_types={**source.schema.label_types, **self.labelling.types()},
            feature_names=None,
            feature_axes=None,
            is_image=source.schema.is_image and len(row_shape) > 1,
            has_panels=False,
            in_memory=False,
        )
        if not source.access.in_memory:
            self.amend(
                read_overhead=self.access.read_overhead
                + max(map(math.prod, source.shape_counts())) * self.dtype.itemsize
            )
        self._count()

    def _count(self) -> None:
        shapes = self.source.shape_counts()
        grids = {self.cutter.grid(shape) for shape in shapes}
        rows = sum(count * math.prod(self.cutter.grid(shape)) for shape, count in shapes.items())
        placement = self.source.access.placement
        each = math.prod(self.cutter.grid(self.source.sample_shape))
        stretches = tuple((each * start, each * stop) for start, stop in placement.stretches)
        self.amend(
            n_rows=None if self.source.n_rows is None or self.source.access.once else rows,
            guessed_rows=rows,
            grid=(sum(shapes.values()), *grids.pop()) if len(grids) == 1 else (rows,),
            own_placement=placement._replace(stretches=stretches),
        )

    @property
    def estimated_rows(self) -> int:
        return self.schema.guessed_rows

    def blocks(self, max_rows: int) -> Iterator[Block]:
        def most_samples(shape: Shape) -> int:
            values = max(math.prod(shape), math.prod(self.cutter.grid(shape)) * self.n_features)
            return max(1, max_rows * self.n_features // values)

        first = 0
        for block, shape in self.source.shaped_blocks(most_samples):
            cut = _Cut(self.cutter, self.labelling, shape, first)
            if (rows := block.size * math.prod(cut.grid)) <= max_rows:
                whole = MappedBlock(block, _all_rows, cut)
                whole.size = rows
                whole.origin = None
                yield whole
            else:
                yield from _Sample(block, cut).blocks(box_runs((block.size, *cut.grid), max_rows))
            first += block.size

    def for_tasks(self, client: Any, decoder_bytes: int) -> Self:
        other = super().for_tasks(client, decoder_bytes)
        other._count()
        return other


@dataclass(frozen=True)
class _Cut:
    """What makes rows of one block of samples."""

    cutter: Cutter
    labelling: Labelling
    sample_shape: Shape
    first: int

    @property
    def grid(self) -> Shape:
        return self.cutter.grid(self.sample_shape)

    def view(self, samples: Batch) -> Batch:
        with beside(samples.values):
            values = self.cutter.view(samples.values.reshape(len(samples.values), *self.sample_shape))
        return replace(samples, values=values)

    def rows(self, view: Batch, rows: slice | None = None) -> Batch:
        grid, width = (len(view.values), *self.grid), math.prod(self.cutter.row_shape(self.sample_shape))
        run = Run(grid, 0, math.prod(grid), self.sample_shape)
        if rows and len(view.values):
            view, run = (
                replace(view, values=view.values[box_of(grid, rows)]),
                replace(run, start=rows.start, stop=rows.stop),
            )
        with beside(view.values):
            values = view.values.reshape(len(run), width)
            if rows and values.base is not None:  # it would keep the whole sample alive
                values = values.copy()
        return Batch(values, self.labelling.labels(run, self.first, view.labels), view.skipped)


def _all_rows(samples: Batch, cut: _Cut) -> Batch:
    return cut.rows(cut.view(samples))


class _Sample(SharedRows):
    def __init__(self, block: Block, cut: _Cut) -> None:
        super().__init__()
        self.block = block
        self.cut = cut

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sample, (self.block, self.cut)

    def decode(self) -> Batch:
        return self.cut.view(self.block.read())

    def count(self, batch: Batch) -> int:
        return self.block.size * math.prod(self.cut.grid)

    def part(self, batch: Batch, rows: slice) -> Batch:
        return self.cut.rows(batch, rows)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return self.block.remote_ranges()

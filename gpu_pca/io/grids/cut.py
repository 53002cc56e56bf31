"""A source whose samples are each cut into many rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from gpu_pca.arrays import beside
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.grids.cutters import Cutter, Shape, box_of, box_runs
from gpu_pca.io.label_types import POSITIONS, LabelTypes
from gpu_pca.io.positions import Axis, Positions, Run
from gpu_pca.io.shared_rows import SharedRows
from gpu_pca.io.source import Batch, Block, Source
from gpu_pca.io.transforms import MappedBlock, MappedSource


@dataclass(frozen=True)
class Labelling:
    """The labels of rows on a grid: those of their sample, and their position along each axis."""

    source_name: str
    axes: dict[str, Axis]

    def labels(self, run: Run, first: int, of_samples: dict[str, Sequence[str]]) -> dict[str, Sequence[str]]:
        """`first` is the number of the first sample of the run's grid."""
        axes = {name: Axis(0, texts) for name, texts in of_samples.items()}
        for name, axis in self.axes.items():
            if axis.number == 0:
                axis = Axis(0, axis.texts and axis.texts[first : first + run.grid[0]], first)
            axes[name] = axis
        return {name: Positions([(run, axis)]) for name, axis in axes.items()}

    def types(self) -> LabelTypes:
        return {name: None if axis.texts else POSITIONS for name, axis in self.axes.items()}

    def place(self, batch: Batch, row: int) -> str:
        position = ", ".join(f"{name} {texts[row]}" for name, texts in batch.labels.items() if name != "folder")
        return f"the row at {position} in {self.source_name}"


class CutSource(MappedSource):
    """Reads whole samples. One with more rows than a block may have is read once, for all its blocks."""

    def __init__(self, source: Source, cutter: Cutter, axes: dict[str, Axis]) -> None:
        super().__init__(source)
        self.cutter, self.labelling = cutter, Labelling(source.name, axes)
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
                yield _Whole(block, cut, rows)
            else:
                yield from _Sample(block, cut).blocks(box_runs((block.size, *cut.grid), max_rows))
            first += block.size

    def on_cluster(self, client: Any, decoder_bytes: int) -> Self:
        other = super().on_cluster(client, decoder_bytes)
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


class _Whole(MappedBlock):
    def __init__(self, block: Block, cut: _Cut, size: int) -> None:
        super().__init__(block, partial(_all_rows, cut))
        self.size, self.origin, self.labelling = size, None, cut.labelling

    def locate(self, row: int) -> str:
        return self.labelling.place(self.read(), row)


def _all_rows(cut: _Cut, samples: Batch) -> Batch:
    return cut.rows(cut.view(samples))


class _Sample(SharedRows):
    def __init__(self, block: Block, cut: _Cut) -> None:
        super().__init__()
        self.block, self.cut = block, cut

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

    def locate(self, row: int) -> str:
        return self.cut.labelling.place(self.part(self.decode(), slice(row, row + 1)), 0)

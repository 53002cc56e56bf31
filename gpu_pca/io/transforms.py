"""A source made from another by a step on each block. A row transform is one function, given to `MappedSource`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from gpu_pca.arrays import Array
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.source import Batch, Block, Source


class Window(NamedTuple):
    """The part of a source that a batch holds."""

    rows: slice  # numbered by the sizes of the blocks
    columns: slice | None  # None unless it is a panel
    per_row: Mapping[str, Array]  # these rows' part of what was given for each row


# It goes to a worker with each block, so it is a plain function or a `partial` of one, and holds no source.
Step = Callable[[Batch, Window], Batch]
# From a window to the labels of its rows.
Labeller = Callable[[Window], dict[str, Sequence[str]]]


class MappedSource(Source):
    """Is like `source`, but for the `changes` to its records, and with `step` applied to whatever is read.

    `block_rows` shortens the blocks of a step that needs room. A source that a job adds, such as a cache, is
    `transparent`: messages and models speak of the one behind it.
    """

    def __init__(
        self,
        source: Source,
        step: Step | None = None,
        *,
        per_row: Mapping[str, Array] | None = None,
        block_rows: Callable[[int], int] = int,
        transparent: bool = False,
        **changes: Any,
    ) -> None:
        super().__init__(source.schema, source.access)
        self.source = source
        self.step = step
        self.per_row = per_row or {}
        self.block_rows = block_rows
        self.transparent = transparent
        self.amend(**changes)

    @property
    def estimated_rows(self) -> int:
        return self.source.estimated_rows if self.n_rows is None else self.n_rows

    @property
    def original(self) -> Source:
        return self.source.original if self.transparent else self

    def blocks(self, max_rows: int) -> Iterator[Block]:
        start = 0
        for block in self.source.blocks(max(1, self.block_rows(max_rows))):
            yield self._mapped(block, slice(start, start + block.size), None)
            start += block.size

    def panel(self, columns: slice) -> Block:
        return self._mapped(self.source.panel(columns), slice(0, self.n_rows), columns)

    def _mapped(self, block: Block, rows: slice, columns: slice | None) -> Block:
        if self.step is None:
            return block
        window = Window(rows, columns, {name: values[rows] for name, values in self.per_row.items()})
        return MappedBlock(block, self.step, window)

    def fingerprint(self) -> dict[str, str]:
        return self.source.fingerprint()

    def on_cluster(self, client: Any, decoder_bytes: int) -> Self:
        if (inner := self.source.on_cluster(client, decoder_bytes)) is self.source:
            return self
        other = copy.copy(self)
        other.source = inner
        return other.amend(
            n_rows=inner.n_rows if self.source.n_rows is None else self.n_rows,
            sequential=inner.access.sequential,
            costly=inner.access.costly,
            read_overhead=self.access.read_overhead + inner.access.read_overhead - self.source.access.read_overhead,
            own_placement=inner.access.own_placement,
        )


class MappedBlock(Block):
    """Reads as `step(block.read(), *arguments)`."""

    def __init__(self, block: Block, step: Callable[..., Batch], *arguments: Any) -> None:
        self.block = block
        self.step = step
        self.arguments = arguments
        self.size = block.size
        self.holds_rows = block.holds_rows
        self.origin = block.origin

    def read(self) -> Batch:
        return self.step(self.block.read(), *self.arguments)

    def remote_ranges(self) -> Sequence[ByteRange]:
        return self.block.remote_ranges()

    def locate(self, row: int) -> str | None:
        return self.block.locate(row)


def with_labels(
    source: Source, names: tuple[str, ...], labeller: Labeller, per_row: Mapping[str, Array] | None = None
) -> Source:
    """Give the rows of an array the labels that its container has for them."""
    return MappedSource(source, partial(_labelled, labeller), per_row=per_row, label_names=names)


def _labelled(labeller: Labeller, batch: Batch, window: Window) -> Batch:
    return batch if window.columns else replace(batch, labels=labeller(window))

"""Where each row came from: its input, and its line there."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpu_pca.io.source import Batch, Block, Origin, Source
from gpu_pca.io.transforms import MappedBlock, MappedSource

# Keys of a batch's labels. They are not among the source's `label_names`, so a file of scores does not get them.
INPUT, LINE = "\0input", "\0line"


class LocatedSource(MappedSource):
    """Labels each row with its INPUT and its LINE. It must wrap a source before a job does, which may cache it.

    The line is the one that an editor or a spreadsheet shows. In other inputs it is the row's number, from 1. It is
    empty for an image, which has a "file" label, and for a row on a grid, which has its position.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source, transparent=True)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        done = 0
        for block in self.source.blocks(max_rows):
            origin = block.origin or Origin(self.name, range(done + 1, done + block.size + 1))
            yield MappedBlock(block, partial(_label, origin, self.schema.is_image or self.schema.grid is not None))
            done += block.size


def _label(origin: Origin, has_no_lines: bool, batch: Batch) -> Batch:
    count = batch.values.shape[0]
    lines = [""] * count if has_no_lines or len(origin.lines) != count else list(map(str, origin.lines))
    return replace(batch, labels={**batch.labels, INPUT: [origin.name] * count, LINE: lines})

"""A column of lists of vectors, such as each text's tokens, where every vector is a row and the lists may differ."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, Self

from gpu_pca.arrays import spans
from gpu_pca.errors import InputError
from gpu_pca.io.source import Block, LoadedBlock, Source
from gpu_pca.io.tables.arrow import TypedSource
from gpu_pca.io.tables.cells import quoted
from gpu_pca.io.tables.spark import list_lengths
from gpu_pca.io.transforms import MappedSource


def has_tokens(table: Source) -> bool:
    return (
        isinstance(table, TypedSource) and len(table.sample_shape) == 2 and table.schema.options.feature_axis in (-1, 2)
    )


def with_any_lengths(table: Source) -> Source:
    assert isinstance(table, TypedSource)
    return table if table.seems_regular() else _Ragged(table)


class _Ragged(MappedSource):
    """The column is read once more, as it is opened, to count the vectors."""

    def __init__(self, table: TypedSource) -> None:
        super().__init__(table, sequential=True, own_placement=None)
        self.table = table
        self.counts = Counter(shape for _, piece in table.pieces() for shape in self._shapes(piece))
        if (0, self.sample_shape[1]) in self.counts:
            raise InputError(f"Column {quoted(table.decoder.fields[0])} of {self.name} has empty rows. Remove them.")

    def _shapes(self, piece: Any) -> list[tuple[int, ...]]:
        return [(length, self.sample_shape[1]) for length in list_lengths(piece[self.table.decoder.fields[0]]).tolist()]

    def shape_counts(self) -> dict[tuple[int, ...], int]:
        return self.counts

    def shaped_blocks(self, most: Callable[[tuple[int, ...]], int]) -> Iterator[tuple[Block, tuple[int, ...]]]:
        for first_row, piece in self.table.pieces():
            start = 0
            for shape, alike in groupby(self._shapes(piece)):
                decoder, count = replace(self.table.decoder, shapes=(shape,)), len(list(alike))
                for rows in spans(count, most(shape)):
                    part = piece.slice(start + rows.start, rows.stop - rows.start)
                    yield LoadedBlock(decoder.decode(part, first_row + start + rows.start)), shape
                start += count

    def on_cluster(self, client: Any, decoder_bytes: int) -> Self:
        return self

"""Files that can only be read from their start, such as CSV and .gz, as a cluster's workers read them: a file each.

Nobody knows their rows until they are read. So a worker first reads a file through, keeps its decoded blocks on its
own disk, and reports their sizes. From then on the blocks are references like any others.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gpu_pca.errors import InputError
from gpu_pca.io.source import Batch, Block, Origin, Placement, Source
from gpu_pca.io.transforms import MappedSource
from gpu_pca.io.worker_cache import KeptPiece, WorkerStore


class Listed(NamedTuple):
    """What the driver is told of a block."""

    size: int
    origin: Origin | None

    @classmethod
    def of(cls, block: Block) -> "Listed":
        origin = block.origin
        if origin and len(origin.lines) and origin.lines[-1] - origin.lines[0] == len(origin.lines) - 1:
            origin = origin._replace(lines=range(origin.lines[0], origin.lines[-1] + 1))  # a few bytes in place of all
        return cls(block.size, origin)


class StreamedFile:
    def __init__(self, source: Source) -> None:
        self.source, self.store = source, WorkerStore(source.n_features, source.dtype)
        self.piece_rows = 0
        self.listing: list[Listed] | None = None  # once a worker has read it

    @property
    def estimated_rows(self) -> int:
        return self.source.estimated_rows if self.listing is None else sum(size for size, _ in self.listing)

    def first_reading(self) -> Iterator[Block]:
        for number, block in enumerate(self.source.blocks(self.piece_rows)):
            yield KeptPiece(self.store, number, block)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        if self.listing is None:  # the driver looks at the rows before any pass
            yield from self.source.blocks(max_rows)
            return
        cursor = _Cursor(self.source, self.piece_rows)
        for number, listed in enumerate(self.listing):
            yield KeptPiece(self.store, number, _Reread(cursor, number, listed))


class StreamedFiles(MappedSource):
    """`parts` hold the source's rows, in order."""

    def __init__(self, source: Source, parts: Sequence[Source]) -> None:
        super().__init__(source, transparent=True, sequential=False, costly=False, has_panels=False)
        self.streams = tuple(map(StreamedFile, parts))
        self.amend(own_placement=Placement(False, False, source.access.files, streams=self.streams))

    @property
    def estimated_rows(self) -> int:
        return sum(stream.estimated_rows for stream in self.streams)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Always the same pieces, whatever `max_rows`: they are no longer than the blocks of the first pass."""
        for stream in self.streams:
            yield from stream.blocks(max_rows)


def on_workers(source: Source, decoder_bytes: int) -> Source:
    """One of several inputs, as a worker's to read if it is one file that only the driver would read otherwise."""
    is_stream = (
        source.access.sequential
        and len(source.access.files) == 1
        and source.schema.density is None
        and not source.access.once
    )
    return StreamedFiles(source, [source]) if is_stream and source.access.read_overhead < decoder_bytes else source


class _Cursor:
    """Reads a file again where its blocks were not kept. Those of one task share it, and ask in order."""

    def __init__(self, source: Source, piece_rows: int) -> None:
        self.source, self.piece_rows, self._lock = source, piece_rows, threading.Lock()
        self._blocks: Iterator[Block] | None = None
        self._next = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cursor, (self.source, self.piece_rows)

    def block(self, number: int) -> Block | None:
        with self._lock:
            if self._blocks is None or number < self._next:
                self._blocks, self._next = self.source.blocks(self.piece_rows), 0
            skipped, self._next = number - self._next, number + 1
            return next(islice(self._blocks, skipped, None), None)


class _Reread(Block):
    def __init__(self, cursor: _Cursor, number: int, listed: Listed) -> None:
        self.cursor, self.number = cursor, number
        self.size, self.origin = listed

    def read(self) -> Batch:
        block = self.cursor.block(self.number)
        if block is None or block.size != self.size:
            raise InputError(f"{self.cursor.source.name} has changed since the job first read it. Run the job again.")
        return block.read()

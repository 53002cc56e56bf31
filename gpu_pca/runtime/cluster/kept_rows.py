"""Rows that the workers keep: the first reading of streamed files, and reading kept rows by columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from distributed import get_worker

from gpu_pca.io.cache import KeptPanel, KeptPiece, Listed, StreamedFile
from gpu_pca.io.source import Block, Source
from gpu_pca.prefetch import prefetch
from gpu_pca.runtime.cluster.dispatch import Calls
from gpu_pca.runtime.cluster.session import Cluster, Home
from gpu_pca.runtime.cluster.worker import Parcel, assemble, strip
from gpu_pca.runtime.segments import Schedule
from gpu_pca.sizes import MIB

# Short files are read together, up to this many decoded bytes, while that leaves each slot this many tasks.
GROUP_BYTES, TASKS_PER_SLOT = 128 * MIB, 4


class KeptReading(NamedTuple):
    worker: str
    listings: list[list[Listed]]  # of each file's blocks
    notes: list[tuple[str, ...]]


def read_through(files: list[StreamedFile], ahead: int) -> KeptReading:
    """Read files on a worker, to count their rows and keep them."""

    def keep(block: Block) -> Listed:
        block.read()
        return Listed.of(block)

    listings = [list(prefetch(keep, file.first_reading(), ahead)) for file in files]
    return KeptReading(get_worker().address, listings, [file.source.schema.notes for file in files])


def read_streams(cluster: Cluster, source: Source, schedule: Schedule, piece_bytes: int) -> list[str]:
    """Have the workers read each streamed file through, and return the notes that this has added."""
    files: Sequence[StreamedFile] = cluster.placement.streams
    for file in files:
        file.piece_rows = max(1, min(schedule.block, piece_bytes // file.source.row_bytes))
    groups = list(_groups(files, cluster.inventory.workers * schedule.allowance.tasks))
    ahead, readings = schedule.allowance.read_ahead, list[KeptReading]()
    calls = [(partial(read_through, group, ahead), sum(file.estimated_rows for file in group)) for group in groups]
    with cluster.progress.stage("reading the files", sum(rows for _, rows in calls)) as advance:
        Calls(cluster, calls, schedule.allowance.tasks, advance, readings.append).complete()
    notes, readers = [], {}
    for number, (group, reading) in enumerate(zip(groups, readings, strict=True)):
        for file, listing, found in zip(group, reading.listings, reading.notes, strict=True):
            file.listing, readers[file.cache.name] = listing, (number, reading.worker)
            notes += [note for note in found if note not in file.source.schema.notes]
    cluster.keeps_rows = True
    if not cluster.placement.holds_rows:  # else listing the blocks would read them
        for home in _homes(source.blocks(schedule.block), readers):
            cluster.row_homes.record(home)
    return notes


def _groups(files: Sequence[StreamedFile], width: int) -> Iterator[list[StreamedFile]]:
    sizes = [file.estimated_rows * file.source.row_bytes for file in files]
    enough = min(GROUP_BYTES, sum(sizes) / (TASKS_PER_SLOT * width))
    group: list[StreamedFile] = []
    held = 0
    for file, size in zip(files, sizes, strict=True):
        if group and held + size > enough:
            yield group
            group, held = [], 0
        group.append(file)
        held += size
    yield group


def _homes(blocks: Iterator[Block], readers: dict[str, tuple[int, str]]) -> Iterator[Home]:
    """Yield the rows of each group, as the job's source numbers them: a row transform may make many rows of one."""
    start = stop = 0
    current: tuple[int, str] | None = None
    for block in blocks:
        reader = next((readers[cache.name] for cache in Parcel(block).caches if cache.name in readers), None)
        if reader != current:
            if current and stop > start:
                yield Home(start, stop, current[1])
            start, current = stop, reader
        stop += block.size
    if current and stop > start:
        yield Home(start, stop, current[1])


class Shuffle:
    """Reads by columns, for one pass, what the workers keep by rows: each cuts a strip of its own for every task."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        # Each worker with the list of its pieces, which is sent once.
        self._holdings: list[tuple[str | None, Any]] = []

    def strips(self, panels: Sequence[KeptPanel]) -> list[Any]:
        cluster, present = self.cluster, self.cluster.workers()
        columns = slice(min(panel.columns.start for panel in panels), max(panel.columns.stop for panel in panels))
        holdings = self._holdings or self._list_holdings(panels[0].pieces)
        # One stand-in takes all the rows of a lost worker, so that they are decoded again only once.
        stand_ins = cycle(list(present) or [None])
        self._holdings = [(at if at in present else next(stand_ins), pieces) for at, pieces in holdings]
        return [
            cluster.submit(strip, cluster.site(at), pieces, columns, at=at, priority=1) for at, pieces in self._holdings
        ]

    def _list_holdings(self, pieces: Sequence[KeptPiece]) -> list[tuple[str | None, Any]]:
        cluster, start = self.cluster, 0
        held: dict[str | None, list[KeptPiece]] = defaultdict(list)
        for piece in pieces:
            home = cluster.row_homes.at(start)
            held[home.worker if home else None].append(piece)
            start += piece.size
        return [
            (at, cluster.submit(assemble, cluster.in_pieces(Parcel(own).pickled, at), at=at))
            for at, own in held.items()
        ]

    def release(self) -> None:
        for _, pieces in self._holdings:
            pieces.release()

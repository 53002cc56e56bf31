"""Workers read each streamed file through, to count its rows and keep them. See io/streamed_files.py."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from distributed import get_worker

from gpu_pca.backends.prefetch import prefetch
from gpu_pca.io.source import Block, Source
from gpu_pca.io.streamed_files import Listed, StreamedFile
from gpu_pca.runtime.cluster.homes import Home
from gpu_pca.runtime.cluster.session import POLL_SECONDS, Cluster
from gpu_pca.runtime.cluster.shipping import Parcel, unpacked
from gpu_pca.runtime.cluster.site import Site
from gpu_pca.runtime.resources import peak_memory
from gpu_pca.runtime.schedule import Schedule
from gpu_pca.sizes import MIB

# Short files are read together, up to this many decoded bytes, while that leaves each slot this many tasks.
GROUP_BYTES, TASKS_PER_SLOT = 128 * MIB, 4


class Reading(NamedTuple):
    worker: str
    listings: list[list[Listed]]  # of each file's blocks
    notes: list[tuple[str, ...]]
    peak_memory: int


def read_through(site: Site, pickled_files: list[bytes], ahead: int) -> Reading:
    def keep(block: Block) -> Listed:
        block.read()
        return Listed.of(block)

    files: list[StreamedFile] = unpacked(pickled_files, site)
    listings = [list(prefetch(keep, file.first_reading(), ahead)) for file in files]
    return Reading(get_worker().address, listings, [file.source.schema.notes for file in files], peak_memory())


def read_streams(cluster: Cluster, source: Source, schedule: Schedule, piece_bytes: int) -> list[str]:
    """Returns the notes that reading has added."""
    files: Sequence[StreamedFile] = cluster.placement.streams
    for file in files:
        file.piece_rows = max(1, min(schedule.block, piece_bytes // file.source.row_bytes))
    groups = list(_groups(files, cluster.inventory.workers * schedule.allowance.tasks))
    with cluster.explaining_failures():
        readings = _read_groups(cluster, groups, schedule)
    notes, readers = [], {}
    for number, (group, reading) in enumerate(zip(groups, readings, strict=True)):
        cluster.peak_memory = max(cluster.peak_memory, reading.peak_memory)
        for file, listing, found in zip(group, reading.listings, reading.notes, strict=True):
            file.listing, readers[file.store.name] = listing, (number, reading.worker)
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


def _read_groups(cluster: Cluster, groups: list[list[StreamedFile]], schedule: Schedule) -> list[Reading]:
    """Each free slot takes the next group. Of several faults, the one in the earliest file is raised."""
    allowance = schedule.allowance
    readings: list[Reading] = []
    rows = [sum(file.estimated_rows for file in group) for group in groups]
    futures: list[Any] = []
    running: dict[Any, tuple[str | None, int]] = {}
    news = threading.Event()
    try:
        with cluster.progress.stage("reading the files", sum(rows)) as advance:
            while len(readings) < len(groups):
                loads = Counter(at for at, _ in running.values())
                free = [
                    (taken, at)
                    for at, threads in cluster.workers().items()
                    for taken in range(loads[at], min(threads, allowance.tasks))
                ]
                # With no worker, one task is left waiting: an adaptive cluster starts none until there is one.
                takers: list[str | None] = [at for _, at in sorted(free)]
                for at in takers if takers or running else [None]:
                    if (number := len(futures)) < len(groups):
                        pickled = cluster.in_pieces(Parcel(groups[number]).pickled, at)
                        future = cluster.submit(read_through, cluster.site(at), pickled, allowance.read_ahead, at=at)
                        future.add_done_callback(lambda _: news.set())
                        futures.append(future)
                        running[future] = at, rows[number]
                news.wait(POLL_SECONDS)
                news.clear()
                for future in [future for future in running if future.done()]:
                    advance(running.pop(future)[1])
                while len(readings) < len(futures) and futures[len(readings)].done():
                    readings.append(futures[len(readings)].result())
    finally:
        for future in futures:
            future.release()
    return readings


def _homes(blocks: Iterator[Block], readers: dict[str, tuple[int, str]]) -> Iterator[Home]:
    """The rows of each group, as the job's source numbers them: a row transform may make many rows of one."""
    start = stop = 0
    current: tuple[int, str] | None = None
    for block in blocks:
        reader = next((readers[store.name] for store in Parcel(block).stores if store.name in readers), None)
        if reader != current:
            if current and stop > start:
                yield Home(start, stop, current[1])
            start, current = stop, reader
        stop += block.size
    if current and stop > start:
        yield Home(start, stop, current[1])

"""How long a cluster's tasks are."""

from bisect import bisect_left

from gpu_pca.io.source import Source
from gpu_pca.runtime.cluster.homes import Homes
from gpu_pca.runtime.cluster.receipts import Receipt
from gpu_pca.runtime.cluster.session import Cluster
from gpu_pca.runtime.executor import Run
from gpu_pca.runtime.schedule import SUM_RATE, Schedule, traffic_bytes
from gpu_pca.runtime.segments import Segment, Throughput
from gpu_pca.sizes import MIB

# Of a task: as a rule, and at the end of a pass.
TASK_SECONDS, SHORTEST_SECONDS = 2.0, 0.25
# A task works at least this many times as long as its sums take to reach another worker.
WORK_PER_RETURN = 20
# Later passes repeat the tasks that left rows on the workers, and are much faster. So these are longer.
KEEPING_STRETCH = 4
# Among how many tasks the range of a lost worker is shared out.
HEIRS = 4
# Of a Dask array, as the input of one task.
CHUNKS_BYTES = 128 * MIB


class Cutter:
    """Cuts one pass. `homes` is None if the workers keep nothing of it."""

    def __init__(
        self, cluster: Cluster, source: Source, schedule: Schedule, run: Run, timed: Throughput, homes: Homes | None
    ) -> None:
        self.cluster, self.source, self.run, self.timed, self.homes = cluster, source, run, timed, homes
        work, placement = run.work, cluster.placement
        self.sum_bytes = 0 if work.yields_per_batch else schedule.sum_bytes
        values = source.estimated_rows if work.by_columns else source.n_features
        self.line_bytes = max(
            1, values * source.dtype.itemsize * (3 * source.schema.density if source.schema.density else 1)
        )
        self.traffic_bytes = max(traffic_bytes(int(self.line_bytes * schedule.block)), schedule.sum_bytes, MIB)
        self.is_shuffled = work.by_columns and cluster.keeps_rows
        # For each row or column. They stay 0 where only references go out and only sums come back.
        self.sent_bytes, self.returned_bytes = self.line_bytes if placement.holds_rows or self.is_shuffled else 0, 0.0
        if homes:
            run.segmenter.breaks |= homes.stops

    def learn(self, size: int, receipt: Receipt) -> None:
        """From a task that has covered `size` rows or columns."""
        self.timed.size, self.timed.seconds = size, receipt.seconds
        self.returned_bytes = max(1, receipt.result_bytes) / max(1, size)
        self.sum_bytes = 0 if self.run.work.yields_per_batch else receipt.result_bytes

    def cut(self, width: int) -> tuple[Segment | None, str | None]:
        """The next segment for so many tasks at once, and the worker that keeps it, if any."""
        segmenter, start = self.run.segmenter, self.run.segmenter.start
        size, stop, keeper = self._timed_size(width), None, None
        if home := self.homes.at_or_after(start) if self.homes else None:
            stop = home.start if home.start > start else home.stop
        if home and home.start <= start:
            keeper = home.worker if home.worker in self.cluster.workers() else None
            # A file that is read from its start is not shared out, since each heir would read that start.
            heirs = 1 if keeper or self.cluster.placement.streams else HEIRS
            size = max((home.stop - home.start) // heirs, self._least_paying()) + segmenter.block
        size = min(size, self._most())
        if self.run.work.by_columns or segmenter.sampled:
            return segmenter.cut(size, stop=stop), keeper
        return segmenter.cut(size, self._may_cut, stop), keeper

    def _timed_size(self, width: int) -> int:
        run, segmenter, timed = self.run, self.run.segmenter, self.timed
        stretch = KEEPING_STRETCH if self.homes else 1
        paying = stretch * WORK_PER_RETURN * self.sum_bytes / SUM_RATE
        seconds = run.task_seconds(max(stretch * TASK_SECONDS, paying))
        if timed.size:
            # Shorter towards the end, so that the workers finish together.
            least = timed.covers(min(seconds, max(SHORTEST_SECONDS, paying / 2)))
            size = min(timed.covers(seconds), max(segmenter.left // (2 * width), least))
        elif seconds < TASK_SECONDS:
            size = 0
        else:
            size = max(self._least_paying(), 0 if self.source.access.costly else run.work.min_segment // 4)
        if segmenter.left <= 0:  # the length was an estimate, and too low
            return size
        # Rounded up to whole blocks, or equal shares would leave a remainder with sums of its own.
        return min(size, -(-segmenter.length // width) + segmenter.block - 1)

    def _least_paying(self) -> int:
        """Without a timing: rows take no less time to read than as many bytes of sums take to send."""
        return int(WORK_PER_RETURN / 4 * self.sum_bytes / self.line_bytes)

    def _most(self) -> int:
        """For the memory of what comes with a task, and of results that grow with its rows."""
        most, cluster = float(2**62), self.cluster
        if self.run.work.yields_per_batch:
            most = self.traffic_bytes / self.returned_bytes if self.returned_bytes else 0
        if self.is_shuffled:  # a worker holds the strips that it has cut, beside those that it is given
            held = min(max(CHUNKS_BYTES, WORK_PER_RETURN * self.sum_bytes), cluster.task_bytes // 2)
        else:
            held = 0 if cluster.placement.through_driver else min(CHUNKS_BYTES, cluster.task_bytes)
        return int(min(most, max(self.traffic_bytes, held) / self.sent_bytes) if self.sent_bytes else most)

    def _may_cut(self, row: int) -> bool:
        """A stretch that is split between tasks is read by each of them."""
        stretches = self.cluster.placement.stretches
        before = bisect_left(stretches, (row, 0))
        return not before or stretches[before - 1][1] <= row

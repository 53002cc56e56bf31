"""The executor for a cluster. Workers fold segments and merge sums; the driver says where, and takes the total."""

import time
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from itertools import takewhile

from gpu_pca.arrays import to_host
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Block, LoadedBlock, Source
from gpu_pca.reductions.base import Reduction, array_bytes
from gpu_pca.runtime.cluster.dispatch import Dispatch, Node
from gpu_pca.runtime.cluster.kept_rows import Shuffle
from gpu_pca.runtime.cluster.session import Broadcast, Cluster, Home, Homes
from gpu_pca.runtime.cluster.worker import Assignment, Parcel, Receipt, fold, merge
from gpu_pca.runtime.executor import Executor, PassRun
from gpu_pca.runtime.segments import SUM_RATE, Schedule, Segment, Throughput, traffic_bytes, waiting_sums
from gpu_pca.runtime.task import Outcome
from gpu_pca.sizes import MIB

# How long a task takes as a rule, and at the end of a pass.
TASK_SECONDS, SHORTEST_SECONDS = 2.0, 0.25
# A task works at least this many times as long as its sums take to reach another worker.
WORK_PER_RETURN = 20
# Later passes repeat the tasks that left rows on the workers, and are much faster. So these are longer.
KEEPING_STRETCH = 4
# Among how many tasks the range of a lost worker is shared out.
HEIRS = 4
# The most of a Dask array that one task takes.
CHUNKS_BYTES = 128 * MIB


class TaskSizer:
    """Cuts one pass. `homes` is None if the workers keep nothing of it."""

    def __init__(
        self, cluster: Cluster, source: Source, schedule: Schedule, run: PassRun, timed: Throughput, homes: Homes | None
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
        """Take the measure of a task that has covered `size` rows or columns."""
        self.timed.size, self.timed.seconds = size, receipt.seconds
        self.returned_bytes = max(1, receipt.result_bytes) / max(1, size)
        self.sum_bytes = 0 if self.run.work.yields_per_batch else receipt.result_bytes

    def cut(self, width: int) -> tuple[Segment | None, str | None]:
        """Return the next segment for so many tasks at once, and the worker that keeps it, if any."""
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
        """Guess a size, untimed: rows take no less time to read than as many bytes of sums take to send."""
        return int(WORK_PER_RETURN / 4 * self.sum_bytes / self.line_bytes)

    def _most(self) -> int:
        """Return the size that the memory allows, for what comes with a task and for results that grow with it."""
        most, cluster = float(2**62), self.cluster
        if self.run.work.yields_per_batch:
            most = self.traffic_bytes / self.returned_bytes if self.returned_bytes else 0
        if self.is_shuffled:  # a worker holds the strips that it has cut, beside those that it is given
            held = min(max(CHUNKS_BYTES, WORK_PER_RETURN * self.sum_bytes), cluster.task_bytes // 2)
        else:
            held = 0 if cluster.placement.through_driver else min(CHUNKS_BYTES, cluster.task_bytes)
        return int(min(most, max(self.traffic_bytes, held) / self.sent_bytes) if self.sent_bytes else most)

    def _may_cut(self, row: int) -> bool:
        """Return whether a row lies outside every stretch, which each task that shares it would have to read."""
        stretches = self.cluster.placement.stretches
        before = bisect_left(stretches, (row, 0))
        return not before or stretches[before - 1][1] <= row


# The driver takes the total this often. A lost worker may have held all that has been summed since.
TREE_SECONDS = 30.0
# The scheduler holds the rows that were sent with a task until its tree is done. This bounds them for a few workers.
SENT_SEGMENTS = 32


class ClusterExecutor(Executor):
    def __init__(self, cluster: Cluster, source: Source, backend: Backend, schedule: Schedule) -> None:
        super().__init__(source, backend, schedule, threads=1)
        cluster.plans += 1
        self.cluster, self.plan_number = cluster, cluster.plans
        self._resident = {by_columns: Homes() for by_columns in (False, True)}  # the blocks on the workers' GPUs

    @property
    def can_sample(self) -> bool:
        return super().can_sample and not self.cluster.placement.streams

    def homes(self, run: PassRun) -> Homes | None:
        if run.segmenter.sampled:
            return None
        if self.cluster.keeps_rows:
            return None if run.work.by_columns else self.cluster.row_homes
        return self._resident[run.work.by_columns] if self.schedule.allowance.resident_bytes else None

    def map(self, run: PassRun) -> None:
        self.pool.run_one(lambda: _PassDispatch(self, run).complete(), run.control.stop)


class _PassDispatch(Dispatch):
    """Folds the segments of one pass, and has the workers merge their sums."""

    def __init__(self, executor: ClusterExecutor, run: PassRun) -> None:
        cluster, allowance = executor.cluster, executor.schedule.allowance
        super().__init__(cluster, allowance.tasks, run.control.advance)
        self.executor, self.run = executor, run
        self.merges = isinstance(run.work, Reduction) and not run.work.yields_per_batch
        self.homes = executor.homes(run)
        self.keepers = self.homes.workers if self.homes else set()  # as the pass begins
        self.sizer = TaskSizer(cluster, executor.source, executor.schedule, run, executor.throughput(run), self.homes)
        if cluster.placement.streams:  # several threads would ask for a file's blocks out of order
            allowance = replace(allowance, read_ahead=min(1, allowance.read_ahead))
        self.broadcast = Broadcast(cluster, Assignment(run.work, executor.plan_number, allowance, cluster.required))
        self.shuffle = Shuffle(cluster)
        # As a rule each slot has its next task waiting. But idle workers steal those, which would part a task from
        # the rows or the vectors that it was placed beside.
        self.depth = 1 if self.homes or (self.broadcast.is_relayed and not self.sizer.sent_bytes) else 2

    def step(self) -> bool:
        if not self._is_stopping:
            return super().step()
        if self.salvage():
            self.run.control.stop.wait()
        self.run.control.check()
        return False

    def submit_ready(self) -> None:
        self._close_if_due()
        self._submit_merges()
        super().submit_ready()
        self._submit_merges()  # those that the end of the pass allows

    def release(self) -> None:
        super().release()
        self.broadcast.release()
        self.shuffle.release()

    @property
    def _is_stopping(self) -> bool:
        """Whether Ctrl-C has come, or the process is about to exit."""
        return self.run.control.stop.is_set() or bool(self.run.journal and self.run.journal.is_urgent)

    def note_finished(self, node: Node) -> None:
        super().note_finished(node)
        if node.size and node.receipt.seconds:
            self.sizer.learn(node.size, node.receipt)
        if node.size and node.worker and self.homes and self.merges:
            self.homes.record(Home(node.start, node.start + node.size, node.worker))

    def _close_if_due(self) -> None:
        """Close the tree, but not while an earlier total is on its way: the driver would get a sum for each task."""
        if len(self.trees) != 1:
            return
        tree, journal = self.trees[0], self.run.journal
        seconds = max(TREE_SECONDS, WORK_PER_RETURN * self.sizer.sum_bytes / SUM_RATE)
        tree.closed |= time.monotonic() - tree.began > seconds or bool(journal and journal.due)

    def _submit_merges(self) -> None:
        pairs = [(tree, *pair) for tree in self.trees for pair in tree.ready_pairs()]
        loads = self.loads() if pairs else Counter()
        for tree, left, right in pairs:
            node = tree.join(left, right)
            holders = [part.worker for part in (left, right) if part.worker and part.worker in self.slots]
            node.worker = min(holders, key=lambda at: loads[at] / self.slots[at], default=None)
            loads[node.worker] += 1
            self.submit(node, merge, self.broadcast.copy_for(node.worker), left.future, right.future, priority=1)

    def helpers(self, loads: Counter[str | None]) -> list[str]:
        if self.cluster.placement.streams:
            return []
        return [at for at in self.slots if not loads[at] and not (self.merges and at in self.keepers)]

    def has_room(self) -> bool:
        """Return whether there is room for one more result on the workers, and for its rows on their way there."""
        nodes = list(self.nodes())
        if self.merges and all(node.finished for node in nodes) and len(self.trees) <= 1:
            return True  # only another leaf can let these be merged
        if self.cluster.placement.through_driver and sum(tree.leaves for tree in self.trees) >= self._most_sent():
            return False
        if not self.merges:
            return len(nodes) < 2 * self.width
        return len(nodes) <= self.width + waiting_sums(self.width, self.executor.schedule.sum_bytes)

    def _most_sent(self) -> int:
        sizer = self.sizer
        held = 3 * max(sizer.traffic_bytes, sizer.sent_bytes * self.run.segmenter.block)  # pickled, framed and sent
        return max(2, min(max(SENT_SEGMENTS, 4 * self.width), int(self.cluster.driver_bytes // held)))

    def next_leaf(self) -> Node | None:
        if self._is_stopping:
            return None
        start = self.run.segmenter.start
        segment, keeper = self.sizer.cut(self.width)
        if segment is None:
            self.no_more()
            return None
        leaf = self.add_leaf(segment, self.run.segmenter.start - start)
        leaf.worker, leaf.start = keeper, start
        tree = self.trees[-1]
        is_full = self.cluster.placement.through_driver and 2 * tree.leaves >= self._most_sent()
        tree.closed = is_full or not self.merges
        return leaf

    def start(self, leaf: Node, segment: Segment, idlest: str | None) -> None:
        if self.executor.source.access.gpu is not None and self.cluster.placement.through_driver:
            segment = replace(segment, blocks=[_on_host(block) for block in segment.blocks])
        parcel = Parcel(segment)
        inputs = self.shuffle.strips(parcel.panels) if parcel.panels else [rows.future() for rows in parcel.lazy]
        # Left alone, Dask would queue every task on the worker that holds the assignment. Rows draw their own tasks.
        at = leaf.worker = leaf.worker or (None if parcel.lazy else idlest)
        self.submit(leaf, fold, self.broadcast.copy_for(at), self.cluster.in_pieces(parcel.pickled, at), *inputs)

    def accept(self, outcome: Outcome) -> None:
        self.cluster.received_bytes += sum(map(array_bytes, outcome.results))
        self.run.accept(outcome)

    def salvage(self) -> bool:
        """Have a checkpoint take the sums that are ready, as far as they are consecutive. The pass cannot go on."""
        work, backend, taken = self.run.work, self.executor.backend, Outcome()
        if not self.run.journal:
            return False
        assert isinstance(work, Reduction)
        settled = (part for node in self.nodes() for part in node.parts or (node,))
        for node in takewhile(lambda node: node.future and node.future.status == "finished", settled):
            outcome = node.future.result()
            results = taken.results + outcome.results
            if self.merges and len(results) == 2:
                with backend.activate():
                    results = [work.combine(backend, *results)]
            taken = taken.followed_by(outcome, results)
        if taken.size:
            self.accept(taken)
        return bool(taken.size)


def _on_host(block: Block) -> Block:
    batch = block.read()
    return LoadedBlock(replace(batch, values=to_host(batch.values)), block.size)

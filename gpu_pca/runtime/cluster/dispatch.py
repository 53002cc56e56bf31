"""The executor for a cluster. Workers fold the segments and merge the sums; the driver says where, and takes the total.

Every fold and merge is a Dask task, so Dask moves the sums and makes again what a lost worker held.
"""

import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from gpu_pca.arrays import to_host
from gpu_pca.backends.base import Backend
from gpu_pca.io.source import Block, LoadedBlock, Source
from gpu_pca.reductions.base import Reduction, array_bytes
from gpu_pca.runtime.cluster import worker
from gpu_pca.runtime.cluster.broadcast import Broadcast
from gpu_pca.runtime.cluster.cutting import WORK_PER_RETURN, Cutter
from gpu_pca.runtime.cluster.homes import Home, Homes
from gpu_pca.runtime.cluster.receipts import Receipt
from gpu_pca.runtime.cluster.session import POLL_SECONDS, Cluster
from gpu_pca.runtime.cluster.shipping import Parcel
from gpu_pca.runtime.cluster.shuffle import Shuffle
from gpu_pca.runtime.cluster.tree import Node, Tree
from gpu_pca.runtime.executor import Executor, Run
from gpu_pca.runtime.schedule import SUM_RATE, Schedule, waiting_sums
from gpu_pca.runtime.task import Outcome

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

    def homes(self, run: Run) -> Homes | None:
        if run.segmenter.sampled:
            return None
        if self.cluster.keeps_rows:
            return None if run.work.by_columns else self.cluster.row_homes
        return self._resident[run.work.by_columns] if self.schedule.allowance.resident_bytes else None

    def map(self, run: Run) -> None:
        self.pool.run_one(lambda: self._dispatch(run), run.control.stop)

    def _dispatch(self, run: Run) -> None:
        with self.cluster.explaining_failures():
            dispatch = _Dispatch(self, run)
            try:
                dispatch.complete()
            finally:
                dispatch.release()


class _Dispatch:
    """The tasks of one pass, as a series of trees. Where there are no sums to merge, each tree has one leaf."""

    def __init__(self, executor: ClusterExecutor, run: Run) -> None:
        self.executor, self.cluster, self.run = executor, executor.cluster, run
        cluster, allowance = self.cluster, executor.schedule.allowance
        self.merges = isinstance(run.work, Reduction) and not run.work.yields_per_batch
        self.homes = executor.homes(run)
        self.keepers = self.homes.workers if self.homes else set()  # as the pass begins
        self.cutter = Cutter(cluster, executor.source, executor.schedule, run, executor.throughput(run), self.homes)
        if cluster.placement.streams:  # several threads would ask for a file's blocks out of order
            allowance = replace(allowance, read_ahead=min(1, allowance.read_ahead))
        self.broadcast = Broadcast(
            cluster, worker.Assignment(run.work, executor.plan_number, allowance, cluster.required)
        )
        self.shuffle = Shuffle(cluster)
        # As a rule each slot has its next task waiting. But idle workers steal those, which would part a task from
        # the rows or the vectors that it was placed beside.
        self.depth = 1 if self.homes or (self.broadcast.is_relayed and not self.cutter.sent_bytes) else 2
        self.trees: deque[Tree] = deque()
        self.slots: dict[str, int] = {}  # tasks at once, by worker
        self.is_all_cut = False
        self._news = threading.Event()

    def complete(self) -> None:
        tasks = self.executor.schedule.allowance.tasks
        while self.trees or not self.is_all_cut:
            self._news.clear()
            if self._is_stopping:
                self._stop()
                continue
            self.slots = {address: min(threads, tasks) for address, threads in self.cluster.workers().items()}
            self._note_progress()
            self._close_if_due()
            self._submit_merges()
            self._submit_folds()
            self._submit_merges()  # those that the end of the pass allows
            if not self._take_root() and self.trees:
                self._raise_failure()
                self._news.wait(POLL_SECONDS)

    def release(self) -> None:
        """Dask cancels and frees what nobody holds a future of."""
        for node in self._nodes():
            for future in filter(None, (one.future for one in (node, *node.parts))):
                future.release()
        self.broadcast.release()
        self.shuffle.release()

    def _nodes(self) -> Iterator[Node]:
        return (node for tree in self.trees for node in tree.nodes)

    @property
    def _is_stopping(self) -> bool:
        return self.run.control.stop.is_set() or bool(self.run.journal and self.run.journal.is_urgent)

    @property
    def _width(self) -> int:
        return max(1, sum(self.slots.values()))

    def _loads(self) -> Counter[str | None]:
        """The tasks that each worker has been sent. Beside a waiting fold, a merge is not worth counting."""
        busy = (node for node in self._nodes() if node.future and not node.finished)
        return Counter(node.worker for node in busy if self.depth == 1 or not node.parts)

    def _note_progress(self) -> None:
        for node in self._nodes():
            if node.finished or not node.future:
                continue
            node.finished, receipt = node.future.status == "finished", node.receipt
            done = node.size if node.finished else min(receipt.done, node.size)
            if done > node.shown:
                self.run.control.advance(done - node.shown)
                node.shown = done
            if node.finished:
                self._note_finished(node)

    def _note_finished(self, node: Node) -> None:
        node.worker = node.receipt.worker or node.worker
        self.cluster.peak_memory = max(self.cluster.peak_memory, node.receipt.peak_memory)
        for part in node.parts:
            part.future.release()
        node.parts = ()
        if node.size and node.receipt.seconds:
            self.cutter.learn(node.size, node.receipt)
        if node.size and node.worker and self.homes and self.merges:
            self.homes.record(Home(node.start, node.start + node.size, node.worker))

    def _close_if_due(self) -> None:
        """Not while an earlier total is on its way, which would bring the driver one sum for each task."""
        if len(self.trees) != 1:
            return
        tree, journal = self.trees[0], self.run.journal
        seconds = max(TREE_SECONDS, WORK_PER_RETURN * self.cutter.sum_bytes / SUM_RATE)
        tree.closed |= time.monotonic() - tree.began > seconds or bool(journal and journal.due)

    def _submit_merges(self) -> None:
        pairs = [(tree, *pair) for tree in self.trees for pair in tree.ready_pairs()]
        loads = self._loads() if pairs else Counter()
        for tree, left, right in pairs:
            node = tree.join(left, right, Receipt(uuid.uuid4().hex))
            holders = [part.worker for part in (left, right) if part.worker and part.worker in self.slots]
            node.worker = min(holders, key=lambda at: loads[at] / self.slots[at], default=None)
            loads[node.worker] += 1
            self._submit(node, worker.merge, left.future, right.future, priority=1)

    def _submit_folds(self) -> None:
        """In order, but for segments that wait for the worker that keeps them."""
        loads = self._loads()
        waiting = [node for node in self._nodes() if node.segment and not self._place(node, loads)]
        while self._has_free_slot(loads) and self._has_room(loads) and (leaf := self._cut()):
            if not self._place(leaf, loads):
                waiting.append(leaf)
        # Results that are handed on in order leave workers idle, and so does joining late. Such workers help out.
        queued = Counter(node.worker for node in waiting)
        idle = [at for at in self.slots if not loads[at] and not (self.merges and at in self.keepers)]
        for node in reversed(waiting if not self.cluster.placement.streams else []):
            if idle and queued[node.worker] > 1:
                queued[node.worker] -= 1
                node.worker = idle.pop()
                self._place(node, loads)

    def _has_free_slot(self, loads: Counter[str | None]) -> bool:
        if loads[None]:  # Dask has placed them
            return loads.total() < self.depth * self._width
        return not self.slots or any(loads[at] < self.depth * slots for at, slots in self.slots.items())

    def _has_room(self, loads: Counter[str | None]) -> bool:
        """For one more result on the workers, and for its rows on their way there."""
        nodes = list(self._nodes())
        if self.merges and all(node.finished for node in nodes) and len(self.trees) <= 1:
            return True  # only another leaf can let these be merged
        if self.cluster.placement.through_driver and sum(tree.leaves for tree in self.trees) >= self._most_sent():
            return False
        if not self.merges:
            return len(nodes) < 2 * self._width
        return len(nodes) <= self._width + waiting_sums(self._width, self.executor.schedule.sum_bytes)

    def _most_sent(self) -> int:
        cutter = self.cutter
        held = 3 * max(cutter.traffic_bytes, cutter.sent_bytes * self.run.segmenter.block)  # pickled, framed and sent
        return max(2, min(max(SENT_SEGMENTS, 4 * self._width), int(self.cluster.driver_bytes // held)))

    def _cut(self) -> Node | None:
        if self._is_stopping:
            return None
        start = self.run.segmenter.start
        segment, keeper = (None, None) if self.is_all_cut else self.cutter.cut(self._width)
        if segment is None:
            self.is_all_cut = True
            for tree in self.trees:
                tree.closed = True
            return None
        if not self.trees or self.trees[-1].closed:
            self.trees.append(Tree(span=1 << (self._width - 1).bit_length()))
        tree = self.trees[-1]
        leaf = tree.add(Receipt(uuid.uuid4().hex))
        leaf.segment, leaf.worker, leaf.start, leaf.size = segment, keeper, start, self.run.segmenter.start - start
        is_full = self.cluster.placement.through_driver and 2 * tree.leaves >= self._most_sent()
        tree.closed = is_full or not self.merges
        return leaf

    def _place(self, leaf: Node, loads: Counter[str | None]) -> bool:
        """Submit it, unless the worker that keeps it is busy."""
        segment, keeper = leaf.segment, leaf.worker if leaf.worker in self.slots else None
        assert segment is not None
        if keeper and loads[keeper] >= self.depth * self.slots[keeper]:
            return False
        if self.executor.source.access.gpu is not None and self.cluster.placement.through_driver:
            segment = replace(segment, blocks=[_on_host(block) for block in segment.blocks])
        parcel = Parcel(segment)
        inputs = self.shuffle.strips(parcel.panels) if parcel.panels else [rows.future() for rows in parcel.lazy]
        # Left alone, Dask would queue every task on the worker that holds the assignment. Rows draw their own tasks.
        idlest = None if parcel.lazy else min(self.slots, key=lambda at: loads[at] / self.slots[at], default=None)
        leaf.segment, leaf.worker = None, keeper or idlest
        loads[leaf.worker] += 1
        self._submit(leaf, worker.fold, self.cluster.in_pieces(parcel.pickled, leaf.worker), *inputs)
        return True

    def _submit(self, node: Node, function: Any, *arguments: Any, priority: int = 0) -> None:
        at, news = node.worker, self._news
        common = self.broadcast.copy_for(at), self.cluster.site(at), node.receipt.ticket
        node.future = self.cluster.submit(function, *common, *arguments, at=at, priority=priority)
        node.future.add_done_callback(lambda _: news.set())

    def _take_root(self) -> bool:
        root = self.trees[0].root if self.trees else None
        if not (root and root.finished and root.future.status == "finished"):  # it may have been lost since
            return False
        outcome = self._fetch(root)
        self.trees.popleft()
        root.future.release()
        self.run.accept(outcome)
        return True

    def _fetch(self, node: Node) -> Outcome:
        outcome: Outcome = node.future.result()
        self.cluster.received_bytes += sum(map(array_bytes, outcome.results))
        return outcome

    def _raise_failure(self) -> None:
        """The first in the order of the rows, once all before it is done."""
        for node in self._nodes():
            if node.future and node.future.status in ("error", "cancelled"):
                with suppress(Exception):  # the first error is the one to report
                    self._salvage()
                node.future.result()
            if not node.finished:
                return

    def _stop(self) -> None:
        """For Ctrl-C, or a process that is about to exit."""
        if self._salvage():
            self.run.control.stop.wait()
        self.run.control.check()
        self._news.wait(POLL_SECONDS)

    def _salvage(self) -> bool:
        """Have a checkpoint take the sums that are ready, as far as they are consecutive. The pass cannot go on."""
        work, backend, taken = self.run.work, self.executor.backend, Outcome()
        if not self.run.journal:
            return False
        assert isinstance(work, Reduction)
        settled = (part for node in self._nodes() for part in node.settled())
        for node in takewhile(lambda node: node.future and node.future.status == "finished", settled):
            outcome = self._fetch(node)
            results = taken.results + outcome.results
            if self.merges and len(results) == 2:
                with backend.activate():
                    results = [work.combine(backend, *results)]
            taken = taken.followed_by(outcome, results)
        if taken.size:
            self.run.accept(taken)
        return bool(taken.size)


def _on_host(block: Block) -> Block:
    batch = block.read()
    return LoadedBlock(replace(batch, values=to_host(batch.values)), block.size)

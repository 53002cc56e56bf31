"""The one loop that runs tasks on a cluster. Each is a Dask task, so Dask makes again what a lost worker held."""

import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from gpu_pca.runtime.cluster.session import Broadcast, Cluster
from gpu_pca.runtime.cluster.worker import Parcel, Receipt, call


@dataclass(eq=False)
class Node:
    """The task that sums `count` leaves, from number `first` on."""

    first: int
    count: int
    receipt: Receipt = field(default_factory=Receipt)
    worker: str | None = None  # where it is meant to run, and then where it did
    future: Any = None  # None until it is submitted
    finished: bool = False
    # A merge keeps its parts until it has finished. A checkpoint that cannot wait takes these.
    parts: tuple["Node", ...] = ()
    # A leaf's work until it is submitted, its rows or columns, and those of them that progress has shown.
    task: Any = None
    start: int = 0
    size: int = 0
    shown: int = 0


class Tree:
    """The order in which the sums of consecutive segments are merged, which depends only on their number.

    It takes leaves until it is closed, and its root is then all that the driver fetches. Each `span` leaves form a
    binary tree, and those totals are added one after another, so few sums wait at any time:

        ((0 1) (2 3)) ((4 5) (6 7)) (8 9)    for ten leaves and a span of 4
    """

    def __init__(self, span: int) -> None:
        assert span.bit_count() == 1
        self.span, self.began = span, time.monotonic()
        self.nodes: list[Node] = []  # in order; together they cover every leaf
        self.leaves = 0
        self.closed = False

    def add(self) -> Node:
        self.nodes.append(Node(self.leaves, 1))
        self.leaves += 1
        return self.nodes[-1]

    @property
    def root(self) -> Node | None:
        return self.nodes[0] if self.closed and len(self.nodes) == 1 else None

    def ready_pairs(self) -> Iterator[tuple[Node, Node]]:
        """Yield the siblings that have both finished."""
        for left, right in list(pairwise(self.nodes)):
            if not (left.finished and right.finished):
                continue
            full = min(right.first & -right.first, self.span)  # the leaves of a subtree that begins there
            is_whole = right.count == full or (self.closed and right.first + right.count == self.leaves)
            if is_whole and left.first == (0 if full == self.span else right.first - full):
                yield left, right

    def join(self, left: Node, right: Node) -> Node:
        parent = Node(left.first, left.count + right.count, parts=(left, right))
        index = self.nodes.index(left)
        self.nodes[index : index + 2] = [parent]
        return parent


POLL_SECONDS = 0.2
# How many small results each slot may leave waiting behind a slow task.
WAITING_RESULTS = 32


class Dispatch(ABC):
    """Keeps the workers' slots busy, and takes the results in order. Without merges, each tree has one leaf."""

    depth = 1  # the tasks that a slot is sent at a time

    def __init__(self, cluster: Cluster, tasks: int, advance: Callable[[int], None]) -> None:
        """Each worker runs at most so many `tasks` at once. `advance` is told of the progress."""
        self.cluster, self.tasks, self.advance = cluster, tasks, advance
        self.trees: deque[Tree] = deque()
        self.slots: dict[str, int] = {}  # tasks at once, by worker
        self._has_more = True
        self._news = threading.Event()

    @abstractmethod
    def has_room(self) -> bool:
        """Return whether one more result may be under way."""

    @abstractmethod
    def next_leaf(self) -> Node | None:
        """Return the next task from `add_leaf`, or None. At the end, call `no_more`."""

    @abstractmethod
    def start(self, leaf: Node, task: Any, idlest: str | None) -> None:
        """Choose the leaf's worker, if it has none, and `submit` it."""

    @abstractmethod
    def accept(self, result: Any) -> None:
        """Take the result of the next tree."""

    def salvage(self) -> bool:
        """Save what can be saved after a failure, and return whether there was anything."""
        return False

    def complete(self) -> None:
        with self.cluster.explaining_failures():
            try:
                while self.trees or self._has_more:
                    self._news.clear()
                    if not self.step():
                        self._news.wait(POLL_SECONDS)
            finally:
                self.release()

    def step(self) -> bool:
        """Do all that can be done, and return whether more may be without waiting."""
        self._note_progress()
        self.submit_ready()
        if self._take_root() or not self.trees:
            return True
        self._raise_failure()
        return False

    def release(self) -> None:
        """Let go of every future. Dask cancels and frees what nobody holds a future of."""
        for node in self.nodes():
            for future in filter(None, (one.future for one in (node, *node.parts))):
                future.release()

    def nodes(self) -> Iterator[Node]:
        return (node for tree in self.trees for node in tree.nodes)

    @property
    def width(self) -> int:
        return max(1, sum(self.slots.values()))

    def loads(self) -> Counter[str | None]:
        """Count the tasks that each worker has been sent. Beside a waiting fold, a merge is not worth counting."""
        busy = (node for node in self.nodes() if node.future and not node.finished)
        return Counter(node.worker for node in busy if self.depth == 1 or not node.parts)

    def add_leaf(self, task: Any, size: int) -> Node:
        if not self.trees or self.trees[-1].closed:
            self.trees.append(Tree(span=1 << (self.width - 1).bit_length()))
        leaf = self.trees[-1].add()
        leaf.task, leaf.size = task, size
        return leaf

    def no_more(self) -> None:
        self._has_more = False
        for tree in self.trees:
            tree.closed = True

    def _note_progress(self) -> None:
        self.slots = {address: min(threads, self.tasks) for address, threads in self.cluster.workers().items()}
        for node in self.nodes():
            if node.finished or not node.future:
                continue
            node.finished = node.future.status == "finished"
            done = node.size if node.finished else min(node.receipt.done, node.size)
            if done > node.shown:
                self.advance(done - node.shown)
                node.shown = done
            if node.finished:
                self.note_finished(node)

    def note_finished(self, node: Node) -> None:
        node.worker = node.receipt.worker or node.worker
        self.cluster.peak_memory = max(self.cluster.peak_memory, node.receipt.peak_memory)
        for part in node.parts:
            part.future.release()
        node.parts = ()

    def submit_ready(self) -> None:
        """Submit leaves in order, but for those that wait for the worker that keeps their rows."""
        loads = self.loads()
        waiting = [node for node in self.nodes() if node.task is not None and not self._place(node, loads)]
        while self._has_more and self._has_free_slot(loads) and self.has_room() and (leaf := self.next_leaf()):
            if not self._place(leaf, loads):
                waiting.append(leaf)
        queued, idle = Counter(node.worker for node in waiting), self.helpers(loads)
        for node in reversed(waiting):
            if idle and queued[node.worker] > 1:
                queued[node.worker] -= 1
                node.worker = idle.pop()
                self._place(node, loads)

    def helpers(self, loads: Counter[str | None]) -> list[str]:
        """Return the idle workers that may take leaves which wait for another. They may have joined late."""
        return []

    def _has_free_slot(self, loads: Counter[str | None]) -> bool:
        """Tell whether to send a task. With no worker one is sent, since an adaptive cluster waits for that."""
        if loads[None]:  # Dask has placed them
            return loads.total() < self.depth * self.width
        return not self.slots or any(loads[at] < self.depth * slots for at, slots in self.slots.items())

    def _place(self, leaf: Node, loads: Counter[str | None]) -> bool:
        """Start a leaf, unless the worker that keeps its rows is busy."""
        keeper = leaf.worker if leaf.worker in self.slots else None
        if keeper and loads[keeper] >= self.depth * self.slots[keeper]:
            return False
        task = leaf.task
        leaf.task, leaf.worker = None, keeper
        self.start(leaf, task, min(self.slots, key=lambda at: loads[at] / self.slots[at], default=None))
        loads[leaf.worker] += 1
        return True

    def submit(self, node: Node, function: Callable[..., Any], *arguments: Any, priority: int = 0) -> None:
        """Run `function(site, ticket, *arguments)` as the node's task."""
        at, news = node.worker, self._news
        common = self.cluster.site(at), node.receipt.ticket
        node.future = self.cluster.submit(function, *common, *arguments, at=at, priority=priority)
        node.future.add_done_callback(lambda _: news.set())

    def _take_root(self) -> bool:
        root = self.trees[0].root if self.trees else None
        if not (root and root.finished and root.future.status == "finished"):  # it may have been lost since
            return False
        result = root.future.result()
        self.trees.popleft()
        root.future.release()
        self.accept(result)
        return True

    def _raise_failure(self) -> None:
        """Raise the first failure in the order of the tasks, once all before it is done."""
        for node in self.nodes():
            if node.future and node.future.status in ("error", "cancelled"):
                with suppress(Exception):  # the first error is the one to report
                    self.salvage()
                node.future.result()
            if not node.finished:
                return


class Calls(Dispatch):
    """Calls functions whose results are small, each on whichever worker is free."""

    def __init__(
        self,
        cluster: Cluster,
        calls: Iterable[tuple[Callable[..., Any], int]],
        tasks: int,
        advance: Callable[[int], None],
        consume: Callable[[Any], None],
        shared: object = None,
    ) -> None:
        """Take each call with its share of the progress. `consume` is given the results in order.

        A value that is `shared` is sent only once, and is every call's last argument.
        """
        super().__init__(cluster, tasks, advance)
        self._calls, self._consume = iter(calls), consume
        self._shared = None if shared is None else Broadcast(cluster, shared)
        # A task may wait on the worker, where Dask's own threads already hold it to so many at once.
        self.depth = 2 if self._shared and tasks >= max(cluster.workers().values(), default=0) else 1

    def release(self) -> None:
        super().release()
        if self._shared:
            self._shared.release()

    def has_room(self) -> bool:
        return len(self.trees) < WAITING_RESULTS * self.width

    def next_leaf(self) -> Node | None:
        if (following := next(self._calls, None)) is None:
            self.no_more()
            return None
        leaf = self.add_leaf(*following)
        self.trees[-1].closed = True
        return leaf

    def start(self, leaf: Node, task: Callable[..., Any], idlest: str | None) -> None:
        leaf.worker = idlest
        shared = [self._shared.copy_for(idlest)] if self._shared else []
        self.submit(leaf, call, self.cluster.in_pieces(Parcel(task).pickled, idlest), *shared)

    def accept(self, result: Any) -> None:
        self._consume(result)

"""The work of one task, on a thread or on a worker: read a segment's blocks and fold them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from gpu_pca.backends.base import Backend
from gpu_pca.backends.threads import blas_limit
from gpu_pca.io.source import Batch, Block, concatenate
from gpu_pca.io.transforms import fetched_ahead
from gpu_pca.prefetch import prefetch
from gpu_pca.reductions.base import Pass
from gpu_pca.runtime.segments import Segment, grouped


class Cancelled(Exception):
    """Ends a task whose pass has stopped."""


@dataclass
class Control:
    """How tasks in the driver's process report their progress, and learn that they are to stop."""

    advance: Callable[[int], None] = lambda size: None
    stop: threading.Event = field(default_factory=threading.Event)
    # Seconds for which a stopped task may go on, to hand in what it has.
    grace: float = 0.0
    _deadline: float | None = None

    def check(self) -> None:
        if self.stop.is_set():
            self._deadline = self._deadline or time.monotonic() + self.grace
            if time.monotonic() >= self._deadline:
                raise Cancelled


@dataclass
class Outcome:
    results: list[Any] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    size: int = 0  # the rows, or columns, that it covers
    seconds: float = 0.0

    def followed_by(self, later: "Outcome", results: list[Any]) -> "Outcome":
        """Return the outcome of both segments, given their `results` together."""
        return Outcome(results, {**self.skipped, **later.skipped}, self.size + later.size, self.seconds + later.seconds)


class Slots:
    """A backend with its own buffers for each task that may run at once. More tasks than that wait their turn."""

    def __init__(self, backend: Backend) -> None:
        self._blas_threads = backend.allowance.threads_per_task
        self._idle: SimpleQueue[Backend] = SimpleQueue()
        for _ in range(backend.allowance.tasks):
            self._idle.put(backend.slot())

    @contextmanager
    def borrow(self) -> Iterator[Backend]:
        slot = self._idle.get()
        try:
            with blas_limit(self._blas_threads):
                yield slot
        finally:
            self._idle.put(slot)


def fold_segment(
    work: Pass[Any], segment: Segment, backend: Backend, control: Control, emit: Callable[[Any], None] | None = None
) -> Outcome:
    """Read and fold a segment. With `emit`, results are handed on as they come and not collected."""
    outcome, began = Outcome(), time.perf_counter()
    awaited: deque[_Joined] = deque()  # the backend reads ahead of the arithmetic

    def joined() -> Iterator[Block]:
        start = segment.start
        blocks = segment.blocks if segment.is_fetching else fetched_ahead(segment.blocks, backend.allowance.tasks)
        for group in grouped(blocks, 0 if work.by_columns or work.on_host else segment.join):
            block = _Joined(group, control, readers)
            block.key = None if segment.sampled else (work.by_columns, start, block.size)
            start += block.size
            awaited.append(block)
            yield block

    def non_empty(batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            control.check()
            outcome.size += awaited.popleft().arrived()
            outcome.skipped.update(batch.skipped)
            if batch.values.shape[0]:
                yield batch

    with ExitStack() as stack:
        readers = ThreadPoolExecutor(segment.readers, "gpu-pca-decode") if segment.readers > 1 else None
        batches: Any
        if work.on_host:  # nothing is joined, which leaves room for twice as many blocks
            batches = prefetch(lambda block: block.read(), joined(), 2 * segment.readers if readers else 0)
        else:
            stack.enter_context(backend.activate())
            batches = backend.feed(joined())
        stack.enter_context(closing(batches))
        if readers:
            stack.callback(readers.shutdown, cancel_futures=True)
        for result in work.fold(backend, non_empty(batches), segment.start):
            (emit or outcome.results.append)(result)
    outcome.seconds = time.perf_counter() - began
    return outcome


class _Joined(Block):
    """Consecutive short blocks as one. With `readers`, they are decoded side by side, however few are in flight."""

    def __init__(self, blocks: list[Block], control: Control, readers: ThreadPoolExecutor | None) -> None:
        self.blocks = blocks
        self.control = control
        self.readers = readers
        self.size = sum(block.size for block in blocks)
        self.counted = 0

    def read(self) -> Batch:
        batches: list[Batch] = []
        for batch in (self.readers.map if self.readers else map)(self._read_one, self.blocks):
            if len(batches) + 1 < len(self.blocks):  # slow decoders show progress before their batch is whole
                self.counted += (size := self.blocks[len(batches)].size)
                self.control.advance(size)
            batches.append(batch)
        return concatenate(batches)

    def _read_one(self, block: Block) -> Batch:
        self.control.check()
        return block.read()

    def arrived(self) -> int:
        self.control.advance(self.size - self.counted)
        return self.size

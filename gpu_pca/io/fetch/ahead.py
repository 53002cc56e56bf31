"""Fetching the bytes of the blocks that come next, so that a task does not wait for each request in turn.

A block names the ranges that it will read. That is only a hint: what it leaves out is fetched when it is read.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from gpu_pca.arrays import even_spans
from gpu_pca.io.fetch.urls import Url, offered
from gpu_pca.sizes import MIB

T = TypeVar("T")
Result = TypeVar("Result")

# What a process may hold of bytes that it has fetched and not yet decoded.
FETCH_BYTES = 64 * MIB
_FILES_AT_ONCE = 16
_PIECE_BYTES = 4 * MIB
# Fetching a gap this small is quicker than making another request.
_SMALL_GAP = MIB // 16
# A request counts as at least so many bytes, which bounds their number.
_LEAST_BYTES = MIB // 8


class ByteRange(NamedTuple):
    url: Url
    start: int
    stop: int


@dataclass(eq=False)
class _Piece:
    """The bytes of one request."""

    range: ByteRange
    data: Future[bytes] | None = None
    is_used: bool = False

    @property
    def weight(self) -> int:
        return max(self.range.stop - self.range.start, _LEAST_BYTES)


class ReadAhead(Generic[T]):
    """Yields each item with a context in which to read it. From the start, about `window` bytes are under way.

    Items that have no ranges are not drawn early, since they may hold their rows.
    """

    def __init__(self, items: Iterable[T], ranges_of: Callable[[T], Sequence[ByteRange]], window: int) -> None:
        self._items, self._ranges_of, self._window = iter(items), ranges_of, window
        self._drawn: deque[tuple[T, list[_Piece]]] = deque()
        self._last_ranges: Sequence[ByteRange] = ()
        self._drawn_bytes = self._held_bytes = 0
        self._waiting: deque[_Piece] = deque()
        self._lock = threading.Lock()  # a GPU's task reads its blocks on several threads
        self._draw()

    def __iter__(self) -> Iterator[tuple[T, Callable[[], AbstractContextManager[None]] | None]]:
        while self._drawn:
            item, pieces = self._drawn.popleft()
            self._drawn_bytes -= sum(piece.weight for piece in pieces)
            if self._last_ranges:
                self._draw()
            yield item, partial(self._offering, pieces) if pieces else None
            del item
            self._draw()

    def _draw(self) -> None:
        while not self._drawn or (self._last_ranges and self._drawn_bytes < self._window):
            if (item := next(self._items, None)) is None:
                return
            ranges = self._ranges_of(item)
            # Blocks that share one read, as of a row group, name the same ranges.
            pieces = [] if ranges == self._last_ranges else list(map(_Piece, _requests(ranges)))
            self._drawn.append((item, pieces))
            self._last_ranges = ranges
            if pieces:
                self._drawn_bytes += sum(piece.weight for piece in pieces)
                with self._lock:
                    self._waiting += pieces
                    self._fill()

    def _fill(self) -> None:
        while self._waiting and self._held_bytes < self._window:
            self._start(self._waiting.popleft())

    def _start(self, piece: _Piece) -> None:
        if piece.data is None and not piece.is_used:
            piece.data = piece.range.url.fetch(piece.range.start, piece.range.stop)
            self._held_bytes += piece.weight

    def _release(self, pieces: Iterable[_Piece]) -> None:
        with self._lock:
            for piece in pieces:
                self._held_bytes -= piece.weight if piece.data else 0
                piece.data, piece.is_used = None, True
            self._fill()

    @contextmanager
    def _offering(self, pieces: list[_Piece]) -> Iterator[None]:
        by_file: dict[Url, list[_Piece]] = {}
        with self._lock:
            for piece in pieces:
                self._start(piece)
                by_file.setdefault(piece.range.url, []).append(piece)

        def offer(url: Url, position: int, wanted: int) -> memoryview | None:
            for piece in by_file.get(url, ()):
                _, start, stop = piece.range
                if piece.data and start <= position < stop:
                    view = memoryview(piece.data.result())[position - start :]
                    if position == start and wanted >= stop - start >= _PIECE_BYTES // 2:
                        self._release([piece])  # or a long block would be held twice
                    return view
            return None

        offered.offer = offer
        try:
            yield
        finally:
            offered.offer = None
            self._release(pieces)


def each_fetched(items: Iterable[T], ranges_of: Callable[[T], Sequence[ByteRange]]) -> Iterator[T]:
    """Yield the items, for a loop that reads each on its own thread before it asks for the next."""
    for item, offering in ReadAhead(items, ranges_of, FETCH_BYTES // 8):
        with offering() if offering else nullcontext():
            yield item


def side_by_side(work: Callable[[T], Result], items: Sequence[T], remote: bool) -> Iterator[Result]:
    """Yield map(work, items). Several remote files are opened at once, since each is mostly waiting."""
    if not remote or len(items) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(_FILES_AT_ONCE, thread_name_prefix="gpu-pca-open") as pool:
        for start in range(0, len(items), 1024):
            yield from pool.map(work, items[start : start + 1024])


def _requests(ranges: Sequence[ByteRange]) -> Iterator[ByteRange]:
    """Yield the ranges with neighbours joined, and long ones cut into equal parts."""
    runs: list[ByteRange] = []
    for url, start, stop in ranges:
        if runs and runs[-1].url == url and runs[-1].start <= start <= runs[-1].stop + _SMALL_GAP:
            runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
        else:
            runs.append(ByteRange(url, start, stop))
    for url, start, stop in runs:
        if (length := min(stop, url.stat().st_size) - start) > 0:
            for part in even_spans(length, _PIECE_BYTES):
                yield ByteRange(url, start + part.start, start + part.stop)

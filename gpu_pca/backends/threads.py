"""The host's threads: a few that help with one task, and limiting BLAS's threads and leaving them as they were.

OpenBLAS has one setting for the whole process, which overlapping fits must share. Under MKL or OpenMP each thread
has its own.
"""

import _thread
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, get_cached_controller

Item = TypeVar("Item")

_lock = threading.Lock()
_limits: dict[object, int] = {}  # those in force, on any thread
_originals: dict[str, int] = {}  # the host program's settings, by library, while a limit is in force


class Helpers:
    """Threads that take up items beside the caller.

    Unlike a `ThreadPoolExecutor`, it never waits for a thread to start or to end, which outlasts a small product.
    """

    def __init__(self, most: int) -> None:
        self._most, self._started = most, 0
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def share(self, work: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Do the work for each item. Only after Ctrl-C may a helper still be at its last one."""
        left, failures = deque(items), list[BaseException]()
        locks = [threading.Lock() for _ in range(min(self._most, len(items) - 1))]

        def run() -> None:
            try:
                for item in _drained(left):
                    work(item)
            finally:
                left.clear()  # after an error or Ctrl-C, the others stop too

        def help_under(lock: threading.Lock) -> None:
            with lock:
                try:
                    run()
                except BaseException as failure:
                    failures.append(failure)

        try:
            for number, lock in enumerate(locks):
                self._calls.put(partial(help_under, lock))
                if number == self._started:
                    _thread.start_new_thread(_serve, (self._calls,))
                    self._started += 1
            run()
        finally:
            left.clear()
            for lock in locks:  # a helper that comes later finds nothing left
                with lock:
                    pass
        if failures:
            raise failures[0]

    def close(self) -> None:
        for _ in range(self._most):
            self._calls.put(None)

    __del__ = close  # if Ctrl-C has come between


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call  # with the arrays that it refers to


def _drained(items: deque[Item]) -> Iterator[Item]:
    """Take the items of a queue, beside other threads that do the same."""
    with suppress(IndexError):
        while True:
            yield items.popleft()


def libraries() -> list[Any]:
    """Return the BLAS libraries that are loaded now. SciPy brings its own when it is imported."""
    return [library for library in get_cached_controller().lib_controllers if library.user_api == "blas"]


def blas_threads() -> int | None:
    """Return the host program's setting, whatever limit a fit has in force."""
    found = libraries()
    with _lock:
        return max((_originals.get(library.filepath) or library.num_threads for library in found), default=None)


def is_blas_alone() -> bool:
    """Tell whether a limit of ours keeps BLAS to one thread just now."""
    with _lock:
        return 1 in _limits.values()


@contextmanager
def blas_limit(threads: int) -> Iterator[None]:
    """Limit BLAS, on each thread that calls BLAS. Where the setting is shared, the lowest limit in force holds."""
    found, key = libraries(), object()
    own = [(library, library.num_threads) for library in found if _is_per_thread(library)]
    try:
        with _lock:
            for library in found:
                _originals.setdefault(library.filepath, library.num_threads)
            _limits[key] = threads
            _set_shared(found)
        for library, _ in own:
            library.set_num_threads(threads)
        yield
    finally:
        with _lock:
            _limits.pop(key, None)  # first, so that the next call mends what Ctrl-C leaves undone
            _set_shared(libraries())
            if not _limits:
                _originals.clear()
        for library, before in own:
            library.set_num_threads(before)


def _is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def _set_shared(found: list[Any]) -> None:
    for library in found:
        if library.filepath in _originals and not _is_per_thread(library):
            wanted = min(_limits.values(), default=_originals[library.filepath])
            if library.num_threads != wanted:
                library.set_num_threads(wanted)
                # threadpoolctl now ignores every thread but this one, and another may be the one to undo the limit.
                OpenBLASController.clear_controlling_thread()

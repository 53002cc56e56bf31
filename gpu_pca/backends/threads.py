"""The host's threads: limiting BLAS's threads and leaving them as they were.

OpenBLAS has one setting for the whole process, which overlapping fits must share. Under MKL or OpenMP each thread
has its own.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import OpenBLASController, get_cached_controller

_lock = threading.Lock()
_limits: list[int] = []  # those in force, on any thread
_originals: dict[str, int] = {}  # the host program's settings, by library, while a limit is in force


def libraries() -> list[Any]:
    """Return the BLAS libraries that are loaded now. SciPy brings its own when it is imported."""
    return [library for library in get_cached_controller().lib_controllers if library.user_api == "blas"]


def blas_threads() -> int | None:
    """Return the host program's setting, whatever limit a fit has in force."""
    found = libraries()
    with _lock:
        return max((_originals.get(library.filepath) or library.num_threads for library in found), default=None)


@contextmanager
def blas_limit(threads: int) -> Iterator[None]:
    """Limit BLAS, on each thread that calls BLAS. Where the setting is shared, the lowest limit in force holds."""
    found = libraries()
    with _lock:
        own = [(library, library.num_threads) for library in found if _is_per_thread(library)]
        for library in found:
            _originals.setdefault(library.filepath, library.num_threads)
        _limits.append(threads)
        _set_shared(found)
    try:
        for library, _ in own:
            library.set_num_threads(threads)
        yield
    finally:
        for library, before in own:
            library.set_num_threads(before)
        found = libraries()
        with _lock:
            _limits.remove(threads)
            _set_shared(found)
            if not _limits:
                _originals.clear()


def _is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def _set_shared(found: list[Any]) -> None:
    for library in found:
        if library.filepath in _originals and not _is_per_thread(library):
            wanted = min(_limits, default=_originals[library.filepath])
            if library.num_threads != wanted:
                library.set_num_threads(wanted)
                # threadpoolctl now ignores every thread but this one, and another may be the one to undo the limit.
                OpenBLASController.clear_controlling_thread()

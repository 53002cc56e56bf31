"""URLs, as objects that a reader can use as it uses a `Path`.

A reader takes a `Location`, opens it with `path.open("rb")` or `streams.open_bytes`, and gives the open file to its
library. `str(path)` is for messages only: it has no credentials, so it may not open the file.
"""

import errno
import io
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NoReturn, TypeAlias
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.stores import MOST_REQUESTS, Status, Store
from gpu_pca.io.fetch.web import WebStore, decoded
from gpu_pca.sizes import MIB

_URL = re.compile(r"\s*(?P<chain>(?:\w+::)*)(?P<protocol>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<rest>.*?)\s*", re.DOTALL)
# A secret key may hold slashes, so it is not known where it would end.
_CREDENTIALS = re.compile(r"[^/]*:[^@]*@|[^?]*\?[\w-]+=")
_SMALL_PAGE, LARGE_PAGE = MIB // 16, 2 * MIB
_PAGES_AHEAD = 8


@dataclass(frozen=True, repr=False)
class Url:
    """A file or a prefix in a store."""

    store: Store
    key: str

    def __str__(self) -> str:
        return self.store.name(self.key)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.store, self.key, self.store.statuses.get(self.key))

    def __fspath__(self) -> NoReturn:
        """Refuse a library that wants a file on disk."""
        raise InputError(f"{self} is of a kind that can only be used on a local disk. Copy it to one first.")

    def __truediv__(self, name: str) -> "Url":
        return Url(self.store, f"{self.key}/{name}".removesuffix("/") if self.key else name.removesuffix("/"))

    @property
    def address(self) -> str:
        """The URL with any credentials. Never show or store it, except in a pickle of the user's own."""
        return self.store.address(self.key)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Url":
        return Url(self.store, self.key.rpartition("/")[0])

    @property
    def parents(self) -> list["Url"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def absolute(self) -> "Url":
        return self

    def resolve(self) -> "Url":
        return self

    def is_file(self) -> bool:
        return bool(self.key) and self.store.status(self.key) is not None

    def stat(self) -> Status:
        """Return the size and version as they were when they were first asked for, or listed."""
        if (status := self.store.status(self.key)) is None:
            raise InputError(f"{self} does not exist. Check the URL.")
        return status

    def open(self, mode: Literal["rb"] = "rb", buffering: int = -1) -> IO[bytes]:
        """Open a file that can seek. It fetches what is read, and reads ahead while the reads are consecutive."""
        return io.BufferedReader(_RemoteFile(self))

    def touch(self) -> None:
        self.store.touch(self.key)

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove the file, if that is allowed."""
        self.store.remove(self.key)

    def fetch(self, start: int, stop: int) -> Future[bytes]:
        return _requests(os.getpid()).submit(self.store.read, self.key, start, stop)


Location: TypeAlias = Path | Url


class _Offered(threading.local):
    # Given a file, a position and a length: the bytes from there on that were fetched for the block in hand, if any.
    offer: Callable[[Url, int, int], memoryview | None] | None = None


offered = _Offered()


@cache
def _requests(process: int) -> ThreadPoolExecutor:
    """Return a process's threads for requests. They would not survive a fork."""
    return ThreadPoolExecutor(MOST_REQUESTS, thread_name_prefix="gpu-pca-fetch")


@lru_cache(maxsize=128)
def _lone_page(url: Url, start: int, stop: int) -> bytes:
    """Read a page that is no part of a run, such as a header or a footer. Several stages look at each."""
    return url.store.read(url.key, start, stop)


class _RemoteFile(io.RawIOBase):
    """Reads from what was fetched for the block in hand (`ahead.py`), and else by pages.

    fsspec's own files, with their "adaptive" cache, are slower by the figures in CONTRIBUTING.md.
    """

    def __init__(self, url: Url) -> None:
        self.url, self.size = url, url.stat().st_size
        self._position = self._run = 0  # the run counts the pages that have been read in a row
        self._page_start, self._page = 0, b""
        # Large pages by their key and start. The file before this one may have asked for the first of them.
        self._ahead: dict[tuple[str, int], Future[bytes]] = url.store.begun.pop(url.key, {})

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = np.frombuffer(buffer, np.uint8)
        if (wanted := min(len(target), self.size - self._position)) <= 0:
            return 0
        part = self._next_bytes(wanted)[:wanted]
        target[: len(part)] = np.frombuffer(part, np.uint8)  # NumPy lets go of the GIL to copy
        self._position += len(part)
        return len(part)

    def _next_bytes(self, wanted: int) -> memoryview:
        """Return at least one byte, from the current position on."""
        position, page_stop = self._position, self._page_start + len(self._page)
        if self._page_start <= position < page_stop:
            return memoryview(self._page)[position - self._page_start :]
        if (offer := offered.offer) and (view := offer(self.url, position, wanted)):
            return view
        self._run = self._run + 1 if page_stop <= position < page_stop + _SMALL_PAGE else 1
        start = position - position % LARGE_PAGE
        if wanted > 2 * _SMALL_PAGE or self._run > 2 or (self.url.key, start) in self._ahead:
            is_stream = (self.url.key, start) in self._ahead or start == page_stop > 0 or wanted > LARGE_PAGE
            self._page = self._large_page(start, _PAGES_AHEAD if is_stream else 0)
        else:  # the last page is counted from the end, where Parquet and zip keep their index
            is_last = position >= max(_SMALL_PAGE, self.size - _SMALL_PAGE)
            start = self.size - _SMALL_PAGE if is_last else position - position % _SMALL_PAGE
            self._page = _lone_page(self.url, start, min(start + _SMALL_PAGE, self.size))
        self._page_start = start
        return memoryview(self._page)[position - start :]

    def _large_page(self, start: int, depth: int) -> bytes:
        """Return a page, and ask for `depth` more, on into the file that is read next."""
        store, key = self.url.store, self.url.key
        pages = [(self.url, at) for at in range(start, self.size, LARGE_PAGE)[: 1 + depth]]
        if following := store.following.get(key):
            url = Url(store, following)
            pages += [(url, at) for at in range(0, url.stat().st_size, LARGE_PAGE)[: 1 + depth - len(pages)]]
        self._ahead = {
            (url.key, at): self._ahead.get((url.key, at)) or url.fetch(at, min(at + LARGE_PAGE, url.stat().st_size))
            for url, at in pages
        }
        if following and (begun := {page: data for page, data in self._ahead.items() if page[0] == following}):
            store.begun = {following: begun}
        return self._ahead.pop((key, start)).result()


def _restored(store: Store, key: str, status: Status | None) -> Url:
    if status:
        store.statuses.setdefault(key, status)
    return Url(store, key)


def is_url(given: object) -> bool:
    return isinstance(given, Url) or (isinstance(given, str) and bool(_URL.fullmatch(given)))


def shown(given: object) -> str:
    """Return what the user gave, as a message or a record may show it."""
    return str(locate(given)) if isinstance(given, str) and is_url(given) else str(given)


def locate(given: "str | os.PathLike[str] | Url") -> Location:
    """Return what a user's name for a file stands for. Nothing is opened."""
    if isinstance(given, Url):
        return given
    if not (found := _URL.fullmatch(text := os.fsdecode(given))):
        if re.match(r"(s3|gs|https?):/[^/]", text) and not os.path.exists(text.partition("/")[0]):
            raise InputError("A URL has lost one of its two slashes, as it does in a Path. Give it as a string.")
        return Path(text).expanduser()
    protocol, rest = found["protocol"].lower(), found["rest"]
    if found["chain"] or re.search(r"::\w+://", rest):
        raise InputError("Chains of URLs (with ::) are not read. Give the URL of the file or the archive itself.")
    if protocol == "file":
        path = rest.removeprefix("localhost") if rest.startswith("localhost/") else rest
        return Path(path if os.path.exists(path) else url2pathname(path))
    if protocol in ("http", "https"):
        return _on_the_web(protocol, rest)
    import fsspec

    if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
        raise InputError(
            f"{protocol}:// is not a kind of URL that fsspec knows. Use s3://, gs://, https:// or file://."
        )
    if _CREDENTIALS.match(rest):
        raise InputError(
            f"A {protocol}:// URL cannot hold credentials or parameters. Give those in the environment or in fsspec's "
            "configuration, or use a signed https:// URL."
        )
    host, _, key = rest.partition("/")
    return Url(Store(protocol, host), key.rstrip("/"))


def _on_the_web(protocol: str, rest: str) -> Url:
    try:
        parts = urlsplit(f"//{rest}")
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:  # and so cannot be quoted safely
        raise InputError(f"A {protocol}:// URL has no valid host and port. In a password, write / as %2F and # as %23.")
    login, at, host = parts.netloc.rpartition("@")
    path = parts.path.removeprefix("/")
    store = WebStore(protocol, host, login + at, path, f"?{parts.query}" if parts.query else "")
    return Url(store, decoded(path).rstrip("/"))


def local(paths: Iterable[Location]) -> list[Path]:
    return [path for path in paths if isinstance(path, Path)]


def joined(root: str | Url, file: str) -> str | Url:
    """Return a file of a listing. A local one stays a string, which is quicker to make than a Path."""
    return root / file if isinstance(root, Url) else os.path.join(root, file)


def as_location(path: str | Location) -> Location:
    """Return a result of `joined` as a Path or a Url."""
    return Path(path) if isinstance(path, str) else path

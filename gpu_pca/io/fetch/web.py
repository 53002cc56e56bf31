"""Files on a web server, through fsspec's session. fsspec's own reads do not check that a range was honoured."""

import re
import secrets
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property
from html.parser import HTMLParser
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from fsspec.config import conf
from fsspec.utils import glob_translate

from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.io.fetch.stores import CHANGED, Busy, Refused, Status, Store

T = TypeVar("T")

SILENT_SECONDS = 60
_MOST_DEPTH = 32  # a server may follow a link back to a folder for ever
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_UNESCAPED = "%/:@!$&'()*+,;=?~"
# Some servers call such a file's own compression its Content-Encoding.
_GZIP_SUFFIXES = (".gz", ".tgz")


class _Part(NamedTuple):
    data: bytes
    status: Status


class _Links(HTMLParser):
    """Collects the targets of a page's links."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value.strip() for name, value in attrs if (tag, name) == ("a", "href") and value]


class WebStore(Store):
    def __init__(self, protocol: str, host: str, login: str, path: str, query: str) -> None:
        """Take a URL's parts as written. `login` ends in "@" and `query` begins with "?", unless they are empty."""
        super().__init__(protocol, host)
        self.login, self.path, self.query = login, path, query
        # A signature covers the path as it is written, and one character can be written in two ways.
        self._spellings = {decoded(step): _escaped(step) for step in path.split("/")}
        # Local copies of the files whose server ignores ranges, or compresses what it sends.
        self._copies: dict[str, Path] = {}
        self._downloading: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def _arguments(self) -> tuple[str, ...]:
        return self.protocol, self.host, self.login, self.path, self.query

    def address(self, key: str) -> str:
        path = "/".join(self._spellings.get(step) or quote(step, errors="surrogateescape") for step in key.split("/"))
        return f"{self.protocol}://{self.login}{self.host}/{path}{_escaped(self.query)}"

    def settings(self) -> dict[str, Any]:
        # A redirect's target may be signed as it is written, so its escapes must stay.
        own = {**conf.get("http", {}), **conf.get("https", {})}.get("client_kwargs", {})
        return {**super().settings(), "client_kwargs": {**own, "requote_redirect_url": False}}

    def _status(self, key: str) -> Status | None:
        """Ask for the first byte, because a URL that is signed for GET refuses HEAD."""
        if self.path.endswith("/") and key == decoded(self.path).rstrip("/"):
            return None  # a server may send a folder's index page under either name
        try:
            return self._part(key, 0, 1).status
        except (FileNotFoundError, IsADirectoryError):
            return None

    def _read(self, key: str, start: int, stop: int) -> bytes:
        data = b""
        while len(data) < stop - start:  # a server may send less than was asked for
            part = self._part(key, start + len(data), stop)
            if self.statuses.setdefault(key, part.status) != part.status:
                raise Refused(CHANGED)
            if not part.data:
                break
            data += part.data
        return data

    def _part(self, key: str, start: int, stop: int) -> _Part:
        if key not in self._copies:
            if part := self._send(
                "GET", key, lambda answer: _range_in(answer, key, start, stop), f"{start}-{stop - 1}"
            ):
                return part
            self._download(key)
        with self._copies[key].open("rb") as file:
            file.seek(start)
            return _Part(file.read(stop - start), self.statuses[key])

    def _download(self, key: str) -> None:
        with self._downloading[key]:
            if key in self._copies:
                return
            with (path := self._scratch / secrets.token_hex(8)).open("wb") as file:
                status = self._send("GET", key, lambda answer: _save(answer, file))
            if self.statuses.setdefault(key, status) != status:
                raise Refused(CHANGED)
            self._copies[key] = path

    @cached_property
    def _scratch(self) -> Path:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        folder = stack.enter_context(temporary(scratch_path()))
        folder.mkdir(mode=0o700)
        return folder

    def under(self, folder: str, depth: int = _MOST_DEPTH) -> list[str]:
        """Return the keys of the files below a folder, by the links of its index pages."""
        keys: list[str] = []
        for key in self._linked(folder):
            if not key.endswith("/"):
                keys.append(key)
            elif depth:
                keys += self.under(key[:-1], depth - 1)
        return keys

    def matching(self, pattern: str) -> list[str]:
        steps = pattern.split("/")
        fixed = next(number for number, step in enumerate(steps) if "*" in step or "[" in step)
        regex = re.compile(self.request(pattern, lambda: glob_translate(pattern)))

        def matches(key: str) -> bool:
            return bool(key and (regex.match(key) or matches(key.rpartition("/")[0])))

        return list(filter(matches, self.under("/".join(steps[:fixed]))))

    def _linked(self, folder: str) -> list[str]:
        """Return the keys one step below a folder. Those of folders end in a slash."""
        from yarl import URL

        prefix = f"{folder}/" if folder else ""

        async def links(answer: Any) -> list[str]:
            found = _Links(await answer.text(errors="replace")).found
            here = answer.url.raw_path.rstrip("/") + "/"
            targets = (answer.url.with_path(here, encoded=True).join(URL(link)) for link in found)
            inside = (one.raw_path for one in targets if one.host == answer.url.host and one.raw_path.startswith(here))
            return [decoded(path.removeprefix(here)) for path in inside]

        def send() -> list[str]:
            try:
                return self._send("GET", prefix, links)
            except FileNotFoundError:
                return []

        names = self.request(prefix, send)
        return [prefix + name for name in dict.fromkeys(names) if name.strip("/") and "/" not in name[:-1]]

    def _upload(self, path: Path, key: str) -> None:
        async def nothing(answer: Any) -> None:
            return None

        with path.open("rb") as file:
            # A URL that is signed without a content type refuses a request that has one.
            self._send("PUT", key, nothing, data=file, skip_auto_headers=["Content-Type"], allow_redirects=False)

    def check_writable(self, key: str) -> None:
        """Check only the packages: a signed URL is good for its own name alone, so nothing can be tried."""
        self.settings()

    def _send(self, method: str, key: str, take: Callable[[Any], Awaitable[T]], span: str = "", **more: Any) -> T:
        files = self.files
        from aiohttp import ClientTimeout
        from yarl import URL

        patience = ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        options = {"timeout": patience, **files.kwargs, "middlewares": [_escaping], **more}
        options["auto_decompress"] = not span and not key.lower().endswith(_GZIP_SUFFIXES)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            options["headers"]["Range"] = f"bytes={span}"

        async def send() -> T:
            session = await files.set_session()
            async with session.request(method, URL(self.address(key), encoded=True), **options) as answer:
                _check(answer, key)
                return await take(answer)

        from fsspec.asyn import sync

        return sync(files.loop, send)  # type: ignore[no-any-return]


def decoded(path: str) -> str:
    """Return a path without its escapes. An escaped slash stays so, since it does not divide folders."""
    return "/".join(unquote(step, errors="surrogateescape").replace("/", "%2F") for step in path.split("/"))


def _escaped(text: str) -> str:
    """Escape what no URL may hold, and leave the rest as it is written."""
    return quote(text, _UNESCAPED, errors="surrogateescape")


async def _escaping(request: Any, send: Callable[[Any], Awaitable[T]]) -> T:
    """Send a request, with any spaces and accents escaped that a redirect has left bare."""
    url = request.url
    request.url = type(url)(f"{url.origin()}{_escaped(url.raw_path_qs)}", encoded=True)
    return await send(request)


def _check(answer: Any, key: str) -> None:
    code, text = answer.status, f"HTTP {answer.status} {answer.reason or ''}".strip()
    if code in (401, 403):
        raise PermissionError(text)
    if code in (404, 410):
        raise FileNotFoundError(text)
    if code in (429, 503) and (seconds := _retry_seconds(answer.headers)) is not None:
        raise Busy(text, seconds)
    if code in (408, 429) or (code >= 500 and code != 501):
        raise ConnectionError(text)
    if code >= 300 and code != 416:
        raise Refused(f"the server answers {text}. Check the URL, and that the server takes {answer.method} requests.")
    if answer.history and answer.url.path.endswith("/") and not key.endswith("/") and key:
        raise IsADirectoryError(key)


def _retry_seconds(headers: Any) -> float | None:
    """Return the wait that Retry-After asks for, as a number or as a date by the server's own clock."""
    if (stated := headers.get("Retry-After", "").strip()).isdecimal():
        return float(stated)
    then, now = parsedate_tz(stated), parsedate_tz(headers.get("Date", ""))
    return then and max(0.0, mktime_tz(then) - (mktime_tz(now) if now else time.time()))


async def _range_in(answer: Any, key: str, start: int, stop: int) -> _Part | None:
    """Return the bytes that were asked for, or None if the server sends no ranges of the file itself."""
    if answer.headers.get("Content-Encoding", "identity") != "identity" and not key.lower().endswith(_GZIP_SUFFIXES):
        return None
    stated = answer.headers.get("Content-Range", "")
    if answer.status == 206 and (found := _CONTENT_RANGE.fullmatch(stated)):
        if int(found[1]) == start and (answer.content_length or 0) <= stop - start:
            return _Part(await answer.read(), Status(int(found[2]), _version(answer)))
    elif answer.status == 200 and not stated and start == 0 and 0 < (answer.content_length or 0) <= stop:
        return _Part(await answer.read(), Status(answer.content_length, _version(answer)))
    return None


async def _save(answer: Any, file: IO[bytes]) -> Status:
    if answer.status != 200 or (answer.content_length is None and "Transfer-Encoding" not in answer.headers):
        raise Refused("the server does not say where it ends, so a cut would go unnoticed. Download it first.")
    async for data in answer.content.iter_any():
        file.write(data)
    return Status(file.tell(), _version(answer))


def _version(answer: Any) -> str:
    return str(answer.headers.get("ETag") or answer.headers.get("Last-Modified", ""))

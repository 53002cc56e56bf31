"""Outputs that appear whole or not at all. One for an object store is written in TMPDIR, and then uploaded."""

import os
import re
import secrets
import socket
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gpu_pca.cleanup import remove, scratch_path, temporary
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.stores import DeniedError, StoreError
from gpu_pca.io.fetch.urls import Location, Url, local
from gpu_pca.io.fetch.web import WebStore

# Whether a writer on another host is alive cannot be asked, so it is given up for dead after this long without a write.
_SILENT_SECONDS = 600


def check_output(path: Location, inputs: Iterable[Location] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    if isinstance(path, Url):
        return _check_remote_file(path, inputs)
    folder = path.resolve().parent
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if not folder.is_dir():
        raise InputError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: no permission to write in {folder}. Choose another place.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in local(inputs)):
        raise InputError(f"{path} is an input of this job, and inputs are never written to. Use another name.")


def check_outputs(paths: Iterable[Location | None], inputs: Sequence[Location]) -> None:
    given = [path for path in paths if path is not None]
    if len({str(path.resolve()) for path in given}) < len(given):
        raise InputError("Two outputs have the same name. Give each a file of its own.")
    for path in given:
        check_output(path, inputs)


@contextmanager
def atomic_path(path: Location) -> Iterator[Path]:
    """Yield a hidden name to write to, which replaces `path` if the block ends without an error."""
    if isinstance(path, Url):
        with staged(path) as partial:
            yield partial
        return
    target = path.resolve()
    with unfinished(target) as partial:
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            # A failed write, such as on a full disk, carries no file name of its own.
            if error.errno and error.filename in (None, str(partial)):
                error.filename = str(path)
            raise
        partial.replace(target)


@contextmanager
def unfinished(target: Path) -> Iterator[Path]:
    """Yield an unused hidden name beside `target`. Those that killed runs left for the same target are removed."""
    stem = target.name[:50]
    remove_abandoned(target.parent, re.escape(stem))
    with temporary(target.with_name(f".{stem}.{_host()}-{os.getpid()}-{secrets.token_hex(4)}.part")) as partial:
        yield partial
    remove_abandoned(target.parent, re.escape(stem))  # a requeued job may have begun too soon to tell


def remove_abandoned(folder: Path, stem: str = ".*") -> None:
    """Remove the unfinished files of killed runs, for the targets whose names match the pattern `stem`."""
    pattern = re.compile(rf"\.{stem}\.(?P<host>\w{{8}})-(?P<pid>\d{{1,9}})-[0-9a-f]{{8}}\.part(\.gone)*")
    with suppress(OSError):  # the folder cannot be listed, or the file is another user's
        for found in filter(None, map(pattern.fullmatch, os.listdir(folder))):
            path = folder / found.string
            if found["host"] == _host():
                is_alive = psutil.pid_exists(int(found["pid"]))
            else:
                is_alive = time.time() - path.stat().st_mtime < _SILENT_SECONDS
            if not is_alive:
                remove(path)


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _check_remote_file(url: Url, inputs: Iterable[Location]) -> None:
    if any(_is_within(url, other) and url.key == other.key for other in inputs if isinstance(other, Url)):
        raise InputError(f"{url} is an input of this job, and inputs are never written to. Use another name.")
    url.store.check_writable(url.key)
    if not url.key or _holds_files(url):
        raise InputError(f"{url} is a folder. Give the name of a file to write.")


def check_remote_folder(url: Url, inputs: Iterable[Location]) -> None:
    if isinstance(url.store, WebStore):
        raise InputError(f"A folder of images cannot be written to the web address {url}. Use s3://, gs:// or a disk.")
    if above := next((other for other in inputs if isinstance(other, Url) and _is_within(url, other)), None):
        raise InputError(f"{url} is inside the input {above}, and inputs are never written to. Put it elsewhere.")
    if url.store.under(url.key) or url.is_file():
        raise InputError(f"{url} exists already, and nothing in it is replaced. Name a new folder for the images.")
    url.store.check_writable((url / "image").key)


def _is_within(url: Url, other: Url) -> bool:
    return url.store.host == other.store.host and other.key in (url.key, *(above.key for above in url.parents))


def _holds_files(url: Url) -> bool:
    with suppress(DeniedError):  # one may have the right to write, and not to list
        return not isinstance(url.store, WebStore) and bool(url.store.under(url.key))
    return False


@contextmanager
def staged(url: Url) -> Iterator[Path]:
    """Yield a local name for a file or a folder, which is uploaded if the block ends without an error."""
    with temporary(scratch_path()) as folder:
        folder.mkdir(mode=0o700)
        path = folder / (url.name[-50:] or "output")
        try:
            yield path
        except OSError as error:
            if error.errno and error.filename in (None, str(path)):
                error.filename = f"the copy of {url} in TMPDIR"
            raise
        try:
            if path.is_dir():
                _upload_folder(path, url)
            else:
                url.store.upload(path, url.key)
        except StoreError as error:  # it may be the work of hours
            kept = path.rename(Path(tempfile.mkdtemp(prefix="gpu-pca-kept-"), path.name))
            raise StoreError(f"{error} The finished output is kept as {kept}.") from None


def _upload_folder(folder: Path, url: Url) -> None:
    """Upload each file. A store cannot rename a prefix, so after a failure those that have arrived are removed."""
    arrived: list[str] = []

    def upload(path: Path) -> None:
        url.store.upload(path, key := (url / path.relative_to(folder).as_posix()).key)
        arrived.append(key)

    try:
        list(side_by_side(upload, [path for path in folder.rglob("*") if path.is_file()], remote=True))
    except BaseException:
        list(side_by_side(url.store.remove, arrived, remote=True))
        raise

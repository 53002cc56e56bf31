"""Outputs in object stores. Each is written in TMPDIR, and uploaded when it is complete."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_pca.cleanup import scratch_path, temporary
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.stores import DeniedError, StoreError
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.fetch.web import WebStore


def check_file(url: Url, inputs: Iterable[Location]) -> None:
    if any(_is_within(url, other) and url.key == other.key for other in inputs if isinstance(other, Url)):
        raise InputError(f"{url} is an input of this job, and inputs are never written to. Use another name.")
    url.store.check_writable(url.key)
    if not url.key or _holds_files(url):
        raise InputError(f"{url} is a folder. Give the name of a file to write.")


def check_folder(url: Url, inputs: Iterable[Location]) -> None:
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
    """A local name for a file or a folder, which is uploaded if the block ends without an error."""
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
    """A store cannot rename a prefix, so after a failure the files that have arrived are removed."""
    arrived: list[str] = []

    def upload(path: Path) -> None:
        url.store.upload(path, key := (url / path.relative_to(folder).as_posix()).key)
        arrived.append(key)

    try:
        list(side_by_side(upload, [path for path in folder.rglob("*") if path.is_file()], remote=True))
    except BaseException:
        list(side_by_side(url.store.remove, arrived, remote=True))
        raise

"""Which files a path, a folder or a glob stands for."""

import os
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

from gpu_pca.errors import InputError
from gpu_pca.io.fetch import paths
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.stores import DeniedError
from gpu_pca.io.fetch.urls import LARGE_PAGE, Location, Url, is_url, locate


@dataclass(frozen=True)
class Listing:
    """The files of one input."""

    name: str  # as the user gave it
    root: str | Url  # an absolute folder
    files: list[str]  # relative to the root; a zarr store counts as a file, and ends in "/"
    is_file: bool = False  # the input is the file itself
    notes: tuple[str, ...] = ()

    @property
    def is_remote(self) -> bool:
        return isinstance(self.root, Url)

    def located(self) -> list[tuple[Location, str]]:
        """Return each file's absolute path, and its name for messages."""
        if isinstance(self.root, Url):
            return [(url, str(url)) for url in (self.root / file for file in self.files)]
        shown = self.name if os.path.isdir(self.name) else self.root
        return [
            (Path(self.root, file), self.name if self.is_file else os.path.join(shown, file)) for file in self.files
        ]


def list_input(given: str | os.PathLike[str] | Url) -> Listing:
    """List every visible file, of any format and in no order. A name that exists is never taken for a pattern."""
    if isinstance(given, Url) or not os.path.exists(given):
        if isinstance(place := locate(given), Url):
            return _list_remote(place)
        given = f"{place}{'/' * str(given).endswith('/')}" if is_url(given) else given
    name = os.fsdecode(given)
    text = name if os.path.exists(name) else os.path.expanduser(name)
    if not os.path.exists(text):
        if paths.is_pattern(text):
            return Listing(name, *paths.match(text))
        raise InputError(f"{name} does not exist. Check the path; the current folder is {os.getcwd()}.")
    path = paths.absolute(text)
    root, file = os.path.split(path)
    if os.path.isfile(path):
        return Listing(name, root, [file], is_file=True)
    if not os.path.isdir(path):
        raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    if paths.is_zarr_store(path):
        return Listing(name, root, [f"{file}/"], is_file=True)
    return Listing(name, path, list(paths.walk(path)))


def _list_remote(url: Url) -> Listing:
    store, name, steps = url.store, str(url), url.key.split("/")
    fixed = list(takewhile(lambda step: not paths.is_pattern(step), steps))
    is_pattern, denial = len(fixed) < len(steps), None
    try:
        if url.is_file():
            return Listing(name, url.parent, [url.name], is_file=True)
    except DeniedError as error:  # S3 says so of any absent key, to those who may list only some prefixes
        denial = error
    keys = store.under(url.key)
    root = url if keys or not is_pattern else Url(store, "/".join(fixed))
    if not keys and is_pattern and not (keys := store.matching(url.key)):
        raise InputError(f"No file matches {name}. Check the pattern; use ** to reach into sub-folders.")
    if not keys:
        raise denial or InputError(f"{name} does not exist, or has nothing under it that can be listed. Check the URL.")
    files = paths.visible([key[len(root.key) :].lstrip("/") for key in keys])
    if files == ["/"] and root is url:
        return Listing(name, url.parent, [f"{url.name}/"], is_file=True)
    # A web server's index gives no sizes.
    unsized = [root / file for file in files if not file.endswith("/") and (root / file).key not in store.statuses]
    list(side_by_side(Url.stat, unsized, remote=True))
    long = [key for key in keys if key in store.statuses and store.statuses[key].st_size > LARGE_PAGE]
    store.following.update(pairwise(sorted(long, key=paths.natural_key)))
    return Listing(name, root, files)

"""Which files a path, a folder or a glob stands for, in the order in which a person would list them.

Names stay strings: a million Path objects would take longer to make than the walk itself.
"""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise, takewhile
from pathlib import Path

from gpu_pca.errors import InputError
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
        if is_pattern(text):
            return Listing(name, *match(text))
        raise InputError(f"{name} does not exist. Check the path; the current folder is {os.getcwd()}.")
    path = absolute(text)
    root, file = os.path.split(path)
    if os.path.isfile(path):
        return Listing(name, root, [file], is_file=True)
    if not os.path.isdir(path):
        raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    if is_zarr_store(path):
        return Listing(name, root, [f"{file}/"], is_file=True)
    return Listing(name, path, list(walk(path)))


def _list_remote(url: Url) -> Listing:
    store, name, steps = url.store, str(url), url.key.split("/")
    fixed = list(takewhile(lambda step: not is_pattern(step), steps))
    has_wildcards = len(fixed) < len(steps)
    denial = None
    try:
        if url.is_file():
            return Listing(name, url.parent, [url.name], is_file=True)
    except DeniedError as error:  # S3 says so of any absent key, to those who may list only some prefixes
        denial = error
    keys = store.under(url.key)
    root = url if keys or not has_wildcards else Url(store, "/".join(fixed))
    if not keys and has_wildcards and not (keys := store.matching(url.key)):
        raise InputError(f"No file matches {name}. Check the pattern; use ** to reach into sub-folders.")
    if not keys:
        raise denial or InputError(f"{name} does not exist, or has nothing under it that can be listed. Check the URL.")
    files = visible([key[len(root.key) :].lstrip("/") for key in keys])
    if files == ["/"] and root is url:
        return Listing(name, url.parent, [f"{url.name}/"], is_file=True)
    # A web server's index gives no sizes.
    unsized = [root / file for file in files if not file.endswith("/") and (root / file).key not in store.statuses]
    list(side_by_side(Url.stat, unsized, remote=True))
    long = [key for key in keys if key in store.statuses and store.statuses[key].st_size > LARGE_PAGE]
    store.following.update(pairwise(sorted(long, key=natural_key)))
    return Listing(name, root, files)


_NUMBER = re.compile(r"([0-9]+)")
# Left by macOS, Windows and Synology, and by Spark and Dask beside the parts of a table.
_LITTER = frozenset(
    {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
    | {"_temporary", "_success", "_metadata", "_common_metadata"}
)
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def natural_key(name: str) -> str:
    """Return a key that sorts folder by folder, ignoring case, with numbers by value: `a_2` before `A_10`.

    natsort would put `a1.png` before `a.png`, and so change the rows that existing scores and checkpoints refer to.
    """
    pieces = _NUMBER.split(name.casefold().replace("/", "\x01"))
    for place in range(1, len(pieces), 2):
        digits = pieces[place].lstrip("0")
        pieces[place] = f"0{chr(len(digits))}{digits}"  # a longer number is a larger one
    # The name itself settles ties such as 1 and 01.
    return f"{''.join(pieces)}\x00{name}"


def is_hidden(name: str) -> bool:
    """Return whether a relative name is, or lies in, something that systems add and people do not see."""
    if "/" not in name:
        return _is_litter(name) and name not in (".", "..")
    return any(_is_litter(part) for part in name.split("/") if part not in (".", ".."))


def _is_litter(part: str) -> bool:
    # Excel keeps a lock, ~$book.xlsx, beside an open workbook.
    return part.startswith((".", "~$")) or part.lower() in _LITTER


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def tally(names: Sequence[str]) -> str:
    """List a few names in full, or else say how many there are of each suffix."""
    if len(names) <= 3:
        return ", ".join(sorted(names))
    counts = Counter(map(suffix_of, sorted(names))).most_common()
    shown = [f"{count:,} {suffix or 'with no suffix'}" for suffix, count in counts[:5]]
    return f"{len(names):,} files ({', '.join(shown)}{', …' * (len(counts) > 5)})"


def digest_of_files(paths: Iterable[str | Url]) -> str:
    """Return a text that changes when a file is added, renamed or written to."""
    digest = hashlib.sha256()
    entries = map(_with_version, paths)
    while many := "".join(islice(entries, 1000)):
        digest.update(os.fsencode(many))
    return digest.hexdigest()


def _with_version(path: str | Url) -> str:
    if isinstance(path, Url):
        return f"{path}\0{version_of(path)}\0"
    try:
        status = os.stat(path)
    except OSError:  # a missing file is reported, or skipped, when it is read
        return path
    return f"{path}\0{status.st_size} {status.st_mtime_ns}\0"


def version_of(path: Location) -> str:
    """Return a text that changes when the file is written to."""
    if isinstance(path, Url):
        size, version = path.stat()
        # Where the server gives no version, the file is never taken for the same.
        return f"{size} bytes, " + (f"version {version}" if version else f"undated, seen in run {path.store.token}")
    status = path.stat()
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


def visible(names: Sequence[str]) -> list[str]:
    """Return what `walk` would give of a folder that holds these files."""
    stores = {name.rpartition("/")[0] for name in names if name.rpartition("/")[2] in _ZARR_MARKERS}

    def outermost(name: str) -> str:
        folders = ["", *accumulate(name.split("/")[:-1], lambda above, step: f"{above}/{step}")]
        return next((f"{folder}/" for folder in folders if folder in stores), name)

    return [name for name in dict.fromkeys(map(outermost, names) if stores else names) if not is_hidden(name)]


def is_zarr_store(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, marker)) for marker in _ZARR_MARKERS)


def walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the visible files under a folder, by relative name. A zarr store counts as a file, and ends in "/"."""
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that is being walked
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_litter(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_unless_store(entry.path, prefix + entry.name, (*above, real))
            # A broken link is kept, so that the missing file is reported.
            elif entry.is_file() or entry.is_symlink():
                yield prefix + entry.name


def _walk_unless_store(folder: str, name: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    return iter([f"{name}/"]) if is_zarr_store(folder) else walk(folder, f"{name}/", above)


def absolute(path: str) -> str:
    # abspath would drop `link/..` without following the link.
    return os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def match(pattern: str) -> tuple[str, list[str]]:
    """Return the folder where a glob's wildcards begin, and the files that it matches or that its matches hold."""
    root, rest = os.path.split(pattern.rstrip("/"))
    while is_pattern(root) and not os.path.isdir(root):
        root, last = os.path.split(root)
        rest = os.path.join(last, rest)
    root = absolute(root)
    found = glob.glob(rest + "/" * pattern.endswith("/"), root_dir=root, recursive=True)
    names: dict[str, None] = {}  # `**` matches a folder and also what is in it
    covered: set[str] = set()
    for name in (name.replace(os.sep, "/").rstrip("/") for name in found if not is_hidden(name)):
        path = os.path.join(root, name)
        if os.path.dirname(name) in covered:
            covered.add(name)
        elif os.path.isdir(path):
            covered.add(name)
            names.update(dict.fromkeys(_walk_unless_store(path, name)))
        else:
            names[name] = None
    if not names:
        raise InputError(f"No file matches {pattern}. Check the pattern; use ** to reach into sub-folders.")
    return root, list(names)

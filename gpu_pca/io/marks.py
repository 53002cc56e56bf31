"""Marks by which a model knows the files that it holds, under any name, so that no rows count twice.

A file's mark is its size and a digest of pieces spread over it. An input's entry lists the marks of its files or,
for a set of images or a store of chunks, those of a sample of them.
"""

import hashlib
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from gpu_pca.errors import InputError
from gpu_pca.io.arrays.zarr import files_under
from gpu_pca.io.fetch.listing import version_of
from gpu_pca.io.fetch.urls import Url
from gpu_pca.io.images.source import ImageSource
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import StackedSource
from gpu_pca.io.subsets import Subset
from gpu_pca.io.transforms import MappedSource

_PIECES = 16
_PIECE_BYTES = 8192
_MOST_SAMPLED = 64


class _Input(NamedTuple):
    """Files that hold rows together."""

    name: str
    files: Sequence[str | Url]
    selection: bytes  # which array of the files is meant, and which of its rows
    is_one_array: bool = False

    @property
    def size(self) -> int:
        """Return how many marks it has in all."""
        return 1 if self.is_one_array else len(self.files)


def input_marks(source: Source) -> tuple[str, ...]:
    """Return an entry for each input of a source. Rows that are in memory have none."""
    entries = (" ".join(sorted(_marks(one))) for one in _inputs(source))
    return tuple(filter(None, entries))


def input_bytes(source: Source) -> int:
    """Return the size of the files behind a source, or 0 if there are none or they are gone."""
    paths = {path for one in _inputs(source) for path in one.files}
    with suppress(OSError):
        return sum((path.stat() if isinstance(path, Url) else os.stat(path)).st_size for path in paths)
    return 0


def refuse_held(source: Source, held: Collection[str]) -> None:
    """Refuse a source with an input that one of these entries stands for."""
    if not held:
        return
    index, inputs = MarkIndex(), list(_inputs(source))
    index.add(held, "the model")
    sizes = {mark.partition("-")[0] for entry in held for mark in entry.split()}
    marks = [_marks(one, sizes) for one in inputs]
    repeated = [one.name for one, own in zip(inputs, marks, strict=True) if index.owner(own, one.size)]
    if repeated:
        named = ", ".join(repeated[:3]) + (f" and {len(repeated) - 3:,} more" if len(repeated) > 3 else "")
        raise InputError(
            f"The model already holds rows of {named}, or of a copy, and they would count twice. Give only the new "
            "files. If the rows do occur twice in the data, fit all of it at once."
        )


class MarkIndex:
    """Finds who holds an input already."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[frozenset[str], str]]] = {}

    def add(self, entries: Collection[str], owner: str) -> None:
        for entry in entries:
            marks = frozenset(entry.split())
            for mark in marks:
                self._entries.setdefault(mark, []).append((marks, owner))

    def owner(self, marks: Collection[str], count: int) -> str | None:
        """Return the owner of an input that shares most files with this one of `count`. A stray duplicate is data."""
        for theirs, owner in chain.from_iterable(self._entries.get(mark, ()) for mark in marks):
            if 2 * len(theirs.intersection(marks)) > min(len(theirs), count):
                return owner
        return None


def _inputs(source: Source, selection: bytes = b"") -> Iterator[_Input]:
    if isinstance(source, StackedSource):
        for number, part in enumerate(source.parts):
            yield from _inputs(part, selection and selection + b"%d" % number)
    elif isinstance(source, Subset):
        yield from _inputs(source.source, hashlib.sha256(selection + source.positions.tobytes()).digest())
    elif isinstance(source, MappedSource):
        yield from _inputs(source.source, selection)
    elif source.access.files and source.n_rows != 0 and not (source.access.once or source.access.is_borrowed):
        selection += os.fsencode(source.access.window or source.schema.options.dataset or "")
        if isinstance(source, ImageSource):
            for file_set in source.file_sets:
                files = list(file_set.paths())
                yield _Input(str(files[0]) if len(files) == 1 else source.name, files, selection)
        else:
            path = source.access.files[0]
            files = (
                sorted(files_under(path), key=str)
                if not path.is_file()
                else [path if isinstance(path, Url) else str(path)]
            )
            yield _Input(source.name, files, selection, is_one_array=True)


def _marks(one: _Input, sizes: Collection[str] | None = None) -> set[str]:
    """Mark a sample of an input's files or, given `sizes`, all the files that have one of those."""
    sample = one.files[:: 1 + len(one.files) // _MOST_SAMPLED]
    if one.is_one_array and len(one.files) > 1:
        # The chunks of two stores can be alike one by one, and their descriptions mostly are.
        each = (_mark(path, one.selection) or "" for path in sample)
        return {_named(len(one.files), " ".join(each).encode())}
    found = (_mark(path, one.selection, sizes) for path in (sample if sizes is None else one.files))
    return set(filter(None, found))


def _mark(path: str | Url, selection: bytes, sizes: Collection[str] | None = None) -> str | None:
    if isinstance(path, Url):  # it is known by its address and version, which takes no download
        return _named(0, selection + os.fsencode(f"{path} {version_of(path)}"))
    with suppress(OSError):  # a file that cannot be read is reported, or skipped, by the fit
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and (sizes is None or str(status.st_size) in sizes):
            return _named(status.st_size, selection + b"".join(_pieces(path, status.st_size)))
    return None


def _pieces(path: str, size: int) -> Iterator[bytes]:
    """Read all of a small file, and of another the start, the end and places evenly between."""
    with open(path, "rb", buffering=0) as file:
        if size <= _PIECES * _PIECE_BYTES:
            yield file.read()
            return
        for number in range(_PIECES):
            file.seek(number * (size - _PIECE_BYTES) // (_PIECES - 1))
            yield file.read(_PIECE_BYTES)


def _named(size: int, contents: bytes) -> str:
    return f"{size}-{hashlib.sha256(contents).hexdigest()[:16]}"

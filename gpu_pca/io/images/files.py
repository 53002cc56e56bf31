"""Image files, the sets that they come in, and the images in them: one to a file, except in TIFF stacks."""

from __future__ import annotations

import io
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Any, NamedTuple, TypeVar

from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.fetch.streams import open_bytes, open_zip_member, zip_span
from gpu_pca.io.fetch.urls import Url
from gpu_pca.io.images import formats
from gpu_pca.io.images.pictures import DamagedImageError, Picture, Unreadable, damage
from gpu_pca.io.images.pillow import ObjectPicture
from gpu_pca.io.images.tiff import Page, Tiff
from gpu_pca.io.row_labels import LabelTypes
from gpu_pca.sizes import MIB, format_size

T = TypeVar("T")

# A larger file is decoded from a stream.
MOST_READ_WHOLE = 32 * MIB


class Extent(NamedTuple):
    offset: int
    size: int


class ImageFile(NamedTuple):
    label: str
    path: str | Url  # absolute: the file itself, or its archive
    # Within an archive: where to find it, or its bytes if the archive can only be read in order.
    # Within a video: the frame, or the fault that ended it.
    member: zipfile.ZipInfo | Extent | bytes | Picture | None = None
    position: int = 0  # within the archive, where names may repeat
    labels: dict[str, str] | None = None  # the other columns of a table's row. Such a row, or a frame, is one image

    @property
    def member_bytes(self) -> int:
        """The bytes of it that are held in memory while it is decoded."""
        member = self.member
        if member is None:
            return self.path.stat().st_size if isinstance(self.path, Url) else 0
        if isinstance(member, Extent):
            return member.size
        if isinstance(member, bytes):
            return len(member)
        return member.file_size if isinstance(member, zipfile.ZipInfo) else getattr(member, "nbytes", 0)

    def remote_ranges(self) -> list[ByteRange]:
        if not isinstance(self.path, Url) or self.member_bytes > MOST_READ_WHOLE:
            return []
        if not isinstance(self.member, zipfile.ZipInfo | Extent | None):
            return []
        if isinstance(self.member, zipfile.ZipInfo):
            return [ByteRange(self.path, *zip_span(self.member))]
        offset = self.member.offset if self.member else 0
        return [ByteRange(self.path, offset, offset + self.member_bytes)]

    def open(self) -> IO[bytes]:
        if self.member is None:
            return self.path.open() if isinstance(self.path, Url) else open(self.path, "rb")
        if isinstance(self.member, bytes):
            return io.BytesIO(self.member)
        assert not isinstance(self.member, Picture)
        if self.member_bytes > formats.MAX_MEMBER_BYTES:
            raise ValueError(
                f"it unpacks to {format_size(self.member_bytes)}, and the limit for a member of an archive "
                f"is {formats.MAX_MEMBER_BYTES >> 20} MiB"
            )
        if isinstance(self.member, zipfile.ZipInfo):
            with open_zip_member(self.path, self.member) as stream:
                return io.BytesIO(stream.read(self.member.file_size))
        with open_bytes(self.path) as file:
            file.seek(self.member.offset)
            return io.BytesIO(file.read(self.member.size))


class FileSet(ABC):
    """Image files in order. Making one costs nothing; `peek` finds out what can be known quickly."""

    sequential = False

    @abstractmethod
    def __iter__(self) -> Iterator[ImageFile]: ...

    @abstractmethod
    def peek(self, wanted: int) -> Peek: ...

    @abstractmethod
    def paths(self) -> Iterator[str | Url]:
        """Yield the files on disk."""


class Peek(NamedTuple):
    sample: Sequence[ImageFile]
    n_files: int
    exact: bool  # or else `n_files` is an estimate
    may_have_pages: bool
    has_folders: bool
    notes: tuple[str, ...] = ()
    label_types: LabelTypes = {}  # noqa: RUF012  (of the files' `labels`)
    read_overhead: int = 0  # of listing them


def spread(items: Sequence[T], wanted: int) -> list[T]:
    """Return evenly spaced items, the first and the last among them."""
    count = min(len(items), max(wanted, 2))
    return [items[number * (len(items) - 1) // max(1, count - 1)] for number in range(count)]


class LooseFiles(FileSet, Sequence[ImageFile]):
    """Files outside archives. Only their names are held, since there may be millions and a job may keep its blocks."""

    def __init__(self, root: str | Url, names: list[str], prefix: str) -> None:
        self.root = root if isinstance(root, Url) else root.rstrip(os.sep)
        self.names = names
        self.prefix = prefix

    def __iter__(self) -> Iterator[ImageFile]:
        return map(self._file, self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: Any) -> Any:
        names = self.names[place]
        return LooseFiles(self.root, names, self.prefix) if isinstance(place, slice) else self._file(names)

    @cached_property
    def may_have_pages(self) -> bool:
        return any(map(formats.may_have_pages, self.names))

    def peek(self, wanted: int) -> Peek:
        sample = LooseFiles(self.root, spread(self.names, wanted), self.prefix)
        has_folders = bool(self.prefix) or any("/" in name for name in self.names)
        return Peek(sample, len(self.names), True, self.may_have_pages, has_folders)

    def paths(self) -> Iterator[str | Url]:
        return (self.root / name if isinstance(self.root, Url) else f"{self.root}/{name}" for name in self.names)

    def _file(self, name: str) -> ImageFile:
        return ImageFile(self.prefix + name, self.root / name if isinstance(self.root, Url) else f"{self.root}/{name}")


class ImageObjects(FileSet):
    """The caller's Pillow images. One that has not been loaded yet is decoded as its file would be."""

    def __init__(self, images: Sequence[Any]) -> None:
        self.files = []
        for number, image in enumerate(images):
            member: bytes | Picture
            try:
                with damage():
                    member = _unread_file(image) or ObjectPicture(image)
            except DamagedImageError as error:
                member = Unreadable(error)
            self.files.append(ImageFile(f"number {number} (counting from 0)", "", member, number, labels={}))

    def __iter__(self) -> Iterator[ImageFile]:
        return iter(self.files)

    def peek(self, wanted: int) -> Peek:
        return Peek(self.files, len(self.files), exact=True, may_have_pages=False, has_folders=False)

    def paths(self) -> Iterator[str | Url]:
        return iter(())


def _unread_file(image: Any) -> bytes | None:
    """Return the file of an image that is still as `Image.open` left it, with no draft and at its first frame."""
    if image.format not in ("JPEG", "PNG") or not image.tile or image.decoderconfig or image.tell() or not image.fp:
        return None
    image.fp.seek(0)
    contents: bytes = image.fp.read()
    return contents


class Entry(NamedTuple):
    """One image: a file, or a page of one."""

    file: ImageFile
    page: Page | None = None
    page_number: int | None = None  # from 1, in a file of several pages

    @property
    def label(self) -> str:
        label = self.file.label
        if not label.isascii():  # a name that is not valid UTF-8 could not be written to a table of scores
            label = label.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return label if self.page_number is None else f"{label}#{self.page_number}"


class LooseEntries:
    """Local files of one page each."""

    def __init__(self, files: LooseFiles) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry, self.files)


class PageIndex:
    """Turns files into entries. Listing a stack's pages means reading through it, so that is done once."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[str | Url, int], list[Page]] = {}

    def entries(self, files: Iterable[ImageFile]) -> Iterator[Entry]:
        for file in files:
            if file.labels is not None or not formats.may_have_pages(file.label):
                yield Entry(file)
            elif len(pages := self._pages(file)) > 1:
                yield from (Entry(file, page, number) for number, page in enumerate(pages, 1))
            else:
                yield Entry(file, pages[0] if pages else None)

    def _pages(self, file: ImageFile) -> list[Page]:
        key = (file.path, file.position)
        pages = self._stacks.get(key) or _pages_of(file)
        if len(pages) > 1:
            self._stacks[key] = pages
        return pages


def _pages_of(file: ImageFile) -> list[Page]:
    # A damaged file stays in the list: it fails again, and is named or skipped, when it is decoded.
    with suppress(DamagedImageError), damage(), file.open() as stream:
        if formats.format_of(stream.read(formats.SIGNATURE_BYTES)) == "Tiff":
            return Tiff(stream).pages()
    return []

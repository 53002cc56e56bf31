"""Images in zip and tar archives, which are read in place.

In a WebDataset tar, the files of a sample share a name up to its first dot, and the rest says which member each is.
"""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import IO, Any

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.listing import is_hidden, natural_key, suffix_of, tally
from gpu_pca.io.fetch.streams import open_bytes, open_zip_member, reading, zip_members, zip_name
from gpu_pca.io.fetch.urls import Url, as_location
from gpu_pca.io.images import formats
from gpu_pca.io.images.files import Extent, FileSet, ImageFile, Peek, spread
from gpu_pca.io.options import ReadOptions
from gpu_pca.sizes import MIB

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
_PEEK_UNPACKED_BYTES = 16 * MIB
_PEEK_REMOTE_BYTES = 3 * MIB // 2
_MOST_NAMED = 100_000
_MOST_MEMBERS = 16

_TAR_BLOCK = 512
_TAR_END = bytes(_TAR_BLOCK)
# The types of a tar's members. Links, devices and folders are followed by no data, whatever size they state.
_REGULAR, _FOLDER, _SPARSE, _WITHOUT_DATA = b"07\0", ord("5"), ord("S"), b"123456"
# These are no members: GNU's long name, POSIX's attributes of the next member, and others that are of no use here.
_LONG_NAME, _ATTRIBUTES, _EXTENSIONS = ord("L"), b"xX", b"LxXKg"
_TELLING = re.compile(rb"path=|size=|sparse")
_ADLER_MODULUS = 65521


class Archive(FileSet):
    def __init__(self, path: str | Url, name: str, prefix: str, members: tuple[str, ...] | None) -> None:
        self.path = path
        self.name = name
        self.prefix = prefix
        self.members = members

    def paths(self) -> Iterator[str | Url]:
        yield self.path

    def _peek_at(self, files: list[ImageFile], others: list[str], wanted: int) -> Peek:
        is_shard = not self.members and isinstance(self, Tar)
        mixture = _mixed_kinds([file.label for file in files], self.name) if is_shard else None
        if mixture and self.members is None:
            raise InputError(mixture)
        if self.members and self.members != ("*",) and others and not files:
            raise _no_such_member(others, self.members, self.name)
        notes = tuple(filter(None, [mixture, f"{self.name}: passed over {tally(others)}." if others else None]))
        may_have_pages = any(formats.may_have_pages(file.label) for file in files)
        has_folders = any("/" in file.label for file in files)
        return Peek(spread(files, wanted), len(files), True, may_have_pages, has_folders, notes)


def _is_image(name: str, start: Callable[[], bytes]) -> bool:
    suffix = suffix_of(name)
    return suffix in formats.SUFFIXES or (suffix not in formats.NEVER_IMAGES and formats.format_of(start()) is not None)


class Zip(Archive):
    """Lists its images in natural order, like the folder that it was made from."""

    def __iter__(self) -> Iterator[ImageFile]:
        return iter(self._list()[0])

    def peek(self, wanted: int) -> Peek:
        return self._peek_at(*self._list(), wanted)

    def _list(self) -> tuple[list[ImageFile], list[str]]:
        files, others = [], []
        with reading(self.name):
            for member in zip_members(self.path, self.name):
                if is_hidden(name := zip_name(member)):
                    continue
                if _is_wanted(name, self.members) and _is_image(name, partial(self._start_of, member)):
                    files.append(ImageFile(self.prefix + name, self.path, member, member.header_offset))
                else:
                    others.append(name)
        return sorted(files, key=lambda file: natural_key(file.label)), others

    def _start_of(self, member: zipfile.ZipInfo) -> bytes:
        with open_zip_member(self.path, member) as stream:
            return stream.read(formats.SIGNATURE_BYTES)


class Tar(Archive):
    """Lists its images in stored order. A tar has no index, so it is listed as it is read."""

    def __init__(self, path: str | Url, name: str, prefix: str, members: tuple[str, ...] | None) -> None:
        super().__init__(path, name, prefix, members)
        # Finding the headers of a remote one takes fetching all of it, so its images are taken as they pass.
        if isinstance(path, Url):
            self.sequential = True
            return
        with reading(name), open(path, "rb") as file:
            self.sequential = file.read(3) in _UNPACKERS

    def __iter__(self) -> Iterator[ImageFile]:
        return (file for file, _ in self._list([]))

    def peek(self, wanted: int) -> Peek:
        files: list[ImageFile] = []
        others: list[str] = []
        held = 0
        for file, position in self._list(others):
            files.append(file)
            held += file.member_bytes if self.sequential else 0
            if len(files) > wanted or held > (
                _PEEK_REMOTE_BYTES if isinstance(self.path, Url) else _PEEK_UNPACKED_BYTES
            ):
                estimate = len(files) * as_location(self.path).stat().st_size // position
                kinds = ", ".join(sorted({suffix_of(name) or name for name in others})[:5])
                which = "are not images" if self.members in (None, (), ("*",)) else "were not chosen"
                notes = (f"Members of tar archives that {which} are passed over ({kinds}).",)
                peek = self._peek_at(files, [], wanted)
                return peek._replace(n_files=estimate, exact=False, notes=peek.notes + (notes if others else ()))
        return self._peek_at(files, others, wanted)

    def _list(self, others: list[str]) -> Iterator[tuple[ImageFile, int]]:
        """Yield each image, with how far into the file on disk it ends."""
        with reading(self.name), open_bytes(self.path) as disk:
            unpack = _UNPACKERS.get(disk.read(3))
            disk.seek(0)
            stream = unpack(disk) if unpack else disk
            for name, kind, extent in _tar_members(stream):
                if kind == _FOLDER or name.endswith("/") or is_hidden(name):
                    continue
                if _is_wanted(name, self.members) and (file := self._image_in(stream, name, kind, extent)):
                    yield file, disk.tell() if self.sequential else sum(extent)
                elif len(others) < _MOST_NAMED:
                    others.append(name)

    def _image_in(self, stream: IO[bytes], name: str, kind: int, extent: Extent) -> ImageFile | None:
        is_named_image = suffix_of(name) in formats.SUFFIXES
        if kind not in _REGULAR:
            if is_named_image:
                raise InputError(
                    f"{name} in {self.name} is a link or a sparse file. Unpack the archive, or make it again "
                    "with tar --dereference --hard-dereference."
                )
            return None
        start = b"" if is_named_image else stream.read(min(extent.size, formats.SIGNATURE_BYTES))
        if not is_named_image and not _is_image(name, lambda: start):
            return None
        where: Extent | bytes = extent
        if self.sequential and extent.size <= formats.MAX_MEMBER_BYTES:
            where = start + stream.read(extent.size - len(start))  # a compressed stream cannot go back cheaply
        return ImageFile(self.prefix + name, self.path, where, extent.offset)


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, int, Extent]]:
    """Yield each member's name, type and data, with the stream at the start of that data.

    tarfile takes longer over a header than a thumbnail takes to decode, and takes a damaged header for the end.
    """
    offset = 0
    attributes: dict[bytes, bytes] = {}
    while (header := stream.read(_TAR_BLOCK)) != _TAR_END:
        if (size := _stated_size(header)) is None:
            raise ValueError(
                f"it breaks off after {offset:,} bytes" if offset else "it does not begin like a tar archive"
            )
        offset += _TAR_BLOCK
        kind = header[156]
        if kind not in _EXTENSIONS:
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            goes_on = kind == _SPARSE and header[482]
            while goes_on:  # further blocks of the map of its holes
                goes_on = stream.read(_TAR_BLOCK)[504]
                offset += _TAR_BLOCK
            if attributes:
                name = attributes.get(b"GNU.sparse.name") or attributes.get(b"path", name)
                size = int(attributes.get(b"size", size))
                kind = _SPARSE if any(key.startswith(b"GNU.sparse.") for key in attributes) else kind
                attributes = {}
            size = 0 if kind in _WITHOUT_DATA else size
            yield name.decode(errors="surrogateescape").removeprefix("./"), kind, Extent(offset, size)
        elif size > MIB:
            raise ValueError(f"the header at {offset:,} bytes is too long")
        elif kind == _LONG_NAME:
            attributes[b"path"] = stream.read(size).partition(b"\0")[0]
        elif kind in _ATTRIBUTES and _TELLING.search(records := stream.read(size)):
            attributes.update(_tar_attributes(records))
        offset += size + -size % _TAR_BLOCK
        stream.seek(offset)
    # A compressed stream checks its CRC at the end, and archives joined by `cat` go on past the first's.
    while rest := stream.read(MIB):
        if rest.strip(b"\0"):
            raise ValueError(f"there is more data after the end of the archive, at {offset:,} bytes")


def _stated_size(header: bytes) -> int | None:
    """Return the size in a header, or None if the sum of its bytes is wrong. Adler-32 holds one more than that sum."""
    field = header[148:156]  # it counts as eight spaces
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(field) + 256
    try:
        if len(header) < _TAR_BLOCK or (total - int(field.strip(b" \0"), 8)) % _ADLER_MODULUS:
            return None
        return (
            int.from_bytes(header[125:136])
            if header[124] == 0x80
            else abs(int(header[124:136].strip(b" \0") or b"0", 8))
        )
    except ValueError:
        return None


def _tar_attributes(records: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and value of each record, which reads "LENGTH KEY=VALUE" and ends in a newline."""
    while records.strip(b"\0"):
        digits, _, rest = records.partition(b" ")
        if (length := int(digits) - len(digits) - 1) < 2:
            raise ValueError("it has a damaged header")
        key, _, value = rest[: length - 1].partition(b"=")
        yield key, value
        records = rest[length:]


def wanted_members(options: ReadOptions) -> tuple[str, ...] | None:
    """Return patterns such as "*.png". With none, several kinds of image are an error (None) or a note (())."""
    patterns = tuple(one.strip(" .").lower() for one in re.split("[,;]", options.dataset or "") if one.strip(" ."))
    if options.for_model and not any("*" in one or suffix_of(f"sample.{one}") in formats.SUFFIXES for one in patterns):
        return ()  # the model may have been fitted on all the members, or on an array of that name
    return patterns or None


def _is_wanted(name: str, patterns: tuple[str, ...] | None) -> bool:
    return not patterns or any(fnmatchcase(_split(name)[1], one) for one in patterns)


def _mixed_kinds(images: Sequence[str], archive: str) -> str | None:
    """Return what to say if most samples have several images, of which some are likely masks or depth maps."""
    if all(name.count(".") == 1 for name in images) and len(set(map(suffix_of, images))) == 1:
        return None
    samples = defaultdict(set)
    for key, member in map(_split, images):
        samples[key].add(member)
    several = sum(len(members) > 1 for members in samples.values())
    kinds = Counter(member for members in samples.values() for member in members)
    # In cat.1.jpg, cat.2.jpg and dog.1.jpg, what follows the dot is no kind.
    if (
        several > max(1, len(samples) / 2)
        and len(kinds) <= _MOST_MEMBERS
        and not all(one[:1].isdigit() for one in kinds)
    ):
        return (
            f"Each sample in {archive} has several images: {', '.join(sorted(kinds))}. Choose with --dataset "
            f"(dataset=), as in --dataset {min(kinds, key=len)}, or give --dataset '*' to make a row of each."
        )
    return None


def _no_such_member(others: Sequence[str], patterns: tuple[str, ...], archive: str) -> InputError:
    kinds = [kind for kind, _ in Counter(_split(name)[1] for name in others).most_common(_MOST_MEMBERS)]
    return InputError(
        f"No sample in {archive} has the image {' or '.join(patterns)}. Their members are: {', '.join(kinds)}. "
        "Name one of the images with --dataset (dataset=)."
    )


def _split(name: str) -> tuple[str, str]:
    folder, _, file = name.rpartition("/")
    stem, _, member = file.partition(".")
    return f"{folder}/{stem}", member.lower()

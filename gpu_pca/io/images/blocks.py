"""A run of images as a block, which fetches, decodes and transforms each, and says what is wrong with a set."""

import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np

from gpu_pca.arrays import Array, DType
from gpu_pca.errors import InputError, MissingValueError
from gpu_pca.io.arrays.encoding import dtype_with_gaps
from gpu_pca.io.fetch.ahead import ByteRange
from gpu_pca.io.images import formats
from gpu_pca.io.images.files import MOST_READ_WHOLE, Entry, Extent, ImageFile, LooseEntries
from gpu_pca.io.images.pictures import (
    BYTE,
    DamagedImageError,
    Header,
    MissingPixelError,
    Picture,
    Size,
    Unreadable,
    damage,
)
from gpu_pca.io.images.pillow import HeifPicture, PillowPicture
from gpu_pca.io.images.plain import PlainPicture, plain_picture
from gpu_pca.io.images.tiff import Tiff
from gpu_pca.io.images.transforms import Resize, as_array, colours_only, to_grey, turn_upright
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.source import Batch, Block
from gpu_pca.sizes import MIB

# Lists all the images of a set, from the first.
Listed = Callable[[], Iterable[Entry]]

# Small files are fetched until they hold this much, and then decoded. Each system call hands over the interpreter
# lock, so threads that fetch at once keep each other waiting. They take turns, unless the disk is what is slow.
FETCHED_BYTES = MIB
_TURN_SECONDS = 0.01
_fetching = threading.Lock()
# The first read of a file. It takes in a whole thumbnail, or a photo's header.
_START_BYTES = 64 * 1024
# Once a set has shown one fault, it is searched for others for this long.
_SEARCH_SECONDS = 3.0
_MOST_NAMED = 5
_LACK_PIXELS = "lack pixels"


class Fault(NamedTuple):
    """What keeps an image from becoming a row."""

    kind: str  # in the plural, as in "others that cannot be read"
    label: str
    text: str  # the whole message, were it the only fault
    flags: tuple[str, ...] = ()  # what settles it, if an option can


@dataclass(frozen=True)
class RowFormat:
    """The size, channels and depth that every row of an image source has."""

    size: Size
    channels: int
    depth: DType
    has_gaps: bool  # missing pixels are NaN, so the rows are floats
    options: ReadOptions  # as the user or the model gave them
    # For messages: the source, an image of this size, and an image or a model of this depth.
    source_name: str
    size_example: str
    depth_example: str

    @property
    def dtype(self) -> DType:
        return dtype_with_gaps(self.depth) if self.has_gaps else self.depth

    def pixels_of(self, picture: Picture) -> Array:
        """Decode a picture, and bring it to this format. A grey one keeps its one channel, which fills all three."""
        pixels = turn_upright(picture.decode(), picture.orientation)
        if self.channels in (1, 3):
            pixels = colours_only(pixels)
        if self.channels == 1:
            pixels = to_grey(pixels)
        if resize := Resize.of(self.options):
            pixels = resize(pixels)
        return as_array(pixels, self.depth)

    def mismatch(self, label: str, size: Size, header: Header) -> Fault | None:
        """Say why an image cannot be brought to this format, if it cannot."""
        options, name = self.options, self.source_name
        if header.dtype != self.depth:
            text = (
                f"{label} in {name} has {_in_words(header.dtype)} pixels, but {self.depth_example} has "
                f"{_in_words(self.depth)} pixels, on another scale. Convert the images to one depth."
            )
            return Fault("have another depth", label, text)
        if header.bands != self.channels and (self.channels not in (1, 3) or (header.bands and not header.colour)):
            found = header.bands or (3 if header.colour else 1)
            others = "the model was fitted on" if options.channels else "other images have"
            text = f"has {found} band(s), but {others} {self.channels}. Give only images with the same bands."
            if options.gray:
                text = f"has {found} spectral bands, and so no grey. Leave out --gray."
            return Fault("have other bands", label, f"{label} in {name} {text}")
        if size != self.size and not options.resize:
            advised, whose = (options.model_size, "the model's") if options.model_size else (self.size, "one")
            text = (
                f"The images in {name} differ in size: {label} is {size[0]}×{size[1]} and "
                f"{self.size_example} is {self.size[0]}×{self.size[1]}. Bring them to {whose} size with --resize "
                f"{advised[0]}x{advised[1]} (resize={advised})."
            )
            return Fault("have another size", label, text, ("--resize", f"{advised[0]}x{advised[1]}"))
        if header.colour and self.channels == 1 and not (options.gray or options.channels == 1):
            text = (
                f"{label} in {name} is in colour, but all the images sampled at the start were grey. "
                "Pass --gray (gray=True) to read all in grey; to read all in colour, move it out and give "
                "it as the first input."
            )
            return Fault("are in colour", label, text, ("--gray",))
        return None


def _in_words(depth: DType) -> str:
    return f"{8 * depth.itemsize}-bit" if depth.kind == "u" else depth.name


class PictureOpener(ExitStack):
    """Opens entries in turn, keeping a TIFF or a tar open for as long as its images follow one another."""

    def __init__(self, resize: Resize | None, allows_gaps: bool, headers_only: bool = False) -> None:
        """`resize` lets a decoder leave out detail that the transform would discard."""
        super().__init__()
        self.resize = resize
        self.allows_gaps = allows_gaps
        self.headers_only = headers_only
        self._streams = self.enter_context(ExitStack())
        self._tiff: tuple[ImageFile, Tiff] | None = None
        self._tars: dict[str, IO[bytes]] = {}

    def opened(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Picture]]:
        """Yield each entry with its picture, which can be used until the next is asked for."""
        left = iter(entries)
        while fetched := self._fetch_some(left, takes_turns=isinstance(entries, LooseEntries)):
            for entry, contents, plain in fetched:
                yield entry, plain or self._open_or_fail(entry, contents)

    def _fetch_some(
        self, entries: Iterator[Entry], takes_turns: bool
    ) -> list[tuple[Entry, bytes | None, Picture | None]]:
        """Fetch a few files, and skim their headers."""
        files = []
        held = 0
        with ExitStack() as turn:
            if takes_turns and _fetching.acquire(timeout=_TURN_SECONDS):
                turn.callback(_fetching.release)
            for entry in entries:
                files.append((entry, contents := self._contents(entry)))
                if contents is None or (held := held + len(contents)) >= FETCHED_BYTES:
                    break
            return [(entry, one, plain_picture(one, self.resize) if one else None) for entry, one in files]

    def _open_or_fail(self, entry: Entry, contents: bytes | None) -> Picture:
        try:
            with damage():
                return self._open(entry, contents)
        except DamagedImageError as error:
            return Unreadable(error)

    def _contents(self, entry: Entry) -> bytes | None:
        """Fetch a whole file. Returns None if it is to be streamed, or if that fails, as `_open` will find again."""
        _, path, member, _, _ = file = entry.file
        if entry.page is not None or (member is not None and isinstance(member, Picture)):
            return None
        if isinstance(member, bytes):
            return member
        try:
            if member is None and isinstance(path, str):
                return _small_file(path, _START_BYTES if self.headers_only else MOST_READ_WHOLE)
            if file.member_bytes > min(MOST_READ_WHOLE, formats.MAX_MEMBER_BYTES):
                return None
            if isinstance(member, Extent) and isinstance(path, str):
                if path not in self._tars:
                    self._tars[path] = self.enter_context(open(path, "rb", buffering=_START_BYTES))  # noqa: SIM115
                self._tars[path].seek(member.offset)
                return self._tars[path].read(member.size)
            if member is None and self.headers_only:
                return None
            with damage(), file.open() as stream:
                return stream.read()
        except (OSError, DamagedImageError):
            return None

    def _open(self, entry: Entry, contents: bytes | None) -> Picture:
        if isinstance(entry.file.member, Picture):
            return entry.file.member
        if self._tiff is None or entry.file is not self._tiff[0]:
            self._streams.close()
            self._tiff = None
            stream = self._streams.enter_context(entry.file.open()) if contents is None else io.BytesIO(contents)
            start = stream.read(formats.SIGNATURE_BYTES)
            if (plugin := formats.format_of(start)) is None:
                raise ValueError(f"it is not {formats.NAMES}" if start else "it is empty")
            if plugin != "Tiff":
                stream.seek(0)
                return HeifPicture(stream) if plugin == "Heif" else PillowPicture(stream, plugin, self.resize)
            self._tiff = entry.file, Tiff(stream, self.allows_gaps)
        tiff = self._tiff[1]
        if entry.page is not None:
            return tiff.picture(entry.page)
        page, *more = tiff.pages()
        if more and entry.file.labels is not None:
            raise ValueError(f"it is a TIFF of {len(more) + 1:,} pages, and a row holds one image")
        if more:
            raise InputError(f"{entry.label} is a TIFF of {len(more) + 1:,} pages. Give it the suffix .tif.")
        return tiff.picture(page)


def _small_file(path: str, most: int) -> bytes | None:
    """Read a file of at most so many bytes, with three system calls for a thumbnail where `open` makes seven."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        contents = os.read(descriptor, _START_BYTES)
        if len(contents) < _START_BYTES and contents.endswith((b"\xff\xd9", b"IEND\xaeB`\x82")):
            return contents
        if (size := os.fstat(descriptor).st_size) > most:
            return None
        if len(contents) < size:
            os.lseek(descriptor, 0, os.SEEK_SET)
            contents = os.read(descriptor, size)
        return contents if len(contents) == size else None
    finally:
        os.close(descriptor)


class ImageBlock(Block):
    def __init__(
        self,
        entries: list[Entry] | LooseEntries,
        row_format: RowFormat,
        label_names: tuple[str, ...],
        listed: Listed | None,
    ) -> None:
        """`listed` gives the whole set, in which an error looks for further faults."""
        self.entries = entries
        self.row_format = row_format
        self.label_names = label_names
        self.listed = listed
        self.size = len(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageBlock, (self.entries, self.row_format, self.label_names, None)

    def read(self) -> Batch:
        width, height = self.row_format.size
        return self.read_into(np.empty((self.size, height * width * self.row_format.channels), self.row_format.dtype))

    def read_into(self, rows: Array) -> Batch:
        wanted = self.row_format
        images = rows.reshape(self.size, *wanted.size[::-1], wanted.channels)
        plain_shape = images.shape[1:] if wanted.dtype == BYTE else None
        read: list[Entry] = []
        skipped: dict[str, str] = {}
        with PictureOpener(Resize.of(wanted.options), wanted.has_gaps) as opener:
            for entry, picture in opener.opened(self.entries):
                try:
                    # Most files are in the rows' format already, and need nothing but the call that decodes them.
                    image = images[len(read)]
                    if not (
                        type(picture) is PlainPicture and picture.shape == plain_shape and picture.decode_into(image)
                    ):
                        with damage():
                            self._convert(entry, picture, image)
                    read.append(entry)
                except DamagedImageError as error:
                    if not wanted.options.skip_bad:
                        fault = damage_fault(entry.label, error, wanted.source_name)
                        raise refusal(fault, wanted, self.listed) from error
                    skipped[entry.label] = str(error)
        return Batch(rows[: len(read)], {**labels_of(read, self.label_names)}, skipped)

    def _convert(self, entry: Entry, picture: Picture, image: Array) -> None:
        if fault := self.row_format.mismatch(entry.label, picture.size, picture.header):
            picture.decode()  # first, since a damaged header may claim anything
            raise refusal(fault, self.row_format, self.listed)
        image[...] = self.row_format.pixels_of(picture)

    def remote_ranges(self) -> Sequence[ByteRange]:
        if isinstance(self.entries, LooseEntries):  # they are local
            return ()
        return [one for entry in self.entries if entry.page_number is None for one in entry.file.remote_ranges()]


def labels_of(entries: Iterable[Entry], label_names: tuple[str, ...]) -> dict[str, list[str]]:
    entries = list(entries)
    files = [entry.label for entry in entries]
    labels = {}
    for name in label_names:
        if name in ("file", "folder"):
            labels[name] = files if name == "file" else [file.rpartition("/")[0] for file in files]
        else:
            labels[name] = [(entry.file.labels or {}).get(name, "") for entry in entries]
    return labels


def damage_fault(label: str, error: DamagedImageError, source_name: str) -> Fault:
    is_missing = isinstance(error, MissingPixelError)
    advice = f"{MissingValueError.REMEDY} Or" if is_missing else "Replace or remove it, or"
    text = (
        f"The image {label} in {source_name} cannot be read: {error}. {advice} "
        "pass --skip-bad (skip_bad=True) to leave out such files."
    )
    return Fault(_LACK_PIXELS if is_missing else "cannot be read", label, text, () if is_missing else ("--skip-bad",))


def refusal(first: Fault, row_format: RowFormat | None = None, listed: Listed | None = None) -> InputError:
    """Make the error for a fault. It names the set's other faults too, so that one more run is enough."""
    by_kind: dict[str, dict[str, Fault]] = {first.kind: {first.label: first}}
    if row_format and listed:
        with suppress(InputError):  # a set that cannot even be listed has its own error
            for fault in _faults(listed(), row_format):
                by_kind.setdefault(fault.kind, {}).setdefault(fault.label, fault)
    lines = []
    examples = []
    for kind, faults in by_kind.items():
        example, *others = faults.values()
        names = ", ".join(one.label for one in others[:_MOST_NAMED]) + ", …" * (len(others) > _MOST_NAMED)
        lines.append(example.text + (f" Others that {kind} ({len(others):,} seen): {names}." if others else ""))
        examples.append(example)
    error = (MissingValueError if first.kind == _LACK_PIXELS else InputError)("\n".join(lines))
    if all(one.flags for one in examples):
        error.added_flags = tuple(flag for one in examples for flag in one.flags)
    return error


def _faults(entries: Iterable[Entry], row_format: RowFormat) -> Iterator[Fault]:
    """Search a set for a few seconds. Plain files that end as they should are not decoded."""
    options = row_format.options
    deadline = time.monotonic() + _SEARCH_SECONDS
    with PictureOpener(Resize.of(options), row_format.has_gaps) as opener:
        for entry, picture in opener.opened(entries):
            try:
                with damage():
                    if not isinstance(picture, PlainPicture):
                        picture.decode()
            except DamagedImageError as error:
                if not options.skip_bad:
                    yield damage_fault(entry.label, error, row_format.source_name)
            else:
                own_size = replace(row_format, size=picture.size)  # so that its size hides no second fault
                for wanted in [own_size] if options.any_size else [row_format, own_size]:
                    if fault := wanted.mismatch(entry.label, picture.size, picture.header):
                        yield fault
            if time.monotonic() > deadline:
                return

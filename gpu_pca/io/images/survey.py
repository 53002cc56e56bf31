"""Settling the size, depth and channels of a set of images from their headers."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from gpu_pca.errors import InputError
from gpu_pca.io.fetch.ahead import ByteRange, each_fetched
from gpu_pca.io.images.blocks import ImageBlock, Listed, PictureOpener, RowFormat, damage_fault, refusal
from gpu_pca.io.images.files import Entry, ImageFile, PageIndex, spread
from gpu_pca.io.images.pictures import DamagedImageError, Header, Size, Unreadable, damage
from gpu_pca.io.images.transforms import Resize
from gpu_pca.io.options import ReadOptions

# A colour image settles the channels at once; to call a set grey, many more are looked at.
FILES_FOR_COLOUR = 10_000
_FILES_FOR_SIZE = 200
# The sample is cut short where it would take more than a few seconds.
PAGES_TO_LIST = 20_000
_MEMBER_BYTES_TO_READ = 256 << 20


@dataclass(frozen=True)
class Survey:
    row_format: RowFormat
    most_pixels: int
    working_bytes: int  # of the image that needs most
    pages_per_file: float
    notes: tuple[str, ...]


class _Seen(NamedTuple):
    entry: Entry
    header: Header
    pixels: int
    size: Size | None  # when upright. It is found only for the first images, since it may take reading the file.


def survey_images(
    files: Sequence[ImageFile], index: PageIndex, listed: Listed, source_name: str, options: ReadOptions
) -> Survey:
    """Settle the format from a sample of the files, and raise now what a pass over those would raise later."""
    seen, damaged, pages_per_file = _read_headers(files, index, options)
    fault = damage_fault(*next(iter(damaged.items())), source_name) if damaged and not options.skip_bad else None
    if not seen:
        if fault:
            raise refusal(fault)
        raise InputError(f"None of the images in {source_name} can be read. Run without --skip-bad to see why.")
    row_format = _commonest_format(seen, source_name, options)
    if fault:
        raise refusal(fault, row_format, listed)
    for one in seen:
        wanted = replace(row_format, size=one.size) if options.any_size and one.size else row_format
        if wanted.mismatch(one.entry.label, one.size or wanted.size, one.header) and (one.size or not options.any_size):
            ImageBlock([one.entry], wanted, (), listed).read()
    headers = [one.header for one in seen]
    most_pixels = max(one.pixels for one in seen)
    working_bytes = max(one.working_bytes for one in headers)
    return Survey(row_format, most_pixels, working_bytes, pages_per_file, _notes(headers, row_format))


def _read_headers(
    files: Sequence[ImageFile], index: PageIndex, options: ReadOptions
) -> tuple[list[_Seen], dict[str, DamagedImageError], float]:
    """Read a few headers spread through the list, then the others while the channels are in doubt.

    Returns them, the images that cannot be read, and the mean number of pages in a file.
    """
    first = spread(range(len(files)), _FILES_FOR_SIZE)
    taken = set(first)
    seen: list[_Seen] = []
    damaged = {}
    channels_known = bool(options.gray or options.channels)
    n_files = n_pages = member_bytes = 0
    with PictureOpener(Resize.of(options), options.gaps, headers_only=True) as opener:
        in_order = map(files.__getitem__, chain(first, (place for place in range(len(files)) if place not in taken)))
        for file in each_fetched(in_order, ImageFile.remote_ranges):
            settled = channels_known and n_files >= len(first)
            if seen and (settled or n_pages > PAGES_TO_LIST or member_bytes > _MEMBER_BYTES_TO_READ):
                break
            entries = list(index.entries([file]))
            for entry, picture in opener.opened(spread(entries, _FILES_FOR_SIZE // len(first))):
                try:
                    with damage():
                        size = (
                            picture.size if len(seen) < 2 * _FILES_FOR_SIZE or isinstance(picture, Unreadable) else None
                        )
                except DamagedImageError as error:
                    damaged[entry.label] = error
                    continue
                seen.append(_Seen(entry, picture.header, math.prod(picture.stored_size), size))
                channels_known |= picture.header.colour or picture.header.bands > 0
            n_files += 1
            n_pages += len(entries)
            member_bytes += file.member_bytes
    return seen, damaged, n_pages / n_files


def _commonest_format(seen: list[_Seen], source_name: str, options: ReadOptions) -> RowFormat:
    """Take what is commonest, where the options do not settle it."""
    size = Counter(one.size for one in seen if one.size).most_common(1)[0][0]
    dtype = Counter(one.header.dtype for one in seen).most_common(1)[0][0]
    # Colour images that have further bands are read as colour among those that have none.
    are_spectral = all(one.header.bands for one in seen) or any(
        one.header.bands and not one.header.colour for one in seen
    )
    bands = Counter(one.header.bands for one in seen).most_common(1)[0][0] if are_spectral else 0
    channels = options.channels or bands or (3 if any(one.header.colour for one in seen) else 1)
    of_that_depth = next(one.entry.label for one in seen if one.header.dtype == dtype)
    return RowFormat(
        size=options.resize or size,
        channels=1 if options.gray else channels,
        depth=np.dtype(options.pixel_type or dtype),
        has_gaps=options.gaps and any(one.header.has_gaps for one in seen),
        options=options,
        source_name=source_name,
        size_example=next(one.entry.label for one in seen if one.size == size),
        depth_example="what the model was fitted on" if options.pixel_type else of_that_depth,
    )


def _notes(headers: list[Header], row_format: RowFormat) -> tuple[str, ...]:
    some_colour, some_grey = any(one.colour for one in headers), not all(one.colour for one in headers)
    notes = {
        "transparency is ignored; the colours stored under it are read": any(one.alpha for one in headers),
        "bands other than red, green and blue are left out": (
            row_format.channels in (1, 3) and any(one.bands for one in headers)
        ),
        "only the first frame of an animation is read": any(one.animated for one in headers),
        "grey images are read as colour, with equal channels": row_format.channels == 3 and some_grey,
        "colour images are read as grey, as the model was fitted on grey": (
            row_format.channels == 1 and some_colour and not row_format.options.gray
        ),
    }
    return tuple(f"{row_format.source_name}: {text}." for text, applies in notes.items() if applies)


class Sizes:
    """The size of every image. Pixels and patches need no common size, but blocks must know theirs."""

    def __init__(self, listed: Listed, row_format: RowFormat) -> None:
        self._sides = array("I")  # width and height by turns, as there may be millions
        self.skipped: dict[int, str] = {}  # the reasons, by the images' numbers
        self.working_bytes = 0
        options, source_name = row_format.options, row_format.source_name
        with PictureOpener(None, options.gaps, headers_only=True) as opener:
            for number, (entry, picture) in enumerate(opener.opened(each_fetched(listed(), _remote_ranges))):
                try:
                    with damage():
                        _check_holds_a_patch(entry.label, picture.size, row_format)
                except DamagedImageError as error:
                    if not options.skip_bad:
                        raise refusal(damage_fault(entry.label, error, source_name), row_format, listed) from error
                    self.skipped[number] = str(error)
                    self._sides.extend((0, 0))
                else:
                    self.working_bytes = max(self.working_bytes, picture.header.working_bytes)
                    self._sides.extend(picture.size)
        self.counts = Counter(size for size in self if size[0])
        if not self.counts:
            raise InputError(f"None of the images in {source_name} gives rows. Run without --skip-bad to see why.")

    def __iter__(self) -> Iterator[Size]:
        """Yield each size, which is (0, 0) for an image that is skipped."""
        sides = iter(self._sides)
        return zip(sides, sides, strict=True)


def _remote_ranges(entry: Entry) -> Sequence[ByteRange]:
    return entry.file.remote_ranges() if entry.page_number is None else ()


def _check_holds_a_patch(label: str, size: Size, row_format: RowFormat) -> None:
    least = row_format.options.patches or (1, 1)
    if size[0] >= least[0] and size[1] >= least[1]:
        return
    reason = f"it is {size[0]}×{size[1]}, and smaller than a patch of {least[0]}×{least[1]}"
    if row_format.options.skip_bad:
        raise DamagedImageError(reason)
    raise InputError(
        f"The image {label} in {row_format.source_name} gives no rows: {reason}. Give a smaller patch, "
        "or pass --skip-bad (skip_bad=True) to leave out such files."
    )

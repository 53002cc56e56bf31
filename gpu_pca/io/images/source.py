"""Any number of folders, files and archives of images, as one source."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from gpu_pca.arrays import spans
from gpu_pca.errors import InputError
from gpu_pca.io.cache import StreamedFiles
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.listing import Listing, digest_of_files, suffix_of
from gpu_pca.io.fetch.urls import Url, as_location
from gpu_pca.io.images import formats
from gpu_pca.io.images.archives import Tar, Zip, wanted_members
from gpu_pca.io.images.blocks import FETCHED_BYTES, ImageBlock, labels_of
from gpu_pca.io.images.files import (
    MOST_READ_WHOLE,
    Entry,
    FileSet,
    ImageFile,
    ImageObjects,
    LooseEntries,
    LooseFiles,
    PageIndex,
    Peek,
    spread,
)
from gpu_pca.io.images.pictures import Size
from gpu_pca.io.images.survey import FILES_FOR_COLOUR, PAGES_TO_LIST, Sizes, survey_images
from gpu_pca.io.images.video import Video
from gpu_pca.io.options import ReadOptions
from gpu_pca.io.row_labels import common_types
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source
from gpu_pca.io.stacked import joint_name
from gpu_pca.sizes import MIB

# Past these, archives are listed and TIFF pages are counted during the first pass, not before it.
_ARCHIVES_TO_PEEK_AT = 8
_FILES_TO_COUNT_PAGES_IN = 1_000
_FILES_TO_MEASURE = 200

# Rough costs of decoding, which keep a block to about a tenth of a second.
_BLOCK_SECONDS, _SECONDS_PER_FILE, _SECONDS_PER_PIXEL = 0.1, 2e-4, 1e-8
_BLOCK_MEMBER_BYTES = 4 * MIB


class ImageSource(Source):
    def __init__(
        self, name: str, file_sets: list[FileSet], options: ReadOptions, listings: Sequence[Listing] = ()
    ) -> None:
        if options.resize and options.resize[0] * options.resize[1] > formats.MAX_PIXELS:
            raise InputError(f"resize={options.resize} is past the limit of {formats.MAX_PIXELS:,} pixels.")
        self.file_sets = file_sets
        self.index = PageIndex()
        access = Access(
            tuple(one.located()[0][0] if one.is_file else as_location(one.root) for one in listings),
            identifiable=bool(listings),
            costly=True,
            sequential=any(file_set.sequential for file_set in self.file_sets),
        )

        contents = _peek_at(self.file_sets, access.is_remote)
        notes = tuple(dict.fromkeys(chain(*(listing.notes for listing in listings), contents.notes)))
        if not contents.sample:
            raise InputError(" ".join([f"{name} holds no images.", *notes, "Unpack it to read other files."]))
        survey = survey_images(contents.sample, self.index, self._entries, name, options)
        self.row_format = row_format = survey.row_format
        width, height = row_format.size
        estimate, exact = self._count_images(contents, survey.pages_per_file)
        own_labels = ("file", "folder") if contents.has_folders else ("file",)
        schema = Schema(
            name,
            row_format.dtype,
            self._shape_of(row_format.size),
            n_rows=estimate if exact and not options.skip_bad else None,
            guessed_rows=estimate,
            label_names=(*own_labels, *contents.label_types) if listings else (),
            label_types=contents.label_types,
            notes=notes + survey.notes,
            options=replace(options, channels=row_format.channels, pixel_type=row_format.depth.name),
            is_image=True,
        )
        super().__init__(schema, access)
        pixels = max(width * height, survey.most_pixels)
        self._has_tiffs = contents.may_have_pages
        self._block_rows = _images_in_a_block(pixels)
        largest_file = _largest_held(contents.sample)
        working_bytes = survey.working_bytes + 4 * self.row_bytes
        self.sizes = Sizes(self._entries, row_format) if options.any_size else None
        if self.sizes:
            total = self.sizes.counts.total()
            self.amend(n_rows=None if options.skip_bad else total, guessed_rows=total)
            working_bytes = self.sizes.working_bytes + max(map(math.prod, self.shape_counts())) * self.dtype.itemsize
        self.amend(
            read_overhead=(
                working_bytes
                + contents.read_overhead
                + min(FETCHED_BYTES, estimate * largest_file)
                + 2 * largest_file
                + (_BLOCK_MEMBER_BYTES if self.access.sequential else 0)
            )
        )

    def _shape_of(self, size: Size) -> tuple[int, ...]:
        return size[::-1] if self.row_format.channels == 1 else (*size[::-1], self.row_format.channels)

    def _entries(self) -> Iterator[Entry]:
        return self.index.entries(chain.from_iterable(self.file_sets))

    def _count_images(self, contents: Peek, pages_per_file: float) -> tuple[int, bool]:
        """Return their number, and whether it is exact."""
        estimate = round(contents.n_files * pages_per_file)
        if not contents.exact or not contents.may_have_pages:
            return estimate, contents.exact
        if contents.n_files == 1 or (contents.n_files <= _FILES_TO_COUNT_PAGES_IN and estimate <= PAGES_TO_LIST):
            return sum(1 for _ in self._entries()), True
        return estimate, False

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = min(max_rows, self._block_rows)
        for file_set in self.file_sets:
            if isinstance(file_set, LooseFiles) and not file_set.may_have_pages and not isinstance(file_set.root, Url):
                for part in spans(len(file_set), step):
                    yield ImageBlock(
                        LooseEntries(file_set[part]), self.row_format, self.schema.label_names, self._entries
                    )
            else:
                for run in _runs(self.index.entries(file_set), step):
                    yield ImageBlock(run, self.row_format, self.schema.label_names, self._entries)

    def with_gaps(self, allowed: bool) -> Source | None:
        if self._has_tiffs:  # no other format marks pixels as missing
            return super().with_gaps(allowed)
        return copy.copy(self).amend(options=replace(self.schema.options, gaps=allowed))

    def row_labels(self) -> dict[str, list[str]]:
        """List the images without decoding any, so those that will be skipped are among them."""
        return labels_of(self._entries(), self.schema.label_names)

    def shape_counts(self) -> dict[tuple[int, ...], int]:
        if not self.sizes:
            return super().shape_counts()
        return {self._shape_of(size): count for size, count in self.sizes.counts.items()}

    def shaped_blocks(self, most: Callable[[tuple[int, ...]], int]) -> Iterator[tuple[Block, tuple[int, ...]]]:
        if not self.sizes:
            yield from super().shaped_blocks(most)
            return
        for size, alike in groupby(enumerate(zip(self._entries(), self.sizes, strict=True)), lambda one: one[1][1]):
            if size[0]:
                shape, row_format = self._shape_of(size), replace(self.row_format, size=size)
                count = min(most(shape), _images_in_a_block(math.prod(size)))
                for run in _runs((entry for _, (entry, _) in alike), count):
                    yield ImageBlock(run, row_format, self.schema.label_names, self._entries), shape
            else:
                skipped = {entry.label: self.sizes.skipped[number] for number, (entry, _) in alike}
                shape, labels = next(iter(self.shape_counts())), dict.fromkeys(self.schema.label_names, ())
                yield LoadedBlock(Batch(np.empty((0, math.prod(shape)), self.dtype), {**labels}, skipped), 1), shape

    def for_tasks(self, client: Any, decoder_bytes: int) -> Source:
        """Streamed archives go to the workers whole if that keeps all busy. Else the driver hands out their images."""
        is_streamed = (
            all(file_set.sequential for file_set in self.file_sets) and self.access.read_overhead < decoder_bytes
        )
        if client is None or not is_streamed or self.schema.options.cuts:
            return self
        if len(self.file_sets) < max(2, len(client.nthreads())):
            return self
        return StreamedFiles(self, [self._only(file_set) for file_set in self.file_sets])

    def _only(self, file_set: FileSet) -> "ImageSource":
        part = copy.copy(self)
        part.file_sets = [file_set]
        part.index = PageIndex()
        return part.amend(files=(), n_rows=None, guessed_rows=max(1, self.estimated_rows // len(self.file_sets)))

    def fingerprint(self) -> dict[str, str]:
        digest = digest_of_files(chain.from_iterable(file_set.paths() for file_set in self.file_sets))
        return {f"the names, sizes or times of the images in {self.name}": digest}


def open_images(listings: Sequence[Listing], options: ReadOptions, column: str | None = None) -> ImageSource:
    name = joint_name([listing.name for listing in listings])
    return ImageSource(name, _file_sets(listings, options, column), options, listings)


def open_image_objects(images: Sequence[Any], options: ReadOptions) -> ImageSource:
    """Read Pillow images by the rules of image files."""
    return ImageSource("the list of images", [ImageObjects(images)], options)


def _file_sets(listings: Sequence[Listing], options: ReadOptions, column: str | None) -> list[FileSet]:
    """Make the set that lists each input. Labels are relative to the one input, or to the folder that several share.

    `column` is given where the files are Parquet.
    """
    common = os.path.commonpath(list({_as_folder(listing.root) for listing in listings}))
    alone = len(listings) == 1 and listings[0].is_file
    file_sets: list[FileSet] = []
    for (root, loose), group in groupby(listings, lambda listing: (listing.root, not column and _are_loose(listing))):
        folder = _as_folder(root)
        prefix = "" if folder == common else os.path.relpath(folder, common).replace(os.sep, "/") + "/"
        if loose:
            file_sets.append(LooseFiles(root, [file for listing in group for file in listing.files], prefix))
            continue
        for listing in group:
            for file, (location, name) in zip(listing.files, listing.located(), strict=True):
                path, label = location if isinstance(location, Url) else str(location), prefix + file
                within = "" if alone else f"{label}/"
                if column:
                    from gpu_pca.io.images.parquet import ImageColumn

                    file_sets.append(ImageColumn(path, label, within, column))
                elif suffix_of(file) in formats.VIDEO_SUFFIXES:
                    file_sets.append(Video(path, name, label))
                else:
                    file_sets.append(
                        (Zip if suffix_of(file) == ".zip" else Tar)(path, name, within, wanted_members(options))
                    )
    return file_sets


def _as_folder(root: str | Url) -> str:
    return os.path.abspath(f"/{root.store.host}/{root.key}".replace("//", "/")) if isinstance(root, Url) else root


def _are_loose(listing: Listing) -> bool:
    return not listing.files[0].lower().endswith(formats.ARCHIVE_SUFFIXES + formats.VIDEO_SUFFIXES)


def _largest_held(files: Sequence[ImageFile]) -> int:
    """Return the size of the largest of some files that is held whole while it is decoded."""
    sizes = []
    for file in spread(files, _FILES_TO_MEASURE) if isinstance(files, LooseFiles) else files:
        with suppress(OSError):
            is_loose = file.member is None and isinstance(file.path, str)
            sizes.append(min(os.path.getsize(str(file.path)), MOST_READ_WHOLE) if is_loose else file.member_bytes)
    return max((size for size in sizes if size <= formats.MAX_MEMBER_BYTES), default=0)


def _images_in_a_block(pixels: int) -> int:
    return max(1, int(_BLOCK_SECONDS / (_SECONDS_PER_FILE + _SECONDS_PER_PIXEL * pixels)))


def _peek_at(file_sets: list[FileSet], remote: bool) -> Peek:
    """Peek at all the sets as one. The archives that are not opened are taken to be like those that are."""
    loose = [file_set for file_set in file_sets if isinstance(file_set, LooseFiles)]
    archives = [file_set for file_set in file_sets if not isinstance(file_set, LooseFiles)]
    opened = spread(archives, _ARCHIVES_TO_PEEK_AT)
    share = FILES_FOR_COLOUR / max(1, sum(len(file_set) for file_set in loose))
    loose_peeks = [file_set.peek(math.ceil(share * len(file_set))) for file_set in loose]
    archive_peeks = list(side_by_side(lambda file_set: file_set.peek(FILES_FOR_COLOUR // len(opened)), opened, remote))
    archived_files = sum(peek.n_files for peek in archive_peeks) * len(archives) // max(1, len(opened))
    peeks = loose_peeks + archive_peeks
    types = common_types([(list(peek.label_types), peek.label_types) for peek in peeks])
    return Peek(
        sample=peeks[0].sample if len(peeks) == 1 else [file for peek in peeks for file in peek.sample],
        n_files=sum(peek.n_files for peek in loose_peeks) + archived_files,
        exact=len(opened) == len(archives) and all(peek.exact for peek in peeks),
        may_have_pages=any(peek.may_have_pages for peek in peeks),
        has_folders=any(peek.has_folders for peek in peeks),
        notes=tuple(note for peek in peeks for note in peek.notes),
        label_types={name: types.get(name) for peek in peeks for name in peek.label_types},
        read_overhead=max(peek.read_overhead for peek in peeks),
    )


def _runs(entries: Iterator[Entry], most: int) -> Iterator[list[Entry]]:
    """Yield runs of at most `most` entries, cut short where their members of archives add up to too many bytes."""
    run: list[Entry] = []
    held = 0
    for entry in entries:
        run.append(entry)
        held += entry.file.member_bytes if entry.page_number in (None, 1) else 0
        if len(run) >= most or held >= _BLOCK_MEMBER_BYTES:
            yield run
            run, held = [], 0
    if run:
        yield run

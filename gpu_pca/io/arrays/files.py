"""Readers for formats that store arrays: a file, or a folder of shards, becomes one source."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu_pca.errors import InputError
from gpu_pca.io.arrays.encoding import decoded
from gpu_pca.io.arrays.raw import Layout, RawSource
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.listing import Listing
from gpu_pca.io.fetch.paths import tally
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.grids.rows import make_rows
from gpu_pca.io.source import ReadOptions, Source
from gpu_pca.io.stacked import stack

_Reader = Callable[[Sequence[Listing], ReadOptions], list[Source]]


def container_reader(open_file: Callable[[Location, str, str | None], Source]) -> _Reader:
    """For files that may hold several arrays. `open_file` takes a path, its name for messages, and `dataset`."""

    def read(listing: Listing, options: ReadOptions) -> Source:
        opened = side_by_side(lambda file: open_file(*file, options.dataset), listing.located(), listing.is_remote)
        parts = [decoded(part, options) for part in opened]  # each file may be packed in its own way
        return _stack_shards(
            parts, listing, replace(options, unpacked=any(part.schema.options.unpacked for part in parts))
        )

    return lambda listings, options: _each(read, listings, options)


def plain_reader(layout_of: Callable[[Location, str], Layout], open_layout: Callable[[Layout, str], Source]) -> _Reader:
    """For files that are a header and one array."""

    def read(listing: Listing, options: ReadOptions) -> Source:
        layouts = list(side_by_side(lambda file: (layout_of(*file), file[1]), listing.located(), listing.is_remote))
        # Labels are often kept beside the samples, in the same format.
        vectors = [layout.path.name for layout, _ in layouts if len(layout.shape) < 2]
        if len(vectors) == len(layouts) > 1:
            raise InputError(
                f"{listing.name} holds only one-dimensional arrays, which may be rows or columns. "
                "Save them as one array, with a row for each sample (numpy.stack)."
            )
        notes: tuple[str, ...] = ()
        if 0 < len(vectors) < len(layouts):
            layouts = [(layout, name) for layout, name in layouts if len(layout.shape) > 1]
            notes = (f"{listing.name}: passed over one-dimensional arrays: {tally(vectors)}.",)
        parts = [open_layout(layout, name) for layout, name in layouts]
        return _stack_shards(parts, listing, options, notes + _surplus_notes(parts))

    return lambda listings, options: _each(read, listings, options)


def _each(
    read: Callable[[Listing, ReadOptions], Source], listings: Sequence[Listing], options: ReadOptions
) -> list[Source]:
    return list(
        side_by_side(lambda one: read(one, options), listings, all(one.is_remote and one.is_file for one in listings))
    )


def _surplus_notes(parts: list[Source]) -> tuple[str, ...]:
    """Saving twice to one open file leaves a second array after the first."""
    return tuple(
        f"{part.name}: the {surplus:,} bytes after the {part.n_rows:,} rows that its header calls for are not read."
        for part in parts
        if isinstance(part, RawSource) and (surplus := part.surplus_bytes)
    )


def _stack_shards(parts: list[Source], listing: Listing, options: ReadOptions, notes: tuple[str, ...] = ()) -> Source:
    # Sub-folders may hold different things of one shape, such as embeddings of images and of their captions.
    if len(folders := list(dict.fromkeys(os.path.dirname(file.rstrip("/")) or "." for file in listing.files))) > 1:
        notes += (f"{listing.name}: stacked the arrays of {len(folders):,} folders, {folders[0]} to {folders[-1]}.",)
    source = stack([make_rows(part, options) for part in parts], listing.name)
    source.amend(notes=listing.notes + notes + source.schema.notes, options=options)
    return source

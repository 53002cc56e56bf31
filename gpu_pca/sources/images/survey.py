"""Settling the size, depth and channels of a set of images from a sample of their headers."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gpu_pca.errors import InputError
from gpu_pca.sources.base import ReadOptions
from gpu_pca.sources.images.decoding import (
    DamagedImageError,
    Entry,
    ImageBlock,
    Opener,
    Recipe,
    damage,
    entries_of,
    refusal,
)
from gpu_pca.sources.images.pictures import Header
from gpu_pca.sources.images.stores import ImageFile, spread

# A colour image settles the channels at once; to call a set grey, many more are looked at.
FILES_FOR_COLOUR = 10_000
_FILES_FOR_SIZE = 200


@dataclass(frozen=True)
class Survey:
    recipe: Recipe
    headers: list[Header]
    pages_per_file: float
    notes: tuple[str, ...]


def survey(sample: list[ImageFile], where: str, options: ReadOptions, with_folders: bool) -> Survey:
    first = spread(sample, _FILES_FOR_SIZE)
    seen: list[tuple[Entry, Header]] = []
    pages = 0
    for file in first:
        entries = list(entries_of([file]))
        pages += len(entries)
        seen += _headers(spread(entries, _FILES_FOR_SIZE // len(first)), where, options)
    channels = 1 if options.gray else options.channels
    colour = any(header.colour for _, header in seen)
    if not seen or not (channels or colour):
        done = {file.label for file in first}
        for entry in entries_of(file for file in sample if file.label not in done):
            if entry.page_number in (None, 1):
                seen += _headers([entry], where, options)
            if colour := bool(seen and seen[-1][1].colour):
                break
    if not seen:
        raise InputError(f"None of the images in {where} can be read. Run without --skip-bad to see why.")

    size = Counter(header.size for _, header in seen).most_common(1)[0][0]
    dtype = Counter(header.dtype for _, header in seen).most_common(1)[0][0]
    recipe = Recipe(
        where,
        options.resize or size,
        channels or (3 if colour else 1),
        np.dtype(options.pixel_type or dtype),
        resize=options.resize is not None,
        grey_on_purpose=channels == 1,
        skip_bad=options.skip_bad,
        with_folders=with_folders,
        example=next(entry.label for entry, header in seen if header.size == size),
        depth_example="what the model was fitted on"
        if options.pixel_type
        else next(entry.label for entry, header in seen if header.dtype == dtype),
    )
    for entry, header in seen:
        if recipe.objection(entry.label, header):
            ImageBlock([entry], recipe).read()  # raises now what a pass would raise later
    headers = [header for _, header in seen]
    return Survey(recipe, headers, pages / len(first), _notes(headers, recipe, options))


def _headers(entries: list[Entry], where: str, options: ReadOptions) -> list[tuple[Entry, Header]]:
    found = []
    with Opener(options.resize) as opener:
        for entry in entries:
            try:
                with damage():
                    found.append((entry, opener.picture(entry).header))
            except DamagedImageError as error:
                if not options.skip_bad:
                    raise refusal(entry, where, error) from error
    return found


def _notes(headers: list[Header], recipe: Recipe, options: ReadOptions) -> tuple[str, ...]:
    colours = {header.colour for header in headers}
    notes = {
        "transparency is ignored; the colours stored under it are read": any(one.alpha for one in headers),
        "only the first frame of an animation is read": any(one.animated for one in headers),
        "grey images are read as colour, with equal channels": recipe.channels == 3 and False in colours,
        "colour images are read as grey, as the model was fitted on grey": (
            recipe.channels == 1 and True in colours and not options.gray
        ),
    }
    return tuple(f"{recipe.where}: {text}." for text, applies in notes.items() if applies)

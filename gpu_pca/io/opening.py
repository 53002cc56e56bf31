"""From what a user passes to a source, in one order: list, read, decode, cut, choose features, stack, choose rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from gpu_pca.arrays import is_instance
from gpu_pca.errors import InputError
from gpu_pca.io.aligned import axes_of, chosen_features
from gpu_pca.io.arrays.batches import BatchSource, is_stream, outline, pillow_images
from gpu_pca.io.arrays.encoding import decoded
from gpu_pca.io.arrays.memory import ArraySource, FrameValues
from gpu_pca.io.arrays.objects import as_array, is_container, open_object, unpacked_series
from gpu_pca.io.feature_labels import dimension_axis, feature_axes_of
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.listing import Listing, digest_of_files, list_input
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import is_url, shown
from gpu_pca.io.formats import FORMATS, HDF5, IMAGE_OPTIONS, IMAGES, PARQUET, Format, Parts, Reader, image_column
from gpu_pca.io.grids.rows import dimension_order, make_rows, rows_first
from gpu_pca.io.layout import layout_on_disk
from gpu_pca.io.options import READ_OPTIONS, ListFile, ReadOptions
from gpu_pca.io.selection import check_named, listed_format, mixture_notes, select, without_strays
from gpu_pca.io.source import Source
from gpu_pca.io.stacked import file_versions, stack
from gpu_pca.io.subsets import Names, matched, spellings, without_rows
from gpu_pca.io.tables import is_frame, open_frame


class Opened(ABC):
    """Data that has reading options of its own."""

    read_options: ReadOptions

    @abstractmethod
    def source_for(self, options: ReadOptions) -> Source:
        """Return the source. Of `options`, only what a call sets, such as `gaps`, applies."""


def as_source(data: Any, options: ReadOptions) -> Source:
    """Open anything that `fit` takes, ignoring options that are not for it. Data that is open keeps its own."""
    is_plain = type(data) is np.ndarray and data.dtype.kind in "biuf" and not options.has_keywords
    if is_plain and layout_on_disk(data) is None:  # no stage has anything to do, and a tiny job would notice them
        return ArraySource(data, options=options)
    if is_instance(data, "pandas", "DataFrame") and not options.has_keywords:
        return FrameValues.of(data, options) or open_frame(data, options)
    if not isinstance(data, str | os.PathLike | Listing | list | tuple):
        return assembled([_read_object(data, options)], [], options)
    items, options = listed_inputs(data if options.files_from and isinstance(data, list) else [data], options)
    with unchanged(items):
        return assembled(read_inputs(items, options), items, options)


def open_inputs(inputs: Sequence[Any], options: ReadOptions) -> Source:
    """Open inputs with a user's options, each of which must be for one of them."""
    items, options = listed_inputs(inputs, options)
    refuse_unused(options, items)
    with unchanged(items):
        return check_chosen(assembled(read_inputs(items, options), items, options), items, options)


def listed_inputs(inputs: Sequence[Any], options: ReadOptions) -> tuple[list[Any], ReadOptions]:
    """Return the objects among the inputs and a listing for each path, and the options that are left to apply."""
    items = _listed(inputs) if options.files_from is None else _with_listed_files(inputs, options.files_from)
    if not items:
        raise InputError("There is no input. Give a path, an array, a data frame or --files-from.")
    if len(items) > 1 and all(isinstance(item, Listing) for item in items):
        (first, *rest), notes = without_strays(items)
        items = [replace(first, notes=first.notes + notes + mixture_notes([first, *rest])), *rest]
    names = options.exclude_rows
    if names:
        items, names = _without_images(items, names)
    listings = [item for item in items if isinstance(item, Listing)]
    list(side_by_side(lambda one: check_named(one, options.dataset), listings, any(one.is_remote for one in listings)))
    # A gap in a row that is left out must not be refused. Every pass finds those in the others.
    return items, replace(options, files_from=None, exclude_rows=names or None, gaps=options.gaps or bool(names))


def _listed(inputs: Sequence[Any]) -> list[Any]:
    """Flatten lists of inputs, and replace each path by its listing."""
    return [item for items in side_by_side(_listed_one, inputs, any(map(is_url, inputs))) for item in items]


def _listed_one(item: Any) -> list[Any]:
    if isinstance(item, str | os.PathLike):
        with reading(shown(item)):
            return [select(list_input(item))]
    # A list of arrays is one array, as it is for NumPy.
    is_list = isinstance(item, list | tuple)
    holds_inputs = is_list and any(isinstance(one, str | os.PathLike | Source | Opened) for one in item)
    return _listed(item) if holds_inputs else [item]


def _with_listed_files(inputs: Sequence[Any], path: str) -> list[Any]:
    """Add the inputs that a file lists or, if the one other input is a folder that holds any, choose its files."""
    if not (lines := ListFile(path)):
        raise InputError(f"The list {path} is empty. Put an input on each line.")
    if len(inputs) == 1 and isinstance(inputs[0], str | os.PathLike):
        with reading(shown(inputs[0])):
            folder = list_input(inputs[0])
        files, absent = matched(lines, set() if folder.is_file else set(folder.files), [str(folder.root)])
        if files and absent:
            raise InputError(f"{path} lists {absent[0]!r}, which is no file of {folder.name}. Remove that line.")
        if files:
            chosen = select(replace(folder, files=list(files)))
            return [replace(chosen, notes=(*chosen.notes, f"{folder.name}: read only the files that {path} lists."))]
    try:
        return _listed([*inputs, *(_listed_path(line, os.path.dirname(path)) for line in lines)])
    except InputError as error:
        raise InputError(f"{error} For names within a folder in {path}, give that folder as the input.") from error


def _listed_path(line: str, beside: str) -> str:
    """Return the path that a line means: from the current folder, or else from that of its list."""
    if is_url(line.strip()):
        return line.strip()
    paths = (os.path.join(folder, one) for folder in ("", beside) for one in spellings(line))
    return next(filter(os.path.exists, paths), line.strip())


def _folders(items: Sequence[Any]) -> list[str]:
    """Return the folder that the names of the files' rows start from, if there are any files."""
    roots = list({str(item.root) for item in items if isinstance(item, Listing)})
    return roots if len(roots) < 2 or any(map(is_url, roots)) else [os.path.commonpath(roots)]


def _paths(listing: Listing) -> list[str]:
    folder = os.path.join(str(listing.root), "")
    return [folder + file for file in listing.files]


def _without_images(items: list[Any], names: Names) -> tuple[list[Any], Names]:
    """Take image files of these names out of the listings, since they may be damaged. Returns the other names too."""
    if len(folders := _folders(items)) != 1:
        return items, names
    labels = {
        number: [path.removeprefix(os.path.join(folders[0], "")) for path in _paths(item)]
        for number, item in enumerate(items)
        if isinstance(item, Listing) and listed_format(item) is IMAGES
    }
    present = set(chain(*labels.values()))
    excluded, others = matched(list(map(str, names)), present, folders)
    if not excluded:
        return items, names
    items = list(items)
    notes = (f"Left out {len(excluded):,} of {len(present):,} image files, by name.",)
    for number, own in labels.items():
        files = [file for file, label in zip(items[number].files, own, strict=True) if label not in excluded]
        items[number] = replace(items[number], files=files, notes=items[number].notes + notes)
    if not (items := [item for item in items if not isinstance(item, Listing) or item.files]):
        raise InputError("--exclude-rows names every image. List only those to leave out.")
    return items, tuple(others)


def is_streamed(item: Any) -> bool:
    return not isinstance(item, Listing | Opened | Parts) and is_stream(item)


def _format_of(item: Any) -> Format | None:
    """Return the format of a listing. An object takes the options of the files that it resembles."""
    if isinstance(item, Listing):
        return listed_format(item)
    if is_frame(item):
        return PARQUET
    if pillow_images(item):
        return IMAGES
    if is_container(item) or is_instance(item, "anndata", "AnnData"):
        return HDF5
    return replace(PARQUET, options=(*PARQUET.options, *IMAGE_OPTIONS, "dataset")) if is_streamed(item) else None


def refuse_unused(options: ReadOptions, items: list[Any]) -> None:
    """Refuse an option that only some formats take, unless an input is of one."""
    taken = {name for format in map(_format_of, items) if format for name in format.options}
    taken |= {"columns", "exclude"}  # `check_chosen` tells, once the labels are known
    tables = (item for item in items if isinstance(item, Listing) and listed_format(item) is PARQUET)
    if any(getattr(options, name) for name in IMAGE_OPTIONS) and any(image_column(one, options) for one in tables):
        taken |= set(IMAGE_OPTIONS)
    for name in options.changed():
        if name not in taken and (takers := [format.name for format in FORMATS if name in format.options]):
            raise _unused(name, ", ".join(takers))


def check_chosen(source: Source, items: list[Any], options: ReadOptions) -> Source:
    """Refuse `columns` and `exclude` where no input has names to choose by."""
    tables = (format for format in map(_format_of, items) if format and "columns" in format.options)
    if (options.columns or options.exclude) and not axes_of(source.schema) and not any(tables):
        raise _unused("columns" if options.columns else "exclude", "tables and arrays with labelled features")
    return source


def _unused(name: str, takers: str) -> InputError:
    return InputError(f"{READ_OPTIONS[name].flag} ({name}=) is for {takers}, and no input is one. Leave it out.")


@contextmanager
def unchanged(items: list[Any]) -> Iterator[None]:
    """Refuse files that are replaced while they are opened, which may take as long as sorting or copying them.

    From then on `Access.versions` tells. Images are only sampled, and HDF5 may have a writer that adds rows.
    """
    local = (one for one in items if isinstance(one, Listing) and not one.is_remote)
    before = [(one, digest_of_files(_paths(one))) for one in local if listed_format(one) not in (IMAGES, HDF5)]
    yield
    for one, digest in before:
        if digest != digest_of_files(_paths(one)):
            raise InputError(f"An input changed while it was being opened: {one.name}. Try again when it is whole.")


def read_inputs(items: list[Any], options: ReadOptions) -> list[Parts]:
    """Hand each run of inputs of one kind to its reader."""
    return [parts for read, alike in groupby(items, _reader_of) for parts in read(list(alike), options)]


def _reader_of(item: Any) -> Reader:
    format = listed_format(item) if isinstance(item, Listing) else None
    return format.read if format else _read_objects


def _read_objects(objects: Sequence[Any], options: ReadOptions) -> list[Parts]:
    return [_read_object(item, options) for item in objects]


def _read_object(item: Any, options: ReadOptions) -> Parts:
    if isinstance(item, Parts):
        return item
    if isinstance(item, Opened | Source):
        source = item if isinstance(item, Source) else item.source_for(options)
        if source.schema.is_image and options.pixel_type not in (None, source.schema.options.pixel_type):
            raise InputError(
                f"{source.name} has {source.schema.options.pixel_type} pixels, but the model was fitted on "
                f"{options.pixel_type} pixels, on another scale. Convert the images to that depth."
            )
        own = source.schema.options if isinstance(item, Source) else item.read_options
        refuses_model = own.transpose is False and options.feature_axis in (0, -2)
        is_cut = own.cuts or own.sample_dim is not None or refuses_model
        return Parts([source], is_decoded=True, is_cut=is_cut, was_open=True)
    item = unpacked_series(item)
    if images := pillow_images(item):
        from gpu_pca.io.images.source import open_image_objects

        return Parts([open_image_objects(images, options)], is_decoded=True)
    if options.cuts and isinstance(item, list | tuple) and len(set(map(outline, item))) > 1:
        return Parts([open_object(as_array(one)[None], None) for one in item], "the list")
    if is_stream(item):
        return Parts([BatchSource(item, options, _open_batch)], is_decoded=True, is_chosen=True)
    if is_frame(item):
        return Parts([open_frame(item, options)], is_decoded=True, is_chosen=True)
    if is_instance(item, "xarray", "DataArray") and item.ndim:
        order = dimension_order(list(map(str, item.dims)), options, "the array")
        item = item.transpose(*(item.dims[axis] for axis in order))
        source = open_object(item, None).amend(row_axis=partial(dimension_axis, item, item.dims[0]))
    else:
        source = open_object(item, options.dataset)
    if not source.schema.feature_axes and (axes := feature_axes_of(item)):
        source.amend(feature_axes=axes)
    return Parts([source])


def _open_batch(batch: Any, options: ReadOptions) -> Source:
    """Open a batch of a stream, which is cut only as a whole."""
    return _rows(_read_object(batch, options)._replace(is_cut=True), options)


def assembled(read: Sequence[Parts], items: list[Any], options: ReadOptions) -> Source:
    """Make one source of what the readers found."""
    source = stack([_rows(parts, options) for parts in read])
    if options.exclude_rows:
        source = without_rows(source, options.exclude_rows, _folders(items))
        source.amend(options=replace(source.schema.options, exclude_rows=None))
    if source.access.files and source.access.versions is None:
        source.amend(versions=file_versions(source))
    return source


def _rows(parts: Parts, options: ReadOptions) -> Source:
    """Take each part through the stages that are left, and stack them."""
    sources = parts.sources
    if not parts.is_decoded:  # each file may be packed in its own way
        sources = [_decoded(rows_first(one, options), options) for one in sources]
    if not parts.is_cut:
        sources = [make_rows(one, options) for one in sources]
    if not parts.is_chosen and not (parts.was_open and options.for_model):
        sources = [chosen_features(one, options) for one in sources]
    source = stack(sources, parts.name)
    return source.amend(notes=parts.notes + source.schema.notes) if parts.notes else source


def _decoded(source: Source, options: ReadOptions) -> Source:
    """Decode an array. If some of its features will be left out, gaps are left for a pass to find among the rest."""
    if options.model_features:
        is_narrowed = not options.cuts and source.n_features > options.model_features
    else:
        is_narrowed = bool(options.columns or options.exclude) and bool(axes_of(source.schema))
    if options.gaps or not is_narrowed:
        return decoded(source, options)
    values = decoded(source, replace(options, gaps=True))
    return values.amend(options=replace(values.schema.options, gaps=False))

"""From what a user passes to a source: list the files, hand each format to its reader, and stack the results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from gpu_pca.arrays import is_instance
from gpu_pca.compat import restore_source
from gpu_pca.errors import InputError, MissingValueError
from gpu_pca.io.arrays.batches import BatchSource, is_one_shot, is_stream, outline
from gpu_pca.io.arrays.encoding import decoded
from gpu_pca.io.arrays.objects import as_array, is_container, open_object, unpacked_series
from gpu_pca.io.feature_labels import dimension_axis, feature_axes_of
from gpu_pca.io.fetch.ahead import side_by_side
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.listing import Listing, list_input
from gpu_pca.io.fetch.urls import is_url, shown
from gpu_pca.io.formats import FORMATS, HDF5, IMAGE_OPTIONS, PARQUET, Format, Reader, image_column
from gpu_pca.io.grids.rows import make_rows
from gpu_pca.io.options import check_complete, checked_options
from gpu_pca.io.selection import check_named, listed_format, mixture_notes, select, without_strays
from gpu_pca.io.source import Block, ReadOptions, Source
from gpu_pca.io.stacked import stack
from gpu_pca.io.stored_inputs import StoredInput, picklable, restored_input, stored_input
from gpu_pca.io.tables import is_frame, open_frame

PICKLE_VERSION = 1


class OpenedData:
    """What `open_data` returns. It stands for its `source`, whose attributes it has, but pickles as its inputs.

    So a pickle does not depend on the readers' classes. It is opened again when it is first used. Blocks refer to
    the source itself, so that a worker opens nothing again.
    """

    def __init__(
        self, inputs: list[StoredInput], options: ReadOptions, name: str | None, notes: Sequence[str] = ()
    ) -> None:
        vars(self).update(stored_inputs=inputs, read_options=options, stored_name=name, stored_notes=tuple(notes))

    @cached_property
    def source(self) -> Source:
        source = _open([restored_input(one, self.read_options) for one in self.stored_inputs], self.read_options)
        source.amend(
            name=self.stored_name or source.name, notes=tuple(dict.fromkeys(self.stored_notes + source.schema.notes))
        )
        return source

    def source_for(self, options: ReadOptions) -> Source:
        """It keeps its own options, but gaps are the caller's affair, and a model of packed numbers must get those."""
        has_stream = any(is_stream(one["value"]) for one in self.stored_inputs if "value" in one)
        if options.gaps != self.read_options.gaps and not has_stream:
            reading = replace(self.read_options, gaps=options.gaps)
            return OpenedData(self.stored_inputs, reading, self.stored_name, self.stored_notes).source_for(options)
        is_spent = self.source.access.once and self.source.access.once.is_spent
        if is_spent and not any(is_one_shot(one.get("value")) for one in self.stored_inputs):
            del vars(self)["source"]  # a loader can be gone through again
        if not self.source.schema.options.unpacked or not options.model_type or options.unpacked:
            return self.source
        return OpenedData(self.stored_inputs, replace(self.read_options, model_type=options.model_type), None).source

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """As a fit with default settings reads them, so a gap is refused."""
        return self.source_for(ReadOptions()).blocks(max_rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        source = self.source
        return getattr(next((one for one in (source.schema, source.access) if hasattr(one, name)), source), name)

    def __reduce__(self) -> tuple[Any, ...]:
        inputs = [picklable(one) for one in self.stored_inputs]
        options = {name: value for name, value in asdict(self.read_options).items() if value is not None}
        state = {"inputs": inputs, "options": options, "name": self.stored_name, "notes": self.stored_notes}
        return restore_source, (PICKLE_VERSION, state)

    @classmethod
    def restored(cls, version: int, state: dict[str, Any]) -> "OpenedData":
        if version > PICKLE_VERSION:
            raise InputError("This open_data result was pickled by a newer gpu-pca. Upgrade, or call open_data again.")
        return cls(state["inputs"], ReadOptions(**state["options"]), state["name"], state["notes"])


def open_data(
    *inputs: Any,
    resize: tuple[int, int] | None = None,
    gray: bool = False,
    skip_bad: bool = False,
    columns: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    dataset: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    resize_mode: str | None = None,
    feature_axis: int | None = None,
    transpose: bool = False,
    patches: int | tuple[int, int] | None = None,
    patch_stride: int | tuple[int, int] | None = None,
) -> OpenedData:
    """Describe data for `PCA.fit`, without loading it. The model then reads new files in the same way.

    Parameters
    ----------
    inputs : paths, folders, globs, lists of them, arrays, data frames, iterables of batches or data sets
        Stacked by rows in the order given.
    resize : (width, height)
        Bring every image to this size.
    gray : bool
        Read images in grey.
    skip_bad : bool
        Leave out, and list, images that cannot be read.
    columns, exclude : names
        The columns of a table to use, in this order, or those to leave out.
    dataset : str
        The array to read from a file that holds several, the sheet of a workbook, the member of WebDataset samples,
        or the key of a batch.
    delimiter, decimal, header, skip_rows, encoding
        Settle what a text table leaves ambiguous.
    resize_mode : "stretch", "crop" or "pad"
        How `resize` treats other proportions. "crop" covers the size and keeps the centre; "pad" adds black.
    feature_axis : int
        This axis holds the features, and each position on the others is a row: -1 for tokens, pixels and spectra.
    transpose : bool
        `feature_axis=0`: a table's columns are the samples, and its header names them.
    patches, patch_stride : (width, height)
        Each patch of each image is a row. By default, patches lie edge to edge.
    """
    options = checked_options(
        resize=resize,
        gray=gray,
        skip_bad=skip_bad,
        columns=columns,
        exclude=exclude,
        dataset=dataset,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        skip_rows=skip_rows,
        encoding=encoding,
        resize_mode=resize_mode,
        feature_axis=feature_axis,
        transpose=transpose,
        patches=patches,
        patch_stride=patch_stride,
    )
    check_complete(options, {"resize_mode": resize_mode, "patch_stride": patch_stride})
    items = _chosen(inputs, options)
    if not items:
        raise InputError("open_data needs at least one input: a path, an array or a data frame.")
    _refuse_unused(options, items)
    # Whether gaps are allowed is up to a later fit, which opens the data again if need be. A stream rules that out.
    options = replace(options, gaps=any(not isinstance(item, Listing) and is_stream(item) for item in items))
    try:
        source = _open(items, options)
    except MissingValueError:
        if options.gaps:
            raise
        source = _open(items, options := replace(options, gaps=True))
    data = OpenedData([stored_input(item, options) for item in items], options, source.name, source.schema.notes)
    vars(data)["source"] = source
    return data


def as_source(data: Any, options: ReadOptions) -> Source:
    """Open anything that `fit` takes, ignoring options that are not for it. A source keeps its own."""
    return _open(_chosen([data], options), options)


def _chosen(inputs: Sequence[Any], options: ReadOptions) -> list[Any]:
    """The objects among the inputs, and for each path a listing of its data."""
    items = _listed(inputs)
    if len(items) > 1 and all(isinstance(item, Listing) for item in items):
        (first, *rest), notes = without_strays(items)
        items = [replace(first, notes=first.notes + notes + mixture_notes([first, *rest])), *rest]
    listings = [item for item in items if isinstance(item, Listing)]
    list(side_by_side(lambda one: check_named(one, options.dataset), listings, any(one.is_remote for one in listings)))
    return items


def _listed(inputs: Sequence[Any]) -> list[Any]:
    """Lists of inputs flattened, and each path replaced by its listing."""
    return [item for items in side_by_side(_listed_one, inputs, any(map(is_url, inputs))) for item in items]


def _listed_one(item: Any) -> list[Any]:
    if isinstance(item, str | os.PathLike):
        with reading(shown(item)):
            return [select(list_input(item))]
    return _listed(item) if isinstance(item, list | tuple) and _holds_inputs(item) else [item]


def _holds_inputs(items: Sequence[Any]) -> bool:
    """As opposed to rows: a list of arrays is one array, as it is for NumPy."""
    return any(isinstance(item, str | os.PathLike | Source | OpenedData) for item in items)


def _format_of(item: Any) -> Format | None:
    """An object takes the options of the files that it resembles."""
    if isinstance(item, Listing):
        return listed_format(item)
    if is_frame(item):
        return PARQUET
    if is_container(item) or is_instance(item, "anndata", "AnnData"):
        return HDF5
    return replace(PARQUET, options=(*PARQUET.options, "dataset")) if is_stream(item) else None


def _refuse_unused(options: ReadOptions, items: list[Any]) -> None:
    taken = {name for format in map(_format_of, items) if format for name in format.options}
    taken |= {"feature_axis", "patches", "patch_stride"}
    tables = (item for item in items if isinstance(item, Listing) and listed_format(item) is PARQUET)
    if any(getattr(options, name) for name in IMAGE_OPTIONS) and any(image_column(one, options) for one in tables):
        taken |= set(IMAGE_OPTIONS)
    for option in fields(options):
        if getattr(options, option.name) != option.default and option.name not in taken:
            flag = "--" + option.name.replace("_", "-")
            takers = ", ".join(format.name for format in FORMATS if option.name in format.options)
            raise InputError(f"{flag} ({option.name}=) is for {takers}, and no input is one. Leave it out.")


def _open(items: list[Any], options: ReadOptions) -> Source:
    parts: list[Source] = []
    for read, group in groupby(items, _reader_of):
        alike = list(group)
        # Transposed, each table holds other samples, and so has a header of its own.
        are_apart = read is PARQUET.read and options.feature_axis in (0, -2)
        for inputs in [[item] for item in alike] if are_apart else [alike]:
            found = read(inputs, options)
            parts += found if read is _read_objects else [make_rows(part, options) for part in found]
    return stack(parts)


def _reader_of(item: Any) -> Reader:
    format = listed_format(item) if isinstance(item, Listing) else None
    return format.read if format else _read_objects


def _read_objects(objects: Sequence[Any], options: ReadOptions) -> list[Source]:
    return [_read_object(item, options) for item in objects]


def _read_object(item: Any, options: ReadOptions) -> Source:
    if isinstance(item, OpenedData):
        item = item.source_for(options)
    if isinstance(item, Source):
        if item.schema.is_image and options.pixel_type not in (None, item.dtype.name):
            raise InputError(
                f"{item.name} has {item.dtype} pixels, but the model was fitted on {options.pixel_type} "
                "pixels, on another scale. Convert the images to that depth."
            )
        return item if item.schema.options.cuts else make_rows(item, options)
    item = unpacked_series(item)
    if options.cuts and isinstance(item, list | tuple) and len(set(map(outline, item))) > 1:
        return stack([_read_object(as_array(one)[None], options) for one in item], "the list")
    first_axis = (
        dimension_axis(item, item.dims[0]) if options.cuts and is_instance(item, "xarray", "DataArray") else None
    )
    return make_rows(_read_samples(item, options), options, first_axis)


def _read_samples(item: Any, options: ReadOptions) -> Source:
    source: Source
    if is_frame(item):
        source = open_frame(item, options)
    elif is_stream(item):
        source = BatchSource(item, options, _read_samples)
    else:
        source = open_object(item, options.dataset)
    source.amend(feature_axes=source.schema.feature_axes or feature_axes_of(item))
    return decoded(source, options)

"""`open_data` and its result, which pickles as its inputs: plain values and other libraries' objects.

The kinds of stored input, and their keys, are a stored format. Add to them, but change no meaning.
"""

import copy
import inspect
import reprlib
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

from gpu_pca.arrays import Array, is_instance
from gpu_pca.compat import restore_source
from gpu_pca.errors import InputError, MissingValueError, require
from gpu_pca.io.arrays.batches import is_one_shot
from gpu_pca.io.arrays.hdf5 import choose_dataset, open_hdf5, path_of
from gpu_pca.io.arrays.npy import open_npz
from gpu_pca.io.arrays.objects import as_array, is_container, values_of
from gpu_pca.io.arrays.raw import RawSource
from gpu_pca.io.fetch.listing import Listing
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Url, locate
from gpu_pca.io.formats import Parts
from gpu_pca.io.layout import Layout, layout_on_disk
from gpu_pca.io.opening import (
    Opened,
    assembled,
    check_chosen,
    is_streamed,
    listed_inputs,
    read_inputs,
    refuse_unused,
    unchanged,
)
from gpu_pca.io.options import READ_OPTIONS, ReadOptions
from gpu_pca.io.source import Block, Source
from gpu_pca.io.stacked import changed_file
from gpu_pca.io.subsets import Subset, positions_of, readable_rows

PICKLE_VERSION = 1
StoredInput = dict[str, Any]


def open_data(*inputs: Any, **options: Any) -> "OpenedData":
    """Describe data for `PCA.fit`, without loading it. The model then reads new files in the same way.

    The result has a `len`, a `shape` and `labels`, and `data[rows]` chooses rows without reading them.

    Parameters
    ----------
    inputs : paths, folders, globs, lists of them, arrays, data frames, iterables of batches or data sets
        Stacked by rows in the order given.
    """
    items, checked = listed_inputs(inputs, ReadOptions().overridden(options))
    refuse_unused(checked, items)
    # Whether gaps are allowed is up to a later fit. A stream cannot be asked again, so it lets them through.
    checked = replace(checked, gaps=checked.gaps or any(map(is_streamed, items)))
    data = OpenedData([stored_input(item, checked) for item in items], checked, None)
    vars(data)["_items"] = items
    check_chosen(data.source, items, checked)
    data.stored_name = data.source.name
    data.stored_notes = data.source.schema.notes
    return data


def _declare_keywords(function: Any) -> None:
    """Give `help` and editors the keywords of the table."""
    signature = inspect.signature(function)
    keywords = (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in READ_OPTIONS)
    function.__signature__ = signature.replace(parameters=[signature.parameters["inputs"], *keywords])
    entries = (f"\n{one.name} : {one.type.text}\n{textwrap.indent(one.help, '    ')}" for one in READ_OPTIONS.values())
    function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "".join(entries)


_declare_keywords(open_data)


class OpenedData(Opened):
    """What `open_data` returns. It has the attributes of its `source`, but pickles as its inputs.

    So a pickle does not depend on the readers' classes. It is opened again when it is first used. Blocks refer to
    the source itself, so that a worker opens nothing again.
    """

    def __init__(
        self, inputs: list[StoredInput], options: ReadOptions, name: str | None, notes: Sequence[str] = ()
    ) -> None:
        self.stored_inputs = inputs
        self.read_options = options
        self.stored_name = name
        self.stored_notes = tuple(notes)
        self._read: list[Parts] = []  # what the readers found
        self._latest: tuple[ReadOptions, Source] | None = None

    @cached_property
    def _items(self) -> list[Any]:
        return [restored_input(one) for one in self.stored_inputs]

    @property
    def source(self) -> Source:
        if self._latest:
            return self._latest[1]
        try:
            return self._assembled(self.read_options)
        except MissingValueError:  # it was met on the way to a transposed copy, and only a fit can refuse it
            if self.read_options.gaps:
                raise
            return self._assembled(replace(self.read_options, gaps=True))

    def source_for(self, options: ReadOptions) -> Source:
        has_stream = any(map(is_streamed, self._items))
        if self._latest and self._is_stale(self._latest[1]):
            self._read = []
            self._latest = None
            for name in ("_items", "_rows"):
                vars(self).pop(name, None)
        wanted = replace(self.read_options, gaps=options.gaps or has_stream or bool(self.read_options.exclude_rows))
        if options.for_model and not options.unpacked:  # such a model cannot take packed files
            wanted = replace(wanted, model_type=options.model_type)
        return self._latest[1] if self._latest and self._latest[0] == wanted else self._assembled(wanted)

    def _is_stale(self, source: Source) -> bool:
        """Tell whether a file has been replaced, or a loader that can start again has been gone through."""
        if source.access.once and source.access.once.is_spent:
            return not any(is_one_shot(one.get("value")) for one in self.stored_inputs)
        return changed_file(source) is not None

    def _assembled(self, options: ReadOptions) -> Source:
        read = [_with_gaps(parts, options.gaps) for parts in self._read]
        with unchanged(self._items):
            if not read or not all(read) or any(isinstance(item, Opened) for item in self._items):
                self._read = read_inputs(self._items, options)
                read = [_with_gaps(parts, options.gaps) or parts for parts in self._read]
            source = assembled(list(filter(None, read)), self._items, options)
        notes = tuple(dict.fromkeys(self.stored_notes + source.schema.notes))
        self._latest = options, source.amend(name=self.stored_name or source.name, notes=notes)
        return source

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Yield blocks as a fit with default settings reads them, so that a gap is refused."""
        return self.source_for(ReadOptions()).blocks(max_rows)

    @property
    def _counted(self) -> Source:
        """The source to count and name rows by, where a gap must not stand in the way."""
        is_known = self.source.schema.is_image or (
            self.source.n_rows is not None and not self.source.schema.label_names
        )
        return self.source if is_known else self.source_for(ReadOptions(gaps=True))

    @cached_property
    def _rows(self) -> Any:
        """The position in the source of each row, as a range or an array."""
        if self.source.access.once:
            raise TypeError(f"{self.source.name} can be read only once, so its rows cannot be counted or chosen.")
        return readable_rows(self._counted)

    def __len__(self) -> int:
        return len(self._rows)

    def __bool__(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        if self.source.access.once:
            raise AttributeError("shape")
        return (len(self), *self.source.sample_shape)

    def __getitem__(self, rows: Any) -> "OpenedData":
        """Choose rows by a slice, integers or a mask, without reading them."""
        positions = positions_of(rows, len(self))
        positions = positions if isinstance(self._rows, range) else self._rows[positions]
        options = ReadOptions(transpose=False if self.read_options.says_rows else None)
        return OpenedData([{"kind": "rows", "value": self, "rows": positions}], options, None)

    @property
    def labels(self) -> Any:
        """A pandas frame of each row's labels, such as an image's file and folder."""
        pandas = require("pandas", "tables", "A frame of labels")
        rows = self._rows
        columns = self._counted.row_labels()
        frame = pandas.DataFrame(columns).iloc[rows] if columns else pandas.DataFrame(index=range(len(rows)))
        for name, kind in self.source.schema.label_types.items():
            with suppress(ValueError):
                frame = frame if kind is None else frame.assign(**{name: pandas.to_numeric(frame[name])})
        return frame.reset_index(drop=True)

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("The result of open_data is not loaded as an array. Give it to gpu_pca.PCA first.")

    def __repr__(self) -> str:
        options = self.read_options.changed()
        given = "".join(f", {name}={reprlib.repr(value)}" for name, value in options.items() if name in READ_OPTIONS)
        what = self._latest[1].describe() if self._latest else self.stored_name or self.source.describe()
        return f"<open_data {what}{given}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("source", "shape", "labels"):
            raise AttributeError(name)
        source = self.source
        return getattr(next((one for one in (source.schema, source.access) if hasattr(one, name)), source), name)

    def __reduce__(self) -> tuple[Any, ...]:
        inputs = [picklable(one) for one in self.stored_inputs]
        options = self.read_options.changed()
        state = {"inputs": inputs, "options": options, "name": self.stored_name, "notes": self.stored_notes}
        return restore_source, (PICKLE_VERSION, state)

    @classmethod
    def restored(cls, version: int, state: dict[str, Any]) -> "OpenedData":
        if version > PICKLE_VERSION:
            raise InputError("This open_data result was pickled by a newer gpu-pca. Upgrade, or call open_data again.")
        return cls(state["inputs"], ReadOptions(**state["options"]), state["name"], state["notes"])


def _with_gaps(parts: Parts, allowed: bool) -> Parts | None:
    """Return copies for the next stages to amend, or None if their reader must be asked again."""
    switched = [one.with_gaps(allowed) if parts.is_decoded else one for one in parts.sources]
    return parts._replace(sources=list(map(copy.copy, filter(None, switched)))) if all(switched) else None


class _ChosenRows(Opened):
    def __init__(self, whole: OpenedData, positions: Array) -> None:
        self.whole = whole
        self.positions = positions
        self.read_options = whole.read_options

    def source_for(self, options: ReadOptions) -> Source:
        # A gap in another row must not be refused. Every pass finds those in these.
        source = self.whole.source_for(options if self.whole.source.schema.is_image else replace(options, gaps=True))
        if source.n_rows is not None and self.positions.max(initial=-1) >= source.n_rows:
            raise InputError(f"{source.name} has lost rows since some were chosen from it. Choose them again.")
        return Subset(source, self.positions)


def stored_input(item: Any, options: ReadOptions) -> StoredInput:
    """Describe an input as it is opened. By the time of pickling, its file may be closed or the folder changed."""
    if isinstance(item, Listing):
        if isinstance(item.root, Url):
            url = item.root / item.files[0] if item.is_file else item.root
            return {**stored_files(item.name, url.address, item.files, item.is_file), "kind": "urls"}
        return stored_files(item.name, item.root, item.files, item.is_file)
    if (is_instance(item, "h5py", "Dataset") or is_instance(item, "h5py", "Group")) and item and path_of(item):
        if is_container(item):
            item = item[choose_dataset(item, options.dataset, item.file.filename)]
        return {"kind": "hdf5", "path": str(path_of(item)), "key": item.name}
    is_zarr = is_instance(item, "zarr", "Array") or is_instance(item, "zarr", "Group")
    if is_zarr and is_instance(item.store, "zarr.storage", "LocalStore"):
        import zarr

        item = zarr.open(item.store.root.absolute(), path=item.path, mode="r", zarr_format=item.metadata.zarr_format)
    if isinstance(item, np.ndarray) and not np.ma.is_masked(item) and (layout := layout_on_disk(item)):
        return stored_window(layout, item.flags.writeable)
    return stored_object(item)


def stored_files(name: str, root: str, files: list[str], is_file: bool) -> StoredInput:
    return {"kind": "files", "name": name, "root": root, "files": files, "is_file": is_file}


def stored_window(layout: Any, writable: bool) -> StoredInput:
    """Say where a memory map lies in its file."""
    place = {"path": str(layout.path), "offset": layout.offset, "shape": layout.shape, "strides": layout.strides}
    return {"kind": "window", **place, "dtype": layout.dtype.str, "writable": writable}


def stored_object(value: Any) -> StoredInput:
    return {"kind": "object", "value": value}


def picklable(stored: StoredInput) -> StoredInput:
    """Replace an object that only lends its memory, or holds an open file, by its values."""
    value = stored.get("value")
    lends = any(hasattr(type(value), name) for name in ("__dlpack__", "__cuda_array_interface__"))
    if lends or isinstance(value, memoryview) or is_instance(value, "netCDF4", "Variable"):
        return stored_object(as_array(values_of(value)))
    return stored


def restored_input(stored: StoredInput) -> Any:
    """Return a listing, an object, or the parts that were read of a file."""
    kind = stored["kind"]
    if kind == "object":
        return stored["value"]
    if kind == "rows":
        return _ChosenRows(stored["value"], stored["rows"])
    if kind == "files":
        return Listing(stored["name"], stored["root"], stored["files"], stored["is_file"])
    if kind == "urls":
        url = cast(Url, locate(stored["root"]))
        return Listing(stored["name"], url.parent if stored["is_file"] else url, stored["files"], stored["is_file"])
    path = Path(stored["path"])
    if kind == "window":
        layout = Layout(path, stored["offset"], stored["shape"], np.dtype(stored["dtype"]), stored["strides"])
        with reading(str(path)):
            source: Source = RawSource(layout)
        source.amend(identifiable=not stored["writable"])  # writing through a map need not change the file's time
    else:
        source = {"hdf5": open_hdf5, "npz": open_npz}[kind](path, str(path), stored["key"])
    return Parts([source])

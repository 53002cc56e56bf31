"""The first release pickled the fields of its sources. Here they are traced back to the inputs that were opened."""

import os
from dataclasses import replace
from enum import Enum
from importlib import import_module
from typing import Any

from gpu_pca.io.opened import OpenedData, StoredInput, stored_files, stored_object, stored_window
from gpu_pca.io.options import ReadOptions

Kind = Enum("Kind", "NUMBER TEXT FLAG EMPTY ROW_NAMES VECTOR OTHER")


class Fields:
    """Stands for any class that a source held. It keeps the arguments and the attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "Fields":
        fields = super().__new__(cls)
        fields.arguments = arguments
        return fields


class ReleasedSource(OpenedData):
    """Stands for any source. The fields tell which kind it was."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        options = fields.get("options", ReadOptions())
        if "first" in fields:  # a text file that was to be read like the first of its stack
            options = fields["first"].read_options
        if "parts" in fields:
            inputs, options = _stacked_inputs(fields["parts"], options)
        else:
            inputs = _inputs(fields)
        super().__init__(inputs, options, fields.get("name"), fields.get("notes", ()))
        vars(self).update(column_names=fields.get("feature_names"), is_table_file="path" in fields or "first" in fields)


def _inputs(fields: dict[str, Any]) -> list[StoredInput]:
    for key in ("array", "matrix", "frame", "table"):
        if key in fields:
            return [stored_object(fields[key])]
    if "partitions" in fields:
        return [stored_object(import_module("dask.dataframe").from_delayed(fields["partitions"], verify_meta=False))]
    if "stores" in fields:
        return [_images(store, fields["name"]) for store in fields["stores"]]
    if hasattr(stored := fields.get("stored"), "array"):
        return [stored_object(stored.array)]  # type: ignore[union-attr]
    if stored is not None:
        return [{"kind": "hdf5", "path": str(stored.arguments[0]), "key": stored.arguments[1]}]
    path = fields["files"][0]
    _, is_member, key = fields["name"].partition(f"{path.name}:")
    if "layout" in fields and is_member:
        return [{"kind": "npz" if path.suffix.lower() == ".npz" else "hdf5", "path": str(path), "key": key}]
    if "layout" in fields and "unpack" not in fields:  # perhaps a memory map of a part of the file
        return [stored_window(fields["layout"], writable=False)]
    return [stored_files(fields["name"], str(path.parent), [path.name], True)]


def _images(store: Any, name: str) -> StoredInput:
    if hasattr(store, "names"):
        return stored_files(name, store.root or os.sep, store.names, False)
    # An archive's prefix is its path below the folder that the inputs share, and is empty if it is alone.
    file = store.prefix.removesuffix("/") or os.path.basename(store.path)
    return stored_files(store.name, os.path.dirname(store.path[: -len(file)]), [file], not store.prefix)


def _stacked_inputs(parts: tuple[ReleasedSource, ...], options: ReadOptions) -> tuple[list[StoredInput], ReadOptions]:
    first = parts[0]
    inputs = [stored for part in parts for stored in part.stored_inputs]
    if all(part.read_options == ReadOptions() for part in parts):  # the shards of an array
        return inputs, options
    like_first = (first.read_options, replace(first.read_options, columns=first.column_names))
    if first.is_table_file and all(part.is_table_file and part.read_options in like_first for part in parts):
        return inputs, first.read_options
    return [stored_object(part) for part in parts], ReadOptions()

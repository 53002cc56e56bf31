"""zarr stores of format 2 and 3, and zarr's own arrays and groups."""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpu_pca.errors import require
from gpu_pca.io.arrays.chunked import ChunkedSource
from gpu_pca.io.arrays.containers import absence_notes, choose
from gpu_pca.io.arrays.encoding import (
    Marker,
    MissingValues,
    cf_packing,
    checked_for_missing,
    coordinate_axes,
    declared_markers,
    fill_markers,
    storage_markers,
)
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.paths import digest_of_files
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.fetch.web import WebStore
from gpu_pca.io.source import Source

_MOST_CHUNKS_TO_COUNT = 10_000


def _zarr() -> Any:
    return require("zarr", "zarr", "Reading zarr")


@dataclass(frozen=True)
class _Array:
    array: Any  # pickles as its store's address and its metadata

    @property
    def key(self) -> str:
        return str(self.array.path)

    def open(self) -> AbstractContextManager[Any]:
        return nullcontext(self.array)


class _ZarrSource(ChunkedSource):
    def fingerprint(self) -> dict[str, str]:
        if not self.access.files or self.access.files[0].is_file():
            return super().fingerprint()
        # A folder's own time says nothing of chunks that were rewritten.
        return {
            f"the chunks of {self.access.files[0]}": digest_of_files(
                sorted(_files_under(self.access.files[0]), key=str)
            )
        }


def open_zarr(path: Location, name: str, dataset: str | None) -> Source:
    zarr = _zarr()
    with reading(name):
        # zarr would make its own requests to a web address, and quote its credentials in errors.
        if isinstance(path, Url) and not isinstance(path.store, WebStore) and not path.is_file():
            store = zarr.storage.FsspecStore.from_url(path.address, path.store.settings(), read_only=True)
            return from_zarr(zarr.open(store, mode="r"), dataset, name, path)
        path = Path(path)
        store = zarr.storage.ZipStore(path, mode="r") if path.is_file() else str(path)
        return from_zarr(zarr.open(store, mode="r"), dataset, name)


def from_zarr(item: Any, dataset: str | None, name: str | None = None, url: Url | None = None) -> Source:
    """An array, or a group to choose one from. `url` is that of its store, if that can be listed.

    Both are opened afresh, since consolidated metadata is a copy that is not updated when the arrays change.
    """
    zarr = _zarr()
    store, version = item.store, item.metadata.zarr_format
    root = store.root if isinstance(store, zarr.storage.LocalStore) else None
    name = name or (str(root / item.path) if root else "the zarr array")
    if root:  # workers may have another current folder
        store = zarr.storage.LocalStore(root.absolute(), read_only=True)
    with reading(name):
        if isinstance(item, zarr.Group):
            # A web server may not list its files, which is what consolidated metadata is for.
            if url or not isinstance(store, zarr.storage.FsspecStore):
                item = zarr.open_group(
                    zarr.storage.StorePath(store, item.path), mode="r", zarr_format=version, use_consolidated=False
                )
            dataset = _choose_array(item, dataset, name)
            item, name = item[dataset], f"{name}:{dataset}"
        item = _open_array(store, item.path, version)
    source = _ZarrSource(_Array(item), item, item.chunks, name)
    source.amend(costly=source.access.costly or bool(item.compressors) or root is None)
    if isinstance(store, zarr.storage.ZipStore):
        source.amend(files=(store.path.absolute(),))
    elif top := root or url:
        source.amend(files=(top.absolute() / item.path,))
        source.add_notes(*_absence_notes(item, source.access.files[0], name))
    source.amend(packing=cf_packing(item.attrs, item.dtype))
    dimensions = item.attrs.get("_ARRAY_DIMENSIONS") or getattr(item.metadata, "dimension_names", None) or ()
    with reading(name):
        named = [(one, _array_beside(item, one) if one else None) for one in dimensions[1:]]
        source.amend(feature_axes=coordinate_axes(named, source.sample_shape))
    return checked_for_missing(source, MissingValues(zarr_markers(item)))


def _array_beside(array: Any, key: str) -> Any:
    """The array of that name in the same group, or None."""
    zarr, store = _zarr(), array.store
    if not array.path and isinstance(store, zarr.storage.LocalStore):  # the user gave the array's own folder
        store = zarr.storage.LocalStore(store.root.parent, read_only=True)
    try:
        return _open_array(store, posixpath.join(posixpath.dirname(array.path), key), array.metadata.zarr_format)
    except (FileNotFoundError, ValueError):
        return None


def _open_array(store: Any, path: str, version: int) -> Any:
    return _zarr().open_array(_zarr().storage.StorePath(store, path), mode="r", zarr_format=version)


def zarr_markers(array: Any) -> tuple[Marker, ...]:
    markers = declared_markers(array.attrs, array.dtype)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs:
        # In format 2, xarray keeps a variable's _FillValue as the array's own fill value.
        return markers + fill_markers(array.fill_value, "the array's _FillValue")
    return markers + storage_markers(array.fill_value, array.dtype)


def _choose_array(group: Any, wanted: str | None, name: str) -> str:
    array_class = _zarr().Array
    if wanted and isinstance(group.get(wanted), array_class):
        return wanted
    members = sorted(group.members(max_depth=None), key=lambda member: member[0])
    return choose({key: (one.shape, one.dtype) for key, one in members if isinstance(one, array_class)}, wanted, name)


def _absence_notes(array: Any, folder: Location, name: str) -> tuple[str, ...]:
    """The files are counted here, because before 3.1.2 zarr sets a count of shards against one of chunks."""
    chunks = (file for file in _files_under(folder) if os.path.basename(str(file))[0] in "c0123456789")
    stored = sum(1 for _ in islice(chunks, _MOST_CHUNKS_TO_COUNT + 1))
    if stored > _MOST_CHUNKS_TO_COUNT:
        return ()
    total = math.prod(
        -(-length // step) for length, step in zip(array.shape, array.shards or array.chunks, strict=True)
    )
    unit = "shards" if array.shards else "chunks"
    return absence_notes(name, array, total - stored, total, unit, array.fill_value or 0)


def _files_under(top: Location) -> Iterator[str | Url]:
    if isinstance(top, Url):
        return (Url(top.store, key) for key in top.store.under(top.key))
    return (os.path.join(folder, file) for folder, _, files in os.walk(top, followlinks=True) for file in files)

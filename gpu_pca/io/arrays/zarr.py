"""zarr stores of format 2 and 3, and zarr's own arrays and groups."""

import math
import os
import posixpath
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from gpu_pca.errors import require
from gpu_pca.io.arrays import anndata
from gpu_pca.io.arrays.chunked import ChunkedSource, Held
from gpu_pca.io.arrays.containers import absence_notes, choose, without_auxiliaries
from gpu_pca.io.arrays.encoding import Encoding, fill_markers, storage_fills, with_coordinates, with_encoding
from gpu_pca.io.fetch.listing import digest_of_files
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location, Url
from gpu_pca.io.fetch.web import WebStore
from gpu_pca.io.source import Source

_MOST_CHUNKS_TO_COUNT = 10_000


def _zarr() -> Any:
    return require("zarr", "zarr", "Reading zarr")


class _ZarrSource(ChunkedSource):
    def fingerprint(self) -> dict[str, str]:
        files = self.access.files
        if not files or files[0].is_file():
            return super().fingerprint()
        # A folder's own time says nothing of chunks that were rewritten.
        return {f"the chunks of {files[0]}": digest_of_files(sorted(files_under(files[0]), key=str))}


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
    """Open an array, or one that is chosen from a group. `url` is that of its store, if that can be listed.

    Both are opened afresh, since consolidated metadata is a copy that is not updated when the arrays change.
    """
    zarr = _zarr()
    store = item.store
    version = item.metadata.zarr_format
    root = store.root if isinstance(store, zarr.storage.LocalStore) else None
    name = name or (str(root / item.path) if root else "the zarr array")
    if root:  # workers may have another current folder
        store = zarr.storage.LocalStore(root.absolute(), read_only=True)
    top = root or url
    with reading(name):
        if not isinstance(item, zarr.Group):
            return _open_source(_open_array(store, item.path, version), name, top)
        # A web server may not list its files, which is what consolidated metadata is for.
        if url or not isinstance(store, zarr.storage.FsspecStore):
            place = zarr.storage.StorePath(store, item.path)
            item = zarr.open_group(place, mode="r", zarr_format=version, use_consolidated=False)
        annotated = anndata.matrix_key(item, dataset, name)
        key = annotated or _choose_array(item, dataset, name)
        member = item[key]
        name = f"{name}:{key}"
        if isinstance(member, zarr.Array):
            member = _open_array(store, member.path, version)
        if not annotated:
            return _open_source(member, name, top)
        source = anndata.open_matrix(
            Held(item), key, name, partial(_open_source, member, name, top), _files(member, top)
        )
        return source.amend(identifiable=isinstance(member, zarr.Array))  # a folder's time says nothing of its chunks


def _files(item: Any, top: Location | None) -> tuple[Location, ...]:
    if isinstance(item.store, _zarr().storage.ZipStore):
        return (item.store.path.absolute(),)
    return (top.absolute() / item.path,) if top else ()


def _open_source(array: Any, name: str, top: Location | None) -> Source:
    """Open an array. `top` is the folder of its store, if that can be listed."""
    source = _ZarrSource(Held(array, array.path), array, array.chunks, name)
    is_costly = source.access.costly or bool(array.compressors) or not isinstance(top, Path)
    source.amend(costly=is_costly, files=_files(array, top))
    if top:
        source.add_notes(*_absence_notes(array, source.access.files[0], name))
    dimensions = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None) or ()
    named = [(one, _array_beside(array, one) if one else None) for one in dimensions]
    return with_encoding(with_coordinates(source, named), zarr_encoding(array))


def _array_beside(array: Any, key: str) -> Any:
    """Open the array of that name in the same group, if there is one."""
    zarr = _zarr()
    store = array.store
    if not array.path and isinstance(store, zarr.storage.LocalStore):  # the user gave the array's own folder
        store = zarr.storage.LocalStore(store.root.parent, read_only=True)
    try:
        return _open_array(store, posixpath.join(posixpath.dirname(array.path), key), array.metadata.zarr_format)
    except (FileNotFoundError, ValueError):
        return None


def _open_array(store: Any, path: str, version: int) -> Any:
    return _zarr().open_array(_zarr().storage.StorePath(store, path), mode="r", zarr_format=version)


def zarr_encoding(array: Any) -> Encoding:
    fills = storage_fills(array.fill_value, array.dtype)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs:
        # In format 2, xarray keeps a variable's _FillValue as the array's own fill value.
        fills = fill_markers(array.fill_value, "the array's _FillValue")
    return Encoding.declared(array.attrs, array.dtype, fills)


def _choose_array(group: Any, wanted: str | None, name: str) -> str:
    array_class = _zarr().Array
    if wanted and isinstance(group.get(wanted), array_class):
        return wanted
    members = {
        key: one for key, one in sorted(dict(group.members(max_depth=None)).items()) if isinstance(one, array_class)
    }
    arrays = {key: (one.shape, one.dtype) for key, one in members.items()}
    return choose(without_auxiliaries(arrays, [one.attrs for one in members.values()], wanted), wanted, name)


def _absence_notes(array: Any, folder: Location, name: str) -> tuple[str, ...]:
    """Count the absent files. Before 3.1.2, zarr's own count sets a count of shards against one of chunks."""
    chunks = (file for file in files_under(folder) if os.path.basename(str(file))[0] in "c0123456789")
    stored = sum(1 for _ in islice(chunks, _MOST_CHUNKS_TO_COUNT + 1))
    if stored > _MOST_CHUNKS_TO_COUNT:
        return ()
    total = math.prod(
        -(-length // step) for length, step in zip(array.shape, array.shards or array.chunks, strict=True)
    )
    unit = "shards" if array.shards else "chunks"
    return absence_notes(name, array, total - stored, total, unit, array.fill_value or 0)


def files_under(top: Location) -> Iterator[str | Url]:
    if isinstance(top, Url):
        return (Url(top.store, key) for key in top.store.under(top.key))
    return (os.path.join(folder, file) for folder, _, files in os.walk(top, followlinks=True) for file in files)

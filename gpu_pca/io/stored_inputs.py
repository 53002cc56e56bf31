"""Inputs as a pickle holds them: plain values and other libraries' objects, and none of our classes.

The kinds and their keys are a stored format. Add to them, but change no meaning.
"""

from pathlib import Path
from typing import Any, cast

import numpy as np

from gpu_pca.arrays import is_instance
from gpu_pca.io.arrays.encoding import decoded
from gpu_pca.io.arrays.hdf5 import choose_dataset, open_hdf5, path_of
from gpu_pca.io.arrays.npy import open_npz
from gpu_pca.io.arrays.objects import as_array, is_container
from gpu_pca.io.arrays.raw import Layout, RawSource, layout_on_disk
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.listing import Listing
from gpu_pca.io.fetch.urls import Url, locate
from gpu_pca.io.source import ReadOptions, Source

StoredInput = dict[str, Any]


def stored_input(item: Any, options: ReadOptions) -> StoredInput:
    """Made when the input is opened. By the time of pickling, its file may be closed or the current folder changed."""
    if isinstance(item, Listing):
        if isinstance(item.root, Url):
            url = item.root / item.files[0] if item.is_file else item.root
            return {**stored_files(item.name, url.address, item.files, item.is_file), "kind": "urls"}
        return stored_files(item.name, item.root, item.files, item.is_file)
    if (is_instance(item, "h5py", "Dataset") or is_instance(item, "h5py", "Group")) and path_of(item):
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
    """Where a memory map lies in its file."""
    place = {"path": str(layout.path), "offset": layout.offset, "shape": layout.shape, "strides": layout.strides}
    return {"kind": "window", **place, "dtype": layout.dtype.str, "writable": writable}


def stored_object(value: Any) -> StoredInput:
    return {"kind": "object", "value": value}


def picklable(stored: StoredInput) -> StoredInput:
    """An object that only lends its memory, or holds an open file, is replaced by its values."""
    value = stored.get("value")
    lends = any(hasattr(type(value), name) for name in ("__dlpack__", "__cuda_array_interface__"))
    if lends or isinstance(value, memoryview) or is_instance(value, "netCDF4", "Variable"):
        return stored_object(as_array(value))
    return stored


def restored_input(stored: StoredInput, options: ReadOptions) -> Any:
    """A listing, a source or an object."""
    kind = stored["kind"]
    if kind == "object":
        return stored["value"]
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
    return decoded(source, options)

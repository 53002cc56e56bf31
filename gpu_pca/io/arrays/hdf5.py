"""HDF5 and netCDF-4 files, and h5py's datasets, as sources."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_pca.errors import InputError
from gpu_pca.io.arrays import hdf5_files, netcdf3
from gpu_pca.io.arrays.chunked import ChunkedSource
from gpu_pca.io.arrays.containers import absence_notes
from gpu_pca.io.arrays.converted import cf_packing
from gpu_pca.io.arrays.coordinates import coordinate_axes
from gpu_pca.io.arrays.hdf5_files import choose_dataset, h5py, open_file, path_of
from gpu_pca.io.arrays.missing import (
    Marker,
    MissingValues,
    checked_for_missing,
    declared_markers,
    netcdf_markers,
    storage_markers,
)
from gpu_pca.io.arrays.raw import Layout, RawSource
from gpu_pca.io.fetch.errors import reading
from gpu_pca.io.fetch.paths import digest_of_files
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Source, checked_dtype, checked_shape


@dataclass(frozen=True)
class _Dataset:
    path: Path | None
    key: str
    filters: frozenset[int]  # those of its sources too, if it is virtual
    held: Any = None  # the caller's open dataset, which stays behind when a block goes to a worker

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise InputError("Workers cannot read an HDF5 dataset that is not in a file on disk. Save it to one.")
        return _Dataset, (self.path, self.key, self.filters)

    @contextmanager
    def open(self) -> Iterator[Any]:
        hdf5_files.load_filters(self.filters, f"{self.path}:{self.key}")
        if self.held or self.path is None:  # a closed dataset is false
            yield self.held
        else:
            with open_file(self.path) as file:
                yield file[self.key]


class _Hdf5Source(ChunkedSource):
    files_behind: tuple[str, ...] = ()  # the sources of a virtual dataset, or external raw storage

    def fingerprint(self) -> dict[str, str]:
        entries = super().fingerprint()
        if self.access.files and self.files_behind:
            entries[f"the files behind {self.access.files[-1].resolve()}"] = digest_of_files(self.files_behind)
        return entries


def open_hdf5(path: Location, name: str, dataset: str | None) -> Source:
    with reading(name), path.open("rb") as file:
        is_classic = re.match(netcdf3.SIGNATURE, file.read(4))
    if is_classic:
        return netcdf3.open_netcdf3(path, name, dataset)
    path = Path(path)
    with reading(name), open_file(path) as file:
        key = choose_dataset(file, dataset, name)
        return _open_dataset(file[key], path, key, f"{name}:{key}")


def from_h5py(item: Any, dataset: str | None) -> Source:
    """A dataset, or a file or group to choose one from."""
    if not item:
        raise InputError("The HDF5 file is closed. Pass its path, or use it inside the `with` block.")
    if not isinstance(item, h5py().Dataset):
        item = item[choose_dataset(item, dataset, item.file.filename)]
    if item.file.mode != "r":
        item.file.flush()
    name = f"{item.file.filename}:{item.name}"
    with reading(name):
        return _open_dataset(item, path_of(item), item.name, name, held=item)


def hdf5_markers(item: Any) -> tuple[Marker, ...]:
    markers = declared_markers(item.attrs, item.dtype)
    if "_NCProperties" in item.file.attrs or "_Netcdf4Coordinates" in item.attrs:
        markers += netcdf_markers(item.attrs, item.dtype)
    return markers + storage_markers(item.fillvalue, item.dtype)


def _open_dataset(item: Any, opened: Path | None, key: str, name: str, held: Any = None) -> Source:
    """`opened` is the file in which `key` is looked up. Behind an external link, another one holds the dataset."""
    checked_shape(item.shape or (), name)
    checked_dtype(item.dtype, name)
    markers, filters, notes = hdf5_markers(item), hdf5_files.filters_of(item), absence_notes_of(item, name)
    files_behind = [file for file, _, _ in item.external or ()]
    for part in hdf5_files.virtual_sources(item, name):
        markers += hdf5_markers(part)
        filters |= hdf5_files.filters_of(part)
        notes += absence_notes_of(part, f"{part.file.filename}:{part.name}")
        files_behind.append(str(Path(part.file.filename).resolve()))
    hdf5_files.load_filters(frozenset(filters), name)

    source: Source
    if layout := _plain_layout(item):
        source = RawSource(layout, name)
    else:
        stored = _Dataset(opened, key, frozenset(filters), held)
        source = _Hdf5Source(stored, item, item.chunks if filters else _plain_chunks(item), name)
        source.amend(
            costly=source.access.costly or bool(filters),
            files=tuple(dict.fromkeys(file for file in (opened, path_of(item)) if file)),
        )
        source.files_behind = tuple(dict.fromkeys(files_behind))
        # HDF5 looks for raw storage in places that depend on how it was built and started.
        source.amend(identifiable=all(Path(file).is_file() for file in files_behind))
    source.add_notes(*dict.fromkeys(notes))
    source.amend(packing=cf_packing(item.attrs, item.dtype))
    if item.file.swmr_mode:
        source.add_notes(f"{name} is still being written. The {len(item):,} rows that it has now are read.")
    source.amend(feature_axes=coordinate_axes([_dimension(axis) for axis in list(item.dims)[1:]], source.sample_shape))
    return checked_for_missing(source, MissingValues(markers))


def _dimension(axis: Any) -> tuple[str | None, Any]:
    """The name and the coordinates of an axis, which HDF5 keeps as a "dimension scale"."""
    try:
        scale = axis[0]
    except (RuntimeError, KeyError, OSError):  # it has none, or was copied from another file without it
        return None, None
    is_placeholder = "not a netCDF variable" in str(scale.attrs.get("NAME"))
    return (scale.name or "").rpartition("/")[2], None if is_placeholder else scale


def _plain_layout(item: Any) -> Layout | None:
    """Values that lie in the file as in an array are read directly: by columns too, and past h5py's one lock."""
    path = path_of(item)
    offset = item.id.get_offset() if item.id.get_storage_size() and not item.external else None
    if path and offset is not None and item.id.get_type() == h5py().h5t.py_create(item.dtype):
        return Layout(path, offset, item.shape, item.dtype)
    return None


def _plain_chunks(item: Any) -> tuple[int, ...] | None:
    """An uncompressed chunk that is too large for the cache can be read a few rows at a time."""
    if not item.chunks:
        return None
    rows, *rest = item.chunks
    return (max(1, min(rows, hdf5_files.CACHE_BYTES // (math.prod(rest) * item.dtype.itemsize))), *rest)


def absence_notes_of(item: Any, name: str) -> tuple[str, ...]:
    if item.chunks:
        total = math.prod(-(-length // chunk) for length, chunk in zip(item.shape, item.chunks, strict=True))
        return absence_notes(name, item, total - item.id.get_num_chunks(), total, "chunks", item.fillvalue)
    total = math.prod(item.shape)
    stored = total if item.id.get_storage_size() else 0
    if item.is_virtual:
        stored = hdf5_files.mapped_values(item)
    return absence_notes(name, item, total - stored, total, "values", item.fillvalue)

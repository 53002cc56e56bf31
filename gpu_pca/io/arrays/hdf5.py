"""HDF5 and netCDF-4 files, and h5py's datasets, read through links, filters and virtual datasets."""

import math
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from gpu_pca.errors import InputError, require
from gpu_pca.io.arrays import anndata, netcdf3
from gpu_pca.io.arrays.chunked import ChunkedSource
from gpu_pca.io.arrays.containers import absence_notes, choose, without_auxiliaries
from gpu_pca.io.arrays.encoding import (
    Encoding,
    joint_encoding,
    meaningful,
    netcdf_fills,
    storage_fills,
    with_coordinates,
    with_encoding,
)
from gpu_pca.io.arrays.raw import RawSource
from gpu_pca.io.fetch.listing import digest_of_files
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout
from gpu_pca.io.source import Schema, Source
from gpu_pca.sizes import MIB

# Without a cache, HDF5 makes a system call for each row of each uncompressed chunk that it reads.
CACHE_BYTES = 4 * MIB


@dataclass(frozen=True)
class _Dataset:
    path: Path | None
    key: str
    filters: frozenset[int]  # those of its sources too, if it is virtual
    held: Any = None  # the caller's open dataset or group, which stays behind when a block goes to a worker

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise InputError("Workers cannot read an HDF5 dataset that is not in a file on disk. Save it to one.")
        return _Dataset, (self.path, self.key, self.filters)

    @contextmanager
    def open(self) -> Iterator[Any]:
        load_filters(self.filters, f"{self.path}:{self.key}")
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
        return _open_member(file, path, dataset, name)


def from_h5py(item: Any, dataset: str | None) -> Source:
    """Open a dataset, or one that is chosen from a file or group."""
    if not item:
        raise InputError("The HDF5 file is closed. Pass its path, or use it inside the `with` block.")
    if item.file.mode != "r":
        item.file.flush()
    with reading(name := item.file.filename):
        if isinstance(item, h5py().Dataset):
            return _open_dataset(item, path_of(item), item.name, f"{name}:{item.name}", held=True)
        return _open_member(item, path_of(item), dataset, name, held=True)


def hdf5_encoding(item: Any) -> Encoding:
    attributes = meaningful(item.attrs)
    is_netcdf = "_Netcdf4Coordinates" in item.attrs or "_NCProperties" in item.file.attrs
    fills = netcdf_fills(attributes, item.dtype) if is_netcdf else ()
    return Encoding.declared(attributes, item.dtype, fills + storage_fills(item.fillvalue, item.dtype))


def _open_member(group: Any, path: Path | None, wanted: str | None, name: str, held: bool = False) -> Source:
    annotated = anndata.matrix_key(group, wanted, name)
    key = annotated or _choose_plain(group, wanted, name)
    open_dense = partial(_open_dataset, group[key], path, posixpath.join(group.name, key), f"{name}:{key}", held)
    if not annotated:
        return open_dense()
    members = (item for _, item in _members(group, "", {group}) if isinstance(item, h5py().Dataset))
    stored = _Dataset(path, group.name, frozenset().union(*map(filters_of, members)), group if held else None)
    return anndata.open_matrix(stored, key, f"{name}:{key}", open_dense, (path,) if path else ())


def _open_dataset(item: Any, opened: Path | None, key: str, name: str, held: bool) -> Source:
    """Open the dataset that `key` names in the file `opened`. Behind an external link, another file holds it."""
    Schema.of_array(name, item.shape or (), item.dtype)  # refuses what is not rows of numbers
    filters = filters_of(item)
    notes = absence_notes_of(item, name)
    files_behind = [file for file, _, _ in item.external or ()]
    encodings = []
    for part in virtual_sources(item, name):
        encodings.append(hdf5_encoding(part))
        filters |= filters_of(part)
        notes += absence_notes_of(part, f"{part.file.filename}:{part.name}")
        files_behind.append(str(Path(part.file.filename).resolve()))
    load_filters(frozenset(filters), name)
    own = hdf5_encoding(item)
    behind = joint_encoding(encodings, name)
    encoding = replace(own, markers=own.markers + behind.markers, packing=own.packing or behind.packing)

    source: Source
    if layout := _plain_layout(item):
        source = RawSource(layout, name)
    else:
        stored = _Dataset(opened, key, frozenset(filters), item if held else None)
        source = _Hdf5Source(stored, item, item.chunks if filters else _plain_chunks(item), name)
        source.files_behind = tuple(dict.fromkeys(files_behind))
        source.amend(
            costly=source.access.costly or bool(filters),
            files=tuple(dict.fromkeys(file for file in (opened, path_of(item)) if file)),
            # HDF5 looks for raw storage in places that depend on how it was built and started.
            identifiable=all(Path(file).is_file() for file in files_behind),
        )
    source.add_notes(*dict.fromkeys(notes))
    if item.file.swmr_mode:
        source.amend(is_growing=True)
        source.add_notes(f"{name} is still being written. The {len(item):,} rows that it has now are read.")
    return with_encoding(with_coordinates(source, [_dimension(axis) for axis in item.dims]), encoding)


def _dimension(axis: Any) -> tuple[str | None, Any]:
    """Return the name and the coordinates of an axis, which HDF5 keeps as a "dimension scale"."""
    try:
        scale = axis[0]
    except (RuntimeError, KeyError, OSError):  # it has none, or was copied from another file without it
        return None, None
    is_placeholder = "not a netCDF variable" in str(scale.attrs.get("NAME"))
    return (scale.name or "").rpartition("/")[2], None if is_placeholder else scale


def _plain_layout(item: Any) -> Layout | None:
    """Locate values that lie in the file as in an array, to be read by columns too, and past h5py's one lock."""
    path = path_of(item)
    offset = item.id.get_offset() if item.id.get_storage_size() and not item.external else None
    if path and offset is not None and item.id.get_type() == h5py().h5t.py_create(item.dtype):
        return Layout(path, offset, item.shape, item.dtype)
    return None


def _plain_chunks(item: Any) -> tuple[int, ...] | None:
    """Shorten an uncompressed chunk that is too large for the cache, since it can be read a few rows at a time."""
    if not item.chunks:
        return None
    rows, *rest = item.chunks
    return (max(1, min(rows, CACHE_BYTES // (math.prod(rest) * item.dtype.itemsize))), *rest)


def absence_notes_of(item: Any, name: str) -> tuple[str, ...]:
    if item.chunks:
        total = math.prod(-(-length // chunk) for length, chunk in zip(item.shape, item.chunks, strict=True))
        return absence_notes(name, item, total - item.id.get_num_chunks(), total, "chunks", item.fillvalue)
    total = math.prod(item.shape)
    stored = total if item.id.get_storage_size() else 0
    if item.is_virtual:
        stored = mapped_values(item)
    return absence_notes(name, item, total - stored, total, "values", item.fillvalue)


def h5py() -> Any:
    return require("h5py", "hdf5", "Reading HDF5")


def open_file(path: Path) -> Any:
    """Open a file without a lock, since locks fail on many cluster file systems."""
    failures = []
    # HDF5 opens a file that this process holds already only with the same settings, and one with a live
    # single writer (SWMR) only as its reader.
    for locking, swmr in ((False, False), (None, False), (False, True), (None, True)):
        try:
            return h5py().File(path, "r", locking=locking, swmr=swmr, rdcc_nbytes=CACHE_BYTES)
        except OSError as error:
            failures.append(error)
    if not _is_being_written(path):
        raise failures[0]
    raise InputError(
        f"{path} is open for writing in another program, or that program was killed. Close it there, or have it "
        "write in SWMR mode. If it was killed, run HDF5's `h5clear -s` on the file."
    ) from failures[0]


def _is_being_written(path: Path) -> bool:
    """Read the flags that a writer sets in a superblock of version 3, for which HDF5's error has no code."""
    with path.open("rb") as file:
        start = file.read(12)
    return len(start) == 12 and start.startswith(b"\x89HDF\r\n\x1a\n\x03") and start[11] != 0


def path_of(item: Any) -> Path | None:
    """Return the file that holds a dataset, unless it is not on disk or its name has come to mean another."""
    file = item.file
    path = Path(file.filename).absolute()
    if file.driver != "sec2" or not path.is_file():
        return None
    return path if os.path.samestat(path.stat(), os.fstat(file.id.get_vfd_handle())) else None


def choose_dataset(group: Any, wanted: str | None, name: str) -> str:
    return anndata.matrix_key(group, wanted, name) or _choose_plain(group, wanted, name)


def _choose_plain(group: Any, wanted: str | None, name: str) -> str:
    if wanted and isinstance(group.get(wanted), h5py().Dataset):
        return wanted
    arrays = {}
    attributes = []
    for key, item in _members(group, "", {group}):
        if isinstance(item, h5py().Dataset):
            arrays[key] = (item.shape or (), item.dtype)
            attributes.append(item.attrs)
        elif wanted is None and "OCTAVE_NEW_FORMAT" in getattr(item, "attrs", ()):
            raise InputError(f"Octave wrote {name}, and stored its arrays with their axes reversed. Save it with -v7.")
        elif isinstance(item, h5py().SoftLink | h5py().ExternalLink) and (wanted or key).strip("/") == key:
            # It may have led to the data, so another array must not be chosen in its place.
            target = f"{item.filename}:{item.path}" if isinstance(item, h5py().ExternalLink) else item.path
            raise InputError(
                f"{name}:{key} is a link to {target}, which cannot be opened. Put that back, or choose another "
                "array with --dataset NAME (dataset=)."
            )
    return choose(without_auxiliaries(arrays, attributes, wanted), wanted, name)


def _members(group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object below a group once, and each broken link. h5py's own walk follows no soft or external link."""
    for key in group:
        item = group.get(key)
        if item is None:
            yield f"{prefix}{key}", group.get(key, getlink=True)
        elif item not in seen:
            seen.add(item)
            yield f"{prefix}{key}", item
            if isinstance(item, h5py().Group):
                yield from _members(item, f"{prefix}{key}/", seen)


def filters_of(item: Any) -> set[int]:
    settings = item.id.get_create_plist()
    return {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}


def load_filters(codes: frozenset[int], name: str) -> None:
    """Give HDF5 the filters that it lacks, such as Blosc, LZ4 and Zstandard, by importing hdf5plugin."""
    is_available = h5py().h5z.filter_avail
    if not all(map(is_available, codes)):
        require("hdf5plugin", "hdf5", f"The compression of {name}")
    if unknown := [code for code in codes if not is_available(code)]:
        raise InputError(
            f"{name} is compressed with HDF5 filter {unknown[0]}, which is not installed. Set HDF5_PLUGIN_PATH "
            "to the folder of that plugin, or write the data again with gzip compression."
        )


def virtual_sources(item: Any, name: str, above: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the datasets that a virtual one takes its values from, at any depth, each open while it is looked at.

    HDF5 reads an absent source as the fill value without complaint, so that is refused here.
    """
    if not item.is_virtual:
        return
    if item in above:
        raise InputError(f"{name} is a virtual dataset that takes its values from itself. Write it again.")
    for file_name, key, selection in _mappings(item):
        with _source_dataset(item, file_name, key, name) as source:
            if not _lies_within(selection, source.shape):
                raise InputError(
                    f"{name} takes more values from {file_name}:{key} than its shape {source.shape} holds. "
                    "Finish writing that dataset, or make the virtual one again."
                )
            yield source
            yield from virtual_sources(source, name, (*above, item))


def _mappings(item: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the file, dataset and selection of each source. A name with %b stands for a numbered series."""
    for _, file_name, key, selection in item.virtual_sources():
        if "%b" not in file_name + key:
            yield file_name.replace("%%", "%"), key.replace("%%", "%"), selection
            continue
        for number in count():  # the series, and the virtual dataset with it, ends at the first that is absent
            numbered_file, numbered_key = (text.replace("%b", str(number)) for text in (file_name, key))
            try:
                with _source_dataset(item, numbered_file, numbered_key, ""):
                    pass
            except InputError:
                break
            yield numbered_file, numbered_key, selection


@contextmanager
def _source_dataset(item: Any, file_name: str, key: str, name: str) -> Iterator[Any]:
    folder = Path(item.file.filename).absolute().parent
    path = None if file_name == "." else _find_source(Path(file_name), folder)
    if path is None and file_name != ".":
        raise InputError(f"{name} takes its values from {file_name}, which is missing. Put that file in {folder}.")
    with nullcontext(item.file) if path is None else open_file(path) as file:
        if not isinstance(source := file.get(key), h5py().Dataset):
            raise InputError(
                f"{name} takes its values from the dataset {key} of {file.filename}, which has none of that name. "
                "Put back the file that has it, or make the virtual dataset again."
            )
        yield source


def _find_source(given: Path, folder: Path) -> Path | None:
    """Search as HDF5 does: an absolute path, then under each prefix, beside the file, and in the current folder."""
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(folder)).split(os.pathsep)
    relative = Path(given.name) if given.is_absolute() else given
    places = [Path(prefix, relative) for prefix in prefixes if prefix] + [folder / relative, relative.absolute()]
    if given.is_absolute():
        places.insert(0, given)
    return next((place for place in places if place.is_file()), None)


def _lies_within(selection: Any, shape: tuple[int, ...]) -> bool:
    h5s = h5py().h5s
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or _is_unlimited(selection):
        return True
    last = selection.get_select_bounds()[1]
    return len(last) == len(shape) and all(index < length for index, length in zip(last, shape, strict=True))


def mapped_values(item: Any) -> int:
    """Bound how many values of a virtual dataset come from a source."""
    places = [source.vspace for source in item.virtual_sources()]
    if any(map(_is_unlimited, places)):
        return math.prod(item.shape)
    return sum(place.get_select_npoints() for place in places)


def _is_unlimited(selection: Any) -> bool:
    h5s = h5py().h5s
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return False
    return any(h5s.UNLIMITED in lengths for lengths in selection.get_regular_hyperslab())

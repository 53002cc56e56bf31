"""MATLAB files: up to -v7 through SciPy, and -v7.3, which is HDF5 with every array's axes reversed."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpu_pca.arrays import DOUBLE, Array, DType, lazy_spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.chunked import ChunkedSource
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.hdf5 import absence_notes_of, h5py, open_file
from gpu_pca.io.arrays.sparse import Compressed, checked_sides, entries_by_column, sorted_source
from gpu_pca.io.fetch.streams import reading
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Access, Batch, Block, LoadedBlock, Schema, Source, checked_dtype
from gpu_pca.sizes import MIB, format_size

# The format's own limit for one variable, before -v7.3.
MAX_VARIABLE_BYTES = 2**32
_HEADER_BYTES = 128
# A variable's name, shape and class lie within so many of its bytes.
_DESCRIPTION_BYTES = 4096
# SciPy unpacks this much of a variable at a time, and holds it beside the result.
_UNPACKED_AT_ONCE = 128 * MIB
_CLASSES = {"double": DOUBLE, "single": np.dtype(np.float32), "logical": np.dtype(bool), "sparse": DOUBLE} | {
    f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NOT_NUMBERS: DType = np.dtype(object)


def open_matlab(path: Location, name: str, dataset: str | None) -> Source:
    from scipy.io import matlab

    with reading(name), path.open("rb") as file:
        version, _ = matlab.matfile_version(file)
        if version == 2:
            return _open_hdf5(Path(path), name, dataset)
        variables = _variables(file, path.stat().st_size) if version == 1 else matlab.whosmat(file)
        listed = {key: (shape, kind) for key, shape, kind in variables if key != "__function_workspace__"}
        arrays = {key: (shape, _CLASSES.get(kind, _NOT_NUMBERS)) for key, (shape, kind) in listed.items()}
        structs = [key for key, (_, kind) in listed.items() if kind == "struct"]
        wanted = dataset.replace(".", "/").partition("/")[0] if dataset else None
        if wanted in structs or (structs and not wanted and not _matrices(arrays)):
            raise InputError(
                f"{name} has its arrays in the struct {wanted or structs[0]}. Save its fields, with "
                f"save(file, '-struct', '{wanted or structs[0]}'), or save the file with -v7.3."
            )
        key = _choose(arrays, dataset, name)
        shape, dtype = arrays[key]
        name = f"{name}:{key}"
        if listed[key][1] == "sparse":
            sides = checked_sides(shape, name)
            matrix = _load(file, key, name).tocsc()
            entries = entries_by_column(Compressed(matrix.data, matrix.indices, matrix.indptr), sides[1])
            return sorted_source(entries, sides, dtype, path, name).amend(window=key)
        return _Variable(path, key, shape, dtype, name).amend(window=key)


def _variables(file: IO[bytes], size: int) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """List the name, shape and class of each variable, from the length with which each begins.

    SciPy is asked about one at a time. It would stop at an object, and would say nothing of a cut file.
    """
    from scipy.io import whosmat

    file.seek(0)
    header = file.read(_HEADER_BYTES)
    tag = struct.Struct("<4xI" if header.endswith(b"IM") else ">4xI")
    position = _HEADER_BYTES
    while position < size:
        file.seek(position)
        start = file.read(_DESCRIPTION_BYTES)
        length = tag.size + tag.unpack_from(start.ljust(tag.size))[0]
        if position + length > size:
            raise ValueError(f"it ends within a variable, after {size:,} bytes")
        try:
            yield from whosmat(io.BytesIO(header + start[:length]))
        except TypeError:  # a table, a string or a date, for which SciPy finds no shape
            yield f"an object at byte {position}", (), "object"
        position += length


def _matrices(arrays: dict[str, tuple[tuple[int, ...], DType]]) -> list[str]:
    """Name the numeric arrays but for scalars and vectors, which in MATLAB have two axes too."""
    return [
        key for key, (shape, dtype) in arrays.items() if dtype != _NOT_NUMBERS and 0 < max(shape) < math.prod(shape)
    ]


def _choose(arrays: dict[str, tuple[tuple[int, ...], DType]], dataset: str | None, name: str) -> str:
    if dataset is None and (matrices := _matrices(arrays)):
        arrays = {key: arrays[key] for key in matrices}
    if dataset is None and arrays and all(dtype == _NOT_NUMBERS for _, dtype in arrays.values()):
        dataset = next(iter(arrays))  # which is refused below, with the remedy
    key = choose(arrays, dataset and dataset.replace(".", "/"), name)
    if arrays[key][1] == _NOT_NUMBERS:
        raise InputError(f"{name}:{key} is not an array of real numbers. Convert it, as with cell2mat or table2array.")
    return key


def _load(file: IO[bytes], key: str, name: str) -> Any:
    """Load a variable in its stored type: MATLAB keeps doubles that are small whole numbers as bytes."""
    from scipy.io import loadmat

    values = loadmat(file, variable_names=[key])[key]
    checked_dtype(values.dtype, name)
    return values


class _Variable(Source):
    """SciPy reads only whole variables. The planner is told so, and refuses a job that has no room for it."""

    def __init__(self, path: Location, key: str, shape: tuple[int, ...], dtype: DType, name: str) -> None:
        super().__init__(Schema.of_array(name, shape, dtype), Access((path,), costly=True, sequential=True))
        self.key = key
        if (size := math.prod(shape) * dtype.itemsize) > MAX_VARIABLE_BYTES:
            raise InputError(
                f"{name} has shape {shape}, which is {format_size(size)}, and the limit is "
                f"{MAX_VARIABLE_BYTES >> 30} GiB. Save it with -v7.3."
            )
        self.amend(read_overhead=size + min(2 * size, _UNPACKED_AT_ONCE))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        with reading(self.name), self.access.files[0].open("rb") as file:
            values = _load(file, self.key, self.name)
        for rows in lazy_spans(values.shape[0], max_rows):
            # SciPy lists a sparse logical matrix as a dense one.
            part = values[rows] if isinstance(values, np.ndarray) else values[rows].toarray()
            yield LoadedBlock(Batch(np.array(part, self.dtype, order="C").reshape(len(part), -1)))


def _open_hdf5(path: Path, name: str, dataset: str | None) -> Source:
    with open_file(path) as file:
        items = dict(_hdf5_variables(file, ""))
        arrays = {key: _described(item) for key, item in items.items()}
        key = _choose(arrays, dataset, name)
        item = items[key]
        shape, dtype = arrays[key]
        name = f"{name}:{key}"
        if isinstance(item, h5py().Group):
            sides = checked_sides(shape, name)
            entries = entries_by_column(Compressed(item["data"], item["ir"], item["jc"]), sides[1])
            return sorted_source(entries, sides, dtype, path, name).amend(window=key)
        source = ChunkedSource(_Stored(path, key), _Reversed(item), item.chunks and item.chunks[::-1], name)
        source.amend(files=(path,), costly=True, notes=absence_notes_of(item, name))
        return source


def _hdf5_variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the variables, and the fields of structs. MATLAB keeps the contents of cells in groups named with a #."""
    for key, item in group.items():
        if isinstance(item, h5py().Dataset) or "MATLAB_sparse" in item.attrs:
            yield prefix + key, item
        elif not key.startswith("#"):
            yield from _hdf5_variables(item, f"{prefix}{key}/")


def _described(item: Any) -> tuple[tuple[int, ...], DType]:
    values = item.get("data") if isinstance(item, h5py().Group) else item
    shape = item.shape[::-1] if values is item else (int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1)
    kind = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
    is_real = kind in _CLASSES and values is not None and values.dtype.kind in "biuf"
    return shape, values.dtype if is_real and not item.attrs.get("MATLAB_empty") else _NOT_NUMBERS


class _Reversed:
    """An HDF5 dataset with its axes in MATLAB's order."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.shape = item.shape[::-1]
        self.dtype = item.dtype

    def __getitem__(self, place: tuple[slice, ...]) -> Array:
        return self.item[place[::-1]].T


@dataclass(frozen=True)
class _Stored:
    path: Path
    key: str

    @contextmanager
    def open(self) -> Iterator[_Reversed]:
        with open_file(self.path) as file:
            yield _Reversed(file[self.key])

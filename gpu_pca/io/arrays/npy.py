""".npy and .npz files, SciPy's sparse ones included. Only headers are parsed, so nothing is ever unpickled."""

import io
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from gpu_pca.arrays import Array, DType, lazy_spans
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.containers import choose
from gpu_pca.io.arrays.raw import StreamSource, open_layout
from gpu_pca.io.arrays.sparse import (
    PIECE,
    Compressed,
    ScratchCsrSource,
    checked_sides,
    entries_by_column,
    sorted_source,
)
from gpu_pca.io.fetch.streams import open_zip_member, reading, zip_members, zip_offset
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.layout import Layout, fortran_strides, possible_shape
from gpu_pca.io.source import Source, checked_dtype
from gpu_pca.scratch import ScratchArray

_MAX_HEADER_BYTES = 1 << 16


def npy_layout(path: Location, name: str) -> Layout:
    with reading(name), path.open("rb") as file:
        return _read_header(file, path)


def open_npz(path: Location, name: str, dataset: str | None) -> Source:
    with reading(name):
        members = {
            member.filename.removesuffix(".npy"): member
            for member in zip_members(path, name)
            if member.filename.endswith(".npy")
        }
        layouts = {}
        for key, member in members.items():
            with open_zip_member(path, member) as stream:
                layouts[key] = _read_header(stream, path)
        if dataset is None and is_sparse_npz(layouts):
            return open_sparse_npz(layouts, lambda key: open_zip_member(path, members[key]), name)
        key = choose({key: (one.shape, one.dtype) for key, one in layouts.items()}, dataset, name)
        member = members[key]
        layout = layouts[key]
        name = f"{name}:{key}"
        if member.file_size < layout.end and not layout.dtype.hasobject:
            raise InputError(f"{name} is shorter than its header says. Write it again.")
        if member.compress_type != zipfile.ZIP_STORED:
            return StreamSource(layout, partial(open_zip_member, path, member), name)
        with path.open("rb") as file:
            return open_layout(replace(layout, offset=zip_offset(file, member) + layout.offset), name)


def _read_header(file: IO[bytes], path: Location) -> Layout:
    major, _ = npy_format.read_magic(file)
    length = file.read(2 if major == 1 else 4)
    header = length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
    shape, fortran, dtype = _parse(major, header)
    strides = fortran_strides(shape, dtype) if fortran else None
    return Layout(path, npy_format.MAGIC_LEN + len(header), possible_shape(shape), dtype, strides)


@lru_cache(maxsize=256)  # shards mostly share a header, and parsing takes longer than reading
def _parse(major: int, header: bytes) -> tuple[tuple[int, ...], bool, DType]:
    # Version 3 differs from 2 only in the encoding of field names, which arrays of numbers lack.
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    try:
        return parse(io.BytesIO(header))
    except MemoryError as error:  # how Python's parser says that an expression is nested too deeply
        raise ValueError("its header is not valid") from error


def is_sparse_npz(layouts: Mapping[str, Layout]) -> bool:
    return layouts.keys() >= {"format", "shape", "data"} and layouts["format"].dtype.kind in "SU"


def open_sparse_npz(
    layouts: Mapping[str, Layout], open_member: Callable[[str], AbstractContextManager[IO[bytes]]], name: str
) -> Source:
    """Unpack the vectors into scratch files, since `scipy.sparse.load_npz` would hold the whole matrix."""

    def pieces(key: str) -> Iterator[Array]:
        layout = layouts[key]
        with open_member(key) as stream:
            stream.read(layout.offset)
            for part in lazy_spans(int(np.prod(layout.shape)), PIECE):
                count = part.stop - part.start
                yield np.frombuffer(stream.read(count * layout.dtype.itemsize), layout.dtype, count)

    def vector(key: str) -> ScratchArray:
        return ScratchArray.lasting(layouts[key].dtype, pieces(key))

    kind = str(next(pieces("format")).astype(str)[0])
    shape = checked_sides(next(pieces("shape")), name)
    path = layouts["data"].path
    dtype = layouts["data"].dtype
    checked_dtype(dtype, name)
    if kind == "coo" and "row" in layouts:
        return sorted_source(zip(*map(pieces, ("row", "col", "data")), strict=True), shape, dtype, path, name)
    if kind not in ("csr", "csc"):
        raise InputError(f"{name} holds a {kind.upper()} matrix. Save it as CSR: save_npz(path, matrix.tocsr()).")
    vectors = Compressed(*map(vector, Compressed._fields))
    if kind == "csr":
        return ScratchCsrSource(vectors, shape, path, name)
    return sorted_source(entries_by_column(vectors, shape[1]), shape, dtype, path, name)

"""Matrix Market files, which list the entries of a sparse matrix as text."""

import io
from collections.abc import Iterator
from typing import IO

import numpy as np

from gpu_pca.arrays import DOUBLE, DType
from gpu_pca.errors import InputError
from gpu_pca.io.arrays.sparse import (
    Entries,
    checked_sides,
    sorted_source,
)
from gpu_pca.io.fetch.streams import open_decompressed
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.source import Source
from gpu_pca.sizes import MIB

_TEXT_BYTES = 2 * MIB


def open_matrix_market(path: Location, name: str, _dataset: str | None) -> Source:
    from scipy.io import mminfo

    with open_decompressed(path) as stream:
        banner = line = _line(stream)
        while line.isspace() or line.lstrip().startswith(b"%"):
            line = _line(stream)
        *sides, count, layout, field, symmetry = mminfo(io.BytesIO(banner + line))
        shape = checked_sides(sides, name)
        if layout != "coordinate":
            raise InputError(f"{name} lists a dense matrix. Convert it: numpy.save(new_path, scipy.io.mmread(path)).")
        dtype = {"integer": np.dtype(np.int64), "complex": np.dtype(complex)}.get(field, DOUBLE)
        entries = _market_entries(stream, None if field == "pattern" else dtype, count)
        if symmetry != "general":
            entries = _mirrored(entries, -1 if symmetry == "skew-symmetric" else 1)
        return sorted_source(entries, shape, dtype, path, name)


def _market_entries(stream: IO[bytes], dtype: DType | None, declared: int) -> Iterator[Entries]:
    """Parse the entries in pieces. `scipy.io.mmread` holds the whole matrix, and reads "2,5" as 2."""
    fields = [("row", np.int64), ("column", np.int64), *([] if dtype is None else [("value", dtype)])]
    found = 0
    while text := stream.read(_TEXT_BYTES) + _line(stream):
        if text.isspace():
            continue
        try:
            piece = np.loadtxt(io.BytesIO(text), fields, comments="%", ndmin=1)
        except ValueError as error:  # whose row counts from the start of the piece
            raise ValueError(f"after {found:,} entries, {str(error).partition(';')[0].rstrip('.')}") from error
        found += len(piece)
        yield piece["row"] - 1, piece["column"] - 1, np.ones(len(piece)) if dtype is None else piece["value"]
    if found != declared:
        raise ValueError(f"its header calls for {declared:,} entries and it has {found:,}")


def _mirrored(entries: Iterator[Entries], sign: int) -> Iterator[Entries]:
    """Add the other triangle, which a symmetric matrix does not list."""
    for rows, columns, values in entries:
        yield rows, columns, values
        off_diagonal = rows != columns
        yield columns[off_diagonal], rows[off_diagonal], sign * values[off_diagonal]


def _line(stream: IO[bytes]) -> bytes:
    return stream.readline(_TEXT_BYTES)

"""Scores and reconstructed rows, streamed to .npy, .csv or .parquet."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import DTypeLike

from gpu_pca.arrays import Array, DType
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.grids.cut import box_of, box_runs
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.io.recognition import marked_npy_header
from gpu_pca.io.row_labels import GridTracker, LabelTypes


class RowWriter(Protocol):
    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        """Append rows. `labels` holds a text for each row, under each label name."""

    def finish(self) -> None:
        """Write what was held back."""


def check_list_column(name: str | None, path: Location | None) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise InputError(f'list_column={name!r} must be the name to give the column, such as "embedding".')
    if name and not (path and path.suffix.lower() == ".parquet"):
        raise InputError("A list column is for scores in Parquet. Write them to a .parquet file.")


def check_rows_path(path: Location) -> None:
    """Refuse, before any work is done, a format that cannot be written."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".csv", ".parquet"):
        raise InputError(f"Cannot tell what format to write {path} in. End its name in .npy, .csv or .parquet.")


@contextmanager
def open_rows(
    path: Location,
    column_names: Sequence[str],
    dtype: DTypeLike,
    label_names: Sequence[str],
    sample_shape: tuple[int, ...] | None = None,
    flags: Sequence[str] = (),
    label_types: LabelTypes | None = None,
    list_column: str | None = None,
    last_labels: Sequence[str] = (),
    signature: Sequence[float] | None = None,
) -> Iterator[RowWriter]:
    """Yield a writer whose file appears when the block ends without an error. An .npy file holds no labels.

    `sample_shape` is given for reconstructed rows. A table has the columns named in `flags` as booleans, and the
    labels in `last_labels` after the numbers. In Parquet, `list_column` names one column of lists that holds them all,
    and the `signature` of a model is kept with its scores.
    """
    check_rows_path(path)
    suffix, stored = path.suffix.lower(), np.dtype(dtype)
    with atomic_path(path) as partial, partial.open("wb") as file, ExitStack() as cleanup:
        writer: RowWriter
        if suffix == ".npy":
            writer = _NpyWriter(file, stored, sample_shape or (len(column_names),))
        else:
            from gpu_pca.io.outputs.tables import CsvWriter, OutputColumns, ParquetWriter

            columns = OutputColumns(label_names, column_names, last_labels, stored, flags, list_column)
            if suffix == ".csv":
                writer = CsvWriter(file, columns, marked=sample_shape is not None)
            else:
                writer = ParquetWriter(file, columns, label_types or {}, signature)
            cleanup.callback(writer.close)
        yield writer
        writer.finish()


class _NpyWriter:
    def __init__(self, file: BinaryIO, dtype: DType, sample_shape: tuple[int, ...]) -> None:
        self.file = file
        self.dtype = dtype
        self.sample_shape = sample_shape
        self.n_rows = 0
        self.header_bytes = 0
        self.grid = GridTracker()

    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        self.grid.add(labels)
        if not self.file.tell():
            self._write_header()
        self.file.write(np.ascontiguousarray(values, self.dtype).reshape(-1).data)
        self.n_rows += len(values)

    def finish(self) -> None:
        self.file.seek(0)
        self._write_header()

    def _write_header(self) -> None:
        shape = (*self.grid.shape(self.n_rows), *self.sample_shape)
        self.header_bytes = self.file.write(npy_header(shape, self.dtype, self.header_bytes))


def npy_header(shape: tuple[int, ...], dtype: DType, least_bytes: int = 0) -> bytes:
    """Return a header, padded so that its first axis can grow in place. With `least_bytes`, it may lose axes."""
    fields = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(plain := io.BytesIO(), fields)
    magic, text = plain.getvalue()[:8], plain.getvalue()[10:-1].ljust(least_bytes - 11) + b"\n"
    return marked_npy_header(magic + len(text).to_bytes(2, "little") + text)


class AxisWriter:
    """Writes an .npy file of `shape`, whose rows lie along every axis but one."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], axis: int, dtype: DType) -> None:
        self.file = file
        self.shape = shape
        self.axis = axis
        self.dtype = dtype
        self.offset = file.write(npy_header(shape, dtype))
        self.grid = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        self.n_rows = 0

    def write(self, values: Array, labels: object = None) -> None:
        first, width, inner = self.n_rows, self.shape[self.axis], self.grid[1]
        self.n_rows += len(values)
        for rows in box_runs(self.grid, len(values), first, self.n_rows):
            outer, along = box_of(self.grid, rows)
            box = values[rows.start - first : rows.stop - first].reshape(-1, along.stop - along.start, width)
            box = np.ascontiguousarray(box.transpose(0, 2, 1), self.dtype)
            for feature, line in enumerate([box] if box.shape[2] == inner else box[0]):
                item = (outer.start * width + feature) * inner + along.start
                self.file.seek(self.offset + item * self.dtype.itemsize)
                self.file.write(line.reshape(-1).data)

    def finish(self) -> None:
        """Correct the header, since skipped images leave the first axis shorter than it was thought to be."""
        if self.axis:
            self.file.seek(0)
            count = self.n_rows * self.shape[self.axis] // math.prod(self.shape[1:])
            self.file.write(npy_header((count, *self.shape[1:]), self.dtype, self.offset))

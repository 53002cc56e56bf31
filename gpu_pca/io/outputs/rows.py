"""Scores and reconstructed rows, streamed to .npy, .csv or .parquet."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from gpu_pca.arrays import Array, DType, spans
from gpu_pca.errors import InputError
from gpu_pca.io.fetch.urls import Location
from gpu_pca.io.outputs.atomic import atomic_path
from gpu_pca.io.outputs.recognition import marked_csv_line, marked_npy_header
from gpu_pca.io.row_labels import GridTracker, LabelTypes

_VALUES_FORMATTED_AT_ONCE = 1 << 15
# A negative number is the one text with such a start that a spreadsheet does not evaluate.
_FORMULA = re.compile(r"[\t\r]|\s*(?!-[0-9.]+\Z)[-+=@－＋＝＠]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')


class RowWriter(ABC):
    @abstractmethod
    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        """Append rows. `labels` holds a text for each row, under each label name."""

    @abstractmethod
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
    flags: int = 0,
    label_types: LabelTypes | None = None,
    list_column: str | None = None,
) -> Iterator[RowWriter]:
    """A writer whose file appears when the block ends without an error. An .npy file holds no labels.

    `sample_shape` is given for reconstructed rows. A table has its last `flags` columns as booleans. In Parquet,
    `list_column` names one column of lists that takes the place of them all.
    """
    check_rows_path(path)
    suffix, stored = path.suffix.lower(), np.dtype(dtype)
    with atomic_path(path) as partial, partial.open("wb") as file, ExitStack() as cleanup:
        writer: RowWriter
        if suffix == ".npy":
            writer = _NpyWriter(file, stored, sample_shape or (len(column_names),))
        elif suffix == ".csv":
            writer = _CsvWriter(file, stored, column_names, label_names, sample_shape is not None, flags)
        else:
            from gpu_pca.io.outputs.parquet import ParquetWriter

            labels = {name: (label_types or {}).get(name) for name in label_names}
            writer = ParquetWriter(file, stored, column_names, labels, flags, list_column)
            cleanup.callback(writer.close)
        yield writer
        writer.finish()


class _NpyWriter(RowWriter):
    def __init__(self, file: BinaryIO, dtype: DType, sample_shape: tuple[int, ...]) -> None:
        self.file, self.dtype, self.sample_shape = file, dtype, sample_shape
        self.n_rows, self.header_bytes, self.grid = 0, 0, GridTracker()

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
    """NumPy pads a header so that its first axis can grow in place. `least_bytes` lets it lose axes too."""
    fields = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(plain := io.BytesIO(), fields)
    magic, text = plain.getvalue()[:8], plain.getvalue()[10:-1].ljust(least_bytes - 11) + b"\n"
    return marked_npy_header(magic + len(text).to_bytes(2, "little") + text)


class _CsvWriter(RowWriter):
    def __init__(
        self,
        file: BinaryIO,
        dtype: DType,
        column_names: Sequence[str],
        label_names: Sequence[str],
        marked: bool,
        flags: int,
    ) -> None:
        self.file, self.dtype, self.label_names = file, dtype, label_names
        # The fewest digits that bring every value of the dtype back unchanged.
        number = "%d" if dtype.kind != "f" else "%.17g" if dtype.itemsize > 4 else "%.9g"
        self.line = ",".join(["%s"] * len(label_names) + [number] * (len(column_names) - flags) + ["%s"] * flags) + "\n"
        self.needs_mark, self.flags = marked, flags
        self._put([",".join(map(_csv_text, headers_of(label_names, column_names))), "\n"])

    def write(self, values: Array, labels: dict[str, Sequence[str]]) -> None:
        for rows in spans(len(values), _VALUES_FORMATTED_AT_ONCE // max(1, values.shape[1])):
            texts = [map(_csv_text, labels[name][rows]) for name in self.label_names]
            numbers = values[rows].astype(self.dtype, copy=False).tolist()
            if self.flags:
                numbers = [[*row[: -self.flags], *map(bool, row[-self.flags :])] for row in numbers]
            lines = [self.line % (*names, *row) for *names, row in zip(*texts, numbers, strict=True)]
            if self.needs_mark:
                lines[0], self.needs_mark = marked_csv_line(lines[0]), False
            self._put(lines)

    def finish(self) -> None:
        """Nothing is held back."""

    def _put(self, texts: Iterable[str]) -> None:
        self.file.write(utf8("".join(texts)))


def headers_of(label_names: Sequence[str], column_names: Sequence[str]) -> list[str]:
    """Labels, then columns. A label gives way where both have the same name."""
    taken, headers = set(column_names), []
    for name in label_names:
        while name in taken:
            name += "_label"
        taken.add(name)
        headers.append(name)
    return [*headers, *column_names]


def _csv_text(text: str) -> str:
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def utf8(text: str) -> bytes:
    """A file's name may hold bytes that are not text; they are written as escapes."""
    return text.encode("utf-8", "backslashreplace")
